"""Measure how often `acc3d mesh` finds the cameras of views that do not state them, and how long reading takes.

    python benchmarks/camera_detection.py SCANS data/scans-test.txt

Each scan `SCANS/<name>.glb` is rendered, and saved in each layout with its azimuths in a random direction. "Flawed"
views are lit from their own camera, and each is warped by about 0.6% of its width.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from acc3d.cameras import decode_normals
from acc3d.errors import Acc3DError
from acc3d.images import composite_on_gray
from acc3d.render.loading import load_mesh
from acc3d.render.raycast import Scene
from acc3d.render.rigs import fit_to_level_rig, render_views
from acc3d.rigs.base import Camera, Rig
from acc3d.rigs.registry import get_rig
from acc3d.view_import.api import import_views

IMAGE_SIZE = 160
LIGHT_DIRECTION = np.array([-0.4, 0.5, 0.77])
LAYOUTS = {  # the rig, the indices of its views, and how they are saved
    "four named files": ("cube", [0, 1, 2, 3], "files"),
    "six named files": ("cube", [0, 1, 2, 3, 4, 5], "files"),
    "Era3D strip": ("era3d", [0, 1, 2, 3, 4, 5], "strip"),
    "sheet of front, side, back": ("cube", [0, 1, 2], "sheet"),
    "sheet of front, side": ("cube", [0, 1], "sheet"),
}


def add_flaws(color: np.ndarray, normal_map: np.ndarray, camera: Camera, rng: np.random.Generator) -> np.ndarray:
    cosines = decode_normals(normal_map[..., :3]) @ (LIGHT_DIRECTION @ camera.rotation)
    shading = (0.65 + 0.4 * cosines.clip(0, 1)) * rng.normal(1, 0.03)
    lit = np.dstack([(color[..., :3] * shading[..., None]).clip(0, 255).astype(np.uint8), color[..., 3]])
    warp = cv2.resize(rng.normal(0, 0.006 * IMAGE_SIZE, (4, 4, 2)), (IMAGE_SIZE,) * 2, interpolation=cv2.INTER_CUBIC)
    coordinates = np.dstack(np.indices((IMAGE_SIZE,) * 2)[::-1]) + warp
    return cv2.remap(lit, coordinates.astype(np.float32), None, cv2.INTER_LINEAR)


def save_views(directory: Path, colors: list[np.ndarray], names: list[str], method: str) -> Path:
    if method == "files":
        for name, color in zip(names, colors, strict=True):
            Image.fromarray(color).save(directory / f"{name}.png", compress_level=1)
        return directory
    if method == "sheet":
        cropped = [color[:, color[..., 3].any(axis=0)] for color in colors]
        colors = [np.pad(color, ((0, 0), (8 + 9 * index, 8), (0, 0))) for index, color in enumerate(cropped)]
    Image.fromarray(composite_on_gray(np.hstack(colors), 127)).save(directory / "views.png", compress_level=1)
    return directory / "views.png"


def classify_result(path: Path, expected: list[Camera], names: list[str], method: str) -> str:
    try:
        imported = import_views(path)
    except Acc3DError:
        return "refused"
    cameras = {each["image"]: (each["azimuth"], each["elevation"]) for each in imported.to_report()["cameras"].values()}
    sources = [f"{name}.png" for name in names] if method == "files" else sorted(cameras)
    if [cameras[source] for source in sources] == [(each.azimuth, each.elevation) for each in expected]:
        return "right"
    return "wrong, warned" if imported.warnings else "wrong"


def reverse_indices(rig: Rig, indices: list[int]) -> list[int]:
    angles = [(camera.azimuth, camera.elevation) for camera in rig.cameras]
    return [angles.index((-angles[index][0] % 360, angles[index][1])) for index in indices]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scans_directory", type=Path)
    parser.add_argument("name_list", type=Path)
    args = parser.parse_args()
    rng, results, seconds = np.random.default_rng(0), defaultdict(list), defaultdict(list)
    for scan_name in args.name_list.read_text().split():
        scene = fit_to_level_rig(Scene.from_mesh(load_mesh(args.scans_directory / f"{scan_name}.glb")))
        view_sets = {name: render_views(scene, name, IMAGE_SIZE) for name in ("cube", "era3d")}
        for layout, (rig_name, indices, method) in LAYOUTS.items():
            rig, views = get_rig(rig_name), view_sets[rig_name]
            names = [rig.view_names[index] for index in indices]
            for quality in ("clean", "flawed"):
                order = reverse_indices(rig, indices) if rng.random() < 0.5 else indices
                cameras, colors = [rig.cameras[index] for index in order], list(views.colors[order])
                if quality == "flawed":
                    colors = [
                        add_flaws(*each, rng) for each in zip(colors, views.get_normals()[order], cameras, strict=True)
                    ]
                with tempfile.TemporaryDirectory() as directory:
                    path, start_time = save_views(Path(directory), colors, names, method), time.process_time()
                    results[layout, quality].append(result := classify_result(path, cameras, names, method))
                    seconds[layout, quality].append(time.process_time() - start_time)
                if result != "right":
                    print(f"{scan_name}: {layout}, {quality}: {result}")
    for key, outcomes in results.items():
        counts = {outcome: outcomes.count(outcome) for outcome in sorted(set(outcomes))}
        print(f"{', '.join(key)}: {counts}, {np.median(seconds[key]):.2f} s of CPU")


if __name__ == "__main__":
    main()
