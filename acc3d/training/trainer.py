"""Runs objectives through the training loop in a run directory, with resuming, logging, checkpoints and signals."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, field
from datetime import timedelta
from pathlib import Path

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from PIL import Image
from tqdm import tqdm

from acc3d.devices import choose_device, enable_tf32
from acc3d.errors import Acc3DError
from acc3d.models.adapter import has_fingerprint
from acc3d.models.training_objects import TRAINING_OBJECTS_FILE, TrainingObjects
from acc3d.objectives.base import Objective
from acc3d.objectives.optimizers import get_trainable_parameters
from acc3d.training import checkpoints
from acc3d.training.checkpoints import Checkpoint
from acc3d.training.config import RunConfig
from acc3d.training.data_fingerprint import require_same_data
from acc3d.training.loop import run_updates
from acc3d.training.signals import defer_stop_signals
from acc3d.training.trackers import MetricsLogger
from acc3d.training.workspace import lock_run_directory, save_config, write_run_file

logger = logging.getLogger(__name__)

PROCESS_GROUP_TIMEOUT = timedelta(hours=3)  # covers the wait while the main process renders, validates or exports
MAX_PROBE_ERROR_RATIO = 4  # a sharp sample has only twice the squared error of the mean that it is drawn around


@dataclass(frozen=True)
class BaseModelInfo:
    """The weights that a stage is initialized from."""

    name: str
    fingerprint: list[float]
    network: torch.nn.Module


@dataclass(frozen=True)
class StageValidation:
    """The scores of a stage's current weights on held-out examples."""

    compute_scores: Callable[[], dict[str, float]]
    metric: str  # the best checkpoint has its lowest value
    protocol: str  # changes whenever scores stop being comparable


@dataclass
class Trainer:
    config: RunConfig
    run_directory: Path
    accelerator: Accelerator
    device: torch.device
    max_steps: int | None
    completed_steps: dict[str, int] = field(default_factory=dict)  # by finished stage
    crop_size: int | None = None
    backbone_name: str | None = None
    prediction_type: str | None = None  # the student's, once an objective has changed it
    data_fingerprint: str | None = None
    training_objects: TrainingObjects | None = None
    metadata_files: dict[str, bytes] = field(default_factory=dict)  # by name; written with the settings
    has_saved_metadata: bool = False

    def run_stage(
        self,
        objective: Objective,
        create_contact_sheet: Callable[[], Image.Image],
        base_model: BaseModelInfo | None = None,
        validation: StageValidation | None = None,
    ) -> None:
        """Train `objective` to its last step, and copy its EMA weights into its network."""
        config, accelerator, is_main_process = self.config, self.accelerator, self.accelerator.is_main_process
        with accelerator.main_process_first():
            step = start_step = self._resume_stage(objective, base_model)
        end_step = self.get_end_step(objective)
        self.prediction_type = objective.prediction_type or self.prediction_type
        initial_error = objective.compute_probe_error() if start_step < end_step else 0.0
        with defer_stop_signals() as stop_request, ExitStack() as stack:
            metrics_logger = None
            if is_main_process:
                metrics_logger = MetricsLogger(self.run_directory, config, objective.name, start_step)
                stack.enter_context(closing(metrics_logger))
            progress_bar = stack.enter_context(
                tqdm(desc=objective.name, initial=start_step, total=end_step, disable=not is_main_process)
            )
            step_metrics = run_updates(
                objective, accelerator, range(start_step, end_step), config.seed, config.precision
            )
            for step, metrics in enumerate(step_metrics, start_step + 1):
                losses = {name: value for name, value in metrics.items() if not name.endswith("grad_norm")}
                progress_bar.set_postfix(losses, refresh=False)
                progress_bar.update()
                # All processes stop after the same update, whichever of them received the signal.
                local_signal = torch.tensor([stop_request.signal_number], device=self.device)
                stop_signal = int(accelerator.gather(local_signal).max())
                if metrics_logger:
                    metrics_logger.log_metrics(step, metrics)
                if should_save := stop_signal or step == end_step or step % config.checkpoint_every == 0:
                    _require_no_divergence(objective, step, initial_error)
                if metrics_logger:
                    if should_save:
                        self.save_metadata()
                        checkpoint = self.create_checkpoint(objective, step, base_model)
                        checkpoint.save(self.run_directory, objective.state_dict())
                    if stop_signal:
                        logger.info("Saved %s after %d updates. Run the same command to resume", objective.name, step)
                    elif step == end_step or step % config.validate_every == 0:
                        if validation:
                            metrics_logger.log_scores(step, self._validate(objective, step, base_model, validation))
                        metrics_logger.log_image(step, create_contact_sheet())
                if stop_signal:
                    stop_request.signal_number = stop_signal
                    break
            accelerator.wait_for_everyone()
        self.completed_steps[objective.name] = step
        with torch.no_grad():
            for name, weight in get_trainable_parameters(objective.network).items():
                weight.copy_(objective.ema_network.get_parameter(name))

    def get_end_step(self, objective: Objective) -> int:
        return min(objective.settings.steps, self.max_steps or objective.settings.steps)

    def _validate(
        self, objective: Objective, step: int, base_model: BaseModelInfo | None, validation: StageValidation
    ) -> dict[str, float]:
        """Return the scores after `step` updates, and keep the weights if they are the stage's best."""
        scores, checkpoint = validation.compute_scores(), self.create_checkpoint(objective, step, base_model)
        checkpoint.save_if_best(
            self.run_directory, objective.state_dict(), scores[validation.metric], validation.protocol
        )
        return scores

    def create_checkpoint(self, objective: Objective, step: int, base_model: BaseModelInfo | None) -> Checkpoint:
        return Checkpoint(
            stage=objective.name,
            step=step,
            after=self.completed_steps,
            base=base_model.name if base_model else "",
            base_fingerprint=base_model.fingerprint if base_model else [],
            config=asdict(self.config),
            crop_size=self.crop_size,
            sampler=objective.sampler if base_model else None,
            backbone_name=self.backbone_name,
            prediction_type=self.prediction_type,
            data_fingerprint=self.data_fingerprint,
            is_teacher=objective.trains_teacher,
        )

    def register_data(self, key: str, fingerprint: str, compute_fingerprint: Callable[[Path], str]) -> None:
        """Record the `fingerprint` of the data that the setting `key` names, and require that it is the run's data.

        Data may change at its original path. `compute_fingerprint` reads that path for a run of an earlier release.
        """
        self.data_fingerprint = fingerprint
        require_same_data(self.run_directory, self.config, key, fingerprint, compute_fingerprint)

    def save_metadata(self) -> None:
        """Write the settings and the training objects, once. Call it only after they have proved to work."""
        if self.has_saved_metadata or not self.accelerator.is_main_process:
            return
        save_config(self.run_directory, self.config)
        if self.training_objects:
            write_run_file(self.run_directory / TRAINING_OBJECTS_FILE, self.training_objects.serialize())
        for name, content in self.metadata_files.items():
            write_run_file(self.run_directory / name, content)
        self.has_saved_metadata = True

    def _resume_stage(self, objective: Objective, base_model: BaseModelInfo | None) -> int:
        """Load the stage's latest checkpoint and return its step, or 0 if an earlier stage has trained further."""
        paths = checkpoints.list_checkpoints(self.run_directory, objective.name)
        if not paths:
            return 0
        checkpoint = Checkpoint.read(paths[-1])
        if checkpoint.after != self.completed_steps:
            archive_directory = checkpoints.archive_checkpoints(self.run_directory, paths, "superseded")
            logger.warning(
                "An earlier stage trained further, so %s restarts. Its checkpoints are in %s",
                objective.name,
                archive_directory,
            )
            return 0
        if base_model and not has_fingerprint(base_model.network, checkpoint.base_fingerprint):
            raise Acc3DError(f"{base_model.name} has changed since {paths[-1]} was trained on it: choose another --out")
        objective.load_state_dict(checkpoints.read_state(paths[-1]))
        logger.info("Resuming %s after %d updates", objective.name, checkpoint.step)
        return checkpoint.step


