"""The maps of the six views: silhouette signed distance fields (SDFs), unit normals and no background."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from acc3d import cameras
from acc3d.meshes import Floats, normalize_vectors
from acc3d.reconstruct.arrays import (
    resize_image,
)
from acc3d.reconstruct.contours import compute_contour_mask
from acc3d.reconstruct.parallel import map_in_threads

ROTATIONS = cameras.ROTATIONS.astype(np.float32)
VIEW_DIRECTIONS = ROTATIONS[:, 2]  # (6, 3), from the object to each camera
VIEW_COSINES = VIEW_DIRECTIONS @ VIEW_DIRECTIONS.T
OPPOSITE_VIEW_PAIRS = [(a, b) for a in range(6) for b in range(a) if VIEW_COSINES[a, b] < -0.99]
OPPOSITE_VIEWS = dict(OPPOSITE_VIEW_PAIRS) | {b: a for a, b in OPPOSITE_VIEW_PAIRS}
NONPARALLEL_VIEWS = [[b for b in range(6) if abs(VIEW_COSINES[a, b]) < 0.99] for a in range(6)]
# For each view, the other views at most 90 degrees from it.
NEIGHBOR_VIEWS = [[b for b in NONPARALLEL_VIEWS[a] if VIEW_COSINES[a, b] > -0.01] for a in range(6)]
GENERATED_MISMATCH = 0.001  # view widths: a typical `silhouette_mismatch` of generated views after alignment


@dataclass(frozen=True)
class ViewMaps:
    """Per-view maps. Normals and colors are nearest-filled outside the silhouette, so no sample contains background."""

    silhouette_sdfs: Floats  # (6, S, S), distance to the silhouette contour in view widths, positive inside
    normals: Floats  # (6, S, S, 3), unit
    colors: tuple[Floats, ...]  # six (H, H, 3) images in [0, 1], each at its own full resolution
    pixel_width: float  # of the original views, in view widths
    has_input_image: bool  # whether the front silhouette and colors come from the input image
    is_warped: bool = False  # whether alignment resampled the maps

    @property
    def size(self) -> int:
        return int(self.silhouette_sdfs.shape[1])

    @cached_property
    def silhouette_mismatch(self) -> float:
        """The mean distance, in view widths, between a silhouette contour and that of the mirrored opposite view."""
        differences = [
            (self.silhouette_sdfs[a] - self.silhouette_sdfs[b, :, ::-1])[compute_contour_mask(self.silhouette_sdfs[a])]
            for a, b in OPPOSITE_VIEW_PAIRS
        ]
        return float(np.abs(np.concatenate(differences)).mean())

    @property
    def outlier_risk(self) -> float:
        """From 0 for rendered views to 1 for generated ones, in which wrong matches are common."""
        return min(self.silhouette_mismatch / GENERATED_MISMATCH, 1)

    @property
    def min_feature_size(self) -> float:
        """The size of the smallest reliable detail, in view widths."""
        return max(self.pixel_width, min(3 * self.silhouette_mismatch, 1 / 40))

    @property
    def silhouette_tolerances(self) -> Floats:
        """The error bound (6,) of each silhouette, in view widths. It is 0 for the input image."""
        tolerance = np.float32(min(1.5 * self.silhouette_mismatch, 0.03))
        return np.array([not self.has_input_image, 1, 1, 1, 1, 1], np.float32) * tolerance

    def resample_maps(self, image_size: int) -> "ViewMaps":
        """Return a copy with every map, including the colors, resized to `image_size`."""

        def resample_view(view_index: int) -> list[Floats]:
            images = (self.silhouette_sdfs[view_index], self.normals[view_index], self.colors[view_index])
            silhouette_sdf, normal_map, color = (resize_image(image, image_size) for image in images)
            return [silhouette_sdf, normalize_vectors(normal_map), color]

        return self.replace_views(map_in_threads(resample_view, range(6)))

    def replace_views(self, views: list[list[Floats]]) -> "ViewMaps":
        """Return a copy with the silhouette SDF, the normals and the colors in each of `views`."""
        silhouette_sdfs, normals, colors = zip(*views, strict=True)
        return replace(self, silhouette_sdfs=np.stack(silhouette_sdfs), normals=np.stack(normals), colors=colors)

    def compute_features(self, color_weight: float) -> Floats:
        """Return the view-invariant features (6, S, S, 6): normal and weighted color. All maps must have one size."""
        return np.concatenate([self.normals, np.stack(self.colors) * np.float32(color_weight)], axis=-1)

    def compute_bounds(self, margin: float = 0) -> Floats:
        """Return the minimum and maximum corner (2, 3) of the silhouettes' bounding box, expanded by `margin`."""
        centers = cameras.compute_pixel_centers(self.size)
        masks = self.silhouette_sdfs > 0
        front, right, back, left = (masks[cameras.VIEWS.index(name)] for name in ("front", "right", "back", "left"))
        x = centers[front.any(0) | back.any(0)[::-1]]
        y = -centers[masks.any((0, 2))]
        z = centers[left.any(0) | right.any(0)[::-1]]
        return np.array([[axis.min() - margin for axis in (x, y, z)], [axis.max() + margin for axis in (x, y, z)]])
