"""The count of network passes, and the script that compares methods at equal cost."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

from acc3d import Acc3DPipeline
from acc3d.bench.passes import PassCounter
from acc3d.diffusion.samplers import Sampler
from acc3d.training import checkpoints
from acc3d.training.defaults import resolve_config

SCRIPT_PATH = Path(__file__).parents[1] / "pipelines/baselines.py"


@pytest.fixture(autouse=True)
def shorten_proxy_run(monkeypatch):
    monkeypatch.setattr("acc3d.bench.passes.PROXY_UPDATE_COUNT", 4)


@pytest.fixture(scope="module")
def guided_counter(tiny_unet2d):
    backbone = Acc3DPipeline.from_pretrained(tiny_unet2d, device="cpu").backbone
    counter = PassCounter(Acc3DPipeline.from_backbone(backbone, Sampler(guidance=3.0)), {})
    assert 0.2 < counter.feature_fraction < 0.5
    counter.feature_fraction = 0.25
    return counter


@pytest.mark.parametrize(
    ("overrides", "expected_cache_passes", "expected_update_passes"),
    [
        ("stages=[warmup] warmup.pairs=10", 10 * 6 * 2, 3),
        ("stages=[lcm]", 0, 3 + 2 + 1),  # the student, the guided teacher and the target
        ("stages=[lcm] lora.rank=4", 0, 2 + 2 + 1),
        # The pair; the first and the second step; the features of the fake and its gradient, and of the real image.
        ("stages=[edge]", 0, (3 + 2 + 1) + (3 + 1) + 0.25 * (2 + 1)),
    ],
)
def test_pass_counts_match_closed_forms(guided_counter, overrides, expected_cache_passes, expected_update_passes):
    config = resolve_config(None, ["model=ddpm-cifar10", *overrides.split()])
    cost = guided_counter.count_stage_passes(config.objectives[0], config)
    assert cost == pytest.approx((expected_cache_passes, 16 * expected_update_passes))


def test_script_equalizes_cost_shares_the_warmup_and_resumes(tiny_unet2d, tmp_path, capsys, reduced_fixed_costs):
    np.save(tmp_path / "images.npy", np.random.default_rng(0).integers(0, 256, (12, 8, 8, 3), np.uint8))
    arguments = [
        f"model={tiny_unet2d}",
        f"data.root={tmp_path / 'images.npy'}",
        f"cache_directory={tmp_path / 'cache'}",
    ]
    arguments += ["data.held_out=6", "data.selection=2", "warmup.steps=1", "warmup.pairs=1", "edge.steps=1"]
    arguments += ["report.features=[]", "report.select_by=patch_distance", "report.teacher_steps=[1]"]
    arguments += [f"{stage}.batch_size=1" for stage in ("warmup", "edge", "lcm")]
    arguments += ["--seeds", "0", "--methods", "no-discriminators", "lcm", "--out", str(tmp_path / "runs")]
    script = runpy.run_path(SCRIPT_PATH)
    assert script["main"](arguments) == 0
    full_passes, _, lcm_passes = (float(line.split()[1]) for line in capsys.readouterr().out.splitlines()[:3])
    lcm_steps = json.loads((tmp_path / "runs/lcm-seed0/report.json").read_text())["steps"]
    assert lcm_steps == {"lcm": lcm_passes / 5} and abs(lcm_passes - full_passes) <= 3
    run_directories = [tmp_path / f"runs/{name}-seed0" for name in ("full", "no-discriminators")]
    torch.testing.assert_close(
        *(checkpoints.read_state(checkpoints.list_checkpoints(run, "warmup")[-1]) for run in run_directories)
    )
    assert "regression" not in (run_directories[1] / "log.jsonl").read_text()
    table = (tmp_path / "runs/table/table.md").read_text("utf-8")
    assert all(f"{name}-seed0" in table for name in ("full", "no-discriminators", "lcm"))
    assert script["main"](arguments) == 0 and "Training" not in capsys.readouterr().out
