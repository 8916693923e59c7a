"""`acc3d eval` with other cameras, without normal maps, and on other backgrounds."""

import json
import shutil

import numpy as np
import pytest
import trimesh
from PIL import Image
from test_eval import SKIP_NETWORK_FLAGS, SKIP_NETWORKS, create_chiral_mesh, get_row, reduce_resolution, save_mesh  # noqa: F401

from acc3d import Acc3DError, Acc3DPipeline, Views, benchmark, infer
from acc3d.cli import main
from acc3d.evaluate.protocol import Case, Protocol, Scan
from acc3d.rigs.base import Camera, Rig
from acc3d.rigs.registry import get_rig, list_rigs

CUSTOM_RIG = Rig("custom", (Camera("a", 0, 0, 40), Camera("b", 100, 50, None, 1.2)), frame="input")


@pytest.fixture(scope="module")
def scan_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("scans")
    save_mesh(create_chiral_mesh(), root / "a.glb")
    return root


def save_color_views(truth_directory, directory, background):
    """Save the ground truth's color views as a color-only model would: opaque, on `background`, with no cameras."""
    directory.mkdir(parents=True)
    for path in truth_directory.glob("color_*.png"):
        canvas = Image.new("RGBA", Image.open(path).size, (background,) * 3)
        Image.alpha_composite(canvas, Image.open(path)).convert("RGB").save(directory / path.name)


