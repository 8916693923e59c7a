"""What a run passes to an objective."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from acc3d.diffusion.denoiser import Condition, Denoiser, Latents
from acc3d.diffusion.samplers import Sampler
from acc3d.objectives.cache import TensorCache


class Batch(NamedTuple):
    x0: Latents
    condition: Condition
    pose: Tensor  # (object, 2); NaN where the data has no pose


class Examples(Protocol):
    """The dataset interface that an objective requires."""

    def __len__(self) -> int: ...

    def get_batch(self, indices: Sequence[int], generators: Sequence[torch.Generator]) -> Batch: ...

    def get_cache_key(self, index: int) -> object:
        """Return a value that changes whenever the example at `index` changes."""


@dataclass(frozen=True, kw_only=True)
class ObjectiveContext:
    student: Denoiser  # the network to train, as the previous stage left it
    teacher: Denoiser  # frozen; it is `student` itself in a stage that trains the teacher
    examples: Examples
    teacher_sampler: Sampler = field(default_factory=Sampler)
    cache: TensorCache | None = None  # for an objective's own dataset; `acc3d train` always has one
    # shared by all runs with this teacher and precision, so a key must name every other input of its entry
    teacher_cache: TensorCache | None = None
    first_timestep: int | None = None  # at which the student starts from pure noise; None is the last timestep
    max_second_timestep: int = 400  # t*
    temperature: float = 1.0  # of the student's sampler
