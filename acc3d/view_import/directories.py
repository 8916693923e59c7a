"""Reading the figures of a directory, under any file names."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from acc3d.errors import Acc3DError
from acc3d.images import HEIC_SUFFIXES, read_rgba_image
from acc3d.rigs.base import Camera, Rig
from acc3d.view_import.figures import Figure, resize_image
from acc3d.view_import.file_names import (
    Direction,
    ViewFiles,
    group_view_files,
    list_image_files,
    select_views,
    split_name,
)
from acc3d.view_import.layouts import THREAD_COUNT, FigureSet, read_tile, split_image
from acc3d.view_import.segmentation import Pixels
from acc3d.views import check_other_formats

MAX_VIEW_COUNT = 64
MAX_SHORTER_SIDE, MAX_PIXEL_COUNT = 4096, 40_000_000  # a larger image is reduced by an integer factor


def read_pixels(path: Path, max_shorter_side: int = MAX_SHORTER_SIDE) -> Pixels:
    """Return the RGBA pixels of `path`, reduced to `max_shorter_side` and `MAX_PIXEL_COUNT`."""
    if path.suffix.lower() in HEIC_SUFFIXES:
        from acc3d.background_removal.api import register_heic_decoder  # deferred, because it imports SciPy

        register_heic_decoder(path)
    image = read_rgba_image(path)
    ratio = max(min(image.size) / max_shorter_side, (image.width * image.height / MAX_PIXEL_COUNT) ** 0.5)
    return np.array(image.reduce(int(np.ceil(ratio))) if ratio > 1 else image)


def read_directory(directory: Path, rig: Rig | None, is_exact: bool) -> FigureSet:
    """Return the figures in `directory`. If `is_exact`, they are in the order of the cameras of `rig`."""
    paths = list_image_files(directory)
    if not paths:
        raise Acc3DError(f"{directory} contains no images: expected a file for each view, or one image of all views")
    candidates = group_view_files(directory, paths)
    if len(candidates) <= 1:
        return _read_single_image(directory, candidates, rig)
    views = (_match_camera_names(candidates, rig) if rig and is_exact else None) or select_views(candidates)
    if rig and views[0].direction:
        views = _select_rig_views(views, rig, is_exact)
    if len(views) > MAX_VIEW_COUNT:
        raise Acc3DError(f"{directory} has {len(views)} views, and the limit is {MAX_VIEW_COUNT}")
    if (has_normal := [view.normal is not None for view in views]).count(True) not in (0, len(views)):
        raise Acc3DError(f"{views[has_normal.index(False)].color} has no normal map, unlike the other views: add it")
    with ThreadPoolExecutor(THREAD_COUNT) as executor:
        figures = list(executor.map(_read_figure, views))
    aspect_ratios = [figure.size[0] / figure.size[1] for figure in figures]
    directions = [view.direction for view in views if view.direction]
    unused_names = sorted({view.color.name for view in candidates} - {view.color.name for view in views})
    return FigureSet(
        figures,
        f"a directory of {len(figures)} views",
        has_framing=max(aspect_ratios) < 1.005 * min(aspect_ratios),
        directions=directions or None,
        warnings=(f"these images in {directory} are not used: {', '.join(unused_names)}",) if unused_names else (),
    )


def _read_single_image(directory: Path, candidates: Sequence[ViewFiles], rig: Rig | None) -> FigureSet:
    """Return the figures of the one color image in `directory`, with those of a normal map of the same layout."""
    if not candidates:
        raise Acc3DError(f"{directory} contains no color views")
    files = candidates[0]
    image = read_pixels(files.color)
    if files.normal:
        image = np.vstack([image, resize_image(read_pixels(files.normal), (image.shape[1], image.shape[0]))])
    return split_image(files.color, image, rig)


def _read_figure(files: ViewFiles) -> Figure:
    check_other_formats(files.color)
    image = read_pixels(files.color, MAX_SHORTER_SIDE // 2)
    if files.mask:
        mask = resize_image(read_pixels(files.mask), (image.shape[1], image.shape[0]))
        image[..., 3] = np.minimum(mask[..., 0], mask[..., 3])
    figure = read_tile(files.color, image)
    return figure.attach_normal_map(files.normal, read_pixels(files.normal)) if files.normal else figure


def _match_camera_names(candidates: Sequence[ViewFiles], rig: Rig) -> list[ViewFiles] | None:
    """Return the file whose name ends or starts with each camera's name, or None. The shortest name is preferred."""
    views = []
    for name in map(split_name, rig.view_names):
        matches = [view for view in candidates if name in (view.tokens[-len(name) :], view.tokens[: len(name)])]
        if not matches:
            return None
        views.append(min(matches, key=lambda view: len(view.tokens)))
    return views if len(set(views)) == len(views) else None


def _select_rig_views(views: Sequence[ViewFiles], rig: Rig, is_exact: bool) -> list[ViewFiles]:
    """Return the named `views` that the cameras of `rig` take, in its order, or all if it has other cameras."""
    by_direction = {_get_pose(view.direction): view for view in views if view.direction}
    selected = [by_direction.get(_get_pose(camera)) for camera in rig.cameras]
    if all(selected):
        return [view for view in selected if view]
    if is_exact:
        raise Acc3DError(
            f"no file in {views[0].color.parent} is named for the camera {rig.view_names[selected.index(None)]!r}: "
            "name each file after its camera, or number the files in the order of the cameras"
        )
    return list(views)


def _get_pose(source: Direction | Camera) -> tuple[float, int]:
    """Return the azimuth, and the sign of a polar elevation. A name such as "front" does not state other elevations."""
    return (0, int(np.sign(source.elevation))) if abs(source.elevation) == 90 else (source.azimuth % 360, 0)
