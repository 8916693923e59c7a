"""Runs stored by earlier releases still load, produce the same images, and resume.

`fixtures/version-N.tar.xz` was written by the release of that format version. It holds a tiny multi-view run and a tiny
ACT run, each stopped halfway, and in `expected.npz` that release's images before and after it resumed them.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from acc3d import Acc3DPipeline, export, train
from acc3d.act import api as act_api
from acc3d.training import checkpoints
from acc3d.training.defaults import serialize_defaults
from acc3d.training.run import load_run_settings
from acc3d.training.settings import load_config

SHORT_RUN_OVERRIDES = [
    "stages=[warmup]",
    "warmup.steps=2",
    "warmup.batch_size=1",
    "warmup.teacher_steps=1",
    "data.held_out=0",
]


@pytest.fixture(params=[1, 2])
def stored_directory(request, tmp_path):
    with tarfile.open(Path(__file__).parent / f"fixtures/version-{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def assert_images_match(model, image_path, expected, **options):
    pipeline = Acc3DPipeline.from_pretrained(model, device="cpu", **options)
    images = pipeline(image_path, generator=torch.Generator().manual_seed(0), output_type="np").images
    assert np.abs(images * 255 - expected).max() <= 1


def test_stored_run_opens_exports_and_resumes(stored_directory, toy_image):
    run_directory, expected = stored_directory / "run", np.load(stored_directory / "expected.npz")
    assert_images_match(run_directory, toy_image, expected["stored"])
    assert_images_match(run_directory / "teacher", toy_image, expected["stored"], adapter=run_directory)
    assert_images_match(export(run_directory, stored_directory / "export"), toy_image, expected["stored"])
    assert_images_match(train(out=run_directory), toy_image, expected["resumed"])
    assert_images_match(run_directory / "pipeline-v1", toy_image, expected["stored"])
    assert np.abs(expected["stored"].astype(int) - expected["resumed"]).max() > 2


def test_stored_run_keeps_its_defaults_under_its_original_file(stored_directory):
    run_directory, config_path = stored_directory / "run", stored_directory / "mine.yaml"
    config_path.write_text("model: new\nstages: [teacher, warmup, edge]")
    expected = load_config(run_directory / "config.yaml")
    settings, defaults = load_run_settings(config_path, [], run_directory)
    assert settings == expected and (settings.edge.adversarial_weight, settings.edge.pair) == (0.03, "shared_noise")
    assert load_run_settings(config_path, [], stored_directory / "new")[0].edge.pair == "teacher"

    # Once the run has stored its defaults, they take precedence over its checkpoints' settings.
    ((name, content),) = serialize_defaults(defaults | {"edge.t_star": 123}).items()
    (run_directory / name).write_bytes(content)
    assert load_run_settings(config_path, [], run_directory)[0].edge.t_star == 123


def test_stored_act_run_gives_the_same_samples(stored_directory):
    run_directory, expected = stored_directory / "act", np.load(stored_directory / "expected.npz")["act"]
    for name, source in (("checkpoint", run_directory), ("export", run_directory / "pipeline")):
        paths = act_api.sample(source, stored_directory / name, count=2)
        assert np.abs(np.stack([np.asarray(Image.open(path), int) for path in paths]) - expected).max() <= 1


def test_stored_act_run_resumes_from_its_moved_data(stored_directory, monkeypatch):
    monkeypatch.setattr("acc3d.act.training.PREVIEW_GRID_SIZE", 2)
    run_directory, data_path = stored_directory / "act", stored_directory / "moved.npy"
    (stored_directory / "images.npy").rename(data_path)
    act_api.train(data=data_path, out=run_directory)
    act_api.train(run_directory / "config.yaml", out=stored_directory / "uninterrupted")
    resumed_losses, expected_losses = (
        [json.loads(line)["consistency"] for line in (directory / "log.jsonl").read_text().splitlines()]
        for directory in (run_directory, stored_directory / "uninterrupted")
    )
    assert [path.stem for path in checkpoints.list_checkpoints(run_directory)] == ["act-0000002", "act-0000004"]
    assert len(resumed_losses) == 4 and resumed_losses == pytest.approx(expected_losses, rel=0.02)


def convert_to_early_version_1(run_directory):
    """In early version 1, `mini-teacher` named the first teacher, and checkpoints had no checksum or loss scales."""
    for path in checkpoints.list_checkpoints(run_directory):
        with safe_open(path, "pt") as file:
            record = json.loads(file.metadata()["acc3d"].replace("mini-teacher-v1", "mini-teacher"))
        del record["crop_size"]
        state = {name: tensor.clone() for name, tensor in load_file(path).items() if "loss_scale" not in name}
        save_file(state, path, {"acc3d": json.dumps(record | {"version": 1})})
    for path in [*run_directory.glob("adapter/*.json"), run_directory / "config.yaml"]:
        path.write_text(path.read_text().replace("-teacher-v1", "-teacher").replace('"version": 3', '"version": 1'))
    for path in list(run_directory.rglob(".acc3d-manifest")):
        path.unlink()


def load_weights(model, **options):
    pipeline = Acc3DPipeline.from_pretrained(model, device="cpu", **options)
    return pipeline.unet.state_dict(), pipeline.vae.state_dict()


@pytest.mark.parametrize("rank", [0, 2])
def test_run_exports_and_resumes_on_its_original_bundled_teacher(rank, tiny_data, tmp_path, monkeypatch):
    monkeypatch.setattr("acc3d.training.validation.SHEET_OBJECT_COUNT", 1)
    settings, run_directory = [*SHORT_RUN_OVERRIDES, f"data.root={tiny_data}", f"lora.rank={rank}"], tmp_path / "old"
    finished_weights = load_weights(train(None, [*settings, "model=mini-teacher-v1"], out=tmp_path / "uninterrupted"))
    halfway_weights = load_weights(train(None, [*settings, "model=mini-teacher-v1"], out=run_directory, max_steps=1))
    convert_to_early_version_1(run_directory)

    torch.testing.assert_close(load_weights(export(run_directory, tmp_path / "export")), halfway_weights)
    if rank:
        torch.testing.assert_close(load_weights("mini-teacher", adapter=run_directory), halfway_weights)
    torch.testing.assert_close(load_weights(train(None, settings, out=run_directory)), finished_weights)
