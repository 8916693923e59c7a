"""acc3d against the outputs of the original Era3D and Acc3D programs, on tiny checkpoints in their layout."""

import copy
import json

import numpy as np
import pytest
import torch
from golden import assert_close, read_tensor_shapes
from safetensors.torch import load_file

from acc3d import Acc3DPipeline
from acc3d.backbones.cross_domain import to_objects, to_rows
from acc3d.diffusion.denoiser import Denoiser
from acc3d.images import composite_on_white, crop_and_center_image, open_cutout
from acc3d.models import era3d_layout, prompts
from acc3d.models.discriminator import DiscriminatorHead
from acc3d.models.latents import decode_latents, encode_images, to_normalized_tensor
from acc3d.models.optimized_blocks import FastResnet, optimize_blocks
from acc3d.models.unet import MultiViewUNet
from acc3d.objectives.optimizers import get_trainable_parameters
from acc3d.training.networks import make_student
from acc3d.training.settings import load_config

UNET_INPUTS = ("sample", "timestep", "encoder_hidden_states", "class_labels")


@pytest.fixture(scope="module")
def golden(shared):
    return lambda name: load_file(shared / "era3d/golden" / f"{name}.safetensors")


@pytest.fixture(scope="module")
def models(tiny_era3d, tiny_ortho, tiny_lora):
    sources = {"teacher": (tiny_era3d, None), "ortho": (tiny_ortho, None), "student": (tiny_era3d, tiny_lora)}
    return {
        name: Acc3DPipeline.from_pretrained(model, adapter=adapter, device="cpu")
        for name, (model, adapter) in sources.items()
    }


def test_preprocessing_matches_reference(golden, shared):
    expected_images = golden("preprocess")
    assert len(expected_images) == 6
    for key, expected in expected_images.items():
        name, image_size, crop_size = key.split("_")
        cutout = open_cutout(shared / f"era3d/golden/input_{name}.png")
        cropped_image = crop_and_center_image(cutout, int(image_size), int(crop_size.replace("none", "-1")))
        assert np.array_equal(composite_on_white(np.asarray(cropped_image)), expected.numpy()), key


def test_conditioning_matches_reference(golden, models, tiny_era3d, shared):
    expected, pipeline = golden("conditioning"), models["teacher"]
    assert torch.equal(prompts.tokenize_prompts(tiny_era3d), expected["prompt_ids"].long())
    assert_close(pipeline.conditioner.prompts.data, expected["prompt_embeds"])
    cutout = np.asarray(crop_and_center_image(open_cutout(shared / "era3d/golden/input_a.png"), 128, 105))[None]
    assert np.array_equal(composite_on_white(cutout)[0], expected["image"].numpy())
    assert_close(pipeline.conditioner.preprocess_clip_images(composite_on_white(cutout)), expected["clip_pixels"])
    encoded = pipeline.conditioner.encode(cutout, pipeline.vae, pipeline.image_encoder)
    assert_close(encoded["embedding"], expected["clip_embed"])
    assert_close(encoded["latents"], expected["image_latents"])
    for level in (0, 250):
        conditioner = era3d_layout.build_conditioner(tiny_era3d, torch.device("cpu"), level)
        labels = conditioner(lambda *_: expected["embed_noise"][None], **encoded)["labels"]
        assert_close(labels[0], expected[f"class_labels_level{level}"])
    assert_close(decode_latents(pipeline.vae, expected["decode_latents"]).movedim(-1, 1), expected["decode_image"])


def test_schedule_matches_reference(golden, models, tiny_era3d):
    expected, schedule = golden("schedule"), models["teacher"].denoiser.schedule
    assert_close(schedule.alphas_cumprod, expected["alphas_cumprod"])
    assert models["teacher"].choose_sampler().get_timesteps(schedule) == expected["ddim_40_timesteps"].tolist()
    for level in (0, 500, 999):
        alpha_cumprod = era3d_layout.build_conditioner(
            tiny_era3d, torch.device("cpu"), level
        ).config.noise_alpha_cumprod
        assert alpha_cumprod == pytest.approx(expected["image_noising_alphas_cumprod"][level].item(), rel=1e-5)


