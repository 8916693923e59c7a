"""Tests of user-saved and edited views, and of the output files that meshing may overwrite."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from test_mesh import (
    BLACK,
    BLUE,
    LETTER_PARTS,
    RED,
    TOP_VIEW_ROTATION,
    build_ellipsoid,
    build_primitive,
    degrade_views,
    render_test_views,
)

from acc3d.cli import main
from acc3d.errors import Acc3DError
from acc3d.images import composite_on_white
from acc3d.outputs import OutputConflictError, write_output_files
from acc3d.reconstruct import api, shape
from acc3d.reconstruct.checks import load_validated_views
from acc3d.reconstruct.decoding import prepare_maps
from acc3d.reconstruct.formats import list_output_paths
from acc3d.render.loading import load_mesh
from acc3d.render.raycast import Scene
from acc3d.synthetic import primitives
from acc3d.views import FRONT_REFERENCE_FILE, VIEW_FILES, Views

WHITE = (1, 1, 1)


class StopMeshingError(Exception):
    pass


@pytest.fixture
def read_maps(monkeypatch, tmp_path):
    """Return a function that runs only the read stage of `mesh_views` and returns its maps."""

    def stop_meshing(maps):
        raise StopMeshingError(maps)

    def run_read_stage(views):
        with monkeypatch.context() as patch, pytest.raises(StopMeshingError) as exception_info:
            patch.setattr(shape, "align_maps", stop_meshing)
            api.mesh_views(views, tmp_path / "unused.glb")
        return exception_info.value.args[0]

    return run_read_stage


@pytest.fixture(scope="module")
def ball_views():
    return render_test_views([build_ellipsoid(0.3, color=BLUE)], 64)


@pytest.fixture(scope="module")
def letter_views():
    return render_test_views(LETTER_PARTS, 96)


@pytest.fixture(scope="module")
def aligned_views(ball_views):
    """A blue ball with a front image, whose green stripes are finer than the views."""
    front = render_test_views([build_ellipsoid(0.3, color=BLUE)], 256).colors[0]
    front[:, ::2, 1] = 40
    return replace(ball_views, front=front, front_reference=np.stack([ball_views.normals[0], ball_views.colors[0]]))


def write_images(directory, images, suffix=".png", **options):
    for name, image in zip(VIEW_FILES, images, strict=True):
        Image.fromarray(image).save((directory / name).with_suffix(suffix), **options)


def fill_region(path, region, rgba):
    pixels = np.array(Image.open(path).convert("RGBA"))
    pixels[region] = rgba
    Image.fromarray(pixels).save(path)


def composite_images(images, background):
    alpha = images[..., 3:] / 255
    return np.rint(images[..., :3] * alpha + np.array(background) * (1 - alpha)).astype(np.uint8)


def compute_mask_iou(actual, expected):
    return (actual & expected).sum() / (actual | expected).sum()


@pytest.mark.parametrize("has_alpha", [False, True])
def test_white_parts_are_preserved_and_background_does_not_bleed(tmp_path, read_maps, has_alpha):
    parts = [build_ellipsoid(0.22, (0, -0.15, 0), BLACK), build_ellipsoid(0.14, (0, 0.18, 0), WHITE)]
    parts.append(
        build_ellipsoid((0.16, 0.025, 0.025), (0.3, -0.15, 0), WHITE)
    )  # thinner than the misregistration is wide
    images = render_test_views(parts, 96).images
    images[..., :3] = composite_on_white(images)
    images[6:] = np.roll(images[6:], -3, axis=2)
    write_images(tmp_path, images if has_alpha else images[..., :3])
    front_colors = read_maps(tmp_path).colors[0]
    assert front_colors[20:36, 38:58].min() > 0.9  # the head
    assert front_colors[62, 78:88].min() > 0.9  # the arm
    assert front_colors[70:82, 28:68].max() < 0.3  # the body, up to and past its contour


@pytest.mark.parametrize("variant", ["rgb", "rgba"])
def test_panda_keeps_its_white_fraction(shared, read_maps, variant):
    maps = read_maps(shared / "faults/white" / variant).resample_maps(128)
    is_white = np.stack(maps.colors).min(axis=-1) > 0.85
    assert is_white[maps.silhouette_sdfs > 0].mean() == pytest.approx(0.57, abs=0.06)


def test_tapered_pot_is_solid_by_default(tmp_path):
    profile = primitives.revolve_profile([0, 0.6, 0.6, 1, 1, 0], [-1, -1, -1, 1, 1, 1], 16)
    render_test_views([build_primitive(profile, (0.2, 0.15, 0.2))], 64).save(tmp_path)
    assert main(["mesh", str(tmp_path), "--out", str(tmp_path / "pot.glb"), "--faces", "500"]) == 0
    top_depth = Scene.from_mesh(load_mesh(tmp_path / "pot.glb")).render_view(TOP_VIEW_ROTATION, 32).depth[16, 16]
    assert top_depth == pytest.approx(0.15, abs=0.02)


@pytest.mark.parametrize(("has_reference", "rgb"), [(True, (255, 0, 0)), (True, (20, 0, 255)), (False, (255, 0, 0))])
def test_front_view_edit_is_applied_and_other_pixels_keep_detail(
    aligned_views, tmp_path, read_maps, has_reference, rgb
):
    aligned_views.save(tmp_path)
    if not has_reference:  # as the previous release saved them
        (tmp_path / FRONT_REFERENCE_FILE).unlink()
    fill_region(tmp_path / "color_front_masked.png", np.s_[22:30, 22:30], (*rgb, 255))
    front_colors = read_maps(tmp_path).colors[0] * 255
    assert np.abs(front_colors[94:114, 94:114] - rgb).max() < 6
    assert np.abs(front_colors[140:160, 120:160] - aligned_views.front[140:160, 120:160, :3]).max() < 1


@pytest.mark.parametrize("has_reference", [True, False])
def test_front_image_edit_is_applied(aligned_views, tmp_path, read_maps, has_reference):
    aligned_views.save(tmp_path)
    if not has_reference:
        (tmp_path / FRONT_REFERENCE_FILE).unlink()
        Image.fromarray(aligned_views.colors[0]).save(tmp_path / "input.png")
    fill_region(tmp_path / "front.png", np.s_[90:130, 90:130], (255, 0, 0, 255))
    assert (read_maps(tmp_path).colors[0][90:130, 90:130] == RED).all()


def test_part_erased_from_normal_maps_is_removed_from_front_silhouette(aligned_views, tmp_path, read_maps):
    aligned_views.save(tmp_path)
    for name in VIEW_FILES[:6]:
        fill_region(tmp_path / name, np.s_[:16], 0)
    maps = read_maps(tmp_path)
    assert maps.has_input_image
    assert maps.silhouette_sdfs[0, :61].max() < 0 < maps.silhouette_sdfs[0, 67].max()


@pytest.mark.parametrize(
    "parts", [[build_ellipsoid(0.3, color=RED)], [build_ellipsoid((0.2, 0.3, 0.3), color=BLUE)], "photo", "wide"]
)
def test_unrelated_front_image_is_not_used(ball_views, tmp_path, read_maps, parts):
    ball_views.save(tmp_path)
    if isinstance(parts, str):
        Image.new("RGB", (90, 90 if parts == "photo" else 60), "red").save(tmp_path / "front.png")
    else:
        Image.fromarray(render_test_views(parts, 128).colors[0]).save(tmp_path / "front.png")
    maps, expected = read_maps(tmp_path), prepare_maps(ball_views)
    assert np.array_equal(maps.silhouette_sdfs, expected.silhouette_sdfs)
    assert np.array_equal(maps.colors, expected.colors)


def test_documented_example_produces_same_maps_as_infer(tmp_path, monkeypatch, read_maps, toy_image):
    from acc3d import inference

    repository = Path(__file__).parents[1]
    example_code = re.search(r"```python\n(.*?)```", (repository / "docs/python.md").read_text(), re.DOTALL)[1]
    example_code = example_code.replace('"data/examples/robot.png"', '"data/examples/toy.png"')
    example_code = example_code.replace('"data/examples/toy.png"', repr(str(toy_image)))
    maps = []

    def record_maps(views, *_, **__):
        maps.append(read_maps(views))
        return {"seconds": {}}

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("acc3d.mesh_views", record_maps, raising=False)
    monkeypatch.setattr(inference, "mesh_views", record_maps)
    exec(example_code, {})
    example_maps, infer_maps = maps
    assert infer_maps.has_input_image
    for actual in (example_maps, read_maps("outputs/by-hand"), read_maps("outputs/toy")):
        assert np.array_equal(actual.silhouette_sdfs, infer_maps.silhouette_sdfs)
        assert np.array_equal(actual.normals, infer_maps.normals)
        assert all(map(np.array_equal, actual.colors, infer_maps.colors))


@pytest.mark.parametrize("is_degraded", [False, True])
def test_every_swap_of_two_views_is_reported(letter_views, is_degraded):
    views = degrade_views(letter_views, 0, shift_std=0.005) if is_degraded else letter_views
    load_validated_views(views)
    for first, second in zip(*np.triu_indices(6, 1), strict=True):
        order = np.arange(6)
        order[[first, second]] = second, first
        with pytest.raises(
            Acc3DError, match=f"({VIEW_FILES[first]}|{VIEW_FILES[second]}).*swapped|swapped.*{VIEW_FILES[first]}"
        ):
            load_validated_views(Views(views.normals[order], views.colors[order]))


def test_thin_noisy_object_is_not_reported_as_swapped():
    views = render_test_views([build_ellipsoid((0.3, 0.02, 0.04))], 64)
    for seed in range(8):
        load_validated_views(degrade_views(views, seed))


def test_swapped_color_views_are_reported(letter_views):
    with pytest.raises(Acc3DError, match=r"color_back_masked\.png shows the front view"):
        load_validated_views(Views(letter_views.normals, letter_views.colors[[3, 1, 2, 0, 4, 5]]))


def test_normal_map_swapped_with_its_color_view_is_reported(ball_views):
    images = ball_views.images
    images[[0, 6]] = images[[6, 0]]
    with pytest.raises(Acc3DError, match=r"normals_front_masked\.png and color_front_masked\.png are swapped"):
        load_validated_views(Views(*np.split(images, 2)))


@pytest.mark.parametrize(
    ("view_indices", "channel", "expected_message"),
    [
        (np.s_[:], 1, "normal maps .* have the green channel"),
        (2, 1, r"normals_right_masked\.png has the green channel"),
        (0, 0, r"normals_front_masked\.png has X flipped"),
        (np.s_[:], 0, "red or blue channel is flipped"),
    ],
)
def test_flipped_normal_channel_is_reported(ball_views, view_indices, channel, expected_message):
    normals = ball_views.normals.copy()
    normals[view_indices, ..., channel] ^= 255
    with pytest.raises(Acc3DError, match=expected_message):
        load_validated_views(Views(normals, ball_views.colors))


@pytest.mark.parametrize("background", [(128, 128, 255), (127, 127, 255), (200, 200, 200)])
def test_background_that_encodes_a_normal_is_reported_unless_color_has_alpha(ball_views, tmp_path, background):
    normals = composite_images(ball_views.normals, background)
    write_images(tmp_path, [*normals, *composite_on_white(ball_views.colors)])
    with pytest.raises(Acc3DError, match=re.escape(f"normals_front_masked.png has the background {background}")):
        load_validated_views(tmp_path)
    write_images(tmp_path, [*normals, *ball_views.colors])
    assert np.array_equal(load_validated_views(tmp_path).normals[..., 3], ball_views.normals[..., 3])


@pytest.mark.parametrize("has_alpha", [False, True])
@pytest.mark.parametrize("file_index", [0, 1, 6])
def test_patch_erased_in_one_view_is_filled(ball_views, tmp_path, read_maps, has_alpha, file_index):
    write_images(tmp_path, ball_views.images if has_alpha else composite_on_white(ball_views.images))
    expected = read_maps(tmp_path)
    fill_region(tmp_path / VIEW_FILES[file_index], np.s_[28:36, 28:36], 0)
    maps = read_maps(tmp_path)
    assert np.array_equal(maps.silhouette_sdfs > 0, expected.silhouette_sdfs > 0)
    assert np.abs(maps.normals - expected.normals).max() < 0.4
    assert np.abs(np.array(maps.colors) - expected.colors)[:, 20:44, 20:44].max() < 0.02


def test_hole_through_the_object_is_not_filled(read_maps):
    views = render_test_views(
        [build_primitive(primitives.create_torus(0.3, 12), 0.25, rotation_matrix=TOP_VIEW_ROTATION)], 64
    )
    assert (read_maps(views).silhouette_sdfs[[0, 1, 3, 5], 128, 128] < 0).all()


def test_alpha_254_is_opaque(ball_views, tmp_path):
    rgb = composite_on_white(ball_views.images)
    write_images(tmp_path, rgb)
    expected = load_validated_views(tmp_path).images
    write_images(tmp_path, np.concatenate([rgb, np.full_like(rgb[..., :1], 254)], axis=-1))
    assert np.array_equal(load_validated_views(tmp_path).images, expected)


@pytest.mark.parametrize("suffix", [".webp", ".PNG", ".tif", ".tga", ".jpg", ".bmp"])
def test_views_load_from_other_image_formats(ball_views, tmp_path, suffix):
    has_alpha = suffix not in (".jpg", ".bmp")
    write_images(tmp_path, ball_views.images if has_alpha else composite_on_white(ball_views.images), suffix)
    views, expected_masks = load_validated_views(tmp_path), ball_views.normals[..., 3] > 127
    assert compute_mask_iou(views.normals[..., 3] > 127, expected_masks) > 0.95
    assert np.abs(views.images.astype(int) - ball_views.images)[:, 24:40, 24:40].mean() < 4


def test_view_in_two_formats_is_reported_only_if_they_differ(ball_views, tmp_path):
    ball_views.save(tmp_path)
    write_images(tmp_path, ball_views.images, ".webp")
    assert np.array_equal(load_validated_views(tmp_path).images, ball_views.images)
    fill_region(tmp_path / "color_back_masked.webp", np.s_[28:36, 28:36], 255)
    with pytest.raises(Acc3DError, match=r"color_back_masked\.webp are different images"):
        load_validated_views(tmp_path)


@pytest.mark.parametrize("is_modified_output", [False, True])
@pytest.mark.parametrize("name", ["hero.obj", "hero.mtl", "hero_color.png", "hero_normal.png", "hero.gif"])
def test_conflicting_user_file_is_reported_and_preserved(ball_views, tmp_path, name, is_modified_output):
    if is_modified_output:
        write_output_files({tmp_path / name: b"generated"})
    (tmp_path / name).write_bytes(b"user data")
    with pytest.raises(OutputConflictError, match=name):
        api.mesh_views(ball_views, tmp_path / "hero.obj", turntable=tmp_path / "hero.gif")
    assert {path.name: path.read_bytes() for path in tmp_path.glob("hero*")} == {name: b"user data"}


def test_own_outputs_are_replaced_and_json_stays_valid_with_a_warning(tmp_path, capsys):
    render_test_views([build_ellipsoid(0.1)], 32).save(tmp_path)
    Image.new("RGB", (64, 64)).save(tmp_path / "front.png")
    output_paths = list_output_paths(tmp_path / "hero.obj")
    write_output_files(dict.fromkeys(output_paths, b"generated"))
    assert main(["mesh", str(tmp_path), "--out", str(output_paths[0]), "--faces", "100", "--json"]) == 0
    assert all(path.read_bytes() != b"generated" for path in output_paths)
    captured = capsys.readouterr()
    assert json.loads(captured.out)["front_mismatch"] in captured.err


def test_obj_names_that_differ_in_whitespace_share_no_sidecar():
    paths = [path for name in ("a b.obj", "a_b.obj", "a#b.obj") for path in list_output_paths(Path(name))]
    assert len(set(paths)) == 12


def test_saving_views_preserves_edits_and_removes_stale_front_image(aligned_views, ball_views, tmp_path):
    aligned_views.save(tmp_path)
    ball_views.save(tmp_path)
    assert Views.load(tmp_path).front is None
    fill_region(tmp_path / VIEW_FILES[7], np.s_[30:34, 30:34], 255)
    with pytest.raises(OutputConflictError, match=VIEW_FILES[7]):
        ball_views.save(tmp_path)
