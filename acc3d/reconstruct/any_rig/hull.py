"""The visual hull of any cameras, and the voxel grid around it."""

from collections.abc import Sequence

import numpy as np

from acc3d.errors import Acc3DError
from acc3d.meshes import Floats
from acc3d.reconstruct.grid import VoxelGrid
from acc3d.reconstruct.posed_view import PosedView

SEARCH_RADIUS = 0.7  # in view widths: half the side of the cube that contains the object
SEARCH_RESOLUTION = 28  # samples along each axis of a box that is searched for the hull
GRID_MARGIN = 1.5  # in cells


def sample_hull(views: Sequence[PosedView], points: Floats, lower_bound: float) -> Floats:
    """Return the signed distances (N,) from `points` to the visual hull. Those below `lower_bound` are upper bounds."""
    distances = views[0].sample_silhouette(points)
    for view in views[1:]:
        indices = np.flatnonzero(distances > lower_bound)
        view_distances = view.sample_silhouette(points.take(indices, axis=0))
        min_distances = np.minimum(distances[indices], view_distances)
        distances[indices] = min_distances
    return distances


def measure_hull(views: Sequence[PosedView]) -> tuple[Floats, float]:
    """Return the minimum and maximum corner (2, 3) of a box around the visual hull, and an estimate of its volume."""
    bounds = np.float32([[-SEARCH_RADIUS] * 3, [SEARCH_RADIUS] * 3])
    for _ in range(2):
        axes = np.linspace(bounds[0], bounds[1], SEARCH_RESOLUTION, dtype=np.float32).T
        points = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 3)
        steps = axes[:, 1] - axes[:, 0]
        tolerance = 0.6 * float(steps.max())
        distances = sample_hull(views, points, -tolerance)
        points = points[distances > -tolerance]
        if not len(points):
            raise Acc3DError(f"the {len(views)} silhouettes share no volume: they do not show one object")
        bounds = np.stack([points.min(axis=0) - steps / 2, points.max(axis=0) + steps / 2])
    return bounds, float(np.prod(steps) * max(int(np.count_nonzero(distances > -tolerance / 2)), 1))


def create_grid(bounds: Floats, resolution: float, max_cell_count: float) -> VoxelGrid:
    """Return a grid centered on `bounds`, with `resolution` cells per unit, or fewer to keep to `max_cell_count`."""
    extents = bounds[1] - bounds[0]
    resolution = int(min(resolution, (max_cell_count / np.prod(extents)) ** (1 / 3)))
    side_lengths = np.ceil(extents * resolution + 2 * GRID_MARGIN)
    x, y, z = (
        (center + (np.arange(length) - (length - 1) / 2) / resolution).astype(np.float32)
        for center, length in zip(bounds.mean(axis=0), side_lengths, strict=True)
    )
    return VoxelGrid(x, y, z, resolution)


def list_cell_centers(grid: VoxelGrid) -> Floats:
    """Return the world positions (y, z, x, 3) of all cells of `grid`."""
    y, z, x = np.meshgrid(grid.y, grid.z, grid.x, indexing="ij", copy=False)
    return np.stack([x, y, z], axis=-1)


def compute_cell_coordinates(grid: VoxelGrid, points: Floats) -> Floats:
    """Return the fractional indices (3, N), in the order (y, z, x), of world `points` (N, 3)."""
    return (points.T[[1, 2, 0]] - np.float32([[grid.y[0]], [grid.z[0]], [grid.x[0]]])) * grid.size
