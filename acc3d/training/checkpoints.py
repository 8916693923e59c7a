"""Checkpoints: one safetensors file each, with a JSON record and a checksum in its header. Nothing is pickled."""

import json
import logging
import math
import os
import re
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from acc3d.diffusion.samplers import Sampler
from acc3d.errors import Acc3DError
from acc3d.models.checkpoint_loading import require_utf8_path, require_version, wrap_load_errors
from acc3d.objectives.registry import list_objectives
from acc3d.outputs import OutputConflictError, remove_outputs, write_output

logger = logging.getLogger(__name__)

FORMAT_VERSION = 3
CHECKPOINT_DIRECTORY = "checkpoints"
RETAINED_CHECKPOINT_COUNT = 2  # per stage, in addition to final checkpoints
# What `acc3d act train` did before it had these settings, and so before its checkpoints recorded them.
EARLY_ACT_SETTINGS: dict[str, dict[str, Any]] = {
    "generator": {"scale_shift": False},
    "discriminator": {"optimizer": "radam"},
    "act": {"gap_power": 0.0},
}


class CorruptCheckpointError(Acc3DError):
    """A checkpoint was truncated or modified after it was written."""


@dataclass(frozen=True)
class Checkpoint:
    stage: str
    step: int  # completed updates
    after: dict[str, int]  # completed updates of the run's earlier stages
    base: str  # the base model: a name, a Hub id, or a directory, relative to the run if it starts with "./"
    base_fingerprint: list[float]
    config: dict[str, Any]
    crop_size: int | None = None  # the framing of the training inputs; None means the base model's
    # Checkpoints of earlier releases have none of the following.
    sampler: Sampler | None = None  # the objective's; report.json has the one that validation selected
    backbone_name: str | None = None  # a registered name, or a `module:Class` that must not be imported from here
    prediction_type: str | None = None  # where an objective changed the base model's
    data_fingerprint: str | None = None
    is_teacher: bool = False  # whether the stage trained all weights of the teacher, and not a student

    @property
    def is_image_model(self) -> bool:
        """Whether the checkpoint is from `acc3d act train`, and not from `acc3d train`."""
        return not self.base

    @property
    def is_final(self) -> bool:
        """Whether the stage had reached its configured `steps`, so that the run exported these weights."""
        return bool(self.step >= self.config[self.stage]["steps"])

    def get_path(self, run_directory: Path) -> Path:
        return run_directory / CHECKPOINT_DIRECTORY / f"{self.stage}-{self.step:07d}.safetensors"

    @classmethod
    def read(cls, path: Path) -> Self:
        with wrap_load_errors(path), safe_open(path, "pt") as file:
            record = json.loads(file.metadata()["acc3d"])
            require_version(path, record.pop("version"), FORMAT_VERSION)
            record.setdefault("is_teacher", record["stage"] == "teacher")
            for section, values in EARLY_ACT_SETTINGS.items() if not record["base"] else ():
                record["config"][section] = values | record["config"][section]
            sampler = record.pop("sampler", None)
            return cls(**record, sampler=Sampler(**sampler) if sampler else None)

    def _write(self, path: Path, state: dict[str, Tensor], **header: str) -> None:
        tensors = {name: value.detach().cpu().contiguous() for name, value in state.items()}
        if not all(value.isfinite().all() for value in tensors.values()):
            raise Acc3DError(
                f"the {self.stage} stage diverged before update {self.step}, which was not saved: "
                f"run again with a lower {self.stage}.learning_rate"
            )
        record = json.dumps({"version": FORMAT_VERSION} | asdict(self))
        header |= {"acc3d": record, "crc32": _compute_checksum(record, tensors)}
        with write_output(path) as staging_path:
            _write_tensors(tensors, staging_path, header)
            with staging_path.open("r+b") as file:
                os.fsync(file.fileno())  # a checkpoint must survive a power failure

    def save_if_best(self, run_directory: Path, state: dict[str, Tensor], score: float, protocol: str) -> None:
        """Write the trained weights in `state` as the stage's best, unless that has a lower `score`.

        Scores are comparable only if their `protocol`, a description of the data and the sampler, is equal.
        """
        path, best_score = get_best_checkpoint_path(run_directory, self.stage), math.inf
        with suppress(OSError, SafetensorError, KeyError, TypeError, ValueError), safe_open(path, "pt") as file:
            best_score = json.loads(file.metadata()["validation"]).get(protocol, math.inf)
        if score < best_score:
            prefix = _get_trained_prefix(state)
            weights = {name: value for name, value in state.items() if name.startswith(prefix)}
            try:
                self._write(path, weights, validation=json.dumps({protocol: score}))
            except OutputConflictError:
                logger.warning("%s was modified, so it is kept. Update %d has a better score", path, self.step)

    def save(self, run_directory: Path, state: dict[str, Tensor]) -> None:
        """Write `state` atomically. Prune the stage's older checkpoints only after this one is synced to disk."""
        self._write(self.get_path(run_directory), state)
        for path in list_checkpoints(run_directory, self.stage)[:-RETAINED_CHECKPOINT_COUNT]:
            with suppress(Acc3DError):  # keep a file that acc3d did not write, or that was modified
                if not Checkpoint.read(path).is_final:
                    remove_outputs([path])


