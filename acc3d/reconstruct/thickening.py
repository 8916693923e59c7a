"""Thickening of thin walls. Spheres are added along a thin wall, and vertices move to correct what remains."""

import numpy as np
from manifold3d import Manifold
from scipy import ndimage
from scipy.spatial import cKDTree
from skimage.measure import marching_cubes

from acc3d.meshes import Floats, Indices, label_graph_components, normalize_vectors
from acc3d.reconstruct.arrays import Mask, compute_norm
from acc3d.reconstruct.booleans import convert_to_manifold, unite_solids
from acc3d.reconstruct.mesh import Mesh
from acc3d.reconstruct.simplify import simplify_mesh
from acc3d.reconstruct.walls import WallSamples, measure_walls

# Multiples of the minimum thickness.
TARGET_THICKNESS = 1.05  # the margin allows for the points between the samples, and for a change of scale
MIN_OFFSET_THICKNESS = 0.75  # a thinner spot is smoothed or covered by spheres, instead of being offset
MAX_DETAIL_DISTANCE = 1.1  # from a thin spot to the center of an inscribed sphere, if the spot is not part of a wall
MAX_SMOOTHING_DISTANCE = 1.0
SPHERE_RADIUS = 0.56

MIN_SPHERE_RADIUS = 0.002  # of the longest side; a smaller sphere cannot cover a self-intersection
MAX_RELAXATION_STEPS = 12
CELLS_PER_RADIUS = 2.5
MAX_CELL_COUNT = 8e6  # in the grid of one cluster of spheres
MAX_CLUSTER_FACES = 30_000


def select_wall_samples(mesh: Mesh, samples: WallSamples, thickness: float) -> WallSamples:
    """Return the thin `samples` in walls and rods, without those of shallow ridges and folds on a thick body."""
    thin_samples = samples.select_samples(samples.thicknesses < 1.02 * thickness)
    if not len(thin_samples.points):
        return thin_samples
    is_thick = samples.thicknesses >= thickness
    centers = samples.points[is_thick] - mesh.face_normals[samples.faces[is_thick, 0]] * thickness / 2
    centers = centers[_find_near_points(centers, thin_samples.points, MAX_DETAIL_DISTANCE * thickness)]
    centers = centers[~_find_near_points(centers, samples.points, 0.45 * thickness)]
    is_detail = _find_near_points(thin_samples.points, centers, MAX_DETAIL_DISTANCE * thickness)
    is_near_wall = _find_near_points(thin_samples.points, thin_samples.points[~is_detail], 1.5 * thickness)
    return thin_samples.select_samples(is_near_wall)


def _find_near_points(points: Floats, targets: Floats, distance: float) -> Mask:
    """Return a mask of the `points` that are within `distance` of one of `targets`."""
    tree = cKDTree(targets, balanced_tree=False, compact_nodes=False)
    return np.isfinite(tree.query(points, eps=0.05, distance_upper_bound=distance)[0])


def add_spheres(mesh: Mesh, centers: Floats, thickness: float, base_height: float | None) -> Mesh:
    """Return the union of `mesh` and spheres that are a little wider than `thickness`, at `centers` (N, 3)."""
    radius = max(SPHERE_RADIUS * thickness, MIN_SPHERE_RADIUS * float(mesh.extents.max()))
    if base_height is not None:
        min_center = np.array([-np.inf, base_height + 0.95 * radius, -np.inf])
        centers = centers.clip(min=min_center)
    return unite_solids(mesh, _build_sphere_unions(centers, radius), base_height)


