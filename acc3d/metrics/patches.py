"""A distance between two image sets that does not reward blur, and needs no pretrained network.

It is the sliced Wasserstein distance between their band-pass filtered patches (after Karras et al. 2018). Blur reduces
the contrast of those patches and noise increases it, so both increase the distance to the ground truth.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

BAND_COUNT, PATCH_SIZE, PROJECTION_COUNT = 3, 5, 32
MAX_PATCHES_PER_AXIS = 32  # along one image axis
# The bins of a projection's histogram: 0.0014 wide at zero, and 14% of their value in the tails, up to ±32.
BIN_SCALE, BIN_STEP, MAX_BIN_INDEX = 0.01, 0.137, 64
BIN_CENTERS = BIN_SCALE * np.sinh(BIN_STEP * np.arange(-MAX_BIN_INDEX, MAX_BIN_INDEX + 1))


def project_patches(images: Tensor) -> list[Tensor]:
    """Return the projections (direction, patch) of each Laplacian pyramid band of `images` (n, S, S, 3) in [0, 1]."""
    filters = torch.randn(PROJECTION_COUNT, 3, PATCH_SIZE, PATCH_SIZE, generator=torch.Generator().manual_seed(0))
    level, bands = images.cpu().float().movedim(-1, 1), []
    for _ in range(BAND_COUNT):
        coarse = functional.interpolate(level, scale_factor=0.5, mode="bilinear", antialias=True)
        detail = level - functional.interpolate(coarse, level.shape[-2:], mode="bilinear")
        stride = max(1, level.shape[-1] // MAX_PATCHES_PER_AXIS)
        bands.append(
            functional.conv2d(detail, filters, stride=stride, padding=PATCH_SIZE // 2).transpose(0, 1).flatten(1)
        )
        level = coarse
    return bands


def compute_patch_cdfs(images: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Return the cumulative distributions (band, direction, bin) of the projected patches of `images` (n, S, S, 3).

    Unlike sorted values, they can be averaged over images, so the distance of any subset is cheap.
    """
    offsets = torch.arange(PROJECTION_COUNT)[:, None] * len(BIN_CENTERS) + MAX_BIN_INDEX
    cdfs = []
    for band in project_patches(torch.tensor(images) / 255):
        positions = band.div_(BIN_SCALE).asinh_().div_(BIN_STEP).round_().clamp_(-MAX_BIN_INDEX, MAX_BIN_INDEX)
        counts = torch.bincount((positions.long() + offsets).flatten(), minlength=PROJECTION_COUNT * len(BIN_CENTERS))
        cdfs.append(counts.view(PROJECTION_COUNT, -1).cumsum(dim=1)[:, :-1] / band.shape[1])
    return torch.stack(cdfs).numpy()


def compute_patch_distance(cdfs: NDArray[np.float32], target_cdfs: NDArray[np.float32]) -> NDArray[np.float64]:
    """Return the distance between two sets of `compute_patch_cdfs` results (object, ..., band, direction, bin).

    It is 0 for identical sets, and 1 for blank images. The result has one jackknife pseudo-value for each object: their
    mean is the distance, and `compute_ci95_half_width` gives its uncertainty.
    """
    bin_widths, blank_cdf, object_count = np.diff(BIN_CENTERS), BIN_CENTERS[:-1] >= 0, len(cdfs)

    def compute_distance(cdf: NDArray[np.float64], target_cdf: NDArray[np.float64]) -> float:
        distances = (np.abs(cdf - target_cdf) @ bin_widths).mean(axis=-1)
        blank_distances = (np.abs(blank_cdf - target_cdf) @ bin_widths).mean(axis=-1)
        return float(np.mean(distances / blank_distances.clip(min=BIN_SCALE / 100)))

    total, target_total = cdfs.sum(axis=0, dtype=np.float64), target_cdfs.sum(axis=0, dtype=np.float64)
    distance = compute_distance(total / object_count, target_total / object_count)
    if object_count == 1:
        return np.array([distance])
    remaining_count = object_count - 1
    leave_one_out_distances = np.array(
        [
            compute_distance((total - cdf) / remaining_count, (target_total - target_cdf) / remaining_count)
            for cdf, target_cdf in zip(cdfs, target_cdfs, strict=True)
        ]
    )
    return distance + remaining_count * (leave_one_out_distances.mean() - leave_one_out_distances)
