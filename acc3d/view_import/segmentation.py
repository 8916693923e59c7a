"""Separation of the objects in an image of views from a plain background.

Unlike a photo, a view can match its background to within a few levels, and there is no model to fall back on. So the
tolerance follows the measured noise, and regions that cannot be classified in one view are returned as gaps.
"""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from acc3d.silhouettes import get_border_pixels

type Mask = NDArray[np.bool_]
type Pixels = NDArray[np.uint8]

BACKGROUND_FIT_SIZE = 96  # samples along the longer side
MIN_TOLERANCE, MAX_TOLERANCE = 2, 24  # 8-bit levels
RINGING_RADIUS = 8  # pixels from an edge that JPEG compression disturbs
RINGING_RATIO = 9  # of an edge's contrast to that of its ringing
MIN_RINGING_FRACTION = 0.15  # of the background pixels near edges that are not exact, in a lossy or generated image
SHADOW_HEIGHT_FRACTION = 0.2  # of the objects' height, from their lowest row
MIN_SHADOW_CASTER_CONTRAST = 96  # 8-bit levels. The shading of a fainter object resembles a shadow
MAX_SHADOW_SLOPE = 14  # 8-bit levels across 3 pixels


@dataclass(frozen=True)
class Contrast:
    """The difference between an image and its background."""

    levels: Pixels  # (H, W): the maximum over the channels
    tolerance: int  # the greatest level that background noise reaches
    background: Pixels  # (3,): the median background color

    @property
    def foreground(self) -> Mask:
        return self.levels > self.tolerance


def has_transparent_background(image: Pixels) -> bool:
    """Return whether the alpha of the RGBA `image` marks its background, rather than a margin or an erased patch."""
    is_transparent = image[..., 3] <= 127
    if get_border_pixels(is_transparent).mean() < 0.05:
        return False
    window = find_window(~is_transparent)
    if window is None or is_transparent[window].mean() > 0.002:
        return True
    # An opaque rectangle is a box-shaped object, unless it has a uniform frame and fills most of the image.
    rgb = image[window][..., :3]
    has_frame = np.ptp(get_border_pixels(rgb)) <= MAX_TOLERANCE < np.ptp(rgb) / 4
    return not (has_frame and max(rgb.shape[:2]) > 0.9 * max(is_transparent.shape))


