"""Simplification and subdivision that keep a mesh a closed manifold."""

import fast_simplification
import numpy as np

from acc3d.errors import Acc3DError
from acc3d.meshes import Floats, label_graph_components, normalize_vectors
from acc3d.reconstruct.arrays import compute_dot, compute_norm
from acc3d.reconstruct.mesh import Mesh

SIMPLIFICATION_SCALE = 200  # fast_simplification's error thresholds are absolute; at this scale they rise gradually
DENSE_FACE_COUNT = 50_000  # above it, thresholds that rise faster halve the time, at an error far below a pixel
MIN_SHELL_VOLUME_FRACTION = 0.0025  # of the largest shell's volume


def simplify_mesh(mesh: Mesh, max_faces: int) -> Mesh:
    """Reduce `mesh` to at most `max_faces` by quadric edge collapse (Garland and Heckbert, 1997)."""
    while len(mesh.faces) > max_faces:
        previous_face_count = len(mesh.faces)
        threshold_exponent = 9 if previous_face_count > DENSE_FACE_COUNT else 7
        vertices, triangles = fast_simplification.simplify(
            mesh.vertices * SIMPLIFICATION_SCALE, mesh.faces, target_count=max_faces, agg=threshold_exponent
        )
        mesh = make_manifold(Mesh(vertices / SIMPLIFICATION_SCALE, triangles.astype(np.intp)))
        if len(mesh.faces) in (0, previous_face_count):
            raise Acc3DError(
                f"cannot simplify to a watertight mesh with faces={max_faces}: "
                f"edge collapse stopped at {len(mesh.faces)} faces. Increase --faces"
            )
    return mesh


def subdivide_mesh(mesh: Mesh, max_faces: int) -> Mesh:
    """Bisect the longest edges until `mesh` has `max_faces` faces, or one fewer. The surface does not change."""
    while (max_splits := (max_faces - len(mesh.faces)) // 2) > 0:
        start, end = mesh.half_edges
        edge_lengths = compute_norm(mesh.vertices[end] - mesh.vertices[start])
        order = np.lexsort((np.minimum(np.arange(len(edge_lengths)), mesh.twin_half_edges), edge_lengths))
        rank = np.argsort(order).reshape(-1, 3)
        is_longest = (rank == rank.max(axis=1, keepdims=True)).ravel()
        # A candidate is the longest edge of both its faces, so no face has two candidates.
        is_candidate = (
            is_longest & is_longest[mesh.twin_half_edges] & (start < end) & (edge_lengths > 0.6 * edge_lengths.max())
        )
        selected_edges = order[is_candidate[order]][-max_splits:]
        split_half_edges = np.r_[selected_edges, mesh.twin_half_edges[selected_edges]]
        midpoint_indices = np.tile(len(mesh.vertices) + np.arange(len(selected_edges)), 2)
        first_faces, second_faces = mesh.faces.copy(), mesh.faces[split_half_edges // 3]
        face_rows = np.arange(len(split_half_edges))
        edge_slots = split_half_edges % 3
        first_faces[split_half_edges // 3, (split_half_edges + 1) % 3] = second_faces[face_rows, edge_slots] = (
            midpoint_indices
        )
        start_vertices, end_vertices = start[selected_edges], end[selected_edges]
        start_points: Floats = mesh.vertices[start_vertices]
        end_points: Floats = mesh.vertices[end_vertices]
        midpoints = (start_points + end_points) / 2
        mesh = Mesh(np.vstack([mesh.vertices, midpoints]), np.vstack([first_faces, second_faces]))
    return mesh


def make_manifold(mesh: Mesh) -> Mesh:
    """Split the non-manifold edges and vertices of a closed `mesh`, and remove shells of negligible volume."""
    faces = mesh.faces
    mesh = Mesh(mesh.vertices, faces[(faces != np.roll(faces, 1, axis=1)).all(axis=1)])
    twin_indices = mesh.twin_half_edges.copy()
    corner_indices = np.arange(len(twin_indices))
    next_corners = mesh.next_half_edges
    while True:
        # Each fan of corners becomes one vertex.
        fan_labels = label_graph_components(corner_indices, next_corners[twin_indices], len(corner_indices))
        edge_keys = fan_labels * len(corner_indices) + fan_labels[next_corners]
        order = np.argsort(edge_keys)
        duplicate_indices = np.flatnonzero(np.diff(edge_keys[order]) == 0)
        if not len(duplicate_indices):
            break
        modified_fans: set[int] = set()
        for a, b in zip(order[duplicate_indices], order[duplicate_indices + 1], strict=True):
            if modified_fans.isdisjoint(endpoint_fans := {fan_labels[a], fan_labels[next_corners[a]]}):
                modified_fans |= endpoint_fans  # swapping the twins of a duplicate edge splits the fan at each endpoint
                twin_indices[[a, b, twin_indices[a], twin_indices[b]]] = twin_indices[b], twin_indices[a], b, a
    source_indices = np.empty(fan_labels.max() + 1, np.intp)
    source_indices[fan_labels] = mesh.faces.ravel()
    split_mesh = Mesh(mesh.vertices[source_indices], fan_labels.reshape(-1, 3))
    is_duplicated = np.bincount(source_indices)[source_indices, None] > 1
    if is_duplicated.any():
        offsets = is_duplicated * 1e-4 * normalize_vectors(_compute_laplacian_vectors(split_mesh))
        split_mesh = split_mesh.replace_vertices(split_mesh.vertices + offsets)
    return remove_small_shells(split_mesh)


def _compute_laplacian_vectors(mesh: Mesh) -> Floats:
    return mesh.average_neighbors(mesh.vertices) - mesh.vertices


def remove_small_shells(mesh: Mesh) -> Mesh:
    """Return `mesh` without enclosed cavities, and without shells below `MIN_SHELL_VOLUME_FRACTION`."""
    shell_labels = mesh.shell_labels[mesh.faces[:, 0]]
    shell_volumes = np.bincount(shell_labels, compute_dot(mesh.triangles[:, 0], mesh.area_vectors))
    return mesh.select_faces(shell_volumes[shell_labels] >= MIN_SHELL_VOLUME_FRACTION * shell_volumes.max(initial=0))
