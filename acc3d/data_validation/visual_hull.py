"""Validation of silhouettes against any cameras: a ray through one silhouette must cross every other silhouette."""

from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from acc3d.data_validation.diagnostics import Diagnostic
from acc3d.meshes import Floats
from acc3d.rigs.base import Rig
from acc3d.silhouette_consistency import OPAQUE_COVERAGE
from acc3d.silhouettes import get_border_pixels

RAY_COUNT = 32  # per view
MAX_VIEW_COUNT = 8  # of a larger rig, evenly spaced views are compared, because the cost is quadratic
STEP_PIXELS, DILATION_PIXELS = 1.5, 1  # the sample spacing along a ray, and the tolerance that covers it
MAX_MISSED_RAY_COUNT = 3
RADIUS_MARGIN = 1.2  # another tool's views may be framed more tightly than the rig states

type RayHits = dict[tuple[int, int], NDArray[np.bool_]]  # (source view, target view) -> (ray, step)


def check_silhouettes(rig: Rig, masks: Floats, paths: Sequence[Path]) -> Diagnostic | None:
    """Return a diagnostic if `masks` (V, S, S), read from `paths`, cannot show one object from the cameras of `rig`.

    A flat part is invisible where it is edge-on, so rays that miss the visual hull are an error only if exchanging two
    views explains them, or if two views each miss the other. A view that the object overflows is skipped.
    """
    indices = [index for index, mask in enumerate(masks) if mask.any() and not get_border_pixels(mask).any()]
    indices = indices[:: len(indices) // (MAX_VIEW_COUNT + 1) + 1]
    hits = _trace_rays(rig, masks, indices)
    if _count_hull_misses(hits, indices) <= MAX_MISSED_RAY_COUNT:
        return None
    for first, second in combinations(indices, 2):
        swapped_masks = masks.copy()
        swapped_masks[[first, second]] = masks[[second, first]]
        if not _count_hull_misses(_trace_rays(rig, swapped_masks, indices), indices):
            return Diagnostic("view order", f"{paths[first]} and {paths[second].name} fit each other's camera")
    for first, second in combinations(indices, 2):
        if min(_count_misses(hits[first, second]), _count_misses(hits[second, first])) > MAX_MISSED_RAY_COUNT:
            message = f"{paths[first]} and {paths[second].name} cannot show one object from their cameras"
            return Diagnostic("camera mismatch", message)
    return None


def _trace_rays(rig: Rig, masks: Floats, indices: list[int]) -> RayHits:
    """Return, for each two of the views in `indices`, which points on the source's rays are in the target's mask."""
    image_size, kernel_size = masks.shape[1], 2 * DILATION_PIXELS + 1
    padded_masks = np.pad(masks > 0, ((0, 0), (kernel_size, kernel_size), (kernel_size, kernel_size)))
    dilated_masks = ndimage.maximum_filter(padded_masks, size=(1, kernel_size, kernel_size))
    hits = {}
    for source in indices:
        points = _sample_rays(rig, source, masks[source])
        for target in set(indices) - {source}:
            pixels = np.rint(rig.cameras[target].project_points(points, image_size)) + kernel_size
            pixels = np.nan_to_num(pixels).clip(0, dilated_masks.shape[1] - 1).astype(int)
            hits[source, target] = dilated_masks[target, pixels[..., 0], pixels[..., 1]]
    return hits


def _count_misses(is_hit: NDArray[np.bool_]) -> int:
    return int(np.count_nonzero(~is_hit.any(1)))


def _count_hull_misses(hits: RayHits, indices: list[int]) -> int:
    """Return the largest number of one view's rays that have no point inside all the other views' masks."""
    miss_counts = [0]
    for source in indices:
        if source_hits := [hits[source, target] for target in indices if target != source]:
            miss_counts.append(_count_misses(np.all(source_hits, axis=0)))
    return max(miss_counts)


def _sample_rays(rig: Rig, view_index: int, mask: Floats) -> Floats:
    """Return world points (ray, step, 3) along up to `RAY_COUNT` rays through the opaque pixels of `mask` (S, S)."""
    camera, image_size = rig.cameras[view_index], len(mask)
    pixels = np.argwhere(mask > OPAQUE_COVERAGE)
    pixels = pixels[np.linspace(0, len(pixels) - 1, min(RAY_COUNT, len(pixels))).astype(int)]
    row_offsets, column_offsets = ((pixels + 0.5) / image_size - 0.5).T * camera.width
    # An aligned rig bounds the object only by its views.
    radius = max(other.width for other in rig.cameras) if rig.is_aligned else RADIUS_MARGIN * rig.bounding_radius
    pixel_width = min(other.width * max(0.25, 1 - radius / other.distance) for other in rig.cameras) / image_size
    step_count = min(int(2 * radius / (STEP_PIXELS * pixel_width)) + 2, 8 * image_size)
    z = np.linspace(-radius, min(radius, camera.distance), step_count)
    spread = 1 - z / camera.distance
    x, y = np.outer(column_offsets, spread), np.outer(-row_offsets, spread)
    return np.stack([x, y, np.broadcast_to(z, x.shape)], -1) @ rig.rotations[view_index]
