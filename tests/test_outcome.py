"""A run's report and outcome, its best checkpoint, and the work that runs share."""

import json
import math
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny_image_models import create_tiny_unet

from acc3d import Acc3DPipeline, export, train
from acc3d.cli import main
from acc3d.data.discovery import find_examples
from acc3d.diffusion.denoiser import Denoiser
from acc3d.diffusion.samplers import Sampler
from acc3d.files import hash_file, list_files
from acc3d.metrics.distributions import compute_kid
from acc3d.metrics.features import FeatureExtractor
from acc3d.metrics.patches import compute_patch_cdfs, compute_patch_distance, project_patches
from acc3d.metrics.statistics import compute_ci95_half_width
from acc3d.objectives.cache import TensorCache
from acc3d.outcome import decide_outcome
from acc3d.training import checkpoints
from acc3d.training.examples import EncodedExamples
from acc3d.training.precision import enable_channels_last, select_precision
from acc3d.training.sampler_search import list_teacher_samplers, list_teacher_step_counts
from acc3d.training.splits import split_validation_examples
from acc3d.training.validation import Validator

pytestmark = pytest.mark.usefixtures("reduced_fixed_costs")

NOISE = np.array([-1, 1, -2, 2, 0, 0.5, -0.5, 0])
UNTRAINED = {"patch_distance": 0.3 + 0.05 * NOISE, "psnr": 20 + NOISE, "variance": 0.003 + 0.0003 * NOISE}


def read_report(run_directory):
    return json.loads((run_directory / "report.json").read_text())


@pytest.mark.parametrize(
    ("factors", "expected"),
    [
        ({"patch_distance": 0.5}, "improved"),
        ({"patch_distance": 0.5, "psnr": 0.9}, "improved"),  # sharp samples lose up to 3 dB
        ({}, "not_improved"),
        ({"patch_distance": 0.99}, "not_improved"),  # certain, but small
        ({"patch_distance": 0.9 + 0.3 * NOISE[::-1]}, "not_improved"),  # large, but uncertain
        ({"patch_distance": 1.5, "psnr": 1.1}, "regressed"),  # blur
        ({"patch_distance": 0.5, "variance": 0.1}, "regressed"),  # collapse
        ({"patch_distance": 0.5, "psnr": 0.7}, "regressed"),  # samples of other objects
    ],
)
def test_outcome_follows_distance_fidelity_and_variance(factors, expected):
    trained = {metric: values * factors.get(metric, 1) for metric, values in UNTRAINED.items()}
    assert decide_outcome(trained, UNTRAINED, UNTRAINED)[0] == expected


def test_outcome_of_divergence_collapse_and_conflicting_feature_spaces():
    assert decide_outcome({"patch_distance": [6.3]}, {"patch_distance": [0.3]})[0] == "regressed"
    collapsed = UNTRAINED | {"variance": UNTRAINED["variance"] / 10}
    sharper = collapsed | {"patch_distance": collapsed["patch_distance"] / 2}
    assert decide_outcome(sharper, collapsed, UNTRAINED)[0] == "not_improved"
    untrained = UNTRAINED | {"kid_resnet50": 40 + NOISE, "kid_dinov2": 40 + NOISE}
    assert decide_outcome(untrained | {"kid_resnet50": 5 + NOISE}, untrained)[0] == "improved"
    conflicting = untrained | {"kid_resnet50": 5 + NOISE, "kid_dinov2": 90 + NOISE}
    assert decide_outcome(conflicting, untrained)[0] == "not_improved"


def test_patch_distance_and_its_interval_match_sorted_patches():
    rng = np.random.default_rng(0)
    generated, target = (
        (128 + rng.uniform(*contrasts, (6, 1, 1, 1, 1)) * rng.uniform(-1, 1, (6, 2, 16, 16, 3))).astype(np.uint8)
        for contrasts in ((5, 40), (40, 120))
    )

    def compute_exact_distance(mask):
        bands = (project_patches(torch.tensor(np.concatenate(each[mask])) / 255) for each in (generated, target))
        sorted_bands = [(np.sort(a), np.sort(b)) for a, b in zip(*bands, strict=True)]
        return np.mean([np.abs(a - b).mean() / np.abs(b).mean() for a, b in sorted_bands])

    values = compute_patch_distance(*(np.stack([*map(compute_patch_cdfs, each)]) for each in (generated, target)))
    leave_one_out_distances = np.array([compute_exact_distance(mask) for mask in ~np.eye(6, dtype=bool)])
    assert values.mean() == pytest.approx(compute_exact_distance(slice(None)), rel=0.01)
    expected_half_width = compute_ci95_half_width(5 * leave_one_out_distances)
    assert compute_ci95_half_width(values) == pytest.approx(expected_half_width, rel=0.03)


