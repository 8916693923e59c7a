import json
import re
import shutil
import signal
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image

from acc3d import Acc3DError, Acc3DPipeline, Views, infer
from acc3d.cli import main
from acc3d.images import composite_on_white, crop_and_center_image, open_cutout
from acc3d.outputs import MANIFEST_FILE, write_output_files
from acc3d.views import VIEW_FILES


@pytest.fixture(scope="module")
def mini_pipeline():
    return Acc3DPipeline.from_pretrained("mini", device="cpu")


def create_generator(seed):
    return torch.Generator().manual_seed(seed)


def compute_iou(first, second):
    return (first & second).sum() / (first | second).sum()


def test_command_writes_pipeline_output(mini_pipeline, toy_image, tmp_path, capsys):
    assert main(["infer", str(toy_image), "--device", "cpu", "--seed", "5", "--out", str(tmp_path)]) == 0
    output = capsys.readouterr().out
    assert "mini, a low-resolution preview" in output
    assert re.search(r"`acc3d infer IMAGE --model acc3d`.* roughly \d+ (seconds|minutes)", output.splitlines()[-1])
    result_directory = tmp_path / "toy"
    other_names = {"input.png", "front.png", "views.png", "cameras.json", "mesh.glb", "turntable.gif", "report.json"}
    other_names |= {"cutout.png", ".front_reference.png", ".acc3d-manifest"}
    assert {path.name for path in result_directory.iterdir()} == {*VIEW_FILES, *other_names}
    expected = mini_pipeline(toy_image, num_inference_steps=2, generator=create_generator(5))
    assert np.array_equal(Views.load(result_directory).images[..., :3], expected.images)
    assert np.array_equal(Image.open(result_directory / "input.png"), expected.inputs[0])
    report = json.loads((result_directory / "report.json").read_text())
    assert (report["model"], report["seed"], report["settings"]["steps"]) == ("mini", 5, 2)
    assert report["cutout"] == {"method": "alpha", "doubts": []} and str(tmp_path) not in str(report)
    assert {"load", "cutout", "encode", "sample", "decode", "mesh"} <= report["seconds"].keys()
    assert trimesh.load_mesh(result_directory / "mesh.glb").extents.max() == pytest.approx(66 / 96, abs=0.06)


def test_views_preserve_input_silhouette_and_colors(mini_pipeline, shared, tmp_path):
    (result_directory,) = infer(shared / "images/cutout_bear_plushie.png", tmp_path, model=mini_pipeline, mesh=False)
    views, input_rgba = Views.load(result_directory), np.asarray(Image.open(result_directory / "input.png"))
    silhouette, masks = input_rgba[..., 3] > 127, views.colors[..., 3] > 127
    assert compute_iou(masks[0], silhouette) > 0.9 and compute_iou(masks[3], silhouette[:, ::-1]) > 0.9
    front, input_rgb = views.colors[0, ..., :3].astype(int), composite_on_white(input_rgba)
    error, mirrored_error, flipped_error = (
        np.abs(front - reference)[silhouette].mean() for reference in (input_rgb, input_rgb[:, ::-1], input_rgb[::-1])
    )
    assert error < 0.6 * min(mirrored_error, flipped_error)
    for image, mask in zip(views.colors, masks, strict=True):
        assert compute_iou(mask.any(axis=1), silhouette.any(axis=1)) > 0.85
        assert np.abs(np.median(image[mask], axis=0) - np.median(input_rgba[silhouette], axis=0))[:3].max() < 40


def test_result_depends_on_seed_and_not_on_batch(mini_pipeline, toy_image):
    robot_path = toy_image.with_name("robot.png")
    single_images, reseeded_images = (
        mini_pipeline(toy_image, generator=create_generator(seed), output_type="np").images for seed in (1, 2)
    )
    batch_images = mini_pipeline(
        [robot_path, toy_image], generator=[create_generator(9), create_generator(1)], output_type="np"
    ).images
    assert np.abs(batch_images[12:] - single_images).max() < 1e-3 < np.abs(reseeded_images - single_images).mean()


def test_image_is_encoded_once_and_student_has_no_guidance_batch(tiny_era3d, tiny_lora, toy_image):
    pipeline, batch_sizes = Acc3DPipeline.from_pretrained(tiny_era3d, adapter=tiny_lora, device="cpu"), []
    for module in (pipeline.vae.encoder, pipeline.image_encoder, pipeline.unet):
        module.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    pipeline(toy_image, output_type="latent")
    assert batch_sizes == [1, 1, 12, 12]


@pytest.mark.parametrize("device", ["cpu", "cuda", "mps"])
def test_float16_output_matches_float32(device, mini_pipeline, toy_image):
    if device != "cpu" and not getattr(torch, device).is_available():
        pytest.skip(f"there is no {device} device")
    half_pipeline = Acc3DPipeline.from_pretrained("mini", device=device, torch_dtype=torch.float16)
    actual, expected = (
        pipeline(toy_image, 1, create_generator(0), output_type="np").images
        for pipeline in (half_pipeline, mini_pipeline)
    )
    assert np.abs(actual - expected).mean() < 0.003


