"""Regression tests for the artifacts of generated views."""

import numpy as np
import pytest
import trimesh
from PIL import Image
from scipy import ndimage
from test_mesh import (
    BLACK,
    TOP_VIEW_ROTATION,
    build_ellipsoid,
    degrade_views,
    reconstruct_geometry,
    render_test_views,
    weld_mesh,
)

from acc3d.cameras import ROTATIONS, compute_camera_rotation
from acc3d.images import composite_on_white
from acc3d.meshes import Mesh
from acc3d.reconstruct.decoding import prepare_maps
from acc3d.reconstruct.raycast_scene import build_scene
from acc3d.views import VIEW_FILES, Views


def build_box(extents, center=(0, 0, 0)):
    box = trimesh.creation.box(extents)
    return Mesh.from_arrays(box.vertices + center, box.faces, colors=(0.4, 0.4, 0.5))


def render_with_pose_errors(parts, image_size, elevation_errors):
    """Return degraded views, each of which shows `parts` from its own elevation."""
    rotations = [compute_camera_rotation(0, elevation) for elevation in elevation_errors]
    view_sets = [
        render_test_views([part.apply_transform(rotation) for part in parts], image_size) for rotation in rotations
    ]
    images = np.stack([view_sets[index % len(view_sets)].images[index] for index in range(12)])
    return degrade_views(Views(images[:6], images[6:]), seed=0, shift_std=0.002)


@pytest.mark.parametrize("image_size", [214, 640])
def test_cat_has_no_whiskers_and_no_white_rim(shared, tmp_path, image_size):
    for name in VIEW_FILES:
        image = Image.open(shared / "generated-views/cat" / name)
        image.resize((image_size, image_size), Image.Resampling.LANCZOS).save(tmp_path / name, compress_level=0)
    maps = prepare_maps(Views.load(tmp_path)).resample_maps(256)
    for mask in maps.silhouette_sdfs > 0:
        body_distances = ndimage.distance_transform_edt(~ndimage.binary_opening(mask, iterations=3))
        assert body_distances[mask].max() < 8
    is_white = maps.colors[3].min(axis=-1) > 0.9  # the back is brown
    assert is_white[np.abs(maps.silhouette_sdfs[3]) < 0.01].mean() < 0.005


def test_color_view_is_registered_to_its_normal_map():
    parts = [build_ellipsoid(0.3, color=BLACK), build_ellipsoid(0.08, (0, 0, 0.25), (1, 0, 0))]
    images = composite_on_white(render_test_views(parts, 96).images)
    images[6:] = np.roll(images[6:], (-2, 3), axis=(1, 2))
    is_red = prepare_maps(Views.from_pictures(images)).colors[0][..., 0] > 0.5
    assert np.argwhere(is_red).mean(axis=0) == pytest.approx([47.5, 47.5], abs=1)


def test_thin_horizontal_slab_has_no_holes():
    parts = [build_box((0.62, 0.02, 0.46)), build_box((0.14, 0.16, 0.14), (0.1, 0.08, 0))]
    mesh = reconstruct_geometry(render_with_pose_errors(parts, 160, (0.5, -0.5)))
    assert weld_mesh(mesh).body_count == 1
    top_mask = build_scene(mesh).render_view(TOP_VIEW_ROTATION, 100).mask
    assert np.array_equal(ndimage.binary_fill_holes(top_mask), top_mask)
    assert top_mask.mean() == pytest.approx(0.62 * 0.46, rel=0.1)


def test_low_wide_animal_covers_its_inconsistent_silhouettes():
    parts = [build_ellipsoid((0.16, 0.06, 0.28)), build_ellipsoid((0.05, 0.04, 0.09), (0, 0.03, 0.33))]
    parts += [build_ellipsoid((0.13, 0.02, 0.045), (x, -0.04, z)) for x in (-0.22, 0.22) for z in (-0.15, 0.15)]
    views = render_with_pose_errors(parts, 160, (1.5, -1.5))
    mesh = reconstruct_geometry(views)
    scene, expected_masks = build_scene(mesh), views.normals[..., 3] > 127
    masks = np.stack([scene.render_view(rotation, 160).mask for rotation in ROTATIONS])
    assert weld_mesh(mesh).body_count == 1
    assert (masks & expected_masks).sum() / expected_masks.sum() > 0.88
