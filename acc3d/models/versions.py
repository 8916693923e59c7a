"""Finding the version of a teacher that a student was trained on, by the fingerprint of its weights.

When a teacher's directory `NAME` gets new weights, the earlier ones are kept in the sibling directories `NAME-v1`,
`NAME-v2` and so on. This applies to the exports of a run and to the bundled models.
"""

import logging
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from torch import Tensor

from acc3d.models.checkpoint_loading import wrap_load_errors
from acc3d.models.packing import PACKED_FILE, load_packed_weights
from acc3d.models.weight_files import TRAINER_KEY_PREFIX, open_weights

logger = logging.getLogger(__name__)

FINGERPRINT_TENSORS = ("conv_in.weight", "conv_out.weight")  # no adapter changes them
FINGERPRINT_TOLERANCE = 1e-3  # relative; twice the rounding error of float16


def _select_fingerprint_tensors(names: Collection[str]) -> Sequence[str]:
    """Return `FINGERPRINT_TENSORS` or, for a network that lacks them, up to eight evenly spaced weights."""
    for prefix in ("", TRAINER_KEY_PREFIX):
        if all(prefix + name in names for name in FINGERPRINT_TENSORS):
            return [prefix + name for name in FINGERPRINT_TENSORS]
    weight_names = sorted(name for name in names if name.endswith("weight")) or sorted(names)
    return weight_names[:: max(1, math.ceil(len(weight_names) / 8))]


def compute_fingerprint(weights: Mapping[str, Tensor]) -> list[float]:
    """Return a few values of a UNet's state dict. Unlike a hash, they still match in half precision."""
    return [value for name in _select_fingerprint_tensors(weights) for value in weights[name].flatten()[:16].tolist()]


def compute_fingerprint_distance(actual: Sequence[float], expected: Sequence[float]) -> float:
    """Return the largest relative difference between two fingerprints."""
    if len(actual) != len(expected):
        return math.inf
    return max(abs(a - b) / (abs(b) + 1e-3) for a, b in zip(actual, expected, strict=True))


def read_fingerprint(model_directory: Path) -> list[float] | None:
    """Return the fingerprint of a stored pipeline without loading it, or None if it has no weights."""
    unet_directory = model_directory / "unet" if (model_directory / "unet").is_dir() else model_directory  # flat layout
    with wrap_load_errors(unet_directory):
        if (unet_directory / PACKED_FILE).is_file():
            return compute_fingerprint(load_packed_weights(unet_directory))
        readers = open_weights(unet_directory)
        weights = {name: readers[name]() for name in _select_fingerprint_tensors(readers)}
        return compute_fingerprint(weights) or None


def list_earlier_versions(model_directory: Path) -> list[Path]:
    pattern = re.compile(rf"{re.escape(model_directory.name)}-v\d+")
    return sorted(path for path in model_directory.parent.glob("*-v*") if pattern.fullmatch(path.name))


def find_model_version(model_directory: Path, fingerprint: Sequence[float], copies: Iterable[Path] = ()) -> Path | None:
    """Return the best match for `fingerprint` among `model_directory`, its earlier versions and `copies`, if any."""
    distances = {}
    for candidate in (model_directory, *list_earlier_versions(model_directory), *copies):
        if candidate_fingerprint := read_fingerprint(candidate):
            distances[candidate] = compute_fingerprint_distance(candidate_fingerprint, fingerprint)
            if distances[candidate] == 0:
                break
    match = min(distances, key=distances.__getitem__, default=None)
    if match is None or distances[match] > FINGERPRINT_TOLERANCE:
        return None
    if match != model_directory:
        logger.info("Using %s, which has the weights that the student was trained on", match)
    return match
