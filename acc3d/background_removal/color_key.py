"""Color keying of a plain background, without a model. Lengths are in pixels of an image about 1000 pixels wide."""

import numpy as np
from PIL import Image
from scipy import ndimage

from acc3d.background_removal.holes import find_wraparound_labels, select_gaps
from acc3d.background_removal.regions import (
    Floats,
    Mask,
    compute_component_fractions,
    dilate_mask,
    extract_contour,
    label_connected_components,
    remove_small_components,
    select_seeded_components,
)
from acc3d.silhouettes import get_border_pixels

MAX_BORDER_NOISE = 5  # levels of 255, along the border of a plain background
RINGING_RADIUS = 8  # the extent of JPEG ringing from an edge


def compute_color_key_alpha(photo: Image.Image) -> tuple[Floats, list[str]] | None:
    """Return the coverage (H, W) in [0, 1] and warnings, or None if the background is not plain.

    None is also returned if the object's contour is ambiguous.
    """
    rgb = np.asarray(photo, np.float32).transpose(2, 0, 1).copy()
    smoothed = ndimage.gaussian_filter(rgb, (0, 1, 1), truncate=2)
    if (background_fit := _fit_background(smoothed)) is None:
        return None
    background, noise_level = background_fit
    tolerance = 3 + 2 * noise_level
    matches_background = _compute_color_distance(smoothed, background) <= tolerance
    image_border = np.ones_like(matches_background)
    image_border[1:-1, 1:-1] = False
    border_background = select_seeded_components(matches_background, image_border)
    if border_background.all():
        return np.zeros(matches_background.shape, np.float32), []
    shadow = _find_shadows(smoothed, background, border_background, noise_level)
    if shadow.any():  # each pixel's background color is then that of the nearest background or shadow pixel
        unclassified = ~(border_background | shadow)
        rows, columns = ndimage.distance_transform_edt(unclassified, return_distances=False, return_indices=True)
        background = smoothed[:, rows, columns]
    contrast = _compute_color_distance(rgb, background)
    enclosed = (_compute_color_distance(smoothed, background) <= tolerance) & ~border_background & ~shadow
    peak_contrast = ndimage.maximum_filter(contrast, 5)
    halo = contrast < np.maximum(tolerance, _estimate_halo_contrast(contrast))
    exterior = ndimage.binary_dilation(border_background | shadow, iterations=RINGING_RADIUS, mask=halo)
    candidates = holes = _find_gap_candidates(enclosed, contrast, noise_level)
    if candidates.any():
        candidates = ndimage.binary_dilation(candidates, iterations=RINGING_RADIUS, mask=halo) & ~exterior
        holes = select_gaps(candidates, exterior, contrast)
    high_contrast = contrast > contrast.max() / 6
    foreground = remove_small_components(select_seeded_components(~(exterior | holes), high_contrast), 0.002)
    if not foreground.any() or _has_ambiguous_contour(
        foreground, contrast, _find_shaded_background(smoothed, background, noise_level)
    ):
        return None
    alpha = np.where(extract_contour(foreground), contrast / np.maximum(peak_contrast, 1), foreground).astype(
        np.float32
    )
    bands = find_wraparound_labels(foreground)
    alpha[bands | (dilate_mask(bands, 2) & foreground & bands.any(axis=0))] = 1
    label_area = (bands | (candidates & foreground)).sum()
    conditions = {
        "regions of the background's color inside the object were cut out as holes": holes.any(),
        "regions of the background's color were kept as labels or paint": label_area > 0.02 * foreground.sum(),
    }
    return alpha, [warning for warning, applies in conditions.items() if applies]


def _compute_color_distance(first: Floats, second: Floats) -> Floats:
    """Return the distance between colors (3, ...), weighted toward luminance because JPEG blurs chroma."""
    difference = first - second
    luminance_distance = np.abs(difference.mean(axis=0))
    channel_distance = np.abs(difference).max(axis=0)
    return np.maximum(luminance_distance, channel_distance * 0.6)


def _estimate_halo_contrast(contrast: Floats) -> Floats:
    """Return the maximum contrast that a nearby edge can give a background pixel, by blending or compression."""
    return np.maximum(
        ndimage.maximum_filter(contrast, 3) / 2, ndimage.maximum_filter(contrast, 2 * RINGING_RADIUS + 1) / 9
    )


