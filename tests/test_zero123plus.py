"""acc3d against the outputs of the original Zero123++ and InstantMesh programs, on a tiny checkpoint."""

import copy
import json
import re

import diffusers
import numpy as np
import pytest
import torch
import transformers
from golden import (
    assert_close,
    assert_within_one_level,
    convert_to_pickles,
    edit_json,
    load_pipeline,
    record_calls,
    sample_with_seed,
)
from peft import LoraConfig, inject_adapter_in_model
from PIL import Image
from safetensors.torch import load_file, save_file

from acc3d import Acc3DError, infer
from acc3d.backbones.zero123plus import Zero123PlusWhiteBackbone, paste_on_gray, split_grid, tile_grid
from acc3d.models.latents import to_normalized_tensor
from acc3d.models.optimized_blocks import FastResnet, optimize_blocks
from acc3d.models.prompts import tokenize_prompts
from acc3d.models.published_configs import read_image_preprocessor
from acc3d.models.reference_unet import ReferenceUNet
from acc3d.models.versions import compute_fingerprint, read_fingerprint
from acc3d.models.zero123plus_conditioner import encode_posterior, sample_posterior
from acc3d.models.zero123plus_layout import UNET_SCHEMA
from acc3d.views import Views

UNET_INPUTS = ("sample", "timestep", "context", "noisy_reference")
UNET_WEIGHTS = "unet/diffusion_pytorch_model.safetensors"


@pytest.fixture(scope="module")
def golden(shared):
    return lambda name: load_file(shared / "zero123plus/golden" / f"{name}.safetensors")


@pytest.fixture(scope="module")
def input_path(shared):
    """Return an oblong RGBA image."""
    return shared / "zero123plus/golden/input_a.png"


@pytest.fixture(scope="module")
def pipeline(tiny_zero123plus):
    return load_pipeline(tiny_zero123plus)


def replay_noise(*samples):
    remaining_samples = list(samples)
    return lambda *shape: remaining_samples.pop(0)


def sample_zeros(*shape):
    return torch.zeros(1, *shape)


def assemble_grid(views):
    return np.vstack([np.hstack(views[index : index + 2]) for index in (0, 2, 4)])


def test_defaults_match_original(pipeline):
    sampler, schedule = pipeline.choose_sampler(), pipeline.denoiser.schedule
    assert (sampler.steps, sampler.guidance, sampler.eta, pipeline.choose_crop_size()) == (28, 4, 1, 96)
    assert (pipeline.size, pipeline.backbone.input_size, pipeline.backbone.latent_shape) == (64, 128, (1, 4, 24, 16))
    for step_count in (48, 61, 75):  # diffusers' own spacing is wrong for the first two
        expected = [round(1000 * (step_count - index) / step_count) - 1 for index in range(step_count)]
        assert pipeline.choose_sampler(step_count).get_timesteps(schedule) == expected


def test_conditioning_matches_reference(golden, pipeline, tiny_zero123plus, input_path):
    expected, backbone, rgba = golden("conditioning"), pipeline.backbone, np.asarray(Image.open(input_path))
    rgb = paste_on_gray(rgba, 127)
    assert np.array_equal(rgb, expected["rgb"].numpy())
    for name in ("vae", "clip"):
        preprocessor = read_image_preprocessor(tiny_zero123plus / f"feature_extractor_{name}")
        assert_close(preprocessor([rgb]), expected[f"{name}_pixels"])
    assert torch.equal(tokenize_prompts(tiny_zero123plus, [""]), expected["prompt_ids"].long())
    encoded_inputs = backbone.encode_inputs([rgba])
    assert_close(encoded_inputs["embedding"], expected["clip_embed"])
    noise = replay_noise(expected["posterior_noise"], expected["blank_posterior_noise"])
    condition = backbone.encode_condition(encoded_inputs, noise, is_guided=True)
    for name in ("context", "reference"):
        rows = [backbone.drop_condition(condition, torch.tensor([is_dropped]))[name] for is_dropped in (True, False)]
        assert_close(torch.cat(rows), expected[name])


