"""ACT's two discriminator architectures, built from diffusers and transformers blocks."""

from dataclasses import replace
from pathlib import Path

import torch
from diffusers.models.embeddings import TimestepEmbedding, Timesteps
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrizations import spectral_norm
from transformers import AutoModel

from acc3d.act.config import DiscriminatorConfig
from acc3d.metrics.networks import normalize_imagenet
from acc3d.models.checkpoint_loading import suppress_library_logging, wrap_load_errors
from acc3d.models.consistency_unet import GeneratorConfig, build_unet


def build_discriminator(generator: GeneratorConfig, config: DiscriminatorConfig) -> nn.Module:
    """Return a module that maps (images, time input, labels) to logits (example, ...)."""
    return (DdpmDiscriminator if config.kind == "ddpm" else ProjectedDiscriminator)(generator, config)


class DdpmDiscriminator(nn.Module):
    """A UNet's down path and middle block, pooled to one logit."""

    def __init__(self, generator: GeneratorConfig, config: DiscriminatorConfig) -> None:
        super().__init__()
        unet_config = replace(generator, layers=config.layers, scale_shift=False)
        unet = build_unet(unet_config, in_channels=6 if config.conditional else 3)
        self.time, self.classes = nn.Sequential(unet.time_proj, unet.time_embedding), unet.class_embedding
        self.conv_in, self.down_blocks, self.mid_block = unet.conv_in, unet.down_blocks, unet.mid_block
        width = generator.widths[-1]
        self.norm = nn.GroupNorm(generator.groups, width) if config.final_norm else nn.Identity()
        self.head = nn.Sequential(nn.SiLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * width, 1))

    def forward(self, x: Tensor, time: Tensor, labels: Tensor | None) -> Tensor:
        embedding = self.time(time) + (0 if labels is None else self.classes(labels))
        x = self.conv_in(x)
        for block in self.down_blocks:
            x, _ = block(x, temb=embedding)
        return self.head(self.norm(self.mid_block(x, embedding))).float()


class ProjectedDiscriminator(nn.Module):
    """Sauer et al. 2021: heads on four scales of frozen pretrained features, mixed by frozen random layers."""

    WIDTHS = (64, 128, 256, 512)
    EMBEDDING_DIM = 128

    def __init__(self, generator: GeneratorConfig, config: DiscriminatorConfig) -> None:
        super().__init__()
        with wrap_load_errors(Path(config.backbone)), suppress_library_logging():
            self.backbone = AutoModel.from_pretrained(config.backbone, use_safetensors=True, trust_remote_code=False)
            self.size = config.backbone_size
            shapes = [feature.shape for feature in self._extract_features(torch.zeros(1, 3, self.size, self.size))]
            shapes_and_widths = zip(shapes, self.WIDTHS, strict=True)
            self.across = nn.ModuleList(
                nn.Conv2d(channels, width, 1) for (_, channels, _, _), width in shapes_and_widths
            )
        self.downwards = nn.ModuleList(nn.Conv2d(2 * width, width, 1) for width in self.WIDTHS[:-1])
        self.requires_grad_(False)
        self.time = nn.Sequential(
            Timesteps(self.EMBEDDING_DIM, True, 0), TimestepEmbedding(self.EMBEDDING_DIM, self.EMBEDDING_DIM)
        )
        self.classes = nn.Embedding(generator.classes, self.EMBEDDING_DIM) if generator.classes else nn.Identity()
        self.shifts = nn.ModuleList(nn.Linear(self.EMBEDDING_DIM, width) for width in self.WIDTHS)
        self.heads = nn.ModuleList(
            self._build_head(width, shape[-1]) for width, shape in zip(self.WIDTHS, shapes, strict=True)
        )

    @staticmethod
    def _build_head(width: int, feature_size: int) -> nn.Module:
        layers: list[nn.Module] = []
        while not layers or feature_size > 8:
            kernel, stride = (4, 2) if feature_size > 8 else (3, 1)
            convolution = spectral_norm(nn.Conv2d(width, 256, kernel, stride, padding=1))
            layers += [convolution, nn.GroupNorm(8, 256), nn.LeakyReLU(0.2)]
            width, feature_size = 256, feature_size // stride
        return nn.Sequential(*layers, spectral_norm(nn.Conv2d(width, 1, min(4, feature_size))), nn.Flatten())

    def _extract_features(self, x: Tensor) -> list[Tensor]:
        x = functional.interpolate(x / 2 + 0.5, self.size, mode="bilinear")
        return list(self.backbone(normalize_imagenet(x), output_hidden_states=True).hidden_states[-len(self.WIDTHS) :])

    def forward(self, x: Tensor, time: Tensor, labels: Tensor | None) -> Tensor:
        embedding = self.time(time) + (0 if labels is None else self.classes(labels))
        pyramid = [
            projection(features) for projection, features in zip(self.across, self._extract_features(x), strict=True)
        ]
        for level in reversed(range(len(self.downwards))):
            coarse = self.downwards[level](pyramid[level + 1])
            pyramid[level] = pyramid[level] + functional.interpolate(coarse, pyramid[level].shape[-2:], mode="bilinear")
        levels = zip(self.heads, self.shifts, pyramid, strict=True)
        logits = [head(features + shift(embedding)[..., None, None]) for head, shift, features in levels]
        return torch.cat(logits, dim=1).float()