def test_intervals_count_objects_and_not_view_sets(tiny_run, tiny_data, tmp_path):
    pipeline = Acc3DPipeline.from_pretrained(tiny_run, device="cpu")
    first, second = find_examples(tiny_data, pipeline.backbone.rig)[:2]
    examples = EncodedExamples([first, second, first], pipeline, TensorCache(tmp_path, pipeline.device))
    scores = Validator(examples).compute_scores(pipeline.denoiser, pipeline.choose_sampler(1), seed_count=2)
    assert {metric: len(values) for metric, values in scores.items()} == dict.fromkeys(
        ("patch_distance", "psnr", "input_psnr", "variance"), 2
    )
    selection, report = split_validation_examples(find_examples(tiny_data), 10, selection_count=2)
    assert (len(selection), len(report)) == (2, 8)
    assert not {example.name for example in selection} & {example.name for example in report}


def test_teacher_candidates_include_well_placed_steps(tiny_unet2d, monkeypatch):
    monkeypatch.setattr("acc3d.training.sampler_search.FEW_STEP_COUNTS", (2, 6))
    assert list_teacher_step_counts(Sampler(steps=40)) == [2, 6, 40]
    pipeline = Acc3DPipeline.from_pretrained(tiny_unet2d, device="cpu")
    schedule = pipeline.backbone.schedule

    def list_timesteps(step_count, first_timestep):
        samplers = list_teacher_samplers(pipeline.choose_sampler(), step_count, schedule, first_timestep)
        return [sampler.get_timesteps(schedule) for sampler in samplers]

    assert list_timesteps(2, 999) == [[500, 0], [999, 706], [999, 499], [999, 249]]
    assert [500, 124] in list_timesteps(2, 600)
    assert list_timesteps(20, 600)[1] == pytest.approx([2 * k**2 for k in range(20, 0, -1)], abs=1)


@pytest.fixture(scope="module")
def unchanged_run(image_run_settings, tmp_path_factory):
    """Return a run of the whole method at a learning rate near zero."""
    directory = tmp_path_factory.mktemp("unchanged")
    overrides = ["warmup.learning_rate=1e-12", "edge.learning_rate=1e-12", "report.teacher_steps=[2,3]"]
    assert main(["train", *image_run_settings, *overrides, "validate_every=1", "--out", str(directory)]) == 0
    return directory


def test_learning_rate_near_zero_is_not_improved(unchanged_run):
    report = read_report(unchanged_run)
    assert report["outcome"] == "not_improved" and report["objects"] == 6
    assert list(report["scores"]) == [
        *(f"{model}, {steps}" for model in ("student", "untrained student") for steps in ("2 steps", "1 step")),
        *("teacher, 2 steps", "teacher, 3 steps"),
    ]
    assert all(row.keys() == {"patch_distance", "variance"} for row in report["scores"].values())
    difference = report["differences"]["untrained student, 2 steps"]["patch_distance"]
    assert abs(difference["mean"]) < 0.01 and difference["ci95"] < report["ci95"]["student, 2 steps"]["patch_distance"]
    for row_name in ("student, 2 steps", "teacher, 2 steps"):
        best_candidate = min(report["candidates"][row_name], key=lambda record: record["patch_distance"])
        assert report["timesteps"][row_name] == best_candidate["timesteps"]
    assert report["timesteps"]["untrained student, 2 steps"] == report["sampler"]["timesteps"][1]


@pytest.mark.usefixtures("full_divergence_probe")
def test_diverged_run_stops_or_regresses_and_keeps_its_export(unchanged_run, tmp_path, monkeypatch, capsys):
    run_directory = shutil.copytree(unchanged_run, tmp_path / "run")
    expected = {path: hash_file(path) for path in list_files(run_directory / "pipeline")}
    arguments = ["train", "edge.steps=4", "edge.learning_rate=30", "validate_every=9", "--out", str(run_directory)]
    assert main(arguments) == 1 and "diverged" in capsys.readouterr().err

    monkeypatch.setattr("acc3d.training.trainer.MAX_PROBE_ERROR_RATIO", math.inf)
    assert main(arguments) == 1
    output = capsys.readouterr()
    assert output.out.splitlines()[-1].startswith("Outcome: regressed") and "no export" in output.err
    assert read_report(run_directory)["outcome"] == "regressed"
    assert {path: hash_file(path) for path in list_files(run_directory / "pipeline")} == expected
    assert checkpoints.list_checkpoints(run_directory)[-1].stem == "edge-0000004"


