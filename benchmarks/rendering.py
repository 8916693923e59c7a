"""Time `acc3d render`, and measure the memory that listing a training set takes.

python benchmarks/rendering.py speed MESHES [--objects 4 40] [--rig level]
python benchmarks/rendering.py memory [--objects 1000 100000]
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from acc3d.data.discovery import find_examples, group_by_object
from acc3d.render.dataset import render_dataset
from acc3d.render.sources import find_meshes


def benchmark_speed(temporary_directory: Path, mesh_directory: Path, object_counts: list[int], rig: str) -> None:
    """Time the full command, including startup. Larger counts repeat the smallest count's meshes, for an equal mix."""
    mesh_paths = list(find_meshes(mesh_directory).values())
    selected_paths = [mesh_paths[index * len(mesh_paths) // min(object_counts)] for index in range(min(object_counts))]
    for object_count in object_counts:
        directory = temporary_directory / f"meshes-{object_count}"
        directory.mkdir()
        for object_index in range(object_count):
            mesh_path = selected_paths[object_index % len(selected_paths)]
            (directory / f"{object_index:06d}{mesh_path.suffix}").symlink_to(mesh_path.resolve())
        command = [
            sys.executable,
            "-m",
            "acc3d",
            "render",
            directory,
            "--out",
            temporary_directory / f"data-{object_count}",
            "--rig",
            rig,
        ]
        start_time = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - start_time
        print(f"{object_count} objects: {seconds:.1f} s, {seconds / object_count:.2f} s an object")


def benchmark_memory(temporary_directory: Path, object_counts: list[int]) -> None:
    """Measure dataset listing, with every object a symbolic link to one view set that has five inputs."""
    (template_directory,) = render_dataset(None, temporary_directory / "model", size=16, shapes=1)
    for object_count in object_counts:
        root = temporary_directory / f"data-{object_count}"
        root.mkdir()
        for object_index in range(object_count):
            (root / f"{object_index:032x}").symlink_to(template_directory)
        with ProcessPoolExecutor(1) as executor:
            print(executor.submit(measure_dataset_loading, root).result())


def measure_dataset_loading(root: Path) -> str:
    start_time = time.process_time()
    objects = group_by_object(find_examples(root))
    training_examples = objects[64:].examples
    seconds = time.process_time() - start_time
    for example in training_examples[:: max(1, len(training_examples) // 100)]:
        example.read_views(16)
    peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts kilobytes
    return f"{len(objects)} objects: listed in {seconds:.1f} s of CPU time, peak memory {peak_megabytes:.0f} MB"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=("speed", "memory"))
    parser.add_argument("meshes", nargs="?", type=Path, help="a directory of GLB files")
    parser.add_argument("--objects", type=int, nargs="+")
    parser.add_argument("--rig", default="level")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        if args.benchmark == "speed":
            benchmark_speed(Path(temporary_directory), args.meshes, args.objects or [4, 40], args.rig)
        else:
            benchmark_memory(Path(temporary_directory), args.objects or [1000, 100_000])
