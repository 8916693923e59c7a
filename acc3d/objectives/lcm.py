"""A baseline: latent consistency distillation (LCM; Luo et al. 2023, arXiv 2310.04378, algorithm 1)."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch

from acc3d.diffusion.losses import compute_elementwise_huber_distance, compute_squared_error
from acc3d.diffusion.schedule import reshape_per_object
from acc3d.objectives.base import Losses, Objective
from acc3d.objectives.config import DistillationConfig
from acc3d.objectives.context import ObjectiveContext
from acc3d.rng import SeededRng
from acc3d.settings.schema import EMA_DECAY, POSITIVE

DISTANCES: dict[str, Callable[..., Any]] = {"huber": compute_elementwise_huber_distance, "l2": compute_squared_error}


@dataclass(kw_only=True)
class LcmConfig(DistillationConfig):
    steps: int = 5000
    skipping_step: Annotated[int, POSITIVE] = 20  # the paper's k: the timestep gap of a consistency pair
    # EMA decay of the target network; 0 uses the student itself, as LCM-LoRA does
    target_ema: Annotated[float, EMA_DECAY] = 0.0
    distance: Literal["huber", "l2"] = "huber"


class LcmObjective(Objective):
    """Consistency between the two ends of one guided DDIM step of the teacher, on a grid over all timesteps.

    The student learns the teacher's default guidance scale alone, so it needs no guidance embedding and keeps the
    teacher's architecture. The paper's c_skip is 1 at t = 0 and below 0.003 from t = 1, so the boundary condition is
    applied to the target, and the student remains a plain denoiser.
    """

    name = "lcm"
    settings_class = LcmConfig
    stage_order = 4
    settings: LcmConfig

    def __init__(self, context: ObjectiveContext, settings: LcmConfig) -> None:
        super().__init__(context, settings)
        self.target = self.student.replace_network(self.register_ema_model("target", settings.target_ema))

    def compute_losses(self, indices: Sequence[int], step: int, rng: SeededRng) -> Iterator[Losses]:
        schedule, skipping_step = self.schedule, self.settings.skipping_step
        x0, condition, _ = self.load_batch(indices, rng)
        interval_count = math.ceil(self.first_timestep / skipping_step)
        t_high = self.first_timestep - skipping_step * rng.sample_integers(0, interval_count - 1, len(x0))
        t_low = (t_high - skipping_step).clamp(min=0)
        x_high, replay_noise = schedule.add_noise(x0, rng.sample_noise_like(x0), t_high), rng.create_shared_noise(x0)
        x0_student = self.student.predict_x0(x_high, t_high, condition, replay_noise()).x0
        with torch.no_grad():
            guidance = self.context.teacher_sampler.guidance
            x0_teacher = self.teacher.predict_x0(x_high, t_high, condition, replay_noise(), guidance).x0
            eps_teacher = schedule.predict_epsilon(x_high, x0_teacher, t_high)
            x_low = schedule.add_noise(schedule.clip_x0(x0_teacher), eps_teacher, t_low)
            x0_target = self.target.predict_x0(x_low, t_low, condition, replay_noise()).x0
            x0_target = schedule.clip_x0(x0_target.where(reshape_per_object(t_low, x0) > 0, x_low))
        yield {"network": {"consistency": (1.0, DISTANCES[self.settings.distance](x0_student, x0_target))}}
