"""The terms of the training objectives. They sample no noise, call no network, and return one value per object."""

import torch
from einops import reduce
from torch import Tensor
from torch.nn.functional import softplus

from acc3d.diffusion.schedule import reshape_per_object


def _average_per_object(values: Tensor) -> Tensor:
    return reduce(values, "b ... -> b", "mean")


def compute_l1_distance(x0: Tensor, target: Tensor) -> Tensor:
    """Return the mean L1 distance between `x0` and stopgrad(`target`)."""
    return _average_per_object((x0 - target.detach()).abs())


def compute_squared_error(prediction: Tensor, target: Tensor) -> Tensor:
    return _average_per_object((prediction - target.detach()) ** 2)


def compute_min_snr_weight(alpha: Tensor, sigma: Tensor, gamma: float = 5) -> Tensor:
    """Return the min-SNR weight (Hang et al. 2023) of the squared error in x0, for any prediction type."""
    return ((alpha / sigma) ** 2).clamp(max=gamma)


def compute_inverse_variance_weight(alpha: Tensor, sigma: Tensor, floor: float = 0.1) -> Tensor:
    """Return 1 / (σ² + `floor`). Unlike the min-SNR weight, it does not vanish at pure noise."""
    return 1 / (sigma**2 + floor)


def compute_generator_loss(fake_logits: Tensor) -> Tensor:
    return _average_per_object(softplus(-fake_logits))


def compute_discriminator_loss(real_logits: Tensor, fake_logits: Tensor) -> Tensor:
    return _average_per_object(softplus(-real_logits) + softplus(fake_logits))


def compute_pseudo_huber_distance(x0: Tensor, target: Tensor, c: float = 0.00054) -> Tensor:
    """Return sqrt(mean((x0 - stopgrad(target))²) + c²) - c. The mean makes it independent of the image size."""
    return (compute_squared_error(x0, target) + c**2).sqrt() - c


def compute_elementwise_huber_distance(x0: Tensor, target: Tensor, c: float = 0.001) -> Tensor:
    """Return mean(sqrt((x0 - stopgrad(target))² + c²) - c), which is LCM's distance."""
    return _average_per_object(((x0 - target.detach()) ** 2 + c**2).sqrt() - c)


def compute_distribution_matching_loss(x0: Tensor, x0_real_score: Tensor, x0_fake_score: Tensor) -> Tensor:
    """Return DMD's surrogate loss for the generated `x0`, given two denoisers' estimates from one noisy copy of it.

    Its gradient is the fake estimate minus the real one, divided by the mean absolute error of the real one.
    """
    scale = compute_l1_distance(x0, x0_real_score).clamp(min=1e-6)
    gradient = (x0_fake_score - x0_real_score) / reshape_per_object(scale, x0)
    return compute_squared_error(x0, x0 - gradient) / 2


def compute_gradient_penalty(logits: Tensor, x: Tensor) -> Tensor:
    """Return |∇_x D(x)|², where D is the mean of an example's logits."""
    (gradient,) = torch.autograd.grad(_average_per_object(logits).sum(), x, create_graph=True)
    return gradient.flatten(1).square().sum(dim=1)
