"""The resizing, cropping and normalization of transformers' `CLIPImageProcessor`, in Pillow."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from acc3d.errors import Acc3DError
from acc3d.models.latents import run_with_float32_fallback

MAX_ASPECT_RATIO = 32  # bounds the memory of the resized image


@dataclass(frozen=True)
class ImagePreprocessor:
    """Resizes an image's shorter side to `shortest_edge`, and crops the central square of side `crop_size`."""

    shortest_edge: int
    crop_size: int
    mean: float | Sequence[float]
    std: float | Sequence[float]
    resample: int = Image.Resampling.BICUBIC.value

    def __call__(self, images: Iterable[NDArray[np.uint8]]) -> Tensor:
        """Return normalized pixels (b, 3, crop_size, crop_size) for RGB `images`, each (rows, columns, 3)."""
        crops = np.array([self._resize_and_crop(Image.fromarray(image)) for image in images])
        pixels = (torch.tensor(crops) / 255 - torch.tensor(self.mean)) / torch.tensor(self.std)
        return pixels.movedim(-1, 1)

    def _resize_and_crop(self, image: Image.Image) -> Image.Image:
        if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
            raise Acc3DError(
                f"the image is {image.width}x{image.height}, and its aspect ratio exceeds {MAX_ASPECT_RATIO}: "
                "crop it, or use a crop size other than -1"
            )
        width, height = (self.shortest_edge * side_length // min(image.size) for side_length in image.size)
        left, top = (width - self.crop_size) // 2, (height - self.crop_size) // 2
        resized_image = image.resize((width, height), self.resample)
        return resized_image.crop((left, top, left + self.crop_size, top + self.crop_size))


def embed_clip_images(image_encoder: Any, pixels: Tensor) -> Tensor:
    """Return the float32 embeddings (b, width) of a `CLIPVisionModelWithProjection`, for preprocessed `pixels`."""
    return run_with_float32_fallback(image_encoder, lambda batch: image_encoder(batch).image_embeds, pixels)
