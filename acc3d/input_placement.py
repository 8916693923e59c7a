"""Where the front view lies in the original image, which `cameras.json` records for laying the mesh over it."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from acc3d.images import crop_and_center_image, locate_canvas, open_image_file
from acc3d.rigs.base import Rig

PLACEMENT_KEY, PLACEMENT_VERSION = "original_image", 1
TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)  # values of the EXIF tag


def read_upright_size(path: Path) -> tuple[int, int]:
    """Return the width and height of the image at `path` after its EXIF rotation."""
    with open_image_file(path) as image:
        is_transposed = image.getexif().get(ExifTags.Base.Orientation) in TRANSPOSING_ORIENTATIONS
        # Pillow's TIFF reader already reports the upright size.
        return (image.height, image.width) if is_transposed and image.format != "TIFF" else image.size


def describe_placement(
    rig: Rig, cutout: Image.Image, model_input: Image.Image, crop_size: int, original_size: tuple[int, int]
) -> dict[str, Any]:
    """Return the entry of `cameras.json` for `cutout`, which is the whole original image, possibly reduced.

    It is empty if the first camera of `rig` is not frontal, or if `model_input` is not the standard crop of `cutout`.
    """
    image_size = model_input.width
    if not rig.cameras[0].is_frontal or crop_and_center_image(cutout, image_size, crop_size) != model_input:
        return {}
    scales = np.tile(np.divide(original_size, cutout.size), 2)
    box = (locate_canvas(cutout, image_size, crop_size) * scales).round(3).tolist()
    width, height = original_size
    record = {"width": width, "height": height, "front_view_box": box, "is_aligned": rig.is_aligned}
    return {PLACEMENT_KEY: {"version": PLACEMENT_VERSION} | record}
