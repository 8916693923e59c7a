"""The training objectives, on a network and a distribution that are small enough to have known results."""

import copy
from dataclasses import replace

import pytest
import torch
from accelerate import Accelerator
from toy import (
    SCHEDULE,
    GaussianMixture,
    compute_mode_fractions,
    create_context,
    create_toy_denoiser,
    sample_points,
    train_objective,
    train_toy_teacher,
)

from acc3d import Acc3DError
from acc3d.backbones.cross_domain import to_objects
from acc3d.backbones.mini import gather_counterparts
from acc3d.diffusion.parameterization import VelocityPrediction
from acc3d.diffusion.samplers import Sampler, create_student_sampler
from acc3d.models.discriminator import Discriminators
from acc3d.objectives.cache import TensorCache
from acc3d.objectives.edge import EdgeConfig, EdgeObjective
from acc3d.objectives.optimizers import orthogonalize_matrices
from acc3d.objectives.teacher import TeacherConfig, TeacherObjective
from acc3d.objectives.warmup import WarmupConfig, WarmupObjective
from acc3d.rng import SeededRng, create_seeded_generator, get_example_index
from acc3d.training.config import LoraConfig
from acc3d.training.loop import run_updates
from acc3d.training.networks import make_student

LOSS_TERMS = ("consistency", "anchor", "distillation", "adversarial")
UNGUIDED_SAMPLER = Sampler(guidance=1.0)
TOY_OPTIMIZER = {"batch_size": 2, "accumulate": 1, "optimizer": "muon", "learning_rate": 3e-4, "decay_share": 0.5}


@pytest.fixture
def teacher():
    denoiser = create_toy_denoiser()
    denoiser.network.requires_grad_(False)
    return denoiser


def create_student(teacher):
    return teacher.replace_network(make_student(teacher.network, LoraConfig()))


def create_warmup_objective(student, teacher, cache_directory, **settings):
    cache = TensorCache(cache_directory, torch.device("cpu"))
    return WarmupObjective(create_context(student, teacher, cache=cache), WarmupConfig(**TOY_OPTIMIZER | settings))


def create_edge_objective(student, teacher, only_term=None, **settings):
    weights = {f"{term}_weight": float(only_term in (None, term)) for term in LOSS_TERMS}
    paper_settings = {"pair": "teacher", "reuse_noise": False, "judge_second_step": 0.0}
    toy_settings = TOY_OPTIMIZER | {"discriminator_rate": 5e-4, "discriminator_every": 1}
    config = EdgeConfig(**weights | paper_settings | toy_settings | settings)
    return EdgeObjective(create_context(student, teacher), config)


def compute_network_losses(objective, *arguments):
    """Return the network's loss terms from all loss groups of a micro-batch."""
    return {
        name: term
        for loss_group in objective.compute_losses(*arguments)
        for name, term in loss_group["network"].items()
    }


def flatten_weights(module):
    return torch.nn.utils.parameters_to_vector(module.parameters()).detach().clone()


def record_forward_passes(network):
    """Return a list that records each forward pass of `network` as (x_t, t, condition, x0), with one t per object."""
    passes = []

    def record_forward_pass(_, inputs, output):
        sample, t = to_objects(inputs[0]).detach(), to_objects(inputs[1])[:, 0]
        x0 = VelocityPrediction().compute_x0(SCHEDULE, to_objects(output.sample).detach(), sample[:, :, :2], t)
        passes.append((sample[:, :, :2], t, sample[:, :, 2:], x0))

    network.register_forward_hook(record_forward_pass)
    return passes


def sample_ground_truth(object_count):
    """Return the first batch that an objective samples from `SeededRng(0)`."""
    return GaussianMixture().get_batch(range(object_count), [SeededRng(0).generator] * object_count).x0


def assert_unit_noise(x, x0, t):
    eps = SCHEDULE.predict_epsilon(x, x0, t)
    for timestep_mask in (t <= t.median(), t >= t.median()):
        assert eps[timestep_mask].std().item() == pytest.approx(1, abs=0.05)
        assert eps[timestep_mask].mean().item() == pytest.approx(0, abs=0.06)


@pytest.mark.parametrize("term", ["regression", *LOSS_TERMS])
def test_each_loss_updates_student_and_not_teacher(teacher, term, tmp_path):
    student, initial_weights = create_student(teacher), flatten_weights(teacher.network)
    teacher.network.requires_grad_(True)  # so that a gradient could reach it
    settings = {"steps": 2, "weight_decay": 0.0}
    objective = (
        create_warmup_objective(student, teacher, tmp_path, **settings)
        if term == "regression"
        else create_edge_objective(student, teacher, term, **settings)
    )
    assert all(metrics[term] > 0 and metrics["network_grad_norm"] > 0 for metrics in train_objective(objective))
    assert not torch.equal(flatten_weights(student.network), initial_weights)
    assert torch.equal(flatten_weights(teacher.network), initial_weights)
    assert all(weight.grad is None for weight in teacher.network.parameters())


