"""Helpers for comparisons with the original programs' outputs."""

import csv
import json
from contextlib import contextmanager

import numpy as np
import torch
from safetensors.torch import load_file

from acc3d import Acc3DPipeline

PICKLE_NAMES = {"diffusion_pytorch_model": "diffusion_pytorch_model.bin", "model": "pytorch_model.bin"}


def assert_close(actual, expected, atol=1e-4):
    torch.testing.assert_close(actual, expected, atol=atol, rtol=0)


def assert_within_one_level(actual, expected):
    assert np.abs(np.asarray(actual).astype(int) - np.asarray(expected)).max() <= 1


def load_pipeline(model, **options):
    return Acc3DPipeline.from_pretrained(model, device="cpu", **options)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def read_tensor_shapes(path):
    with path.open() as file:
        return {row["name"]: tuple(map(int, row["shape"].split(","))) for row in csv.DictReader(file, delimiter="\t")}


def convert_to_pickles(model_directory):
    """Replace each safetensors file with the `.bin` file that older libraries wrote."""
    for path in list(model_directory.rglob("*.safetensors")):
        torch.save(load_file(path), path.with_name(PICKLE_NAMES[path.stem]))
        path.unlink()
    return model_directory


@contextmanager
def record_calls(network, module_names):
    """Yield the (inputs, output) of every call of each named submodule."""
    calls = {name: [] for name in module_names}
    hooks = [
        network.get_submodule(name).register_forward_hook(
            lambda _, inputs, output, name=name: calls[name].append((inputs, output))
        )
        for name in module_names
    ]
    try:
        yield calls
    finally:
        for hook in hooks:
            hook.remove()


def sample_with_seed(pipeline, image, seed, **options):
    """Return the pipeline's output, the timesteps, and the latents after each step."""
    timesteps, step_latents = [], []

    def record_step(_, __, timestep, tensors):
        timesteps.append(timestep)
        step_latents.append(tensors["latents"])

    generator = torch.Generator().manual_seed(seed)
    output = pipeline(image, generator=generator, callback_on_step_end=record_step, **options)
    return output, timesteps, torch.stack(step_latents)
