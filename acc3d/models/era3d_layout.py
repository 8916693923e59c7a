"""The directory layout and config keys of Era3D's published checkpoints."""

from pathlib import Path

import diffusers
import torch

from acc3d.models.checkpoint_loading import (
    read_json,
    require_matching_tensors,
    suppress_library_logging,
    wrap_load_errors,
)
from acc3d.models.conditioners import ClipConditioner
from acc3d.models.prompts import embed_prompts
from acc3d.models.published_configs import MULTI_VIEW_BLOCK_TYPES, MULTI_VIEW_SETTINGS, UNetConfigSchema
from acc3d.models.unet import MultiViewUNet
from acc3d.models.weight_files import read_weights

# The UNet's config has flags for variants that were never published.
UNET_SCHEMA = UNetConfigSchema(
    MultiViewUNet,
    MULTI_VIEW_BLOCK_TYPES,
    required_settings={
        **MULTI_VIEW_SETTINGS,
        "selfattn_block": "self_rowwise",
        "mvcd_attention": True,
        "cd_attention_mid": False,
        "use_linear_projection": True,
    },
    ignored_keys={
        *("sparse_mv_attention", "cd_attention_last", "use_dino", "addition_channels"),
        "projection_camera_embeddings_input_dim",  # validated by a tensor's shape
    },
    equal_keys={"regress_focal_length": "regress_elevation"},
)


def build_conditioner(model_directory: Path, device: torch.device, noise_level: int = 0) -> ClipConditioner:
    """Build one `ClipConditioner` from the five Era3D components that define the conditioning."""
    with wrap_load_errors(model_directory), suppress_library_logging():
        processor_config = read_json(model_directory / "feature_extractor" / "preprocessor_config.json")
        noising_config = read_json(model_directory / "image_noising_scheduler" / "scheduler_config.json")
        normalizer = read_weights(model_directory / "image_normalizer")
        require_matching_tensors(
            f"the image normalizer of {model_directory} is not Era3D's", missing={"mean", "std"} - normalizer.keys()
        )
        prompts = embed_prompts(model_directory, device)
        conditioner = ClipConditioner(
            embedding_dim=normalizer["mean"].shape[1],
            prompt_shape=list(prompts.shape[1:]),
            image_size=processor_config["size"]["shortest_edge"],
            image_mean=processor_config["image_mean"],
            image_std=processor_config["image_std"],
            noise_level=noise_level,
            noise_alpha_cumprod=diffusers.DDPMScheduler.from_config(noising_config).alphas_cumprod[noise_level].item(),
        )
        conditioner.load_state_dict({"prompts": prompts, "mean": normalizer["mean"], "std": normalizer["std"]})
    return conditioner.requires_grad_(False).eval()
