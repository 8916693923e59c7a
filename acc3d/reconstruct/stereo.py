"""Depth estimation for each view, by stereo matching along image rows.

A surface point has the same row, normal and color in every view in which it is visible. This defines a cost for each
pixel and depth. The costs are aggregated along the slopes given by the normals, so that the depth of a smooth patch is
estimated jointly.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import as_strided

from acc3d.cameras import compute_pixel_centers
from acc3d.meshes import Floats, Indices
from acc3d.reconstruct.aggregation import MAX_SLOPE, Costs, aggregate_costs, build_paths
from acc3d.reconstruct.arrays import (
    Mask,
    compute_dot,
    compute_norm,
    compute_ramp,
    dilate_image,
    fill_nearest,
    sample_bilinear,
)
from acc3d.reconstruct.laplacian import solve_laplacian_system
from acc3d.reconstruct.maps import NEIGHBOR_VIEWS, NONPARALLEL_VIEWS, ROTATIONS, VIEW_DIRECTIONS, ViewMaps
from acc3d.reconstruct.parallel import map_in_threads

MATCH_REWARD = 60  # for a pixel whose features equal those of its correspondence in one other view
OUTSIDE_PENALTY = 120  # for a point outside the silhouette of one other view
# Per view width of distance from the camera. They break ties toward removing the least volume.
DEPTH_PENALTY, NOISY_DEPTH_PENALTY, THIN_DEPTH_PENALTY = 3, 22, 80
THIN_RADIUS = 2  # in original pixels: aliasing makes such a part as similar to one behind it as to itself
COLOR_WEIGHT = 2.5  # relative to the normal, in the features
MIN_CONFIDENCE = 0.1  # of a depth that no other view supports
MIN_NORMAL_ERROR = 0.02  # a few quantization steps
BATCH_COST_COUNT = 1 << 17  # small enough for the arrays to stay in cache


@dataclass(frozen=True)
class DepthMaps:
    depth: Floats  # (6, S, S), camera z in view widths, nearest-filled outside the silhouette
    confidence: Floats  # (6, S, S), 0 outside the silhouette, up to 1 where other views agree on the point
    normals: Floats  # (6, S, S, 3), from `ViewMaps.normals`
    normal_error: float  # the median distance between the normals of one point in two views
    inconsistency: float  # 0 for consistent views, up to 1 for views that no single shape explains


@dataclass(frozen=True)
class _Foreground:
    """The pixels of one view that overlap the object. Per-pixel arrays (N,) are in row-major order."""

    view_index: int
    full_mask: Mask  # (S, S)
    rows: slice
    columns: slice
    slopes: list[tuple[Floats, Floats]]  # within `rows` and `columns`, from `_compute_depth_slopes` for each axis

    @classmethod
    def from_maps(cls, maps: ViewMaps, view_index: int) -> Self:
        silhouette_sdf = maps.silhouette_sdfs[view_index]
        mask = silhouette_sdf >= min(-0.5 / maps.size, silhouette_sdf.max())
        rows, columns = _compute_padded_range(mask.any(1)), _compute_padded_range(mask.any(0))
        right, up, view_direction = ROTATIONS[view_index]
        normals = maps.normals[view_index, rows, columns] @ np.stack([-up, right, view_direction]).T
        slopes = [_compute_depth_slopes(normals, mask[rows, columns], axis) for axis in (0, 1)]
        return cls(view_index, mask, rows, columns, slopes)

    @property
    def mask(self) -> Mask:
        return self.full_mask[self.rows, self.columns]

    def scatter_values(self, values: Floats) -> Floats:
        """Return an image (S, S) with the per-pixel `values`, and 0 in the background."""
        image = np.zeros(self.full_mask.shape, np.float32)
        image[self.full_mask] = values
        return image

    def create_depth_map(self, depths: Floats) -> Floats:
        return fill_nearest(self.scatter_values(depths), self.full_mask)


def estimate_depths(maps: ViewMaps, feature_noise: float) -> DepthMaps:
    """Return the depth maps of `maps`, which must have one size.

    `feature_noise` is the expected difference between the features of one point in two views.
    """
    features = maps.compute_features(COLOR_WEIGHT) / np.float32(feature_noise)
    foregrounds = [_Foreground.from_maps(maps, view_index) for view_index in range(6)]
    matched_depth = np.stack(map_in_threads(lambda foreground: _match_view(maps, features, foreground), foregrounds))

    def integrate_view(foreground: _Foreground) -> Floats:
        support = _compute_support(*_compare_with_neighbors(maps, matched_depth, foreground), feature_noise)
        return _integrate_normals(foreground, matched_depth[foreground.view_index], support)

    depth = np.stack(map_in_threads(integrate_view, foregrounds))
    comparisons = [_compare_with_neighbors(maps, depth, foreground) for foreground in foregrounds]
    confidence = [
        foreground.scatter_values(MIN_CONFIDENCE + (1 - MIN_CONFIDENCE) * _compute_support(*comparison, feature_noise))
        for foreground, comparison in zip(foregrounds, comparisons, strict=True)
    ]
    matched_errors = [normal_errors[distances < 1] for distances, normal_errors in comparisons]
    normal_error = max(float(np.median(np.concatenate([[1.0], *matched_errors]))), MIN_NORMAL_ERROR)
    inconsistency = float(np.clip(min(normal_error / 0.07, maps.silhouette_mismatch / 0.001) - 1, 0, 1))
    return DepthMaps(depth, np.stack(confidence), maps.normals, normal_error, inconsistency)


def unproject_pixels(depth: Floats, view_index: int, rows: Indices, columns: Indices) -> Floats:
    """Return the world points (N, 3) at `rows` and `columns` of a view's `depth` map (S, S)."""
    centers = compute_pixel_centers(len(depth)).astype(np.float32)
    return np.stack([centers[columns], -centers[rows], depth[rows, columns]], axis=-1) @ ROTATIONS[view_index]


