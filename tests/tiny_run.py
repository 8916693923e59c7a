"""Fixtures for the training tests: a complete run of a tiny model."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from acc3d import render_dataset
from acc3d.cli import main

STAGES = ("teacher", "warmup", "edge")
TINY_OVERRIDES = [
    *("model=new", "stages=[teacher,warmup,edge]", "network.size=32", "network.widths=[8,16]", "network.groups=2"),
    *("network.head_width=16", "network.latent_channels=4", "data.held_out=2", "edge.target_ema=0.9", "edge.ema=0.9"),
    *(
        "edge.distillation_weight=0.25",
        "edge.judge_second_step=0.5",
        "edge.pair=shared_noise",
        "warmup.teacher_steps=1",
    ),
    *(f"{stage}.{setting}" for stage in STAGES for setting in ("steps=4", "batch_size=1", "accumulate=2")),
]
ORIGINAL_PROBE_SETTINGS = {}


def reduce_probe_and_sheet_costs(patch):
    """Probe for divergence with one forward pass, and upscale a contact sheet less the more columns it has."""
    from acc3d.objectives import base
    from acc3d.views import create_contact_sheet

    def create_small_contact_sheet(tiles, min_tile_size):
        return create_contact_sheet(tiles, min_tile_size // tiles.shape[1])

    patch.setattr("acc3d.training.validation.create_contact_sheet", create_small_contact_sheet)
    for name, value in {"PROBE_INDICES": (-1,), "PROBE_NOISE_LEVELS": (1.0,)}.items():
        ORIGINAL_PROBE_SETTINGS.setdefault(name, getattr(base, name))
        patch.setattr(base, name, value)


@pytest.fixture
def full_divergence_probe(reduced_fixed_costs, monkeypatch):
    """Restore the probe's shipped examples and noise levels, for a test of divergence."""
    for name, value in ORIGINAL_PROBE_SETTINGS.items():
        monkeypatch.setattr(f"acc3d.objectives.base.{name}", value)


def reduce_fixed_costs(patch):
    """Shorten the parts of a run whose cost does not depend on its steps. Each of them still runs."""
    from acc3d import source_bundler
    from acc3d.training.validation import Validator

    sample_latents = Validator._sample_latents

    def sample_long_schedules_in_one_step(self, denoiser, sampler, keys):
        return sample_latents(self, denoiser, replace(sampler, steps=1) if sampler.steps > 8 else sampler, keys)

    patch.setattr(Validator, "_sample_latents", sample_long_schedules_in_one_step)
    patch.setattr("acc3d.training.sampler_search.FEW_STEP_COUNTS", ())
    patch.setattr("acc3d.training.validation.SHEET_OBJECT_COUNT", 1)
    patch.setattr("acc3d.training.validation.SECOND_STEP_FRACTIONS", (1, 0.25))
    patch.setattr("acc3d.training.run.CODEC_PIXELS", 0)
    patch.setattr(source_bundler, "_SourceBundler", cache(source_bundler._SourceBundler))
    reduce_probe_and_sheet_costs(patch)


@pytest.fixture(scope="session")
def reduced_fixed_costs():
    with pytest.MonkeyPatch.context() as patch:
        reduce_fixed_costs(patch)
        yield


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory, reduced_fixed_costs):
    directory = tmp_path_factory.mktemp("data")
    render_dataset(None, directory, size=32, rig="level", shapes=10, workers=1)
    return directory


@pytest.fixture(scope="session")
def tiny_settings(tiny_data):
    """Written as `key?=value`, so that a test may append other stages or another model."""
    return [*(override.replace("=", "?=") for override in TINY_OVERRIDES), f"data.root={tiny_data}"]


@pytest.fixture(scope="session")
def tiny_run(tiny_settings, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    assert main(["train", *tiny_settings[:3], "--out", str(directory), *tiny_settings[3:]]) == 0
    return directory


@pytest.fixture(scope="session")
def image_run_settings(tiny_unet2d, tmp_path_factory, reduced_fixed_costs):
    """The whole method on 8 px images, with 6 images for sampler selection and 6 for the report."""
    path = tmp_path_factory.mktemp("images") / "images.npz"
    np.savez(path, images=np.random.default_rng(0).integers(0, 256, (60, 8, 8, 3), np.uint8))
    overrides = [f"{stage}.{setting}?=2" for stage in STAGES[1:] for setting in ("steps", "batch_size")]
    return [f"model={tiny_unet2d}", f"data.root={path}", "data.held_out=12", "warmup.teacher_steps?=1", *overrides]
