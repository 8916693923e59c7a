"""Conditioning of the UNet on the input image.

A conditioner has two phases. `encode` is expensive and deterministic, so training caches its result. `forward`
broadcasts that result to the 12 images, and may sample noise.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from diffusers.models.embeddings import get_timestep_embedding
from numpy.typing import NDArray
from torch import Tensor, nn

from acc3d.cameras import IMAGES_PER_OBJECT, VIEWS
from acc3d.diffusion.noise import NoiseSource
from acc3d.images import composite_on_white
from acc3d.models.image_preprocessing import ImagePreprocessor, embed_clip_images
from acc3d.models.inflation import inflate_cutout
from acc3d.models.latents import encode_images, get_execution_device, to_normalized_tensor


class ClipConditioner(ModelMixin, ConfigMixin):
    """Era3D's conditioning: the input's latents, its noise-augmented CLIP embedding, and 12 fixed prompt embeddings."""

    @register_to_config
    def __init__(
        self,
        embedding_dim: int,
        prompt_shape: Sequence[int],
        image_size: int,
        image_mean: Sequence[float],
        image_std: Sequence[float],
        noise_level: int,
        noise_alpha_cumprod: float,
    ) -> None:
        super().__init__()
        self.prompts = nn.Parameter(torch.zeros(IMAGES_PER_OBJECT, *prompt_shape))
        self.mean = nn.Parameter(torch.zeros(1, embedding_dim))
        self.std = nn.Parameter(torch.ones(1, embedding_dim))

    def preprocess_clip_images(self, images: NDArray[np.uint8]) -> Tensor:
        config = self.config
        return ImagePreprocessor(config.image_size, config.image_size, config.image_mean, config.image_std)(images)

    @torch.no_grad()
    def encode(self, inputs: NDArray[np.uint8], vae: Any, image_encoder: Any) -> dict[str, Tensor]:
        """Return the arguments of `forward` for the cropped and centered RGBA `inputs` (b, S, S, 4)."""
        images = composite_on_white(inputs)
        embedding = embed_clip_images(image_encoder, self.preprocess_clip_images(images))
        return {"latents": encode_images(vae, to_normalized_tensor(images)), "embedding": embedding}

    def forward(self, noise: NoiseSource, latents: Tensor, embedding: Tensor) -> dict[str, Tensor]:
        object_count, embedding_dim = embedding.shape
        alpha_cumprod, mean, std = self.config.noise_alpha_cumprod, self.mean.float(), self.std.float()
        signal = alpha_cumprod**0.5 * (embedding[:, None] - mean) / std
        noisy_embedding = signal + (1 - alpha_cumprod) ** 0.5 * noise(IMAGES_PER_OBJECT, embedding_dim)
        level_embedding = get_timestep_embedding(
            torch.tensor([self.config.noise_level]), embedding_dim, True, downscale_freq_shift=0
        )
        labels = torch.cat(
            [noisy_embedding * std + mean, level_embedding.to(noisy_embedding).expand_as(noisy_embedding)], dim=-1
        )
        prompts = self.prompts.expand(object_count, -1, -1, -1)
        broadcast_latents = latents[:, None].expand(-1, IMAGES_PER_OBJECT, -1, -1, -1)
        return {"latents": broadcast_latents, "labels": labels, "prompts": prompts}


class InflationConditioner(ModelMixin, ConfigMixin):
    """The small models' conditioning: each view's normal map and color image of the inflated cutout, and x, |x| and y.

    The class label is the one-hot index of the image among the 12. There is no image encoder and there are no prompts.
    """

    @register_to_config
    def __init__(self) -> None:
        super().__init__()
        self.labels = nn.Parameter(torch.eye(IMAGES_PER_OBJECT))

    @staticmethod
    def count_channels(latent_channels: int) -> int:
        return 2 * latent_channels + 3

    def encode(self, inputs: NDArray[np.uint8], vae: Any) -> dict[str, Tensor]:
        """Return the arguments of `forward` for the cropped and centered RGBA `inputs` (b, S, S, 4)."""
        with get_execution_device(vae) as device:
            chunk_size = 1 if device.type == "cpu" else 64
            inflated_images = torch.vmap(inflate_cutout, chunk_size=chunk_size)(torch.tensor(inputs) / 255)
        return {"latents": encode_images(vae, inflated_images.movedim(-1, -3) * 2 - 1)}

    def forward(self, latents: Tensor) -> dict[str, Tensor]:
        object_count, latent_size = len(latents), latents.shape[-1]
        y, x = torch.meshgrid(*2 * [torch.linspace(-1, 1, latent_size, device=latents.device)], indexing="ij")
        coordinates = torch.stack([x, x.abs(), y]).expand(object_count, IMAGES_PER_OBJECT, -1, -1, -1)
        other_domain_latents = latents.roll(len(VIEWS), dims=1)
        labels = self.labels.float().expand(object_count, -1, -1)
        return {"latents": torch.cat([latents, other_domain_latents, coordinates], dim=2), "labels": labels}
