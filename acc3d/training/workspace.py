"""A run's directory: its lock, its saved settings, and the checks before it resumes."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from acc3d.discovery import find_files
from acc3d.errors import Acc3DError
from acc3d.files import STAGING_PREFIX
from acc3d.models.checkpoint_loading import require_utf8_path
from acc3d.outcome import REPORT_FILE
from acc3d.outputs import OutputConflictError, list_outputs, read_manifest, require_replaceable, write_output_files
from acc3d.settings.schema import can_change_on_resume
from acc3d.training import checkpoints
from acc3d.training.checkpoints import Checkpoint
from acc3d.training.config import RunConfig, TrainConfig, flatten_settings
from acc3d.training.model_card import is_card
from acc3d.training.settings import SavedConfig, list_references, load_settings, serialize_config

logger = logging.getLogger(__name__)

CONFIG_FILE, LOCK_FILE = "config.yaml", ".lock"
FALLBACK_CONFIG_FILE = "config.latest.yaml"  # written instead of a config.yaml that the user has edited
EXPORT_DIRECTORIES = ("pipeline", "adapter", "teacher")
STUDENT_SECTIONS = ("lora", "first_timestep")
UNRECORDED_SETTINGS: dict[str, Any] = {  # the values in checkpoints of earlier releases
    "first_timestep": None,
    "data.max_held_out_fraction": 0.2,
    "edge.discriminator_head": "pooled",
    "act.augment.enabled": False,
}


@contextmanager
def lock_run_directory(run_directory: Path, config: RunConfig) -> Iterator[None]:
    """Lock an empty directory, or that of an earlier run that `config` can resume."""
    require_utf8_path(run_directory)
    _require_run_directory(run_directory)
    (run_directory / checkpoints.CHECKPOINT_DIRECTORY).mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(run_directory / LOCK_FILE, timeout=0).acquire()
    except Timeout:
        raise Acc3DError(f"another process is training in {run_directory}") from None
    with lock:
        for staging_directory in (run_directory / checkpoints.CHECKPOINT_DIRECTORY).glob(f"{STAGING_PREFIX}*"):
            shutil.rmtree(staging_directory)
        _move_corrupt_checkpoints(run_directory, config)
        _require_compatible_settings(run_directory, config)
        outputs = (path for name in (*EXPORT_DIRECTORIES, REPORT_FILE) for path in list_outputs(run_directory / name))
        require_replaceable(path for path in outputs if not is_card(path))
        # The saved settings of a run with checkpoints change only once training succeeds.
        if not checkpoints.list_checkpoints(run_directory):
            save_config(run_directory, config)
        yield


def save_config(run_directory: Path, config: RunConfig) -> None:
    """Write `config` to the run's config.yaml, unless that file already holds the same settings."""
    path = run_directory / CONFIG_FILE
    with suppress(Acc3DError):
        if path.is_file() and load_settings(type(config), SavedConfig(path, list_references(config))) == config:
            return
    content = serialize_config(config).encode()
    try:
        write_run_file(path, content)
    except OutputConflictError:
        write_run_file(run_directory / FALLBACK_CONFIG_FILE, content)
        logger.warning("%s was edited, so it is kept. The settings in use are in %s", path, FALLBACK_CONFIG_FILE)


def write_run_file(path: Path, content: bytes) -> None:
    """Write one of a run's files. One from a release that had no manifest is kept as an earlier version."""
    if path.exists() and path.name not in read_manifest(path.parent) and path.read_bytes() != content:
        keep_earlier_version(path)
    write_output_files({path: content})


def keep_earlier_version(path: Path) -> None:
    """Rename the file or directory `NAME` to the first unused `NAME-v1`, `NAME-v2`, ..."""
    candidates = (path.with_stem(f"{path.stem}-v{version}") for version in count(1))
    destination = path.rename(next(candidate for candidate in candidates if not candidate.exists()))
    logger.info("Kept the earlier %s as %s", path.name, destination)


