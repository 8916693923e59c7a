"""Unit tests of the meshing routines, each against a known result or a reference implementation."""

import numpy as np
import pytest
import trimesh
from scipy import ndimage

from acc3d.reconstruct import arrays
from acc3d.reconstruct.aggregation import Paths, aggregate_costs
from acc3d.reconstruct.atlas import unwrap_uv
from acc3d.reconstruct.grid import VoxelGrid
from acc3d.reconstruct.laplacian import solve_laplacian_system
from acc3d.reconstruct.mesh import Mesh
from acc3d.reconstruct.sheets import close_sheet_holes
from acc3d.reconstruct.simplify import make_manifold, simplify_mesh, subdivide_mesh
from acc3d.reconstruct.solid import connect_components, fill_cavities

AXIS = np.arange(32, dtype=np.float32) / 32 - 0.5
GRID = VoxelGrid(AXIS, AXIS, AXIS, 32)


def build_porous_mesh(seed, sigma=1.5):
    """Return a closed surface with many tunnels and thin walls."""
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(32, 32, 32)), sigma)
    return GRID.extract_surface(fill_cavities(field / field.std()))


def build_sphere_field(*spheres):
    cells = np.moveaxis(np.indices((32, 32, 32)), 0, -1)
    return np.max([radius - np.linalg.norm(cells - center, axis=-1) for center, radius in spheres], axis=0)


