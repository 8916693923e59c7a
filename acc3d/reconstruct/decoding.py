"""Decoding of the 12 images to `ViewMaps`."""

from dataclasses import replace

import cv2
import numpy as np
from numpy.typing import NDArray

from acc3d.cameras import VIEWS, decode_normals
from acc3d.errors import Acc3DError
from acc3d.meshes import Floats, normalize_vectors
from acc3d.reconstruct.arrays import Mask, compute_norm, dilate_image, erode_image, fill_nearest, resize_image
from acc3d.reconstruct.background import (
    compute_color_masks,
    estimate_gap_width,
    find_hairs,
    find_non_background,
    remove_background_rim,
    remove_fringe,
)
from acc3d.reconstruct.color_registration import register_color_view
from acc3d.reconstruct.contours import compute_silhouette_sdf
from acc3d.reconstruct.maps import ViewMaps
from acc3d.reconstruct.parallel import map_in_threads
from acc3d.silhouettes import compute_border_color, estimate_coverage, has_flat_normal_background
from acc3d.views import Views

NATIVE_EDGE_WIDTH = 2.0  # in pixels: the transition from background to object in a generated view
MIN_UPSCALE_FACTOR = 1.4  # a lower estimate is within the variation between models
LOW_RESOLUTION_SIZE = 128  # in pixels: up to this size, real parts are as thin as the blended edge


def prepare_maps(views: Views) -> ViewMaps:
    """Decode `views` to maps of 256 px if `views.size` is at most 192, and of 512 px otherwise."""
    image_size = 256 if views.size <= 192 else 512
    is_blended = _has_blended_edges(views)
    native_size = _estimate_native_size(views) if is_blended else views.size
    fringe_width = is_blended * max(1, round(views.size / min(native_size, 400)))
    if gap_width := estimate_gap_width(views, fringe_width):
        views = replace(views, colors=np.stack(map_in_threads(_register_color, views.colors, views.get_normals())))
        gap_width = max(estimate_gap_width(views, fringe_width), gap_width / 2)
    color_fringe_width = fringe_width * (2 if native_size > LOW_RESOLUTION_SIZE else 1)

    def prepare_view(normal_map: NDArray[np.uint8], color: NDArray[np.uint8], color_mask: Mask) -> list[Floats]:
        alpha = normal_map[..., 3].copy()
        if is_blended and native_size > LOW_RESOLUTION_SIZE:
            alpha *= ~find_hairs(alpha > 127, color, fringe_width)
            color_mask = remove_background_rim(color_mask & (alpha > 127), find_non_background(color), 2 * fringe_width)
        mask = alpha > 127
        if native_size < views.size:
            silhouette_sdf = compute_silhouette_sdf(_estimate_native_alpha(normal_map, alpha, native_size), image_size)
            mask &= resize_image(silhouette_sdf, views.size) > 0
        else:
            silhouette_sdf = compute_silhouette_sdf(alpha, image_size)
        normal_mask = remove_fringe(mask, fringe_width)
        if views.size > image_size:
            normal_map, normal_mask = _downsample_masked(normal_map, normal_mask, image_size)
        normals = resize_image(decode_normals(_fill_background(normal_map, normal_mask)), image_size)
        color_rgb = _fill_background(color, remove_fringe(color_mask & mask, color_fringe_width))
        return [silhouette_sdf, normalize_vectors(normals), color_rgb / np.float32(255)]

    view_maps = map_in_threads(prepare_view, views.get_normals(), views.colors, compute_color_masks(views, gap_width))
    silhouette_sdfs, normals, colors = map(list, zip(*view_maps, strict=True))
    if views.front is not None:
        silhouette_sdfs[0] = compute_silhouette_sdf(views.front[..., 3], image_size)
        front_interior = remove_fringe(views.front[..., 3] > 127, fringe_width=2)
        colors[0] = _fill_background(views.front, front_interior) / np.float32(255)
    for name, silhouette_sdf in zip(VIEWS, silhouette_sdfs, strict=True):
        if silhouette_sdf.max() <= 0:
            raise Acc3DError(f"the object in the {name} view is too thin to mesh: under a pixel at {image_size} px")
    pixel_width = 1 / min(native_size, image_size)
    return ViewMaps(np.stack(silhouette_sdfs), np.stack(normals), tuple(colors), pixel_width, views.front is not None)


