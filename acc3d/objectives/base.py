"""The interface between a training objective and the training loop."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.amp import GradScaler

from acc3d.diffusion.denoiser import Condition, Latents
from acc3d.diffusion.losses import compute_squared_error
from acc3d.diffusion.parameterization import PARAMETERIZATIONS
from acc3d.diffusion.samplers import Sampler, create_student_sampler
from acc3d.diffusion.schedule import NoiseSchedule
from acc3d.objectives.config import StageConfig
from acc3d.objectives.context import Batch, ObjectiveContext
from acc3d.objectives.optimizers import build_optimizers, create_frozen_copy, get_trainable_parameters, update_ema
from acc3d.rng import SeededRng

INITIAL_LOSS_SCALE, LOSS_SCALE_GROWTH_INTERVAL = 2.0**14, 1000
# The checkpoint prefix of each entry of a `GradScaler`'s state. Checkpoints of earlier releases may lack them.
SCALER_KEYS = {"scale": "loss_scale", "_growth_tracker": "loss_scale_age"}
PROBE_INDICES = (0, -1)
PROBE_NOISE_LEVELS = (0.125, 0.5, 1.0)  # fractions of the first timestep

LossTerms = dict[str, tuple[float | Tensor, Tensor]]  # term name -> (scalar or per-example weight, per-example losses)
Losses = dict[str, LossTerms]  # by module name. A module that is absent from every micro-batch is not updated


@dataclass(frozen=True)
class TrainableModule:
    """A module with its own loss and optimizers."""

    module: nn.Module
    optimizers: list[torch.optim.Optimizer]
    update_interval: int  # the loop ignores the module's losses at other steps
    scaler: GradScaler  # used only in fp16


class Objective(ABC):
    """One training stage. A subclass needs `name` and `compute_losses`, and `settings_class` if it has settings.

    The module that is trained is called "network". In distributed training, every process must yield the same loss
    terms, so a random branch must come from `rng.choose_branch`.
    """

    name: ClassVar[str]  # of its settings section and its checkpoints. It also seeds its RNG
    settings_class: ClassVar[type[StageConfig]] = StageConfig
    shared_settings: ClassVar[tuple[str, ...]] = ()  # those that have an effect even if this stage does not run
    stage_order: ClassVar[int | None] = None  # stages must run in ascending order; None may run anywhere
    trains_teacher: ClassVar[bool] = False  # whether it trains all weights of the teacher, and not a student
    prediction_type: ClassVar[str | None] = None  # the student's, in `PARAMETERIZATIONS`; None leaves it unchanged

    def __init__(self, context: ObjectiveContext, settings: StageConfig) -> None:
        self.context, self.settings = context, settings
        self.student, self.teacher, self.examples = context.student, context.teacher, context.examples
        if self.prediction_type:
            self.student = replace(self.student, parameterization=PARAMETERIZATIONS[self.prediction_type])
        self.network, self.schedule = self.student.network, self.student.schedule
        self.trainable_modules: dict[str, TrainableModule] = {}
        self.register_module("network", self.network)
        self.position = torch.tensor(0)  # examples consumed, summed over all processes
        self.extra_state = {"position": self.position}  # checkpointed tensors that belong to no module
        self.ema_models: dict[str, tuple[nn.Module, float]] = {}
        # the stage's output; `network` itself if `settings.ema` is 0
        self.ema_network = self.register_ema_model("average", settings.ema)

    @classmethod
    def find_schedule_errors(cls, settings: Any, schedule: NoiseSchedule) -> Iterator[str]:
        """Yield a message for each of `settings` that does not fit `schedule`. It is called before any stage runs."""
        return iter(())

    def register_module(
        self,
        name: str,
        module: nn.Module,
        optimizers: list[torch.optim.Optimizer] | None = None,
        update_interval: int = 1,
    ) -> None:
        """Train and checkpoint `module`, with the losses under `name`. `optimizers` default to the stage's settings."""
        # A scaler moves to the device of its first loss. For "cuda", it would be disabled on a machine that has none.
        scaler = GradScaler("cpu", INITIAL_LOSS_SCALE, growth_interval=LOSS_SCALE_GROWTH_INTERVAL)
        optimizers = optimizers or build_optimizers(module, self.settings)
        self.trainable_modules[name] = TrainableModule(module, optimizers, update_interval, scaler)

    def is_update_step(self, module_name: str, step: int) -> bool:
        """Return whether the module is updated at `step`. If it is not, its losses need not be computed."""
        return step % self.trainable_modules[module_name].update_interval == 0

    def register_ema_model(self, name: str, decay: float) -> nn.Module:
        """Create an EMA copy of `self.network`, checkpointed under `name`. Return `self.network` if `decay` is 0."""
        if not decay:
            return self.network
        self.ema_models[name] = create_frozen_copy(self.network), decay
        return self.ema_models[name][0]

    @property
    def first_timestep(self) -> int:
        """The timestep at which the student starts from pure noise."""
        return self.context.first_timestep or self.schedule.last_timestep

    @property
    def max_second_timestep(self) -> int:
        return min(self.context.max_second_timestep, self.first_timestep)

    def create_sampler(self, second_timestep: int) -> Sampler:
        """Return the trained model's sampler. The run selects `second_timestep`, which an override may ignore."""
        if self.trains_teacher:
            return self.context.teacher_sampler
        return create_student_sampler(self.first_timestep, second_timestep, self.context.temperature)

    @property
    def sampler(self) -> Sampler:
        """The sampler that is stored in checkpoints, for exports of weights that the run did not validate."""
        return self.create_sampler(self.max_second_timestep // 2)

    @property
    def preview_sampler(self) -> Sampler:
        """The sampler of the stage's contact sheets."""
        return self.sampler

    @property
    def epoch_size(self) -> int:
        """The number of examples per epoch: the exclusive upper bound of the indices that `compute_losses` receives."""
        return len(self.examples)

    def load_batch(self, indices: Sequence[int], rng: SeededRng) -> Batch:
        return self.examples.get_batch(indices, [rng.generator] * len(indices))

    def predict_first_step(self, z: Latents, condition: Condition, rng: SeededRng) -> Latents:
        """Return the student's unclipped x0 for the unit noise `z`, as in the first step of its sampler."""
        x = self.schedule.scale_initial_noise(z, self.first_timestep)
        return self.student.predict_x0(x, self.first_timestep, condition, rng.create_noise_source(z)).x0

    @abstractmethod
    def compute_losses(self, indices: Sequence[int], step: int, rng: SeededRng) -> Iterator[Losses]:
        """Yield the losses in groups that share no activations.

        The loop backpropagates each group, which frees its activations, before it requests the next.
        """

    @torch.no_grad()
    def compute_probe_error(self) -> float:
        """Return the denoising MSE of `ema_network` on fixed examples and noise. Divergence multiplies it."""
        rng, denoiser, errors = SeededRng("probe"), self.student.replace_network(self.ema_network), []
        for index in PROBE_INDICES:
            x0, condition, _ = self.load_batch([index % len(self.examples)], rng)
            for t in self.schedule.get_grid_time(torch.tensor(PROBE_NOISE_LEVELS), self.first_timestep).tolist():
                x_t = self.schedule.add_noise(x0, rng.sample_noise_like(x0), t)
                estimate = denoiser.predict_x0(x_t, t, condition, rng.create_noise_source(x0))
                errors.append(compute_squared_error(estimate.x0, x0))
        return float(torch.cat(errors).mean())

    def update_ema_model(self, name: str, step: int) -> None:
        """Update the EMA model `name`. The decay is lower at early steps, so that the EMA changes in short runs."""
        ema_model, decay = self.ema_models[name]
        update_ema(ema_model, self.network, min(decay, (1 + step) / (10 + step)))

    def finish_update(self, step: int, metrics: dict[str, float]) -> None:
        """Update the EMA models. `metrics` holds the update's mean losses; entries added to it are logged too."""
        for name in self.ema_models:
            self.update_ema_model(name, step)

    def _collect_tensors(self) -> dict[str, Tensor]:
        tensors = dict(self.extra_state)
        for module_name, trainable_module in self.trainable_modules.items():
            module = trainable_module.module
            tensors |= {f"{module_name}/{name}": weight for name, weight in get_trainable_parameters(module).items()}
            tensors |= {f"buffer/{module_name}/{name}": buffer for name, buffer in module.named_buffers()}
        parameter_names = get_trainable_parameters(self.network).keys()
        for ema_name, (ema_model, _) in self.ema_models.items():
            prefix = "average" if ema_model is self.ema_network else ema_name
            tensors |= {f"{prefix}/{name}": ema_model.get_parameter(name) for name in parameter_names}
        return tensors

    def _collect_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {
            f"optimizer/{module_name}/{type(optimizer).__name__}": optimizer
            for module_name, trainable_module in self.trainable_modules.items()
            for optimizer in trainable_module.optimizers
        }

    def state_dict(self) -> dict[str, Tensor]:
        """Return all tensors that training modifies, by name."""
        state = self._collect_tensors()
        for module_name, trainable_module in self.trainable_modules.items():
            scaler_state = trainable_module.scaler.state_dict()
            state |= {f"{prefix}/{module_name}": torch.tensor(scaler_state[key]) for key, prefix in SCALER_KEYS.items()}
        for prefix, optimizer in self._collect_optimizers().items():
            for index, moments in optimizer.state_dict()["state"].items():
                state |= {f"{prefix}/{index}/{name}": value for name, value in moments.items()}
        return state

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self._collect_tensors().items():
            tensor.copy_(state[name])
        for module_name, trainable_module in self.trainable_modules.items():
            names = {key: f"{prefix}/{module_name}" for key, prefix in SCALER_KEYS.items()}
            stored_values = {key: state[name].item() for key, name in names.items() if name in state}
            trainable_module.scaler.load_state_dict(trainable_module.scaler.state_dict() | stored_values)
        for prefix, optimizer in self._collect_optimizers().items():
            moments: dict[int, dict[str, Any]] = {}
            for key in filter(lambda key: key.startswith(f"{prefix}/"), state):
                index, name = key.split("/")[-2:]
                moments.setdefault(int(index), {})[name] = state[key]
            optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
