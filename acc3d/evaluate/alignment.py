"""Scale and translation alignment of a prediction, which one input image does not determine. No rotation is applied."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from acc3d.cameras import VIEWS, compute_pixel_centers
from acc3d.evaluate.backgrounds import WHITE_LEVEL
from acc3d.meshes import Floats
from acc3d.metrics.image_metrics import Images
from acc3d.render.raycast import Scene
from acc3d.rigs.base import Rig
from acc3d.rigs.era3d import ERA3D_RIG, has_era3d_cameras
from acc3d.silhouettes import estimate_color_silhouette, estimate_coverage

MAX_ZOOM = 8
LANCZOS_RADIUS = 3  # pixels


def align_images(images: Images, target: Images, rig: Rig = ERA3D_RIG, background: int = WHITE_LEVEL) -> Images:
    """Return `images` at the resolution of `target`, after one 3D scaling and translation of the object.

    Both have a color view for each camera of `rig`, after any normal maps. The silhouettes are fitted to the target's
    centroids and radii of gyration. For a pinhole camera, the resulting zoom and shift are a first-order approximation.
    """
    view_count = len(rig.cameras)
    # from the world frame to each view's (x, y), in view widths: (V, 2, 3)
    projections = np.stack([camera.rotation[:2] / camera.width for camera in rig.cameras])
    if has_era3d_cameras(rig) and len(images) > view_count:
        crop_width, crop_center = _fit_front_and_sides(images, target)
    else:
        moments, target_moments = (_measure_silhouettes(each, view_count, background) for each in (images, target))
        crop_width, crop_center = _fit_all_views(moments, target_moments, projections)
    view_centers = np.tile(projections @ crop_center, (len(images) // view_count, 1))
    return np.stack(
        [
            _crop_and_resize(image, view_center, crop_width, target.shape[1], background)
            for image, view_center in zip(images, view_centers, strict=True)
        ]
    )


def align_scene(scene: Scene, target: Scene) -> Scene:
    """Return `scene`, scaled and translated so that its bounding box has the center and diagonal of `target`'s."""
    (box_min, box_max), (target_min, target_max) = (
        (item.points.min(1), item.points.max(1)) for item in (scene, target)
    )
    scale = np.linalg.norm(target_max - target_min) / np.linalg.norm(box_max - box_min)
    return scene.apply_transform(np.eye(3) * scale, (target_min + target_max - scale * (box_min + box_max)) / 2)


def _fit_front_and_sides(images: Images, target: Images) -> tuple[float, Floats]:
    """Return the ground truth view's width, in predicted view widths, and its center (3,) in the prediction's frame.

    This is for Era3D's cameras: the front view gives the scale, x and y, and the side views give the depth.
    """
    center, radius = _estimate_center_and_radius(images)
    target_center, target_radius = _estimate_center_and_radius(target)
    if not (radius and target_radius):
        return 1.0, np.zeros(3)
    crop_width = float(np.clip(radius / target_radius, 1 / MAX_ZOOM, MAX_ZOOM))
    return crop_width, center - crop_width * target_center


def _fit_all_views(moments: Floats, target_moments: Floats, projections: Floats) -> tuple[float, Floats]:
    """Return the same as `_fit_front_and_sides`, by least squares over the views in which both show the object."""
    is_visible = (moments[:, 2] > 0) & (target_moments[:, 2] > 0)
    if not is_visible.any():
        return 1.0, np.zeros(3)
    moments, target_moments = moments[is_visible], target_moments[is_visible]
    radius_ratio = np.linalg.norm(moments[:, 2]) / np.linalg.norm(target_moments[:, 2])
    crop_width = float(np.clip(radius_ratio, 1 / MAX_ZOOM, MAX_ZOOM))
    view_shifts = moments[:, :2] - crop_width * target_moments[:, :2]
    crop_center, *_ = np.linalg.lstsq(projections[is_visible].reshape(-1, 3), view_shifts.ravel(), rcond=None)
    return crop_width, crop_center


def _measure_silhouettes(images: Images, view_count: int, background: int) -> Floats:
    """Return `_compute_moments` (V, 3) of each view, from its normal map if `images` has any, else from its color."""
    estimate_mask = estimate_coverage if len(images) > view_count else estimate_color_silhouette
    background_color = np.full(3, background, np.uint8)
    return np.array([_compute_moments(estimate_mask(image, background_color)) for image in images[:view_count]])


def _estimate_center_and_radius(images: Images) -> tuple[Floats, float]:
    """Return the object's silhouette center (3,) and radius of gyration, from the normal maps in `images`."""
    normal_maps = (images[VIEWS.index(view)] for view in ("front", "right", "left"))
    front, right, left = (_compute_moments(estimate_coverage(normal_map)) for normal_map in normal_maps)
    return np.array([front[0], front[1], (left[0] - right[0]) / 2]), front[2]


def _compute_moments(coverage: NDArray[Any]) -> tuple[float, float, float]:
    """Return the silhouette's centroid (x, y) and radius of gyration in view widths, or zeros if it is empty."""
    weights = coverage.astype(np.float64)
    if not weights.any():
        return 0.0, 0.0, 0.0
    coordinates, marginals = (
        compute_pixel_centers(len(weights)),
        np.stack([weights.sum(0), weights.sum(1)]) / weights.sum(),
    )
    means = marginals @ coordinates
    return means[0], -means[1], float(np.sqrt((marginals * (coordinates - means[:, None]) ** 2).sum()))


def _crop_and_resize(
    image: Images, crop_center: Floats, crop_width: float, output_size: int, background: int
) -> Images:
    """Return the resized square of `crop_width` view widths around `crop_center` (x, y), padded with `background`."""
    side_length = crop_width * len(image)
    corner = (crop_center * [1, -1] + 0.5) * len(image) - side_length / 2
    padding = LANCZOS_RADIUS * max(1, side_length / output_size)
    crop_min, crop_max = np.floor(corner - padding), np.ceil(corner + side_length + padding)
    (left, top), (width, height) = crop_min.astype(int).tolist(), (crop_max - crop_min).astype(int).tolist()
    # Resampling the inverted image rounds as protocol 1 always has.
    inverted_crop = Image.new("RGB", (width, height), (255 - background,) * 3)
    inverted_crop.paste(Image.fromarray(255 - image), (-left, -top))
    box = (*(corner - crop_min).tolist(), *(corner - crop_min + side_length).tolist())
    return 255 - np.asarray(inverted_crop.resize((output_size, output_size), Image.Resampling.LANCZOS, box))
