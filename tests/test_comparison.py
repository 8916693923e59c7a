"""Sweeps, `acc3d compare` and `acc3d diversity`."""

import csv
import json

import numpy as np
import pytest
import torch
from PIL import Image

from acc3d import Acc3DError, Acc3DPipeline, compare_runs, measure_diversity, train
from acc3d.cli import main
from acc3d.training import checkpoints
from acc3d.training.settings import list_sweep_runs

MARKUP_NAME = "=a_b|$x^$ 50%"


def read_csv(directory):
    with (directory / "table.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def skip_figure_rendering(monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("edge.t_star=200,400,600", ["200", "400", "600"]),
        ("edge.t_star=200, 400", ["200", "400"]),
        ("edge.t_star?=[50,100]", ["50", "100"]),
        ("seed=0,1", ["0", "1"]),
        ("edge.learning_rate=1e-5,2e-5", ["1e-5", "2e-5"]),
        ("edge.adversarial_weight=0,0.5", ["0", "0.5"]),
        ("edge.pair=teacher,shared_noise", ["teacher", "shared_noise"]),
        ("first_timestep=null,600", ["null", "600"]),
        *((f"edge.steps={text}", [text]) for text in ("2,000", "250,000")),
        ("edge.ema=0,05", ["0,05"]),
        ("stages=warmup,edge", ["warmup,edge"]),
        ("edge.discriminator_noise=[10,49]", ["[10,49]"]),
        ("data.root=[a,b]", ["[a,b]"]),
    ],
)
def test_override_values_are_split(override, expected):
    name = override.partition("=")[0]
    assert list(list_sweep_runs(None, [override]).values()) == [[f"{name}={value}"] for value in expected]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["edge.steps=1,500"], r"write edge\.steps=1500 or 'edge\.steps=\[1,500\]'"),
        (["edge.ema=0,9"], r"write edge\.ema=0\.9 or"),
        (["edge.t_star=200,x"], "must be an integer"),
        (["edge.t_star=200,400,"], "is empty"),
        (["seed=1,2,1"], "same value twice"),
        ([f"{key}={list(range(1, 21))}" for key in ("seed", "edge.steps")], "has 400 runs"),
        (["seed=0,1"], "train_sweep"),
    ],
)
def test_invalid_sweep_names_its_cause(overrides, message, tmp_path):
    with pytest.raises(Acc3DError, match=message):
        train(None, overrides, out=tmp_path)


def test_sweep_is_a_product_and_the_last_override_counts():
    assert list(list_sweep_runs(None, ["seed=0,1", "edge.steps=2,3"]))[1:3] == [
        "seed-0_edge.steps-3",
        "seed-1_edge.steps-2",
    ]
    assert list(list_sweep_runs(None, ["seed=0,1", "seed=2"])) == [""]


def test_sweep_shares_its_warmup_and_its_timestep_candidates(image_run_settings, tmp_path, skip_figure_rendering):
    sweep_directory = tmp_path / "sweep"
    overrides = [*image_run_settings, "report.teacher_steps=[]"]
    assert main(["train", *overrides, "edge.t_star=200,400", "--out", str(sweep_directory)]) == 0
    first, second = (sweep_directory / f"edge.t_star-{t_star}" for t_star in (200, 400))
    assert [row["run"] for row in read_csv(sweep_directory)][:2] == [first.name, second.name]
    reports = [json.loads((run / "report.json").read_text()) for run in (first, second)]
    candidates = [[each["timesteps"] for each in report["candidates"]["student, 2 steps"]] for report in reports]
    assert candidates == 2 * [[[600, 600], [600, 150]]]

    def list_trained_stages(run):
        return {json.loads(line)["stage"] for line in (run / "log.jsonl").read_text().splitlines()}

    assert (list_trained_stages(first), list_trained_stages(second)) == ({"warmup", "edge"}, {"edge"})
    # With another seed, the source's warm-up is not this run's. The run without reuse gives the expected weights.
    train(None, [*overrides, "seed=1", "stages=[warmup]", f"reuse_run={first}"], out=tmp_path / "other")
    assert list_trained_stages(tmp_path / "other") == {"warmup"}
    train(None, overrides, out=tmp_path / "alone")
    states = (checkpoints.read_state(checkpoints.list_checkpoints(run)[-1]) for run in (second, tmp_path / "alone"))
    torch.testing.assert_close(*states, atol=0, rtol=0)


