"""Fit a mesh to the normal maps and the silhouettes."""

import numpy as np
from scipy import sparse

from acc3d.cameras import VIEWS, project_to_pixels
from acc3d.meshes import Floats, Indices, normalize_vectors
from acc3d.reconstruct.arrays import compute_dot, compute_norm, compute_ramp, sample_bilinear
from acc3d.reconstruct.contours import sample_with_gradient
from acc3d.reconstruct.laplacian import solve_laplacian_system
from acc3d.reconstruct.maps import ROTATIONS, ViewMaps
from acc3d.reconstruct.mesh import Mesh
from acc3d.reconstruct.parallel import map_in_threads
from acc3d.reconstruct.raycast_scene import OcclusionTester

NORMAL_LENGTH_SCALE = 0.08  # view widths: normals determine the shape below this scale, and fused depths above it
SMOOTHING_LENGTH_SCALE = 0.06  # view widths: occluded faces are smoothed below this scale
NORMAL_PRIOR_WEIGHT = 0.05  # of a face's current normal; a head-on view has weight 1
SILHOUETTE_MARGIN = 0.004  # view widths beyond `min_feature_size` within which a silhouette moves a vertex
RAY_OFFSET = 0.0006  # view widths between a ray's origin and the surface
STEREO_WEIGHT = 0.6  # of the variance of a face's normal over the views
STEREO_NOISE = 0.02  # the standard deviation of a normal in rendered views
STEREO_STEP = 0.4  # in pixels, of the central difference along a face's normal
SILHOUETTE_WEIGHT = 1.5
TENSION = 0.1  # the fraction by which the edges of an occluded face contract in an iteration
CG_ITERATIONS = 12


def smooth_mesh(mesh: Mesh, iteration_count: int) -> Mesh:
    """Apply Taubin (1995) smoothing. It shrinks only thin parts, so the displacement of each vertex is clamped."""
    adjacency, vertices = mesh.adjacency, mesh.vertices
    inverse_degrees = 1 / np.diff(adjacency.indptr)[:, None]
    for factor in [0.6, -0.62] * iteration_count:
        vertices = (1 - factor) * vertices + factor * inverse_degrees * (adjacency @ vertices)
    displacements = vertices - mesh.vertices
    max_displacement = 0.5 * np.sqrt(2 * mesh.areas.mean())  # about 0.4 cells of the source voxel grid
    scales = max_displacement / np.maximum(compute_norm(displacements), max_displacement)
    return mesh.replace_vertices(mesh.vertices + displacements * scales[:, None])


def refine_mesh(mesh: Mesh, maps: ViewMaps, iteration_count: int) -> Mesh:
    """Rotate each face toward its normal in `maps`, move it to where the views agree, and fit the silhouettes."""
    start, end = mesh.half_edges
    forward_edges = np.flatnonzero(start < end)
    backward_edges, face_neighbors = mesh.twin_half_edges[forward_edges], mesh.face_neighbors.T.copy()
    corner_faces = np.arange(len(start)) // 3
    face_to_vertex = sparse.coo_array(
        (np.full(len(start), 1 / 3, np.float32), (start, corner_faces)), (len(mesh.vertices), len(mesh.faces))
    ).tocsr()
    initial_vertices = mesh.vertices.astype(np.float32)
    mesh = mesh.replace_vertices(initial_vertices)
    visible_faces: list[Indices] = []
    for _ in range(iteration_count):
        tester, smoothed_normals = OcclusionTester(mesh), _smooth_face_normals(mesh, face_neighbors)
        visible_faces = visible_faces or _find_visible_faces(mesh, smoothed_normals, tester)
        normals, visibility, stereo_forces, stereo_weights = _observe_faces(mesh, maps, smoothed_normals, visible_faces)
        edges = np.roll(mesh.triangles, -1, axis=1) - mesh.triangles
        tension = TENSION * compute_ramp(visibility, 0.5, 0)
        edge_weights = _compute_cotangent_weights(mesh, edges) * (0.3 + visibility[:, None])
        out_of_plane = normals[:, None] * compute_dot(edges, normals[:, None])[..., None]
        edge_forces = ((out_of_plane + edges * tension[:, None, None]) * -edge_weights[..., None]).reshape(-1, 3)
        weight_sums = edge_weights.take(forward_edges) + edge_weights.take(backward_edges)
        force_sums = edge_forces.take(forward_edges, axis=0) - edge_forces.take(backward_edges, axis=0)

        anchor_densities = NORMAL_LENGTH_SCALE**-2 + compute_ramp(visibility, 0.5, 0) * SMOOTHING_LENGTH_SCALE**-2
        anchor_weights = face_to_vertex @ (mesh.areas * anchor_densities) + 1e-6
        forces, weights = _compute_silhouette_constraints(mesh, maps, tester, face_to_vertex @ mesh.area_vectors)
        forces += anchor_weights[:, None] * (initial_vertices - mesh.vertices)
        forces += face_to_vertex @ (smoothed_normals * (mesh.areas * stereo_forces)[:, None])
        weights += anchor_weights + face_to_vertex @ (mesh.areas * stereo_weights)
        target_differences = force_sums / weight_sums[:, None]
        displacements = solve_laplacian_system(
            start[forward_edges], end[forward_edges], weight_sums, target_differences, weights, forces, CG_ITERATIONS
        )
        mesh = _smooth_folds(mesh.replace_vertices(mesh.vertices + displacements), face_neighbors, face_to_vertex)
    return mesh.replace_vertices(mesh.vertices.astype(float))


