"""Splitting a sheet into its drawn views, and removing its guide lines and captions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from acc3d.view_import.figures import compute_mirror_iou
from acc3d.view_import.segmentation import (
    RINGING_RADIUS,
    RINGING_RATIO,
    Mask,
    Pixels,
    compute_contrast,
    filter_maximum,
    find_window,
    has_transparent_background,
    segment_image,
)

MAX_PART_COUNT = 500  # smaller connected components are dropped
MIN_PART_AREA = 0.002  # of a figure's area
MIN_MIRROR_IOU = 0.88  # between the silhouettes of opposite views
# As fractions of the image's shorter side:
MAX_LINE_WIDTH = 0.008
# As fractions of a figure's height:
MIN_BODY_HEIGHT, MAX_TEXT_HEIGHT, MAX_PART_DISTANCE = 0.6, 0.15, 0.2
# Two figures touch at a column with at most this fraction of the pixels of their own fullest columns.
MAX_CONTACT_FRACTION = 0.2
MAX_WIDE_CONTACT_FRACTION = 0.6  # the same, with further evidence: a mirror image, or the rig's camera count


@dataclass(frozen=True)
class Region:
    """A set of pixels, stored within its bounding box."""

    left: int
    top: int
    mask: Mask

    @classmethod
    def from_mask(cls, mask: Mask, left: int = 0, top: int = 0) -> Self:
        rows, columns = find_window(mask) or (slice(0, 1), slice(0, 1))
        return cls(left + columns.start, top + rows.start, mask[rows, columns])

    @property
    def width(self) -> int:
        return self.mask.shape[1]

    @property
    def height(self) -> int:
        return self.mask.shape[0]

    @property
    def right(self) -> int:
        return self.left + self.width

    @property
    def bottom(self) -> int:
        return self.top + self.height

    @property
    def area(self) -> int:
        return int(np.count_nonzero(self.mask))

    @property
    def window(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)


def segment_sheet(image: Pixels) -> tuple[Pixels, Mask]:
    """Return the result of `segment_image` for the RGBA `image`, without its guide lines."""
    if has_transparent_background(image):
        return _erase_guide_lines(image, image[..., 3], tolerance=16), np.zeros(image.shape[:2], bool)
    contrast = compute_contrast(image)
    return segment_image(
        image, replace(contrast, levels=_erase_guide_lines(image, contrast.levels, contrast.tolerance))
    )


def _erase_guide_lines(image: Pixels, levels: Pixels, tolerance: int) -> Pixels:
    """Return the contrast `levels` with zeros on thin lines, solid or dashed, that cross most of the image."""
    max_width = max(3, round(MAX_LINE_WIDTH * min(levels.shape))) + 2
    levels = _erase_horizontal_lines(image, levels, tolerance, max_width, min_span=0.6)
    return _erase_horizontal_lines(image.swapaxes(0, 1), levels.T, tolerance, max_width, min_span=0.95).T.copy()


def _erase_horizontal_lines(image: Pixels, levels: Pixels, tolerance: int, max_width: int, min_span: float) -> Pixels:
    result = levels.copy()
    row_count, column_count = result.shape
    peaks = cv2.dilate(result, np.ones((2 * RINGING_RADIUS + 1, 1), np.uint8))
    is_strong = (result > tolerance) & (result > peaks // 3)
    kernel = np.ones((max_width | 1, 1), np.uint8)
    opened = cv2.morphologyEx(is_strong.view(np.uint8), cv2.MORPH_OPEN, kernel, borderValue=0)
    is_thin = is_strong & (opened == 0)
    min_counts = np.maximum(0.3 * (column_count - np.count_nonzero(opened, axis=1)), 0.1 * column_count)
    for row in np.flatnonzero(np.count_nonzero(is_thin, axis=1) > min_counts).tolist():
        # A stroke inside a figure has faint pixels on both sides, and a guide line has background.
        above, below = levels[max(0, row - max_width)], levels[min(row + max_width, row_count - 1)]
        max_noise = np.maximum(tolerance, levels[row] // RINGING_RATIO)
        columns = np.flatnonzero(is_thin[row] & ((np.maximum(above, below) <= max_noise) | (row in (0, row_count - 1))))
        if len(columns) < min_counts[row] / 2 or columns[-1] - columns[0] < min_span * column_count:
            continue
        colors = image[row, :, :3].astype(np.int16)
        line_color = np.median(colors[columns], axis=0)
        has_line_color = np.abs(colors - line_color).max(axis=1) <= 48
        is_along_contour = np.minimum(above, below) <= max_noise  # where the line is not thin
        result[row, has_line_color & (is_thin[row] | is_along_contour)] = 0
        band = slice(max(0, row - RINGING_RADIUS), row + RINGING_RADIUS + 1)
        ringing = np.quantile(levels[band, columns], 0.98, axis=1).clip(max=np.median(levels[row, columns]) / 3)
        result[band] *= result[band] > ringing[:, None]
    return result


def find_figure_regions(mask: Mask, expected_count: int | None = None, *, split_touching: bool = True) -> list[Region]:
    """Return the figures in `mask` in reading order, each with its detached parts and without captions.

    Figures that touch are separated if their contact is narrow, or while there are fewer than `expected_count`.
    """
    figures: list[Region] = []
    rows = _group_into_rows(_list_components(mask))
    for parts in rows:
        figures += _group_into_figures(parts, split_touching, expected_count if len(rows) == 1 else None)
    return figures


def remove_clutter(mask: Mask) -> Mask:
    """Return the `mask` of one figure without captions, and without what reaches in from the neighboring tiles."""
    parts = _list_components(mask)
    captions = _find_captions(parts, parts[:1], min_letter_count=3) if len(parts) > 3 else []
    height, width = mask.shape
    edge_parts = [part for part in parts[1:] if 0 in (part.left, part.top, width - part.right, height - part.bottom)]
    result = mask.copy()
    for part in captions + [part for part in edge_parts if part.area < 0.05 * parts[0].area]:
        result[part.window] &= ~part.mask
    return result


def _list_components(mask: Mask) -> list[Region]:
    """Return the connected components of `mask`, from the largest."""
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(np.ascontiguousarray(mask).view(np.uint8))
    components = []
    for label in np.argsort(-statistics[1:, cv2.CC_STAT_AREA], kind="stable")[:MAX_PART_COUNT] + 1:
        left, top, width, height, _ = statistics[label].tolist()
        components.append(Region(left, top, labels[top : top + height, left : left + width] == label))
    return components


def _merge_regions(regions: Sequence[Region]) -> Region:
    left, top = min(region.left for region in regions), min(region.top for region in regions)
    right, bottom = max(region.right for region in regions), max(region.bottom for region in regions)
    mask = np.zeros((bottom - top, right - left), bool)
    for region in regions:
        mask[region.top - top : region.bottom - top, region.left - left : region.right - left] |= region.mask
    return Region(left, top, mask)


def _group_into_rows(parts: Sequence[Region]) -> list[list[Region]]:
    """Return `parts` by row of figures. Bands of very different heights are one row, with parts or captions."""
    if not parts:
        return []
    max_height = max(part.height for part in parts)
    bands: list[list[int]] = []
    for part in sorted((part for part in parts if part.height > 0.8 * max_height), key=lambda part: part.top):
        if bands and part.top < bands[-1][1] - 0.1 * max_height:
            bands[-1][1] = max(bands[-1][1], part.bottom)
        else:
            bands.append([part.top, part.bottom])
    centers = np.mean(bands, axis=1)
    row_indices = [np.abs(centers - (part.top + part.bottom) / 2).argmin() for part in parts]
    return [[part for part, index in zip(parts, row_indices, strict=True) if index == row] for row in range(len(bands))]


def _group_into_figures(parts: Sequence[Region], split_touching: bool, expected_count: int | None) -> list[Region]:
    max_height = max(part.height for part in parts)
    tall_parts = [part for part in parts if part.height >= MIN_BODY_HEIGHT * max_height]
    caption_ids = set(map(id, _find_captions(parts, tall_parts, min_letter_count=1)))
    typical_area = float(np.median([part.area for part in tall_parts]))
    # A ruler or a staff is as tall as a figure, but has a small fraction of its area.
    groups = [[part] for part in tall_parts if part.area > 0.05 * typical_area]
    groups = _merge_nested_groups(groups)
    bodies = [_merge_regions(group) for group in groups]
    if split_touching:
        bodies = _split_touching_bodies(bodies, expected_count)
    grouped_ids = caption_ids | {id(part) for group in groups for part in group}
    groups = [[body] for body in sorted(bodies, key=lambda body: body.left + body.right)]
    for part in (part for part in parts if id(part) not in grouped_ids):
        distances = [min(_compute_distance(part, member) for member in group[:8]) for group in groups]
        center_offsets = [abs(part.left + part.right - group[0].left - group[0].right) for group in groups]
        index = int(np.lexsort((center_offsets, distances))[0])
        is_ruler = part.height >= MIN_BODY_HEIGHT * max_height and distances[index] > 0.05 * max_height
        is_speck = part.area < MIN_PART_AREA * typical_area + 8
        if distances[index] <= MAX_PART_DISTANCE * max_height and not (is_ruler or is_speck):
            groups[index].append(part)
    return [_merge_regions(group) for group in groups]


def _merge_nested_groups(groups: list[list[Region]]) -> list[list[Region]]:
    """Merge each group into a larger one whose columns include most of its own."""
    merged: list[list[Region]] = []
    for group in groups:
        part = group[0]
        overlaps = [min(part.right, other[0].right) - max(part.left, other[0].left) for other in merged]
        if overlaps and max(overlaps) > 0.8 * part.width:
            merged[int(np.argmax(overlaps))] += group
        else:
            merged.append(list(group))
    return merged


def _compute_distance(first: Region, second: Region) -> int:
    """Return the Chebyshev distance between two bounding boxes, which is 0 if they overlap."""
    gaps = first.left - second.right, second.left - first.right, first.top - second.bottom, second.top - first.bottom
    return max(0, *gaps)


def _find_captions(parts: Sequence[Region], bodies: Sequence[Region], min_letter_count: int) -> list[Region]:
    """Return the small parts outside the boxes of `bodies` that form words, or single letters above or below them."""
    body_height = max(body.height for body in bodies)
    letters = [
        part
        for part in parts
        if part.height <= MAX_TEXT_HEIGHT * body_height and all(_compute_distance(part, body) for body in bodies)
    ]
    words: list[list[Region]] = []
    for letter in sorted(letters, key=lambda part: part.left):
        word = next((word for word in words if any(_is_adjacent(letter, other) for other in word[-3:])), None)
        if word is None:
            words.append([letter])
        else:
            word.append(letter)
    captions = []
    for word in words:
        text = _merge_regions(word)
        is_beside = any(text.top < body.bottom and body.top < text.bottom for body in bodies)
        letter_count = sum(letter.height > 0.4 * text.height for letter in word)
        is_symbol = letter_count >= min_letter_count and not is_beside and _has_thin_strokes(text)
        is_label = text.top > max(body.bottom for body in bodies) and text.width > 2 * text.height  # joined letters
        if letter_count >= 3 or len(word) >= 6 or is_symbol or (is_label and min_letter_count == 1):
            captions += word
    return captions


def _is_adjacent(first: Region, second: Region) -> bool:
    letter_height = max(first.height, second.height)
    vertical_offset = abs(first.top + first.bottom - second.top - second.bottom) / 2
    return _compute_distance(first, second) <= letter_height and vertical_offset <= letter_height


def _has_thin_strokes(region: Region) -> bool:
    stroke_radius = cv2.distanceTransform(np.pad(region.mask, 1).view(np.uint8), cv2.DIST_L2, 3).max()
    return bool(stroke_radius <= max(2, 0.3 * region.height))


def _split_touching_bodies(bodies: list[Region], expected_count: int | None) -> list[Region]:
    """Split bodies at their narrowest columns. One that mirrors another body is a whole view, such as a bicycle's."""
    while expected_count is None or len(bodies) < expected_count:
        candidates = []
        for index, body in enumerate(bodies):
            others = bodies[:index] + bodies[index + 1 :]
            contact_fraction, column = _find_contact_column(body)
            if contact_fraction > MAX_WIDE_CONTACT_FRACTION or _has_mirror_image(body, others):
                continue
            left_half = Region.from_mask(body.mask[:, :column], body.left, body.top)
            right_half = Region.from_mask(body.mask[:, column:], body.left + column, body.top)
            is_mirrored = _has_mirror_image(left_half, others) or _has_mirror_image(right_half, others)
            is_mirrored |= len(bodies) > 2 and _has_mirror_image(left_half, [right_half])
            if contact_fraction <= MAX_CONTACT_FRACTION or is_mirrored or expected_count is not None:
                candidates.append((contact_fraction, [*others[:index], left_half, right_half, *others[index:]]))
        if not candidates:
            break
        bodies = min(candidates, key=lambda candidate: candidate[0])[1]
    return bodies


