"""acc3d against the outputs of the original Wonder3D program, on a tiny checkpoint in its layout."""

import copy
import json
import re

import diffusers
import numpy as np
import pytest
import torch
from golden import (
    assert_close,
    assert_within_one_level,
    convert_to_pickles,
    edit_json,
    load_pipeline,
    read_tensor_shapes,
    record_calls,
    sample_with_seed,
)
from PIL import Image
from safetensors.torch import load_file, save_file

from acc3d import Acc3DError
from acc3d.backbones.registry import detect_backbone_class
from acc3d.backbones.wonder3d import Wonder3DBackbone
from acc3d.images import composite_on_white
from acc3d.models.component_loader import ComponentLoader
from acc3d.models.optimized_blocks import FastResnet, optimize_blocks
from acc3d.models.published_configs import read_image_preprocessor
from acc3d.models.versions import read_fingerprint

UNET_INPUTS = ("sample", "timestep", "encoder_hidden_states", "class_labels")
UNET_WEIGHTS = "unet/diffusion_pytorch_model.safetensors"
BLOCK = "mid_block.attentions.0.transformer_blocks.0"


@pytest.fixture(scope="module")
def golden(shared):
    return lambda name: load_file(shared / "wonder3d/golden" / f"{name}.safetensors")


@pytest.fixture(scope="module")
def input_path(shared):
    return shared / "wonder3d/golden/input_a.png"


@pytest.fixture(scope="module")
def pipeline(tiny_wonder3d):
    return load_pipeline(tiny_wonder3d)


def test_defaults_match_original(pipeline):
    sampler = pipeline.choose_sampler()
    assert (sampler.guidance, sampler.eta, pipeline.choose_crop_size(), pipeline.aligned) == (1, 1, 96, True)
    assert sampler.get_timesteps(pipeline.denoiser.schedule) == list(range(981, 0, -20))


def test_conditioning_matches_reference(golden, pipeline, tiny_wonder3d, input_path):
    expected = golden("conditioning")
    cropped_image = pipeline.backbone.preprocess_image(Image.open(input_path), 96)
    image = composite_on_white(np.asarray(cropped_image))
    assert np.array_equal(image, expected["image"].numpy())
    assert_close(read_image_preprocessor(tiny_wonder3d / "feature_extractor")([image]), expected["clip_pixels"])
    condition = pipeline.encode_condition([cropped_image], noise=None)
    assert_close(condition["prompts"][0], expected["clip_embed"].expand(12, 1, -1))
    assert_close(condition["latents"][0], expected["image_latents"].expand(12, -1, -1, -1))
    assert_close(condition["labels"][0], expected["class_labels"])
    assert_close(pipeline.denoiser.schedule.alphas_cumprod, expected["alphas_cumprod"])


@pytest.mark.parametrize("name", ["unet_b1", "unet_b2", "unet_cfg_b1"])
def test_unet_output_and_activations_match_reference(golden, pipeline, name):
    expected = golden(name)
    module_names = [key.removeprefix("act.") for key in expected if key.startswith("act.")]
    with record_calls(pipeline.unet, module_names) as calls:
        output = pipeline.unet(*(expected[key] for key in UNET_INPUTS))
    actual = {"out": output.sample} | {f"feature{index}": feature for index, feature in enumerate(output.features)}
    for module_name, ((_, activation),) in calls.items():
        if module_name.endswith("attn_joint_mid"):  # undo the attention's sequence grouping
            activation = activation.unflatten(1, (2, -1)).transpose(0, 1)
        actual[f"act.{module_name}"] = activation.reshape(expected[f"act.{module_name}"].shape)
    for key in expected.keys() - set(UNET_INPUTS):
        assert_close(actual[key], expected[key])


@pytest.mark.parametrize(("name", "seed", "eta"), [("teacher_eta0", 1, 0.0), ("teacher_eta1", 2, None)])
def test_seeded_trajectory_matches_reference(golden, pipeline, input_path, name, seed, eta):
    expected = golden(name)
    output, timesteps, step_latents = sample_with_seed(
        pipeline, input_path, seed, num_inference_steps=4, guidance_scale=3, eta=eta
    )
    assert timesteps == expected["timesteps"].tolist()
    assert_close(step_latents, expected["step_latents"], atol=1e-3)
    assert_within_one_level(np.stack(output.images), expected["images"])


@torch.no_grad()
def test_optimized_blocks_match_reference(golden, pipeline):
    unet, expected = copy.deepcopy(pipeline.unet), golden("unet_b1")
    optimize_blocks(unet, min_width=0)
    assert any(isinstance(module, FastResnet) for module in unet.modules())
    assert_close(unet(*(expected[key] for key in UNET_INPUTS)).sample, expected["out"])


