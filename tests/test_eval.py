"""End-to-end tests of `acc3d eval`."""

import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image

from acc3d import Acc3DError, Acc3DPipeline, Views, render_dataset
from acc3d.cameras import Z_UP_TO_Y_UP, compute_camera_rotation
from acc3d.cli import main
from acc3d.evaluate import methods, scoring
from acc3d.evaluate.api import benchmark
from acc3d.evaluate.protocol import Case, Protocol, Scan
from acc3d.evaluate.sharding import choose_process_device
from acc3d.evaluate.syncdreamer import SyncDreamerProtocol
from acc3d.files import hash_file
from acc3d.mesh_options import MeshOptions
from acc3d.metrics import mesh_metrics, networks
from acc3d.models.training_objects import TrainingObjects, hash_object_name
from acc3d.outputs import OutputConflictError, write_output_files
from acc3d.reconstruct.formats import encode_mesh_files
from acc3d.reconstruct.mesh import Mesh
from acc3d.redaction import redact_paths

SKIP_NETWORKS = {"skip": ("lpips", "features")}
SKIP_NETWORK_FLAGS = ["--skip", "lpips", "features"]
PERFECT_SCORES = {"psnr": 100, "ssim": 1, "normal_degrees": 0, "silhouette_iou": 1, "chamfer": 0, "iou": 1, "fscore": 1}


def create_chiral_mesh(length=1.0):
    """Return three colored boxes that form a chiral mesh: no rotation maps it to its mirror image."""
    bars = [((length, 0.3, 0.3), (0, 0, 0)), ((0.3, 1, 0.3), (length / 2, 0.4, 0)), ((0.3, 0.3, 0.8), (-0.4, 0, 0.3))]
    parts = [trimesh.creation.box(extents).apply_translation(center) for extents, center in bars]
    for part, color in zip(parts, np.eye(3) * 200, strict=True):
        part.visual.vertex_colors = color.astype(np.uint8)
    return trimesh.util.concatenate(parts)


