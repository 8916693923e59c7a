"""Bake a base color texture and a tangent-space normal map, or vertex colors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from numpy.typing import NDArray

from acc3d.cameras import encode_normals
from acc3d.meshes import Floats
from acc3d.reconstruct.arrays import fill_nearest
from acc3d.reconstruct.atlas import Atlas
from acc3d.reconstruct.mesh import Mesh
from acc3d.reconstruct.parallel import map_in_threads
from acc3d.reconstruct.projection import SurfaceSampler
from acc3d.reconstruct.rasterize import Spans
from acc3d.reconstruct.surface import Surface

TEXEL_BATCH_SIZE = 1 << 15  # small enough for the arrays to stay in cache
MIN_NORMAL_COSINE = 0.3  # between a baked normal and the interpolated one, before normalization
PNG_OPTIONS = (
    cv2.IMWRITE_PNG_COMPRESSION,
    1,
    cv2.IMWRITE_PNG_FILTER,
    cv2.IMWRITE_PNG_FILTER_UP,
    cv2.IMWRITE_PNG_STRATEGY,
    cv2.IMWRITE_PNG_STRATEGY_RLE,
)


@dataclass(frozen=True)
class Textures:
    """The images of an atlas, with row 0 at the top."""

    atlas: Atlas
    color: NDArray[np.uint8]  # (T, T, 3), sRGB
    normal_map: NDArray[np.uint8]  # (T, T, 3), green up

    @cached_property
    def png_files(self) -> list[bytes]:
        """The encoded color texture and normal map."""
        return map_in_threads(_encode_png, [self.color, self.normal_map])


def bake_vertex_colors(surface: Surface, mesh: Mesh) -> NDArray[np.uint8]:
    """Return the sRGB colors (V, 3) of `surface` at the vertices of `mesh`."""
    colors, _ = SurfaceSampler.from_surface(surface).sample_points(mesh.vertices, mesh.vertex_normals)
    return _quantize_to_uint8(colors)


def bake_textures(surface: Surface, atlas: Atlas, base_height: float | None = None) -> Textures:
    """Bake `surface` into `atlas`. Faces in the plane y = `base_height` were cut flat, and get no normal detail."""
    vertex_attributes = [[level.normals, level.tangents, level.positions] for level in atlas.levels]
    if len(atlas.levels) == 1 and atlas.levels[0].mesh is surface.mesh:
        vertex_colors = surface.shader.compute_vertex_colors(surface.mesh)
        vertex_attributes[0].append(vertex_colors[atlas.levels[0].vertex_indices])
        sample_points: Callable[..., tuple[Floats, Floats]] = surface.shader.shade_points
    else:
        sample_points = SurfaceSampler.from_surface(surface).sample_points
    corner_attributes = np.concatenate(
        [np.hstack(values)[level.faces] for values, level in zip(vertex_attributes, atlas.levels, strict=True)]
    )

    def shade_texels(attributes: Floats) -> NDArray[np.uint64]:
        """Return the packed color and normal (N,) of the texels with the interpolated `attributes` (C, N)."""
        normals, tangents, points, *fallback_colors = attributes.reshape(-1, 3, attributes.shape[1])
        normals, tangents = _normalize_columns(normals), _normalize_columns(tangents)
        colors, detail_normals = sample_points(
            *(np.stack(list(part), axis=1) for part in (points, normals, *fallback_colors))
        )
        detail_normals = np.ascontiguousarray(detail_normals.T)
        if base_height is not None:
            detail_normals = np.where(points[1] < base_height + 1e-6, normals, detail_normals)
        texels = np.zeros((len(colors), 8), np.uint8)
        texels[:, :3] = _quantize_to_uint8(colors)
        texels[:, 4], texels[:, 5], texels[:, 6] = _encode_tangent_space(detail_normals, normals, tangents)
        return texels.view(np.uint64)[:, 0]

    image, coverage_mask = np.zeros(atlas.size**2, np.uint64), np.zeros(atlas.size**2, bool)

    # A face that covers no texel center sets the texel at its centroid, unless another face covers that texel.
    small_faces = np.flatnonzero(np.bincount(atlas.spans.faces, minlength=len(corner_attributes)) == 0)
    if len(small_faces):
        columns, rows = np.rint(atlas.spans.triangles[small_faces].mean(axis=1)).astype(np.intp).T
        image[rows * atlas.size + columns] = shade_texels(corner_attributes[small_faces].mean(axis=1).T.astype("f4"))
        coverage_mask[rows * atlas.size + columns] = True

    def shade_spans(spans: Spans) -> NDArray[np.uint64]:
        return shade_texels(spans.interpolate_corners(corner_attributes))

    batches = list(atlas.spans.split_batches(TEXEL_BATCH_SIZE))
    for spans, texels in zip(batches, map_in_threads(shade_spans, batches), strict=True):
        texel_indices = spans.get_texel_indices(atlas.size)
        image[texel_indices], coverage_mask[texel_indices] = texels, True
    # Texels between the charts repeat the nearest chart, so that filtering and mipmaps show no seam.
    image = fill_nearest(image.reshape(atlas.size, -1), coverage_mask.reshape(atlas.size, -1))
    channels = image.view(np.uint8).reshape(atlas.size, atlas.size, 8)
    return Textures(atlas, channels[..., :3], channels[..., 4:7])


def _normalize_columns(vectors: Floats) -> Floats:
    return vectors / np.sqrt(np.einsum("in,in->n", vectors, vectors) + np.float32(1e-20))


def _encode_tangent_space(detail_normals: Floats, normals: Floats, tangents: Floats) -> NDArray[np.uint8]:
    """Return the texels (3, N) from which a renderer recovers `detail_normals`. All arguments are unit (3, N).

    Renderers do not make the interpolated tangent orthogonal to the normal, so this inverts the skewed basis.
    """
    bitangents = normals[[1, 2, 0]] * tangents[[2, 0, 1]] - normals[[2, 0, 1]] * tangents[[1, 2, 0]]
    skew = np.einsum("in,in->n", normals, tangents)
    x, y, z = (np.einsum("in,in->n", detail_normals, axis) for axis in (tangents, bitangents, normals))
    coordinates = np.stack([x - skew * z, y, np.maximum(z - skew * x, MIN_NORMAL_COSINE)])
    return _quantize_to_uint8(encode_normals(_normalize_columns(coordinates)))


def _quantize_to_uint8(values: Floats) -> NDArray[np.uint8]:
    return (np.clip(values, 0, 1) * 255 + 0.5).astype(np.uint8)


def _encode_png(image: NDArray[np.uint8]) -> bytes:
    return cv2.imencode(".png", cv2.merge([image[..., channel] for channel in (2, 1, 0)]), PNG_OPTIONS)[1].tobytes()
