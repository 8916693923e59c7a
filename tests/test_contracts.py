"""The contracts of every registered part, and of the examples in docs/extending.md."""

import json
import re
import runpy
import shlex
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

from acc3d import Acc3DError, Acc3DPipeline, train
from acc3d.backbones.registry import list_backbones
from acc3d.backbones.unet2d import UNet2DBackbone
from acc3d.cli import main
from acc3d.objectives.base import Objective
from acc3d.objectives.registry import list_objectives
from acc3d.testing import BACKBONE_CHECKS, OBJECTIVE_CHECKS, check_backbone, check_objective, check_standalone_exports
from acc3d.training import checkpoints

GUIDE = (Path(__file__).parents[1] / "docs/extending.md").read_text()
GUIDE_FILES = dict(re.findall(r"```python\n# (\S+\.py)\n(.*?)```", GUIDE, re.DOTALL))
GUIDE_BACKBONE = "my_parts.backbone:TurntableBackbone"
GUIDE_STAGES = "stages=[teacher,my_parts.loss:ConsistencyObjective]"
TEACHER_NAMES = ("era3d", "wonder3d", "zero123plus", "unet2d")
BASELINE_STAGES = ("lcm", "dmd2")
BASELINE_CASES = (("zero123plus", 2), ("unet2d", 0))  # guided with a LoRA, and unguided with all weights
SIZE_OVERRIDES = {
    "era3d": ("unet/config.json", {"sample_size": 8}),
    "wonder3d": ("unet/config.json", {"sample_size": 8}),
    "zero123plus": ("model_index.json", {"view_size": 32}),
}


@pytest.fixture(scope="module")
def get_model(request, copy_directories, reduced_fixed_costs):
    """Return a function from a backbone's name to a copy of the fixture `tiny_<name>`, with small images."""

    @cache
    def create_small_model(family):
        if family == "mini":
            return request.getfixturevalue("tiny_run") / "teacher"
        directory = copy_directories(request.getfixturevalue(f"tiny_{family}"))
        if family in SIZE_OVERRIDES:
            file_name, overrides = SIZE_OVERRIDES[family]
            path = directory / file_name
            path.write_text(json.dumps(json.loads(path.read_text()) | overrides))
        return directory

    return lambda name: create_small_model(name.partition("-")[0])


@pytest.fixture(scope="module")
def load_teacher(get_model):
    return cache(lambda name: Acc3DPipeline.from_pretrained(get_model(name), backbone=name, device="cpu"))


@pytest.mark.parametrize("check", BACKBONE_CHECKS)
@pytest.mark.parametrize("name", list_backbones())
def test_backbone_contract(name, check, load_teacher):
    check(load_teacher(name))


@pytest.mark.parametrize("check", OBJECTIVE_CHECKS)
@pytest.mark.parametrize("name", list_objectives())
def test_objective_contract(name, check, load_teacher):
    check(list_objectives()[name], load_teacher("unet2d"))


@pytest.mark.parametrize(
    ("modify_latents", "message"),
    [
        (lambda x: x * float(x.flatten()[0].abs() + 1 > 0), "synchronizes with the host"),
        (lambda x: x.cpu(), "Tensor.cpu synchronizes"),
        (lambda x: x + 0 * x[x > 0].sum(), "output shape of aten.index.Tensor depends on the data"),
        (lambda x: x - x.mean(dim=0), "in another batch"),
    ],
)
def test_backbone_contract_detects_violations(load_teacher, modify_latents, message):
    class FaultyBackbone(UNet2DBackbone):
        def run_network(self, network, x, *arguments):
            return super().run_network(network, modify_latents(x), *arguments)

    teacher = load_teacher("unet2d")
    with pytest.raises(AssertionError, match=message):
        check_backbone(Acc3DPipeline.from_backbone(FaultyBackbone(teacher.unet, teacher.scheduler)))


@pytest.mark.parametrize(
    ("create_terms", "message"),
    [
        (lambda loss, rng: {"term": (1.0, loss.mean())}, "one value per object"),
        (lambda loss, rng: {f"term_{bool(rng.sample_bernoulli(0.5))}": (1.0, loss)}, "use rng.choose_branch"),
        (lambda loss, rng: {"term": (float(torch.rand(1)), loss)}, "differs after resuming"),
    ],
)
def test_objective_contract_detects_violations(load_teacher, create_terms, message):
    class FaultyObjective(Objective):
        name = "faulty"

        def compute_losses(self, indices, step, rng):
            x0, condition, _ = self.load_batch(indices, rng)
            yield {"network": create_terms(self.predict_first_step(x0, condition, rng).flatten(1).mean(1), rng)}

    with pytest.raises(AssertionError, match=message):
        check_objective(FaultyObjective, load_teacher("unet2d"))


def list_stages(name, lora_rank):
    return [stage for stage in list_objectives() if stage not in BASELINE_STAGES or (name, lora_rank) in BASELINE_CASES]


@pytest.fixture(scope="module")
def train_teacher(get_model, tmp_path_factory):
    """Return a function that runs every stage once. Multi-view teachers render their own shapes."""

    @cache
    def train_all_stages(name, lora_rank):
        directory = tmp_path_factory.mktemp(name)
        stages = list_stages(name, lora_rank)
        overrides = [f"model={get_model(name)}", f"stages={','.join(stages)}", f"lora.rank={lora_rank}"]
        overrides += [f"{stage}.{setting}=1" for stage in stages for setting in ("steps", "batch_size", "accumulate")]
        overrides += ["warmup.teacher_steps=1", "edge.pair=teacher", "edge.distillation_weight=1", "data.held_out=0"]
        if name == "unet2d":
            np.savez(directory / "a.npz", images=np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), np.uint8))
            overrides.append(f"data.root={directory / 'a.npz'}")
        else:
            overrides += ["data.shapes=1", "data.check=false"]
        return train(None, overrides, out=directory / "run").parent

    return train_all_stages