@pytest.mark.parametrize("sample_count", [0, 1, 200, 40_000])
@pytest.mark.parametrize("channel_count", [1, 2, 3, 6])
def test_bilinear_samples_agree_with_scipy(sample_count, channel_count):
    rng = np.random.default_rng(0)
    image, pixel_coordinates = rng.random((7, 9, channel_count)), rng.uniform(-2, 11, (sample_count, 2))
    expected = [ndimage.map_coordinates(plane, pixel_coordinates.T, order=1, mode="nearest") for plane in image.T.mT]
    np.testing.assert_allclose(arrays.sample_bilinear(image, pixel_coordinates).T, expected, atol=1e-4)
    np.testing.assert_allclose(arrays.sample_bilinear(image[..., 0], pixel_coordinates), expected[0], atol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_mask_operations_agree_with_scipy(seed):
    noise = np.random.default_rng(seed).normal(size=(40, 60))
    mask = (ndimage.gaussian_filter(noise, 1.5) > 0)[:, ::-1]
    distances = ndimage.distance_transform_edt(~mask)
    assert np.array_equal(arrays.dilate_image(mask, 2), ndimage.maximum_filter(mask, 5))
    assert np.array_equal(arrays.erode_image(noise, 1), ndimage.minimum_filter(noise, 3))
    assert np.array_equal(arrays.fill_holes(mask), ndimage.binary_fill_holes(mask))
    np.testing.assert_allclose(arrays.compute_distance_transform(~mask), distances, atol=1e-4)
    pixels = np.dstack(np.indices(mask.shape))
    nearest_pixels = arrays.fill_nearest(pixels, mask)
    assert mask[nearest_pixels[..., 0], nearest_pixels[..., 1]].all()
    np.testing.assert_allclose(np.linalg.norm(nearest_pixels - pixels, axis=-1), distances, rtol=0.05)


def test_laplacian_solver_matches_least_squares():
    rng = np.random.default_rng(0)
    start, end = rng.integers(0, 10, (2, 30))
    edge_weights, target_differences, anchor_weights = rng.random(30), rng.normal(size=(30, 2)), rng.random(10)
    design_matrix = np.vstack(
        [(np.eye(10)[end] - np.eye(10)[start]) * edge_weights[:, None] ** 0.5, np.diag(anchor_weights**0.5)]
    )
    expected = np.linalg.lstsq(
        design_matrix, np.vstack([target_differences * edge_weights[:, None] ** 0.5, np.zeros((10, 2))])
    )[0]
    assert solve_laplacian_system(
        start, end, edge_weights, target_differences, anchor_weights, 0, max_iterations=30
    ) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_path_costs_match_reference_implementation(seed):
    rng = np.random.default_rng(seed)
    costs = rng.integers(-100, 100, (20, 9), np.int16)
    is_start = (rng.random(40) < 0.2) | (np.arange(40) % 20 == 0)
    penalties = rng.integers(5, 40, 40, np.int16), rng.integers(40, 200, 40, np.int16)
    paths = Paths(np.r_[rng.permutation(20), rng.permutation(20)], is_start, rng.integers(-12, 13, 40), *penalties)
    expected, path_costs = np.zeros((2, 20, 9), int)
    for pixel_index, is_first, shift, step_penalty, jump_penalty in zip(*paths, strict=True):
        deviation = np.abs(np.arange(9)[:, None] - np.arange(9) - shift)
        penalty = np.select([deviation == 0, deviation == 1], [0, step_penalty], jump_penalty)
        path_costs = costs[pixel_index] + (0 if is_first else (path_costs - path_costs.min() + penalty).min(axis=1))
        expected[pixel_index] += path_costs
    assert np.array_equal(aggregate_costs(costs, paths), expected)


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize(
    ("thickness", "is_visible", "expected_euler_number"), [(3, False, 2), (3, True, 0), (20, False, 0)]
)
def test_only_invisible_hole_in_thin_sheet_is_closed(axis, thickness, is_visible, expected_euler_number):
    a, b, c = np.abs(np.indices((32, 32, 32), np.float32) - 16)
    plate = np.moveaxis(np.minimum(thickness / 2 - a, 14.5 - np.maximum(b, c)), 0, axis)
    field = np.minimum(plate, np.moveaxis(np.hypot(b, c) - 2.5, 0, axis))
    close_sheet_holes(field, visual_hull=field.copy() if is_visible else plate, resolution=200)
    mesh = GRID.extract_surface(fill_cavities(field))
    assert len(mesh.vertices) - len(mesh.faces) // 2 == expected_euler_number


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("max_faces", [100, 1500])
def test_simplified_mesh_is_watertight_and_within_max_faces(seed, max_faces):
    mesh = simplify_mesh(build_porous_mesh(seed), max_faces)
    assert len(mesh.faces) <= max_faces
    assert mesh.is_watertight()
    assert trimesh.Trimesh(mesh.vertices, mesh.faces).is_volume


def test_subdivision_equalizes_face_areas_and_preserves_volume():
    box = trimesh.creation.box((1, 2, 5))
    mesh = subdivide_mesh(Mesh(np.asarray(box.vertices), np.asarray(box.faces)), 2001)
    assert len(mesh.faces) == 2000
    assert mesh.is_watertight()
    assert mesh.volume == pytest.approx(10)
    assert mesh.areas.max() < 3 * mesh.areas.mean()


def test_make_manifold_splits_shared_edge():
    boxes = trimesh.creation.box() + trimesh.creation.box().apply_translation([1, 1, 0])
    boxes.merge_vertices()
    mesh = Mesh(np.asarray(boxes.vertices), np.asarray(boxes.faces))
    assert not mesh.is_watertight()
    assert make_manifold(mesh).is_watertight()
    assert make_manifold(mesh).volume == pytest.approx(2, rel=1e-3)


def test_open_or_inverted_mesh_is_not_watertight():
    box = trimesh.creation.box()
    assert Mesh(box.vertices, box.faces).is_watertight()
    assert not Mesh(box.vertices, box.faces[1:]).is_watertight()
    assert not Mesh(box.vertices, box.faces[:, ::-1]).is_watertight()


@pytest.mark.parametrize(("is_gap_visible", "expected_component_count"), [(False, 1), (True, 2)])
def test_component_is_connected_unless_gap_is_visible(is_gap_visible, expected_component_count):
    field = build_sphere_field(((9, 16, 16), 7), ((25, 16, 16), 4), ((3, 3, 3), 1.2))
    connect_components(field, visual_hull=field.copy() if is_gap_visible else np.ones_like(field))
    assert ndimage.label(field > 0)[1] == expected_component_count
    assert field[25, 16, 16] > 0 > field[3, 3, 3]


def test_enclosed_cavity_is_filled():
    shell = np.minimum(build_sphere_field(((16, 16, 16), 12)), -build_sphere_field(((16, 16, 16), 6)))
    assert GRID.extract_surface(fill_cavities(shell)).volume == pytest.approx(4 / 3 * np.pi * (12 / 32) ** 3, rel=0.01)


def build_helix_mesh():
    """Return a helix that overlaps itself twice from above, so that one projection cannot parameterize it."""
    y, z, x = np.meshgrid(AXIS, AXIS, AXIS, indexing="ij")
    phase = (y / 0.4 - np.arctan2(z, x) / (2 * np.pi)) % 1 - 0.5
    return GRID.extract_surface(fill_cavities(32 * (0.11 - np.hypot(np.hypot(x, z) - 0.3, phase * 0.4))))


@pytest.mark.parametrize("build_mesh", [build_helix_mesh, lambda: build_porous_mesh(0, sigma=3)])
def test_charts_are_in_unit_square_unmirrored_and_disjoint(build_mesh):
    mesh = simplify_mesh(build_mesh(), 3000)
    atlas = unwrap_uv([mesh], 512)
    (level,) = atlas.levels
    assert np.array_equal(level.vertex_indices[level.faces], mesh.faces)
    assert 0 < level.uv.min() < level.uv.max() < 1
    uv_triangles = level.uv[level.faces]
    areas = np.linalg.det(uv_triangles[:, 1:] - uv_triangles[:, :1]) / 2
    assert areas.min() > 0
    texel_indices = atlas.spans.get_texel_indices(atlas.size)
    coverage_mask = np.bincount(texel_indices, minlength=atlas.size**2) > 0
    assert coverage_mask.mean() == pytest.approx(areas.sum(), rel=0.01)  # `areas` counts an overlap twice
    assert coverage_mask.mean() > 0.35
    rows, columns = (np.array(np.divmod(texel_indices, atlas.size)) + 0.5) / atlas.size
    assert np.abs(atlas.spans.interpolate_corners(uv_triangles) - [columns, 1 - rows]).max() < 1e-4
