"""`acc3d bench` reproduces the published FLOP counts, and profiles two pipelines with equivalent outputs."""

import csv
import json
import subprocess
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from diffusers.configuration_utils import FrozenDict
from PIL import Image

from acc3d.bench import api, networks, pipelines, profiler, training
from acc3d.bench.architectures import ARCHITECTURES
from acc3d.bench.flops import FlopCounter, count_tflop
from acc3d.bench.table import format_report_table
from acc3d.cli import COMMANDS, main
from acc3d.diffusion.samplers import Sampler
from acc3d.objectives.edge import EdgeConfig
from acc3d.training.settings import load_config

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def published_tflop(shared):
    with (shared / "era3d/full-size/flops.tsv").open() as file:
        return {name: float(value) for name, value in list(csv.reader(file, delimiter="\t"))[1:]}


def test_count_tflop_matches_closed_form():
    a, b, heads = torch.zeros(3, 5), torch.zeros(5, 7), torch.zeros(2, 4, 16, 8)
    assert count_tflop(lambda: a @ b) * 1e12 == pytest.approx(2 * 3 * 5 * 7)
    attention = count_tflop(lambda: torch.nn.functional.scaled_dot_product_attention(heads, heads, heads))
    assert attention * 1e12 == pytest.approx(2 * 4 * 2 * (2 * 16 * 16 * 8))


@pytest.mark.parametrize(
    ("name", "directory", "encoder_name", "parameter_count", "image_size", "input_size"),
    [
        ("era3d", "era3d", "image_encoder", 947_664_646, 512, 512),
        ("wonder3d", "wonder3d", "image_encoder", 910_785_284, 256, 256),
        ("zero123plus", "zero123plus-v1.2", "vision_encoder", 865_910_724, 320, 512),
    ],
)
def test_full_size_architecture_matches_published_config(
    name, directory, encoder_name, parameter_count, image_size, input_size, shared
):
    def read_config(path):
        return json.loads((shared / name / "full-size" / directory / path).read_text())

    architecture = ARCHITECTURES[name]
    unet, scheduler = architecture.build_meta_unet(), networks.create_scheduler(architecture)
    assert sum(weight.numel() for weight in unet.parameters()) == parameter_count
    for key in ("attention_head_dim", "cross_attention_dim", "use_linear_projection"):
        assert np.array_equal(unet.config[key], read_config("unet/config.json")[key])
    clip_config = architecture.clip | {"projection_dim": unet.config.cross_attention_dim}
    assert clip_config.items() <= read_config(f"{encoder_name}/config.json").items()
    assert list(architecture.vae_widths) == read_config("vae/config.json")["block_out_channels"]
    for key in ("beta_start", "beta_end", "beta_schedule", "prediction_type", "steps_offset"):
        assert scheduler.config[key] == read_config("scheduler/scheduler_config.json")[key]
    vae = SimpleNamespace(config=FrozenDict(block_out_channels=architecture.vae_widths))
    backbone = architecture.backbone_class(unet, scheduler, vae, architecture.create_conditioner(unet, 8))
    assert (backbone.image_size, backbone.input_size) == (image_size, input_size)


def test_full_size_unet_matches_published_tflop(published_tflop):
    unet = networks.FULL_SIZE.build_meta_unet()
    with torch.device("meta"), torch.no_grad(), FlopCounter() as counter:
        unet(torch.zeros(12, 8, 64, 64), torch.zeros(()), torch.zeros(12, 77, 1024), torch.zeros(12, 2048))
    assert counter.tflop == pytest.approx(published_tflop["UNet forward, 12 images"], abs=1e-3)


def test_partial_baseline_extrapolates_to_full_workload(toy_image):
    components = networks.build_networks(networks.DRY_RUN, networks.RANDOM_VAE, CPU, torch.float32)
    backbone = networks.DRY_RUN.backbone_class(**components._asdict())
    model_input = backbone.preprocess_image(Image.open(toy_image), 12)
    workload = pipelines.Workload(model_input, Sampler(steps=1, guidance=1), torch.zeros(1, *backbone.latent_shape))
    image_counts = Counter()
    for module in (components.image_encoder, components.vae.encoder, components.vae.decoder):
        module.register_forward_pre_hook(
            lambda module, inputs: image_counts.update({module: scales[-1] * len(inputs[0])})
        )

    def run_stage(stage, function, scale=1, count_stage_tflop=None):
        scales.append(scale)
        return function()

    scales, run_stage.device = [], CPU
    for is_full_run, expected_scales in ((True, [1, 1, 1]), (False, [4, 1, 6])):
        image_counts.clear()
        pipelines.run_baseline(networks.DRY_RUN, backbone, workload, run_stage, is_full_run)
        assert (list(image_counts.values()), scales[-3:]) == ([12, 12, 12], expected_scales)


