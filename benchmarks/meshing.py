"""Time `acc3d mesh` on Era3D's 12 views, for every format and several sizes, side by side with another checkout.

    python benchmarks/meshing.py [MESH] [--baseline CHECKOUT] [--sizes PX ...] [--formats SUFFIX ...] [--repeats N]

Each run is a new process, so its time and peak memory include starting Python. The runs of the two checkouts alternate.
The views are misregistered like generated ones, so that every stage runs, unless `--rendered` is given.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

from acc3d.images import composite_on_white
from acc3d.mesh_options import FORMATS
from acc3d.render.loading import load_mesh
from acc3d.render.raycast import Scene
from acc3d.render.rigs import fit_to_level_rig, render_view_set
from acc3d.synthetic.shapes import generate_shape
from acc3d.views import VIEW_FILES

CHECKOUT = Path(__file__).resolve().parents[1]
WALL_TIME, CPU_TIME, PEAK_MEMORY = "seconds", "CPU seconds", "peak GB"

Metrics = dict[str, float]


def write_views(scene: Scene, image_size: int, directory: Path, is_rendered: bool) -> None:
    """Write 12 images. Unless `is_rendered`, each view is shifted by about 0.5% of its width, and has no alpha."""
    rng = np.random.default_rng(0)
    images = render_view_set(scene, "aligned", image_size, rng)[0].images
    shifts = np.tile(rng.normal(0, 0.005 * image_size, (6, 2)), (2, 1))
    for name, image, shift in zip(VIEW_FILES, images, shifts, strict=True):
        pixels = image if is_rendered else ndimage.shift(composite_on_white(image), (*shift, 0), order=1, cval=255)
        Image.fromarray(pixels).save(directory / name)


def measure_mesh_command(views_directory: Path, suffix: str = ".glb", checkout: Path = CHECKOUT) -> Metrics:
    """Return the totals and the seconds per stage of one run, or nothing if `checkout` fails on it."""
    with tempfile.TemporaryDirectory() as output_directory:
        output_path = Path(output_directory, f"mesh{suffix}")
        command = [sys.executable, "-m", "acc3d", "mesh", str(views_directory), "--out", str(output_path), "--json"]
        environment = os.environ | {"PYTHONPATH": str(checkout)}
        start_time = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=checkout, env=environment) as process:
            output = process.stdout.read()
            _, exit_status, usage = os.wait4(process.pid, 0)
        wall_time = time.perf_counter() - start_time
    if exit_status:
        return {}
    peak_memory = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    totals = {WALL_TIME: wall_time, CPU_TIME: usage.ru_utime + usage.ru_stime, PEAK_MEMORY: peak_memory}
    return totals | json.loads(output)["seconds"]


def compute_medians(runs: list[Metrics]) -> Metrics:
    return {name: float(np.median([run[name] for run in runs])) for name in runs[0]} if all(runs) else {}


def format_row(image_size: int, suffix: str, current: Metrics, baseline: Metrics) -> str:
    totals = [metrics.get(name) for metrics in (current, baseline) for name in (WALL_TIME, CPU_TIME, PEAK_MEMORY)]
    speedup = baseline[WALL_TIME] / current[WALL_TIME] if current and baseline else None
    cells = ["" if value is None else f"{value:.2f}" for value in (*totals, speedup)]
    stages = ", ".join(f"{name} {seconds:.2f}" for name, seconds in list(current.items())[3:])
    return f"| {image_size} | {suffix} | {' | '.join(cells)} | {stages or 'failed'} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("mesh", nargs="?", type=Path, help="the mesh to render (default: a generated shape)")
    parser.add_argument("--baseline", type=Path, metavar="CHECKOUT", help="another checkout of acc3d to compare with")
    parser.add_argument("--sizes", type=int, nargs="+", default=[256, 512, 2048], metavar="PX")
    parser.add_argument("--formats", nargs="+", default=FORMATS, choices=FORMATS)
    parser.add_argument("--rendered", action="store_true", help="use exact views, which need no alignment")
    parser.add_argument("--repeats", type=int, default=3, help="runs for each row; the median is shown (default: 3)")
    args = parser.parse_args()
    scene = fit_to_level_rig(Scene.from_mesh(load_mesh(args.mesh) if args.mesh else generate_shape(0, 0)))
    headers = [f"{prefix}{name}" for prefix in ("", "baseline ") for name in (WALL_TIME, CPU_TIME, PEAK_MEMORY)]
    print(f"| px | format | {' | '.join(headers)} | speedup | seconds by stage |\n|---:|---|{'---:|' * 7}---|")
    for image_size in args.sizes:
        with tempfile.TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            write_views(scene, image_size, directory, args.rendered)
            for suffix in args.formats:
                runs, baseline_runs = [], []
                for _ in range(args.repeats):
                    runs.append(measure_mesh_command(directory, suffix))
                    baseline_runs.append(
                        measure_mesh_command(directory, suffix, args.baseline.resolve()) if args.baseline else {}
                    )
                print(format_row(image_size, suffix, compute_medians(runs), compute_medians(baseline_runs)), flush=True)


if __name__ == "__main__":
    main()
