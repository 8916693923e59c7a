"""Fusion of the six depth maps into one truncated signed distance field (TSDF)."""

from dataclasses import replace

import cv2
import numpy as np

from acc3d.meshes import Floats, Indices
from acc3d.reconstruct.arrays import Mask, blur_volume, compute_ramp, resize_image
from acc3d.reconstruct.grid import VoxelGrid
from acc3d.reconstruct.maps import OPPOSITE_VIEW_PAIRS, ROTATIONS, ViewMaps
from acc3d.reconstruct.parallel import map_in_threads
from acc3d.reconstruct.stereo import DepthMaps

TRUNCATION_DISTANCE = 2  # in cells
SATURATION_WEIGHT = 0.3  # the total weight at which a cell is fully constrained
VERTICAL_DIFFUSION_WEIGHT = 0.3  # of a cell's vertical neighbors, relative to its horizontal ones
MIN_THICKNESS = 3  # in cells, between the surfaces of opposite generated views
SLAB_WEIGHT = 0.5  # of the prior that a slab is solid, when unsupported depths are distrusted
MAX_CARVED_FRACTION = 0.25  # of the thin cells of the visual hull. With more, they contain limbs and not a slab
MAX_SLAB_THICKNESS = 0.025  # in view widths
HORIZONTAL_KERNEL = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]]) / (4 + 2 * VERTICAL_DIFFUSION_WEIGHT)
VERTICAL_KERNEL = np.array([[1], [0], [1]]) * VERTICAL_DIFFUSION_WEIGHT / (4 + 2 * VERTICAL_DIFFUSION_WEIGHT)
BATCH_CELL_COUNT = 100_000  # small enough for the arrays to stay in cache


def fuse_depth_maps(maps: ViewMaps, depth_maps: DepthMaps, grid: VoxelGrid, visual_hull: Floats) -> Floats:
    """Return the TSDF (y, z, x) of `depth_maps` on `grid`, intersected with `visual_hull`."""
    truncation_distance = max(TRUNCATION_DISTANCE, 1.5 * maps.min_feature_size * grid.size)
    depth_maps = _separate_opposite_surfaces(maps, depth_maps, MIN_THICKNESS * maps.outlier_risk / grid.size)
    outlier_risk = maps.outlier_risk
    distance_sums, weights = np.zeros((2, *visual_hull.shape), np.float32)
    batch_size = 1 + BATCH_CELL_COUNT // visual_hull[0].size

    def fuse_slices(start: int) -> None:
        slices = slice(start, start + batch_size)
        near_hull_mask = visual_hull[slices] > -1.5
        z_indices, x_indices = np.nonzero(near_hull_mask.any(axis=0))
        horizontal_points = np.stack([grid.x[x_indices], grid.z[z_indices]])
        sums = _accumulate_tsdf(
            depth_maps, grid.y[slices], horizontal_points, grid.size, truncation_distance, outlier_risk
        )
        distance_sums[slices, z_indices, x_indices], weights[slices, z_indices, x_indices] = sums
        outside_weights = compute_ramp(visual_hull[slices], -1, -1.5)
        distance_sums[slices] = distance_sums[slices] * near_hull_mask - outside_weights
        weights[slices] = weights[slices] * near_hull_mask + outside_weights

    map_in_threads(fuse_slices, range(0, len(visual_hull), batch_size))
    slab_mask = _find_slab_cells(visual_hull, max(1, round(MAX_SLAB_THICKNESS * grid.size)))
    if np.count_nonzero(distance_sums[slab_mask] < -SATURATION_WEIGHT) > MAX_CARVED_FRACTION * slab_mask.sum():
        slab_mask[:] = False
    for sums in (distance_sums, weights):
        sums[slab_mask] += SLAB_WEIGHT * outlier_risk
    field = blur_volume(_fill_unobserved_cells(distance_sums, weights, slab_mask), 0.7)
    return np.clip(np.minimum(field * TRUNCATION_DISTANCE, visual_hull), -TRUNCATION_DISTANCE, None)


def _separate_opposite_surfaces(maps: ViewMaps, depth_maps: DepthMaps, min_thickness: float) -> DepthMaps:
    """Return `depth_maps` with the surfaces of opposite views at least `min_thickness` view widths apart.

    In a thin wall, depth errors make the two surfaces cross, which opens a hole. The less confident one moves more.
    """
    depth = depth_maps.depth.copy()
    for a, b in OPPOSITE_VIEW_PAIRS:
        view_cosines = np.maximum(depth_maps.normals[a] @ ROTATIONS[a, 2], 0.3)
        widths = 2 * resize_image(maps.silhouette_sdfs[a], depth.shape[1])
        deficits = np.minimum(min_thickness / view_cosines, widths) - (depth[a] + depth[b, :, ::-1])
        confidence, opposite_confidence = depth_maps.confidence[a], depth_maps.confidence[b, :, ::-1]
        is_shared = (confidence > 0) & (opposite_confidence > 0)
        steps = np.maximum(deficits, 0) * is_shared / np.maximum(confidence + opposite_confidence, 1e-6)
        depth[a] += steps * opposite_confidence
        depth[b, :, ::-1] += steps * confidence
    return replace(depth_maps, depth=depth)