def _compute_cotangent_weights(mesh: Mesh, edges: Floats) -> Floats:
    """Return the cotangent weights of `edges` (F, 3, 3), clamped to stay positive and finite on sliver triangles."""
    squared_lengths = compute_dot(edges, edges)
    corner_products = (squared_lengths @ np.full(3, 0.5, np.float32))[:, None] - squared_lengths  # the law of cosines
    return np.clip(corner_products / np.maximum(4 * mesh.areas[:, None], 1e-14), 0.05, 3)


def _smooth_face_normals(mesh: Mesh, face_neighbors: Indices) -> Floats:
    """Return face normals (F, 3), smoothed over `face_neighbors` (3, F) with a crease-preserving filter."""
    area_vectors = mesh.area_vectors
    for _ in range(2):
        normals = normalize_vectors(area_vectors)
        similarities = compute_ramp(compute_dot(normals.take(face_neighbors, axis=0), normals), 0.5, 1) + 0.02
        weighted_sums = area_vectors + (similarities[..., None] * area_vectors.take(face_neighbors, axis=0)).sum(axis=0)
        area_vectors = weighted_sums / (1 + similarities.sum(axis=0))[:, None]
    return normalize_vectors(area_vectors)


def _compute_face_centers(mesh: Mesh) -> Floats:
    a, b, c = mesh.triangles.swapaxes(0, 1)
    return (a + b + c) / 3


def _find_visible_faces(mesh: Mesh, normals: Floats, tester: OcclusionTester) -> list[Indices]:
    """Return, for each view, the indices of the faces that it shows."""
    ray_origins = _compute_face_centers(mesh) + RAY_OFFSET * normalize_vectors(mesh.area_vectors)

    def find_view_faces(view_direction: Floats) -> Indices:
        face_indices = np.flatnonzero(normals @ view_direction > 0.1)
        return face_indices[tester.find_unoccluded(ray_origins.take(face_indices, axis=0), view_direction)]

    return map_in_threads(find_view_faces, ROTATIONS[:, 2])


def _observe_faces(mesh: Mesh, maps: ViewMaps, normals: Floats, visible_faces: list[Indices]) -> tuple[Floats, ...]:
    """Return each face's target normal, its visibility in [0, 1], and the force and weight of its stereo term.

    An occluded face keeps its entry in `normals`. The stereo term is the variance of the normal over the views,
    linearized in the displacement along the normal.
    """
    centers, step_length = _compute_face_centers(mesh), STEREO_STEP * maps.pixel_width

    def sample_view(view_index: int, face_indices: Indices) -> tuple[Floats, Floats]:
        rotation, face_normals = ROTATIONS[view_index], normals.take(face_indices, axis=0)
        steps = np.float32([step_length, -step_length])[:, None, None] * face_normals
        camera_points = (centers.take(face_indices, axis=0) + steps) @ rotation.T
        outer, inner = sample_bilinear(maps.normals[view_index], project_to_pixels(camera_points, maps.size)).mT.copy()
        features, gradients = (outer + inner) / 2, (outer - inner) / (2 * step_length)
        view_cosines = np.clip(np.minimum(face_normals @ rotation[2], rotation[2] @ features), 0, 1) + 0.05
        squared_errors = ((features - face_normals.T) ** 2).sum(axis=0)
        weights = view_cosines * np.sqrt(view_cosines) / (1 + (squared_errors / 0.8**2) ** 2)
        products = [
            (a * b).sum(axis=0) for a, b in ((features, features), (features, gradients), (gradients, gradients))
        ]
        return np.vstack([features, gradients, *products, np.ones_like(weights)]), weights

    moments, weights = (
        np.hstack(parts) for parts in zip(*map_in_threads(sample_view, range(6), visible_faces), strict=True)
    )
    samples_to_faces = sparse.csc_array(
        (weights, np.concatenate(visible_faces), np.arange(len(weights) + 1)), shape=(len(normals), len(weights))
    )
    sums = (samples_to_faces @ moments.T).T.copy()
    feature_sums, gradient_sums, weight_sums = sums[:3], sums[3:6], sums[9]
    mean_features, mean_gradients = (values / np.maximum(weight_sums, 1e-6) for values in (feature_sums, gradient_sums))
    feature_scatter = sums[6] - (feature_sums * mean_features).sum(axis=0)
    cross_scatter = sums[7] - (feature_sums * mean_gradients).sum(axis=0)
    gradient_scatter = np.maximum(sums[8] - (gradient_sums * mean_gradients).sum(axis=0), 0)
    variances = STEREO_NOISE**2 + np.maximum(feature_scatter, 0) + gradient_scatter * (maps.min_feature_size / 2) ** 2
    # Generated views disagree even at the true surface, so their stereo term has little weight.
    is_shared = weight_sums > 1
    median_variance = float(np.median(feature_scatter[is_shared] / weight_sums[is_shared])) if is_shared.any() else 0
    precisions = STEREO_WEIGHT / (1 + (median_variance / STEREO_NOISE**2) ** 2) / variances
    target_normals = normalize_vectors(feature_sums.T + NORMAL_PRIOR_WEIGHT * normals)
    visibility = weight_sums / (weight_sums + NORMAL_PRIOR_WEIGHT)
    return target_normals, visibility, -cross_scatter * precisions, gradient_scatter * precisions


