"""Decoding of `Views` to `PosedView`s, in a world whose unit is the median width of the views."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from acc3d.cameras import decode_normals
from acc3d.errors import Acc3DError
from acc3d.meshes import Floats, normalize_vectors
from acc3d.reconstruct.arrays import Mask, compute_distance_transform, fill_nearest, resize_image
from acc3d.reconstruct.background import remove_fringe
from acc3d.reconstruct.contours import compute_silhouette_sdf
from acc3d.reconstruct.parallel import map_in_threads
from acc3d.reconstruct.posed_view import PosedView, Projection
from acc3d.silhouettes import get_border_pixels
from acc3d.views import Views

MAX_COLOR_PIXEL_COUNT = 10_000_000  # over all views, to limit time and memory
MAX_MAP_PIXEL_COUNT = 8 * 512**2  # the same for the silhouettes and the normal maps


def prepare_posed_views(views: Views) -> list[PosedView]:
    """Return one `PosedView` for each camera. `views.front`, if present, replaces the first silhouette and colors."""
    cameras = views.rig.cameras
    unit_length = float(np.median([camera.width for camera in cameras]))
    map_size = 256 if views.size <= 192 else 384 if views.size <= 384 else 512
    map_size = min(map_size, math.isqrt(MAX_MAP_PIXEL_COUNT // len(cameras)))
    max_color_size = math.isqrt(MAX_COLOR_PIXEL_COUNT // len(cameras))

    def prepare_view(index: int) -> PosedView:
        image = views.colors[index]
        alpha, normals = image[..., 3], None
        if views.normals is not None:
            alpha = views.normals[index, ..., 3]
            normals = normalize_vectors(decode_normals(_fill_background(views.normals[index], alpha > 127, map_size)))
        if index == 0 and views.front is not None:
            image, alpha = views.front, views.front[..., 3]
        silhouette_sdf = _compute_open_silhouette_sdf(alpha, map_size)
        if silhouette_sdf.max() <= 0:
            name = cameras[index].name
            raise Acc3DError(f"the object in the {name} view is too thin to mesh: under a pixel at {map_size} px")
        colors = _fill_background(image, np.minimum(alpha, image[..., 3]) > 127, max_color_size) / np.float32(255)
        return PosedView(Projection.from_camera(cameras[index], unit_length), silhouette_sdf, colors, normals)

    return map_in_threads(prepare_view, range(len(cameras)))


def substitute_normal_alpha(views: Views) -> Views:
    """Return `views` with its color views in place of missing normal maps, for code that reads only their alpha."""
    if views.normals is not None:
        return views
    front_reference = None if views.front_reference is None else views.front_reference[[0, 0]]
    return replace(views, normals=views.colors, front_reference=front_reference)


def _compute_open_silhouette_sdf(alpha: NDArray[np.uint8], image_size: int) -> Floats:
    """Return the silhouette's signed distance, with no contour where the image border crops the object."""
    silhouette_sdf = compute_silhouette_sdf(alpha, image_size)
    if not (get_border_pixels(alpha) > 127).any():
        return silhouette_sdf
    distances = compute_distance_transform(silhouette_sdf > 0)
    raised_sdf = np.maximum(silhouette_sdf, (distances - 1) / image_size)
    return np.where(distances > 1.5, raised_sdf, silhouette_sdf)


def _fill_background(image: NDArray[np.uint8], mask: Mask, max_size: int) -> Floats:
    """Return the RGB (S, S, 3) of `image` at `max_size` or less, nearest-filled from the interior of `mask`."""
    rgb: Floats = image[..., :3].astype(np.float32)
    if len(rgb) > max_size:
        rgb, mask = resize_image(rgb, max_size), resize_image(mask.astype(np.float32), max_size) > 0.5
    return fill_nearest(rgb, remove_fringe(mask, max(1, round(len(rgb) / 400))))
