"""Write training samples for the shape network: voxel features, and the true signed distance of each voxel.

    python pipelines/shape_network/generate_samples.py SCAN_DIRECTORY SAMPLE_DIRECTORY [--count N]

SCAN_DIRECTORY holds NAME.glb for each line of data/scans-train.txt. A sample depends only on its index.
"""

import argparse
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from scipy.spatial import cKDTree
from scipy.spatial.transform import Rotation

from acc3d.cameras import compute_camera_rotation
from acc3d.reconstruct.any_rig.features import HULL_MARGIN, compute_features, create_feature_grid
from acc3d.reconstruct.any_rig.hull import list_cell_centers, measure_hull
from acc3d.reconstruct.arrays import (
    blur_image,
    compute_distance_transform,
    compute_dot,
    dilate_image,
    fill_nearest,
    resize_image,
    sample_bilinear,
)
from acc3d.reconstruct.grid import VoxelGrid
from acc3d.reconstruct.posed_view import PosedView, Projection, sample_nearest
from acc3d.render.lighting import Light
from acc3d.render.loading import load_mesh
from acc3d.render.raycast import CENTER_SAMPLE, Scene
from acc3d.render.rigs import fit_to_level_rig
from acc3d.rigs.base import Camera
from acc3d.synthetic.shapes import generate_shape

SCAN_LIST = Path(__file__).parents[2] / "data" / "scans-train.txt"
SHAPE_SEED = 17
IMAGE_SIZE = 192
SCAN_PROBABILITY = 0.35
FLAW_PROBABILITY = 0.25
FIRST_INCONSISTENT_INDEX = 400  # from this sample on, most have colors that differ between the views
MAX_DISTANCE = 3  # in cells
DEPTH_CAMERAS = [Camera("", 45 + 90 * index, elevation) for index in range(4) for elevation in (40, -30)] + [
    Camera("", *angles) for angles in ((0, 5), (90, 5), (180, 5), (270, 5), (0, 90), (0, -90))
]


@cache
def load_scan(path: Path) -> Scene:
    return Scene.from_mesh(load_mesh(path))


def sample_scene(scan_directory: Path, index: int, rng: np.random.Generator) -> Scene:
    """Return a scan or a procedural shape, stretched, rotated and normalized."""
    if rng.random() < SCAN_PROBABILITY:
        names = SCAN_LIST.read_text().split()
        families = [name.rsplit("_", 1)[-1] for name in names]  # near-duplicates share one unit of probability
        weights = np.array([(1 if "ycb" in name else 3) / families.count(name.rsplit("_", 1)[-1]) for name in names])
        scene = load_scan(scan_directory / f"{rng.choice(names, p=weights / weights.sum())}.glb")
        tilt = Rotation.create_group("O")[int(rng.integers(24))].as_matrix() if rng.random() < 0.4 else np.eye(3)
    else:
        scene, tilt = Scene.from_mesh(generate_shape(SHAPE_SEED, index)), np.eye(3)
    azimuth = 90 * rng.integers(4) + rng.normal(0, rng.choice([1, 5, 45]))
    stretch = np.diag(np.exp(rng.normal(0, 0.12, 3)))
    return fit_to_level_rig(scene.apply_transform(compute_camera_rotation(azimuth) @ stretch @ tilt))


def sample_cameras(rng: np.random.Generator) -> list[Camera]:
    """Return the cameras of a common rig, or random ones."""
    level = [(azimuth, 0) for azimuth in (0, 90, 180, 270)]
    count = int(rng.integers(3, 11))
    layouts = [
        (0.3, level, None),
        (0.22, [*level, (0, 90), (0, -90)], None),
        (0.25, [(30 + 60 * index, (20, -10)[index % 2]) for index in range(6)], 30),
        (0.06, [*level, (45, 0), (315, 0)], None),
        (0.05, level[: rng.integers(2, 4)], None),
        (0.03, level, 40),
        (0.09, [(360 * index / count + rng.normal(0, 10), rng.normal(10, 20)) for index in range(count)], 40),
    ]
    _, angles, field_of_view = layouts[rng.choice(len(layouts), p=[layout[0] for layout in layouts])]
    return [Camera("", azimuth, elevation, field_of_view) for azimuth, elevation in angles]


def render_posed_views(scene: Scene, flaw_probability: float, rng: np.random.Generator) -> list[PosedView]:
    """Render `scene` under fixed lighting. Flawed views are also warped, and lit from each camera."""
    is_flawed = rng.random() < flaw_probability
    light, warp_sigma = Light.from_rng(rng), rng.uniform(0.001, 0.006) * IMAGE_SIZE
    baked_light = rng.normal([0, 0.06, 0], 0.06) * rng.choice([0, 0.5, 1, 2])
    noise = rng.standard_normal((IMAGE_SIZE, IMAGE_SIZE, 3), np.float32) * rng.uniform(0, 0.015)
    views = []
    for camera in sample_cameras(rng):
        buffers = scene.render_view(
            camera.rotation, IMAGE_SIZE, focal_length=camera.focal_length, sample_offsets=CENTER_SAMPLE
        )
        colors = buffers.colors * (0.95 + buffers.normals @ baked_light.astype(np.float32))[..., None]
        if is_flawed:
            colors = (colors + light.shade_view(buffers, camera.rotation)) * (rng.normal(1, 0.03) / 2)
        colors = fill_nearest(colors, buffers.mask) + np.roll(noise, rng.integers(noise.size))
        distances = compute_distance_transform(buffers.mask) - compute_distance_transform(~buffers.mask)
        sdf = blur_image(distances - np.sign(distances) / 2, 0.7) / IMAGE_SIZE
        if is_flawed:
            warp = resize_image(rng.normal(0, warp_sigma, (4, 4, 2)), IMAGE_SIZE)
            pixels = np.moveaxis(np.indices(sdf.shape), 0, -1) + warp
            colors, sdf = sample_bilinear(colors, pixels), sample_bilinear(sdf, pixels) + warp_sigma / IMAGE_SIZE / 2
        views.append(PosedView(Projection.from_camera(camera), sdf.astype(np.float32), colors.clip(0, 1)))
    return views


