"""Weights that stay on disk, the cache of constants, the choice of precision, and progress."""

import re

import pytest
import torch

from acc3d import Acc3DError, Acc3DPipeline, devices, infer, time_left
from acc3d.models import component_loader, optimized_blocks, tensor_cache
from acc3d.models.weight_streaming import is_streamed

CPU = torch.device("cpu")


@pytest.fixture
def large_models(monkeypatch):
    """Treat the tiny checkpoints as large ones."""
    monkeypatch.setattr(component_loader, "LARGE_PARAMETER_COUNT", 1)


def sample_latents(pipeline, image):
    for network in (pipeline.unet, pipeline.vae):
        optimized_blocks.optimize_blocks(network, min_width=0)
    generator = torch.Generator().manual_seed(0)
    return pipeline(image, 1, generator, guidance_scale=1, output_type="latent").images


@pytest.mark.parametrize(
    ("model", "adapter", "precision"),
    [
        ("tiny_era3d", "tiny_lora", "fp32"),
        ("tiny_era3d", "tiny_lora", "bf16"),
        ("tiny_wonder3d", None, "fp32"),
        ("tiny_zero123plus", None, "fp32"),
    ],
)
def test_streamed_weights_give_identical_samples(request, large_models, toy_image, model, adapter, precision):
    options = {"adapter": adapter and request.getfixturevalue(adapter), "device": "cpu", "precision": precision}
    resident = Acc3DPipeline.from_pretrained(request.getfixturevalue(model), **options)
    streamed = Acc3DPipeline.from_pretrained(request.getfixturevalue(model), low_memory=True, **options)
    assert torch.equal(sample_latents(streamed, toy_image), sample_latents(resident, toy_image))
    assert is_streamed(streamed.image_encoder) and not is_streamed(resident.unet)
    streamed_count = sum(parameter.numel() for parameter in streamed.unet.parameters() if parameter.is_meta)
    assert streamed_count > 0.5 * streamed.unet.num_parameters()
    assert streamed.device == CPU and streamed.unet.dtype == devices.DTYPES[precision]


def test_streamed_pipeline_survives_deleted_files_and_refuses_to_save(
    large_models, tiny_era3d, copy_directories, toy_image, tmp_path
):
    model_directory = copy_directories(tiny_era3d)
    pipeline = Acc3DPipeline.from_pretrained(model_directory, device="cpu", precision="fp32", low_memory=True)
    expected = sample_latents(pipeline, toy_image)
    for path in list(model_directory.rglob("*.safetensors")):
        path.unlink()
    assert torch.equal(sample_latents(pipeline, toy_image), expected)
    with pytest.raises(Acc3DError, match="low_memory=False"):
        pipeline.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_constant_is_recomputed_only_if_its_sources_change_or_its_cache_is_corrupt(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_cache, "MIN_SOURCE_BYTES", 0)
    monkeypatch.setattr(tensor_cache.constants, "HF_ASSETS_CACHE", str(tmp_path / "cache"))
    source_path, values = tmp_path / "model/weights", iter(range(10))
    source_path.parent.mkdir()

    def get_value(settings="a"):
        return tensor_cache.load_or_compute([source_path.parent], settings, lambda: torch.tensor([next(values)])).item()

    source_path.write_text("old")
    assert [get_value(), get_value(), get_value("b"), get_value()] == [0, 0, 1, 0]
    source_path.write_text("newer")
    assert [get_value(), get_value()] == [2, 2]
    for path in (tmp_path / "cache").rglob("*.safetensors"):
        path.write_bytes(b"corrupt")
    assert [get_value(), get_value()] == [3, 3]


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_default_precision_depends_on_processor_and_model_size(monkeypatch, tiny_era3d, has_bfloat16):
    monkeypatch.setattr(devices, "has_native_bfloat16", lambda _: has_bfloat16)
    assert Acc3DPipeline.from_pretrained(tiny_era3d, device="cpu").unet.dtype == torch.float32
    monkeypatch.setattr(component_loader, "LARGE_PARAMETER_COUNT", 1)
    expected = torch.bfloat16 if has_bfloat16 else torch.float32
    assert Acc3DPipeline.from_pretrained(tiny_era3d, device="cpu").unet.dtype == expected
    assert devices.select_dtype(CPU, "fp32", 10**9) == torch.float32
    with pytest.raises(Acc3DError, match="precision must be one of"):
        devices.select_dtype(CPU, "int8", 10**9)


def test_long_call_logs_its_progress_and_the_time_left(tiny_era3d, tiny_lora, toy_image, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(time_left, "LOG_INTERVAL_SECONDS", 0)
    with caplog.at_level("INFO", "acc3d"):
        infer(toy_image, tmp_path, model=tiny_era3d, adapter=tiny_lora, device="cpu", mesh=False)
    matches = [re.fullmatch(r"(\d+)% done, about \d+ (seconds|minutes) left", line) for line in caplog.messages]
    percentages = [int(match[1]) for match in matches if match]
    assert percentages == sorted(percentages) and len(set(percentages)) > 10
    assert {33, 66} <= set(percentages)  # after each of the two steps, with decoding still to do
