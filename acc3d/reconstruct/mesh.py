"""A triangle mesh and its derived geometry and connectivity."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from acc3d.meshes import Floats, Indices, compute_corner_normals, label_graph_components, normalize_vectors
from acc3d.reconstruct.arrays import compute_dot, compute_norm, sum_by_index

COPLANAR_COSINE = np.cos(np.radians(0.2))


@dataclass(frozen=True)
class Mesh:
    """A triangle mesh with counterclockwise winding.

    Half-edge 3f + k runs from corner k of face f to the next corner.
    """

    vertices: Floats  # (V, 3)
    faces: Indices  # (F, 3)

    @cached_property
    def triangles(self) -> Floats:
        """(F, 3, 3): the vertex positions of each face."""
        return self.vertices.take(self.faces, axis=0)

    @cached_property
    def area_vectors(self) -> Floats:
        """(F, 3): each face's normal times its area."""
        a, b, c = self.triangles.swapaxes(0, 1)
        return np.cross(b - a, c - a) / 2

    @cached_property
    def face_normals(self) -> Floats:
        """(F, 3): unit length, or zero for a face with no area."""
        return normalize_vectors(self.area_vectors)

    @cached_property
    def corner_angles(self) -> Floats:
        """(F, 3), in radians."""
        edge_directions = normalize_vectors(np.roll(self.triangles, -1, axis=1) - self.triangles)
        return np.arccos(np.clip(-compute_dot(edge_directions, np.roll(edge_directions, 1, axis=1)), -1, 1))

    @cached_property
    def corner_normals(self) -> Floats:
        """(F, 3, 3): shading normals, which are split at sharp edges.

        A face's weight is the area of its whole coplanar region, so a flat region is shaded flat up to its border.
        """
        cosines = compute_dot(self.face_normals.take(self.face_neighbors, axis=0), self.face_normals[:, None])
        faces, edge_slots = np.nonzero(cosines > COPLANAR_COSINE)
        regions = label_graph_components(faces, self.face_neighbors[faces, edge_slots], len(self.faces))
        return compute_corner_normals(self.vertices, self.faces, np.bincount(regions, self.areas)[regions])

    @cached_property
    def vertex_normals(self) -> Floats:
        """(V, 3): the angle-weighted means of the face normals."""
        weighted_normals = self.face_normals[:, None] * self.corner_angles[..., None]
        return normalize_vectors(sum_by_index(self.faces.ravel(), weighted_normals.reshape(-1, 3), len(self.vertices)))

    @property
    def areas(self) -> Floats:
        return compute_norm(self.area_vectors)

    @property
    def volume(self) -> float:
        return float(compute_dot(self.triangles[:, 0], self.area_vectors).sum() / 3)

    @property
    def bounds(self) -> Floats:
        """(2, 3): the minimum and the maximum corner of the bounding box."""
        return np.stack([self.vertices.min(axis=0), self.vertices.max(axis=0)])

    @property
    def extents(self) -> Floats:
        return np.ptp(self.vertices, axis=0)

    @cached_property
    def shell_labels(self) -> Indices:
        """(V,): the connected component of each vertex."""
        return label_graph_components(*self.half_edges, len(self.vertices))

    @cached_property
    def next_half_edges(self) -> Indices:
        """(3F,): the index of the next half-edge of the same face."""
        return (np.arange(0, self.faces.size, 3)[:, None] + [1, 2, 0]).ravel()

    @cached_property
    def corners_by_vertex(self) -> Indices:
        """(3F,): the corner indices, in the order of their vertices."""
        return np.argsort(self.faces.ravel())

    @property
    def half_edges(self) -> tuple[Indices, Indices]:
        """The start and end vertex indices (3F,) of the half-edges."""
        return self.faces.ravel(), np.roll(self.faces, -1, axis=1).ravel()

    @cached_property
    def twin_half_edges(self) -> Indices:
        """(3F,): the index of the opposite half-edge. The mesh must be closed, with no vertex twice in a face."""
        start, end = self.half_edges
        twin_indices = np.empty(len(start), np.intp)
        edge_keys = np.minimum(start, end) * len(self.vertices) + np.maximum(start, end)
        forward, backward = np.flatnonzero(start < end), np.flatnonzero(start > end)
        forward, backward = (indices[np.argsort(edge_keys[indices])] for indices in (forward, backward))
        twin_indices[forward], twin_indices[backward] = backward, forward
        return twin_indices

    @property
    def face_neighbors(self) -> Indices:
        """(F, 3): the index of the adjacent face across each edge."""
        return self.twin_half_edges.reshape(-1, 3) // 3

    @cached_property
    def adjacency(self) -> sparse.csr_array:
        """(V, V): 1 where an edge joins two vertices."""
        start, end = self.half_edges
        return sparse.csr_array((np.ones(len(start)), (start, end)), shape=(len(self.vertices),) * 2)

    def average_neighbors(self, values: Floats) -> Floats:
        """Return the mean of the per-vertex `values` (V, C) over each vertex's neighbors."""
        return self.adjacency @ values / np.diff(self.adjacency.indptr)[:, None]

    def is_watertight(self) -> bool:
        """Return whether, after welding in float32, every edge joins two oriented faces and the volume is positive."""
        positions = np.ascontiguousarray(self.vertices, np.float32) + np.float32(0)  # adding 0 converts -0 to 0
        unique_vertices, welded_indices = np.unique(positions.view("V12").ravel(), return_inverse=True)
        start, end = (welded_indices[endpoints] for endpoints in self.half_edges)
        vertex_count = len(unique_vertices)
        edge_keys, reversed_edge_keys = (np.sort(start * vertex_count + end), np.sort(end * vertex_count + start))
        return bool(np.array_equal(edge_keys, reversed_edge_keys) and np.diff(edge_keys).all() and self.volume > 0)

    def replace_vertices(self, vertices: Floats) -> "Mesh":
        return Mesh(vertices, self.faces)

    def select_faces(self, face_mask: NDArray[np.bool_]) -> "Mesh":
        """Return the faces in `face_mask`, without the vertices that they do not use."""
        faces = self.faces[face_mask]
        is_used = np.bincount(faces.ravel(), minlength=len(self.vertices)) > 0
        return Mesh(self.vertices[is_used], (np.cumsum(is_used) - 1)[faces])


def concatenate_meshes(meshes: Sequence[Mesh]) -> Mesh:
    if len(meshes) == 1:
        return meshes[0]
    vertex_offsets = np.cumsum([0, *(len(mesh.vertices) for mesh in meshes[:-1])])
    faces = [mesh.faces + offset for mesh, offset in zip(meshes, vertex_offsets, strict=True)]
    return Mesh(np.concatenate([mesh.vertices for mesh in meshes]), np.concatenate(faces))