def perturb_colors(views: list[PosedView], rng: np.random.Generator) -> list[PosedView]:
    """Imitate generated and drawn views: each has its own tint, shadows and warp, and may have outlines."""
    gain_sigma, warp_sigma = rng.uniform(0.03, 0.25), rng.uniform(0, 0.012) * IMAGE_SIZE
    outline_width = rng.uniform(0.004, 0.012) * (rng.random() < 0.2)
    perturbed_views = []
    for view in views:
        warp = resize_image(rng.normal(0, warp_sigma, (9, 9, 2)), IMAGE_SIZE)
        colors = sample_bilinear(view.colors, np.moveaxis(np.indices(warp.shape[:2]), 0, -1) + warp)
        log_gains = rng.normal(0, 1, (7, 7, 1)) / 2 + rng.normal(0, 1) + rng.normal(0, 0.2, 3)
        colors *= resize_image(np.exp(gain_sigma * log_gains), IMAGE_SIZE)
        if outline_width:
            colors[view.silhouette_sdf < outline_width] = 0.05
        perturbed_views.append(replace(view, colors=colors.clip(0, 1)))
    return perturbed_views


def compute_true_distances(scene: Scene, grid: VoxelGrid, mask: np.ndarray) -> np.ndarray:
    """Return the signed distances (N,), in cells, of the voxels in `mask`. A voxel that no camera sees is inside."""
    points = list_cell_centers(grid)[mask]
    is_inside = np.ones(len(points), bool)
    surface_points, surface_normals = [], []
    for camera in DEPTH_CAMERAS:
        image_size = grid.size
        buffers = scene.render_view(camera.rotation, image_size, sample_offsets=CENTER_SAMPLE)
        projection = Projection.from_camera(camera)
        coordinates, depths = projection.project_points(points)
        nearest_depths = dilate_image(np.where(buffers.mask, buffers.depth, -9), 1)
        is_inside &= depths < sample_nearest(nearest_depths, coordinates)
        pixels = ((np.argwhere(buffers.mask) + 0.5) / image_size - 0.5).astype(np.float32)
        surface_points.append(projection.unproject_points(pixels, buffers.depth[buffers.mask]))
        surface_normals.append(buffers.normals[buffers.mask])
    cloud, normals = np.concatenate(surface_points), np.concatenate(surface_normals)
    tree = cKDTree(cloud, balanced_tree=False, compact_nodes=False)
    distances, nearest = tree.query(points, eps=0.3, distance_upper_bound=MAX_DISTANCE / grid.size)
    nearest, distances = np.minimum(nearest, len(cloud) - 1), np.minimum(distances * grid.size, MAX_DISTANCE)
    plane_distances = compute_dot(cloud[nearest] - points, normals[nearest]) * grid.size
    is_near = (distances < 0.7) | ((distances < 2) & (np.abs(plane_distances) > 0.6 * distances))
    return np.where(is_near & is_inside, plane_distances, np.where(is_inside, distances, -distances))


def write_sample(scan_directory: Path, path: Path, index: int) -> None:
    rng = np.random.default_rng([SHAPE_SEED, index, 1])
    scene = sample_scene(scan_directory, index, rng)
    is_inconsistent = index >= FIRST_INCONSISTENT_INDEX and index % 5 < 3
    views = render_posed_views(scene, 3 * FLAW_PROBABILITY if is_inconsistent else FLAW_PROBABILITY, rng)
    views = perturb_colors(views, rng) if is_inconsistent else views
    grid = create_feature_grid(*measure_hull(views), rng.uniform(12_000, 28_000))
    features, hull = compute_features(views, grid)
    mask = hull > -HULL_MARGIN
    distances = compute_true_distances(scene, grid, mask)
    np.savez(path, mask=mask, features=features.astype(np.float16), distances=distances.astype(np.float16))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scan_directory", type=Path)
    parser.add_argument("sample_directory", type=Path)
    parser.add_argument("--count", type=int, default=900, help="the number of samples (default: 900)")
    args = parser.parse_args()
    args.sample_directory.mkdir(parents=True, exist_ok=True)
    for index in range(args.count):
        if not (path := args.sample_directory / f"{index:05}.npz").exists():
            write_sample(args.scan_directory, path, index)


if __name__ == "__main__":
    main()
