"""The profiled pipelines: the authors' baseline and acc3d's, with the same checkpoint, input and noise."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from acc3d.backbones.base import Backbone
from acc3d.bench.architectures import Architecture
from acc3d.bench.flops import count_tflop
from acc3d.bench.networks import Checkpoint, get_lora_weights
from acc3d.bench.profiler import StageProfiler
from acc3d.bundle import INDEX_FILE
from acc3d.diffusion.denoiser import Condition, Denoiser, Latents
from acc3d.diffusion.noise import NoiseSource, create_noise_source
from acc3d.diffusion.samplers import Sampler
from acc3d.images import composite_on_white
from acc3d.models.adapter import read_adapter
from acc3d.models.checkpoint_loading import read_json
from acc3d.models.component_loader import MODEL_COMPONENTS, ComponentLoader
from acc3d.models.cpu_runtime import BUFFER_POOL
from acc3d.models.latents import encode_images, to_normalized_tensor, to_uint8_array
from acc3d.training.networks import make_student

PARTIAL_ENCODE_COUNT, PARTIAL_DECODE_COUNT = 3, 2  # images that a CPU's baseline processes, of its identical passes


class Workload(NamedTuple):
    """What both pipelines compute."""

    model_input: Image.Image  # preprocessed RGBA
    sampler: Sampler
    image_latents: Latents  # decoded in place of the sampled latents, because random weights sample only noise


class PipelineResults(NamedTuple):
    latents: Tensor  # the sampler's output
    images: list[Image.Image]  # decoded from `Workload.image_latents`


def create_workload(pipeline: Any, cutout: Image.Image, step_count: int) -> Workload:
    """Return the model's default input and sampler, at `step_count` steps. Each view to decode shows the input."""
    backbone = pipeline.backbone
    model_input = backbone.preprocess_image(cutout, pipeline.choose_crop_size())
    view = composite_on_white(np.asarray(model_input.resize((backbone.image_size, backbone.image_size))))
    view_latents = encode_images(backbone.vae, to_normalized_tensor(view[None, None]))
    repeat_counts = [total // part for total, part in zip(backbone.latent_shape, view_latents.shape[1:], strict=True)]
    return Workload(model_input, pipeline.choose_sampler(step_count), view_latents.repeat(1, *repeat_counts))


def _create_noise(device: torch.device) -> NoiseSource:
    return create_noise_source([torch.Generator().manual_seed(0)], device)


def _profile_sampling(denoiser: Denoiser, condition: Condition, workload: Workload, profiler: StageProfiler) -> Tensor:
    def sample_latents() -> Latents:
        noise = _create_noise(profiler.device)
        return denoiser.sample(noise(*workload.image_latents.shape[1:]), condition, workload.sampler, noise).x0

    def count_sampling_tflop() -> float:
        one_step, noise = replace(workload.sampler, steps=1), _create_noise(profiler.device)
        step_tflop = count_tflop(lambda: denoiser.sample(workload.image_latents, condition, one_step, noise))
        return workload.sampler.steps * step_tflop

    return profiler("sample", sample_latents, count_stage_tflop=count_sampling_tflop)


def _create_decoding_counter(backbone: Backbone, latents: Latents) -> Callable[[], float]:
    return lambda: latents.shape[1] * count_tflop(lambda: backbone.decode_latents(latents[:, :1]))


@BUFFER_POOL.activate()
def run_optimized_pipeline(pipeline: Any, workload: Workload, profiler: StageProfiler) -> PipelineResults:
    """Profile the three stages of the pipeline's `__call__`, each in full: encode, sample and decode."""
    is_guided = workload.sampler.guidance != 1
    condition = profiler(
        "encode", lambda: pipeline.encode_condition([workload.model_input], _create_noise(profiler.device), is_guided)
    )
    sampled_latents = _profile_sampling(pipeline.denoiser, condition, workload, profiler)
    images = profiler(
        "decode",
        lambda: pipeline.postprocess_latents(workload.image_latents),
        count_stage_tflop=_create_decoding_counter(pipeline.backbone, workload.image_latents),
    )
    return PipelineResults(sampled_latents, images)


def load_baseline(
    architecture: Architecture, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype
) -> Backbone:
    """Return stock modules in the default memory layout, with all weights in memory and the adapter unmerged."""
    backbone_class, directory = architecture.backbone_class, checkpoint.model_directory
    model_index, classes = read_json(directory / INDEX_FILE), backbone_class.component_classes
    loader = ComponentLoader(directory, model_index, device, dtype, classes, backbone_class.scheduler_choices)
    components = loader.load_indexed_components()
    for name in MODEL_COMPONENTS:
        components[name].to(device)
    if architecture.lora and checkpoint.adapter_directory:
        components["unet"] = make_student(components["unet"], architecture.lora).requires_grad_(False)
        stored_weights = read_adapter(checkpoint.adapter_directory).tensors
        for name, weight in get_lora_weights(components["unet"]).items():
            weight.copy_(stored_weights[name])
    return backbone_class(**components)


def run_baseline(
    architecture: Architecture, backbone: Backbone, workload: Workload, profiler: StageProfiler, is_full_run: bool
) -> PipelineResults:
    """Profile the authors' pipeline. Unless `is_full_run`, repeated encoder and decoder passes are extrapolated."""
    copy_count, map_count = architecture.input_copy_count, workload.image_latents.shape[1]
    encode_count = copy_count if is_full_run else min(copy_count, PARTIAL_ENCODE_COUNT)
    decode_count = map_count if is_full_run else min(map_count, PARTIAL_DECODE_COUNT)

    inputs = [np.asarray(workload.model_input)] * encode_count
    encoded_inputs = profiler("encode", lambda: backbone.encode_inputs(inputs), copy_count / encode_count)
    if architecture.encodes_blank_image:
        blank_image = torch.zeros(1, 3, backbone.input_size, backbone.input_size)
        profiler("encode", lambda: encode_images(backbone.vae, blank_image))
    first_input = {name: value[:1] for name, value in encoded_inputs.items()}
    condition = backbone.encode_condition(first_input, _create_noise(profiler.device), workload.sampler.guidance != 1)
    sampled_latents = _profile_sampling(backbone.create_denoiser(), condition, workload, profiler)

    def decode_images() -> list[Image.Image]:
        images = backbone.decode_latents(workload.image_latents[:, :decode_count])[0]
        return [Image.fromarray(values) for values in to_uint8_array(images)]

    count_stage_tflop = _create_decoding_counter(backbone, workload.image_latents)
    return PipelineResults(
        sampled_latents, profiler("decode", decode_images, map_count / decode_count, count_stage_tflop)
    )
