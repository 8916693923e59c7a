"""Stage 1: regress the student's one step onto the teacher's few-step sample from the same noise."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal

from acc3d.diffusion.denoiser import map_condition
from acc3d.diffusion.losses import compute_l1_distance
from acc3d.diffusion.noise import create_noise_source
from acc3d.diffusion.samplers import Sampler
from acc3d.objectives.base import Losses, Objective
from acc3d.objectives.cache import Tensors, compute_weights_digest
from acc3d.objectives.config import DistillationConfig
from acc3d.objectives.context import ObjectiveContext
from acc3d.rng import SeededRng, create_seeded_generator, get_example_index
from acc3d.settings.schema import POSITIVE, Requires

IF_TEACHER_TARGET = Requires(lambda config: config.warmup.target == "teacher", "warmup.target=teacher")


@dataclass(kw_only=True)
class WarmupConfig(DistillationConfig):
    steps: int = 6000
    target: Literal["teacher", "truth"] = "teacher"  # "truth" is an ablation: ground truth views, whatever the noise
    teacher_steps: Annotated[int, POSITIVE, IF_TEACHER_TARGET] = 6
    # number of distinct (noise, teacher sample) pairs; they are cached for later epochs and other runs
    pairs: Annotated[int, POSITIVE] = 12000


class WarmupObjective(Objective):
    name = "warmup"
    settings_class = WarmupConfig
    stage_order = 1
    settings: WarmupConfig

    def __init__(self, context: ObjectiveContext, settings: WarmupConfig) -> None:
        super().__init__(context, settings)
        if (cache := context.teacher_cache or context.cache) is None:
            raise ValueError("the warmup objective needs context.teacher_cache or context.cache")
        self.cache, step_count = cache, settings.teacher_steps
        self.teacher_sampler = replace(context.teacher_sampler, steps=step_count, eta=0.0)  # a function of z alone
        if self.first_timestep < self.schedule.last_timestep:
            # The teacher starts where the student does, with the quadratic spacing of Song et al. 2021.
            timesteps = [round(self.first_timestep * (k / step_count) ** 2) for k in range(step_count, 0, -1)]
            self.teacher_sampler = replace(self.teacher_sampler, timesteps=[timesteps])
        self.teacher_key = compute_weights_digest(self.teacher.network), self.teacher_sampler

    @property
    def preview_sampler(self) -> Sampler:
        return replace(self.sampler, steps=1)

    @property
    def epoch_size(self) -> int:
        return self.settings.pairs

    def compute_losses(self, indices: Sequence[int], step: int, rng: SeededRng) -> Iterator[Losses]:
        # A pair's index determines its example and all of its noise, so only the teacher's sample is cached.
        example_indices = [get_example_index(pair_index, len(self.examples), "pair") for pair_index in indices]
        generators = [create_seeded_generator("pair", pair_index) for pair_index in indices]
        x0, condition, _ = self.examples.get_batch(example_indices, generators)
        z = create_noise_source(generators, x0.device)(*x0.shape[1:])

        def sample_teacher(batch_indices: list[int]) -> Tensors:
            selected_condition = map_condition(lambda tensor: tensor[batch_indices], condition)
            noise = create_noise_source([generators[index] for index in batch_indices], z.device)
            return {"x0": self.teacher.sample(z[batch_indices], selected_condition, self.teacher_sampler, noise).x0}

        cache_keys = [
            (self.teacher_key, pair_index, self.examples.get_cache_key(index))
            for pair_index, index in zip(indices, example_indices, strict=True)
        ]
        if self.settings.target == "truth":
            x0_target = x0
        else:
            x0_target = self.cache.get_or_compute(cache_keys, sample_teacher)["x0"]
        x0_one_step = self.predict_first_step(z, condition, rng)
        yield {"network": {"regression": (1.0, compute_l1_distance(x0_one_step, x0_target))}}
