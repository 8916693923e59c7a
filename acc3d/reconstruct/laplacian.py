"""Least squares on a graph Laplacian, for depth maps and meshes."""

import numpy as np
from scipy import sparse

from acc3d.meshes import Floats, Indices


def solve_laplacian_system(
    start: Indices,
    end: Indices,
    edge_weights: Floats,
    target_differences: Floats,
    anchor_weights: Floats,
    linear_term: Floats | float,
    max_iterations: int,
) -> Floats:
    """Return displacements x (N, C) that approximately minimize a quadratic energy on the edges `start` to `end`.

    E = Σ edge_weights |x[end] - x[start] - target_differences|² + Σ anchor_weights |x|² - 2 Σ linear_term · x

    Jacobi-preconditioned conjugate gradient runs from zero for at most `max_iterations`. Each iteration propagates by
    one edge. It is written out because SciPy's `cg` spends most of its time in dispatch at these sizes.
    """
    node_count, edge_count = len(anchor_weights), len(start)
    endpoints = np.stack([start, end], axis=1, dtype=np.int32).ravel()
    row_offsets = np.arange(0, 2 * edge_count + 1, 2, dtype=np.int32)
    root_weights, anchors = np.sqrt(edge_weights, dtype=np.float32), anchor_weights.astype(np.float32)
    entries = np.stack([-root_weights, root_weights], axis=1).ravel()
    incidence = sparse.csr_array((entries, endpoints, row_offsets), shape=(edge_count, node_count))
    incidence_transpose = incidence.T
    inverse_diagonal = 1 / (anchors + np.bincount(endpoints, entries**2, node_count).astype(np.float32))
    right_hand_sides = linear_term + incidence_transpose @ (target_differences * root_weights[:, None])

    def solve_column(residual: Floats) -> Floats:
        solution, direction, previous_norm = np.zeros_like(residual), np.zeros_like(residual), np.float32(1)
        for _ in range(max_iterations):
            preconditioned = residual * inverse_diagonal
            if (squared_norm := residual @ preconditioned) < 1e-20:
                break
            direction = preconditioned + squared_norm / previous_norm * direction
            product = incidence_transpose @ (incidence @ direction) + anchors * direction
            step_length, previous_norm = squared_norm / (direction @ product), squared_norm
            solution += step_length * direction
            residual -= step_length * product
        return solution

    return np.column_stack([solve_column(column.astype(np.float32)) for column in right_hand_sides.T])
