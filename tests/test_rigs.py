import json
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest
import trimesh
from layouts import create_scene
from PIL import Image

from acc3d.cameras import rotate_normal_map
from acc3d.cli import main
from acc3d.data.discovery import find_examples
from acc3d.data_validation.api import check_dataset
from acc3d.errors import Acc3DError
from acc3d.reconstruct.api import mesh_views
from acc3d.reconstruct.surface import can_reconstruct
from acc3d.render.dataset import render_dataset
from acc3d.render.loading import load_mesh
from acc3d.render.raycast import Scene
from acc3d.render.rigs import pose_scene, render_view_set, render_views
from acc3d.rigs.base import Camera, Rig
from acc3d.rigs.camera_file import describe_rig
from acc3d.rigs.era3d import ALIGNED_RIG, ERA3D_RIG, WONDER3D_RIG
from acc3d.rigs.registry import get_rig, list_rigs
from acc3d.rigs.zero123plus import ZERO123PLUS_RIG, ZERO123PLUS_WHITE_RIG
from acc3d.views import Views

CUBE_ANGLES = {"front": (0, 0), "right": (90, 0), "back": (180, 0), "top": (0, 90), "bottom": (0, -90)}
CUBE_RIG = Rig("cube", tuple(Camera(name, *angles) for name, angles in CUBE_ANGLES.items()))


def sample_rig(seed, frame="level"):
    rng = np.random.default_rng(seed)
    cameras = []
    for index in range(rng.integers(1, 6)):
        azimuth, elevation = (0, 0) if frame == "input" and not index else rng.uniform((-360, -90), (360, 90))
        field_of_view = rng.uniform(10, 60) if rng.random() < 0.7 else None
        cameras.append(Camera(f"view {index}", azimuth, elevation, field_of_view, rng.uniform(1.2, 2)))
    normalization = ("diagonal", "sphere", "cube")[seed % 3]
    return Rig("random", tuple(cameras), frame, normalization, tuple(np.sort(rng.uniform(-60, 60, 2))), 0.6)


def load_scene(mesh, directory):
    mesh.export(directory / "mesh.ply")
    return Scene.from_mesh(load_mesh(directory / "mesh.ply"))


def write_rig_file(directory, content):
    (directory / "cameras.json").write_text(content if isinstance(content, str) else json.dumps(content))
    return directory / "cameras.json"


def delete_normal_maps(directory):
    for path in directory.rglob("normals_*"):
        path.unlink()


@pytest.fixture(scope="module")
def grid_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("grid")
    render_dataset(None, directory, rig="zero123plus", size=48, shapes=5, workers=1)
    return directory


@pytest.fixture(scope="module")
def era3d_set(tmp_path_factory):
    return render_dataset(None, tmp_path_factory.mktemp("era3d"), size=48, shapes=1, seed=1, workers=1)[0]


def test_registered_rigs_are_found_by_name():
    assert {"aligned", "era3d", "wonder3d", "zero123plus", "zero123plus-white"} <= set(list_rigs())
    assert get_rig("level") is get_rig("era3d") is ERA3D_RIG
    with pytest.raises(Acc3DError, match=r"rig must be aligned, .*era3d, .* not 'era'"):
        get_rig("era")


@pytest.mark.parametrize("rig", [*list_rigs(), *map(sample_rig, range(6)), sample_rig(0, "input")])
def test_rig_round_trips_through_camera_file(rig, tmp_path):
    rig = get_rig(rig)
    record = describe_rig(rig, 64)
    assert record["version"] == (1 if rig.name in ("era3d", "aligned") else 2)
    assert get_rig(write_rig_file(tmp_path, record)) == get_rig(tmp_path) == rig


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_hand_written_file_needs_only_names_and_angles(tmp_path, encoding):
    views = [{"name": "front", "azimuth": 0}, {"name": "größe", "azimuth": -30, "elevation": 90}]
    for content in (views, {"views": views}, {"cameras": views}):
        (tmp_path / "rig.json").write_text(json.dumps(content, ensure_ascii=False), encoding)
        assert get_rig(str(tmp_path / "rig.json")) == Rig("custom", (Camera("front", 0), Camera("größe", -30, 90)))


def test_top_level_lens_is_default_and_distance_sets_width(tmp_path):
    content = {"fov": 90, "distance": 2, "views": [{"azimuth": 0}, {"azimuth": 90, "field_of_view": None}]}
    pinhole, orthographic = get_rig(write_rig_file(tmp_path, content)).cameras
    assert (pinhole.name, pinhole.width, pinhole.distance) == ("0", pytest.approx(4), pytest.approx(2))
    assert orthographic == Camera("1", 90)


