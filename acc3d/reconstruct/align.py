"""Correct the small, smooth misregistration between generated views.

The warps and normal biases of all views are estimated jointly by Gauss-Newton steps, as in bundle adjustment. Opposite
silhouettes must be mirror images, and all must have the same top and bottom. `patch_terms.py` has the other residuals.
"""

from collections.abc import Sequence

import numpy as np

from acc3d.meshes import Floats, normalize_vectors
from acc3d.reconstruct.arrays import compute_dot, compute_ramp
from acc3d.reconstruct.contours import sample_contour, sample_with_gradient
from acc3d.reconstruct.maps import OPPOSITE_VIEW_PAIRS, OPPOSITE_VIEWS, ViewMaps
from acc3d.reconstruct.patch_terms import add_patch_terms
from acc3d.reconstruct.stereo import estimate_depths
from acc3d.reconstruct.warps import (
    PARAMETERS_PER_VIEW,
    NormalEquations,
    apply_alignment,
    compute_prior_precision,
    compute_warp_basis,
    compute_warp_jacobian,
    evaluate_warp,
    get_parameter_indices,
    unwarp_points,
)

MIRROR_X = np.array([-1, 1])
# The errors of neighboring samples are correlated, so each has less weight than an independent measurement.
SILHOUETTE_WEIGHT, EXTREMUM_WEIGHT = 0.2, 2.0
WARP_STD_PER_MISMATCH, MIN_WARP_STD, MAX_WARP_STD = 0.55, 0.001, 0.003  # the prior of a warp, in view widths
FEATURE_NOISE = 0.12  # for matching views that are not yet registered
RELAXATION = 1.3  # of a step with patch terms, whose robust weights make it too short


def optimize_alignment(maps: ViewMaps, image_sizes: list[int]) -> ViewMaps:
    """Return the registered `maps`. Patches are matched once at each of `image_sizes`. An input image is not warped."""
    warp_std = float(np.clip(WARP_STD_PER_MISMATCH * maps.silhouette_mismatch, MIN_WARP_STD, MAX_WARP_STD))
    precision = compute_prior_precision(warp_std, is_front_fixed=maps.has_input_image)
    parameters = np.zeros_like(precision)
    contours = [sample_contour(silhouette_sdf) for silhouette_sdf in maps.silhouette_sdfs]
    pyramid, level_maps = {}, maps
    for image_size in sorted(set(image_sizes), reverse=True):
        pyramid[image_size] = level_maps = level_maps.resample_maps(image_size)
    silhouette_steps = [(tolerance, 0) for tolerance in (0.03, 0.012, 0.005)]
    for tolerance, image_size in [*silhouette_steps, *((0.002, image_size) for image_size in image_sizes)]:
        equations = NormalEquations(np.diag(precision.ravel()), (precision * parameters).ravel())
        _add_silhouette_terms(equations, maps, contours, parameters, tolerance)
        if image_size:
            level_maps = apply_alignment(pyramid[image_size], parameters)
            add_patch_terms(equations, level_maps, estimate_depths(level_maps, FEATURE_NOISE))
        step = np.linalg.solve(equations.matrix, equations.gradient).reshape(parameters.shape)
        parameters -= RELAXATION * step if image_size else step
    return apply_alignment(maps, parameters)


def _add_silhouette_terms(
    equations: NormalEquations,
    maps: ViewMaps,
    contours: list[tuple[Floats, Floats]],
    parameters: Floats,
    tolerance: float,
) -> None:
    contour_points = [unwarp_points(row, points) for row, (points, _) in zip(parameters, contours, strict=True)]
    for a, b in OPPOSITE_VIEWS.items():
        mirrored_points = contour_points[a] * MIRROR_X
        sample_points = mirrored_points + evaluate_warp(parameters[b], mirrored_points)
        residuals, gradients = sample_with_gradient(maps.silhouette_sdfs[b], sample_points)
        own_jacobian = compute_warp_jacobian(compute_warp_basis(contour_points[a]), -gradients * MIRROR_X)
        jacobian = np.hstack([own_jacobian, compute_warp_jacobian(compute_warp_basis(mirrored_points), gradients)])
        parallel_weights = compute_ramp(compute_dot(gradients * MIRROR_X, contours[a][1]), 0, 0.8)
        weights = SILHOUETTE_WEIGHT * parallel_weights / (tolerance**2 + residuals**2)
        equations.add_residuals(get_parameter_indices(a, b), jacobian, residuals, weights)
    _add_extremum_terms(equations, contour_points, tolerance, box_tolerance=1.5 * maps.silhouette_mismatch)


def _add_extremum_terms(
    equations: NormalEquations, contour_points: Sequence[Floats], tolerance: float, box_tolerance: float
) -> None:
    """Constrain all views to the same top and bottom.

    Era3D's training objects have a centered bounding box with a diagonal of 1. A box whose center or diagonal is within
    `box_tolerance` of that is constrained to it.
    """
    indices = get_parameter_indices(*range(6))
    extrema = np.zeros((2, 2, 6, 1 + len(indices)))  # (x or y, minimum or maximum, view, value and Jacobian)
    for view_index, points in enumerate(contour_points):
        extreme_points = points[np.stack([points.argmin(axis=0), points.argmax(axis=0)], axis=1).ravel()]
        directions = np.eye(2).repeat(2, axis=0)
        jacobian = compute_warp_jacobian(compute_warp_basis(extreme_points), -directions)
        view_extrema = extrema[:, :, view_index]
        view_extrema[..., 0] = compute_dot(extreme_points, directions).reshape(2, 2)
        view_extrema[..., 1 + get_parameter_indices(view_index)] = jacobian.reshape(2, 2, PARAMETERS_PER_VIEW)
    centered_heights = extrema[1] - extrema[1].mean(axis=1, keepdims=True)
    height_errors = centered_heights.reshape(-1, centered_heights.shape[-1])
    weights = EXTREMUM_WEIGHT / (tolerance**2 + height_errors[:, 0] ** 2)
    equations.add_residuals(indices, height_errors[:, 1:], height_errors[:, 0], weights)

    (x_centers, y_centers), (widths, heights) = extrema.mean(axis=1), extrema[:, 1] - extrema[:, 0]
    sides = np.array([heights.mean(axis=0), *((widths[a] + widths[b]) / 2 for a, b in OPPOSITE_VIEW_PAIRS)])
    diagonal_error = normalize_vectors(sides[:, 0]) @ sides
    diagonal_error[0] -= 1
    center_errors = [y_centers.mean(axis=0), *((x_centers[a] - x_centers[b]) / 2 for a, b in OPPOSITE_VIEW_PAIRS)]
    box_errors = np.array([*center_errors, diagonal_error / 2])
    box_weights = compute_ramp(np.abs(box_errors[:, 0]), 2 * box_tolerance, box_tolerance) / 0.0005**2
    equations.add_residuals(indices, box_errors[:, 1:], box_errors[:, 0], box_weights)
