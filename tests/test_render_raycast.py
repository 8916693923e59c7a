import numpy as np
import pytest
import trimesh
from scipy.ndimage import map_coordinates

from acc3d.cameras import ROTATIONS, compute_camera_rotation, compute_pixel_centers, project_to_pixels
from acc3d.meshes import Mesh, decode_srgb, encode_srgb
from acc3d.render import rigs
from acc3d.render.augmentation import sample_rotation
from acc3d.render.lighting import Light
from acc3d.render.raycast import CENTER_SAMPLE, Scene, sample_texture
from acc3d.rigs.era3d import ALIGNED_RIG, ERA3D_RIG

FRONT_CAMERA = ROTATIONS[0]


def create_scene(geometry, **appearance):
    return Scene.from_mesh(Mesh.from_arrays(np.array(geometry.vertices), np.array(geometry.faces), **appearance))


def create_sphere(radius, center=(0, 0, 0)):
    return trimesh.creation.icosphere(3, radius).apply_translation(center)


def create_quad(z=0.0, **appearance):
    corners = np.array([(-0.5, -0.5, z), (0.5, -0.5, z), (0.5, 0.5, z), (-0.5, 0.5, z)])
    return Mesh.from_arrays(corners, np.array([(0, 1, 2), (0, 2, 3)]), uv=corners[:, :2] + 0.5, **appearance)


def compute_centroid(buffers):
    return (np.indices(buffers.coverage.shape) * buffers.coverage).sum((1, 2)) / buffers.coverage.sum()


@pytest.mark.parametrize("camera", [*ROTATIONS, compute_camera_rotation(20, 35)])
def test_sphere_has_analytic_area_depth_and_normals(camera):
    buffers = create_scene(create_sphere(0.4)).render_view(camera, 64)
    assert buffers.coverage.mean() == pytest.approx(np.pi * 0.4**2, rel=0.01)
    x, y = np.meshgrid(compute_pixel_centers(64), -compute_pixel_centers(64))
    is_interior = np.hypot(x, y) < 0.36
    points = np.stack(
        [x[is_interior], y[is_interior], np.sqrt(0.4**2 - x[is_interior] ** 2 - y[is_interior] ** 2)], axis=1
    )
    np.testing.assert_allclose(buffers.normals[is_interior], points @ camera / 0.4, atol=0.03)
    np.testing.assert_allclose(buffers.depth[is_interior], points[:, 2], atol=0.006)


def test_cube_edges_are_sharp():
    scene = create_scene(trimesh.creation.box((0.5, 0.5, 0.5)))
    for camera in ROTATIONS[[0, 2, 3, 4]]:
        buffers = scene.render_view(camera, 32)
        assert buffers.coverage.sum() == 16 * 16
        np.testing.assert_allclose(buffers.normals[buffers.mask] - camera[2], 0, atol=1e-5)


def test_alpha_is_coverage_and_not_premultiplied():
    buffers = create_scene(trimesh.creation.box([8.5 / 16] * 3), colors=(1, 0, 0)).render_view(FRONT_CAMERA, 16)
    image = buffers.to_rgba(buffers.colors)
    assert image[8, 2:5].tolist() == [[255, 255, 255, 0], [255, 0, 0, 64], [255, 0, 0, 255]]


def test_marker_centroid_matches_camera_projection():
    for point in np.random.default_rng(0).uniform(-0.28, 0.28, (5, 3)):
        scene = create_scene(create_sphere(0.08, point))
        for camera in ROTATIONS:
            np.testing.assert_allclose(
                compute_centroid(scene.render_view(camera, 64)), project_to_pixels(camera @ point, 64), atol=0.1
            )


def test_positive_z_projects_left_in_right_view():
    scene = create_scene(create_sphere(0.1, (0, 0.25, 0.25)))
    np.testing.assert_allclose(compute_centroid(scene.render_view(ROTATIONS[2], 64)), (15.5, 15.5), atol=0.1)


@pytest.mark.parametrize("focal_length", [35, 135])
def test_perspective_magnifies_near_surfaces(focal_length):
    buffers = create_scene(trimesh.creation.box((0.5, 0.5, 0.5))).render_view(
        FRONT_CAMERA, 128, focal_length=focal_length
    )
    distance = focal_length / 32
    assert buffers.coverage.mean() ** 0.5 == pytest.approx(0.5 * distance / (distance - 0.25), abs=0.003)
    np.testing.assert_allclose(buffers.depth[buffers.mask], 0.25, atol=1e-4)


def test_open_surface_normals_face_camera_from_both_sides():
    scene = Scene.from_mesh(create_quad())
    for camera in ROTATIONS[[0, 3]]:
        np.testing.assert_allclose(scene.render_view(camera, 8).normals - camera[2], 0, atol=1e-6)


def test_mesh_outside_frustum_has_zero_coverage():
    for offset in ((3, 0, 0), (0, 3, 0)):
        assert not create_scene(create_sphere(0.1, offset)).render_view(FRONT_CAMERA, 8).coverage.any()


def test_scene_transform_matches_mesh_transform():
    rng = np.random.default_rng(0)
    scene = create_scene(trimesh.creation.torus(0.2, 0.08))
    for sign in (1, -1, 1, -1):
        matrix = compute_camera_rotation(*rng.uniform(0, 360, 2)) * rng.uniform(0.6, 1.4, 3) * (sign, 1, 1)
        offset = rng.uniform(-0.1, 0.1, 3)
        actual, expected = (
            variant.render_view(FRONT_CAMERA, 32)
            for variant in (
                scene.apply_transform(matrix, offset),
                Scene.from_mesh(scene.mesh.apply_transform(matrix, offset)),
            )
        )
        np.testing.assert_array_equal(actual.coverage, expected.coverage)
        assert np.abs(actual.normals - expected.normals).mean() < 0.002


