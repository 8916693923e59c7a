"""The LCM and DMD2 objectives, against closed forms and on a known distribution."""

from dataclasses import replace

import pytest
import torch
from diffusers import DDIMScheduler
from tiny_image_models import create_tiny_unet
from toy import (
    MODES,
    SCHEDULE,
    compute_mode_fractions,
    create_context,
    create_toy_denoiser,
    sample_points,
    train_objective,
    train_toy_teacher,
)

from acc3d.backbones.unet2d import UNet2DBackbone
from acc3d.diffusion.denoiser import Denoiser
from acc3d.diffusion.losses import compute_distribution_matching_loss
from acc3d.diffusion.parameterization import PARAMETERIZATIONS
from acc3d.diffusion.samplers import Sampler
from acc3d.models.discriminator import Discriminators
from acc3d.objectives.dmd2 import Dmd2Config, Dmd2Objective, create_trainable_teacher_copy
from acc3d.objectives.lcm import LcmConfig, LcmObjective
from acc3d.objectives.optimizers import get_trainable_parameters
from acc3d.rng import SeededRng
from acc3d.training.config import LoraConfig
from acc3d.training.networks import make_student


def create_objective(objective_class, settings, teacher=None, **context_fields):
    teacher = teacher or create_toy_denoiser()
    student = teacher.replace_network(make_student(teacher.network, LoraConfig()))
    return objective_class(create_context(student, teacher, **context_fields), settings)


@pytest.fixture
def predictions(monkeypatch):
    """Return a list that records each outermost `predict_x0` call as (network, x, t, guidance, x0)."""
    calls, predict_x0 = [], Denoiser.predict_x0

    def record_prediction(self, x, t, condition, noise, guidance=1, **options):
        call_index = len(calls)
        output = predict_x0(self, x, t, condition, noise, guidance, **options)
        calls[call_index:] = [(self.network, x, t, guidance, output.x0)]
        return output

    monkeypatch.setattr(Denoiser, "predict_x0", record_prediction)
    return calls


def test_lcm_pair_is_a_guided_ddim_step_with_the_boundary_condition(predictions):
    settings = LcmConfig(skipping_step=200, distance="l2", target_ema=0.9)
    objective = create_objective(LcmObjective, settings, teacher_sampler=Sampler(guidance=3.0))
    _, loss = next(objective.compute_losses(range(64), 0, SeededRng(0)))["network"]["consistency"]
    (_, x_high, t_high, student_guidance, x0_student), teacher_call, (target, x_low, t_low, _, x0_target) = predictions
    assert set(t_high.tolist()) == {199, 399, 599, 799, 999} and torch.equal(t_low, (t_high - 200).clamp(min=0))
    assert (student_guidance, teacher_call[3]) == (1, 3) and target is objective.ema_models["target"][0]
    (alpha_high, sigma_high), (alpha_low, sigma_low) = (SCHEDULE.get_alpha_sigma(t, x_low) for t in (t_high, t_low))
    x0_teacher = teacher_call[4]
    torch.testing.assert_close(
        x_low, alpha_low * x0_teacher + sigma_low * (x_high - alpha_high * x0_teacher) / sigma_high
    )
    x0_target[t_low == 0] = x_low[t_low == 0]
    torch.testing.assert_close(loss, (x0_student - x0_target).square().flatten(1).mean(1))


def test_lcm_learns_the_solution_of_the_teachers_ode():
    teacher = train_toy_teacher()
    settings = LcmConfig(steps=250, batch_size=16, accumulate=1, optimizer="muon", learning_rate=3e-3, decay_share=1)
    objective = create_objective(
        LcmObjective, replace(settings, skipping_step=100, distance="l2"), teacher, first_timestep=600
    )
    train_objective(objective)
    ode_solutions = sample_points(teacher, Sampler(steps=50, guidance=1.0, eta=0.0), 100)
    sampler = objective.create_sampler(150)
    trained_error, untrained_error = (
        (sample_points(denoiser, replace(sampler, steps=1), 100) - ode_solutions).norm(dim=1).mean()
        for denoiser in (objective.student, teacher)
    )
    assert trained_error < untrained_error / 3
    mode_fractions = compute_mode_fractions(sample_points(objective.student, sampler, 100))
    assert mode_fractions.sum() > 0.3 and mode_fractions.min() > mode_fractions.sum() / 20


def test_distribution_matching_gradient_is_the_normalized_score_difference():
    x0 = torch.zeros(2, 4, requires_grad=True)
    x0_real_score, x0_fake_score = torch.tensor([[2.0], [-4.0]]).expand(2, 4), torch.ones(2, 4, requires_grad=True)
    compute_distribution_matching_loss(x0, x0_real_score, x0_fake_score).sum().backward()
    assert (4 * x0.grad).tolist() == [[(1 - 2) / 2] * 4, [(1 + 4) / 4] * 4] and x0_fake_score.grad is None


