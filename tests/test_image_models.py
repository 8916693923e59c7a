"""`acc3d sample`, and `acc3d eval folder` for models of single images."""

import json

import numpy as np
import pytest
from diffusers import DDIMPipeline
from PIL import Image
from tiny_image_models import save_tiny_unet2d

from acc3d import Acc3DError, Acc3DPipeline, benchmark, sample
from acc3d.cli import main
from acc3d.data.image_dataset import ImageDataset
from acc3d.image_generation import create_noise_generator
from acc3d.outputs import OutputConflictError, write_output_files


@pytest.fixture(autouse=True)
def use_tiny_feature_network(monkeypatch, tiny_resnet):
    monkeypatch.setattr("acc3d.metrics.distributions.RESNET", str(tiny_resnet))


def run_command(*arguments):
    return main([str(argument) for argument in arguments])


def read_images(paths):
    return np.stack([np.asarray(Image.open(path), int) for path in paths])


def test_sample_command_matches_ddim_pipeline(tiny_unet2d, tmp_path):
    assert (
        run_command("sample", "--model", tiny_unet2d, "--count", 2, "--steps", 3, "--seed", 7, "--out", tmp_path) == 0
    )
    generators = [create_noise_generator(7, index) for index in range(2)]
    expected = DDIMPipeline.from_pretrained(tiny_unet2d)(2, generators, num_inference_steps=3).images
    assert np.abs(read_images([tmp_path / "7-000000.png", tmp_path / "7-000001.png"]) - np.stack(expected)).max() <= 1


def test_other_timesteps_replace_all_samples_of_the_seed(tiny_unet2d, tmp_path):
    first_images = read_images(sample(tiny_unet2d, tmp_path, count=2, steps=2))
    assert run_command("sample", "--model", tiny_unet2d, "--timesteps", 600, 200, "--count", 1, "--out", tmp_path) == 0
    paths = list(tmp_path.glob("*.png"))
    assert len(paths) == 1 and not np.array_equal(read_images(paths), first_images[:1])


def test_record_with_only_steps_and_label_keeps_its_samples(tiny_unet2d, tmp_path):
    sample(tiny_unet2d, tmp_path, count=2, steps=1)
    record_path = tmp_path / ".acc3d-samples.json"
    record = json.loads(record_path.read_text()) | {"seeds": {"0": {"steps": 1, "label": None}}}
    write_output_files({record_path: json.dumps(record).encode()})
    sample(tiny_unet2d, tmp_path, count=1, steps=1)
    assert len(list(tmp_path.glob("*.png"))) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": 0}, "--count must be from 1"),
        ({"label": 0}, "there is no class 0"),
        ({"timesteps": [100, 200]}, "timesteps must descend"),
        ({"model": "mini"}, "needs an input image"),
    ],
)
def test_invalid_options_write_nothing(options, message, tiny_unet2d, tmp_path):
    with pytest.raises(Acc3DError, match=message):
        sample(**{"model": tiny_unet2d, "out": tmp_path / "samples"} | options)
    assert not (tmp_path / "samples").exists()


def test_eval_collects_rows_and_gives_zero_fid_on_own_samples(tiny_unet2d, tmp_path):
    data_directory, output_directory = tmp_path / "data", tmp_path / "scores"
    sample(tiny_unet2d, data_directory, count=6, steps=2)
    arguments = ["eval", "folder", data_directory, "--model", tiny_unet2d, "--out", output_directory]
    assert run_command(*arguments, "--steps", 2, 1) == 0
    results = json.loads((output_directory / "results.json").read_text())
    assert [results["mean"][name] for name in ("fid", "precision", "recall")] == pytest.approx([0, 1, 1], abs=1e-6)
    assert results["rows"][1]["mean"]["fid"] > 1e-4 and str(tiny_unet2d) not in json.dumps(results)

    results = benchmark("folder", data_directory, output_directory, model=tiny_unet2d, timesteps=[600], label="late")
    assert results["row"] == "late, 1 step" and len(results["rows"]) == 3
    assert "| late, 1 step |" in (output_directory / "table.md").read_text(encoding="utf-8")
    Image.new("RGB", (8, 8)).save(data_directory / "0-000000.png")
    with pytest.raises(Acc3DError, match="has results with other real_pictures_hash"):
        benchmark("folder", data_directory, output_directory, model=tiny_unet2d)
    (output_directory / "table.md").write_text("notes")
    with pytest.raises(OutputConflictError, match=r"table\.md was modified"):
        benchmark("folder", data_directory, output_directory, model=tiny_unet2d)


def test_gray_rectangular_model_is_scored_against_gray_array_file(tmp_path):
    model_directory = save_tiny_unet2d(tmp_path / "model", in_channels=1, out_channels=1, sample_size=(8, 12))
    pipeline = Acc3DPipeline.from_pretrained(model_directory, device="cpu")
    images = read_images(sample(pipeline, tmp_path / "samples", count=5, steps=1)).astype(np.uint8)
    np.savez(tmp_path / "gray.npz", images=images[..., 0])
    assert np.array_equal(ImageDataset(tmp_path / "gray.npz", (12, 8)).read_images(range(5)), images)
    results = benchmark("folder", tmp_path / "gray.npz", tmp_path / "scores", model=pipeline, steps=1)
    assert results["mean"]["fid"] == pytest.approx(0, abs=1e-6)
    with pytest.raises(Acc3DError, match="--track applies to multi-view models"):
        benchmark("folder", tmp_path / "gray.npz", tmp_path / "scores", model=pipeline, track="tilted")
