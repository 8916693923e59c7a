import io
import os
import struct
import subprocess
import sys
import zlib
from functools import cache

import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms, ImageDraw, ImageFilter, ImageOps

from acc3d import Acc3DError
from acc3d.background_removal.api import BackgroundRemover, cut_out
from acc3d.images import composite_on_white, crop_and_center_image, open_cutout, open_photo
from acc3d.models.model_registry import SAM


@cache
def fetch_sam():
    """Download SAM to the Hub cache in a subprocess, because the tests run in offline mode."""
    code = (
        f"import huggingface_hub as h; h.snapshot_download({SAM.id!r}, allow_patterns=['config.json', '*.safetensors'])"
    )
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"HF_HUB_OFFLINE": "0"}, check=True)


@pytest.fixture
def forbid_sam(monkeypatch):
    monkeypatch.setattr(BackgroundRemover, "_get_selector", lambda *_: pytest.fail("this image must not require SAM"))


@pytest.fixture(scope="module")
def toy_cutout(toy_image):
    return Image.open(toy_image).copy()


def get_opaque_mask(image):
    return np.asarray(image)[..., 3] > 127


def compute_iou(first, second):
    return (first & second).sum() / (first | second).sum()


def composite_over(background, foreground):
    scene = Image.new("RGB", foreground.size, background) if isinstance(background, str) else background.copy()
    scene.paste(foreground, mask=foreground)
    return scene


