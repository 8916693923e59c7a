"""The alignment residuals of surface patches.

A patch must have the same features in every view, lie on the contour of a view that sees it edge-on, and join its
neighbors along the slope that the normals give. The last constrains the distortions that all views share, which no
comparison between views can detect. Each patch has a depth offset, which is eliminated from the equations.
"""

from typing import Any

import numpy as np
from scipy import sparse

from acc3d.cameras import project_to_pixels
from acc3d.meshes import Floats, Indices
from acc3d.reconstruct.arrays import compute_dot, compute_norm, compute_ramp, sample_bilinear, sum_by_index
from acc3d.reconstruct.contours import sample_with_gradient
from acc3d.reconstruct.maps import (
    NEIGHBOR_VIEWS,
    NONPARALLEL_VIEWS,
    ROTATIONS,
    VIEW_DIRECTIONS,
    ViewMaps,
)
from acc3d.reconstruct.parallel import map_in_threads
from acc3d.reconstruct.stereo import DepthMaps, unproject_pixels
from acc3d.reconstruct.warps import (
    PARAMETERS_PER_VIEW,
    NormalEquations,
    compute_warp_basis,
    compute_warp_jacobian,
    get_parameter_indices,
)

PATCH_SIZE = 0.075  # side length, in view widths
COLOR_WEIGHT = 1.5  # relative to the normal, in the features
# The errors of neighboring samples are correlated, so each has less weight than an independent measurement.
PIXEL_WEIGHT, CONTOUR_WEIGHT, SLOPE_WEIGHT = 0.2, 0.03, 1
MIN_COSINE = 0.25  # between a matched normal and the direction of either camera
MIN_DISTANCE = 0.3  # in pixels, from a matched point to the silhouette contour
SLOPE_NOISE = 0.15  # radians, per unit of `DepthMaps.normal_error`
DEPTH_PRIOR_STD = 0.03  # of a patch's depth offset, in view widths


def add_patch_terms(equations: NormalEquations, maps: ViewMaps, depth_maps: DepthMaps) -> None:
    """Add the residuals of the patches of all views. `maps` and `depth_maps` must have one size."""
    features = maps.compute_features(COLOR_WEIGHT)
    for view_equations in map_in_threads(
        lambda index: _build_view_equations(maps, features, depth_maps, index), range(6)
    ):
        equations.matrix += view_equations.matrix
        equations.gradient += view_equations.gradient


def _build_view_equations(maps: ViewMaps, features: Floats, depth_maps: DepthMaps, view_index: int) -> NormalEquations:
    parameter_count = 6 * PARAMETERS_PER_VIEW
    patch_size = max(4, round(PATCH_SIZE * maps.size))
    rows, columns = np.nonzero(maps.silhouette_sdfs[view_index] > MIN_DISTANCE / maps.size)
    if not len(rows):
        return NormalEquations(np.zeros((parameter_count, parameter_count)), np.zeros(parameter_count))
    patch_indices = _segment_patches(depth_maps.depth[view_index], rows, columns, patch_size)
    patch_count = patch_indices.max() + 1
    variable_count = parameter_count + patch_count
    equations = NormalEquations(np.zeros((variable_count, variable_count)), np.zeros(variable_count))
    depth_indices = np.arange(parameter_count, variable_count)
    equations.matrix[depth_indices, depth_indices] = DEPTH_PRIOR_STD**-2

    points = unproject_pixels(depth_maps.depth[view_index], view_index, rows, columns)
    centers = sum_by_index(patch_indices, points, patch_count) / np.bincount(patch_indices)[:, None]
    basis = compute_warp_basis(centers @ ROTATIONS[view_index].T)
    confidence = depth_maps.confidence[view_index, rows, columns] * np.float32(PIXEL_WEIGHT * 128 / maps.size)
    reference_features = features[view_index, rows, columns]
    for other_view in NONPARALLEL_VIEWS[view_index]:
        point_indices, terms = _compute_point_terms(
            maps, features, depth_maps, other_view, view_index, points, reference_features
        )
        entries = (confidence[point_indices], patch_indices[point_indices], np.arange(len(terms) + 1))
        patch_sums = sparse.csc_array(entries, shape=(patch_count, len(terms))) @ terms.reshape(-1, 30)
        _add_match_terms(equations, patch_sums.reshape(-1, 5, 6).astype(float), view_index, other_view, centers, basis)

    patch_image = np.full((maps.size, maps.size), -1)
    patch_image[rows, columns] = patch_indices
    _add_slope_terms(equations, depth_maps, view_index, patch_image, patch_size, basis)

    # The Schur complement of the depth offsets.
    parameters, depths = np.s_[:parameter_count], np.s_[parameter_count:]
    depth_block = equations.matrix[depths, depths]
    factor = np.linalg.cholesky(depth_block)
    inverse_factor = np.linalg.inv(factor)
    coupling = inverse_factor @ equations.matrix[depths, parameters]
    gradient = equations.gradient[parameters] - coupling.T @ (inverse_factor @ equations.gradient[depths])
    return NormalEquations(equations.matrix[parameters, parameters] - coupling.T @ coupling, gradient)


