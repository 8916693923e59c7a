"""The solid as a field: the shape network's coarse estimate, with the detail of the silhouettes."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np
from scipy import ndimage

from acc3d.meshes import Floats
from acc3d.reconstruct.any_rig.features import HULL_MARGIN, compute_features, create_feature_grid
from acc3d.reconstruct.any_rig.hull import create_grid, list_cell_centers, measure_hull, sample_hull
from acc3d.reconstruct.any_rig.network import build_levels, evaluate_network, load_weights
from acc3d.reconstruct.arrays import compute_ramp, dilate_image, resize_image
from acc3d.reconstruct.grid import VoxelGrid
from acc3d.reconstruct.laplacian import solve_laplacian_system
from acc3d.reconstruct.posed_view import PosedView, compute_pixel_indices, sample_image

VOXEL_COUNT = 36_000  # inside the hull, for the shape network
MAX_FINE_CELL_COUNT = 1_500_000
FINE_RESOLUTION_RATIO = 2  # of the output grid to the network's
COVERAGE_DEPTH = 0.8  # in cells: how far inside the solid each ray of a silhouette must get
BLUR_SIGMA = 0.7  # in cells of the network's grid, for surfaces away from the hull
# Where the network is undecided, its output is near 0 and would leave pits, most of all in a bulky object. So a bias is
# added, which is interpolated by the hull's inscribed radius. Both are in cells.
BIAS_HULL_RADII, SOLID_BIASES = (9, 18), (0.15, 0.8)
MIN_OPENING_COSINE = 0.25  # between the vertical and a view that looks into a pocket
MIN_PARALLEL_COSINE = 0.96  # views that are all this close to one axis give no depth
INFLATION_SIZE = 128  # pixels


def estimate_field(views: Sequence[PosedView], tolerance: float) -> tuple[VoxelGrid, Floats, Floats]:
    """Return a grid, the field of the solid on it, and the field of the visual hull.

    The silhouettes of `views` were dilated by `tolerance` view widths, which the solid need not cover.
    """
    bounds, hull_volume = measure_hull(views)
    coarse_grid = create_feature_grid(bounds, hull_volume, VOXEL_COUNT)
    coarse_field, coarse_hull = _predict_field(views, coarse_grid)
    grid = create_grid(bounds, FINE_RESOLUTION_RATIO * coarse_grid.size, MAX_FINE_CELL_COUNT)
    cell_ratio = grid.size / coarse_grid.size
    field, hull = (_resample_field(values * cell_ratio, coarse_grid, grid) for values in (coarse_field, coarse_hull))
    is_near_hull = hull > -cell_ratio
    points = list_cell_centers(grid)[is_near_hull]
    hull_values = sample_hull(views, points, -2 / grid.size) * grid.size
    # Where the solid touches the hull, it takes on the detail that the coarse grid could not resolve.
    detail_weights = compute_ramp((hull - field)[is_near_hull] / cell_ratio, 1.5, 0.5)
    values = field[is_near_hull] + detail_weights * (hull_values - hull[is_near_hull])
    is_candidate = hull_values > -1
    values[is_candidate] += _compute_coverage_deficits(
        views, points[is_candidate], values[is_candidate], hull_values[is_candidate], grid.size, tolerance
    )
    hull[is_near_hull], field[is_near_hull] = hull_values, values
    return grid, np.minimum(field, hull), hull


def _predict_field(views: Sequence[PosedView], grid: VoxelGrid) -> tuple[Floats, Floats]:
    """Return the solid's field and the hull's field on the coarse `grid`."""
    directions = np.stack([view.projection.rotation[2] for view in views])
    if np.abs(directions @ directions[0]).min() > MIN_PARALLEL_COSINE:
        points = list_cell_centers(grid)
        hull = sample_hull(views, points.reshape(-1, 3), -np.inf).reshape(points.shape[:3]) * grid.size
        field = _inflate_silhouette(views[0], points.reshape(-1, 3)).reshape(hull.shape) * grid.size
        return np.minimum(field, hull), hull
    features, hull = compute_features([replace(view, normals=None) for view in views], grid)  # as in training
    mask = hull > -HULL_MARGIN
    carved_depths = np.zeros_like(hull)
    distances = evaluate_network(load_weights(), features, build_levels(mask))
    distances += np.interp(hull.max(), BIAS_HULL_RADII, SOLID_BIASES)
    carved_depths[mask] = np.maximum(hull[mask] - distances, 0)
    carved_depths = np.where(mask, carved_depths, ndimage.maximum_filter(carved_depths, 3))
    field = np.clip(hull - carved_depths, -8, 4)
    field += compute_ramp(carved_depths, 0, 1) * (ndimage.gaussian_filter(field, BLUR_SIGMA) - field)
    return np.minimum(fill_pockets(field, directions), hull), hull


def fill_pockets(field: Floats, view_directions: Floats) -> Floats:
    """Return `field` with the cells filled that are enclosed along at least five of the six axis directions.

    The network can mistake a solid of revolution for a thin-walled vessel. A pocket that opens upward or downward is
    kept if one of `view_directions` (V, 3) looks into it.
    """
    is_wall = field > -0.5
    wall_counts = np.zeros(field.shape, np.int8)
    for axis, sign in product(range(3), (1, -1)):
        is_blocked = np.logical_or.accumulate(np.flip(is_wall, axis) if sign > 0 else is_wall, axis=axis)
        is_blocked = np.flip(is_blocked, axis) if sign > 0 else is_blocked
        is_observed = axis == 0 and (sign * view_directions[:, 1]).max() > MIN_OPENING_COSINE
        wall_counts += np.where(is_blocked, np.int8(1), np.int8(-1 if is_observed else 0))
    pocket_fractions = ndimage.gaussian_filter(((wall_counts >= 5) & ~is_wall).astype(np.float32), 1)
    return field + np.maximum(2 - field, 0) * compute_ramp(pocket_fractions, 0.05, 0.3)


def _inflate_silhouette(view: PosedView, points: Floats) -> Floats:
    """Return a field (N,) at `points` whose solid is symmetric in depth, and round across each part of the silhouette.

    Its squared half thickness solves the Poisson equation Δu = -2, which makes a strip a circular cylinder.
    """
    is_inside = dilate_image(resize_image(view.silhouette_sdf, INFLATION_SIZE) > 0, 1).ravel()
    indices = np.arange(INFLATION_SIZE**2).reshape(INFLATION_SIZE, -1)
    start, end = (
        np.r_[indices[:-1].ravel(), indices[:, :-1].ravel()],
        np.r_[indices[1:].ravel(), indices[:, 1:].ravel()],
    )
    anchor_weights, sources = np.where(is_inside, 1e-4, 1e3), 2.0 * is_inside[:, None]
    squares = solve_laplacian_system(
        start, end, np.ones(len(start)), np.zeros((len(start), 1)), anchor_weights, sources, 2 * INFLATION_SIZE
    )
    half_thicknesses = np.sqrt(squares.clip(0)).reshape(indices.shape) * view.projection.width / INFLATION_SIZE
    coordinates, depths = view.projection.project_points(points)
    return sample_image(half_thicknesses.astype(np.float32), coordinates) - np.abs(depths)


def _resample_field(field: Floats, source: VoxelGrid, target: VoxelGrid) -> Floats:
    """Return `field` on the grid `target`, by separable Catmull-Rom interpolation with clamped borders."""
    for source_axis, target_axis in ((source.y, target.y), (source.z, target.z), (source.x, target.x)):
        offsets = np.abs(np.clip(target_axis, source_axis[0], source_axis[-1]) - source_axis[:, None]) * source.size
        inner_weights = (1.5 * offsets - 2.5) * offsets**2 + 1
        weights = np.where(offsets < 1, inner_weights, -0.5 * (offsets - 1) * np.minimum(offsets - 2, 0) ** 2)
        field = np.tensordot(field, weights / weights.sum(axis=0), (0, 0))
    return field


def _compute_coverage_deficits(
    views: Sequence[PosedView], points: Floats, values: Floats, hull_values: Floats, resolution: int, tolerance: float
) -> Floats:
    """Return the increase (N,) of the field `values` at `points` that makes every ray through the hull hit the solid.

    This keeps thin parts, each at the depth where the network finds it most likely (after Kolev and Cremers, 2008).
    """
    deficits = np.zeros_like(values)
    for view in views:
        image_size = view.projection.compute_image_size(0.9 * resolution)
        pixel_indices = compute_pixel_indices(view.projection.project_points(points)[0], image_size)
        ray_maxima, ray_targets = np.full((2, image_size**2), -99, np.float32)
        np.maximum.at(ray_maxima, pixel_indices, np.minimum(values, hull_values + 1))
        np.maximum.at(ray_targets, pixel_indices, np.minimum(hull_values, COVERAGE_DEPTH))
        contour_distances = (resize_image(view.silhouette_sdf, image_size).ravel() - tolerance) * resolution
        np.minimum(ray_targets, contour_distances + 0.4, out=ray_targets)
        ray_deficits = np.maximum(ray_targets - ray_maxima, 0) * compute_ramp(ray_targets, -0.5, 0)
        np.maximum(deficits, ray_deficits.take(pixel_indices), out=deficits)
    return deficits
