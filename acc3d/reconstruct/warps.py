"""The alignment parameters of a view: a smooth warp of its image plane, and a constant bias of its normals."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from acc3d.cameras import compute_pixel_centers
from acc3d.meshes import Floats, Indices, normalize_vectors
from acc3d.reconstruct.maps import ViewMaps
from acc3d.reconstruct.parallel import map_in_threads

FREQUENCY_COUNT = 5  # per axis: each component of a warp is a sum of products of two cosines
BASIS_SIZE = FREQUENCY_COUNT**2
PARAMETERS_PER_VIEW = 2 * BASIS_SIZE + 3  # the x coefficients, the y coefficients and the normal bias
WARP_CUTOFF = 3.3  # the frequency, in half cycles per view width, at which the prior of a warp is halved
NORMAL_BIAS_PRIOR_STD = 0.06  # of each component of the normal bias


@dataclass
class NormalEquations:
    """The normal equations of a weighted least-squares problem."""

    matrix: Floats
    gradient: Floats

    def add_residuals(self, indices: Indices, jacobian: Floats, residuals: Floats, weights: Floats) -> None:
        """Accumulate `residuals` (N,) with `weights` (N,), and their `jacobian` (N, K) in the variables `indices`."""
        weighted_transpose = jacobian.T * weights
        self.add_block(indices, weighted_transpose @ jacobian, weighted_transpose @ residuals)

    def add_block(self, indices: Indices, matrix: Floats, gradient: Floats) -> None:
        self.matrix[np.ix_(indices, indices)] += matrix
        self.gradient[indices] += gradient


def get_parameter_indices(*view_indices: int) -> Indices:
    """Return the indices of the parameters of `view_indices` among those of all six views."""
    return (np.array(view_indices)[:, None] * PARAMETERS_PER_VIEW + np.arange(PARAMETERS_PER_VIEW)).ravel()


def compute_prior_precision(warp_std: float, is_front_fixed: bool) -> Floats:
    """Return the inverse prior variance (6, P). `warp_std` is that of a low-frequency coefficient, in view widths."""
    amplitudes = 1 / (1 + (np.arange(FREQUENCY_COUNT) / WARP_CUTOFF) ** 8)
    coefficient_std = warp_std * np.outer(amplitudes, amplitudes).ravel()
    prior_std = np.tile(np.r_[np.tile(coefficient_std, 2), [NORMAL_BIAS_PRIOR_STD] * 3], (6, 1))
    if is_front_fixed:
        prior_std[0, :-3] = 1e-6
    return prior_std**-2


def compute_warp_basis(points: Floats) -> Floats:
    """Return the basis values (N, BASIS_SIZE) at camera-frame `points`."""
    y_basis, x_basis = _compute_cosine_basis(points[:, 1]), _compute_cosine_basis(points[:, 0])
    return (y_basis[:, :, None] * x_basis[:, None]).reshape(-1, BASIS_SIZE)


def evaluate_warp(view_parameters: Floats, points: Floats) -> Floats:
    """Return the displacements (N, 2) at camera-frame `points`."""
    return compute_warp_basis(points) @ view_parameters[:-3].reshape(2, BASIS_SIZE).T


def unwarp_points(view_parameters: Floats, warped_points: Floats) -> Floats:
    """Return the points (N, 2) that the warp moves to `warped_points`, by two fixed-point iterations."""
    first_estimate = warped_points - evaluate_warp(view_parameters, warped_points)
    return warped_points - evaluate_warp(view_parameters, first_estimate)


def compute_warp_jacobian(basis: Floats, directions: Floats) -> Floats:
    """Return the Jacobian (N, PARAMETERS_PER_VIEW) of a warp projected on `directions` (N, 2) or (2,)."""
    return np.hstack([basis * directions[..., :1], basis * directions[..., 1:2], np.zeros((len(basis), 3))])


def apply_alignment(maps: ViewMaps, parameters: Floats) -> ViewMaps:
    """Return `maps` resampled at `point + warp(point)` and without the normal bias, for `parameters` (6, P)."""

    def align_view(view_index: int) -> list[Floats]:
        view_parameters = parameters[view_index].astype(np.float32)
        images = [maps.silhouette_sdfs[view_index], maps.normals[view_index], maps.colors[view_index]]
        grids = {size: compute_warped_grid(view_parameters, size) for size in set(map(len, images))}
        silhouette_sdf, normals, colors = (
            cv2.remap(image, *grids[len(image)], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE) for image in images
        )
        # To first order, this inverts adding the bias and normalizing.
        normal_bias = view_parameters[-3:]
        bias_matrix = np.column_stack([np.eye(3), -normal_bias])
        unbiased_normals = cv2.transform(normals * (1 + normals @ normal_bias)[..., None], bias_matrix)
        return [silhouette_sdf, normalize_vectors(unbiased_normals), colors]

    return replace(maps, is_warped=True).replace_views(map_in_threads(align_view, range(6)))


def _compute_cosine_basis(coordinates: Floats) -> Floats:
    phases = np.pi * (coordinates[:, None] + 0.5) * np.arange(FREQUENCY_COUNT)
    return np.cos(phases, dtype=np.float32)


def compute_warped_grid(view_parameters: Floats, image_size: int) -> tuple[Floats, Floats]:
    """Return the source column and the source row (image_size, image_size) of each pixel."""
    centers, indices = compute_pixel_centers(image_size), np.arange(image_size, dtype=np.float32)
    coefficients = view_parameters[:-3].reshape(2, FREQUENCY_COUNT, FREQUENCY_COUNT) * image_size
    dx, dy = _compute_cosine_basis(-centers) @ coefficients @ _compute_cosine_basis(centers).T
    return indices + dx, indices[:, None] - dy
