"""Tests of size, origin, levels of detail, baking and low-budget shapes, on the files that are written."""

import io
import json
import sys

import numpy as np
import pytest
import trimesh
from asset_helpers import compute_box_field, convert_trimesh, extract_blurred_mesh, load_welded_mesh, run_mesh_command
from manifold3d import Manifold, OpType
from PIL import Image
from pxr import Usd, UsdGeom, UsdShade, UsdValidation
from test_mesh import read_3mf

from acc3d.cameras import compute_camera_rotation
from acc3d.errors import Acc3DError
from acc3d.meshes import normalize_vectors
from acc3d.reconstruct import api
from acc3d.reconstruct.arrays import sample_bilinear
from acc3d.reconstruct.atlas import unwrap_uv
from acc3d.reconstruct.decimate import decimate_mesh
from acc3d.reconstruct.planes import find_flat_regions
from acc3d.reconstruct.rasterize import Spans

RADII = np.array([0.2, 0.3, 0.4])
ELLIPSOID = convert_trimesh(trimesh.creation.icosphere(4).apply_scale(RADII))
BOX = convert_trimesh(trimesh.creation.box((0.2, 0.4, 0.8)).apply_translation((0.1, 0.05, -0.03)))
ROTATION = compute_camera_rotation(25, 10)


def read_glb(path):
    """Return a GLB's document, the per-corner attributes (F, 3, C) of each mesh by name, and the images."""
    data = path.read_bytes()
    json_end = 20 + int.from_bytes(data[12:16], "little")
    document = json.loads(data[20:json_end])
    blocks = [data[json_end + 8 + view["byteOffset"] :][: view["byteLength"]] for view in document["bufferViews"]]

    def read_accessor(index, dtype):
        accessor = document["accessors"][index]
        return np.frombuffer(blocks[accessor["bufferView"]], dtype).reshape(accessor["count"], -1)

    levels = []
    for (primitive,) in (mesh["primitives"] for mesh in document["meshes"]):
        faces = read_accessor(primitive["indices"], "<u4").reshape(-1, 3)
        levels.append({name: read_accessor(index, "<f4")[faces] for name, index in primitive["attributes"].items()})
    images = [np.asarray(Image.open(io.BytesIO(blocks[image["bufferView"]]))) for image in document["images"]]
    return document, levels, images


@pytest.fixture(scope="module")
def lod_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("levels") / "a.glb"
    report = run_mesh_command(ELLIPSOID, path, "--faces 300 1000 100 --height 1.8 --origin base --texture-size 300")
    assert (report["lod_faces"], report["texture_size"], report["watertight"]) == ([1000, 300, 100], 300, True)
    return path


def test_levels_have_the_requested_faces_height_and_origin(lod_path):
    _, levels, _ = read_glb(lod_path)
    assert [len(level["POSITION"]) for level in levels] == [1000, 300, 100]
    for level in levels:
        mesh = trimesh.Trimesh(**trimesh.triangles.to_kwargs(level["POSITION"]))
        assert mesh.is_volume
        assert mesh.bounds[:, 1] == pytest.approx([0, 1.8], abs=1e-6)
        assert mesh.bounds.mean(axis=0) == pytest.approx([0, 0.9, 0], abs=1e-6)
        assert mesh.extents == pytest.approx(6 * RADII, rel=0.01)


def test_levels_share_one_material_and_only_the_first_is_displayed(lod_path, validate_gltf):
    document, _, images = read_glb(lod_path)
    assert len(document["materials"]) == 1
    assert [image.shape for image in images] == [(300, 300, 3)] * 2
    assert document["nodes"][0]["extensions"]["MSFT_lod"]["ids"] == [1, 2]
    assert len(load_welded_mesh(lod_path).faces) == 1000
    issues = validate_gltf(lod_path)["issues"]
    assert (issues["numErrors"], issues["numWarnings"]) == (0, 0), issues["messages"]


@pytest.mark.parametrize("level_index", range(3))
def test_every_level_recovers_the_colors_and_normals_of_the_surface(lod_path, level_index):
    _, levels, images = read_glb(lod_path)
    samples = {name: [0.6, 0.3, 0.1] @ values for name, values in levels[level_index].items()}
    color, normal_map = (sample_bilinear(image, samples["TEXCOORD_0"][:, ::-1] * len(image) - 0.5) for image in images)
    points = (samples["POSITION"] - [0, 0.9, 0]) / 3
    assert np.abs(color / 255 - 0.5 - points).max() < 0.04
    surface_points = color / 255 - 0.5
    normals, tangents = normalize_vectors(samples["NORMAL"]), normalize_vectors(samples["TANGENT"][:, :3])
    basis = np.stack([tangents, np.cross(normals, tangents) * samples["TANGENT"][:, 3:], normals], axis=1)
    mapped_normals = normalize_vectors(np.einsum("nk,nkc->nc", normal_map / 127.5 - 1, basis))
    expected = normalize_vectors(surface_points / RADII**2)
    error, unmapped_error = (np.linalg.norm(actual - expected, axis=1).mean() for actual in (mapped_normals, normals))
    assert np.degrees(error) < 1
    assert level_index < 2 or error < 0.4 * unmapped_error


