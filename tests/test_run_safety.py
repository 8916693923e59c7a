"""Runs and exports lose no work, leak no paths, and report only on unseen objects."""

import gc
import json
import shutil
import subprocess
import sys
import weakref

import pytest
import torch
import trimesh
from safetensors.torch import load_file

from acc3d import Acc3DError, Acc3DPipeline, export, render_dataset, train
from acc3d.files import hash_file, list_files
from acc3d.objectives.edge import EdgeObjective
from acc3d.objectives.warmup import WarmupObjective
from acc3d.training import checkpoints


@pytest.fixture(autouse=True)
def skip_contact_sheets(monkeypatch):
    monkeypatch.setattr("acc3d.training.trackers.MetricsLogger.log_image", lambda *_: None)
    monkeypatch.setattr("acc3d.training.validation.Validator.create_contact_sheet", lambda *_: None)


@pytest.fixture
def run_copy(tiny_run, tmp_path):
    return shutil.copytree(tiny_run, tmp_path / "run")


@pytest.fixture(scope="module")
def student_settings(tiny_run, tiny_data):
    paths = [f"model={tiny_run / 'teacher'}", f"data.root={tiny_data}"]
    edge_settings = [f"edge.{key}=1" for key in ("steps", "batch_size", "accumulate")]
    return [*paths, "data.held_out=0", "data.check=false", "stages=[edge]", *edge_settings]


def hash_tree(*paths):
    return {file: hash_file(file) for path in paths for file in list_files(path)}


def load_pipeline(model, **options):
    return Acc3DPipeline.from_pretrained(model, device="cpu", **options)


def load_weights(model, **options):
    return load_pipeline(model, **options).unet.state_dict()


def test_export_does_not_replace_foreign_pipeline(tiny_run, tmp_path):
    load_pipeline(tiny_run / "teacher").save_pretrained(tmp_path)
    expected = hash_tree(tmp_path)
    with pytest.raises(Acc3DError, match="not an earlier export"):
        export(tiny_run, tmp_path)
    assert hash_tree(tmp_path) == expected


def test_export_replaces_earlier_export_entirely_unless_modified(tiny_run, small_era3d, student_settings, tmp_path):
    era3d_run = train(None, [*student_settings, f"model={small_era3d}", "lora.rank=1"], out=tmp_path / "run").parent
    output_directory = export(era3d_run, tmp_path / "model")
    assert (output_directory / "image_encoder").is_dir()
    (output_directory / "notes.txt").write_text("mine")
    export(tiny_run, output_directory)
    expected_names = {path.name for path in (tiny_run / "pipeline").iterdir()} | {"notes.txt"}
    assert {path.name for path in output_directory.iterdir()} == expected_names

    (output_directory / "pipeline.py").write_text("# edited")
    with pytest.raises(Acc3DError, match=r"pipeline\.py was modified"):
        export(era3d_run, output_directory)


def test_train_does_not_use_foreign_run_directory(tiny_settings, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    for name in ("config.yaml", ".lock", "checkpoints/edge-0000001.safetensors"):
        (tmp_path / name).write_text("mine")
    expected = hash_tree(tmp_path)
    with pytest.raises(Acc3DError, match="is not a training run, and contains"):
        train(None, tiny_settings, out=tmp_path)
    assert hash_tree(tmp_path) == expected


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["edge.steps=7", "edge.learning_rate=5e5", "checkpoint_every=1"], "diverged"),
        (["edge.steps=7", "edge.learning_rate=5"], "diverged"),
        (["edge.steps=5", "data.validation=mistyped"], "does not exist"),
        (["edge.learning_rate=1e-3"], r"edge\.learning_rate=0\.001 would have no effect"),
        (["edge.steps=2"], r"edge\.steps=2 would have no effect"),
        (["model=mini-teacher"], "was trained with model=new"),
    ],
)
@pytest.mark.usefixtures("full_divergence_probe")
def test_failed_resume_changes_nothing(run_copy, overrides, message):
    paths = [run_copy / name for name in ("checkpoints", "pipeline", "config.yaml", "report.json")]
    expected = hash_tree(*paths)
    with pytest.raises(Acc3DError, match=message):
        train(None, overrides, out=run_copy)
    assert hash_tree(*paths) == expected


def test_pruning_keeps_final_and_user_checkpoints(run_copy):
    directory = run_copy / "checkpoints"
    shutil.copy(directory / "edge-0000004.safetensors", directory / "edge-best.safetensors")
    train(None, ["edge.steps=8", "checkpoint_every=1"], out=run_copy)
    expected = ["edge-0000004", "edge-0000007", "edge-0000008", "edge-best"]
    assert sorted(path.stem for path in directory.glob("edge-*")) == expected


def test_edited_config_is_used_and_kept(run_copy):
    edited_text = "# my notes\n" + (run_copy / "config.yaml").read_text()
    (run_copy / "config.yaml").write_text(edited_text)
    train(None, ["edge.steps=5"], out=run_copy)
    assert (run_copy / "config.yaml").read_text() == edited_text
    assert "steps: 5" in (run_copy / "config.latest.yaml").read_text()