def _fit_background(rgb: Floats) -> tuple[Floats, float] | None:
    """Fit a quadratic to the image border. Return it (3, H, W) and the residual noise, or None if it fits poorly."""
    y, x = np.meshgrid(
        *(np.linspace(-1, 1, side_length, dtype=np.float32) for side_length in rgb.shape[1:]), indexing="ij"
    )
    terms = np.stack([np.ones_like(x), x, y, x * x, x * y, y * y], axis=-1)
    border_terms, border_colors = get_border_pixels(terms), get_border_pixels(rgb.transpose(1, 2, 0))
    corner_colors: Floats = rgb[:, [0, 0, -1, -1], [0, -1, 0, -1]]
    median_color: Floats = np.median(corner_colors, axis=1)
    residuals = np.abs(border_colors - median_color).max(axis=1)
    for _ in range(4):
        inliers = residuals <= max(1, 2 * np.median(residuals))
        coefficients = np.linalg.lstsq(border_terms[inliers], border_colors[inliers])[0]
        residuals = np.abs(border_colors - border_terms @ coefficients).max(axis=1)
    background = (terms @ coefficients).transpose(2, 0, 1).copy()
    noise_level = 2 * float(np.median(residuals))
    corner_residual = np.abs(rgb - background)[:, [0, 0, -1, -1], [0, -1, 0, -1]].max()
    is_cropped = noise_level < 0.5 and corner_residual < 2  # a uniform fill, around an object that touches the border
    is_plain = noise_level <= MAX_BORDER_NOISE and (is_cropped or (residuals <= 3 + 2 * noise_level).mean() > 0.95)
    return (background, noise_level) if is_plain else None


def _find_shaded_background(rgb: Floats, background: Floats, noise_level: float) -> Mask:
    """Return the pixels whose color is that of `background` under lower illumination."""
    gray, background_gray = rgb.mean(axis=0), background.mean(axis=0).clip(1)
    residuals = rgb - background * (gray / background_gray)
    max_residuals = np.abs(residuals).max(axis=0)
    return (max_residuals < 8 + noise_level) & (gray > 0.3 * background_gray) & (gray < background_gray + 20)


def _find_shadows(rgb: Floats, background: Floats, border_background: Mask, noise_level: float) -> Mask:
    """Return smooth regions of shaded background that fade into it. A light part of an object has an edge instead."""
    gray = rgb.mean(axis=0)
    textured = dilate_mask(np.abs(gray - ndimage.gaussian_filter(gray, 2)) > 1.5 + noise_level / 2, 2)
    candidates = _find_shaded_background(rgb, background, noise_level) & ~textured & ~border_background
    labels, areas = label_connected_components(candidates)
    fading_fractions = compute_component_fractions(labels, dilate_mask(border_background), extract_contour(candidates))
    return ((fading_fractions > 0.3) & (areas > 200))[labels]


def _find_gap_candidates(enclosed: Mask, contrast: Floats, noise_level: float) -> Mask:
    """Return the components of `enclosed` that are as uniform as the background, unlike shaded paint."""
    labels, areas = label_connected_components(enclosed)
    uniform_fractions = compute_component_fractions(labels, contrast <= 2.5 + 2 * noise_level, enclosed)
    return ((uniform_fractions > 0.6) & (areas > 2e-4 * enclosed.size))[labels]


def _has_ambiguous_contour(foreground: Mask, contrast: Floats, shaded_background: Mask) -> bool:
    """Return whether over 8% of the contour has low contrast (white on white), or is gray and blurred (a shadow)."""
    contour = extract_contour(foreground)
    edge_strength = ndimage.maximum_filter(ndimage.morphological_gradient(contrast, 3), 5)
    sharpness = edge_strength / ndimage.maximum_filter(contrast, 11).clip(1)
    blurred = contour & shaded_background & (sharpness < 0.65 * np.percentile(sharpness[contour], 75))
    _, run_lengths = label_connected_components(blurred)
    blurred_length = run_lengths[run_lengths > 0.025 * contour.sum()].sum()
    low_contrast_length = (edge_strength[contour] < 8).sum()
    return bool(max(blurred_length, low_contrast_length) > 0.08 * contour.sum())
