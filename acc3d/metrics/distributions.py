"""FID, KID, Inception Score, precision and recall, and the networks whose features they compare."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn import functional
from transformers import ResNetForImageClassification

from acc3d.errors import Acc3DError
from acc3d.meshes import Floats
from acc3d.metrics.inception import Inception
from acc3d.metrics.networks import normalize_imagenet
from acc3d.metrics.statistics import MIN_OBJECT_COUNT, compute_ci95_half_width
from acc3d.models.checkpoint_loading import suppress_library_logging, wrap_load_errors

RESNET = "microsoft/resnet-50"
NEIGHBOR_COUNT = 3
DISTANCE_CHUNK_SIZE = 1024  # rows of a distance matrix per chunk
FEATURE_BATCH_SIZE = 32


def compute_frechet_distance(features: Tensor, real_features: Tensor) -> float:
    """Return the Fréchet distance between Gaussians fitted to two feature sets (n, d) (Heusel et al. 2017)."""

    def factor_covariance(x: Tensor) -> Tensor:  # the R factor, where RᵀR is the covariance
        return torch.linalg.qr((x - x.mean(0)) / (len(x) - 1) ** 0.5, mode="r").R

    a, b = features.cpu().double(), real_features.cpu().double()  # MPS has no float64
    generated_factor, real_factor = factor_covariance(a), factor_covariance(b)
    # trace of the square root of the covariance product
    cross_term = torch.linalg.svdvals(generated_factor @ real_factor.T).sum()
    mean_term = (a.mean(0) - b.mean(0)).square().sum()
    return max(0.0, float(mean_term + generated_factor.square().sum() + real_factor.square().sum() - 2 * cross_term))


@dataclass(frozen=True)
class KidEstimate:
    """A KID, with the jackknife pseudo-values of each of its two sets. The mean of either array is `value`.

    The difference of two estimates is paired: their rows must correspond, as samples from the same noise do.
    """

    value: float
    pseudo_values_a: Floats
    pseudo_values_b: Floats

    @property
    def half_width(self) -> float:
        """The half-width of the 95% confidence interval, which covers the sampling of both sets."""
        return math.hypot(
            *(compute_ci95_half_width(each) or 0 for each in (self.pseudo_values_a, self.pseudo_values_b))
        )

    def __sub__(self, other: Self) -> "KidEstimate":
        return KidEstimate(
            self.value - other.value,
            self.pseudo_values_a - other.pseudo_values_a,
            self.pseudo_values_b - other.pseudo_values_b,
        )


def _sum_kernel_rows(a: Tensor, b: Tensor) -> Tensor:
    """Return, for each row of `a`, the sum of KID's cubic kernel over the rows of `b`."""
    return torch.cat([((chunk @ b.T / a.shape[1] + 1) ** 3).sum(dim=1) for chunk in a.split(DISTANCE_CHUNK_SIZE)])


