"""Array operations shared by all reconstruction stages."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from acc3d.meshes import Floats, Indices

Mask = NDArray[np.bool_]

REMAP_ROW_LENGTH = 4096  # `cv2.remap` takes a 2D array of coordinates, with sides below 32,767
REMAP_CHANNEL_COUNTS = (1, 3, 4)  # for any other, `cv2.remap` rounds coordinates to 1/32 pixel


def compute_dot(a: Floats, b: Floats) -> Floats:
    """Return the dot products of `a` and `b` along the last axis."""
    return np.einsum("...i,...i->...", a, b)


def compute_norm(vectors: Floats) -> Floats:
    return np.sqrt(compute_dot(vectors, vectors))


def compute_ramp(values: Floats, zero_at: float, one_at: float) -> Floats:
    """Map `values` linearly from 0 at `zero_at` to 1 at `one_at`, clamped to [0, 1]."""
    return np.clip((values - zero_at) / (one_at - zero_at), 0, 1)


def sum_by_index(indices: Indices, values: Floats, row_count: int) -> Floats:
    """Return the sums (row_count, C) of the rows of `values` (N, C), grouped by `indices` (N,)."""
    return np.stack([np.bincount(indices, column, row_count) for column in values.T], axis=-1)


def sample_bilinear(image: Floats, pixel_coordinates: Floats) -> Floats:
    """Sample `image` (H, W) or (H, W, C) at (row, column) `pixel_coordinates` (..., 2), clamped to its bounds.

    The result is float32. Any other `image` dtype, or a non-contiguous `image`, is copied on each call.
    """
    if image.ndim == 3 and image.shape[2] not in REMAP_CHANNEL_COUNTS:
        parts = np.split(image, [3 if image.shape[2] > 3 else 1], axis=2)
        return np.concatenate([sample_bilinear(part, pixel_coordinates) for part in parts], axis=-1)
    sample_count = pixel_coordinates.size // 2
    row_length = min(sample_count + 1, REMAP_ROW_LENGTH)
    coordinate_maps = np.zeros((2, sample_count // row_length + 1, row_length), np.float32)
    coordinate_maps.reshape(2, -1)[:, :sample_count] = pixel_coordinates.reshape(-1, 2).T
    rows, columns = coordinate_maps
    source = np.ascontiguousarray(image, np.float32)
    samples = cv2.remap(source, columns, rows, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    return samples.reshape(rows.size, -1)[:sample_count].reshape(pixel_coordinates.shape[:-1] + image.shape[2:])


def resize_image(image: Floats, image_size: int) -> Floats:
    """Resize a square `image` (S, S) or (S, S, C <= 4), with a box filter to downsample and bicubic to upsample."""
    if len(image) == image_size:
        return image
    interpolation = cv2.INTER_CUBIC if image_size > len(image) else cv2.INTER_AREA
    resized = cv2.resize(np.asarray(image, np.float32), (image_size, image_size), interpolation=interpolation)
    return resized.reshape(image_size, image_size, *image.shape[2:])


def blur_image(image: Floats, sigma: float) -> Floats:
    """Return `image` (H, W) or (H, W, C) filtered by a Gaussian of `sigma` pixels, with mirrored borders."""
    return cv2.GaussianBlur(image, (0, 0), sigma, borderType=cv2.BORDER_REFLECT)


def blur_volume(field: Floats, sigma: float) -> Floats:
    """Return the 3D `field` filtered by a Gaussian of `sigma` cells, truncated at 2.5 `sigma`."""
    kernel = cv2.getGaussianKernel(2 * round(2.5 * sigma) + 1, sigma)
    slices = np.stack([cv2.sepFilter2D(image, -1, kernel, kernel, borderType=cv2.BORDER_REFLECT) for image in field])
    return cv2.filter2D(slices.reshape(len(field), -1), -1, kernel, borderType=cv2.BORDER_REFLECT).reshape(field.shape)


def dilate_image(image: NDArray[Any], radius: int) -> NDArray[Any]:
    """Return the maximum of a mask or `image` (H, W) or (H, W, C) over a square of 2 * `radius` + 1 pixels."""
    return _apply_morphology(image, cv2.MORPH_DILATE, radius)


def erode_image(image: NDArray[Any], radius: int) -> NDArray[Any]:
    """Return the minimum of a mask or `image` (H, W) or (H, W, C) over a square of 2 * `radius` + 1 pixels."""
    return _apply_morphology(image, cv2.MORPH_ERODE, radius)


def _apply_morphology(image: NDArray[Any], operation: int, radius: int) -> NDArray[Any]:
    source = image.view(np.uint8) if image.dtype == bool else image
    return cv2.morphologyEx(source, operation, np.ones((2 * radius + 1,) * 2, np.uint8)).view(image.dtype)


def compute_distance_transform(mask: Mask) -> Floats:
    """Return the Euclidean distance from each pixel of `mask` (H, W) to the nearest False pixel, at most H + W."""
    distances = cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    return np.minimum(distances, sum(mask.shape))


def label_regions(mask: Mask) -> NDArray[np.int32]:
    """Return labels from 1 for the 4-connected regions of `mask` (H, W), and 0 elsewhere."""
    return np.asarray(cv2.connectedComponents(mask.view(np.uint8), connectivity=4)[1], np.int32)


def fill_holes(mask: Mask) -> Mask:
    """Return `mask` (H, W) with every False region that does not reach the image border set to True."""
    labels = label_regions(np.pad(~mask, 1, constant_values=True))
    return labels[1:-1, 1:-1] != labels[0, 0]


def fill_nearest(image: NDArray[Any], valid_mask: Mask) -> NDArray[Any]:
    """Return `image` (H, W, ...) with each pixel set to the value of the nearest pixel in `valid_mask`.

    Distance is a 5 x 5 chamfer metric. If `valid_mask` is empty, the result equals `image`.
    """
    if not valid_mask.any():
        return image.copy()
    _, labels = cv2.distanceTransformWithLabels(
        (~valid_mask).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5, labelType=cv2.DIST_LABEL_PIXEL
    )
    source_indices = np.flatnonzero(valid_mask).take(labels - 1)  # labels count the valid pixels in row-major order
    return image.reshape(valid_mask.size, *image.shape[2:]).take(source_indices, axis=0)
