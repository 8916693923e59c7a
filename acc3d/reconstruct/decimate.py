"""Edge collapse for low face budgets, which keeps thin parts attached, regions flat, edges sharp and the bounding box.

The error metric is Garland and Heckbert's (1997). Each round collapses many edges that share no face.
"""

import numpy as np

from acc3d.meshes import Floats, Indices
from acc3d.reconstruct.arrays import Mask, compute_dot, compute_norm, sum_by_index
from acc3d.reconstruct.collapse_checks import preserves_connectivity, preserves_manifold, validate_collapses
from acc3d.reconstruct.mesh import Mesh
from acc3d.reconstruct.planes import FlatRegion, find_bevel_faces, find_flat_regions
from acc3d.reconstruct.simplify import make_manifold, subdivide_mesh

FLAT_WEIGHT, BEVEL_WEIGHT = 100, 1e-8  # of a face's quadric, relative to its area
EXTREME_WEIGHT = 0.01  # of the plane that touches an extreme vertex, relative to the whole surface area
LENGTH_WEIGHT = 1e-6  # of the fourth power of an edge's length, which orders the collapses that have no error
MAX_EXACT_ERROR = 1e-13  # of a collapse within a plane or along a straight edge, in view widths
DAMPING = 1e-4  # relative to a quadric's trace; keeps a vertex near the edge in the directions that are unconstrained
CANDIDATE_FRACTION = 0.2  # of the edges, in each round
# An edge is negligible below these fractions of the median cost of a round, and of the final mean edge length.
NEGLIGIBLE_COST, NEGLIGIBLE_LENGTH = 0.05, 0.3


def decimate_mesh(mesh: Mesh, max_faces: int, base_height: float | None = None, sharpens_edges: bool = True) -> Mesh:
    """Reduce the closed manifold `mesh` to `max_faces`, or to as few faces as its topology allows. Tiny tunnels close.

    The vertices at y = `base_height` stay at that height, and no vertex moves below it.
    """
    if len(mesh.faces) <= max_faces:
        return mesh
    if sharpens_edges and (regions := find_flat_regions(mesh)):
        # Collapses with no error continue below the budget, until no piece of a bevel remains.
        sharp_mesh = _collapse_edges(mesh, _compute_vertex_quadrics(mesh, regions), max_faces, base_height, True)
        if sharp_mesh.is_watertight():  # two vertices may have moved to the same corner
            return subdivide_mesh(sharp_mesh, max_faces)
    mesh = _collapse_edges(mesh, _compute_vertex_quadrics(mesh, []), max_faces, base_height, False)
    return subdivide_mesh(mesh, max_faces)


def _collapse_edges(
    mesh: Mesh, quadrics: Floats, max_faces: int, base_height: float | None, continues_if_exact: bool
) -> Mesh:
    rng = np.random.default_rng(0)
    negligible_length = NEGLIGIBLE_LENGTH * np.sqrt(mesh.areas.sum() / max_faces * 4 / np.sqrt(3))
    while len(mesh.faces) > max_faces or continues_if_exact:
        edges = np.stack(mesh.half_edges, axis=1)
        is_ascending = edges[:, 0] < edges[:, 1]
        edges = edges[is_ascending]
        positions, errors = _compute_collapses(mesh, quadrics, edges, base_height)
        endpoints = mesh.vertices.take(edges, axis=0)
        edge_lengths = compute_norm(endpoints[:, 1] - endpoints[:, 0])
        costs = errors + LENGTH_WEIGHT * edge_lengths**4
        order = np.argsort(costs * rng.uniform(1, 1.1, len(costs)))  # equal costs would be ordered spatially
        max_collapses = (len(mesh.faces) - max_faces + 1) // 2
        if max_collapses <= 0:
            order, max_collapses = order[errors[order] < MAX_EXACT_ERROR], len(edges)
        candidate_count = min(int(CANDIDATE_FRACTION * len(edges)), 3 * max_collapses) + 1
        candidates, blocked = _find_candidates(mesh, edges, positions, order, candidate_count)
        if len(mesh.faces) > max_faces:  # negligible edges collapse even if invalid, or tiny tunnels use up the budget
            cost_limit = NEGLIGIBLE_COST * np.median(costs[candidates]) if len(candidates) else np.inf
            blocked = blocked[(costs[blocked] < cost_limit) & (edge_lengths[blocked] < negligible_length)]
            candidates = np.r_[blocked[_select_forced_edges(mesh, edges[blocked], rng)], candidates]
        if not len(candidates):
            break
        selected = candidates[_select_independent_edges(mesh, edges[candidates])][:max_collapses]
        has_pinches = not preserves_manifold(mesh, edges[selected]).all()
        mesh, quadrics = _merge_vertices(mesh, quadrics, edges[selected], positions[selected])
        if has_pinches:
            mesh, quadrics = _split_pinches(mesh, quadrics, base_height)
    return mesh


