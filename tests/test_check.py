import os
import re
import shutil

import numpy as np
import pytest
import trimesh
from layouts import VIEW_AZIMUTHS, create_scene, write_era3d, write_wonder3d
from PIL import Image

from acc3d.cameras import ROTATIONS, Z_UP_TO_Y_UP, rotate_normal_map
from acc3d.cli import main
from acc3d.data.discovery import find_examples
from acc3d.data_validation.api import check_before_training, check_dataset
from acc3d.errors import Acc3DError
from acc3d.render.dataset import render_dataset
from acc3d.rigs.era3d import ALIGNED_RIG
from acc3d.views import Views

OBJECT_NAME = "shape-0-00003"
NORMAL_FILES, COLOR_FILES = ([f"{kind}_{view}_masked.png" for view in VIEW_AZIMUTHS] for kind in ("normals", "color"))


@pytest.fixture(scope="module")
def clean_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("clean")
    render_dataset(None, directory, size=64, shapes=5, workers=1)
    return directory


@pytest.fixture
def dataset_copy(clean_dataset, copy_directories):
    return copy_directories(clean_dataset)


@pytest.fixture
def view_set_directory(clean_dataset, tmp_path):
    return shutil.copytree(clean_dataset / OBJECT_NAME, tmp_path / OBJECT_NAME)


def edit_image(path, transform):
    Image.fromarray(transform(np.array(Image.open(path).convert("RGBA")))).save(path, lossless=True)


def rotate_normal_files(paths, matrices):
    for path, matrix in zip(paths, np.broadcast_to(matrices, (6, 3, 3)), strict=True):
        edit_image(
            path, lambda rgba, matrix=matrix: np.dstack([rotate_normal_map(rgba[..., :3], matrix), rgba[..., 3]])
        )


def swap_view_files(directory, pattern, a, b, domains):
    for domain in domains:
        first, second = (directory / pattern.format(domain, view) for view in (a, b))
        contents = first.read_bytes()
        first.write_bytes(second.read_bytes())
        second.write_bytes(contents)


def get_single_error(directory):
    (diagnostic,) = check_dataset(directory).errors
    return f"{diagnostic.kind}: {diagnostic.message}"


def get_diagnostic_kinds(directory, **settings):
    return {diagnostic.kind for diagnostic in check_dataset(directory, **settings).diagnostics}


@pytest.mark.parametrize(
    ("rig", "image_size", "shape_count"), [("level", 64, 8), ("aligned", 64, 24), ("aligned", 200, 5)]
)
def test_generated_shapes_have_no_diagnostics(tmp_path, rig, image_size, shape_count):
    render_dataset(None, tmp_path, size=image_size, rig=rig, shapes=shape_count, seed=image_size, workers=1)
    report = check_dataset(tmp_path)
    assert (report.diagnostics, report.object_count, report.inspected_count) == ([], shape_count, shape_count)


@pytest.mark.parametrize("rig", ["level", "aligned"])
def test_symmetric_hollow_flat_and_thin_objects_have_no_diagnostics(tmp_path, rig):
    creation, t = trimesh.creation, np.linspace(-1, 1, 12)
    meshes = {
        "ball": creation.icosphere(2),
        "cube": creation.box(),
        "cone": creation.cone(1, 0.6),
        "spool": creation.revolve(np.c_[0.2 + t**2, t]),
        "bowl": creation.revolve(np.c_[np.cos(0.78 * (t - 1)), np.sin(0.78 * (t - 1))]),
        "card": trimesh.Trimesh([(0, 0, 0), (1, 0, 0), (0, 0, 1)], [(0, 1, 2)]),
        "wire": creation.cylinder(0.004, 1),
    }
    for name, mesh in meshes.items():
        mesh.export(tmp_path / f"{name}.ply")
    render_dataset(tmp_path, tmp_path / "data", size=64, up="z", rig=rig, turns=1, workers=1)
    assert check_dataset(tmp_path / "data").diagnostics == []


def test_a_real_scan_at_full_size_has_no_errors(shared, tmp_path):
    render_dataset(shared / "gso/objects/Diamond_Visions_Scissors_Red.glb", tmp_path)
    assert get_diagnostic_kinds(tmp_path) == {"few objects"}