def test_full_size_keys_and_shapes_match_reference(shared, monkeypatch):
    model_directory = shared / "wonder3d/full-size/wonder3d"

    def build_on_meta_device(loader, model_class, subdirectory, config_overrides=None, rename_key=None):
        if subdirectory == "unet":
            with torch.device("meta"):
                return model_class.from_config(model_class.load_config(model_directory / "unet") | config_overrides)

    monkeypatch.setattr(ComponentLoader, "load_model", build_on_meta_device)
    loader = ComponentLoader(model_directory, {}, "cpu", torch.float32, (), Wonder3DBackbone.scheduler_choices)
    unet = Wonder3DBackbone.load_components(loader)["unet"]
    shapes = {key: tuple(value.shape) for key, value in unet.state_dict().items()}
    assert shapes == read_tensor_shapes(shared / "wonder3d/full-size/unet-keys.tsv")


@pytest.mark.parametrize(("directory", "expected"), [("wonder3d", "wonder3d"), ("era3d", "era3d")])
def test_backbone_is_detected_by_unet_config(shared, directory, expected):
    model_directory = shared / directory / "full-size" / directory
    model_index = json.loads((model_directory / "model_index.json").read_text())
    for index in (model_index | {"text_encoder": [None, None]}, {"unet": model_index["unet"]}):
        assert detect_backbone_class(model_directory, index).name == expected


def test_pickles_with_older_key_names_load(pipeline, tiny_wonder3d, copy_directories):
    model_directory = copy_directories(tiny_wonder3d)
    weights = load_file(tiny_wonder3d / UNET_WEIGHTS)
    older_weights = {key.replace("_joint_mid.", "_joint_twice."): weight for key, weight in weights.items()}
    save_file(older_weights, model_directory / UNET_WEIGHTS)
    encoder_path = model_directory / "image_encoder/model.safetensors"
    position_ids = {"vision_model.embeddings.position_ids": torch.arange(17)[None]}  # stored by transformers < 4.31
    save_file(load_file(tiny_wonder3d / "image_encoder/model.safetensors") | position_ids, encoder_path)
    actual = load_pipeline(convert_to_pickles(model_directory))
    for name in ("unet", "vae", "image_encoder"):
        assert_close(getattr(actual, name).state_dict(), getattr(pipeline, name).state_dict(), atol=0)
    assert read_fingerprint(model_directory) == read_fingerprint(tiny_wonder3d) is not None


@pytest.mark.parametrize(
    ("key", "expected"),
    [("attn_joint.to_q.weight", "cd_attention_last"), ("attn_joint_twice.to_q.weight", "an old and a new name")],
)
def test_tensor_of_another_variant_is_rejected(tiny_wonder3d, copy_directories, key, expected):
    model_directory = copy_directories(tiny_wonder3d)
    weights = load_file(tiny_wonder3d / UNET_WEIGHTS) | {f"{BLOCK}.{key}": torch.zeros(48, 48)}
    save_file(weights, model_directory / UNET_WEIGHTS)
    with pytest.raises(Acc3DError, match=expected):
        load_pipeline(model_directory)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("cd_attention_mid", None),  # the release of October 2023
        ("cd_attention_last", True),
        ("sparse_mv_attention", True),
        ("multiview_attention", False),
        ("num_views", 4),
    ],
)
def test_unsupported_variant_is_named_in_error(tiny_wonder3d, copy_directories, key, value):
    model_directory = copy_directories(tiny_wonder3d)
    edit_json(model_directory / "unet/config.json", **{key: value})
    with pytest.raises(Acc3DError, match=f"unsupported network: {key} is"):
        load_pipeline(model_directory)


def test_export_gives_same_latents_in_acc3d_and_diffusers(pipeline, input_path, tmp_path):
    pipeline.save_pretrained(tmp_path)
    options = {"num_inference_steps": 1, "output_type": "latent"}
    expected = sample_with_seed(pipeline, input_path, 0, **options)[0].images
    standalone = diffusers.DiffusionPipeline.from_pretrained(tmp_path, trust_remote_code=True)
    assert not any(re.search(r"^\s*(from|import) acc3d", path.read_text(), re.M) for path in tmp_path.rglob("*.py"))
    for loaded in (standalone, load_pipeline(tmp_path)):
        assert_close(sample_with_seed(loaded, input_path, 0, **options)[0].images, expected)