@pytest.mark.parametrize(("bfloat16_seconds", "expected"), [(200, ("bfloat16", 2, 6)), (900, ("float32", 6, 6))])
def test_speedup_is_against_the_faster_baseline(bfloat16_seconds, expected):
    float32_usage, bfloat16_usage, our_usage = ({"total": {"seconds": value}} for value in (600, bfloat16_seconds, 100))
    report = api.compare_baselines({"float32": float32_usage, "bfloat16": bfloat16_usage}, our_usage)
    assert (report["baseline_dtype"], report["speedup"], report["speedup_float32"]) == expected
    assert report["baseline"]["total"]["seconds"] == min(600, bfloat16_seconds)


def test_duration_is_scaled_median_after_warmup(monkeypatch):
    timestamps = iter([0, 9, 10, 12, 20, 21])
    monkeypatch.setattr(profiler, "read_synchronized_clock", lambda _: next(timestamps))
    stage_profiler, calls = profiler.StageProfiler("any", CPU, warmup_count=2, repeat_count=3), []
    stage_profiler("decode", lambda: calls.append(1), scale=6, count_stage_tflop=float)
    assert len(calls) == 5
    assert stage_profiler.build_report()["total"]["seconds"] == 6 * 2


def test_iteration_frequencies():
    edge_config = EdgeConfig(consistency_every=2, discriminator_every=5, judge_second_step=0)
    assert training.compute_iteration_frequencies(edge_config) == pytest.approx(
        {(0, 0): 0.1, (1, 0): 0.4, (2, 0): 0.4, (5, 0): 0.1}
    )
    edge_config = replace(edge_config, consistency_every=1, discriminator_every=1, judge_second_step=0.25)
    assert training.compute_iteration_frequencies(edge_config) == {(0, 0): 0.75, (0, 1): 0.25}


def test_fast_preset_tflop_at_full_size(published_tflop):
    """The expected value is the sum of the published TFLOP of each pass."""
    config = training.load_single_object_config("era3d-fast")
    frozen_tflop = published_tflop["UNet forward, 12 images"]
    target_tflop = published_tflop["UNet forward, 12 images, unmerged rank-64 LoRA"]
    student_tflop, head_tflop = published_tflop["the same with backward to the LoRA"], 0.5
    adversarial_tflop = frozen_tflop + 14.94 + 2 * head_tflop
    # one more forward pass, and two backward passes
    discriminator_tflop = (frozen_tflop + 5 * head_tflop) / config.edge.discriminator_every
    expected = (
        2 * student_tflop
        + target_tflop
        + target_tflop / config.edge.consistency_every
        + adversarial_tflop
        + discriminator_tflop
    )
    actual = training.count_iteration_tflop(networks.FULL_SIZE, config)
    assert actual == pytest.approx(expected, abs=0.1)
    assert actual <= 116


@pytest.fixture
def skip_repeats(monkeypatch):
    monkeypatch.setattr("acc3d.bench.api.WARMUP_COUNT", 0)
    monkeypatch.setattr("acc3d.bench.api.REPEAT_COUNT", 1)


@pytest.mark.parametrize(("backbone", "view_count"), [("wonder3d", 12), ("zero123plus", 6)])
def test_other_backbones_agree_with_their_baselines(backbone, view_count, toy_image, skip_repeats, monkeypatch):
    for name in ("api.count_iteration_tflop", "profiler.count_tflop", "pipelines.count_tflop"):
        monkeypatch.setattr(f"acc3d.bench.{name}", lambda *_: 1.0)  # slow, and the same code as in `test_dry_run`
    monkeypatch.setattr("acc3d.bench.api.get_default_dtype", lambda device: torch.float32)
    report = api.time_pipeline(toy_image, backbone=backbone, steps=1, device="cpu", dry_run=True)
    assert (report["backbone"], report["view_count"], report["steps"]) == (backbone, view_count, 1)
    assert min(report["agreement_db"].values()) > 45


