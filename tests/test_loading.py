"""Loading of valid models and adapters, and rejection of invalid ones."""

import logging
import os
import pickle
from dataclasses import asdict, replace

import diffusers
import pytest
import torch
import transformers
from golden import assert_close, convert_to_pickles, edit_json, load_pipeline
from safetensors.torch import load_file, save_file

from acc3d import Acc3DError
from acc3d.backbones.era3d import ERA3D
from acc3d.cli import main
from acc3d.diffusion.samplers import create_student_sampler
from acc3d.models import model_registry, prompts
from acc3d.models.adapter import read_adapter, write_adapter
from acc3d.models.checkpoint_loading import is_spare_tensor, load_model, read_stored_dtype
from acc3d.models.versions import compute_fingerprint, read_fingerprint
from acc3d.training.provenance import copy_model

WEIGHTS = "diffusion_pytorch_model.safetensors"


def test_default_sampler_and_crop_size_depend_on_model(tiny_era3d, tiny_lora):
    for pipeline, sampler, crop_size in [
        (load_pipeline(tiny_era3d), ["ddim", 40, 3, 1], 105),
        (load_pipeline(tiny_era3d, adapter=tiny_lora), ["dpm_heun", 2, 1, 0], 88),
    ]:
        assert list(asdict(pipeline.choose_sampler()).values())[:4] == sampler
        assert pipeline.choose_crop_size() == crop_size
        assert "text_encoder" not in pipeline.components
        assert not any("lora" in name for name in pipeline.unet.state_dict())


@pytest.mark.parametrize(
    "file", [f"unet/{WEIGHTS}", f"vae/{WEIGHTS}", "image_encoder/model.safetensors", "text_encoder/model.safetensors"]
)
@pytest.mark.parametrize("mismatch_kind", ["missing", "unused", "mismatched"])
def test_tensor_mismatch_raises(tiny_era3d, copy_directories, file, mismatch_kind):
    model_directory = copy_directories(tiny_era3d)
    tensors = load_file(tiny_era3d / file)
    name = max(key for key in tensors if key.endswith(".bias"))
    if mismatch_kind == "missing":
        del tensors[name]
    else:
        tensors[name + "_extra" * (mismatch_kind == "unused")] = torch.zeros(7, dtype=torch.float16)
    save_file(tensors, model_directory / file, metadata={"format": "pt"})
    with pytest.raises(Acc3DError, match=f"{file.split('/')[0]} do not match their config. Tensors: 1 {mismatch_kind}"):
        load_pipeline(model_directory)


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("unet/config.json", "selfattn_block", "custom"),
        ("unet/config.json", "cd_attention_mid", True),
        ("unet/config.json", "center_input_sample", True),
        ("unet/config.json", "time_embedding_act_fn", "silu"),
        ("unet/config.json", "mid_block_scale_factor", 2),
        ("unet/config.json", "regress_focal_length", False),
        ("scheduler/scheduler_config.json", "clip_sample", True),
    ],
)
def test_unsupported_setting_is_named_in_error(tiny_era3d, copy_directories, file, key, value):
    model_directory = copy_directories(tiny_era3d)
    edit_json(model_directory / file, **{key: value})
    with pytest.raises(Acc3DError, match=key):
        load_pipeline(model_directory)


def test_corrupt_pickled_incomplete_and_unsupported_models_raise(tiny_era3d, copy_directories):
    model_directory = copy_directories(tiny_era3d)
    weights = model_directory / "unet" / WEIGHTS
    weights.write_bytes(weights.read_bytes()[:100_000])
    with pytest.raises(Acc3DError, match=r"cannot load .*unet"):
        load_pipeline(model_directory)
    weights.rename(weights.with_suffix(".bin"))
    with pytest.raises(Acc3DError, match="it is corrupt"):
        load_pipeline(model_directory)
    (model_directory / "tokenizer").rename(model_directory / "other")
    with pytest.raises(Acc3DError, match="has no tokenizer"):
        load_pipeline(model_directory)
    edit_json(model_directory / "model_index.json", unet=["diffusers", "UNet2DConditionModel"])
    with pytest.raises(Acc3DError, match="matches no backbone"):
        load_pipeline(model_directory)


def test_pickled_components_load_and_are_copied_into_runs(tiny_era3d, tiny_lora, copy_directories, tmp_path):
    copy_model(str(convert_to_pickles(copy_directories(tiny_era3d))), tmp_path / "base")
    actual, expected = (load_pipeline(model, adapter=tiny_lora) for model in (tmp_path / "base", tiny_era3d))
    for name in ("unet", "vae", "image_encoder", "conditioner"):
        assert_close(getattr(actual, name).state_dict(), getattr(expected, name).state_dict(), atol=0)
    assert read_fingerprint(tmp_path / "base") == read_fingerprint(tiny_era3d)
    assert read_stored_dtype(tmp_path / "base/unet") == torch.float16


