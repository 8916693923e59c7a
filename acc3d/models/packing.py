"""8-bit weight quantization, for models that must be small on disk."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

PACKED_FILE = "packed-1.safetensors"  # the name includes the format version
SCALES_KEY = "scales"


def save_packed_weights(weights: dict[str, Tensor], model_directory: Path) -> None:
    """Save each matrix as int8 in [-127, 127] with one scale per row, and all other tensors as float16."""
    tensors, scales = {name: weight.half() for name, weight in weights.items()}, []
    for name in sorted(name for name, weight in weights.items() if weight.ndim > 1):
        rows = weights[name].flatten(1).float()
        scales.append(rows.abs().amax(dim=1).clamp(min=1e-4).half())
        tensors[name] = (127 * rows / scales[-1][:, None]).round().to(torch.int8).view_as(weights[name])
    save_file(tensors | {SCALES_KEY: torch.cat(scales)}, model_directory / PACKED_FILE)


def load_packed_weights(model_directory: Path) -> dict[str, Tensor]:
    """Return the dequantized weights in float32."""
    tensors = load_file(model_directory / PACKED_FILE)
    scales = tensors.pop(SCALES_KEY).float() / 127
    matrix_names = sorted(name for name in tensors if tensors[name].ndim > 1)
    row_counts = [len(tensors[name]) for name in matrix_names]
    for name, scale in zip(matrix_names, scales.split(row_counts), strict=True):
        tensors[name] = (tensors[name].flatten(1) * scale[:, None]).view_as(tensors[name])
    return {name: tensor.float() for name, tensor in tensors.items()}