def relax_thin_spots(mesh: Mesh, samples: WallSamples, thickness: float, base_height: float | None) -> Mesh:
    """Move the vertices around the `samples` below `thickness`: outward if little is missing, else by smoothing."""
    is_active, previous_count = np.zeros(len(mesh.vertices), bool), np.inf
    for _ in range(MAX_RELAXATION_STEPS):
        if samples.thicknesses.min(initial=np.inf) >= 1.01 * thickness:
            break
        samples = samples.select_samples(samples.thicknesses < 1.02 * thickness)
        is_severe = samples.thicknesses < MIN_OFFSET_THICKNESS * thickness
        if is_severe.sum() > 0.7 * previous_count:  # smoothing cannot undo a self-intersection
            break
        previous_count = float(is_severe.sum()) or np.inf
        offsets: Floats = np.zeros(len(mesh.vertices))
        smoothing_weights: Floats = np.zeros(len(mesh.vertices))
        vertex_indices = mesh.faces[samples.faces].reshape(-1, 6)
        deficits = TARGET_THICKNESS * thickness - samples.thicknesses[~is_severe]
        np.maximum.at(offsets, vertex_indices[~is_severe].ravel(), deficits.repeat(6) / 2)
        distances = compute_norm(mesh.vertices[vertex_indices[is_severe]] - samples.points[is_severe, None])
        smoothing_weights[vertex_indices[is_severe][distances < MAX_SMOOTHING_DISTANCE * thickness]] = 0.5
        offsets, smoothing_weights = (_spread_values(mesh, values) for values in (offsets, smoothing_weights))
        directions = normalize_vectors(mesh.vertex_normals + 2 * mesh.average_neighbors(mesh.vertex_normals))
        vertices = mesh.vertices + offsets * directions
        for _ in range(2):
            steps = mesh.average_neighbors(vertices) - vertices
            steps *= np.minimum(1, 0.2 * thickness / (compute_norm(steps)[:, None] + 1e-30))
            vertices += smoothing_weights * steps
        if base_height is not None:
            vertices[(mesh.vertices[:, 1] <= base_height) | (vertices[:, 1] < base_height), 1] = base_height
        is_active |= (offsets + smoothing_weights)[:, 0] > 0
        mesh = mesh.replace_vertices(vertices)
        samples = measure_walls(mesh, is_active[mesh.faces].any(axis=1))
    return mesh


def _spread_values(mesh: Mesh, values: Floats) -> Floats:
    """Return per-vertex `values` as (V, 1), each raised to the mean of its neighbors."""
    return np.maximum(values[:, None], mesh.average_neighbors(values[:, None]))


def _build_sphere_unions(centers: Floats, radius: float) -> list[Manifold]:
    """Return the union of the spheres at `centers` (N, 3), as one solid for each cluster of them."""
    centers = centers[_group_by_cell(centers, radius / 4)[0]]
    representatives, cell_indices = _group_by_cell(centers, 2 * radius)
    pairs = cKDTree(centers[representatives]).query_pairs(6 * radius, output_type="ndarray")
    labels = label_graph_components(pairs[:, 0], pairs[:, 1], len(representatives))[cell_indices]
    return [_build_sphere_union(centers[labels == label], radius) for label in range(labels.max() + 1)]


def _group_by_cell(points: Floats, cell_size: float) -> tuple[Indices, Indices]:
    """Return the index of one of `points` in each occupied grid cell, and the cell of each point."""
    cells = ((points - points.min(axis=0)) / cell_size).astype(np.int64)
    _, representatives, cell_indices = np.unique(cells @ [1 << 42, 1 << 21, 1], return_index=True, return_inverse=True)
    return representatives, cell_indices


def _build_sphere_union(centers: Floats, radius: float) -> Manifold:
    volume = np.prod(np.ptp(centers, axis=0) + 3 * radius)
    cell_size = max(radius / CELLS_PER_RADIUS, float(volume / MAX_CELL_COUNT) ** (1 / 3))
    radius = max(radius, 1.5 * cell_size)
    margin = int(radius / cell_size) + 2  # in cells
    origin = centers.min(axis=0) - (margin + 1) * cell_size
    cell_centers = (centers - origin) / cell_size
    is_near = np.zeros(np.ceil(cell_centers.max(axis=0)).astype(int) + margin + 2, bool)
    is_near[tuple(np.rint(cell_centers).astype(int).T)] = True
    is_near = ndimage.maximum_filter(is_near, 2 * margin + 1)
    distances, _ = cKDTree(cell_centers).query(np.argwhere(is_near), distance_upper_bound=margin + 1)
    field = np.full(is_near.shape, -1, np.float32)
    field[is_near] = np.maximum(radius / cell_size - distances, -2)
    field[np.abs(field) < 0.02] = 0.02  # prevents coincident vertices
    vertices, faces, *_ = marching_cubes(field, 0)
    mesh = Mesh(vertices.astype(float) * cell_size + origin, faces[:, ::-1].astype(np.intp))
    return convert_to_manifold(simplify_mesh(mesh, MAX_CLUSTER_FACES))
