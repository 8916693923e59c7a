"""Measures of how well a set of cameras explains a set of figures, on a coarse visual hull.

Orthographic silhouettes are the same for an object and for its depth reversal, which exchanges left and right. Only
appearance separates the two: the part of the hull that is near two cameras must look alike in both.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from acc3d.cameras import decode_normals
from acc3d.rigs.base import Camera
from acc3d.view_import.figures import Figure
from acc3d.view_import.placement import Placement
from acc3d.view_import.segmentation import Mask

type Floats = NDArray[np.float32]
type Indices = NDArray[np.intp]

THUMBNAIL_SIZE = 96  # pixels, of the object's longer side
THUMBNAIL_MARGIN = 3
VOXEL_COUNT = 40_000
MIN_PAIR_COSINE, MAX_PAIR_COSINE = -0.55, 0.99  # of the angle between two cameras whose views are compared
COLOR_SCALE, NORMAL_SCALE = 0.1, 0.4  # the differences at which two samples stop being similar
SIMILARITY_FLOOR = 0.01  # bounds the effect of a ray that the other camera cannot see
SURFACE_PRIOR_EXPONENT = 1.5


@dataclass(frozen=True)
class Thumbnail:
    """A figure's bounding box at a low resolution, with a margin of background."""

    mask: Mask
    outer_mask: Mask  # also has the pixels that the object covers in part
    colors: Floats  # (H * W, 3)
    normals: Floats | None  # (H * W, 3), as stored
    box: tuple[int, int, int, int]  # in the figure's pixels

    @classmethod
    def from_figure(cls, figure: Figure) -> Self:
        left, top, right, bottom = figure.box
        scale = THUMBNAIL_SIZE / max(right - left, bottom - top)
        size = max(1, round((right - left) * scale)), max(1, round((bottom - top) * scale))

        def reduce_image(image: NDArray[np.uint8]) -> NDArray[np.uint8]:
            reduced = Image.fromarray(image[top:bottom, left:right]).resize(size, Image.Resampling.BOX)
            return np.pad(np.asarray(reduced), [(THUMBNAIL_MARGIN,) * 2] * 2 + [(0, 0)])

        color = reduce_image(figure.color)
        mask = color[..., 3] > 127
        colors = _extend_outward(color[..., :3].astype(np.float32) / 255, mask).reshape(-1, 3)
        normals = None
        if figure.normal is not None:
            normals = _extend_outward(decode_normals(reduce_image(figure.normal)[..., :3]), mask).reshape(-1, 3)
        outer_mask = color[..., 3] > 15
        return cls(mask, outer_mask, colors, normals, figure.box)

    def compute_indices(self, x: Floats, y: Floats, placement: Placement) -> Indices:
        """Return the flat pixel indices of the points (`x`, `y`), in view widths from the center, with y up."""
        left, top, right, bottom = self.box
        row_count, column_count = self.mask.shape
        column_scale = (column_count - 2 * THUMBNAIL_MARGIN) / (right - left)
        row_scale = (row_count - 2 * THUMBNAIL_MARGIN) / (bottom - top)
        center_x, center_y, side_length = map(float, placement)
        columns = x * (side_length * column_scale) + ((center_x - left) * column_scale + THUMBNAIL_MARGIN)
        rows = y * (-side_length * row_scale) + ((center_y - top) * row_scale + THUMBNAIL_MARGIN)
        row_indices = rows.clip(0, row_count - 1).astype(np.intp)
        return row_indices * column_count + columns.clip(0, column_count - 1).astype(np.intp)


def _extend_outward(values: Floats, mask: Mask) -> Floats:
    """Return `values` (H, W, C), with the pixels near `mask` set to the mean of their neighbors in it."""
    weights = mask[..., None].astype(np.float32)
    result = np.dstack([values * weights, weights])
    for _ in range(THUMBNAIL_MARGIN):
        sums: Any = sum(np.roll(result, shift, axis) for shift in (1, -1) for axis in (0, 1))
        is_filled, means = result[..., -1:] > 0, sums / sums[..., -1:].clip(min=1)
        result = np.where(is_filled, result, means)
    return result[..., :-1]


@dataclass(frozen=True)
class _Projection:
    """The hull's voxels as one camera sees them."""

    pixel_indices: Indices  # in the thumbnail
    ray_indices: Indices
    depths: Floats  # toward the camera
    missed_fraction: float  # of the silhouette, which no voxel covers


