import json

import numpy as np
import pytest
from PIL import Image

from acc3d.cameras import ROTATIONS, compute_pixel_centers, encode_normals
from acc3d.errors import Acc3DError
from acc3d.outputs import OutputConflictError
from acc3d.rigs.era3d import ERA3D_RIG
from acc3d.rigs.zero123plus import ZERO123PLUS_RIG
from acc3d.silhouettes import estimate_silhouette
from acc3d.views import VIEW_FILES, WONDER3D_FILES, Views

IMAGE_SIZE, RADIUS = 48, 0.35


def render_sphere(normal_length=1.0):
    """Return a white sphere's exact coverage (S, S, 1), and its 12 images (12, S, S, 3) with no background."""
    x, y = np.meshgrid(compute_pixel_centers(IMAGE_SIZE) / RADIUS, -compute_pixel_centers(IMAGE_SIZE) / RADIUS)
    alpha = np.clip((1 - np.hypot(x, y)) * RADIUS * IMAGE_SIZE + 0.5, 0, 1)[..., None]
    camera_normals = (
        np.stack([x, y, np.sqrt(np.clip(1 - x**2 - y**2, 0, 1))], -1) / np.maximum(np.hypot(x, y), 1)[..., None]
    )
    normals = np.stack([encode_normals(normal_length * camera_normals @ rotation) for rotation in ROTATIONS])
    return alpha, np.concatenate([normals, np.ones_like(normals)])


def to_uint8(values):
    return np.rint(np.clip(values, 0, 1) * 255).astype(np.uint8)


def write_images(directory, images, names=VIEW_FILES):
    for name, image in zip(names, images, strict=True):
        Image.fromarray(image).save(directory / name)


@pytest.fixture
def rgba_images():
    alpha, images = render_sphere()
    return to_uint8(np.concatenate([images, np.broadcast_to(alpha, (12, IMAGE_SIZE, IMAGE_SIZE, 1))], -1))


def test_saved_views_load_unchanged(tmp_path, rgba_images):
    front = np.random.default_rng(0).integers(0, 256, (96, 96, 4), np.uint8)
    Views(rgba_images[:6], rgba_images[6:], front).save(tmp_path)
    loaded = Views.load(tmp_path)
    assert np.array_equal(loaded.images, rgba_images)
    assert np.array_equal(loaded.front, front)


@pytest.mark.parametrize("background", [1.0, 0.97, 0.5, 0.0])
@pytest.mark.parametrize("normal_length", [1.0, 0.8])
def test_mask_is_estimated_for_white_object_without_alpha(tmp_path, background, normal_length):
    alpha, images = render_sphere(normal_length)
    noise = np.random.default_rng(0).normal(0, 0.01, images.shape)
    composited = to_uint8(images * alpha + background * (1 - alpha) + noise)
    write_images(tmp_path, composited)
    loaded = Views.load(tmp_path).images
    assert np.array_equal(loaded[..., :3], composited)
    assert (loaded[:, alpha[..., 0] > 0.9, 3] > 127).all()
    assert (loaded[:, alpha[..., 0] < 0.1, 3] < 128).all()


def test_silhouette_area_matches_object_area():
    alpha, images = render_sphere()
    for image in to_uint8(images[:6] * alpha + 1 - alpha):
        assert estimate_silhouette(image).sum() == pytest.approx(np.pi * (RADIUS * IMAGE_SIZE) ** 2, rel=0.03)


def test_wonder3d_color_views_use_normal_map_masks(tmp_path, rgba_images):
    write_images(tmp_path, [*rgba_images[:6], *rgba_images[6:, ..., :3]], WONDER3D_FILES)
    assert np.array_equal(Views.load(tmp_path).images, rgba_images)


def test_edited_view_loads_from_opaque_palette_image(tmp_path, rgba_images):
    write_images(tmp_path, rgba_images)
    Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), "red").quantize().save(tmp_path / "color_back_masked.png")
    back = Views.load(tmp_path).colors[3]
    assert (back[..., :3] == (255, 0, 0)).all()
    assert np.array_equal(back[..., 3], rgba_images[3, ..., 3])


@pytest.mark.parametrize("name", [VIEW_FILES[0], VIEW_FILES[8]])
@pytest.mark.parametrize(
    ("corrupt_file", "cause"),
    [
        (lambda file: file.unlink(), "does not exist"),
        (lambda file: file.write_bytes(file.read_bytes()[:60]), "cannot be read"),
        (lambda file: Image.new("RGB", (50, 40)).save(file), "is 50x40; all 12 views must be 48x48"),
    ],
)
def test_error_names_invalid_file(tmp_path, rgba_images, name, corrupt_file, cause):
    write_images(tmp_path, rgba_images)
    corrupt_file(tmp_path / name)
    with pytest.raises(Acc3DError, match=f"{name} {cause}"):
        Views.load(tmp_path)


def test_error_names_missing_directory(tmp_path):
    with pytest.raises(Acc3DError, match="nonexistent is not a directory"):
        Views.load(tmp_path / "nonexistent")


@pytest.mark.parametrize("background", [127, 255])
def test_color_only_alpha_keeps_enclosed_regions_and_rgb(tmp_path, background):
    noise = np.random.default_rng(0).integers(-4, 5, (6, 32, 32, 3))
    images = (background + noise).clip(0, 255).astype(np.uint8)
    images[:, 8:24, 4:20] = (200, 30, 30)
    images[:, 12:16, 8:12] = background
    expected_alpha = np.zeros((6, 32, 32))
    expected_alpha[:, 8:24, 4:20] = 255
    views = Views.from_pictures(images, rig=ZERO123PLUS_RIG, background=background)
    assert views.normals is None and views.to_contact_sheet().size == (6 * 192, 192)
    np.testing.assert_array_equal(views.colors, np.concatenate([images, expected_alpha[..., None]], -1))
    views.save(tmp_path)
    write_images(tmp_path, images[:1], ["color_0_masked.png"])  # as an editor saves it, without alpha
    loaded = Views.load(tmp_path)
    assert (loaded.normals, loaded.rig) == (None, ZERO123PLUS_RIG)
    np.testing.assert_array_equal(loaded.colors, views.colors)


def test_image_count_must_match_rig():
    with pytest.raises(Acc3DError, match="6 cameras: expected 6 color views, or 12 images with normal maps, not 5"):
        Views.from_pictures(np.zeros((5, 8, 8, 3), np.uint8))


def test_saving_replaces_unmodified_views_of_another_rig(tmp_path, rgba_images):
    Views(rgba_images[:6], rgba_images[6:]).save(tmp_path)
    modified_path = tmp_path / VIEW_FILES[0]
    Image.new("RGB", (8, 8)).save(modified_path)
    with pytest.raises(OutputConflictError, match=VIEW_FILES[0]):
        Views(None, rgba_images[6:]).save(tmp_path)
    views = Views(None, rgba_images[6:], rig=ZERO123PLUS_RIG)
    views.save(tmp_path)
    assert {path.name for path in tmp_path.glob("*.png")} == {*views.file_names, modified_path.name}


def test_version_1_without_rig_name_loads_as_era3d(tmp_path, rgba_images):
    Views(rgba_images[:6], rgba_images[6:]).save(tmp_path)
    record = json.loads((tmp_path / "cameras.json").read_text())
    assert (record["version"], record.pop("rig")) == (1, "level")
    (tmp_path / "cameras.json").write_text(json.dumps(record))
    assert Views.load(tmp_path).rig is ERA3D_RIG
