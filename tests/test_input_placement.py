"""Tests of the front view's position in the original image."""

import json

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw

from acc3d import Acc3DPipeline, images, infer
from acc3d.images import crop_and_center_image, locate_canvas, open_photo
from acc3d.input_placement import describe_placement, read_upright_size
from acc3d.rigs.registry import get_rig

MARKER_CENTER = (250, 330)


@pytest.fixture(scope="module")
def upright_image():
    """A blue box off center, with a red marker."""
    image = Image.new("RGBA", (400, 600))
    draw = ImageDraw.Draw(image)
    draw.rectangle((150, 100, 349, 399), fill="blue")
    draw.rectangle((230, 310, 269, 349), fill="red")
    return image


def save_rotated(image, path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)
    return path


def locate_marker(canvas, box):
    weights = np.asarray(canvas)[..., 0] * (np.asarray(canvas)[..., 3] > 127)
    rows, columns = (np.indices(weights.shape) + 0.5) / len(weights)
    fractions = np.array([np.average(columns, weights=weights), np.average(rows, weights=weights)])
    return box[:2] + fractions * np.subtract(box[2:], box[:2])


@pytest.mark.parametrize("crop_size", [-1, 51, 96])
def test_canvas_maps_marker_to_its_original_position(upright_image, crop_size):
    canvas, box = crop_and_center_image(upright_image, 96, crop_size), locate_canvas(upright_image, 96, crop_size)
    assert locate_marker(canvas, box) == pytest.approx(MARKER_CENTER, abs=0.3)


@pytest.mark.parametrize("suffix", [".png", ".webp", ".tif", ".jpg", ".avif"])
def test_upright_size_is_that_of_the_decoded_photo(upright_image, tmp_path, suffix):
    path = save_rotated(upright_image.convert("RGB"), tmp_path / f"photo{suffix}")
    assert read_upright_size(path) == open_photo(path)[0].size == upright_image.size


def test_infer_records_box_in_rotated_and_reduced_photo(upright_image, tmp_path, monkeypatch):
    monkeypatch.setattr(images, "WORKING_PIXEL_COUNT", 300**2)  # the photo is halved
    pipeline = Acc3DPipeline.from_pretrained("mini", device="cpu")
    path = save_rotated(upright_image, tmp_path / "photo.png")
    (directory,) = infer(path, tmp_path / "out", model=pipeline, steps=1, mesh=False)
    record = json.loads((directory / "cameras.json").read_text())["original_image"]
    assert (record["version"], record["width"], record["height"], record["is_aligned"]) == (1, 400, 600, True)
    marker_center = locate_marker(Image.open(directory / "front.png"), record["front_view_box"])
    assert marker_center == pytest.approx(MARKER_CENTER, abs=0.5)
    assert get_rig(directory) == pipeline.backbone.rig


def test_no_box_is_recorded_without_a_front_view_or_for_another_crop(upright_image):
    model_input = crop_and_center_image(upright_image, 64, 50)
    assert describe_placement(get_rig("era3d"), upright_image, model_input, 50, (400, 600))
    assert not describe_placement(get_rig("zero123plus"), upright_image, model_input, 50, (400, 600))
    assert not describe_placement(get_rig("era3d"), upright_image, model_input.rotate(90), 50, (400, 600))
