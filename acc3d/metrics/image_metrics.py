"""Full-reference image metrics that need no network. Images are uint8 (n, S, S, 3), on a white background."""

import numpy as np
from numpy.typing import NDArray
from skimage.metrics import structural_similarity

from acc3d.cameras import decode_normals
from acc3d.meshes import Floats, normalize_vectors

Images = NDArray[np.uint8]
Masks = NDArray[np.bool_]
Scores = dict[str, float]

MAX_PSNR = 100.0  # dB, for identical images: infinity would dominate the mean, and is not valid JSON


def compute_psnr(images: Images, target: Images) -> float:
    """Return the mean of the per-view PSNRs in dB, over all pixels including the background."""
    view_mses = np.square(images / 255 - target / 255).mean(axis=(1, 2, 3))
    return float(-10 * np.log10(view_mses.clip(min=10 ** (-MAX_PSNR / 10))).mean())


def compute_ssim(images: Images, target: Images) -> float:
    """Return the mean SSIM (Wang et al. 2004): 11x11 Gaussian window, sigma 1.5, population covariance, no padding."""
    options = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 255, "channel_axis": -1}
    return float(np.mean([structural_similarity(a, b, **options) for a, b in zip(images, target, strict=True)]))


def compute_iou(masks: Masks, target: Masks) -> Floats:
    """Return the intersection over union (n,) of `masks` and `target` (n, ...). It is 1 for two empty masks."""
    intersection, union = (combined.reshape(len(target), -1).sum(1) for combined in (masks & target, masks | target))
    return np.where(union > 0, intersection / union.clip(min=1), 1.0)


def compute_normal_angle(normal_maps: Images, target: Images, mask: Masks) -> float:
    """Return the mean angular error in degrees over the pixels in `mask`, or 90 if `mask` is empty."""
    if not mask.any():
        return 90.0
    a, b = (normalize_vectors(decode_normals(values[mask]).astype(np.float64)) for values in (normal_maps, target))
    return float(np.degrees(np.arctan2(np.linalg.norm(np.cross(a, b), axis=1), (a * b).sum(1))).mean())


def compute_sample_variance(samples: list[Images]) -> float:
    """Return the unbiased variance across `samples`, scaled to [0, 1] and averaged over all pixels of all images."""
    return float((np.stack(samples).astype(np.float32).var(axis=0, ddof=1)).mean() / 255**2)
