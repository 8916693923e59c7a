import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import trimesh
from PIL import Image

from acc3d.cameras import decode_normals
from acc3d.cli import main
from acc3d.errors import Acc3DError
from acc3d.images import crop_and_center_image, open_cutout
from acc3d.outputs import MANIFEST_FILE
from acc3d.render.dataset import render_dataset
from acc3d.render.name_lists import read_names
from acc3d.render.sources import find_meshes
from acc3d.views import Views

DATA_DIRECTORY = Path(__file__).parents[1] / "data"


@pytest.fixture
def mesh_directory(tmp_path):
    directory = tmp_path / "meshes"
    directory.mkdir()
    trimesh.creation.box((3, 2, 1)).export(directory / "box.glb")
    trimesh.creation.icosphere(2).export(directory / "ball.ply")
    return directory


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "data"


def render_sets(mesh_directory, output_directory, **settings):
    return render_dataset(mesh_directory, output_directory, **{"size": 16, "workers": 1} | settings)


def read_files(directory):
    paths = [path for path in directory.rglob("*") if path.is_file() and path.name != MANIFEST_FILE]
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_dataset_layout(mesh_directory, output_directory):
    set_directories = render_sets(mesh_directory, output_directory, turns=1, shapes=1, seed=7)
    names = ["ball", "ball/turn-001", "box", "box/turn-001", "shape-7-00000"]
    assert set_directories == [output_directory / name for name in names]
    assert sorted(path.parent for path in output_directory.rglob("cameras.json")) == set_directories
    for directory in set_directories:
        views = Views.load(directory)
        alpha = views.images[..., 3]
        assert (views.images[alpha == 0] == (255, 255, 255, 0)).all()
        assert (alpha[:6] == alpha[6:]).all()
        np.testing.assert_array_equal(np.asarray(Image.open(directory / "input.png"))[..., 3], alpha[0])
        lengths = np.linalg.norm(decode_normals(views.normals[alpha[:6] > 0][:, :3]), axis=1)
        np.testing.assert_allclose(lengths, 1, atol=0.01)


def test_box_faces_have_published_normal_encoding(mesh_directory, output_directory):
    (directory,) = render_sets(mesh_directory / "box.glb", output_directory)
    face_colors = Views.load(directory).normals[[0, 2, 3, 4], 8, 8, :3]
    np.testing.assert_allclose(face_colors, [(128, 128, 255), (255, 128, 128), (128, 128, 0), (0, 128, 128)], atol=1)


def test_level_inputs_match_recorded_cameras(mesh_directory, output_directory):
    sphere_directory, box_directory = render_sets(mesh_directory, output_directory, size=64)
    inputs = json.loads((sphere_directory / "cameras.json").read_text())["inputs"]
    assert inputs[0] == {"file": "input.png", "elevation": 0, "focal_length": None}
    assert [item["focal_length"] is None for item in inputs] == [True, False, False, False, True]
    areas = np.array([np.asarray(Image.open(sphere_directory / item["file"]))[..., 3].mean() for item in inputs])
    distances = np.array([item["focal_length"] or np.inf for item in inputs]) / 32
    np.testing.assert_allclose(areas / areas[0], 1 / (1 - 1 / 12 / distances**2), rtol=0.015)

    elevation = np.radians(json.loads((box_directory / "cameras.json").read_text())["inputs"][4]["elevation"])
    height = np.asarray(Image.open(box_directory / "input-4.png"))[:, 32, 3].sum() / 255 / 64
    assert height == pytest.approx((2 * np.cos(elevation) + abs(np.sin(elevation))) / 14**0.5, abs=0.005)


def test_aligned_input_matches_inference_framing(mesh_directory, output_directory):
    for directory in render_sets(mesh_directory / "ball.ply", output_directory, size=64, rig="aligned", turns=2):
        assert [path.name for path in directory.glob("input*")] == ["input.png"]
        image = open_cutout(directory / "input.png")
        framed_image = crop_and_center_image(image.resize((512, 512), Image.Resampling.NEAREST), 64, 52)
        assert np.abs(np.asarray(framed_image, float) - np.asarray(image))[..., 3].mean() < 0.02 * 255


def test_augmentation_changes_only_rotated_sets(mesh_directory, tmp_path):
    unaugmented, augmented = (
        render_sets(mesh_directory / "ball.ply", tmp_path / str(augment), turns=1, augment=augment)
        for augment in (False, True)
    )
    np.testing.assert_array_equal(Views.load(unaugmented[0]).images, Views.load(augmented[0]).images)
    before, after = Views.load(unaugmented[1]).colors, Views.load(augmented[1]).colors
    assert (before[0, 8, 8] != after[0, 8, 8]).any() and (before[..., 3] != after[..., 3]).any()


