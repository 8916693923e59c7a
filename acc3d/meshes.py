"""A triangle mesh with its appearance."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

Floats = NDArray[np.floating]
Indices = NDArray[np.integer]

CREASE_ANGLE = 50  # degrees; an edge with a larger dihedral angle is shaded as sharp


class TextureSampler(NamedTuple):
    """How a texture is sampled. A wrap mode is "repeat", "clamp" or "mirror"."""

    wrap_u: str = "repeat"
    wrap_v: str = "repeat"
    is_nearest: bool = False  # otherwise bilinear


DEFAULT_SAMPLER = TextureSampler()


class Surface(NamedTuple):
    """The triangles of one material as a file stores them, before degenerate faces are dropped."""

    vertices: Floats  # (V, 3)
    faces: Indices  # (F, 3)
    colors: Floats  # (V, 3) or (3,), linear
    uv: Floats | None  # (V, 2)
    texture: NDArray[np.uint8] | None
    sampler: TextureSampler = DEFAULT_SAMPLER


@dataclass(frozen=True)
class Mesh:
    """A triangle mesh. The surface color is the texture times the vertex color, in linear RGB, as in glTF."""

    vertices: Floats  # (V, 3)
    faces: Indices  # (F, 3)
    normals: Floats  # (F, 3, 3), per corner, on the side from which the winding is counterclockwise
    colors: Floats  # (V, 3), linear
    uv: Floats  # (V, 2), with v = 0 at the bottom of the texture
    textures: tuple[NDArray[np.uint8], ...]  # each (H, W, 3) sRGB, or (H, W, 4) with alpha < 128 transparent
    texture_ids: Indices  # (F,), -1 for none
    samplers: tuple[TextureSampler, ...]  # one for each texture

    @classmethod
    def from_arrays(
        cls,
        vertices: Floats,
        faces: Indices,
        *,
        normals: Floats | None = None,
        colors: ArrayLike = 1.0,
        uv: Floats | None = None,
        texture: NDArray[np.uint8] | None = None,
        sampler: TextureSampler = DEFAULT_SAMPLER,
    ) -> Self:
        """Create a mesh with one material. `colors` is linear RGB: a constant, or (V, 3) per vertex."""
        return cls(
            vertices,
            faces,
            compute_corner_normals(vertices, faces) if normals is None else normals,
            np.broadcast_to(np.asarray(colors, np.float32), vertices.shape),
            np.zeros((len(vertices), 2), np.float32) if uv is None else uv,
            () if texture is None else (texture,),
            np.full(len(faces), -1 if texture is None else 0),
            () if texture is None else (sampler,),
        )

    @classmethod
    def from_parts(cls, parts: Sequence[Self]) -> Self:
        textures = {id(texture): texture for part in parts for texture in part.textures}
        part_keys = [list(zip(map(id, part.textures), part.samplers, strict=True)) for part in parts]
        indices = {key: index for index, key in enumerate(dict.fromkeys(key for keys in part_keys for key in keys))}
        new_ids = [np.array([indices[key] for key in keys] + [-1]) for keys in part_keys]
        vertex_offsets = np.cumsum([0] + [len(part.vertices) for part in parts[:-1]])
        return cls(
            np.concatenate([part.vertices for part in parts]),
            np.concatenate(
                [part.faces + vertex_offset for part, vertex_offset in zip(parts, vertex_offsets, strict=True)]
            ),
            np.concatenate([part.normals for part in parts]),
            np.concatenate([part.colors for part in parts]),
            np.concatenate([part.uv for part in parts]),
            tuple(textures[texture_id] for texture_id, _ in indices),
            np.concatenate([ids[part.texture_ids] for part, ids in zip(parts, new_ids, strict=True)]),
            tuple(sampler for _, sampler in indices),
        )

    def apply_transform(self, matrix: Floats, offset: ArrayLike = 0.0) -> Self:
        """Return a copy under `p -> matrix @ p + offset`. A reflection reverses the winding to keep faces outward."""
        order = slice(None, None, -1 if np.linalg.det(matrix) < 0 else 1)
        normals = normalize_vectors(self.normals.reshape(-1, 3) @ np.linalg.pinv(matrix)).reshape(-1, 3, 3)
        vertices = self.vertices @ matrix.T + np.asarray(offset)
        return replace(self, vertices=vertices, faces=self.faces[:, order], normals=normals[:, order])


def transform_points(points: Floats, matrix: Floats) -> Floats:
    """Apply an affine `matrix` (4, 4) to `points` (V, 3), in float64. Infinite coordinates become NaN."""
    return np.where(np.isfinite(points), points, np.nan) @ matrix[:3, :3].T + matrix[:3, 3]


def normalize_vectors(vectors: Floats) -> Floats:
    """Return `vectors` (..., 3) scaled to unit length. Zero vectors remain zero."""
    squared_lengths = np.einsum("...i,...i", vectors, vectors)
    lengths = np.sqrt(squared_lengths)
    divisors = np.maximum(lengths, 1e-30)
    return vectors / divisors[..., None]


def label_graph_components(source_nodes: Indices, target_nodes: Indices, node_count: int) -> Indices:
    """Return the connected component label of each node, for the undirected edges `source_nodes` to `target_nodes`."""
    adjacency = coo_array(
        (np.ones(len(source_nodes), bool), (source_nodes, target_nodes)), shape=(node_count, node_count)
    )
    return connected_components(adjacency, directed=False)[1].astype(np.intp)


def decode_srgb(srgb: Floats) -> Floats:
    return np.where(srgb <= 0.04045, srgb / 12.92, ((np.abs(srgb) + 0.055) / 1.055) ** 2.4)


def encode_srgb(linear: Floats) -> Floats:
    return np.where(linear <= 0.0031308, linear * 12.92, 1.055 * np.maximum(linear, 0.003) ** (1 / 2.4) - 0.055)


def compute_corner_normals(vertices: Floats, faces: Indices, face_weights: Floats | None = None) -> Floats:
    """Return normals (F, 3, 3): per corner, the weighted mean over incident faces that no crease edge separates."""
    corners = vertices[faces]
    edges = np.roll(corners, -1, axis=1) - corners
    area_vectors = np.cross(edges[:, 0], edges[:, 1])
    edge_directions = normalize_vectors(edges)
    angles = np.arccos(np.clip(-np.einsum("fci,fci->fc", edge_directions, np.roll(edge_directions, 1, axis=1)), -1, 1))
    # Weighted by area as well as by angle, so that a narrow bevel does not tilt the normals of a large face.
    face_vectors = area_vectors if face_weights is None else normalize_vectors(area_vectors) * face_weights[:, None]
    weighted_normals = (angles[..., None] * face_vectors[:, None]).reshape(-1, 3)
    fan_labels = _label_smooth_fans(_weld_vertices(vertices)[faces], normalize_vectors(area_vectors))
    normal_sums = np.stack([np.bincount(fan_labels, component) for component in weighted_normals.T], axis=1).astype(
        np.float64
    )
    return normalize_vectors(normal_sums)[fan_labels].reshape(-1, 3, 3).astype(np.float32)


def _weld_vertices(vertices: Floats) -> Indices:
    """Return one index per distinct position: vertices are duplicated at UV seams, and throughout an STL file."""
    cells = np.rint((vertices - vertices.min(0)) / max(np.ptp(vertices, axis=0).max(), 1e-30) * 2**20).astype(np.int64)
    return np.unique(cells @ np.array([1 << 42, 1 << 21, 1]), return_inverse=True)[1]


def _label_smooth_fans(faces: Indices, face_normals: Floats) -> Indices:
    """Return corner labels (3F,), equal for the corners of one vertex that are connected across non-crease edges."""
    corner_indices = np.arange(faces.size)
    next_corners = np.roll(corner_indices.reshape(-1, 3), -1, axis=1).ravel()
    start, end = faces.ravel(), faces.ravel()[next_corners]
    keys = np.minimum(start, end) * faces.size * 3 + np.maximum(start, end)
    order = np.argsort(keys)
    a, b = order[:-1], order[1:]
    is_smooth = np.einsum("ni,ni->n", face_normals[a // 3], face_normals[b // 3]) > np.cos(np.radians(CREASE_ANGLE))
    is_connected = is_smooth & (start[a] == end[b]) & (end[a] == start[b])
    a, b = a[is_connected], b[is_connected]
    return label_graph_components(
        np.concatenate([a, next_corners[a]]), np.concatenate([next_corners[b], b]), faces.size
    )
