import json
import struct

import numpy as np
import pytest
import trimesh
from PIL import Image
from trimesh.visual import TextureVisuals
from trimesh.visual.material import PBRMaterial

from acc3d.cameras import ROTATIONS
from acc3d.errors import Acc3DError
from acc3d.render.loading import load_mesh
from acc3d.render.raycast import Scene
from acc3d.render.rigs import fit_to_level_rig

QUAD = "v -1 -1 0\nv 1 -1 0\nv 1 1 0\nv -1 1 0\nvt 0 0\nvt 1 0\nvt 1 1\nvt 0 1\nusemtl skin\nf 1/1 2/2 3/3 4/4\n"
ORANGE = (200, 100, 50)


def render_file(path, view_index=0, up="y", size=32):
    return fit_to_level_rig(Scene.from_mesh(load_mesh(path, up))).render_view(ROTATIONS[view_index], size)


def render_center_color(path):
    return np.rint(render_file(path).colors[16, 16] * 255)


def export_geometry(geometry, path):
    geometry.export(path)
    return path


@pytest.mark.parametrize("suffix", ["glb", "obj", "ply", "stl", "STL"])
def test_every_format_loads_same_smooth_sphere(tmp_path, suffix):
    buffers = render_file(export_geometry(trimesh.creation.icosphere(2), tmp_path / f"größe 1.{suffix}"))
    np.testing.assert_allclose(buffers.normals[16, 16], np.array([1, -1, 0]) * 3**0.5 / 32 + (0, 0, 1), atol=0.02)
    np.testing.assert_allclose(buffers.colors[16, 16], 0.5, atol=0.01)


@pytest.mark.parametrize(("suffix", "expected"), [("obj", (1, 3, -2)), ("glb", (1, 2, 3))])
def test_z_up_rotates_only_formats_without_up_axis(tmp_path, suffix, expected):
    path = export_geometry(trimesh.creation.box().apply_translation((1, 2, 3)), tmp_path / f"box.{suffix}")
    np.testing.assert_allclose(load_mesh(path, "z").vertices.mean(0), expected, atol=1e-6)


def test_nested_instanced_and_mirrored_nodes_are_transformed(tmp_path):
    scene = trimesh.Scene()
    scene.add_geometry(trimesh.creation.box().apply_translation((2, 0, 0)), node_name="right", geom_name="box")
    scene.graph.update("mirror", matrix=np.diag([-1.0, 1, 1, 1]))
    scene.graph.update("left", "mirror", matrix=trimesh.transformations.translation_matrix((1, 0, 0)), geometry="box")
    path = export_geometry(scene, tmp_path / "nodes.glb")
    assert np.unique(load_mesh(path).vertices[:, 0]).tolist() == [-3.5, -2.5, 1.5, 2.5]
    buffers = render_file(path)
    np.testing.assert_allclose(buffers.normals[buffers.mask] - (0, 0, 1), 0, atol=1e-5)


def test_flipped_degenerate_and_nan_faces_do_not_change_render(tmp_path):
    box = trimesh.creation.box()
    vertices = np.vstack([box.vertices, (np.nan, 0, 0), (np.inf, 0, 0), (50, 50, 50)])
    faces = np.vstack([box.faces[::2], box.faces[1::2, ::-1], (0, 1, 8), (0, 1, 9), (0, 10, 10)])
    actual = render_file(
        export_geometry(trimesh.Trimesh(vertices, faces, process=False), tmp_path / "degenerate.ply"), 1
    )
    expected = render_file(export_geometry(box, tmp_path / "clean.ply"), 1)
    np.testing.assert_array_equal(actual.coverage, expected.coverage)
    np.testing.assert_allclose(actual.normals, expected.normals, atol=1e-5)