def _find_candidates(
    mesh: Mesh, edges: Indices, positions: Floats, order: Indices, batch_size: int
) -> tuple[Indices, Indices]:
    """Return the valid and the invalid edges at the start of `order`, until half of `batch_size` are valid."""
    is_valid = np.zeros(0, bool)
    while len(is_valid) < len(order) and 2 * is_valid.sum() <= batch_size:
        batch = order[len(is_valid) : max(batch_size, len(is_valid) * 3 // 2 + 1)]
        is_valid = np.append(is_valid, validate_collapses(mesh, edges[batch], positions[batch]))
    return order[: len(is_valid)][is_valid][:batch_size], order[: len(is_valid)][~is_valid]


def _select_forced_edges(mesh: Mesh, edges: Indices, rng: np.random.Generator) -> Indices:
    """Return the indices of independent `edges` that detach no part.

    Only a random half is tried, since two pinches of one handle would enclose a part and reject each other forever.
    """
    indices = rng.permutation(len(edges))[: (len(edges) + 1) // 2]
    if not len(indices):
        return indices
    indices = indices[_select_independent_edges(mesh, edges[indices])]
    is_allowed = preserves_manifold(mesh, edges[indices])
    if not is_allowed.all():
        rejected_indices = indices[~is_allowed]
        is_allowed[~is_allowed] = preserves_connectivity(mesh, edges[rejected_indices])
    return indices[is_allowed]


def _merge_vertices(mesh: Mesh, quadrics: Floats, edges: Indices, positions: Floats) -> tuple[Mesh, Floats]:
    retained_vertices, removed_vertices = edges.T
    vertices, new_indices = mesh.vertices.copy(), np.arange(len(mesh.vertices))
    vertices[retained_vertices], new_indices[removed_vertices] = positions, retained_vertices
    quadrics[retained_vertices] += quadrics[removed_vertices]
    faces = new_indices[mesh.faces]
    mesh = Mesh(vertices, faces).select_faces((faces != np.roll(faces, 1, axis=1)).all(axis=1))
    return mesh, np.delete(quadrics, removed_vertices, axis=0)


def _split_pinches(mesh: Mesh, quadrics: Floats, base_height: float | None) -> tuple[Mesh, Floats]:
    """Make `mesh` manifold again, which closes each pinched tunnel."""
    from scipy.spatial import cKDTree  # a slow import, which the default options do not need

    split_mesh = make_manifold(mesh)
    _, source_indices = cKDTree(mesh.vertices).query(split_mesh.vertices)
    vertices = split_mesh.vertices.copy()
    if base_height is not None:
        vertices[(mesh.vertices[source_indices, 1] <= base_height) | (vertices[:, 1] < base_height), 1] = base_height
    return split_mesh.replace_vertices(vertices), quadrics[source_indices]


def _compute_vertex_quadrics(mesh: Mesh, regions: list[FlatRegion]) -> Floats:
    """Return (V, 4, 4): the weighted squared distance to the planes of each vertex's faces.

    A flat region uses its fitted plane. A bevel has almost no weight, so it collapses onto the planes' intersection.
    """
    planes = np.column_stack([mesh.face_normals, -compute_dot(mesh.face_normals, mesh.triangles[:, 0])])
    weights = np.where(find_bevel_faces(mesh, regions), BEVEL_WEIGHT, 1) if regions else np.ones(len(planes))
    for normal, offset, face_mask in regions:
        planes[face_mask], weights[face_mask] = [*normal, -offset], FLAT_WEIGHT
    face_quadrics = (planes[:, :, None] * planes[:, None]).reshape(-1, 16) * (weights * mesh.areas)[:, None]
    quadrics = sum_by_index(mesh.faces.ravel(), face_quadrics.repeat(3, axis=0), len(mesh.vertices)).reshape(-1, 4, 4)
    for direction in np.vstack([np.eye(3), -np.eye(3)]):
        vertex_index = (mesh.vertices @ direction).argmax()
        if (weights[(mesh.faces == vertex_index).any(axis=1)] == 1).all():
            plane = np.append(direction, -mesh.vertices[vertex_index] @ direction)
            quadrics[vertex_index] += EXTREME_WEIGHT * mesh.areas.sum() * np.outer(plane, plane)
    return quadrics


def _compute_collapses(
    mesh: Mesh, quadrics: Floats, edges: Indices, base_height: float | None
) -> tuple[Floats, Floats]:
    """Return the position (E, 3) that each of `edges` (E, 2) collapses to, and its error (E,)."""
    edge_quadrics = quadrics.take(edges[:, 0], axis=0) + quadrics.take(edges[:, 1], axis=0)
    matrices, linear_terms = edge_quadrics[:, :3, :3], edge_quadrics[:, :3, 3]
    start_points, end_points = mesh.vertices.take(edges.T, axis=0)
    dampings = DAMPING * np.einsum("nii->n", matrices) + 1e-24
    inverses = _invert_symmetric(matrices + dampings[:, None, None] * np.eye(3))
    positions = (start_points + end_points) / 2
    for _ in range(2):  # the second step removes most of the bias that the damping causes
        gradients = np.einsum("nij,nj->ni", matrices, positions) + linear_terms
        positions -= np.einsum("nij,nj->ni", inverses, gradients)
    if base_height is not None:
        is_on_base = np.minimum(start_points[:, 1], end_points[:, 1]) <= base_height
        positions[is_on_base | (positions[:, 1] < base_height), 1] = base_height
    errors = compute_dot(np.einsum("nij,nj->ni", matrices, positions) + 2 * linear_terms, positions)
    return positions, np.maximum(errors + edge_quadrics[:, 3, 3], 0)


def _invert_symmetric(matrices: Floats) -> Floats:
    """Invert `matrices` (N, 3, 3) by their cofactors, which is several times faster than `np.linalg.inv`."""
    (a, b, c), (_, d, e), (_, _, f) = np.ascontiguousarray(matrices.transpose(1, 2, 0))
    xx, xy, xz, yy, yz, zz = d * f - e * e, c * e - b * f, b * e - c * d, a * f - c * c, b * c - a * e, a * d - b * b
    cofactors = np.stack([xx, xy, xz, xy, yy, yz, xz, yz, zz], axis=1).reshape(-1, 3, 3)
    return cofactors / (a * xx + b * xy + c * xz)[:, None, None]


def _select_independent_edges(mesh: Mesh, edges: Indices) -> Mask:
    """Return a mask (E,) of `edges` of which no two touch the same face. Earlier edges take precedence."""
    adjacency, is_selected, indices = mesh.adjacency, np.zeros(len(edges), bool), np.arange(len(edges))
    for _ in range(3):
        vertex_ranks = np.full(len(mesh.vertices), len(edges))
        np.minimum.at(vertex_ranks, edges[indices].ravel(), indices.repeat(2))
        neighborhood_ranks = np.minimum.reduceat(vertex_ranks[adjacency.indices], adjacency.indptr[:-1])
        endpoints = edges[indices]
        edge_ranks = neighborhood_ranks[endpoints].min(axis=1)
        is_selected[indices] = edge_ranks == indices
        is_blocked = adjacency @ np.bincount(edges[is_selected].ravel(), minlength=len(mesh.vertices)) > 0
        is_edge_blocked = is_blocked[endpoints].any(axis=1)
        indices = indices[~is_edge_blocked]
    return is_selected
