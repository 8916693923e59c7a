"""A disk cache for the constants that a model's loader computes, such as prompt embeddings."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from acc3d.files import list_files, write_atomically

CACHE_NAME = "constants-1"  # the name includes the format version
MIN_SOURCE_BYTES = 50_000_000  # smaller networks recompute their constants in under a second


def load_or_compute(source_directories: Sequence[Path], settings: object, compute: Callable[[], Tensor]) -> Tensor:
    """Return `compute()`, which depends only on `settings` and on the files in `source_directories`.

    A cache that is corrupt or read-only has no effect on the result.
    """
    paths = [path for directory in source_directories for path in list_files(directory.resolve()) if path.is_file()]
    statuses = {str(path.resolve()): path.stat() for path in paths}
    if sum(status.st_size for status in statuses.values()) < MIN_SOURCE_BYTES:
        return compute()
    signatures = [(name, status.st_size, status.st_mtime_ns, status.st_ctime_ns) for name, status in statuses.items()]
    digest = hashlib.sha256(ascii((settings, signatures)).encode()).hexdigest()[:32]
    cache_path = Path(constants.HF_ASSETS_CACHE).expanduser() / "acc3d" / CACHE_NAME / f"{digest}.safetensors"
    with suppress(OSError, SafetensorError, KeyError):
        return load(cache_path.read_bytes())["value"]
    value = compute()
    with suppress(OSError), write_atomically(cache_path) as staging_path:
        staging_path.write_bytes(save({"value": value.contiguous()}))
    return value
