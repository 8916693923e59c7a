"""Render a mesh by ray casting with Embree.

For example:

    scene = Scene.from_mesh(mesh)
    buffers = scene.render_view(cameras.compute_camera_rotation(30, 15), 256)
    image = buffers.to_rgba(buffers.colors)
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Self

import numpy as np
from embreex import mesh_construction, rtcore, rtcore_scene
from numpy.typing import ArrayLike, NDArray

from acc3d.cameras import SENSOR_WIDTH_MM, compute_pixel_centers, project_to_pixels
from acc3d.meshes import (
    DEFAULT_SAMPLER,
    Floats,
    Indices,
    Mesh,
    TextureSampler,
    decode_srgb,
    encode_srgb,
    normalize_vectors,
)

# Ray offsets from the pixel center. A rotated grid gives four coverage levels on both horizontal and vertical edges.
ROTATED_GRID = np.array([[-3, -1], [-1, 3], [1, -3], [3, 1]]) / 8
CENTER_SAMPLE = np.zeros((1, 2))
RAY_BATCH_SIZE = 1 << 15  # bounds memory, and keeps the arrays in cache
MAX_TRANSPARENT_LAYERS = 32  # per ray


@dataclass(frozen=True)
class Hits:
    """The first intersections of N rays. Every field except `mask` has one row for each of the M rays that hit."""

    mask: NDArray[np.bool_]  # (N,)
    faces: Indices  # (M,)
    distances: Floats  # (M,), in multiples of the ray direction's length
    normals: Floats  # (M, 3), unit length, in the world frame, facing the ray origin
    colors: Floats  # (M, 3), sRGB in [0, 1], unlit


@dataclass(frozen=True)
class RenderBuffers:
    """The buffers of one view. Each pixel holds the mean over its rays that hit, or zeros if none did."""

    coverage: Floats  # (S, S), in [0, 1]
    depth: Floats  # (S, S), camera-frame z, from the origin toward the viewer
    normals: Floats  # (S, S, 3), unit length, in the world frame
    colors: Floats  # (S, S, 3), sRGB in [0, 1], unlit

    @property
    def mask(self) -> NDArray[np.bool_]:
        return self.coverage >= 0.5

    @cached_property
    def bounding_box(self) -> tuple[slice, slice]:
        """The row and column slices that bound all covered pixels."""
        rows, columns = (np.flatnonzero(self.coverage.any(axis)) for axis in (1, 0))
        return np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1] if len(rows) else np.s_[:0, :0]

    def to_rgba(self, rgb: Floats) -> NDArray[np.uint8]:
        """Convert `rgb` (S, S, 3) in [0, 1] to an image with straight alpha. Transparent pixels are white."""
        image = np.full((*self.coverage.shape, 4), 255, np.uint8)
        image[..., 3] = 0
        alpha, rgb = (
            self.coverage[self.bounding_box][..., None],
            np.broadcast_to(rgb, self.colors.shape)[self.bounding_box],
        )
        image[self.bounding_box] = np.concatenate([np.where(alpha > 0, rgb, 1), alpha], -1).clip(0, 1) * 255 + 0.5
        return image


@dataclass(frozen=True)
class Scene:
    """A mesh with its acceleration structure. Transforms are cheap, because their inverse is applied to the rays."""

    mesh: Mesh
    embree_scene: Any  # the mesh with a centered bounding box of diagonal 1, for float32 precision
    corner_attributes: Floats  # (F, 3, 8): normal, color and uv
    points: Floats  # (3, V), the vertices in the world frame
    matrix: Floats  # (3, 3), linear part of the transform from Embree's frame to the world frame
    offset: Floats  # (3,), its translation

    @classmethod
    def from_mesh(cls, mesh: Mesh) -> Self:
        points = np.ascontiguousarray(mesh.vertices.T, np.float64)
        bounds_min, bounds_max = points.min(1), points.max(1)
        center, diagonal = (bounds_min + bounds_max) / 2, np.linalg.norm(bounds_max - bounds_min)
        embree_scene = build_embree_scene((mesh.vertices - center) / diagonal, mesh.faces)
        colors_and_uv = np.concatenate([mesh.colors, mesh.uv], 1, dtype=np.float32).take(mesh.faces, axis=0)
        corner_attributes = np.concatenate([mesh.normals, colors_and_uv], 2, dtype=np.float32)
        return cls(mesh, embree_scene, corner_attributes, points, np.eye(3) * diagonal, center)

    def apply_transform(self, matrix: Floats, offset: ArrayLike = (0, 0, 0)) -> Self:
        """Return a copy under `p -> matrix @ p + offset`. `matrix` may rotate, scale or reflect."""
        translation = np.asarray(offset, float)
        points = matrix @ self.points + translation[:, None]
        return replace(self, points=points, matrix=matrix @ self.matrix, offset=matrix @ self.offset + translation)

    def cast_rays(self, origins: Floats, directions: Floats) -> Hits:
        """Intersect the mesh with rays from `origins` (N, 3) along `directions` (N, 3) or (3,), in the world frame."""
        inverse = np.linalg.inv(self.matrix)
        local_origins = (origins @ inverse.T - inverse @ self.offset).astype(np.float32)
        local_directions = np.broadcast_to((directions @ inverse.T).astype(np.float32), local_origins.shape).copy()
        hit_records = self._trace_rays(local_origins, local_directions)
        mask = hit_records["primID"] >= 0
        ray_indices = np.flatnonzero(mask)
        faces, values = self._interpolate_attributes(hit_records, ray_indices)
        normal_dot_direction = np.einsum(
            "ni,ni->n", hit_records["Ng"].take(ray_indices, axis=0), local_directions.take(ray_indices, axis=0)
        )
        normals = normalize_vectors(values[:, :3] @ (inverse / np.abs(inverse).max()).astype(np.float32))
        normals *= np.where(normal_dot_direction > 0, np.float32(-1), np.float32(1))[:, None]
        return Hits(mask, faces, hit_records["tfar"][ray_indices], normals, self._compute_colors(faces, values))

    def render_view(
        self,
        rotation: Floats,
        image_size: int,
        *,
        focal_length: float | None = None,
        width: float = 1,
        sample_offsets: Floats = ROTATED_GRID,
    ) -> RenderBuffers:
        """Render from a camera that faces the origin: orthographic, or perspective with `focal_length` in mm.

        `rotation` is the world-to-camera matrix (3, 3). The image spans `width` at the origin.
        `sample_offsets=CENTER_SAMPLE` disables anti-aliasing.
        """
        camera_points = rotation @ self.points
        distance = focal_length / SENSOR_WIDTH_MM * width if focal_length else camera_points[2].max() + 0.1
        if focal_length:
            camera_points = camera_points * distance / np.maximum(distance - camera_points[2], 1e-6)
        rows, columns = _compute_pixel_bounds(camera_points, image_size, width)
        centers = compute_pixel_centers(image_size)
        right_axis, up_axis = width * rotation[:2]
        sums = np.zeros((image_size, image_size, 8), np.float32)
        rows_per_batch = max(1, RAY_BATCH_SIZE // (len(sample_offsets) * max(1, len(centers[columns]))))
        for top in range(rows.start, rows.stop if columns.stop > columns.start else 0, rows_per_batch):
            batch_rows = slice(top, min(top + rows_per_batch, rows.stop))
            x, y = (
                centers[columns] + sample_offsets[:, :1] / image_size,
                -centers[batch_rows] + sample_offsets[:, 1:] / image_size,
            )
            targets = (x[:, None, :, None] * right_axis + y[:, :, None, None] * up_axis).reshape(-1, 3)
            camera_position = distance * rotation[2]
            if focal_length:
                hits = self.cast_rays(
                    np.broadcast_to(camera_position, targets.shape), (targets - camera_position) / distance
                )
            else:
                hits = self.cast_rays(targets + camera_position, -rotation[2])
            sums[batch_rows, columns] = (
                _scatter_hits(hits, distance).reshape(len(sample_offsets), y.shape[1], x.shape[1], 8).sum(0)
            )
        buffers = RenderBuffers(
            *(np.zeros((image_size, image_size, *channels), np.float32) for channels in ((), (), (3,), (3,)))
        )
        sums, hit_counts = sums[rows, columns], np.maximum(sums[rows, columns, :1], 1)
        buffers.coverage[rows, columns] = sums[..., 0] / len(sample_offsets)
        mean_depths = sums[..., 1] / hit_counts[..., 0]
        buffers.depth[rows, columns] = mean_depths
        buffers.normals[rows, columns] = normalize_vectors(sums[..., 2:5])
        buffers.colors[rows, columns] = sums[..., 5:] / hit_counts
        return buffers

    def _trace_rays(self, local_origins: Floats, local_directions: Floats) -> dict[str, Any]:
        """Return Embree's record of each ray's first hit on an opaque texel."""
        hit_records = self.embree_scene.run(local_origins, local_directions, output=1)
        if all(texture.shape[2] == 3 for texture in self.mesh.textures):
            return hit_records
        ray_indices = np.arange(len(local_origins))
        for _ in range(MAX_TRANSPARENT_LAYERS):
            ray_indices = ray_indices[hit_records["primID"][ray_indices] >= 0]
            ray_indices = ray_indices[
                self._sample_texels(*self._interpolate_attributes(hit_records, ray_indices))[:, 3] < 0.5
            ]
            if not len(ray_indices):
                break
            skip_distances = hit_records["tfar"][ray_indices] + np.float32(1e-5) / np.linalg.norm(
                local_directions[ray_indices], axis=1
            )
            next_records = self.embree_scene.run(
                local_origins[ray_indices] + skip_distances[:, None] * local_directions[ray_indices],
                local_directions[ray_indices],
                output=1,
            )
            for key in ("primID", "u", "v", "Ng"):
                hit_records[key][ray_indices] = next_records[key]
            hit_records["tfar"][ray_indices] = skip_distances + next_records["tfar"]
        return hit_records

    def _interpolate_attributes(self, hit_records: dict[str, Any], ray_indices: Indices) -> tuple[Indices, Floats]:
        """Return the faces (M,) hit by `ray_indices`, and `corner_attributes` interpolated at the hits (M, 8)."""
        faces, u, v = hit_records["primID"][ray_indices], hit_records["u"][ray_indices], hit_records["v"][ray_indices]
        return faces, np.einsum(
            "nc,nck->nk", np.stack([1 - u - v, u, v], 1), self.corner_attributes.take(faces, axis=0)
        )

    def _sample_texels(self, faces: Indices, values: Floats) -> Floats:
        """Return texture RGBA (M, 4) in [0, 1], with ones for untextured faces."""
        texels = np.ones((len(faces), 4), np.float32)
        texture_ids = self.mesh.texture_ids[faces]
        for index, (texture, sampler) in enumerate(zip(self.mesh.textures, self.mesh.samplers, strict=True)):
            hit_indices = np.flatnonzero(texture_ids == index)
            if len(hit_indices) == len(texture_ids):  # fast path for a single texture, as in every scan
                texels[:, : texture.shape[2]] = sample_texture(texture, values[:, 6:], sampler)
            elif len(hit_indices):
                texels[hit_indices, : texture.shape[2]] = sample_texture(
                    texture, values.take(hit_indices, axis=0)[:, 6:], sampler
                )
        return texels

    def _compute_colors(self, faces: Indices, values: Floats) -> Floats:
        linear = np.ascontiguousarray(values[:, 3:6])
        if self.mesh.textures:
            linear *= decode_srgb(np.ascontiguousarray(self._sample_texels(faces, values)[:, :3]))
        return encode_srgb(linear)


def build_embree_scene(vertices: Floats, faces: Indices) -> Any:
    """Return Embree's scene of the triangles. Its first query builds the hierarchy, and is not thread-safe."""
    embree_scene = rtcore_scene.EmbreeScene(_get_embree_device())
    mesh_construction.TriangleMesh(embree_scene, vertices.astype(np.float32), faces.astype(np.int32))
    return embree_scene


