"""Reconcile a user's edits to single images with the other views."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from acc3d.images import read_rgba_image
from acc3d.reconstruct.arrays import Mask, dilate_image, erode_image, fill_nearest, label_regions, resize_image
from acc3d.reconstruct.maps import OPPOSITE_VIEWS
from acc3d.views import Views

MAX_FRONT_SIZE = 2048  # a larger front image is downsampled
SILHOUETTE_TOLERANCE = 0.02  # view widths by which two silhouettes of one object may differ
MAX_SILHOUETTE_ERROR, MAX_COLOR_ERROR = 0.05, 0.35  # fractions of the object area, for a front image
GENERATION_TOLERANCE = 40  # 8-bit levels by which a generated front view may differ from the model's input
EDIT_THRESHOLD = 6  # 8-bit levels by which a view may differ from its saved copy and count as unedited


def fill_erased_patches(views: Views) -> Views:
    """Fill the holes in one normal map that cannot be holes in the object, which would otherwise become tunnels.

    A real hole also shows in the opposite view. For the two views that have none, it also shows in the color view.
    """
    masks = views.get_normals()[..., 3] > 127
    normals = views.get_normals().copy()
    for view_index, mask in enumerate(masks):
        labels = label_regions(np.pad(~mask, 1, constant_values=True))
        if (label_count := int(labels.max())) < 2:
            continue
        labels = labels[1:-1, 1:-1]  # label 1 is the background
        if view_index in OPPOSITE_VIEWS:
            is_open = _dilate_by_tolerance(~masks[OPPOSITE_VIEWS[view_index], :, ::-1])
        else:
            is_open = _dilate_by_tolerance(views.colors[view_index, ..., 3] <= 127)
        is_hole = labels > 1
        open_margins = np.bincount(labels[is_hole], is_open[is_hole] - 0.25, label_count + 1)
        if (open_margins < 0).any():
            patches = (open_margins < 0).take(labels)
            patches = ndimage.binary_dilation(patches, iterations=2) & (labels != 1)  # include the soft edge
            if (valid_mask := mask & ~patches).any():
                normals[view_index][patches] = fill_nearest(normals[view_index], valid_mask)[patches]
    return replace(views, normals=normals)


def describe_front_mismatch(views: Views) -> str | None:
    """Return why `views.front` is not an image of the object in the front view. Return None if it is, or is absent."""
    front = views.front
    if front is None:
        return None
    if front.shape[0] != front.shape[1]:
        return f"it is {front.shape[1]}x{front.shape[0]}, not square"
    if front[..., 3].min() > 127 or front[..., 3].max() <= 127:
        return "its alpha marks no object"
    area = (views.get_normals()[0, ..., 3] > 127).sum()
    silhouette_errors, color_errors = _compare_with_front_view(front, views)
    if silhouette_errors.sum() > MAX_SILHOUETTE_ERROR * area:
        return "its outline differs from the front view's"
    if color_errors.sum() > MAX_COLOR_ERROR * area:
        return "its colors differ from the front view's"
    return None


def merge_front_edits(views: Views, input_path: Path | None = None) -> Views:
    """Return `views` with the edits to the front normal map and color view copied into `front`, which overlays them.

    With no `front_reference`, an edit is a large difference from the model's input, which is read from `input_path`
    if that exists, and is otherwise `front` itself.
    """
    if views.front is None:
        return views
    normal_map, color = views.get_normals()[0], views.colors[0]
    if views.front_reference is None:
        silhouette_edits, color_edits = _estimate_edits(_read_model_input(views.front, views.size, input_path), views)
    else:
        silhouette_edits = (normal_map[..., 3] > 127) != (views.front_reference[0, ..., 3] > 127)
        color_edits = np.abs(color.astype(np.int16) - views.front_reference[1]).max(axis=-1) > EDIT_THRESHOLD
        color_edits &= normal_map[..., 3] > 127

    front = views.front.copy()
    if len(front) > MAX_FRONT_SIZE:
        front = np.array(Image.fromarray(front).resize((MAX_FRONT_SIZE, MAX_FRONT_SIZE)))
    if color_edits.any():
        filled_color = fill_nearest(color[..., :3], _get_color_mask(views))
        front[..., :3] = _blend_upsampled(front[..., :3], filled_color, color_edits)
    if silhouette_edits.any():
        silhouette_edits = _dilate_by_tolerance(silhouette_edits)  # the silhouettes differ slightly: leave no sliver
        added_mask = resize_image((silhouette_edits & _get_color_mask(views)).astype(np.float32), len(front)) > 0.5
        added_mask &= front[..., 3] <= 127
        front[added_mask, :3] = _resize_uint8(color[..., :3], len(front))[added_mask]
        front[..., 3:] = _blend_upsampled(front[..., 3:], normal_map[..., 3:], silhouette_edits)
    return replace(views, front=front)


def _get_color_mask(views: Views) -> Mask:
    return (views.get_normals()[0, ..., 3] > 127) & (views.colors[0, ..., 3] > 127)


def _dilate_by_tolerance(mask: Mask) -> Mask:
    return dilate_image(mask, max(1, round(SILHOUETTE_TOLERANCE * len(mask))))


def _resize_uint8(image: NDArray[np.uint8], image_size: int) -> NDArray[np.uint8]:
    return np.rint(resize_image(image.astype(np.float32), image_size).clip(0, 255)).astype(np.uint8)


def _blend_upsampled(target: NDArray[np.uint8], source: NDArray[np.uint8], mask: Mask) -> NDArray[np.uint8]:
    """Return `target` (T, T, C) with `source` (S, S, C) resized over it where `mask` (S, S) is set."""
    weights = (2 * resize_image(mask.astype(np.float32), len(target))).clip(0, 1)[..., None]
    return np.rint(target * (1 - weights) + _resize_uint8(source, len(target)) * weights).astype(np.uint8)


def _read_model_input(front: NDArray[np.uint8], image_size: int, input_path: Path | None) -> NDArray[np.uint8]:
    if input_path and input_path.is_file() and (image := read_rgba_image(input_path)).size == (image_size, image_size):
        return np.asarray(image)
    return front


def _compare_with_front_view(image: NDArray[np.uint8], views: Views) -> tuple[Mask, Mask]:
    """Return masks (S, S) of where the front view's silhouette, and its color, differ from the square RGBA `image`.

    A color differs if it is outside the local range of `image`, so blur and small shifts are ignored.
    """
    image_size, view_mask = views.size, views.get_normals()[0, ..., 3] > 127
    downsampled = np.asarray(Image.fromarray(image).resize((image_size, image_size), Image.Resampling.BOX))
    image_mask = downsampled[..., 3] > 127
    missing_mask = image_mask & ~_dilate_by_tolerance(view_mask)
    silhouette_errors = missing_mask | view_mask & ~_dilate_by_tolerance(image_mask)
    radius = max(1, round(SILHOUETTE_TOLERANCE / 2 * image_size))
    supersampled = np.asarray(
        Image.fromarray(image).resize((2 * image_size, 2 * image_size), Image.Resampling.BOX), np.int16
    )
    rgb, view_rgb = supersampled[..., :3], views.colors[0, ..., :3]
    window = np.ones((4 * radius + 2,) * 2, np.uint8)
    minimum, maximum = cv2.erode(rgb, window)[1::2, 1::2], cv2.dilate(rgb, window)[1::2, 1::2]
    excess = np.maximum(minimum - view_rgb, view_rgb - maximum)
    interior = erode_image(image_mask & _get_color_mask(views), radius)
    return silhouette_errors, interior & (excess.max(axis=-1) > GENERATION_TOLERANCE)


def _estimate_edits(model_input: NDArray[np.uint8], views: Views) -> tuple[Mask, Mask]:
    """Return masks (S, S) of where the silhouette, and the color, differ from `model_input` by more than noise."""
    silhouette_errors, color_errors = _compare_with_front_view(model_input, views)
    erased_mask = (views.get_normals()[0, ..., 3] > 127) & ~_dilate_by_tolerance(_get_color_mask(views))
    silhouette_edits, color_edits = (
        _dilate_by_tolerance(ndimage.binary_opening(errors, np.ones((2, 2))))
        for errors in (silhouette_errors, color_errors)
    )
    return silhouette_edits, color_edits | _dilate_by_tolerance(erased_mask)
