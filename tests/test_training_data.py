"""Training data that moves, data of single images, and an objective's own sampler and parameterization."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from acc3d import Acc3DError, Acc3DPipeline, export, train
from acc3d.act import api as act_api
from acc3d.diffusion.samplers import Sampler
from acc3d.objectives.base import Objective
from acc3d.rng import SeededRng
from acc3d.training import checkpoints
from acc3d.training.settings import load_config

pytestmark = pytest.mark.usefixtures("reduced_fixed_costs")


def save_images(path, seed=0):
    np.savez(path, images=np.random.default_rng(seed).integers(0, 256, (20, 8, 8, 3), np.uint8))
    return path


@pytest.fixture
def image_settings(tiny_unet2d, tmp_path):
    paths = [f"model={tiny_unet2d}", f"data.root={save_images(tmp_path / 'a.npz')}"]
    return [*paths, "data.held_out=2", "stages=[edge]", "edge.steps?=1", "edge.batch_size?=2"]


@pytest.mark.parametrize("has_fingerprint", [True, False])
def test_run_resumes_on_moved_data_and_refuses_other_data(tiny_run, tiny_data, tmp_path, has_fingerprint):
    run_directory = shutil.copytree(tiny_run, tmp_path / "run")
    if not has_fingerprint:  # as in a run of an earlier release
        for path in checkpoints.list_checkpoints(run_directory):
            checkpoint = replace(checkpoints.Checkpoint.read(path), data_fingerprint=None)
            checkpoint.save(run_directory, checkpoints.read_state(path))
    moved_data = shutil.copytree(tiny_data, tmp_path / "moved", copy_function=shutil.copyfile)
    other_data = shutil.copytree(tiny_data, tmp_path / "other")
    Image.new("RGBA", (32, 32)).save(other_data / "shape-0-00003/color_back_masked.png")
    with pytest.raises(Acc3DError, match="has other data"):
        train(None, [f"data.root={other_data}"], out=run_directory)
    cache_files = set(run_directory.glob("cache/*/*"))
    train(None, [f"data.root={moved_data}"], out=run_directory)
    assert set(run_directory.glob("cache/*/*")) == cache_files
    assert load_config(run_directory / "config.yaml").data.root == str(moved_data)


def test_act_run_resumes_on_moved_data_and_refuses_other_data(tmp_path):
    overrides = ["generator.size=8", "generator.widths=[8]", "generator.head_width=8", "act.w=0", "act.batch_size=2"]
    act_api.train(None, overrides, data=save_images(tmp_path / "a.npz"), out=tmp_path / "run", max_steps=1)
    moved_path = (tmp_path / "a.npz").rename(tmp_path / "moved.npz")
    with pytest.raises(Acc3DError, match="has other data"):
        act_api.train(data=save_images(tmp_path / "b.npz", seed=1), out=tmp_path / "run", max_steps=2)
    act_api.train(data=moved_path, out=tmp_path / "run", max_steps=2)
    assert checkpoints.list_checkpoints(tmp_path / "run")[-1].stem == "act-0000002"


def test_image_run_validates_on_unseen_images_from_its_first_timestep(image_settings, tmp_path):
    run_directory = train(None, [*image_settings, "first_timestep=400"], out=tmp_path / "run").parent
    report = json.loads((run_directory / "report.json").read_text())
    assert report["examples"] == 1 and report["scores"]["student, 2 steps"].keys() == {"patch_distance"}
    assert report["sampler"]["timesteps"][1] in ([400, 400], [400, 100])
    assert checkpoints.Checkpoint.read(checkpoints.list_checkpoints(run_directory)[-1]).sampler.timesteps[1] == [
        400,
        200,
    ]
    assert Image.open(run_directory / "validation/edge-0000001.png").size == (128, 256)
    for override, message in [
        ("data.held_out=4", "may have trained on the held-out images"),
        (f"data.validation={shutil.copy(tmp_path / 'a.npz', tmp_path / 'b.npz')}", "is also in data.validation"),
        ("first_timestep=500", "trained with first_timestep=400"),
    ]:
        with pytest.raises(Acc3DError, match=message):
            train(None, [override], out=run_directory)


@pytest.mark.parametrize(
    ("override", "message"), [("data.root=null", "set data.root"), ("first_timestep=1000", "at most 999")]
)
def test_invalid_image_run_fails_before_training(image_settings, override, message, tmp_path):
    with pytest.raises(Acc3DError, match=message):
        train(None, [*image_settings, override], out=tmp_path / "run")


class OneStepObjective(Objective):
    name = "one_step"
    prediction_type = "sample"

    def create_sampler(self, second_timestep):
        return Sampler("renoise", 1, 1.0, 0.0, [[321]])

    def compute_losses(self, indices, step, rng):
        x0, condition, _ = self.load_batch(indices, rng)
        yield {"network": {"energy": (1.0, self.predict_first_step(x0, condition, rng).square().flatten(1).mean(1))}}


def test_export_has_the_sampler_and_prediction_type_of_a_custom_objective(image_settings, tmp_path):
    stages = f"stages=[{__name__}:OneStepObjective]"
    with pytest.raises(Acc3DError, match=r"one_step\.steps must be above zero"):
        load_config(None, [stages, "one_step.steps=0"])
    train(None, [*image_settings, stages, "one_step.steps=1"], out=tmp_path / "run")
    (tmp_path / "run/report.json").unlink()
    student = Acc3DPipeline.from_pretrained(export(tmp_path / "run", tmp_path / "model"), device="cpu")
    assert student.choose_sampler().timesteps == [[321]] and student.scheduler.config.prediction_type == "sample"


def test_shared_noise_is_equal_in_every_evaluation_and_sampled_on_first_use():
    rng, x = SeededRng(0), torch.zeros(3, 1)
    replay_noise = rng.create_shared_noise(x)
    assert torch.equal(rng.generator.get_state(), SeededRng(0).generator.get_state())
    first, second = (torch.stack([noise(4), noise(4)]) for noise in (replay_noise(), replay_noise()))
    assert torch.equal(first, second) and not torch.equal(*first)
    assert torch.equal(replay_noise()(2, 4), torch.stack([first[0], first[0]], dim=1))