def get_best_checkpoint_path(run_directory: Path, stage: str) -> Path:
    return run_directory / CHECKPOINT_DIRECTORY / f"best-{stage}.safetensors"


def _get_trained_prefix(state: dict[str, Tensor]) -> str:
    return "average/" if any(name.startswith("average/") for name in state) else "network/"


def _write_tensors(tensors: dict[str, Tensor], path: Path, header: dict[str, str] | None = None) -> None:
    try:
        save_file(tensors, path, metadata=header)
    except SafetensorError as error:
        raise Acc3DError(f"cannot write {path.name}: {error}. Free some disk space, and run again to resume") from None


def _compute_checksum(record: str, tensors: dict[str, Tensor]) -> str:
    checksum = zlib.crc32(record.encode())
    for name in sorted(tensors):
        tensor_bytes = tensors[name].flatten().view(torch.uint8).numpy().data
        checksum = zlib.crc32(tensor_bytes, zlib.crc32(name.encode(), checksum))
    return f"{checksum:08x}"


def read_state(path: Path) -> dict[str, Tensor]:
    try:
        with safe_open(path, "pt") as file:
            header, names = file.metadata() or {}, file.keys()
            state = {name: file.get_tensor(name) for name in names}
    except SafetensorError as error:
        raise CorruptCheckpointError(f"{path} is corrupt, or is not a checkpoint: {error}") from None
    record = header.get("acc3d", "")
    predates_checksums = "crc32" not in header and record.startswith('{"version": 1,')
    if not predates_checksums and header.get("crc32") != _compute_checksum(record, state):
        raise CorruptCheckpointError(f"{path} is corrupt, or is not a checkpoint: checksum mismatch")
    return state


def list_stages(run_directory: Path) -> list[str]:
    """Return the names of the stages that have checkpoints, in the order in which they ran."""
    paths = sorted((run_directory / CHECKPOINT_DIRECTORY).glob("*.safetensors"))
    file_stages = {path: match[1] for path in paths if (match := re.fullmatch(r"(\w+)-\d{7}", path.stem))}
    indices: dict[str, float] = {}
    for path, file_stage in file_stages.items():
        with suppress(Acc3DError):
            checkpoint = Checkpoint.read(path)
            if checkpoint.stage == file_stage:  # else it is a user's renamed copy
                for index, stage in enumerate([*checkpoint.after, checkpoint.stage]):
                    indices[stage] = max(index, indices.get(stage, 0))
    indices = dict.fromkeys(list_objectives(), math.inf) | indices  # a stage with only corrupt headers is last
    return sorted((stage for stage in indices if stage in file_stages.values()), key=indices.__getitem__)


def list_checkpoints(run_directory: Path, *stages: str) -> list[Path]:
    """Return the run's checkpoint paths, oldest first, for `stages` or by default for all stages."""
    paths = sorted((run_directory / CHECKPOINT_DIRECTORY).glob("*.safetensors"))
    return [
        path
        for stage in stages or list_stages(run_directory)
        for path in paths
        if re.fullmatch(rf"{stage}-\d{{7}}", path.stem)
    ]


def find_latest_valid_checkpoint(paths: list[Path]) -> Path:
    """Return the last of one stage's checkpoint `paths` that is not corrupt."""
    try:
        read_state(paths[-1])
    except CorruptCheckpointError as error:
        if len(paths) == 1:
            raise CorruptCheckpointError(
                f"{error}. Its stage has no earlier checkpoint: move the file elsewhere to restart the stage"
            ) from None
        logger.warning("%s. Falling back to %s", error, paths[-2].name)
        return find_latest_valid_checkpoint(paths[:-1])
    return paths[-1]


def find_checkpoint(source: Path) -> tuple[Path, Path]:
    """Return the run directory and checkpoint path for `source`: a checkpoint, or a run (its latest checkpoint)."""
    require_utf8_path(source)
    if source.is_file():
        checkpoint_directory = next(
            (parent for parent in source.resolve().parents if parent.name == CHECKPOINT_DIRECTORY), source
        )
        return checkpoint_directory.parent, source
    if not (paths := list_checkpoints(source)):
        raise Acc3DError(f"{source} is neither a checkpoint nor a run directory that contains one")
    last_stage = paths[-1].name.partition("-")[0]
    return source, find_latest_valid_checkpoint(list_checkpoints(source, last_stage))


def read_trained_weights(path: Path) -> dict[str, Tensor]:
    """Return the trained weights in a checkpoint: the EMA weights, if the stage has them."""
    state = read_state(path)
    prefix = _get_trained_prefix(state)
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}


def archive_checkpoints(run_directory: Path, paths: list[Path], reason: str) -> Path:
    """Move checkpoints that the run cannot resume from into a new subdirectory, and return it.

    Valid checkpoints can still be exported from there.
    """
    candidates = (run_directory / CHECKPOINT_DIRECTORY / f"{reason}-{suffix}" for suffix in count(1))
    archive_directory = next(candidate for candidate in candidates if not candidate.exists())
    archive_directory.mkdir()
    for path in paths:
        path.rename(archive_directory / path.name)
    return archive_directory
