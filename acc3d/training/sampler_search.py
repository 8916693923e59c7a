"""The selection of timesteps on validation data, for a student and for the teacher that it is compared with."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from acc3d.diffusion.denoiser import Denoiser
from acc3d.diffusion.samplers import Sampler
from acc3d.diffusion.schedule import NoiseSchedule
from acc3d.objectives.base import Objective
from acc3d.training import validation
from acc3d.training.validation import Validator

FEW_STEP_COUNTS = (2, 6)  # of the teacher's rows, besides its own step count
MAX_FEW_STEPS = 8


def list_student_samplers(objective: Objective, second_timesteps: Sequence[int] | None = None) -> list[Sampler]:
    """Return the candidates. They do not depend on t*, so that runs differ by their training alone."""
    default_timesteps = [round(objective.first_timestep * fraction) for fraction in validation.SECOND_STEP_FRACTIONS]
    return _remove_duplicates(map(objective.create_sampler, second_timesteps or default_timesteps), objective.schedule)


def list_teacher_step_counts(teacher_sampler: Sampler, step_counts: Sequence[int] | None = None) -> list[int]:
    return sorted({*FEW_STEP_COUNTS, teacher_sampler.steps} if step_counts is None else set(step_counts))


def list_teacher_samplers(
    teacher_sampler: Sampler, step_count: int, schedule: NoiseSchedule, first_timestep: int
) -> list[Sampler]:
    """Return the teacher's own sampler at `step_count`, and deterministic ones at start * (k / step_count) ** power.

    A teacher's own spacing suits its own step count. At 2 steps it may start halfway, or end at timestep 0.
    """
    last_timestep, has_few_steps = schedule.last_timestep, step_count <= MAX_FEW_STEPS
    spacings: list[tuple[float, float]] = []  # (start, power)
    if first_timestep < last_timestep:  # the teacher's x0 is unreliable at the last timesteps
        spacings.append(((first_timestep + last_timestep) / 2, 2))
        if has_few_steps:
            spacings += [(first_timestep, 1), (first_timestep, 2), (first_timestep * 5 / 6, 2)]
    elif has_few_steps:
        spacings += [(last_timestep, power) for power in (0.5, 1, 2)]
    samplers = [replace(teacher_sampler, steps=step_count)]
    for start, power in spacings:
        timesteps = [max(0, round((start + 1) * (k / step_count) ** power) - 1) for k in range(step_count, 0, -1)]
        if len(set(timesteps)) == step_count:
            samplers.append(replace(teacher_sampler, steps=step_count, eta=0.0, timesteps=[timesteps]))
    return _remove_duplicates(samplers, schedule)


def _remove_duplicates(samplers: Iterable[Sampler], schedule: NoiseSchedule) -> list[Sampler]:
    unique_samplers: dict[object, Sampler] = {}
    for sampler in samplers:
        unique_samplers.setdefault((sampler.eta, *sampler.get_timesteps(schedule)), sampler)
    return list(unique_samplers.values())


def select_sampler(
    validator: Validator, denoiser: Denoiser, candidates: Sequence[Sampler]
) -> tuple[Sampler, list[dict[str, Any]]]:
    """Return the candidate with the lowest distance, and each one's timesteps and scores. A single one has none."""
    if len(candidates) == 1:
        return candidates[0], []
    records: list[dict[str, Any]] = [
        {"timesteps": sampler.get_timesteps(denoiser.schedule), "eta": sampler.eta}
        | validator.compute_metrics(denoiser, sampler)
        for sampler in candidates
    ]
    best_index = min(range(len(records)), key=lambda index: records[index][validator.selection_metric])
    return candidates[best_index], records
