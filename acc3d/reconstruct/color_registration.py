"""Registration of a color view to the silhouette of its normal map. A model generates the two as separate images."""

import cv2
import numpy as np
from numpy.typing import NDArray

from acc3d.meshes import Floats
from acc3d.reconstruct.arrays import Mask, compute_dot, compute_ramp, fill_holes
from acc3d.reconstruct.contours import compute_silhouette_sdf, sample_contour, sample_with_gradient
from acc3d.reconstruct.warps import (
    BASIS_SIZE,
    compute_prior_precision,
    compute_warp_basis,
    compute_warp_jacobian,
    compute_warped_grid,
    unwarp_points,
)

REGISTRATION_SIZE = 256  # in pixels
TOLERANCES = (0.03, 0.015, 0.008, 0.004, 0.003)  # of each iteration, in view widths
CONTOUR_WEIGHT = 0.5
WARP_STD, SHIFT_STD = 0.004, 0.02  # in view widths


def register_color_view(color: NDArray[np.uint8], foreground_mask: Mask, mask: Mask) -> NDArray[np.uint8]:
    """Return the RGBA `color` (S, S, 4), warped so that the contour of its `foreground_mask` lies on that of `mask`.

    `foreground_mask` lacks the parts that have the background's color, so a contour point far inside `mask` is ignored.
    """
    foreground_sdf, silhouette_sdf = (
        compute_silhouette_sdf(pixels * np.uint8(255), min(len(mask), REGISTRATION_SIZE))
        for pixels in (foreground_mask | fill_holes(foreground_mask) & mask, mask)
    )
    if foreground_sdf.max() <= 0:
        return color
    grid = compute_warped_grid(_fit_contour(*sample_contour(foreground_sdf), silhouette_sdf), len(color))
    return np.asarray(cv2.remap(color, *grid, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE), np.uint8)


def _fit_contour(contour_points: Floats, contour_normals: Floats, silhouette_sdf: Floats) -> Floats:
    """Return the warp parameters that move `contour_points` onto the zero level of `silhouette_sdf`."""
    precision = compute_prior_precision(WARP_STD, is_front_fixed=False)[0]
    precision[[0, BASIS_SIZE]] = SHIFT_STD**-2
    parameters = np.zeros_like(precision)
    for tolerance in TOLERANCES:
        points = unwarp_points(parameters, contour_points)
        distances, gradients = sample_with_gradient(silhouette_sdf, points)
        inside_weights = compute_ramp(compute_dot(gradients, contour_normals), 0.5, 0.9)
        inside_weights *= compute_ramp(distances, 2 * tolerance, tolerance / 2)
        weights = CONTOUR_WEIGHT * np.where(distances < 0, 1, inside_weights) / (tolerance**2 + distances**2)
        jacobian = compute_warp_jacobian(compute_warp_basis(points), -gradients)
        matrix = np.diag(precision) + jacobian.T * weights @ jacobian
        parameters -= np.linalg.solve(matrix, precision * parameters + jacobian.T @ (weights * distances))
    return parameters.astype(np.float32)
