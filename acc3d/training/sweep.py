"""A sweep: one run for each value of a setting, which share their equal stages, and then their comparison."""

import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path

from acc3d.comparison import compare_runs
from acc3d.errors import Acc3DError
from acc3d.figures import require_result_directory
from acc3d.outcome import REPORT_FILE
from acc3d.training import checkpoints
from acc3d.training.config import TrainConfig
from acc3d.training.run import RegressionError, load_run_settings, train
from acc3d.training.settings import list_sweep_runs, resolve_run_directory
from acc3d.training.sharing import list_stage_inputs

logger = logging.getLogger(__name__)


def train_sweep(
    config: TrainConfig | str | Path | None,
    overrides: Sequence[str],
    *,
    out: str | Path | None = None,
    max_steps: int | None = None,
    device: str | None = None,
) -> list[Path]:
    """Run or resume `train` for each combination of the values in `overrides`, and return the runs' directories.

    `out`, by default `runs/<config's name>-sweep`, receives the runs and their comparison with the first. A run that
    regresses does not stop the others: `RegressionError` is raised at the end.
    """
    sweep_directory = resolve_run_directory(out, config, "default")
    if out is None:
        sweep_directory = sweep_directory.with_name(f"{sweep_directory.name}-sweep")
    runs = {sweep_directory / name: each for name, each in list_sweep_runs(config, overrides).items()}
    if sweep_directory in runs:
        raise Acc3DError("a sweep needs a setting with several values, such as edge.t_star=200,400,600")
    if checkpoints.list_checkpoints(sweep_directory):
        raise Acc3DError(f"{sweep_directory} is a single run, so it cannot hold a sweep: choose another --out")
    require_result_directory(sweep_directory)
    settings = {directory: load_run_settings(config, each, directory)[0] for directory, each in runs.items()}

    regressed_names = []
    for index, (directory, run_overrides) in enumerate(runs.items()):
        logger.info("Run %d of %d: %s", index + 1, len(runs), directory.name)
        shared_counts = {run: _count_equal_stages(settings[run], settings[directory]) for run in list(runs)[:index]}
        if any(shared_counts.values()):
            run_overrides = [*run_overrides, f"reuse_run={max(shared_counts, key=shared_counts.__getitem__)}"]
        try:
            train(config, run_overrides, out=directory, max_steps=max_steps, device=device)
        except RegressionError:
            regressed_names.append(directory.name)
    if not int(os.environ.get("RANK", 0)):
        _compare_scored_runs(list(runs), sweep_directory)
    if regressed_names:
        raise RegressionError(f"these runs regressed, so they were not exported: {', '.join(regressed_names)}")
    return list(runs)


def _count_equal_stages(first: TrainConfig, second: TrainConfig) -> int:
    """Return the number of leading stages that give the same weights under both configs."""
    prefixes = (first.stage_names[: index + 1] for index in range(len(first.stage_names)))
    return sum(list_stage_inputs(first, stages) == list_stage_inputs(second, stages) for stages in prefixes)


def _compare_scored_runs(run_directories: Sequence[Path], output_directory: Path) -> None:
    scored_runs = [run for run in run_directories if json.loads((run / REPORT_FILE).read_bytes())["scores"]]
    if scored_runs:
        compare_runs(scored_runs, scored_runs[0], output_directory)
