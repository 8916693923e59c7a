"""Wonder3D (Long et al. 2024): Stable Diffusion Image Variations with attention across views and across domains."""

from collections.abc import Sequence
from dataclasses import asdict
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
from acc3d.diffusion.samplers import Sampler
from acc3d.errors import Acc3DError
from acc3d.models.published_configs import (
    MULTI_VIEW_BLOCK_TYPES,
    MULTI_VIEW_SETTINGS,
    UNetConfigSchema,
    read_image_preprocessor,
    read_multi_view_config,
)
from acc3d.models.unet import MultiViewUNet
from acc3d.models.wonder3d_conditioner import LABEL_WIDTH, Wonder3DConditioner
from acc3d.rigs.base import Rig
from acc3d.rigs.era3d import WONDER3D_RIG

if TYPE_CHECKING:
    from acc3d.models.component_loader import ComponentLoader

# The sizes are estimates: 1.30 billion parameters, stored in float16.
WONDER3D = PublishedModel("flamehaze1115/wonder3d-v1.0", "AGPL-3.0", download_gb=2.6, float32_memory_gb=7.0)


class Wonder3DBackbone(CrossDomainBackbone):
    name = "wonder3d"
    license = WONDER3D.license
    crop_fraction = WONDER3D_RIG.crop_fraction
    training_defaults = LARGE_MODEL_TRAINING_DEFAULTS
    default_sampler = Sampler(steps=50, guidance=1.0)
    dropped_keys = ("latents", "prompts")
    component_classes = (MultiViewUNet, Wonder3DConditioner)
    published_models: ClassVar = {"wonder3d": WONDER3D}

    @classmethod
    @loader_only
    def matches_directory(cls, model_directory: Path, model_index: dict[str, Any]) -> bool:
        unet_config = read_multi_view_config(model_directory, model_index)
        return unet_config is not None and "selfattn_block" not in unet_config

    @classmethod
    @loader_only
    def load_components(cls, loader: "ComponentLoader") -> dict[str, Any]:
        import transformers

        loader.require_subdirectories("unet", "vae", "image_encoder", "scheduler", "feature_extractor")
        required_settings = {"cd_attention_mid": True, "projection_class_embeddings_input_dim": LABEL_WIDTH}
        inert_keys = ("mvcd_attention", "joint_attention", "joint_attention_twice", "cross_domain_attention")
        schema = UNetConfigSchema(
            MultiViewUNet, MULTI_VIEW_BLOCK_TYPES, MULTI_VIEW_SETTINGS | required_settings, inert_keys
        )
        schema.check_file(loader.directory / "unet" / "config.json")
        conditioner = Wonder3DConditioner(asdict(read_image_preprocessor(loader.directory / "feature_extractor")))
        return {
            "scheduler": loader.load_scheduler(),
            "unet": loader.load_model(
                MultiViewUNet,
                "unet",
                config_overrides={"regress_elevation": False, "regress_focal_length": False},
                rename_key=_rename_wonder3d_key,
            ),
            "vae": loader.load_model(diffusers.AutoencoderKL, "vae"),
            "image_encoder": loader.load_model(transformers.CLIPVisionModelWithProjection, "image_encoder"),
            "conditioner": conditioner.requires_grad_(False).eval().type(loader.dtype),
        }

    @property
    def rig(self) -> Rig:
        return WONDER3D_RIG

    def encode_inputs(self, inputs: Sequence[NDArray[np.uint8]]) -> dict[str, Tensor]:
        return self.conditioner.encode(np.asarray(inputs), self.vae, self.image_encoder)

    def encode_condition(self, encoded_inputs: dict[str, Tensor], noise: NoiseSource, is_guided: bool) -> Condition:
        return self.conditioner(**encoded_inputs)


@loader_only
def _rename_wonder3d_key(key: str) -> str:
    """Return the current name of a tensor. The authors' older training checkpoints have `_twice` in place of `_mid`."""
    if any(f".{layer}_joint{suffix}." in key for layer in ("norm", "attn") for suffix in ("", "_last")):
        raise Acc3DError(f"the UNet's tensor {key} belongs to the variant cd_attention_last, which is not supported")
    return key.replace("_joint_twice.", "_joint_mid.")
