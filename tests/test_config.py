import json
import os
import random
import subprocess
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated

import pytest
import yaml

from acc3d import Acc3DError
from acc3d.act.config import ImageTrainingConfig
from acc3d.cli import main
from acc3d.objectives.config import StageConfig
from acc3d.objectives.warmup import WarmupConfig
from acc3d.settings.schema import RESUMABLE, Range, Requires, can_change_on_resume
from acc3d.training.config import DataConfig, TrainConfig, flatten_settings
from acc3d.training.defaults import resolve_config
from acc3d.training.settings import list_presets, load_config, load_settings, serialize_config
from acc3d.training.trackers import MetricsLogger


@pytest.mark.parametrize("name", sorted(list_presets()))
def test_every_preset_loads(name):
    assert load_config(name, ["data.root=somewhere"]).data.root == "somewhere"


def test_era3d_preset_matches_paper():
    config = load_config("era3d", ["data.root=somewhere"])
    assert (config.lora.rank, config.warmup.steps, config.warmup.teacher_steps) == (64, 6000, 6)
    edge = config.edge
    assert (edge.steps, edge.learning_rate, edge.accumulate) == (5000, 5e-6, 8)
    assert (edge.t_star, edge.discriminator_every) == (400, 5)


@pytest.mark.parametrize("model", ["mini-teacher", "era3d", "wonder3d", "zero123plus", "ddpm-cifar10"])
def test_user_file_trains_the_whole_method(model, tmp_path):
    (tmp_path / "a.yaml").write_text(f"model: {model}")
    config = resolve_config(tmp_path / "a.yaml")
    edge = config.edge
    assert (config.stages, config.warmup.teacher_steps, edge.t_star) == (["warmup", "edge"], 6, 400)
    assert min(edge.consistency_weight, edge.distillation_weight, edge.adversarial_weight) > 0
    assert not edge.shared_discriminator


def test_backbone_defaults_are_below_the_users_settings(tiny_era3d):
    paper_config = load_config("era3d", ["data.root=x"])
    config = resolve_config(None, [f"model={tiny_era3d}", "lora.alpha=8"])
    assert (config.lora, config.warmup, config.edge) == (paper_config.lora, paper_config.warmup, paper_config.edge)
    config = resolve_config(None, ["edge.learning_rate=5e-6"])
    assert (config.lora.rank, config.edge.optimizer, config.edge.learning_rate) == (0, "muon", 5e-6)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_overrides_take_precedence_over_file_and_defaults(tmp_path, encoding):
    (tmp_path / "a.yaml").write_text("# é\r\nseed: 3\r\nedge:\r\n  learning_rate: 1e-5\r\n  steps: 7\r\n", encoding)
    config = load_config(tmp_path / "a.yaml", ["edge.steps=9", "stages=[edge]"])
    assert (config.seed, config.edge.learning_rate, config.edge.steps, config.stages) == (3, 1e-5, 9, ["edge"])
    assert config.warmup == TrainConfig().warmup


def test_random_settings_round_trip_through_overrides_and_file(tmp_path):
    rng = random.Random(0)
    keys = [key for key in flatten_settings(asdict(TrainConfig())) if key.endswith(("rate", "weight", "steps"))]
    keys = [key for key in keys if not key.startswith("report.")]  # those are lists
    for _ in range(5):
        random_values = {
            key: rng.randint(1, 99) if key.endswith("steps") else 10 ** rng.uniform(-9, 1)
            for key in rng.sample(keys, 6)
        }
        overrides = [f"{key}={value}" for key, value in random_values.items()]
        config = load_config(None, ["model=era3d", "stages=[teacher,warmup,edge,act,lcm,dmd2]", *overrides])
        assert flatten_settings(asdict(config)).items() >= random_values.items()
        (tmp_path / "saved.yaml").write_text(serialize_config(config))
        assert load_config(tmp_path / "saved.yaml") == config


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("edge.stpes=3", "no setting 'edge.stpes'. Did you mean edge.steps"),
        ("t_star=3", "Did you mean edge.t_star"),
        ("edge.steps=many", "edge.steps"),
        *((f"{key}=", f"{key} is empty") for key in ("edge.steps", "data.root", "data.validation", "model", "wandb")),
        ("data.root= ", "data.root is empty"),
        ("model=null", "model cannot be null"),
        ("edge.steps=0", "edge.steps must be above zero"),
        ("edge.learning_rate=-1", "edge.learning_rate must be a number that is not negative"),
        ("edge.learning_rate=nan", "edge.learning_rate"),
        ("edge.optimizer=sgd", "edge.optimizer"),
        ("teacher.ema=1", "teacher.ema must be below 1"),
        ("stages=[edge,warmup]", "in that order"),
        ("stages=egde", "stages must be a subset of"),
        ("stages=[edge", "not valid YAML"),
        ("edge=3", "edge is a section"),
        ("model=new", "add teacher to stages"),
        ("network.size=50", "multiple of 16"),
        ("seed", "write key=value"),
    ],
)
def test_invalid_override_error_names_setting(override, message):
    with pytest.raises(Acc3DError, match=message):
        load_config(None, [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2", "duplicate key seed, with different values on lines 1 and 2"),
        ("edge:\n  steps: 1\nedge.steps: 2", "duplicate key edge.steps"),
        ("seed: 1\n  precision: bf16", "line 2"),
        ("- a", "must hold"),
        ("", "empty"),
        ("seed: 1\n---\nseed: 2", "2 YAML documents"),
        ("data:\n  root:\n", "data.root is empty"),
        ("data.root: ''", "data.root is empty"),
        ("data.root: [2024]", "data.root takes one value"),
        ("data.root: !old scans", "data.root on line 1 is not a plain value"),
        ("data.root: my\xa0scans", "no-break space"),
        ("edge: &a {<<: *a}", "another mapping"),
        ("edge.steps: 12.000", "edge.steps must be an integer"),
        ("lora: {rank: 2}\nlora.alpha: 1,500", "lora.alpha must be a number"),
        ("act:\n  steps: 5", r"a\.yaml: act\.steps has no effect unless stages includes act"),
    ],
)
def test_invalid_file_error_names_cause(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text, "utf-8")
    with pytest.raises(Acc3DError, match=message):
        load_config(tmp_path / "a.yaml")


