"""Registration of inconsistent views: refine each camera's offset and scale, and repair outvoted silhouettes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from acc3d.errors import Acc3DError
from acc3d.meshes import Floats, Indices
from acc3d.reconstruct.any_rig.hull import SEARCH_RADIUS, create_grid, list_cell_centers, measure_hull
from acc3d.reconstruct.arrays import Mask, blur_image, dilate_image, resize_image
from acc3d.reconstruct.posed_view import PosedView, compute_pixel_indices

CONTOUR_SAMPLE_COUNT = 900  # over all views
COARSE_DEPTHS = np.linspace(-SEARCH_RADIUS, SEARCH_RADIUS, 57, dtype=np.float32)
FINE_DEPTH_OFFSETS = np.linspace(-1, 1, 13, dtype=np.float32) * (COARSE_DEPTHS[1] - COARSE_DEPTHS[0])
MAX_CONSISTENT_MISMATCH = 0.0004  # view widths: views with a lower mismatch were rendered, and need no registration
ROBUST_SCALES = (0.05, 0.05, 0.03, 0.03, 0.02, 0.01, 0.01, 0.01)  # of the Cauchy loss in each iteration, in view widths
PRIOR_WEIGHTS = np.array([1e-3, 1e-3, 3e-4])  # toward the nominal offsets and scale; a view's contour has weight 1
DAMPING = 2e-3
MAX_ADJUSTMENTS = np.array([0.15, 0.15, 0.2])  # of the offsets in view widths, and of the logarithm of the scale
MAX_MEDIAN_MISMATCH = 0.025  # view widths: a view whose contour rays miss by more shows another object
MIN_VOTING_VIEW_COUNT = 4
VOTING_RESOLUTION = 96  # cells per view width


def register_views(
    views: Sequence[PosedView], labels: Sequence[object], is_first_fixed: bool
) -> tuple[list[PosedView], float]:
    """Return `views` with refined cameras, and the remaining mismatch in view widths.

    The ray through any contour point of a consistent set touches all other silhouettes. The mismatch is the mean
    distance by which the rays miss, and Gauss-Newton iterations minimize it. `is_first_fixed` keeps the first camera.
    Raise `Acc3DError`, with its entry in `labels`, if a view cannot be registered.
    """
    contours = [_sample_contour(view, max(CONTOUR_SAMPLE_COUNT // len(views), 40)) for view in views]
    prior_hessian = _build_prior_hessian(views, is_first_fixed)
    parameters = np.zeros(3 * len(views))  # per view: the shift down and right, and the logarithm of the scale
    adjusted_views = list(views)
    if not any(map(len, contours)):  # the object fills every view
        return adjusted_views, 0
    residuals, jacobian = _linearize_residuals(adjusted_views, contours)
    for robust_scale in ROBUST_SCALES:
        if -residuals.mean() < MAX_CONSISTENT_MISMATCH:
            break
        weights = (residuals < 0) / (1 + (residuals / robust_scale) ** 2) * len(views) / len(residuals)
        hessian = jacobian.T @ (jacobian * weights[:, None]) + prior_hessian + DAMPING * np.eye(len(parameters))
        parameters -= np.linalg.solve(hessian, jacobian.T @ (weights * residuals) + prior_hessian @ parameters)
        parameters = parameters.reshape(-1, 3).clip(-MAX_ADJUSTMENTS, MAX_ADJUSTMENTS).ravel()
        adjusted_views = [
            replace(view, projection=view.projection.adjust_image(float(np.exp(log_scale)), np.array(shift)))
            for view, (*shift, log_scale) in zip(views, parameters.reshape(-1, 3), strict=True)
        ]
        residuals, jacobian = _linearize_residuals(adjusted_views, contours)
    view_residuals = np.split(residuals, np.cumsum([len(contour) for contour in contours[:-1]]))
    if max(-np.median(values) for values in view_residuals if len(values)) > MAX_MEDIAN_MISMATCH:
        raise Acc3DError(
            f"{labels[_find_outlier(views, contours)]} does not match the other views: their silhouettes contradict "
            "it. Check that all views show one object, and that --rig has their cameras"
        )
    return adjusted_views, float(np.minimum(-residuals, 0.03).mean())


def _find_outlier(views: Sequence[PosedView], contours: Sequence[Floats]) -> int:
    """Return the index of the view without which the others have the lowest mismatch."""
    contours = [contour[: 2 + 100 // len(views)] for contour in contours]
    subsets = [[other for other in range(len(views)) if other != index] for index in range(len(views))]
    residuals = [
        _linearize_residuals([views[index] for index in subset], [contours[index] for index in subset])[0]
        for subset in subsets
    ]
    return int(np.argmax([values.sum() for values in residuals]))


def _build_prior_hessian(views: Sequence[PosedView], is_first_fixed: bool) -> Floats:
    """Return the Hessian (3V, 3V) of a penalty on the parameters, which also fixes the object's position and size."""
    hessian = np.diag(np.tile(PRIOR_WEIGHTS, len(views)))
    # The parameters' derivatives by a translation and a scaling of the object.
    gauge: Any = np.zeros((len(views), 3, 4))
    gauge[:, :2, :3] = [view.projection.rotation[[1, 0]] * [[-1], [1]] / view.projection.width for view in views]
    gauge[:, 2, 3] = 1
    gauge = gauge.reshape(-1, 4)
    if is_first_fixed:  # only the translation along the first camera's axis remains free
        hessian[:3, :3] += 1e3 * np.eye(3)
        gauge = gauge[:, :3] @ views[0].projection.rotation[2][:, None]
    return hessian + gauge @ gauge.T


