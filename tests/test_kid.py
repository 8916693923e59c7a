"""KID and its confidence interval against direct computations, and the feature extractors."""

import numpy as np
import pytest
import torch

from acc3d import Acc3DError
from acc3d.metrics.distributions import FeatureNetwork, compute_kid
from acc3d.metrics.features import load_feature_extractor


def compute_reference_kid(a, b):
    def compute_kernel(x, y):
        return (x @ y.T / x.shape[1] + 1) ** 3

    within_means = [compute_kernel(x, x)[~np.eye(len(x), dtype=bool)].mean() for x in (a, b)]
    return sum(within_means) - 2 * compute_kernel(a, b).mean()


def test_kid_and_pseudo_values_match_direct_computation():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(7, 4)), rng.normal(1, size=(5, 4))
    kid, expected = compute_kid(a, b), compute_reference_kid(a, b)
    assert kid.value == pytest.approx(expected)
    assert kid.pseudo_values_a == pytest.approx(
        [7 * expected - 6 * compute_reference_kid(np.delete(a, index, 0), b) for index in range(7)]
    )
    assert kid.pseudo_values_b == pytest.approx(
        [5 * expected - 4 * compute_reference_kid(a, np.delete(b, index, 0)) for index in range(5)]
    )
    with pytest.raises(Acc3DError, match="not 2 and 5"):
        compute_kid(a[:2], b)


def test_kid_interval_has_nominal_coverage_and_pairing_narrows_it():
    rng = np.random.default_rng(0)
    estimates = [compute_kid(rng.normal(0.5, size=(150, 16)), rng.normal(size=(100, 16))) for _ in range(200)]
    mean_kid = np.mean([kid.value for kid in estimates])
    assert 0.9 <= np.mean([abs(kid.value - mean_kid) < kid.half_width for kid in estimates]) <= 0.99
    samples, real_features = rng.normal(0.5, size=(150, 16)), rng.normal(size=(100, 16))
    kid = compute_kid(samples, real_features)
    difference = compute_kid(samples + 0.02, real_features) - kid
    assert difference.half_width < difference.value < kid.half_width


def test_resnet_extractor_matches_fid_features(monkeypatch, tiny_resnet):
    monkeypatch.setattr("acc3d.metrics.distributions.RESNET", str(tiny_resnet))
    images, device = np.random.default_rng(0).integers(0, 256, (33, 8, 8, 3), np.uint8), torch.device("cpu")
    expected, _ = FeatureNetwork(None, 8, device)([images])
    assert torch.equal(load_feature_extractor("resnet50", device)(images), expected)
    with pytest.raises(Acc3DError, match="choose resnet50 or dinov2"):
        load_feature_extractor("vgg", device)
