"""Per-voxel evidence from silhouettes and from color agreement, pooled over the views so that it fits any rig.

Every feature is a scalar that does not depend on the order of the views, or on which axis is X and which is Z.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from acc3d.meshes import Floats, Indices
from acc3d.reconstruct.any_rig.hull import compute_cell_coordinates, create_grid, list_cell_centers, sample_hull
from acc3d.reconstruct.arrays import blur_image, resize_image
from acc3d.reconstruct.grid import VoxelGrid
from acc3d.reconstruct.posed_view import PosedView, Projection, sample_nearest

# The shape network was trained on these features: a change to this module requires new weights.
FEATURE_COUNT = 24
HULL_MARGIN = 0.75  # in cells: features are computed up to this far outside the hull
MAX_VIEW_COUNT = 12
MAX_NEIGHBOR_COUNT = 4
MIN_NEIGHBOR_COSINE = -0.3  # between the directions of two views that are matched
MAX_RESOLUTION = 200  # cells per view width
CELL_PIXELS = 2.5  # the width of a cell in a descriptor image
COST_SCALE = 0.06  # the descriptor distance at which the matching cost is 0.5
OCCLUSION_COST = 0.25  # added to the cost of a voxel that is far behind the hull's surface in the other view
MATCH_SHARPNESS = 16  # the inverse temperature of the softmax along a ray
LUMA_AND_CHROMA = np.float32([[0.2, 0.2, 0.2], [0.7, -0.7, 0], [0.35, 0.35, -0.7]])


@dataclass(frozen=True)
class _RayVolume:
    """A view-aligned volume (depth, row, column), with depth index 0 nearest to the camera, and its voxel lookup."""

    voxel_indices: Indices  # (D, R, C), into the list of voxels. It is -1 outside the hull
    sample_indices: Indices  # (N,), of each voxel, into the flattened volume

    @classmethod
    def from_projection(cls, projection: Projection, grid: VoxelGrid, points: Floats, index_field: Indices) -> Self:
        coordinates, depths = projection.project_points(points)
        steps = np.float32([[-1], [1 / projection.width], [1 / projection.width]]) / grid.size
        positions = np.vstack([depths, coordinates.T.clip(-0.75, 0.75)]) / steps
        origin = positions.min(axis=1, keepdims=True)
        indices = np.rint(positions - origin).astype(np.int32)
        shape = indices.max(axis=1) + 1
        depth_axis, row_axis, column_axis = (
            (np.arange(length, dtype=np.float32) + start) * step
            for length, start, step in zip(shape, origin, steps, strict=True)
        )
        pixels = np.stack(np.meshgrid(row_axis, column_axis, indexing="ij"), axis=-1).reshape(-1, 2)
        first_cells, last_cells = (
            compute_cell_coordinates(grid, projection.unproject_points(pixels, depth_axis[[index]]))
            for index in (0, -1)
        )
        fractions = np.linspace(0, 1, len(depth_axis), dtype=np.float32)[:, None]
        cells = first_cells[:, None] + 0.5 + fractions * (last_cells - first_cells)[:, None]
        voxel_indices = index_field.take(np.ravel_multi_index(tuple(cells.astype(np.int32)), index_field.shape, "clip"))
        sample_indices = np.ravel_multi_index(tuple(indices), tuple(shape))
        voxel_indices.ravel()[sample_indices] = np.arange(len(points))
        return cls(voxel_indices.reshape(shape), sample_indices)

    def scatter_values(self, values: Floats, fill_value: float) -> Floats:
        """Return the volume of per-voxel `values` (N,), with `fill_value` outside the hull."""
        return np.append(values, np.float32(fill_value)).take(self.voxel_indices)

    def gather_values(self, volume: Floats) -> Floats:
        """Return each voxel's value (N,) in `volume`, which is (D, R, C) or has one value (R, C) per ray."""
        return volume.take(self.sample_indices if volume.ndim == 3 else self.sample_indices % volume.size)


def create_feature_grid(bounds: Floats, hull_volume: float, voxel_count: float) -> VoxelGrid:
    """Return a grid on `bounds` in which about `voxel_count` cells are inside a hull of `hull_volume`."""
    return create_grid(bounds, min((voxel_count / hull_volume) ** (1 / 3), MAX_RESOLUTION), 10 * voxel_count)


