"""Networks with a published architecture and random weights, which have the same compute cost as the real ones."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
import transformers
from accelerate import init_empty_weights
from torch import Tensor

from acc3d.bench.architectures import ERA3D, Architecture
from acc3d.errors import Acc3DError
from acc3d.models.adapter import Adapter, write_adapter
from acc3d.models.checkpoint_loading import load_model, suppress_library_logging
from acc3d.models.component_loader import is_stable_diffusion_vae
from acc3d.models.model_registry import locate_component
from acc3d.pipeline import Acc3DPipeline
from acc3d.training.networks import make_student

REAL_VAE, RANDOM_VAE = "stabilityai/sd-vae-ft-mse", "random"
FULL_SIZE, DRY_RUN = ERA3D, ERA3D.shrink_networks()


class Checkpoint(NamedTuple):
    model_directory: Path
    adapter_directory: Path | None


class Networks(NamedTuple):
    """The components of a backbone."""

    unet: Any
    vae: Any
    conditioner: Any
    scheduler: Any
    image_encoder: Any


def init_random_weights(model: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """Initialize and return a `model` built on the meta device. Fan-in scaling keeps its activations in range."""

    def create_weight(name: str, shape: torch.Size) -> torch.Tensor:
        weight = torch.empty(shape, device=device, dtype=dtype)
        if len(shape) == 1:
            return weight.fill_(name.endswith("weight"))
        bound = shape[1:].numel() ** -0.5
        return weight.uniform_(-bound, bound)

    model.load_state_dict(
        {name: create_weight(name, value.shape) for name, value in model.named_parameters()}, assign=True
    )
    return model.to(device).requires_grad_(False).eval()


def create_scheduler(architecture: Architecture) -> Any:
    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "linear"}
    settings = {"prediction_type": "v_prediction", "steps_offset": 1, "clip_sample": False, "set_alpha_to_one": False}
    return diffusers.DDIMScheduler(**{**betas, **settings, **architecture.scheduler})


def _load_vae(architecture: Architecture, source: str | Path, device: torch.device, dtype: torch.dtype) -> Any:
    if source != RANDOM_VAE:
        directory = locate_component(
            source, f"Set --vae to a directory, a Hub id, or {RANDOM_VAE}, which is equally fast"
        )
        vae = load_model(diffusers.AutoencoderKL, directory, dtype, ignore_spare_tensors=True)
        if not is_stable_diffusion_vae(vae):
            raise Acc3DError(f"{source} is not a VAE of Stable Diffusion's size, such as {REAL_VAE}")
        return vae.to(device)
    level_count = len(architecture.vae_widths)
    with init_empty_weights():
        vae = diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * level_count,
            up_block_types=["UpDecoderBlock2D"] * level_count,
            block_out_channels=architecture.vae_widths,
            layers_per_block=2,
        )
    return init_random_weights(vae, device, dtype)


def build_networks(architecture: Architecture, vae: str | Path, device: torch.device, dtype: torch.dtype) -> Networks:
    autoencoder = _load_vae(architecture, vae, device, dtype)  # first, because only this step can fail
    unet = init_random_weights(architecture.build_meta_unet(), device, dtype)
    conditioner = architecture.create_conditioner(unet, architecture.pixels_per_latent).type(dtype).to(device)
    clip_config = {
        "patch_size": 14,
        "projection_dim": unet.config.cross_attention_dim,
        "hidden_act": "gelu",
        **architecture.clip,
    }
    with init_empty_weights():  # buffers stay on a real device
        image_encoder = transformers.CLIPVisionModelWithProjection(transformers.CLIPVisionConfig(**clip_config))
    return Networks(
        unet,
        autoencoder,
        conditioner,
        create_scheduler(architecture),
        init_random_weights(image_encoder, device, dtype),
    )


def get_lora_weights(student: Any) -> dict[str, Tensor]:
    """Return the LoRA parameters of `student`, by their names in an adapter's file."""
    return {name.replace(".default", ""): weight for name, weight in student.named_parameters() if "lora_" in name}


def write_checkpoint(architecture: Architecture, vae: str | Path, directory: Path) -> Checkpoint:
    """Write a model with random weights in float16, as the real ones are published, and its adapter if it has one."""
    networks = build_networks(architecture, vae, torch.device("cpu"), torch.float16)
    checkpoint = Checkpoint(directory / "model", directory / "adapter" if architecture.lora else None)
    if architecture.lora and checkpoint.adapter_directory:
        lora_weights = get_lora_weights(make_student(networks.unet, architecture.lora).requires_grad_(False))
        for name, weight in lora_weights.items():
            if "lora_B" in name:  # initialized to zero
                weight.normal_(std=0.05)
        write_adapter(checkpoint.adapter_directory, Adapter("random", lora_weights, **asdict(architecture.lora)))
    pipeline = Acc3DPipeline.from_backbone(architecture.backbone_class(**networks._asdict()))
    with suppress_library_logging():
        pipeline.save_pretrained(checkpoint.model_directory)
    return checkpoint
