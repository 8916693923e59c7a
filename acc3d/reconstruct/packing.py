"""Packing of UV charts into a square texture."""

import numpy as np

from acc3d.meshes import Floats, Indices

SCALE_TOLERANCE = 1.02  # the ratio of scales at which the bisection stops


def orient_charts(planar_points: Floats, vertex_charts: Indices) -> tuple[Floats, Floats]:
    """Rotate each chart to a small landscape bounding box at the origin. Return the points and the box extents."""
    chart_starts = np.flatnonzero(np.diff(vertex_charts, prepend=-1))
    rotated_points = (planar_points[:, 0] + 1j * planar_points[:, 1])[:, None] * np.exp(1j * np.pi * np.arange(16) / 16)
    candidates = np.stack([rotated_points.real, rotated_points.imag], axis=-1)
    minima = np.minimum.reduceat(candidates, chart_starts)
    extents = np.maximum.reduceat(candidates, chart_starts) - minima
    best_rotations = (extents.prod(axis=-1) * np.where(extents[..., 1] > extents[..., 0], 2, 1)).argmin(axis=1)
    vertex_rotations = best_rotations[vertex_charts]
    oriented_points = (
        candidates[np.arange(len(vertex_charts)), vertex_rotations] - minima[vertex_charts, vertex_rotations]
    )
    return oriented_points, extents[np.arange(len(best_rotations)), best_rotations]


def pack_charts(extents: Floats, texture_size: int, min_relative_scale: float) -> tuple[float, Floats] | None:
    """Return the largest scale, in texels per unit, at which shelf packing succeeds, and the box positions.

    Return None if that scale is below `min_relative_scale` times the scale of a packing with no gaps.
    """
    padding = 1 if texture_size <= 256 else max(2, texture_size // 512)
    order = np.argsort(-extents[:, 1], kind="stable")
    upper_scale = float(texture_size / max(np.sqrt(extents.prod(axis=1).sum()), extents.max()))
    lower_scale, packing = min_relative_scale * upper_scale, None
    while upper_scale > SCALE_TOLERANCE * lower_scale:
        scale = (lower_scale + upper_scale) / 2
        positions = _pack_shelves(np.ceil(extents[order] * scale) + 2 * padding, texture_size)
        if positions is None:
            upper_scale = scale
        else:
            lower_scale, packing = scale, (scale, positions[np.argsort(order)] + padding)
    return packing


def _pack_shelves(box_sizes: Floats, texture_size: int) -> Floats | None:
    """Return positions for `box_sizes`, which are sorted by descending height, or None if they do not fit.

    Rows alternate in direction, and each box is lowered onto the skyline of the previous row.
    """
    positions = np.empty_like(box_sizes)
    skyline = np.zeros(texture_size)
    cursor, is_reversed = 0, False
    for index, (width, height) in enumerate(box_sizes.astype(int).tolist()):
        if width > texture_size:
            return None
        if cursor + width > texture_size:
            cursor, is_reversed = 0, not is_reversed
        left = texture_size - cursor - width if is_reversed else cursor
        bottom = skyline[left : left + width].max()
        if bottom + height > texture_size:
            return None
        skyline[left : left + width] = bottom + height
        positions[index] = left, bottom
        cursor += width
    return positions
