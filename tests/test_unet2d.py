"""The backbone of stock `UNet2DModel`s, against diffusers' `DDIMPipeline`."""

import json
import shutil

import numpy as np
import pytest
import torch
from diffusers import DDIMPipeline, DDIMScheduler, DDPMScheduler, ScoreSdeVeScheduler
from safetensors.torch import load_file, save_file
from tiny_image_models import create_tiny_unet, save_tiny_unet2d
from toy import create_context, train_objective

from acc3d import Acc3DError, Acc3DPipeline
from acc3d.backbones.registry import locate_model
from acc3d.backbones.unet2d import UNet2DBackbone
from acc3d.diffusion.ddim_schedule import DdimSchedule
from acc3d.models.model_registry import is_cached
from acc3d.models.versions import compute_fingerprint, read_fingerprint
from acc3d.objectives.act import ActConfig, ActObjective
from acc3d.objectives.augment import AugmentConfig
from acc3d.objectives.context import Batch
from acc3d.rng import SeededRng

DDPM_REPOSITORY = "google/ddpm-cifar10-32"


def generate_images(pipeline, **options):
    pipeline.set_progress_bar_config(disable=True)
    return pipeline(batch_size=2, generator=torch.Generator().manual_seed(3), output_type="np", **options).images


def assert_matches_ddim_pipeline(model, reference_model=None, **options):
    actual = generate_images(Acc3DPipeline.from_pretrained(model, device="cpu"), **options)
    expected = generate_images(DDIMPipeline.from_pretrained(reference_model or model), **options)
    assert actual.shape == (*expected.shape[:-1], 3) and np.abs(actual - expected).max() < 1e-4
    assert ((expected > 0) & (expected < 1)).mean() > 0.1  # saturated pixels would match trivially


def test_defaults_match_ddim_pipeline(tiny_unet2d):
    assert_matches_ddim_pipeline(tiny_unet2d)


@pytest.mark.parametrize(
    ("scheduler_config", "unet_config", "options"),
    [
        ({"prediction_type": "v_prediction", "timestep_spacing": "trailing", "rescale_betas_zero_snr": True}, {}, {}),
        ({"beta_schedule": "squaredcos_cap_v2", "timestep_spacing": "linspace"}, {"sample_size": (8, 12)}, {}),
        ({"prediction_type": "sample", "clip_sample": False, "set_alpha_to_one": False, "steps_offset": 1}, {}, {}),
        ({"beta_schedule": "scaled_linear", "clip_sample_range": 0.6}, {"in_channels": 1, "out_channels": 1}, {}),
        ({"thresholding": True, "sample_max_value": 30.0, "dynamic_thresholding_ratio": 0.8}, {}, {"eta": 0.7}),
        ({"num_train_timesteps": 40}, {"time_embedding_type": "learned", "num_train_timesteps": 40}, {}),
    ],
)
def test_scheduler_settings_match_ddim_pipeline(scheduler_config, unet_config, options, tmp_path):
    save_tiny_unet2d(tmp_path, DDIMScheduler(**scheduler_config), **unet_config)
    assert_matches_ddim_pipeline(tmp_path, num_inference_steps=7, **options)


def test_flat_layout_with_deprecated_attention_keys(tiny_unet2d, tmp_path):
    for name in ("model_index.json", "unet/config.json", "scheduler/scheduler_config.json"):
        shutil.copy(tiny_unet2d / name, tmp_path)
    weights = load_file(tiny_unet2d / "unet/diffusion_pytorch_model.safetensors")
    for name, old_name in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
        weights = {key.replace(name, old_name): value for key, value in weights.items()}
    save_file(weights, tmp_path / "diffusion_pytorch_model.safetensors")
    assert_matches_ddim_pipeline(tmp_path, tiny_unet2d, num_inference_steps=2)
    assert read_fingerprint(tmp_path) == compute_fingerprint(weights)


@pytest.mark.skipif(not is_cached(DDPM_REPOSITORY), reason=f"{DDPM_REPOSITORY} is not in the Hub's cache")
def test_published_ddpm_matches_ddim_pipeline():
    from huggingface_hub import snapshot_download

    model_directory = snapshot_download(DDPM_REPOSITORY, allow_patterns=["*.json", "*.safetensors"])
    assert_matches_ddim_pipeline(DDPM_REPOSITORY, model_directory, num_inference_steps=2)


