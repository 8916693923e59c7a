"""Resource usage of one edge stage iteration on one object, using the real stage and training loop."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
from accelerate import Accelerator, init_empty_weights

from acc3d.backbones.era3d import Era3DBackbone
from acc3d.bench.architectures import ERA3D, Architecture, create_era3d_conditioner
from acc3d.bench.flops import FlopCounter, ReadableMetaMode
from acc3d.bench.networks import create_scheduler, init_random_weights
from acc3d.bench.profiler import ResourceUsage, track_peak_memory
from acc3d.cameras import IMAGES_PER_OBJECT
from acc3d.devices import enable_tf32
from acc3d.diffusion.noise import create_noise_source
from acc3d.objectives.context import Batch, ObjectiveContext
from acc3d.objectives.edge import EdgeConfig, EdgeObjective
from acc3d.sampling import read_synchronized_clock
from acc3d.training.config import TrainConfig
from acc3d.training.loop import run_updates
from acc3d.training.networks import make_student
from acc3d.training.settings import load_config


class RandomLatents:
    """A stub for training examples whose latents are cached."""

    def __init__(self, unet: Any, latent_size: int) -> None:
        self.shape, self.device = (unet.config.out_channels, latent_size, latent_size), unet.device
        self.conditioner = create_era3d_conditioner(unet).to(unet.device)

    def __len__(self) -> int:
        return 1

    def get_cache_key(self, index: int) -> object:
        return index

    def get_batch(self, indices: Sequence[int], generators: Sequence[torch.Generator]) -> Batch:
        noise = create_noise_source(generators, self.device)
        condition = self.conditioner(noise, noise(*self.shape), noise(self.conditioner.config.embedding_dim))
        return Batch(noise(IMAGES_PER_OBJECT, *self.shape), condition, noise(2))


def load_single_object_config(preset: str) -> TrainConfig:
    """Load `preset` (a name or a YAML file) with one object per optimizer step."""
    return load_config(preset, ["data.root=unused", "edge.batch_size?=1", "edge.accumulate?=1"])


def build_edge_stage(unet: Any, config: TrainConfig, latent_size: int) -> EdgeObjective:
    """Build the stage as a training run does, for latents of `latent_size` x `latent_size`."""
    if config.gradient_checkpointing:
        unet.enable_gradient_checkpointing()
    teacher = Era3DBackbone(unet, create_scheduler(ERA3D)).create_denoiser()
    student = teacher.replace_network(make_student(unet, config.lora))
    return EdgeObjective(
        ObjectiveContext(student=student, teacher=teacher, examples=RandomLatents(unet, latent_size)), config.edge
    )


def compute_iteration_frequencies(edge_config: EdgeConfig) -> dict[tuple[int, float], float]:
    """Return the fraction of iterations that run the same passes as each key (step, `judge_second_step` as 0 or 1)."""
    intervals = [value for name, value in asdict(edge_config).items() if name.endswith("_every")]
    period = math.lcm(*intervals)
    first_steps: dict[tuple[bool, ...], int] = {}
    frequencies: dict[tuple[int, float], float] = defaultdict(float)
    for step in range(period):
        representative_step = first_steps.setdefault(tuple(step % interval == 0 for interval in intervals), step)
        for second_step_probability, probability in (
            (0.0, 1 - edge_config.judge_second_step),
            (1.0, edge_config.judge_second_step),
        ):
            frequencies[representative_step, second_step_probability] += probability / period
    return {iteration_type: frequency for iteration_type, frequency in frequencies.items() if frequency}


def count_iteration_tflop(architecture: Architecture, config: TrainConfig) -> float:
    """Return the mean TFLOP of the forward and backward passes, over the schedule of `config`."""
    unet, accelerator = architecture.build_meta_unet().requires_grad_(False), Accelerator(mixed_precision="no")
    meta_mode = ReadableMetaMode()
    with init_empty_weights(), meta_mode:
        stage = build_edge_stage(unet, config, unet.config.sample_size)
    for trainable_module in stage.trainable_modules.values():
        trainable_module.optimizers.clear()  # fused optimizers do not support the meta device
    mean_tflop = 0.0
    for (step, second_step_probability), frequency in compute_iteration_frequencies(config.edge).items():
        stage.settings = replace(config.edge, judge_second_step=second_step_probability)
        with meta_mode, FlopCounter() as counter:
            next(run_updates(stage, accelerator, range(step, step + 1), config.seed))
        mean_tflop += frequency * counter.tflop
    return mean_tflop


def run_iteration(
    architecture: Architecture, config: TrainConfig, image_size: int, device: torch.device
) -> dict[str, Any]:
    """Return the duration and peak memory of the most expensive iteration: all loss terms and both discriminators.

    A GPU runs it twice and reports the second run, which is warmed up and starts with the optimizer state allocated. A
    CPU runs it once, in float32.
    """
    accelerator = Accelerator(mixed_precision="no")
    unet = init_random_weights(architecture.build_meta_unet(), device, torch.float32)
    stage = build_edge_stage(unet, config, image_size // architecture.pixels_per_latent)
    precision, usage = "fp32" if device.type == "cpu" else config.precision, ResourceUsage()
    for _ in range(1 if device.type == "cpu" else 2):
        with enable_tf32(), track_peak_memory(device, usage):
            start_time = read_synchronized_clock(device)
            losses = next(run_updates(stage, accelerator, range(1), config.seed, precision))
            usage.seconds = read_synchronized_clock(device) - start_time
    return {
        "size": image_size,
        "precision": precision,
        "seconds": usage.seconds,
        "peak_gb": usage.peak_gb,
        "losses": losses,
    }
