"""Detect swapped views and flipped normal axes.

Generated views are noisy, so there is no threshold on absolute error. An error is reported only if reverting it reduces
the cost by a clear margin.
"""

from collections.abc import Sequence
from itertools import permutations
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from acc3d.cameras import VIEWS, decode_normals
from acc3d.errors import Acc3DError
from acc3d.meshes import Floats, normalize_vectors
from acc3d.normal_statistics import compute_flip_score, count_contour_votes, count_integrability_votes
from acc3d.reconstruct.arrays import Mask, compute_ramp, dilate_image, fill_nearest
from acc3d.reconstruct.background import find_non_background, remove_fringe
from acc3d.reconstruct.maps import OPPOSITE_VIEW_PAIRS, ROTATIONS, VIEW_DIRECTIONS
from acc3d.views import Views

VIEW_PERMUTATIONS = np.array(list(permutations(range(len(VIEWS)))))  # image index per camera; row 0 is the identity
ANALYSIS_SIZE = 128  # views are subsampled to between one and two times this side length
# A permutation must reduce the cost, per moved image, by a constant plus a multiple of the mean residual cost.
NORMAL_ORDER_MARGIN, COLOR_ORDER_MARGIN = (0.004, 0.6), (0.012, 1.0)
NOISE_PIXEL_COUNT = 8  # minimum cost reduction in pixels, since a thin object has few
MIRROR_WEIGHT = 0.3  # of 1 - IoU between opposite silhouettes
# Thresholds on the sum of two `against` scores, each from -1 (the convention holds) to 1 (the axis is flipped).
MAX_FLIP_SCORE, MAX_VIEW_FLIP_SCORE = 0.4, 0.7