def test_parallel_output_matches_serial_without_main_guard(mesh_directory, output_directory, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, acc3d\n"
        "acc3d.render_dataset(*sys.argv[1:], size=16, turns=1, shapes=2, workers=2)\n"
        "assert not {'torch', 'diffusers'} & set(sys.modules)\n"
    )
    subprocess.run([sys.executable, script, mesh_directory, tmp_path / "parallel"], check=True)
    render_sets(mesh_directory, output_directory, turns=1, shapes=2)
    assert read_files(output_directory) == read_files(tmp_path / "parallel")


def test_rerun_renders_only_missing_files(mesh_directory, output_directory, tmp_path):
    render_sets(mesh_directory, output_directory, turns=1)
    unchanged_path = output_directory / "box/turn-001/input.png"
    before = unchanged_path.stat().st_ino, unchanged_path.stat().st_mtime_ns
    (output_directory / "box/color_back_masked.png").unlink()
    (output_directory / "ball/cameras.json").unlink()
    create_files(output_directory, "ball/.turn-002.partial/input.png")
    render_sets(mesh_directory, output_directory, turns=2)
    render_sets(mesh_directory, tmp_path / "fresh", turns=2)
    assert read_files(output_directory) == read_files(tmp_path / "fresh")
    assert (unchanged_path.stat().st_ino, unchanged_path.stat().st_mtime_ns) == before


@pytest.mark.parametrize("change", [{"size": 8}, {"rig": "aligned"}, {"seed": 1}, {"up": "z"}, {"augment": True}])
def test_existing_sets_with_other_settings_are_rejected(mesh_directory, output_directory, change):
    render_sets(mesh_directory / "ball.ply", output_directory, turns=1)
    before = read_files(output_directory)
    with pytest.raises(Acc3DError, match=f"was rendered with {next(iter(change))}"):
        render_sets(mesh_directory, output_directory, turns=1, **change)
    assert read_files(output_directory) == before


def test_modified_mesh_and_generated_views_are_rejected(mesh_directory, output_directory):
    (directory,) = render_sets(mesh_directory / "box.glb", output_directory)
    trimesh.creation.box().export(mesh_directory / "box.glb")
    with pytest.raises(Acc3DError, match="another mesh file"):
        render_sets(mesh_directory, output_directory)
    Views.load(directory).save(directory)
    with pytest.raises(Acc3DError, match="did not write"):
        render_sets(mesh_directory, output_directory)


@pytest.mark.parametrize("workers", ["1", "2"])
def test_corrupt_file_is_reported_and_other_jobs_complete(mesh_directory, output_directory, capsys, workers):
    (mesh_directory / "bad.glb").write_text("junk")
    assert (
        main(["render", str(mesh_directory), "--out", str(output_directory), "--size", "16", "--workers", workers]) == 1
    )
    assert "bad.glb cannot be read" in capsys.readouterr().err
    assert sorted(path.name for path in output_directory.iterdir()) == ["ball", "box"]


