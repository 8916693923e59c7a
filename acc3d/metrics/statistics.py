"""Confidence intervals over objects. The views and directions of one object are not independent samples."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from acc3d.meshes import Floats

MIN_OBJECT_COUNT = 3  # for a distance between sets


def compute_ci95_half_width(values: ArrayLike) -> float | None:
    """Return the half-width of Student's 95% confidence interval for the mean, or None for a single value."""
    values = np.asarray(values)
    sample_count = len(values)
    return (
        float(stdtrit(sample_count - 1, 0.975) * values.std(ddof=1) / np.sqrt(sample_count))
        if sample_count > 1
        else None
    )


def compute_kernel_distance(features: Floats, target: Floats) -> Floats:
    """Return KID's squared MMD (Binkowski et al. 2018) between features (object, image, d), as one value per object.

    Pairs from the same object are excluded: a prediction and its ground truth are correlated, which would bias the
    estimate. The values are jackknife pseudo-values: their mean is the distance, and `compute_ci95_half_width` gives
    its uncertainty.
    """
    object_count, image_count, feature_dim = features.shape

    def compute_mean_kernel(a: Floats, b: Floats) -> Floats:
        flat_features = b.reshape(-1, feature_dim).astype(np.float64)
        return np.stack(
            [
                ((object_features @ flat_features.T / feature_dim + 1) ** 3)
                .reshape(image_count, object_count, -1)
                .mean((0, 2))
                for object_features in a
            ]
        )

    cross_kernel = compute_mean_kernel(features, target)
    pair_terms = (
        compute_mean_kernel(features, features) + compute_mean_kernel(target, target) - cross_kernel - cross_kernel.T
    )
    np.fill_diagonal(pair_terms, 0)
    full_estimate = pair_terms.sum() / (object_count * (object_count - 1))
    leave_one_out_estimates = (pair_terms.sum() - pair_terms.sum(0) - pair_terms.sum(1)) / (
        (object_count - 1) * (object_count - 2)
    )
    return object_count * full_estimate - (object_count - 1) * leave_one_out_estimates