def sample_texture(texture: NDArray[np.uint8], uv: Floats, sampler: TextureSampler = DEFAULT_SAMPLER) -> Floats:
    """Return samples (N, C) in [0, 1] of `texture` (H, W, C) at `uv` (N, 2)."""
    height, width, channel_count = texture.shape
    x, y = uv[:, 0] * width - 0.5, (1 - uv[:, 1]) * height - 0.5
    if sampler.is_nearest:
        x, y = np.floor(x + 0.5), np.floor(y + 0.5)
    left, top = np.floor(x), np.floor(y)
    x_fraction, y_fraction = x - left, y - top
    column, row = left.astype(np.int64), top.astype(np.int64)
    columns = _wrap_indices(np.stack([column, column + 1]), width, sampler.wrap_u)
    rows = _wrap_indices(np.stack([row, row + 1]), height, sampler.wrap_v)
    neighbor_texels = texture.reshape(-1, channel_count).take((rows[:, None] * width + columns).reshape(4, -1), axis=0)
    weights = (np.stack([1 - y_fraction, y_fraction])[:, None] * np.stack([1 - x_fraction, x_fraction])).reshape(4, -1)
    return np.einsum("kn,knc->nc", weights / 255, neighbor_texels.astype(np.float32))


def _wrap_indices(indices: Indices, texel_count: int, wrap_mode: str) -> Indices:
    if wrap_mode == "clamp":
        return indices.clip(0, texel_count - 1)
    if wrap_mode == "mirror":
        phases = indices % (2 * texel_count)
        return np.minimum(phases, 2 * texel_count - 1 - phases)
    return indices % texel_count


def _compute_pixel_bounds(camera_points: Floats, image_size: int, width: float) -> tuple[slice, slice]:
    """Return the row and column slices that overlap the bounding box of the projected `camera_points` (3, V)."""
    corners = project_to_pixels(np.stack([camera_points.min(1), camera_points.max(1)]) / width, image_size)
    first, last = np.rint(corners.min(0)).clip(0, image_size), (np.rint(corners.max(0)) + 1).clip(0, image_size)
    return slice(int(first[0]), int(last[0])), slice(int(first[1]), int(last[1]))


def _scatter_hits(hits: Hits, distance: float) -> Floats:
    """Return (N, 8), one row per ray: 1, depth, normal and color for a hit, zeros for a miss."""
    packed = np.zeros((len(hits.faces) + 1, 8), np.float32)
    packed[1:, 0], packed[1:, 1] = 1, distance - hits.distances
    packed[1:, 2:5], packed[1:, 5:] = hits.normals, hits.colors
    return packed.take(np.cumsum(hits.mask) * hits.mask, axis=0)


@cache
def _get_embree_device() -> Any:
    return rtcore.EmbreeDevice()