@pytest.mark.parametrize("crop_size", [52, 37, -1])
def test_zoomed_crop_aligns_with_base_crop(toy_image, crop_size):
    base_alpha, zoomed_alpha = (
        crop_and_center_image(open_cutout(toy_image), 64, crop_size, zoom_factor).getchannel("A")
        for zoom_factor in (1, 8)
    )
    assert compute_iou(np.asarray(base_alpha) > 127, np.asarray(zoomed_alpha.reduce(8)) > 127) > 0.98


def test_invalid_image_is_reported_after_others_are_processed(mini_pipeline, toy_image, tmp_path):
    (tmp_path / "in").mkdir()
    Image.open(toy_image).save(tmp_path / "in/é a.png")
    Image.open(toy_image).rotate(20).save(tmp_path / "in/é a.webp")
    (tmp_path / "in/truncated.png").write_bytes(toy_image.read_bytes()[:500])
    with pytest.raises(Acc3DError, match=r"truncated\.png cannot be read"):
        infer(tmp_path / "in", tmp_path / "out", model=mini_pipeline, mesh=False)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["é a", "é a-2"]


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture
def run_infer(mini_pipeline, toy_image, tmp_path, monkeypatch):
    """Run `infer` into `tmp_path` and return the result's directory name. The mock mesh is its views' pixels."""

    def write_mock_mesh(views, path, turntable, **_):
        write_output_files({path: views.images.tobytes(), turntable: b"GIF"})
        return {"seconds": {}}

    def run_with_options(image=toy_image, **options):
        (directory,) = infer(image, tmp_path, model=mini_pipeline, steps=1, **options)
        if (directory / "mesh.glb").exists():
            assert (directory / "mesh.glb").read_bytes() == Views.load(directory).images.tobytes()
        return directory.name

    monkeypatch.setattr("acc3d.inference.mesh_views", write_mock_mesh)
    return run_with_options


def test_rerun_replaces_its_unmodified_result(run_infer, tmp_path):
    assert run_infer() == "toy"
    (tmp_path / "toy/notes.txt").write_text("user notes")
    assert run_infer() == run_infer(seed=1) == "toy"
    assert (tmp_path / "toy/notes.txt").read_text() == "user notes"
    assert json.loads((tmp_path / "toy/report.json").read_text())["seed"] == 1


@pytest.mark.parametrize(
    "name", ["color_back_masked.png", "mesh.glb", "report.json", "color_back_masked.webp", "print.stl", MANIFEST_FILE]
)
def test_rerun_preserves_modified_or_derived_files(name, run_infer, tmp_path):
    run_infer()
    (tmp_path / "toy" / name).write_text("edited")
    expected = read_files(tmp_path / "toy")
    assert run_infer(seed=1) == run_infer(seed=1) == "toy-2"
    assert read_files(tmp_path / "toy") == expected


def test_no_mesh_never_deletes_a_mesh(run_infer, tmp_path):
    assert run_infer() == run_infer(mesh=False) == "toy"
    expected = read_files(tmp_path / "toy")
    assert {"mesh.glb", "turntable.gif"} < expected.keys() and "mesh" in json.loads(expected["report.json"])
    assert run_infer(seed=1, mesh=False) == run_infer(seed=1) == "toy-2"
    assert read_files(tmp_path / "toy") == expected


def test_meshing_failure_never_deletes_a_mesh(run_infer, tmp_path, monkeypatch):
    run_infer()
    expected = read_files(tmp_path / "toy")
    monkeypatch.setattr("acc3d.inference.mesh_views", Mock(side_effect=Acc3DError("no solid")))
    with pytest.raises(Acc3DError, match="toy-2, but meshing failed"):
        run_infer(seed=1)
    assert read_files(tmp_path / "toy") == expected


def test_another_image_at_the_same_path_gets_its_own_directory(run_infer, toy_image, tmp_path):
    for source_name, expected in (("toy.png", "photo"), ("robot.png", "photo-2"), ("toy.png", "photo")):
        shutil.copyfile(toy_image.with_name(source_name), tmp_path / "photo.png")
        assert run_infer(tmp_path / "photo.png") == expected


def test_directory_input_excludes_hidden_files_and_results(run_infer, toy_image, tmp_path):
    (tmp_path / "toy/album.png").mkdir(parents=True)
    (tmp_path / "toy/._toy.png").write_bytes(b"AppleDouble")
    shutil.copyfile(toy_image, tmp_path / "toy/toy.png")
    assert run_infer(tmp_path / "toy") == run_infer(tmp_path / "toy") == "toy"
    (tmp_path / "toy/toy.png").unlink()
    assert run_infer([tmp_path / "toy", toy_image]) == "toy"
    with pytest.raises(Acc3DError, match="the files of an earlier result are not inputs"):
        run_infer(tmp_path / "toy")


