"""Semi-global cost aggregation (Hirschmüller, 2008) along paths that follow given depth slopes.

A path is a run of foreground pixels in a row or a column, in either direction. All paths advance together, so that the
number of NumPy calls is proportional to the longest path only.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from acc3d.meshes import Floats, Indices
from acc3d.reconstruct.arrays import Mask

Costs = NDArray[np.int16]

STEP_PENALTY = 80  # for a deviation of one pixel from the slope
JUMP_PENALTY = 100  # for any larger depth change
SMOOTH_JUMP_PENALTY = 700  # added to `JUMP_PENALTY` where the slope has confidence 1
MAX_SLOPE = 12  # the maximum depth change between adjacent pixels, in pixels
OUT_OF_RANGE_COST = 10_000


class Paths(NamedTuple):
    """The concatenated nodes (N,) of paths. Shifts and penalties apply to the transition from the previous node."""

    pixel_indices: Indices
    is_start: Mask
    shifts: Indices
    step_penalties: Costs
    jump_penalties: Costs


def build_paths(mask: Mask, slopes: list[tuple[Floats, Floats]]) -> Paths:
    """Return the paths in four directions through the pixels of `mask`, which are indexed in row-major order.

    `slopes` has, for axes 0 and 1, the depth change between adjacent pixels and its confidence, 0 at the background.
    """
    index_image = np.cumsum(mask).reshape(mask.shape) - 1
    parts = []
    for axis, (slope_image, confidence_image) in enumerate(slopes):
        line_mask = np.moveaxis(mask, axis, 1)
        pixel_indices = np.moveaxis(index_image, axis, 1)[line_mask]
        slope, confidence = (
            np.insert(np.moveaxis(image, axis, 1), 0, 0, axis=1)[line_mask] for image in (slope_image, confidence_image)
        )
        shifts = np.diff(np.rint(np.cumsum(slope, dtype=float)), prepend=0).astype(np.intp).clip(-MAX_SLOPE, MAX_SLOPE)
        step_penalties = (STEP_PENALTY / (1 + 0.7 * np.abs(slope))).astype(np.int16)
        jump_penalties = (JUMP_PENALTY + SMOOTH_JUMP_PENALTY * confidence).astype(np.int16)
        parts.append([pixel_indices, confidence == 0, shifts, step_penalties, jump_penalties])
        transitions = (confidence == 0, -shifts, step_penalties, jump_penalties)
        parts.append([pixel_indices[::-1], *(np.roll(values[::-1], 1) for values in transitions)])
    return Paths(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))


def aggregate_costs(costs: Costs, paths: Paths) -> Costs:
    """Return, for `costs` (pixels, depths), the sum over the `paths` through each pixel of the minimum path cost.

    Every pixel must be on the same number of paths.
    """
    pixel_count, depth_count = costs.shape
    positions, active_counts = _sort_by_step(paths.is_start)
    order = np.empty_like(positions)
    order[positions] = np.arange(len(positions))
    margin = MAX_SLOPE + 1
    padded = np.full((active_counts[0], depth_count + 2 * margin), OUT_OF_RANGE_COST, np.int16)
    windows = sliding_window_view(padded.ravel(), depth_count + 2)
    window_starts = np.arange(len(padded)) * padded.shape[1] + margin - 1
    shifts = paths.shifts[order]
    step_penalties, jump_penalties = paths.step_penalties[order, None], paths.jump_penalties[order, None]
    path_costs = costs.take(paths.pixel_indices[order], axis=0)
    offsets = np.cumsum([0, *active_counts]).tolist()
    for previous_offset, offset, count in zip(offsets, offsets[1:], active_counts[1:], strict=False):
        previous_costs, nodes = path_costs[previous_offset : previous_offset + count], slice(offset, offset + count)
        np.subtract(previous_costs, previous_costs.min(axis=1, keepdims=True), out=padded[:count, margin:-margin])
        shifted_costs = windows[window_starts[:count] - shifts[nodes]]
        transition_costs = np.minimum(shifted_costs[:, :-2], shifted_costs[:, 2:])
        transition_costs += step_penalties[nodes]
        np.minimum(transition_costs, shifted_costs[:, 1:-1], out=transition_costs)
        node_penalties = jump_penalties[nodes]
        np.minimum(transition_costs, node_penalties, out=transition_costs)
        path_costs[nodes] += transition_costs
    total_costs = np.zeros_like(costs)
    for pixel_positions in positions[np.argsort(paths.pixel_indices)].reshape(pixel_count, -1).T:
        total_costs += path_costs.take(pixel_positions, axis=0)
    return total_costs


def _sort_by_step(is_start: Mask) -> tuple[Indices, list[int]]:
    """Return each node's position when sorted by step, then by decreasing path length, and each step's node count.

    In that order, the paths that continue to the next step are a prefix of those of the current step.
    """
    start_indices, path_indices = np.flatnonzero(is_start), np.cumsum(is_start) - 1
    steps = np.arange(len(is_start)) - start_indices[path_indices]
    path_ranks = np.argsort(np.argsort(-np.bincount(path_indices)))
    active_counts = np.bincount(steps)
    step_offsets = np.cumsum(active_counts) - active_counts
    return step_offsets[steps] + path_ranks[path_indices], active_counts.tolist()
