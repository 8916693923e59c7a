"""Complete runs of tiny models: stages, resuming, caching and export."""

import json
import shutil

import numpy as np
import pytest
import torch
from filelock import FileLock
from peft import PeftModel
from PIL import Image
from safetensors.torch import load_file
from tiny_run import STAGES

from acc3d import Acc3DError, Acc3DPipeline, export, render_dataset, train
from acc3d.cli import main
from acc3d.data.discovery import find_examples
from acc3d.objectives.cache import TensorCache
from acc3d.rigs.era3d import ALIGNED_RIG
from acc3d.training import checkpoints
from acc3d.training.config import LoraConfig
from acc3d.training.examples import EncodedExamples, InMemoryExamples
from acc3d.training.networks import make_student
from acc3d.training.splits import split_held_out_objects, split_validation_examples


@pytest.fixture(scope="module")
def lora_run(small_era3d, tiny_data, tmp_path_factory):
    overrides = [f"model={small_era3d}", f"data.root={tiny_data}", "data.held_out=0", "lora.rank=2", "precision=fp32"]
    overrides += [f"{stage}.{override}" for stage in STAGES[1:] for override in ("accumulate=1", "learning_rate=0.05")]
    overrides.append("warmup.teacher_steps=1")
    return train("era3d", overrides, out=tmp_path_factory.mktemp("lora"), max_steps=2).parent


def load_pipeline(model, **options):
    return Acc3DPipeline.from_pretrained(model, device="cpu", **options)


def generate_images(pipeline, image_path):
    return pipeline(image_path, 2, torch.Generator().manual_seed(0), output_type="np").images


def are_images_close(actual, expected):
    return np.abs(actual - expected).max() < 1e-5  # rounding depends on the weights' memory alignment


def load_unet_weights(directory):
    return load_file(directory / "unet/diffusion_pytorch_model.safetensors")