@pytest.mark.parametrize(
    ("name", "lora_rank"), [*((name, 2) for name in TEACHER_NAMES), ("zero123plus", 0), ("unet2d", 0)]
)
def test_teacher_trains_with_every_stage(name, lora_rank, train_teacher):
    run_directory = train_teacher(name, lora_rank)
    log = [json.loads(line) for line in (run_directory / "log.jsonl").read_text().splitlines()]
    assert [line["stage"] for line in log] == list_stages(name, lora_rank)
    assert all(None not in line.values() and line["network_grad_norm"] > 0 for line in log)
    student = Acc3DPipeline.from_pretrained(run_directory, device="cpu")
    assert student.backbone.name == name and student.choose_sampler().steps == 2
    assert student.choose_sampler().timesteps[0] == [600 if name == "unet2d" else 999]
    edge_state = checkpoints.read_state(checkpoints.list_checkpoints(run_directory, "edge")[-1])
    head_names = {key.split(".")[1] for key in edge_state if key.startswith("discriminators/")}
    assert head_names == set(student.backbone.modalities)
    if lora_rank:
        merged = Acc3DPipeline.from_pretrained(run_directory / "teacher", adapter=run_directory, device="cpu")
        torch.testing.assert_close(merged.unet.state_dict(), student.unet.state_dict())


@pytest.fixture(scope="module")
def guide_directory(tmp_path_factory, reduced_fixed_costs):
    """Write the guide's files, run its commands, and stay in their directory."""
    directory = tmp_path_factory.mktemp("guide")
    (directory / "my_parts").mkdir()
    for name, source in GUIDE_FILES.items():
        (directory / name).write_text(source)
    (script,) = re.findall(r"```sh\n(.*?)```", GUIDE, re.DOTALL)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(directory)
        with patch.context() as command_patch:
            command_patch.chdir(directory)
            runpy.run_path("create_model.py")
            for command in script.replace("\\\n", "").splitlines():
                assert main(shlex.split(command)[1:]) == 0
        yield directory


@pytest.fixture
def imported_references(guide_directory, monkeypatch):
    """Return the list of the modules that acc3d imports by reference."""
    module_names = []
    monkeypatch.setattr("acc3d.plugins.import_module", lambda name: module_names.append(name) or sys.modules[name])
    return module_names


def test_guide_examples_are_short_and_pass_their_test(guide_directory, monkeypatch):
    assert len(GUIDE_FILES) == 5 and all(len(source.splitlines()) < 60 for source in GUIDE_FILES.values())
    monkeypatch.chdir(guide_directory)
    exported_pipelines = []  # the next test checks the export, in one process with the others
    monkeypatch.setattr("acc3d.testing.check_standalone_exports", exported_pipelines.append)
    runpy.run_path("test_my_parts.py")["test_contracts"]()
    assert len(exported_pipelines) == 1
    report = json.loads((guide_directory / "my-run/report.json").read_text())
    assert report["steps"] == {"teacher": 2, "consistency": 2} and report["scores"]


def test_exports_of_all_backbones_sample_without_acc3d(load_teacher, train_teacher, guide_directory):
    students = [Acc3DPipeline.from_pretrained(train_teacher(name, 2), device="cpu") for name in TEACHER_NAMES]
    other_teachers = [load_teacher(name) for name in list_backbones() if name not in TEACHER_NAMES]
    own_student = Acc3DPipeline.from_pretrained(guide_directory / "my-model", backbone=GUIDE_BACKBONE, device="cpu")
    check_standalone_exports(*students, *other_teachers, own_student)


def test_reference_in_run_files_is_not_imported(guide_directory, imported_references):
    run_directory = guide_directory / "my-run"
    with pytest.raises(Acc3DError, match=re.escape(f"pass '{GUIDE_STAGES}'")):
        train(out=run_directory)
    with pytest.raises(Acc3DError, match=f"pass 'backbone={GUIDE_BACKBONE}'"):
        train(None, [GUIDE_STAGES], out=run_directory)
    assert imported_references == []
    with pytest.raises(Acc3DError, match=f"pass backbone={GUIDE_BACKBONE}"):
        train(run_directory / "config.yaml", ["backbone=null"], out=run_directory)
    assert "my_parts.backbone" not in imported_references


@pytest.mark.parametrize("is_config_named", [False, True])
def test_run_resumes_with_references_that_the_user_names(guide_directory, is_config_named, copy_directories):
    run_directory = copy_directories(guide_directory / "my-run")
    arguments = (
        [str(run_directory / "config.yaml")] if is_config_named else [GUIDE_STAGES, f"backbone={GUIDE_BACKBONE}"]
    )
    assert main(["train", *arguments, "teacher.steps=2", "--max-steps", "3", "--out", str(run_directory)]) == 0
    assert checkpoints.list_checkpoints(run_directory)[-1].stem == "consistency-0000003"


def test_backbone_that_cannot_be_bundled_fails_before_training(tiny_unet2d, tmp_path, monkeypatch):
    source = (
        "import acc3d.backbones.unet2d\nclass Nested(acc3d.backbones.unet2d.UNet2DBackbone):\n    name = 'nested'\n"
    )
    (tmp_path / "unbundled_backbone.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(Acc3DError, match="cannot export unbundled_backbone"):
        train(None, [f"model={tiny_unet2d}", "backbone=unbundled_backbone:Nested"], out=tmp_path / "run")
