"""Mask estimation for views that have no alpha channel."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from acc3d.cameras import decode_normals

WHITE = np.full(3, 255, np.uint8)
MIN_BACKGROUND_DISTANCE = np.sqrt(3) - 1  # no unit normal is closer than this to white, black or mid-gray
BACKGROUND_TOLERANCE = 12  # 8-bit levels, by which a generated or compressed background deviates from its color


def get_border_pixels(image: NDArray[Any]) -> NDArray[Any]:
    """Return the concatenated pixels of the four edges of `image` (H, W, ...)."""
    sides = [image[0], image[-1], image[:, 0], image[:, -1]]
    return np.concatenate(sides)


def compute_border_color(image: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return the median RGB of the border pixels of `image` (S, S, 3)."""
    return np.median(get_border_pixels(image), axis=0).astype(np.uint8)


def has_flat_normal_background(normal_map: NDArray[np.uint8]) -> bool:
    """Return whether the border of `normal_map` (S, S, 3) is one color near a unit normal, such as (128, 128, 255).

    `estimate_coverage` cannot separate such a background from the surfaces that have that normal.
    """
    background = decode_normals(compute_border_color(normal_map))
    distances = np.linalg.norm(decode_normals(get_border_pixels(normal_map)) - background, axis=-1)
    return bool(np.median(distances) < 0.1 and abs(np.linalg.norm(background) - 1) < MIN_BACKGROUND_DISTANCE / 2)


def estimate_coverage(normal_map: NDArray[np.uint8], background: NDArray[np.uint8] = WHITE) -> NDArray[np.float32]:
    """Return the object's coverage (S, S) of each pixel of `normal_map` (S, S, 3), in [0, 1].

    An edge pixel blends a normal with `background`, so its coverage is its distance from `background` divided by the
    maximum distance among its neighbors.
    """
    squared_distances = (decode_normals(np.arange(256, dtype=np.uint8)) - decode_normals(background)[:, None]) ** 2
    red, green, blue = (table.take(normal_map[..., channel]) for channel, table in enumerate(squared_distances))
    distance = np.sqrt(red + green + blue)
    is_interior = _reduce_neighborhoods(distance > MIN_BACKGROUND_DISTANCE / 2, np.minimum)
    fraction = distance / np.maximum(_reduce_neighborhoods(distance, np.maximum), MIN_BACKGROUND_DISTANCE)
    is_near_object = _reduce_neighborhoods(fraction > 0.5, np.maximum)  # elsewhere, `fraction` is background noise
    return np.where(is_interior, 1, fraction * is_near_object).astype(np.float32)


def _reduce_neighborhoods(values: NDArray[Any], reduction: np.ufunc) -> NDArray[Any]:
    """Apply a 3 x 3 minimum or maximum filter. This is several times faster than SciPy's general filters."""
    padded = np.pad(values, 1, mode="edge")
    rows = reduction(reduction(padded[:-2], padded[1:-1]), padded[2:])
    return reduction(reduction(rows[:, :-2], rows[:, 1:-1]), rows[:, 2:])


def estimate_silhouette(normal_map: NDArray[np.uint8], background: NDArray[np.uint8] = WHITE) -> NDArray[np.bool_]:
    """Return the mask (S, S) of the pixels of `normal_map` (S, S, 3), on `background`, whose coverage exceeds 0.5."""
    return estimate_coverage(normal_map, background) > 0.5


def estimate_color_silhouette(color: NDArray[np.uint8], background: NDArray[np.uint8] = WHITE) -> NDArray[np.bool_]:
    """Return the mask (S, S) of `color` (S, S, 3): all but the `background` that is connected to the image border.

    An enclosed region of the background's color is kept, because it may be a part of the object.
    """
    is_foreground = np.abs(color.astype(np.int16) - background).max(-1) > BACKGROUND_TOLERANCE
    return ndimage.binary_fill_holes(is_foreground)
