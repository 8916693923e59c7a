"""The pretrained feature spaces in which KID, precision and recall compare image sets. No training loss uses them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from acc3d.errors import Acc3DError
from acc3d.metrics import networks
from acc3d.metrics.distributions import FEATURE_BATCH_SIZE, ResNetFeatures
from acc3d.models.checkpoint_loading import wrap_load_errors

FEATURE_SPACES = ("resnet50", "dinov2")


@dataclass(frozen=True)
class FeatureExtractor:
    """Maps uint8 RGB images (n, S, S, 3) to float32 features (n, d) on the CPU, in batches."""

    extract_batch: Callable[[NDArray[np.uint8]], Tensor]
    kid_scale: float  # the factor by which tables multiply a KID in this feature space

    def __call__(self, images: NDArray[np.uint8]) -> Tensor:
        batch_starts = range(0, len(images), FEATURE_BATCH_SIZE)
        return torch.cat([self.extract_batch(images[start : start + FEATURE_BATCH_SIZE]) for start in batch_starts])


def load_feature_extractor(name: str, device: torch.device) -> FeatureExtractor:
    """Load one of `FEATURE_SPACES`. Images of 32 px run at 128 px in `resnet50`, and at 112 px in `dinov2`."""
    if name == "resnet50":
        resnet = ResNetFeatures(device)
        return FeatureExtractor(
            lambda images: resnet(networks.convert_to_tensor(images, device))[0].cpu(), kid_scale=1000
        )
    if name == "dinov2":
        with wrap_load_errors(networks.DINO):
            dino = networks.DinoFeatures(device)
        return FeatureExtractor(lambda images: torch.tensor(dino(images)), kid_scale=1)
    raise Acc3DError(f"unknown feature space {name!r}: choose {' or '.join(FEATURE_SPACES)}")
