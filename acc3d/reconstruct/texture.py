"""Project the colors and normals of the views onto points of a surface."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from acc3d.meshes import Floats, normalize_vectors
from acc3d.reconstruct.arrays import (
    compute_distance_transform,
    compute_norm,
    compute_ramp,
    dilate_image,
    erode_image,
    fill_nearest,
)
from acc3d.reconstruct.mesh import Mesh
from acc3d.reconstruct.parallel import map_in_threads
from acc3d.reconstruct.posed_view import PosedView, sample_image
from acc3d.render.raycast import RenderBuffers

GRAZING_COSINE_OFFSET = 0.05  # added to each cosine, so that a surface at a grazing angle has nonzero weight
MIN_TEXEL_WEIGHT = 0.001  # below this weight, a texel mostly takes the interpolated vertex color
VERTEX_WEIGHT_SCALE = 0.003  # the view weight at which a vertex's data term equals the smoothness term of one edge
MEAN_COLOR_WEIGHT = 1e-3  # regularizes an occluded vertex toward the mean color


@dataclass(frozen=True)
class ProjectedView:
    """One view, with the depth map and blend weights that project it onto the mesh."""

    view: PosedView
    depth: Floats  # (S, S), of the mesh, nearest-filled outside its silhouette
    weight: Floats  # (S, S), decreasing toward occlusion boundaries

    @classmethod
    def from_buffers(cls, view: PosedView, buffers: RenderBuffers, pixel_width: float, view_weight: float) -> Self:
        """`buffers` have the size of `view.silhouette_sdf`. `pixel_width` is that of the original views."""
        mask = buffers.mask
        depth = fill_nearest(buffers.depth, mask)
        depth_ranges = (dilate_image(depth, 1) - erode_image(depth, 1)) * len(depth)
        view_cosines = buffers.normals @ view.projection.rotation[2]
        boundary_mask = (depth_ranges * view_cosines > 6) | ~mask | (view.silhouette_sdf < 0)
        edge_distances = compute_distance_transform(~boundary_mask) / len(depth)
        boundary_weights = compute_ramp(edge_distances, 0, 0.2 * pixel_width**0.5)
        return cls(view, depth, (0.1 + boundary_weights) * view_weight)

    def accumulate_samples(self, sums: Floats, points: Floats, normals: Floats) -> None:
        """Add to `sums` (7, N) the weighted color, the weighted normal and the weight of each visible point."""
        projection = self.view.projection
        view_cosines = projection.compute_view_cosines(points, normals) + GRAZING_COSINE_OFFSET
        indices = np.flatnonzero(view_cosines > 0)
        view_cosines = view_cosines[indices]
        coordinates, depths = projection.project_points(points.take(indices, axis=0))
        depth_differences = (sample_image(self.depth, coordinates) - depths) * len(self.depth)
        visibilities = compute_ramp(depth_differences * np.maximum(view_cosines, 0.1), 2, 1)
        squared_cosines = view_cosines**2
        weights = squared_cosines * (0.25 + squared_cosines * squared_cosines**2) * visibilities
        weights *= sample_image(self.weight, coordinates) * (np.maximum(*np.abs(coordinates.T)) < 0.5)
        channels = list(enumerate(sample_image(self.view.colors, coordinates).T))
        if self.view.normals is not None:
            sampled_normals = sample_image(self.view.normals, coordinates)
            weights /= 1 + (compute_norm(sampled_normals - normals.take(indices, axis=0)) / 0.4) ** 2
            channels += enumerate(sampled_normals.T, 3)
        for row, values in channels:
            sums[row][indices] += values * weights
        sums[6][indices] += weights


@dataclass(frozen=True)
class ViewProjector:
    """A `SurfaceShader` that blends the views by visibility and angle."""

    projected_views: list[ProjectedView]

    @classmethod
    def from_views(
        cls, views: Sequence[PosedView], render_buffers: Sequence[RenderBuffers], pixel_width: float
    ) -> Self:
        """`render_buffers` are the renders of the surface for `views`. `pixel_width` is that of the original views."""
        # A view with more pixels than the last, which is the input image, has more weight than the generated ones.
        view_weights = [min(len(view.colors) / len(views[-1].colors), 6) for view in views]
        return cls(
            map_in_threads(ProjectedView.from_buffers, views, render_buffers, [pixel_width] * len(views), view_weights)
        )

    def compute_vertex_colors(self, mesh: Mesh) -> Floats:
        sums = self._accumulate_views(mesh.vertices.astype(np.float32), mesh.vertex_normals.astype(np.float32))
        return _solve_vertex_colors(mesh, sums)

    def shade_points(self, points: Floats, normals: Floats, fallback_colors: Floats) -> tuple[Floats, Floats]:
        sums = self._accumulate_views(points, normals)
        colors = (sums[:, :3] + MIN_TEXEL_WEIGHT * fallback_colors) / (sums[:, 6:] + MIN_TEXEL_WEIGHT)
        return colors, normalize_vectors(sums[:, 3:6] + 0.02 * normals)

    def _accumulate_views(self, points: Floats, normals: Floats) -> Floats:
        sums = np.zeros((7, len(points)), np.float32)
        for projected_view in self.projected_views:
            projected_view.accumulate_samples(sums, points, normals)
        return sums.T


def _solve_vertex_colors(mesh: Mesh, sums: Floats) -> Floats:
    """Return vertex colors (V, 3): observed where a vertex is visible, and harmonically interpolated elsewhere."""
    start, end = mesh.half_edges
    edge_lengths = compute_norm(mesh.vertices[end] - mesh.vertices[start])
    edge_weights = sparse.csc_array((0.005 / (edge_lengths + 0.002), (start, end)))
    data_weights = sums[:, 6] / VERTEX_WEIGHT_SCALE
    mean_color = sums[:, :3].sum(axis=0) / max(float(sums[:, 6].sum()), 1e-9)
    system = sparse.diags_array(edge_weights.sum(axis=1) + data_weights + MEAN_COLOR_WEIGHT) - edge_weights
    solver = splu(system.tocsc(), permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
    return solver.solve(sums[:, :3].astype(float) / VERTEX_WEIGHT_SCALE + MEAN_COLOR_WEIGHT * mean_color)
