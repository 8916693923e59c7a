"""Reruns of `acc3d render`: changed references, the overwrite rule, and sets that have no manifest."""

import hashlib
import json
import shutil

import numpy as np
import pytest
import trimesh
from PIL import Image

from acc3d.data.discovery import find_examples
from acc3d.data_validation.api import check_dataset
from acc3d.errors import Acc3DError
from acc3d.outputs import MANIFEST_FILE, find_conflicts
from acc3d.render.dataset import render_dataset
from acc3d.render.references import hash_mesh_with_references
from acc3d.rigs.era3d import ALIGNED_RIG

RED, BLUE = (255, 0, 0), (0, 0, 255)
FRONT_VIEW, BACK_VIEW = "color_front_masked.png", "color_back_masked.png"


@pytest.fixture
def mesh_path(tmp_path):
    """A box whose MTL names a red texture."""
    directory = tmp_path / "meshes"
    (directory / "textures").mkdir(parents=True)
    box = trimesh.creation.box((3, 2, 1))
    lines = ["mtllib box.mtl", "usemtl skin", *("v {} {} {}".format(*vertex) for vertex in box.vertices), "vt 0.5 0.5"]
    lines += ["f {}/1 {}/1 {}/1".format(*face) for face in box.faces + 1]
    (directory / "box.obj").write_text("\n".join(lines) + "\n")
    (directory / "box.mtl").write_text("newmtl skin\nmap_Kd skin.png\n")
    write_texture(directory / "box.obj", RED)
    return directory / "box.obj"


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "data"


def write_texture(mesh_path, color):
    Image.new("RGB", (2, 2), color).save(mesh_path.parent / "textures/skin.png")


def render_sets(mesh_path, output_directory, **settings):
    return render_dataset(mesh_path, output_directory, size=16, workers=1, **settings)


def read_center_color(set_directory):
    return Image.open(set_directory / FRONT_VIEW).getpixel((8, 8))[:3]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def modify_image(path):
    image = Image.open(path).copy()
    image.putpixel((8, 8), (1, 2, 3, 255))
    image.save(path)


def convert_to_version_2(set_directory):
    """Render version 2 wrote no manifest and no `sources`."""
    (set_directory / MANIFEST_FILE).unlink()
    cameras = json.loads((set_directory / "cameras.json").read_text())
    del cameras["render"]["sources"]
    cameras["render"]["version"] = 2
    (set_directory / "cameras.json").write_text(json.dumps(cameras))


@pytest.mark.parametrize("changed_file", ["texture", "mtl"])
def test_changed_reference_renders_every_turn_again(mesh_path, output_directory, changed_file):
    set_directories = render_sets(mesh_path, output_directory, turns=2)
    assert [read_center_color(directory) for directory in set_directories] == 3 * [RED]
    if changed_file == "texture":
        write_texture(mesh_path, BLUE)
    else:
        mesh_path.with_suffix(".mtl").write_text("newmtl skin\nKd 0 0 1\n")
    render_sets(mesh_path, output_directory, turns=1)
    assert [read_center_color(directory) for directory in set_directories] == 3 * [BLUE]
    settings = json.loads((set_directories[0] / "cameras.json").read_text())["render"]
    assert settings["mesh"] == hashlib.sha256(mesh_path.read_bytes()).hexdigest()[:16]
    assert not find_conflicts([output_directory])


def test_changed_gltf_buffer_renders_again(tmp_path, output_directory):
    for name, content in trimesh.exchange.gltf.export_gltf(trimesh.creation.box((3, 2, 1)), merge_buffers=True).items():
        (tmp_path / name).write_bytes(content)
    (set_directory,) = render_sets(tmp_path / "model.gltf", output_directory)
    wide_mask = np.asarray(Image.open(set_directory / FRONT_VIEW))[..., 3]
    for name, content in trimesh.exchange.gltf.export_gltf(trimesh.creation.box((2, 3, 1)), merge_buffers=True).items():
        if name.endswith(".bin"):
            (tmp_path / name).write_bytes(content)
    render_sets(tmp_path / "model.gltf", output_directory)
    tall_mask = np.asarray(Image.open(set_directory / FRONT_VIEW))[..., 3]
    np.testing.assert_array_equal(tall_mask, np.rot90(wide_mask))


