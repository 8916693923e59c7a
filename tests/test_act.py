"""ACT's formulas against reference values, and its objective on a known distribution."""

import numpy as np
import pytest
import torch
from diffusers.models.embeddings import get_timestep_embedding
from torch import nn
from toy import (
    MODE_STD,
    MODES,
    compute_mode_fractions,
    create_context,
    create_toy_denoiser,
    train_objective,
)

from acc3d import Acc3DError
from acc3d.act.config import ImageTrainingConfig
from acc3d.act.networks import build_discriminator
from acc3d.act.training import create_objective
from acc3d.backbones.consistency import ConsistencyBackbone
from acc3d.diffusion.consistency import (
    EPSILON,
    ConsistencyParameterization,
    KarrasSchedule,
    T,
    compute_adversarial_weight,
    compute_grid_point_count,
    compute_target_decay,
)
from acc3d.diffusion.denoiser import Denoiser, NetworkOutput
from acc3d.diffusion.losses import compute_gradient_penalty, compute_pseudo_huber_distance
from acc3d.metrics.distributions import compute_frechet_distance, compute_inception_score, compute_manifold_coverage
from acc3d.models.consistency_unet import build_unet
from acc3d.objectives.act import ActConfig, ActObjective
from acc3d.objectives.augment import (
    AugmentConfig,
    _AugmentationSampler,
    _sample_color_transforms,
    augment_images,
    update_augmentation_probability,
)
from acc3d.objectives.context import Batch
from acc3d.rng import SeededRng
from acc3d.training.settings import load_settings


def create_generator(seed=0):
    return torch.Generator().manual_seed(seed)


def test_schedules_match_reference_values():
    point_counts = [compute_grid_point_count(progress, 2, 150) for progress in (0, 0.5, 1)]
    assert point_counts == [2, 107, 151]
    assert [compute_target_decay(point_count, 2, 0.9) for point_count in point_counts] == pytest.approx(
        [0.9, 0.998033, 0.998605], abs=1e-6
    )
    fractions = torch.tensor([0.25, 0.5, 1])
    assert compute_adversarial_weight(fractions, 0.2, 0.6).tolist() == pytest.approx([0.066667, 0.2, 0.6], abs=1e-6)
    assert compute_adversarial_weight(fractions, 0.3, 0.3).tolist() == pytest.approx([0.3] * 3)
    assert not compute_adversarial_weight(fractions, 0, 0).any()
    assert KarrasSchedule().get_grid_time(torch.tensor([0, 0.5, 1])).tolist() == pytest.approx(
        [EPSILON, 2.515219, T], rel=1e-5
    )


def test_consistency_function_is_identity_at_epsilon():
    x = torch.randn(2, 1, 3, 32, 32, generator=create_generator())
    denoiser = ConsistencyBackbone(build_unet(ImageTrainingConfig().generator), None).create_denoiser()
    assert torch.equal(denoiser.predict_x0(x, EPSILON, {}, None).x0, x)


@pytest.mark.parametrize(
    ("preset", "expected_counts"),
    [
        ("cifar10", (27_495_427, 14_087_169)),
        ("imagenet64", (107_089_667, 53_387_521)),
        ("lsun-cat", (113_673_219, 56_983_041)),
    ],
)
def test_published_configs_have_expected_parameter_counts(preset, expected_counts):
    config = load_settings(ImageTrainingConfig, preset)
    with torch.device("meta"):
        networks = build_unet(config.generator), build_discriminator(config.generator, config.discriminator)
    excluded_prefixes = ("class_embedding.", "classes.", "norm.")
    actual_counts = tuple(
        sum(weight.numel() for name, weight in network.named_parameters() if not name.startswith(excluded_prefixes))
        for network in networks
    )
    assert actual_counts == expected_counts


def test_pseudo_huber_and_gradient_penalty_match_closed_forms():
    x = torch.zeros(2, 3, 4, 4, requires_grad=True)
    assert compute_pseudo_huber_distance(x, x + 3, c=4).tolist() == pytest.approx([1, 1])
    assert compute_gradient_penalty((2 * x).sum(dim=(1, 2, 3)), x).tolist() == [4 * 48] * 2


