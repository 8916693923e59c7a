"""The Python API of `acc3d act`: one function per subcommand."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from acc3d import image_samples
from acc3d.act.training import train
from acc3d.backbones.consistency import ACT_RECORD_FILE, ConsistencyBackbone
from acc3d.bundle import INDEX_FILE
from acc3d.devices import choose_device
from acc3d.diffusion.consistency import SAMPLING_POINT_COUNT, T
from acc3d.diffusion.noise import create_noise_source
from acc3d.errors import Acc3DError
from acc3d.evaluate.image_scores import DEFAULT_SAMPLE_COUNT, ImageScorer
from acc3d.image_generation import ImageGenerator, create_noise_generator
from acc3d.images import read_rgba_image
from acc3d.models.checkpoint_loading import read_json
from acc3d.models.latents import to_normalized_tensor
from acc3d.outputs import write_output
from acc3d.pipeline import Acc3DPipeline
from acc3d.training import checkpoints
from acc3d.training.consistency_export import load_consistency_backbone

__all__ = ["evaluate", "inpaint", "load_model", "sample", "train"]

logger = logging.getLogger(__name__)


def load_model(run: str | Path, device: str | None = None) -> tuple[Acc3DPipeline, Sequence[str]]:
    """Return the pipeline of a run's latest checkpoint, a checkpoint file or an export, and each label's class name."""
    source = Path(run)
    error = Acc3DError(f"{source} is not a model from `acc3d act train`: use `acc3d sample` or `acc3d infer`")
    if (source / ACT_RECORD_FILE).is_file() and (source / INDEX_FILE).is_file():
        pipeline = Acc3DPipeline.from_pretrained(source, device=device, torch_dtype=torch.float32)
        if not isinstance(pipeline.backbone, ConsistencyBackbone):
            raise error
        return pipeline, read_json(source / ACT_RECORD_FILE).get("class_names", [])
    _, path = checkpoints.find_checkpoint(source)
    checkpoint = checkpoints.Checkpoint.read(path)
    if not checkpoint.is_image_model:
        raise error
    backbone = load_consistency_backbone(path)
    backbone.unet.to(choose_device(device))
    return Acc3DPipeline.from_backbone(backbone), checkpoint.config.get("class_names", [])


def sample(
    run: str | Path,
    out: str | Path,
    *,
    count: int = 64,
    steps: int = 1,
    seed: int = 0,
    label: int | None = None,
    device: str | None = None,
) -> list[Path]:
    """Write `out/<seed>-<index>.png`, and return those paths. Another model's samples in `out` are deleted."""
    pipeline, class_names = load_model(run, device)
    paths = image_samples.sample(pipeline, out, count=count, steps=steps, seed=seed, label=label)
    if label is not None and label < len(class_names):
        logger.info("Label %d is the class %s", label, class_names[label])
    return paths


def inpaint(
    run: str | Path,
    image: str | Path,
    mask: str | Path,
    out: str | Path,
    *,
    steps: int = SAMPLING_POINT_COUNT,
    seed: int = 0,
    label: int | None = None,
    device: str | None = None,
) -> Path:
    """Inpaint `image` where `mask` is white, at the model's resolution. The other pixels are unchanged."""
    output_path, input_image = Path(out), read_rgba_image(image)
    mask_pixels = np.asarray(read_rgba_image(mask).convert("LA"))
    is_masked = mask_pixels.min(axis=-1) > 127
    if is_masked.shape[::-1] != input_image.size:
        sizes = ["{}x{}".format(*size) for size in (is_masked.shape[::-1], input_image.size)]
        raise Acc3DError(f"the mask {mask} is {sizes[0]}, but {image} is {sizes[1]}")
    if output_path.suffix.lower() != ".png":
        raise Acc3DError(f"{output_path} must be a .png file, so that the unmasked pixels are stored losslessly")
    if output_path.exists() and any(output_path.samefile(input_path) for input_path in (image, mask)):
        raise Acc3DError(f"{output_path} is one of the inputs: choose another --out")
    pipeline, _ = load_model(run, device)
    generator = ImageGenerator(pipeline, pipeline.choose_sampler(steps), label)
    # A downsampled pixel is known only if no masked pixel contributes to it.
    model_size, resampling = (pipeline.size, pipeline.size), Image.Resampling.BOX
    resized_mask = np.asarray(Image.fromarray(is_masked.astype(np.float32)).resize(model_size, resampling)) > 0
    resized_image = np.asarray(input_image.convert("RGB").resize(model_size, resampling))
    inpainted_image = _inpaint_pixels(generator, resized_image, resized_mask, seed)
    upsampled_image = inpainted_image.resize(input_image.size).convert("RGBA")
    result = Image.composite(upsampled_image, input_image, Image.fromarray(is_masked))
    is_opaque = result.getchannel("A").getextrema()[0] == 255
    with write_output(output_path) as staging_path:
        (result.convert("RGB") if is_opaque else result).save(staging_path)
    logger.info("Wrote %s", output_path)
    return output_path


@torch.no_grad()
def _inpaint_pixels(
    generator: ImageGenerator, image: NDArray[np.uint8], is_masked: NDArray[np.bool_], seed: int
) -> Image.Image:
    """Return `image` (S, S, 3) with new samples where `is_masked` (S, S) is true."""
    pipeline, denoiser = generator.pipeline, generator.pipeline.denoiser
    noise = create_noise_source([create_noise_generator(seed, 0)], pipeline.device)
    labels = torch.tensor([generator.label or 0], device=pipeline.device)
    condition = {"class_labels": labels} if pipeline.backbone.class_count else {}
    mask = torch.tensor(is_masked, device=pipeline.device)
    known_pixels = pipeline.backbone.encode_images(to_normalized_tensor(image)[None, None]).masked_fill(mask, 0)

    def denoise(x: Tensor, t: float) -> Tensor:
        return denoiser.predict_x0(x, t, condition, noise).x0.where(mask, known_pixels)

    z = noise(*pipeline.backbone.latent_shape) + known_pixels / T  # the sampler multiplies it by T
    return pipeline.postprocess_latents(generator.sampler(denoise, z, denoiser.schedule, noise))[0]


def evaluate(
    run: str | Path,
    data: str | Path,
    *,
    count: int = DEFAULT_SAMPLE_COUNT,
    steps: int = 1,
    seed: int = 0,
    inception: str | Path | None = None,
    device: str | None = None,
) -> dict[str, Any]:
    """Compare `count` samples with `count` images from `data`, or with all of its images if there are fewer."""
    pipeline, _ = load_model(run, device)
    generator = ImageGenerator(pipeline, pipeline.choose_sampler(steps))
    scorer = ImageScorer(pipeline, Path(data), count, inception)
    return {"version": 1, **scorer.protocol, "steps": steps, "seed": seed, **scorer.compute_scores(generator, seed)}
