"""Training examples as batches of latents, through a cache on disk."""

import hashlib
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from acc3d.backbones.base import Backbone
from acc3d.data.example import Example
from acc3d.data.image_dataset import ImageDataset
from acc3d.diffusion.noise import create_noise_source
from acc3d.files import hash_file
from acc3d.models.latents import to_normalized_tensor
from acc3d.objectives.cache import TensorCache, Tensors, compute_weights_digest
from acc3d.objectives.context import Batch
from acc3d.render.workers import get_cpu_count
from acc3d.sampling import MultiViewPipeline

LOADER_BATCH_PIXELS = 32 * 96 * 96  # object count times pixels per view, in one batch of a data loader worker


@lru_cache(maxsize=2**16)
def _hash_file_version(path: Path, byte_count: int, modification_time: int) -> str:
    return hash_file(path)


def _hash_files(paths: Sequence[Path]) -> list[str]:
    """Return each file's hash, so that cache entries stay valid when the data is moved or copied."""
    return [_hash_file_version(path, stat.st_size, stat.st_mtime_ns) for path in paths for stat in [path.stat()]]


class BackboneExamples(ABC):
    """Examples that a pipeline's backbone encodes. Each image is encoded once, on first access."""

    def __init__(self, pipeline: MultiViewPipeline, cache: TensorCache) -> None:
        self.backbone, self.device, self.cache = pipeline.backbone, pipeline.device, cache
        weights_digest = compute_weights_digest(pipeline.vae, pipeline.image_encoder, pipeline.conditioner)
        self.encoder_key = self.backbone.name, self.backbone.image_size, self.backbone.input_size, weights_digest

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def get_cache_key(self, index: int) -> object:
        """Return a value that changes whenever the condition of the example at `index` changes."""

    @abstractmethod
    def get_content_key(self, index: int) -> object:
        """Return a hash of the stored images of the example at `index`, which does not depend on the model."""

    def get_object_key(self, index: int) -> object:
        """Return a value that is equal for the examples of one object."""
        return index

    @abstractmethod
    def _get_encoded(self, indices: Sequence[int]) -> tuple[Tensor, Tensors]:
        """Return the latents, and the argument of `Backbone.encode_condition`."""

    def read_input(self, index: int, image_size: int) -> NDArray[np.uint8] | None:
        """Return the RGBA input image of the example at `index`, if it has one."""
        return None

    def _get_pose(self, index: int) -> tuple[float, float] | None:
        return None

    def get_batch(self, indices: Sequence[int], generators: Sequence[torch.Generator]) -> Batch:
        with torch.autocast(self.device.type, enabled=False):  # a VAE may overflow in float16
            x0, inputs = self._get_encoded(indices)
        condition = self.backbone.encode_condition(inputs, create_noise_source(generators, self.device), is_guided=True)
        poses = [self._get_pose(index) or (torch.nan, torch.nan) for index in indices]
        return Batch(x0, condition, torch.tensor(poses, dtype=torch.float32, device=self.device))


class ImageExamples(BackboneExamples):
    """The images of `dataset` at `dataset_indices`, for a backbone with no rig."""

    def __init__(
        self, dataset: ImageDataset, dataset_indices: NDArray[np.int64], pipeline: MultiViewPipeline, cache: TensorCache
    ) -> None:
        super().__init__(pipeline, cache)
        self.dataset, self.dataset_indices = dataset, dataset_indices
        self.labels = (
            dataset.labels[dataset_indices] if self.backbone.class_count and dataset.labels is not None else None
        )

    def __len__(self) -> int:
        return len(self.dataset_indices)

    def get_cache_key(self, index: int) -> object:
        return self.encoder_key, None if self.labels is None else int(self.labels[index])

    def get_content_key(self, index: int) -> object:
        return hashlib.sha256(self.dataset.read_images([int(self.dataset_indices[index])]).tobytes()).hexdigest()

    def _get_encoded(self, indices: Sequence[int]) -> tuple[Tensor, Tensors]:
        rows = list(indices)
        images = self.dataset.read_images(self.dataset_indices[rows].tolist())
        inputs = {} if self.labels is None else {"class_labels": torch.tensor(self.labels[rows], device=self.device)}

        def encode_images(batch_indices: list[int]) -> Tensors:
            return {
                "x0": self.backbone.encode_images(to_normalized_tensor(images[batch_indices, None]).to(self.device))
            }

        if self.backbone.vae is None:  # the latents are pixels, which need no cache
            return encode_images(list(range(len(images))))["x0"], inputs
        keys = [(self.encoder_key, hashlib.sha256(image.tobytes()).hexdigest()) for image in images]
        return self.cache.get_or_compute(keys, encode_images)["x0"], inputs


