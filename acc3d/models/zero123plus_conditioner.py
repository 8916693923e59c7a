"""Zero123++'s conditioning: the input's CLIP embedding added to the empty prompt, and its latents as the reference."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from numpy.typing import NDArray
from torch import Tensor, nn

from acc3d.diffusion.noise import NoiseSource
from acc3d.models.image_preprocessing import ImagePreprocessor, embed_clip_images
from acc3d.models.latents import run_with_float32_fallback


@torch.no_grad()
def encode_posterior(vae: Any, pixels: Tensor) -> Tensor:
    """Return the unscaled posterior (b, 2, c, s, s) of `pixels` (b, 3, S, S): its mean, and its log-variance."""

    def encode_batch(batch: Tensor) -> Tensor:
        posterior = vae.encode(batch).latent_dist
        return torch.stack([posterior.mean, posterior.logvar], dim=1)

    return torch.cat([run_with_float32_fallback(vae, encode_batch, image) for image in pixels.split(1)])


def sample_posterior(posterior: Tensor, noise: NoiseSource) -> Tensor:
    """Return a sample (b, c, s, s) of the result of `encode_posterior`."""
    mean, log_variance = posterior.float().unbind(1)
    return mean + (log_variance / 2).exp() * noise(*mean.shape[1:])


class Zero123PlusConditioner(ModelMixin, ConfigMixin):
    """Stores the text encoder's output for the empty prompt, and the VAE's posterior for an all-zero input."""

    @register_to_config
    def __init__(
        self,
        view_size: int,
        ramping_coefficients: Sequence[float],
        embedding_dim: int,
        reference_shape: Sequence[int],
        vae_preprocessor: dict[str, Any],
        clip_preprocessor: dict[str, Any],
    ) -> None:
        super().__init__()
        self.empty_prompt = nn.Parameter(torch.zeros(len(ramping_coefficients), embedding_dim))
        self.blank_posterior = nn.Parameter(torch.zeros(2, *reference_shape))

    @torch.no_grad()
    def encode(self, images: Sequence[NDArray[np.uint8]], vae: Any, image_encoder: Any) -> dict[str, Tensor]:
        """Return the tensor arguments of `forward` for RGB `images` of any size, each (rows, columns, 3)."""
        embedding = embed_clip_images(image_encoder, ImagePreprocessor(**self.config.clip_preprocessor)(images))
        posterior = encode_posterior(vae, ImagePreprocessor(**self.config.vae_preprocessor)(images))
        return {"posterior": posterior, "embedding": embedding}

    def forward(self, noise: NoiseSource, is_guided: bool, posterior: Tensor, embedding: Tensor) -> dict[str, Tensor]:
        """Return `context` and `reference` and, if `is_guided`, their unconditional counterparts."""
        empty_prompt = self.empty_prompt.float().expand(len(embedding), -1, -1)
        ramp = embedding.new_tensor(self.config.ramping_coefficients)[:, None]
        condition = {
            "context": empty_prompt + ramp * embedding[:, None],
            "reference": sample_posterior(posterior, noise),
        }
        if is_guided:
            condition["unconditional_context"] = empty_prompt
            condition["unconditional_reference"] = sample_posterior(self.blank_posterior.expand_as(posterior), noise)
        return condition