def test_missing_file_error_lists_presets_and_missing_value_error_names_key():
    with pytest.raises(Acc3DError, match=r"neither a file nor a preset .*era3d"):
        load_config("absent.yaml")
    with pytest.raises(Acc3DError, match=r"data\.root"):
        load_config("era3d")


def test_file_extends_sibling_file_or_preset(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: era3d-fast\nseed: 4\ndata: {root: here}")
    (tmp_path / "child.yaml").write_text("extends: base.yaml\nedge: {steps: 3}")
    config = load_config(tmp_path / "child.yaml")
    assert (config.edge.steps, config.seed, config.edge.consistency_every, config.lora.rank) == (3, 4, 2, 64)
    (tmp_path / "base.yaml").write_text("extends: child.yaml")
    with pytest.raises(Acc3DError, match="extends itself"):
        load_config(tmp_path / "child.yaml")


@pytest.mark.parametrize("model", ["mini-teacher", "era3d", "ddpm-cifar10"])
def test_ablations_change_no_teacher_data_or_budget(model):
    defaults = flatten_settings(asdict(resolve_config(None, [f"model={model}"])))
    names = [name for name in list_presets() if name.startswith("ablations/")]
    assert len(names) >= 10
    for name in names:
        settings = flatten_settings(asdict(resolve_config(name, [f"model={model}"])))
        changed_keys = [key for key, value in settings.items() if value != defaults[key]]
        assert not any(key.startswith(("data.", "lora.")) or key.endswith(("steps", "rate")) for key in changed_keys)


@pytest.fixture
def load_text(tmp_path):
    def load_yaml_text(text, overrides=(), schema=TrainConfig):
        (tmp_path / "settings.yaml").write_text(text, "utf-8")
        return load_settings(schema, tmp_path / "settings.yaml", overrides)

    return load_yaml_text


LITERALS = ["1.10", "007", "1e3", "on", "None", "12:30", "2024-01-02", "${x}", "${oc.env:HOME}", r"C:\temp\new", "a=b"]


@pytest.mark.parametrize("text", [*LITERALS, "set #2", "[old] scans", "a: b", "'quoted'", "~", "???", " padded "])
def test_string_overrides_are_literal(text):
    config = load_config(None, [f"{key}={text}" for key in ("data.root", "data.validation", "model")])
    assert (config.data.root, config.data.validation, config.model) == (text, text, text)
    assert load_settings(ImageTrainingConfig, None, [f"data={text}"]).data == text
    assert load_config(config) == config


@pytest.mark.parametrize("text", [*LITERALS, r"D:\x86", r"\\server\scans", r"scans\train"])
def test_yaml_strings_are_literal(load_text, text):
    for value in (text, f"'{text}'", f'"{text}"', f"\u201c{text}\u201d", json.dumps(text)):
        assert load_text(f"data:\n  root: {value}\n").data.root == text


def test_null_resets_a_path_unless_it_is_quoted(load_text):
    assert load_config("mini", ["data.root=null"]).data.root is None
    assert load_text("extends: mini\ndata.root: null").data.root is None
    assert load_text("data.root: 'null'").data.root == "null"


def test_serialized_strings_round_trip(load_text):
    rng = random.Random(0)
    fragments = [*"\\\"' #:\t\n\xa0\x85\u2028\udcff\u201cé", "C:\\", "${x}", "seed=1", "```", "x41"]
    random_texts = ["".join(rng.choices(fragments, k=5)) + "a" for _ in range(20)]
    for text in [*LITERALS, "null", "???", "~", "long name " * 30, *random_texts]:
        config = TrainConfig(data=DataConfig(root=text))
        assert load_text(serialize_config(config)) == config
        assert yaml.safe_load(serialize_config(config)) == asdict(config)
        image_config = ImageTrainingConfig(class_names=[text, "\u201c1\u201d"])
        assert load_text(serialize_config(image_config), schema=ImageTrainingConfig) == image_config


@pytest.mark.parametrize(
    "text",
    [
        "edge.steps: 2000\nedge.ema: 0.5",
        "edge.steps: 2000\nedge:\n  ema: 0.5",
        "edge:\n  steps: 2000\nedge:\n  steps: 2000\n  ema: 0.5",
        "edge:\n    steps: 2000\n\tema:\t0.5\t",
        "edge:\n\xa0\xa0steps:\xa02000\xa0# comment\n\xa0\xa0ema: 0.5",
        "```yaml\r\nedge: {steps: 2e3, ema: '0.5'}\r\n```\r\n",
        "---\nedge:\n  steps:2000\n  ema = 0.5\n---\n",
        "edge:\n  steps: 2,000\n  ema: 0,5\nwarmup:\n#  steps: 1\nstages: warmup, edge",
        "edge:\n  <<: {steps: 1, ema: .5}\n  steps: 02000\ndata.check: Yes\nprecision: AUTO",
    ],
)
def test_unambiguous_yaml_forms_are_accepted(load_text, text):
    expected = TrainConfig()
    expected.edge.steps, expected.edge.ema = 2000, 0.5
    assert load_text(text) == expected


def test_wrong_file_encoding_is_named(tmp_path):
    (tmp_path / "a.yaml").write_text("data.root: données", "cp1252")
    with pytest.raises(Acc3DError, match="save it as UTF-8"):
        load_config(tmp_path / "a.yaml")


@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        (TrainConfig, "stages=[edge] warmup.steps=120"),
        (TrainConfig, "teacher.learning_rate=1"),
        (TrainConfig, "act.w=0"),
        (TrainConfig, "network.size=32"),
        (TrainConfig, "data.root=x data.shapes=8"),
        (TrainConfig, "lora.alpha=4"),
        (TrainConfig, "stages=[teacher] lora.rank=4"),
        (TrainConfig, "stages=[teacher] student_temperature=0.5"),
        (TrainConfig, "stages=[teacher] edge.t_star=5"),
        (TrainConfig, "stages=[teacher] teacher.pose_weight=2"),
        (TrainConfig, "stages=[warmup] edge.steps=5"),
        (TrainConfig, "stages=[warmup] warmup.target=truth warmup.teacher_steps=2"),
        (TrainConfig, "stages=[act] act.w=0 act.penalty_every=2"),
        (TrainConfig, "edge.adversarial_weight=0 edge.discriminator_rate=1"),
        (TrainConfig, "edge.consistency_weight=0 edge.pair=teacher"),
        (TrainConfig, "edge.distillation_weight=0 edge.reuse_noise=false"),
        (ImageTrainingConfig, "discriminator.backbone=x"),
        (ImageTrainingConfig, "discriminator.kind=projected discriminator.layers=2"),
        (ImageTrainingConfig, "act.w=0 discriminator.kind=projected"),
        (ImageTrainingConfig, "act.w=0 augment.enabled=true"),
        (ImageTrainingConfig, "augment.enabled=false augment.tau=1"),
        (ImageTrainingConfig, "act.lpips_size=64"),
    ],
)
def test_setting_without_effect_is_named(load_text, schema, arguments):
    *overrides, unused_override = arguments.split()
    message = f"{unused_override.partition('=')[0]} has no effect unless"
    with pytest.raises(Acc3DError, match=message):
        load_settings(schema, None, [*overrides, unused_override])
    with pytest.raises(Acc3DError, match=message):
        load_text(arguments.replace(" ", "\n").replace("=", ": "), schema=schema)
    config = load_settings(schema, None, [*overrides, unused_override.replace("=", "?=")])
    assert load_settings(schema, config) == load_text(serialize_config(config), schema=schema) == config


