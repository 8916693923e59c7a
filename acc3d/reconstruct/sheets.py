"""Repair of the holes that depth errors open in thin sheets, such as the base plate of a machined part."""

import numpy as np

from acc3d.meshes import Floats
from acc3d.reconstruct.arrays import blur_image, dilate_image, fill_holes, fill_nearest, label_regions

MAX_SHEET_THICKNESS = 0.04  # in view widths
MAX_HOLE_FRACTION = 0.03  # of the area of the solid's projection
PATCH_HALF_THICKNESS = 1.5  # in cells


def close_sheet_holes(field: Floats, visual_hull: Floats, resolution: int) -> None:
    """Patch the small holes that pass through a thin part of `field` along any axis, in place.

    A patch is clipped to `visual_hull`, so a hole that a silhouette shows stays open. `resolution` is in cells per view
    width.
    """
    for axis in range(3):
        _close_axis_holes(np.moveaxis(field, axis, -1), np.moveaxis(visual_hull, axis, -1), resolution)


def _close_axis_holes(field: Floats, visual_hull: Floats, resolution: int) -> None:
    """Patch the holes along the last axis, at a depth interpolated from their thin rims."""
    projection = field.max(axis=-1) > 0
    labels = label_regions(fill_holes(projection) & ~projection)
    hole_mask = (labels > 0) & (np.bincount(labels.ravel()) < MAX_HOLE_FRACTION * projection.sum()).take(labels)
    if not hole_mask.any():
        return
    patch_mask, depths = dilate_image(hole_mask, 2), np.arange(field.shape[-1], dtype=np.float32)
    rim_mask = dilate_image(patch_mask, 1) & projection
    rim_columns = field[rim_mask] > 0
    first_cells, last_cells = rim_columns.argmax(axis=1), len(depths) - 1 - rim_columns[:, ::-1].argmax(axis=1)
    center_depths: Floats = np.zeros(projection.shape, np.float32)
    center_depths[rim_mask] = (first_cells + last_cells) / 2
    is_thin = np.zeros_like(projection)
    is_thin[rim_mask] = last_cells - first_cells < MAX_SHEET_THICKNESS * resolution

    patch_labels = label_regions(patch_mask)
    thin_votes = np.bincount(patch_labels[rim_mask], is_thin[rim_mask] - 0.5, patch_labels.max() + 1)
    patch_mask &= (thin_votes > 0).take(patch_labels)
    center_depths = blur_image(fill_nearest(center_depths, is_thin), 1.5)
    patch_depths = center_depths[patch_mask, None]
    center_distances = np.abs(depths - patch_depths)
    patches: Floats = PATCH_HALF_THICKNESS - center_distances
    hull_columns, field_columns = visual_hull[patch_mask], field[patch_mask]
    bounded_patches = np.minimum(patches, hull_columns)
    patched_columns = np.maximum(field_columns, bounded_patches)
    field[patch_mask] = patched_columns