class VisualHull:
    """The voxels that project into every silhouette."""

    def __init__(self, thumbnails: Sequence[Thumbnail], cameras: Sequence[Camera], placements: Sequence[Placement]):
        self.thumbnails, self.cameras = thumbnails, cameras
        self.rotations = [camera.rotation.astype(np.float32) for camera in cameras]
        points, self.voxel_size = _create_voxel_grid(thumbnails, cameras, placements)
        for index, (thumbnail, placement) in enumerate(zip(thumbnails, placements, strict=True)):
            x, y, _ = self._project_points(points, index)
            is_inside = thumbnail.outer_mask.take(thumbnail.compute_indices(x, y, placement))
            points = points.compress(is_inside, axis=1)
        self.projections = [self._project_hull(points, index, each) for index, each in enumerate(placements)]

    @property
    def silhouette_error(self) -> float:
        """The mean fraction of a silhouette that the other silhouettes rule out."""
        return float(np.mean([projection.missed_fraction for projection in self.projections]))

    def compute_agreement(self, normals_are_local: bool = False) -> float | None:
        """Return the mean log-likelihood ratio that neighboring views show the same surface, rather than any two.

        Return None if no two cameras see a common side.
        """
        if not len(self.projections[0].depths):
            return None
        features = [self._sample_features(index, normals_are_local) for index in range(len(self.cameras))]
        weights = [self._compute_surface_weights(projection) for projection in self.projections]
        scores = []
        for first, second in combinations(range(len(self.cameras)), 2):
            cosine = float(self.rotations[first][2] @ self.rotations[second][2])
            if not MIN_PAIR_COSINE < cosine < MAX_PAIR_COSINE:
                continue
            differences = features[first] - features[second]
            similarities = 1 / (1 + np.einsum("ij,ij->i", differences, differences)) ** 2
            pair_weights = weights[first] * weights[second]
            baseline = similarities.mean() + SIMILARITY_FLOOR
            for index in (first, second):
                ray_indices = self.projections[index].ray_indices
                weight_sums = np.bincount(ray_indices, pair_weights)
                likelihoods = np.bincount(ray_indices, pair_weights * similarities) / np.maximum(weight_sums, 1e-9)
                ray_weights = weight_sums / np.maximum(np.bincount(ray_indices), 1)
                log_ratios = np.log((likelihoods + SIMILARITY_FLOOR) / baseline)
                scores.append(log_ratios @ ray_weights / max(ray_weights.sum(), 1e-9))
        return float(np.mean(scores)) if scores else None

    def _project_points(self, points: Floats, index: int) -> tuple[Floats, Floats, Floats]:
        """Return the image coordinates of `points` (3, N) in view widths, and their camera-frame depth."""
        camera = self.cameras[index]
        x, y, z = self.rotations[index] @ points
        if camera.field_of_view is None:
            return x / camera.width, y / camera.width, z
        visible_widths = camera.width * np.maximum(1 - z / camera.distance, 1e-3)
        return x / visible_widths, y / visible_widths, z

    def _project_hull(self, points: Floats, index: int, placement: Placement) -> _Projection:
        thumbnail, (x, y, depths) = self.thumbnails[index], self._project_points(points, index)
        cell_size = self.voxel_size / self.cameras[index].width
        left, top, right, bottom = _get_extents(thumbnail, placement)
        column_range = np.arange(np.floor(left / cell_size) - 1, np.ceil(right / cell_size) + 1, dtype=np.float32)
        row_range = np.arange(np.floor(bottom / cell_size) - 1, np.ceil(top / cell_size) + 1, dtype=np.float32)
        columns = (x / cell_size - column_range[0]).clip(0, len(column_range) - 1).astype(np.intp)
        rows = (y / cell_size - row_range[0]).clip(0, len(row_range) - 1).astype(np.intp)
        ray_indices = rows * len(column_range) + columns
        ray_x, ray_y = (column_range + 0.5) * cell_size, (row_range[:, None] + 0.5) * cell_size
        is_missed = thumbnail.mask.take(thumbnail.compute_indices(ray_x, ray_y, placement)).ravel()
        silhouette_area = max(1, int(np.count_nonzero(is_missed)))
        is_missed[ray_indices] = False
        missed_fraction = int(np.count_nonzero(is_missed)) / silhouette_area
        return _Projection(thumbnail.compute_indices(x, y, placement), ray_indices, depths, missed_fraction)

    def _compute_surface_weights(self, projection: _Projection) -> Floats:
        """Return each voxel's prior of being the surface that the camera sees, which falls along its ray."""
        ray_indices, depths = projection.ray_indices, projection.depths
        nearest, farthest = np.full((2, ray_indices.max() + 1), [[-np.inf], [np.inf]], np.float32)
        np.maximum.at(nearest, ray_indices, depths)
        np.minimum.at(farthest, ray_indices, depths)
        ends = farthest[ray_indices] - self.voxel_size / 2
        return ((depths - ends) / (nearest[ray_indices] + self.voxel_size / 2 - ends)) ** SURFACE_PRIOR_EXPONENT

    def _sample_features(self, index: int, normals_are_local: bool) -> Floats:
        thumbnail = self.thumbnails[index]
        features = thumbnail.colors / COLOR_SCALE
        if thumbnail.normals is not None:
            normals = thumbnail.normals @ self.rotations[index] if normals_are_local else thumbnail.normals
            features = np.hstack([features / 2, normals / NORMAL_SCALE])
        return features.take(self.projections[index].pixel_indices, axis=0)


def _get_extents(thumbnail: Thumbnail, placement: Placement) -> tuple[float, float, float, float]:
    """Return the left, top, right and bottom of the object, in view widths from the center, with y up."""
    left, top, right, bottom = thumbnail.box
    x, y, side_length = map(float, placement)
    return (left - x) / side_length, (y - top) / side_length, (right - x) / side_length, (y - bottom) / side_length


def _create_voxel_grid(
    thumbnails: Sequence[Thumbnail], cameras: Sequence[Camera], placements: Sequence[Placement]
) -> tuple[Floats, float]:
    """Return the centers (3, N) of about `VOXEL_COUNT` voxels around the object, and their side length."""
    extents = np.abs([_get_extents(*pair) for pair in zip(thumbnails, placements, strict=True)])
    extents *= np.array([camera.width * (1.1 if camera.field_of_view else 1) for camera in cameras])[:, None]
    radius, half_height = extents[:, [0, 2]].max(), extents[:, [1, 3]].max()
    voxel_size = float(np.cbrt(8 * radius**2 * half_height / VOXEL_COUNT))
    cell_counts = (np.ceil(length / voxel_size) for length in (radius, half_height, radius))
    axes = [(np.arange(-count, count, dtype=np.float32) + 0.5) * np.float32(voxel_size) for count in cell_counts]
    return np.stack(np.meshgrid(*axes, indexing="ij")).reshape(3, -1), voxel_size
