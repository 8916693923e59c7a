"""Classifying regions that have the background's color: gaps in the object, or labels and paint on it.

Color cannot separate the two, so these functions use shape. A gap is bounded by a thin part, such as a handle, whose
outer contour runs parallel to it. A label carries print, is rectangular, or lies deep inside the silhouette.
"""

from itertools import permutations

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from acc3d.background_removal.regions import (
    Floats,
    Mask,
    compute_component_fractions,
    dilate_mask,
    extract_contour,
    label_connected_components,
)

MAX_WALL_RADII = 3  # the thickest wall around a gap, in radii of a disk of the gap's area
MIN_HANDLE_FRACTION, MIN_RING_FRACTION = 0.45, 0.9  # of a gap's contour, along which its wall has a constant thickness
MIN_CONTRAST = 40  # levels of 255, of print and of the edge of a gap
MIN_RECTANGLE_FILL = 0.92  # of the minimum-area bounding rectangle; an ellipse fills 0.79
MIN_ELLIPSE_FILL = 0.97  # of the ellipse with the same second moments


def select_gaps(candidates: Mask, exterior: Mask, contrast: Floats) -> Mask:
    """Return the connected components of `candidates` through which the background is visible.

    Gaps are accepted from the exterior inward, so a lattice stays open while white lettering on a box stays filled.
    """
    filled = ndimage.binary_fill_holes(candidates)  # JPEG ringing leaves pinholes
    unprinted = _remove_printed_regions(filled, ~candidates & (contrast > MIN_CONTRAST))
    labels, areas = label_connected_components(unprinted)
    sharp_fractions = compute_component_fractions(
        labels, dilate_mask(contrast > MIN_CONTRAST, 2), extract_contour(unprinted)
    )
    windows = {}
    for index, box in enumerate(ndimage.find_objects(labels), start=1):
        if sharp_fractions[index] < 0.9:  # a highlight or overexposed paint fades out
            continue
        margin = int(MAX_WALL_RADII * np.sqrt(areas[index] / np.pi))
        windows[index] = tuple(slice(max(0, axis.start - margin), axis.stop + margin) for axis in box)
    background, new_background = exterior, exterior
    while new_background.any():
        in_lattice = new_background is not exterior
        gap_indices = [
            index
            for index, window in windows.items()
            if new_background[window].any() and _has_gap_shape(labels[window] == index, background[window], in_lattice)
        ]
        windows = {index: window for index, window in windows.items() if index not in gap_indices}
        new_background = np.isin(labels, gap_indices)
        background = background | new_background
    return background & ~exterior


def find_wraparound_labels(foreground: Mask) -> Mask:
    """Return the bands that split `foreground` into an upper and a lower component with parallel facing edges.

    A label that wraps around a bottle is connected to the background on both sides.
    """
    labels, areas = label_connected_components(foreground)
    components = [labels == index for index in np.argsort(-areas)[:4] if areas[index] > 0.05 * areas.max()]
    bands, rows = np.zeros_like(foreground), np.arange(len(foreground))[:, None]
    for upper, lower in permutations(components, 2):
        band_top, band_bottom = len(upper) - upper[::-1].argmax(axis=0), lower.argmax(axis=0)
        columns = upper.any(axis=0) & lower.any(axis=0) & (band_top < band_bottom)
        if not columns.any():
            continue
        heights, width = band_bottom - band_top, min(upper.any(axis=0).sum(), lower.any(axis=0).sum())
        is_parallel = columns & (np.abs(heights - np.median(heights[columns])) <= 2 + 0.03 * width)
        if is_parallel.sum() > 0.85 * width:
            bands |= columns & (rows >= band_top) & (rows < band_bottom)
    return bands


def _remove_printed_regions(regions: Mask, is_print: Mask) -> Mask:
    """Return the components of `regions` that contain no print. In a gap, an island would have no support."""
    labels, _ = label_connected_components(regions)
    return regions & (compute_component_fractions(labels, is_print, regions) <= 0.002)[labels]


def _has_gap_shape(region: Mask, background: Mask, in_lattice: bool) -> bool:
    """Return whether the wall between `region` and `background` has the shape of a handle, ring or frame.

    `in_lattice` indicates that another gap is nearby, which makes a thick-walled rectangle a gap rather than a label.
    """
    contour, radius = extract_contour(region), np.sqrt(region.sum() / np.pi)
    wall_thickness = ndimage.distance_transform_edt(~background)
    min_thickness, median_thickness = np.percentile(wall_thickness[contour], [5, 50])

    def measure_longest_run(max_thickness: float) -> float:
        """Return the fraction of the contour in its longest section with a wall of at most `max_thickness`."""
        _, lengths = label_connected_components(contour & (wall_thickness <= max_thickness))
        return float(lengths.max() / contour.sum())

    if _measure_rectangle_fill(np.argwhere(contour), int(region.sum())) > MIN_RECTANGLE_FILL:
        parallel_fraction = measure_longest_run(1.2 * min_thickness + 2)
        is_frame = parallel_fraction > MIN_RING_FRACTION and not in_lattice
        return bool(parallel_fraction > 0.55 and median_thickness < (0.3 if is_frame else 1) * radius)
    parallel_fraction = measure_longest_run(min_thickness + 0.5 * radius)
    if _measure_ellipse_fill(region) < MIN_ELLIPSE_FILL:
        return bool(parallel_fraction > MIN_HANDLE_FRACTION or median_thickness < 2.3 * radius)
    if parallel_fraction > MIN_RING_FRACTION:  # a ring, unless its wall varies by 0.29 radii as for a disk on a square
        parallel_fraction = measure_longest_run(min_thickness + 0.24 * radius)
    return parallel_fraction > MIN_HANDLE_FRACTION


def _measure_rectangle_fill(contour_points: NDArray[np.intp], area: int) -> float:
    """Return `area` divided by that of the minimum-area bounding rectangle, at any rotation."""
    angles = np.radians(np.arange(180))
    extents = np.ptp(contour_points @ np.stack([np.cos(angles), np.sin(angles)]), axis=0) + 1
    return float(area / (extents[:90] * extents[90:]).min())


def _measure_ellipse_fill(region: Mask) -> float:
    """Return the fraction of `region` inside the ellipse that has the same centroid and second moments."""
    offsets = np.argwhere(region) - ndimage.center_of_mass(region)
    squared_distances = (offsets @ np.linalg.pinv(np.cov(offsets.T)) * offsets).sum(axis=1)
    return float((squared_distances <= 4).mean())
