"""The backgrounds of color views that have no normal maps.

Such views have no reliable mask: a color key loses the parts of an object that have the background's color. So they
are scored on their own background, and the ground truth is composited on the same gray level.
"""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from acc3d.images import composite_on_gray
from acc3d.metrics.image_metrics import Images
from acc3d.rigs.camera_file import CAMERAS_FILE, read_camera_record
from acc3d.silhouettes import BACKGROUND_TOLERANCE, compute_border_color, estimate_color_silhouette

WHITE_LEVEL = 255
MAX_BACKGROUND_ERROR = 15  # 8-bit levels


def is_background(color: NDArray[np.number], background: int) -> bool:
    """Return whether the RGB `color` is the gray level `background`, within a model's error."""
    return bool(np.abs(color.astype(float) - background).max() <= MAX_BACKGROUND_ERROR)


def has_soft_alpha(alpha: NDArray[np.uint8]) -> bool:
    return bool(((alpha > 0) & (alpha < 255)).any())


def detect_background(directory: Path, views: NDArray[np.uint8]) -> int:
    """Return the gray level that the RGBA `views` (V, S, S, 4) from `directory` were generated on, or else white."""
    record = read_camera_record(directory / CAMERAS_FILE) if (directory / CAMERAS_FILE).is_file() else {}
    if type(level := record.get("background")) is int and 0 <= level <= WHITE_LEVEL:
        return level
    color = np.median([compute_border_color(view[..., :3]) for view in views], axis=0)
    is_opaque_gray = not _has_transparency(views) and np.ptp(color) <= BACKGROUND_TOLERANCE
    return round(float(color.mean())) if is_opaque_gray and not is_background(color, WHITE_LEVEL) else WHITE_LEVEL


def place_on_background(views: NDArray[np.uint8], background: int) -> Images:
    """Return the RGB of the RGBA `views` (V, S, S, 4) on `background`. A view that is already on it is unchanged."""
    has_alpha, images = _has_transparency(views), []
    for view in views:
        rgb, alpha = view[..., :3], view[..., 3]
        if not has_alpha:
            alpha = estimate_color_silhouette(rgb, compute_border_color(rgb)) * np.uint8(255)
        background_pixels = rgb[alpha == 0]
        is_on_background = not len(background_pixels) or is_background(np.median(background_pixels, axis=0), background)
        is_final = is_on_background and not has_soft_alpha(alpha)
        images.append(rgb if is_final else composite_on_gray(np.dstack([rgb, alpha]), background))
    return np.stack(images)


def _has_transparency(views: NDArray[np.uint8]) -> bool:
    return bool(views[..., 3].min() <= 127)
