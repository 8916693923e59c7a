import json

import pytest
import torch

from acc3d.cli import main
from acc3d.seeds import to_numpy_seed, to_torch_seed

OUT_OF_RANGE_SEEDS = [2**64, 2**64 + 1, 10**40, -(2**63) - 1, -(10**40)]


@pytest.mark.parametrize("seed", [0, 7, 2**63, 2**64 - 1, -1, -(2**63)])
def test_seed_that_torch_accepts_is_mapped_as_torch_maps_it(seed):
    assert to_torch_seed(seed) == torch.Generator().manual_seed(seed).initial_seed()


def test_seed_that_numpy_accepts_is_unchanged():
    assert [to_numpy_seed(seed) for seed in (0, 2**64, 10**40, -1)] == [0, 2**64, 10**40, 2**64 - 1]


def test_out_of_range_seeds_give_distinct_noise():
    generators = [torch.Generator().manual_seed(to_torch_seed(seed)) for seed in (0, 1, *OUT_OF_RANGE_SEEDS)]
    assert len({torch.rand(1, generator=generator).item() for generator in generators}) == len(generators)


@pytest.mark.parametrize("seed", [-5, 2**70])
def test_infer_and_render_accept_any_seed(seed, toy_image, tmp_path):
    options = ["--seed", str(seed), "--out", str(tmp_path)]
    assert main(["infer", str(toy_image), "--model", "mini", "--steps", "1", "--no-mesh", *options]) == 0
    assert json.loads((tmp_path / "toy/report.json").read_text())["seed"] == seed
    assert main(["render", "--shapes", "1", "--size", "16", "--workers", "1", *options]) == 0
    assert (tmp_path / f"shape-{to_numpy_seed(seed)}-00000/color_front_masked.png").is_file()


def test_train_accepts_a_seed_that_is_negative_and_beyond_64_bits(tiny_settings, tmp_path):
    overrides = [*tiny_settings, "stages=[teacher]", "teacher.steps=1", f"seed={-(2**70)}"]
    overrides = [override for override in overrides if not override.startswith(("warmup.", "edge."))]
    assert main(["train", *overrides, "--out", str(tmp_path)]) == 0
    assert f"seed: {-(2**70)}" in (tmp_path / "config.yaml").read_text()