def test_student_keeps_its_teacher_weights(tiny_settings, student_settings, tmp_path):
    teacher_run, student_run = tmp_path / "teacher-run", tmp_path / "student-run"
    teacher_settings = [override for override in tiny_settings if not override.startswith(("stages", "edge", "warmup"))]
    train(None, [*teacher_settings, "stages=[teacher]", "teacher.steps=1"], out=teacher_run)
    train(None, [*student_settings, f"model={teacher_run}", "lora.rank=2"], out=student_run)
    expected = load_weights(student_run)
    adapter_directory = export(student_run, tmp_path / "adapter", adapter=True)

    train(None, ["teacher.steps=3"], out=teacher_run)
    assert not torch.equal(load_weights(teacher_run)["conv_in.weight"], expected["conv_in.weight"])
    torch.testing.assert_close(load_weights(teacher_run, adapter=adapter_directory), expected)
    shutil.rmtree(teacher_run / "pipeline-v1")
    torch.testing.assert_close(load_weights(teacher_run, adapter=student_run), expected)
    shutil.rmtree(teacher_run)
    torch.testing.assert_close(load_weights(export(student_run, tmp_path / "export")), expected)
    train(None, ["edge.steps=2"], out=student_run)
    assert checkpoints.list_checkpoints(student_run)[-1].stem == "edge-0000002"

    shared_files = [file for name in ("adapter", "export") for file in list_files(tmp_path / name)]
    assert not [file for file in shared_files if str(tmp_path).encode() in file.read_bytes()]


def test_resume_refuses_another_teacher(student_settings, tmp_path):
    train(None, student_settings, out=tmp_path)
    with pytest.raises(Acc3DError, match="mini-teacher has other weights"):
        train(None, ["model=mini-teacher"], out=tmp_path)


@pytest.mark.parametrize("has_record", [True, False])
def test_resume_refuses_to_validate_on_training_objects(student_settings, tmp_path, has_record):
    train(None, student_settings, out=tmp_path)
    if not has_record:
        (tmp_path / "training_objects.json").unlink()
    with pytest.raises(Acc3DError, match=r"has trained on shape-0-\d+, so it cannot validate on it"):
        train(None, ["data.held_out=2"], out=tmp_path)


def test_exports_record_training_meshes_and_framing(student_settings, tmp_path):
    mesh_path = tmp_path / "box.glb"
    trimesh.creation.box([1, 0.7, 0.4]).export(mesh_path)
    render_dataset(mesh_path, tmp_path / "data", size=64, rig="aligned", crop_size=36, shapes=2, workers=1)
    train(None, [*student_settings, f"data.root={tmp_path / 'data'}", "lora.rank=1"], out=tmp_path / "run")
    base_directory = tmp_path / "run/base"
    assert load_pipeline(base_directory).choose_crop_size() != 18
    for pipeline in (load_pipeline(tmp_path / "run"), load_pipeline(base_directory, adapter=tmp_path / "run")):
        assert pipeline.choose_crop_size() == 18
        assert pipeline.training_objects.contains_object("renamed", hash_file(mesh_path))
        assert not pipeline.training_objects.contains_object("box", "0" * 64)


def test_student_temperature_applies_to_finished_run(student_settings, tmp_path):
    train(None, student_settings, out=tmp_path / "run")
    for model in (
        train(None, ["student_temperature=0.5"], out=tmp_path / "run"),
        export(tmp_path / "run", tmp_path / "export"),
    ):
        assert load_pipeline(model).choose_sampler().temperature == 0.5


def test_half_precision_export_rounds_merged_weights_once(student_settings, tmp_path):
    train(None, [*student_settings, "lora.rank=2", "edge.learning_rate=0.01"], out=tmp_path / "run")
    exact, rounded = (
        load_file(directory / "unet/diffusion_pytorch_model.safetensors")
        for directory in (tmp_path / "run/pipeline", export(tmp_path / "run", tmp_path / "half", half=True))
    )
    torch.testing.assert_close(rounded, {name: weight.half() for name, weight in exact.items()}, atol=0, rtol=0)


def test_warmup_teacher_uses_precision_and_its_optimizer_is_freed(student_settings, tmp_path, monkeypatch):
    optimizer_references, teacher_dtypes, alive_counts = [], set(), []
    warmup_init, edge_init = WarmupObjective.__init__, EdgeObjective.__init__

    def record_warmup(self, *arguments):
        warmup_init(self, *arguments)
        optimizer_references.extend(map(weakref.ref, self.trainable_modules["network"].optimizers))
        self.teacher.network.conv_in.register_forward_hook(
            lambda _, __, output: None if alive_counts else teacher_dtypes.add(output.dtype)
        )

    def record_edge(self, *arguments):
        gc.collect()
        alive_counts.append(sum(reference() is not None for reference in optimizer_references))
        edge_init(self, *arguments)

    monkeypatch.setattr(WarmupObjective, "__init__", record_warmup)
    monkeypatch.setattr(EdgeObjective, "__init__", record_edge)
    overrides = ["stages=[warmup,edge]", "warmup.steps=1", "warmup.teacher_steps=1", "precision=bf16"]
    train(None, [*student_settings, *overrides], out=tmp_path)
    assert optimizer_references and alive_counts == [0]
    assert teacher_dtypes == {torch.bfloat16}


def test_in_memory_data_needs_no_main_guard(student_settings, tmp_path):
    script_path = tmp_path / "script.py"
    settings = [*student_settings, "data.in_memory=true"]
    script_path.write_text(f"import acc3d\nprint('started')\nacc3d.train(None, {settings!r}, out='run')\n")
    result = subprocess.run([sys.executable, script_path], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout.count("started") == 1
    assert json.loads((tmp_path / "run/report.json").read_text())["steps"] == {"edge": 1}