def _require_no_divergence(objective: Objective, step: int, initial_error: float) -> None:
    """Raise before diverged weights can displace a checkpoint or an export, even where they are still finite."""
    error = objective.compute_probe_error()
    if not error <= MAX_PROBE_ERROR_RATIO * initial_error:
        raise Acc3DError(
            f"the {objective.name} stage diverged: its denoising error rose from {initial_error:.3g} to {error:.3g} by "
            f"update {step}, which was not saved. Earlier checkpoints and exports are unchanged: run again with a "
            f"lower {objective.name}.learning_rate"
        )


@contextmanager
def open_trainer(
    config: RunConfig, run_directory: Path, max_steps: int | None, device: str | None = None
) -> Iterator[Trainer]:
    """Lock `run_directory` and yield a trainer. The caller's CPU RNG state is restored on exit."""
    if max_steps is not None and max_steps < 1:
        raise Acc3DError(f"--max-steps must be 1 or more, not {max_steps}")
    selected_device = choose_device(device)
    is_distributed = int(os.environ.get("WORLD_SIZE", 1)) > 1
    accelerator = Accelerator(
        mixed_precision="no",  # its setting lasts for the process, so the loop autocasts
        cpu=is_distributed and selected_device.type == "cpu",  # which selects the collectives' backend
        kwargs_handlers=[InitProcessGroupKwargs(timeout=PROCESS_GROUP_TIMEOUT)],
    )
    if is_distributed:
        selected_device = accelerator.device
    with torch.random.fork_rng(devices=[]), enable_tf32(), ExitStack() as stack:
        if accelerator.is_main_process:
            stack.enter_context(lock_run_directory(run_directory, config))
        accelerator.wait_for_everyone()
        try:
            trainer = Trainer(config, run_directory, accelerator, selected_device, max_steps)
            yield trainer
            trainer.save_metadata()
        except (torch.OutOfMemoryError, MemoryError):
            raise Acc3DError(
                "out of memory: lower the stage's batch_size and raise its accumulate, or set "
                "gradient_checkpointing=true or precision=bf16. The run resumes from its last checkpoint"
            ) from None