def compute_kid(features_a: ArrayLike | Tensor, features_b: ArrayLike | Tensor) -> KidEstimate:
    """Return the unbiased squared MMD (Binkowski et al. 2018) between independent feature sets (n, d) and (m, d).

    For predictions that are paired with their own ground truth, use `statistics.compute_kernel_distance`.
    """
    a, b = (torch.as_tensor(features).cpu().double() for features in (features_a, features_b))
    if min(len(a), len(b)) < MIN_OBJECT_COUNT:
        raise Acc3DError(f"KID needs at least {MIN_OBJECT_COUNT} images in each set, not {len(a)} and {len(b)}")

    def compute_set_terms(x: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
        """Return the within-set mean of `x` minus the cross mean, and the KID's change when each row is left out."""
        n = len(x)
        within_sums = _sum_kernel_rows(x, x) - (x.square().mean(dim=1) + 1) ** 3
        cross_means = _sum_kernel_rows(x, other) / len(other)
        within_mean, cross_mean = within_sums.sum() / (n * (n - 1)), cross_means.mean()
        within_changes = (within_sums.sum() - 2 * within_sums) / ((n - 1) * (n - 2)) - within_mean
        return within_mean - cross_mean, within_changes - 2 * (cross_mean - cross_means) / (n - 1)

    (term_a, changes_a), (term_b, changes_b) = compute_set_terms(a, b), compute_set_terms(b, a)
    kid = float(term_a + term_b)
    return KidEstimate(kid, kid - (len(a) - 1) * changes_a.numpy(), kid - (len(b) - 1) * changes_b.numpy())


def compute_inception_score(logits: Tensor) -> float:
    """Return exp(mean KL(p(y|x) || p(y))) for `logits` (n, classes), in one split (Salimans et al. 2016)."""
    probabilities = logits.cpu().double().softmax(dim=1)
    return float(
        (torch.xlogy(probabilities, probabilities) - torch.xlogy(probabilities, probabilities.mean(0)))
        .sum(dim=1)
        .mean()
        .exp()
    )


def compute_manifold_coverage(points: Tensor, support: Tensor) -> float:
    """Return the fraction of `points` within the 3-NN radius of a `support` point (Kynkäänniemi et al. 2019)."""
    radii = torch.cat(
        [
            torch.cdist(chunk, support).kthvalue(NEIGHBOR_COUNT + 1).values
            for chunk in support.split(DISTANCE_CHUNK_SIZE)
        ]
    )
    is_covered = torch.cat(
        [(torch.cdist(chunk, support) <= radii).any(dim=1) for chunk in points.split(DISTANCE_CHUNK_SIZE)]
    )
    return float(is_covered.float().mean())


def compute_precision_recall(features: Tensor, real_features: Tensor) -> tuple[float, float]:
    """Return the fraction of `features` on the real manifold, and that of `real_features` on the generated one."""
    return compute_manifold_coverage(features, real_features), compute_manifold_coverage(real_features, features)


def compute_distribution_metrics(features: Tensor, logits: Tensor, real_features: Tensor) -> dict[str, float]:
    """Return FID, Inception Score, precision and recall of generated images against `real_features`."""
    precision, recall = compute_precision_recall(features, real_features)
    return {
        "fid": compute_frechet_distance(features, real_features),
        "is": compute_inception_score(logits),
        "precision": precision,
        "recall": recall,
    }


def choose_resnet_input_size(image_size: int) -> int:
    return min(224, max(64, 4 * image_size))


class ResNetFeatures:
    """ResNet-50's pooled features and ImageNet logits."""

    def __init__(self, device: torch.device) -> None:
        with wrap_load_errors(RESNET), suppress_library_logging():
            self.network = ResNetForImageClassification.from_pretrained(RESNET, use_safetensors=True).to(device)

    @torch.no_grad()
    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features (n, d) and logits (n, classes) of the images `x` (n, 3, rows, columns) in [0, 1]."""
        input_size = choose_resnet_input_size(max(x.shape[-2:]))
        x = normalize_imagenet(functional.interpolate(x, input_size, mode="bilinear", antialias=True))
        pooled = self.network.resnet(x).pooler_output
        return pooled.flatten(1), self.network.classifier(pooled)


class FeatureNetwork:
    """The standard FID network if `inception_path` is set, else a ResNet, whose scores are not comparable to it."""

    def __init__(self, inception_path: Path | None, image_size: int, device: torch.device) -> None:
        self.device = device
        self.extract_features = Inception(inception_path, device) if inception_path else ResNetFeatures(device)
        resnet_name = f"{RESNET} at {choose_resnet_input_size(image_size)} px"
        self.name = f"Inception-v3 ({inception_path.name})" if inception_path else resnet_name

    @torch.no_grad()
    def __call__(self, batches: Iterable[NDArray[np.uint8]]) -> tuple[Tensor, Tensor]:
        """Return the features (n, d) and logits (n, classes) of all uint8 image `batches` (b, S, S, 3)."""
        image_batches = (x for batch in batches for x in torch.tensor(batch).movedim(-1, 1).split(FEATURE_BATCH_SIZE))
        features, logits = zip(*(self.extract_features(x.to(self.device) / 255) for x in image_batches), strict=True)
        return torch.cat(features).cpu(), torch.cat(logits).cpu()
