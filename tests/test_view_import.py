"""Tests of reading views as they are saved. Each expects the views that were rendered, at their own cameras."""

import json
from functools import cache

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from test_mesh import build_ellipsoid

from acc3d.cameras import rotate_normal_map
from acc3d.cli import main
from acc3d.errors import Acc3DError
from acc3d.images import composite_on_gray
from acc3d.meshes import Mesh
from acc3d.outputs import write_output_files
from acc3d.render.raycast import Scene
from acc3d.render.rigs import render_views
from acc3d.rigs.base import Camera, Rig
from acc3d.rigs.registry import get_rig
from acc3d.view_import.api import import_views
from acc3d.view_import.figures import compute_iou, compute_mirror_iou
from acc3d.view_import.segmentation import segment_image
from acc3d.views import Views

TILE_SIZE = 96
SIDE_NAMES = ("front", "right", "back", "left")
# A figure with a nose, an apron and a backpack. It holds a ball at its right side, without touching it.
FIGURE_PARTS = [
    build_ellipsoid((0.15, 0.24, 0.1), (0, -0.12, 0), (0.1, 0.3, 0.8)),
    build_ellipsoid(0.12, (0, 0.23, 0), (0.4, 0.2, 0.1)),
    build_ellipsoid(0.09, (0, 0.22, 0.06), (0.9, 0.7, 0.5)),
    build_ellipsoid((0.03, 0.03, 0.08), (0, 0.22, 0.16), (0.9, 0.1, 0.1)),
    build_ellipsoid((0.12, 0.1, 0.06), (0, -0.16, 0.06), (0.9, 0.8, 0.1)),
    build_ellipsoid((0.1, 0.11, 0.09), (0, -0.04, -0.15), (0.1, 0.6, 0.2)),
    build_ellipsoid((0.12, 0.035, 0.035), (-0.18, 0, 0), (0.7, 0.2, 0.7)),
    build_ellipsoid(0.05, (0.23, -0.1, 0), (0.9, 0.4, 0.1)),
]


@cache
def render_figure(rig, image_size=TILE_SIZE):
    """Return the views of a rig's name, or of a tuple of azimuths."""
    if isinstance(rig, tuple):
        rig = Rig("level", tuple(Camera(str(azimuth), azimuth) for azimuth in rig))
    return render_views(Scene.from_mesh(Mesh.from_parts(FIGURE_PARTS)), rig, image_size)


def save_files(directory, names, images):
    for name, image in zip(names, images, strict=True):
        (directory / name).parent.mkdir(exist_ok=True)
        Image.fromarray(image).save(directory / name)
    return directory


def tile_images(images, row_count):
    return np.vstack([np.hstack(list(row)) for row in np.split(np.asarray(images), row_count)])


def save_image(path, pixels, **options):
    Image.fromarray(pixels).save(path, **options)
    return path


def rotate_to_camera_frames(views):
    normals = views.normals.copy()
    for normal_map, rotation in zip(normals, views.rig.rotations, strict=True):
        normal_map[..., :3] = rotate_normal_map(normal_map[..., :3], rotation)
    return normals


def list_source_names(imported):
    return [camera["image"] for camera in imported.to_report()["cameras"].values()]


def assert_views_match(actual, expected, min_iou=0.93, max_error=4):
    assert actual.rig == expected.rig and actual.size == expected.size
    for actual_image, expected_image in zip(actual.images, expected.images[-len(actual.images) :], strict=True):
        assert compute_iou(actual_image[..., 3] > 127, expected_image[..., 3] > 127) > min_iou
        assert (
            np.abs(actual_image[..., :3].astype(int) - expected_image[..., :3])[expected_image[..., 3] == 255].mean()
            < max_error
        )


def draw_sheet(azimuths, background="white", spacings=(14, 40, 22, 55, 18, 30, 25, 35), decoration=None):
    """Return a sheet of figures at unequal spacing and heights."""
    figures = [Image.fromarray(color) for color in render_figure(azimuths, 256).colors]
    figures = [figure.crop(figure.getbbox()) for figure in figures]
    scales = np.resize([1, 0.97, 1.03], len(figures))
    figures = [
        each.resize((round(each.width * s), round(each.height * s))) for each, s in zip(figures, scales, strict=True)
    ]
    lefts = np.cumsum([spacing + each.width for spacing, each in zip(spacings, figures, strict=False)])
    lefts -= [figure.width for figure in figures]
    sheet = Image.new("RGBA", (int(lefts[-1]) + figures[-1].width + 20, 290), background)
    draw, ground = ImageDraw.Draw(sheet), 235
    if decoration == "text":
        draw.text((10, 5), "Character sheet", fill="black", font=ImageFont.load_default(18))
        for row in (ground - figures[0].height, 120, ground):
            draw.line((4, row, sheet.width - 4, row), fill=(120, 160, 220), width=2)
    for left, figure, caption in zip(lefts.tolist(), figures, ["FRONT", "2", "side view", "Back"] * 2, strict=False):
        if decoration == "shadow":
            shadow = Image.new("L", sheet.size)
            ImageDraw.Draw(shadow).ellipse((left, ground - 8, left + figure.width, ground + 8), fill=60)
            sheet.paste("black", mask=shadow.filter(ImageFilter.GaussianBlur(6)))
        sheet.alpha_composite(figure, (left, ground - figure.height))
        if decoration == "text":
            draw.text((left + 20, ground + 15), caption, fill="black", font=ImageFont.load_default(16))
    return sheet


