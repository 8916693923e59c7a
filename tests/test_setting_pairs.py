"""Pairwise tests: every two values of the documented settings occur together in a short training run.

Omitted: `teacher.compile` takes minutes, `act.distance=lpips` downloads VGG-16, and `wandb` needs an account.
"""

import json
from dataclasses import dataclass
from itertools import combinations, product

import numpy as np
import pytest
from transformers import ResNetConfig, ResNetModel

from acc3d import Acc3DError, render_dataset
from acc3d.act.config import ImageTrainingConfig
from acc3d.cli import main
from acc3d.objectives.registry import list_objectives
from acc3d.settings.schema import find_unused_settings
from acc3d.training.config import TrainConfig
from acc3d.training.settings import load_settings


def expand_key(key):
    """Return the dotted keys for a factor. `*` stands for every stage."""
    return list(dict.fromkeys(key.replace("*", stage) for stage in list_objectives()))


@dataclass
class SettingSpace:
    """`factors` maps each key to its values. The first values enable all other factors where that is possible."""

    schema: type
    fixed_values: dict
    factors: dict

    def create_overrides(self, row):
        values = self.fixed_values | row
        return [f"{key}?={value}" for factor, value in values.items() for key in expand_key(factor)]

    def find_covered_pairs(self, row):
        """Return the pairs of (key, value) that both have an effect in `row`. An invalid row covers none."""
        try:
            unused_keys = find_unused_settings(load_settings(self.schema, None, self.create_overrides(row))).keys()
        except Acc3DError:
            return set()
        return set(combinations([item for item in row.items() if not set(expand_key(item[0])) <= unused_keys], 2))

    def list_all_pairs(self):
        items = [[(key, value) for value in values] for key, values in self.factors.items()]
        return [pair for first, second in combinations(items, 2) for pair in product(first, second)]

    def find_feasible_pairs(self):
        first_values = {key: values[0] for key, values in self.factors.items()}
        return {pair for pair in self.list_all_pairs() if pair in self.find_covered_pairs(first_values | dict(pair))}


TRAIN = SettingSpace(
    TrainConfig,
    {"network.size": 16, "network.widths": [8, 16], "network.groups": 2, "network.head_width": 16}
    | {"network.latent_channels": 4, "data.root": "{data}", "*.steps": 1, "warmup.teacher_steps": 1},
    {
        "stages": ["teacher,warmup,edge,act", "teacher", "warmup,edge", "act"],
        "precision": ["fp32", "bf16", "fp16"],
        "*.optimizer": ["muon", "adamw", "radam"],
        "model": ["{teacher}", "new"],
        "gradient_checkpointing": [False, True],
        "lora.rank": [0, 2],
        "data.in_memory": [False, True],
        "data.check": [False, True],
        "data.validation": ["null", "{validation}"],
        "data.held_out": [0, 2],
        "*.ema": [0, 0.9],
        "*.batch_size": [1, 2],
        "*.accumulate": [1, 2],
        "teacher.weighting": ["inverse_variance", "min_snr"],
        "warmup.target": ["teacher", "truth"],
        "edge.pair": ["shared_noise", "teacher"],
        "edge.target_ema": [0, 0.9],
        "edge.reuse_noise": [True, False],
        "edge.distillation_weight": [1, 0],
        "edge.judge_second_step": [1, 0],
        "edge.shared_discriminator": [False, True],
        "act.w": [0.03, 0],
    },
)
ACT_TRAIN = SettingSpace(
    ImageTrainingConfig,
    {"generator.size": 8, "generator.widths": [8, 16], "generator.groups": 2, "generator.head_width": 8}
    | {"data": "{images}", "discriminator.backbone": "{backbone}", "discriminator.backbone_size": 32}
    | {"act.steps": 2, "act.batch_size": 2, "act.penalty_every": 1, "augment.tau": 0, "augment.step": 1},
    {
        "precision": ["fp32", "bf16", "fp16"],
        "act.optimizer": ["muon", "adamw", "radam"],
        "gradient_checkpointing": [False, True],
        "flip": [True, False],
        "generator.classes": [0, 2],
        "generator.attention": ["[]", "[1]"],
        "generator.scale_shift": [True, False],
        "discriminator.kind": ["ddpm", "projected"],
        "discriminator.optimizer": ["muon", "radam"],
        "discriminator.conditional": [False, True],
        "discriminator.final_norm": [True, False],
        "augment.enabled": [True, False],
        "act.w": [0.04, 0],
        "act.ema": [0.995, 0],
        "act.gap_power": [0.75, 0],
        "act.accumulate": [1, 2],
    },
)
# One digit for each factor: the index of its value. After adding a factor, add rows for the pairs that are missing.
TRAIN_ROWS = """
    0001011010110111100111 0011100100001010001001 0101011010110100011000 0121001011000000010111
    0210110101010011110110 0220100011001100101010 1000111011101010101010 1110000101110101010110
    1221011110011010110100 2000000100011000001100 2020101111001011010010 2120111101101011100101
    2210100011100001011001 3020000110011001000110 3110101001101010000010 3200111011000001011001
""".split()  # noqa: SIM905
ACT_TRAIN_ROWS = """
    0011010010011100 0100101010000001 0101011100000111 0201000011100011
    1000100000100101 1011001001010100 1110010010011011 1210000110000100
    2001111110010010 2110111011110100 2200010000000011 2201101110011000
""".split()  # noqa: SIM905


