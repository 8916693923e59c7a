"""A baseline: improved distribution matching distillation (DMD2; Yin et al. 2024, arXiv 2405.14867)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import torch
from torch import Tensor, nn

from acc3d.diffusion.denoiser import Condition, Latents
from acc3d.diffusion.losses import (
    compute_discriminator_loss,
    compute_distribution_matching_loss,
    compute_generator_loss,
    compute_squared_error,
)
from acc3d.diffusion.samplers import Sampler
from acc3d.models.discriminator import Discriminators
from acc3d.objectives.base import Losses, LossTerms, Objective
from acc3d.objectives.config import DistillationConfig
from acc3d.objectives.context import ObjectiveContext
from acc3d.objectives.optimizers import build_optimizers, create_frozen_copy, get_trainable_parameters
from acc3d.rng import SeededRng, create_seeded_generator
from acc3d.settings.schema import FRACTION, POSITIVE, RESUMABLE, Requires

TIMESTEP_FRACTIONS = 0.02, 0.98  # of the first timestep: the range at which the two scores are compared

IF_GAN = Requires(lambda config: config.dmd2.adversarial_weight, "dmd2.adversarial_weight is above 0")


@dataclass(kw_only=True)
class Dmd2Config(DistillationConfig):
    steps: int = 5000  # updates of the fake score network
    generator_every: Annotated[int, POSITIVE] = 5  # interval of the student's updates: the two time-scale update rule
    # the fake score network's learning rate, as a multiple of the student's
    fake_score_rate_factor: Annotated[float, POSITIVE, RESUMABLE] = 1.0
    second_timestep_fraction: Annotated[float, POSITIVE, FRACTION] = 0.5  # of the first timestep
    adversarial_weight: float = 3e-3  # of the student's GAN loss
    # of the classification loss, beside the fake score network's denoising loss
    classifier_weight: Annotated[float, POSITIVE, IF_GAN] = 1e-2
    discriminator_rate: Annotated[float, POSITIVE, RESUMABLE, IF_GAN] = 5e-4  # of the classification heads
    # channels of each of the heads' feature maps; 0 uses the backbone's
    discriminator_width: Annotated[int, IF_GAN] = 0


@torch.no_grad()
def create_trainable_teacher_copy(student: nn.Module, teacher: nn.Module) -> nn.Module:
    """Return a network that computes what `teacher` does, with the same trainable parameters as `student`.

    With a LoRA, it has its own adapter and shares the base weights.
    """
    network, teacher_weights = create_frozen_copy(student), dict(teacher.named_parameters())
    for name in get_trainable_parameters(student):
        weight = network.get_parameter(name).requires_grad_(True)
        if name in teacher_weights:
            weight.copy_(teacher_weights[name])
        elif "lora_B" in name:
            weight.zero_()
    return network


class Dmd2Objective(Objective):
    """Trains a 2-step student on the difference of two scores: the teacher's, and that of the student's own samples.

    The fake score network learns the second score, and its features feed the GAN's classification heads. One of its
    forward passes on the generated latents serves all four losses, which therefore share their timestep and noise.
    """

    name = "dmd2"
    settings_class = Dmd2Config
    stage_order = 5
    settings: Dmd2Config

    def __init__(self, context: ObjectiveContext, settings: Dmd2Config) -> None:
        super().__init__(context, settings)
        self.second_timestep = max(1, round(settings.second_timestep_fraction * self.first_timestep))
        self.register_module("network", self.network, update_interval=settings.generator_every)
        fake_score_network = create_trainable_teacher_copy(self.network, self.teacher.network)
        self.fake_score = self.teacher.replace_network(fake_score_network)
        fake_score_settings = replace(settings, learning_rate=settings.learning_rate * settings.fake_score_rate_factor)
        self.register_module(
            "fake_score", fake_score_network, build_optimizers(fake_score_network, fake_score_settings)
        )
        if settings.adversarial_weight:
            x0, condition, _ = self.examples.get_batch([0], [create_seeded_generator("shapes of the features")])
            features = self.teacher.extract_features(x0, 0, condition, SeededRng().create_noise_source(x0))
            self.heads = Discriminators(features, self.teacher.network, settings.discriminator_width)
            head_settings = replace(settings, optimizer="adamw", learning_rate=settings.discriminator_rate)
            self.register_module("discriminators", self.heads, build_optimizers(self.heads, head_settings))

    def create_sampler(self, second_timestep: int) -> Sampler:
        """The student is trained at two timesteps only, so `second_timestep` is ignored."""
        return super().create_sampler(self.second_timestep)

    def compute_losses(self, indices: Sequence[int], step: int, rng: SeededRng) -> Iterator[Losses]:
        settings, schedule, trains_student = self.settings, self.schedule, self.is_update_step("network", step)
        x0_real, condition, _ = self.load_batch(indices, rng)
        with torch.set_grad_enabled(trains_student):
            x0_fake = self._simulate_sampler(rng.sample_noise_like(x0_real), condition, rng)
        min_timestep, max_timestep = (round(fraction * self.first_timestep) for fraction in TIMESTEP_FRACTIONS)
        t, replay_noise = (
            rng.sample_integers(min_timestep, max_timestep, len(indices)),
            rng.create_shared_noise(x0_real),
        )
        x_t = schedule.add_noise(x0_fake, rng.sample_noise_like(x0_fake), t)
        fake_output = self.fake_score.predict_x0(
            x_t, t, condition, replay_noise(), return_features=settings.adversarial_weight > 0
        )
        denoising_loss = self._compute_denoising_loss(fake_output.x0, x0_fake, t)
        losses: Losses = {"fake_score": {"fake_denoising": (1.0, denoising_loss)}}
        student_terms: LossTerms = {}
        if trains_student:
            with torch.no_grad():
                guidance = self.context.teacher_sampler.guidance
                x0_teacher = self.teacher.predict_x0(x_t, t, condition, replay_noise(), guidance).x0
            matching_loss = compute_distribution_matching_loss(x0_fake, x0_teacher, fake_output.x0)
            student_terms["distribution_matching"] = 1.0, matching_loss
        if settings.adversarial_weight:
            real_x_t = schedule.add_noise(x0_real, rng.sample_noise_like(x0_real), t)
            real_features = self.fake_score.extract_features(real_x_t, t, condition, replay_noise())
            real_logits, fake_logits = (self.heads(each, len(t)) for each in (real_features, fake_output.features))
            classification_loss = compute_discriminator_loss(real_logits, fake_logits)
            losses["fake_score"]["discriminator"] = settings.classifier_weight, classification_loss
            losses["discriminators"] = {"discriminator": (1.0, classification_loss)}
            student_terms["adversarial"] = settings.adversarial_weight, compute_generator_loss(fake_logits)
        yield losses | ({"network": student_terms} if trains_student else {})

    def _simulate_sampler(self, z: Latents, condition: Condition, rng: SeededRng) -> Latents:
        """Return the output of a random one of the two steps: backward simulation. Only that step has a gradient."""
        if rng.choose_branch(0.5):
            return self.predict_first_step(z, condition, rng)
        with torch.no_grad():
            x0_first = self.schedule.clip_x0(self.predict_first_step(z, condition, rng))
        x_t = self.schedule.renoise_prediction(x0_first, rng.sample_noise_like(z), self.second_timestep)
        return self.student.predict_x0(x_t, self.second_timestep, condition, rng.create_noise_source(z)).x0

    def _compute_denoising_loss(self, x0_estimate: Latents, x0: Latents, t: Tensor) -> Tensor:
        """Return the squared error of the network's own prediction: ε, v or x0."""
        error = compute_squared_error(x0_estimate, x0)
        unit_output = torch.ones_like(error)
        output_gain = self.fake_score.parameterization.compute_x0(self.schedule, unit_output, 0 * unit_output, t)
        return error / output_gain**2