def _segment_patches(depth: Floats, rows: Indices, columns: Indices, patch_size: int) -> Indices:
    """Return the patch index of each pixel. A patch is a square of `patch_size` pixels within one layer of `depth`."""
    image_size = len(depth)
    depth_layers = (depth[rows, columns] * image_size / (2 * patch_size) + image_size).astype(np.intp)
    patch_keys = (rows // patch_size * image_size + columns // patch_size) * 2 * image_size + depth_layers
    return np.unique(patch_keys, return_inverse=True)[1]


def _add_match_terms(
    equations: NormalEquations, patch_sums: Floats, view_index: int, other_view: int, centers: Floats, basis: Floats
) -> None:
    """Add `patch_sums` (N, 5, 6), the sums of the point terms, in the parameters of two views and the depth offsets."""
    shift_per_x, _, shift_per_depth = ROTATIONS[view_index] @ ROTATIONS[other_view, 0]
    patch_indices = np.flatnonzero(patch_sums.any(axis=(1, 2)))
    information, gradient = patch_sums[patch_indices, :, :5], patch_sums[patch_indices, :, 5]
    other_basis = compute_warp_basis(centers[patch_indices] @ ROTATIONS[other_view].T)
    view_jacobians = np.zeros((len(patch_indices), 5, 2, PARAMETERS_PER_VIEW))
    for axis, (direction, scale) in enumerate(zip(np.eye(2), (shift_per_x, 1), strict=True)):
        view_jacobians[:, axis, 0] = compute_warp_jacobian(basis[patch_indices], -scale * direction)
        view_jacobians[:, axis, 1] = compute_warp_jacobian(other_basis, direction)
    view_jacobians[:, 2:, 0, -3:], view_jacobians[:, 2:, 1, -3:] = -np.eye(3), np.eye(3)
    indices = get_parameter_indices(view_index, other_view)
    jacobian = view_jacobians.reshape(-1, len(indices))
    weighted_jacobian = information @ jacobian.reshape(-1, 5, len(indices))
    equations.add_block(indices, jacobian.T @ weighted_jacobian.reshape(jacobian.shape), jacobian.T @ gradient.ravel())
    depth_indices = 6 * PARAMETERS_PER_VIEW + patch_indices
    equations.matrix[np.ix_(depth_indices, indices)] += shift_per_depth * weighted_jacobian[:, 0]
    equations.matrix[depth_indices, depth_indices] += shift_per_depth**2 * information[:, 0, 0]
    equations.gradient[depth_indices] += shift_per_depth * gradient[:, 0]


def _add_slope_terms(
    equations: NormalEquations,
    depth_maps: DepthMaps,
    view_index: int,
    patch_image: Indices,
    patch_size: int,
    basis: Floats,
) -> None:
    """Constrain the chords between adjacent patches to be perpendicular to the normals along them."""
    image_size, rotation = len(patch_image), ROTATIONS[view_index]
    rows, columns = np.nonzero(patch_image >= 0)
    stride = patch_size // 2
    is_start = (rows % stride == 0) & (columns % stride == 0)
    steps = np.arange(patch_size + 1)[:, None] * np.eye(2, dtype=np.intp)[:, None]  # (direction, step, axis)
    starts = np.stack([rows[is_start], columns[is_start]], axis=-1)[:, None, None]
    chord_pixels: Any = np.minimum(starts + steps, image_size - 1).reshape(-1, patch_size + 1, 2)
    rows, columns = chord_pixels.transpose(2, 1, 0)
    patch_indices = patch_image[rows, columns]  # (step, chord)
    is_inside = (patch_indices >= 0).all(axis=0) & (patch_indices[0] != patch_indices[-1])
    rows, columns, (first_patches, last_patches) = (
        rows[:, is_inside],
        columns[:, is_inside],
        patch_indices[[0, -1]][:, is_inside],
    )

    points = unproject_pixels(depth_maps.depth[view_index], view_index, rows, columns)
    normals = depth_maps.normals[view_index, rows, columns]
    step_residuals = compute_dot(np.diff(points, axis=0), (normals[1:] + normals[:-1]) / 2)
    residuals, mean_normals = step_residuals.sum(axis=0), normals.mean(axis=0) @ rotation.T
    # A crease, an occlusion or a grazing angle makes the integral unreliable.
    roughness = (compute_norm(np.diff(normals, axis=0)) ** 2).sum(axis=0) * (0.3 / image_size) ** 2
    noise = SLOPE_NOISE * depth_maps.normal_error * patch_size / image_size
    variances = noise**2 + roughness + (step_residuals**2).sum(axis=0) + residuals**2
    weights = SLOPE_WEIGHT * compute_ramp((normals @ rotation[2]).min(axis=0), 0.15, 0.5) / variances

    view_jacobian = compute_warp_jacobian(basis[first_patches] - basis[last_patches], mean_normals)
    view_jacobian[:, -3:] = points[0] - points[-1]
    depth_jacobian, chord_indices = np.zeros((len(residuals), len(basis))), np.arange(len(residuals))
    depth_jacobian[chord_indices, first_patches] = -mean_normals[:, 2]
    depth_jacobian[chord_indices, last_patches] = mean_normals[:, 2]
    indices = np.r_[get_parameter_indices(view_index), 6 * PARAMETERS_PER_VIEW + np.arange(len(basis))]
    equations.add_residuals(indices, np.hstack([view_jacobian, depth_jacobian]), residuals, weights)


def _compute_point_terms(
    maps: ViewMaps,
    features: Floats,
    depth_maps: DepthMaps,
    other_view: int,
    view_index: int,
    points: Floats,
    reference_features: Floats,
) -> tuple[Indices, Floats]:
    """Return the indices of the `points` that constrain `other_view`, and the matrix [JᵀJ | Jᵀr] (5, 6) of each.

    The five variables are the point's (x, y) shift in `other_view` and the difference of the two normal biases.
    """
    image_size = maps.size
    camera_points = points @ ROTATIONS[other_view].T
    pixel_coordinates = project_to_pixels(camera_points, image_size)
    normals = reference_features[:, :3]
    view_cosines = normals @ VIEW_DIRECTIONS[other_view]
    signed_distances = sample_bilinear(maps.silhouette_sdfs[other_view], pixel_coordinates) * image_size
    surface_depths = sample_bilinear(depth_maps.depth[other_view], pixel_coordinates)
    occlusion_depths = (surface_depths - camera_points[:, 2]) * image_size * view_cosines
    is_neighbor = other_view in NEIGHBOR_VIEWS[view_index]
    visible_indices = np.flatnonzero(
        (view_cosines > MIN_COSINE)
        & (normals @ VIEW_DIRECTIONS[view_index] > MIN_COSINE)
        & (signed_distances > MIN_DISTANCE)
        & (occlusion_depths < 3)
        & is_neighbor
    )
    other_features, gradients = sample_with_gradient(features[other_view], camera_points[visible_indices])
    feature_residuals = other_features - reference_features[visible_indices]
    feature_rows = np.zeros((len(visible_indices), 6, 6), np.float32)
    feature_rows[..., :2], feature_rows[..., 5] = gradients, feature_residuals
    outer_products = normals[visible_indices, :, None] * normals[visible_indices, None]
    feature_rows[:, :3, 2:5] = outer_products - np.eye(3, dtype=np.float32)
    squared_errors = compute_dot(feature_residuals, feature_residuals)
    variances = 0.05**2 + squared_errors + (0.3 / image_size) ** 2 * (gradients**2).sum((1, 2))
    feature_rows /= np.sqrt(variances)[:, None, None]

    # A point at a grazing angle must lie on the silhouette contour.
    contour_indices = np.flatnonzero((np.abs(view_cosines) < 0.15) & (signed_distances < 2))
    residuals, gradients = sample_with_gradient(maps.silhouette_sdfs[other_view], camera_points[contour_indices])
    projected_normals = normals[contour_indices] @ ROTATIONS[other_view, :2].T
    parallel_weights = compute_ramp(-compute_dot(gradients, projected_normals), 0.7, 0.95)
    contour_rows = np.zeros((len(contour_indices), 1, 6), np.float32)
    contour_rows[:, 0, :2], contour_rows[:, 0, 5] = gradients, residuals
    contour_rows *= np.sqrt(CONTOUR_WEIGHT * parallel_weights / ((0.5 / image_size) ** 2 + residuals**2))[:, None, None]
    terms = [block[..., :5].swapaxes(1, 2) @ block for block in (feature_rows, contour_rows)]
    return (np.r_[visible_indices, contour_indices], np.concatenate(terms))