def _sample_contour(view: PosedView, sample_count: int) -> Floats:
    """Return the image coordinates (N, 2) of at most `sample_count` pixels just inside the silhouette's contour."""
    image_size = len(view.silhouette_sdf)
    pixels = np.argwhere((view.silhouette_sdf > 0) & (view.silhouette_sdf < 1 / image_size))
    pixels = pixels[np.random.default_rng(0).permutation(len(pixels))[:sample_count]]
    return ((pixels + 0.5) / image_size - 0.5).astype(np.float32)


def _linearize_residuals(views: Sequence[PosedView], contours: Sequence[Floats]) -> tuple[Floats, Floats]:
    """Return minus the distance (N,) by which each contour ray misses the other silhouettes, and its Jacobian."""
    owners = np.repeat(np.arange(len(views)), [len(contour) for contour in contours])
    origins, ray_ends = (
        np.concatenate(
            [view.projection.unproject_points(contour, depth) for view, contour in zip(views, contours, strict=True)]
        )
        for depth in np.float32([[0], [-1]])
    )
    ray_indices, points = np.arange(len(owners)), origins
    for depths in (COARSE_DEPTHS, FINE_DEPTH_OFFSETS):
        samples = points[:, None] + (origins - ray_ends)[:, None] * depths[:, None]
        distances = np.stack([view.sample_silhouette(samples.reshape(-1, 3)) for view in views])
        distances = distances.reshape(len(views), *samples.shape[:2])
        distances[owners, ray_indices] = 1
        # The mean breaks the tie along a ray that is parallel to another view's rays.
        best_indices = (distances.min(axis=0) + 0.01 * distances.mean(axis=0)).argmax(axis=1)
        points, distances = samples[ray_indices, best_indices], distances[:, ray_indices, best_indices]
    view_weights = np.exp((distances.min(axis=0) - distances) / 0.002)
    gradients = np.stack([_compute_gradients(view, points) for view in views])
    # At a ray's best point, the limiting views' slopes along the ray cancel. Reweight them so that they do.
    slopes = np.einsum("vnc,nc->vn", gradients, origins - ray_ends)
    corrections = (view_weights * slopes).sum(axis=0) / ((view_weights * slopes**2).sum(axis=0) + 0.01)
    view_weights *= np.maximum(1 - corrections * slopes, 0.01)
    gradients *= (view_weights / view_weights.sum(axis=0))[..., None]
    gradients[owners, ray_indices] = -gradients.sum(axis=0)  # moving a ray's own image moves the point the other way
    columns = []
    for view, view_gradients in zip(views, gradients, strict=True):
        right, up, _ = view.projection.rotation @ view_gradients.T
        x, y, depths = view.projection.rotation @ points.T
        widths = view.projection.compute_visible_widths(depths)
        columns += [-up * widths, right * widths, right * x + up * y]
    return np.minimum(distances.min(axis=0), 0), np.stack(columns, axis=1)


def _compute_gradients(view: PosedView, points: Floats) -> Floats:
    """Return the gradients (N, 3) of `view.sample_silhouette` at `points`, by central differences."""
    step = np.float32(0.004)
    stencil = points[:, None, None] + step * np.stack([np.eye(3), -np.eye(3)], axis=1, dtype=np.float32)
    distances = view.sample_silhouette(stencil.reshape(-1, 3)).reshape(-1, 3, 2)
    return (distances[..., 0] - distances[..., 1]) / (2 * step)


def dilate_silhouettes(views: Sequence[PosedView], distance: float) -> list[PosedView]:
    """Return `views` with each silhouette grown by `distance` view widths."""
    return [replace(view, silhouette_sdf=view.silhouette_sdf + np.float32(distance)) for view in views]


def repair_silhouettes(views: Sequence[PosedView]) -> list[PosedView]:
    """Return `views` with each part that only one silhouette lacks added to that silhouette.

    A voxel belongs to such a part if all other views contain it, and two of them have pixels there that the visual hull
    does not explain.
    """
    if len(views) < MIN_VOTING_VIEW_COUNT:
        return list(views)
    bounds, _ = measure_hull(dilate_silhouettes(views, 0.1))
    grid = create_grid(bounds, VOTING_RESOLUTION, 400_000)
    points = list_cell_centers(grid).reshape(-1, 3)
    veto_counts = np.zeros(len(points), np.int8)
    for view in views:
        veto_counts += view.sample_silhouette(points) < 0
        points, veto_counts = points[veto_counts < 2], veto_counts[veto_counts < 2]
    image_size = int(0.8 * grid.size)
    pixel_indices = [compute_pixel_indices(view.projection.project_points(points)[0], image_size) for view in views]

    def splat_points(indices: Indices) -> Mask:
        return np.bincount(indices, minlength=image_size**2).reshape(image_size, image_size) > 0

    vote_counts = np.zeros(len(points), np.int8)
    for view, indices in zip(views, pixel_indices, strict=True):
        is_explained = dilate_image(splat_points(indices[veto_counts == 0]), 1)
        vote_counts += (~is_explained & (resize_image(view.silhouette_sdf, image_size) > 0)).take(indices)
    repaired_views = []
    for view, indices in zip(views, pixel_indices, strict=True):
        coverage = blur_image(dilate_image(splat_points(indices[vote_counts >= 2]), 1).astype(np.float32), 1)
        coverage = resize_image(coverage, len(view.silhouette_sdf))
        part_sdf = np.where(coverage > 0.05, (coverage - 0.4) * 4 / image_size, -1)
        repaired_views.append(replace(view, silhouette_sdf=np.maximum(view.silhouette_sdf, part_sdf)))
    return repaired_views