def find_saved_config(run_directory: Path, is_image_model: bool = False) -> SavedConfig | None:
    """Return the config file of an existing run of the given kind, or None. It overrides changed defaults."""
    first_checkpoint = read_first_checkpoint(run_directory)
    if not (
        first_checkpoint
        and first_checkpoint.is_image_model == is_image_model
        and (run_directory / CONFIG_FILE).is_file()
    ):
        return None
    logger.info("Resuming with the settings in %s", run_directory / CONFIG_FILE)
    return SavedConfig(run_directory / CONFIG_FILE)


def read_first_checkpoint(run_directory: Path) -> Checkpoint | None:
    """Return the record of the run's earliest checkpoint that has a readable header."""
    for path in checkpoints.list_checkpoints(run_directory):
        with suppress(Acc3DError):  # `lock_run_directory` handles corrupt files
            return Checkpoint.read(path)
    return None


def _require_run_directory(run_directory: Path) -> None:
    if not run_directory.exists() or CONFIG_FILE in read_manifest(run_directory):
        return
    if not run_directory.is_dir():
        raise Acc3DError(f"{run_directory} is a file, but a run needs a directory: choose another --out")
    if not read_first_checkpoint(run_directory) and (files := find_files(run_directory)):
        raise Acc3DError(f"{run_directory} is not a training run, and contains {files[0]}: choose another --out")


def _list_all_stages(run_directory: Path, config: RunConfig) -> list[str]:
    """Return the stages that have checkpoints but that `config` lacks, and then those of `config`."""
    other_stages = [stage for stage in checkpoints.list_stages(run_directory) if stage not in config.stage_names]
    return [*other_stages, *config.stage_names]


def _move_corrupt_checkpoints(run_directory: Path, config: RunConfig) -> None:
    for paths in filter(
        None, (checkpoints.list_checkpoints(run_directory, stage) for stage in _list_all_stages(run_directory, config))
    ):
        if corrupt_paths := paths[paths.index(checkpoints.find_latest_valid_checkpoint(paths)) + 1 :]:
            checkpoints.archive_checkpoints(run_directory, corrupt_paths, "damaged")


def _require_compatible_settings(run_directory: Path, config: RunConfig) -> None:
    """Raise if `config` conflicts with a stage's checkpoints. Settings of a stage that has not started may change."""
    requested = flatten_settings(asdict(config))
    remedy = f"Give {run_directory / CONFIG_FILE} as CONFIG to resume it, or choose another --out"
    completed_steps: dict[str, int] = {}  # of the earlier stages, once they have run with these settings
    for stage in _list_all_stages(run_directory, config):
        for path in checkpoints.list_checkpoints(run_directory, stage)[-1:]:
            checkpoint = Checkpoint.read(path)
            if checkpoint.is_image_model == isinstance(config, TrainConfig):
                command = "act train" if checkpoint.is_image_model else "train"
                raise Acc3DError(f"{run_directory} is a run of `acc3d {command}`: choose another --out")
            if stage not in config.stage_names:
                raise Acc3DError(f"{run_directory} has trained a {stage} stage, which these settings lack. {remedy}")
            # `model` is compared by its weights instead, so that it may move.
            ignored_sections = {
                *config.stage_settings,
                "model",
                *(STUDENT_SECTIONS if checkpoint.is_teacher else ()),
            } - {stage}
            is_finished = checkpoint.after == completed_steps and checkpoint.step >= requested[f"{stage}.steps"]
            for key, value in (UNRECORDED_SETTINGS | flatten_settings(checkpoint.config)).items():
                section = key.partition(".")[0]
                if requested.get(key, value) == value or section in ignored_sections:
                    continue
                if not can_change_on_resume(config, key):
                    raise Acc3DError(f"{run_directory} was trained with {key}={value}, not {requested[key]}. {remedy}")
                stops_at_checkpoint = key == f"{stage}.steps" and requested[key] == checkpoint.step
                if is_finished and section == stage and not stops_at_checkpoint:
                    raise Acc3DError(
                        f"{key}={requested[key]} would have no effect: the {stage} stage has finished, with "
                        f"{key}={value}. Set {stage}.steps above {checkpoint.step} to train further"
                    )
            completed_steps[stage] = checkpoint.step
        completed_steps[stage] = max(completed_steps.get(stage, 0), requested[f"{stage}.steps"])
