"""The high-resolution input image that matches an aligned model's front view, and sets its silhouette and texture."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from acc3d.images import crop_and_center_image

FRONT_SIZE = 1024  # the maximum side length, in pixels
FRONT_INFO_KEY = "acc3d_front"


def create_front_image(cutout: Image.Image, image_size: int, crop_size: int) -> NDArray[np.uint8]:
    """Return `Views.front` for `image_size`: `cutout` cropped like the model's input, at up to `FRONT_SIZE` pixels."""
    return np.asarray(
        crop_and_center_image(cutout, image_size, crop_size, zoom_factor=max(1, FRONT_SIZE // image_size))
    )


def attach_front_image(images: Sequence[Image.Image], cutout: Image.Image, crop_size: int) -> None:
    """Store the front image in the `info` of one object's normal and color `images`, for `Views.from_pictures`.

    Copies of the front normal map and color view are stored with it, so that later edits to them can be detected.
    """
    front = Image.fromarray(create_front_image(cutout, images[0].width, crop_size))
    metadata = (front, images[0].copy(), images[len(images) // 2].copy())
    for image in images:
        image.info[FRONT_INFO_KEY] = metadata