def test_teacher_objective_noise_matches_timestep():
    denoiser = create_toy_denoiser()
    passes = record_forward_passes(denoiser.network)
    compute_network_losses(
        TeacherObjective(create_context(denoiser), TeacherConfig(ema=0, drop_condition=0.25)),
        range(400),
        0,
        SeededRng(0),
    )
    ((x, t, condition, _),) = passes
    assert t.min() < 20 and t.max() > 980
    assert_unit_noise(x, sample_ground_truth(400), t)
    assert (condition.flatten(1) == 0).all(dim=1).float().mean().item() == pytest.approx(0.25, abs=0.07)


def test_warmup_regresses_onto_six_teacher_steps_from_the_same_noise_and_caches_them(teacher, tmp_path):
    student = create_student(teacher)
    teacher_passes, student_passes, objective = (
        record_forward_passes(teacher.network),
        record_forward_passes(student.network),
        create_warmup_objective(student, teacher, tmp_path),
    )
    first = compute_network_losses(objective, range(100), 0, SeededRng(0))["regression"][1]
    assert [int(t[0]) for _, t, *_ in teacher_passes] == [831, 665, 499, 333, 167, 1]
    ((z, t, _, x0_one_step),) = student_passes
    assert (t == 999).all() and torch.equal(z, teacher_passes[0][0])
    assert z.std().item() == pytest.approx(1, abs=0.05)
    torch.testing.assert_close(first, (x0_one_step - teacher_passes[-1][3]).abs().flatten(1).mean(1), atol=0.03, rtol=0)
    cached_losses = compute_network_losses(objective, [7, 3], 5, SeededRng(1))["regression"][1]
    assert len(teacher_passes) == 6
    torch.testing.assert_close(cached_losses, first[[7, 3]])


@pytest.mark.parametrize("pair", ["teacher", "shared_noise"])
def test_edge_objective_noise_matches_timesteps(teacher, pair):
    student = create_student(teacher)
    objective = create_edge_objective(student, teacher, pair=pair, t_star=300)
    teacher_passes, student_passes, x0 = (
        record_forward_passes(teacher.network),
        record_forward_passes(student.network),
        sample_ground_truth(400),
    )
    terms = compute_network_losses(objective, range(400), 0, SeededRng(0))
    (x_high, t_high, *_), (x_low, t_low, *_), (z, start, _, x0_one_step), (x_t, t, _, x0_corrected) = student_passes

    assert (
        (t_low >= 0) & (t_high - t_low >= 1) & (t_high - t_low <= 49) & (t_high <= 300)
    ).all() and t_high.max() > 290
    assert_unit_noise(x_high, x0, t_high)
    x0_direction = teacher_passes[0][3] if pair == "teacher" else x0
    torch.testing.assert_close(
        x_low, SCHEDULE.add_noise(x0_direction, SCHEDULE.predict_epsilon(x_high, x0_direction, t_high), t_low)
    )

    assert (start == 999).all() and z.std().item() == pytest.approx(1, abs=0.05)
    assert t.max() <= 300
    assert_unit_noise(x_t, x0_one_step, t)  # the target is computed from this same sample
    torch.testing.assert_close(terms["distillation"][1], (x0_one_step - x0_corrected).abs().flatten(1).mean(1))

    (fake, fake_level, fake_condition, _), (real, real_level, real_condition, _) = teacher_passes[-2:]
    assert fake_level.min() == 10 and fake_level.max() == 49 and torch.equal(fake_level, real_level)
    assert_unit_noise(fake, x0_one_step, fake_level)
    assert_unit_noise(real, x0, real_level)
    assert torch.equal(fake_condition, real_condition)  # otherwise the condition would distinguish real from fake


def test_second_step_can_reuse_noise_and_be_discriminator_input(teacher):
    student = create_student(teacher)
    objective = create_edge_objective(student, teacher, "adversarial", reuse_noise=True, judge_second_step=1.0)
    teacher_passes, student_passes = record_forward_passes(teacher.network), record_forward_passes(student.network)
    compute_network_losses(objective, range(400), 0, SeededRng(0))
    (z, _, _, x0_one_step), (x_t, t, _, x0_corrected) = student_passes
    torch.testing.assert_close(x_t, SCHEDULE.add_noise(x0_one_step, z, t))
    assert_unit_noise(teacher_passes[0][0], x0_corrected, teacher_passes[0][1])