@pytest.mark.parametrize("rig", [*list_rigs(), CUSTOM_RIG], ids=lambda rig: getattr(rig, "name", rig))
def test_ground_truth_scores_perfectly_on_every_rig(rig, scan_directory, tmp_path):
    benchmark("folder", scan_directory, tmp_path / "first", rig=rig, track="tilted", size=32, truth_only=True)
    options = {"predictions": tmp_path / "first/truth", "track": "tilted", **SKIP_NETWORKS}
    results = benchmark("folder", scan_directory, tmp_path / "second", **options)
    expected = {"psnr": 100, "ssim": 1, "normal_degrees": 0, "silhouette_iou": 1}
    assert {name: results["mean"][name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert get_row(results, "blank")["mean"]["psnr"] < 25 and results["failed"] == []
    assert Views.load(tmp_path / "second/truth/a").rig.matches_cameras(get_rig(rig))


def test_pinhole_ground_truth_has_closed_form_silhouette(tmp_path):
    save_mesh(trimesh.creation.icosphere(4), tmp_path / "scans/ball.glb")
    rig = Rig("wide", (Camera("a", 30, 20, field_of_view=60, width=1.5),), normalization="sphere")
    benchmark("folder", tmp_path / "scans", tmp_path / "out", rig=rig, size=64, truth_only=True)
    apparent_radius = np.tan(np.arcsin(0.5 / rig.cameras[0].distance)) / (2 * np.tan(np.radians(30)))
    coverage = Views.load(tmp_path / "out/truth/ball").colors[..., 3].mean() / 255
    assert coverage == pytest.approx(np.pi * apparent_radius**2, rel=0.01)


@pytest.mark.parametrize("background", [127, 255])
def test_color_views_are_scored_on_their_own_background(background, scan_directory, tmp_path):
    command = ["eval", "folder", str(scan_directory), "--out", str(tmp_path / "out"), *SKIP_NETWORK_FLAGS]
    assert main([*command, "--truth-only", "--rig", "zero123plus", "--size", "32"]) == 0
    save_color_views(tmp_path / "out/truth/a", tmp_path / "tool/a", background)
    assert main([*command, "--predictions", str(tmp_path / "tool")]) == 0
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert results["mean"]["psnr"] > 45 and results["mean"]["normal_degrees"] is results["mean"]["chamfer"] is None
    assert results["protocol"]["background"] == background and {"normals", "mesh"} <= results["not_measured"].keys()
    caption = f"zero123plus rig, 32 px, color only, on gray level {background}"
    assert caption in (tmp_path / "out/table.md").read_text("utf-8")
    assert Image.open(tmp_path / "out/truth/a/scored.png").size == (6 * 32, 32)

    # Later rows are scored on the same modalities and background.
    shutil.copytree(tmp_path / "out/truth", tmp_path / "with-alpha")
    save_color_views(tmp_path / "out/truth/a", tmp_path / "on-black/a", 0)
    means = {
        name: benchmark("folder", scan_directory, tmp_path / "out", predictions=tmp_path / name, **SKIP_NETWORKS)[
            "mean"
        ]
        for name in ("with-alpha", "on-black")
    }
    assert means["with-alpha"]["psnr"] == 100 and means["with-alpha"]["normal_degrees"] is None
    assert means["on-black"]["psnr"] > get_row(results, "blank")["mean"]["psnr"] + 3


@pytest.mark.parametrize("modalities", [("color",), ("normal", "color")])
@pytest.mark.parametrize("seed", range(2))
def test_pinhole_alignment_removes_scale_and_translation(seed, modalities, scan_directory):
    rng, background = np.random.default_rng(seed), 255 if "normal" in modalities else 127
    protocol = Protocol("level", "level", 64, get_rig("zero123plus"), modalities, background)
    scene = protocol.build_ground_truth_scene(Case(Scan("a", scan_directory / "a.glb", "y"), 0))
    ground_truth = protocol.render_images(scene)
    images = protocol.render_images(scene.apply_transform(np.eye(3) * 0.75, rng.uniform(-0.06, 0.06, 3)))
    unaligned_psnr, aligned_psnr = (
        protocol.compute_image_metrics(each, ground_truth)["psnr"]
        for each in (images, protocol.align_images(images, ground_truth))
    )
    assert aligned_psnr > unaligned_psnr + 7
    assert np.array_equal(protocol.align_images(ground_truth, ground_truth), ground_truth)
    assert (protocol.align_images(protocol.create_blank_images(), ground_truth) == background).all()


def test_stored_mask_that_covers_the_border_is_not_estimated_again(tmp_path):
    images = np.full((6, 16, 16, 4), (200, 60, 128, 255), np.uint8)
    images[:, 4:8, 4:8, 3] = 0
    Views(images, images).save(tmp_path)
    actual = Protocol("level", "level", 16).read_images(tmp_path)
    assert (actual[:, 4:8, 4:8] == 255).all() and (actual[:, 8:] == (200, 60, 128)).all()


def test_other_cameras_and_missing_normals_are_not_mixed_in(scan_directory, tmp_path):
    def score_predictions(name, output_name, **options):
        predictions = tmp_path / name / "truth"
        return benchmark(
            "folder", scan_directory, tmp_path / output_name, predictions=predictions, **SKIP_NETWORKS, **options
        )

    for name in ("era3d", "zero123plus", "zero123plus-v1.1"):
        benchmark("folder", scan_directory, tmp_path / name, rig=name, size=16, truth_only=True)
    for name, output_name in (("zero123plus", "era3d"), ("era3d", "zero123plus"), ("zero123plus-v1.1", "zero123plus")):
        with pytest.raises(Acc3DError, match=f"the rig {output_name}, which differ from those of {name}"):
            score_predictions(name, output_name)
    (failure,) = score_predictions("zero123plus-v1.1", "contradiction", rig="zero123plus")["failed"]
    assert "cameras.json has the cameras of the rig zero123plus-v1.1" in failure["reason"]
    score_predictions("era3d", "with-normals")
    save_color_views(tmp_path / "era3d/truth/a", tmp_path / "color/truth/a", 255)
    with pytest.raises(Acc3DError, match="scores normal maps"):
        score_predictions("color", "with-normals")


def test_grid_model_is_scored_without_normals_or_mesh(scan_directory, tiny_zero123plus, tmp_path, monkeypatch):
    monkeypatch.setattr("acc3d.reconstruct.checks.MAX_CAMERA_COUNT", 5)  # makes the six cameras unsupported
    options = ["--model", str(tiny_zero123plus), "--backbone", "zero123plus", "--out", str(tmp_path / "out")]
    assert (
        main(["eval", *SKIP_NETWORK_FLAGS, *options, "--timesteps", "999", "500", "folder", str(scan_directory)]) == 0
    )
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert results["row"].endswith("backbone zero123plus, timesteps 999 500, 2 steps") and results["failed"] == []
    assert results["protocol"]["cameras"]["rig"] == "zero123plus" and results["protocol"]["background"] == 127
    assert results["mean"]["psnr"] > 0 and results["mean"]["chamfer"] is None
    assert "meshing requires" in results["not_measured"]["mesh"]

    pipeline = Acc3DPipeline.from_pretrained(tiny_zero123plus, backbone="zero123plus", device="cpu")
    shutil.copy(tmp_path / "out/truth/a/input.png", tmp_path / "a.png")
    infer(tmp_path / "a.png", tmp_path / "tool", model=pipeline, steps=1)
    tool_results = benchmark("folder", scan_directory, tmp_path / "new", predictions=tmp_path / "tool", **SKIP_NETWORKS)
    assert tool_results["protocol"] == results["protocol"] and tool_results["failed"] == []
    with pytest.raises(Acc3DError, match="scores a model by its mesh, but meshing requires"):
        benchmark("folder", scan_directory, tmp_path / "other", model=pipeline, track="syncdreamer")


def test_wonder3d_shares_protocol_with_other_aligned_models(scan_directory, tiny_wonder3d, tmp_path):
    options = {"steps": 1, "track": "tilted", "size": 32, "mesh": False, **SKIP_NETWORKS}
    benchmark("folder", scan_directory, tmp_path, model="mini", **options)
    results = benchmark("folder", scan_directory, tmp_path, model=tiny_wonder3d, **options)
    assert results["protocol"] == {"protocol": 1, "track": "tilted", "rig": "aligned", "size": 32}
    assert len(results["rows"]) == 4 and results["failed"] == [] and "input_iou" in results["mean"]
