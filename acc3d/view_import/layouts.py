"""Finding the views in one image: a grid, a strip or a sheet, with or without normal maps."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import combinations, product
from pathlib import Path

import cv2
import numpy as np

from acc3d.cameras import decode_normals
from acc3d.errors import Acc3DError
from acc3d.rigs.base import Rig
from acc3d.view_import.figures import Figure, compute_iou, compute_mirror_iou
from acc3d.view_import.file_names import Direction
from acc3d.view_import.segmentation import Mask, Pixels, filter_maximum
from acc3d.view_import.sheets import (
    MIN_MIRROR_IOU,
    Region,
    crop_with_margin,
    extract_region,
    find_figure_regions,
    remove_clutter,
    segment_sheet,
)

MAX_DETECTED_VIEW_COUNT = 8  # more views require a rig
MAX_TILE_ASPECT_ERROR = 0.03
MAX_CROSSING_FRACTION = 0.05  # of the tile boundaries' length, along which an object continues into the next tile
THREAD_COUNT = 4
PREVIEW_TILE_SIZE = 160  # pixels


@dataclass(frozen=True)
class FigureSet:
    """The figures of one object, in the order in which they were saved."""

    figures: list[Figure]
    layout: str  # for the report
    has_framing: bool  # whether the images have one size, so that they may be the cameras' own
    grid_shape: tuple[int, int] | None = None  # of the color tiles
    directions: list[Direction] | None = None  # from the file names
    warnings: tuple[str, ...] = ()


def split_image(path: Path, image: Pixels, rig: Rig | None) -> FigureSet:
    """Return the figures in the RGBA `image`. The camera count of `rig` resolves ambiguous layouts."""
    expected_count = len(rig.cameras) if rig else None
    for grid_shape in _list_grid_shapes(image, expected_count):
        if figure_set := _split_grid(path, image, grid_shape, expected_count):
            return figure_set
    alpha, gaps = segment_sheet(image)
    regions = find_figure_regions(alpha > 127, expected_count)
    if len(regions) < 2:
        raise Acc3DError(
            f"{path} shows {'one object' if regions else 'no object'}: expected two or more views on a plain or "
            "transparent background. To generate the views of a single image, use `acc3d infer`"
        )
    labels = [Path(f"{path} (view {index + 1})") for index in range(len(regions))]
    figures = [_crop_figure(label, image, alpha, gaps, region) for label, region in zip(labels, regions, strict=True)]
    images = [np.dstack([figure.color[..., :3], figure.mask * np.uint8(255)]) for figure in figures]
    half_count = len(figures) // 2
    order = np.arange(2 * half_count)
    pairings = [order.reshape(2, -1), order.reshape(-1, 2).T] if len(figures) % 2 == 0 and half_count > 1 else []
    if (pairs := _pair_normal_maps(figures, pairings)) is not None:
        figures = [figures[i].attach_normal_map(labels[j], images[j], can_stretch=True) for i, j in pairs.T]
    return FigureSet(figures, f"a sheet of {len(figures)} views", has_framing=False)


def _crop_figure(label: Path, image: Pixels, alpha: Pixels, gaps: Mask, region: Region) -> Figure:
    color = np.dstack([crop_with_margin(image[..., :3], region), extract_region(alpha, region)])
    return Figure(label, color, extract_region(gaps, region).astype(bool))


def _list_grid_shapes(image: Pixels, expected_count: int | None) -> list[tuple[int, int]]:
    """Return the rows and columns of each division of `image` into square tiles, from the most tiles."""
    max_count = max(MAX_DETECTED_VIEW_COUNT, expected_count or 0)
    shapes = []
    for row_count, column_count in product(range(1, 2 * max_count + 1), repeat=2):
        tile_count = row_count * column_count
        aspect_ratio = image.shape[1] / column_count / (image.shape[0] / row_count)
        is_valid_count = 2 <= tile_count <= max_count or (tile_count % 2 == 0 and tile_count <= 2 * max_count)
        if is_valid_count and abs(aspect_ratio - 1) <= MAX_TILE_ASPECT_ERROR and image.shape[0] >= 8 * row_count:
            shapes.append((row_count, column_count))
    return sorted(shapes, reverse=True)


def _cut_tiles(image: Pixels, grid_shape: tuple[int, int]) -> list[Pixels]:
    """Return square tiles of one size in reading order. A fractional tile size is rounded down."""
    tile_height, tile_width = (length / count for length, count in zip(image.shape, grid_shape, strict=False))
    size = int(min(tile_height, tile_width))
    tops = [round((row + 0.5) * tile_height - size / 2) for row in range(grid_shape[0])]
    lefts = [round((column + 0.5) * tile_width - size / 2) for column in range(grid_shape[1])]
    return [image[top : top + size, left : left + size] for top, left in product(tops, lefts)]


def read_tile(label: Path, tile: Pixels) -> Figure:
    """Return the figure in the RGBA image `tile`, without captions."""
    figure = Figure.from_image(label, np.ascontiguousarray(tile))
    mask = remove_clutter(figure.mask)
    if np.count_nonzero(mask) < np.count_nonzero(figure.mask):
        figure.color[..., 3] *= filter_maximum(mask, 1)
    return Figure(label, figure.color, figure.gaps & mask)


def _split_grid(path: Path, image: Pixels, grid_shape: tuple[int, int], expected_count: int | None) -> FigureSet | None:
    """Return the figures in the tiles of `grid_shape`, or None if `image` is not such a grid."""
    row_count, column_count = grid_shape
    labels = [Path(f"{path} (tile {index + 1})") for index in range(row_count * column_count)]
    preview_tile_size = min(PREVIEW_TILE_SIZE, image.shape[0] // row_count)
    preview_size = preview_tile_size * column_count, preview_tile_size * row_count
    preview = cv2.resize(image, preview_size, interpolation=cv2.INTER_AREA)
    previews = list(map(read_tile, labels, map(_erase_frame, _cut_tiles(preview, grid_shape))))
    if not _is_grid([figure.mask for figure in previews], grid_shape, preview):
        return None
    indices = np.arange(len(labels)).reshape(grid_shape)
    pairings = [np.stack(np.split(indices, 2, axis)) for axis in (0, 1) if grid_shape[axis] % 2 == 0]
    pairings += [np.stack([indices[:, ::2], indices[:, 1::2]])] if column_count % 2 == 0 else []
    pairings += [np.stack([indices[::2], indices[1::2]])] if row_count % 2 == 0 else []
    pairs = _pair_normal_maps(previews, pairings) if len(labels) > 2 else None
    color_indices = indices if pairs is None else pairs[0]
    if color_indices.size > max(MAX_DETECTED_VIEW_COUNT, expected_count or 0) and row_count > 1:
        return None
    tiles = _cut_tiles(image, grid_shape)

    def read_view(index: int) -> Figure:
        color_index = color_indices.flat[index]
        figure = read_tile(labels[color_index], _erase_frame(tiles[color_index]))
        if pairs is None:
            return figure
        return figure.attach_normal_map(labels[pairs[1].flat[index]], _erase_frame(tiles[pairs[1].flat[index]]))

    with ThreadPoolExecutor(THREAD_COUNT) as executor:
        figures = list(executor.map(read_view, range(color_indices.size)))
    row_count, column_count = color_indices.shape
    layout = (
        f"a {row_count}x{column_count} grid" if min(color_indices.shape) > 1 else f"a strip of {len(figures)} views"
    )
    return FigureSet(figures, layout, has_framing=True, grid_shape=(row_count, column_count))


def _erase_frame(tile: Pixels) -> Pixels:
    """Return `tile` with any separator lines along its edges replaced by the pixels inside them."""
    max_width = max(2, len(tile) // 40)
    result = tile.copy()
    for side in (np.rot90(result, turn_count) for turn_count in range(4)):
        band = side[: max_width + 1, max_width:-max_width].astype(np.int16)
        differs = np.abs(band[:-1] - band[-1]).max(axis=-1) > 6
        if (line_rows := np.flatnonzero(differs.mean(axis=1) > 0.9)).size:
            side[: line_rows[-1] + 1] = side[min(int(line_rows[-1]) + 2, max_width)]
    return result


def _is_grid(masks: Sequence[Mask], grid_shape: tuple[int, int], image: Pixels) -> bool:
    """Return whether each of the tiles' `masks` holds one whole view. A sheet can have a grid's aspect ratio."""
    tile_size = len(masks[0])
    if min(np.count_nonzero(mask) for mask in masks) < 4:
        return False
    grid = np.reshape(masks, (*grid_shape, tile_size, tile_size))
    crossings = [grid[:-1, :, -1] & grid[1:, :, 0], grid[:, :-1, :, -1] & grid[:, 1:, :, 0]]
    if any(crossing.size and crossing.mean() > MAX_CROSSING_FRACTION for crossing in crossings):
        return False
    regions = find_figure_regions(segment_sheet(image)[0] > 127, split_touching=False) if grid_shape[0] == 1 else []
    centers = [(region.left + region.right) / 2 / tile_size for region in regions]
    is_one_per_tile = [int(center) for center in centers] == list(range(len(masks)))
    if grid_shape[0] > 1:
        boxes = np.array([cv2.boundingRect(mask.view(np.uint8)) for mask in masks]) / tile_size
        return bool(np.abs(boxes[:, :2] + boxes[:, 2:] / 2 - 0.5).max() < 0.3)
    has_guide_lines = any(mask[:, [0, -1]].all(axis=1).any() and mask.all(axis=1).any() for mask in masks)
    if has_guide_lines:
        return False
    if any(compute_iou(a, b[:, ::-1]) > MIN_MIRROR_IOU for a, b in combinations(masks, 2)):
        return not (is_one_per_tile and crossings[1].any())
    if is_one_per_tile:
        return not crossings[1].any()
    return len(regions) < len(masks) and not _has_mirror_pair(regions) and grid_shape[1] > 3


def _has_mirror_pair(regions: Sequence[Region]) -> bool:
    return any(compute_mirror_iou(a.mask, b.mask) > MIN_MIRROR_IOU for a, b in combinations(regions, 2))


def _pair_normal_maps(figures: Sequence[Figure], pairings: Sequence[np.ndarray]) -> np.ndarray | None:
    """Return the one of `pairings`, each (2, ...), that pairs color views with normal maps, in that order, if any."""
    for pairing in pairings:
        groups = [[figures[index] for index in indices.flat] for indices in pairing]
        ious = [compute_mirror_iou(a.mask, b.mask[:, ::-1]) for a, b in zip(*groups, strict=True)]
        errors = [_compute_unit_length_error(group) for group in groups]
        if np.median(ious) > 0.7 and min(errors) < 0.2 and max(errors) > 1.5 * min(errors) + 0.05:
            return pairing if errors[1] < errors[0] else pairing[::-1]
    return None


def _compute_unit_length_error(figures: Sequence[Figure]) -> float:
    """Return how far the pixels of `figures` are from unit vectors that vary in direction, as normals do."""
    vectors = np.concatenate([decode_normals(figure.color[figure.mask][::3, :3]) for figure in figures])
    lengths = np.linalg.norm(vectors, axis=1)
    typical_length = np.clip(np.median(lengths), 0.8, 1)  # generated normals are short
    directions = vectors / np.maximum(lengths, 1e-6)[:, None]
    mean_direction = directions.mean(axis=0)
    is_constant_color = np.linalg.norm(mean_direction) > 0.9 and mean_direction[2] < 0.85
    return float(np.abs(lengths - typical_length).mean() + is_constant_color)
