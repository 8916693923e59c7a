"""Connected components, morphology and bounding boxes of binary masks (H, W)."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

Mask = NDArray[np.bool_]
Floats = NDArray[np.float32]
Box = tuple[int, int, int, int]  # left, top, right, bottom, in Pillow's convention

EIGHT_CONNECTIVITY = np.ones((3, 3), bool)


def label_connected_components(mask: Mask) -> tuple[NDArray[np.int32], NDArray[np.intp]]:
    """Return each pixel's component label, from 1, and each label's area. Label 0, the background, has area 0."""
    labels, component_count = ndimage.label(mask, EIGHT_CONNECTIVITY)
    return labels, np.bincount(labels[mask], minlength=component_count + 1)


def compute_component_fractions(labels: NDArray[np.int32], selected: Mask, domain: Mask) -> NDArray[np.float64]:
    """Return, for each label, the fraction of its pixels in `domain` that are also in `selected`."""
    label_count = labels.max() + 1
    selected_areas = np.bincount(labels[domain & selected], minlength=label_count)
    return selected_areas / np.bincount(labels[domain], minlength=label_count).clip(1)


def remove_small_components(mask: Mask, min_area_fraction: float) -> Mask:
    """Remove the components whose area is at most `min_area_fraction` of the largest component's."""
    labels, areas = label_connected_components(mask)
    return (areas > min_area_fraction * areas.max())[labels]


def select_seeded_components(mask: Mask, seeds: Mask) -> Mask:
    """Return the components of `mask` that contain a pixel of `seeds`."""
    labels, areas = label_connected_components(mask)
    return (np.bincount(labels[seeds & mask], minlength=len(areas)) > 0)[labels]


def dilate_mask(mask: Mask, radius: int = 1) -> Mask:
    return ndimage.maximum_filter(mask, 2 * radius + 1)


def extract_contour(mask: Mask) -> Mask:
    return mask & dilate_mask(~mask)


def compute_bounding_box(mask: Mask) -> Box:
    columns, rows = (np.flatnonzero(mask.any(axis)) for axis in (0, 1))
    return int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1


def expand_box(box: Box, margin_fraction: float, image_size: tuple[int, int]) -> Box:
    """Add a margin of `margin_fraction` of the longer side of `box`, clipped to `image_size` (width, height)."""
    left, top, right, bottom = box
    margin = int(margin_fraction * max(right - left, bottom - top))
    width, height = image_size
    return max(0, left - margin), max(0, top - margin), min(width, right + margin), min(height, bottom + margin)