def _has_mirror_image(region: Region, others: Sequence[Region]) -> bool:
    """Return whether one of `others` mirrors `region`. Both are dilated, so that thin parts need not coincide."""
    first, *masks = (filter_maximum(each.mask.copy(), 1 + region.height // 40) for each in (region, *others))
    return any(compute_mirror_iou(first, mask) > MIN_MIRROR_IOU for mask in masks)


def _find_contact_column(body: Region) -> tuple[float, int]:
    """Return the relative pixel count and the index of the emptiest column that has a whole figure on each side."""
    counts = np.count_nonzero(body.mask, axis=0)
    tops, bottoms = body.mask.argmax(axis=0), body.height - body.mask[::-1].argmax(axis=0)

    def measure_side(direction: int) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
        side_counts, side_tops, side_bottoms = counts[::direction], tops[::direction], bottoms[::direction]
        heights = np.maximum.accumulate(side_bottoms) - np.minimum.accumulate(side_tops)
        is_whole = (heights > 0.88 * body.height) & (side_counts.cumsum() > 0.07 * counts.sum())
        return np.maximum.accumulate(side_counts)[::direction], is_whole[::direction]

    (left_peaks, is_left_whole), (right_peaks, is_right_whole) = measure_side(1), measure_side(-1)
    is_bridge = (tops < 0.15 * body.height) & (bottoms < 0.5 * body.height)  # a table's top joins its legs
    is_candidate = is_left_whole & is_right_whole
    lower_peaks = np.minimum(left_peaks, right_peaks)
    peak_fractions = counts / np.maximum(lower_peaks, 1)
    fractions = np.where(is_candidate, peak_fractions, np.inf)
    columns = np.flatnonzero(fractions <= fractions.min())
    first_run = next((index + 1 for index, (a, b) in enumerate(pairwise(columns)) if b - a > 2), len(columns))
    column = int(columns[first_run // 2])
    return float(fractions[column] + MAX_CONTACT_FRACTION * is_bridge[column]), column


def extract_region(values: NDArray[np.generic], region: Region, margin: int = 2) -> NDArray[np.generic]:
    """Return `values` (H, W) around `region`, with zeros farther than one pixel from it."""
    padded_mask = filter_maximum(np.pad(region.mask, margin), 1)
    return crop_with_margin(values, region, margin) * padded_mask


def crop_with_margin(values: NDArray[np.generic], region: Region, margin: int = 2) -> NDArray[np.generic]:
    """Return the bounding box of `region` in `values` (H, W, ...), expanded by `margin` pixels of clamped samples."""
    rows = np.arange(region.top - margin, region.bottom + margin)
    columns = np.arange(region.left - margin, region.right + margin)
    return values.take(rows, axis=0, mode="clip").take(columns, axis=1, mode="clip")