@pytest.mark.parametrize(("suffix", "expected"), [("ply", ORANGE), ("obj", ORANGE), ("glb", (229, 168, 122))])
def test_vertex_colors_are_linear_only_in_gltf(tmp_path, suffix, expected):
    box = trimesh.creation.box()
    box.visual.vertex_colors = ORANGE
    np.testing.assert_allclose(render_center_color(export_geometry(box, tmp_path / f"box.{suffix}")), expected, atol=1)


@pytest.mark.parametrize("with_material", [False, True])
def test_16_bit_vertex_colors_are_normalized(tmp_path, with_material):
    corners = np.array([(-1, -1, 0), (1, -1, 0), (0, 2, 0)], "<f4")
    (tmp_path / "a b.bin").write_bytes(corners.tobytes() + np.array(3 * [(65535, 32768, 0, 65535)], "<u2").tobytes())
    primitive = {"attributes": {"POSITION": 0, "COLOR_0": 1}} | ({"material": 0} if with_material else {})
    gltf = {
        "asset": {"version": "2.0"},
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0}],
        "meshes": [{"primitives": [primitive]}],
        "materials": [{"name": "white"}],
        "buffers": [{"uri": "a%20b.bin", "byteLength": 60}],
        "bufferViews": [{"buffer": 0, "byteLength": 60}],
        "accessors": [
            {"bufferView": 0, "componentType": 5126, "count": 3, "type": "VEC3"},
            {"bufferView": 0, "byteOffset": 36, "componentType": 5123, "normalized": True, "count": 3, "type": "VEC4"},
        ],
    }
    (tmp_path / "a.gltf").write_text(json.dumps(gltf))
    np.testing.assert_allclose(render_center_color(tmp_path / "a.gltf"), (255, 188, 0), atol=1)


@pytest.mark.parametrize("encoding", ["obj", "ascii", "binary_little_endian", "binary_big_endian"])
def test_triangulation_preserves_area_of_concave_polygons(tmp_path, encoding):
    rng, corner_counts = np.random.default_rng(0), [3, 4, 4, 5, 6, 9, 14, 30]
    stars = [rng.uniform(0.1, 1, size) * np.exp(2j * np.pi * np.arange(size) / size) for size in corner_counts]
    stars.append(np.array([0, 1 + 1j, 2, 1 + 2j]))  # a dart
    area = sum((star.conj() * np.roll(star, -1)).imag.sum() / 2 for star in stars)
    vertices = [(point.real, point.imag, layer) for layer, star in enumerate(stars) for point in star]
    faces = np.split(np.arange(len(vertices)), np.cumsum(corner_counts))
    if encoding == "obj":
        path = tmp_path / "stars.obj"
        lines = [("v", *vertex) for vertex in vertices] + [("f", *(face - len(vertices))) for face in faces]
        path.write_text("".join("\t".join(map(str, line)) + "\n" for line in lines))
    else:
        path, byte_order = tmp_path / "stars.ply", ">" if "big" in encoding else "<"
        header = ["ply", f"format {encoding} 1.0", f"element vertex {len(vertices)}"]
        header += [*(f"property double {axis}" for axis in "xyz"), f"element face {len(faces)}"]
        header += [
            "property list uchar int vertex_indices",
            *(f"property uchar {channel}" for channel in ("red", "green", "blue")),
        ]
        rows = [("3d", vertex) for vertex in vertices] + [
            (f"B{len(face)}i3B", (len(face), *face, *ORANGE)) for face in faces
        ]
        body = [
            (" ".join(map(str, row)) + "\n").encode() if encoding == "ascii" else struct.pack(byte_order + types, *row)
            for types, row in rows
        ]
        path.write_bytes("\n".join([*header, "end_header\n"]).encode() + b"".join(body))
        buffers = render_file(path)
        np.testing.assert_allclose(buffers.colors[buffers.mask].mean(0) * 255, ORANGE, atol=1)
    mesh = load_mesh(path)
    assert trimesh.Trimesh(mesh.vertices, mesh.faces).area == pytest.approx(area)
    assert (mesh.normals[..., 2] > 0.99).all()


