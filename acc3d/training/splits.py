"""A run's data, split into the examples for training, for sampler selection and for the report."""

from collections.abc import Sequence
from itertools import batched, chain, islice, zip_longest
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from acc3d.backbones.base import Backbone
from acc3d.data.discovery import find_examples, group_by_object
from acc3d.data.example import Example
from acc3d.data.image_dataset import ImageDataset
from acc3d.data_validation.api import check_before_training
from acc3d.errors import Acc3DError
from acc3d.models.training_objects import TRAINING_OBJECTS_FILE, TrainingObjects
from acc3d.render.dataset import render_dataset
from acc3d.rigs.base import Rig
from acc3d.rng import get_example_index
from acc3d.training import checkpoints
from acc3d.training.checkpoints import Checkpoint
from acc3d.training.config import DataConfig
from acc3d.training.data_fingerprint import compute_image_fingerprint, compute_view_fingerprint
from acc3d.training.provenance import list_training_objects, require_unseen
from acc3d.training.trainer import Trainer

MAX_COMPARED_IMAGES, COMPARISON_BATCH_SIZE = 10_000, 256  # training images that are compared with validation images


def _limit_held_out_count(held_out_count: int, total_count: int, max_fraction: float) -> int:
    return min(held_out_count, int(round(total_count * max_fraction, 6)))


def split_held_out_objects(
    examples: Sequence[Example], object_count: int, max_fraction: float = DataConfig.max_held_out_fraction
) -> tuple[Sequence[Example], Sequence[Example]]:
    """Return the training examples, and the examples of `object_count` held-out objects (at most `max_fraction`)."""
    objects = group_by_object(examples)
    object_count = _limit_held_out_count(object_count, len(objects), max_fraction)
    return objects[object_count:].examples, objects[:object_count].examples


def _split_positions(item_count: int, selection_count: int | None) -> tuple[list[int], list[int]]:
    """Return the positions for sampler selection and for the report. They alternate until `selection_count` is met."""
    selection_positions = list(range(0, item_count, 2))[:selection_count]
    return selection_positions, sorted(set(range(item_count)).difference(selection_positions))