def test_other_layouts_have_no_diagnostics(tmp_path):
    write_era3d(tmp_path / "e", create_scene(0), image_size=96)
    for index in range(1, 5):
        write_wonder3d(tmp_path / f"w{index}", create_scene(index), image_size=96, quality=90)
    report = check_dataset(tmp_path)
    assert (report.diagnostics, report.layout_counts) == ([], {"Era3D": 1, "Acc3D or Wonder3D": 4})
    (tmp_path / "e/camera/060.npy").write_text("invalid")
    assert get_diagnostic_kinds(tmp_path) == {"unknown pose"}


@pytest.mark.parametrize(
    ("matrices", "expected_message"),
    [
        (ROTATIONS, "normal frame: .* in each view's own frame, not in the front"),
        (Z_UP_TO_Y_UP.T, "normal frame: .* in a Z-up world frame, not"),
        (np.diag([1, -1, -1]) @ ROTATIONS, "normal frame: .* own frame, with Y and Z flipped"),
        (np.diag([-1, 1, 1]), "flipped normal axis: .* have X flipped"),
        (np.diag([1, -1, 1]), "flipped normal axis: .* have Y flipped"),
        (np.diag([1, 1, -1]), "flipped normal axis: .* have Z flipped"),
        (np.eye(3)[::-1], "flipped normal axis: .* red and blue exchanged"),
        ([np.eye(3)] * 5 + [-np.eye(3)], "normal frame: .*normals_front_left_masked.png: 100% of"),
    ],
)
def test_error_identifies_normal_convention(view_set_directory, matrices, expected_message):
    rotate_normal_files([view_set_directory / name for name in NORMAL_FILES], matrices)
    assert re.match(expected_message, get_single_error(view_set_directory))


@pytest.mark.parametrize("create_mesh", [trimesh.creation.box, trimesh.creation.icosphere, trimesh.creation.capsule])
@pytest.mark.parametrize(
    ("matrices", "expected_message"), [(ROTATIONS, "each view's own"), (Z_UP_TO_Y_UP.T, "a Z-up world")]
)
def test_wrong_frame_is_detected_on_symmetric_mesh(tmp_path, create_mesh, matrices, expected_message):
    create_mesh().export(tmp_path / "a.ply")
    (directory,) = render_dataset(tmp_path / "a.ply", tmp_path / "data", size=64, rig="aligned", up="z")
    rotate_normal_files([directory / name for name in NORMAL_FILES], matrices)
    assert f"the normals are in {expected_message}" in get_single_error(directory)


@pytest.mark.parametrize(
    ("matrices", "expected_message"),
    [
        (ROTATIONS.transpose(0, 2, 1), "in the front camera's frame, not in each view's own"),
        (np.diag([-1, 1, 1]), "have X flipped"),
        (np.diag([-1, -1, 1]), "have X and Y flipped"),
    ],
)
def test_wonder3d_normals_must_be_in_camera_frames(tmp_path, matrices, expected_message):
    directory = write_wonder3d(tmp_path / "a", create_scene(3))
    rotate_normal_files([directory / f"normals_000_{view}.webp" for view in VIEW_AZIMUTHS], matrices)
    assert expected_message in get_single_error(directory)


def test_era3d_normals_must_be_in_world_frame(tmp_path):
    directory = write_era3d(tmp_path / "a", create_scene(3))
    for path in (directory / "normal").glob("*[05].png"):
        edit_image(path, lambda rgba: rotate_normal_map(rgba[..., :3], Z_UP_TO_Y_UP))
    assert "in the front camera's frame, not in a Z-up world" in get_single_error(directory)


@pytest.mark.parametrize(("a", "b"), [("left", "right"), ("front", "back"), ("front_left", "front_right")])
def test_error_names_swapped_views(view_set_directory, a, b):
    swap_view_files(view_set_directory, "{}_{}_masked.png", a, b, ("normals", "color"))
    error = get_single_error(view_set_directory)
    assert error.startswith("view order") and f"{a} shows {b}" in error and f"{b} shows {a}" in error


def test_swapped_color_views_are_detected(view_set_directory):
    swap_view_files(view_set_directory, "{}_{}_masked.png", "front_right", "right", ("color",))
    assert "color_front_right_masked.png has the silhouette of the right" in get_single_error(view_set_directory)


def test_clockwise_cameras_are_detected_with_camera_frame_normals(tmp_path):
    directory = write_wonder3d(tmp_path / "a", create_scene(3))
    for prefix in ("", "front_"):
        swap_view_files(directory, "{}_000_{}.webp", f"{prefix}left", f"{prefix}right", ("normals", "rgb"))
    assert get_single_error(directory).startswith("view order")


