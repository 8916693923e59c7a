"""The settings that every objective has."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from acc3d.settings.schema import EMA_DECAY, FRACTION, POSITIVE, RESUMABLE, Requires

IF_STUDENT = Requires(lambda config: config.trains_student, "stages includes one that trains a student, such as edge")


@dataclass(kw_only=True)
class StageConfig:
    steps: Annotated[int, POSITIVE, RESUMABLE] = 1000  # optimizer updates
    batch_size: Annotated[int, POSITIVE, RESUMABLE] = 2  # objects per micro-batch, on each process
    accumulate: Annotated[int, POSITIVE, RESUMABLE] = 1  # gradient accumulation steps
    optimizer: Literal["adamw", "radam", "muon"] = "muon"
    learning_rate: Annotated[float, POSITIVE, RESUMABLE] = 3e-4
    ramp_steps: int = 10  # steps of linear learning rate warmup from zero
    # final fraction of the steps, over which the learning rate decays to zero
    decay_share: Annotated[float, FRACTION, RESUMABLE] = 0.5
    weight_decay: float = 1e-3
    max_grad_norm: Annotated[float, RESUMABLE] = 1.0  # 0 disables gradient clipping
    # EMA decay of the stage's output weights; 0 outputs the last weights
    ema: Annotated[float, EMA_DECAY] = 0.0

    def find_errors(self) -> Iterator[str]:
        """Yield a message for each invalid combination of settings. Ranges are declared on the fields."""
        return iter(())


@dataclass(kw_only=True)
class DistillationConfig(StageConfig):
    """The optimizer of the Acc3D paper. `Backbone.training_defaults` replaces the values that depend on the teacher."""

    batch_size: int = 1
    accumulate: int = 8
    optimizer: Literal["adamw", "radam", "muon"] = "adamw"
    learning_rate: float = 5e-6
    decay_share: float = 0.0
