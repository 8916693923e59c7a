"""Tests of whether collapsing an edge keeps a closed mesh sound."""

import numpy as np

from acc3d.meshes import Floats, Indices, label_graph_components
from acc3d.reconstruct.arrays import Mask
from acc3d.reconstruct.mesh import Mesh
from acc3d.reconstruct.rasterize import enumerate_repeats

MIN_NORMAL_COSINE = 0.25  # between a face before and after a collapse
MIN_DIHEDRAL_COSINE = -0.45  # between the normals of adjacent faces; a sharper edge is a fold
MIN_FACE_QUALITY = 0.002  # area divided by the sum of the squared edge lengths; 0.144 for an equilateral triangle


def preserves_manifold(mesh: Mesh, edges: Indices) -> Mask:
    """Return a mask of the `edges` (E, 2) that meet the link condition, and are not in a tetrahedron."""
    shared_neighbor_counts = mesh.adjacency[edges[:, 0]].multiply(mesh.adjacency[edges[:, 1]]).sum(axis=1)
    return (shared_neighbor_counts == 2) & (np.diff(mesh.adjacency.indptr)[edges].sum(axis=1) > 6)


def preserves_connectivity(mesh: Mesh, edges: Indices) -> Mask:
    """Return a mask of the `edges` (E, 2) at which `mesh` can be pinched off together, and no part comes loose."""
    first_neighbors, second_neighbors = mesh.adjacency[edges[:, 0]], mesh.adjacency[edges[:, 1]]
    is_removed = first_neighbors.multiply(second_neighbors).sum(axis=0) > 0
    is_removed[edges] = True
    start, end = mesh.half_edges
    is_retained = ~is_removed[start] & ~is_removed[end]
    labels = label_graph_components(start[is_retained], end[is_retained], len(mesh.vertices))
    neighbors = (first_neighbors + second_neighbors).tocsr()
    is_counted, neighbor_labels = ~is_removed[neighbors.indices], labels[neighbors.indices]
    highest_labels = np.maximum.reduceat(np.where(is_counted, neighbor_labels, -1), neighbors.indptr[:-1])
    lowest_labels = np.minimum.reduceat(np.where(is_counted, neighbor_labels, len(labels)), neighbors.indptr[:-1])
    return highest_labels == lowest_labels


def validate_collapses(mesh: Mesh, edges: Indices, positions: Floats) -> Mask:
    """Return a mask (E,) of the collapses that keep the mesh manifold, and create no flip, fold or sliver."""
    adjacency, valences = mesh.adjacency, np.diff(mesh.adjacency.indptr)
    is_valid = preserves_manifold(mesh, edges)
    edges, positions = edges[is_valid], positions[is_valid]
    if not len(edges):
        return is_valid

    # The faces that remain around each collapsed edge, each by its corner that moves.
    corner_counts = valences[edges.ravel()]
    sorted_indices = adjacency.indptr[edges.ravel()].repeat(corner_counts) + enumerate_repeats(corner_counts)
    corners, edge_indices = mesh.corners_by_vertex[sorted_indices], np.arange(edges.size).repeat(corner_counts) // 2
    outer_half_edges = mesh.next_half_edges[corners]
    moved, second, third = mesh.faces.ravel()[[corners, outer_half_edges, mesh.next_half_edges[outer_half_edges]]]
    other_endpoints = edges.sum(axis=1)[edge_indices] - moved
    is_remaining = (second != other_endpoints) & (third != other_endpoints)
    moved, second, third, edge_indices, outer_half_edges = (
        values[is_remaining] for values in (moved, second, third, edge_indices, outer_half_edges)
    )
    coordinates = np.ascontiguousarray(mesh.vertices.T)
    fixed_points = coordinates.take(second, axis=1), coordinates.take(third, axis=1)
    outer_normals = mesh.face_normals.take(mesh.twin_half_edges[outer_half_edges] // 3, axis=0).T
    ring_neighbors = np.empty_like(second)
    second_keys, third_keys = (edge_indices * len(mesh.vertices) + vertices for vertices in (second, third))
    ring_neighbors[np.argsort(third_keys)] = np.argsort(second_keys)
    ring_starts = np.flatnonzero(np.diff(edge_indices, prepend=-1))

    def measure_rings(apexes: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the normals (3, N), and per edge the lowest cosine between adjacent faces and the lowest quality."""
        normals, qualities = _compute_face_shapes(apexes, *fixed_points)
        cosines = np.minimum(*((normals * other).sum(axis=0) for other in (outer_normals, normals[:, ring_neighbors])))
        return normals, np.minimum.reduceat(cosines, ring_starts), np.minimum.reduceat(qualities, ring_starts)

    old_normals, old_cosines, old_qualities = measure_rings(coordinates.take(moved, axis=1))
    new_normals, new_cosines, new_qualities = measure_rings(positions.T.take(edge_indices, axis=1))
    rotation_cosines = np.where(old_normals.any(axis=0), (old_normals * new_normals).sum(axis=0), 1)
    rotation_cosines = np.minimum.reduceat(rotation_cosines, ring_starts)
    is_repair = (old_cosines < MIN_DIHEDRAL_COSINE) & (new_cosines > 0)
    is_valid[is_valid] = (
        ((rotation_cosines > MIN_NORMAL_COSINE) | is_repair)
        & (new_cosines >= np.minimum(MIN_DIHEDRAL_COSINE, old_cosines))
        & (new_qualities >= np.minimum(MIN_FACE_QUALITY, old_qualities))
    )
    return is_valid


def _compute_face_shapes(first: Floats, second: Floats, third: Floats) -> tuple[Floats, Floats]:
    """Return the unit normals (3, N) and the qualities (N,) of the triangles with these corners, each (3, N)."""
    u, v = second - first, third - first
    normals = np.cross(u, v, axis=0)
    double_areas = np.sqrt((normals**2).sum(axis=0)) + 1e-30
    return normals / double_areas, double_areas / (4 * (u * u + v * v - u * v).sum(axis=0) + 1e-20)