def test_inherited_and_effective_settings_are_accepted(load_text):
    assert load_config(None, ["data.shapes=8", "data.held_out=2", "edge.batch_size=1"]).data.shapes == 8
    assert load_config(None, ["stages=[warmup]", "edge.t_star=300"]).edge.t_star == 300
    assert load_config("era3d", ["data.root=x", "stages=[edge]", "lora.rank=0"]).stages == ["edge"]
    assert load_text("extends: mini-teacher\nmodel: mini-teacher\nstages: [edge]").stages == ["edge"]
    assert load_text("warmup.steps: 5", ["stages=[warmup]"]).warmup.steps == 5
    assert load_text("stages: [warmup]\nwarmup.steps: 5", ["stages=[edge]"]).stages == ["edge"]
    config = load_config(TrainConfig(warmup=WarmupConfig(steps=5), data=DataConfig(root=Path("x"))))
    assert (config.warmup.steps, config.data.root) == (5, "x")


def test_overrides_are_checked_against_saved_settings_on_resume(monkeypatch):
    calls = []
    monkeypatch.setattr("acc3d.training.run.train", lambda *arguments, **_: calls.append(arguments))
    assert main(["train", "warmup.steps=9", "--out", "run"]) == 0
    assert calls == [(None, ["warmup.steps=9"])]


