"""A run's report.json: the trained model beside the untrained one and the teacher, and the outcome."""

import logging
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from acc3d.diffusion.denoiser import Denoiser
from acc3d.diffusion.samplers import Sampler
from acc3d.objectives.base import Objective
from acc3d.outcome import (
    METRICS,
    REPORT_VERSION,
    ObjectScores,
    compute_interval,
    compute_paired_difference,
    decide_outcome,
    list_distances,
)
from acc3d.tables import format_interval, format_markdown_table
from acc3d.training.config import ReportConfig
from acc3d.training.sampler_search import (
    list_student_samplers,
    list_teacher_samplers,
    list_teacher_step_counts,
    select_sampler,
)
from acc3d.training.validation import Validator

logger = logging.getLogger(__name__)

type Report = dict[str, Any]


def create_unmeasured_report(sampler: Sampler, completed_steps: dict[str, int]) -> Report:
    """Return the report of a run that has fewer than two validation objects."""
    return {
        "version": REPORT_VERSION,
        "outcome": "not_improved",
        "reasons": ["nothing was measured, since fewer than two objects are held out: see data.held_out"],
        "steps": completed_steps,
        "sampler": asdict(sampler),
        "examples": 0,
        "scores": {},
    }


@dataclass
class ReportBuilder:
    """Selects samplers with `selector`, and scores them with `validator`, whose objects are others."""

    selector: Validator
    validator: Validator
    settings: ReportConfig
    completed_steps: dict[str, int]
    rows: dict[str, ObjectScores] = field(default_factory=dict)
    timesteps: dict[str, list[float]] = field(default_factory=dict)  # by row
    candidates: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # by row

    def create_student_report(self, objective: Objective) -> Report:
        student, teacher, teacher_sampler = objective.student, objective.teacher, objective.context.teacher_sampler
        trained_row, sampler = self._add_best_row(
            "student", student, list_student_samplers(objective, self.settings.second_timesteps)
        )
        one_step_sampler = replace(sampler, steps=1, timesteps=[sampler.get_timesteps(student.schedule)[:1]])
        self._add_row("student", student, one_step_sampler)
        untrained_row = self._add_row("untrained student", teacher, sampler)
        self._add_row("untrained student", teacher, one_step_sampler)
        teacher_row = None
        for step_count in list_teacher_step_counts(teacher_sampler, self.settings.teacher_steps):
            candidates = list_teacher_samplers(teacher_sampler, step_count, teacher.schedule, objective.first_timestep)
            teacher_row, _ = self._add_best_row("teacher", teacher, candidates)
        return self._create_report(sampler, trained_row, untrained_row, teacher_row)

    def create_teacher_report(self, teacher: Denoiser, untrained_teacher: Denoiser, sampler: Sampler) -> Report:
        trained_row = self._add_row("teacher", teacher, sampler)
        return self._create_report(sampler, trained_row, self._add_row("untrained teacher", untrained_teacher, sampler))

    def _add_best_row(self, model_name: str, denoiser: Denoiser, candidates: list[Sampler]) -> tuple[str, Sampler]:
        sampler, records = select_sampler(self.selector, denoiser, candidates)
        row_name = self._add_row(model_name, denoiser, sampler)
        self.candidates[row_name] = records
        return row_name, sampler

    def _add_row(self, model_name: str, denoiser: Denoiser, sampler: Sampler) -> str:
        row_name = f"{model_name}, {sampler.steps} step{'s' * (sampler.steps > 1)}"
        if row_name not in self.rows:
            logger.info("Scoring the %s", row_name)
            self.rows[row_name] = self.validator.compute_scores(denoiser, sampler, self.settings.seeds)
            self.timesteps[row_name] = sampler.get_timesteps(denoiser.schedule)
        return row_name

    def _create_report(
        self, sampler: Sampler, trained_row: str, untrained_row: str, teacher_row: str | None = None
    ) -> Report:
        trained, untrained = self.rows[trained_row], self.rows[untrained_row]
        teacher = self.rows[teacher_row] if teacher_row else None
        outcome, reasons = decide_outcome(trained, untrained, teacher)
        intervals = {
            name: {metric: compute_interval(values) for metric, values in row.items()}
            for name, row in self.rows.items()
        }
        differences = {
            name: {metric: compute_paired_difference(trained[metric], row[metric])._asdict() for metric in row}
            for name, row in self.rows.items()
            if name != trained_row
        }
        return create_unmeasured_report(sampler, self.completed_steps) | {
            "outcome": outcome,
            "reasons": reasons,
            "examples": len(self.validator.examples),
            "objects": self.validator.object_count,
            "data_digest": self.validator.data_digest,
            "trained_row": trained_row,
            "untrained_row": untrained_row,
            "teacher_row": teacher_row,
            "scores": {name: {metric: x.mean for metric, x in row.items()} for name, row in intervals.items()},
            "ci95": {name: {metric: x.ci95 for metric, x in row.items()} for name, row in intervals.items()},
            "differences": differences,
            "gap_closed": _compute_closed_gaps(trained, untrained, teacher) if teacher else {},
            "timesteps": self.timesteps,
            "selection_metric": self.selector.selection_metric,
            "candidates": self.candidates,
            "object_scores": self.rows,
        }


def _compute_closed_gaps(trained: ObjectScores, untrained: ObjectScores, teacher: ObjectScores) -> dict[str, float]:
    """Return, for each distance that is significantly lower for the teacher, the closed fraction of that gap."""
    fractions = {}
    for metric in list_distances(trained):
        gap = compute_paired_difference(untrained[metric], teacher[metric])
        if gap.is_positive:
            fractions[metric] = float(np.mean(untrained[metric]) - np.mean(trained[metric])) / gap.mean
    return fractions


def format_report(report: Report) -> str:
    """Return the text that a run prints last."""
    conclusion = f"Outcome: {report['outcome']}: {'; '.join(report['reasons'])}"
    if not report["scores"]:
        return conclusion
    trained_row = report["trained_row"]
    metrics = [metric for metric in METRICS if metric in report["scores"][trained_row]]
    table = [["", *(METRICS[metric][0] for metric in metrics)]]
    for name, scores in report["scores"].items():
        cells = (format_interval(scores[key], report["ci95"][name][key], METRICS[key][1]) for key in metrics)
        table.append([name, *cells])
    for name in filter(None, (report["untrained_row"], report["teacher_row"])):
        differences = report["differences"][name]
        cells = (
            format_interval(differences[key]["mean"], differences[key]["ci95"], METRICS[key][1]) for key in metrics
        )
        table.append([f"Δ from the {name}", *cells])
    lines = []
    if candidates := report["candidates"].get(trained_row):
        metric = report["selection_metric"]
        scores = ", ".join(f"{record['timesteps']} {record[metric]:.3f}" for record in candidates)
        lines.append(f"Selected the timesteps {report['timesteps'][trained_row]} by {metric}: {scores}")
    lines += [
        f"On {report['objects']} held-out objects, with 95% intervals. Δ is the {trained_row} minus a row, paired:",
        format_markdown_table(table),
    ]
    for metric, fraction in report["gap_closed"].items():
        lines.append(f"Training closed {fraction:.0%} of the gap in {metric} to the {report['teacher_row']}")
    return "\n".join([*lines, conclusion])
