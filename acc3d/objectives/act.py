"""Adversarial consistency training (ACT), for every backbone."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from acc3d.diffusion.consistency import (
    compute_adversarial_weight,
    compute_grid_point_count,
    compute_target_decay,
)
from acc3d.diffusion.denoiser import Condition, Denoiser, Latents
from acc3d.diffusion.losses import (
    compute_discriminator_loss,
    compute_generator_loss,
    compute_gradient_penalty,
    compute_l1_distance,
)
from acc3d.diffusion.schedule import reshape_per_object
from acc3d.errors import Acc3DError
from acc3d.models.discriminator import Discriminators
from acc3d.objectives.augment import AdaptiveAugmentation, AugmentConfig
from acc3d.objectives.base import Losses, Objective
from acc3d.objectives.config import StageConfig
from acc3d.objectives.context import Examples, ObjectiveContext
from acc3d.objectives.optimizers import get_trainable_parameters, update_ema
from acc3d.rng import SeededRng, create_seeded_generator
from acc3d.settings.schema import EMA_DECAY, FRACTION, POSITIVE, RESUMABLE, Requires

DistanceFunction = Callable[[Latents, Latents], Tensor]  # (estimate, target) -> one distance for each object

IF_ACT_DISCRIMINATOR = Requires(lambda config: config.act.w, "act.w is above 0")


@dataclass(kw_only=True)
class CommonActConfig(StageConfig):
    """The settings that `acc3d act train` and the `act` stage share."""

    steps: int = 240
    learning_rate: float = 5e-5
    s0: int = 2  # the grid grows from s0 points to s1 + 1
    s1: int = 20
    # initial EMA decay of the target network; it increases as the grid grows
    mu0: Annotated[float, POSITIVE, EMA_DECAY] = 0.9
    # adversarial fraction of the loss at the noisiest time; 0 is plain consistency training
    w: Annotated[float, FRACTION] = 0.03
    w_mid: Annotated[float, IF_ACT_DISCRIMINATOR] = 0.03  # the same fraction at the midpoint of the grid
    discriminator_rate: Annotated[float, POSITIVE, RESUMABLE, IF_ACT_DISCRIMINATOR] = 5e-4
    penalty_every: Annotated[int, POSITIVE, IF_ACT_DISCRIMINATOR] = 16  # interval in updates
    penalty_weight: Annotated[float, IF_ACT_DISCRIMINATOR] = 10.0

    def find_errors(self) -> Iterator[str]:
        if not 2 <= self.s0 <= self.s1:
            yield f"act.s0 must be from 2 to act.s1, not {self.s0}"
        if self.w and not 0 < self.w_mid <= self.w:
            yield f"act.w_mid must be above zero and at most act.w, not {self.w_mid}"


@dataclass(kw_only=True)
class ActConfig(CommonActConfig):
    # ACT-Aug, for a teacher that generates single RGB images in pixel space
    augment: Annotated[AugmentConfig, IF_ACT_DISCRIMINATOR] = field(
        default_factory=lambda: AugmentConfig(enabled=False)
    )


@contextmanager
def suspend_gradient_checkpointing(network: nn.Module) -> Iterator[None]:
    modules: list[Any] = [module for module in network.modules() if getattr(module, "gradient_checkpointing", False)]
    for module in modules:
        module.gradient_checkpointing = False
    try:
        yield
    finally:
        for module in modules:
            module.gradient_checkpointing = True


class Adversary(ABC):
    """A discriminator `module`, with the preparation of its input."""

    def __init__(self, module: nn.Module, augment: AugmentConfig | None = None) -> None:
        self.module, self.augmentation = module, AdaptiveAugmentation(augment) if augment else None
        # checkpointed tensors that are not in `module`
        self.extra_state = {"augmentation": self.augmentation.state} if self.augmentation else {}

    def build_optimizers(self, settings: CommonActConfig) -> list[torch.optim.Optimizer]:
        weights = list(get_trainable_parameters(self.module).values())
        beta = 0.99 * settings.penalty_every / (settings.penalty_every + 1)
        return [torch.optim.RAdam(weights, settings.discriminator_rate, (0.0, beta), foreach=True)]

    def prepare_input(self, x0: Latents, x_t: Latents, t: Tensor, rng: SeededRng) -> Tensor:
        """Return the input for `x0`, the data behind `x_t` or an estimate of it. The penalty differentiates by it."""
        return self._augment_images(x0.flatten(0, 1), rng).reshape_as(x0)

    def _augment_images(self, images: Tensor, rng: SeededRng) -> Tensor:
        return self.augmentation(images, rng.generator) if self.augmentation else images

    @abstractmethod
    def compute_logits(self, inputs: Tensor, t: Tensor, condition: Condition, rng: SeededRng) -> Tensor:
        """Return logits (object, ...)."""

    @contextmanager
    def enable_double_backward(self) -> Iterator[None]:
        """Context for the gradient penalty's forward pass. Fused attention has no second derivative."""
        with sdpa_kernel(SDPBackend.MATH):
            yield

    def finish_update(self, metrics: dict[str, float]) -> None:
        """React to an update's mean losses. Entries added to `metrics` are logged."""
        if self.augmentation:
            self.augmentation.update_probability(metrics)