def test_each_discriminator_gets_only_its_own_modality(teacher):
    objective = create_edge_objective(create_student(teacher), teacher)
    x0, condition, _ = GaussianMixture().get_batch(range(3), [SeededRng(0).generator] * 3)
    x0.requires_grad_(True)
    logits = objective.heads(teacher.predict_x0(x0, 20, condition, None, return_features=True).features, 3)
    for index, (domain, image_indices) in enumerate({"normal": range(6), "color": range(6, 12)}.items()):
        heads = {name: head.layers[-1].weight for name, head in objective.heads.heads.items()}
        input_gradient, *head_gradients = torch.autograd.grad(
            logits[1, index].sum(), [x0, *heads.values()], retain_graph=True
        )
        assert input_gradient.flatten(2).any(dim=2).nonzero().tolist() == [
            [1, image_index] for image_index in image_indices
        ]
        assert [name for name, gradient in zip(heads, head_gradients, strict=True) if gradient.any()] == [domain]


@pytest.mark.parametrize("size", [1, 4, 6, 8, 32])
def test_discriminators_support_any_feature_size(size):
    features = [
        torch.randn(12, width, side_length, side_length)
        for width, side_length in [(12, size), (8, 2 * size), (4, 2 * size)]
    ]
    by_modality = {"normal": features, "color": features}
    assert Discriminators(by_modality, torch.nn.GroupNorm(4, 4))(by_modality, 2).shape == (2, 2, 6)


def test_generator_loss_does_not_update_discriminators(teacher):
    objectives = [create_edge_objective(create_student(teacher), teacher, steps=1) for _ in range(2)]
    objectives[1].heads.load_state_dict(objectives[0].heads.state_dict())
    objectives[1].settings = replace(objectives[1].settings, adversarial_weight=100.0)
    initial_weights = flatten_weights(objectives[0].heads)
    norms = [train_objective(objective)[0]["discriminators_grad_norm"] for objective in objectives]
    assert norms[0] == norms[1]
    assert not torch.equal(flatten_weights(objectives[0].heads), initial_weights)


def test_discriminator_every_sets_update_interval(teacher):
    step_metrics = train_objective(
        create_edge_objective(create_student(teacher), teacher, steps=6, discriminator_every=5)
    )
    assert ["discriminator" in metrics for metrics in step_metrics] == [True, False, False, False, False, True]


def test_target_network_is_ema_of_student(teacher):
    student, start = create_student(teacher), flatten_weights(teacher.network)
    objective = create_edge_objective(student, teacher, steps=1, target_ema=0.05, learning_rate=0.1)
    train_objective(objective)
    torch.testing.assert_close(
        flatten_weights(objective.target.network), torch.lerp(start, flatten_weights(student.network), 0.95)
    )


def test_non_finite_loss_does_not_update_weights():
    denoiser = create_toy_denoiser()
    denoiser.network.register_forward_hook(lambda _, __, output: output._replace(sample=output.sample * torch.nan))
    initial_weights = flatten_weights(denoiser.network)
    with pytest.raises(Acc3DError, match="diverged at update 1"):
        train_objective(TeacherObjective(create_context(denoiser), TeacherConfig(steps=1)))
    assert torch.equal(flatten_weights(denoiser.network), initial_weights)


def test_non_finite_batch_is_skipped_and_training_continues():
    denoiser, factors = create_toy_denoiser(), iter([1, torch.inf, 1])
    denoiser.network.register_forward_hook(lambda _, __, output: output._replace(sample=output.sample * next(factors)))
    objective = TeacherObjective(create_context(denoiser), TeacherConfig(steps=3))
    first, skipped, last = (
        flatten_weights(denoiser.network) for _ in run_updates(objective, Accelerator(), range(3), 0)
    )
    assert torch.equal(first, skipped) and not torch.equal(skipped, last) and last.isfinite().all()


def test_fp16_reduces_loss_scale_until_gradient_is_finite_and_then_matches_fp32():
    def compute_gradient_norms(precision):
        objective = TeacherObjective(create_context(create_toy_denoiser()), TeacherConfig(steps=30, learning_rate=1e-9))
        objective.load_state_dict(objective.state_dict() | {"loss_scale/network": torch.tensor(2.0**24)})
        gradient_norms = [
            metrics["network_grad_norm"] for metrics in run_updates(objective, Accelerator(), range(30), 0, precision)
        ]
        return torch.tensor(gradient_norms), objective.state_dict()["loss_scale/network"]

    (fp16_norms, loss_scale), (fp32_norms, _) = compute_gradient_norms("fp16"), compute_gradient_norms("fp32")
    is_finite = fp16_norms.isfinite()
    assert not is_finite[0] and is_finite.sum() > 15 and loss_scale == 2.0 ** (24 - (~is_finite).sum())
    torch.testing.assert_close(fp16_norms[is_finite], fp32_norms[is_finite], rtol=0.02, atol=0)


