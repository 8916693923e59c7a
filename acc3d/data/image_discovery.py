"""The files of an image dataset, and the labels of its class directories."""

import logging
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path

from acc3d.discovery import find_files, get_natural_sort_key
from acc3d.exclusion import find_generated_directories, has_json_key
from acc3d.images import IMAGE_SUFFIXES
from acc3d.outputs import read_manifest
from acc3d.views import CAMERAS_FILE

logger = logging.getLogger(__name__)

ARRAY_SUFFIXES = (".npy", ".npz")


def find_dataset_files(source: Path, exclude: Iterable[Path] = ()) -> list[Path]:
    """Return the image and array files at or under `source`, outside `exclude` and acc3d's runs and benchmarks.

    Images that one of acc3d's models generated are excluded, unless `source` has no other data.
    """
    paths = find_files(source, [*exclude, *find_generated_directories(source)]) if source.is_dir() else [source]
    paths = [path for path in paths if path.suffix.lower() in (*IMAGE_SUFFIXES, *ARRAY_SUFFIXES)]
    user_paths = []
    for directory, directory_paths in groupby(paths, key=lambda path: path.parent):
        is_rendered = has_json_key(directory / CAMERAS_FILE, "render")
        generated_names = {} if is_rendered else read_manifest(directory)
        user_paths += [path for path in directory_paths if path.name not in generated_names]
    if 0 < len(user_paths) < len(paths):
        logger.warning("Skipping %d images in %s that acc3d generated", len(paths) - len(user_paths), source)
    return user_paths or paths


def list_class_directories(source: Path, paths: Iterable[Path]) -> list[str]:
    """Return the names of the subdirectories of `source` that contain one of `paths`, in numeric order."""
    relative_parts = (path.relative_to(source).parts for path in paths)
    return sorted({parts[0] for parts in relative_parts if len(parts) > 1}, key=get_natural_sort_key)


def infer_unrecorded_class_names(source: Path, directory_names: Sequence[str]) -> list[str]:
    """Return the class order of a checkpoint that records none: lexicographic, without symbolic links."""
    return sorted(name for name in directory_names if not (source / name).is_symlink())