def test_dmd2_matches_the_mixture_without_its_gan():
    teacher = train_toy_teacher()
    settings = Dmd2Config(
        steps=250, batch_size=8, accumulate=1, decay_share=0.5, learning_rate=1e-3, fake_score_rate_factor=4
    )
    settings = replace(settings, generator_every=2, second_timestep_fraction=0.25, adversarial_weight=0)
    objective = create_objective(Dmd2Objective, settings, teacher, first_timestep=400)
    train_objective(objective)
    trained_points, untrained_points = (
        sample_points(denoiser, objective.sampler, 100) for denoiser in (objective.student, teacher)
    )
    assert compute_mode_fractions(trained_points).sum() > max(0.3, 2 * compute_mode_fractions(untrained_points).sum())
    assert torch.cdist(trained_points, MODES).argmin(dim=1).bincount().min() > len(trained_points) / 12


def test_dmd2_updates_student_once_in_five_updates_of_fake_score_and_heads():
    objective = create_objective(Dmd2Objective, Dmd2Config(steps=6, accumulate=1))
    step_metrics = train_objective(objective)
    assert ["network_grad_norm" in metrics for metrics in step_metrics] == [True, False, False, False, False, True]
    assert all(metrics["fake_score_grad_norm"] * metrics["discriminators_grad_norm"] > 0 for metrics in step_metrics)
    # The two scores are still equal, so the student's first gradient is the GAN's alone.
    assert step_metrics[0]["distribution_matching"] == 0 < step_metrics[0]["network_grad_norm"]
    assert objective.create_sampler(100).get_timesteps(SCHEDULE) == [999, 500]


def test_dmd2_second_step_input_is_the_students_own_sample(predictions, monkeypatch):
    monkeypatch.setattr(SeededRng, "choose_branch", lambda *_: False)
    objective = create_objective(Dmd2Objective, Dmd2Config(adversarial_weight=0), teacher_sampler=Sampler(guidance=3.0))
    with torch.no_grad():
        objective.network.conv_out.bias += 10  # far from the data
    next(objective.compute_losses(range(200), 0, SeededRng(0)))
    (*_, x0_first), (_, x_second, t_second, _, x0_second), fake_call, teacher_call = predictions
    assert not x0_first.requires_grad and x0_second.requires_grad
    for x, x0, t in ((x_second, x0_first, t_second), (fake_call[1], x0_second, fake_call[2])):
        assert SCHEDULE.predict_epsilon(x, x0, t).square().mean().item() == pytest.approx(1, abs=0.1)
    assert (fake_call[3], teacher_call[3]) == (1, 3) and fake_call[1] is teacher_call[1]


@pytest.mark.parametrize("prediction_type", PARAMETERIZATIONS)
def test_fake_score_loss_is_the_error_of_the_network_output(prediction_type):
    parameterization = PARAMETERIZATIONS[prediction_type]
    teacher = replace(create_toy_denoiser(), parameterization=parameterization)
    objective = create_objective(Dmd2Objective, Dmd2Config(adversarial_weight=0), teacher)
    x, t = torch.ones(2, 3), torch.tensor([100, 900])
    x0_estimate, x0 = (parameterization.compute_x0(SCHEDULE, output, x, t) for output in (x + 2, x))
    assert objective._compute_denoising_loss(x0_estimate, x0, t).tolist() == pytest.approx([4, 4])


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_fake_score_starts_from_the_teacher_and_not_from_a_trained_student(lora_rank):
    teacher = create_tiny_unet().requires_grad_(False)
    student = make_student(teacher, LoraConfig(rank=lora_rank), UNet2DBackbone.lora_targets)
    for weight in get_trainable_parameters(student).values():
        weight.data += 0.1
    network, x = create_trainable_teacher_copy(student, teacher), torch.ones(1, 3, 8, 8)
    assert torch.equal(network(x, 5).sample, teacher(x, 5).sample)
    assert not torch.equal(student(x, 5).sample, teacher(x, 5).sample)
    assert get_trainable_parameters(network).keys() == get_trainable_parameters(student).keys()
    assert (network.conv_in.weight is teacher.conv_in.weight) == bool(lora_rank)


def test_feature_extraction_skips_the_up_path():
    denoiser, up_block_calls = UNet2DBackbone(create_tiny_unet(), DDIMScheduler()).create_denoiser(), []
    x = torch.rand(2, 1, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    denoiser.network.up_blocks[0].register_forward_pre_hook(lambda *_: up_block_calls.append(True))
    features = denoiser.extract_features(x, 10, {}, None)
    assert not up_block_calls
    torch.testing.assert_close(features, denoiser.predict_x0(x, 10, {}, None, return_features=True).features)


def test_patch_head_sees_detail_that_pooling_removes():
    checkerboard = torch.tensor([[1.0, -1], [-1, 1]]).repeat(1, 8, 4, 4)
    features = {"color": [torch.cat([checkerboard, 0 * checkerboard]), torch.ones(2, 16, 2, 2)]}
    torch.manual_seed(0)
    pooled_logits, patch_logits = (
        Discriminators(features, create_tiny_unet(), head_type=head_type)(features, 2)
        for head_type in ("pooled", "patch")
    )
    assert (pooled_logits.shape, patch_logits.shape) == ((2, 1, 1), (2, 1, 2 * 2 * 2))
    assert torch.allclose(*pooled_logits, atol=1e-6) and not torch.allclose(*patch_logits, atol=1e-2)
