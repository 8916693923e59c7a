"""Measures of whether six silhouettes are projections of one object onto the six level orthographic cameras.

Three invariants hold for any object. Opposite views mirror each other. A row is occupied in every view or in none. The
endpoints of a row bound a convex slice, so its support in one direction is limited by those 45 degrees to either side.
Masks are (6, S, S), in [0, 1]. An order (6,) maps each view index to an image index.
"""

import numpy as np

from acc3d.cameras import VIEWS
from acc3d.meshes import Floats, Indices

OPPOSITE_VIEW_PAIRS = [[VIEWS.index(name) for name in pair] for pair in (("front", "back"), ("right", "left"))]
ADJACENT_VIEWS = [VIEWS.index(name) for name in ("front_left", "front", "front_right", "right")]  # 45 degrees apart
OPAQUE_COVERAGE = 0.9  # above this, a row must be occupied in every view
MIN_COVERAGE = 0.02  # above this, a row counts as occupied
CONVEXITY_TOLERANCE = 1.5  # pixels of convexity error that sampling alone can cause


def compute_contour_distance(a: Floats, b: Floats) -> float:
    """Return the approximate distance in pixels between the contours of two masks (S, S), excluding anti-aliasing."""
    perimeter = sum(np.abs(np.diff(mask, axis=axis)).sum() for mask in (a, b) for axis in (0, 1)) / 2
    return float(2 * (np.abs(a - b) - 0.5).clip(0).sum() / max(perimeter, 16))


def compute_mirror_error(masks: Floats, orders: Indices) -> Floats:
    """Return, for each of `orders` (N, 6), the maximum contour distance between a view and its mirrored opposite."""
    pairs = orders[:, OPPOSITE_VIEW_PAIRS]
    distances = np.zeros((len(VIEWS), len(VIEWS)))
    for a, b in np.unique(np.sort(pairs).reshape(-1, 2), axis=0):
        distances[a, b] = distances[b, a] = compute_contour_distance(masks[a], masks[b, :, ::-1])
    first_indices, second_indices = pairs[..., 0], pairs[..., 1]
    return distances[first_indices, second_indices].max(1)


def compute_convexity_error(masks: Floats, orders: Indices) -> Floats:
    """Return, for each of `orders` (N, 6), the convexity error of a slice in pixels, averaged over occupied rows."""
    occupied_rows = masks[:, (masks > MIN_COVERAGE).any(2).all(0)]

    def compute_support(is_covered: np.ndarray) -> Floats:
        """Return the support function (N, 8, rows) of each slice: its extent from the center in eight directions."""
        extents = [
            np.where(is_covered.any(2), is_covered.shape[2] / 2 - rows.argmax(2), -np.inf)
            for rows in (is_covered[..., ::-1], is_covered)
        ]
        adjacent_views = orders[:, ADJACENT_VIEWS]
        adjacent_extents = [extent[adjacent_views] for extent in extents]
        return np.concatenate(adjacent_extents, axis=1)

    outer_support = compute_support(occupied_rows > MIN_COVERAGE)
    inner_support = compute_support(occupied_rows > OPAQUE_COVERAGE)
    excess = np.sqrt(2) * inner_support - np.roll(outer_support, 1, axis=1) - np.roll(outer_support, -1, axis=1)
    return (excess.max(1) - CONVEXITY_TOLERANCE).clip(0).sum(1) / max(occupied_rows.shape[1], 1)


def count_inconsistent_rows(masks: Floats) -> int:
    """Count the rows that are occupied in one view and empty in two others. One may be empty: a plane seen edge-on."""
    is_occupied = (masks[ADJACENT_VIEWS] > OPAQUE_COVERAGE).sum(2) >= 3
    is_empty = ~(masks[ADJACENT_VIEWS] > MIN_COVERAGE).any(2)
    return int((is_occupied.any(0) & (is_empty.sum(0) >= 2)).sum())