def test_textures_are_upright_and_multiply_in_linear_rgb():
    texture = np.array([[(255, 0, 0), (0, 255, 0)], [(0, 0, 255), (128, 128, 128)]], np.uint8)
    buffers = Scene.from_mesh(create_quad(texture=texture, colors=0.5)).render_view(
        FRONT_CAMERA, 2, sample_offsets=CENTER_SAMPLE
    )
    np.testing.assert_allclose(buffers.colors, encode_srgb(0.5 * decode_srgb(texture / 255)), atol=1e-3)
    assert buffers.colors[0, 0, 0] == pytest.approx(188 / 255, abs=0.003)


def test_texture_sampling_is_bilinear_and_repeats():
    rng = np.random.default_rng(0)
    texture, uv = rng.integers(0, 256, (5, 7, 3), np.uint8), rng.uniform(-3, 3, (200, 2))
    coordinates = [(1 - uv[:, 1]) * 5 - 0.5, uv[:, 0] * 7 - 0.5]
    expected = [
        map_coordinates(texture[..., channel] / 255, coordinates, order=1, mode="grid-wrap") for channel in range(3)
    ]
    np.testing.assert_allclose(sample_texture(texture, uv), np.transpose(expected), atol=1e-6)


def test_rays_pass_through_transparent_texels():
    texture = np.array([[(255, 0, 0, 255), (255, 0, 0, 0)]], np.uint8)
    masked_quad = create_quad(0.2, texture=texture)
    assert Scene.from_mesh(masked_quad).render_view(FRONT_CAMERA, 8).coverage.mean(0).tolist() == [1] * 4 + [0] * 4
    buffers = Scene.from_mesh(Mesh.from_parts([masked_quad, create_quad(-0.1, colors=(0, 0, 1))])).render_view(
        FRONT_CAMERA, 2, sample_offsets=CENTER_SAMPLE
    )
    np.testing.assert_allclose(buffers.colors[0], [(1, 0, 0), (0, 0, 1)], atol=1e-4)
    np.testing.assert_allclose(buffers.depth[0], (0.2, -0.1), atol=1e-4)


def test_level_rig_centers_bounding_box_with_unit_diagonal():
    scene = rigs.fit_to_level_rig(create_scene(trimesh.creation.box((200, 300, 600)).apply_translation((1e7, 0, -1e7))))
    np.testing.assert_allclose(scene.points.max(1), np.array([2, 3, 6]) / 14)
    assert scene.render_view(FRONT_CAMERA, 28).coverage.sum() == 8 * 12


def test_aligned_rig_fills_front_view_and_clips_no_view():
    rng = np.random.default_rng(0)
    is_filled = []
    for _ in range(40):
        box = create_scene(trimesh.creation.box(rng.uniform(0.2, 2, 3)).apply_translation(rng.normal(size=3)))
        points = rigs.pose_scene(box, "aligned", sample_rotation(rng, ALIGNED_RIG)).points
        np.testing.assert_allclose(points.min(1), -points.max(1), atol=1e-9)
        half_extent, side_length = np.abs((ROTATIONS @ points)[:, :2]).max(), np.ptp(points[:2], axis=1).max()
        is_filled.append(np.isclose(side_length, 52 / 64))
        assert half_extent < 0.5 and (is_filled[-1] or (side_length < 52 / 64 and half_extent > 0.49))
    assert any(is_filled) and not all(is_filled)


def test_depth_scaling_is_minimal_for_aligned_rig():
    def compute_posed_extents(size):
        box = create_scene(trimesh.creation.box(size))
        return np.ptp(rigs.pose_scene(box, "aligned", np.eye(3), 11 / 16, allow_depth_scaling=True).points, axis=1)

    np.testing.assert_allclose(compute_posed_extents((1, 1, 1)), 3 * [11 / 16])
    np.testing.assert_allclose(compute_posed_extents((0.5, 1, 9)), [11 / 32, 11 / 16, 0.99])  # side view limit
    np.testing.assert_allclose(
        compute_posed_extents((1, 1, 9)), [11 / 16, 11 / 16, 0.99 * 2**0.5 - 11 / 16]
    )  # diagonal view limit


def test_level_rotations_preserve_up_axis():
    rng = np.random.default_rng(0)
    for _ in range(10):
        np.testing.assert_allclose(sample_rotation(rng, ERA3D_RIG)[1], (0, 1, 0), atol=1e-12)


def test_shading_preserves_mean_albedo():
    albedo = np.array([0.7, 0.45, 0.25])
    buffers = create_scene(create_sphere(0.4), colors=decode_srgb(albedo)).render_view(FRONT_CAMERA, 32)
    shaded_colors = np.stack(
        [Light.from_rng(np.random.default_rng(seed)).shade_view(buffers, FRONT_CAMERA) for seed in range(30)]
    )
    assert np.abs(shaded_colors[:, buffers.mask].mean(1) - albedo).max() < 0.12
    assert shaded_colors[:, buffers.mask].std(1).min() > 0.005
    assert shaded_colors[:, 6, 16].mean() > shaded_colors[:, 25, 16].mean() + 0.05  # the light is above the object
