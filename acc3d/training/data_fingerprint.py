"""Recognition of a run's training data by its content, so that the data may move."""

import hashlib
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from acc3d.data.discovery import group_by_object
from acc3d.data.example import Example
from acc3d.errors import Acc3DError
from acc3d.files import hash_file
from acc3d.training import checkpoints
from acc3d.training.config import RunConfig, flatten_settings

logger = logging.getLogger(__name__)

SAMPLED_OBJECT_COUNT, SAMPLED_IMAGE_COUNT = 32, 256


class ImageSequence(Protocol):
    def __len__(self) -> int: ...

    def read_images(self, indices: Sequence[int]) -> NDArray[np.uint8]: ...


def compute_view_fingerprint(examples: Sequence[Example]) -> str:
    """Return a hash of the example count, of all object names, and of the image files of a fixed sample of objects."""
    objects, digest = group_by_object(examples), hashlib.sha256(str(len(examples)).encode())
    for name in objects.iterate_names():
        digest.update(os.fsencode(f"/{name}"))
    for object_examples in objects[:SAMPLED_OBJECT_COUNT]:
        example = object_examples[0]
        for path in (example.directory / example.input_file, *example.view_files):
            digest.update(hash_file(path).encode())
    return digest.hexdigest()


def compute_image_fingerprint(dataset: ImageSequence) -> str:
    """Return a hash of the image count, and of the pixels of evenly spaced images."""
    indices = np.linspace(0, len(dataset) - 1, min(len(dataset), SAMPLED_IMAGE_COUNT)).round().astype(int)
    return hashlib.sha256(str(len(dataset)).encode() + dataset.read_images(indices.tolist()).tobytes()).hexdigest()


def require_same_data(
    run_directory: Path, config: RunConfig, key: str, fingerprint: str, compute_fingerprint: Callable[[Path], str]
) -> None:
    """Raise if the setting `key` names another path than the run's checkpoints do, and that path has other data."""
    stages = checkpoints.list_stages(run_directory)
    records = [checkpoints.Checkpoint.read(checkpoints.list_checkpoints(run_directory, stage)[-1]) for stage in stages]
    data_path = flatten_settings(asdict(config))[key]
    stored_paths = [flatten_settings(record.config)[key] for record in records]
    if not records or data_path in stored_paths:
        return
    stored_path = stored_paths[-1]
    stored_fingerprints = {record.data_fingerprint for record in records} - {None}
    if not stored_fingerprints:
        with suppress(Acc3DError):  # the data is no longer there
            stored_fingerprints.add(compute_fingerprint(Path(stored_path or run_directory / "data")))
    if not stored_fingerprints:
        logger.warning("This run has no fingerprint of %s, so %s is assumed to be that data", stored_path, data_path)
    elif fingerprint not in stored_fingerprints:
        raise Acc3DError(
            f"{run_directory} was trained with {key}={stored_path}, and {key}={data_path} has other data: "
            f"set {key} to where the original data is now, or choose another --out"
        )