def test_worker_crash_fails_only_one_object(mesh_directory, output_directory, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(
        "import os, sys\n"
        "sys.addaudithook(lambda event, args: event == 'open' and '.ball.partial' in str(args[0]) and os._exit(9))\n"
    )
    monkeypatch.syspath_prepend(tmp_path / "site")
    with pytest.raises(Acc3DError, match=r"skipped 1 of 8 .*\n.*ball\.ply crashed its worker with exit status 9"):
        render_sets(mesh_directory, output_directory, shapes=6, workers=2)
    assert len(list(output_directory.iterdir())) == len(list(output_directory.glob("*/cameras.json"))) == 7


def test_workers_import_nothing_from_the_working_directory(mesh_directory, output_directory, monkeypatch):
    (mesh_directory / "trimesh.py").write_text("raise SystemExit('a script of the user')")
    monkeypatch.chdir(mesh_directory)
    assert len(render_sets(".", output_directory, workers=2)) == 2


def test_unexpected_exception_fails_only_one_object(mesh_directory, output_directory, monkeypatch):
    monkeypatch.setattr("acc3d.render.jobs.generate_shape", lambda *_: 1 / 0)
    with pytest.raises(Acc3DError, match="shape-0-00000 could not be rendered: ZeroDivisionError"):
        render_sets(mesh_directory, output_directory, shapes=1)
    assert sorted(path.name for path in output_directory.iterdir()) == ["ball", "box"]


def test_shards_partition_dataset(mesh_directory, output_directory, tmp_path):
    shards = [render_sets(mesh_directory, output_directory, shapes=3, shard=(shard, 3)) for shard in range(3)]
    assert [len(shard) for shard in shards] == [2, 2, 1]
    render_sets(mesh_directory, tmp_path / "unsharded", shapes=3)
    assert read_files(output_directory) == read_files(tmp_path / "unsharded")
    assert main(["render", str(mesh_directory), "--out", str(output_directory), "--shard", "3/3"]) == 1


def test_every_sample_mesh_renders(shared, output_directory):
    pytest.importorskip("DracoPy")
    images_by_name = {
        directory.name: Views.load(directory).images
        for directory in render_sets(shared / "meshes", output_directory, size=48)
    }
    assert len(images_by_name) == 9 and all(views[..., 3].any((1, 2)).all() for views in images_by_name.values())
    for name in ("CesiumMilkTruck_Draco", "CesiumMilkTruck_CesiumMilkTruck_gltf"):
        assert np.abs(images_by_name[name].astype(int) - images_by_name["CesiumMilkTruck_glb"]).mean() < 0.5


def test_mesh_names_are_unique(tmp_path):
    create_files(tmp_path, "a.glb", "A.obj", "sub/a.glb", "b.v2.ply", "._b.v2.ply", "notes.txt")
    create_files(
        tmp_path, "Shoe/meshes/model.obj", "Mario/model.obj", "Mario/model_collision_0.obj", "Pen/3d-asset.glb"
    )
    assert set(find_meshes(tmp_path)) == {"a_glb", "A_obj", "sub_a_glb", "b.v2", "Shoe", "Mario", "Pen"}
    create_files(tmp_path, "a_glb.stl")
    with pytest.raises(Acc3DError, match="would both be named"):
        find_meshes(tmp_path)


def test_name_list_accepts_comments_and_suggests_close_match(mesh_directory, output_directory, tmp_path):
    list_path = tmp_path / "list.txt"
    list_path.write_bytes(b"\xef\xbb\xbf box  # the good one\r\n\r\n# ball\r\nbox.glb")
    assert render_sets(mesh_directory, output_directory, names=list_path) == [output_directory / "box"]
    with pytest.raises(Acc3DError, match=r"'bal'.*did you mean 'ball'"):
        render_sets(mesh_directory, output_directory, names=["box", "bal"])


@pytest.mark.parametrize(
    "setting", [{"size": 0}, {"turns": -1}, {"shapes": -1}, {"workers": 0}, {"rig": "x"}, {"up": "x"}]
)
def test_invalid_setting_is_reported_before_rendering(mesh_directory, output_directory, setting):
    with pytest.raises(Acc3DError, match=next(iter(setting))):
        render_sets(mesh_directory, output_directory, **setting)
    assert not output_directory.exists()


def test_missing_or_empty_source_is_rejected(output_directory, tmp_path):
    for source, cause in ((None, "nothing to render"), (tmp_path, "no mesh"), (tmp_path / "absent", "does not exist")):
        with pytest.raises(Acc3DError, match=cause):
            render_sets(source, output_directory)


def test_splits_partition_scans_by_family(shared):
    train, validation, test = (
        read_names(DATA_DIRECTORY / f"scans-{split}.txt") for split in ("train", "validation", "test")
    )
    assert sorted(train + validation + test) == sorted(find_meshes(shared / "gso/objects"))
    assert (len(validation), len(test)) == (10, 20) and not any(name.startswith("ycb_") for name in test)
    families = ["cups", "duplo", "airplane", "clamp", "android", "dino|saurus|dragon", "ball", "marbles", "wood_block"]
    for family in [*families, "screwdriver", "scissors", "hammer", "turtles", "bowl", "plate"]:
        assert sum(any(re.search(family, name, re.I) for name in split) for split in (train, validation, test)) == 1


def test_version_1_sets_are_reused_only_for_same_crop_size(tmp_path):
    options = {"size": 32, "rig": "aligned", "workers": 1}
    (directory,) = render_dataset(None, tmp_path, shapes=1, **options)
    cameras = json.loads((directory / "cameras.json").read_text())
    cameras["render"]["version"] = 1
    del cameras["render"]["fill"]
    (directory / "cameras.json").write_text(json.dumps(cameras))
    assert len(render_dataset(None, tmp_path, shapes=2, crop_size=26, **options)) == 2
    assert json.loads((directory / "cameras.json").read_text()) == cameras
    with pytest.raises(Acc3DError, match="rendered with fill"):
        render_dataset(None, tmp_path, shapes=1, crop_size=22, **options)