def _compute_padded_range(mask: Mask) -> slice:
    indices = np.flatnonzero(mask)
    return slice(max(indices[0] - 1, 0), min(indices[-1] + 2, len(mask)))


def _compute_depth_slopes(normals: Floats, mask: Mask, axis: int) -> tuple[Floats, Floats]:
    """Return the depth change between adjacent pixels along `axis`, and its confidence, 0 only at the background.

    `normals` are (down, right, toward camera). The sum of two gives the exact slope of a circular arc between them.
    """
    first, second = (np.s_[:-1], np.s_[1:]) if axis == 0 else (np.s_[:, :-1], np.s_[:, 1:])
    a, b = normals[first], normals[second]
    tangential_sums, axial_sums = a[..., axis] + b[..., axis], a[..., 2] + b[..., 2]
    slope = (-tangential_sums / axial_sums.clip(min=0.02)).clip(-MAX_SLOPE, MAX_SLOPE)
    facing_weights = compute_ramp(np.minimum(a[..., 2], b[..., 2]), -0.05, 0.4)
    slope_confidence = facing_weights / (1 + (compute_norm(b - a) / 0.3) ** 2)
    return slope, (slope_confidence + 1e-6) * (mask[first] & mask[second])


def _match_view(maps: ViewMaps, features: Floats, foreground: _Foreground) -> Floats:
    candidate_depths = _compute_candidate_depths(maps, foreground)
    costs = _compute_matching_costs(maps, features, foreground, candidate_depths)
    total_costs = aggregate_costs(costs, build_paths(foreground.mask, foreground.slopes))
    return foreground.create_depth_map(_compute_subpixel_argmin(total_costs) / maps.size + candidate_depths[0])


