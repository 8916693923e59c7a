"""End-to-end meshing tests on objects with known ground truth."""

import io
import json
import shutil
import subprocess
import sys
import zipfile
from dataclasses import replace
from unittest.mock import patch
from xml.etree import ElementTree

import numpy as np
import pytest
import trimesh
from PIL import Image
from scipy import ndimage

from acc3d.cameras import ROTATIONS, Z_UP_TO_Y_UP, compute_camera_rotation, encode_normals
from acc3d.cli import main
from acc3d.errors import Acc3DError
from acc3d.images import composite_on_white
from acc3d.mesh_options import MeshOptions
from acc3d.meshes import Mesh, normalize_vectors
from acc3d.outputs import MANIFEST_FILE, write_output_files
from acc3d.reconstruct import api, formats, shape
from acc3d.reconstruct.asset import build_asset
from acc3d.reconstruct.decoding import prepare_maps
from acc3d.reconstruct.raycast_scene import build_scene
from acc3d.reconstruct.timing import StageTimer
from acc3d.render.loading import load_mesh
from acc3d.render.raycast import Scene
from acc3d.synthetic import primitives
from acc3d.views import Views

RED, GREEN, BLUE, BLACK = (1, 0, 0), (0, 1, 0), (0, 0, 1), (0, 0, 0)
TOP_VIEW_ROTATION = compute_camera_rotation(0, 90)


def build_primitive(grid, scale, center=(0, 0, 0), color=BLACK, rotation_matrix=None):
    points, normals = grid
    faces = primitives.triangulate_grid(*points.shape[:2])
    mesh = Mesh.from_arrays(points.reshape(-1, 3), faces, normals=normals.reshape(-1, 3)[faces], colors=color)
    return mesh.apply_transform(
        np.diag(np.broadcast_to(scale, 3)) @ (np.eye(3) if rotation_matrix is None else rotation_matrix), center
    )


def build_ellipsoid(radii, center=(0, 0, 0), color=BLACK):
    return build_primitive(primitives.create_superellipsoid(1, 1, 16), radii, center, color)


def build_rounded_box(radii, center, color):
    return build_primitive(primitives.create_superellipsoid(0.4, 0.4, 12), radii, center, color)


def render_test_views(parts, image_size):
    scene = Scene.from_mesh(Mesh.from_parts(parts))
    render_buffers = [scene.render_view(camera, image_size) for camera in ROTATIONS]
    normals = np.stack([buffers.to_rgba(encode_normals(buffers.normals)) for buffers in render_buffers])
    return Views(normals, np.stack([buffers.to_rgba(buffers.colors) for buffers in render_buffers]))


def degrade_views(views, seed, shift_std=0.012):
    """Return `views` with a small model's artifacts: misregistration, blur, noise, short normals and no alpha."""
    rng = np.random.default_rng(seed)
    images = views.images
    images[:6, ..., :3] = 127.5 + 0.85 * (images[:6, ..., :3] - 127.5)
    shifts = np.tile(rng.normal(0, shift_std * views.size, (6, 2)), (2, 1))
    shifted = [
        ndimage.shift(image, (*offset, 0), order=1, cval=255)
        for image, offset in zip(composite_on_white(images), shifts, strict=True)
    ]
    blurred = ndimage.gaussian_filter(np.array(shifted, float), (0, 0.6, 0.6, 0))
    return Views.from_pictures((blurred + rng.normal(-2, 3, blurred.shape)).clip(0, 255).astype(np.uint8))


def reconstruct_geometry(views, max_faces=3000, open_top=False):
    maps = shape.align_maps(prepare_maps(views))
    return shape.fit_mesh(shape.build_dense_mesh(maps, shape.compute_depth_maps(maps), open_top), maps, max_faces)


def weld_mesh(mesh):
    """Return `mesh` as trimesh, an independent implementation, loads it, with duplicate vertices merged."""
    return trimesh.Trimesh(np.asarray(mesh.vertices), np.asarray(mesh.faces))


# A letter F that is legible from the front, with a sphere on the front of its base.
LETTER_PARTS = [
    build_rounded_box((0.06, 0.3, 0.06), (-0.14, 0, -0.04), RED),
    build_rounded_box((0.19, 0.06, 0.05), (0.01, 0.235, -0.04), GREEN),
    build_rounded_box((0.13, 0.05, 0.05), (-0.04, 0, -0.04), BLUE),
    build_ellipsoid(0.05, (-0.14, -0.2, 0.05)),
]
LANDMARKS = [((-0.2, -0.1, -0.04), RED), ((0.12, 0.235, 0.01), GREEN), ((0.03, 0, 0.01), BLUE)]
LANDMARKS += [((-0.14, -0.2, 0.1), BLACK)]