def test_mesh_options_and_precision_are_applied(toy_image, tmp_path, monkeypatch):
    monkeypatch.setattr("acc3d.inference.mesh_views", mesh_views := Mock(return_value={"seconds": {}}))
    options = ["--faces", "400", "--size-mm", "80", "--open-top", "--precision", "bf16", "--steps", "1"]
    assert main(["infer", str(toy_image), "--model", "mini", "--out", str(tmp_path), *options]) == 0
    assert json.loads((tmp_path / "toy/report.json").read_text())["dtype"] == "bfloat16"
    assert {"faces": (400,), "size_mm": 80, "open_top": True}.items() <= mesh_views.call_args.kwargs.items()


def test_views_are_written_if_meshing_fails(mini_pipeline, toy_image, tmp_path, monkeypatch):
    def raise_meshing_error(*_, **__):
        raise Acc3DError("no solid")

    monkeypatch.setattr("acc3d.inference.mesh_views", raise_meshing_error)
    with pytest.raises(Acc3DError, match="meshing failed: no solid"):
        infer(toy_image, tmp_path, model=mini_pipeline)
    assert Views.load(tmp_path / "toy").size == 96


def test_interrupt_preserves_previous_result_and_removes_staging_files(mini_pipeline, toy_image, tmp_path, monkeypatch):
    (result_directory,) = infer(toy_image, tmp_path, model=mini_pipeline, mesh=False)
    expected_files = {path: path.read_bytes() for path in result_directory.iterdir()}
    monkeypatch.setattr("acc3d.inference.mesh_views", lambda *_, **__: signal.raise_signal(signal.SIGTERM))
    for image in (toy_image, toy_image.with_name("robot.png")):
        assert main(["infer", str(image), "--model", "mini", "--seed", "1", "--out", str(tmp_path)]) == 130
    assert (
        list(tmp_path.iterdir()) == [result_directory]
        and {path: path.read_bytes() for path in result_directory.iterdir()} == expected_files
    )


def test_images_with_same_relative_path_get_separate_directories(mini_pipeline, toy_image, tmp_path, monkeypatch):
    for angle, name in ((0, "toy"), (20, "toy-2")):
        (tmp_path / str(angle)).mkdir()
        monkeypatch.chdir(tmp_path / str(angle))
        Image.open(toy_image).rotate(angle).save("toy.png")
        assert infer("toy.png", tmp_path / "out", model=mini_pipeline, mesh=False) == [tmp_path / "out" / name]


def test_cutout_warning_is_logged_and_saved(mini_pipeline, toy_image, tmp_path, caplog):
    Image.open(toy_image).crop((0, 0, 512, 300)).save(tmp_path / "half.png")
    (result_directory,) = infer(tmp_path / "half.png", tmp_path, model=mini_pipeline, mesh=False)
    assert "cut by the picture's edge" in caplog.text and Image.open(result_directory / "cutout.png").size == (512, 300)
    assert json.loads((result_directory / "report.json").read_text())["cutout"]["doubts"]


def test_pipeline_accepts_opaque_photo(mini_pipeline, toy_image):
    photo = Image.fromarray(composite_on_white(np.asarray(Image.open(toy_image))))
    actual, expected = (
        np.asarray(model_input)[..., 3] > 127 for model_input in mini_pipeline([photo, toy_image], 1).inputs
    )
    assert compute_iou(actual, expected) > 0.95


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.png", "absent.png does not exist"),
        ("opaque.png", "opaque.png shows no object: it has a uniform color"),
        ("toy.png --point 512,3", "outside toy.png, which is 512x512"),
        ("toy.png --mask opaque.png", "the mask is empty"),
        ("toy.png opaque.png --point 1,1", "apply to a single image"),
        ("toy.png --fast-decode", "decod"),
        ("empty.png", "shows no object"),
        ("toy.png --steps 0", "steps must be"),
        ("toy.png --crop-size 420", "crop size must be from 1 to 96"),
        ("toy.png --faces 3", "faces must be"),
        ("toy.png --size-mm 0", "size must be"),
        ("toy.png --eta 1", "eta applies to teachers"),
        ("toy.png --device tpu", "no device 'tpu'"),
        ("toy.png --adapter nothing", "nothing does not exist"),
        ("toy.png --out toy.png", "must be a directory"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_nothing(arguments, message, toy_image, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Image.open(toy_image).save("toy.png")
    Image.new("RGB", (99, 99)).save("opaque.png")
    Image.new("RGBA", (9, 9)).save("empty.png")
    assert main(["infer", "--model", "mini", *arguments.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not (tmp_path / "outputs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("infer toy.png --point 1,2,3", "a point is two numbers, such as 640,480; not '1,2,3'"),
        ("infer toy.png --exclude {x},2", "not '{x},2'"),
        ("render --out data --shard 0.5/8", "'0.5/8' is not I/N"),
    ],
)
def test_malformed_pair_error_includes_example(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert message in capsys.readouterr().err


def test_help_rendering_and_meshing_load_no_diffusion_library():
    code = """
import sys, contextlib, acc3d.cli
acc3d.render_dataset, acc3d.mesh_views
with contextlib.suppress(SystemExit):
    acc3d.cli.main(["--help"])
print(sorted({"torch", "diffusers", "transformers", "acc3d.training"} & sys.modules.keys()))"""
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "infer" in output and output.endswith("[]\n")