def load_usdz(path):
    stage = Usd.Stage.Open(str(path))
    assert (UsdGeom.GetStageUpAxis(stage), UsdGeom.GetStageMetersPerUnit(stage)) == ("Y", 1)
    mesh = UsdGeom.Mesh.Get(stage, "/object/mesh")
    return trimesh.Trimesh(mesh.GetPointsAttr().Get(), np.reshape(mesh.GetFaceVertexIndicesAttr().Get(), (-1, 3)))


@pytest.mark.parametrize(
    ("suffix", "arguments", "expected_bounds"),
    [
        (".glb", "", [[0, -0.15, -0.43], [0.2, 0.25, 0.37]]),
        (".glb", "--size-mm 80 --origin center", [[-0.01, -0.02, -0.04], [0.01, 0.02, 0.04]]),
        (".usdz", "--size-mm 80 --origin base", [[-0.01, 0, -0.04], [0.01, 0.04, 0.04]]),
        (".usdz", "--height 2 --origin base", [[-0.5, 0, -2], [0.5, 2, 2]]),
        (".obj", "--height 2 --origin base", [[-0.5, 0, -2], [0.5, 2, 2]]),
        (".ply", "--size-mm 80 --origin center", [[-10, -20, -40], [10, 20, 40]]),
        (".stl", "", [[0, 0, 0], [25, 100, 50]]),
        (".stl", "--height 0.04 --origin base", [[-10, -40, 0], [10, 40, 40]]),
        (".3mf", "--height 0.04", [[0, 0, 0], [20, 80, 40]]),
    ],
)
def test_each_format_has_its_unit_axes_and_origin(tmp_path, suffix, arguments, expected_bounds):
    path, texture_arguments = tmp_path / f"a{suffix}", "--texture-size 64" * (suffix in (".glb", ".obj", ".usdz"))
    run_mesh_command(BOX, path, f"{arguments} {texture_arguments} --faces 100")
    mesh = {".usdz": load_usdz, ".3mf": read_3mf}.get(suffix, load_welded_mesh)(path)
    assert mesh.is_volume
    assert mesh.bounds == pytest.approx(np.array(expected_bounds), abs=1e-5)


def test_usdz_is_valid_textured_and_has_a_variant_per_level(tmp_path):
    run_mesh_command(ELLIPSOID, tmp_path / "a.usdz", "--faces 5120 4000 --texture-size 64")
    stage = Usd.Stage.Open(str(tmp_path / "a.usdz"))
    context = UsdValidation.ValidationContext(UsdValidation.ValidationRegistry().GetOrLoadAllValidators())
    assert [error.GetMessage() for error in context.Validate(stage)] == []
    mesh = UsdGeom.Mesh.Get(stage, "/object/mesh")
    shader = UsdShade.MaterialBindingAPI(mesh).ComputeBoundMaterial()[0].ComputeSurfaceSource()[0]
    for input_name, file_name in (("diffuseColor", "color.png"), ("normal", "normal.png")):
        texture = shader.GetInput(input_name).GetConnectedSource()[0]
        assert texture.GetInput("file").Get().resolvedPath.endswith(f"a.usdz[{file_name}]")
    assert len(mesh.GetFaceVertexCountsAttr().Get()) == 5120
    stage.GetDefaultPrim().GetVariantSet("LOD").SetVariantSelection("LOD1")
    assert len(UsdGeom.Mesh.Get(stage, "/object/mesh").GetFaceVertexCountsAttr().Get()) == 4000


