"""Acc3D's discriminators: small heads on the features of a frozen denoiser."""

import math
from collections.abc import Sequence
from itertools import cycle

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d

from acc3d.diffusion.denoiser import Features


class DiscriminatorHead(nn.Module):
    """Computes one logit per image from feature maps with `widths` channels, pooled to a side of `feature_size`.

    `feature_size` is the side of the smallest map. Each map is projected to `projection_width` channels, which defaults
    to the width of the middle map.
    """

    def __init__(self, widths: Sequence[int], feature_size: int, group_count: int, projection_width: int = 0) -> None:
        super().__init__()
        self.size = feature_size
        projection_width = projection_width or widths[len(widths) // 2]
        self.projections = nn.ModuleList(
            nn.Identity() if w == projection_width else nn.Conv2d(w, projection_width, 1) for w in widths
        )
        width = projection_width * len(widths)
        convolutions = []
        while feature_size > 4:
            convolutions.append(nn.Conv2d(width, width, 4, stride=2, padding=1))
            feature_size //= 2
        convolutions.append(nn.Conv2d(width, width, feature_size, stride=feature_size))
        group_count = math.gcd(group_count, width)
        stages = (
            nn.Sequential(convolution, nn.GroupNorm(group_count, width), nn.SiLU()) for convolution in convolutions
        )
        self.layers = nn.Sequential(*stages, nn.Flatten(), nn.Linear(width, 1))

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        # Pooling commutes with a 1x1 convolution, and is cheaper first.
        pooled = [adaptive_avg_pool2d(feature, self.size) for feature in features]
        projected = [projection(feature) for projection, feature in zip(self.projections, pooled, strict=True)]
        return self.layers(torch.cat(projected, dim=1))[:, 0]


class PatchDiscriminatorHead(nn.Module):
    """Computes `feature_size`² logits per image from each feature map, with no pooling before the nonlinear layers.

    It has the arguments of `DiscriminatorHead`. Many logits per image give more signal from a small batch.
    """

    def __init__(self, widths: Sequence[int], feature_size: int, group_count: int, projection_width: int = 0) -> None:
        super().__init__()
        width = projection_width or widths[len(widths) // 2]
        self.branches = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(feature_width, width, 3, padding=1),
                nn.GroupNorm(math.gcd(group_count, width), width),
                nn.SiLU(),
                nn.Conv2d(width, 1, 1),
                nn.AdaptiveAvgPool2d(feature_size),  # so that every feature map has the same weight in the loss
                nn.Flatten(),
            )
            for feature_width in widths
        )

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        return torch.cat([branch(feature) for branch, feature in zip(self.branches, features, strict=True)], dim=1)


HEAD_CLASSES = {"pooled": DiscriminatorHead, "patch": PatchDiscriminatorHead}


class Discriminators(nn.Module):
    """One head for each modality or, if `shared`, the same head for all of them."""

    def __init__(
        self,
        features: Features,
        network: nn.Module,
        projection_width: int = 0,
        shared: bool = False,
        head_type: str = "pooled",
    ) -> None:
        """Create heads for the shapes and device of `features`, with the GroupNorm group count of `network`."""
        super().__init__()
        group_count = next((module.num_groups for module in network.modules() if isinstance(module, nn.GroupNorm)), 1)
        heads = []
        for feature_maps in list(features.values())[: 1 if shared else None]:
            widths = [feature_map.shape[1] for feature_map in feature_maps]
            feature_size = min(min(feature_map.shape[-2:]) for feature_map in feature_maps)
            heads.append(
                HEAD_CLASSES[head_type](widths, feature_size, group_count, projection_width).to(feature_maps[0].device)
            )
        self.heads = nn.ModuleDict(dict(zip(features, cycle(heads))))

    def forward(self, features: Features, object_count: int) -> Tensor:
        """Return logits (object, modality, image or patch)."""
        logits = [head(features[modality]).view(object_count, -1) for modality, head in self.heads.items()]
        return torch.stack(logits, dim=1).float()