def save_with_exif_rotation(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


def save_48_megapixels(toy_cutout, path):
    scene = Image.new("RGB", (8000, 6000), "white")
    scene.paste(composite_over("white", toy_cutout).resize((6000, 6000), Image.Resampling.BILINEAR), (1000, 0))
    scene.save(path)


def save_wide_image(toy_cutout, path):
    ImageOps.expand(composite_over("white", toy_cutout), (2304, 0), "white").save(path)


def save_translucent(toy_cutout, path):
    scene = composite_over("white", toy_cutout)
    scene.putalpha(200)
    scene.save(path)


def save_animation(toy_cutout, path):
    toy_cutout.save(path, save_all=True, append_images=[toy_cutout.rotate(90)], disposal=2)


IMAGE_WRITERS = {
    "palette.png": lambda toy_cutout, path: toy_cutout.quantize().save(path),
    "lossy.webp": lambda toy_cutout, path: toy_cutout.save(path),
    "white.jpg": lambda toy_cutout, path: composite_over("white", toy_cutout).save(path),
    "green.jpg": lambda toy_cutout, path: composite_over("#00b140", toy_cutout).save(path, quality=90),
    "cmyk.jpg": lambda toy_cutout, path: composite_over("white", toy_cutout).convert("CMYK").save(path),
    "rotated.jpg": lambda toy_cutout, path: save_with_exif_rotation(composite_over("white", toy_cutout), path),
    "48.jpg": save_48_megapixels,
    "strip.png": save_wide_image,
    "opaque.png": lambda toy_cutout, path: composite_over("white", toy_cutout).convert("RGBA").save(path),
    "uniform_alpha.png": save_translucent,
    "padded.png": lambda toy_cutout, path: ImageOps.expand(
        composite_over("white", toy_cutout).convert("RGBA"), (90, 0)
    ).save(path),
    "animated.gif": save_animation,
    "phone.heic": lambda toy_cutout, path: pillow_heif.from_pillow(composite_over("white", toy_cutout)).save(
        path, quality=70
    ),
    "web.avif": lambda toy_cutout, path: toy_cutout.save(path),
    "misnamed.png": lambda toy_cutout, path: composite_over("white", toy_cutout).save(path, "JPEG"),
}


@pytest.mark.parametrize("name", IMAGE_WRITERS)
def test_cutout_is_invariant_to_file_format(name, toy_cutout, tmp_path, forbid_sam):
    IMAGE_WRITERS[name](toy_cutout, tmp_path / name)
    actual, expected = (
        crop_and_center_image(image, 256, 210) for image in (cut_out(tmp_path / name).picture, toy_cutout)
    )
    assert compute_iou(get_opaque_mask(actual), get_opaque_mask(expected)) > 0.97
    color_error = np.abs(composite_on_white(np.asarray(actual)) - composite_on_white(np.asarray(expected)).astype(int))
    assert color_error[get_opaque_mask(expected)].mean() < 8


def test_grayscale_levels_are_preserved(toy_cutout, tmp_path, forbid_sam):
    gray = composite_over("white", toy_cutout).convert("L")
    Image.fromarray(np.asarray(gray).astype(np.uint16) * 257).save(tmp_path / "16_bit.png")
    toy_cutout.convert("LA").save(tmp_path / "alpha.png")
    assert np.array_equal(open_photo(tmp_path / "16_bit.png")[0], gray.convert("RGBA"))
    assert np.array_equal(get_opaque_mask(cut_out(tmp_path / "alpha.png").picture), get_opaque_mask(toy_cutout))
    assert compute_iou(get_opaque_mask(cut_out(tmp_path / "16_bit.png").picture), get_opaque_mask(toy_cutout)) > 0.97


def test_icc_profile_is_applied(tmp_path):
    srgb_profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped_profile = srgb_profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    for profile, expected in ((swapped_profile, (0, 0, 255, 200)), (b"corrupt", (255, 0, 0, 200))):
        Image.new("RGBA", (4, 4), (255, 0, 0, 200)).save(tmp_path / "red.png", icc_profile=profile)
        assert open_photo(tmp_path / "red.png")[0].getpixel((0, 0)) == pytest.approx(expected, abs=1)


def test_clean_cutout_is_unchanged_and_stray_pixels_do_not_affect_crop(toy_cutout, forbid_sam):
    expected, pixels = crop_and_center_image(toy_cutout, 128, 105), np.array(toy_cutout)
    assert (
        crop_and_center_image(cut_out(toy_cutout).picture, 128, 105)
        == expected
        == crop_and_center_image(open_cutout(toy_cutout), 128, 105)
    )
    left, top, _, _ = toy_cutout.getbbox()
    pixels[pixels[..., 3] == 0, :3] = 77
    pixels[3, 3, 3], pixels[500:506, 500:506, 3], pixels[top - 3, left - 3, 3] = 255, 12, 2
    cutout = cut_out(Image.fromarray(pixels))
    assert crop_and_center_image(cutout.picture, 128, 105) == expected and not cutout.doubts
    assert not np.asarray(cutout.picture)[pixels[..., 3] == 0].any()
    pixels = np.array(toy_cutout)
    pixels[..., 3] = pixels[..., 3].clip(2)
    for hazy_cutout in (cut_out(Image.fromarray(pixels)).picture, open_cutout(Image.fromarray(pixels))):
        assert hazy_cutout.getbbox() == pytest.approx(toy_cutout.getbbox(), abs=1)


def test_only_reference_cutout_with_residual_background_has_warnings(shared, forbid_sam):
    names_with_warnings = [path.stem for path in (shared / "images").glob("*.png") if cut_out(path).doubts]
    assert names_with_warnings == ["cutout_duck_toy"]


def test_soft_shadow_and_illumination_gradient_are_removed(toy_cutout, forbid_sam):
    toy_cutout = toy_cutout.resize((900, 900))
    illumination = np.linspace(235, 200, 900)[:, None, None] + np.random.default_rng(0).normal(0, 2, (900, 900, 3))
    background, shadow = Image.fromarray(illumination.astype(np.uint8)), Image.new("L", toy_cutout.size)
    left, _, right, bottom = toy_cutout.getbbox()
    ImageDraw.Draw(shadow).ellipse((left, bottom - 110, right + 40, bottom + 20), fill=100)
    background.paste("black", mask=shadow.filter(ImageFilter.GaussianBlur(14)))
    assert (
        compute_iou(
            get_opaque_mask(cut_out(composite_over(background, toy_cutout)).picture), get_opaque_mask(toy_cutout)
        )
        > 0.97
    )


def test_handle_gap_is_removed_and_light_paint_is_kept(forbid_sam):
    mug = Image.new("RGB", (400, 400), "white")
    draw = ImageDraw.Draw(mug)
    draw.ellipse((220, 140, 340, 260), outline="black", width=20)
    draw.rectangle((80, 100, 250, 300), fill="black")
    draw.rectangle((120, 160, 200, 240), fill=(246, 246, 246))
    mask = get_opaque_mask(cut_out(mug).picture)
    assert mask[200, 160] and mask[200, 330] and not mask[200, 285]


BOTTLE = [("rectangle", (120, 110, 280, 370), "teal"), ("rectangle", (175, 30, 225, 110), "teal")]
BOX = [("rectangle", (80, 80, 320, 320), "navy")]
PRINT = [("rectangle", (165, top, 235, top + 6), "black") for top in (215, 235, 255)]
MUG_BODY = ("rectangle", (60, 90, 240, 310), "maroon")
LABELED_OBJECTS = {  # the shapes of the silhouette, and the shapes painted on it
    "blank label": (BOTTLE, [("rectangle", (135, 180, 265, 310), "white")]),
    "printed label": (BOTTLE, [("rectangle", (128, 118, 272, 362), "white"), *PRINT]),
    "oval label": (BOTTLE, [("ellipse", (145, 170, 255, 310), "white")]),
    "wraparound label": (BOTTLE, [("rectangle", (120, 190, 280, 290), "white"), *PRINT]),
    "even margins": (BOX, [("rectangle", (125, 125, 275, 275), "white")]),
    "round label": (BOX, [("ellipse", (125, 125, 275, 275), "white")]),
    "stripes": (BOX, [("rectangle", (left, 170, left + 16, 230), "white") for left in (150, 180, 210, 240)]),
    "eyes": (
        [("ellipse", (60, 60, 340, 340), "green")],
        [("ellipse", (left, 140, left + 36, 176), "white") for left in (140, 224)],
    ),
    "mug with label": (
        [("ellipse", (190, 130, 330, 270), "maroon"), ("ellipse", (212, 152, 308, 248), 0), MUG_BODY],
        [("rectangle", (100, 150, 200, 250), "white")],
    ),
    "square handle": (
        [("rectangle", (240, 130, 330, 270), "red"), ("rectangle", (240, 150, 310, 250), 0), MUG_BODY],
        [],
    ),
    "ring": ([("ellipse", (60, 60, 340, 340), "brown"), ("ellipse", (150, 150, 250, 250), 0)], []),
    "frame": ([*BOX, ("rectangle", (100, 100, 300, 300), 0)], []),
    "ladder": ([*BOX, *(("rectangle", (95, top, 305, top + 60), 0) for top in (95, 170, 245))], []),
    "two stacked balls": ([("ellipse", (130, top, 270, top + 140), "red") for top in (40, 220)], []),
}


def draw_shapes(shapes):
    image = Image.new("RGBA", (400, 400))
    for method, box, color in shapes:
        getattr(ImageDraw.Draw(image), method)(box, fill=color)
    return image


@pytest.mark.parametrize("image_format", ["PNG", "JPEG"])
@pytest.mark.parametrize("name", LABELED_OBJECTS)
def test_white_labels_are_kept_and_gaps_stay_open(name, image_format, forbid_sam):
    silhouette_shapes, painted_shapes = LABELED_OBJECTS[name]
    photo = composite_over("white", draw_shapes(silhouette_shapes + painted_shapes))
    actual = get_opaque_mask(cut_out(Image.open(io.BytesIO(encode_image(photo, image_format)))).picture)
    assert compute_iou(actual, get_opaque_mask(draw_shapes(silhouette_shapes))) > 0.98


def draw_floor(kind, level):
    floor = Image.new("L", (512, 512), level if kind == "haze" else 0)
    if kind == "floor":
        floor.paste(level, (0, 380, 512, 512))
    ImageDraw.Draw(floor).ellipse((60, 420, 470, 500), fill=level)
    return floor.filter(ImageFilter.GaussianBlur(8)) if kind == "shadow" else floor


@pytest.mark.parametrize("level", [40, 110])
@pytest.mark.parametrize("kind", ["floor", "disk", "shadow", "haze"])
def test_faint_alpha_is_removed_and_does_not_affect_crop(kind, level, toy_cutout, forbid_sam):
    floor = Image.new("RGBA", toy_cutout.size, "gray")
    floor.putalpha(draw_floor(kind, level))
    image = Image.alpha_composite(floor, toy_cutout)
    for cutout in (cut_out(image).picture, open_cutout(image), cut_out(toy_cutout, mask=image.getchannel("A")).picture):
        assert cutout.getbbox() == pytest.approx(toy_cutout.getbbox(), abs=1)
        assert not np.asarray(cutout)[np.asarray(toy_cutout)[..., 3] == 0, 3].any()
        assert get_opaque_mask(cutout)[get_opaque_mask(toy_cutout)].all()


def test_translucent_parts_of_an_object_are_kept(forbid_sam):
    window = draw_shapes([*BOX, ("rectangle", (120, 120, 280, 280), (0, 0, 255, 40))])
    glass_bottle = draw_shapes([("rectangle", (120, 110, 280, 370), (0, 99, 0, 100)), BOTTLE[1]])
    for image in (window, glass_bottle):
        assert np.array_equal(cut_out(image).picture, image)


def test_inverted_reference_mask_is_rejected(shared):
    directory = shared / "faults/mask"
    with pytest.raises(Acc3DError, match=r"looks inverted: .*inverted\.png"):
        cut_out(directory / "turtle.jpg", mask=directory / "inverted.png")
    assert not cut_out(directory / "turtle.jpg", mask=directory / "mask.png").doubts


@pytest.mark.parametrize("box", [(0, 0, 512, 512), (0, 0, 512, 300), (116, 48, 396, 464), (200, 0, 512, 512)])
def test_inverted_mask_is_rejected_however_the_object_is_cropped(box, toy_cutout):
    image = toy_cutout.crop(box)
    inverted_alpha, inverted_cutout = ImageOps.invert(image.getchannel("A")), image.copy()
    inverted_cutout.putalpha(inverted_alpha)
    assert compute_iou(get_opaque_mask(cut_out(image, mask=image).picture), get_opaque_mask(image)) > 0.99
    for mask in (inverted_alpha, inverted_cutout):
        with pytest.raises(Acc3DError, match="looks inverted"):
            cut_out(image, mask=mask)


def test_mask_may_select_the_whole_image(toy_cutout):
    assert get_opaque_mask(cut_out(toy_cutout, mask=Image.new("L", toy_cutout.size, 255)).picture).all()


@pytest.mark.parametrize("read_cutout", [cut_out, open_cutout])
def test_inverted_alpha_channel_is_rejected(read_cutout, toy_cutout):
    image = toy_cutout.copy()
    image.putalpha(ImageOps.invert(toy_cutout.getchannel("A")))
    with pytest.raises(Acc3DError, match="looks inverted"):
        read_cutout(image)


def test_small_object_in_large_photo_keeps_detail(toy_cutout, forbid_sam):
    scene = Image.new("RGB", (4000, 3000), "white")
    small_cutout = toy_cutout.reduce(2)
    scene.paste(small_cutout, (3000, 400), small_cutout)
    assert (
        compute_iou(get_opaque_mask(cut_out(scene).picture.crop((3000, 400, 3256, 656))), get_opaque_mask(small_cutout))
        > 0.98
    )


def test_explicit_mask_determines_alpha(toy_cutout, tmp_path, forbid_sam):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 255, (512, 512, 3), np.uint8))
    toy_cutout.getchannel("A").resize((256, 256)).save(tmp_path / "mask.jpg")
    for mask in (toy_cutout, tmp_path / "mask.jpg", Image.fromarray(get_opaque_mask(toy_cutout).astype(np.uint8))):
        cutout = cut_out(noise, mask=mask)
        assert (
            cutout.method == "mask" and compute_iou(get_opaque_mask(cutout.picture), get_opaque_mask(toy_cutout)) > 0.99
        )
        assert cutout.picture.getbbox() == pytest.approx(toy_cutout.getbbox(), abs=4)
    with pytest.raises(Acc3DError, match="the mask is 512x300"):
        cut_out(noise, mask=toy_cutout.crop((0, 0, 512, 300)))