@pytest.mark.parametrize("size", [(50, 50), (301, 77), (64, 211)])
def test_preprocessor_matches_transformers(tiny_zero123plus, size):
    image = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    processor_directory = tiny_zero123plus / "feature_extractor_vae"
    processor = transformers.CLIPImageProcessorPil.from_pretrained(processor_directory)
    expected = processor(Image.fromarray(image), return_tensors="pt").pixel_values
    assert_close(read_image_preprocessor(processor_directory)([image]), expected)


def test_both_passes_match_reference(golden, pipeline):
    expected, backbone = golden("unet_guided"), pipeline.backbone
    layer_names = [key.removeprefix("read.") for key in expected if key.startswith("read.")]
    with record_calls(pipeline.unet, layer_names) as calls:
        output = backbone.run_network(
            pipeline.unet,
            expected["sample"][:, None],
            expected["timestep"].expand(2),
            expected,
            replay_noise(expected["reference_noise"]),
            return_features=True,
        )
    assert_close(output.prediction[:, 0], expected["out"])
    assert_close(torch.lerp(*output.prediction, 4.0), expected["guided"])
    for name, ((write_inputs, _), (_, read_output)) in calls.items():
        assert_close(write_inputs[0], expected[f"written.{name}"])
        assert_close(read_output, expected[f"read.{name}"])
    assert [feature.shape for feature in output.features["color"]] == [(12, 48, 4, 4), (12, 32, 8, 8), (12, 16, 8, 8)]


@pytest.mark.parametrize(("name", "seed", "steps", "guidance"), [("run_guided", 1, 6, None), ("run_unguided", 2, 3, 1)])
def test_seeded_trajectory_matches_reference(golden, pipeline, input_path, name, seed, steps, guidance):
    expected = golden(name)
    output, timesteps, step_latents = sample_with_seed(
        pipeline, input_path, seed, num_inference_steps=steps, guidance_scale=guidance, crop_size=-1
    )
    assert timesteps == expected["timesteps"].tolist()
    inverse_alphas = (1 + expected["sigmas"][1:] ** 2).sqrt()
    assert_close(step_latents * inverse_alphas.view(-1, 1, 1, 1, 1), expected["step_latents"])
    assert_within_one_level(assemble_grid(output.images), Image.open(input_path.with_name(f"{name}.png")))


def test_opaque_image_passes_through_unchanged(golden, pipeline, input_path):
    photo = Image.fromarray(golden("conditioning")["rgb"].numpy())
    output, _, _ = sample_with_seed(pipeline, photo, 2, num_inference_steps=3, guidance_scale=1, crop_size=-1)
    assert output.inputs[0].tobytes() == photo.convert("RGBA").tobytes()
    assert_within_one_level(assemble_grid(output.images), Image.open(input_path.with_name("run_unguided.png")))
    with pytest.raises(Acc3DError, match="aspect ratio"):
        pipeline(Image.new("RGB", (4000, 4)), crop_size=-1)


def test_infer_keeps_background_of_unframed_photo(golden, pipeline, input_path, tmp_path):
    Image.fromarray(golden("conditioning")["rgb"].numpy()).save(tmp_path / "photo.png")
    options = {"steps": 3, "guidance": 1, "seed": 2, "crop_size": -1, "mesh": False}
    (result_directory,) = infer(tmp_path / "photo.png", tmp_path / "output", model=pipeline, **options)
    expected = Image.open(input_path.with_name("run_unguided.png"))
    assert_within_one_level(assemble_grid(Views.load(result_directory).colors[..., :3]), expected)


def test_denoiser_does_not_read_tensor_values(pipeline):
    """A meta tensor has no values, so a data-dependent shape or a synchronization with the host would raise."""
    backbone = pipeline.backbone
    condition = backbone.encode_condition(backbone.encode_inputs([np.zeros((8, 8, 4), np.uint8)]), sample_zeros, True)
    denoiser = backbone.create_denoiser(copy.deepcopy(pipeline.unet).to("meta"))
    meta_condition = {name: value.to("meta") for name, value in condition.items()}
    with torch.device("meta"):
        x = torch.zeros(1, *backbone.latent_shape)
        assert denoiser.predict_x0(x, torch.tensor([500]), meta_condition, sample_zeros, 4).x0.shape == x.shape


