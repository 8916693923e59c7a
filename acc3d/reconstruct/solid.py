"""Repair of a fused field: restore missing parts, connect or remove disconnected components, and fill cavities."""

import numpy as np
from scipy import ndimage

from acc3d.cameras import VIEWS, project_to_pixels
from acc3d.errors import Acc3DError
from acc3d.meshes import Floats, Indices
from acc3d.reconstruct.arrays import (
    Mask,
    blur_image,
    compute_distance_transform,
    compute_norm,
    dilate_image,
    sample_bilinear,
)
from acc3d.reconstruct.grid import VoxelGrid
from acc3d.reconstruct.maps import OPPOSITE_VIEWS, ViewMaps
from acc3d.reconstruct.stereo import DepthMaps

MIN_COMPONENT_FRACTION = 0.01  # of the largest component's volume
DISK_RADII = np.array([0.05, 0.1])  # in view widths
MAX_COMPONENTS = 24
STRUT_RADIUS = 1.5  # in cells, of the cylinder that connects two components


def restore_missing_parts(
    field: Floats, visual_hull: Floats, maps: ViewMaps, depth_maps: DepthMaps, grid: VoxelGrid
) -> None:
    """Restore in `field`, in place, the parts of the front silhouette that fusion removed.

    The right silhouette is restored too if `depth_maps.inconsistency` is below 0.8.
    """
    _restore_view_parts(field, visual_hull, maps, depth_maps, VIEWS.index("front"), grid)
    if depth_maps.inconsistency < 0.8:
        rotated_grid = VoxelGrid(-grid.z, grid.y, grid.x, grid.size)
        _restore_view_parts(
            field.swapaxes(1, 2), visual_hull.swapaxes(1, 2), maps, depth_maps, VIEWS.index("right"), rotated_grid
        )


def _restore_view_parts(
    field: Floats, visual_hull: Floats, maps: ViewMaps, depth_maps: DepthMaps, view_index: int, grid: VoxelGrid
) -> None:
    """Restore the missing parts of one view. `field`, `visual_hull` and `grid` are in that view's camera frame.

    A missing part is inserted at its matched depth, with a thickness equal to its width, or less if the opposite view's
    surface is nearer. A missing margin of a wide body is restored as a bulge that blends into the body and is clipped
    to `visual_hull`.
    """
    points = np.stack(np.meshgrid(grid.x, grid.y), axis=-1)
    signed_distances = (
        sample_bilinear(maps.silhouette_sdfs[view_index], project_to_pixels(points, maps.size)) * grid.size
    )
    tolerance = 1.5 + maps.min_feature_size * grid.size / 2
    uncovered_distances = compute_distance_transform(field.max(axis=1) <= 0)
    missing_mask = (signed_distances > 0.7 * maps.pixel_width * grid.size) & (uncovered_distances > tolerance)
    if not missing_mask.any():
        return
    disk_radii = _compute_disk_radii(signed_distances, grid.size)
    radius = np.maximum(np.maximum(dilate_image(signed_distances, int(2 * tolerance)), 1), disk_radii)
    weight = np.maximum(signed_distances, 0) + 1e-9
    nearest_pixels = np.rint(project_to_pixels(points, depth_maps.depth.shape[1]))
    surface_depths = sample_bilinear(depth_maps.depth[view_index], nearest_pixels) * grid.size
    center_depths = surface_depths - np.sqrt(weight * (2 * radius - weight))
    sigma = tolerance + 0.04 * depth_maps.inconsistency * grid.size
    center_depths = blur_image(center_depths * weight, sigma) / blur_image(weight, sigma)
    falloff_distances = np.maximum(compute_distance_transform(~missing_mask) - tolerance - 3, 0)
    rows, columns = np.nonzero((falloff_distances <= disk_radii / 2) & (signed_distances > -1.5))
    center_depths, radius, signed_distances, falloff_distances, disk_radii = (
        values[rows, columns, None]
        for values in (center_depths, radius, signed_distances, falloff_distances, disk_radii)
    )
    axial_offsets, radial_offsets = grid.z * grid.size - center_depths, radius - signed_distances
    center_distances = np.hypot(axial_offsets, radial_offsets)
    part_field = radius + 0.4 - center_distances - 2 * falloff_distances**2 / radius
    opposite_depth_map = depth_maps.depth[OPPOSITE_VIEWS[view_index], :, ::-1]
    near_depths = surface_depths[rows, columns, None]
    far_depths = -sample_bilinear(opposite_depth_map, nearest_pixels)[rows, columns, None] * grid.size
    half_thickness = np.maximum((near_depths - far_depths) / 2, tolerance + 1) + depth_maps.inconsistency * grid.size
    slab_centers = np.minimum((near_depths + far_depths) / 2, near_depths)
    part_field = np.minimum(part_field, half_thickness - np.abs(grid.z * grid.size - slab_centers))
    is_body_margin = (disk_radii > 0) & (uncovered_distances[rows, columns, None] == 0)
    hull_field: Floats = visual_hull[rows, :, columns]
    clipped_field: Floats = np.minimum(part_field, hull_field)
    part_field = np.where(is_body_margin, clipped_field, part_field)
    merged_field = np.maximum(field[rows, :, columns], part_field)
    field[rows, :, columns] = merged_field