def test_perspective_views_are_detected(view_set_directory):
    renders = [create_scene(3).render_view(camera, 64, focal_length=50) for camera in ROTATIONS]
    normals = np.stack([buffers.to_rgba((buffers.normals + 1) / 2) for buffers in renders])
    inputs = [{"file": COLOR_FILES[0], "elevation": 0, "focal_length": None}]
    Views(normals, np.stack([buffers.to_rgba(buffers.colors) for buffers in renders])).save(
        view_set_directory, inputs=inputs
    )
    assert get_single_error(view_set_directory).startswith("perspective")


def apply_gamma(rgba, power):
    return np.dstack([(rgba[..., :3] / 255) ** power * 255, rgba[..., 3]]).astype(np.uint8)


@pytest.mark.parametrize(
    ("name", "transform", "kind", "cause"),
    [
        (NORMAL_FILES[2], lambda rgba: apply_gamma(rgba, 1 / 2.2), "normal encoding", "gamma-encoded"),
        (NORMAL_FILES[2], lambda rgba: apply_gamma(rgba, 2.2), "normal encoding", "gamma-decoded"),
        (NORMAL_FILES[2], lambda rgba: apply_gamma(rgba, 0), "normal encoding", "unit normals"),
        (NORMAL_FILES[3], lambda rgba: rgba[..., :3], "missing mask", "white background"),
        (COLOR_FILES[3], lambda rgba: rgba[::2, ::2], "mixed sizes", "32x32, not 64x64"),
        (COLOR_FILES[3], lambda rgba: rgba[:60], "mixed sizes", "64x60"),
        (COLOR_FILES[1], np.zeros_like, "blank render", "no object"),
        (COLOR_FILES[1], lambda rgba: np.full_like(rgba, 255), "blank render", "uniformly white"),
        ("input-2.png", np.zeros_like, "blank render", "no object"),
        (COLOR_FILES[4], lambda rgba: np.roll(rgba, 4, axis=0), "mask mismatch", "different masks"),
        ("input.png", lambda rgba: np.roll(rgba, 4, axis=0), "mask mismatch", "should align with"),
    ],
)
def test_error_names_invalid_image(view_set_directory, name, transform, kind, cause):
    edit_image(view_set_directory / name, transform)
    error = get_single_error(view_set_directory)
    assert error.startswith(f"{kind}: {view_set_directory / name}") and cause in error


@pytest.mark.parametrize("views", [[1], [2, 4], range(6)])
def test_blank_view_of_solid_object_is_error(view_set_directory, views):
    for view in views:
        edit_image(view_set_directory / NORMAL_FILES[view], np.zeros_like)
        edit_image(view_set_directory / COLOR_FILES[view], np.zeros_like)
    assert get_single_error(view_set_directory).startswith("blank render")


@pytest.mark.parametrize("name", [NORMAL_FILES[0], COLOR_FILES[5], "input-3.png", "cameras.json"])
def test_error_names_missing_or_corrupt_file(view_set_directory, name):
    (view_set_directory / name).write_bytes((view_set_directory / name).read_bytes()[:200])
    assert get_single_error(view_set_directory).startswith(f"corrupt file: {view_set_directory / name}")
    (view_set_directory / name).unlink()
    assert get_single_error(view_set_directory) == f"missing file: {view_set_directory} has no {name}"


def test_diagnostics_across_view_sets(dataset_copy):
    shutil.copytree(dataset_copy / OBJECT_NAME, dataset_copy / "copy")
    for path in (dataset_copy / "copy").glob("*.png"):
        Image.open(path).resize((48, 48)).save(path)
    edit_image(dataset_copy / OBJECT_NAME / COLOR_FILES[0], lambda rgba: rgba * (rgba[..., 3:] > 0))
    report = check_dataset(dataset_copy)
    assert [diagnostic.kind for diagnostic in report.diagnostics] == [
        "duplicate",
        "mixed backgrounds",
        "mixed sizes across sets",
    ]
    assert (
        report.diagnostics[0].message == f"{dataset_copy / OBJECT_NAME} is a near-duplicate of {dataset_copy / 'copy'}"
    )


def test_stray_files_and_stale_latents_are_warnings(dataset_copy):
    (dataset_copy / "empty").mkdir()
    for name in ("notes.txt", f"{OBJECT_NAME}/.DS_Store", f"{OBJECT_NAME}/latents.pt"):
        (dataset_copy / name).touch()
    os.utime(dataset_copy / OBJECT_NAME / "latents.pt", (0, 0))
    report = check_dataset(dataset_copy)
    assert [diagnostic.kind for diagnostic in report.warnings] == ["stale latent cache", *3 * ["stray file"]]
    assert not report.errors


