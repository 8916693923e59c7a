"""Stage 0: train or fine-tune a teacher with the denoising loss."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal, cast

import torch
from torch import nn

from acc3d.diffusion.denoiser import Denoiser
from acc3d.diffusion.losses import compute_inverse_variance_weight, compute_min_snr_weight, compute_squared_error
from acc3d.diffusion.parameterization import PARAMETERIZATIONS, EpsilonPrediction
from acc3d.errors import Acc3DError
from acc3d.objectives.base import Losses, LossTerms, Objective
from acc3d.objectives.config import StageConfig
from acc3d.objectives.context import Examples, ObjectiveContext
from acc3d.rng import SeededRng
from acc3d.settings.schema import FRACTION, POSITIVE, RESUMABLE, Requires

logger = logging.getLogger(__name__)

LOSS_WEIGHTINGS = {"min_snr": compute_min_snr_weight, "inverse_variance": compute_inverse_variance_weight}
IF_POSE_REGRESSION = Requires(
    lambda config: config.model not in ("new", "mini-teacher"), "the model estimates the input's pose, as era3d does"
)


@dataclass(kw_only=True)
class TeacherConfig(StageConfig):
    batch_size: int = 4
    learning_rate: float = 1.5e-3
    ema: float = 0.99
    weighting: Literal["min_snr", "inverse_variance"] = "inverse_variance"
    # t = T * u ** timestep_power, with uniform u: below 1, high noise levels are sampled more often
    timestep_power: Annotated[float, POSITIVE] = 1.0
    # probability of dropping the input condition, which enables guidance
    drop_condition: Annotated[float, FRACTION] = 0.05
    pose_weight: Annotated[float, IF_POSE_REGRESSION] = 1.0
    compile: Annotated[bool, RESUMABLE] = False  # torch.compile: minutes of startup for faster updates on a GPU


class TeacherObjective(Objective):
    name = "teacher"
    settings_class = TeacherConfig
    stage_order = 0
    trains_teacher = True
    settings: TeacherConfig
    has_warned_missing_pose = False

    def __init__(self, context: ObjectiveContext, settings: TeacherConfig) -> None:
        super().__init__(context, settings)
        if settings.compile:
            self.student = self.student.replace_network(cast(nn.Module, torch.compile(self.network, dynamic=False)))

    def compute_losses(self, indices: Sequence[int], step: int, rng: SeededRng) -> Iterator[Losses]:
        settings, schedule, batch_size = self.settings, self.schedule, len(indices)
        x0, condition, pose = self.load_batch(indices, rng)
        time_fractions = rng.sample_integers(0, schedule.last_timestep, batch_size) / schedule.last_timestep
        t = (time_fractions**settings.timestep_power * schedule.last_timestep).round().long()
        drop_mask = rng.sample_bernoulli(settings.drop_condition, batch_size)
        x_t = schedule.add_noise(x0, rng.sample_noise_like(x0), t)
        condition = self.student.backbone.drop_condition(condition, drop_mask)
        estimate = self.student.predict_x0(x_t, t, condition, rng.create_noise_source(x0))

        error = compute_squared_error(estimate.x0, x0)
        alpha, sigma = schedule.get_alpha_sigma(t, error)
        loss_weight = LOSS_WEIGHTINGS[settings.weighting](alpha, sigma)
        if isinstance(self.student.parameterization, EpsilonPrediction):
            # The squared error in ε then has a weight of at most 1. Otherwise the last timesteps dominate the loss.
            loss_weight = torch.minimum(loss_weight, (alpha / sigma) ** 2)
        terms: LossTerms = {"denoising": (1.0, loss_weight * error)}
        if estimate.pose is not None:  # the sum of the two squared errors
            has_pose = pose.isfinite().all(dim=1)
            if not (has_pose.all() or self.has_warned_missing_pose):
                self.has_warned_missing_pose = True
                logger.warning("Some input images have no camera pose in the data: their pose loss is omitted")
            terms["pose"] = settings.pose_weight, 2 * compute_squared_error(estimate.pose, pose.nan_to_num()) * has_pose
        yield {"network": terms}


@torch.no_grad()
def require_prediction_type(teacher: Denoiser, examples: Examples) -> None:
    """Raise if `teacher` denoises well only with a `prediction_type` other than its scheduler's."""
    rng, schedule = SeededRng("prediction type"), teacher.schedule
    x0, condition, _ = examples.get_batch([0], [rng.generator])
    t = schedule.last_timestep // 2
    x_t = schedule.add_noise(x0, rng.sample_noise_like(x0), t)
    raw_denoiser = replace(teacher, parameterization=PARAMETERIZATIONS["sample"])
    output = raw_denoiser.predict_x0(x_t, t, condition, rng.create_noise_source(x0)).x0
    errors = {
        name: float(compute_squared_error(parameterization.compute_x0(schedule, output, x_t, torch.tensor(t)), x0))
        for name, parameterization in PARAMETERIZATIONS.items()
    }
    best_type = min(errors, key=errors.__getitem__)
    stated_type = next((name for name in errors if PARAMETERIZATIONS[name] is teacher.parameterization), best_type)
    if 4 * errors[best_type] < min(errors[stated_type], float(x0.square().mean())):
        raise Acc3DError(
            f"the teacher's scheduler has prediction_type {stated_type}, but its network behaves as "
            f"{best_type}: correct scheduler/scheduler_config.json"
        )