@pytest.fixture(scope="module")
def letter_views():
    return render_test_views(LETTER_PARTS, 96)


@pytest.fixture(scope="module")
def meshed_letter(letter_views, tmp_path_factory):
    """Return the directory with the letter's GLB and GIF, the report, and the `Surface` that was reconstructed."""
    directory = tmp_path_factory.mktemp("letter")
    with patch.object(api, "build_asset", wraps=build_asset) as spy:
        report = api.mesh_views(letter_views, directory / "f.glb", faces=4000, turntable=directory / "f.gif")
    return directory, report, spy.call_args.args[0]


def encode_surface(surface, output_path, **settings):
    """Return the files that `mesh_views` writes for `surface`, with a small texture."""
    options = MeshOptions(texture_size=256, **settings)
    asset = build_asset(surface, options, output_path.suffix, StageTimer())
    return formats.encode_mesh_files(asset, output_path, options)


def read_3mf(path):
    with zipfile.ZipFile(path) as archive:
        model = ElementTree.fromstring(archive.read("3D/3dmodel.model"))
    assert model.get("unit") == "millimeter"
    vertices = [[float(node.get(axis)) for axis in "xyz"] for node in model.iterfind(".//{*}vertex")]
    faces = [[int(node.get(key)) for key in ("v1", "v2", "v3")] for node in model.iterfind(".//{*}triangle")]
    colors = [list(bytes.fromhex(node.get("color")[1:])) for node in model.iterfind(".//{*}color")]
    return trimesh.Trimesh(vertices, faces, vertex_colors=np.array(colors, np.uint8), process=False)


@pytest.mark.parametrize("suffix", [".glb", ".obj", ".ply", ".stl", ".3mf"])
def test_every_format_preserves_watertightness_orientation_and_color(meshed_letter, tmp_path, suffix):
    (tmp_path / "a").mkdir()
    for path, data in encode_surface(meshed_letter[2], tmp_path / "a" / f"my f{suffix}", size_mm=60).items():
        path.write_bytes(data)
    path = (tmp_path / "a").rename(tmp_path / "moved") / f"my f{suffix}"
    mesh = read_3mf(path) if suffix == ".3mf" else trimesh.load(path, force="mesh", process=False)
    assert weld_mesh(mesh).is_volume
    assert weld_mesh(mesh).body_count == 1
    assert mesh.extents.max() == pytest.approx(0.06 if suffix == ".glb" else 60, rel=1e-5)
    points = mesh.vertices - mesh.bounds.mean(axis=0)
    if suffix in (".stl", ".3mf"):
        assert mesh.bounds[0] == pytest.approx(0)
        points = points @ Z_UP_TO_Y_UP.T
    normalized_mesh = trimesh.Trimesh(points * 0.6 / mesh.extents.max(), mesh.faces, process=False)
    colors = (mesh.visual.to_color() if suffix in (".glb", ".obj") else mesh.visual).vertex_colors[:, :3] / 255
    for position, color in LANDMARKS:
        closest_points = trimesh.triangles.closest_point(
            normalized_mesh.triangles, np.tile(position, (len(normalized_mesh.faces), 1))
        )
        distances = np.linalg.norm(closest_points - position, axis=1)
        assert distances.min() < 0.01
        if suffix != ".stl":
            assert np.median(colors[mesh.faces[distances.argmin()]], axis=0) == pytest.approx(color, abs=0.15)


def test_vertex_colors_preserve_texture_on_flat_face(tmp_path):
    views = render_test_views([build_primitive(primitives.create_superellipsoid(0.1, 0.1, 12), (0.3, 0.3, 0.1))], 64)
    views.colors[0, 20:28, 20:28, :3] = 255  # a square in the upper left
    assert api.mesh_views(views, tmp_path / "box.ply", faces=5000)["watertight"]
    mesh = trimesh.load(tmp_path / "box.ply")
    white_vertices = mesh.vertices[mesh.visual.vertex_colors[:, 0] > 127]
    assert white_vertices.min(axis=0) == pytest.approx((-0.1875, 0.0625, 0.1), abs=0.025)
    assert white_vertices.max(axis=0) == pytest.approx((-0.0625, 0.1875, 0.1), abs=0.025)