def save_mesh(mesh, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    mesh.export(path)


def get_row(results, name):
    return next(entry for entry in results["rows"] if entry["name"] == name)


@pytest.fixture(autouse=True)
def reduce_resolution(monkeypatch):
    """Reduce sample counts and resolutions for speed. test_eval_metrics.py tests the accuracy of the metrics."""
    monkeypatch.setattr(mesh_metrics, "SAMPLE_POINT_COUNT", 500)
    monkeypatch.setattr(mesh_metrics, "GRID_RESOLUTION", 32)
    monkeypatch.setattr("acc3d.evaluate.protocol.INPUT_SIZE", 128)


@pytest.fixture(scope="module")
def scan_directory(tmp_path_factory):
    """A directory of three meshes in DTC's layout."""
    root = tmp_path_factory.mktemp("dtc")
    for name, length in {"a": 1.0, "b": 1.4, "c": 0.8}.items():
        save_mesh(create_chiral_mesh(length), root / name / "3d-asset.glb")
        (root / name / "metadata.json").write_text("{}")
    return root


@pytest.fixture(scope="module")
def perfect_predictions(scan_directory, tmp_path_factory):
    root = tmp_path_factory.mktemp("perfect")
    for directory in render_dataset(scan_directory, root, size=32, workers=1):
        shutil.copy(scan_directory / directory.name / "3d-asset.glb", directory / "mesh.glb")
    return root


@pytest.fixture(scope="module")
def mini_pipeline():
    return Acc3DPipeline.from_pretrained("mini", device="cpu")


def test_ground_truth_scores_perfectly_and_baselines_are_reported(scan_directory, perfect_predictions, tmp_path):
    assert (
        main(
            [
                "eval",
                "dtc",
                str(scan_directory),
                "--predictions",
                str(perfect_predictions),
                "--out",
                str(tmp_path),
                *SKIP_NETWORK_FLAGS,
            ]
        )
        == 0
    )
    results = json.loads((tmp_path / "results.json").read_text())
    assert {key: results["mean"][key] for key in PERFECT_SCORES} == pytest.approx(PERFECT_SCORES, abs=1e-4)
    assert [entry["name"] for entry in results["objects"]] == ["a", "b", "c"] and results["failed"] == []
    assert results["mean"]["lpips"] is None and "lpips" in results["not_measured"]
    blank, copy = get_row(results, "blank"), get_row(results, "copy of the input")
    assert blank["mean"]["silhouette_iou"] == blank["mean"]["iou"] == 0 and blank["mean"]["chamfer"] > 0.1
    assert copy["mean"]["silhouette_iou_front_back"] > copy["mean"]["silhouette_iou_others"] > 0
    assert copy["difference"]["mean"]["psnr"] == pytest.approx(copy["mean"]["psnr"] - 100)
    assert "| 100.00 ± 0.00 | 1.000 ± 0.000 |" in (tmp_path / "table.md").read_text("utf-8")


def test_mesh_only_prediction_is_invariant_to_scale_but_not_reflection(scan_directory, tmp_path):
    means = {}
    for name, scale in {"transformed": (40, 40, 40), "mirrored": (-1, 1, 1)}.items():
        save_mesh(create_chiral_mesh().apply_scale(scale).apply_translation((5, 0, 1)), tmp_path / name / "a/mesh.glb")
        options = {"names": ["a"], "size": 32, "reference": None if means else "transformed/", **SKIP_NETWORKS}
        results = benchmark("dtc", scan_directory, tmp_path / "out", predictions=tmp_path / name, **options)
        means[name] = results["mean"]
    assert (
        means["transformed"]["chamfer"] < 1e-4
        and means["transformed"]["iou"] > 0.99
        and means["transformed"]["psnr"] > 40
    )
    assert means["mirrored"]["chamfer"] > 0.03 and means["mirrored"]["iou"] < 0.5 and means["mirrored"]["psnr"] < 20
    assert len(results["rows"]) == 4  # includes the first run's row, which stays the reference
    difference = get_row(results, "mirrored/")["difference"]["mean"]["psnr"]
    assert difference == pytest.approx(means["mirrored"]["psnr"] - means["transformed"]["psnr"])
    assert "Each row minus transformed" in (tmp_path / "out/table.md").read_text("utf-8")


def test_mirrored_views_score_low_and_opaque_views_score_high(scan_directory, perfect_predictions, tmp_path):
    for name in ("mirrored", "opaque"):
        (tmp_path / name / "a").mkdir(parents=True)
    for file in (perfect_predictions / "a").glob("*_masked.png"):
        image = Image.open(file)
        image.transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(tmp_path / "mirrored/a" / file.name)
        white = Image.new("RGBA", image.size, "white")
        Image.alpha_composite(white, image).convert("RGB").save(tmp_path / "opaque/a" / file.name)
    mirrored, opaque = (
        benchmark("dtc", scan_directory, tmp_path / "out", predictions=tmp_path / name, names=["a"], **SKIP_NETWORKS)[
            "mean"
        ]
        for name in ("mirrored", "opaque")
    )
    assert mirrored["psnr"] < 20 and mirrored["silhouette_iou"] < 0.6
    assert opaque["psnr"] > 50 and opaque["chamfer"] is None


def test_failures_are_listed_and_scored_as_blank_until_fixed(
    scan_directory, perfect_predictions, copy_directories, tmp_path, capsys
):
    root, predictions = copy_directories(scan_directory), copy_directories(perfect_predictions)
    (root / "d").mkdir()
    (root / "d/3d-asset.glb").write_bytes(b"glTF")
    shutil.rmtree(predictions / "b")
    (predictions / "c/color_left_masked.png").write_bytes(b"")
    command = ["eval", "dtc", str(root), "--predictions", str(predictions), "--out", str(tmp_path), *SKIP_NETWORK_FLAGS]
    assert main(command) == 1
    assert "3 of its objects failed" in capsys.readouterr().err
    results = json.loads((tmp_path / "results.json").read_text())
    assert {(failure["name"], failure["stage"]) for failure in results["failed"]} == {
        ("d", "truth"),
        ("b", "mesh"),
        ("c", "views"),
    }
    assert results["counts"] == {"listed": 4, "scored": 3, "directions": 1}
    assert results["objects"][1] == get_row(results, "blank")["objects"][1]
    assert results["mean"]["silhouette_iou"] == pytest.approx(1 / 3) and results["mean"]["iou"] == pytest.approx(2 / 3)
    shutil.rmtree(root / "d")
    shutil.copytree(perfect_predictions, predictions, dirs_exist_ok=True)
    assert main(command) == 0
    assert json.loads((tmp_path / "results.json").read_text())["mean"]["psnr"] == 100


def test_resume_reproduces_scores_and_new_weights_are_resampled(scan_directory, mini_pipeline, tmp_path, monkeypatch):
    options = {
        "model": mini_pipeline,
        "steps": 1,
        "seeds": 2,
        "directions": 2,
        "mesh": False,
        "names": ["a", "b"],
        **SKIP_NETWORKS,
    }
    expected = benchmark("dtc", scan_directory, tmp_path / "uninterrupted", **options)
    assert expected["row"] == "mini, 1 step" and expected["mean"]["variance"] > 0
    assert expected["mean"]["silhouette_iou_front_back"] > 0.7 and expected["mean"]["chamfer"] is None
    assert expected["mean"]["input_iou"] == pytest.approx(expected["mean"]["silhouette_iou_front_back"], abs=0.1)
    assert get_row(expected, expected["row"])["seconds"].keys() == {"load", "encode", "sample", "decode"}

    calls, original_function = [], methods.create_seeded_generator

    def interrupt_fifth_call(*key):
        calls.append(key)
        if len(calls) == 5:
            raise KeyboardInterrupt
        return original_function(*key)

    monkeypatch.setattr(methods, "create_seeded_generator", interrupt_fifth_call)
    with pytest.raises(KeyboardInterrupt):
        benchmark("dtc", scan_directory, tmp_path / "resumed", **options)
    assert benchmark("dtc", scan_directory, tmp_path / "resumed", **options)["objects"] == expected["objects"]
    assert len(calls) == 7  # six samples, and the interrupted one

    corrupt_pipeline = Acc3DPipeline.from_pretrained("mini", device="cpu")
    corrupt_pipeline.unet.conv_out.bias += torch.nan
    corrupt_results = benchmark(
        "dtc",
        scan_directory,
        tmp_path / "resumed",
        **options | {"model": corrupt_pipeline, "seeds": 1, "directions": 1},
    )
    assert [failure["stage"] for failure in corrupt_results["failed"]] == ["sample"] * 2 and corrupt_results["mean"][
        "silhouette_iou"
    ] == 0


def test_model_mesh_is_scored_and_meshing_failure_is_not_fatal(scan_directory, tmp_path, monkeypatch):
    def fake_mesh_views(views, output_path):
        if output_path.parent.name == "b":
            raise Acc3DError("the views are blank")
        assert views.front is not None
        save_mesh(create_chiral_mesh(), output_path)

    monkeypatch.setattr(methods, "mesh_views", fake_mesh_views)
    (tmp_path / "list.txt").write_text("a\r\nb\r\n")
    options = ["--model", "mini", "--steps", "1", "--list", str(tmp_path / "list.txt"), "--out", str(tmp_path)]
    assert main(["eval", "dtc", str(scan_directory), *options, *SKIP_NETWORK_FLAGS]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert [entry["iou"] for entry in results["objects"]] == [1, 0] and results["objects"][1]["silhouette_iou"] > 0
    assert [(failure["name"], failure["stage"]) for failure in results["failed"]] == [("b", "meshing")]


@pytest.mark.parametrize("rig", ["level", "aligned"])
def test_tilted_track_ground_truth_depends_on_rig(rig, scan_directory, tmp_path):
    tilted = trimesh.Trimesh(
        create_chiral_mesh().vertices @ compute_camera_rotation(0, 20).T,
        create_chiral_mesh().faces,
        visual=create_chiral_mesh().visual,
    )
    for name, mesh in {"level": create_chiral_mesh(), "aligned": tilted}.items():
        save_mesh(mesh, tmp_path / name / "a/mesh.glb")
        options = {"track": "tilted", "aligned": rig == "aligned", "names": ["a"], "size": 32, **SKIP_NETWORKS}
        mean = benchmark("dtc", scan_directory, tmp_path / "out", predictions=tmp_path / name, **options)["mean"]
        assert (mean["iou"] > 0.98 and mean["silhouette_iou"] > 0.98) == (name == rig)
    input_mask = np.asarray(Image.open(tmp_path / "out/truth/a/input.png").resize((32, 32)))[..., 3] > 127
    assert input_mask.any() and not (input_mask[[0, -1]].any() or input_mask[:, [0, -1]].any())


def test_syncdreamer_track_reads_published_files(shared, tmp_path):
    example, chicken_path = shared / "gso/syncdreamer-eval", shared / "gso/native/fuel/CHICKEN_NESTING/meshes/model.obj"
    for source, target in (("chicken-gt", "truth/chicken"), ("chicken-pr", "predictions/chicken")):
        (tmp_path / target).mkdir(parents=True)
        for file in (example / source).iterdir():
            shutil.copyfile(file, tmp_path / target / file.name)
    shutil.copyfile(chicken_path, tmp_path / "truth/chicken/model.obj")
    mesh = trimesh.load_mesh(chicken_path, skip_materials=True)
    vertices = (mesh.vertices - mesh.bounds.mean(0)) / mesh.extents.max()
    save_mesh(
        trimesh.Trimesh(vertices[:, [1, 0, 2]] * (-1, 1, 1), mesh.faces), tmp_path / "predictions/chicken/mesh.ply"
    )
    options = {"predictions": tmp_path / "predictions", "track": "syncdreamer", **SKIP_NETWORKS}
    mean = benchmark("gso", tmp_path / "truth", tmp_path / "out", **options)["mean"]
    assert mean["psnr"] == pytest.approx(25.41, abs=0.005) and mean["ssim"] == pytest.approx(0.8855, abs=0.001)
    assert mean["chamfer"] < 1e-4 and mean["iou"] > 0.999


@pytest.mark.parametrize("rig", ["level", "aligned"])
def test_syncdreamer_track_rotates_mesh_from_six_camera_frame(rig, scan_directory, perfect_predictions):
    protocol = SyncDreamerProtocol("syncdreamer", rig, 256)
    ground_truth = protocol.build_ground_truth_scene(Case(Scan("a", scan_directory / "a/3d-asset.glb", "y"), 0))
    camera_frame_scene = ground_truth.apply_transform(0.7 * compute_camera_rotation(90, 30 * (rig == "aligned")))
    assert protocol.align_mesh(camera_frame_scene, ground_truth, perfect_predictions / "a").points == pytest.approx(
        ground_truth.points
    )


@pytest.mark.parametrize("name", ["fuel/Magnifying_Glassassrt", "mujoco/Nintendo_Mario_Action_Figure"])
def test_native_gso_layout_matches_glb_ground_truth(name, shared, tmp_path):
    name, protocol = name.split("/")[1], Protocol("level", "level", 64)
    for layout in ("native", "objects"):
        assert benchmark("gso", shared / "gso" / layout, tmp_path / layout, names=[name], size=64, truth_only=True) == {
            "failed": []
        }
    scores = protocol.compute_image_metrics(
        *(protocol.read_images(tmp_path / layout / "truth" / name) for layout in ("native", "objects"))
    )
    assert scores["psnr"] > 38 and scores["silhouette_iou"] > 0.999 and scores["normal_degrees"] < 0.5


def test_default_up_axis_depends_on_dataset(perfect_predictions, tmp_path):
    save_mesh(
        trimesh.Trimesh(create_chiral_mesh().vertices @ Z_UP_TO_Y_UP, create_chiral_mesh().faces),
        tmp_path / "scans/a/model.obj",
    )
    for dataset, up, is_upright in (("gso", None, True), ("folder", None, False), ("folder", "z", True)):
        results = benchmark(
            dataset, tmp_path / "scans", tmp_path / "out", predictions=perfect_predictions, up=up, **SKIP_NETWORKS
        )
        assert (results["mean"]["iou"] > 0.99) == is_upright


def test_loaded_networks_are_used_and_load_failures_are_reported(
    scan_directory, perfect_predictions, tmp_path, monkeypatch
):
    def fail_to_load(device):
        raise OSError("no connection")

    def create_metric(name, device):
        return lambda x: len(name) + 0 * x.reshape(1, 3, 32, 32).max()

    monkeypatch.setitem(networks.NETWORKS, "lpips", fail_to_load)
    monkeypatch.setitem(networks.NETWORKS, "features", lambda device: lambda images: images.mean((1, 2)) / 255)
    monkeypatch.setitem(sys.modules, "pyiqa", SimpleNamespace(create_metric=create_metric))
    results = benchmark("dtc", scan_directory, tmp_path, predictions=perfect_predictions, mesh=False, quality=True)
    assert results["mean"]["lpips"] is None and results["not_measured"] == {"lpips": "it did not load: no connection"}
    assert "Not measured: lpips" in (tmp_path / "table.md").read_text("utf-8")
    assert (
        results["mean"]["feature_distance"] == pytest.approx(0)
        and get_row(results, "blank")["mean"]["feature_distance"] > 0.01
    )
    assert [results["mean"][name] for name in ("musiq", "clip_iqa", "maniqa")] == [5, 7, 6]


def test_reports_escape_names(perfect_predictions, tmp_path):
    name, label = "=1+1 <b>é#|", "<script>*x*"
    save_mesh(create_chiral_mesh(), tmp_path / "scans" / f"{name}.glb")
    shutil.copytree(perfect_predictions / "a", tmp_path / "predictions" / name)
    (tmp_path / "scans/@broken.glb").touch()
    benchmark(
        "folder", tmp_path / "scans", tmp_path, predictions=tmp_path / "predictions", label=label, **SKIP_NETWORKS
    )
    page, table = ((tmp_path / file).read_text("utf-8") for file in ("index.html", "table.md"))
    assert (
        "<script>" not in page and "<b>" not in page and 'src="truth/%3D1%2B1%20%3Cb%3E%C3%A9%23%7C/input.png"' in page
    )
    assert r"| \<script\>\*x\* |" in table
    with (tmp_path / "objects.csv").open(encoding="utf-8") as file:
        lines = list(csv.DictReader(file))
    assert {line["name"] for line in lines} == {"'" + name, "'@broken"} and lines[-1]["psnr"] == "100.0"


def test_objects_are_sharded_across_ranks(scan_directory, perfect_predictions, tmp_path, monkeypatch):
    scored_names, original_function = [], scoring.Scorer._evaluate_prediction
    monkeypatch.setattr(
        scoring.Scorer,
        "_evaluate_prediction",
        lambda *args: scored_names.append(args[1].scan.name) or original_function(*args),
    )
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank, expected_names in (("1", ["b"]), ("0", ["b", "a", "c"])):  # rank 2 never runs
        assert not (tmp_path / "results.json").exists()
        monkeypatch.setenv("RANK", rank)
        results = benchmark(
            "dtc", scan_directory, tmp_path, predictions=perfect_predictions, mesh=False, **SKIP_NETWORKS
        )
        assert scored_names == expected_names
    assert len(results["objects"]) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": [2, 0], "predictions": None, "model": "mini"}, "steps must be an integer from 1"),
        ({"model": "mini"}, "--model applies to a model"),
        ({"predictions": "nowhere"}, "nowhere has no directory for any of the objects"),
        ({"names": ["aa"]}, "did you mean 'a'"),
        ({"directions": 0}, "directions must be at least 1"),
        ({"size": 4}, "size must be from 16"),
        ({"track": "top"}, "track must be level or tilted or syncdreamer"),
        ({"track": "syncdreamer", "directions": 2}, "has one direction"),
        ({"label": "blank"}, "name of a baseline"),
    ],
)
def test_invalid_settings_fail_before_writing_output(options, message, scan_directory, perfect_predictions, tmp_path):
    with pytest.raises(Acc3DError, match=message):
        benchmark(
            "dtc", scan_directory, tmp_path / "out", **{"predictions": perfect_predictions, **SKIP_NETWORKS} | options
        )
    assert not (tmp_path / "out").exists()