def create_png_header(width, height):
    """Return a PNG with no pixel data, so that decoding past its header raises a different error."""
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0), b"IDAT"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def encode_image(image, image_format):
    image.save(stream := io.BytesIO(), image_format)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "it is empty, or in an unknown format"),
        (encode_image(Image.new("RGB", (20, 20)), "EPS"), "unknown format"),
        (encode_image(Image.effect_noise((99, 99), 50), "JPEG")[:2000], "truncated"),
        (encode_image(Image.new("RGB", (1, 1)), "PNG"), "too small"),
        (create_png_header(16320, 12240), "truncated"),  # a phone's 200 megapixels are within the limit
        (create_png_header(16000, 16000), "exceeds the limit of 250 megapixels"),
        (create_png_header(90000, 90000), "exceeds the limit of 250 megapixels"),
    ],
    ids=["empty", "postscript", "truncated", "pixel", "200", "256", "8100"],
)
def test_invalid_file_error_names_path_and_cause(data, message, tmp_path):
    (tmp_path / "bad.png").write_bytes(data)
    previous_limit = Image.MAX_IMAGE_PIXELS
    with pytest.raises(Acc3DError, match=rf"bad\.png .*{message}"):
        cut_out(tmp_path / "bad.png")
    assert previous_limit == Image.MAX_IMAGE_PIXELS


