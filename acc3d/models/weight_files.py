"""Reading a component's tensors from safetensors files or, without running any code, from `.bin` files."""

import math
import pickle
import struct
import warnings
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

import torch
from safetensors import safe_open
from torch import Tensor

from acc3d.errors import Acc3DError
from acc3d.failures import is_out_of_memory
from acc3d.models.model_registry import PICKLE_SUFFIX, find_weight_files

TRAINER_KEY_PREFIX = "unet.unet."  # of the tensors in checkpoints of a training module that wraps the UNet
# What `torch.load` raises for a forbidden global, and for arbitrary bytes.
UNPICKLING_ERRORS = (
    *(pickle.UnpicklingError, EOFError, RuntimeError, OSError, LookupError),
    *(ValueError, TypeError, AttributeError, AssertionError, struct.error),
)


def require_weight_files(component_directory: Path) -> list[Path]:
    if not (paths := find_weight_files(component_directory)):
        raise Acc3DError(
            f"{component_directory} has no weights: expected diffusion_pytorch_model.safetensors or "
            "model.safetensors, or else diffusion_pytorch_model.bin or pytorch_model.bin"
        )
    return paths


def read_pickled_weights(path: Path) -> dict[str, Tensor]:
    """Return the flat state dict in the pickle at `path`, memory-mapped where its format allows."""
    message = f"cannot load {path}: it is corrupt, or holds something other than named tensors. Nothing in it was run"
    try:
        with warnings.catch_warnings(action="ignore"):  # about the pickle protocol
            weights = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except UNPICKLING_ERRORS as error:
        if is_out_of_memory(error) or isinstance(error, PermissionError):
            raise
        raise Acc3DError(message) from None  # torch's own message suggests weights_only=False
    if not isinstance(weights, dict) or not all(map(_is_named_tensor, weights, weights.values())):
        raise Acc3DError(message)
    return weights


def _is_named_tensor(name: object, value: object) -> bool:
    return isinstance(name, str) and isinstance(value, Tensor) and value.layout == torch.strided and not value.is_meta


def open_weights(
    component_directory: Path, backend: Literal["mmap", "pread"] = "mmap"
) -> dict[str, Callable[[], Tensor]]:
    """Return, by name, a function that reads each stored tensor of a component. It is empty if there are no weights.

    The files stay open while the functions exist. With "pread", a tensor takes no memory once it is freed.
    """
    readers: dict[str, Callable[[], Tensor]] = {}
    for path in find_weight_files(component_directory):
        if path.suffix == PICKLE_SUFFIX:
            readers |= {name: tensor.detach for name, tensor in read_pickled_weights(path).items()}
        else:
            file = safe_open(path, "pt") if backend == "mmap" else safe_open(path, "pt", backend=backend)
            readers |= {name: partial(file.get_tensor, name) for name in file.keys()}  # noqa: SIM118
    return readers


def count_stored_parameters(component_directory: Path) -> int:
    """Return the number of values in a component's weight files. Of safetensors, only the header is read."""
    parameter_count = 0
    for path in find_weight_files(component_directory):
        if path.suffix == PICKLE_SUFFIX:
            parameter_count += sum(tensor.numel() for tensor in read_pickled_weights(path).values())
            continue
        with safe_open(path, "pt") as file:
            parameter_count += sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
    return parameter_count


def read_weights(component_directory: Path) -> dict[str, Tensor]:
    require_weight_files(component_directory)
    return {name: read_tensor() for name, read_tensor in open_weights(component_directory).items()}
