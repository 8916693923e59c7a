"""Parameterizations: what a network receives, and how its output becomes x0."""

from abc import ABC, abstractmethod

from torch import Tensor

from acc3d.diffusion.schedule import NoiseSchedule


class Parameterization(ABC):
    has_boundary_condition = False  # whether x0 equals the input at the cleanest time, whatever the network outputs

    def prepare_input(self, schedule: NoiseSchedule, x: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        """Return the network's sample and time inputs for the latents `x` (b, ...) at the times `t` (b,)."""
        return x, t

    @abstractmethod
    def compute_x0(self, schedule: NoiseSchedule, output: Tensor, x: Tensor, t: Tensor) -> Tensor:
        """Return the clean latents that the network's `output` predicts for `x` at `t`."""


class EpsilonPrediction(Parameterization):
    """The error in x0 is σ/α times the error in ε, so this is ill-conditioned near the last timestep."""

    def compute_x0(self, schedule: NoiseSchedule, output: Tensor, x: Tensor, t: Tensor) -> Tensor:
        alpha, sigma = schedule.get_alpha_sigma(t, x)
        return (x - sigma * output) / alpha


class VelocityPrediction(Parameterization):
    def compute_x0(self, schedule: NoiseSchedule, output: Tensor, x: Tensor, t: Tensor) -> Tensor:
        alpha, sigma = schedule.get_alpha_sigma(t, x)
        return alpha * x - sigma * output


class SamplePrediction(Parameterization):
    def compute_x0(self, schedule: NoiseSchedule, output: Tensor, x: Tensor, t: Tensor) -> Tensor:
        return output


# By diffusers' `prediction_type`.
PARAMETERIZATIONS = {"v_prediction": VelocityPrediction(), "epsilon": EpsilonPrediction(), "sample": SamplePrediction()}