def assert_sheet_matches(imported, azimuths, min_iou=0.9):
    """Assert that each drawn view has its azimuth and its silhouette, and that all have one height."""
    cameras = sorted(imported.to_report()["cameras"].values(), key=lambda camera: camera["image"])
    assert tuple(camera["azimuth"] for camera in cameras) == azimuths
    masks = imported.views.colors[..., 3] > 127
    for mask, camera in zip(masks, imported.views.rig.cameras, strict=True):
        expected = render_figure(azimuths, 256).colors[azimuths.index(camera.azimuth), :, ::-1, 3] > 127
        assert compute_mirror_iou(mask, expected) > min_iou
    assert np.ptp(masks.any(axis=2).sum(axis=1)) <= 2


@pytest.mark.parametrize(
    "names",
    [
        ("front.png", "right.png", "back.png", "left.png"),
        ("front.png", "left.png", "back.png", "right.png"),
        ("left_shoe_Front.tiff", "left_shoe_LeftSide.tif", "left_shoe_rear.PNG", "left_shoe_rightside.tga"),
        ("front.png", "side2.png", "back.png", "side1.png"),
        ("view-0.png", "view-270.png", "view-180.png", "view-90.png"),
        ("az0_el0.png", "az90_el0.png", "az180_el0.png", "az-90_el0.png"),
        ("frame 9.png", "frame 10.png", "frame 11.png", "frame 12.png"),
        ("1.png", "4.png", "2.png", "3.png"),
        ("view.png", "view (1).png", "view (2).png", "view (3).png"),
        ("a.png", "d.png", "c.png", "b.png"),
        tuple(f"color_{name}_masked.png" for name in ("front", "left", "back", "right")),
    ],
)
def test_directory_gives_same_views_under_any_names(tmp_path, names):
    expected = render_figure("turnaround")
    imported = import_views(save_files(tmp_path, names, expected.colors))
    assert list_source_names(imported) == list(names) and not imported.warnings
    assert_views_match(imported.views, expected, min_iou=0.999)


def test_other_images_and_own_outputs_are_not_views(tmp_path):
    expected = render_figure("turnaround")
    names = [f"{name}.png" for name in (*SIDE_NAMES, "concept")]
    save_files(tmp_path, names, [*expected.colors, expected.colors[0]])
    write_output_files({tmp_path / "top_color.png": b"a texture", tmp_path / "top_normal.png": b"a texture"})
    imported = import_views(tmp_path)
    assert imported.views.rig == expected.rig and imported.warnings[0].endswith("are not used: concept.png")


@pytest.mark.parametrize(
    ("rig_name", "row_count", "background", "suffix"),
    [
        ("zero123plus", 3, 127, ".png"),
        ("zero123plus", 3, 255, ".jpg"),
        ("era3d", 1, 108, ".png"),
        ("era3d", 2, 255, ".png"),
        ("cube", 1, 0, ".png"),
        ("cube", 3, None, ".png"),
        ("turnaround", 2, 255, ".png"),
        ("turnaround", 4, None, ".png"),
    ],
)
def test_grid_gives_its_rig(tmp_path, rig_name, row_count, background, suffix):
    expected = render_figure(rig_name)
    pixels = tile_images(expected.colors, row_count)
    save_image(
        tmp_path / f"grid{suffix}", pixels if background is None else composite_on_gray(pixels, background), quality=92
    )
    assert_views_match(import_views(tmp_path).views, expected, min_iou=0.9, max_error=12 if suffix == ".jpg" else 2)


def test_separator_lines_are_not_objects(tmp_path):
    expected = render_figure("zero123plus")
    tiles = composite_on_gray(expected.colors, 255)
    tiles[:, :, :2] = tiles[:, :2] = 0
    assert_views_match(import_views(save_image(tmp_path / "grid.png", tile_images(tiles, 3))).views, expected)


