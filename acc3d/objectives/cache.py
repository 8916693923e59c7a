"""The disk cache of latents and of an objective's own dataset."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from acc3d.files import write_atomically

Tensors = dict[str, Tensor]


class TensorCache:
    """Half-precision tensors, keyed by a hash of all inputs of their computation."""

    def __init__(self, directory: Path, device: torch.device) -> None:
        self.directory, self.device = directory, device

    def get_or_compute(self, keys: Sequence[object], compute: Callable[[list[int]], Tensors]) -> Tensors:
        """Return the stacked entries of `keys`. `compute` returns the missing ones, stacked, from their indices."""
        digests = [hashlib.sha256(repr(key).encode()).hexdigest()[:32] for key in keys]
        paths = [self.directory / name[:2] / f"{name}.safetensors" for name in digests]
        entries = [self._read_entry(path) for path in paths]
        if missing_indices := [index for index, entry in enumerate(entries) if not entry]:
            with torch.no_grad():
                computed = compute(missing_indices)
            for row, index in enumerate(missing_indices):
                entries[index] = {name: value[row].half().cpu().contiguous() for name, value in computed.items()}
                with write_atomically(paths[index]) as staging_path:
                    staging_path.write_bytes(save(entries[index]))
        return {name: torch.stack([entry[name].float() for entry in entries]).to(self.device) for name in entries[0]}

    @staticmethod
    def _read_entry(path: Path) -> Tensors:
        try:
            return load_file(path)
        except (FileNotFoundError, SafetensorError):
            return {}


def compute_weights_digest(*modules: torch.nn.Module | None) -> str:
    """Return a hash of the first 64 elements of every parameter of `modules`."""
    weights = (weight for module in modules if module is not None for weight in module.parameters())
    samples = (weight.detach().flatten()[:64].float().cpu().numpy().tobytes() for weight in weights)
    return hashlib.sha256(b"".join(samples)).hexdigest()
