"""Geometry metrics of a mesh against its ground truth. A mesh is an array of triangles (F, 3, 3)."""

import numpy as np
import trimesh
from scipy.spatial import KDTree

from acc3d.meshes import Floats, Indices, Mesh
from acc3d.metrics.image_metrics import Masks, Scores, compute_iou
from acc3d.render.raycast import Scene

SAMPLE_POINT_COUNT = 10_000  # query points on each surface
INDEX_POINT_COUNT = 50_000  # surface samples in the KD-tree that finds the triangles near a query point
CANDIDATE_COUNT = 6  # triangles tested per query point
FSCORE_THRESHOLD = 0.02
GRID_RESOLUTION = 128
MAX_RAY_HITS = 128  # surface intersections per ray


def get_triangles(scene: Scene) -> Floats:
    return scene.points.T[scene.mesh.faces]


def compute_geometry_metrics(triangles: Floats | None, target: Floats) -> Scores:
    """Return the Chamfer distance, F-score and volume IoU. `triangles=None` is scored as one point at the origin."""
    target_points = sample_surface_points(target, SAMPLE_POINT_COUNT)[0]
    if triangles is None:
        forward_distances = compute_surface_distances(target, np.zeros((1, 3)))
        backward_distances = np.linalg.norm(target_points, axis=1)
        return {"chamfer": compute_chamfer_distance(forward_distances, backward_distances), "fscore": 0.0, "iou": 0.0}
    forward_distances = compute_surface_distances(target, sample_surface_points(triangles, SAMPLE_POINT_COUNT)[0])
    backward_distances = compute_surface_distances(triangles, target_points)
    vertices = np.concatenate([triangles, target]).reshape(-1, 3)
    iou = compute_volume_iou(triangles, target, vertices.min(0), vertices.max(0), GRID_RESOLUTION)
    return {
        "chamfer": compute_chamfer_distance(forward_distances, backward_distances),
        "fscore": compute_fscore(forward_distances, backward_distances),
        "iou": iou,
    }


def compute_chamfer_distance(forward_distances: Floats, backward_distances: Floats) -> float:
    """Return the average of the two mean distances, which are not squared."""
    return float(forward_distances.mean() + backward_distances.mean()) / 2


def compute_fscore(forward_distances: Floats, backward_distances: Floats) -> float:
    """Return the harmonic mean of the fractions of each surface within `FSCORE_THRESHOLD` of the other."""
    precision = float((forward_distances < FSCORE_THRESHOLD).mean())
    recall = float((backward_distances < FSCORE_THRESHOLD).mean())
    return 2 * precision * recall / (precision + recall) if precision + recall else 0.0


def sample_surface_points(triangles: Floats, point_count: int) -> tuple[Floats, Indices]:
    """Return `point_count` deterministic surface samples, uniform by area, and their face indices."""
    cumulative_areas = np.cumsum(trimesh.triangles.area(triangles))
    faces = np.searchsorted(cumulative_areas, (np.arange(point_count) + 0.5) / point_count * cumulative_areas[-1])
    barycentric_weights = np.random.default_rng(0).dirichlet(np.ones(3), point_count)
    return np.einsum("nc,nck->nk", barycentric_weights, triangles[faces]), faces


def build_kd_tree(points: Floats) -> KDTree:
    """Return a KD-tree of `points`. SciPy's defaults are many times slower for queries far from the surface."""
    return KDTree(points, leafsize=64, compact_nodes=False, balanced_tree=False)


def compute_surface_distances(triangles: Floats, points: Floats) -> Floats:
    """Return the distance from each point to the surface, not to samples of it, so identical surfaces score 0."""
    index_points, faces = sample_surface_points(triangles, INDEX_POINT_COUNT)
    index_points, faces = (
        np.concatenate([index_points, triangles.mean(1)]),
        np.concatenate([faces, np.arange(len(triangles))]),
    )
    candidate_indices = build_kd_tree(index_points).query(points, CANDIDATE_COUNT)[1].ravel()
    query_points = np.repeat(points, CANDIDATE_COUNT, axis=0)
    # trimesh's tolerances are absolute, so small triangles are scaled up by 1e3.
    closest_points = (
        trimesh.triangles.closest_point(triangles[faces[candidate_indices]] * 1e3, query_points * 1e3) / 1e3
    )
    distances = np.fmin(
        np.linalg.norm(closest_points - query_points, axis=1),
        np.linalg.norm(index_points[candidate_indices] - query_points, axis=1),
    )
    return distances.reshape(-1, CANDIDATE_COUNT).min(1)


def compute_volume_iou(triangles: Floats, target: Floats, box_min: Floats, box_max: Floats, resolution: int) -> float:
    """Return the IoU on a voxel grid from `box_min` to `box_max`, or 0 if neither mesh encloses a cell."""
    occupied, target_occupied = (
        compute_occupancy(mesh_triangles, box_min, box_max, resolution) for mesh_triangles in (triangles, target)
    )
    return float(compute_iou(occupied[None], target_occupied[None])[0]) if target_occupied.any() else 0.0


def compute_occupancy(triangles: Floats, box_min: Floats, box_max: Floats, resolution: int) -> Masks:
    """Return the mask (x, y, z) of the grid cells whose center is inside the mesh.

    Each ray accumulates signed surface crossings, and a cell is inside if at least four of its six axis-aligned rays
    have a nonzero winding number. This tolerates overlapping parts, inverted winding and a hole.
    """
    vertices = triangles.reshape(-1, 3)
    scene = Scene.from_mesh(
        Mesh.from_arrays(vertices, np.arange(len(vertices)).reshape(-1, 3), normals=np.ones_like(triangles))
    )
    normal_signs = np.sign(trimesh.triangles.cross(triangles)).astype(np.int8)
    cell_size = np.maximum(box_max - box_min, 1e-9) / resolution
    votes = np.zeros((resolution,) * 3, np.int8)
    for axis, direction in enumerate(np.eye(3)):
        grid_indices = np.insert(np.indices((resolution, resolution)).reshape(2, -1), axis, 0, axis=0).T
        origins, ray_indices = box_min + (grid_indices + 0.5) * cell_size, np.arange(resolution**2)
        origins[:, axis] = vertices[:, axis].min() - 0.01
        # before each cell center, and after the last one
        crossings = np.zeros((resolution**2, resolution + 1), np.int8)
        for _ in range(MAX_RAY_HITS):
            hits = scene.cast_rays(origins[ray_indices], direction)
            ray_indices = ray_indices[hits.mask]
            if not len(ray_indices):
                break
            origins[ray_indices, axis] += hits.distances + 1e-6
            cell_indices = (
                np.rint((origins[ray_indices, axis] - box_min[axis]) / cell_size[axis]).clip(0, resolution).astype(int)
            )
            crossings[ray_indices, cell_indices] += normal_signs[hits.faces, axis]
        winding = crossings.cumsum(1, dtype=np.int8)
        axis_votes = (winding[:, :-1] != 0).astype(np.int8) + (winding[:, :-1] != winding[:, -1:])
        votes += np.moveaxis(axis_votes.reshape(votes.shape), 2, axis)
    return votes >= 4
