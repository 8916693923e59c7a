"""Displacement of a dense mesh along its normals, to fit color agreement, silhouettes and any normal maps."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from acc3d.meshes import Floats, Indices, normalize_vectors
from acc3d.reconstruct.any_rig.features import compute_descriptors
from acc3d.reconstruct.any_rig.hull import compute_cell_coordinates
from acc3d.reconstruct.arrays import Mask, blur_image, compute_dot, compute_ramp, erode_image, sum_by_index
from acc3d.reconstruct.grid import VoxelGrid
from acc3d.reconstruct.laplacian import solve_laplacian_system
from acc3d.reconstruct.mesh import Mesh
from acc3d.reconstruct.posed_view import PosedView, compute_pixel_indices, sample_image

SEARCH_STEPS = (1.0, 0.5)  # in cells: the spacing of the candidate displacements in each iteration
CANDIDATE_OFFSETS = np.arange(-3, 4, dtype=np.float32)
AGGREGATION_COUNT = 8  # averaging passes of the matching costs over adjacent vertices
LOW_FREQUENCY_WEIGHT = 0.3  # of the colors' local mean, which view-dependent lighting changes
COST_SCALE = 0.03  # the descriptor distance at which the matching cost is 0.5
MATCH_WEIGHT = 3.0
PRIOR_WEIGHT = 0.01  # toward zero displacement. The smoothness weight of an edge is 1
SOLVER_ITERATION_COUNT = 25
NORMAL_SMOOTHING_COUNT = 6  # averaging passes of the vertex normals
SILHOUETTE_WEIGHT = 1.5
SMOOTHING_WEIGHT = 0.8  # the fraction of the mesh's roughness that an iteration removes where there are no normal maps


def refine_surface(mesh: Mesh, views: Sequence[PosedView], grid: VoxelGrid, occupancy: Mask, tolerance: float) -> Mesh:
    """Return the refined `mesh`, which is the surface of `occupancy` on `grid`.

    `tolerance` is the error of the silhouettes, in view widths.
    """
    resolution = grid.size
    start, end = mesh.half_edges
    start, end = start[start < end], end[start < end]
    averaging = (sparse.diags_array(1 / np.diff(mesh.adjacency.indptr)) @ mesh.adjacency).astype(np.float32)
    descriptors = [_compute_band_pass_descriptors(view, resolution) for view in views]
    points = mesh.vertices.astype(np.float32)
    for step in SEARCH_STEPS:
        vertex_normals = _compute_vertex_normals(points, mesh.faces)
        normals = vertex_normals
        for _ in range(NORMAL_SMOOTHING_COUNT):
            normals = averaging @ normals
        normals = normalize_vectors(normals)
        visibilities = np.stack([_compute_visibility(view, points, normals, resolution) for view in views])
        offsets = CANDIDATE_OFFSETS * np.float32(step / resolution)
        costs = _compute_matching_costs(views, descriptors, visibilities, points, normals, offsets)
        for _ in range(AGGREGATION_COUNT):
            costs = averaging @ costs
        matched_offsets, match_weights = _select_offsets(costs, offsets)
        contour_sums, contour_weights, hull_distances = _fit_silhouettes(views, points, normals, resolution, tolerance)
        target_normals = _blend_normals(views, visibilities, points, vertex_normals, normals)
        edge_normals = normalize_vectors(target_normals[start] + target_normals[end])
        displacements = solve_laplacian_system(
            start,
            end,
            np.ones(len(start)),
            -compute_dot(points[end] - points[start], edge_normals)[:, None],
            PRIOR_WEIGHT + match_weights + contour_weights,
            (match_weights * matched_offsets + contour_sums)[:, None],
            max_iterations=SOLVER_ITERATION_COUNT,
        )[:, 0]
        # A vertex moves less than halfway to the next surface, so that thin walls and narrow gaps do not invert.
        inward_limits = _measure_runs(occupancy, grid, points, -normals)
        outward_limits = np.minimum(_measure_runs(~occupancy, grid, points, normals), hull_distances + 2 * tolerance)
        displacements = np.clip(displacements, -inward_limits, np.maximum(outward_limits, 0)).astype(np.float32)
        points = points + averaging @ (averaging @ (displacements[:, None] * normals))
    return mesh.replace_vertices(points.astype(float))


def _compute_vertex_normals(points: Floats, faces: Indices) -> Floats:
    """Return area-weighted normals (N, 3), which cost less than the angle-weighted `Mesh.vertex_normals`."""
    area_vectors = Mesh(points, faces).area_vectors.repeat(3, axis=0)
    return normalize_vectors(sum_by_index(faces.ravel(), area_vectors, len(points))).astype(np.float32)


def _measure_runs(mask: Mask, grid: VoxelGrid, points: Floats, directions: Floats) -> Floats:
    """Return a third of the length (N,), up to 9 cells, for which rays from `points` stay in `mask`."""
    cells, steps = compute_cell_coordinates(grid, points) + 0.5, directions.T[[1, 2, 0]]
    is_in_mask, lengths = np.ones(len(points), bool), np.full(len(points), 0.5, np.float32)
    for distance in (1.5, 3, 4.5, 6, 7.5):
        indices = (cells + distance * steps).astype(np.intp)
        is_in_mask &= mask.take(np.ravel_multi_index(tuple(indices), mask.shape, "clip"))
        lengths += 1.7 * is_in_mask
    return lengths / (3 * grid.size)


def _compute_band_pass_descriptors(view: PosedView, resolution: int) -> Floats:
    """Return descriptors (S, S, C) at about two pixels per cell, with their low frequencies attenuated."""
    channels = compute_descriptors(view, min(2 * resolution, 512), 0.7)
    return np.dstack([channel - (1 - LOW_FREQUENCY_WEIGHT) * blur_image(channel, 5) for channel in channels])


def _compute_visibility(view: PosedView, points: Floats, normals: Floats, resolution: int) -> Floats:
    """Return weights (N,) in [0, 1] of how well `view` shows each of `points`, from a depth buffer of the points."""
    image_size = view.projection.compute_image_size(0.7 * resolution)
    coordinates, depths = view.projection.project_points(points)
    pixel_indices = compute_pixel_indices(coordinates, image_size)
    depth_buffer = np.full(image_size**2, -9, np.float32)
    np.maximum.at(depth_buffer, pixel_indices, depths)
    cosines = view.projection.compute_view_cosines(points, normals)
    occlusion_depths = (depth_buffer.take(pixel_indices) - depths) * resolution * np.maximum(cosines, 0.2)
    return compute_ramp(cosines, 0.1, 0.6) * (occlusion_depths < 2) * (np.abs(coordinates).max(axis=1) < 0.5)


def _compute_matching_costs(
    views: Sequence[PosedView],
    descriptors: Sequence[Floats],
    visibilities: Floats,
    points: Floats,
    normals: Floats,
    offsets: Floats,
) -> Floats:
    """Return the costs (N, K) of moving `points` by each of `offsets`. They are 0 unless two views show a point."""
    weight_sums = visibilities.sum(axis=0)
    support = weight_sums - visibilities.max(axis=0)
    sums = np.zeros((len(points), len(offsets), descriptors[0].shape[2]), np.float32)
    square_sums = np.zeros(sums.shape[:2], np.float32)
    for view, image, weights in zip(views, descriptors, visibilities, strict=True):
        indices = np.flatnonzero((weights > 0) & (support > 0))
        centers, _ = view.projection.project_points(points[indices])
        ends, _ = view.projection.project_points(points[indices] + offsets[-1] * normals[indices])
        coordinates = centers.T[..., None] + (ends - centers).T[..., None] * (offsets / offsets[-1])
        samples = sample_image(image, np.moveaxis(coordinates, 0, -1))
        weighted_samples = samples * weights[indices, None, None]
        sums[indices] += weighted_samples
        square_sums[indices] += compute_dot(weighted_samples, samples)
    pair_weights = np.maximum(weight_sums**2 - (visibilities**2).sum(axis=0), 1e-4)[:, None]
    pair_sums = 2 * (square_sums * weight_sums[:, None] - compute_dot(sums, sums))
    squared_distances = np.maximum(pair_sums, 0) / pair_weights
    distances = np.sqrt(squared_distances)
    return distances / (distances + COST_SCALE) * np.minimum(support, 1)[:, None]


def _select_offsets(costs: Floats, offsets: Floats) -> tuple[Floats, Floats]:
    """Return the soft minimum (N,) of `offsets` by `costs` (N, K), and a weight (N,) that grows with its contrast."""
    min_costs = costs.min(axis=1, keepdims=True)
    contrasts = costs.mean(axis=1, keepdims=True) - min_costs
    probabilities = np.exp((min_costs - costs) / (0.3 * contrasts + 1e-4))
    weights = MATCH_WEIGHT * (contrasts / (min_costs + 0.1)) ** 2
    return probabilities @ offsets / probabilities.sum(axis=1), weights[:, 0]


def _fit_silhouettes(
    views: Sequence[PosedView], points: Floats, normals: Floats, resolution: int, tolerance: float
) -> tuple[Floats, Floats, Floats]:
    """Return the weighted sums (N,) of displacements onto the silhouettes, their weights, and the hull distances."""
    sums, weight_sums = np.zeros((2, len(points)), np.float32)
    hull_distances = np.full(len(points), np.inf, np.float32)
    for view in views:
        image_size = view.projection.compute_image_size(0.7 * resolution)
        coordinates, _ = view.projection.project_points(points)
        pixel_indices = compute_pixel_indices(coordinates, image_size)
        is_covered = np.bincount(pixel_indices, minlength=image_size**2).reshape(image_size, -1) > 0
        distances = view.sample_silhouette(points)
        cosines = view.projection.compute_view_cosines(points, normals)
        is_contour = ~erode_image(is_covered, 1).take(pixel_indices) & (np.abs(cosines) < 0.15)
        weights = (is_contour | (distances < 0)) * compute_ramp(np.abs(distances) - 3 * tolerance, 2 / resolution, 0)
        weights *= SILHOUETTE_WEIGHT / (1 + tolerance * resolution) ** 2
        sums += weights * distances
        weight_sums += weights
        np.minimum(hull_distances, distances, out=hull_distances)
    return sums, weight_sums, hull_distances


def _blend_normals(
    views: Sequence[PosedView], visibilities: Floats, points: Floats, vertex_normals: Floats, smoothed_normals: Floats
) -> Floats:
    """Return target normals (N, 3): those of the normal maps that show a point, or else the mesh's own, smoothed."""
    sums = 0.05 * (vertex_normals + SMOOTHING_WEIGHT * (smoothed_normals - vertex_normals))
    for view, weights in zip(views, visibilities, strict=True):
        if view.normals is not None:
            sampled_normals = sample_image(view.normals, view.projection.project_points(points)[0])
            agreements = compute_ramp(compute_dot(sampled_normals, smoothed_normals), 0, 0.7)
            sums += sampled_normals * (weights * agreements)[:, None]
    return normalize_vectors(sums)
