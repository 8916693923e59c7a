"""The backbone of the bundled models, and of `model=new`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from acc3d.backbones.cross_domain import CrossDomainBackbone
from acc3d.bundle import loader_only
from acc3d.cameras import AZIMUTHS, DOMAINS, VIEWS
from acc3d.diffusion.denoiser import Condition, Latents
from acc3d.diffusion.noise import NoiseSource
from acc3d.models.codec import PatchCodec
from acc3d.models.conditioners import InflationConditioner
from acc3d.models.unet import MultiViewUNet
from acc3d.rigs.base import Rig
from acc3d.rigs.era3d import ALIGNED_RIG


def gather_counterparts(x: Latents) -> Latents:
    """Return, for each image, the three other images with the same silhouette, concatenated along channels.

    They are the other domain's image and both mirrored images of the opposite view, or zeros if there is no such view.
    With them a small network generates one silhouette in all four, which it learns slowly from attention alone.
    """
    angles = list(AZIMUTHS.values())
    opposite_angles = [(angle + 180) % 360 for angle in angles]
    opposite_indices = [angles.index(angle) if angle in angles else len(angles) for angle in opposite_angles]
    images = x.unflatten(1, (len(DOMAINS), len(VIEWS)))
    opposite_images = torch.cat([images.flip(-1), torch.zeros_like(images[:, :, :1])], dim=2)[:, :, opposite_indices]
    return torch.cat([images.flip(1), opposite_images, opposite_images.flip(1)], dim=3).flatten(1, 2)


class MiniBackbone(CrossDomainBackbone):
    """Era3D's network, with a linear codec, conditioned on an inflation of the input's silhouette."""

    name = "mini"
    component_classes = (MultiViewUNet, PatchCodec, InflationConditioner)
    training_defaults: ClassVar = {  # the whole method in minutes on a CPU
        "data.held_out": 32,
        "warmup.steps": 80,
        "warmup.pairs": 160,
        "warmup.batch_size": 2,
        "warmup.accumulate": 1,
        "warmup.optimizer": "muon",
        "warmup.learning_rate": 3e-4,
        "warmup.decay_share": 0.5,
        "edge.steps": 110,
        "edge.batch_size": 2,
        "edge.accumulate": 1,
        "edge.optimizer": "muon",
        "edge.learning_rate": 5e-5,
        "edge.decay_share": 0.5,
        "edge.discriminator_rate": 5e-4,
        "edge.discriminator_every": 1,
        # Most of the codec's latents are background and exactly zero, so the L1 terms on real data are small.
        "edge.distillation_weight": 0.25,
        "edge.adversarial_weight": 0.03,
        **{
            f"{stage}.{key}": value
            for stage in ("lcm", "dmd2")
            for key, value in {"steps": 400, "batch_size": 2, "accumulate": 1, "learning_rate": 5e-5}.items()
        },
    }

    @classmethod
    @loader_only
    def matches_directory(cls, model_directory: Path, model_index: dict[str, Any]) -> bool:
        return model_index.get("conditioner", [None])[-1] == InflationConditioner.__name__

    @property
    def rig(self) -> Rig:
        return ALIGNED_RIG

    def encode_inputs(self, inputs: Sequence[NDArray[np.uint8]]) -> dict[str, Tensor]:
        return self.conditioner.encode(np.asarray(inputs), self.vae)

    def encode_condition(self, encoded_inputs: dict[str, Tensor], noise: NoiseSource, is_guided: bool) -> Condition:
        return self.conditioner(**encoded_inputs)

    def concatenate_inputs(self, network: Any, x: Latents, condition: Condition) -> Tensor:
        network_input = super().concatenate_inputs(network, x, condition)
        takes_counterparts = network.conv_in.weight.shape[1] > network_input.shape[2]
        return torch.cat([network_input, gather_counterparts(x)], dim=2) if takes_counterparts else network_input