def split_validation_examples(
    examples: Sequence[Example], example_count: int, selection_count: int | None = None
) -> list[list[Example]]:
    """Return two sets of disjoint objects, with at most `example_count` examples in total, by default half each.

    Each set takes its examples from its objects in round-robin order.
    """
    objects = group_by_object(examples)[:example_count]
    limits = (selection_count, example_count - selection_count) if selection_count else (example_count // 2,) * 2
    splits = []
    for positions, limit in zip(_split_positions(len(objects), selection_count), limits, strict=True):
        interleaved_examples = filter(None, chain(*zip_longest(*(objects[position] for position in positions))))
        splits.append(list(islice(interleaved_examples, max(0, limit))))
    return splits


def render_shapes(trainer: Trainer, data: DataConfig, rig: Rig, image_size: int, crop_size: int | None = None) -> None:
    """Render the generated shapes into the run, unless it has data. `crop_size` applies only to an aligned rig."""
    if not data.root:
        render_dataset(
            None,
            trainer.run_directory / "data",
            size=image_size,
            rig=rig,
            crop_size=crop_size if rig.is_aligned else None,
            shapes=data.shapes,
            seed=trainer.config.seed,
        )


def prepare_view_splits(
    trainer: Trainer, data: DataConfig, rig: Rig, modalities: Sequence[str], image_size: int
) -> list[Sequence[Example]]:
    """Return the three splits of rendered data, and record the data and its training objects in `trainer`."""
    validation_examples = find_examples(Path(data.validation), rig, modalities) if data.validation else None
    examples = find_examples(Path(data.root or trainer.run_directory / "data"), rig, modalities)
    trainer.register_data(
        "data.root",
        compute_view_fingerprint(examples),
        lambda path: compute_view_fingerprint(find_examples(path, rig, modalities)),
    )
    check_before_training(examples, validation_examples, image_size=image_size, read_images=data.check)
    if validation_examples is None:
        training_split, held_out_split = split_held_out_objects(examples, data.held_out, data.max_held_out_fraction)
    else:
        training_split, held_out_split = examples, validation_examples
    validation_sets = split_validation_examples(held_out_split, data.held_out, data.selection)
    previous_objects = _read_previous_objects(trainer.run_directory, examples)
    require_unseen(list(chain(*validation_sets)), previous_objects)
    trainer.training_objects = previous_objects | list_training_objects(training_split)
    return [training_split, *validation_sets]


def _read_previous_objects(run_directory: Path, examples: Sequence[Example]) -> TrainingObjects:
    """Return the objects that the run's checkpoints were trained on. `examples` is all of data.root."""
    if not (paths := checkpoints.list_checkpoints(run_directory)):
        return TrainingObjects()
    if (run_directory / TRAINING_OBJECTS_FILE).exists():
        return TrainingObjects.load(run_directory)
    data = Checkpoint.read(paths[-1]).config["data"]  # runs before format version 3 have no such record
    return list_training_objects(
        examples if data["validation"] else split_held_out_objects(examples, data["held_out"])[0]
    )


def prepare_image_splits(
    trainer: Trainer, data: DataConfig, backbone: Backbone
) -> list[tuple[ImageDataset, NDArray[np.int64]]]:
    """Return the dataset and the indices of each of the three splits, and record the data in `trainer`."""
    if not data.root:
        raise Acc3DError("this model generates single images: set data.root to a directory of images or of .npz files")

    def load_dataset(path: Path) -> ImageDataset:
        exclude = [trainer.run_directory]
        if data.validation and Path(data.validation).parent.is_relative_to(path):
            exclude.append(Path(data.validation))
        dataset = ImageDataset(path, backbone.image_size, exclude)
        _require_labels(dataset, backbone.class_count)
        return dataset

    dataset = validation_dataset = load_dataset(Path(data.root))
    fingerprint = compute_image_fingerprint(dataset)
    trainer.register_data("data.root", fingerprint, lambda path: compute_image_fingerprint(load_dataset(path)))
    if data.validation:
        validation_dataset = load_dataset(Path(data.validation))
        if backbone.class_count:
            validation_dataset.assign_labels(dataset.class_names)
            _require_labels(validation_dataset, backbone.class_count)
        held_out_indices = _select_images(validation_dataset, data.held_out)
        training_indices = np.arange(len(dataset))
        if data.check and len(held_out_indices):
            _require_distinct_images(dataset, validation_dataset.read_images(held_out_indices.tolist()))
    else:
        held_out_count = _limit_held_out_count(data.held_out, len(dataset), data.max_held_out_fraction)
        held_out_indices = _select_images(dataset, held_out_count)
        training_indices = np.setdiff1d(np.arange(len(dataset)), held_out_indices)
        _require_unseen_images(trainer.run_directory, len(held_out_indices), fingerprint)
    validation_splits = _split_positions(len(held_out_indices) // 2 * 2, data.selection)
    return [(dataset, training_indices), *((validation_dataset, held_out_indices[each]) for each in validation_splits)]


def _select_images(dataset: ImageDataset, image_count: int) -> NDArray[np.int64]:
    """Return the first indices of a fixed permutation, so that fewer images are a subset of more."""
    positions = range(min(image_count, len(dataset)))
    return np.array([get_example_index(position, len(dataset), "held out") for position in positions], np.int64)


def _require_labels(dataset: ImageDataset, class_count: int) -> None:
    labels = dataset.labels
    if class_count and (labels is None or labels.min() < 0 or labels.max() >= class_count):
        raise Acc3DError(
            f"the model has {class_count} classes, so {dataset.source} needs labels from 0 to {class_count - 1}: "
            "use one subdirectory per class, or `labels` in an .npz"
        )


def _require_distinct_images(dataset: ImageDataset, validation_images: NDArray[np.uint8]) -> None:
    """Raise if a sample of `dataset` has the pixels of one of `validation_images`."""
    validation_pixels = {image.tobytes() for image in validation_images}
    for indices in batched(_select_images(dataset, MAX_COMPARED_IMAGES).tolist(), COMPARISON_BATCH_SIZE):
        for index, image in zip(indices, dataset.read_images(indices), strict=True):
            if image.tobytes() in validation_pixels:
                raise Acc3DError(f"image {index} of data.root is also in data.validation: remove it from one of them")


def _require_unseen_images(run_directory: Path, held_out_count: int, fingerprint: str) -> None:
    """Raise unless every checkpoint of the run was trained without the first `held_out_count` held-out images."""
    for path in checkpoints.list_checkpoints(run_directory):
        checkpoint = Checkpoint.read(path)
        data = checkpoint.config["data"]
        has_same_split = not data["validation"] and checkpoint.data_fingerprint == fingerprint
        if held_out_count > (data["held_out"] if has_same_split else 0):
            raise Acc3DError(
                "this run may have trained on the held-out images, so it cannot validate on them: restore "
                "data.held_out, data.validation and the images in data.root, or choose another --out"
            )