def assert_tensors_equal(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_run_writes_logs_and_no_pickle(tiny_run):
    log = [json.loads(line) for line in (tiny_run / "log.jsonl").read_text().splitlines()]
    assert [(line["stage"], line["step"]) for line in log] == [
        (stage, step) for stage in STAGES for step in (1, 2, 3, 4)
    ]
    assert {"consistency", "anchor", "distillation", "adversarial", "discriminator"} <= log[-1].keys()
    for stage in STAGES:
        assert (tiny_run / f"validation/{stage}-0000004.png").exists()
        assert any((tiny_run / "tensorboard" / stage).iterdir())
    suffixes = {path.suffix for path in tiny_run.rglob("*") if path.is_file() and "tfevents" not in path.name}
    assert suffixes <= {".safetensors", ".json", ".jsonl", ".yaml", ".png", ".py", ".md", ""}


def test_export_has_selected_sampler_and_no_absolute_path(tiny_run):
    reported_sampler = json.loads((tiny_run / "report.json").read_text())["sampler"]
    sampler = load_pipeline(tiny_run).choose_sampler()
    assert (sampler.method, sampler.steps, sampler.timesteps) == ("renoise", 2, reported_sampler["timesteps"])
    assert load_pipeline(tiny_run / "teacher").choose_sampler().method == "ddim"
    assert not any(str(tiny_run).encode() in path.read_bytes() for path in (tiny_run / "pipeline").rglob("*.json"))


def test_run_resumes_after_max_steps_and_archives_superseded_checkpoints(tiny_run, tiny_settings, tmp_path):
    train(None, tiny_settings, out=tmp_path, max_steps=2)
    assert [path.stem for path in checkpoints.list_checkpoints(tmp_path)] == [f"{stage}-0000002" for stage in STAGES]
    assert_tensors_equal(
        load_unet_weights(train(None, tiny_settings, out=tmp_path)), load_unet_weights(tiny_run / "pipeline")
    )
    (superseded_path,) = tmp_path.glob("checkpoints/superseded-*/edge-0000002.safetensors")
    assert load_pipeline(export(superseded_path, tmp_path / "old")).choose_sampler().steps == 2


def test_resume_without_config_uses_saved_settings(tiny_run, tiny_settings, tmp_path):
    train(None, tiny_settings, out=tmp_path, max_steps=2)
    assert_tensors_equal(load_unet_weights(train(out=tmp_path)), load_unet_weights(tiny_run / "pipeline"))


def test_incompatible_locked_or_foreign_directory_is_rejected(tiny_run, tiny_settings, tmp_path):
    with pytest.raises(Acc3DError, match=r"trained with edge\.t_star=\d+, not 77"):
        train(None, [*tiny_settings, "edge.t_star=77"], out=tiny_run)
    with FileLock(tiny_run / ".lock"), pytest.raises(Acc3DError, match="another process"):
        train(None, tiny_settings, out=tiny_run)
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(Acc3DError, match="is not a training run"):
        train(None, tiny_settings, out=tmp_path)
    with pytest.raises(Acc3DError, match="not an earlier export"):
        export(tiny_run, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]


@pytest.mark.parametrize(
    ("override", "message"),
    [("model=mini", "already a student"), ("data.root=absent", "does not exist"), ("edge.t_star=1000", "at most 999")],
)
def test_invalid_run_fails_before_training(override, message, tmp_path):
    with pytest.raises(Acc3DError, match=message):
        train(None, [override], out=tmp_path)
    assert not (tmp_path / "data").exists()


def test_validation_and_training_objects_are_disjoint(tiny_data):
    examples = find_examples(tiny_data)
    training, held_out = split_held_out_objects(examples, 64)
    names = [{example.name for example in group} for group in (training, *split_validation_examples(held_out, 64))]
    assert list(map(len, names)) == [8, 1, 1] and len(set.union(*names)) == 10
    assert len(examples) > len(find_examples(tiny_data, ALIGNED_RIG)) == 10


def test_latents_are_cached_until_images_change(tiny_run, tiny_data, tmp_path, monkeypatch):
    shutil.copytree(tiny_data / "shape-0-00000", tmp_path / "data/one")
    pipeline, calls = load_pipeline(tiny_run), []
    encode = pipeline.vae.encode
    monkeypatch.setattr(pipeline.vae, "encode", lambda x: calls.append(1) or encode(x))
    examples = EncodedExamples(
        find_examples(tmp_path / "data", ALIGNED_RIG), pipeline, TensorCache(tmp_path / "c", pipeline.device)
    )
    first, second = (examples.get_batch([0], [torch.Generator()]).x0 for _ in range(2))
    assert len(calls) == 2 and torch.equal(first, second)
    Image.new("RGBA", (32, 32)).save(tmp_path / "data/one/color_back_masked.png")
    changed = examples.get_batch([0], [torch.Generator()]).x0
    assert (changed != first).flatten(2).any(dim=2).nonzero().tolist() == [[0, 9]]
    (tmp_path / "data/one/color_back_masked.png").unlink()
    with pytest.raises(Acc3DError, match="has no color_back_masked"):
        find_examples(tmp_path / "data", ALIGNED_RIG)


def test_in_memory_examples_match_cached_examples(tiny_run, tiny_data, tmp_path, monkeypatch):
    monkeypatch.setattr("acc3d.training.examples.LOADER_BATCH_PIXELS", 3 * 32 * 32)
    arguments = (
        find_examples(tiny_data, ALIGNED_RIG),
        load_pipeline(tiny_run),
        TensorCache(tmp_path, torch.device("cpu")),
    )
    actual, expected = (
        examples_class(*arguments).get_batch([9, 0, 4], 3 * [None])
        for examples_class in (InMemoryExamples, EncodedExamples)
    )
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-3)