@pytest.mark.parametrize("direction", [(20, 15), (200, 15), (30, 80), (30, -80)])
def test_novel_views_match_ground_truth(meshed_letter, direction):
    scenes = Scene.from_mesh(Mesh.from_parts(LETTER_PARTS)), Scene.from_mesh(load_mesh(meshed_letter[0] / "f.glb"))
    ground_truth, actual = (scene.render_view(compute_camera_rotation(*direction), 128) for scene in scenes)
    intersection = ground_truth.mask & actual.mask
    assert intersection.sum() / (ground_truth.mask | actual.mask).sum() > 0.93
    assert np.median(np.abs(ground_truth.depth - actual.depth)[intersection]) < 0.005
    assert np.abs(ground_truth.colors - actual.colors)[intersection].mean() < 0.06


def test_material_is_nonmetallic_and_texture_excludes_background(meshed_letter):
    material = trimesh.load(meshed_letter[0] / "f.glb", force="mesh").visual.material
    assert material.metallicFactor == 0
    assert material.baseColorFactor is None
    assert material.normalTexture.size == material.baseColorTexture.size
    assert np.asarray(material.baseColorTexture).min(axis=-1).max() < 100  # white would be 255


def test_report_values_and_turntable_frame_count(meshed_letter):
    directory, report, _ = meshed_letter
    assert json.loads(json.dumps(report)) == report
    assert 3800 < report["faces"] <= 4000
    assert report["watertight"]
    assert report["disagreement"]["silhouette_iou"] > 0.97
    assert report["disagreement"]["normal_degrees"] < 6
    with Image.open(directory / "f.gif") as gif:
        assert gif.n_frames == 24
    assert sorted(path.name for path in directory.iterdir()) == [MANIFEST_FILE, "f.gif", "f.glb"]


def test_normal_map_restores_detail_lost_by_simplification(tmp_path):
    def compute_rippled_normals(points):
        return normalize_vectors(normalize_vectors(points) + 0.2 * np.sin(12 * normalize_vectors(points)))

    sphere = build_primitive(primitives.create_superellipsoid(1, 1, 48), 0.3)
    views = render_test_views([replace(sphere, normals=compute_rippled_normals(sphere.normals))], 64)
    api.mesh_views(views, tmp_path / "ball.glb", faces=100)
    data = (tmp_path / "ball.glb").read_bytes()
    json_end = 20 + int.from_bytes(data[12:16], "little")
    document = json.loads(data[20:json_end])
    blocks = [
        data[json_end + 8 + buffer_view["byteOffset"] :][: buffer_view["byteLength"]]
        for buffer_view in document["bufferViews"]
    ]
    faces = np.frombuffer(blocks[4], "<u4").reshape(-1, 3)
    points, normals, tangents, uv = (
        np.einsum("k,fkc->fc", [0.6, 0.3, 0.1], np.frombuffer(block, "<f4").reshape(-1, width)[faces])
        for block, width in zip(blocks, (3, 3, 4, 2), strict=False)
    )
    image = np.asarray(Image.open(io.BytesIO(blocks[6]))) / 127.5 - 1
    tangent_space_normals = image[tuple((uv[:, ::-1] * len(image)).astype(int).T)]
    normals, unit_tangents = normalize_vectors(normals), normalize_vectors(tangents[:, :3])
    mapped_normals = normalize_vectors(
        unit_tangents * tangent_space_normals[:, :1]
        + np.cross(normals, unit_tangents) * tangent_space_normals[:, 1:2]
        + normals * tangent_space_normals[:, 2:]
    )
    is_away_from_poles = np.abs(normalize_vectors(points)[:, 1]) < 0.8
    vertex_normal_error, mapped_normal_error = (
        np.linalg.norm(vectors - compute_rippled_normals(points), axis=1)[is_away_from_poles].mean()
        for vectors in (normals, mapped_normals)
    )
    assert mapped_normal_error < 0.4 * vertex_normal_error