def _read_views(example: Example, backbone: Backbone) -> NDArray[np.uint8]:
    return example.read_views(backbone.image_size, backbone.modalities, backbone.background)


class EncodedExamples(BackboneExamples):
    """Rendered view sets."""

    def __init__(self, examples: Sequence[Example], pipeline: MultiViewPipeline, cache: TensorCache) -> None:
        super().__init__(pipeline, cache)
        self.examples = examples

    def __len__(self) -> int:
        return len(self.examples)

    def get_cache_key(self, index: int) -> object:
        example = self.examples[index]
        return self.encoder_key, _hash_files([example.directory / example.input_file])

    def get_content_key(self, index: int) -> object:
        example = self.examples[index]
        return _hash_files([example.directory / example.input_file, *example.view_files])

    def get_object_key(self, index: int) -> object:
        return self.examples[index].name

    def read_input(self, index: int, image_size: int) -> NDArray[np.uint8]:
        return self.examples[index].read_input(image_size)

    def _get_pose(self, index: int) -> tuple[float, float] | None:
        return self.examples[index].pose

    def _get_encoded(self, indices: Sequence[int]) -> tuple[Tensor, Tensors]:
        backbone, examples = self.backbone, [self.examples[index] for index in indices]

        def encode_views(batch_indices: list[int]) -> Tensors:
            views = (to_normalized_tensor(_read_views(examples[index], backbone)) for index in batch_indices)
            return {"x0": torch.cat([backbone.encode_images(images[None].to(self.device)) for images in views])}

        def encode_inputs(batch_indices: list[int]) -> Tensors:
            return backbone.encode_inputs([examples[index].read_input(backbone.input_size) for index in batch_indices])

        # The layout and the file names determine the frame of the normals.
        view_keys = [
            (
                self.encoder_key,
                example.layout.title,
                example.layout.get_view_files(example.input_file),
                _hash_files(example.view_files),
            )
            for example in examples
        ]
        x0 = self.cache.get_or_compute(view_keys, encode_views)["x0"]
        return x0, self.cache.get_or_compute([self.get_cache_key(index) for index in indices], encode_inputs)


@dataclass(frozen=True)
class _ExampleImageDataset(Dataset[Any]):
    examples: Sequence[Example]
    backbone: Backbone

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Any:
        example = self.examples[index]
        return _read_views(example, self.backbone), example.read_input(self.backbone.input_size).copy()


class InMemoryExamples(EncodedExamples):
    """Examples that all CPU cores preload into device memory, since file I/O limits a small model on a GPU."""

    def __init__(self, examples: Sequence[Example], pipeline: MultiViewPipeline, cache: TensorCache) -> None:
        super().__init__(list(examples), pipeline, cache)
        self.tensors: Tensors = {}
        batch_size = max(1, LOADER_BATCH_PIXELS // pipeline.size**2)
        # Only forked workers do not import the caller's script again, and only Linux forks safely.
        worker_count = get_cpu_count() - 1 if sys.platform == "linux" else 0
        data_loader = DataLoader(
            _ExampleImageDataset(self.examples, self.backbone),
            batch_size,
            num_workers=worker_count,
            multiprocessing_context="fork" if worker_count else None,
        )
        for batch_index, (views, inputs) in enumerate(tqdm(data_loader, desc="encode", disable=None)):
            x0 = self.backbone.encode_images(to_normalized_tensor(views.to(self.device)))
            for name, values in (self.backbone.encode_inputs(list(inputs.numpy())) | {"x0": x0}).items():
                if batch_index == 0:
                    self.tensors[name] = values.new_empty(len(examples), *values.shape[1:], dtype=torch.float16)
                self.tensors[name][batch_index * batch_size : (batch_index + 1) * batch_size] = values

    def _get_encoded(self, indices: Sequence[int]) -> tuple[Tensor, Tensors]:
        rows = torch.tensor(indices, device=self.device)
        inputs = {name: values[rows].float() for name, values in self.tensors.items()}
        return inputs.pop("x0"), inputs
