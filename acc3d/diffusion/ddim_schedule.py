"""A schedule that implements every setting of diffusers' `DDIMScheduler`."""

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from acc3d.diffusion.schedule import DiscreteSchedule, reshape_per_object
from acc3d.errors import Acc3DError


def _compute_row_quantiles(rows: Tensor, fraction: float) -> Tensor:
    """Return `rows.quantile(fraction, dim=1)` without the float64 tensors that it creates on the device."""
    sorted_rows, rank = rows.sort(dim=1).values, fraction * (rows.shape[1] - 1)
    return torch.lerp(sorted_rows[:, math.floor(rank)], sorted_rows[:, math.ceil(rank)], rank % 1)


@dataclass(frozen=True)
class DdimSchedule(DiscreteSchedule):
    scheduler: Any = None

    @classmethod
    def from_scheduler(cls, scheduler: Any, device: torch.device | None = None) -> Self:
        return cls(scheduler.alphas_cumprod.to(device), scheduler=scheduler)

    def space_timesteps(self, step_count: int) -> list[int]:
        if step_count > len(self.alphas_cumprod):
            raise Acc3DError(f"steps must be at most num_train_timesteps={len(self.alphas_cumprod)}, not {step_count}")
        scheduler = copy(self.scheduler)
        scheduler.set_timesteps(step_count)
        # For some step counts, rounding makes "trailing" append the invalid timestep -1.
        return scheduler.timesteps[:step_count].tolist()

    def get_step_targets(self, timesteps: Sequence[float]) -> list[float]:
        """On its own spacing, `DDIMScheduler` steps by a constant stride, which may miss the next timestep."""
        final_timestep = self.CLEAN_TIMESTEP if self.scheduler.config.set_alpha_to_one else 0
        stride = len(self.alphas_cumprod) // len(timesteps)
        if stride and list(timesteps) == self.space_timesteps(len(timesteps)):
            return [max(t - stride, final_timestep) for t in timesteps]
        return [*timesteps[1:], final_timestep]

    def clip_x0(self, x0: Tensor) -> Tensor:
        config = self.scheduler.config
        if config.thresholding:  # Saharia et al. 2022
            quantiles = _compute_row_quantiles(x0.flatten(1).abs(), config.dynamic_thresholding_ratio)
            threshold = reshape_per_object(quantiles.clamp(1, config.sample_max_value), x0)
            return x0.clamp(-threshold, threshold) / threshold
        return x0.clamp(-config.clip_sample_range, config.clip_sample_range) if config.clip_sample else x0
