"""The files that `acc3d mesh` writes, as the Khronos validator and the mesh loader read them."""

from unittest.mock import patch

import numpy as np
import pytest
import trimesh
from test_mesh import encode_surface

from acc3d.outputs import write_output_files
from acc3d.reconstruct import api
from acc3d.render.dataset import render_dataset
from acc3d.render.loading import load_mesh
from acc3d.views import Views


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    """Holds `mesh.glb`, `.obj`, `.ply` and `.stl` of one reconstruction, which is symmetric along no axis."""
    directory = tmp_path_factory.mktemp("exports")
    knob = trimesh.creation.box((1, 1, 1)).apply_translation((0.8, 1.2, 0.8))
    (trimesh.creation.box((2, 3, 1)) + knob).export(directory / "source.glb")
    (views_directory,) = render_dataset(directory / "source.glb", directory / "views", size=48, workers=1)

    with patch.object(api, "build_asset", wraps=api.build_asset) as spy:
        api.mesh_views(views_directory, directory / "mesh.glb", faces=500, texture_size=256)
    for suffix in (".obj", ".ply", ".stl"):
        write_output_files(encode_surface(spy.call_args.args[0], directory / f"mesh{suffix}", faces=500))
    return directory


def test_glb_passes_khronos_validator(export_directory, validate_gltf):
    report = validate_gltf(export_directory / "mesh.glb")
    assert (report["issues"]["numErrors"], report["issues"]["numWarnings"]) == (0, 0), report["issues"]["messages"]
    assert report["info"]["totalTriangleCount"] == len(load_mesh(export_directory / "mesh.glb").faces)


def test_validator_reports_wrong_accessor_type(export_directory, validate_gltf, tmp_path):
    (tmp_path / "invalid.glb").write_bytes((export_directory / "mesh.glb").read_bytes().replace(b"VEC3", b"VEC2", 1))
    assert validate_gltf(tmp_path / "invalid.glb")["issues"]["numErrors"] > 0


@pytest.mark.parametrize("up", ["y", "z"])
@pytest.mark.parametrize("suffix", [".stl", ".obj", ".ply"])
def test_export_renders_upright_for_either_up_axis(export_directory, tmp_path, suffix, up):
    masks = []
    for path in (export_directory / f"mesh{suffix}", export_directory / "mesh.glb"):
        (directory,) = render_dataset(path, tmp_path / path.suffix[1:], size=24, up=up, rig="aligned", workers=1)
        masks.append(Views.load(directory).colors[..., 3] / 255)
    assert np.abs(masks[0] - masks[1]).mean() < 0.002


def test_ply_with_acc3d_comment_ignores_up_axis(tmp_path):
    content = trimesh.creation.box((1, 2, 3)).export(file_type="ply")
    (tmp_path / "foreign.ply").write_bytes(content)
    (tmp_path / "own.ply").write_bytes(content.replace(b"1.0\n", b"1.0\ncomment acc3d, +Y up\n", 1))
    assert np.ptp(load_mesh(tmp_path / "foreign.ply", "z").vertices, axis=0).tolist() == [1, 3, 2]
    assert np.ptp(load_mesh(tmp_path / "own.ply", "z").vertices, axis=0).tolist() == [1, 2, 3]
