"""A dataset of single images, from a directory tree or from array files."""

import math
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from acc3d.data.image_discovery import ARRAY_SUFFIXES, find_dataset_files, list_class_directories
from acc3d.errors import Acc3DError
from acc3d.images import composite_on_white, read_rgba_image

IN_MEMORY_BYTES = 2**31  # a dataset up to this size, after resizing, is preloaded


class ImageDataset:
    """RGB images, center-cropped and resized to `image_size`: a side length, or a width and a height.

    An image's class is its label in an array file, or its top-level subdirectory.
    """

    def __init__(self, source: Path, image_size: int | tuple[int, int], exclude: Iterable[Path] = ()) -> None:
        if not source.exists():
            raise Acc3DError(f"{source} does not exist")
        self.source, self.image_size = source, image_size
        self.output_size = (image_size, image_size) if isinstance(image_size, int) else image_size
        self.shards: list[Any] = []  # each is a list of paths or an image array
        self.labels: NDArray[np.int64] | None
        self.class_names: list[str] = []  # the class directory of each label; empty for array files
        paths = find_dataset_files(source, exclude)
        image_paths = [path for path in paths if path.suffix.lower() not in ARRAY_SUFFIXES]
        array_paths = [path for path in paths if path.suffix.lower() in ARRAY_SUFFIXES]
        if image_paths and array_paths:
            raise Acc3DError(
                f"{source} contains both images and array files ({array_paths[0].name}): pass only one kind"
            )
        if image_paths:
            self.shards, self.labels = [image_paths], None
            if all(len(path.relative_to(source).parts) > 1 for path in image_paths):
                self.class_names = list_class_directories(source, image_paths)
                indices = {name: index for index, name in enumerate(self.class_names)}
                self.labels = np.array([indices[path.relative_to(source).parts[0]] for path in image_paths], np.int64)
        else:
            loaded_arrays = [_read_arrays(path) for path in array_paths]
            self.shards = [images for images, _ in loaded_arrays]
            labels = [shard_labels for _, shard_labels in loaded_arrays if shard_labels is not None]
            self.labels = (
                np.concatenate(labels).astype(np.int64) if labels and len(labels) == len(loaded_arrays) else None
            )
        self.shard_offsets = np.cumsum([0, *map(len, self.shards)])
        if not len(self):
            raise Acc3DError(f"{source} contains no image files, and no .npy or .npz file of images")
        if image_paths and len(self) * 3 * math.prod(self.output_size) <= IN_MEMORY_BYTES:
            self.shards = [self.read_images(range(len(self)))]

    def __len__(self) -> int:
        return int(self.shard_offsets[-1])

    def read_images(self, indices: Sequence[int]) -> NDArray[np.uint8]:
        """Return the images at `indices`, as (n, height, width, 3)."""
        with ThreadPoolExecutor(4) as pool:
            return np.stack(list(pool.map(self._read_image, indices)))

    def _read_image(self, index: int) -> NDArray[np.uint8]:
        shard_index = int(np.searchsorted(self.shard_offsets, index, side="right")) - 1
        item = self.shards[shard_index][index - self.shard_offsets[shard_index]]
        image = read_rgba_image(item) if isinstance(item, Path) else Image.fromarray(item)
        pixels = np.asarray(ImageOps.fit(image, self.output_size, Image.Resampling.BICUBIC))
        return composite_on_white(pixels) if pixels.shape[-1] == 4 and pixels[..., 3].min() < 255 else pixels[..., :3]

    def assign_labels(self, known_names: Sequence[str]) -> None:
        """Label each class in `known_names` with its index there. The other classes follow, in their current order."""
        if self.class_names and self.labels is not None:
            indices = {name: index for index, name in enumerate(dict.fromkeys([*known_names, *self.class_names]))}
            self.labels = np.array([indices[name] for name in self.class_names], np.int64)[self.labels]
            self.class_names = list(indices)

    def require_classes(self, class_count: int) -> None:
        if self.labels is None:
            raise Acc3DError(f"{self.source} has no classes: use one subdirectory per class, or `labels` in an .npz")
        if len(self.class_names) > class_count:
            raise Acc3DError(
                f"generator.classes={class_count} leaves no label for the class {self.class_names[class_count]!r} in "
                f"{self.source}: move that directory, or train a new run with generator.classes={len(self.class_names)}"
            )
        if self.labels.min() < 0 or self.labels.max() >= class_count:
            raise Acc3DError(f"{self.source} has classes outside 0 to {class_count - 1}: change generator.classes")


def _read_arrays(path: Path) -> tuple[Any, Any]:
    """Return the images and the labels or None: an .npy array, or an .npz's `images`/`arr_0` and `labels`/`arr_1`."""
    try:
        contents = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(contents, np.ndarray):
            images, labels = contents, None
        else:
            with contents:
                images = contents.get("images" if "images" in contents else "arr_0")
                labels = contents.get("labels" if "labels" in contents else "arr_1")
    except (ValueError, EOFError, BadZipFile) as error:
        raise Acc3DError(f"{path} cannot be read as arrays: {str(error).partition('. ')[0]}") from None
    if images is not None and images.ndim == 3 and images.shape[-1] > 4:  # gray images, and not one RGB or RGBA image
        images = images[..., None]
    if images is None or images.dtype != np.uint8 or images.ndim != 4 or images.shape[-1] not in (1, 3):
        actual = "no `images`" if images is None else f"{images.dtype} {images.shape}"
        raise Acc3DError(f"{path} must contain uint8 images of shape (count, height, width, 3 or 1), but has {actual}")
    if labels is not None and (labels.size != len(images) or labels.dtype.kind not in "iu"):
        raise Acc3DError(f"{path} must have one integer in `labels` per image")
    rgb_images = np.broadcast_to(images, (*images.shape[:-1], 3))
    return rgb_images, None if labels is None else labels.reshape(-1)