def compute_features(views: Sequence[PosedView], grid: VoxelGrid) -> tuple[Floats, Floats]:
    """Return the features (N, FEATURE_COUNT) of the cells within `HULL_MARGIN`, and the hull's field in cells."""
    centers = list_cell_centers(grid)
    hull = sample_hull(views, centers.reshape(-1, 3), -3 / grid.size).reshape(centers.shape[:3]) * grid.size
    mask = hull > -HULL_MARGIN
    points, hull_distances = centers[mask], hull[mask]
    index_field = np.full(mask.shape, -1, np.intp)
    index_field[mask] = np.arange(len(points))
    views = _select_views(views)
    volumes = [_RayVolume.from_projection(view.projection, grid, points, index_field) for view in views]
    occupancy = np.clip(hull_distances + 0.5, 0.05, 1)
    occlusions, chords = np.stack([_integrate_rays(volume, occupancy) for volume in volumes], axis=1)
    silhouette_distances = np.stack([view.sample_silhouette(points) for view in views]) * grid.size
    directions = np.stack([view.projection.rotation[2] for view in views])
    squared_offsets = (2 * occlusions / chords - 1) ** 2  # 0 at the middle of a chord, and 1 at its ends
    channels = [
        np.ones(len(points), np.float32),
        np.minimum(hull_distances, 2) / 2,
        np.log1p(hull_distances + HULL_MARGIN) / 2,
        np.log1p(np.maximum(silhouette_distances, 0)).mean(axis=0) / 2,
        np.log1p(chords.min(axis=0)) / 2 - 1,
        np.log1p(chords).mean(axis=0) / 2 - 1,
        squared_offsets.mean(axis=0) * 2,
        squared_offsets.min(axis=0) * 2,
        np.log1p(occlusions.min(axis=0)) / 2,
        np.full(len(points), np.abs(directions[:, 1]).max(), np.float32),
        np.full(len(points), np.sort(directions @ directions.T)[:, -2].mean(), np.float32),
        np.abs(points[:, 1] - grid.y[0]) / (grid.y[-1] - grid.y[0]) * 2 - 1,
        *_compute_color_features(views, volumes, points, occlusions, chords, grid.size),
    ]
    return np.stack(channels, axis=-1, dtype=np.float32), hull


def compute_descriptors(view: PosedView, image_size: int, sigma: float) -> Floats:
    """Return (C, image_size, image_size): luma, two chromas and any normals, blurred by `sigma` pixels."""
    channels = np.tensordot(LUMA_AND_CHROMA, resize_image(view.colors, image_size), (1, 2))
    if view.normals is not None:
        channels = np.concatenate([channels, 0.15 * np.moveaxis(resize_image(view.normals, image_size), -1, 0)])
    return np.stack([blur_image(channel, sigma) for channel in channels])


def _select_views(views: Sequence[PosedView]) -> list[PosedView]:
    """Return at most `MAX_VIEW_COUNT` of `views`, by farthest point sampling of their directions."""
    directions = np.stack([view.projection.rotation[2] for view in views])
    indices = [0]
    while len(indices) < min(len(views), MAX_VIEW_COUNT):
        cosines = (directions @ directions[indices].T).max(axis=1)
        cosines[indices] = np.inf
        indices.append(int(cosines.argmin()))
    return [views[index] for index in indices]


def _integrate_rays(volume: _RayVolume, values: Floats) -> Floats:
    """Return (2, N): for each voxel, the sum of `values` from the camera to its center, and along its whole ray."""
    samples = volume.scatter_values(values, 0)
    sums = samples.cumsum(axis=0)
    return np.stack([volume.gather_values(sums - samples / 2), volume.gather_values(sums[-1])])


