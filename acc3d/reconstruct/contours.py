"""Silhouette signed distance fields (SDFs) and their contours."""

import numpy as np
from numpy.typing import NDArray

from acc3d.cameras import compute_pixel_centers, project_to_pixels
from acc3d.meshes import Floats, normalize_vectors
from acc3d.reconstruct.arrays import (
    Mask,
    blur_image,
    compute_distance_transform,
    dilate_image,
    erode_image,
    resize_image,
    sample_bilinear,
)

MAX_CONTOUR_POINTS = 400


def compute_silhouette_sdf(alpha: NDArray[np.uint8], image_size: int) -> Floats:
    """Return the antialiased signed distance (image_size, image_size), in view widths, to the 50% level of `alpha`."""
    coverage: Floats = alpha.astype(np.float32) / 255
    if len(coverage) < image_size:
        blurred = blur_image(coverage, 0.7)
        # Unsharp masking restores the peak coverage of thin parts.
        coverage = blurred + 0.8 * (blurred - blur_image(blurred, 1.0))
        coverage = np.maximum(coverage, 0.62 * (alpha > 127))
    coverage = resize_image(coverage, image_size)
    mask = np.pad(coverage > 0.5, 1)
    edge_mask = dilate_image(mask, 1) & ~erode_image(mask, 1)
    distance = (compute_distance_transform(~edge_mask)[1:-1, 1:-1] + 0.5) * np.sign(coverage - 0.5)
    distance = np.where(edge_mask[1:-1, 1:-1], coverage - 0.5, distance).astype(np.float32)
    return blur_image(distance, 0.5) / np.float32(image_size)


def compute_contour_mask(silhouette_sdf: Floats) -> Mask:
    return np.abs(silhouette_sdf) < 0.5 / len(silhouette_sdf)


def sample_with_gradient(image: Floats, points: Floats) -> tuple[Floats, Floats]:
    """Sample `image` at camera-frame `points` (N, 2 or 3).

    Return the values (N, ...) and their x, y gradients (N, ..., 2).
    """
    image_size = len(image)
    offsets = np.array([[0, 0, 0, -0.75, 0.75], [0, 0.75, -0.75, 0, 0]], np.float32)[..., None]
    pixel_coordinates = project_to_pixels(points, image_size).T[:, None] + offsets
    value, right, left, up, down = sample_bilinear(image, np.moveaxis(pixel_coordinates, 0, -1))
    return value, np.stack([right - left, up - down], axis=-1) * np.float32(image_size / 1.5)


def sample_contour(silhouette_sdf: Floats) -> tuple[Floats, Floats]:
    """Return camera-frame points (N, 2) on the silhouette contour, and the inward unit normal at each."""
    rows, columns = np.nonzero(compute_contour_mask(silhouette_sdf))
    stride = 1 + len(rows) // MAX_CONTOUR_POINTS
    centers = compute_pixel_centers(len(silhouette_sdf))
    points = np.stack([centers[columns], -centers[rows]], axis=-1)
    extreme_indices = np.r_[points.argmin(axis=0), points.argmax(axis=0)]
    points = np.vstack([points[::stride], points[extreme_indices]])
    signed_distances, gradients = sample_with_gradient(silhouette_sdf, points)
    return points - normalize_vectors(gradients) * signed_distances[:, None], normalize_vectors(gradients)