@pytest.mark.parametrize(
    ("name", "inputs", "model"),
    [
        *((name, name, "teacher") for name in ("unet_b1", "unet_b2", "unet_cfg_b1", "unet_cfg_b2")),
        ("unet_lora", "unet_b1", "student"),
        ("unet_ortho", "unet_b1", "ortho"),
    ],
)
def test_unet_output_matches_reference(golden, models, name, inputs, model):
    expected, unet_inputs = golden(name), golden(inputs)
    output = models[model].unet(*(unet_inputs[key] for key in UNET_INPUTS))
    actual = {"out": output.sample, "pose": output.pose} | {
        f"feature{i}": feature for i, feature in enumerate(output.features)
    }
    assert (output.pose is None) == (model == "ortho")
    for key in expected.keys() - set(UNET_INPUTS):
        if not key.startswith("act."):
            assert_close(actual[key], expected[key])


@torch.no_grad()
def test_optimized_blocks_match_reference(golden, models):
    unet, vae = copy.deepcopy(models["student"].unet), copy.deepcopy(models["student"].vae)
    for network in (unet, vae):
        optimize_blocks(network, min_width=0)
        assert any(isinstance(module, FastResnet) for module in network.modules())
    assert_close(unet(*(golden("unet_b1")[key] for key in UNET_INPUTS)).sample, golden("unet_lora")["out"])
    expected = golden("conditioning")
    assert_close(encode_images(vae, to_normalized_tensor(expected["image"].numpy()[None])), expected["image_latents"])
    assert_close(decode_latents(vae, expected["decode_latents"]).movedim(-1, 1), expected["decode_image"])


def test_activations_match_reference(golden, models):
    expected, unet, activations = golden("unet_b1"), models["teacher"].unet, {}
    names = [key.removeprefix("act.") for key in expected if key.startswith("act.")]
    hooks = [
        unet.get_submodule(name).register_forward_hook(
            lambda _, __, output, name=name: activations.update({name: output})
        )
        for name in names
    ]
    unet(*(expected[key] for key in UNET_INPUTS))
    for hook in hooks:
        hook.remove()
    for name in names:
        actual = activations[name][0] if isinstance(activations[name], tuple) else activations[name]
        if name.endswith("attn1"):  # undo the attention's sequence grouping
            actual = actual.view(6, 2, 64, -1).transpose(0, 1).flatten(0, 1)
        if name.endswith("attn_mv"):
            actual = actual.view(2, 8, 6, 8, -1).transpose(1, 2).reshape(12, 64, -1)
        assert_close(actual, expected[f"act.{name}"])


@pytest.mark.parametrize(
    ("name", "model", "input_names", "steps", "eta"),
    [
        ("teacher_eta0", "teacher", "a", 4, 0.0),
        ("teacher_eta1", "teacher", "a", 4, None),
        ("teacher_b2", "teacher", "ab", 3, None),
        ("teacher_ortho", "ortho", "a", 2, 0.0),
        *((f"student_{steps}", "student", "a", steps, None) for steps in (1, 2, 3, 4)),
    ],
)
def test_sampling_trajectory_matches_reference(
    golden, models, shared, monkeypatch, name, model, input_names, steps, eta
):
    expected, pipeline, sample_outputs = golden(name), models[model], []
    noise_samples = [expected["embed_noise"], expected["init_latents"], *expected.get("step_noise", [])]
    monkeypatch.setattr(
        "acc3d.sampling.create_noise_source", lambda *_: lambda *shape: to_objects(noise_samples.pop(0))
    )
    original_sample = Denoiser.sample
    monkeypatch.setattr(
        Denoiser, "sample", lambda *args: sample_outputs.append(original_sample(*args)) or sample_outputs[-1]
    )
    forward_calls = []
    hook = pipeline.unet.register_forward_hook(lambda _, inputs, output: forward_calls.append((inputs, output)))
    output = pipeline(
        [shared / f"era3d/golden/input_{input_name}.png" for input_name in input_names], steps, eta=eta, crop_size=105
    )
    hook.remove()

    assert not noise_samples
    assert [int(inputs[1][0]) for inputs, _ in forward_calls] == expected["timesteps"].tolist()
    assert len(forward_calls[0][0][0]) == 12 * len(input_names) * (1 if model == "student" else 2)
    noisy_latents = [to_rows(to_objects(inputs[0])[: len(input_names), :, :4]) for inputs, _ in forward_calls[1:]]
    assert_close(torch.stack([*noisy_latents, to_rows(sample_outputs[0].x0)]), expected["step_latents"])
    if model != "ortho":
        assert_close(torch.stack([result.pose for _, result in forward_calls]), expected["pose"])
    if "images" in expected:
        assert np.abs(np.stack(output.images).astype(int) - expected["images"].numpy()).max() <= 1