def test_concavity_absent_from_silhouettes_is_reconstructed():
    angles = np.linspace(-np.pi / 2, np.pi / 2, 81)
    radius = 1 - 0.4 * np.exp(-(((np.pi / 2 - angles) / 0.55) ** 2))
    concave_mesh = build_primitive(
        primitives.revolve_profile(radius * np.cos(angles), radius * np.sin(angles), 16),
        0.3,
        rotation_matrix=TOP_VIEW_ROTATION.T,
    )
    ground_truth = Scene.from_mesh(concave_mesh)
    reconstruction = build_scene(reconstruct_geometry(render_test_views([concave_mesh], 128)))
    for camera in ROTATIONS[[0, 3]]:
        expected, actual = (
            scene.render_view(camera, 64).depth[20:44, 20:44] for scene in (ground_truth, reconstruction)
        )
        assert np.abs(expected - actual).max() < 0.01
    assert min(ground_truth.render_view(camera, 64).depth[32, 32] for camera in ROTATIONS[[0, 3]]) < 0.19


def test_handle_hole_and_thin_legs_are_preserved():
    leg_positions = [(x, z) for x in (-0.1, 0.1) for z in (-0.07, 0.07)]
    parts = [
        build_ellipsoid((0.2, 0.15, 0.16), (0, 0.05, 0)),
        build_primitive(primitives.create_torus(0.2, 12), 0.13, (0, 0.25, 0), rotation_matrix=TOP_VIEW_ROTATION),
    ]
    parts += [
        build_primitive(primitives.create_cylinder(1, 6), (0.012, 0.17, 0.012), (x, -0.17, z)) for x, z in leg_positions
    ]
    mesh = reconstruct_geometry(render_test_views(parts, 128))
    assert (weld_mesh(mesh).body_count, weld_mesh(mesh).euler_number) == (1, 0)
    bottom_points = mesh.vertices[mesh.vertices[:, 1] < -0.3][:, [0, 2]]
    distances = np.linalg.norm(bottom_points[:, None] - leg_positions, axis=-1)
    assert distances.min(axis=0).max() < 0.02  # every leg is present
    assert distances.min(axis=1).max() < 0.03  # there is no extra leg


@pytest.mark.parametrize(
    ("bottom_radius", "open_top", "is_hollow"), [(0.5, True, True), (0.5, False, False), (1, True, True)]
)
def test_only_open_top_hollows_a_solid(bottom_radius, open_top, is_hollow):
    grid = primitives.revolve_profile([0, bottom_radius, bottom_radius, 1, 1, 0], [-1, -1, -1, 1, 1, 1], 16)
    mesh = reconstruct_geometry(render_test_views([build_primitive(grid, (0.3, 0.2, 0.3))], 64), open_top=open_top)
    assert mesh.is_watertight()
    assert build_scene(mesh).render_view(TOP_VIEW_ROTATION, 32).depth[16, 16] == pytest.approx(
        -0.18 if is_hollow else 0.2, abs=0.02
    )


@pytest.mark.parametrize("seed", range(3))
def test_degraded_views_produce_one_smooth_component(seed):
    radii = np.random.default_rng(seed).uniform(0.18, 0.38, 3)
    mesh = reconstruct_geometry(degrade_views(render_test_views([build_ellipsoid(radii)], 64), seed))
    assert (weld_mesh(mesh).body_count, weld_mesh(mesh).euler_number) == (1, 2)
    assert mesh.volume == pytest.approx(4 / 3 * np.pi * radii.prod(), rel=0.12)
    assert np.degrees(np.quantile(weld_mesh(mesh).face_adjacency_angles, 0.95)) < 20


def test_alignment_registers_shifted_views(letter_views):
    maps = prepare_maps(degrade_views(letter_views, 0, shift_std=0.015))
    assert maps.silhouette_mismatch > 0.01
    assert shape.align_maps(maps).silhouette_mismatch < 0.002


def test_background_inside_a_mask_is_ignored_unless_the_object_is_white():
    def prepare_colors(color, shift):
        images = composite_on_white(render_test_views([build_ellipsoid(0.3, color=color)], 48).images)
        images[6:] = np.roll(images[6:], shift, axis=2)
        return np.stack(prepare_maps(Views.from_pictures(images)).colors)

    assert prepare_colors(BLACK, shift=6).max() < 0.3
    assert prepare_colors((1, 1, 1), shift=0).min() > 0.99


