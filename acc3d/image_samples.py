"""`acc3d sample`: an output directory of samples, all from one model that takes no input image."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from acc3d.backbones.registry import BackboneChoice
from acc3d.errors import Acc3DError
from acc3d.evaluate.store import encode_record, read_record
from acc3d.evaluate.weights import hash_weights
from acc3d.image_generation import ImageGenerator, require_image_count
from acc3d.images import read_rgba_image
from acc3d.outputs import read_manifest, require_replaceable, write_output
from acc3d.pipeline import Acc3DPipeline

logger = logging.getLogger(__name__)

SAMPLES_FILE = ".acc3d-samples.json"  # the hash of the model's weights, and the settings of each seed
SAMPLE_PATTERN = re.compile(r"(-?[0-9]+)-[0-9]{6}\.png")
MAX_ROUNDING_ERROR = 2  # 8-bit levels, between two devices or batch sizes


def sample(
    model: str | Path | Acc3DPipeline,
    out: str | Path,
    *,
    adapter: str | Path | None = None,
    backbone: BackboneChoice = None,
    count: int = 64,
    steps: int | None = None,
    timesteps: Sequence[float] | None = None,
    eta: float | None = None,
    seed: int = 0,
    label: int | None = None,
    device: str | None = None,
) -> list[Path]:
    """Write `out/<seed>-<index>.png`, and return those paths. Another model's samples in `out` are deleted.

    `model` is loaded in float32 on every device. `steps`, `timesteps` and `eta` default to the model's own.
    """
    require_image_count(count)
    if not isinstance(model, Acc3DPipeline):
        model = Acc3DPipeline.from_pretrained(
            model, adapter=adapter, backbone=backbone, device=device, torch_dtype=torch.float32
        )
    elif adapter or backbone or device:
        raise Acc3DError("adapter, backbone and device do not apply to a loaded pipeline: pass them to from_pretrained")
    generator = ImageGenerator(model, model.choose_sampler(steps, eta=eta, timesteps=timesteps), label)
    paths = _write_samples(generator, Path(out), count, seed)
    logger.info("Wrote %d images to %s", count, out)
    return paths


def _write_samples(generator: ImageGenerator, output_directory: Path, image_count: int, seed: int) -> list[Path]:
    """Write `<seed>-<index>.png`, and delete the samples of another model, or of this seed with other settings."""
    if output_directory.exists() and not output_directory.is_dir():
        raise Acc3DError(f"{output_directory} is a file, but --out must be a directory")
    settings = json.loads(json.dumps(generator.settings))
    weights_hash = hash_weights(generator.pipeline.components.values())
    record = read_record(output_directory / SAMPLES_FILE) or {}
    seed_settings = record.get("seeds", {}) if record.get("weights") == weights_hash else {}
    if not seed_settings.get(str(seed), {}).items() <= settings.items():  # early records have only steps and label
        del seed_settings[str(seed)]

    manifest, obsolete_paths = read_manifest(output_directory), []
    for stored_seed, stored_paths in _find_samples(output_directory).items():
        is_unrecorded = not any(path.name in manifest for path in stored_paths)
        if is_unrecorded and _is_reproducible(generator, output_directory, int(stored_seed)):
            seed_settings[stored_seed] = settings
        if stored_seed not in seed_settings:
            obsolete_paths += stored_paths
    paths = [output_directory / _format_file_name(seed, index) for index in range(image_count)]
    require_replaceable([*obsolete_paths, *(path for path in paths if path.name in manifest)])

    images = chain.from_iterable(generator.generate_batches(image_count, seed))
    with write_output(output_directory, obsolete_paths) as staging_directory:
        staging_directory.mkdir()
        for path, image in zip(tqdm(paths, desc="sampling", disable=None), images, strict=True):
            Image.fromarray(image).save(staging_directory / path.name)
        record = {"weights": weights_hash, "seeds": seed_settings | {str(seed): settings}}
        (staging_directory / SAMPLES_FILE).write_bytes(encode_record(record))
    return paths


def _format_file_name(seed: int, index: int) -> str:
    return f"{seed}-{index:06d}.png"


def _find_samples(directory: Path) -> dict[str, list[Path]]:
    """Return the files that are named like samples, by seed."""
    paths = defaultdict(list)
    for path in sorted(directory.glob("*.png")):
        if match := SAMPLE_PATTERN.fullmatch(path.name):
            paths[match[1]].append(path)
    return paths


def _is_reproducible(generator: ImageGenerator, directory: Path, seed: int) -> bool:
    """Return whether `generator` produces the first stored sample of `seed`. This identifies unrecorded samples."""
    try:
        stored_image = np.asarray(read_rgba_image(directory / _format_file_name(seed, 0)).convert("RGB"), dtype=int)
    except Acc3DError:
        return False
    image = next(generator.generate_batches(1, seed))[0]
    return stored_image.shape == image.shape and bool(np.abs(stored_image - image).max() <= MAX_ROUNDING_ERROR)