def test_result_does_not_depend_on_batch(pipeline, input_path, toy_image):
    options = {"num_inference_steps": 1, "crop_size": -1, "output_type": "latent"}
    generators = [torch.Generator().manual_seed(seed) for seed in (0, 1)]
    batch_latents = pipeline([toy_image, input_path], generator=generators, **options).images
    assert_close(batch_latents[1:], sample_with_seed(pipeline, input_path, 1, **options)[0].images)


@pytest.mark.parametrize("prefix", ["", "dropped."])
def test_training_loss_matches_reference(golden, pipeline, prefix):
    expected, backbone = golden("train"), pipeline.backbone
    views, times = to_normalized_tensor(expected["views"]), expected["timesteps"]
    # The original samples the target's posterior, where acc3d takes its mean.
    posterior = encode_posterior(pipeline.vae, tile_grid(views) / 1.6)
    deviation = sample_posterior(posterior, replay_noise(expected["target_posterior_noise"])) - posterior[:, 0]
    x0 = backbone.encode_images(views) + 0.75 * pipeline.vae.config.scaling_factor * deviation[:, None]
    assert_close(x0[:, 0], expected["x0"])

    images = expected["pictures"] * (not prefix)  # the original's dropout uses a black image
    encoded_inputs = backbone.encode_inputs(
        [np.asarray(Image.fromarray(rgb).convert("RGBA")) for rgb in images.numpy()]
    )
    condition = backbone.encode_condition(encoded_inputs, lambda *_: expected["posterior_noise"], is_guided=True)
    if prefix:
        condition["context"] = condition["unconditional_context"]
    eps = expected["noise"][:, None]
    noisy_latents = backbone.schedule.add_noise(x0, eps, times)
    noise = replay_noise(expected["reference_noise"])
    velocity = backbone.run_network(pipeline.unet, noisy_latents, times, condition, noise, False).prediction
    assert_close(velocity[:, 0], expected[f"{prefix}out"])
    alpha, sigma = backbone.schedule.get_alpha_sigma(times, x0)
    assert_close((velocity - (alpha * eps - sigma * x0)).square().mean(), expected[f"{prefix}loss"])


def test_checkpointed_lora_gradients_flow_through_write_pass(golden, pipeline):
    sample, timestep, context, reference = (golden("unet_guided")[key] for key in UNET_INPUTS)
    config = LoraConfig(r=2, target_modules=list(pipeline.backbone.lora_targets), init_lora_weights=False)
    student, gradients = inject_adapter_in_model(config, copy.deepcopy(pipeline.unet)), []
    inputs = [reference.requires_grad_(), *(weight for weight in student.parameters() if weight.requires_grad)]
    for expected_call_count in (2, 4):
        call_log = []
        hook = student.mid_block.attentions[0].register_forward_pre_hook(lambda *_, log=call_log: log.append(None))
        loss = student(sample, timestep, context, reference).sample.square().mean()
        with torch.no_grad():  # a later call must not affect the recomputation
            student(sample[:1], timestep, context[:1], -reference[:1])
        del call_log[-2:]
        gradients.append(torch.autograd.grad(loss, inputs))
        hook.remove()
        assert len(call_log) == expected_call_count
        student.enable_gradient_checkpointing()
    assert all(gradient.any() for gradient in gradients[0])
    assert_close(gradients[1], gradients[0], atol=1e-6)


@torch.no_grad()
def test_optimized_blocks_match_reference(golden, pipeline):
    backbone, expected = pipeline.backbone, golden("unet_guided")
    latents = golden("run_guided")["step_latents"][-1:]
    expected_views = backbone.decode_latents(latents)
    unet, backbone.vae = copy.deepcopy(pipeline.unet), copy.deepcopy(pipeline.vae)
    for network in (unet, backbone.vae):
        optimize_blocks(network, min_width=0)
        assert any(isinstance(module, FastResnet) for module in network.modules())
    assert_close(unet(*(expected[key] for key in UNET_INPUTS)).sample, expected["out"])
    assert_close(backbone.decode_latents(latents), expected_views)