def test_missing_usd_extra_is_reported_before_reading_views(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pxr.Usd", None)
    with pytest.raises(Acc3DError, match=r"acc3d\[usd\]"):
        api.mesh_views(tmp_path / "missing", tmp_path / "a.usdz")


def test_obj_levels_share_textures_and_only_unmodified_obsolete_levels_are_removed(tmp_path):
    run_mesh_command(BOX, tmp_path / "a.obj", "--faces 400 300 200 100 --texture-size 128")
    assert {path.read_text().splitlines()[0] for path in tmp_path.glob("*.obj")} == {"mtllib a.mtl"}
    assert len(list(tmp_path.glob("*.png"))) == 2
    with (tmp_path / "a_LOD2.obj").open("a") as file:
        file.write("# edited\n")
    run_mesh_command(BOX, tmp_path / "a_LOD3.obj", "--texture-size 64")  # an unrelated mesh
    run_mesh_command(BOX, tmp_path / "a.obj", "--texture-size 64")
    assert sorted(path.name for path in tmp_path.glob("*.obj")) == ["a.obj", "a_LOD2.obj", "a_LOD3.obj"]


def compute_rotated_box_field(points):
    return compute_box_field(points @ ROTATION.T, 0, (0.35, 0.25, 0.2))


def compute_bracket_field(points):
    """Return the field of an L-shaped bracket with a round hole through its upright."""
    points = points @ ROTATION.T
    foot = compute_box_field(points, (0, -0.2, 0), (0.3, 0.05, 0.2))
    upright = compute_box_field(points, (0, 0, -0.15), (0.3, 0.25, 0.05))
    return np.minimum(np.maximum(foot, upright), np.hypot(points[..., 0], points[..., 1] - 0.06) - 0.1)


@pytest.mark.parametrize(
    ("compute_field", "max_faces", "corners", "flat_fraction", "euler_number"),
    [
        (
            compute_rotated_box_field,
            100,
            [(x, y, z) for x in (-0.35, 0.35) for y in (-0.25, 0.25) for z in (-0.2, 0.2)],
            1,
            2,
        ),
        (
            compute_bracket_field,
            200,
            [
                (x, y, z)
                for x in (-0.3, 0.3)
                for y, z in ((-0.25, 0.2), (-0.15, 0.2), (-0.15, -0.1), (0.25, -0.1), (0.25, -0.2), (-0.25, -0.2))
            ],
            0.948,
            0,
        ),
    ],
    ids=["box", "bracket"],
)
def test_low_budget_keeps_faces_flat_and_edges_sharp(
    tmp_path, compute_field, max_faces, corners, flat_fraction, euler_number
):
    run_mesh_command(extract_blurred_mesh(compute_field), tmp_path / "a.glb", f"--faces {max_faces} --texture-size 128")
    mesh = load_welded_mesh(tmp_path / "a.glb")
    assert (mesh.is_volume, mesh.euler_number) == (True, euler_number)
    assert np.linalg.norm((mesh.vertices @ ROTATION.T)[:, None] - corners, axis=-1).min(axis=0).max() < 0.002
    _, (level,), _ = read_glb(tmp_path / "a.glb")
    areas = trimesh.triangles.area(level["POSITION"])
    face_normals = normalize_vectors(trimesh.triangles.cross(level["POSITION"]))
    for normals in (face_normals[:, None], level["NORMAL"]):  # the geometry, and its shading with no normal map
        is_flat = (np.abs(normals @ ROTATION.T).max(axis=-1) > np.cos(np.radians(0.5))).all(axis=1)
        assert areas[is_flat].sum() / areas.sum() > flat_fraction - 0.01


def test_curved_surfaces_have_no_flat_region():
    assert find_flat_regions(ELLIPSOID) == []
    regions = find_flat_regions(convert_trimesh(trimesh.creation.cylinder(0.2, 0.8, sections=200)))
    assert sorted(region.normal[2] for region in regions) == pytest.approx([-1, 1])


@pytest.mark.parametrize("seed", range(3))
def test_decimation_preserves_topology(seed):
    torus = trimesh.creation.torus(0.3, 0.03, 48, 8)
    torus.vertices += np.random.default_rng(seed).normal(0, 0.003, torus.vertices.shape)
    mesh = decimate_mesh(convert_trimesh(torus), 100)
    assert (len(mesh.faces), len(mesh.vertices), mesh.is_watertight()) == (100, 50, True)


def test_tiny_tunnels_do_not_use_up_the_face_budget():
    offsets = np.linspace(-0.2, 0.2, 5)
    drills = [
        Manifold.cylinder(1, 0.001, quality=6, center=True).translate((x, y, 0)) for x in offsets for y in offsets
    ]
    plate = Manifold.batch_boolean([Manifold.sphere(0.4, 32).scale((1, 1, 0.02)), *drills], OpType.Subtract).to_mesh64()
    source = trimesh.Trimesh(plate.vert_properties, plate.tri_verts)
    mesh = decimate_mesh(convert_trimesh(source), 100)
    assert source.euler_number == 2 - 2 * 25
    assert (len(mesh.faces), mesh.is_watertight(), mesh.shell_labels.max()) == (100, True, 0)
    assert mesh.volume == pytest.approx(source.volume, rel=0.15)


@pytest.mark.parametrize("seed", range(3))
def test_spans_cover_the_texel_centers_inside_triangles(seed):
    uv_triangles = np.random.default_rng(seed).random((20, 3, 2))
    spans = Spans.from_uv(uv_triangles, 32)
    rows, columns = np.indices((32, 32)).reshape(2, -1)
    points = np.stack([(columns + 0.5) / 32, 1 - (rows + 0.5) / 32, np.ones(32 * 32)])
    barycentrics = np.linalg.inv(np.dstack([uv_triangles, np.ones((20, 3))]).swapaxes(1, 2)) @ points
    expected_counts = (barycentrics > 0).all(axis=1).sum(axis=0)
    texel_indices = np.concatenate([batch.get_texel_indices(32) for batch in spans.split_batches(100)])
    assert np.array_equal(np.bincount(texel_indices, minlength=32 * 32), expected_counts)
    assert spans.find_overlaps(32)[2] == (expected_counts - 1).clip(0).sum()


def test_requested_texture_size_is_never_increased():
    boxes = [trimesh.creation.box((0.01,) * 3).apply_translation((index / 50, 0, 0)) for index in range(100)]
    mesh = convert_trimesh(trimesh.util.concatenate(boxes))
    assert unwrap_uv([mesh], 64, can_grow=True).size == 128
    with pytest.raises(Acc3DError, match="600 UV charts do not fit in a texture of 64 px"):
        unwrap_uv([mesh], 64)