def test_missing_heic_decoder_error_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(Acc3DError, match=r'a\.heic: .*pip install "acc3d\[heic\]"'):
        cut_out("a.heic")


def test_sam_segments_exif_rotated_photo_and_applies_point_prompts(shared):
    fetch_sam()
    remover = BackgroundRemover(shared / "images/photo_rc_car_exif_rotated.jpg", "cpu")
    antenna, helmet, hood, tire = (448, 150), (450, 470), (390, 980), (700, 1090)
    wall, shadow, towel = (850, 300), (120, 700), (950, 1180)

    def sample_mask(cutout):
        return [
            bool(get_opaque_mask(cutout.picture)[y, x]) for x, y in (antenna, helmet, hood, tire, wall, shadow, towel)
        ]

    full_cutout = remover.remove_background()
    assert (full_cutout.method, full_cutout.doubts, full_cutout.picture.size) == ("sam", [], (1080, 1280))
    assert sample_mask(full_cutout) == [True] * 4 + [False] * 3
    assert full_cutout.picture.getbbox() == pytest.approx((145, 112, 852, 1205), abs=15)
    assert sample_mask(remover.remove_background(points=[hood], exclude=[helmet]))[1:] == [
        False,
        True,
        True,
        False,
        False,
        False,
    ]
    edited_cutout = remover.edit_cutout(full_cutout, (458, 270), is_foreground=False)
    assert sample_mask(edited_cutout) == [False] + [True] * 3 + [False] * 3
    assert (
        sample_mask(remover.edit_cutout(edited_cutout, (458, 270), is_foreground=True))[1:]
        == sample_mask(full_cutout)[1:]
    )
    assert get_opaque_mask(remover.edit_cutout(edited_cutout, (458, 270), is_foreground=True).picture)[270, 458]

    full_mask = get_opaque_mask(full_cutout.picture)
    without_tire = remover.edit_cutout(full_cutout, tire, is_foreground=False)
    restored_mask = get_opaque_mask(remover.edit_cutout(without_tire, tire, is_foreground=True).picture)
    assert compute_iou(restored_mask, full_mask) > 0.99
    assert np.array_equal(restored_mask[:800], full_mask[:800]), "adding a part changed the outline elsewhere"