def test_edited_copy_of_version_1_file_defines_its_own_cameras(tmp_path):
    record = describe_rig(ALIGNED_RIG, 64)
    record["views"][1]["azimuth"] = 30
    with pytest.raises(Acc3DError, match="world_to_camera of camera 'front_right' contradicts its angles"):
        get_rig(write_rig_file(tmp_path, record))
    del record["views"][1]["world_to_camera"]
    rig = get_rig(write_rig_file(tmp_path, record))
    assert (rig.name, rig.is_aligned, rig.cameras[1].azimuth) == ("custom", True, 30)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{", "not valid JSON"),
        ({}, "`views` must be a list"),
        ([], "`views` must be a list"),
        ({"version": 3}, "upgrade acc3d"),
        ([{"name": "a"}], "'a' has no azimuth"),
        ([{"azimuth": "left"}], "azimuth of camera '0' must be a number"),
        ('[{"azimuth": NaN}]', "must be a number, not nan"),
        ([{"azimuth": 0, "elevation": 91}], "from -90 to 90"),
        ([{"azimuth": 0, "elevaton": 9}], "did you mean 'elevation'"),
        ([{"azimuth": 0, "fov": 0.52}], "in degrees"),
        ([{"azimuth": 0, "fov": 120}], "within the object's radius"),
        ([{"azimuth": 0, "projection": "pinhole"}], "requires a field_of_view"),
        ([{"azimuth": 0, "fov": 30, "width": 1, "distance": 4}], "implies width 2.144"),
        *[([{"name": name, "azimuth": 0}], "not safe") for name in ("../a", "a\\b", "", "a*", "a\n", 99 * "a", None)],
        ([{"name": "a", "azimuth": 0}, {"name": "A", "azimuth": 9}], "two cameras are named"),
        ({"views": [{"azimuth": 9}], "frame": "input"}, "must have azimuth and elevation 0"),
        ({"views": [{"azimuth": 0}], "normalisation": "cube"}, "did you mean 'normalization'"),
        ({"views": [{"azimuth": 0}], "input_elevations": [9, 0]}, "maximum of input_elevations"),
        ({"views": [{"azimuth": 0}], "grid_shape": [3, 2]}, "grid_shape"),
    ],
)
def test_invalid_rig_file_is_reported_before_rendering(tmp_path, capsys, content, cause):
    path = write_rig_file(tmp_path, content)
    assert main(["render", "--shapes", "1", "--rig", str(path), "--out", str(tmp_path / "data")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and not (tmp_path / "data").exists()


def test_any_json_value_gives_a_rig_or_a_short_error(tmp_path):
    rng, values = np.random.default_rng(0), [None, True, -1, 10**400, 1e308, "", "x", [], [[]], [1, 2], {}, {"a": 1}]
    error_count = 0
    for _ in range(300):
        record = describe_rig(ZERO123PLUS_RIG, 64)
        target = record if rng.random() < 0.5 else record["views"][0]
        target[str(rng.choice([*target, "distance", "projection"]))] = values[rng.integers(len(values))]
        try:
            hash(get_rig(write_rig_file(tmp_path, record)))
        except Acc3DError as error:
            error_count += 1
            assert str(error).startswith(str(tmp_path))
    assert 150 < error_count < 300


def test_reference_is_imported_from_the_command_line_but_never_from_data(tmp_path, monkeypatch):
    source = "from acc3d.rigs.base import Camera, Rig\nRIG = Rig('user_rig:RIG', [Camera('only', 10, 20, 30)])\n"
    (tmp_path / "user_rig.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    assert main("render --shapes 2 --size 16 --workers 2 --rig user_rig:RIG --out data".split()) == 0  # noqa: SIM905
    del sys.modules["user_rig"]
    directory = find_examples(tmp_path / "data")[0].directory
    assert Views.load(directory).rig == get_rig(directory) == Rig("user_rig:RIG", (Camera("only", 10, 20, 30),))
    assert not check_dataset(tmp_path / "data").errors
    assert "user_rig" not in sys.modules


@pytest.mark.parametrize("seed", range(6))
def test_rendered_marker_is_at_its_projection(seed, tmp_path):
    rig, center = sample_rig(seed), np.random.default_rng(seed).uniform(-0.25, 0.25, 3)
    views = render_views(load_scene(trimesh.creation.icosphere(2, 0.05).apply_translation(center), tmp_path), rig, 96)
    for camera, alpha in zip(rig.cameras, views.colors[..., 3], strict=True):
        centroid = (np.indices(alpha.shape) * alpha).sum((1, 2)) / alpha.sum()
        np.testing.assert_allclose(centroid, camera.project_points(center, 96), atol=0.15)


def test_zero123plus_views_match_closed_form_sphere_and_box(tmp_path):
    sphere = pose_scene(load_scene(trimesh.creation.icosphere(3, 7), tmp_path), "zero123plus", np.eye(3))
    alpha = render_views(sphere.apply_transform(np.eye(3) / 2), "zero123plus", 64).colors[..., 3] / 255
    apparent_radius = 0.25 / np.sqrt(1 - (0.25 / 1.866) ** 2)
    np.testing.assert_allclose(alpha.mean((1, 2)), np.pi * apparent_radius**2, rtol=0.01)
    box = pose_scene(load_scene(trimesh.creation.box(), tmp_path), "zero123plus", np.eye(3))
    normals = render_views(box, "zero123plus", 64).normals[..., :3]
    np.testing.assert_allclose(normals[[1, 4], 32, 32], [(255, 128, 128), (0, 128, 128)], atol=1)
    np.testing.assert_allclose(normals[4, 12, 32], (128, 255, 128), atol=1)  # the top, from an elevation of 20


@pytest.mark.parametrize("seed", range(6))
def test_level_rig_sets_normalization_and_input_cameras(seed):
    rig = sample_rig(seed)
    scene = pose_scene(create_scene(seed).apply_transform(np.eye(3) * 9, (1, 2, 3)), rig, np.eye(3))
    extents, radius = np.ptp(scene.points, axis=1), np.linalg.norm(scene.points, axis=0).max()
    measures = {"diagonal": np.linalg.norm(extents), "sphere": 2 * radius, "cube": extents.max()}
    assert measures[rig.normalization] == pytest.approx(1)
    for input_image in render_view_set(scene, rig, 32, np.random.default_rng(seed))[1]:
        assert rig.input_elevations[0] - 0.01 <= input_image.elevation <= rig.input_elevations[1] + 0.01
        focal_length = input_image.focal_length
        field_of_view = focal_length and np.degrees(2 * np.arctan(16 / focal_length))
        pixels = Camera("input", 0, input_image.elevation, field_of_view, input_image.width).project_points(
            scene.points.T, 32
        )
        covered_pixels = np.argwhere(input_image.image[..., 3])
        assert pixels.min() > -0.5 and pixels.max() < 31.5
        np.testing.assert_allclose(np.ptp(covered_pixels, axis=0), np.ptp(pixels, axis=0), atol=2)


def test_aligned_rig_centers_and_fills_first_view_and_clips_none():
    is_filled = []
    for seed in range(12):
        rig = sample_rig(seed, "input")
        points = pose_scene(create_scene(seed % 3), rig, np.eye(3)).points.T
        projections = np.stack([camera.project_points(points, 1) for camera in rig.cameras])
        np.testing.assert_allclose(projections[0].min(0), -projections[0].max(0), atol=1e-3)
        side_length, half_extent = np.ptp(projections[0], axis=0).max(), np.abs(projections).max()
        is_filled.append(side_length == pytest.approx(0.6, abs=1e-3))
        assert half_extent < 0.4951 and (is_filled[-1] or (side_length < 0.6 and half_extent > 0.49))
    assert any(is_filled) and not all(is_filled)


@pytest.mark.parametrize("rig", [ZERO123PLUS_WHITE_RIG, CUBE_RIG, WONDER3D_RIG, sample_rig(1), sample_rig(2, "input")])
def test_check_has_no_false_alarms_with_or_without_normals(rig, tmp_path):
    trimesh.creation.box().export(tmp_path / "box.ply")
    render_dataset(tmp_path / "box.ply", tmp_path / "data", rig=rig, size=32, shapes=4, workers=1)
    assert check_dataset(tmp_path / "data").diagnostics == []
    delete_normal_maps(tmp_path)
    assert check_dataset(tmp_path / "data").diagnostics == []
    assert {example.rig for example in find_examples(tmp_path / "data", rig)} == {rig}


def test_view_that_the_object_fills_loads_unchanged(tmp_path):
    scene = pose_scene(load_scene(trimesh.creation.box(), tmp_path), ZERO123PLUS_WHITE_RIG, np.eye(3))
    views = render_views(scene, ZERO123PLUS_WHITE_RIG, 16)
    assert views.colors[..., 3].mean() > 240
    views.save(tmp_path / "views")
    np.testing.assert_array_equal(Views.load(tmp_path / "views").images, views.images)


@pytest.mark.parametrize(
    ("matrices", "cause"),
    [(ZERO123PLUS_RIG.rotations, "each view's own frame"), (6 * [np.diag([1, -1, 1])], "Y flipped")],
)
def test_check_identifies_normal_convention_of_pinhole_views(grid_dataset, copy_directories, matrices, cause):
    directory = copy_directories(grid_dataset / "shape-0-00003")
    for index, matrix in enumerate(matrices):
        rgba = np.array(Image.open(path := directory / f"normals_{index}_masked.png"))
        rgba[..., :3] = rotate_normal_map(rgba[..., :3], matrix)
        Image.fromarray(rgba).save(path)
    (error,) = check_dataset(directory).errors
    assert cause in error.message


def test_check_finds_color_views_that_contradict_their_cameras(tmp_path):
    trimesh.creation.box((4, 2, 1)).export(tmp_path / "box.ply")
    (directory,) = render_dataset(tmp_path / "box.ply", tmp_path / "data", rig=CUBE_RIG, size=48)
    delete_normal_maps(directory)
    right_path, top_path = (directory / f"color_{name}_masked.png" for name in ("right", "top"))
    right_view, top_view = (np.array(Image.open(path)) for path in (right_path, top_path))
    for images, kind in (
        ((top_view, right_view), "view order"),
        ((np.roll(right_view, 10, axis=0), top_view), "camera mismatch"),
        ((right_view * np.uint8([1, 1, 1, 0]), top_view), "blank view"),
    ):
        for path, image in zip((right_path, top_path), images, strict=True):
            Image.fromarray(image).save(path)
        assert {diagnostic.kind for diagnostic in check_dataset(directory).diagnostics} == {kind, "few objects"}


def test_loader_reads_requested_modalities_on_background(grid_dataset, copy_directories):
    root = copy_directories(grid_dataset)
    example = find_examples(root, ZERO123PLUS_RIG)[0]
    rgba, images = Views.load(example.directory).images, example.read_views(48, background=127)
    assert (images[rgba[..., 3] == 0] == 127).all()
    np.testing.assert_array_equal(images[rgba[..., 3] == 255], rgba[rgba[..., 3] == 255][:, :3])
    delete_normal_maps(example.directory)
    np.testing.assert_array_equal(find_examples(root, ZERO123PLUS_RIG)[0].read_views(48, ("color",), 127), images[6:])
    assert [diagnostic.kind for diagnostic in check_dataset(root).diagnostics] == ["mixed modalities"]
    with pytest.raises(Acc3DError, match="has no normal images"):
        find_examples(root, ZERO123PLUS_RIG, ("normal", "color"))


def test_data_of_other_cameras_is_refused_with_render_command(grid_dataset, era3d_set):
    for root, rig in ((grid_dataset, ERA3D_RIG), (grid_dataset, ZERO123PLUS_WHITE_RIG), (era3d_set, ZERO123PLUS_RIG)):
        with pytest.raises(Acc3DError, match=f"`acc3d render MESHES --rig {rig.name} --out DATA`"):
            find_examples(root, rig)
    assert [example.input_file for example in find_examples(era3d_set, WONDER3D_RIG)] == ["input.png"]


def test_mixed_rigs_are_refused(grid_dataset, era3d_set, copy_directories):
    root = copy_directories(grid_dataset)
    shutil.copytree(era3d_set, root / "z")
    (error,) = check_dataset(root).errors
    assert error.kind == "mixed rigs" and "(rig era3d) has other cameras" in error.message
    with pytest.raises(Acc3DError, match="has other cameras"):
        find_examples(root)


def test_rerun_keeps_sets_of_same_rig_and_refuses_an_edited_rig(tmp_path):
    path = write_rig_file(tmp_path, [{"name": "a", "azimuth": 10}])  # in the data directory
    (directory,) = render_dataset(None, tmp_path, rig=path, size=16, shapes=1)
    modified_time = (directory / "input.png").stat().st_mtime_ns
    render_dataset(None, tmp_path, rig=replace(get_rig(path), name="renamed"), size=16, shapes=1)
    assert (directory / "input.png").stat().st_mtime_ns == modified_time
    assert len(find_examples(tmp_path)) == 5 and not check_dataset(tmp_path).errors
    with pytest.raises(Acc3DError, match="rendered with rig custom, not another definition of it"):
        render_dataset(None, tmp_path, rig=write_rig_file(tmp_path, [{"name": "a", "azimuth": 20}]), size=16, shapes=1)


def test_meshing_requires_two_cameras(grid_dataset, era3d_set, tmp_path):
    views = Views.load(era3d_set)
    assert can_reconstruct(replace(views, normals=None)) and can_reconstruct(Views.load(grid_dataset / "shape-0-00000"))
    single_view = Views(None, views.colors[:1], rig=replace(views.rig, cameras=views.rig.cameras[:1]))
    assert not can_reconstruct(single_view)
    with pytest.raises(Acc3DError, match="meshing requires 2 to 64 cameras, and the rig era3d has 1"):
        mesh_views(single_view, tmp_path / "a.glb")
