"""The position and scale of each figure in its camera's square image."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from acc3d.rigs.base import Camera
from acc3d.view_import.figures import Figure

MAX_FRAMING_ERROR = 0.015  # of the object's size, between figures that keep their framing
MIN_MARGIN_RATIO = 1.04  # of a normalized view's side to the largest extent of any figure
PROFILE_ROW_COUNT = 48


class Placement(NamedTuple):
    """A square in a figure's image, in pixels."""

    center_x: float
    center_y: float
    side_length: float


def is_level(camera: Camera) -> bool:
    """Return whether `camera` is orthographic and at elevation 0."""
    return camera.field_of_view is None and camera.elevation == 0


def is_polar(camera: Camera) -> bool:
    """Return whether `camera` is orthographic and looks straight down or up."""
    return camera.field_of_view is None and abs(camera.elevation) == 90


def can_normalize(cameras: Sequence[Camera]) -> bool:
    """Return whether the figures of `cameras` can be registered by their silhouettes, whatever their framing."""
    has_one_width = len({camera.width for camera in cameras}) == 1
    return has_one_width and any(map(is_level, cameras)) and all(is_level(each) or is_polar(each) for each in cameras)


def get_frame(figure: Figure) -> Placement:
    """Return the smallest square around the whole image of `figure`."""
    width, height = figure.size
    return Placement(width / 2, height / 2, max(width, height))


def place_figures(figures: Sequence[Figure], cameras: Sequence[Camera], has_framing: bool) -> list[Placement]:
    """Return each figure's square: its whole image if `has_framing` and the images agree, else a normalized one."""
    placements = [get_frame(figure) for figure in figures]
    if not can_normalize(cameras) or (has_framing and _is_registered(figures, cameras, placements)):
        return placements
    return _normalize_figures(figures, cameras, has_framing)


def _is_registered(figures: Sequence[Figure], cameras: Sequence[Camera], placements: Sequence[Placement]) -> bool:
    """Return whether the bounding boxes of the figures agree on every world direction that two cameras share."""
    boxes = np.array([figure.box for figure in figures], float)
    centers_x, centers_y, side_lengths = np.array(placements).T[..., None]
    extents = np.concatenate([boxes[:, [2, 0]] - centers_x, boxes[:, [1, 3]] - centers_y]) / np.tile(
        side_lengths, (2, 1)
    )
    extents *= np.repeat([[1, -1], [-1, 1]], len(figures), axis=0)  # along an image axis, and against it
    rotations = np.stack([camera.rotation for camera in cameras])
    axes = np.concatenate([rotations[:, 0], rotations[:, 1]])
    directions, supports = np.concatenate([axes, -axes]), extents.T.ravel()
    errors = np.abs(supports[:, None] - supports)[directions @ directions.T > 0.999]
    return bool(errors.max() <= MAX_FRAMING_ERROR * extents.sum(axis=1).max() + 2 / side_lengths.min())


def _normalize_figures(figures: Sequence[Figure], cameras: Sequence[Camera], has_framing: bool) -> list[Placement]:
    """Scale the level figures to one height, and center all of them on the axis of rotation.

    If `has_framing`, the median scale is kept. Otherwise a view is as wide as the diagonal of the object's bounding
    box, as in Era3D's rig.
    """
    boxes = np.array([figure.box for figure in figures], float)
    centers, (widths, heights) = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]).T
    level = np.array([is_level(camera) for camera in cameras])
    relative_widths = widths[level] / heights[level]
    pixels_per_height = np.where(level, heights, np.maximum(widths, heights) / relative_widths.max())
    azimuths = np.radians([camera.azimuth for camera in cameras])[level]
    level_figures = [figure for figure, is_included in zip(figures, level, strict=True) if is_included]
    offsets = _estimate_axis_offsets(level_figures, azimuths)
    centers[level, 0] += offsets * heights[level]
    diagonal = np.linalg.norm([1, relative_widths.max(), relative_widths.min()])
    frame_size = np.median(np.array([max(figure.size) for figure in figures])[level] / heights[level])
    side_length = max(
        frame_size if has_framing else diagonal,
        MIN_MARGIN_RATIO * max(1, (relative_widths + 2 * np.abs(offsets)).max()),
    )
    return [Placement(x, y, side_length * scale) for (x, y), scale in zip(centers, pixels_per_height, strict=True)]


def _estimate_axis_offsets(figures: Sequence[Figure], azimuths: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the column of the rotation axis in each figure, from the center of its box, in heights.

    The axis passes through the center of the object's box, so the offset is 0 at multiples of 90 degrees. Elsewhere it
    follows from the midpoints of the rows, which project the center of each horizontal slice.
    """
    is_cardinal = np.abs(np.sin(2 * azimuths)) < 1e-6
    if is_cardinal.all():
        return np.zeros(len(figures))
    projections = np.stack([np.cos(azimuths), -np.sin(azimuths)], axis=1)
    midpoints = np.stack([_compute_row_midpoints(figure) for figure in figures])
    reference = is_cardinal if np.linalg.matrix_rank(projections * is_cardinal[:, None], 1e-6) == 2 else slice(None)
    slice_centers = np.linalg.pinv(projections[reference], 1e-6) @ midpoints[reference]
    offsets = np.median(midpoints - projections @ slice_centers, axis=1)
    return offsets if isinstance(reference, slice) else offsets * ~is_cardinal


def _compute_row_midpoints(figure: Figure) -> NDArray[np.float64]:
    left, top, right, bottom = figure.box
    row_indices = top + (np.arange(PROFILE_ROW_COUNT) + 0.5) * (bottom - top) / PROFILE_ROW_COUNT
    rows = figure.mask[row_indices.astype(int), left:right]
    return (rows.argmax(axis=1) - rows[:, ::-1].argmax(axis=1)) / 2 / (bottom - top)
