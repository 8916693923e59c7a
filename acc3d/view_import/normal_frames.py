"""Detection of normal maps that are each in their own camera's frame, and their rotation to the world frame."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from acc3d.cameras import decode_normals, rotate_normal_map
from acc3d.errors import Acc3DError
from acc3d.normal_statistics import compute_flip_score, count_contour_votes
from acc3d.rigs.base import Camera
from acc3d.view_import.segmentation import Pixels, filter_maximum
from acc3d.views import Views

BACK_FACING_COSINE = -0.2
MAX_LOCAL_BACK_FACING_FRACTION = 0.15  # in any view
MAX_FLIP_SCORE = 0.5  # from -1 (an axis is right) to 1 (it is flipped)
FRONT_CAMERA = Camera("front", 0)


def compute_back_facing_fraction(normals: Sequence[NDArray[np.float32]], cameras: Sequence[Camera]) -> float:
    """Return the mean fraction of each view's `normals` (N, 3) that point away from its camera."""
    cosines = [vectors @ camera.rotation[2] for vectors, camera in zip(normals, cameras, strict=True)]
    return float(np.mean([np.count_nonzero(each < BACK_FACING_COSINE) / max(1, len(each)) for each in cosines]))


def has_local_frames(normals: Sequence[NDArray[np.float32]], cameras: Sequence[Camera]) -> bool:
    """Return whether each view's `normals` (N, 3) face +Z, and do so better than they face its camera."""
    if not all(map(len, normals)):
        return False
    local_fractions = [compute_back_facing_fraction([vectors], [FRONT_CAMERA]) for vectors in normals]
    means = np.stack([vectors.mean(axis=0) for vectors in normals])
    camera_axes = np.array([camera.rotation[2] for camera in cameras])
    world_cosines = (means * camera_axes).sum(axis=1)
    faces_forward = max(local_fractions) <= MAX_LOCAL_BACK_FACING_FRACTION
    return bool(faces_forward and means[:, 2].mean() > world_cosines.mean() + 0.02)


def rotate_to_world_frame(normal_map: Pixels, camera: Camera) -> Pixels:
    """Return the RGBA `normal_map`, which is in the frame of `camera`, in the world frame. Its background is kept."""
    result, is_object = normal_map.copy(), normal_map[..., 3] > 0
    result[is_object, :3] = rotate_normal_map(normal_map[is_object, :3], camera.rotation.T)
    return result


def convert_local_frames(views: Views) -> Views | None:
    """Return `views` with world-frame normals, or None if its normal maps are not in their cameras' frames."""
    if views.normals is None:
        return None
    stride = max(1, views.size // 64)
    samples = [decode_normals(each[each[..., 3] > 127, :3]) for each in views.normals[:, ::stride, ::stride]]
    if not has_local_frames(samples, views.rig.cameras):
        return None
    return replace(views, normals=np.stack(list(map(rotate_to_world_frame, views.normals, views.rig.cameras))))


def check_normal_axes(views: Views, path: Path) -> None:
    """Raise `Acc3DError` if the normals of `views`, read from `path`, point inward along the silhouettes."""
    if views.normals is None:
        return
    stride = max(1, views.size // 128)
    normal_maps = views.normals[:, ::stride, ::stride]
    masks = normal_maps[..., 3] > 127
    interiors = np.stack([~filter_maximum(~mask, 1) for mask in masks])  # edge pixels blend with the background
    normals = decode_normals(normal_maps[..., :3]) @ views.rig.rotations.transpose(0, 2, 1)[:, None]
    x_score, y_score = compute_flip_score(count_contour_votes(normals, interiors.astype(np.float32)).sum(axis=1))
    if max(x_score, y_score) > MAX_FLIP_SCORE:
        channel = "green channel (Y)" if y_score > x_score else "red channel (X)"
        raise Acc3DError(
            f"the normal maps in {path} have the {channel} flipped. Invert it, so that +X is right and +Y is up"
        )
