"""Noise schedules: the forward process x_t = α_t·x0 + σ_t·ε, and the timesteps that samplers visit."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

Time = float | Tensor  # one time, or one for each object


def reshape_per_object(values: Tensor, reference: Tensor) -> Tensor:
    """Return `values`, a scalar or (b,), on the device of `reference` (b, ...) and shaped to broadcast over it."""
    return values.to(reference.device).reshape(-1, *[1] * (reference.ndim - 1))


class NoiseSchedule(ABC):
    """Noise levels over a continuous time from 0 (clean) to `last_timestep`. No method synchronizes with the host."""

    @property
    @abstractmethod
    def last_timestep(self) -> int:
        """T, the noisiest time."""

    @abstractmethod
    def get_alpha_sigma(self, t: Time, reference: Tensor) -> tuple[Tensor, Tensor]:
        """Return α and σ at `t`, shaped to broadcast over `reference` (b, ...)."""

    @abstractmethod
    def space_timesteps(self, step_count: int) -> list[Any]:
        """Return the descending times of a sampler with `step_count` steps."""

    def get_grid_time(self, fraction: Tensor, first_timestep: float) -> Tensor:
        """Return the time at `fraction` of consistency training's grid, where 0 is clean and 1 is `first_timestep`."""
        return (fraction * first_timestep).round().long()

    def get_step_targets(self, timesteps: Sequence[float]) -> list[float]:
        """Return the time at which the solver step from each of `timesteps` ends."""
        return [*timesteps[1:], 0]

    def scale_initial_noise(self, z: Tensor, t: Time) -> Tensor:
        """Return the latents at which sampling starts at time `t`, for the unit Gaussian noise `z`."""
        return z

    def clip_x0(self, x0: Tensor) -> Tensor:
        """Return a sampler's prediction `x0`, limited to the range of the data."""
        return x0

    def add_noise(self, x0: Tensor, eps: Tensor, t: Time) -> Tensor:
        alpha, sigma = self.get_alpha_sigma(t, x0)
        return alpha * x0 + sigma * eps

    def renoise_prediction(self, x0: Tensor, eps: Tensor, t: float) -> Tensor:
        """Return a sampler's prediction `x0` at the noise level of `t`, for its next step."""
        return self.add_noise(x0, eps, t)

    def predict_epsilon(self, x: Tensor, x0: Tensor, t: Time) -> Tensor:
        """Return the ε for which `add_noise(x0, ε, t)` equals `x`."""
        alpha, sigma = self.get_alpha_sigma(t, x)
        return (x - alpha * x0) / sigma


@dataclass(frozen=True)
class DiscreteSchedule(NoiseSchedule):
    """A variance-preserving schedule with a table of α², which is interpolated linearly between integer timesteps."""

    CLEAN_TIMESTEP: ClassVar[int] = -1  # where α is exactly 1; timestep 0 still has a little noise

    alphas_cumprod: Tensor
    timestep_spacing: str = "leading"
    steps_offset: int = 1

    @classmethod
    def from_scheduler(cls, scheduler: Any, device: torch.device | None = None) -> Self:
        """Return the schedule of a diffusers `scheduler`, with its table on `device`."""
        return cls(
            scheduler.alphas_cumprod.to(device), scheduler.config.timestep_spacing, scheduler.config.steps_offset
        )

    @property
    def last_timestep(self) -> int:
        return len(self.alphas_cumprod) - 1

    def get_alpha_sigma(self, t: Time, reference: Tensor) -> tuple[Tensor, Tensor]:
        table = torch.nn.functional.pad(self.alphas_cumprod.to(reference.device), (1, 0), value=1)
        position = reshape_per_object(torch.as_tensor(t), reference) - self.CLEAN_TIMESTEP
        if position.is_floating_point():
            alpha_cumprod = torch.lerp(table[position.floor().long()], table[position.ceil().long()], position.frac())
        else:
            alpha_cumprod = table[position]
        return alpha_cumprod.sqrt(), (1 - alpha_cumprod).sqrt()

    def space_timesteps(self, step_count: int) -> list[int]:
        timestep_count = len(self.alphas_cumprod)
        if self.timestep_spacing == "trailing":
            return [round(timestep_count * k / step_count) - 1 for k in range(step_count, 0, -1)]
        return [k * (timestep_count // step_count) + self.steps_offset for k in reversed(range(step_count))]