@pytest.mark.parametrize("turn_count", [1, 2])
def test_rotated_top_and_bottom_views_are_turned_back(tmp_path, turn_count):
    expected = render_figure("cube")
    colors = [
        *expected.colors[[0, 3, 2, 1]],
        np.rot90(expected.colors[4], turn_count),
        np.rot90(expected.colors[5], -turn_count),
    ]
    save_files(tmp_path, [f"{name}.png" for name in expected.rig.view_names], colors)
    assert_views_match(import_views(tmp_path, "cube").views, expected, min_iou=0.999)


@pytest.mark.parametrize("rig_name", ["era3d", "zero123plus"])
@pytest.mark.parametrize("normal_frame", ["front", "own"])
def test_normal_maps_beside_a_grid_are_read_in_the_world_frame(tmp_path, rig_name, normal_frame):
    expected = render_figure(rig_name)
    normals = rotate_to_camera_frames(expected) if normal_frame == "own" else expected.normals
    grids = composite_on_gray(tile_images(expected.colors, 3), 255), composite_on_gray(tile_images(normals, 3), 127)
    imported = import_views(save_image(tmp_path / "grid.png", np.hstack(grids)))
    assert imported.to_report()["normal_frame"] == normal_frame and imported.views.normals is not None
    assert_views_match(imported.views, expected)


def test_own_contact_sheet_is_read(tmp_path):
    expected = render_figure("era3d")
    save_image(tmp_path / "views.png", composite_on_gray(tile_images([*expected.colors, *expected.normals], 2), 255))
    actual = import_views(tmp_path / "views.png").views
    assert actual.normals is not None
    assert_views_match(actual, expected)


def test_stored_normals_in_their_own_frames_are_rotated(tmp_path):
    expected = render_figure("era3d")
    Views(rotate_to_camera_frames(expected), expected.colors).save(tmp_path)
    assert_views_match(import_views(tmp_path).views, expected, min_iou=0.999, max_error=1)


def test_stored_views_are_unchanged(tmp_path):
    render_figure("era3d").save(tmp_path)
    assert np.array_equal(import_views(tmp_path).views.images, render_figure("era3d").images)


@pytest.mark.parametrize("rig_name", ["era3d", "turnaround"])
def test_colors_keep_their_size_beside_smaller_normal_maps(tmp_path, rig_name):
    expected = render_figure(rig_name, 2 * TILE_SIZE)
    save_files(
        tmp_path, expected.file_names, [*render_figure(rig_name).normals, *composite_on_gray(expected.colors, 255)]
    )
    actual = import_views(tmp_path).views
    assert actual.normals is not None
    assert_views_match(actual, expected)


def test_flipped_normal_channel_is_reported_for_any_rig(tmp_path):
    views = render_figure("turnaround")
    normals = rotate_to_camera_frames(views)
    normals[..., 1] ^= 255
    names = [f"{modality}/{index}.png" for modality in ("normals", "images") for index in range(4)]
    with pytest.raises(Acc3DError, match="green channel"):
        import_views(save_files(tmp_path, names, [*normals, *views.colors]))


def test_mask_files_give_the_silhouettes(tmp_path):
    expected = render_figure("turnaround")
    backgrounds = np.random.default_rng(0).integers(0, 256, expected.colors[..., :3].shape, np.uint8)
    save_files(tmp_path, [f"{name}_mask.png" for name in SIDE_NAMES], expected.colors[..., 3])
    colors = np.where(expected.colors[..., 3:] > 0, expected.colors[..., :3], backgrounds)
    save_files(tmp_path, [f"{name}.png" for name in SIDE_NAMES], colors)
    assert_views_match(import_views(tmp_path).views, expected, min_iou=0.999)


def test_color_grid_is_paired_with_a_smaller_grid_of_normal_maps(tmp_path):
    expected = render_figure("zero123plus", 2 * TILE_SIZE)
    grids = tile_images(expected.colors, 3), tile_images(render_figure("zero123plus").normals, 3)
    actual = import_views(save_files(tmp_path, ["colors.png", "normals.png"], grids)).views
    assert actual.normals is not None
    assert_views_match(actual, expected)


def test_non_square_files_are_padded(tmp_path):
    expected = render_figure("turnaround")
    save_files(tmp_path, [f"{name}.png" for name in SIDE_NAMES], expected.colors[:, :, 10:-10])
    assert_views_match(import_views(tmp_path).views, expected, min_iou=0.999)