def test_unrelated_files_and_other_protocols_are_not_overwritten(scan_directory, tmp_path):
    (tmp_path / "index.html").write_text("user content")
    with pytest.raises(Acc3DError, match=r"index\.html is not from a benchmark"):
        benchmark("dtc", scan_directory, tmp_path, truth_only=True)
    with pytest.raises(Acc3DError, match="is a file"):
        benchmark("dtc", scan_directory, tmp_path / "index.html", truth_only=True)
    benchmark("dtc", scan_directory, tmp_path / "out", truth_only=True, size=16, names=["a"])
    assert Views.load(tmp_path / "out/truth/a").size == 16
    with pytest.raises(Acc3DError, match="contains a benchmark with track level, not tilted"):
        benchmark("dtc", scan_directory, tmp_path / "out", truth_only=True, track="tilted")
    save_mesh(create_chiral_mesh(), tmp_path / "plain/a.glb")
    with pytest.raises(Acc3DError, match="contains no <name>/3d-asset"):
        benchmark("dtc", tmp_path / "plain", tmp_path / "new", truth_only=True)


def test_level_rig_model_is_scored_against_level_ground_truth(scan_directory, tiny_era3d, tiny_lora, tmp_path):
    options = {"track": "tilted", "names": ["a"], "mesh": False, **SKIP_NETWORKS}
    results = benchmark("dtc", scan_directory, tmp_path, model=tiny_era3d, adapter=tiny_lora, **options)
    assert results["protocol"]["rig"] == "level" and results["row"].endswith("tiny-acc3d-lora, 2 steps")
    assert results["failed"] == [] and "input_iou" not in results["mean"]
    with pytest.raises(Acc3DError, match="with rig level, not aligned"):
        benchmark("dtc", scan_directory, tmp_path, model="mini", **options)