@pytest.mark.parametrize(("scale", "offset"), [(1000, 0), (1e-6, 0), (1, 1e7)])
def test_render_is_invariant_to_scale_and_translation(tmp_path, scale, offset):
    ellipsoid = trimesh.creation.icosphere(1).apply_scale((1, 2, 3))
    for name, vertices in (("plain", ellipsoid.vertices), ("moved", ellipsoid.vertices * scale + offset)):
        lines = [("v", *vertex) for vertex in vertices] + [("f", *face) for face in ellipsoid.faces + 1]
        (tmp_path / f"{name}.obj").write_text("".join(" ".join(map(str, line)) + "\n" for line in lines))
    expected, actual = render_file(tmp_path / "plain.obj", 1), render_file(tmp_path / "moved.obj", 1)
    np.testing.assert_array_equal(actual.coverage, expected.coverage)
    np.testing.assert_allclose(actual.normals, expected.normals, atol=1e-3)


def test_face_colors_do_not_blend(tmp_path):
    box = trimesh.creation.box()
    box.visual.face_colors = np.where(box.face_normals[:, 2:] > 0.5, ORANGE, 0).astype(np.uint8)
    buffers = render_file(export_geometry(box, tmp_path / "box.ply"))
    np.testing.assert_allclose(buffers.colors[buffers.mask] * 255 - ORANGE, 0, atol=1)


@pytest.mark.parametrize(("mode", "expected_coverage"), [("OPAQUE", 0.5), ("MASK", 0.25)])
def test_factor_multiplies_texture_and_alpha_follows_alpha_mode(tmp_path, mode, expected_coverage):
    image = Image.fromarray(np.array([[(255, 255, 255, 255), (255, 255, 255, 0)]], np.uint8))
    material = PBRMaterial(baseColorTexture=image, baseColorFactor=(1.0, 0.5, 0.0, 1.0), alphaMode=mode)
    uv = np.array([(0, 0), (1, 0), (1, 1), (0, 1)], float)
    quad = trimesh.Trimesh(np.pad(uv, ((0, 0), (0, 1))), [(0, 1, 2), (0, 2, 3)], visual=TextureVisuals(uv, material))
    buffers = render_file(export_geometry(quad, tmp_path / "card.glb"))
    assert buffers.coverage.mean() == pytest.approx(expected_coverage, abs=0.02)
    np.testing.assert_allclose(buffers.colors[16, 10] * 255, (255, 188, 0), atol=1)


@pytest.mark.parametrize(
    ("reference", "texture_path"),
    [
        ("skin.png", "meshes/skin.png"),
        ("skin.png", "materials/textures/skin.png"),
        ("maps\\skin.png", "meshes/maps/skin.png"),
        ("C:\\art\\skin.png", "meshes/skin.png"),
    ],
)
def test_obj_texture_reference_is_resolved(tmp_path, reference, texture_path):
    for directory in (tmp_path / "meshes", (tmp_path / texture_path).parent):
        directory.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (2, 2), ORANGE).save(tmp_path / texture_path)
    (tmp_path / "meshes/a.mtl").write_text(f"newmtl skin\nKd 0 0 0\nmap_Kd {reference}\n")
    (tmp_path / "meshes/a.obj").write_text("mtllib a.mtl\n" + QUAD)
    np.testing.assert_allclose(render_center_color(tmp_path / "meshes/a.obj"), ORANGE, atol=1)


def test_16_bit_grayscale_texture_preserves_intensity(tmp_path):
    Image.fromarray(np.full((4, 4), 64 * 257, np.uint16)).save(tmp_path / "gray.png")
    (tmp_path / "quad.mtl").write_text("newmtl skin\nmap_Kd gray.png\n")
    (tmp_path / "quad.obj").write_text("mtllib quad.mtl\n" + QUAD)
    np.testing.assert_allclose(render_center_color(tmp_path / "quad.obj"), 64, atol=1)


