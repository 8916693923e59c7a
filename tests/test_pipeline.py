"""The parts of the pipeline that diffusers' users expect: sampling arguments, LoRA loading and offloading."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from diffusers.models import attention_processor
from export_fixtures import BACKBONE_NAMES
from export_helpers import (
    STUDENT_CROP_SIZE,
    STUDENT_SAMPLER,
    create_lora_run,
    generate_images,
    load_pipeline,
    save_image_teacher,
)

from acc3d import Acc3DError, export
from acc3d.models import model_registry

OFFLOAD_METHODS = ("enable_model_cpu_offload", "enable_sequential_cpu_offload")


@pytest.fixture(scope="module")
def mini_pipeline(tiny_run):
    return load_pipeline(tiny_run)


@pytest.fixture(scope="module")
def image_adapter(image_teacher, tmp_path_factory):
    run_directory = create_lora_run(tmp_path_factory.mktemp("lora") / "run", image_teacher)
    return export(run_directory, run_directory / "adapter", adapter=True)


def test_latents_replace_initial_noise(mini_pipeline, toy_image):
    options = {"num_inference_steps": 1, "output_type": "latent"}
    expected = generate_images(mini_pipeline, toy_image, **options)
    noise = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0))
    for latents in (noise, noise[None].double()):
        assert torch.equal(mini_pipeline(toy_image, latents=latents, **options).images, expected)
    with pytest.raises(Acc3DError, match=r"latents must have the shape \(12, 4, 8, 8\)"):
        mini_pipeline(toy_image, latents=noise[:6])


@pytest.mark.parametrize("timesteps", [[900, 300, 20], torch.tensor([900, 300, 20])])
def test_network_runs_at_given_timesteps(image_teacher, image_adapter, timesteps):
    for adapter in (None, image_adapter):
        pipeline, network_times, callback_steps = load_pipeline(image_teacher, adapter=adapter), [], []
        pipeline.unet.register_forward_pre_hook(lambda _, inputs, times=network_times: times.append(int(inputs[1])))
        pipeline(
            timesteps=timesteps,
            callback_on_step_end=lambda _, index, t, tensors, steps=callback_steps: steps.append((index, t)),
        )
        assert network_times == [900, 300, 20] and callback_steps == [(0, 900), (1, 300), (2, 20)]
        assert pipeline.num_timesteps == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"timesteps": [100, 200]}, "must descend"),
        ({"timesteps": [1000]}, "must descend"),
        ({"timesteps": []}, "steps must be"),
        ({"timesteps": [999], "num_inference_steps": 2}, "contradicts"),
        ({"callback_on_step_end_tensor_inputs": ["prompt_embeds"]}, "must be among"),
        ({"callback_on_step_end": lambda *_: {"latents": torch.zeros(3)}}, "latents must have the shape"),
        ({"class_labels": 0}, "0 classes"),
    ],
)
def test_invalid_arguments_are_refused(mini_pipeline, toy_image, options, message):
    with pytest.raises(Acc3DError, match=message):
        mini_pipeline(toy_image, **options)


def test_callback_reads_replaces_and_interrupts(mini_pipeline, toy_image):
    received = []

    def generate_latents(callback, **options):
        return generate_images(mini_pipeline, toy_image, output_type="latent", callback_on_step_end=callback, **options)

    def interrupt_sampling(pipeline, *_):
        pipeline._interrupt = True

    expected = generate_latents(lambda pipeline, index, t, tensors: received.append(tensors))
    assert len(received) == 2 and torch.equal(received[1]["latents"], expected)
    assert torch.equal(generate_latents(interrupt_sampling), received[0]["latents"])
    assert torch.equal(generate_latents(lambda pipeline, index, t, tensors: tensors), expected)
    assert not generate_latents(lambda *_: {"latents": torch.zeros_like(expected)}).any()
    generate_latents(lambda *arguments: received.append(arguments[-1]), callback_on_step_end_tensor_inputs=[])
    assert received[2:] == [{}, {}]


def test_class_labels_reach_network(tmp_path):
    pipeline, labels = load_pipeline(save_image_teacher(tmp_path, num_class_embeds=2)), []
    pipeline.unet.register_forward_pre_hook(lambda _, inputs: labels.append(inputs[2].tolist()))
    for class_labels in (None, 1, [1, 1, 0]):
        pipeline(batch_size=3, num_inference_steps=1, class_labels=class_labels)
    assert labels == [[0, 1, 0], [1, 1, 1], [1, 1, 0]]
    with pytest.raises(Acc3DError, match="2 classes"):
        pipeline(class_labels=2)


@pytest.mark.parametrize("offload_method", [None, *OFFLOAD_METHODS])
def test_load_lora_weights_sets_sampler_and_merges_once(image_teacher, image_adapter, offload_method):
    pipeline = load_pipeline(image_teacher)
    if offload_method:
        getattr(pipeline, offload_method)(device="cpu")
    pipeline.load_lora_weights(image_adapter.parent)
    assert (pipeline.choose_sampler(), pipeline.config.crop_size) == (STUDENT_SAMPLER, STUDENT_CROP_SIZE)
    with pytest.raises(Acc3DError, match="second merge"):
        pipeline.load_lora_weights(image_adapter)
    expected = generate_images(load_pipeline(image_teacher, adapter=image_adapter), None)
    assert np.array_equal(generate_images(pipeline, None), expected)
    assert hasattr(pipeline.unet, "_hf_hook") == bool(offload_method)


def test_load_lora_weights_downloads_hub_id(image_teacher, image_adapter, monkeypatch):
    monkeypatch.setattr(model_registry, "snapshot_download", lambda name, **_: {"someone/lora": image_adapter}[name])
    pipeline = load_pipeline(image_teacher)
    pipeline.load_lora_weights("someone/lora")
    assert pipeline.choose_sampler() == STUDENT_SAMPLER


def test_load_lora_weights_refuses_other_teacher(image_teacher, image_adapter, tmp_path):
    other_variant = load_pipeline(image_teacher)
    other_variant.register_to_config(backbone_name="variant")
    other_weights = load_pipeline(save_image_teacher(tmp_path, seed=1))
    for pipeline, message in ((other_weights, "trained on other weights"), (other_variant, "unet2d, not variant")):
        expected = generate_images(pipeline, None, num_inference_steps=1)
        with pytest.raises(Acc3DError, match=message):
            pipeline.load_lora_weights(image_adapter)
        assert np.array_equal(generate_images(pipeline, None, num_inference_steps=1), expected)


def compute_reference_attention(query, key, value, attn_bias, op, scale):
    """xformers' `memory_efficient_attention`, whose own kernels need a GPU."""
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, attn_bias, scale=scale)


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.skipif("not torch.cuda.is_available()"))]
)
@pytest.mark.parametrize("name", [*BACKBONE_NAMES, "consistency"])
def test_offloading_and_xformers_processor_keep_images(name, device, model_directories, toy_image, monkeypatch):
    pipeline = load_pipeline(model_directories[name], backbone=name).to(device)
    options = {"num_inference_steps": 1, "guidance_scale": 1}
    expected = generate_images(pipeline, toy_image, **options)

    operations = SimpleNamespace(memory_efficient_attention=compute_reference_attention)
    monkeypatch.setattr(attention_processor, "xformers", SimpleNamespace(ops=operations), raising=False)
    layers = [layer for layer in pipeline.unet.modules() if isinstance(layer, attention_processor.Attention)]
    assert layers
    for layer in layers:  # as `enable_xformers_memory_efficient_attention` does, after it has probed CUDA
        layer.set_processor(attention_processor.XFormersAttnProcessor())
    for offload_method, storage_device in zip(OFFLOAD_METHODS, ("cpu", "meta"), strict=True):
        getattr(pipeline, offload_method)(device=device)
        assert np.abs(generate_images(pipeline, toy_image, **options) - expected).max() < 1 / 255
        assert pipeline.unet.device.type == storage_device
