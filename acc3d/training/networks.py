"""Construction of the networks that a run trains: a new small model, a student, and frozen copies."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from diffusers import DDIMScheduler
from numpy.typing import NDArray
from peft import LoraConfig as PeftLoraConfig
from peft import inject_adapter_in_model
from torch import Tensor

from acc3d.backbones.mini import MiniBackbone
from acc3d.cameras import IMAGES_PER_OBJECT
from acc3d.diffusion.samplers import Sampler
from acc3d.models.codec import PatchCodec
from acc3d.models.conditioners import InflationConditioner
from acc3d.models.lora import DEFAULT_TARGET_MODULES
from acc3d.models.unet import MultiViewUNet
from acc3d.objectives.optimizers import create_frozen_copy
from acc3d.pipeline import Acc3DPipeline
from acc3d.training.config import LoraConfig, NetworkConfig


def measure_longest_side(inputs: NDArray[np.uint8]) -> int:
    """Return the longest bounding box side, in pixels, of the objects in the RGBA `inputs` (n, S, S, 4).

    A new model uses it as its crop size, so that it frames cutouts like its training data.
    """
    _, rows, columns = np.nonzero(inputs[..., 3] > 127)
    return int(max(np.ptp(rows), np.ptp(columns))) + 1


def zero_init_layers(network: torch.nn.Module, *layers: str) -> None:
    """Set to zero every parameter of `network` whose name contains one of `layers`."""
    for name, weight in network.named_parameters():
        if any(layer in name for layer in layers):
            torch.nn.init.zeros_(weight)


def create_pipeline(config: NetworkConfig, images: Tensor, crop_size: int) -> Acc3DPipeline:
    """Return an untrained, aligned x0-prediction model, with a codec fitted to `images` (n, 3, S, S) in [-1, 1]."""
    channels, attention_level_count = config.latent_channels, len(config.widths) - 1
    unet = MultiViewUNet(
        sample_size=config.size // config.patch_size,
        in_channels=4 * channels + InflationConditioner.count_channels(channels),  # an image and its 3 counterparts
        out_channels=channels,
        block_out_channels=config.widths,
        down_block_types=["DownBlock2D", *["CrossAttnDownBlockMV2D"] * attention_level_count],
        up_block_types=[*["CrossAttnUpBlockMV2D"] * attention_level_count, "UpBlock2D"],
        layers_per_block=config.layers,
        attention_head_dim=[max(1, width // config.head_width) for width in config.widths],
        cross_attention_dim=None,
        projection_class_embeddings_input_dim=IMAGES_PER_OBJECT,
        norm_num_groups=config.groups,
        regress_elevation=False,
        regress_focal_length=False,
        gated_shortcut=True,
    )
    zero_init_layers(unet, "conv2.", "proj_out.", "gates.")  # every residual branch
    scheduler = DDIMScheduler(
        beta_schedule="squaredcos_cap_v2",  # the last timestep is pure noise
        prediction_type="sample",
        timestep_spacing="trailing",
        clip_sample=False,
        set_alpha_to_one=False,
    )
    codec = PatchCodec(config.patch_size, channels, floor=config.floor).fit(images)
    sampler = Sampler(guidance=1.0, eta=0.0, temperature=config.temperature, lean=config.lean)
    return Acc3DPipeline.from_backbone(MiniBackbone(unet, scheduler, codec, InflationConditioner()), sampler, crop_size)


def make_student(teacher: Any, lora: LoraConfig, target_modules: Sequence[str] = DEFAULT_TARGET_MODULES) -> Any:
    """Return a trainable copy of the frozen `teacher`. With a LoRA, both share the base weights."""
    if not lora.rank:
        return copy.deepcopy(teacher).requires_grad_(True)
    config = PeftLoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=list(target_modules))
    return inject_adapter_in_model(config, create_frozen_copy(teacher))
