"""Separate the object's pixels from background that lies inside its mask."""

import cv2
import numpy as np
from numpy.typing import NDArray

from acc3d.reconstruct.arrays import (
    Mask,
    compute_distance_transform,
    dilate_image,
    erode_image,
    fill_holes,
    label_regions,
)
from acc3d.reconstruct.parallel import map_in_threads
from acc3d.silhouettes import compute_border_color
from acc3d.views import Views

BACKGROUND_TOLERANCE = 25  # 8-bit levels, in any channel
MIN_SPILL_FRACTION = 0.005  # of the masks' area. With less, color views and masks are taken to be registered
MAX_SPILL_PERIMETER = 0.6  # the fraction of a contour that misregistration can spill over
MAX_GAP_WIDTH = 0.15  # in view widths
HAIR_CONTRAST = 60  # 8-bit levels, by which a solid thin part differs from the background
MIN_CONTRAST_FRACTION = 0.6  # of the pixels of an object. With less, its thin parts may have the background's color


def find_non_background(image: NDArray[np.uint8], tolerance: int = BACKGROUND_TOLERANCE) -> Mask:
    """Return the pixels of `image` (S, S, 3 or 4) whose RGB differs from the border's by over `tolerance`."""
    color = compute_border_color(image[..., :3]).tolist()
    minimum, maximum = (
        [value - tolerance for value in color],
        [value + tolerance for value in color],
    )
    channel_count = image.shape[2]
    return cv2.inRange(image, (*minimum, 0)[:channel_count], (*maximum, 255)[:channel_count]) == 0


def remove_fringe(mask: Mask, fringe_width: int) -> Mask:
    """Return `mask` eroded by `fringe_width` pixels. A part too thin for that keeps its center line."""
    if not fringe_width:
        return mask
    neighbor_counts = cv2.boxFilter(mask.view(np.uint8), cv2.CV_16U, (2 * fringe_width + 1,) * 2, normalize=False)
    return mask & (neighbor_counts == dilate_image(neighbor_counts, fringe_width))


def find_hairs(mask: Mask, color: NDArray[np.uint8], fringe_width: int) -> Mask:
    """Return the thin parts of `mask`, such as whiskers, that are mostly invisible in the `color` view."""
    contrast_mask = find_non_background(color, HAIR_CONTRAST)
    if np.count_nonzero(mask & contrast_mask) < MIN_CONTRAST_FRACTION * np.count_nonzero(mask):
        return np.zeros_like(mask)
    thin_mask = ~dilate_image(erode_image(mask, fringe_width + 1), fringe_width + 2)
    labels = label_regions(dilate_image(mask & thin_mask, fringe_width) & thin_mask)
    thin_mask &= mask
    votes = np.bincount(labels[thin_mask], dilate_image(contrast_mask, fringe_width)[thin_mask] - 0.5, labels.max() + 1)
    return (votes < 0).take(labels)


def remove_background_rim(mask: Mask, foreground_mask: Mask, rim_width: int) -> Mask:
    """Return `mask` without the pixels of background color within `rim_width` of both its contour and the object."""
    rim_mask = ~foreground_mask & ~erode_image(mask, rim_width) & dilate_image(foreground_mask & mask, rim_width)
    return mask & ~rim_mask


def compute_color_masks(views: Views, gap_width: float) -> Mask:
    """Return the pixels (6, S, S) of the color views that show the object.

    A generated color view can be misregistered against its mask: the object spills out on one side, and background
    enters on the other. That background is a strip of up to `gap_width` pixels along the contour.
    Any wider area of the background's color is a part of the object, such as a white head.
    """
    masks = np.minimum(views.get_normals()[..., 3], views.colors[..., 3]) > 127
    if not gap_width:
        return masks
    return np.stack(
        map_in_threads(_remove_gaps, masks, map(find_non_background, views.colors), [gap_width] * len(masks))
    )


def estimate_gap_width(views: Views, fringe_width: int) -> float:
    """Return the width in pixels of the widest strip of background to expect inside the masks, or 0."""
    masks = np.maximum(views.get_normals()[..., 3], views.colors[..., 3]) > 127
    dilated_masks = np.stack([dilate_image(mask, fringe_width + 1) for mask in masks])
    spill = np.stack([find_non_background(color) for color in views.colors]) & ~dilated_masks
    if spill.sum() < MIN_SPILL_FRACTION * masks.sum():
        return 0
    # RGB under alpha 0 is no spill if it surrounds the object, as a codec's padding does, or if it is an erased part.
    rings = np.stack([dilate_image(mask, 1) for mask in dilated_masks]) & ~dilated_masks
    spill[(spill & rings).sum(axis=(1, 2)) > MAX_SPILL_PERIMETER * rings.sum(axis=(1, 2))] = False
    spill &= ~np.stack([find_non_background(normal_map) for normal_map in views.get_normals()])
    if spill.sum() < MIN_SPILL_FRACTION * masks.sum():
        return 0
    distances = [compute_distance_transform(~mask)[pixels] for mask, pixels in zip(masks, spill, strict=True)]
    spill_width = np.quantile(np.concatenate(distances), 0.9)
    return float(min(1.5 * spill_width, MAX_GAP_WIDTH * views.size) + 1)


def _remove_gaps(mask: Mask, object_pixels: Mask, gap_width: float) -> Mask:
    """Return `mask` without the strips of up to `gap_width` pixels between its contour and `object_pixels`."""
    if not object_pixels.any():
        return mask
    filled_mask = fill_holes(object_pixels)
    strip_widths = compute_distance_transform(mask) + compute_distance_transform(~object_pixels)
    remaining_mask = mask & (filled_mask | (strip_widths > gap_width))
    return remaining_mask if remaining_mask.any() else mask