@pytest.mark.parametrize("command", [["train"], ["act", "train"]])
@pytest.mark.parametrize("arguments", [[""], ["--out", ""]])
def test_empty_arguments_are_rejected(command, arguments, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main([*command, *arguments]) == 1
    assert "is empty" in capsys.readouterr().err


@pytest.mark.parametrize("script", ["ablations.sh", "rebuild-mini.sh"])
def test_scripts_pass_each_setting_to_the_runs_that_use_it(script, tmp_path, monkeypatch):
    root = Path(__file__).parents[1]
    (tmp_path / "acc3d").write_text('#!/bin/sh\necho "$@" >> calls\n')
    (tmp_path / "acc3d").chmod(0o755)
    (tmp_path / "render-mini.sh").touch()
    (tmp_path / script).symlink_to(root / "pipelines" / script)
    (tmp_path / "configs").symlink_to(root / "configs")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    overrides = ["teacher.steps=2", "warmup.steps=2", "edge.steps=2", "act.steps=2"]
    subprocess.run(["bash", script, "scans", *overrides], cwd=tmp_path, check=True)
    calls = [line.partition(" --out")[0].split() for line in (tmp_path / "calls").read_text().splitlines()]
    configs = [load_config(call[1], call[2:]) for call in calls if call[0] == "train"]
    assert {getattr(config, stage).steps for config in configs for stage in config.stages} == {2}


def test_constraints_apply_to_a_dataclass_from_another_module():
    @dataclass(kw_only=True)
    class CustomStage(StageConfig):
        steps: int = 5
        bias: Annotated[float, Range(-1, 1), RESUMABLE] = 0.0
        size: Annotated[int, Requires(lambda config: config.custom.bias, "custom.bias is not 0")] = 0

    @dataclass(kw_only=True)
    class CustomConfig(TrainConfig):
        custom: CustomStage = field(default_factory=CustomStage)

    config = load_settings(CustomConfig, None, ["custom.bias=-1", "custom.size=0"])
    assert config.custom == CustomStage(bias=-1)
    assert [can_change_on_resume(config, f"custom.{name}") for name in ("steps", "bias", "size")] == [True, True, False]
    for override, message in [("steps=0", "above zero"), ("bias=2", "at most 1"), ("size=1", "no effect")]:
        with pytest.raises(Acc3DError, match=message):
            load_settings(CustomConfig, None, [f"custom.{override}"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *((text, None) for text in ("false", "False", "no", "OFF", "0", "none", "None", "null")),
        *((text, "acc3d") for text in ("true", "yes", "on", "1")),
        ("1.10", "1.10"),
    ],
)
def test_wandb_switch_values(load_text, text, expected):
    assert load_config(None, [f"wandb={text}"]).wandb == expected
    assert load_text(f"wandb: '{text}'", schema=ImageTrainingConfig).wandb == expected


def test_wandb_receives_no_absolute_paths(tmp_path, monkeypatch):
    calls = []
    wandb_run = SimpleNamespace(define_metric=lambda *_, **__: None, finish=lambda: None)
    monkeypatch.setitem(
        sys.modules, "wandb", SimpleNamespace(init=lambda **options: calls.append(options) or wandb_run)
    )
    overrides = ["wandb=true", "model=/home/alice/teacher", r"data.root=C:\alice\scans", "data.validation=sets/b"]
    MetricsLogger(tmp_path, load_config(None, overrides), "edge", 0).close()
    config = calls[0]["config"]
    assert (config["model"], config["data"]["root"], config["data"]["validation"]) == ("teacher", "scans", "sets/b")
    assert calls[0]["settings"]["x_disable_meta"] and calls[0]["settings"]["console"] == "off"