def check_conventions(views: Views, paths: Sequence[Path]) -> None:
    """Raise `Acc3DError` naming the `paths` of views that are swapped, or whose normals have a flipped axis."""
    stride = max(1, views.size // ANALYSIS_SIZE)
    normal_maps, colors = views.get_normals()[:, ::stride, ::stride], views.colors[:, ::stride, ::stride]
    masks = normal_maps[..., 3] > 127
    if not masks.any(axis=(1, 2)).all():
        return
    normals = _decode_interior_normals(normal_maps, masks)
    normal_paths, color_paths = paths[: len(VIEWS)], paths[len(VIEWS) :]
    _check_domains(normals, _decode_interior_normals(colors, masks), masks, paths)
    _check_facing(normals, masks, normal_paths)
    _check_order(_compute_normal_order_costs(normals, masks), NORMAL_ORDER_MARGIN, masks, normal_paths)
    _check_order(_compute_color_order_costs(colors, masks), COLOR_ORDER_MARGIN, masks, color_paths)
    _check_axes(_rotate_to_camera_frames(normals), masks.astype(np.float32), normal_paths)


def _decode_interior_normals(images: NDArray[np.uint8], masks: Mask) -> Floats:
    """Return unit normals (6, S, S, 3), with edge pixels replaced by the nearest pixel not blended with background."""
    interiors = [
        fill_nearest(image[..., :3], remove_fringe(mask, 1)) for image, mask in zip(images, masks, strict=True)
    ]
    return normalize_vectors(decode_normals(np.stack(interiors)))


def _rotate_to_camera_frames(normals: Floats) -> Floats:
    return normals @ ROTATIONS.transpose(0, 2, 1)[:, None]


def _check_domains(normals: Floats, colors_as_normals: Floats, masks: Mask, paths: Sequence[Path]) -> None:
    """Raise if a color view points outward along its contour, as a normal map does, and its normal map does not."""
    normal_scores, color_scores = (
        compute_flip_score(count_contour_votes(_rotate_to_camera_frames(vectors), masks.astype(np.float32)).sum(axis=0))
        for vectors in (normals, colors_as_normals)
    )
    for view_index in np.flatnonzero((color_scores < -0.5) & (normal_scores > color_scores + 0.4)).tolist():
        color_path = paths[len(VIEWS) + view_index]
        raise Acc3DError(f"{paths[view_index]} and {color_path.name} are swapped: the color view holds the normal map")


def _check_facing(normals: Floats, masks: Mask, paths: Sequence[Path]) -> None:
    for path, normal_map, mask, direction in zip(paths, normals, masks, VIEW_DIRECTIONS, strict=True):
        if (normal_map[mask] @ direction < -0.3).mean() > 0.6:
            raise Acc3DError(
                f"{path} faces away from its camera: views are swapped or out of order, the red or blue channel is "
                "flipped, or the normals are not in the front camera's frame"
            )


def _compute_normal_order_costs(normals: Floats, masks: Mask) -> Floats:
    """Return the cost of each permutation: normals must face their camera, and opposite silhouettes must mirror."""
    cosines = [normal_map[mask] @ VIEW_DIRECTIONS.T for normal_map, mask in zip(normals, masks, strict=True)]
    back_facing = np.array([compute_ramp(values, 0.2, -0.2).mean(axis=0) for values in cosines])  # (image, camera)
    mirrored = masks[None, :, :, ::-1]
    mirror_errors = (masks[:, None] ^ mirrored).sum(axis=(2, 3)) / (masks[:, None] | mirrored).sum(axis=(2, 3))
    mirror_costs = sum(mirror_errors[VIEW_PERMUTATIONS[:, a], VIEW_PERMUTATIONS[:, b]] for a, b in OPPOSITE_VIEW_PAIRS)
    return back_facing[VIEW_PERMUTATIONS, VIEW_PERMUTATIONS[0]].sum(axis=1) + MIRROR_WEIGHT * mirror_costs


def _compute_color_order_costs(colors: NDArray[np.uint8], masks: Mask) -> Floats:
    """Return the cost of each permutation: a color view's foreground must lie inside its normal map's silhouette."""
    color_masks = colors[..., 3] > 127
    has_own_mask = (color_masks & ~masks).any(axis=(1, 2), keepdims=True)
    foreground_masks = np.where(has_own_mask, color_masks, [find_non_background(color) for color in colors])
    outside = ~np.stack([dilate_image(mask, 1) for mask in masks])
    areas = np.maximum(foreground_masks.sum(axis=(1, 2)), masks.sum(axis=(1, 2)))
    spill_fractions = (foreground_masks[:, None] & outside).sum(axis=(2, 3)) / areas[:, None]  # (image, camera)
    return spill_fractions[VIEW_PERMUTATIONS, VIEW_PERMUTATIONS[0]].sum(axis=1)


def _check_order(costs: Floats, margin: tuple[float, float], masks: Mask, paths: Sequence[Path]) -> None:
    noise_cost = NOISE_PIXEL_COUNT / masks.sum(axis=(1, 2)).mean()
    move_cost = max(margin[0], noise_cost) + margin[1] * costs.min() / len(VIEWS)
    moved_counts = (VIEW_PERMUTATIONS[0] != VIEW_PERMUTATIONS).sum(axis=1)
    order = VIEW_PERMUTATIONS[(costs + moved_counts * move_cost).argmin()]
    moves = [(paths[index], VIEWS[view]) for view, index in enumerate(order) if index != view]
    if moves:
        details = ", ".join(f"{path.name} shows the {view} view" for path, view in moves)
        raise Acc3DError(f"the views in {paths[0].parent} are swapped or out of order: {details}. Rename them")


def _check_axes(normals: Floats, masks: Floats, paths: Sequence[Path]) -> None:
    """Raise if camera-frame `normals` point inward along the contour and are not the gradient field of a depth map."""
    twist_votes = count_integrability_votes(normals, masks)
    x_votes, y_votes = count_contour_votes(normals, masks)
    y_fix_hint = "Invert the green channel, so that +Y is up (OpenGL), not down (DirectX)"
    is_x_upright = compute_flip_score(x_votes) <= 0
    view_scores = compute_flip_score(twist_votes) + np.where(
        is_x_upright, compute_flip_score(y_votes), compute_flip_score(x_votes)
    )
    if (
        is_x_upright.all()
        and compute_flip_score(y_votes.sum(axis=0)) + compute_flip_score(twist_votes.sum(axis=0)) > MAX_FLIP_SCORE
    ):
        raise Acc3DError(f"the normal maps in {paths[0].parent} have the green channel (Y) flipped. {y_fix_hint}")
    view_index = int(view_scores.argmax())
    if view_scores[view_index] > MAX_VIEW_FLIP_SCORE:
        cause = (
            f"the green channel (Y) flipped. {y_fix_hint}" if is_x_upright[view_index] else "X flipped, or is mirrored"
        )
        raise Acc3DError(f"{paths[view_index]} has {cause}")