def decode_row(space, row_code):
    return {key: values[int(digit)] for (key, values), digit in zip(space.factors.items(), row_code, strict=True)}


@pytest.mark.parametrize(("space", "row_codes"), [(TRAIN, TRAIN_ROWS), (ACT_TRAIN, ACT_TRAIN_ROWS)])
def test_rows_cover_all_pairs(space, row_codes):
    covered_pairs = set().union(*(space.find_covered_pairs(decode_row(space, row_code)) for row_code in row_codes))
    feasible_pairs = space.find_feasible_pairs()
    assert len(feasible_pairs) > 0.9 * len(space.list_all_pairs())
    assert feasible_pairs - covered_pairs == set()


@pytest.fixture(autouse=True)
def reduce_fixed_costs(monkeypatch):
    monkeypatch.setattr("acc3d.training.examples.get_cpu_count", lambda: 1)  # no worker processes for data.in_memory
    monkeypatch.setattr("acc3d.training.validation.SECOND_STEP_FRACTIONS", (1,))
    monkeypatch.setattr("acc3d.act.training.PREVIEW_GRID_SIZE", 2)


@pytest.fixture(scope="module")
def train_paths(tiny_run, tiny_data, tmp_path_factory):
    validation_directory = tmp_path_factory.mktemp("validation")
    render_dataset(None, validation_directory, size=32, rig="level", shapes=2, seed=1, workers=1)
    return {"teacher": tiny_run / "teacher", "data": tiny_data, "validation": validation_directory}


@pytest.fixture(scope="module")
def act_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("act")
    images = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), dtype=np.uint8)
    np.savez(directory / "images.npz", images=images, labels=[0, 0, 1, 1])
    config = ResNetConfig(embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, layer_type="basic")
    ResNetModel(config).save_pretrained(directory / "backbone")
    return {"images": directory / "images.npz", "backbone": directory / "backbone"}


def run_training(command, space, row, paths, run_directory):
    """Run the command, assert that it exports a pipeline and that its losses are finite, and return its log."""
    overrides = [override.format(**paths) for override in space.create_overrides(row)]
    assert main([*command, *overrides, "--out", str(run_directory)]) == 0, row
    assert (run_directory / "pipeline/model_index.json").is_file()
    log = [json.loads(line) for line in (run_directory / "log.jsonl").read_text().splitlines()]
    losses = [value for line in log for name, value in line.items() if not name.endswith(("stage", "grad_norm"))]
    assert None not in losses, row  # the log records NaN as null
    return log


@pytest.mark.parametrize("row_code", TRAIN_ROWS)
def test_train_finishes(row_code, train_paths, tmp_path):
    row = decode_row(TRAIN, row_code)
    log = run_training(["train"], TRAIN, row, train_paths, tmp_path)
    assert ",".join(dict.fromkeys(line["stage"] for line in log)) == row["stages"]


@pytest.mark.parametrize("row_code", ACT_TRAIN_ROWS)
def test_act_train_finishes(row_code, act_paths, tmp_path):
    row = decode_row(ACT_TRAIN, row_code)
    log = run_training(["act", "train"], ACT_TRAIN, row, act_paths, tmp_path)
    assert [("penalty" in line) for line in log] == [row["act.w"] > 0] * 2


def test_gradient_checkpointing_does_not_change_act_gradients(train_paths, tmp_path):
    results = []
    for is_enabled in (False, True):
        row = {"model": "{teacher}", "stages": "act", "data.held_out": 0, "gradient_checkpointing": is_enabled}
        (line,) = run_training(["train"], TRAIN, row, train_paths, tmp_path / str(is_enabled))
        results.append([line[name] for name in ("penalty", "network_grad_norm", "discriminator_grad_norm")])
    assert results[1] == pytest.approx(results[0], rel=1e-4) and min(results[0]) > 0
