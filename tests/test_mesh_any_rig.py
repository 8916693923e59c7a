"""Meshing from any rig: projection, registration, the shape network, refinement and texturing."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import trimesh
from scipy import ndimage

from acc3d import Acc3DError, Views, mesh_views, meshes
from acc3d.reconstruct.any_rig import network
from acc3d.reconstruct.any_rig.field import fill_pockets
from acc3d.reconstruct.any_rig.hull import sample_hull
from acc3d.reconstruct.any_rig.preparation import prepare_posed_views
from acc3d.reconstruct.any_rig.registration import register_views, repair_silhouettes
from acc3d.reconstruct.posed_view import Projection, render_projection
from acc3d.reconstruct.surface import reconstruct_surface
from acc3d.reconstruct.timing import StageTimer
from acc3d.render.raycast import Scene
from acc3d.render.rigs import render_views
from acc3d.rigs.base import Camera, Rig
from acc3d.rigs.registry import get_rig
from acc3d.view_import.api import import_views

RADII = np.array([0.3, 0.38, 0.22])
IMAGE_SIZE = 96


def compute_true_colors(points):
    return 0.5 + 0.4 * np.sin(14 * points + [0, 1, 2])


def create_scene(mesh):
    colors = meshes.decode_srgb(compute_true_colors(mesh.vertices))
    normals = mesh.vertex_normals[mesh.faces]
    return Scene.from_mesh(meshes.Mesh.from_arrays(mesh.vertices, mesh.faces, colors=colors, normals=normals))


@cache
def create_ellipsoid_scene():
    return create_scene(trimesh.creation.icosphere(4).apply_scale(RADII))


def render_ellipsoid(rig, has_normals=False):
    views = render_views(create_ellipsoid_scene(), rig, IMAGE_SIZE)
    return views if has_normals else replace(views, normals=None)


def reconstruct_views(views):
    return reconstruct_surface(import_views(views), StageTimer(), face_count=20_000, open_top=False)


def compute_ellipsoid_distances(points):
    """Return the first-order distances from `points` to the ellipsoid."""
    radii = np.linalg.norm(points / RADII, axis=1)
    return np.abs(radii - 1) * radii / np.linalg.norm(points / RADII**2, axis=1)


def assert_single_solid(mesh):
    assert mesh.is_watertight() and trimesh.Trimesh(mesh.vertices, mesh.faces, process=False).body_count == 1


@pytest.mark.parametrize("field_of_view", [None, 40])
def test_projection_matches_camera_and_inverts(field_of_view):
    rng = np.random.default_rng(0)
    camera = Camera("a", 70, -35, field_of_view, width=1.2)
    points = rng.uniform(-0.4, 0.4, (50, 3))
    coordinates, depths = Projection.from_camera(camera).project_points(points)
    assert np.allclose((coordinates + 0.5) * 64 - 0.5, camera.project_points(points, 64), atol=1e-4)
    adjusted = Projection.from_camera(camera).adjust_image(1.1, np.array([0.02, -0.03]))
    adjusted_coordinates, _ = adjusted.project_points(points)
    assert np.allclose(adjusted_coordinates, 1.1 * coordinates + [0.02, -0.03], atol=1e-6)
    assert np.allclose(adjusted.unproject_points(adjusted_coordinates, depths), points, atol=1e-6)


def test_rendered_depth_lies_on_surface():
    projection = Projection.from_camera(Camera("a", 30, 20, 30)).adjust_image(0.9, np.array([0.05, -0.08]))
    buffers = render_projection(create_ellipsoid_scene(), projection, 48)
    points = projection.unproject_points((np.argwhere(buffers.mask) + 0.5) / 48 - 0.5, buffers.depth[buffers.mask])
    assert len(points) > 500 and compute_ellipsoid_distances(points).max() < 0.001


def test_sparse_convolution_matches_dense():
    rng = np.random.default_rng(0)
    mask = rng.random((7, 6, 9)) < 0.5
    values, kernel = (
        rng.normal(size=mask.shape) * mask,
        rng.normal(size=(3, 3, 3)) * (np.abs(np.indices((3, 3, 3)) - 1).sum(0) <= 1),
    )
    level = network.build_levels(mask)[0]
    taps = network.gather_rows(values[mask][:, None], level.neighbors)
    expected = ndimage.correlate(values, kernel, mode="constant")[mask]
    assert np.allclose(taps @ kernel[tuple((network.CROSS_STENCIL + 1).T)], expected)
    assert np.array_equal(level.children.ravel()[level.child_slots[:, 0]], np.arange(mask.sum()))


@pytest.mark.parametrize(("rig_name", "has_normals"), [("turnaround", False), ("cube", False), ("zero123plus", True)])
def test_surface_and_colors_match_ellipsoid(rig_name, has_normals):
    surface = reconstruct_views(render_ellipsoid(rig_name, has_normals))
    vertices = surface.mesh.vertices
    assert_single_solid(surface.mesh)
    assert compute_ellipsoid_distances(vertices).mean() < 0.008
    is_observed = np.abs(vertices[:, 1]) < 0.3
    color_errors = np.abs(surface.shader.compute_vertex_colors(surface.mesh) - compute_true_colors(vertices))
    assert color_errors[is_observed].mean() < 0.02
    disagreement = surface.compute_disagreement(surface.mesh)
    assert disagreement["silhouette_iou"] > 0.98
    assert disagreement["normal_degrees"] < 6 if has_normals else disagreement["normal_degrees"] is None


def test_box_keeps_its_edges():
    extents = np.array([0.6, 0.5, 0.4])
    scene = create_scene(trimesh.creation.box(extents).subdivide_to_size(0.05))
    mesh = reconstruct_views(replace(render_views(scene, "turnaround", IMAGE_SIZE), normals=None)).mesh
    assert mesh.volume == pytest.approx(extents.prod(), rel=0.1)  # a cylinder with these silhouettes has 0.79


def test_pocket_is_kept_only_if_a_camera_looks_into_it():
    cup = np.full((20, 20, 20), -2, np.float32)
    cup[2:18, 2:18, 2:18] = 2
    cup[5:, 5:15, 5:15] = -2
    side_directions, cube_directions = (get_rig(name).rotations[:, 2] for name in ("turnaround", "cube"))
    assert np.array_equal(fill_pockets(cup, cube_directions), cup)
    filled = fill_pockets(cup, side_directions)
    assert (filled[2:18, 2:18, 2:18] > 0).all() and (filled[:, :2] < 0).all()


def test_opposite_views_are_inflated():
    mesh = reconstruct_views(render_ellipsoid(Rig("pair", (Camera("front", 0), Camera("back", 180))))).mesh
    assert_single_solid(mesh)
    width, height, depth = np.ptp(mesh.vertices, axis=0)
    assert (width, height) == pytest.approx(2 * RADII[:2], abs=0.02) and 0.6 * width < depth < width


def test_many_cropped_views_with_another_width(tmp_path):
    cameras = tuple(Camera(str(index), 137.5 * index, 10 * index - 65, 35, width=0.78) for index in range(14))
    views = render_ellipsoid(Rig("spiral", cameras))
    assert views.colors[7, 0, :, 3].any()
    report = mesh_views(views, tmp_path / "mesh.glb", faces=2000, texture_size=128)
    vertices = trimesh.load(tmp_path / "mesh.glb").to_geometry().vertices
    assert report["watertight"] and compute_ellipsoid_distances(0.78 * vertices).mean() < 0.004


@cache
def render_asymmetric_views(rig_name):
    parts = [
        trimesh.creation.box((0.3, 0.4, 0.2)),
        trimesh.creation.icosphere(2, 0.09).apply_translation((0.2, 0.28, 0.16)),
        trimesh.creation.box((0.1, 0.1, 0.3)).apply_translation((-0.18, -0.22, -0.1)),
    ]
    return replace(render_views(create_scene(trimesh.util.concatenate(parts)), rig_name, 128), normals=None)


def test_registration_recovers_offset_and_scale():
    views = prepare_posed_views(render_asymmetric_views("cube"))
    registered_views, mismatch = register_views(views, range(6), is_first_fixed=True)
    assert mismatch < 0.0004 and all(view.projection.width == 1 for view in registered_views)
    views[2] = replace(views[2], projection=views[2].projection.adjust_image(1.06, np.array([0.03, -0.04])))
    registered_views, mismatch = register_views(views, range(6), is_first_fixed=True)
    assert mismatch < 0.001
    for view in registered_views:
        assert view.projection.width == pytest.approx(1, abs=0.015) and np.abs(view.projection.offset).max() < 0.008


def test_part_missing_from_one_view_is_restored():
    views = render_asymmetric_views("zero123plus")
    sphere_center = np.float32([[0.2, 0.28, 0.16]])
    colors = views.colors.copy()
    center_pixel = get_rig("zero123plus").cameras[0].project_points(sphere_center[0], 128)
    colors[0, np.hypot(*(np.indices((128, 128)) - center_pixel[:, None, None])) < 15, 3] = 0
    posed_views = prepare_posed_views(replace(views, colors=colors))
    assert (
        sample_hull(posed_views, sphere_center, -1)
        < 0
        < sample_hull(repair_silhouettes(posed_views), sphere_center, -1)
    )


def test_view_of_another_object_is_named(tmp_path):
    views = render_ellipsoid("turnaround")
    colors = views.colors.copy()
    colors[2, ..., 3] = 0
    colors[2, 44:52, 2:-2, 3] = 255
    with pytest.raises(Acc3DError, match=r"color_back_masked\.png does not match the other views"):
        mesh_views(Views(None, colors, rig=views.rig), tmp_path / "mesh.glb")
    colors[2, ..., 3] = 0
    with pytest.raises(Acc3DError, match=r"color_back_masked\.png is blank"):
        mesh_views(Views(None, colors, rig=views.rig), tmp_path / "mesh.glb")
    assert not (tmp_path / "mesh.glb").exists()
