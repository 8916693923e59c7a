"""Object-independent statistics that identify the coordinate frame of a normal map."""

import numpy as np

from acc3d.cameras import AZIMUTHS, VIEWS
from acc3d.meshes import Floats, Indices
from acc3d.silhouette_consistency import OPAQUE_COVERAGE

BACKFACING_TOLERANCE = 0.15  # smooth shading and quantization can make a visible normal's cosine this negative
VOTE_PSEUDOCOUNT = 20  # added to the vote total, so that a few pixels cannot produce a large score
AZIMUTH_BIN_DEGREES, AZIMUTH_BIN_COUNT, ROW_BIN_COUNT = 15, 9, 32  # histogram bins of normal azimuth and image row


def compute_backfacing_fractions(normals: Floats, masks: Floats, directions: Floats) -> Floats:
    """Return the fraction (6, K) of each map's unit `normals` (6, S, S, 3) that face away from `directions` (K, 3).

    A visible surface can neither face away from the camera nor cover 3 x 3 pixels while it is edge-on. A view with a
    small area is down-weighted.
    """
    is_opaque = masks > OPAQUE_COVERAGE
    cosines = np.where(is_opaque[..., None], normals @ directions.T, 1)
    is_edge_on = np.abs(cosines) < 1.2 / max(64, masks.shape[1])
    for _ in range(2):
        is_edge_on = np.all(_get_block_corners(is_edge_on), axis=0)
    areas = is_opaque.sum((1, 2))[:, None]
    invalid_counts = (cosines < -BACKFACING_TOLERANCE).sum((1, 2)) + is_edge_on.sum((1, 2))
    return invalid_counts / np.maximum(areas, max(16, areas.max() / 10))


def count_integrability_votes(normals: Floats, masks: Floats) -> Floats:
    """Return each view's votes (V, 2) for and against consistent X and Y signs, from camera-frame `normals`.

    Normals are the gradients of a depth map, whose two mixed derivatives are equal. Negating X or Y negates one.
    """
    a, b, c, d = _get_block_corners(normals)
    mean, x_gradient, y_gradient = (a + b + c + d) / 4, (b + d - a - c) / 2, (a + b - c - d) / 2
    xy = mean[..., 2] * y_gradient[..., 0] - mean[..., 0] * y_gradient[..., 2]
    yx = mean[..., 2] * x_gradient[..., 1] - mean[..., 1] * x_gradient[..., 2]
    is_opaque = np.all(_get_block_corners(masks > OPAQUE_COVERAGE), axis=0)
    agreement = 2 * xy * yx / (xy**2 + yx**2 + 0.01**2) * is_opaque
    return _count_votes(agreement, 0.7)


def count_contour_votes(normals: Floats, masks: Floats) -> Floats:
    """Return each view's votes (2, V, 2) for and against X pointing right, and Y up, from camera-frame `normals`.

    On an occluding contour, the normal is perpendicular to the silhouette and points outward.
    """
    a, b, c, d = _get_block_corners(np.pad(masks, ((0, 0), (1, 1), (1, 1))))
    outward = np.stack([sum(_get_block_corners(step)) for step in (a + c - b - d, c + d - a - b)])  # Sobel filter
    magnitude = np.hypot(*outward)
    products = np.moveaxis(normals[..., :2], -1, 0) * outward / np.maximum(magnitude, 2)
    is_perpendicular = (np.abs(normals[..., 2]) < 0.6) & (np.abs(products).sum(0) > 0.75)
    is_contour = (magnitude > 2) & (masks > 0.2) & is_perpendicular
    return _count_votes(products * is_contour, 0.15)


def compute_neighbor_distance(normals: Floats, masks: Floats, orders: Indices) -> Floats:
    """Return, for each of `orders` (N, 6), the distance in [0, 1] between the normal histograms of neighboring views.

    `normals` are in each view's camera frame. In each row bin, two views see a similar area of the surfaces whose
    normals point between their cameras.
    """
    view_indices, rows, _ = np.nonzero(masks > OPAQUE_COVERAGE)
    x, y, z = normals[masks > OPAQUE_COVERAGE].T
    azimuth_bins = np.rint(np.degrees(np.arctan2(x, z)) / AZIMUTH_BIN_DEGREES).astype(int) + AZIMUTH_BIN_COUNT // 2
    is_in_range = (azimuth_bins >= 0) & (azimuth_bins < AZIMUTH_BIN_COUNT)
    row_bins, y_bins = rows * ROW_BIN_COUNT // masks.shape[1], np.rint(3 * y + 3).astype(int)
    bin_indices = view_indices, azimuth_bins.clip(0, AZIMUTH_BIN_COUNT - 1), row_bins, y_bins
    areas = np.zeros((len(VIEWS), AZIMUTH_BIN_COUNT, ROW_BIN_COUNT, 7))
    np.add.at(areas, bin_indices, is_in_range / np.maximum(z, 0.3))
    distance, total_area = np.zeros((2, len(orders)))
    for view_index, bin_offset in enumerate(np.diff([*AZIMUTHS.values(), 360]) // AZIMUTH_BIN_DEGREES):
        a, b = areas[:, None, bin_offset:], areas[None, :, :-bin_offset]
        pairs = orders[:, view_index], orders[:, (view_index + 1) % len(VIEWS)]
        distance += np.abs(a - b).sum((2, 3, 4))[pairs]
        total_area += (a + b).sum((2, 3, 4))[pairs]
    return distance / (total_area + 10 * VOTE_PSEUDOCOUNT)


def compute_flip_score(votes: Floats, pseudocount: float = VOTE_PSEUDOCOUNT) -> Floats:
    """Return a score for `votes` (..., 2), from -1 (all for) through 0 (no evidence) to 1 (all against)."""
    return (votes[..., 1] - votes[..., 0]) / (votes.sum(-1) + pseudocount)


def _get_block_corners(maps: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the top left, top right, bottom left and bottom right of each 2 x 2 block of `maps` (V, S, S, ...)."""
    return maps[:, :-1, :-1], maps[:, :-1, 1:], maps[:, 1:, :-1], maps[:, 1:, 1:]


def _count_votes(values: Floats, threshold: float) -> Floats:
    return np.stack([(values > threshold).sum((-2, -1)), (values < -threshold).sum((-2, -1))], axis=-1).astype(float)