def test_dry_run(capsys, monkeypatch, skip_repeats):
    monkeypatch.setattr("acc3d.models.component_loader.LARGE_PARAMETER_COUNT", 1_000_000)  # the UNet stays on disk
    monkeypatch.setattr("acc3d.pipeline.select_dtype", lambda *_: torch.float32)  # for the agreement, on any processor
    assert main(["bench", "--json", "--dry-run", "--preset", "era3d-24gb", "--train-size", "16"]) == 0
    report = json.loads(capsys.readouterr().out)
    optimized, baseline = report["ours"], report["baseline"]
    assert list(optimized) == list(baseline) == ["encode", "sample", "decode", "total"]
    assert report["speedup"] == baseline["total"]["seconds"] / optimized["total"]["seconds"]
    assert report["speedup"] <= report["speedup_float32"] and report["load_seconds"] > 0
    assert 0 < report["infer_tflop"] == optimized["total"]["tflop"] < baseline["total"]["tflop"]
    assert baseline["encode"]["tflop"] >= 11.9 * optimized["encode"]["tflop"]
    assert min(report["agreement_db"].values()) > 45
    assert {"consistency", "anchor", "distillation", "adversarial", "discriminator"} <= set(
        report["train_run"]["losses"]
    )
    assert report["train_tflop"] > 0 and report["train_run"]["peak_gb"] > 0
    assert "mean nothing" in format_report_table(report)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--device", "cuda:99"], "no device"),
        (["--preset", "absent"], "neither a file nor a preset"),
        (["--image", "absent.png"], "does not exist"),
        (["--train-size", "100"], "multiple of 64"),
        (["--vae", "absent"], "or random"),
        (["--backbone", "mini"], "era3d, wonder3d, zero123plus, not 'mini'"),
        (["--steps", "0"], "steps"),
    ],
)
def test_invalid_arguments_are_rejected(capsys, monkeypatch, arguments, message):
    monkeypatch.setattr("acc3d.bench.api.MIN_FREE_MEMORY_GB", 0)
    monkeypatch.setattr("acc3d.bench.api.MIN_FREE_DISK_GB", 0)
    assert main(["bench", *arguments]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("memory_gb", "disk_gb", "message"), [(10**6, 0, "free memory"), (0, 10**9, "set TMPDIR")])
def test_insufficient_memory_or_disk_is_rejected(memory_gb, disk_gb, message, capsys, monkeypatch):
    monkeypatch.setattr("acc3d.bench.api.MIN_FREE_MEMORY_GB", memory_gb)
    monkeypatch.setattr("acc3d.bench.api.MIN_FREE_DISK_GB", disk_gb)
    assert main(["bench", "--device", "cpu"]) == 1
    assert message in capsys.readouterr().err


def test_gpu_script_commands_parse_and_continue_after_failure(tmp_path, monkeypatch):
    """Python is replaced by a script that records its arguments, and fails for `--compile`."""
    interpreter, root = tmp_path / "python", Path(__file__).parents[1]
    interpreter.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\ncase "$*" in *--compile*) exit 3;; esac\n')
    interpreter.chmod(0o755)
    monkeypatch.setenv("PYTHON", str(interpreter))
    assert subprocess.run(["bash", root / "pipelines/gpu.sh", tmp_path / "out"], cwd=tmp_path).returncode == 1
    statuses = dict(line.split("\t")[:2] for line in (tmp_path / "out/status.tsv").read_text().splitlines())
    assert statuses.pop("bench_compiled") == "exit 3" and set(statuses.values()) == {"exit 0"} and "tests" in statuses

    calls = [line.split()[1:] for line in (tmp_path / "calls").read_text().splitlines()]
    assert all((root / argument).is_file() for argument in calls[-1] if argument.startswith("tests/"))
    parsed_calls = {command: [] for command in COMMANDS}
    for command, namespaces in parsed_calls.items():
        monkeypatch.setattr(f"acc3d.cli.{command}.run_command", namespaces.append)
    assert all(main(call[1:]) == 0 for call in calls if call[0] == "acc3d")
    benchmarks = [(args.compiled, args.train_size) for args in parsed_calls["bench"]]
    assert benchmarks == [(False, None), (True, None), (False, 512), (False, 512)]
    (training_call,) = (call for call in calls if call[1] == "train")
    config = load_config(None, [argument for argument in training_call if "=" in argument])
    assert config.stages == ["teacher", "warmup", "edge", "act", "lcm", "dmd2"]
    assert Path(config.data.root) == parsed_calls["render"][0].out