def _has_blended_edges(views: Views) -> bool:
    """Return whether the edge pixels are blended with the background, which makes their normals non-unit."""
    masks = views.get_normals()[..., 3] > 127
    edge_indices = np.flatnonzero([mask & ~erode_image(mask, 1) for mask in masks])
    norms = compute_norm(decode_normals(views.get_normals().reshape(-1, 4)[edge_indices, :3]))
    return bool(np.abs(norms - 1).mean() >= 0.02)


def _estimate_native_size(views: Views) -> int:
    """Return the size in pixels from which `views` were upscaled, or `views.size`, by the width of their edges."""
    normal_map = views.get_normals()[0]
    if has_flat_normal_background(normal_map[..., :3]):
        return views.size
    mask = normal_map[..., 3] > 127
    contrast = compute_norm(normal_map[..., :3] - compute_border_color(normal_map[..., :3]).astype(np.float32))
    slopes = cv2.magnitude(*(cv2.Sobel(contrast, -1, dx, 1 - dx, ksize=1, scale=0.5) for dx in (0, 1)))
    edge_mask, radius = mask & ~erode_image(mask, 1), 1 + views.size // 100
    edge_widths = dilate_image(contrast, radius)[edge_mask] / np.maximum(dilate_image(slopes, radius)[edge_mask], 1)
    upscale_factor = float(np.median(edge_widths)) / NATIVE_EDGE_WIDTH
    return round(views.size / upscale_factor) if upscale_factor > MIN_UPSCALE_FACTOR else views.size


def _estimate_native_alpha(
    normal_map: NDArray[np.uint8], alpha: NDArray[np.uint8], native_size: int
) -> NDArray[np.uint8]:
    """Return `alpha` at `native_size`, reduced at the faint pixels of `normal_map` that upscaling made opaque."""
    rgb = np.asarray(cv2.resize(normal_map, (native_size,) * 2, interpolation=cv2.INTER_AREA), np.uint8)[..., :3]
    coverage = estimate_coverage(rgb, compute_border_color(rgb))
    resized_alpha = resize_image(alpha.astype(np.float32), native_size)
    bounded_alpha = np.minimum(resized_alpha, 255 * coverage)
    return np.rint(bounded_alpha).astype(np.uint8)


def _register_color(color: NDArray[np.uint8], normal_map: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return `color` registered to `normal_map`. Alpha that was copied from `normal_map` is already registered."""
    mask = normal_map[..., 3] > 127
    registered = register_color_view(color, find_non_background(color), mask)
    if not ((color[..., 3] > 127) & ~mask).any():
        registered[..., 3] = color[..., 3]
    return registered


def _downsample_masked(image: NDArray[np.uint8], mask: Mask, image_size: int) -> tuple[NDArray[np.uint8], Mask]:
    """Return the RGBA `image` at `image_size`, averaged over `mask` only, and the pixels that `mask` overlaps."""
    masked_image = cv2.copyTo(image, mask.view(np.uint8), np.zeros_like(image))
    coverage = resize_image(mask.astype(np.float32), image_size)
    sums = cv2.resize(masked_image, (image_size, image_size), interpolation=cv2.INTER_AREA)
    means = sums / np.maximum(coverage, 1e-3)[..., None]
    return np.rint(means.clip(0, 255)).astype(np.uint8), coverage > 0.1


def _fill_background(image: NDArray[np.uint8], mask: Mask) -> NDArray[np.uint8]:
    """Return the RGB channels of the RGBA `image`, nearest-filled outside `mask`."""
    return np.asarray(cv2.cvtColor(fill_nearest(image, mask), cv2.COLOR_RGBA2RGB), np.uint8)