@pytest.mark.parametrize(
    "azimuths",
    [(0, 90), (0, 270, 180), (0, 180, 90, 270), (0, 45, 90, 180), (0, 315, 270, 225, 180), tuple(range(0, 360, 45))],
)
def test_sheet_gives_its_azimuths(tmp_path, azimuths):
    draw_sheet(azimuths).convert("RGB").save(tmp_path / "sheet.png")
    assert_sheet_matches(import_views(tmp_path / "sheet.png", "turnaround" if len(azimuths) == 3 else None), azimuths)


@pytest.mark.parametrize(
    ("background", "decoration", "suffix"),
    [
        ("white", "text", ".png"),
        ("white", "text", ".jpg"),
        ("gray", "text", ".png"),
        (0, "text", ".png"),
        ("white", "shadow", ".png"),
    ],
)
def test_captions_guide_lines_and_shadows_are_removed(tmp_path, background, decoration, suffix):
    azimuths = (0, 90, 180, 270)
    sheet = draw_sheet(azimuths, background, decoration=decoration)
    (sheet.convert("RGB") if background else sheet).save(tmp_path / f"sheet{suffix}", quality=85)
    assert_sheet_matches(import_views(tmp_path / f"sheet{suffix}"), azimuths)


def test_touching_figures_are_separated(tmp_path):
    sheet = draw_sheet((180, 0, 90), spacings=(20, -3, 30))  # the hands overlap
    sheet.save(tmp_path / "sheet.png")
    imported = import_views(tmp_path / "sheet.png")
    assert [camera.azimuth for camera in imported.views.rig.cameras] == [0, 180, 270]
    for color, expected in zip(imported.views.colors, render_figure((180, 0, 90), 256).colors, strict=True):
        assert compute_mirror_iou(color[..., 3] > 127, expected[:, ::-1, 3] > 127) > 0.9


