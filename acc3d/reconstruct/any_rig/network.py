"""The shape network: a sparse 3D U-Net that maps voxel features to signed distances. It runs in NumPy.

Convolutions are evaluated only at the voxels in a mask (Graham et al., 2018), as a gather and a matrix product.
`evaluate_network` also accepts torch tensors, which is how `pipelines/shape_network/train.py` trains it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from acc3d.meshes import Floats, Indices
from acc3d.reconstruct.arrays import Mask

WEIGHTS_PATH = Path(__file__).parents[2] / "weights" / "shape-network.safetensors"
CUBE_STENCIL = np.argwhere(np.ones((3, 3, 3))) - 1
CROSS_STENCIL = CUBE_STENCIL[np.abs(CUBE_STENCIL).sum(axis=1) <= 1]
CHILD_OFFSETS = np.argwhere(np.ones((2, 2, 2)))
# For each level, from fine to coarse: its stencil, and its residual blocks in the encoder and in the decoder.
LEVEL_LAYOUTS = ((CROSS_STENCIL, 1, 2), (CROSS_STENCIL, 3, 3), (CUBE_STENCIL, 2, 2), (CUBE_STENCIL, 2, 0))


@dataclass(frozen=True)
class Level:
    """The connectivity of the N voxels at one resolution. An index past the last row selects zeros."""

    neighbors: Indices  # (N, K), at the offsets of the level's stencil
    children: Indices  # (M, 8), of each voxel of the next coarser level
    child_slots: Indices  # (N, 1), each voxel's index in the flattened `children`


def build_levels(mask: Mask) -> list[Level]:
    """Return the connectivity of the voxels in `mask` (y, z, x), in C order, and of its three coarser versions."""
    levels = []
    for stencil, _, _ in LEVEL_LAYOUTS:
        padded = np.pad(mask, [(2, 2 + length % 2) for length in mask.shape])
        cells = np.flatnonzero(padded)
        index_field = np.full(padded.size, len(cells), np.intp)
        index_field[cells] = np.arange(len(cells))
        strides = np.array([padded[0].size, padded.shape[2], 1])
        coarse_mask = np.any([padded[y::2, z::2, x::2] for y, z, x in CHILD_OFFSETS], axis=0)
        first_children = 2 * np.argwhere(coarse_mask) @ strides
        children = index_field.take(first_children[:, None] + CHILD_OFFSETS @ strides)
        child_slots = np.empty(len(cells) + 1, np.intp)
        child_slots[children.ravel()] = np.arange(children.size)
        levels.append(Level(index_field.take(cells[:, None] + stencil @ strides), children, child_slots[:-1, None]))
        mask = coarse_mask
    return levels


def gather_rows(values: Floats, indices: Indices, _inverse_indices: Indices | None = None) -> Floats:
    """Return the concatenated rows (M, K * C) of `values` (N, C) at `indices` (M, K). Index N selects zeros."""
    padded = np.concatenate([values, np.zeros_like(values[:1])])
    return padded.take(indices, axis=0).reshape(len(indices), -1)


def evaluate_network(
    weights: Mapping[str, Any], features: Any, levels: list[Level], gather: Callable[..., Any] = gather_rows
) -> Any:
    """Return the signed distances (N,) in cells, positive inside, for `features` (N, FEATURE_COUNT).

    The third argument of `gather` is the index table of its transpose, or None if that is the mirrored stencil.
    """

    def apply_linear(name: str, values: Any) -> Any:
        return values @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def apply_blocks(name: str, block_count: int, values: Any, level: Level) -> Any:
        for block_index in range(block_count):
            hidden = apply_linear(f"{name}.{block_index}.spatial", gather(values, level.neighbors, None)).clip(0)
            values = values + apply_linear(f"{name}.{block_index}.pointwise", hidden)
        return values

    def apply_level(index: int, values: Any) -> Any:
        level, (_, encoder_block_count, decoder_block_count) = levels[index], LEVEL_LAYOUTS[index]
        values = apply_blocks(f"encoder.{index}", encoder_block_count, values, level)
        if index + 1 < len(levels):
            coarse_values = apply_linear(f"down.{index}", gather(values, level.children, level.child_slots))
            child_values = apply_linear(f"up.{index}", apply_level(index + 1, coarse_values))
            child_values = child_values.reshape(-1, values.shape[1])
            values = values + gather(child_values, level.child_slots, level.children.reshape(-1, 1))
        return apply_blocks(f"decoder.{index}", decoder_block_count, values, level)

    embeddings = apply_linear("embedding", apply_linear("input", features).clip(0))
    return apply_linear("output", apply_level(0, embeddings))[:, 0]


@cache
def load_weights() -> dict[str, Floats]:
    return {name: values.astype(np.float32) for name, values in load_file(WEIGHTS_PATH).items()}