def test_best_checkpoint_has_the_lowest_score_and_exports(unchanged_run, tmp_path):
    events = EventAccumulator(str(unchanged_run / "tensorboard/edge")).Reload()
    assert [event.step for event in events.Scalars("validation/patch_distance")] == [1, 2]
    assert [event.step for event in events.Images("validation")] == [1, 2]
    assert (export(unchanged_run / "checkpoints/best-edge.safetensors", tmp_path / "best") / "unet").is_dir()

    best_steps = []
    for step, (score, protocol) in enumerate([(0.5, "a"), (0.3, "a"), (0.4, "a"), (0.9, "b")]):
        state = {"network/weight": torch.tensor(step), "optimizer/moment": torch.zeros(1)}
        checkpoints.Checkpoint("edge", step, {}, "base", [], {}).save_if_best(tmp_path, state, score, protocol)
        (weight,) = checkpoints.read_state(tmp_path / "checkpoints/best-edge.safetensors").values()
        best_steps.append(int(weight))
    assert best_steps == [0, 1, 1, 3]


def test_teacher_samples_are_shared_between_runs(unchanged_run, image_run_settings, tmp_path, monkeypatch):
    sample, teacher_calls = Denoiser.sample, []

    def record_teacher_calls(self, z, condition, sampler, noise):
        teacher_calls.extend([sampler.steps] * sampler.is_teacher)
        return sample(self, z, condition, sampler, noise)

    monkeypatch.setattr(Denoiser, "sample", record_teacher_calls)
    overrides = [*image_run_settings, "stages=[warmup]", "report.teacher_steps=[2,3]"]
    train(None, overrides, out=tmp_path / "shared")
    assert teacher_calls == []
    expected = read_report(unchanged_run)["scores"]["teacher, 3 steps"]
    assert read_report(tmp_path / "shared")["scores"]["teacher, 3 steps"] == expected
    train(None, [*overrides, "data.held_out=0", f"cache_directory={tmp_path / 'empty'}"], out=tmp_path / "separate")
    assert teacher_calls == [1, 1]


def test_feature_spaces_add_kid_and_select_the_sampler(image_run_settings, tmp_path, monkeypatch):
    features = []

    def extract_mean_colors(images):
        features.append(torch.tensor(images).float().mean(dim=(1, 2)) / 64)
        return features[-1]

    monkeypatch.setattr(
        "acc3d.training.run.load_feature_extractor", lambda *_: FeatureExtractor(extract_mean_colors, 9)
    )
    overrides = ["stages=[warmup]", "report.features=dinov2", "report.select_by=dinov2", "report.teacher_steps=[]"]
    overrides += ["report.second_timesteps=[7,8]", "data.selection=4", f"cache_directory={tmp_path / 'cache'}"]
    report = read_report(train(None, [*image_run_settings, *overrides], out=tmp_path / "run").parent)
    student_features, real_features, *_ = (each for each in features if len(each) == 8)
    expected = 9 * compute_kid(student_features, real_features).value
    assert report["scores"]["student, 2 steps"]["kid_dinov2"] == pytest.approx(expected, rel=0.02, abs=0.05)
    assert report["selection_metric"] == "kid_dinov2" and report["reasons"][0].startswith("kid_dinov2")
    assert [record["timesteps"] for record in report["candidates"]["student, 2 steps"]] == [[600, 7], [600, 8]]


def test_teacher_run_is_compared_with_its_initial_weights(image_run_settings, tmp_path):
    overrides = ["stages=[teacher]", "teacher.steps=1", "teacher.learning_rate=1e-12"]
    report = read_report(train(None, [*image_run_settings, *overrides], out=tmp_path).parent)
    assert report["outcome"] == "not_improved"
    assert report["scores"]["teacher, 50 steps"] == pytest.approx(report["scores"]["untrained teacher, 50 steps"])


@pytest.mark.parametrize(
    ("is_native", "weight_count", "expected"), [(True, 36e6, "bf16"), (True, 3e6, "fp32"), (False, 36e6, "fp32")]
)
def test_auto_precision_needs_instructions_and_a_large_model(is_native, weight_count, expected, monkeypatch):
    monkeypatch.setattr("acc3d.training.precision.has_native_bfloat16", lambda _: is_native)
    network = SimpleNamespace(parameters=lambda: [torch.zeros(1).expand(int(weight_count))])
    assert (select_precision("auto", network), select_precision("fp16", network)) == (expected, "fp16")


def test_channels_last_keeps_gradients_and_detached_group_norm_inputs_contiguous(monkeypatch):
    monkeypatch.setattr("acc3d.training.precision.has_native_bfloat16", lambda _: True)
    x, gradients = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0)), []
    for precision in ("fp32", "bf16"):
        network = create_tiny_unet()
        network.conv_in.requires_grad_(False)
        network.time_embedding.requires_grad_(False)
        enable_channels_last(network, precision)
        assert network.conv_in(x).is_contiguous(memory_format=torch.channels_last) == (precision == "bf16")
        network(x, 5).sample.square().mean().backward()
        gradients.append([weight.grad for weight in network.parameters() if weight.requires_grad])
    torch.testing.assert_close(*gradients)
    assert all(gradient.is_contiguous() for gradient in gradients[1])