def test_hash_covers_references_but_not_location(mesh_path, tmp_path):
    original_digest = hash_mesh_with_references(mesh_path)
    copied_directory = shutil.copytree(mesh_path.parent, tmp_path / "copy")
    (copied_directory / "unrelated.png").touch()
    assert hash_mesh_with_references(copied_directory / "box.obj") == original_digest
    (copied_directory / "textures/skin.png").unlink()
    assert hash_mesh_with_references(copied_directory / "box.obj") != original_digest
    assert hash_mesh_with_references(tmp_path / "absent.obj") is None

    for name, text in (("model.obj", "v 0 0 0\n"), ("scan.ply", "ply\ncomment TextureFile texture.png\nend_header\n")):
        (tmp_path / name).write_text(text)
        digests = set()
        for content in (b"first", b"second"):
            (tmp_path / "texture.png").write_bytes(content)
            digests.add(hash_mesh_with_references(tmp_path / name))
        assert len(digests) == 2


@pytest.mark.parametrize("name", [FRONT_VIEW, "input-3.png", "cameras.json"])
def test_foreign_file_stops_run_before_any_work(mesh_path, output_directory, name):
    (output_directory / "box").mkdir(parents=True)
    (output_directory / "box" / name).write_text("the user's")
    with pytest.raises(Acc3DError, match=f"{name} exists, and acc3d has no record"):
        render_sets(mesh_path, output_directory, shapes=1)
    assert read_files(output_directory) == {output_directory / "box" / name: b"the user's"}


def test_modified_view_is_never_replaced(mesh_path, output_directory):
    (set_directory,) = render_sets(mesh_path, output_directory)
    modify_image(set_directory / FRONT_VIEW)
    back_view = (set_directory / BACK_VIEW).read_bytes()
    (set_directory / BACK_VIEW).unlink()
    render_sets(mesh_path, output_directory)
    assert read_center_color(set_directory) == (1, 2, 3)
    assert (set_directory / BACK_VIEW).read_bytes() == back_view

    write_texture(mesh_path, BLUE)
    expected_files = read_files(output_directory)
    with pytest.raises(Acc3DError, match=f"{FRONT_VIEW} was modified"):
        render_sets(mesh_path, output_directory)
    assert read_files(output_directory) == expected_files


def test_set_without_manifest_resumes_until_it_is_stale(mesh_path, output_directory):
    (set_directory,) = render_sets(mesh_path, output_directory)
    convert_to_version_2(set_directory)
    expected_files = read_files(output_directory)
    render_sets(mesh_path, output_directory)
    assert read_files(output_directory) == expected_files

    (set_directory / BACK_VIEW).unlink()
    render_sets(mesh_path, output_directory, turns=1)
    assert expected_files.items() <= read_files(output_directory).items()
    assert len(find_examples(output_directory, ALIGNED_RIG)) == 2

    write_texture(mesh_path, BLUE)
    expected_files = read_files(output_directory)
    with pytest.raises(Acc3DError, match=r"is stale.*no manifest.*delete or move"):
        render_sets(mesh_path, output_directory, turns=1)
    assert read_files(output_directory) == expected_files


def test_set_of_formerly_misread_gltf_is_reported(shared, output_directory):
    mesh_path = shared / "faults/packed/quantised.glb"
    (set_directory,) = render_sets(mesh_path, output_directory, rig="aligned")
    convert_to_version_2(set_directory)
    modify_image(set_directory / FRONT_VIEW)  # simulates the incorrect texels that version 2 rendered
    with pytest.raises(Acc3DError, match="is stale"):
        render_sets(mesh_path, output_directory, rig="aligned")


def test_manifest_is_not_stray_file(mesh_path, output_directory):
    (set_directory,) = render_sets(mesh_path, output_directory)
    shutil.copy(set_directory / MANIFEST_FILE, output_directory)
    assert "stray file" not in {diagnostic.kind for diagnostic in check_dataset(output_directory).diagnostics}