@pytest.mark.parametrize("dataset", ["gso", "dtc"])
def test_benchmark_scripts_score_teacher_then_student(dataset, tmp_path, monkeypatch):
    (tmp_path / "accelerate").write_text('#!/bin/sh\nIFS="|"; echo "$*"\n')
    (tmp_path / "accelerate").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    script = Path(__file__).parents[1] / f"pipelines/benchmark-{dataset}.sh"
    calls = subprocess.check_output([script, "my scans", "--seeds", "2"], cwd=tmp_path, text=True).splitlines()
    command_prefix = f"launch|-m|acc3d|eval|{dataset}|my scans|--quality|--out|runs/benchmark-{dataset}|--seeds|2"
    assert calls == [f"{command_prefix}|--model|era3d|--steps|40", f"{command_prefix}|--model|acc3d|--steps|2"]


REPORT_NAMES = ("results.json", "objects.csv", "table.md", "index.html")


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and ".locks" not in path.parts}


def assert_no_absolute_paths(paths, *roots):
    for path in paths:
        assert not any(os.fsencode(root) in path.read_bytes() for root in roots), path


@pytest.fixture
def stub_networks(monkeypatch):
    monkeypatch.setitem(networks.NETWORKS, "lpips", lambda device: lambda a, b: float(np.abs(a / 255 - b / 255).mean()))
    monkeypatch.setitem(networks.NETWORKS, "features", lambda device: lambda images: images.mean((1, 2)) / 255)