def _compute_silhouette_constraints(
    mesh: Mesh, maps: ViewMaps, tester: OcclusionTester, vertex_area_vectors: Floats
) -> tuple[Floats, Floats]:
    """Return the forces (V, 3) and weights (V,) that move vertices onto the silhouette contours.

    Contour vertices, next to which a ray misses the mesh, move either way. Others move inward if they are outside a
    silhouette by more than its tolerance. Without it, the mesh would shrink to the silhouettes' intersection.
    """
    silhouette_forces, silhouette_weights = np.zeros_like(mesh.vertices), np.zeros_like(mesh.vertices[:, 0])
    vertex_normals = normalize_vectors(vertex_area_vectors)
    view_weights = SILHOUETTE_WEIGHT / (1 + (maps.silhouette_tolerances / 0.003) ** 2)
    if maps.has_input_image:  # the input silhouette also constrains the back view
        view_weights[[VIEWS.index("front"), VIEWS.index("back")]] = 10, 0
    for silhouette_sdf, view_weight, tolerance, rotation in zip(
        maps.silhouette_sdfs, view_weights, maps.silhouette_tolerances, ROTATIONS, strict=True
    ):
        camera_points = mesh.vertices @ rotation.T
        distances = sample_bilinear(silhouette_sdf, project_to_pixels(camera_points, maps.size))
        is_candidate = (distances < -tolerance) | (np.abs(vertex_normals @ rotation[2]) < 0.45)
        indices = np.flatnonzero(is_candidate & (np.abs(distances) < SILHOUETTE_MARGIN + 1.5 * maps.min_feature_size))
        signed_distances, gradients = sample_with_gradient(silhouette_sdf, camera_points[indices])
        outward = -normalize_vectors(gradients) @ rotation[:2]
        is_contour = (compute_dot(outward, vertex_normals[indices]) > 0.9) & (signed_distances >= -tolerance)
        ray_origins = mesh.vertices[indices[is_contour]] + RAY_OFFSET / 2 * outward[is_contour] - 2 * rotation[2]
        is_contour[is_contour] = tester.find_unoccluded(ray_origins, rotation[2])
        vertex_weights = (is_contour | (signed_distances < -tolerance)) * view_weight
        silhouette_forces[indices] += outward * (vertex_weights * signed_distances)[:, None]
        silhouette_weights[indices] += vertex_weights
    return silhouette_forces, silhouette_weights


def _smooth_folds(mesh: Mesh, face_neighbors: Indices, face_to_vertex: sparse.csr_array) -> Mesh:
    """Apply Laplacian smoothing to the vertices of faces that fold back over one of their `face_neighbors` (3, F)."""
    for _ in range(2):
        normals = normalize_vectors(mesh.area_vectors)
        is_folded = (compute_dot(normals.take(face_neighbors, axis=0), normals) < -0.2).any(axis=0)
        if not is_folded.any():
            break
        vertex_indices = np.unique(mesh.faces[is_folded])
        incident_faces, vertices = face_to_vertex[vertex_indices], mesh.vertices.copy()
        mean_centers = incident_faces @ _compute_face_centers(mesh) / incident_faces.sum(axis=1)[:, None]
        vertices[vertex_indices] += 0.9 * (mean_centers - vertices[vertex_indices])
        mesh = mesh.replace_vertices(vertices)
    return mesh