@pytest.mark.parametrize("aspect_ratio", [1.5, 2, 3])
def test_sheet_with_the_aspect_ratio_of_a_grid_is_a_sheet(tmp_path, aspect_ratio):
    azimuths = (0, 90, 180, 270)
    sheet = draw_sheet(azimuths)
    canvas = Image.new("RGB", (sheet.width, round(sheet.width / aspect_ratio)), "white")
    canvas.paste(sheet, (0, (canvas.height - sheet.height) // 2))
    canvas.save(tmp_path / "sheet.png")
    assert_sheet_matches(import_views(tmp_path / "sheet.png"), azimuths)


def test_diagonal_views_of_a_sheet_are_centered_on_the_rotation_axis(tmp_path):
    azimuths = (0, 45, 90, 180, 270, 315)
    draw_sheet(azimuths).save(tmp_path / "sheet.png")
    offsets = []
    for views in (import_views(tmp_path / "sheet.png").views, render_figure(azimuths, 256)):
        masks = views.colors[..., 3] > 127
        columns = np.array([mask.nonzero()[1].mean() + 0.5 - views.size / 2 for mask in masks])
        offsets.append(columns / masks[0].any(axis=1).sum())
    axes = get_rig("era3d").rotations[:, 0]  # the origins may differ by one translation
    difference = offsets[0] - offsets[1]
    assert np.abs(difference - axes @ np.linalg.lstsq(axes, difference)[0]).max() < 0.015


@pytest.mark.parametrize(("background", "level", "noise"), [(255, 250, 0), (127, 131, 0), (240, 255, 1)])
def test_object_close_to_its_background_is_segmented(background, level, noise):
    expected = render_figure("turnaround").colors[1, ..., 3] > 127
    gray = np.where(expected, level, background) + np.random.default_rng(0).normal(0, noise, expected.shape)
    alpha, _ = segment_image(np.dstack([gray.clip(0, 255)] * 3 + [np.full_like(gray, 255)]).astype(np.uint8))
    assert compute_iou(alpha > 127, expected) > 0.97


def test_hole_is_opened_and_white_paint_is_kept(tmp_path):
    colors = composite_on_gray(render_figure("turnaround").colors, 255)
    colors[0, 60:66, 42:48] = colors[2, 60:66, 48:54] = 255
    colors[0, 22:28, 45:51] = 255
    views = import_views(save_files(tmp_path, [f"{name}.png" for name in SIDE_NAMES], colors)).views
    assert views.colors[0, [63, 25], [45, 48], 3].tolist() == [0, 255]


def test_camera_file_is_exact(tmp_path):
    colors = render_figure("turnaround").colors
    (tmp_path / "rig.json").write_text(json.dumps([{"azimuth": azimuth} for azimuth in (0, 270, 180, 90)]))
    actual = import_views(save_image(tmp_path / "strip.png", tile_images(colors, 1)), tmp_path / "rig.json").views
    assert [camera.azimuth for camera in actual.rig.cameras] == [0, 270, 180, 90]
    assert np.array_equal(actual.colors, colors)


def test_cameras_of_a_directory_are_matched_by_name(tmp_path):
    colors = render_figure("turnaround").colors[:2]
    (tmp_path / "cameras.json").write_text('[{"name": "north", "azimuth": 0}, {"name": "east", "azimuth": 90}]')
    assert np.array_equal(import_views(save_files(tmp_path, ["north.png", "east.png"], colors)).views.colors, colors)


def test_uniform_color_leaves_the_direction_to_the_names_with_a_warning(tmp_path):
    colors = render_figure("turnaround").colors.copy()
    colors[..., :3] = 90
    names = [f"{name}.png" for name in SIDE_NAMES]
    imported = import_views(save_files(tmp_path, names, colors))
    assert list_source_names(imported) == names and "ambiguous" in imported.warnings[0]


def test_ambiguous_rig_is_reported_with_the_choices(tmp_path):
    ball = render_views(Scene.from_mesh(build_ellipsoid(0.3, color=(0, 0, 1))), "era3d", 48)
    path = save_image(tmp_path / "strip.png", tile_images(ball.colors, 1))
    with pytest.raises(Acc3DError, match=r"ambiguous.*--rig (era3d|cube) or --rig"):
        import_views(path)
    assert import_views(path, "cube").views.rig.name == "cube"


@pytest.mark.parametrize(
    ("names", "rig", "expected_message"),
    [
        ([], None, "contains no images"),
        (["photo.png"], None, "shows one object"),
        (["1.png", "2.png", "3.png"], "cube", "does not match the 6 cameras of the rig cube"),
        (["cat_front.png", "cat_left.png", "dog_front.png", "dog_left.png"], None, "name the same view"),
        (["cat1.png", "cat2.png", "dog1.png", "dog2.png"], None, "two series"),
        (["front.png", "left.png", "front_normal.png"], None, r"left\.png has no normal map"),
        ([f"{index}.png" for index in range(9)], None, "cameras are detected for 2 to 8"),
        ([f"{index}.png" for index in range(65)], None, "the limit is 64"),
    ],
)
def test_unusable_directory_is_reported(tmp_path, names, rig, expected_message):
    save_files(tmp_path, names, [render_figure("turnaround", 32).colors[1]] * len(names))
    with pytest.raises(Acc3DError, match=expected_message):
        import_views(tmp_path, rig)


@pytest.mark.parametrize("seed", range(12))
def test_random_image_is_read_or_reported(tmp_path, seed):
    rng = np.random.default_rng(seed)
    height = int(rng.choice([1, 9, 40]))
    blocks = rng.integers(0, 256, (height // 4 + 1, height, 4), np.uint8)
    blocks[rng.random(blocks.shape[:2]) < rng.random()] = rng.choice([0, 255])
    image = Image.fromarray(blocks).resize((height * int(rng.integers(1, 7)), height), Image.Resampling.NEAREST)
    image.convert(rng.choice(["RGB", "RGBA"])).save(tmp_path / "image.png")
    try:
        assert len(import_views(tmp_path / "image.png").views.colors) >= 2
    except Acc3DError as error:
        assert "image.png" in str(error)


@pytest.mark.parametrize(
    ("name", "expected_rig", "expected_order"),
    [
        ("fox.png", "zero123plus", "123456"),
        ("burger.jpg", "zero123plus", ["1", "2", "5", "6", "9", "10"]),
        ("armour", "cube", "123456"),
        ("frog.png", "era3d", "123456"),
        ("bunny", "charactergen", "1234"),
    ],
)
def test_generated_set_has_the_cameras_of_its_tool(shared, name, expected_rig, expected_order):
    imported = import_views(shared / "generated-views" / name)
    assert imported.views.rig.name == expected_rig and not imported.warnings
    assert ["".join(filter(str.isdigit, each)) for each in list_source_names(imported)] == list(expected_order)


def test_command_meshes_a_sheet_and_reports_its_layout(tmp_path, capsys):
    draw_sheet((0, 270, 180)).reduce(3).save(tmp_path / "sheet.png")
    arguments = ["mesh", str(tmp_path / "sheet.png"), "--out", str(tmp_path / "a.stl"), "--rig", "turnaround", "--json"]
    assert main(arguments) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["layout"], list(report["cameras"])) == ("a sheet of 3 views", ["front", "left", "back"])
    assert report["watertight"] and report["disagreement"]["silhouette_iou"] > 0.85
