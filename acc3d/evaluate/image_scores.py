"""Scores of a model with no input image against a set of real images."""

import hashlib
from collections.abc import Sequence
from itertools import batched
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from acc3d.data.image_dataset import ImageDataset
from acc3d.errors import Acc3DError
from acc3d.evaluate.store import Record
from acc3d.image_generation import ImageGenerator, require_image_count
from acc3d.metrics.distributions import FEATURE_BATCH_SIZE, NEIGHBOR_COUNT, FeatureNetwork, compute_distribution_metrics
from acc3d.rng import get_example_index
from acc3d.sampling import MultiViewPipeline

DEFAULT_SAMPLE_COUNT = 2000
MIN_IMAGE_COUNT = NEIGHBOR_COUNT + 1


class ImageScorer:
    """Compares `sample_count` samples with as many images from `source`, or with all of them if it has fewer.

    `sample_count` defaults to the number of images in `source`, up to `DEFAULT_SAMPLE_COUNT`.
    """

    def __init__(
        self, pipeline: MultiViewPipeline, source: Path, sample_count: int | None, inception: str | Path | None
    ) -> None:
        if sample_count is not None:
            require_image_count(sample_count, MIN_IMAGE_COUNT)
        latent_size = pipeline.backbone.latent_shape[-2:]
        height, width = (pipeline.size * side // max(latent_size) for side in latent_size)
        dataset = ImageDataset(source, (width, height))
        if len(dataset) < MIN_IMAGE_COUNT:
            raise Acc3DError(f"{source} contains {len(dataset)} images, and evaluation needs {MIN_IMAGE_COUNT}")
        self.sample_count = sample_count or min(len(dataset), DEFAULT_SAMPLE_COUNT)
        real_count = min(self.sample_count, len(dataset))
        indices = [get_example_index(position, len(dataset), "reference") for position in range(real_count)]
        self.network = FeatureNetwork(Path(inception) if inception else None, pipeline.size, pipeline.device)
        digest = hashlib.sha256()

        def read_images(batch_indices: Sequence[int]) -> NDArray[np.uint8]:
            images = dataset.read_images(batch_indices)
            digest.update(images.tobytes())
            return images

        self.real_features, _ = self.network(map(read_images, batched(indices, FEATURE_BATCH_SIZE)))
        self.real_images_hash = digest.hexdigest()[:16]
        self.protocol: Record = {
            "feature_network": self.network.name,
            "standard_network": bool(inception),
            "samples": self.sample_count,
            "real_pictures": real_count,
        }

    def compute_scores(self, generator: ImageGenerator, seed: int) -> dict[str, float]:
        """Return FID, the Inception Score, precision and recall."""
        batches = generator.generate_batches(self.sample_count, seed)
        features, logits = self.network(tqdm(batches, desc="sampling", unit="batch", disable=None))
        return compute_distribution_metrics(features, logits, self.real_features)