def test_augmentation_is_differentiable_and_identical_for_stacked_images():
    x = torch.rand(200, 3, 8, 8, generator=create_generator()).requires_grad_()
    assert augment_images(x, 0, create_generator()) is x
    first, second = augment_images(torch.cat([x, x], dim=1), 1, create_generator()).chunk(2, dim=1)
    assert torch.equal(first, second) and not torch.isclose(first, x).flatten(1).all(dim=1).any()
    assert torch.autograd.grad(first.square().sum(), x)[0].flatten(1).any(dim=1).all()
    is_unchanged = torch.isclose(augment_images(x, 0.05, create_generator()), x, atol=1e-5).flatten(1).all(dim=1)
    assert is_unchanged.float().mean().item() == pytest.approx(0.95**8 * 0.95 * 0.975**3, abs=0.1)
    transformed_grays = _sample_color_transforms(_AugmentationSampler(50, 1, create_generator()))[1] @ torch.ones(3)
    torch.testing.assert_close(transformed_grays, transformed_grays[:, :1].expand(-1, 3))


def test_augmentation_probability_tracks_penalty_ema_and_is_clamped():
    config = AugmentConfig()
    assert update_augmentation_probability(0.5, 0.55, 1.55, config) == pytest.approx((0.55, 0.62))
    assert update_augmentation_probability(0.5, 0.54, 0.54, config) == pytest.approx((0.45, 0.54))
    assert (
        update_augmentation_probability(0.99, 1, 1, config)[0],
        update_augmentation_probability(0.01, 0, 0, config)[0],
    ) == (1, 0)


class Perceptron(nn.Module):
    def __init__(self, output_width):
        super().__init__()
        hidden = [layer for _ in range(2) for layer in (nn.Linear(96, 96), nn.SiLU())]
        self.conv_in, self.inner = nn.Linear(18, 96), nn.Sequential(nn.SiLU(), *hidden)
        self.conv_out = nn.Linear(96, output_width)

    def forward(self, x, time, labels):
        inputs = torch.cat([3 * x.flatten(1), get_timestep_embedding(time / 500, 16, max_period=30)], dim=1)
        return self.conv_out(self.inner(self.conv_in(inputs)))


class PointBackbone:
    def run_network(self, network, x, t, condition, noise, return_features):
        return NetworkOutput(network(x, t, None).view_as(x))


class PointExamples:
    """Each image is one point of the Gaussian mixture, scaled by 0.5."""

    def __len__(self):
        return 1000

    def get_batch(self, indices, generators):
        points = MODES[torch.randint(8, (len(indices),), generator=generators[0])]
        points = points + MODE_STD * torch.randn(points.shape, generator=generators[0])
        return Batch(points[:, None, :, None, None] / 2, {}, None)


def create_point_objective(*overrides):
    torch.manual_seed(0)
    config = load_settings(ImageTrainingConfig, None, ["augment.enabled=false", *overrides])  # points have no color
    generator = Denoiser(Perceptron(2), PointBackbone(), KarrasSchedule(), ConsistencyParameterization())
    return create_objective(generator, Perceptron(1) if config.act.w else None, PointExamples(), config)


def test_one_step_samples_cover_every_mode():
    overrides = ["steps=1500", "batch_size=128", "learning_rate=5e-3", "discriminator_rate=5e-3", "penalty_weight=0.1"]
    overrides += ["s1=30", "mu0=0.9", "ema=0", "w=0.3", "w_mid=0.1", "gap_power=0"]
    objective = create_point_objective("discriminator.optimizer=radam", *(f"act.{override}" for override in overrides))
    train_objective(objective)
    z = torch.randn(4000, 1, 2, 1, 1, generator=create_generator(5))
    points = objective.student.replace_network(objective.ema_network).predict_x0(T * z, T, {}, None).x0
    mode_fractions = compute_mode_fractions(2 * points.detach().flatten(1))
    assert mode_fractions.sum() > 0.6 and mode_fractions.min() > 0.04


def test_zero_adversarial_weight_gives_consistency_training():
    assert train_objective(create_point_objective("act.w=0", "act.steps=1"))[0].keys() == {
        "consistency",
        "network_grad_norm",
    }


