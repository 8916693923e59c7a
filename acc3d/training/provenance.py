"""What a run records of its inputs: the teacher's weights, the training objects and their framing."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from acc3d.backbones.registry import locate_model
from acc3d.data.discovery import group_by_object
from acc3d.data.example import Example
from acc3d.discovery import find_files
from acc3d.errors import Acc3DError
from acc3d.models.model_registry import MODEL_FILES, find_weight_files
from acc3d.models.training_objects import TrainingObjects, hash_object_name
from acc3d.models.versions import find_model_version
from acc3d.outputs import list_outputs, write_output
from acc3d.render.rigs import DEFAULT_FILL_FRACTION
from acc3d.rng import get_example_index
from acc3d.training.checkpoints import Checkpoint
from acc3d.training.licenses import copy_license
from acc3d.views import CAMERAS_FILE

FRAMING_SAMPLE_SIZE = 32  # number of inputs that are measured


def copy_model(model: str, destination: Path) -> None:
    """Copy a teacher's weights, configs and license into a run, so that the run does not depend on the original."""
    source_directory = locate_model(model).directory
    with write_output(destination, obsolete=list_outputs(destination)) as staging_directory:
        for path in find_files(source_directory, exclude=[destination.parent]):
            relative_path = path.relative_to(source_directory)
            if len(relative_path.parts) > 2:  # deeper than a component's directory
                continue
            if any(map(path.match, MODEL_FILES)) or path in find_weight_files(path.parent):
                (staging_directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, staging_directory / relative_path)
        copy_license(model, source_directory, staging_directory)


def locate_base_model(run_directory: Path, base: str, checkpoint: Checkpoint) -> Path:
    """Return the directory of the version of `base` that `checkpoint` was trained on. `./NAME` is inside the run."""
    directory = run_directory / base if base.startswith("./") else locate_model(base).directory
    if match := find_model_version(directory, checkpoint.base_fingerprint):
        return match
    problem = "has other weights" if directory.exists() else "is missing"
    raise Acc3DError(f"the {checkpoint.stage} stage of {run_directory} was trained on another model: {base} {problem}")


def list_training_objects(examples: Sequence[Example]) -> TrainingObjects:
    """Return the hashes that identify the objects of `examples`."""
    mesh_digests, name_digests = set(), set()
    for name, mesh_digest in _read_mesh_digests(examples).items():
        if mesh_digest:
            mesh_digests.add(mesh_digest)
        else:
            name_digests.add(hash_object_name(name))
    return TrainingObjects(frozenset(mesh_digests), frozenset(name_digests))


def require_unseen(examples: Sequence[Example], training_objects: TrainingObjects) -> None:
    """Raise if the validation `examples` show one of the objects that the run has already trained on."""
    for name, mesh_digest in _read_mesh_digests(examples).items():
        if training_objects.contains_object(name, mesh_digest):
            raise Acc3DError(
                f"this run has trained on {name}, so it cannot validate on it: restore data.held_out, "
                "data.validation and the objects in data.root, or choose another --out"
            )


def measure_crop_size(examples: Sequence[Example], image_size: int, model_crop_size: int) -> int:
    """Return the crop size that frames an image as the inputs of `examples` are framed, on `image_size` pixels.

    That is the one that the data states; else `model_crop_size` if the inputs' sizes span it; else their median.
    """
    indices = {get_example_index(position, len(examples), "framing") for position in range(FRAMING_SAMPLE_SIZE)}
    sample = [examples[index] for index in indices]
    settings = [_read_render_settings(example) for example in sample]
    if all(settings) and all(example.rig.is_aligned for example in sample):
        return round(float(np.median([entry.get("fill", DEFAULT_FILL_FRACTION) for entry in settings])) * image_size)
    masks = (example.read_input(image_size)[..., 3] > 127 for example in sample)
    side_lengths = [max(map(np.ptp, mask.nonzero())) + 1 for mask in masks if 0 < mask.mean() < 1]
    if not side_lengths or min(side_lengths) - 1 <= model_crop_size <= max(side_lengths) + 1:
        return model_crop_size
    return round(float(np.median(side_lengths)))


def _read_mesh_digests(examples: Sequence[Example]) -> dict[str, str | None]:
    first_examples = (object_examples[0] for object_examples in group_by_object(examples))
    return {example.name: _read_render_settings(example).get("mesh") for example in first_examples}


def _read_render_settings(example: Example) -> dict[str, Any]:
    """Return what `acc3d render` recorded of the example's view set, or {} for data from another tool."""
    try:
        return dict(json.loads((example.directory / CAMERAS_FILE).read_bytes())["render"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return {}
