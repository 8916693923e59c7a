"""`acc3d compare`: one table and one figure of several training runs, from their reports."""

import json
import logging
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from acc3d.errors import Acc3DError
from acc3d.figures import require_result_directory, to_printable, write_result_files
from acc3d.outcome import METRICS, REPORT_FILE, REPORT_VERSION, Interval, compute_interval, compute_paired_difference
from acc3d.tables import MISSING_VALUE, format_interval

if TYPE_CHECKING:
    from matplotlib.figure import Figure

logger = logging.getLogger(__name__)

MAX_RUN_COUNT = 256


@dataclass(frozen=True)
class ComparedRow:
    name: str
    scores: dict[str, list[float]]  # by metric, for each object. A report of version 1 has only the mean
    data_digest: str | None
    outcome: str | None = None
    update_count: int | None = None

    def is_paired(self, other: "ComparedRow") -> bool:
        return self.data_digest is not None and self.data_digest == other.data_digest

    def get_score(self, metric: str) -> Interval | None:
        return compute_interval(self.scores[metric]) if metric in self.scores else None

    def compute_difference(self, reference: "ComparedRow", metric: str) -> Interval | None:
        """Return this row minus `reference`: paired if they have the same objects, and otherwise as independent."""
        score, reference_score = self.get_score(metric), reference.get_score(metric)
        if score is None or reference_score is None or self is reference:
            return None
        if self.is_paired(reference):
            return compute_paired_difference(self.scores[metric], reference.scores[metric])
        if score.ci95 is None or reference_score.ci95 is None:
            return Interval(score.mean - reference_score.mean, None)
        return Interval(score.mean - reference_score.mean, math.hypot(score.ci95, reference_score.ci95))


def compare_runs(
    runs: Sequence[str | Path], reference: str | Path, out: str | Path = "comparison", *, steps: int | None = None
) -> Path:
    """Write the table and the figure of the run directories `runs` to `out`, and return that directory.

    Differences are from the run `reference`, a directory or the name of one of `runs`. `steps` selects each student's
    row, by default that of its own step count. The reference's untrained student and teacher follow the runs.
    """
    output_directory = Path(out)
    if isinstance(runs, str | Path):
        runs = [runs]
    run_directories = list(dict.fromkeys(Path(run).resolve() for run in runs))
    reference_directory = _find_reference(reference, run_directories)
    run_directories = list(dict.fromkeys([reference_directory, *run_directories]))
    if len(run_directories) > MAX_RUN_COUNT:
        raise Acc3DError(f"at most {MAX_RUN_COUNT} runs can be compared, not {len(run_directories)}")
    run_rows, baseline_rows = [], list[ComparedRow]()
    for directory, name in zip(run_directories, _name_runs(run_directories), strict=True):
        run_row, other_rows = _read_rows(directory, name, steps)
        run_rows.append(run_row)
        if directory == reference_directory:
            baseline_rows = other_rows
    require_result_directory(output_directory)

    rows = [*run_rows, *baseline_rows]
    metrics = [metric for metric in METRICS if any(metric in row.scores for row in run_rows)]
    caption = "The first row is the reference. Δ is a row minus it, paired by object. Each ± is a 95% interval."
    if any(not row.is_paired(rows[0]) for row in rows[1:]):
        caption += " A row marked (unpaired) was scored on other objects, or by a release that kept only means."
    draw_figure = partial(_draw_figure, run_rows, baseline_rows[-1] if baseline_rows else None, metrics)
    markdown = write_result_files(
        output_directory, _create_table(rows, metrics), caption, _create_records(rows, metrics), draw_figure
    )
    logger.info("%s\nWrote the table and the figure to %s", markdown, output_directory)
    return output_directory


def _find_reference(reference: str | Path, run_directories: Sequence[Path]) -> Path:
    directory = Path(reference).resolve()
    matches = [run for run in run_directories if run.name == str(reference)]
    if len(matches) > 1 and directory not in run_directories:
        raise Acc3DError(f"--reference {reference} is the name of {len(matches)} runs: give its path")
    return matches[0] if matches and directory not in run_directories else directory


def _name_runs(run_directories: Sequence[Path]) -> list[str]:
    """Return the directories' names or, if two are equal, their paths from the common parent."""
    names = [directory.name for directory in run_directories]
    if len(set(names)) < len(names):
        parent = os.path.commonpath([directory.parent for directory in run_directories])
        names = [directory.relative_to(parent).as_posix() for directory in run_directories]
    return [to_printable(name) for name in names]


def _read_rows(run_directory: Path, run_name: str, step_count: int | None) -> tuple[ComparedRow, list[ComparedRow]]:
    """Return the trained model's row, and the rows of the untrained model and the teacher."""
    path = run_directory / REPORT_FILE
    if not path.is_file():
        raise Acc3DError(f"{run_directory} has no {REPORT_FILE}: give the directory of a finished `acc3d train` run")
    try:
        return _parse_report(json.loads(path.read_bytes()), path, run_name, step_count)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Acc3DError(f"{path} is not the report of a training run ({type(error).__name__}: {error})") from None