def _compute_color_features(
    views: Sequence[PosedView],
    volumes: Sequence[_RayVolume],
    points: Floats,
    occlusions: Floats,
    chords: Floats,
    resolution: int,
) -> list[Floats]:
    """Return 12 features (N,) from plane sweep stereo. `occlusions` and `chords` (V, N) are lengths within the hull."""
    descriptors, edge_strengths = zip(*(_sample_descriptors(view, points, resolution) for view in views), strict=True)
    directions = np.stack([view.projection.rotation[2] for view in views])
    depth_fractions = occlusions / (chords + 2)
    pair_costs: dict[tuple[int, int], Floats] = {}
    visibilities = np.exp(-3 * depth_fractions) / (1 + occlusions / 4)
    view_features = []
    for index, (volume, cosines) in enumerate(zip(volumes, directions @ directions.T, strict=True)):
        neighbors = [int(other) for other in np.argsort(-cosines) if MIN_NEIGHBOR_COSINE < cosines[other] < 0.995]
        costs, weighted_costs = np.ones((2, len(points)), np.float32)
        weighted_costs *= 1e-4
        weight_sums = np.full(len(points), 1e-4, np.float32)
        for other in neighbors[:MAX_NEIGHBOR_COUNT]:
            pair = min(index, other), max(index, other)
            if pair not in pair_costs:
                distances = np.abs(descriptors[index] - descriptors[other]).sum(axis=0)
                pair_costs[pair] = distances / (distances + COST_SCALE)
            np.minimum(costs, pair_costs[pair] + 2 * OCCLUSION_COST * depth_fractions[other] ** 2, out=costs)
            weights = visibilities[other] ** 2 * (0.4 + cosines[other])
            weighted_costs += weights * pair_costs[pair]
            weight_sums += weights
        weighted_costs /= weight_sums
        ray_features = _match_rays(volume, (costs + weighted_costs) / 2, depth_fractions[index])
        luma = descriptors[index][0]
        view_features.append([costs, weighted_costs, edge_strengths[index], luma - luma.mean(), *ray_features])
    costs, weighted_costs, edges, lumas, probabilities, cumulative, excess, gains = np.array(view_features).swapaxes(
        0, 1
    )
    visibilities /= visibilities.sum(axis=0)

    def average_views(values: Floats) -> Floats:
        return np.einsum("vn,vn->n", visibilities, values)

    return [
        costs.min(axis=0) * 3 - 1,
        average_views(costs) * 4 - 2,
        average_views(weighted_costs) * 4 - 2,
        average_views(edges) * 3,
        average_views(lumas) * 8,
        np.sqrt(probabilities.max(axis=0)) * 3 - 1,
        np.sqrt(average_views(probabilities)) * 3 - 0.5,
        cumulative.min(axis=0) * 2 - 1,
        average_views(cumulative) * 3 - 2,
        average_views(excess) * 5 - 1,
        gains.max(axis=0) * 5,
        average_views(gains) * 8,
    ]


def _sample_descriptors(view: PosedView, points: Floats, resolution: int) -> tuple[Floats, Floats]:
    """Return the descriptors (C, N) and the edge strengths (N,) in [0, 1] of the pixels that `points` project to."""
    image_size = min(view.projection.compute_image_size(CELL_PIXELS * resolution), 2 * MAX_RESOLUTION)
    descriptors = compute_descriptors(view, image_size, 0.3 * CELL_PIXELS)
    gradients = np.abs(np.gradient(descriptors[:3], axis=(1, 2))).sum(axis=(0, 1)) * 2
    image = np.dstack([*descriptors, gradients / (gradients + COST_SCALE)])
    samples = np.ascontiguousarray(sample_nearest(image, view.projection.project_points(points)[0]).T)
    return samples[:-1], samples[-1]


def _match_rays(volume: _RayVolume, costs: Floats, depth_fractions: Floats) -> list[Floats]:
    """Aggregate `costs` (N,) over neighboring rays, and return four values (N,) for each voxel.

    They are the probability that the ray's surface is at the voxel, the probability that it is in front of the voxel,
    the cost above the ray's minimum, and the amount by which the lowest cost behind the voxel beats that in front.
    """
    sample_costs = volume.scatter_values(costs + OCCLUSION_COST * depth_fractions**2, 0.8)
    aggregated = sample_costs
    for _ in range(2):  # the minimum over adjacent depths lets a slanted surface support itself
        padded = np.pad(aggregated, 1, mode="edge")
        neighbor_minima = np.minimum(padded[:-2], padded[2:]) + 0.03
        support = np.minimum(neighbor_minima, padded[1:-1])
        support = support[:, :-2] + support[:, 1:-1] + support[:, 2:]
        aggregated = 0.3 * sample_costs + (0.7 / 9) * (support[..., :-2] + support[..., 1:-1] + support[..., 2:])
    aggregated[volume.voxel_indices < 0] = 2
    front_minima = np.minimum.accumulate(aggregated, axis=0)
    excess = aggregated - front_minima[-1]
    probabilities = np.exp(-MATCH_SHARPNESS * excess)
    probabilities /= probabilities.sum(axis=0)
    cumulative = probabilities.cumsum(axis=0) - probabilities / 2
    gains = front_minima - front_minima[-1]
    return [volume.gather_values(values) for values in (probabilities, cumulative, excess, gains)]
