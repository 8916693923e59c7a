"""The contract of an objective. Each check takes its class, a small teacher's pipeline, and optionally its settings."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from accelerate import Accelerator
from safetensors.torch import load, save

from acc3d.objectives.base import Objective
from acc3d.objectives.cache import TensorCache
from acc3d.objectives.config import StageConfig
from acc3d.objectives.context import ObjectiveContext
from acc3d.pipeline import Acc3DPipeline
from acc3d.rng import SeededRng
from acc3d.testing.random_data import RandomExamples
from acc3d.training.config import LoraConfig
from acc3d.training.loop import run_updates
from acc3d.training.networks import make_student

STEP_COUNT, BRANCH_TRIAL_COUNT = 3, 6


@contextmanager
def _open_objective_factory(
    objective_class: type[Objective], pipeline: Acc3DPipeline, settings: StageConfig | None
) -> Iterator[Callable[[int], Objective]]:
    """Yield a function from a seed to a new objective. It trains a copy, so `pipeline` is unchanged."""
    settings = replace(settings or objective_class.settings_class(), steps=STEP_COUNT, batch_size=1, accumulate=1)
    backbone = pipeline.backbone
    examples = RandomExamples(backbone)

    def create_objective(seed: int) -> Objective:
        torch.manual_seed(seed)
        teacher = backbone.create_denoiser(copy.deepcopy(backbone.unet).requires_grad_(False))
        student = teacher.replace_network(make_student(teacher.network, LoraConfig()))
        context = ObjectiveContext(
            student=student,
            teacher=student if objective_class.trains_teacher else teacher,
            examples=examples,
            teacher_sampler=pipeline.choose_sampler(),
            cache=TensorCache(Path(cache_directory), examples.device),
            first_timestep=backbone.first_timestep,
        )
        return objective_class(context, settings)

    with TemporaryDirectory() as cache_directory, torch.random.fork_rng(devices=[]):
        yield create_objective


def _run_steps(objective: Objective, steps: range) -> list[dict[str, float]]:
    return list(run_updates(objective, Accelerator(mixed_precision="no"), steps, seed=0))


def check_losses(
    objective_class: type[Objective], pipeline: Acc3DPipeline, settings: StageConfig | None = None
) -> None:
    """Each loss has one finite value per object. An update changes the student, and not the teacher."""
    with _open_objective_factory(objective_class, pipeline, settings) as create_objective:
        objective = create_objective(0)
        for losses in objective.compute_losses([0, 1 % objective.epoch_size], 0, SeededRng(0)):
            for module_name, terms in losses.items():
                assert module_name in objective.trainable_modules, f"{module_name!r} is not a registered module"
                for term, (_, values) in terms.items():
                    assert values.shape == (2,), f"{term} must have one value per object, not the shape {values.shape}"
                    assert values.isfinite().all(), f"{term} is not finite"
        (metrics,) = _run_steps(objective, range(1))
        assert metrics.get("network_grad_norm", 0) > 0, "the student received no gradient"
        if not objective_class.trains_teacher:
            torch.testing.assert_close(
                objective.teacher.network.state_dict(), pipeline.unet.state_dict(), atol=0, rtol=0
            )
        objective.sampler.get_timesteps(objective.schedule)  # raises if they are outside the schedule


def check_same_terms_on_every_rank(
    objective_class: type[Objective], pipeline: Acc3DPipeline, settings: StageConfig | None = None
) -> None:
    """Processes that share only the step and `rng.choose_branch` yield the same loss terms, in the same order."""
    with _open_objective_factory(objective_class, pipeline, settings) as create_objective:
        objective = create_objective(0)

        def list_terms(step: int, rank: int) -> list[tuple[str, str]]:
            rng = SeededRng(rank, shared_key=(rank // 2,))
            loss_groups = objective.compute_losses([rank % objective.epoch_size], step, rng)
            return [(name, term) for losses in loss_groups for name, terms in losses.items() for term in terms]

        for trial in range(BRANCH_TRIAL_COUNT):
            first_terms, second_terms = (list_terms(trial % STEP_COUNT, rank) for rank in (2 * trial, 2 * trial + 1))
            assert first_terms == second_terms, f"ranks yield {first_terms} and {second_terms}: use rng.choose_branch"


def check_exact_resume(
    objective_class: type[Objective], pipeline: Acc3DPipeline, settings: StageConfig | None = None
) -> None:
    """A stage that resumes from `state_dict` ends bit for bit as an uninterrupted one. It needs a CPU pipeline."""
    with _open_objective_factory(objective_class, pipeline, settings) as create_objective:
        uninterrupted = create_objective(0)
        _run_steps(uninterrupted, range(1))
        checkpoint = save({name: value.detach().contiguous() for name, value in uninterrupted.state_dict().items()})
        _run_steps(uninterrupted, range(1, STEP_COUNT))
        resumed = create_objective(1)
        resumed.load_state_dict(load(checkpoint))
        _run_steps(resumed, range(1, STEP_COUNT))
    expected_state = uninterrupted.state_dict()
    for name, value in resumed.state_dict().items():
        assert torch.equal(value, expected_state[name]), (
            f"{name} differs after resuming: sample all noise from `rng`, and keep other state in `extra_state`"
        )


OBJECTIVE_CHECKS = (check_losses, check_same_terms_on_every_rank, check_exact_resume)


def check_objective(
    objective_class: type[Objective], pipeline: Acc3DPipeline, settings: StageConfig | None = None
) -> None:
    """Run all `OBJECTIVE_CHECKS`."""
    for check in OBJECTIVE_CHECKS:
        check(objective_class, pipeline, settings)