class DirectoryCreator:
    """Creates a directory when an unrestricted loader unpickles it."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("content", ["code", "legacy_code", "nested", "number", "list", "empty", "git_lfs_pointer"])
def test_pickle_of_anything_but_tensors_is_rejected_and_not_run(tiny_era3d, copy_directories, tmp_path, content):
    marker_path, model_directory = tmp_path / "marker", copy_directories(tiny_era3d / "vae")
    pickle_path, weights = model_directory / "diffusion_pytorch_model.bin", {"conv_in.weight": torch.ones(1)}
    objects = {
        "code": weights | {"payload": DirectoryCreator(marker_path)},
        "nested": {"state_dict": weights},
        "number": weights | {"step": 3},
        "list": [torch.ones(1)],
    }
    file_contents = {
        "legacy_code": pickle.dumps(DirectoryCreator(marker_path)),
        "empty": b"",
        "git_lfs_pointer": b"version 1\noid sha256:0\n",
    }
    if content in objects:
        torch.save(objects[content], pickle_path)
    else:
        pickle_path.write_bytes(file_contents[content])
    load_model(diffusers.AutoencoderKL, model_directory, torch.float32)  # safetensors take precedence
    (model_directory / WEIGHTS).unlink()
    for load in (
        lambda: load_model(diffusers.AutoencoderKL, model_directory, torch.float32),
        lambda: load_model(diffusers.AutoencoderKL, model_directory, torch.float32, rename_key=str),
        lambda: load_model(transformers.CLIPTextModel, model_directory, torch.float32),
        lambda: read_fingerprint(model_directory),
    ):
        with pytest.raises(Acc3DError, match=r"\.bin: it is corrupt, or holds something other than named tensors"):
            load()
    assert not marker_path.exists()


@pytest.mark.parametrize("mismatch_kind", ["missing", "unused", "mismatched"])
def test_tensor_mismatch_raises_after_renaming(tiny_era3d, copy_directories, mismatch_kind):
    vae_directory, tensors = copy_directories(tiny_era3d / "vae"), load_file(tiny_era3d / "vae" / WEIGHTS)
    name = "quant_conv.bias" + "_extra" * (mismatch_kind == "unused")
    tensors[name] = torch.zeros(7)
    if mismatch_kind == "missing":
        del tensors[name]
    save_file(tensors, vae_directory / WEIGHTS)
    with pytest.raises(Acc3DError, match=rf"Tensors: 1 {mismatch_kind} \(such as {name}\)$"):
        load_model(diffusers.AutoencoderKL, vae_directory, torch.float32, rename_key=str)


def test_text_encoder_of_published_size_must_match_probes(tiny_era3d, monkeypatch):
    embeddings = load_pipeline(tiny_era3d).conditioner.prompts
    monkeypatch.setattr(prompts, "PUBLISHED_SIZE", (560, 32))
    with pytest.raises(Acc3DError, match="prompt embeddings"):
        load_pipeline(tiny_era3d)
    monkeypatch.setattr(prompts, "PROBES", (embeddings[:, prompts.PROBE_POSITIONS, :4] + 0.03).tolist())
    assert torch.equal(load_pipeline(tiny_era3d).conditioner.prompts, embeddings)


def test_adapter_for_another_model_is_rejected(tiny_era3d, tiny_ortho, tiny_lora, copy_directories):
    for model in ("mini", tiny_ortho):
        with pytest.raises(Acc3DError, match="is for another model"):
            load_pipeline(model, adapter=tiny_lora)
    adapter_directory = copy_directories(tiny_lora)
    tensors = load_file(tiny_lora / "adapter_model.safetensors")
    save_file(dict(list(tensors.items())[2:]), adapter_directory / "adapter_model.safetensors")
    with pytest.raises(Acc3DError, match="2 missing"):
        load_pipeline(tiny_era3d, adapter=adapter_directory)
    edit_json(adapter_directory / "adapter_config.json", use_dora=True)
    with pytest.raises(Acc3DError, match="use_dora"):
        load_pipeline(tiny_era3d, adapter=adapter_directory)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("is_trained_by_acc3d", [False, True])
def test_adapter_is_not_merged_twice(tiny_era3d, tiny_lora, toy_image, tmp_path, capsys, is_trained_by_acc3d, half):
    adapter = read_adapter(tiny_lora)
    if is_trained_by_acc3d:
        base_fingerprint = compute_fingerprint(load_pipeline(tiny_era3d).unet.state_dict())
        adapter = replace(adapter, sampler=create_student_sampler(999, 200), base_fingerprint=base_fingerprint)
    run_directory = tmp_path / "run"
    write_adapter(run_directory / "adapter", adapter)
    merged = load_pipeline(tiny_era3d, adapter=run_directory, torch_dtype=torch.float16 if half else None)
    merged.save_pretrained(run_directory / "pipeline")
    options = ["--model", str(run_directory), "--adapter", str(run_directory), "--out", str(tmp_path / "output")]
    assert main(["infer", str(toy_image), *options]) == 1
    assert "LoRA already merged" in capsys.readouterr().err
    assert not (tmp_path / "output" / "toy").exists()


@pytest.mark.parametrize(
    ("stored_dtype", "dtype"),
    [(torch.float32, torch.float16), (torch.float16, torch.bfloat16), (torch.float16, torch.float32)],
)
def test_adapter_is_merged_in_float32_and_rounded_once(tiny_era3d, tiny_lora, copy_directories, stored_dtype, dtype):
    model_directory, generator = copy_directories(tiny_era3d), torch.Generator().manual_seed(0)
    weights = {
        key: (weight + 1e-3 * torch.randn(weight.shape, generator=generator)).to(stored_dtype)
        for key, weight in load_file(tiny_era3d / "unet" / WEIGHTS).items()
    }
    save_file(weights, model_directory / "unet" / WEIGHTS, metadata={"format": "pt"})
    adapter = read_adapter(tiny_lora)
    for key, actual in load_pipeline(model_directory, adapter=tiny_lora, torch_dtype=dtype).unet.state_dict().items():
        expected = weights[key].float()
        if key.endswith(".weight") and key.replace(".weight", ".lora_A.weight") in adapter.tensors:
            a, b = (
                adapter.tensors[key.replace(".weight", f".lora_{factor}.weight")].float().flatten(1) for factor in "AB"
            )
            expected = expected + (b @ a).view_as(expected) / 8
        assert actual.dtype == dtype and torch.equal(actual, expected.to(dtype)), key


def test_published_checkpoint_loads_with_spare_tensors(tiny_era3d, tiny_ortho, copy_directories, caplog):
    model_directory = copy_directories(tiny_ortho)
    spare_tensors = {
        f"unet/{WEIGHTS}": load_file(tiny_era3d / "unet" / WEIGHTS),  # with the regressors and the camera embedding
        f"image_normalizer/{WEIGHTS}": {"count": torch.ones(1)},
        "image_encoder/model.safetensors": {"logit_scale": torch.ones(1)},
        "text_encoder/model.safetensors": {"text_projection.weight": torch.ones(2, 2)},
    }
    for file, tensors in spare_tensors.items():
        save_file(tensors | load_file(tiny_ortho / file), model_directory / file, metadata={"format": "pt"})
    actual = load_pipeline(model_directory)
    assert actual.aligned and "Ignoring 36 tensors" in caplog.text
    torch.testing.assert_close(actual.unet.state_dict(), load_pipeline(tiny_ortho).unet.state_dict(), atol=0, rtol=0)
    assert is_spare_tensor(actual.unet, "mid_block.attentions.0.transformer_blocks.0.attn_joint_last.to_q.weight")
    assert not is_spare_tensor(actual.unet, "mid_block.attentions.0.transformer_blocks.1.attn1.to_q.weight")
    assert not is_spare_tensor(actual.unet, "mid_block.attentions.0.proj_in.lora_A.weight")


def test_acc3d_export_rejects_spare_tensors(tmp_path):
    load_pipeline("mini").save_pretrained(tmp_path)
    edit_json(tmp_path / "unet/config.json", gated_shortcut=False)
    with pytest.raises(Acc3DError, match="4 unused"):
        load_pipeline(tmp_path)


def test_names_resolve_through_hub_and_log_licenses(tiny_era3d, tiny_lora, monkeypatch, caplog):
    repositories = {
        ERA3D.repository: tiny_era3d,
        "kd5678/acc3d_model": tiny_lora,
        "someone/model": tiny_era3d,
    }
    monkeypatch.setattr(model_registry, "snapshot_download", lambda repository, **_: repositories[repository])
    monkeypatch.setattr(model_registry, "try_to_load_from_cache", lambda *_: None)
    with caplog.at_level(logging.WARNING):
        methods = [load_pipeline(name).choose_sampler().method for name in ("acc3d", "era3d", "someone/model")]
    assert methods == ["dpm_heun", "ddim", "ddim"]
    assert "AGPL-3.0" in caplog.text and "none is known" in caplog.text


@pytest.mark.parametrize("name", ["acc3d", "someone/model", "mimi", "./no/such/directory"])
def test_unavailable_model_error_lists_choices(name, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(Acc3DError, match="Choose mini or mini-teacher"):
        load_pipeline(name)


def test_code_in_model_directory_is_not_executed(tmp_path):
    load_pipeline("mini").save_pretrained(tmp_path)
    for path in tmp_path.rglob("*.py"):
        path.write_text("raise SystemExit('this was run')")
    assert load_pipeline(tmp_path).size == 96
    edit_json(tmp_path / "model_index.json", _acc3d_format=99)
    with pytest.raises(Acc3DError, match="format version 99"):
        load_pipeline(tmp_path)


def test_bundled_models_are_under_15_megabytes():
    sizes = [
        file.stat().st_size
        for model_directory in model_registry.BUNDLED_MODELS.values()
        for file in model_directory.rglob("*")
    ]
    assert 1e6 < sum(sizes) < 15e6
