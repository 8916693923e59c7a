"""Time or score `acc3d mesh` on color-only views of several rigs.

    python benchmarks/meshing_rigs.py [--repeats N]           time a generated shape at 256, 512 and 2048 px
    python benchmarks/meshing_rigs.py --scans DIR [--list F]  score DIR/NAME.glb for each name in the list

Each timed run is a new process. The scores are taken from eight directions that no rig has: the Chamfer distance
between the visible surfaces, divided by that of the rig's visual hull, and the PSNR on white.
"""

import argparse
import tempfile
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from meshing import measure_mesh_command
from scipy.spatial import cKDTree

from acc3d import mesh_views
from acc3d.reconstruct.any_rig.hull import create_grid, list_cell_centers, measure_hull, sample_hull
from acc3d.reconstruct.any_rig.preparation import prepare_posed_views
from acc3d.reconstruct.posed_view import Projection
from acc3d.reconstruct.raycast_scene import build_scene
from acc3d.render.loading import load_mesh
from acc3d.render.raycast import CENTER_SAMPLE, Scene
from acc3d.render.rigs import fit_to_level_rig, render_views
from acc3d.rigs.base import Camera
from acc3d.synthetic.shapes import generate_shape
from acc3d.views import Views

RIG_IMAGE_SIZES = {"zero123plus": 320, "cube": 512, "turnaround": 512}  # for scoring
TIMED_IMAGE_SIZES = (256, 512, 2048)
UNSEEN_CAMERAS = [Camera(str(index), 22.5 + 45 * index, 15) for index in range(8)]
SCORE_IMAGE_SIZE = 384
HULL_RESOLUTION = 160
QUERY_STRIDE = 16


def render_color_views(scene: Scene, rig_name: str, image_size: int) -> Views:
    return replace(render_views(scene, rig_name, image_size), normals=None)


def build_hull_scene(views: Views) -> Scene:
    posed_views = prepare_posed_views(views)
    grid = create_grid(measure_hull(posed_views)[0], HULL_RESOLUTION, np.inf)
    points = list_cell_centers(grid)
    field = sample_hull(posed_views, points.reshape(-1, 3), -2 / grid.size).reshape(points.shape[:3])
    return build_scene(grid.extract_surface(field * grid.size))


def observe_scene(scene: Scene) -> tuple[np.ndarray, np.ndarray]:
    """Return the points (N, 3) that the unseen cameras see, and their images (8, S, S, 3) on white."""
    points, images = [], []
    for camera in UNSEEN_CAMERAS:
        buffers = scene.render_view(camera.rotation, SCORE_IMAGE_SIZE, sample_offsets=CENTER_SAMPLE)
        coordinates = (np.argwhere(buffers.mask) + 0.5) / SCORE_IMAGE_SIZE - 0.5
        points.append(Projection.from_camera(camera).unproject_points(coordinates, buffers.depth[buffers.mask]))
        images.append(np.where(buffers.mask[..., None], buffers.colors, 1))
    return np.concatenate(points)[::3], np.stack(images)


def compute_chamfer(first: np.ndarray, second: np.ndarray) -> float:
    pairs = ((first, second), (second, first))
    return float(np.mean([cKDTree(target).query(source[::QUERY_STRIDE])[0].mean() for source, target in pairs]))


def score_scan(path: Path) -> list[tuple[float, float, float]]:
    """Return the mesh's Chamfer distance, the hull's, and the PSNR, for each rig."""
    scene = fit_to_level_rig(Scene.from_mesh(load_mesh(path)))
    true_points, true_images = observe_scene(scene)
    scores = []
    for rig_name, image_size in RIG_IMAGE_SIZES.items():
        views = render_color_views(scene, rig_name, image_size)
        with tempfile.TemporaryDirectory() as directory:
            mesh_views(views, mesh_path := Path(directory) / "mesh.glb")
            points, images = observe_scene(Scene.from_mesh(load_mesh(mesh_path)))
        hull_chamfer = compute_chamfer(true_points, observe_scene(build_hull_scene(views))[0])
        psnr = -10 * np.log10(np.mean((images - true_images) ** 2))
        scores.append((compute_chamfer(true_points, points), hull_chamfer, psnr))
    return scores


def print_scores(paths: list[Path]) -> None:
    print("| rig | Chamfer | over the hull's | PSNR |\n|---|---:|---:|---:|")
    rig_scores = np.array([score_scan(path) for path in paths]).transpose(1, 2, 0)
    for rig_name, (chamfers, hull_chamfers, psnrs) in zip(RIG_IMAGE_SIZES, rig_scores, strict=True):
        print(f"| {rig_name} | {chamfers.mean():.4f} | {np.mean(chamfers / hull_chamfers):.2f} | {psnrs.mean():.1f} |")


def print_times(repeat_count: int) -> None:
    scene = fit_to_level_rig(Scene.from_mesh(generate_shape(0, 0)))
    for run_index, (rig_name, image_size) in enumerate(product(RIG_IMAGE_SIZES, TIMED_IMAGE_SIZES)):
        with tempfile.TemporaryDirectory() as directory:
            render_color_views(scene, rig_name, image_size).save(directory)
            runs = [measure_mesh_command(Path(directory)) for _ in range(repeat_count)]
        if not run_index:
            print("| views |", " | ".join(runs[0]), "|\n|---|" + "---:|" * len(runs[0]))
        medians = (f"{np.median([run[name] for run in runs]):.2f}" for name in runs[0])
        print(f"| {rig_name}, {image_size} px |", " | ".join(medians), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scans", type=Path, metavar="DIR", help="score the meshes in DIR, and time nothing")
    parser.add_argument("--list", type=Path, default=Path(__file__).parents[1] / "data" / "scans-test.txt")
    parser.add_argument("--repeats", type=int, default=3, help="runs at each size; the median is shown (default: 3)")
    args = parser.parse_args()
    if args.scans:
        print_scores([args.scans / f"{name}.glb" for name in args.list.read_text().split()])
    else:
        print_times(args.repeats)


if __name__ == "__main__":
    main()
