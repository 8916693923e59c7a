"""The directories of acc3d's training runs and benchmarks, which are excluded from any dataset that contains them."""

import json
from pathlib import Path

from acc3d.discovery import walk_directories
from acc3d.views import CAMERAS_FILE, MESH_FILE

BENCHMARK_FILE = "benchmark.json"
BENCHMARK_DIRECTORIES = ("truth", "rows", "superseded")  # in which a benchmark stores images and meshes


def has_json_key(path: Path, key: str) -> bool:
    """Return whether `path` contains a JSON object with `key`. A missing or corrupt file does not."""
    try:
        record = json.loads(path.read_bytes()) if path.is_file() else None
    except ValueError:
        return False
    return isinstance(record, dict) and key in record


def is_benchmark(directory: Path) -> bool:
    return has_json_key(directory / BENCHMARK_FILE, "protocol")


def is_inferred_mesh(path: Path) -> bool:
    """Return whether `path` is the mesh of an `acc3d infer` result."""
    return path.name == MESH_FILE and all(path.with_name(name).is_file() for name in (CAMERAS_FILE, "report.json"))


def find_generated_directories(root: Path) -> list[Path]:
    """Return the training runs below `root`, and the generated subdirectories of the benchmarks at or below it."""
    generated_directories: list[Path] = []
    for directory, subdirectory_names, file_names in walk_directories(root) if root.is_dir() else ():
        if directory != root and "checkpoints" in subdirectory_names and "config.yaml" in file_names:
            generated_directories.append(directory)
            subdirectory_names.clear()
        elif BENCHMARK_FILE in file_names and is_benchmark(directory):
            generated_directories += [directory / name for name in BENCHMARK_DIRECTORIES]
            subdirectory_names[:] = [name for name in subdirectory_names if name not in BENCHMARK_DIRECTORIES]
    return generated_directories
