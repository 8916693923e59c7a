"""`acc3d infer`, `app` and `doctor` with backbones other than Era3D's."""

import json

import numpy as np
import pytest
import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from PIL import Image
from safetensors.numpy import load_file

from acc3d import Acc3DError, Acc3DPipeline, Views, diagnose_environment, infer
from acc3d.cli import main
from acc3d.rigs.registry import get_rig

GRID_VIEW_FILES = [f"color_{index}_masked.png" for index in range(6)]


@pytest.fixture(scope="module")
def grid_pipeline(tiny_zero123plus):
    return Acc3DPipeline.from_pretrained(tiny_zero123plus, backbone="zero123plus", device="cpu")


def read_pixels(path):
    return np.asarray(Image.open(path), int)


def read_report(directory):
    return json.loads((directory / "report.json").read_text())


@pytest.mark.parametrize(
    ("run_name", "options"),
    [("run_guided", "--seed 1 --steps 6"), ("run_unguided", "--seed 2 --guidance 1 --timesteps 999 666 332")],
)
def test_zero123plus_grid_matches_original(run_name, options, shared, tiny_zero123plus, tmp_path):
    golden_directory = shared / "zero123plus/golden"
    command = ["infer", "--model", str(tiny_zero123plus), "--crop-size", "-1", "--out", str(tmp_path), *options.split()]
    assert main([*command, "--no-mesh", str(golden_directory / "input_a.png")]) == 0
    result_directory = tmp_path / "input_a"
    grid = read_pixels(result_directory / "grid.png")
    assert np.abs(grid - read_pixels(golden_directory / f"{run_name}.png")).max() <= 1
    for index, name in enumerate(GRID_VIEW_FILES):
        top, left = 64 * (index // 2), 64 * (index % 2)
        assert np.array_equal(read_pixels(result_directory / name)[..., :3], grid[top : top + 64, left : left + 64])
    other_names = {"grid.png", "views.png", "input.png", "cutout.png", "cameras.json", "report.json", ".acc3d-manifest"}
    assert {path.name for path in result_directory.iterdir()} == {*GRID_VIEW_FILES, *other_names}
    assert get_rig(result_directory) == get_rig("zero123plus")


def test_wonder3d_views_match_original(shared, tiny_wonder3d, tmp_path):
    golden_directory = shared / "wonder3d/golden"
    options = ["--model", str(tiny_wonder3d), "--out", str(tmp_path), "--no-mesh", "--guidance", "3", "--steps", "4"]
    assert main(["infer", str(golden_directory / "input_a.png"), "--seed", "2", *options]) == 0
    views = Views.load(tmp_path / "input_a")
    expected = load_file(golden_directory / "teacher_eta1.safetensors")["images"]
    assert np.abs(views.images[..., :3].astype(int) - expected).max() <= 1
    assert views.rig == get_rig("wonder3d") and read_report(tmp_path / "input_a")["backbone"] == "wonder3d"


def test_backbone_option_selects_variant(tiny_zero123plus, toy_image, tmp_path):
    options = ["--model", str(tiny_zero123plus), "--backbone", "zero123plus-v1.1", "--out", str(tmp_path)]
    assert main(["infer", str(toy_image), "--no-mesh", "--timesteps", "700", *options]) == 0
    assert get_rig(tmp_path / "toy") == get_rig("zero123plus-v1.1")
    assert read_report(tmp_path / "toy")["settings"]["timesteps"] == [700]


def test_infer_meshes_color_only_grid(grid_pipeline, toy_image, tmp_path, monkeypatch):
    # The tiny model generates noise, so its six tiles are replaced with views of a sphere.
    rows, columns = np.indices((64, 64)) - 31.5
    tile = np.where(np.hypot(rows, columns)[..., None] < 20, np.uint8([200, 40, 40]), np.uint8(127))
    from_pictures = Views.from_pictures
    monkeypatch.setattr(Views, "from_pictures", lambda _, *args, **kwargs: from_pictures([tile] * 6, *args, **kwargs))
    (directory,) = infer(toy_image, tmp_path, model=grid_pipeline, steps=1, faces=500, texture_size=128)
    mesh_report = read_report(directory)["mesh"]
    assert (directory / "mesh.glb").is_file() and mesh_report["watertight"]
    assert mesh_report["disagreement"]["silhouette_iou"] > 0.95

    monkeypatch.setattr("acc3d.reconstruct.checks.MAX_CAMERA_COUNT", 5)
    (directory,) = infer(toy_image, tmp_path / "unsupported", model=grid_pipeline, steps=1)
    assert "meshing requires 2 to 5 cameras" in read_report(directory)["mesh_skipped"]


def test_result_of_another_rig_is_replaced_unless_modified(grid_pipeline, toy_image, tmp_path):
    def run_infer(model, image=toy_image):
        (directory,) = infer(image, tmp_path, model=model, steps=1, mesh=False)
        return directory.name, {path.name for path in directory.iterdir()}

    mini_pipeline = Acc3DPipeline.from_pretrained("mini", device="cpu")
    grid_result, mini_result = run_infer(grid_pipeline), run_infer(mini_pipeline)
    assert not mini_result[1] & {"grid.png", *GRID_VIEW_FILES}
    assert run_infer(grid_pipeline) == grid_result and mini_result[0] == grid_result[0] == "toy"
    with pytest.raises(Acc3DError, match="the files of an earlier result are not inputs"):
        run_infer(grid_pipeline, tmp_path / "toy")
    (tmp_path / "toy/grid.png").write_bytes(b"edited")
    assert run_infer(mini_pipeline)[0] == "toy-2" and (tmp_path / "toy/grid.png").read_bytes() == b"edited"


def test_unconditional_model_is_referred_to_sample_and_passes_self_check(toy_image, tmp_path, capsys):
    torch.manual_seed(0)
    block_types = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = UNet2DModel(sample_size=8, block_out_channels=[32], layers_per_block=1, **block_types)
    DDPMPipeline(unet, DDPMScheduler()).save_pretrained(tmp_path / "model")
    assert main(["infer", str(toy_image), "--model", str(tmp_path / "model"), "--out", str(tmp_path / "out")]) == 1
    assert "acc3d sample" in capsys.readouterr().err and not (tmp_path / "out").exists()
    self_check = diagnose_environment(tmp_path / "model")["self_check"]
    assert self_check["passed"] and "unconditional" in self_check["results"]["backbone"]


def test_self_check_uses_chosen_backbone(tiny_zero123plus, capsys):
    assert main(["doctor", "--model", str(tiny_zero123plus), "--backbone", "zero123plus-white", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["self_check"]["results"]
    assert results["backbone"] == "zero123plus-white, 6 views on the rig zero123plus-white, color"
    assert len(results["foreground per view"].split()) == 6 and "PSNR" in results["VAE round trip"]


def test_app_job_has_views_when_there_is_no_mesh(tiny_zero123plus, toy_image, tmp_path, monkeypatch):
    monkeypatch.setattr("acc3d.reconstruct.checks.MAX_CAMERA_COUNT", 5)  # makes the six cameras unsupported
    from acc3d.app.model_tasks import ModelTasks

    (tmp_path / "image").mkdir()
    (tmp_path / "image/toy.png").write_bytes(toy_image.read_bytes())
    job = {"kind": "image", "seed": 0, "sampling_options": {"steps": 1}, "mesh_options": {}, "warnings": []}
    model = {"model": str(tiny_zero123plus), "backbone": "zero123plus-v1.1", "device": "cpu"}
    model |= {"adapter": None, "fast_decode": False}
    outcome = ModelTasks().run_image_job(job, model, str(tmp_path), str(tmp_path / "result"))
    assert outcome["error"] is None and outcome["mesh"] is None and "grid.png" in outcome["files"]
    assert outcome["warnings"][0].startswith("there is no mesh")
    assert set(outcome["views"]) == set(GRID_VIEW_FILES) > set(outcome["side_views"])
    assert Views.load(tmp_path / "result").rig == get_rig("zero123plus-v1.1")
