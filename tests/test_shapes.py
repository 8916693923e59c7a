from pathlib import Path

import numpy as np
import pytest

from acc3d.cameras import ROTATIONS
from acc3d.images import open_cutout
from acc3d.meshes import compute_corner_normals
from acc3d.render.raycast import Scene
from acc3d.render.rigs import fit_to_aligned_rig
from acc3d.synthetic import primitives
from acc3d.synthetic.shape_builder import ShapeBuilder
from acc3d.synthetic.shapes import FAMILIES, SOFT_DEFORMATION, generate_shape


def compute_volume(vertices, faces):
    return np.linalg.det(vertices[faces]).sum() / 6


@pytest.mark.parametrize(
    ("grid", "expected"),
    [
        (primitives.create_superellipsoid(1, 1, 16), 4 / 3 * np.pi),
        (primitives.create_superellipsoid(0.02, 0.02, 16), 8),
        (primitives.create_cylinder(1, 16), 2 * np.pi),
        (primitives.create_cylinder(0, 16), 2 / 3 * np.pi),
        (primitives.create_torus(0.25, 16), 2 * np.pi**2 * 0.75 * 0.25**2),
        (primitives.create_tube(np.array([(0.0, 0, 0), (1, 2, 2)]), np.ones(2), 16), (3 + 4 / 3) * np.pi),
    ],
)
def test_primitives_have_analytic_volume_and_outward_normals(grid, expected):
    points, normals = (array.reshape(-1, 3) for array in grid)
    faces = primitives.triangulate_grid(*grid[0].shape[:2])
    assert compute_volume(points, faces) == pytest.approx(expected, rel=0.02)
    a, b, c = points[faces.T]
    assert (np.einsum("fi,fci->fc", np.cross(b - a, c - a), normals[faces]) > -1e-9).all()


def test_shape_depends_only_on_seed_and_index():
    first, other_index, other_seed, repeated = (generate_shape(*key) for key in ((1, 2), (1, 3), (2, 2), (1, 2)))
    np.testing.assert_array_equal(first.vertices, repeated.vertices)
    np.testing.assert_array_equal(first.colors, repeated.colors)
    assert not any(np.array_equal(first.vertices, other.vertices) for other in (other_index, other_seed))


@pytest.mark.parametrize("build_shape", [build_shape for build_shape, _, _ in FAMILIES])
def test_every_family_builds_visible_solids(build_shape):
    for seed in range(8):
        builder = ShapeBuilder(np.random.default_rng(seed))
        build_shape(builder)
        assert all(compute_volume(part.vertices, part.faces) > 0 for part in builder.parts)
        scene = fit_to_aligned_rig(Scene.from_mesh(builder.build_mesh()))
        for camera in ROTATIONS[[0, 2]]:
            buffers = scene.render_view(camera, 48)
            assert buffers.coverage.mean() > 0.02
            assert buffers.colors.min() >= 0 and buffers.colors.max() <= 1 + 1e-5
            assert (buffers.normals[buffers.mask] @ camera[2] > 0).mean() > 0.97


@pytest.mark.parametrize("seed", range(5))
def test_deformed_normals_match_deformed_surface(seed):
    builder = ShapeBuilder(np.random.default_rng(seed))
    builder.add_grid(primitives.create_superellipsoid(1, 1, 24), builder.accent_material)
    mesh = builder.build_perturbed_mesh(SOFT_DEFORMATION)
    cosines = (mesh.normals * compute_corner_normals(mesh.vertices, mesh.faces)).sum(-1)
    assert np.median(cosines) > np.cos(np.radians(2))


def test_shape_colors_span_brightness_and_chroma_ranges():
    view_buffers = [
        fit_to_aligned_rig(Scene.from_mesh(generate_shape(0, index))).render_view(ROTATIONS[0], 16)
        for index in range(60)
    ]
    colors = np.array([buffers.colors[buffers.mask].mean(0) for buffers in view_buffers])
    brightness, chroma = colors.mean(1), np.ptp(colors, axis=1)
    assert brightness.min() < 0.2 and brightness.max() > 0.8
    assert chroma.min() < 0.05 and chroma.max() > 0.6
    assert set(colors.argmax(1)) == {0, 1, 2}


@pytest.mark.parametrize("name", ["toy.png", "robot.png"])
def test_example_images_are_cutouts(name):
    assert open_cutout(Path(__file__).parents[1] / "data/examples" / name).size == (512, 512)