@pytest.fixture
def run_released_benchmark(tmp_path, monkeypatch):
    """`scans/`, `predictions/` and the `benchmark/` that 66a794c stored for them in /tmp/released, with no manifest."""
    shutil.unpack_archive(Path(__file__).parent / "fixtures/benchmark-v1.zip", tmp_path)
    resolve, stored_path = Path.resolve, Path("/tmp/released/predictions")

    def resolve_as_stored(path, strict=False):
        return stored_path if path == tmp_path / "predictions" else resolve(path, strict)

    monkeypatch.setattr(Path, "resolve", resolve_as_stored)
    return lambda **options: benchmark(
        "folder",
        tmp_path / "scans",
        tmp_path / "benchmark",
        **{"predictions": tmp_path / "predictions"} | SKIP_NETWORKS | options,
    )


def test_later_run_with_fewer_metrics_keeps_measurements(
    scan_directory, mini_pipeline, stub_networks, tmp_path, monkeypatch
):
    monkeypatch.setattr(methods, "mesh_views", lambda views, output_path: save_mesh(create_chiral_mesh(), output_path))
    options = {"model": mini_pipeline, "steps": 1, "size": 16}
    first_means = benchmark("dtc", scan_directory, tmp_path, **options, seeds=2, mesh=False, skip=["lpips"])["mean"]
    second_means = benchmark("dtc", scan_directory, tmp_path, **options, **SKIP_NETWORKS)["mean"]  # adds the meshes
    third_results = benchmark("dtc", scan_directory, tmp_path, **options, mesh=False, skip=["features"])  # adds LPIPS
    assert (
        first_means["variance"] > 0
        and first_means["feature_distance"] is not None
        and second_means["chamfer"] is not None
    )
    assert second_means.items() >= {key: value for key, value in first_means.items() if value is not None}.items()
    assert (
        third_results["mean"] == second_means | {"lpips": third_results["mean"]["lpips"]}
        and third_results["mean"]["lpips"] > 0
    )
    assert get_row(third_results, "blank")["mean"]["chamfer"] > 0 and third_results["earlier_results"] == []


