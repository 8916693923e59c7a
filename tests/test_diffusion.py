"""Schedules, samplers and losses against closed forms, and the small models' codec and silhouette inflation."""

import math

import pytest
import torch
from torch.nn import functional
from toy import SCHEDULE

from acc3d import Acc3DError
from acc3d.backbones.cross_domain import to_objects, to_rows
from acc3d.cameras import ROTATIONS, compute_pixel_centers
from acc3d.diffusion import losses
from acc3d.diffusion.noise import create_noise_source
from acc3d.diffusion.parameterization import PARAMETERIZATIONS
from acc3d.diffusion.samplers import Sampler, create_student_sampler
from acc3d.diffusion.schedule import DiscreteSchedule
from acc3d.metrics.patches import compute_patch_cdfs, compute_patch_distance
from acc3d.models.codec import PatchCodec
from acc3d.models.inflation import inflate_cutout
from acc3d.models.latents import decode_latents, encode_images
from acc3d.models.unet import Shortcut
from acc3d.training.networks import zero_init_layers


def create_generator(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize("prediction_type", ["v_prediction", "epsilon", "sample"])
def test_exact_prediction_converts_to_x0(prediction_type):
    (x0, eps), t = torch.randn(2, 3, 5, generator=create_generator()), torch.tensor([0, 400, 900])
    schedule = SCHEDULE
    alpha, sigma = schedule.get_alpha_sigma(t, x0)
    output = {"v_prediction": alpha * eps - sigma * x0, "epsilon": eps, "sample": x0}[prediction_type]
    torch.testing.assert_close(
        PARAMETERIZATIONS[prediction_type].compute_x0(schedule, output, schedule.add_noise(x0, eps, t), t),
        x0,
        atol=1e-4,
        rtol=0,
    )


@pytest.mark.parametrize(
    "sampler", [Sampler(steps=250), Sampler(steps=250, eta=0.0), Sampler("dpm_heun", 99, 1.0, 0.0)]
)
def test_samplers_recover_gaussian_from_exact_denoiser(sampler):
    mean, std = 0.7, 0.5

    def denoise(x, t):
        alpha, sigma = SCHEDULE.get_alpha_sigma(t, x)
        return mean + alpha * std**2 / (alpha**2 * std**2 + sigma**2) * (x - alpha * mean)

    noise = create_noise_source([create_generator()], torch.device("cpu"))
    samples = sampler(denoise, noise(20_000), SCHEDULE, noise)
    assert (samples.mean().item(), samples.std().item()) == pytest.approx((mean, std), abs=0.025)


def test_sampler_timesteps_match_expected_values():
    timesteps = [
        Sampler("renoise", n, 1, 0, create_student_sampler(999, 300).timesteps).get_timesteps(SCHEDULE)
        for n in (1, 2, 4, 6)
    ]
    assert timesteps == [[999], [999, 300], [999, 300, 200, 100], [999, 300, 240, 180, 120, 60]]
    assert Sampler(steps=4).get_timesteps(DiscreteSchedule(SCHEDULE.alphas_cumprod, timestep_spacing="trailing")) == [
        999,
        749,
        499,
        249,
    ]


@pytest.mark.parametrize(
    "settings", [{"steps": 0}, {"steps": 10**6}, {"eta": 2}, {"guidance": math.nan}, {"method": "euler"}, {"lean": 2}]
)
def test_invalid_sampler_setting_is_named_in_error(settings):
    with pytest.raises(Acc3DError, match=next(iter(settings)).replace("method", "sampler")):
        Sampler(**settings)


def test_row_order_is_domain_object_view():
    x = torch.arange(3 * 12).view(3, 12)
    assert to_rows(x)[(1 * 3 + 2) * 6 + 4] == x[2, 6 + 4]
    assert torch.equal(to_objects(to_rows(x)), x)


def test_l1_distance_detaches_target():
    student, target = (torch.randn(2, 12, 4, generator=create_generator(seed), requires_grad=True) for seed in (0, 1))
    losses.compute_l1_distance(student, target).sum().backward()
    assert target.grad is None
    torch.testing.assert_close(student.grad, (student - target).detach().sign() / 48)


def test_adversarial_losses_match_closed_forms():
    zero_logits, large_logits = torch.zeros(1, 2, 6), torch.full((1, 2, 6), 30.0)
    assert losses.compute_generator_loss(zero_logits).item() == pytest.approx(math.log(2))
    assert losses.compute_generator_loss(-large_logits).item() == pytest.approx(30)
    assert losses.compute_discriminator_loss(zero_logits, zero_logits).item() == pytest.approx(2 * math.log(2))
    assert losses.compute_discriminator_loss(large_logits, -large_logits).item() == pytest.approx(0, abs=1e-9)


def test_min_snr_weight_is_clamped_at_gamma():
    weights = losses.compute_min_snr_weight(torch.tensor([0.6, 0.96]), torch.tensor([0.8, 0.28]))
    assert weights.tolist() == pytest.approx([0.5625, 5])


def test_codec_reconstructs_constant_patches_exactly():
    flat_patches = functional.interpolate(torch.rand(20, 3, 4, 4, generator=create_generator()), scale_factor=4)
    codec = PatchCodec(4, 3).fit(flat_patches * 2 - 1)
    torch.testing.assert_close(
        decode_latents(codec, encode_images(codec, flat_patches * 2 - 1)), flat_patches.movedim(1, -1)
    )
    assert not encode_images(codec, torch.ones(1, 3, 16, 16)).any()


def create_disk(radius=0.4, center=0.0):
    x = torch.tensor(compute_pixel_centers(64), dtype=torch.float32).expand(64, 64)
    return x, -x.T, (x - center) ** 2 + x.T**2 < radius**2


def test_disk_inflates_to_sphere():
    x, y, mask = create_disk()
    images = inflate_cutout(torch.stack([x + 0.5, 0 * x, 0 * x, mask], dim=-1))
    camera_normals = torch.stack([x, y, (0.16 - x**2 - y**2).clamp(min=0).sqrt()], dim=-1) / 0.4
    interior = create_disk(0.3)[2]
    for normals, colors, rotation in zip(images[:6], images[6:], torch.tensor(ROTATIONS).float(), strict=True):
        expected = camera_normals @ rotation
        assert ((colors[..., 1] == 0) & mask).sum() / ((colors[..., 1] == 0) | mask).sum() > 0.95
        assert ((normals * 2 - 1) * expected).sum(-1)[interior].mean() > math.cos(math.radians(8))
        assert (colors[..., 0] - (0.4 * expected[..., 0] + 0.5))[interior].abs().max() < 0.03  # red encodes x


def test_empty_cutout_inflates_to_white_images():
    assert (inflate_cutout(torch.zeros(16, 16, 4)) == 1).all()


def test_patch_distance_penalizes_blur():
    def render_disks(seed):
        parameters = torch.rand(100, 5, generator=create_generator(seed))
        images = [
            1 - create_disk(0.2 + 0.1 * row[0], 0.3 * row[1] - 0.15)[2][..., None] * (0.5 + row[2:] / 2)
            for row in parameters
        ]
        return torch.stack(images)

    def compute_distance(images):
        cdfs = (compute_patch_cdfs((255 * each.clamp(0, 1)).round().byte().numpy()) for each in (images, ground_truth))
        return compute_patch_distance(*(each[None] for each in cdfs)).item()

    ground_truth, independent_images = render_disks(0), render_disks(1)
    mean_images = ground_truth.mean(dim=0).expand_as(ground_truth)
    assert (mean_images - ground_truth).square().mean() < (
        independent_images - ground_truth
    ).square().mean()  # PSNR prefers the blur
    assert compute_distance(ground_truth) == 0 and compute_distance(torch.ones_like(ground_truth)) == pytest.approx(1)
    assert compute_distance(independent_images) < compute_distance(mean_images) / 4
    assert (
        compute_distance(independent_images)
        < compute_distance(ground_truth + 0.05 * torch.randn(ground_truth.shape, generator=create_generator())) / 2
    )


@pytest.mark.parametrize("eta", [0.0, 1.0])
def test_temperature_scales_initial_and_step_noise(eta):
    def sample_latents(temperature):
        noise = create_noise_source([torch.Generator().manual_seed(0)], torch.device("cpu"))
        return Sampler(steps=5, eta=eta, temperature=temperature)(lambda x, t: x / 2, noise(8), SCHEDULE, noise)

    torch.testing.assert_close(sample_latents(0.5), sample_latents(1.0) / 2)


def test_lean_adds_first_prediction_to_initial_noise():
    def denoise(x, t):
        return torch.full_like(x, 2.0) if t == Sampler(steps=5).get_timesteps(SCHEDULE)[0] else x.tanh()

    z = torch.randn(1, 8, generator=create_generator())
    shifted, unshifted = (Sampler(steps=5, eta=0.0, lean=lean) for lean in (0.25, 0.0))
    torch.testing.assert_close(shifted(denoise, z, SCHEDULE, None), unshifted(denoise, z + 0.5, SCHEDULE, None))


def test_shortcut_returns_gated_sum_of_noisy_and_condition_latents():
    shortcut, sample = Shortcut(3, 5, channel_count=2), torch.randn(12, 7, 4, 4, generator=create_generator())
    zero_init_layers(shortcut, "by_")
    shortcut.by_place.bias.data = torch.tensor([1.0, 0, 0, 0])
    shortcut.by_picture.bias.data = torch.tensor([0, 0, 0.5, 2])
    expected = torch.stack([sample[:, 0] + sample[:, 2] / 2, 2 * sample[:, 3]], dim=1)
    torch.testing.assert_close(shortcut(sample, torch.ones(12, 3, 4, 4), torch.ones(12, 5)), expected)


def test_codec_floor_decodes_only_small_latents_to_white():
    images = torch.rand(4, 3, 16, 16, generator=torch.Generator().manual_seed(0)) - 1
    baseline_codec, floor_codec = (PatchCodec(floor=floor).fit(images) for floor in (0.0, 0.18))
    latents = baseline_codec.encode(images).latent_dist.mode()
    assert torch.equal(floor_codec.decode(latents).sample, baseline_codec.decode(latents).sample)
    assert (floor_codec.decode(latents / 50).sample == 1).all() and (
        baseline_codec.decode(latents / 50).sample < 1
    ).any()