def write_report(run_directory, distances, data_digest="same", version=2):
    rows = {"student, 2 steps": distances, "student, 1 step": np.add(distances, 1), "teacher, 6 steps": [0.1] * 3}
    report = {"version": version, "steps": {"warmup": 2, "edge": 3}}
    report["scores"] = {name: {"patch_distance": np.mean(values)} for name, values in rows.items()}
    if version > 1:
        report |= {"outcome": "improved", "data_digest": data_digest}
        report["object_scores"] = {name: {"patch_distance": list(values)} for name, values in rows.items()}
    run_directory.mkdir()
    (run_directory / "report.json").write_text(json.dumps(report))
    return run_directory


def test_compare_pairs_runs_with_the_named_reference(tmp_path):
    runs = [
        write_report(tmp_path / MARKUP_NAME, [0.3, 0.6, 0.9]),
        write_report(tmp_path / "full", [0.2, 0.4, 0.6]),
        write_report(tmp_path / "other-data", [0.3, 0.6, 0.9], data_digest="other"),
        write_report(tmp_path / "earlier-release", [0.3, 0.6, 0.9], version=1),
    ]
    output_directory = tmp_path / "comparison"
    assert main(["compare", *map(str, runs), "--reference", "full", "--out", str(output_directory)]) == 0
    reference, paired, unpaired, earlier, teacher = read_csv(output_directory)
    assert (reference["run"], paired["run"], teacher["run"]) == ("full", f"'{MARKUP_NAME}", "teacher, 6 steps")
    assert [float(row["patch_distance_difference"]) for row in (paired, unpaired, earlier)] == pytest.approx([0.2] * 3)
    t_quantile = 4.3027  # Student's, with 2 degrees of freedom
    half_widths = [float(row["patch_distance_difference_ci95"]) for row in (paired, unpaired)]
    assert half_widths == pytest.approx(t_quantile * np.array([0.1, np.hypot(0.2, 0.3)]) / 3**0.5, rel=1e-4)
    assert earlier["patch_distance_difference_ci95"] == ""
    markdown, latex = ((output_directory / name).read_text("utf-8") for name in ("table.md", "table.tex"))
    assert r"=a_b\|\$x^\$ 50%" in markdown and "other-data (unpaired)" in markdown
    assert r"=a\_b\textbar{}\$x\textasciicircum{}\$ 50\% & improved & 5 & 0.600 $\pm$ 0.745 & 0.200 $\pm$" in latex
    assert np.asarray(Image.open(output_directory / "figure.png")).std() > 0
    assert (output_directory / "figure.pdf").read_bytes().startswith(b"%PDF")

    (output_directory / "table.tex").write_text("my edit")
    with pytest.raises(Acc3DError, match="was modified"):
        compare_runs(runs, "full", output_directory)


def test_compare_selects_a_step_count_and_rejects_bad_input(tmp_path, capsys, skip_figure_rendering):
    run, output_directory = write_report(tmp_path / "run", [0.2, 0.4, 0.6]), tmp_path / "comparison"
    assert float(read_csv(compare_runs([run], run, output_directory, steps=1))[0]["patch_distance"]) == pytest.approx(
        1.4
    )
    (tmp_path / "report.json").write_text('{"version": 1, "model": "an inference report"}')
    for arguments, message in [
        ([run, tmp_path], "--reference"),
        ([run, "--reference", tmp_path / "absent"], "has no report.json"),
        ([tmp_path], "is not the report of a training run"),
        ([run, "--steps", 3], "no scores at --steps 3"),
        ([write_report(tmp_path / "newer", [0.1] * 3, version=99)], "newer than this acc3d"),
    ]:
        assert main(["compare", *map(str, arguments), "--out", str(output_directory)]) == 1
        assert message in capsys.readouterr().err


def test_diversity_is_the_variance_of_8_bit_pixels_across_seeds(tiny_run, toy_image, tmp_path, skip_figure_rendering):
    pipeline = Acc3DPipeline.from_pretrained(tiny_run, device="cpu")
    first, second = (np.stack(pipeline(toy_image, 1, torch.Generator().manual_seed(seed)).images) for seed in (5, 6))
    expected = np.square(first.astype(float) - second).mean() / 2
    options = ["--model", str(tiny_run), "--model", str(tiny_run / "teacher"), "--steps", "1", "--seeds", "2"]
    assert main(["diversity", str(toy_image), *options, "--seed", "5", "--out", str(tmp_path)]) == 0
    ((name, student_variance, teacher_variance),) = (row.values() for row in read_csv(tmp_path))
    assert name == "toy" and expected > 0 and float(student_variance) == pytest.approx(expected, rel=1e-3)
    assert teacher_variance != student_variance
    for options, message in [({"seeds": 1}, "from 2 to"), ({"models": ["a", "b"], "adapter": "c"}, "one --model")]:
        with pytest.raises(Acc3DError, match=message):
            measure_diversity(toy_image, tmp_path, **options)