def test_shorter_list_archives_previous_results_once(scan_directory, perfect_predictions, tmp_path):
    options = {"predictions": perfect_predictions, "mesh": False, **SKIP_NETWORKS}
    full_results = benchmark("dtc", scan_directory, tmp_path, **options)
    for names in (["a"], None, ["a"]):
        results = benchmark("dtc", scan_directory, tmp_path, names=names, **options)
    assert [scores["name"] for scores in results["objects"]] == ["a"]
    assert results["earlier_results"] == ["results-1.json", "results-2.json"]
    assert json.loads((tmp_path / "results-1.json").read_text())["rows"] == full_results["rows"]
    assert "3 of 3" in (tmp_path / "table-1.md").read_text("utf-8")
    assert "results-1.json" in (tmp_path / "table.md").read_text("utf-8")


def test_reused_label_adds_row(scan_directory, perfect_predictions, tmp_path):
    save_mesh(create_chiral_mesh(2), tmp_path / "other/a/mesh.glb")
    options = {"label": "tool", "names": ["a"], "mesh": False, **SKIP_NETWORKS}
    for predictions, expected in (
        (perfect_predictions, "tool"),
        (tmp_path / "other", "tool (2)"),
        (perfect_predictions, "tool"),
    ):
        results = benchmark("dtc", scan_directory, tmp_path / "out", predictions=predictions, **options)
        assert results["row"] == expected
    assert get_row(results, "tool")["mean"]["psnr"] == 100 > get_row(results, "tool (2)")["mean"]["psnr"]


@pytest.mark.parametrize("name", [*REPORT_NAMES, "truth/a/input.png", "rows/*/a/scored.png"])
def test_modified_output_is_not_replaced(name, perfect_predictions, tmp_path):
    options = {"predictions": perfect_predictions, "mesh": False, **SKIP_NETWORKS}
    save_mesh(create_chiral_mesh(), tmp_path / "scans/a.glb")
    benchmark("folder", tmp_path / "scans", tmp_path / "out", **options)
    path = next((tmp_path / "out").glob(name))
    path.write_bytes(edited_content := path.read_bytes() + b" ")
    save_mesh(create_chiral_mesh(2), tmp_path / "scans/a.glb")
    with pytest.raises(OutputConflictError, match=f"{path.name} was modified"):
        benchmark("folder", tmp_path / "scans", tmp_path / "out", **options)
    assert path.read_bytes() == edited_content


