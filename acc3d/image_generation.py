"""Seeded generation of single images, by a model that takes no input image."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from acc3d.diffusion.samplers import Sampler
from acc3d.errors import Acc3DError
from acc3d.rng import create_seeded_generator
from acc3d.sampling import MultiViewPipeline

BATCH_PIXELS = 64 * 32 * 32
MAX_IMAGE_COUNT = 1_000_000


def require_image_count(image_count: int, minimum: int = 1) -> None:
    if not minimum <= image_count <= MAX_IMAGE_COUNT:
        raise Acc3DError(f"--count must be from {minimum} to {MAX_IMAGE_COUNT:,}, not {image_count}")


def create_noise_generator(seed: int, index: int) -> torch.Generator:
    return create_seeded_generator("picture", seed, index)


@dataclass(frozen=True)
class ImageGenerator:
    """An image depends only on the seed and on its index. Without `label`, a model's class labels cycle."""

    pipeline: MultiViewPipeline
    sampler: Sampler
    label: int | None = None

    def __post_init__(self) -> None:
        backbone = self.pipeline.backbone
        if backbone.rig is not None:
            raise Acc3DError("this is a multi-view model, which needs an input image: use `acc3d infer`")
        if self.label is not None and not 0 <= self.label < backbone.class_count:
            valid_labels = f"0 to {backbone.class_count - 1}" if backbone.class_count else "none"
            raise Acc3DError(f"there is no class {self.label}: this model has {valid_labels}")
        self.sampler.get_timesteps(backbone.schedule)  # raises if the schedule does not have them

    @property
    def timesteps(self) -> list[float]:
        return self.sampler.get_timesteps(self.pipeline.backbone.schedule)

    @property
    def settings(self) -> dict[str, Any]:
        """The JSON values that, with the weights and the seed, determine the images."""
        scheduler_config = {key: value for key, value in self.pipeline.scheduler.config.items() if key[0] != "_"}
        return asdict(self.sampler) | {"timesteps": self.timesteps, "label": self.label, "scheduler": scheduler_config}

    def generate_batches(self, image_count: int, seed: int = 0) -> Iterator[NDArray[np.uint8]]:
        """Yield RGB images (n, rows, columns, 3), `image_count` in total."""
        pipeline, class_count = self.pipeline, self.pipeline.backbone.class_count
        batch_size = max(1, BATCH_PIXELS // pipeline.size**2)
        for start in range(0, image_count, batch_size):
            indices = range(start, min(start + batch_size, image_count))
            cycles_labels = class_count and self.label is None
            output = pipeline(
                generator=[create_noise_generator(seed, index) for index in indices],
                timesteps=self.timesteps,
                eta=self.sampler.eta,
                class_labels=[index % class_count for index in indices] if cycles_labels else self.label,
            )
            yield np.stack(output.images)