def test_noise_is_sampled_in_reference_order(models, shared, monkeypatch):
    image_path, generator = shared / "era3d/golden/input_a.png", torch.Generator().manual_seed(7)
    seeded_latents = models["teacher"](image_path, 2, torch.Generator().manual_seed(7), output_type="latent").images
    noise_samples = [torch.randn(shape, generator=generator) for shape in [(12, 24), *3 * [(12, 4, 16, 16)]]]
    monkeypatch.setattr("acc3d.sampling.create_noise_source", lambda *_: lambda *shape: noise_samples.pop(0)[None])
    assert torch.equal(models["teacher"](image_path, 2, output_type="latent").images, seeded_latents)


def test_full_size_keys_and_shapes_match_reference(shared):
    reference_directory = shared / "era3d/full-size"
    config = json.loads((reference_directory / "era3d/unet/config.json").read_text())
    assert not era3d_layout.UNET_SCHEMA.find_unsupported_settings(config)
    with torch.device("meta"):
        unet = MultiViewUNet.from_config(config).requires_grad_(False)
        student = make_student(unet, load_config("era3d", ["data.root=x"]).lora)
    unet_shapes = {key: tuple(value.shape) for key, value in unet.state_dict().items()}
    assert unet_shapes == read_tensor_shapes(reference_directory / "unet-keys.tsv")
    lora_shapes = {
        "base_model.model." + key.replace(".default", ""): tuple(value.shape)
        for key, value in get_trainable_parameters(student).items()
    }
    assert lora_shapes == read_tensor_shapes(reference_directory / "lora-keys.tsv")


def test_full_size_ortho_unet_has_expected_tensor_count(shared):
    config = json.loads((shared / "era3d/full-size/era3d-ortho-inferred/unet/config.json").read_text())
    assert not era3d_layout.UNET_SCHEMA.find_unsupported_settings(config)
    with torch.device("meta"):
        assert len(MultiViewUNet.from_config(config).state_dict()) == 802


def test_full_size_discriminator_head_has_expected_parameter_count():
    with torch.device("meta"):
        unet_inputs = torch.zeros(12, 8, 64, 64), torch.zeros(()), torch.zeros(12, 77, 1024), torch.zeros(12, 2048)
        features = MultiViewUNet()(*unet_inputs).features
        assert [tuple(feature.shape[1:]) for feature in features] == [(1280, 32, 32), (640, 64, 64), (320, 64, 64)]
        head = DiscriminatorHead([1280, 640, 320], 32, 32)
        assert head(features).shape == (12,)
    assert sum(weight.numel() for weight in head.parameters()) == 236_979_841


def test_prompts_and_probes_match_published_values(shared):
    published = json.loads((shared / "era3d/full-size/prompts.json").read_text())["prompts"]
    assert [entry["text"] for entry in published] == prompts.PROMPTS
    probes = [
        [list(map(float, entry["probe"][str(position)].split())) for position in prompts.PROBE_POSITIONS]
        for entry in published
    ]
    assert np.array_equal(probes, prompts.PROBES)