def _accumulate_tsdf(
    depth_maps: DepthMaps,
    heights: Floats,
    horizontal_points: Floats,
    resolution: int,
    truncation_distance: float,
    outlier_risk: float,
) -> Floats:
    """Return (2, H, N): the weighted sums of truncated distances (Curless and Levoy, 1996), and the sums of weights.

    The cells are the product of `heights` (H,) and the x and z in `horizontal_points` (2, N). A view contributes -1 in
    the free space in front of its surface, up to 1 just behind it, and nothing further back. `outlier_risk`, from 0
    to 1, reduces the weight of the free space in front of a depth that no other view supports.
    """
    image_size = depth_maps.depth.shape[1]
    rows, row_offsets = _find_nearest_pixels(-heights, image_size, resolution)
    sums = np.zeros((2, len(heights), horizontal_points.shape[1]), np.float32)
    for view_index, rotation in enumerate(ROTATIONS):
        camera_x, camera_z = rotation[::2, ::2] @ horizontal_points
        columns, column_offsets = _find_nearest_pixels(camera_x, image_size, resolution)
        normal_x, normal_y, normal_z = np.moveaxis(depth_maps.normals[view_index, rows] @ rotation.T, -1, 0)
        row_confidence = depth_maps.confidence[view_index, rows]
        free_space_weights = 1.2 * row_confidence * (1 - 0.8 * outlier_risk * compute_ramp(row_confidence, 0.5, 0.1))
        row_maps = [depth_maps.depth[view_index, rows] * resolution, row_confidence, free_space_weights]
        row_maps += [normal_x, normal_y * row_offsets[:, None], np.maximum(normal_z, 0.05)]
        samples = np.stack(row_maps).take(columns, axis=2)
        depth, confidence, free_space_weights, normal_x, row_distances, view_cosines = samples
        depth_behind = depth - camera_z * resolution
        distance = depth_behind * view_cosines + row_distances - column_offsets * normal_x  # to the tangent plane
        projected_depth = depth_behind * np.maximum(view_cosines, 0.3)
        weights = (
            confidence * view_cosines * compute_ramp(projected_depth, 2 * truncation_distance, truncation_distance)
        )
        weights += (free_space_weights - weights) * compute_ramp(depth_behind, -2, -6)
        sums[0] += weights * np.clip(distance / truncation_distance, -1, 1)
        sums[1] += weights
    return sums


def _find_nearest_pixels(coordinates: Floats, image_size: int, resolution: int) -> tuple[Indices, Floats]:
    """Return the pixel index of each of `coordinates`, from -0.5 to 0.5, and the offset from its center in cells."""
    pixel_coordinates = (coordinates + 0.5) * image_size - 0.5
    nearest_pixels = np.clip(np.rint(pixel_coordinates), 0, image_size - 1)
    return nearest_pixels.astype(np.intp), (pixel_coordinates - nearest_pixels) * (resolution / image_size)


def _find_slab_cells(visual_hull: Floats, max_thickness: int) -> Mask:
    """Return the cells of `visual_hull` for which the cells `max_thickness` above and below are both outside it."""
    is_inside = np.pad(visual_hull > -0.5, [(max_thickness, max_thickness), (0, 0), (0, 0)])
    return is_inside[max_thickness:-max_thickness] & ~is_inside[2 * max_thickness :] & ~is_inside[: -2 * max_thickness]


def _fill_unobserved_cells(distance_sums: Floats, weights: Floats, slab_mask: Mask) -> Floats:
    """Return the mean distance, diffused from the boundary of the observed cells, mostly within horizontal slices.

    Zero-elevation cameras observe the sides of a slice but never its top or bottom, so only the sides determine the
    sign. The unobserved cells of `slab_mask` are solid: diffusion from the empty slices next to them would open holes.
    """
    values, confidence = distance_sums / np.maximum(weights, 1e-6), np.minimum(weights / SATURATION_WEIGHT, 1)
    is_unconstrained = confidence < 1
    boundary_mask = is_unconstrained.copy()
    boundary_mask[:, 1:] |= is_unconstrained[:, :-1]
    boundary_mask[:, :-1] |= is_unconstrained[:, 1:]
    boundary_mask[..., 1:] |= is_unconstrained[..., :-1]
    boundary_mask[..., :-1] |= is_unconstrained[..., 1:]
    diffused_values = _diffuse_values(values, confidence * boundary_mask)
    diffused_values[slab_mask] = 1
    return confidence * values + (1 - confidence) * diffused_values


def _diffuse_values(values: Floats, confidence: Floats) -> Floats:
    """Interpolate `values` (y, z, x) where `confidence` is less than 1, from coarse to fine."""
    _, depth, width = values.shape
    fixed_values, free_weights = values * confidence, 1 - confidence
    field = fixed_values
    if min(depth, width) > 4:
        coarse_confidence = _downsample_slices(confidence)
        coarse_values = _downsample_slices(fixed_values) / np.maximum(coarse_confidence, 1e-6)
        coarse_field = _diffuse_values(coarse_values, np.minimum(1.3 * coarse_confidence, 1))
        field = fixed_values + free_weights * coarse_field.repeat(2, axis=1).repeat(2, axis=2)[:, :depth, :width]
    for _ in range(2 if values.size > 200_000 else 6):
        neighbor_sum = np.stack([_filter_image(image, HORIZONTAL_KERNEL) for image in field])
        neighbor_sum += _filter_image(field.reshape(len(field), -1), VERTICAL_KERNEL).reshape(field.shape)
        field = fixed_values + free_weights * neighbor_sum
    return field


def _filter_image(image: Floats, kernel: Floats) -> Floats:
    return cv2.filter2D(image, -1, kernel, borderType=cv2.BORDER_REPLICATE)


def _downsample_slices(values: Floats) -> Floats:
    padded = np.pad(values, [(0, 0), (0, values.shape[1] % 2), (0, values.shape[2] % 2)], mode="edge")
    row_sums = padded[:, ::2] + padded[:, 1::2]
    return (row_sums[..., ::2] + row_sums[..., 1::2]) / 4
