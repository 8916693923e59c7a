"""Validation that the views can show one object. Each error names the invalid file."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from acc3d.errors import Acc3DError
from acc3d.reconstruct.arrays import Mask
from acc3d.reconstruct.conventions import check_conventions
from acc3d.reconstruct.maps import OPPOSITE_VIEW_PAIRS
from acc3d.rigs.base import Rig
from acc3d.rigs.era3d import has_era3d_cameras
from acc3d.silhouettes import get_border_pixels
from acc3d.view_import.api import ViewSource, import_views
from acc3d.views import Views

MAX_VERTICAL_OFFSET, MAX_HORIZONTAL_OFFSET = 0.2, 0.35  # between silhouette bounding boxes, in view widths
MAX_CAMERA_COUNT = 64
THIN_PART_FRACTION = 0.04  # of a silhouette's area


def describe_unsupported_views(rig: Rig) -> str | None:
    """Return why views of `rig` cannot be reconstructed, or None if they can."""
    if 2 <= len(rig.cameras) <= MAX_CAMERA_COUNT:
        return None
    return f"meshing requires 2 to {MAX_CAMERA_COUNT} cameras, and the rig {rig.name} has {len(rig.cameras)}"


def supports_row_matching(views: Views) -> bool:
    """Return whether `views` have normal maps and Era3D's cameras, in which a point has the same row in every view."""
    return views.normals is not None and has_era3d_cameras(views.rig)


def load_validated_views(source: ViewSource) -> Views:
    """Return the validated views of `source`. Raise `Acc3DError` if a check fails."""
    imported = import_views(source)
    if cause := describe_unsupported_views(imported.views.rig):
        raise Acc3DError(cause)
    _check_images(imported.views, imported.paths)
    return imported.views


def _check_images(views: Views, paths: Sequence[Path]) -> None:
    masks = (views.colors if views.normals is None else views.normals)[..., 3] > 127
    color_masks: Any = [] if views.normals is None else masks & (views.colors[..., 3] > 127)
    for path, mask, camera in zip(paths, [*masks, *color_masks], cycle(views.rig.cameras), strict=False):
        if mask.sum() < 4:
            raise Acc3DError(f"{path} is blank: it shows no object. Generate or render the views again")
        if get_border_pixels(mask).mean() > 0.6 and not views.rig.can_fill_view(camera):
            raise Acc3DError(f"{path} has no background: expected transparency, or uniform white or black")
    if supports_row_matching(views):
        check_conventions(views, paths)
        _check_extents(masks, paths)


def _compute_bounding_box(mask: Mask) -> np.ndarray:
    """Return (2, 2): the first and last row, and the first and last column of `mask`, in view widths."""
    return np.array([np.flatnonzero(mask.any(axis))[[0, -1]] + 0.5 for axis in (1, 0)]) / len(mask)


def _check_extents(masks: Mask, paths: Sequence[Path]) -> None:
    # A model may generate a thin part, such as an antenna, in only some views. The row quantiles then still agree.
    row_bounds = [_compute_bounding_box(mask)[0] for mask in masks]
    row_quantiles = [
        np.searchsorted(areas / areas[-1], (THIN_PART_FRACTION, 1 - THIN_PART_FRACTION)) / len(areas)
        for areas in np.count_nonzero(masks, axis=2).cumsum(axis=1)
    ]
    errors = np.min(
        [np.abs(heights - np.median(heights, axis=0)).max(axis=1) for heights in (row_bounds, row_quantiles)], axis=0
    )
    if errors.max() > MAX_VERTICAL_OFFSET:
        raise Acc3DError(f"{paths[int(errors.argmax())]} does not match the other views: its object has another height")
    for a, b in OPPOSITE_VIEW_PAIRS:
        if (
            np.abs(_compute_bounding_box(masks[a])[1] - _compute_bounding_box(masks[b, :, ::-1])[1]).max()
            > MAX_HORIZONTAL_OFFSET
        ):
            raise Acc3DError(f"{paths[a]} does not match {paths[b].name}: silhouettes must be mirror images")
