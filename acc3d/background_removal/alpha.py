"""Validation and cleanup of an alpha channel (H, W)."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from acc3d.background_removal.regions import (
    Mask,
    compute_bounding_box,
    expand_box,
    extract_contour,
    label_connected_components,
    remove_small_components,
    select_seeded_components,
)
from acc3d.errors import Acc3DError
from acc3d.images import (
    FAINT_ALPHA_FRACTION,
    ImageSource,
    get_source_name,
    open_photo,
    remove_faint_alpha,
    require_object,
)
from acc3d.silhouettes import get_border_pixels

MIN_COMPONENT_FRACTION = 0.001  # of the largest component's area


def is_object_mask(alpha: NDArray[np.uint8]) -> bool:
    """Return whether `alpha` segments an object.

    It does not if it is uniform or only trims a photo: rounded corners, padding on two sides, stray transparent pixels.
    """
    opaque = alpha > alpha.max() // 2
    if not opaque.any():
        return True  # `clean_alpha` rejects it
    left, top, right, bottom = compute_bounding_box(opaque)
    extent_fraction = max((right - left) / opaque.shape[1], (bottom - top) / opaque.shape[0])
    return bool(extent_fraction < 0.97 or opaque[top:bottom, left:right].mean() < 0.97)


def read_mask(source: ImageSource, image_size: tuple[int, int]) -> NDArray[np.uint8]:
    """Return the alpha for an image of `image_size`, from a mask with the same aspect ratio.

    The mask's alpha channel is used if it varies, and otherwise its luminance.
    """
    mask, _ = open_photo(source)
    if abs(np.log(mask.width * image_size[1] / (mask.height * image_size[0]))) > 0.02:
        raise Acc3DError(
            f"the mask is {mask.width}x{mask.height}, but the upright image is {image_size[0]}x{image_size[1]}: "
            "their aspect ratios must match"
        )
    alpha = mask.getchannel("A")
    values = np.asarray(alpha if np.ptp(np.asarray(alpha)) else mask.convert("L"), np.float32)
    if not values.any():
        raise Acc3DError(
            f"the mask is empty: {get_source_name(source)} must be white on the object, and black elsewhere"
        )
    if _is_inverted(values > values.max() / 2):
        raise Acc3DError(
            f"the mask looks inverted: {get_source_name(source)} marks the image border rather than its interior. "
            "It must be white (or opaque) on the object: invert it, "
            "or add a margin to both images if the object fills them"
        )
    values = np.asarray(Image.fromarray(values / values.max()).resize(image_size, Image.Resampling.BILINEAR))
    return np.rint(np.where(values > FAINT_ALPHA_FRACTION, values, 0) * 255).astype(np.uint8)


def _is_inverted(mask: Mask) -> bool:
    """Return whether `mask` marks three corners, or two corners and more of the border than of the center."""
    height, width = mask.shape
    center = mask[height // 4 : height - height // 4, width // 4 : width - width // 4]
    corner_count = mask[[0, 0, -1, -1], [0, -1, 0, -1]].sum()
    if mask[np.ix_(mask.any(axis=1), mask.any(axis=0))].all():
        return False  # a filled rectangle selects part of the image, or all of it
    return bool(corner_count >= 3 or (corner_count == 2 and get_border_pixels(mask).mean() > center.mean()))


def clean_alpha(alpha: NDArray[np.uint8], source_name: str) -> NDArray[np.uint8]:
    """Remove alpha that would change the crop: haze, faint components, and small opaque ones far from the object."""
    alpha = remove_faint_alpha(alpha)
    opaque = alpha > FAINT_ALPHA_FRACTION * alpha.max()
    if opaque.any():
        object_box = compute_bounding_box(remove_small_components(opaque, MIN_COMPONENT_FRACTION))
        left, top, right, bottom = expand_box(object_box, 0.03, alpha.shape[::-1])
        near_object = np.zeros_like(opaque)
        near_object[top:bottom, left:right] = True
        alpha = alpha * (select_seeded_components(alpha > 0, opaque & near_object) & (near_object | ~opaque))
    require_object(alpha, source_name)
    return alpha


def list_shape_warnings(alpha: NDArray[np.uint8]) -> list[str]:
    """Return a warning for each property of the silhouette in `alpha` that predicts a poor result."""
    opaque = alpha > alpha.max() // 2
    left, top, right, bottom = compute_bounding_box(opaque)
    side_length = max(right - left, bottom - top)
    _, areas = label_connected_components(opaque)
    component_count = (areas > 0.1 * areas.max()).sum()
    conditions = {
        f"it is in {component_count} separate pieces, which become one model": component_count > 1,
        "the object is cut by the picture's edge": get_border_pixels(opaque).sum() > 0.25 * side_length,
        f"the object is only {side_length} pixels across": side_length < 48,
    }
    return [warning for warning, applies in conditions.items() if applies]


def has_residual_background(photo: Image.Image) -> bool:
    """Return whether a region at the object's contour has the colors of the scene stored in the transparent pixels."""
    pixels = np.asarray(ImageOps.contain(photo, (256, 256), Image.Resampling.NEAREST))
    color_bins = pixels[..., :3] // 32 @ [64, 8, 1]
    hidden_scene, opaque = (pixels[..., 3] == 0) & (color_bins > 0) & (color_bins < 511), pixels[..., 3] > 127
    if hidden_scene.mean() < 0.1 or not opaque.any() or pixels[hidden_scene].std(axis=0).max() < 3:
        return False  # black, white and other uniform fills carry no information
    is_scene_bin = np.bincount(color_bins[hidden_scene], minlength=512) > 0.01 * hidden_scene.sum()
    scene_colored = opaque & is_scene_bin[color_bins]
    if scene_colored.sum() > 0.4 * opaque.sum():
        return False  # these are the object's own colors, padded outward
    _, areas = label_connected_components(select_seeded_components(scene_colored, extract_contour(opaque)))
    return bool(areas.max() > 0.05 * opaque.sum())