class FeatureAdversary(Adversary):
    """Acc3D's discriminator heads on the frozen teacher, which receives clean latents and the timestep."""

    def __init__(self, teacher: Denoiser, examples: Examples, augment: AugmentConfig | None = None) -> None:
        self.teacher = teacher
        x0, condition, _ = examples.get_batch([0], [create_seeded_generator("shapes of the features")])
        if augment and x0.shape[1:3] != (1, 3):
            raise Acc3DError(
                "act.augment.enabled needs a model of single RGB images in pixel space, but an example's latents have "
                f"the shape {tuple(x0.shape[1:])}: set act.augment.enabled=false"
            )
        features = teacher.extract_features(x0, 0, condition, SeededRng().create_noise_source(x0))
        super().__init__(Discriminators(features, teacher.network), augment)

    def compute_logits(self, inputs: Tensor, t: Tensor, condition: Condition, rng: SeededRng) -> Tensor:
        features = self.teacher.extract_features(inputs, t, condition, rng.create_noise_source(inputs))
        return self.module(features, len(inputs))

    @contextmanager
    def enable_double_backward(self) -> Iterator[None]:
        """A checkpointed block would be recomputed after this context ends, with a different attention backend."""
        with super().enable_double_backward(), suspend_gradient_checkpointing(self.teacher.network):
            yield


class ActObjective(Objective):
    """Consistency between adjacent times of a growing grid, and an adversarial loss on the noisier estimate.

    The discriminator receives the samples that the generator is trained on, which saves a generator forward pass.
    """

    name = "act"
    stage_order = 3
    settings_class = ActConfig
    settings: CommonActConfig

    def __init__(
        self,
        context: ObjectiveContext,
        settings: CommonActConfig,
        adversary: Adversary | None = None,
        compute_distance: DistanceFunction = compute_l1_distance,
        gap_power: float = 0,
    ) -> None:
        """`adversary` defaults to a `FeatureAdversary`. A distance is divided by its pair's time gap ** `gap_power`."""
        if adversary is None and settings.w:
            augment = settings.augment if isinstance(settings, ActConfig) and settings.augment.enabled else None
            adversary = FeatureAdversary(context.teacher, context.examples, augment)
        super().__init__(context, settings)
        self.adversary, self.compute_distance, self.gap_power = adversary, compute_distance, gap_power
        self.target = self.register_ema_model("target", settings.mu0)
        if not settings.ema:
            self.ema_network = self.target
        if adversary:
            self.register_module("discriminator", adversary.module, adversary.build_optimizers(settings))
            self.extra_state |= adversary.extra_state

    def compute_losses(self, indices: Sequence[int], step: int, rng: SeededRng) -> Iterator[Losses]:
        settings, schedule, interval_count = self.settings, self.schedule, self._count_grid_points(step) - 1
        x0, condition, _ = self.load_batch(indices, rng)
        z, replay_noise = rng.sample_noise_like(x0), rng.create_shared_noise(x0)
        interval_index = rng.sample_integers(1, interval_count, len(x0)).to(x0.device)
        t_low = schedule.get_grid_time((interval_index - 1) / interval_count, self.first_timestep)
        t_high = schedule.get_grid_time(interval_index / interval_count, self.first_timestep)
        x_high = schedule.add_noise(x0, z, t_high)
        estimate = self.student.predict_x0(x_high, t_high, condition, replay_noise()).x0
        with torch.no_grad():
            x_low = schedule.add_noise(x0, z, t_low)
            target = self.student.replace_network(self.target).predict_x0(x_low, t_low, condition, replay_noise()).x0
            if not self.student.parameterization.has_boundary_condition:
                target = target.where(reshape_per_object(interval_index, x0) > 1, x0)
        adversarial_weight = compute_adversarial_weight(interval_index / interval_count, settings.w_mid, settings.w)
        consistency_weight = (1 - adversarial_weight) * (t_high - t_low).float() ** -self.gap_power
        losses: Losses = {"network": {"consistency": (consistency_weight, self.compute_distance(estimate, target))}}

        if adversary := self.adversary:
            fake = adversary.prepare_input(estimate, x_high, t_high, rng)
            fake_logits = adversary.compute_logits(fake, t_high, condition, rng)
            losses["network"]["adversarial"] = adversarial_weight, compute_generator_loss(fake_logits)
            is_penalty_step = step % settings.penalty_every == 0
            real = adversary.prepare_input(x0, x_high, t_high, rng).detach().requires_grad_(is_penalty_step)
            with adversary.enable_double_backward() if is_penalty_step else nullcontext():
                real_logits = adversary.compute_logits(real, t_high, condition, rng)
            classification_loss = compute_discriminator_loss(real_logits, fake_logits)
            losses["discriminator"] = {"discriminator": (adversarial_weight, classification_loss)}
            if is_penalty_step:
                penalty = settings.penalty_weight * compute_gradient_penalty(real_logits, real)
                losses["discriminator"]["penalty"] = adversarial_weight, penalty
        yield losses

    def finish_update(self, step: int, metrics: dict[str, float]) -> None:
        settings = self.settings
        target_decay = compute_target_decay(self._count_grid_points(step), settings.s0, settings.mu0)
        update_ema(self.target, self.network, target_decay)
        if settings.ema:
            self.update_ema_model("average", step)
        if self.adversary:
            self.adversary.finish_update(metrics)

    def _count_grid_points(self, step: int) -> int:
        return compute_grid_point_count(step / self.settings.steps, self.settings.s0, self.settings.s1)