def test_obj_loads_with_untextured_or_no_material(tmp_path):
    (tmp_path / "a.mtl").write_text("newmtl skin\nKd 1 0.2 0\n")
    (tmp_path / "a.obj").write_text("mtllib a.mtl\n" + QUAD)
    (tmp_path / "b.obj").write_text(QUAD, encoding="utf-8-sig", newline="\r\n")
    np.testing.assert_allclose(render_center_color(tmp_path / "a.obj"), (255, 51, 0), atol=1)
    np.testing.assert_allclose(render_center_color(tmp_path / "b.obj"), 128, atol=1)
    assert render_file(tmp_path / "b.obj").coverage.mean() == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("empty.glb", "", "cannot be read"),
        ("junk.ply", "not a mesh", "cannot be read"),
        ("empty.stl", "", "no triangles"),
        ("points.obj", "v 0 0 0\nv 1 0 0\nv 0 1 0\n", "no triangles"),
        ("dot.obj", "v 1 1 1\nv 1 1 1\nv 1 1 1\nf 1 2 3\n", "no extent"),
        ("bare.obj", "mtllib absent.mtl\n" + QUAD, "needs absent.mtl"),
    ],
)
def test_invalid_file_error_has_path_and_cause(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(Acc3DError, match=f"{name}.*{cause}"):
        load_mesh(tmp_path / name)


def test_undecodable_texture_raises_error(tmp_path):
    (tmp_path / "skin.png").write_text("not an image")
    (tmp_path / "a.mtl").write_text("newmtl skin\nmap_Kd skin.png\n")
    (tmp_path / "a.obj").write_text("mtllib a.mtl\n" + QUAD)
    with pytest.raises(Acc3DError, match=r"a\.obj.*skin\.png"):
        load_mesh(tmp_path / "a.obj")


@pytest.mark.parametrize(
    "relative_directory",
    [
        "fuel/Craftsman_Grip_Screwdriver_Phillips_Cushion/meshes",
        "fuel/Magnifying_Glassassrt/meshes",
        "fuel/Razer_Kraken_Pro_headset_Full_size_Black_with_cable/meshes",
        "mujoco/Nintendo_Mario_Action_Figure",
    ],
)
def test_native_gso_layouts_match_glb(shared, relative_directory):
    obj = render_file(shared / "gso/native" / relative_directory / "model.obj", up="z", size=64)
    glb = render_file(shared / f"gso/objects/{relative_directory.split('/')[1]}.glb", size=64)
    assert np.abs(obj.coverage - glb.coverage).mean() < 1e-3
    assert np.abs(obj.normals - glb.normals)[glb.mask].mean() < 0.01
    assert np.abs(obj.colors - glb.colors)[glb.mask].mean() < 0.03


def test_missing_scan_texture_is_reported(shared):
    with pytest.raises(Acc3DError, match=r"model\.obj needs texture\.png"):
        load_mesh(shared / "gso/native/fuel/CHICKEN_NESTING/meshes/model.obj")


@pytest.mark.parametrize("name", ["CesiumMilkTruck.glb", "CesiumMilkTruck/CesiumMilkTruck.gltf"])
def test_milk_truck_loads_all_instances_and_materials(shared, name):
    truck = load_mesh(shared / "meshes" / name)
    np.testing.assert_allclose(np.ptp(truck.vertices, axis=0), (4.869, 2.583, 2.792), atol=0.002)
    assert 3500 < len(truck.faces) <= 3624
    assert len(truck.textures) >= 1 and (truck.texture_ids < 0).any()


@pytest.mark.parametrize("name", ["Box_Draco.glb", "CesiumMilkTruck_Draco.glb"])
def test_draco_error_names_missing_package(shared, name, monkeypatch):
    monkeypatch.setattr("acc3d.render.gltf_buffers.find_spec", lambda _: None)
    with pytest.raises(Acc3DError, match=f"{name}.*DracoPy"):
        load_mesh(shared / "meshes" / name)