def _compute_disk_radii(signed_distances: Floats, resolution: int) -> Floats:
    """Return per pixel the largest of `DISK_RADII`, in cells, whose disk covers it within the silhouette, or 0."""
    disk_radii = np.zeros_like(signed_distances)
    for radius in DISK_RADII * resolution:
        if signed_distances.max() > radius:
            disk_radii[compute_distance_transform(signed_distances < radius) < radius + 2.5] = radius
    return disk_radii


def connect_components(field: Floats, visual_hull: Floats) -> None:
    """Connect each component of `field` to the others where `visual_hull` allows it, in place.

    Tiny components are removed, as are small ones that add little to the front and side silhouettes.
    """
    labels, component_count = ndimage.label(field > 0)
    if not component_count:
        raise Acc3DError("the silhouettes share no volume: they do not show one object")
    if component_count == 1:
        return
    cell_counts = np.bincount(labels.ravel())
    bounding_boxes = ndimage.find_objects(labels)
    largest_label, *other_labels = 1 + np.argsort(-cell_counts[1:])[:MAX_COMPONENTS]
    retained_mask = labels == largest_label
    projections = [retained_mask.any(axis=1), retained_mask.any(axis=2)]
    retained_surfaces = [_find_surface_cells(retained_mask)]
    for label in other_labels:
        component_mask = labels[bounding_boxes[label - 1]] == label
        box_origin = np.array([axis_slice.start for axis_slice in bounding_boxes[label - 1]])
        surface_cells = _find_surface_cells(component_mask) + box_origin
        projected_pixels = [(surface_cells[:, 0], surface_cells[:, 2]), (surface_cells[:, 0], surface_cells[:, 1])]
        visible_fraction = max(
            np.mean(~projection[pixel_coordinates])
            for projection, pixel_coordinates in zip(projections, projected_pixels, strict=True)
        )
        volume_fraction = cell_counts[label] / cell_counts[largest_label]
        if cell_counts[label] < 30 or (visible_fraction < 0.3 and volume_fraction < 5 * MIN_COMPONENT_FRACTION):
            continue
        if (
            _add_strut(
                field,
                retained_mask,
                visual_hull,
                surface_cells,
                np.concatenate(retained_surfaces),
                max_length=np.sqrt(len(surface_cells)),
            )
            or volume_fraction > MIN_COMPONENT_FRACTION
        ):
            retained_mask[bounding_boxes[label - 1]] |= component_mask
            retained_surfaces.append(surface_cells)
    field[(field > 0) & ~retained_mask] = -0.5


def _find_surface_cells(component_mask: Mask) -> Indices:
    """Return the indices (N, 3) of the surface cells of `component_mask`."""
    padded = np.pad(component_mask, 1)
    partial_erosion = (
        padded[2:, 1:-1, 1:-1] & padded[:-2, 1:-1, 1:-1] & padded[1:-1, 2:, 1:-1] & padded[1:-1, :-2, 1:-1]
    )
    return np.argwhere(component_mask & ~(partial_erosion & padded[1:-1, 1:-1, 2:] & padded[1:-1, 1:-1, :-2]))


def _add_strut(
    field: Floats,
    retained_mask: Mask,
    visual_hull: Floats,
    surface_cells: Indices,
    target_cells: Indices,
    max_length: float,
) -> bool:
    """Add the shortest strut from `surface_cells` to `target_cells`, and return whether it was added.

    It must be at most `max_length` cells long and stay inside `visual_hull`.
    """
    from scipy.spatial import cKDTree  # a slow import, which a connected field does not need

    surface_cells = surface_cells[:: 1 + len(surface_cells) // 2000]
    distances, nearest_indices = cKDTree(target_cells, balanced_tree=False).query(
        surface_cells, distance_upper_bound=max_length
    )
    closest_index = distances.argmin()
    if distances[closest_index] > max_length:
        return False
    strut_start = surface_cells[closest_index]
    strut_end = target_cells[nearest_indices[closest_index]]
    line_cells = np.rint(np.linspace(strut_start, strut_end, int(2 * distances[closest_index]) + 2)).astype(np.intp)
    if visual_hull[tuple(line_cells.T)].min() < -1.5:
        return False
    kernel_offsets = np.argwhere(np.ones((5, 5, 5))) - 2
    kernel_values = (STRUT_RADIUS - compute_norm(kernel_offsets.astype(np.float32))).astype(np.float32)
    for center in line_cells:
        cell_indices = tuple(np.clip(center + kernel_offsets, 0, np.array(field.shape) - 1).T)
        merged_values = np.maximum(field[cell_indices], kernel_values)
        field[cell_indices] = merged_values
        retained_mask[cell_indices] |= kernel_values > 0
    return True


def fill_cavities(field: Floats) -> Floats:
    """Return `field` without enclosed cavities, and with magnitudes of at least 0.02.

    This prevents coincident vertices.
    """
    empty_labels, _ = ndimage.label(np.pad(field <= 0, 1, constant_values=True))
    is_exterior = empty_labels[1:-1, 1:-1, 1:-1] == empty_labels[0, 0, 0]
    return np.maximum(np.abs(field), 0.02) * np.where(is_exterior, np.float32(-1), np.float32(1))
