"""Tests of the printer options. The written files are measured with trimesh."""

import numpy as np
import pytest
import trimesh
from asset_helpers import convert_trimesh, load_welded_mesh, run_mesh_command
from manifold3d import Manifold
from test_mesh import read_3mf

from acc3d.reconstruct.booleans import unite_solids
from acc3d.reconstruct.walls import measure_walls

SPHERE = convert_trimesh(trimesh.creation.icosphere(3, 0.25))


def measure_chords(mesh, sample_count=20_000):
    """Return random surface points of `mesh`, and the distances to the opposite surface along the inward normals."""
    points, faces = trimesh.sample.sample_surface(mesh, sample_count, seed=1)
    normals = mesh.face_normals[faces]
    hits, indices, _ = mesh.ray.intersects_location(points - 1e-3 * normals, -normals, multiple_hits=False)
    return points[indices], np.linalg.norm(hits - points[indices], axis=1)


def test_thin_fin_and_rod_are_thickened_and_the_rest_is_unchanged(tmp_path):
    fin = Manifold.cube((0.15, 0.1, 0.004), True).translate((0.275, 0, 0))  # 0.4 mm thick at 80 mm
    rod = Manifold.cylinder(0.25, 0.003, quality=12).rotate((0, -90, 0)).translate((-0.2, 0, 0))  # 0.6 mm
    arguments = "--size-mm 80 --flat-base --min-wall-thickness 1 --faces 3000"
    report = run_mesh_command(unite_solids(SPHERE, [fin, rod], None), tmp_path / "a.stl", arguments)
    mesh = load_welded_mesh(tmp_path / "a.stl")
    assert (mesh.is_volume, mesh.body_count, report["body_count"]) == (True, 1, 1)
    assert len(mesh.faces) <= 3000
    assert mesh.extents.max() == pytest.approx(80, abs=1e-4)
    points, chords = measure_chords(mesh)
    assert chords.min() >= 1
    assert 1 <= report["thinnest_wall_mm"] < 1.15
    for is_in_part in (points[:, 0] < 18, points[:, 0] > 72):
        assert 1 < np.median(chords[is_in_part]) < 1.25
    assert mesh.extents[1] == pytest.approx(50, rel=0.02)  # the sphere's diameter
    is_base = (mesh.triangles[..., 2] == 0).all(axis=1)
    assert report["base_area_mm2"] == pytest.approx(mesh.area_faces[is_base].sum(), rel=0.01)
    assert report["base_area_mm2"] > 150
    assert report["volume_mm3"] == pytest.approx(mesh.volume, rel=1e-4)


def test_thick_box_is_not_changed_by_thickening(tmp_path):
    run_mesh_command(convert_trimesh(trimesh.creation.box((1, 0.5, 0.1))), tmp_path / "a.stl", "--min-wall-thickness 9")
    mesh = load_welded_mesh(tmp_path / "a.stl")
    assert (len(mesh.faces), mesh.volume) == (12, pytest.approx(100 * 50 * 10))


def test_flat_base_reaches_all_uneven_legs_and_keeps_their_length(tmp_path):
    legs = [
        Manifold.cube((0.05, 0.4, 0.05)).translate((x, lift, z))
        for x, z, lift in ((0, 0, 0), (0.45, 0, 0.012), (0, 0.45, 0.008), (0.45, 0.45, 0.014))
    ]
    top = convert_trimesh(trimesh.creation.box(bounds=[(0, 0.38, 0), (0.5, 0.45, 0.5)]))
    report = run_mesh_command(unite_solids(top, legs, None), tmp_path / "a.3mf", "--flat-base --size-mm 50 --faces 400")
    mesh = read_3mf(tmp_path / "a.3mf")
    assert mesh.area_faces[(mesh.triangles[..., 2] == 0).all(axis=1)].sum() == pytest.approx(4 * 5 * 5)
    assert 43 < report["size_mm"]["height"] == pytest.approx(mesh.extents[2], rel=1e-5)


def test_flat_base_does_not_cut_through_the_floor_of_a_bowl(tmp_path):
    bowl = (Manifold.sphere(0.4, 48) - Manifold.sphere(0.392, 48)).trim_by_plane((0, -1, 0), 0).to_mesh64()
    mesh = trimesh.Trimesh(bowl.vert_properties, bowl.tri_verts)
    run_mesh_command(convert_trimesh(mesh), tmp_path / "a.stl", "--flat-base")
    assert load_welded_mesh(tmp_path / "a.stl").euler_number == 2


@pytest.mark.parametrize(("suffix", "expected_body_count"), [(".stl", 1), (".ply", 3)])
def test_separate_parts_are_joined_only_for_printing(tmp_path, suffix, expected_body_count):
    parts = [trimesh.creation.icosphere(2, 0.1).apply_translation((x, 0, 0)) for x in (-0.3, 0, 0.25)]
    mesh = convert_trimesh(trimesh.util.concatenate(parts))
    report = run_mesh_command(mesh, tmp_path / f"a{suffix}", "--faces 600")
    mesh = load_welded_mesh(tmp_path / f"a{suffix}")
    assert mesh.is_volume
    assert mesh.body_count == report["body_count"] == expected_body_count


def test_report_of_a_t_shape(tmp_path):
    bar = convert_trimesh(trimesh.creation.box(bounds=[(-0.4, 0.3, -0.1), (0.4, 0.35, 0.1)]))
    mesh = unite_solids(bar, [Manifold.cube((0.2, 0.32, 0.2)).translate((-0.1, 0, -0.1))], None)
    report = run_mesh_command(mesh, tmp_path / "a.stl", "--size-mm 80")
    assert report["size_mm"] == {"width": 80, "height": 35, "depth": 20}
    assert report["volume_mm3"] == pytest.approx(80 * 5 * 20 + 20 * 30 * 20)
    assert report["thinnest_wall_mm"] == pytest.approx(5, rel=1e-4)
    assert report["base_area_mm2"] == pytest.approx(400)
    assert report["overhang_fraction"] == pytest.approx(60 * 20 / (2 * 1600 + 2 * 700 + 2 * 1000), rel=1e-4)


def test_edge_of_a_thick_prism_is_no_thin_wall_but_a_thin_prism_is():
    for radius in (0.3, 0.002):
        prism = convert_trimesh(trimesh.creation.cylinder(radius, 1, sections=3))
        assert 0.5 * radius < measure_walls(prism).thicknesses.min() < 1.5 * radius