def test_resampling_keeps_user_files_and_retouched_views(mini_pipeline, tmp_path):
    def run_benchmark(length):
        save_mesh(create_chiral_mesh(length), tmp_path / "scans/a.glb")
        benchmark(
            "folder",
            tmp_path / "scans",
            tmp_path / "out",
            model=mini_pipeline,
            steps=1,
            size=16,
            mesh=False,
            **SKIP_NETWORKS,
        )

    run_benchmark(1)
    directories = [tmp_path / "out/truth/a", next(tmp_path.glob("out/rows/mini*/a"))]
    for directory in directories:
        (directory / "notes.txt").write_text("user content")
    run_benchmark(2)
    assert all((directory / "notes.txt").read_text() == "user content" for directory in directories)
    Image.new("RGBA", (96, 96)).save(directories[1] / "color_back_masked.png")
    with pytest.raises(OutputConflictError, match="color_back_masked"):
        run_benchmark(3)


def test_released_benchmark_resumes_and_takes_new_rows(run_released_benchmark, tmp_path):
    stored_results = json.loads((tmp_path / "benchmark/results.json").read_text())
    stored_files = read_files(tmp_path / "benchmark")
    results = run_released_benchmark(label="second")
    assert [entry["name"] for entry in results["rows"]] == ["blank", "copy of the input", "predictions/", "second"]
    assert get_row(results, "predictions/")["mean"] == stored_results["mean"]
    results = run_released_benchmark()
    assert len(results["rows"]) == 4 and results["mean"] == pytest.approx(stored_results["mean"], abs=1e-6)
    assert_no_absolute_paths([tmp_path / "benchmark" / name for name in REPORT_NAMES], "/tmp/released", tmp_path)

    Image.new("RGB", (4, 4), (0, 0, 200)).save(tmp_path / "scans/texture.png")
    run_released_benchmark()
    assert Views.load(tmp_path / "benchmark/truth/textured").colors[0, 9, 7].tolist() == [0, 0, 200, 255]
    current_contents = set(read_files(tmp_path / "benchmark").values())
    assert all(content in current_contents for path, content in stored_files.items() if path.name not in REPORT_NAMES)


def test_released_ground_truth_is_rendered_again_after_texture_change(run_released_benchmark, tmp_path):
    Image.new("RGB", (4, 4), (0, 0, 200)).save(tmp_path / "scans/texture.png")
    results = run_released_benchmark(label="second")
    assert Views.load(tmp_path / "benchmark/truth/textured").colors[0, 9, 7].tolist() == [0, 0, 200, 255]
    assert "predictions/" not in [entry["name"] for entry in results["rows"]]
    assert_no_absolute_paths(
        [tmp_path / "benchmark/results-1.json", tmp_path / "benchmark/table-1.md"], "/tmp/released"
    )


@pytest.mark.parametrize("name", REPORT_NAMES)
def test_modified_released_report_is_not_replaced(name, run_released_benchmark, tmp_path):
    path = tmp_path / "benchmark" / name
    path.write_bytes(edited_content := path.read_bytes() + b" ")
    with pytest.raises(OutputConflictError, match=f"{name} exists"):
        run_released_benchmark()
    assert path.read_bytes() == edited_content


def test_changed_buffer_renders_ground_truth_again(tmp_path):
    (tmp_path / "scans").mkdir()
    colors = []
    for level in (50, 200):
        mesh = trimesh.creation.box()
        mesh.visual.vertex_colors = [level, 0, 0, 255]
        for name, content in trimesh.exchange.gltf.export_gltf(mesh.scene(), merge_buffers=True).items():
            if name.endswith(".bin") or not colors:
                (tmp_path / "scans" / name).write_bytes(content)
        benchmark("folder", tmp_path / "scans", tmp_path / "out", size=16, truth_only=True)
        colors.append(Views.load(tmp_path / "out/truth/model").colors[0, 8, 8, 0])
    assert colors[1] > colors[0]


def test_stl_from_acc3d_mesh_scores_upright(tmp_path):
    box = trimesh.creation.box((0.5, 1, 0.25))
    asset = SimpleNamespace(mesh=Mesh(np.array(box.vertices), np.array(box.faces)))
    for stl_name, glb_name in (("scans/a.stl", "predictions/a/mesh.glb"), ("predictions/b/mesh.stl", "scans/b.glb")):
        save_mesh(box, tmp_path / glb_name)
        write_output_files(encode_mesh_files(asset, tmp_path / stl_name, MeshOptions()))
    options = {"predictions": tmp_path / "predictions", "size": 16, **SKIP_NETWORKS}
    results = benchmark("folder", tmp_path / "scans", tmp_path / "out", **options)
    assert [scores["iou"] for scores in results["objects"]] == pytest.approx([1, 1], abs=0.01)


