"""Work that runs share: the teacher's samples, and the finished stages of another run."""

import hashlib
import logging
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants

from acc3d.errors import Acc3DError
from acc3d.models.adapter import has_fingerprint
from acc3d.objectives.base import Objective
from acc3d.objectives.cache import TensorCache
from acc3d.pipeline import Acc3DPipeline
from acc3d.training import checkpoints
from acc3d.training.checkpoints import Checkpoint
from acc3d.training.config import RunConfig, flatten_settings
from acc3d.training.trainer import BaseModelInfo, Trainer

logger = logging.getLogger(__name__)

CACHE_VERSION = 1  # increment it when the same key gives another sample or other features
# Sections and keys that do not change a stage's weights. The teacher and the data are compared by their content.
IGNORED_SETTINGS = (
    *("model", "backbone", "stages", "data.root", "data.check", "data.in_memory", "data.selection", "report"),
    *("student_temperature", "gradient_checkpointing", "checkpoint_every", "validate_every", "wandb"),
    *("reuse_run", "cache_directory"),
)


def open_teacher_cache(
    pipeline: Acc3DPipeline, precision: str, directory: str | None, fallback_directory: Path
) -> TensorCache:
    """Return the cache of the pipeline's weights in `directory` or, if that is read-only, in `fallback_directory`."""
    configs = [
        {key: value for key, value in component.config.items() if not key.startswith("_")}
        for component in (pipeline.unet, pipeline.scheduler)
    ]
    description = CACHE_VERSION, pipeline.config.backbone_name, precision, pipeline.device.type
    digest = hashlib.sha256(repr((description, [sorted(config.items()) for config in configs])).encode())
    for weight in pipeline.unet.state_dict().values():
        digest.update(weight.cpu().flatten().view(torch.uint8).numpy().data)
    root = Path(directory or Path(constants.HF_ASSETS_CACHE).expanduser() / "acc3d" / "teachers")
    existing_parent = next(path for path in (root, *root.absolute().parents) if os.path.exists(path))  # noqa: PTH110
    if not (existing_parent.is_dir() and os.access(existing_parent, os.W_OK)):
        logger.warning("cache_directory=%s is not writable, so other runs will not share the teacher's samples", root)
        root = fallback_directory
    return TensorCache(root / digest.hexdigest()[:16], pipeline.device)


def copy_finished_stage(source_run: Path, trainer: Trainer, objective: Objective, base_model: BaseModelInfo) -> None:
    """Copy the stage's last checkpoint from `source_run`, if training it in this run would give the same weights."""
    checkpoint = trainer.create_checkpoint(objective, trainer.get_end_step(objective), base_model)
    for path in checkpoints.list_checkpoints(trainer.run_directory, objective.name)[-1:]:
        latest_checkpoint = Checkpoint.read(path)
        if latest_checkpoint.step >= checkpoint.step or latest_checkpoint.after != checkpoint.after:
            return
    if not checkpoints.list_checkpoints(source_run):
        raise Acc3DError(f"reuse_run={source_run} has no checkpoints: give a run's directory, or reuse_run=null")
    source_path = checkpoint.get_path(source_run)
    if source_path.is_file():
        difference = _find_difference(Checkpoint.read(source_path), trainer, checkpoint, base_model)
    else:
        difference = f"has no checkpoint after {checkpoint.step} updates"
    if difference:
        logger.info("Training %s, since in %s it %s", objective.name, source_run, difference)
        return
    trainer.save_metadata()
    checkpoint.save(trainer.run_directory, checkpoints.read_state(source_path))
    logger.info("Copied %s from %s", objective.name, source_run)


def _find_difference(source: Checkpoint, trainer: Trainer, target: Checkpoint, base_model: BaseModelInfo) -> str | None:
    if list(source.after.items()) != list(target.after.items()):
        return "follows other stages"
    if source.backbone_name != target.backbone_name or not has_fingerprint(base_model.network, source.base_fingerprint):
        return "has another teacher"
    if source.data_fingerprint != target.data_fingerprint:
        return "has other data"
    source_settings = flatten_settings(source.config)
    for key, value in list_stage_inputs(trainer.config, [*target.after, target.stage]).items():
        if source_settings.get(key, value) != value:
            return f"has {key}={source_settings[key]}"
    return None


def list_stage_inputs(config: RunConfig, stages: Sequence[str]) -> dict[str, Any]:
    """Return the settings, by dotted key, that determine the weights after `stages`, for a given teacher and data."""
    ignored_settings = {*IGNORED_SETTINGS, *config.stage_settings}.difference(stages)
    settings = flatten_settings(asdict(config))
    return {key: value for key, value in settings.items() if not ignored_settings & {key, key.partition(".")[0]}}