def test_new_model_uses_crop_size_of_data(tiny_settings, tmp_path):
    render_dataset(None, tmp_path / "data", size=32, rig="aligned", crop_size=22, shapes=6, workers=1)
    overrides = [*tiny_settings, f"data.root={tmp_path / 'data'}", "stages=[teacher]"]
    assert load_pipeline(train(None, overrides, out=tmp_path / "run", max_steps=1)).choose_crop_size() == 22


def test_packed_export_error_is_within_half_quantization_step(tiny_run, tmp_path):
    exact, packed = load_pipeline(tiny_run), load_pipeline(export(tiny_run, tmp_path / "packed", packed=True))
    for name, weight in exact.unet.named_parameters():
        assert (packed.unet.get_parameter(name) - weight).abs().max() <= 0.51 * weight.abs().max() / 127 + 1e-6
    assert packed.choose_sampler() == exact.choose_sampler()
    export(tiny_run, tmp_path / "packed")  # replaces the packed weights, which would take precedence
    assert_tensors_equal(load_pipeline(tmp_path / "packed").unet.state_dict(), exact.unet.state_dict())


def test_lora_student_shares_teacher_weights(tiny_run):
    teacher = load_pipeline(tiny_run / "teacher").unet
    student = make_student(teacher, LoraConfig(rank=2))
    assert {id(weight) for weight in student.parameters() if not weight.requires_grad} == {
        id(weight) for weight in teacher.parameters()
    }
    assert not any("lora" in name for name in teacher.state_dict())


def test_era3d_preset_trains_lora(lora_run, small_era3d, tiny_ortho, toy_image):
    merged, base = load_pipeline(lora_run), load_pipeline(small_era3d)
    assert are_images_close(
        generate_images(merged, toy_image), generate_images(load_pipeline(small_era3d, adapter=lora_run), toy_image)
    )
    base_weights = base.unet.state_dict()
    changed = {name for name, weight in merged.unet.state_dict().items() if not torch.equal(weight, base_weights[name])}
    assert len(changed) == 342
    peft_merged = PeftModel.from_pretrained(base.unet, lora_run / "adapter").merge_and_unload()
    torch.testing.assert_close(peft_merged.state_dict(), merged.unet.state_dict())


def test_teacher_stage_trains_pose_regressors(small_era3d, tiny_data, tmp_path, monkeypatch):
    monkeypatch.setattr("acc3d.training.trackers.MetricsLogger.log_image", lambda *_: None)
    monkeypatch.setattr("acc3d.training.validation.Validator.create_contact_sheet", lambda *_: None)
    overrides = [f"model={small_era3d}", f"data.root={tiny_data}", "precision=fp32", "teacher.accumulate=1"]
    overrides.append("data.held_out=0")
    tuned_weights, initial_weights = (
        load_unet_weights(train("era3d-teacher", overrides, out=tmp_path, max_steps=1)),
        load_unet_weights(small_era3d),
    )
    assert json.loads((tmp_path / "log.jsonl").read_text())["pose"] > 0
    assert not torch.equal(
        tuned_weights["focal_regressor.linear_out.weight"], initial_weights["focal_regressor.linear_out.weight"].float()
    )


def test_adapter_rejects_different_base_weights_of_same_shape(tiny_run, tiny_data, tmp_path):
    overrides = [
        f"model={tiny_run / 'teacher'}",
        f"data.root={tiny_data}",
        "data.held_out=0",
        "stages=[warmup]",
        "lora.rank=2",
    ]
    train(None, overrides, out=tmp_path / "run", max_steps=1)
    assert main(["export", str(tmp_path / "run"), "--adapter", "--out", str(tmp_path / "adapter")]) == 0
    assert load_pipeline(tiny_run / "teacher", adapter=tmp_path / "adapter").choose_sampler().method == "renoise"
    with pytest.raises(Acc3DError, match="trained on other weights"):
        load_pipeline(tiny_run / "pipeline", adapter=tmp_path / "adapter")
    with pytest.raises(Acc3DError, match="no adapter to export"):
        export(tiny_run, tmp_path / "none", adapter=True)