def test_data_position_is_preserved_when_batch_size_changes(monkeypatch):
    visited_indices, original_get_batch = [], GaussianMixture.get_batch
    monkeypatch.setattr(
        GaussianMixture,
        "get_batch",
        lambda self, indices, rng: visited_indices.extend(indices) or original_get_batch(self, indices, rng),
    )
    first, second = (
        TeacherObjective(create_context(create_toy_denoiser()), TeacherConfig(steps=4, batch_size=batch_size))
        for batch_size in (3, 5)
    )
    list(run_updates(first, Accelerator(), range(2), 0))
    second.load_state_dict(first.state_dict())
    list(run_updates(second, Accelerator(), range(2, 4), 0))
    assert visited_indices == [get_example_index(position, 1000, 0, "teacher") for position in range(16)]


def test_consistency_every_preserves_mean_weight(teacher):
    objective = create_edge_objective(create_student(teacher), teacher, consistency_every=2)
    even, odd = (compute_network_losses(objective, range(2), step, SeededRng(0)) for step in (0, 1))
    assert even["consistency"][0] == 2 and even.keys() - odd.keys() == {"consistency"}


def test_ablations_share_discriminator_head_and_regress_onto_ground_truth(teacher, tmp_path):
    heads = create_edge_objective(create_student(teacher), teacher, shared_discriminator=True).heads.heads
    assert heads["normal"] is heads["color"]
    student = create_student(teacher)
    student_passes, teacher_passes = record_forward_passes(student.network), record_forward_passes(teacher.network)
    loss = compute_network_losses(
        create_warmup_objective(student, teacher, tmp_path, target="truth"), [3], 0, SeededRng(0)
    )["regression"][1]
    ground_truth = GaussianMixture().get_batch([0], [create_seeded_generator("pair", 3)]).x0
    assert not teacher_passes and loss.item() == pytest.approx(
        (student_passes[0][3] - ground_truth).abs().mean().item()
    )


def test_counterparts_are_images_with_same_silhouette():
    x = torch.randn(2, 12, 1, 4, 4)
    right_normals, diagonal_color = gather_counterparts(x)[1, 2], gather_counterparts(x)[1, 7]
    assert torch.equal(right_normals, torch.cat([x[1, 8], x[1, 4].flip(-1), x[1, 10].flip(-1)]))
    assert torch.equal(diagonal_color, torch.cat([x[1, 1], torch.zeros(2, 4, 4)]))


def test_every_epoch_visits_every_example_once_in_a_new_order():
    first, second = ([get_example_index(start + i, 50, 0) for i in range(50)] for start in (0, 50))
    assert sorted(first) == sorted(second) == list(range(50)) and first != second


@pytest.mark.parametrize("shape", [(8, 40), (40, 8)])
def test_muon_orthogonalizes_update(shape):
    u, _, v = torch.linalg.svd(torch.randn(shape, generator=torch.Generator().manual_seed(0)), full_matrices=False)
    matrix = u * torch.logspace(0, -2, 8) @ v
    singular_values = u.T @ orthogonalize_matrices(torch.stack([100 * matrix.flip(0), matrix]))[1] @ v.T
    torch.testing.assert_close(singular_values, torch.diag(singular_values.diag()), atol=1e-3, rtol=0)
    assert ((singular_values.diag() > 0.65) & (singular_values.diag() < 1.25)).all()


def test_two_student_steps_outperform_six_teacher_steps_on_known_distribution(tmp_path):
    teacher = train_toy_teacher()
    student = create_student(teacher)
    train_objective(
        create_warmup_objective(student, teacher, tmp_path, steps=200, batch_size=16, pairs=256, learning_rate=5e-3)
    )
    warmup_student = copy.deepcopy(student)
    train_objective(
        create_edge_objective(
            student, teacher, steps=300, batch_size=16, t_star=150, learning_rate=2e-3, discriminator_rate=2e-3
        )
    )

    teacher_coverage = max(
        compute_mode_fractions(sample_points(teacher, replace(UNGUIDED_SAMPLER, steps=6, eta=eta))).sum()
        for eta in (0.0, 1.0)
    )
    student_fractions = compute_mode_fractions(sample_points(student, create_student_sampler(999, 75)))
    assert student_fractions.sum() > 2 * teacher_coverage > 0.2
    assert (
        student_fractions.sum()
        > 2 * compute_mode_fractions(sample_points(warmup_student, create_student_sampler(999, 75))).sum()
    )
    assert student_fractions.min() > student_fractions.sum() / 20  # no mode is dropped