def _compute_candidate_depths(maps: ViewMaps, foreground: _Foreground) -> Floats:
    """Return the depths, one pixel apart, that lie within the top-down projection of the silhouettes."""
    image_size = maps.size
    x = compute_pixel_centers(image_size)[foreground.columns, None]
    z = (np.arange(-image_size // 4, image_size + image_size // 4) + 0.5) / image_size - 0.5
    view_distances = []
    for column_max_sdfs, rotation in zip(maps.silhouette_sdfs.max(axis=1), ROTATIONS, strict=True):
        shift_per_x, _, shift_per_z = ROTATIONS[foreground.view_index] @ rotation[0]
        columns = ((x * shift_per_x + 0.5) * image_size + z * (shift_per_z * image_size)).astype(np.intp)
        view_distances.append(column_max_sdfs.take(columns, mode="clip"))
    hull_distances = np.min(view_distances, axis=0).max(axis=0)
    return z[_compute_padded_range(hull_distances > min(hull_distances.max(), 0) - 1.5 / image_size)]


def _compute_matching_costs(
    maps: ViewMaps, features: Floats, foreground: _Foreground, candidate_depths: Floats
) -> Costs:
    """Return the costs (N, depths): the dissimilarity of each foreground pixel to the other views."""
    view_index, mask = foreground.view_index, foreground.mask
    crop = (view_index, foreground.rows, foreground.columns)
    outside_volumes, similarity_factors = [], list[Any]()
    for other_view in NONPARALLEL_VIEWS[view_index]:
        pixel_coordinates, shear = _compute_epipolar_samples(foreground, other_view, candidate_depths)
        outside_distances = -sample_bilinear(maps.silhouette_sdfs[other_view], pixel_coordinates) * maps.size
        outside_costs = OUTSIDE_PENALTY * compute_ramp(outside_distances, 0.5, 3.5)
        broadcast_costs = np.broadcast_to(outside_costs[:, None], (*mask.shape, outside_costs.shape[1]))
        outside_volumes.append(_shear_volume(broadcast_costs, shear, len(candidate_depths)))
        if other_view in NEIGHBOR_VIEWS[view_index]:
            rewards = MATCH_REWARD * compute_ramp(maps.normals[crop] @ VIEW_DIRECTIONS[other_view], 0, 0.3)
            other_features = sample_bilinear(features[other_view], pixel_coordinates)
            factors = _factor_distances(features[crop], other_features, rewards, outside_distances >= 1.5)
            similarity_factors.append((*factors, shear))

    part_radii = dilate_image(maps.silhouette_sdfs[crop], 1 + round(THIN_RADIUS * maps.pixel_width * maps.size))
    is_thin = part_radii[..., None] < THIN_RADIUS * maps.pixel_width
    depth_penalties = np.where(is_thin, THIN_DEPTH_PENALTY, DEPTH_PENALTY + NOISY_DEPTH_PENALTY * maps.outlier_risk)
    depth_penalties = depth_penalties.astype(np.float32)
    camera_distances = (candidate_depths[-1] - candidate_depths).astype(np.float32)
    batches, batch_size = [], 1 + BATCH_COST_COUNT // outside_volumes[0][0].size
    for start in range(0, len(mask), batch_size):
        rows = slice(start, start + batch_size)
        costs = depth_penalties[rows] * camera_distances
        for outside_volume in outside_volumes:
            costs += outside_volume[rows]
        for left_factor, right_factor, shear in similarity_factors:
            distances = np.sqrt(_shear_volume(left_factor[rows] @ right_factor[rows], shear, len(candidate_depths)))
            costs -= np.divide(1, distances, out=distances)
        batches.append(costs[mask[rows]].astype(np.int16))
    return np.concatenate(batches)


def _compute_epipolar_samples(foreground: _Foreground, other_view: int, depths: Floats) -> tuple[Floats, int]:
    """Return the pixel coordinates (rows, T, 2) in `other_view` of all columns and `depths`, and their shear.

    The cameras are multiples of 45 degrees apart, so the sample of column i and depth k depends only on shear * i + k,
    where shear is -1, 0 or 1.
    """
    image_size, rows, columns = len(foreground.full_mask), foreground.rows, foreground.columns
    shift_per_x, _, shift_per_z = ROTATIONS[foreground.view_index] @ ROTATIONS[other_view, 0]
    shear = round(shift_per_x / shift_per_z)
    last_offset = shear * (columns.stop - columns.start - 1)
    first_x = shift_per_x * compute_pixel_centers(image_size)[columns.start] + shift_per_z * depths[0]
    offsets = np.arange(min(last_offset, 0), max(last_offset, 0) + len(depths))
    sample_columns = (first_x + 0.5) * image_size - 0.5 + shift_per_z * offsets
    grids = np.meshgrid(np.arange(rows.start, rows.stop), sample_columns, indexing="ij", copy=False)
    return np.stack(grids, axis=-1, dtype=np.float32), shear


def _shear_volume(values: Floats, shear: int, depth_count: int) -> Floats:
    """Return a view (rows, columns, `depth_count`) of `values` (rows, columns, T) at the epipolar samples."""
    row_stride, column_stride, sample_stride = values.strides
    strides = (row_stride, column_stride + shear * sample_stride, sample_stride)
    first_sample = values.shape[1] - 1 if shear < 0 else 0
    return as_strided(values[..., first_sample:], (*values.shape[:2], depth_count), strides, writeable=False)


def _factor_distances(features: Floats, other_features: Floats, rewards: Floats, is_excluded: Mask) -> list[Floats]:
    """Return two matrices per row, whose product is (1 + squared feature distance) / `rewards`² for all pixel pairs."""
    left_factor = np.dstack([-2 * features, np.ones_like(rewards), compute_dot(features, features) + 1])
    other_norms = compute_dot(other_features, other_features) + np.float32(1e6) * is_excluded
    right_factor = np.dstack([other_features, other_norms, np.ones_like(other_norms)])
    return [left_factor / np.maximum(rewards, 0.01)[..., None] ** 2, right_factor.swapaxes(1, 2)]


def _compute_subpixel_argmin(costs: Costs) -> Floats:
    """Return the argmin of `costs` (N, depths) along the last axis, refined by a parabola fit."""
    index = np.clip(costs.argmin(axis=-1), 1, costs.shape[-1] - 2)
    previous_cost, center_cost, next_cost = np.take_along_axis(costs, index[:, None] + [-1, 0, 1], -1).astype("f4").T
    offset = (previous_cost - next_cost) / np.maximum(2 * (previous_cost + next_cost - 2 * center_cost), 1)
    return index.astype(np.float32) + np.clip(offset, -0.5, 0.5)


def _integrate_normals(foreground: _Foreground, matched_depth: Floats, support: Floats) -> Floats:
    """Fit a depth map to the normals' slopes, anchored to `matched_depth` and its discontinuities by `support` (N,)."""
    image_size, mask = len(matched_depth), foreground.mask
    depth = matched_depth[foreground.full_mask] * image_size
    node_indices = np.cumsum(mask).reshape(mask.shape) - 1
    edges = []
    for axis, (slope, slope_confidence) in enumerate(foreground.slopes):
        is_connected = slope_confidence > 0
        start, end = (np.delete(node_indices, excluded_index, axis)[is_connected] for excluded_index in (-1, 0))
        slope, slope_confidence = slope[is_connected], slope_confidence[is_connected]
        residuals = depth[end] - depth[start] - slope
        edge_support = np.minimum(support[start], support[end])
        support_deficit = 1 - edge_support
        # A small, unsupported discontinuity on a smooth surface is probably spurious.
        spurious_weights = support_deficit * slope_confidence**4 / (1 + (residuals / 8) ** 2)
        continuity = np.where(np.abs(residuals) < 1.5 + 0.3 * np.abs(slope), 1, spurious_weights)
        edges.append((start, end, slope_confidence * continuity / (1 + slope**2), residuals))
    start, end, weight, residuals = (np.concatenate(arrays) for arrays in zip(*edges, strict=True))
    displacements = solve_laplacian_system(
        start, end, weight, -residuals[:, None], 0.1 * support + 0.003, linear_term=0, max_iterations=20
    )
    return foreground.create_depth_map((depth + displacements[:, 0]) / image_size)


def _compare_with_neighbors(maps: ViewMaps, depth: Floats, foreground: _Foreground) -> tuple[Floats, Floats]:
    """Return (neighbors, N) the distance in pixels from each point to a neighbor's surface, and the normal error."""
    view_index, image_size = foreground.view_index, maps.size
    rows, columns = np.nonzero(foreground.full_mask)
    points = unproject_pixels(depth[view_index], view_index, rows, columns)
    flat_normals, neighbors = maps.normals.reshape(-1, 3), np.array(NEIGHBOR_VIEWS[view_index])
    normals = flat_normals.take((view_index * image_size + rows) * image_size + columns, axis=0)
    other_columns = ((ROTATIONS[neighbors, 0] @ points.T + 0.5) * image_size).astype(np.intp).clip(0, image_size - 1)
    other_indices = (neighbors[:, None] * image_size + rows) * image_size + other_columns
    depth_errors = np.abs(depth.take(other_indices) - VIEW_DIRECTIONS[neighbors] @ points.T)
    distances = depth_errors * image_size * np.maximum(VIEW_DIRECTIONS[neighbors] @ normals.T, 0.3)
    return distances, compute_norm(flat_normals.take(other_indices, axis=0) - normals)


def _compute_support(distances: Floats, normal_errors: Floats, feature_noise: float) -> Floats:
    """Return the support (N,) in [0, 1]: high where another view's depth map has the same point and normal."""
    agreement = compute_ramp(distances, 2.5, 1) * compute_ramp(normal_errors, 2 * feature_noise + 0.2, feature_noise)
    return np.minimum(agreement.sum(axis=0), 1)
