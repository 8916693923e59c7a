"""A short run of one model on a synthetic input, for `acc3d doctor --model`."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw

from acc3d.backbones.base import Backbone
from acc3d.backbones.registry import BackboneChoice, is_named_model
from acc3d.errors import Acc3DError
from acc3d.failures import describe_error, summarize_error
from acc3d.images import composite_on_white, crop_and_center_image
from acc3d.metrics.image_metrics import compute_psnr
from acc3d.models.latents import to_normalized_tensor, to_uint8_array
from acc3d.pipeline import Acc3DPipeline
from acc3d.plugins import is_reference
from acc3d.redaction import redact_text

STEP_COUNT = 2  # for a teacher too, whose 40 steps would take hours on a CPU
FOREGROUND_THRESHOLD = 0.1  # a pixel is foreground if a channel differs from the background by more than this


def run_self_check(
    model: str | Path, adapter: str | Path | None, backbone: BackboneChoice, device: torch.device
) -> dict[str, Any]:
    """Load `model`, and sample one input. Return the results up to the first failure, with private names redacted."""
    private_paths: dict[str, str | Path] = {} if is_named_model(model) else {"<model>": model}
    if adapter:
        private_paths["<adapter>"] = adapter
    if isinstance(backbone, str) and is_reference(backbone):
        private_paths |= {"<backbone>": backbone, "<module>": backbone.partition(":")[0]}
    results: dict[str, str] = {}
    try:
        with _redact_loading_warnings(private_paths):
            for name, value in _run_checks(model, adapter, backbone, device):
                results[name] = value
    except Exception as error:  # any failure is the result
        message = describe_error(error, "doctor") or f"{type(error).__name__}: {summarize_error(error)}"
        results["error"] = redact_text(message, private_paths)
    label = (str(model) if is_named_model(model) else "<model>") + (" with <adapter>" if adapter else "")
    return {"model": label, "passed": "error" not in results, "results": results}


@contextmanager
def _redact_loading_warnings(private_paths: dict[str, str | Path]) -> Iterator[None]:
    def redact_record(record: logging.LogRecord) -> bool:
        record.msg, record.args = redact_text(record.getMessage(), private_paths), ()
        return True

    logger = logging.getLogger("acc3d.models.checkpoint_loading")
    logger.addFilter(redact_record)
    try:
        yield
    finally:
        logger.removeFilter(redact_record)


def _create_input() -> Image.Image:
    """Return an RGBA image of a red disk on a blue rectangle."""
    image = Image.new("RGBA", (256, 256))
    draw = ImageDraw.Draw(image)
    draw.rectangle((64, 120, 192, 232), fill=(40, 80, 200))
    draw.ellipse((72, 24, 184, 136), fill=(210, 50, 40))
    return image


def _run_checks(
    model: str | Path, adapter: str | Path | None, backbone_choice: BackboneChoice, device: torch.device
) -> Iterator[tuple[str, str]]:
    """Yield the name and the result of each check as it completes."""
    start_time = time.perf_counter()
    pipeline = Acc3DPipeline.from_pretrained(model, adapter=adapter, backbone=backbone_choice, device=device)
    parameter_count = sum(parameter.numel() for parameter in pipeline.unet.parameters())
    yield "load", f"{time.perf_counter() - start_time:.1f} s, {parameter_count:,} UNet parameters, {pipeline.size} px"
    backbone, sampler = pipeline.backbone, pipeline.choose_sampler()
    layout = f"{len(backbone.rig.cameras)} views on the rig {backbone.rig.name}" if backbone.rig else "unconditional"
    backbone_name = "<backbone>" if is_reference(pipeline.config.backbone_name) else pipeline.config.backbone_name
    yield "backbone", f"{backbone_name}, {layout}, {' and '.join(backbone.modalities)}"
    yield "sampler", f"{sampler.method}, {sampler.steps} steps, guidance {sampler.guidance:g}"

    input_image = _create_input() if backbone.rig else None
    output: Any = pipeline(input_image, STEP_COUNT, torch.Generator().manual_seed(0), output_type="np")
    stage_times = ", ".join(f"{stage} {seconds:.2f} s" for stage, seconds in output.seconds.items())
    yield f"{STEP_COUNT} steps", stage_times

    if backbone.vae is not None:
        yield "VAE round trip", f"PSNR {_compute_round_trip_psnr(backbone):.1f} dB"
    if backbone.rig:
        is_foreground = np.abs(output.images - backbone.background / 255).max(axis=-1) > FOREGROUND_THRESHOLD
        yield "foreground per view", " ".join(f"{fraction:.0%}" for fraction in is_foreground.mean(axis=(1, 2)))
    if not np.ptp(output.images, axis=(1, 2)).any():
        raise Acc3DError("every view is a single color: the weights are corrupt or untrained")


def _compute_round_trip_psnr(backbone: Backbone) -> float:
    """Encode and decode the synthetic image: once if each image has its own latent map, else in every view."""
    crop_size = round(backbone.crop_fraction * backbone.image_size)
    image = composite_on_white(np.asarray(crop_and_center_image(_create_input(), backbone.image_size, crop_size)))
    has_separate_latents = backbone.latent_shape[:-3] == (backbone.image_count,)
    images = np.stack([image] * (1 if has_separate_latents else backbone.image_count))
    with torch.no_grad():
        latents = backbone.encode_images(to_normalized_tensor(images[None]))
        return compute_psnr(to_uint8_array(backbone.decode_latents(latents)[0]), images)