def test_symlinks_are_followed_and_generated_outputs_are_excluded(scan_directory, perfect_predictions, tmp_path):
    (tmp_path / "linked").symlink_to(scan_directory / "a")
    save_mesh(create_chiral_mesh(), tmp_path / "own.glb")
    save_mesh(create_chiral_mesh(), tmp_path / "predictions/own/mesh.glb")
    save_mesh(create_chiral_mesh(), tmp_path / "run/checkpoints/mesh.glb")
    save_mesh(create_chiral_mesh(), tmp_path / "outputs/photo/mesh.glb")
    for name in ("run/config.yaml", "outputs/photo/cameras.json", "outputs/photo/report.json"):
        (tmp_path / name).touch()
    for output_directory in (tmp_path / "first", tmp_path / "first", tmp_path / "second", tmp_path):
        options = {"predictions": tmp_path / "predictions", "size": 16, "mesh": False, **SKIP_NETWORKS}
        results = benchmark("folder", tmp_path, output_directory, **options)
        assert [scores["name"] for scores in results["objects"]] == ["linked", "own"]
        save_mesh(create_chiral_mesh(), output_directory / "rows/model/own/mesh.glb")


def test_training_objects_are_marked_in_every_report(
    scan_directory, perfect_predictions, mini_pipeline, tmp_path, monkeypatch
):
    mesh_digest = hash_file(scan_directory / "a/3d-asset.glb")[:16]
    training_objects = TrainingObjects(frozenset([mesh_digest]), frozenset([hash_object_name("c")]))
    monkeypatch.setattr(mini_pipeline, "training_objects", training_objects)
    options = {"size": 16, "mesh": False, **SKIP_NETWORKS}
    assert benchmark("dtc", scan_directory, tmp_path, model=mini_pipeline, steps=1, **options)["training_objects"] == [
        "a",
        "c",
    ]
    # the model's row stays marked
    results = benchmark("dtc", scan_directory, tmp_path, predictions=perfect_predictions, **options)
    assert results["training_objects"] == []
    assert [scores.get("trained_on") for scores in get_row(results, "mini, 1 step")["objects"]] == [True, None, True]
    for name in ("table.md", "index.html"):
        assert (tmp_path / name).read_text("utf-8").count("mini, 1 step (trained on 2 of 3 objects)") == 2
    with (tmp_path / "objects.csv").open(encoding="utf-8") as file:
        assert [line["name"] for line in csv.DictReader(file) if line["trained_on"]] == ["a", "c"]


def test_benchmark_has_no_absolute_paths(
    scan_directory, perfect_predictions, mini_pipeline, copy_directories, tmp_path, monkeypatch
):
    def fail_to_load(device):
        raise OSError(f"cannot open '{tmp_path}/cache/model.safetensors'")

    root, predictions = copy_directories(scan_directory), copy_directories(perfect_predictions)
    (root / "c/3d-asset.glb").write_bytes(b"glTF")
    shutil.rmtree(predictions / "b")
    monkeypatch.setitem(networks.NETWORKS, "lpips", fail_to_load)
    monkeypatch.setattr(Acc3DPipeline, "name_or_path", str(tmp_path / "my runs/student"))
    options = {"size": 16, "mesh": False, "skip": ["features"]}
    assert benchmark("dtc", root, tmp_path, model=mini_pipeline, steps=1, **options)["row"].endswith("student, 1 step")
    results = benchmark("dtc", root, tmp_path, predictions=predictions, **options)
    assert results["row"] == f"{predictions.name}/"
    assert results["failed"][0]["reason"].startswith(f"{root.name}/c/3d-asset.glb")
    assert_no_absolute_paths(read_files(tmp_path), tmp_path.parent)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/home/ann/runs/a/ with /mnt/lora, 2 steps", "a/ with lora, 2 steps"),
        (r"C:\Users\ann\run, 1 step", "run, 1 step"),
        (
            "org/model, runs/a, ../b, 1 / 2, https://example.org/a",
            "org/model, runs/a, ../b, 1 / 2, https://example.org/a",
        ),
    ],
)
def test_redact_paths(text, expected):
    assert redact_paths(text) == expected


@pytest.mark.parametrize(("usable_device", "expected"), [("cpu", "cpu"), ("cuda", "cuda:1")])
def test_process_uses_own_gpu_only_if_usable(usable_device, expected, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr("acc3d.evaluate.sharding.choose_device", lambda name: torch.device(name or usable_device))
    assert str(choose_process_device(None)) == expected