def compute_contrast(image: Pixels) -> Contrast:
    """Return the contrast of the opaque RGBA `image` with a quadratic fit of its background."""
    height, width = image.shape[:2]
    stride = max(1, round((height * width) ** 0.5 / BACKGROUND_FIT_SIZE))
    samples = image[stride // 2 :: stride, stride // 2 :: stride]
    coarse_background, tolerance = _fit_background(samples[..., :3].astype(np.float32), samples[..., 3] > 127)
    background = cv2.resize(coarse_background, (width, height), interpolation=cv2.INTER_LINEAR)
    red, green, blue = cv2.split(cv2.absdiff(cv2.cvtColor(image, cv2.COLOR_RGBA2RGB), background))
    red_green_levels = np.maximum(red, green)
    levels = np.maximum(red_green_levels, blue)
    levels[image[..., 3] <= 127] = 0
    return Contrast(levels, tolerance, np.median(coarse_background, axis=(0, 1)).astype(np.uint8))


def _fit_background(samples: NDArray[np.float32], is_opaque: Mask) -> tuple[Pixels, int]:
    """Return the background (h, w, 3) of `samples`, and the tolerance for its noise."""
    margin = max(1, min(samples.shape[:2]) // 16)
    is_border = is_opaque & filter_maximum(np.pad(~is_opaque, 1, constant_values=True), margin)[1:-1, 1:-1]
    if not is_border.any():
        return np.zeros(samples.shape, np.uint8), MAX_TOLERANCE
    border_colors = samples[is_border]
    candidates = border_colors[:: max(1, len(border_colors) // 32)]
    support = (np.abs(border_colors - candidates[:, None]).max(axis=-1) <= 6).sum(axis=1)
    residuals = np.abs(samples - candidates[support.argmax()]).max(axis=-1)
    y, x = np.meshgrid(*(np.linspace(-1, 1, length, dtype=np.float32) for length in samples.shape[:2]), indexing="ij")
    terms = np.stack([np.ones_like(x), x, y, x * x, x * y, y * y], axis=-1)
    is_inlier = is_border & (residuals <= 6)
    for min_threshold in (16, 10, 5, 2, 2):  # wide at first, so that the fit extends along a gradient
        inlier_terms = terms[is_inlier].astype(np.float64)
        ridge = np.diag([0, 1, 1, 1, 1, 1]) * 1e-3 * len(inlier_terms)
        coefficients = np.linalg.solve(inlier_terms.T @ inlier_terms + ridge, inlier_terms.T @ samples[is_inlier])
        background = np.rint(terms @ coefficients.astype(np.float32)).clip(0, 255)
        residuals = np.abs(samples - background).max(axis=-1)
        noise_level = float(np.quantile(residuals[is_inlier], 0.75))
        is_inlier = is_border & (residuals <= max(min_threshold, 3 * noise_level))
    tolerance = np.clip(MIN_TOLERANCE + 3 * noise_level, MIN_TOLERANCE, MAX_TOLERANCE)
    return background.astype(np.uint8), round(tolerance)


def segment_image(image: Pixels, contrast: Contrast | None = None) -> tuple[Pixels, Mask]:
    """Return the alpha (H, W) of the objects in the RGBA `image`, and the gaps that it includes.

    A gap is an enclosed region of the background's color: either a hole or paint. `contrast` replaces the default.
    """
    alpha, gaps = np.zeros(image.shape[:2], np.uint8), np.zeros(image.shape[:2], bool)
    if contrast is None and has_transparent_background(image):
        return image[..., 3].copy(), gaps
    contrast = contrast or compute_contrast(image)
    window = find_window(_remove_speckles(contrast.foreground), margin=RINGING_RADIUS)
    if window is not None:
        alpha[window], gaps[window] = _segment_window(image[window], contrast.levels[window], contrast)
    return alpha, gaps


def find_window(mask: Mask, margin: int = 0) -> tuple[slice, slice] | None:
    """Return the slices of the bounding box of `mask`, expanded by `margin` pixels, or None if `mask` is empty."""
    rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
    if not len(rows):
        return None
    top, left = max(0, int(rows[0]) - margin), max(0, int(columns[0]) - margin)
    return slice(top, int(rows[-1]) + 1 + margin), slice(left, int(columns[-1]) + 1 + margin)


def filter_maximum(values: NDArray[Any], radius: int) -> NDArray[Any]:
    """Return the maximum of a mask or an 8-bit image over squares of side `2 * radius + 1`."""
    return cv2.dilate(values.view(np.uint8), np.ones((2 * radius + 1,) * 2, np.uint8)).view(values.dtype)


def _remove_speckles(mask: Mask) -> Mask:
    """Return the pixels of `mask` that have a neighbor on both axes, which single noisy pixels do not."""
    padded = np.pad(mask, 1)
    return mask & (padded[:-2, 1:-1] | padded[2:, 1:-1]) & (padded[1:-1, :-2] | padded[1:-1, 2:])


def _segment_window(image: Pixels, levels: Pixels, contrast: Contrast) -> tuple[Pixels, Mask]:
    edge_contrast, nearby_contrast = filter_maximum(levels, 1), filter_maximum(levels, RINGING_RADIUS)
    nearby_background = levels[(levels <= contrast.tolerance) & (nearby_contrast > 4 * contrast.tolerance)]
    is_exact = np.count_nonzero(nearby_background) < MIN_RINGING_FRACTION * len(nearby_background)
    tolerance = 0 if is_exact else contrast.tolerance
    is_background = (levels <= tolerance) | _find_shadows(image, levels, contrast)
    is_blended = levels < edge_contrast // 2
    if is_exact:
        is_clear = is_background | (is_blended & filter_maximum(is_background, 1))
    else:
        is_ringing = (levels < nearby_contrast // RINGING_RATIO) | (levels < filter_maximum(levels, 2) // 3)
        is_clear = is_background = is_background | is_blended | is_ringing

    # An opening keeps the background from leaking through short breaks in a faint contour.
    leak_radius = max(1, min(levels.shape) // 200)
    core = ~filter_maximum(_remove_speckles(~is_background), leak_radius)
    label_count, labels = cv2.connectedComponents(core.view(np.uint8), connectivity=4)
    is_exterior_label = np.zeros(label_count, bool)
    is_exterior_label[get_border_pixels(labels)] = True
    is_exterior_label[0] = False
    exterior = _grow_region(is_exterior_label.take(labels), is_clear, leak_radius + 2)

    # Paint of the background's color is usually shaded, and a hole is as uniform as the background.
    enclosed = (is_background if is_exact else core) & ~exterior
    label_count, labels = cv2.connectedComponents(enclosed.view(np.uint8), connectivity=4)
    areas = np.bincount(labels[enclosed], minlength=label_count)
    uniform_areas = np.bincount(labels[enclosed], levels[enclosed] <= tolerance, label_count)
    is_gap_label = (uniform_areas > 0.6 * areas) & (areas >= 4)
    gaps = _grow_region(is_gap_label.take(labels), is_clear, leak_radius + 2) & ~exterior

    mask = _remove_faint_components(~exterior, levels, contrast.tolerance)
    is_contour = mask & filter_maximum(~mask, 1)
    alpha = mask * np.uint8(255)
    coverage = levels[is_contour] / np.maximum(edge_contrast[is_contour], 1)
    contour_alpha = np.rint(255 * coverage)
    alpha[is_contour] = contour_alpha.clip(128, 255)
    return alpha, gaps & mask


def _grow_region(region: Mask, allowed: Mask, step_count: int) -> Mask:
    for _ in range(step_count):
        region = region | (filter_maximum(region, 1) & allowed)
    return region


def _find_shadows(image: Pixels, levels: Pixels, contrast: Contrast) -> Mask:
    """Return the smooth, darker pixels of the background's hue near the ground. A part of an object has an edge."""
    shadows = np.zeros(levels.shape, bool)
    strong_rows = np.flatnonzero((levels > levels.max() // 2).any(axis=1))
    if levels.max() < MIN_SHADOW_CASTER_CONTRAST:
        return shadows
    object_height = int(strong_rows[-1] - strong_rows[0]) + 1
    ground = slice(int(strong_rows[-1] - SHADOW_HEIGHT_FRACTION * object_height), None)
    darkening = contrast.background.astype(np.int16) - image[ground, :, :3]
    red, green, blue = np.moveaxis(darkening, -1, 0)
    red_chroma, blue_chroma = np.abs(red - green), np.abs(blue - green)
    chroma = np.maximum(red_chroma, blue_chroma)
    is_neutral = chroma <= 4 + contrast.tolerance
    slopes = filter_maximum(levels[ground], 1) - ~filter_maximum(~levels[ground], 1)
    max_slopes = levels[ground] // 2 + contrast.tolerance + 2
    is_smooth = slopes <= max_slopes.clip(max=MAX_SHADOW_SLOPE)
    shadows[ground] = is_neutral & is_smooth & (green > 0) & (green < 0.4 * contrast.background[1])
    # A cast shadow extends below the objects and fades out there. A pale part of an object ends at an edge.
    below = levels[int(strong_rows[-1]) + 3 :]
    if not below.size:
        return np.zeros_like(shadows)
    rim = below[(below > contrast.tolerance) & filter_maximum(below <= contrast.tolerance, 1)]
    is_cast = len(rim) > object_height / 2 and np.median(rim) <= min(contrast.tolerance + 4, below.max() / 3)
    return shadows & is_cast


def _remove_faint_components(mask: Mask, levels: Pixels, tolerance: int) -> Mask:
    """Return `mask` without the small components that are barely above `tolerance`, such as stains and noise."""
    label_count, labels = cv2.connectedComponents(mask.view(np.uint8))
    areas = np.bincount(labels[mask], minlength=label_count)
    is_strong = levels > max(3 * tolerance + 6, int(levels.max()) // RINGING_RATIO)
    strong_areas = np.bincount(labels[mask & is_strong], minlength=label_count)
    is_kept = (strong_areas >= 4) | (areas > 0.1 * areas.max())
    is_kept[0] = False
    return is_kept.take(labels)