@torch.no_grad()
def test_odd_latent_size_matches_stock_unet(pipeline, tiny_zero123plus):
    """If the reference equals the sample, each key occurs twice, which does not change the attention's output."""
    generator = torch.Generator().manual_seed(0)
    sample, context = torch.randn(1, 4, 15, 10, generator=generator), torch.randn(1, 3, 32, generator=generator)
    stock_unet = diffusers.UNet2DConditionModel.from_config(pipeline.unet.config)
    stock_unet.load_state_dict(pipeline.unet.state_dict())
    output = pipeline.unet(sample, torch.tensor(500), context, sample)
    assert_close(output.sample, stock_unet(sample, 500, context).sample)
    assert split_grid(output.features[0]).shape == (1, 6, 48, 3, 3)


def test_full_size_keys_and_shapes_match_stock_unet(shared):
    config = json.loads((shared / "zero123plus/full-size/zero123plus-v1.2/unet/config.json").read_text())
    assert not UNET_SCHEMA.find_unsupported_settings(config)
    with torch.device("meta"):
        unets = [unet_class.from_config(config) for unet_class in (ReferenceUNet, diffusers.UNet2DConditionModel)]
    actual, expected = ({key: value.shape for key, value in unet.state_dict().items()} for unet in unets)
    assert actual == expected
    assert (len(actual), sum(shape.numel() for shape in actual.values())) == (686, 865_910_724)


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("unet/config.json", "transformer_layers_per_block", 2),
        ("unet/config.json", "only_cross_attention", True),
        ("model_index.json", "view_size", 60),
        ("model_index.json", "ramping_coefficients", [1.0]),
        ("feature_extractor_vae/preprocessor_config.json", "do_center_crop", False),
    ],
)
def test_unsupported_setting_is_named_in_error(tiny_zero123plus, copy_directories, caplog, file, key, value):
    model_directory = copy_directories(tiny_zero123plus)
    edit_json(model_directory / file, **{key: value})
    with pytest.raises(Acc3DError, match=key):
        load_pipeline(model_directory)
    assert "as Zero123++ v1.2" in caplog.text


def test_white_variant_loads_prefixed_pickle_from_directory(pipeline, tiny_zero123plus, copy_directories, caplog):
    model_directory = copy_directories(tiny_zero123plus)
    weights = {key: -weight for key, weight in load_file(tiny_zero123plus / UNET_WEIGHTS).items()}
    save_file({f"unet.unet.{key}": weight for key, weight in weights.items()}, model_directory / UNET_WEIGHTS)
    model_index = json.loads((model_directory / "model_index.json").read_text())
    del model_index["view_size"]
    (model_directory / "model_index.json").write_text(json.dumps(model_index))
    white = load_pipeline(convert_to_pickles(model_directory), backbone="zero123plus-white")
    assert not caplog.text
    assert (white.backbone.rig.name, white.size, white.choose_crop_size()) == ("zero123plus-white", 320, 109)
    assert_close(white.unet.state_dict(), {key: weight.float() for key, weight in weights.items()}, atol=0)
    assert read_fingerprint(model_directory) == compute_fingerprint(weights)
    transparent_image, white_image = np.zeros((8, 8, 4), np.uint8), np.full((8, 8, 4), 255, np.uint8)
    assert_close(white.backbone.encode_inputs([transparent_image]), pipeline.backbone.encode_inputs([white_image]))

    (model_directory / UNET_WEIGHTS).write_bytes((tiny_zero123plus / UNET_WEIGHTS).read_bytes())
    with pytest.raises(Acc3DError, match="ambiguous"):
        load_pipeline(model_directory, backbone="zero123plus-white")


def test_export_keeps_variant_in_acc3d_and_diffusers(pipeline, input_path, tmp_path):
    white = type(pipeline).from_backbone(Zero123PlusWhiteBackbone(**pipeline.components))
    white.save_pretrained(tmp_path)
    options = {"num_inference_steps": 1, "output_type": "pt"}
    expected = sample_with_seed(white, input_path, 0, **options)[0].images
    standalone = diffusers.DiffusionPipeline.from_pretrained(tmp_path, trust_remote_code=True)
    assert not any(re.search(r"^\s*(from|import) acc3d", path.read_text(), re.M) for path in tmp_path.rglob("*.py"))
    for loaded in (standalone, load_pipeline(tmp_path)):
        assert loaded.backbone.name == "zero123plus-white"
        assert_close(sample_with_seed(loaded, input_path, 0, **options)[0].images, expected)
