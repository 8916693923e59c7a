"""Consistency models (Song et al. 2023) and ACT's schedules (Kong et al. 2024). Here x_t = x + t·z, for t in [ε, T]."""

import math

import torch
from torch import Tensor

from acc3d.diffusion.parameterization import Parameterization
from acc3d.diffusion.schedule import NoiseSchedule, Time, reshape_per_object
from acc3d.errors import Acc3DError

EPSILON, T, RHO, SIGMA_DATA = 0.002, 80.0, 7, 0.5
SAMPLING_POINT_COUNT = 40


def compute_grid_point_count(progress: float, s0: int, s1: int) -> int:
    """Return N(k), the number of grid points at `progress` k / K."""
    return math.ceil(math.sqrt(progress * ((s1 + 1) ** 2 - s0**2) + s0**2) - 1) + 1


def compute_target_decay(point_count: int, s0: int, mu0: float) -> float:
    """Return μ(k), the target network's EMA decay for `point_count` N(k)."""
    return float(mu0 ** (s0 / point_count))


def compute_adversarial_weight(fraction: Tensor, w_mid: float, w: float) -> Tensor:
    """Return λ for a pair whose noisier point is at `fraction` n / (N - 1) of the grid."""
    return w * fraction ** math.log2(w / w_mid) if w else torch.zeros_like(fraction)


class KarrasSchedule(NoiseSchedule):
    """α is 1, and σ is the time itself (Karras et al. 2022). The data is clean at ε, and lies in [-1, 1]."""

    @property
    def last_timestep(self) -> int:
        return int(T)

    def get_alpha_sigma(self, t: Time, reference: Tensor) -> tuple[Tensor, Tensor]:
        sigma = reshape_per_object(torch.as_tensor(t, dtype=torch.float32), reference)
        return torch.ones_like(sigma), sigma

    def get_grid_time(self, fraction: Tensor, first_timestep: float = T) -> Tensor:
        minimum, maximum = EPSILON ** (1 / RHO), first_timestep ** (1 / RHO)
        return (minimum + fraction * (maximum - minimum)).pow(RHO).where(fraction > 0, EPSILON)

    def space_timesteps(self, step_count: int) -> list[float]:
        """Return times that descend from T with a constant stride on a 40-point grid, as in diffusers."""
        if step_count > SAMPLING_POINT_COUNT:
            raise Acc3DError(f"steps must be from 1 to {SAMPLING_POINT_COUNT}, not {step_count}")
        grid_indices = torch.arange(step_count, dtype=torch.float64) * (SAMPLING_POINT_COUNT // step_count)
        return self.get_grid_time(1 - grid_indices / (SAMPLING_POINT_COUNT - 1)).clamp(max=T).tolist()

    def scale_initial_noise(self, z: Tensor, t: Time) -> Tensor:
        return self.get_alpha_sigma(t, z)[1] * z

    def clip_x0(self, x0: Tensor) -> Tensor:
        return x0.clamp(-1, 1)

    def renoise_prediction(self, x0: Tensor, eps: Tensor, t: float) -> Tensor:
        """A consistency model's prediction already has the noise level ε."""
        return x0 + math.sqrt(max(0, t**2 - EPSILON**2)) * eps


class ConsistencyParameterization(Parameterization):
    """f = c_skip·x + c_out·F(c_in·x, 250 ln t), which equals x at t = ε. The time input is diffusers' convention."""

    has_boundary_condition = True

    def prepare_input(self, schedule: NoiseSchedule, x: Tensor, t: Tensor) -> tuple[Tensor, Tensor]:
        sigma = self._get_sigma(schedule, x, t)
        return (sigma**2 + SIGMA_DATA**2).rsqrt() * x, 250 * sigma.flatten().log()

    def compute_x0(self, schedule: NoiseSchedule, output: Tensor, x: Tensor, t: Tensor) -> Tensor:
        sigma = self._get_sigma(schedule, x, t)
        c_skip = SIGMA_DATA**2 / ((sigma - EPSILON) ** 2 + SIGMA_DATA**2)
        c_out = SIGMA_DATA * (sigma - EPSILON) * (sigma**2 + SIGMA_DATA**2).rsqrt()
        return c_skip * x + c_out * output

    @staticmethod
    def _get_sigma(schedule: NoiseSchedule, x: Tensor, t: Tensor) -> Tensor:
        return schedule.get_alpha_sigma(t, x)[1].clamp(min=EPSILON)
