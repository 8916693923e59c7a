"""A run's logs: JSON lines, TensorBoard, contact sheets, and optionally Weights & Biases."""

import hashlib
import json
import math
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.tensorboard import SummaryWriter

from acc3d.errors import Acc3DError
from acc3d.extras import import_optional_module
from acc3d.outputs import OutputConflictError, write_output
from acc3d.training.config import RunConfig

# By default W&B also uploads the command line, the script's path and the console output, which contain absolute paths.
WANDB_SETTINGS = {"x_disable_meta": True, "console": "off", "disable_git": True, "save_code": False}


class MetricsLogger:
    """Logs the metrics and images of one stage, after `start_step` updates."""

    def __init__(self, run_directory: Path, config: RunConfig, stage: str, start_step: int) -> None:
        self.run_directory, self.stage = run_directory, stage
        self.wandb_run = _init_wandb_run(run_directory, config, stage) if config.wandb else None
        self.summary_writer = SummaryWriter(run_directory / "tensorboard" / stage, purge_step=start_step + 1)

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        finite_metrics = {name: value for name, value in metrics.items() if math.isfinite(value)}
        header = {"stage": self.stage, "step": step, "time": round(time.time(), 2)}
        record = header | dict.fromkeys(metrics) | finite_metrics
        with (self.run_directory / "log.jsonl").open("a") as log_file:
            print(json.dumps(record), file=log_file)
        for name, value in finite_metrics.items():
            self.summary_writer.add_scalar(name, value, step)
        if self.wandb_run:
            self.wandb_run.log({"step": step} | finite_metrics)

    def log_scores(self, step: int, scores: dict[str, float]) -> None:
        """Log the scores on the validation examples."""
        with (self.run_directory / "validation.jsonl").open("a") as log_file:
            print(json.dumps({"stage": self.stage, "step": step} | scores), file=log_file)
        tagged_scores = {f"validation/{name}": value for name, value in scores.items()}
        for tag, value in tagged_scores.items():
            self.summary_writer.add_scalar(tag, value, step)
        if self.wandb_run:
            self.wandb_run.log({"step": step} | tagged_scores)

    def log_image(self, step: int, image: Image.Image) -> None:
        path = self.run_directory / "validation" / f"{self.stage}-{step:07d}.png"
        with suppress(OutputConflictError), write_output(path) as staging_path:  # TensorBoard still receives it
            image.save(staging_path)
        self.summary_writer.add_image("validation", np.asarray(image), step, dataformats="HWC")
        self.summary_writer.flush()
        if self.wandb_run:
            self.wandb_run.log({"step": step, "validation": import_optional_module("wandb", "wandb").Image(image)})

    def close(self) -> None:
        self.summary_writer.close()
        if self.wandb_run:
            self.wandb_run.finish()


def _remove_directories(value: Any) -> Any:
    """Return `value` with each absolute path in it, POSIX or Windows, reduced to its last component."""
    if isinstance(value, dict):
        return {key: _remove_directories(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_remove_directories(item) for item in value]
    if isinstance(value, str) and (PureWindowsPath(value).anchor or value.startswith("~")):
        return PureWindowsPath(value).name
    return value


def _init_wandb_run(run_directory: Path, config: RunConfig, stage: str) -> Any:
    """Return the W&B run of `stage`. A resumed stage continues the same W&B run."""
    wandb, run_name = import_optional_module("wandb", "wandb"), f"{run_directory.name}-{stage}"
    run_id = hashlib.sha256(f"{run_directory} {stage}".encode(errors="replace")).hexdigest()[:16]
    options = {"config": _remove_directories(asdict(config)), "settings": dict(WANDB_SETTINGS)}
    try:
        wandb_run = wandb.init(
            project=config.wandb, name=run_name, id=run_id, resume="allow", dir=run_directory, **options
        )
    except wandb.Error as error:
        raise Acc3DError(f"Weights & Biases: {error} Log in, or set WANDB_MODE=offline or wandb=false") from None
    wandb_run.define_metric("*", step_metric="step")
    return wandb_run
