"""Era3D (Li et al. 2024): Stable Diffusion 2.1 unCLIP with joint and row-wise attention, and pose regression."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import diffusers
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from acc3d.backbones.base import LARGE_MODEL_TRAINING_DEFAULTS, PublishedModel
from acc3d.backbones.cross_domain import CrossDomainBackbone
from acc3d.bundle import loader_only
from acc3d.diffusion.denoiser import Condition
from acc3d.diffusion.noise import NoiseSource
from acc3d.models.conditioners import ClipConditioner
from acc3d.models.era3d_layout import UNET_SCHEMA, build_conditioner
from acc3d.models.published_configs import read_multi_view_config
from acc3d.models.unet import MultiViewUNet
from acc3d.rigs.base import Rig
from acc3d.rigs.era3d import ALIGNED_RIG, ERA3D_RIG

if TYPE_CHECKING:
    from acc3d.models.component_loader import ComponentLoader

ERA3D = PublishedModel("pengHTYX/MacLab-Era3D-512-6view", "AGPL-3.0", download_gb=4.0, float32_memory_gb=11.0)


class Era3DBackbone(CrossDomainBackbone):
    name = "era3d"
    license = ERA3D.license
    crop_fraction = 420 / 512
    training_defaults = LARGE_MODEL_TRAINING_DEFAULTS
    dropped_keys = ("latents", "labels")
    component_classes = (MultiViewUNet, ClipConditioner)
    published_models: ClassVar = {
        "acc3d": replace(ERA3D, adapter="kd5678/acc3d_model", download_gb=4.3),
        "era3d": ERA3D,
        "era3d-ortho": replace(ERA3D, repository="pengHTYX/MacLab-Era3D-512-6view-ortho"),
    }

    @classmethod
    @loader_only
    def matches_directory(cls, model_directory: Path, model_index: dict[str, Any]) -> bool:
        if model_index.get("conditioner", [None])[-1] == ClipConditioner.__name__:
            return True
        return "selfattn_block" in (read_multi_view_config(model_directory, model_index) or {})

    @classmethod
    @loader_only
    def load_components(cls, loader: "ComponentLoader") -> dict[str, Any]:
        import transformers

        loader.require_subdirectories(
            *("unet", "vae", "image_encoder", "scheduler", "text_encoder", "tokenizer", "feature_extractor"),
            *("image_normalizer", "image_noising_scheduler"),
        )
        UNET_SCHEMA.check_file(loader.directory / "unet" / "config.json")
        return {
            "scheduler": loader.load_scheduler(),
            "unet": loader.load_model(MultiViewUNet, "unet"),
            "vae": loader.load_model(diffusers.AutoencoderKL, "vae"),
            "image_encoder": loader.load_model(transformers.CLIPVisionModelWithProjection, "image_encoder"),
            "conditioner": build_conditioner(loader.directory, loader.device).type(loader.dtype),
        }

    @property
    def rig(self) -> Rig:
        """The orthographic variant does not regress the input's pose, so it cannot level the object."""
        return ERA3D_RIG if self.unet.regresses_pose else ALIGNED_RIG

    def encode_inputs(self, inputs: Sequence[NDArray[np.uint8]]) -> dict[str, Tensor]:
        return self.conditioner.encode(np.asarray(inputs), self.vae, self.image_encoder)

    def encode_condition(self, encoded_inputs: dict[str, Tensor], noise: NoiseSource, is_guided: bool) -> Condition:
        return self.conditioner(noise, **encoded_inputs)
