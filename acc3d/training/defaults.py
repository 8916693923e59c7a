"""The defaults of a run: its teacher's backbone's, or those that an existing run began with."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from acc3d.backbones.base import Backbone
from acc3d.backbones.mini import MiniBackbone
from acc3d.backbones.registry import detect_backbone_class, get_backbone_class, list_published_models, locate_model
from acc3d.bundle import INDEX_FILE
from acc3d.errors import Acc3DError
from acc3d.models.checkpoint_loading import read_json, require_version, wrap_load_errors
from acc3d.objectives.registry import list_objectives
from acc3d.settings.schema import collect_settings
from acc3d.training import checkpoints
from acc3d.training.checkpoints import Checkpoint
from acc3d.training.config import NEW_MODEL, TrainConfig, flatten_settings
from acc3d.training.settings import SavedConfig, load_settings

DEFAULTS_FILE, FORMAT_VERSION = "defaults.json", 1
# Settings that name code, files or a service. Only the user gives them a value.
EXPLICIT_KEYS = ("model", "backbone", "data.root", "data.validation", "wandb", "reuse_run", "cache_directory")

type ConfigSource = TrainConfig | SavedConfig | str | Path | None


def resolve_config(
    source: ConfigSource = None, overrides: Sequence[str] = (), defaults: dict[str, Any] | None = None
) -> TrainConfig:
    """Return the settings that `acc3d train` uses. `defaults`, by dotted key, are those of a new run if None.

    A `TrainConfig` has a value for every setting, so no default applies to it.
    """
    return load_settings(TrainConfig, source, overrides, defaults or select_defaults(source, overrides))


def select_defaults(
    source: ConfigSource, overrides: Sequence[str], run_directory: Path | None = None
) -> dict[str, Any]:
    """Return the default of every setting, by dotted key. A run that has begun keeps its own in every release."""
    config = load_settings(TrainConfig, source, overrides, allow_unused=True)
    defaults = flatten_settings(asdict(type(config)()))
    if run_directory and (stored_defaults := _read_stored_defaults(run_directory)):
        return defaults | stored_defaults
    backbone_class = _select_backbone_class(config)
    for key in backbone_class.training_defaults:
        if key not in collect_settings(config) and key.partition(".")[0] in vars(config):
            raise Acc3DError(f"{backbone_class.__name__}.training_defaults has {key!r}, which is not a setting")
    return defaults | dict(backbone_class.training_defaults)


def serialize_defaults(defaults: dict[str, Any]) -> dict[str, bytes]:
    """Return the name and the content of the run's file that stores `defaults`."""
    return {DEFAULTS_FILE: json.dumps({"version": FORMAT_VERSION, "defaults": defaults}, indent=1).encode()}


def _select_backbone_class(config: TrainConfig) -> type[Backbone]:
    if config.model == NEW_MODEL:
        return MiniBackbone
    if config.backbone:
        return get_backbone_class(config.backbone)
    if published_model := list_published_models().get(config.model):  # with no download
        return published_model[1]
    source = locate_model(config.model)
    return source.backbone_class or detect_backbone_class(source.directory, read_json(source.directory / INDEX_FILE))


def _read_stored_defaults(run_directory: Path) -> dict[str, Any]:
    """Return {} for a run with no checkpoint. For a run of a release with no defaults file, return its settings."""
    if not (stored_settings := _read_latest_settings(run_directory)):
        return {}
    if (path := run_directory / DEFAULTS_FILE).is_file():
        with wrap_load_errors(path):
            record = read_json(path)
            require_version(path, record["version"], FORMAT_VERSION)
            stored_settings = dict(record["defaults"])
    if not set(stored_settings.get("stages", ())) <= list_objectives().keys():
        del stored_settings["stages"]
    return {key: value for key, value in stored_settings.items() if key not in EXPLICIT_KEYS}


def _read_latest_settings(run_directory: Path) -> dict[str, Any]:
    for path in reversed(checkpoints.list_checkpoints(run_directory)):
        with suppress(Acc3DError):  # `lock_run_directory` handles corrupt files, and runs of `acc3d act train`
            checkpoint = Checkpoint.read(path)
            return {} if checkpoint.is_image_model else flatten_settings(checkpoint.config)
    return {}
