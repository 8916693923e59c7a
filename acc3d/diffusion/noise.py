"""Gaussian noise that does not depend on the batch or the device."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

NoiseSource = Callable[..., Tensor]  # maps the shape of one object to new noise (b, *shape)


def create_noise_source(generators: Sequence[torch.Generator | None], device: torch.device) -> NoiseSource:
    """Return a function that samples float32 noise for each object from its own generator."""

    def sample_noise(*shape: int) -> Tensor:
        samples = [
            torch.randn(shape, generator=generator, device=generator.device if generator else "cpu").to(device)
            for generator in generators
        ]
        return torch.stack(samples)

    return sample_noise
