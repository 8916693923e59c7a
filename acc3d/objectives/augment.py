"""ACT-Aug: the differentiable geometric and color augmentations of StyleGAN2-ADA, and their adaptive probability."""

import math
from dataclasses import dataclass
from typing import Annotated

import torch
from torch import Tensor
from torch.nn import functional

from acc3d.settings.schema import FRACTION, Requires

LN2 = math.log(2)

# The section is `augment` in `acc3d act train`, and `act.augment` in `acc3d train`.
IF_AUGMENTED = Requires(
    lambda config: (config if hasattr(config, "augment") else config.act).augment.enabled, "augment.enabled=true"
)


@dataclass(kw_only=True)
class AugmentConfig:
    enabled: bool = True  # ACT-Aug. It augments the discriminator's inputs
    # the probability increases while the gradient penalty EMA is at least this, and decreases otherwise
    tau: Annotated[float, IF_AUGMENTED] = 0.55
    step: Annotated[float, FRACTION, IF_AUGMENTED] = 0.05  # the probability's change per penalty evaluation
    memory: Annotated[float, FRACTION, IF_AUGMENTED] = 0.93  # the decay of the gradient penalty EMA


def update_augmentation_probability(
    probability: float, penalty_ema: float, penalty: float, config: AugmentConfig
) -> tuple[float, float]:
    """Return the updated augmentation probability and gradient penalty EMA.

    The probability increases while the EMA is at least `tau`: large gradients mean that the discriminator overfits.
    """
    updated_probability = probability + (config.step if penalty_ema >= config.tau else -config.step)
    return min(max(updated_probability, 0), 1), config.memory * penalty_ema + (1 - config.memory) * penalty


class _AugmentationSampler:
    """Samples augmentation parameters per image. A parameter is zero for an image that is not augmented."""

    def __init__(self, image_count: int, probability: float, generator: torch.Generator) -> None:
        self.image_count, self.probability, self.generator = image_count, probability, generator

    def _mask_values(self, values: Tensor, probability: float | None = None) -> Tensor:
        effective_probability = self.probability if probability is None else probability
        return values * (torch.rand(self.image_count, 1, generator=self.generator) < effective_probability)

    def sample_bernoulli(self) -> Tensor:
        return self._mask_values(torch.ones(self.image_count, 1), self.probability / 2)

    def sample_normal(self, std: float, dimension: int = 1) -> Tensor:
        return self._mask_values(std * torch.randn(self.image_count, dimension, generator=self.generator))

    def sample_uniform(self, bound: float, dimension: int = 1, probability: float | None = None) -> Tensor:
        return self._mask_values(
            bound * (2 * torch.rand(self.image_count, dimension, generator=self.generator) - 1), probability
        )


def _build_rotation_matrices(angle: Tensor) -> Tensor:
    return torch.cat([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], dim=1).view(-1, 2, 2)


def _sample_geometric_transforms(sampler: _AugmentationSampler, image_size: int) -> Tensor:
    """Return affine matrices (n, 2, 3) from output to source coordinates, both normalized to [-1, 1]."""
    flip = torch.cat([1 - 2 * sampler.sample_bernoulli(), torch.ones(sampler.image_count, 1)], dim=1).diag_embed()
    flip_rotation = flip @ _build_rotation_matrices(sampler.sample_bernoulli() * math.pi / 2)
    integer_shift = sampler.sample_uniform(image_size / 8, 2).round() * 2 / image_size
    # At least one of the two rotations is applied with `sampler.probability`.
    rotation_probability = 1 - math.sqrt(1 - sampler.probability)
    log_scale, log_aspect = sampler.sample_normal(0.2 * LN2), sampler.sample_normal(0.2 * LN2)
    pre_rotation, post_rotation = (
        _build_rotation_matrices(sampler.sample_uniform(math.pi, probability=rotation_probability)) for _ in range(2)
    )
    scaling = torch.cat([log_scale + log_aspect, log_scale - log_aspect], dim=1).exp().diag_embed()
    linear = flip_rotation @ pre_rotation @ scaling @ post_rotation
    fractional_shift = sampler.sample_normal(2 * 0.125, 2)
    translation = flip_rotation @ integer_shift[..., None] + linear @ fractional_shift[..., None]
    return torch.cat([linear, translation], dim=2)


def _sample_color_transforms(sampler: _AugmentationSampler) -> tuple[Tensor, Tensor]:
    """Return a brightness offset (n, 1), and a color matrix (n, 3, 3) to apply after it."""
    luma_projection, identity = torch.full((3, 3), 1 / 3), torch.eye(3)
    cross_product_matrix = torch.tensor([[0.0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)
    offset = sampler.sample_normal(0.2)
    contrast = sampler.sample_normal(0.5 * LN2).exp()
    luma_sign = 1 - 2 * sampler.sample_bernoulli()
    hue, saturation = sampler.sample_uniform(math.pi)[..., None], sampler.sample_normal(LN2).exp()[..., None]
    hue_rotation = hue.cos() * (identity - luma_projection) + hue.sin() * cross_product_matrix
    return offset, contrast[..., None] * (luma_sign[..., None] * luma_projection + saturation * hue_rotation)


def augment_images(x: Tensor, probability: float, generator: torch.Generator) -> Tensor:
    """Augment `x` (n, 3k, S, S) in [-1, 1]. The k images stacked in one example get the same transform."""
    if not probability:
        return x
    sampler = _AugmentationSampler(len(x), probability, generator)
    with torch.autocast("cpu", enabled=False):  # the matrices are sampled on the CPU, and must stay float32
        affine_matrices = _sample_geometric_transforms(sampler, x.shape[-1])
        offset, color_matrices = _sample_color_transforms(sampler)
    with torch.autocast(x.device.type, enabled=False):
        grid = functional.affine_grid(affine_matrices.to(x.device), list(x.shape), align_corners=False)
        x = functional.grid_sample(x.float(), grid, padding_mode="reflection", align_corners=False)
        shifted = x.unflatten(1, (-1, 3)) + offset.to(x.device).view(-1, 1, 1, 1, 1)
        return torch.einsum("nij,nkjhw->nkihw", color_matrices.to(x.device), shifted).flatten(1, 2)


class AdaptiveAugmentation:
    """Augments a discriminator's inputs with a probability that its gradient penalty controls."""

    def __init__(self, config: AugmentConfig) -> None:
        self.config = config
        self.state = torch.tensor([0, config.tau], dtype=torch.float64)  # the probability, and the penalty's EMA

    def __call__(self, images: Tensor, generator: torch.Generator) -> Tensor:
        return augment_images(images, float(self.state[0]), generator)

    def update_probability(self, metrics: dict[str, float]) -> None:
        """Update the state if an update's `metrics` have a finite penalty, and add the state to them."""
        if self.config.enabled and math.isfinite(metrics.get("penalty", math.nan)):
            probability, penalty_ema = self.state.tolist()
            probability, penalty_ema = update_augmentation_probability(
                probability, penalty_ema, metrics["penalty"], self.config
            )
            self.state[0], self.state[1] = probability, penalty_ema
            metrics |= {"augmentation": probability, "running_penalty": penalty_ema}