def _parse_report(
    report: dict[str, Any], path: Path, run_name: str, step_count: int | None
) -> tuple[ComparedRow, list[ComparedRow]]:
    if report["version"] > REPORT_VERSION:
        raise Acc3DError(f"{path} has format version {report['version']}, which is newer than this acc3d: upgrade it")
    if not report["scores"]:
        raise Acc3DError(f"{path} has no scores, since the run held out no data: see data.held_out")
    mean_scores = {name: {key: [value] for key, value in row.items()} for name, row in report["scores"].items()}
    scores = {
        to_printable(name): {metric: [*map(float, values)] for metric, values in row.items()}
        for name, row in report.get("object_scores", mean_scores).items()
    }
    default_name = next(iter(scores))
    trained_names = [name for name in scores if name.partition(",")[0] == default_name.partition(",")[0]]
    matching_names = [name for name in trained_names if step_count is None or f", {step_count} step" in name]
    if not matching_names:
        raise Acc3DError(f"{path} has no scores at --steps {step_count}, but only for: {'; '.join(trained_names)}")
    data_digest, update_count = report.get("data_digest"), sum(report["steps"].values())
    outcome = report.get("outcome") and to_printable(report["outcome"])
    run_row = ComparedRow(run_name, scores[matching_names[0]], data_digest, outcome, update_count)
    return run_row, [ComparedRow(name, row, data_digest) for name, row in scores.items() if name not in trained_names]


def _get_label(row: ComparedRow, reference: ComparedRow) -> str:
    return row.name if row is reference or row.is_paired(reference) else f"{row.name} (unpaired)"


def _list_intervals(row: ComparedRow, reference: ComparedRow, metric: str) -> list[tuple[float | None, float | None]]:
    """Return the mean and the half-width of the score, and of its difference from `reference`."""
    return [interval or (None, None) for interval in (row.get_score(metric), row.compute_difference(reference, metric))]


def _create_table(rows: Sequence[ComparedRow], metrics: Sequence[str]) -> list[list[str]]:
    table = [["run", "outcome", "updates", *(heading for metric in metrics for heading in (METRICS[metric][0], "Δ"))]]
    for row in rows:
        cells = [_get_label(row, rows[0]), row.outcome or MISSING_VALUE, str(row.update_count or MISSING_VALUE)]
        for metric in metrics:
            cells += [format_interval(*each, METRICS[metric][1]) for each in _list_intervals(row, rows[0], metric)]
        table.append(cells)
    return table


def _create_records(rows: Sequence[ComparedRow], metrics: Sequence[str]) -> list[list[object]]:
    suffixes = ("", "_ci95", "_difference", "_difference_ci95")
    records: list[list[object]] = [
        ["run", "outcome", "updates", "paired", *(metric + suffix for metric in metrics for suffix in suffixes)]
    ]
    for row in rows:
        values = (value for metric in metrics for each in _list_intervals(row, rows[0], metric) for value in each)
        records.append([row.name, row.outcome, row.update_count, row.is_paired(rows[0]), *values])
    return records


def _draw_figure(
    rows: Sequence[ComparedRow], baseline: ComparedRow | None, metrics: Sequence[str], figure: "Figure"
) -> None:
    """Draw one panel for each metric. A bar is the interval of the difference, so it is read against the solid line."""
    reference, labels = rows[0], [_get_label(row, rows[0]) for row in rows]
    figure.set_size_inches(0.07 * max(map(len, labels)) + 2.3 * len(metrics) + 0.5, 1.3 + 0.28 * len(rows))
    panels = figure.subplots(1, len(metrics), sharey=True, squeeze=False)[0]
    lines = {}
    for panel, metric in zip(panels, metrics, strict=True):
        for marked_row, style in ((reference, "-"), (baseline, ":")):
            if marked_row and (score := marked_row.get_score(metric)):
                lines[marked_row.name] = panel.axvline(score.mean, color="0.4", linestyle=style, linewidth=1)
        for index, row in enumerate(rows):
            if score := row.get_score(metric):
                difference = row.compute_difference(reference, metric)
                half_width = difference.ci95 if difference else None
                panel.errorbar(score.mean, index, xerr=half_width, fmt="o", color="C0", markersize=4, capsize=3)
        panel.set_xlabel(METRICS[metric][0])
        panel.locator_params(axis="x", nbins=4)
        panel.grid(axis="y", color="0.92")
        panel.margins(x=0.1)
    panels[0].set_yticks(range(len(rows)), labels)
    panels[0].set_ylim(len(rows) - 0.5, -0.5)
    title = "Bars are 95% intervals of the difference from the reference"
    figure.legend(lines.values(), lines.keys(), loc="outside upper center", ncols=2, frameon=False, title=title)
