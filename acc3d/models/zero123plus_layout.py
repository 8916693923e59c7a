"""The directory layout and config keys of Zero123++'s published checkpoints."""

from dataclasses import asdict
from typing import Any

import diffusers
import torch

from acc3d.errors import Acc3DError
from acc3d.models.component_loader import ComponentLoader
from acc3d.models.latents import get_vae_scale_factor
from acc3d.models.prompts import PROMPT_TOKEN_COUNT, encode_text
from acc3d.models.published_configs import UNetConfigSchema, read_image_preprocessor
from acc3d.models.reference_unet import ReferenceUNet
from acc3d.models.tensor_cache import load_or_compute
from acc3d.models.weight_files import TRAINER_KEY_PREFIX
from acc3d.models.zero123plus_conditioner import Zero123PlusConditioner, encode_posterior

PUBLISHED_VIEW_SIZE = 320  # pixels; no published file states it
UNET_SCHEMA = UNetConfigSchema(
    ReferenceUNet,
    block_types=("CrossAttnDownBlock2D", "DownBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    required_settings={"use_linear_projection": True},
)


def load_zero123plus_components(loader: ComponentLoader) -> dict[str, Any]:
    """Return the fields of the backbone. The text encoder is run once, and is not among them."""
    import transformers

    loader.require_subdirectories(
        *("unet", "vae", "vision_encoder", "scheduler", "text_encoder", "tokenizer"),
        *("feature_extractor_vae", "feature_extractor_clip"),
    )
    UNET_SCHEMA.check_file(loader.directory / "unet" / "config.json")
    # The authors' examples override the stored spacing, and their Euler ancestral scheduler never clips.
    scheduler = loader.load_scheduler(timestep_spacing="trailing", clip_sample=False, set_alpha_to_one=False)
    vae = loader.load_model(diffusers.AutoencoderKL, "vae")
    return {
        "scheduler": scheduler,
        "vae": vae,
        "conditioner": _build_conditioner(loader, vae),
        "unet": loader.load_model(ReferenceUNet, "unet", rename_key=lambda key: key.removeprefix(TRAINER_KEY_PREFIX)),
        "image_encoder": loader.load_model(transformers.CLIPVisionModelWithProjection, "vision_encoder"),
    }


def _build_conditioner(loader: ComponentLoader, vae: Any) -> Zero123PlusConditioner:
    view_size, scale_factor = loader.model_index.get("view_size", PUBLISHED_VIEW_SIZE), get_vae_scale_factor(vae)
    if not isinstance(view_size, int) or view_size <= 0 or view_size % scale_factor:
        raise Acc3DError(f"{loader.directory}: view_size must be a multiple of {scale_factor}, not {view_size!r}")
    ramp = [float(coefficient) for coefficient in loader.model_index["ramping_coefficients"]]
    if len(ramp) != PROMPT_TOKEN_COUNT:
        raise Acc3DError(f"{loader.directory} has {len(ramp)} ramping_coefficients, not {PROMPT_TOKEN_COUNT}")
    vae_preprocessor = read_image_preprocessor(loader.directory / "feature_extractor_vae")
    clip_preprocessor = read_image_preprocessor(loader.directory / "feature_extractor_clip")
    empty_prompt = encode_text(loader.directory, [""], loader.device)[0][0]
    blank_pixels = torch.zeros(1, 3, vae_preprocessor.crop_size, vae_preprocessor.crop_size)
    blank_posterior = load_or_compute(
        [loader.directory / "vae"],
        (vae_preprocessor.crop_size, str(loader.device), loader.dtype),
        lambda: encode_posterior(vae.to(loader.device), blank_pixels)[0].cpu(),
    )
    vae.to("cpu")
    conditioner = Zero123PlusConditioner(
        view_size=view_size,
        ramping_coefficients=ramp,
        embedding_dim=empty_prompt.shape[1],
        reference_shape=list(blank_posterior.shape[1:]),
        vae_preprocessor=asdict(vae_preprocessor),
        clip_preprocessor=asdict(clip_preprocessor),
    )
    conditioner.load_state_dict({"empty_prompt": empty_prompt, "blank_posterior": blank_posterior})
    return conditioner.requires_grad_(False).eval().type(loader.dtype)