@pytest.mark.parametrize(
    ("scheduler", "unet_config", "message"),
    [
        (None, {"out_channels": 6}, r"must both be 1 or 3, not \(3, 6\)"),
        (None, {"class_embed_type": "timestep"}, "class_embed_type='timestep' is not supported"),
        (None, {"sample_size": None}, "has no sample_size"),
        (ScoreSdeVeScheduler(), {}, "sigma_max and no beta_schedule"),
        (DDPMScheduler(beta_schedule="sigmoid"), {}, "sigmoid is not implemented"),
    ],
)
def test_unsupported_setting_is_named(scheduler, unet_config, message, tmp_path):
    with pytest.raises(Acc3DError, match=message):
        Acc3DPipeline.from_pretrained(save_tiny_unet2d(tmp_path, scheduler, **unet_config), device="cpu")


def test_latent_model_is_rejected(tiny_unet2d, copy_directories):
    index_path = copy_directories(tiny_unet2d) / "model_index.json"
    index_path.write_text(json.dumps(json.loads(index_path.read_text()) | {"vqvae": ["diffusers", "VQModel"]}))
    with pytest.raises(Acc3DError, match="has a vqvae"):
        Acc3DPipeline.from_pretrained(index_path.parent, device="cpu")


def test_explicit_timesteps_step_to_each_other():
    schedule = DdimSchedule.from_scheduler(DDIMScheduler())
    assert schedule.get_step_targets([600, 430, 30]) == [430, 30, schedule.CLEAN_TIMESTEP]


def test_first_timestep_limits_error_gain_of_epsilon_prediction_only():
    unet = create_tiny_unet()
    assert UNet2DBackbone(unet, DDIMScheduler()).first_timestep == 600
    assert UNet2DBackbone(unet, DDIMScheduler(num_train_timesteps=40)).first_timestep == 39
    assert UNet2DBackbone(unet, DDIMScheduler(prediction_type="v_prediction")).first_timestep is None


def test_one_channel_model_encodes_luma_and_returns_features():
    backbone = UNet2DBackbone(create_tiny_unet(in_channels=1, out_channels=1), DDIMScheduler())
    red_images = torch.tensor([1.0, -1, -1]).view(3, 1, 1).expand(2, 1, 3, 8, 8)
    latents = backbone.encode_images(red_images)
    torch.testing.assert_close(backbone.decode_latents(latents), torch.full((2, 1, 8, 8, 3), 0.299))
    features = backbone.create_denoiser().predict_x0(latents, 10, {}, None, return_features=True).features
    assert [tuple(feature.shape) for feature in features["color"]] == [(2, 8, 4, 4), (2, 16, 4, 4), (2, 16, 4, 4)]


@pytest.mark.parametrize("model", ["ddpm-cifar10", DDPM_REPOSITORY])
def test_first_download_states_license(model, tiny_unet2d, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("acc3d.models.model_registry.snapshot_download", lambda *_, **__: tiny_unet2d)
    assert locate_model(model).directory == tiny_unet2d
    assert DDPM_REPOSITORY in caplog.text and "Apache-2.0" in caplog.text


def test_act_stage_trains_a_stock_teacher(tiny_unet2d):
    backbone = Acc3DPipeline.from_pretrained(tiny_unet2d, device="cpu").backbone
    student = backbone.create_denoiser(create_tiny_unet())
    x0 = torch.rand(2, *backbone.latent_shape, generator=torch.Generator().manual_seed(0)) * 2 - 1

    class FixedExamples(list):
        def get_batch(self, indices, generators):
            return Batch(x0[list(indices)], {}, None)

    context = create_context(
        student, backbone.create_denoiser(), examples=FixedExamples(x0), first_timestep=backbone.first_timestep
    )
    objective = ActObjective(context, ActConfig(steps=2, penalty_every=1, augment=AugmentConfig(tau=0, step=1)))
    _, metrics = train_objective(objective)
    assert metrics["augmentation"] == objective.state_dict()["augmentation"][0] == 1
    inputs = objective.adversary.prepare_input(x0, x0, None, SeededRng(0))
    assert inputs.shape == x0.shape and not torch.allclose(inputs, x0, atol=0.1)
    assert min(metrics[name] for name in ("penalty", "network_grad_norm", "discriminator_grad_norm")) > 0
    assert objective.sampler.timesteps[0] == [600]