def test_input_image_determines_front_silhouette_and_colors(tmp_path):
    front = render_test_views([build_ellipsoid((0.3, 0.27, 0.3))], 256).colors[0]
    front[:, np.arange(256) % 8 < 4, :3] = 255  # stripes above the resolution of the views
    views = replace(degrade_views(render_test_views([build_ellipsoid(0.29)], 32), 0), front=front)
    api.mesh_views(views, tmp_path / "ball.glb", faces=3000)
    buffers = Scene.from_mesh(load_mesh(tmp_path / "ball.glb")).render_view(ROTATIONS[0], 256)
    mask = front[..., 3] > 127
    assert (buffers.mask & mask).sum() / (buffers.mask | mask).sum() > 0.985
    assert np.abs(buffers.colors - front[..., :3] / 255)[100:156, 100:156].mean() < 0.2


@pytest.mark.parametrize("seed", range(3))
def test_noise_views_produce_watertight_mesh_or_error(seed):
    rng = np.random.default_rng(seed)
    images = ndimage.gaussian_filter(rng.normal(0, 1, (12, 24, 24, 3)), (0, seed, seed, 0))
    try:
        mesh = reconstruct_geometry(
            Views.from_pictures((220 + 60 * images / images.std()).clip(0, 255).astype(np.uint8)), 500
        )
    except Acc3DError:
        return
    assert mesh.is_watertight()


def test_cli_meshes_generated_views_without_importing_torch_or_diffusers(shared, tmp_path):
    script = "import sys; from acc3d.cli import main; main(); assert not {'torch', 'diffusers'} & set(sys.modules)"
    arguments = ["mesh", shared / "generated-views/cat", "--out", tmp_path / "cat.glb", "--json"]
    report = json.loads(subprocess.run([sys.executable, "-c", script, *arguments], check=True, stdout=-1).stdout)
    assert report["disagreement"]["silhouette_iou"] > 0.97
    assert report["disagreement"]["normal_degrees"] < 12
    mesh = weld_mesh(trimesh.load(tmp_path / "cat.glb", force="mesh"))
    assert (mesh.is_volume, mesh.body_count) == (True, 1)


def write_white_image(path):
    Image.new("RGB", (96, 96), "white").save(path)


def write_transparent_image(path):
    Image.new("RGBA", (96, 96)).save(path)


def write_noise_image(path):
    Image.fromarray(np.random.default_rng(0).integers(0, 2, (96, 96, 3), np.uint8) * 100 + 20).save(path)


def shift_image_up(path):
    Image.fromarray(ndimage.shift(np.asarray(Image.open(path)), (-30, 0, 0), order=0)).save(path)


def write_oversized_image(path):
    Image.new("RGB", (3000, 3000)).save(path)


def copy_front_normal_map(path):
    shutil.copy(path.with_name("normals_front_masked.png"), path)


@pytest.mark.parametrize(
    ("file_name", "corrupt_file", "expected_message"),
    [
        ("normals_left_masked.png", write_white_image, "is blank"),
        ("color_right_masked.png", write_transparent_image, "is blank"),
        ("normals_front_left_masked.png", shift_image_up, "does not match"),
        ("normals_back_masked.png", copy_front_normal_map, "faces away from its camera"),
        ("normals_front_masked.png", write_noise_image, "has no background"),
        ("normals_front_masked.png", write_oversized_image, "is 3000 px wide"),
    ],
)
def test_invalid_view_is_reported_and_existing_output_is_preserved(
    letter_views, tmp_path, capsys, file_name, corrupt_file, expected_message
):
    letter_views.save(tmp_path)
    corrupt_file(tmp_path / file_name)
    write_output_files({tmp_path / "old.glb": b"existing output"})
    assert main(["mesh", str(tmp_path), "--out", str(tmp_path / "old.glb")]) == 1
    assert f"{tmp_path / file_name} {expected_message}" in capsys.readouterr().err
    assert (tmp_path / "old.glb").read_text() == "existing output"


@pytest.mark.parametrize(
    ("file_name", "settings", "expected_message"),
    [
        ("a.fbx", {}, "must end in one of"),
        ("a.glb", {"turntable": f"{__file__}/a.gif"}, "cannot be written"),
        ("a.glb", {"faces": 3}, "faces must be"),
        ("a.stl", {"size_mm": 0}, "size must be"),
        ("a.stl", {"size_mm": float("nan")}, "size must be"),
        ("a.glb", {"turntable": "a.mp4"}, "must end in .gif"),
    ],
)
def test_invalid_settings_are_rejected(letter_views, tmp_path, file_name, settings, expected_message):
    with pytest.raises(Acc3DError, match=expected_message):
        api.mesh_views(letter_views, tmp_path / file_name, **settings)
    assert not list(tmp_path.iterdir())
