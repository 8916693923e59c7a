"""Conversion of figures with known cameras and placements to `Views`."""

import math
from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np
from PIL import Image

from acc3d.rigs.base import Camera, Rig
from acc3d.view_import.camera_search import Solution
from acc3d.view_import.figures import Figure
from acc3d.view_import.hypotheses import match_cameras
from acc3d.view_import.normal_frames import rotate_to_world_frame
from acc3d.view_import.placement import Placement, is_level, is_polar
from acc3d.view_import.segmentation import Mask, Pixels, filter_maximum
from acc3d.views import Views

MIN_VIEW_SIZE, MAX_VIEW_SIZE = 16, 2048  # side length in pixels
MAX_GAP_ROW_FRACTION = 0.7  # of the figure's pixels in the rows of a gap. More is the inside of a line drawing
MIN_LINE_DRAWING_GAP_FRACTION = 0.25  # of the area of every figure
MIN_PAPER_LEVEL = 200  # the darkest background that a line drawing is expected on
MIN_UNCONFIRMED_GAP_AREA = 0.01  # of the figure's area, on white, where no opposite view confirms the gap
DIRECTION_NAMES = ("front", "front_right", "right", "back_right", "back", "back_left", "left", "front_left")


def assemble_views(figures: Sequence[Figure], solution: Solution) -> tuple[Views, list[int]]:
    """Return square views in the order of their rig, and the index in `figures` of each."""
    cameras = solution.hypothesis.cameras
    rig = solution.hypothesis.rig or Rig("custom", tuple(map(_name_camera, cameras)))
    order = match_cameras(cameras, rig)
    assert order is not None
    side_length = np.median([placement.side_length for placement in solution.placements])
    image_size = int(np.clip(round(side_length), MIN_VIEW_SIZE, MAX_VIEW_SIZE))
    colors, normals, gaps = [], [], []
    for index, rig_camera in zip(order, rig.cameras, strict=True):
        figure, camera, placement = figures[index], cameras[index], solution.placements[index]
        turn_count = round((camera.azimuth - rig_camera.azimuth) / 90 * np.sign(camera.elevation)) * is_polar(camera)
        colors.append(np.rot90(_resample_image(figure.color, placement, image_size), turn_count))
        gaps.append(np.rot90(_resample_image(figure.gaps * np.uint8(255), placement, image_size), turn_count) > 127)
        if figure.normal is not None:
            normal_map = _resample_image(figure.normal, placement, image_size)
            normal_map = rotate_to_world_frame(normal_map, camera) if solution.normals_are_local else normal_map
            normals.append(np.rot90(normal_map, turn_count))
    views = Views(np.stack(normals) if normals else None, np.stack(colors), rig=rig)
    for color, holes in zip(views.colors, _select_holes(views, gaps), strict=True):
        color[holes, 3] = 0
    return views, order


def _name_camera(camera: Camera) -> Camera:
    if is_polar(camera):
        return replace(camera, name="top" if camera.elevation > 0 else "bottom", azimuth=0)
    if camera.elevation == 0 and camera.azimuth % 45 == 0:
        return replace(camera, name=DIRECTION_NAMES[int(camera.azimuth // 45) % 8])
    return replace(camera, name=f"{camera.azimuth:g}" + f"_{camera.elevation:g}" * (camera.elevation != 0))


def _resample_image(image: Pixels, placement: Placement, image_size: int) -> Pixels:
    """Return the square `placement` of an RGBA or gray `image` at `image_size`. What lies outside is transparent."""
    center_x, center_y, side_length = placement
    if image.shape[:2] == (image_size, image_size) and placement == (image_size / 2, image_size / 2, image_size):
        return image
    if image.ndim == 2 and not image.any():
        return np.zeros((image_size, image_size), np.uint8)
    left, top = center_x - side_length / 2, center_y - side_length / 2
    if side_length == image_size:  # whole pixels keep their values
        left, top = math.floor(left), math.floor(top)
    crop_box = math.floor(left), math.floor(top), math.ceil(left + side_length), math.ceil(top + side_length)
    box = left % 1, top % 1, left % 1 + side_length, top % 1 + side_length
    canvas = Image.new(
        "RGBA" if image.ndim == 3 else "L", (crop_box[2] - crop_box[0] + 1, crop_box[3] - crop_box[1] + 1)
    )
    canvas.paste(Image.fromarray(image), (-crop_box[0], -crop_box[1]))
    result = np.array(canvas.resize((image_size, image_size), Image.Resampling.BICUBIC, box))
    if result.ndim == 3:
        result[result[..., 3] == 0, :3] = 255
    return result


def _select_holes(views: Views, gaps: Sequence[Mask]) -> list[Mask]:
    """Return the `gaps` that are holes. A hole shows in the opposite view too, and paint such as an eye does not."""
    masks, cameras = views.colors[..., 3] > 127, views.rig.cameras
    min_gap_fraction = min(int(a.sum()) / max(1, int(b.sum())) for a, b in zip(gaps, masks, strict=True))
    holes = []
    for color, mask, view_gaps, camera in zip(views.colors, masks, gaps, cameras, strict=True):
        if not view_gaps.any():
            holes.append(view_gaps)
            continue
        label_count, labels, statistics, _ = cv2.connectedComponentsWithStats(
            np.ascontiguousarray(view_gaps).view(np.uint8)
        )
        areas, tops = statistics[:, cv2.CC_STAT_AREA], statistics[:, cv2.CC_STAT_TOP]
        bottoms = tops + statistics[:, cv2.CC_STAT_HEIGHT]
        gap_sums, mask_sums = (np.r_[0, np.count_nonzero(each, axis=1).cumsum()] for each in (view_gaps, mask))
        gap_areas = gap_sums.take(bottoms) - gap_sums.take(tops)
        mask_areas = mask_sums.take(bottoms) - mask_sums.take(tops)
        is_hole = gap_areas <= MAX_GAP_ROW_FRACTION * mask_areas
        is_hole &= min_gap_fraction < MIN_LINE_DRAWING_GAP_FRACTION
        gap_level = np.median(color[view_gaps, :3])
        is_hole |= gap_level < MIN_PAPER_LEVEL
        is_opposite = [
            is_level(camera) and is_level(each) and (each.azimuth - camera.azimuth) % 360 == 180 for each in cameras
        ]
        if any(is_opposite):
            opposite_index = is_opposite.index(True)
            is_clear = np.ascontiguousarray((gaps[opposite_index] | ~masks[opposite_index])[:, ::-1])
            is_confirmed = filter_maximum(is_clear, max(1, views.size // 100))[view_gaps]
            is_hole &= np.bincount(labels[view_gaps], is_confirmed, label_count) > 0.4 * areas
        elif gap_level > 252:  # highlights and the whites of eyes are as uniform as white paper
            is_hole &= areas > MIN_UNCONFIRMED_GAP_AREA * mask_sums[-1]
        is_hole[0] = False
        holes.append(is_hole.take(labels))
    return holes
