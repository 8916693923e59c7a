"""Random inputs and examples for any backbone."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from acc3d.backbones.base import Backbone
from acc3d.diffusion.denoiser import map_condition
from acc3d.diffusion.noise import create_noise_source
from acc3d.objectives.context import Batch
from acc3d.rng import create_seeded_generator

EXAMPLE_COUNT = 3


def create_random_cutout(seed: int, image_size: int = 64) -> Image.Image:
    """Return an RGBA disk of random colors."""
    cutout = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (image_size, image_size, 3), np.uint8))
    mask = Image.new("L", cutout.size)
    ImageDraw.Draw(mask).ellipse((image_size // 8, image_size // 8, image_size * 7 // 8, image_size * 7 // 8), 255)
    cutout.putalpha(mask)
    return cutout


class RandomExamples:
    """A few random examples, encoded by `backbone`."""

    @torch.no_grad()
    def __init__(self, backbone: Backbone) -> None:
        self.backbone, self.device = backbone, next(backbone.unet.parameters()).device
        image_shape = (EXAMPLE_COUNT, backbone.image_count, 3, backbone.image_size, backbone.image_size)
        images = 2 * torch.rand(image_shape, generator=create_seeded_generator("images")) - 1
        self.x0 = backbone.encode_images(images.to(self.device))
        self.encoded_inputs: dict[str, Tensor] = {}
        if backbone.rig:
            crop_size = round(backbone.crop_fraction * backbone.input_size)
            inputs = [backbone.preprocess_image(create_random_cutout(seed), crop_size) for seed in range(EXAMPLE_COUNT)]
            self.encoded_inputs = backbone.encode_inputs([np.asarray(image) for image in inputs])
        elif backbone.class_count:
            self.encoded_inputs = {
                "class_labels": torch.arange(EXAMPLE_COUNT, device=self.device) % backbone.class_count
            }

    def __len__(self) -> int:
        return EXAMPLE_COUNT

    def get_cache_key(self, index: int) -> object:
        return index

    def get_batch(self, indices: Sequence[int], generators: Sequence[torch.Generator]) -> Batch:
        rows = list(indices)
        inputs = map_condition(lambda values: values[rows], self.encoded_inputs)
        condition = self.backbone.encode_condition(inputs, create_noise_source(generators, self.device), is_guided=True)
        return Batch(self.x0[rows], condition, torch.zeros(len(rows), 2, device=self.device))
