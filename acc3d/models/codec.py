"""A linear replacement for the VAE, for small models."""

from typing import Self

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from diffusers.models.autoencoders.vae import DecoderOutput, DiagonalGaussianDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from diffusers.utils.accelerate_utils import apply_forward_hook
from torch import Tensor, nn
from torch.nn import functional

FIRST_CHANNEL_RMS = 0.7  # the root mean square of the first latent channel


class PatchCodec(ModelMixin, ConfigMixin):
    """Projects square patches onto their principal components, with white at zero. It has `AutoencoderKL`'s interface.

    A patch whose latent norm is below `floor` fades to white, so that small prediction errors leave no speckle noise.
    """

    @register_to_config
    def __init__(
        self, patch_size: int = 4, latent_channels: int = 16, scaling_factor: float = 1.0, floor: float = 0.0
    ) -> None:
        super().__init__()
        self.analysis = nn.Parameter(torch.zeros(latent_channels, 3, patch_size, patch_size))
        self.synthesis = nn.Parameter(torch.zeros(latent_channels, 3, patch_size, patch_size))

    @torch.no_grad()
    def fit(self, images: Tensor) -> Self:
        """Compute the principal components of the patches of `images` (n, 3, S, S) in [-1, 1].

        The components are partially whitened: the ratios of their RMS values become their square roots, so that edges
        keep a significant weight relative to flat color.
        """
        patch_size, channel_count = self.config.patch_size, self.config.latent_channels
        patches = functional.unfold(images - 1, patch_size, stride=patch_size).transpose(1, 2).flatten(0, 1)
        patches = patches.cpu().double()  # MPS has no float64
        eigenvalues, eigenvectors = torch.linalg.eigh(patches.T @ patches / len(patches))
        rms, basis = eigenvalues.flip(0)[:channel_count].clamp(min=1e-8).sqrt(), eigenvectors.T.flip(0)[:channel_count]
        gain = FIRST_CHANNEL_RMS / (rms * rms[0]).sqrt()[:, None]
        self.analysis.copy_((basis * gain).view_as(self.analysis))
        self.synthesis.copy_((basis / gain).view_as(self.synthesis))
        return self

    @apply_forward_hook
    def encode(self, images: Tensor) -> AutoencoderKLOutput:
        mean = functional.conv2d(images - 1, self.analysis, stride=self.config.patch_size)
        moments = torch.cat([mean, torch.zeros_like(mean)], dim=1)
        return AutoencoderKLOutput(DiagonalGaussianDistribution(moments, deterministic=True))

    @apply_forward_hook
    def decode(self, latents: Tensor) -> DecoderOutput:
        if self.config.floor:
            latents = latents * (2 * latents.norm(dim=1, keepdim=True) / self.config.floor - 1).clamp(0, 1)
        return DecoderOutput(functional.conv_transpose2d(latents, self.synthesis, stride=self.config.patch_size) + 1)
