"""Stage 2: consistency on the edge [0, t*], guided distillation, and a discriminator for each modality."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

import torch
from torch import Tensor

from acc3d.diffusion.denoiser import Condition, Latents
from acc3d.diffusion.losses import compute_discriminator_loss, compute_generator_loss, compute_l1_distance
from acc3d.diffusion.samplers import compute_ode_step
from acc3d.diffusion.schedule import NoiseSchedule
from acc3d.models.discriminator import Discriminators
from acc3d.objectives.base import Losses, LossTerms, Objective
from acc3d.objectives.config import IF_STUDENT, DistillationConfig
from acc3d.objectives.context import ObjectiveContext
from acc3d.rng import SeededRng, create_seeded_generator
from acc3d.settings.schema import EMA_DECAY, FRACTION, POSITIVE, RESUMABLE, Requires

IF_CONSISTENCY = Requires(lambda config: config.edge.consistency_weight, "edge.consistency_weight is above 0")
IF_ADVERSARIAL = Requires(lambda config: config.edge.adversarial_weight, "edge.adversarial_weight is above 0")
IF_SECOND_STEP = Requires(
    lambda config: config.edge.distillation_weight or config.edge.adversarial_weight * config.edge.judge_second_step,
    "edge.distillation_weight is above 0, or edge.adversarial_weight and edge.judge_second_step are",
)


@dataclass(kw_only=True)
class EdgeConfig(DistillationConfig):
    steps: int = 5000
    # the edge is [0, t*]. A student that is not validated samples its second step at t* / 2
    t_star: Annotated[int, POSITIVE, IF_STUDENT] = 400
    max_gap: Annotated[int, POSITIVE, IF_CONSISTENCY] = 49  # maximum timestep gap of a consistency pair
    # how x_low is computed: by a teacher ODE step, or by adding the same noise to x0
    pair: Annotated[Literal["teacher", "shared_noise"], IF_CONSISTENCY] = "teacher"
    # EMA decay of the target network; 0 uses the student itself
    target_ema: Annotated[float, EMA_DECAY, IF_CONSISTENCY] = 0.0
    reuse_noise: Annotated[bool, IF_SECOND_STEP] = True  # guided distillation re-noises with z, not with fresh noise
    consistency_weight: float = 1.0
    # interval in updates; multiplies the term's weight, and the other updates skip the target's forward passes
    consistency_every: Annotated[int, POSITIVE, IF_CONSISTENCY] = 1
    anchor_weight: float = 1.0
    distillation_weight: float = 1.0
    adversarial_weight: float = 1.0
    # probability that the discriminators receive the second step's output in a micro-batch
    judge_second_step: Annotated[float, FRACTION, IF_ADVERSARIAL] = 0.0
    discriminator_rate: Annotated[float, POSITIVE, RESUMABLE, IF_ADVERSARIAL] = 5e-6
    discriminator_every: Annotated[int, POSITIVE, IF_ADVERSARIAL] = 5  # interval in updates
    # minimum and maximum timestep
    discriminator_noise: Annotated[list[int], IF_ADVERSARIAL] = field(default_factory=lambda: [10, 49])
    # channels of each of the discriminator's feature maps; 0 uses the backbone's
    discriminator_width: Annotated[int, IF_ADVERSARIAL] = 0
    # "pooled" is the paper's, with one logit per image; "patch" has a small head and a grid of logits per feature map
    discriminator_head: Annotated[Literal["pooled", "patch"], IF_ADVERSARIAL] = "pooled"
    shared_discriminator: Annotated[bool, IF_ADVERSARIAL] = False  # an ablation: one head for all modalities

    def find_errors(self) -> Iterator[str]:
        if len(self.discriminator_noise) != 2 or not 0 <= self.discriminator_noise[0] <= self.discriminator_noise[1]:
            yield f"edge.discriminator_noise must be [minimum, maximum], not {self.discriminator_noise}"
        if not any([self.consistency_weight, self.anchor_weight, self.distillation_weight, self.adversarial_weight]):
            yield "edge.consistency_weight, anchor_weight, distillation_weight and adversarial_weight are all zero"


class EdgeObjective(Objective):
    """Terms with zero weight skip their forward pass. The teacher is also the discriminators' frozen backbone."""

    name = "edge"
    settings_class = EdgeConfig
    shared_settings = ("t_star",)
    stage_order = 2
    settings: EdgeConfig

    @classmethod
    def find_schedule_errors(cls, settings: EdgeConfig, schedule: NoiseSchedule) -> Iterator[str]:
        if max(settings.t_star, *settings.discriminator_noise) > schedule.last_timestep:
            yield f"edge.t_star and edge.discriminator_noise can be at most {schedule.last_timestep}, the last timestep"

    def __init__(self, context: ObjectiveContext, settings: EdgeConfig) -> None:
        super().__init__(context, settings)
        teacher, self.t_star = self.teacher, min(settings.t_star, self.first_timestep)
        self.target = self.student.replace_network(self.register_ema_model("target", settings.target_ema))
        if settings.adversarial_weight:
            x0, condition, _ = self.examples.get_batch([0], [create_seeded_generator("shapes of the features")])
            noise = SeededRng().create_noise_source(x0)
            features = teacher.extract_features(x0, 0, condition, noise)
            self.heads = Discriminators(
                features,
                teacher.network,
                settings.discriminator_width,
                settings.shared_discriminator,
                settings.discriminator_head,
            )
            learning_rate, weight_decay = settings.discriminator_rate, settings.weight_decay
            optimizer = torch.optim.AdamW(
                self.heads.parameters(), learning_rate, (0.0, 0.99), weight_decay=weight_decay, fused=True
            )
            self.register_module("discriminators", self.heads, [optimizer], settings.discriminator_every)

    def compute_losses(self, indices: Sequence[int], step: int, rng: SeededRng) -> Iterator[Losses]:
        settings = self.settings
        x0, condition, _ = self.load_batch(indices, rng)
        if settings.anchor_weight or (settings.consistency_weight and step % settings.consistency_every == 0):
            yield {"network": self._compute_edge_terms(x0, condition, step, rng)}
        if settings.distillation_weight or settings.adversarial_weight:
            yield self._compute_sample_losses(x0, condition, step, rng)

    def _compute_sample_losses(self, x0: Latents, condition: Condition, step: int, rng: SeededRng) -> Losses:
        """Return the distillation and adversarial losses, which share the student's step from pure noise."""
        settings = self.settings
        losses: Losses = {"network": {}}
        z = rng.sample_noise_like(x0)
        x0_fake = x0_one_step = self.predict_first_step(z, condition, rng)
        discriminate_second_step = settings.adversarial_weight > 0 and rng.choose_branch(settings.judge_second_step)
        if settings.distillation_weight or discriminate_second_step:
            with torch.set_grad_enabled(discriminate_second_step):
                t = rng.sample_integers(1, self.t_star, len(z))
                noise = z if settings.reuse_noise else rng.sample_noise_like(z)
                x_t = self.schedule.add_noise(self.schedule.clip_x0(x0_one_step.detach()), noise, t)
                x0_corrected = self.student.predict_x0(x_t, t, condition, rng.create_noise_source(z)).x0
            losses["network"]["distillation"] = (
                settings.distillation_weight,
                compute_l1_distance(x0_one_step, self.schedule.clip_x0(x0_corrected)),
            )
            x0_fake = x0_corrected if discriminate_second_step else x0_one_step

        if settings.adversarial_weight:
            min_timestep, max_timestep = settings.discriminator_noise
            noise_level = rng.sample_integers(min_timestep, max_timestep, len(z))
            fake_logits = self._compute_discriminator_logits(x0_fake, noise_level, condition, rng)
            losses["network"]["adversarial"] = settings.adversarial_weight, compute_generator_loss(fake_logits)
            if self.is_update_step("discriminators", step):
                real_logits = self._compute_discriminator_logits(x0, noise_level, condition, rng)
                losses["discriminators"] = {
                    "discriminator": (1.0, compute_discriminator_loss(real_logits, fake_logits))
                }
        return losses

    def _compute_edge_terms(self, x0: Latents, condition: Condition, step: int, rng: SeededRng) -> LossTerms:
        """Return the consistency term for two nearby timesteps of the edge, and the anchor term to `x0`.

        Both use the same forward pass of the student.
        """
        settings = self.settings
        t_high = rng.sample_integers(1, self.t_star, len(x0))
        t_low = (t_high - rng.sample_integers(1, settings.max_gap, len(x0))).clamp(min=0)
        eps, replay_noise = rng.sample_noise_like(x0), rng.create_shared_noise(x0)
        x_high = self.schedule.add_noise(x0, eps, t_high)
        x0_student = self.student.predict_x0(x_high, t_high, condition, replay_noise()).x0
        terms: LossTerms = {"anchor": (settings.anchor_weight, compute_l1_distance(x0_student, x0))}
        if settings.consistency_weight and step % settings.consistency_every == 0:
            with torch.no_grad():
                if settings.pair == "teacher":
                    guidance = self.context.teacher_sampler.guidance
                    x0_teacher = self.teacher.predict_x0(x_high, t_high, condition, replay_noise(), guidance).x0
                    x_low = compute_ode_step(self.schedule, x_high, x0_teacher, t_high, t_low)
                else:
                    x_low = self.schedule.add_noise(x0, eps, t_low)
                x0_target = self.target.predict_x0(x_low, t_low, condition, replay_noise()).x0
            consistency_weight = settings.consistency_weight * settings.consistency_every
            terms["consistency"] = consistency_weight, compute_l1_distance(x0_student, x0_target)
        return terms

    def _compute_discriminator_logits(
        self, x0: Latents, noise_level: Tensor, condition: Condition, rng: SeededRng
    ) -> Tensor:
        """Return logits (object, modality, image). Real and generated latents share the condition and noise level."""
        x_t = self.schedule.add_noise(x0, rng.sample_noise_like(x0), noise_level)
        features = self.teacher.extract_features(x_t, noise_level, condition, rng.create_noise_source(x0))
        return self.heads(features, len(x0))