def test_lazy_penalty_increases_and_decreases_augmentation_probability(monkeypatch):
    monkeypatch.setattr("acc3d.objectives.augment.augment_images", lambda x, *_: x)
    overrides = ["augment.enabled=true", "augment.memory=0", "act.steps=7", "act.penalty_every=2"]
    for tau, expected in [(1e-12, [0.05, 0.1, 0.15, 0.2]), (1e6, [0.05, 0, 0, 0])]:
        step_metrics = train_objective(create_point_objective(*overrides, f"augment.tau={tau}"))
        assert ["penalty" in metrics for metrics in step_metrics] == [True, False] * 3 + [True]
        assert [metrics["augmentation"] for metrics in step_metrics[::2]] == pytest.approx(expected)


@pytest.mark.parametrize("power", [0, 0.75])
def test_distance_is_divided_by_power_of_time_gap(power):
    objective = create_point_objective("act.w=0", f"act.gap_power={power}")
    weight, _ = next(objective.compute_losses([0], 0, SeededRng()))["network"][
        "consistency"
    ]  # the first grid is [ε, T]
    assert weight.item() == pytest.approx((T - EPSILON) ** -power)


def test_published_configs_use_published_objective():
    for preset in ("cifar10", "imagenet64", "lsun-cat"):
        config = load_settings(ImageTrainingConfig, preset)
        assert (config.act.s0, config.act.penalty_every, config.act.penalty_weight) == (2, 16, 10)
        assert (config.act.gap_power, config.act.ema, config.discriminator.optimizer) == (0, 0, "radam")


def test_target_network_is_ema_with_decay_mu():
    objective = create_point_objective("act.steps=1", "act.ramp_steps=1", "act.learning_rate=0.1", "act.mu0=0.9")
    initial_weight = objective.network.conv_out.weight.detach().clone()
    train_objective(objective)
    torch.testing.assert_close(
        objective.target.conv_out.weight, 0.9 * initial_weight + 0.1 * objective.network.conv_out.weight
    )


def test_multi_view_stage_updates_student_and_not_base():
    base, student = create_toy_denoiser(), create_toy_denoiser()
    base.network.requires_grad_(False)
    step_metrics = train_objective(ActObjective(create_context(student, base), ActConfig(steps=2)))
    assert {"consistency", "adversarial", "discriminator", "penalty"} <= step_metrics[0].keys()
    assert not torch.equal(student.network.conv_in.weight, base.network.conv_in.weight)
    assert torch.equal(base.network.conv_in.weight, create_toy_denoiser().network.conv_in.weight)
    with pytest.raises(Acc3DError, match="needs a model of single RGB images"):
        ActObjective(create_context(student, base), ActConfig(augment=AugmentConfig()))


def test_distribution_metrics_match_closed_forms():
    x = torch.randn(500, 6, generator=create_generator(), dtype=torch.float64)
    x -= x.mean(0)
    assert compute_frechet_distance(x, x) == pytest.approx(0, abs=1e-9)
    assert compute_frechet_distance(3 * x + 2, x) == pytest.approx(4 * 6 + 4 * x.var(0).sum().item())
    assert compute_inception_score(50 * torch.eye(7)) == pytest.approx(7)
    assert compute_inception_score(torch.ones(9, 7)) == pytest.approx(1)
    two_clusters = torch.cat([x, x + 100])
    assert (compute_manifold_coverage(x, two_clusters), compute_manifold_coverage(two_clusters, x)) == (1, 0.5)


def test_fid_matches_scipy_matrix_square_root():
    from scipy.linalg import sqrtm

    a, b = (
        torch.randn(80, 5, generator=create_generator(seed)) @ torch.randn(5, 5, generator=create_generator(seed + 9))
        for seed in (1, 2)
    )
    covariance_a, covariance_b = np.cov(a.T), np.cov(b.T)
    expected = (a.mean(0) - b.mean(0)).square().sum().item() + np.trace(
        covariance_a + covariance_b - 2 * sqrtm(covariance_a @ covariance_b).real
    )
    assert compute_frechet_distance(a, b) == pytest.approx(expected, rel=1e-5)