def test_low_object_count_is_reported(clean_dataset, view_set_directory, tmp_path):
    (tmp_path / "none").mkdir()
    assert get_diagnostic_kinds(tmp_path / "none") == {"no data"}
    assert get_diagnostic_kinds(view_set_directory) == get_diagnostic_kinds(clean_dataset, batch=6) == {"few objects"}
    assert not get_diagnostic_kinds(clean_dataset, batch=5)


def test_leakage_is_detected_by_name_and_by_signature(clean_dataset, view_set_directory, tmp_path):
    (tmp_path / "meshes").mkdir()
    (tmp_path / f"meshes/{OBJECT_NAME}.glb").touch()
    (tmp_path / "list.txt").write_text(f"other\n{OBJECT_NAME.upper()}.glb # held out\n")
    (tmp_path / "list.json").write_text(f'["{OBJECT_NAME}"]')
    renamed = shutil.copytree(view_set_directory, tmp_path / "renamed")
    for test_source in (
        view_set_directory,
        renamed,
        tmp_path / "meshes",
        tmp_path / "list.txt",
        tmp_path / "list.json",
    ):
        (diagnostic,) = check_dataset(clean_dataset, test=test_source).diagnostics
        assert diagnostic.kind == "test object in training set" and diagnostic.message.startswith(
            str(clean_dataset / OBJECT_NAME)
        )
    for validation, expected_message in (
        (view_set_directory, f"{OBJECT_NAME} is in both"),
        (renamed, "is a near-duplicate of"),
    ):
        with pytest.raises(Acc3DError, match=expected_message):
            check_before_training(find_examples(clean_dataset, ALIGNED_RIG), find_examples(validation, ALIGNED_RIG))


def test_preflight_check_warns_and_can_be_disabled(dataset_copy, caplog):
    check_before_training(find_examples(dataset_copy), image_size=64)
    assert not caplog.text
    check_before_training(find_examples(dataset_copy), image_size=512)
    assert "is 64 px, and the model 512 px" in caplog.text
    rotate_normal_files([dataset_copy / OBJECT_NAME / name for name in NORMAL_FILES], ROTATIONS)
    with pytest.raises(Acc3DError, match=f"{OBJECT_NAME}: the normals are in each view's own frame"):
        check_before_training(find_examples(dataset_copy))
    check_before_training(find_examples(dataset_copy), read_images=False)


def test_sampled_check_reports_every_missing_file(dataset_copy):
    (dataset_copy / OBJECT_NAME / COLOR_FILES[0]).unlink()
    report = check_dataset(dataset_copy, sample=2)
    assert (report.view_set_count, report.inspected_count, [diagnostic.kind for diagnostic in report.diagnostics]) == (
        5,
        2,
        ["missing file"],
    )


def test_command_fails_on_errors_and_modifies_no_files(dataset_copy, capsys):
    assert main(["check", str(dataset_copy)]) == 0
    assert "No problems" in capsys.readouterr().out
    (dataset_copy / "notes.txt").touch()
    assert (main(["check", str(dataset_copy)]), main(["check", str(dataset_copy), "--strict"])) == (0, 1)
    rotate_normal_files([dataset_copy / OBJECT_NAME / name for name in NORMAL_FILES], ROTATIONS)
    initial_mtimes = {path: path.stat().st_mtime_ns for path in dataset_copy.rglob("*")}
    assert main(["check", str(dataset_copy)]) == 1
    captured = capsys.readouterr()
    assert (
        f"{dataset_copy / OBJECT_NAME}: the normals are in each view's own frame" in captured.out
        and "normal frame" in captured.err
    )
    assert initial_mtimes == {path: path.stat().st_mtime_ns for path in dataset_copy.rglob("*")}
    assert main(["check", str(dataset_copy / "missing")]) == main(["check", str(dataset_copy), "--sample", "0"]) == 1


@pytest.mark.parametrize("index", [689, 786])
def test_slightly_bent_cylinder_has_no_flipped_axis(index, tmp_path):
    render_dataset(None, tmp_path, size=64, rig="aligned", shapes=index + 1, shard=(index, index + 1), workers=1)
    assert not check_dataset(tmp_path).errors
