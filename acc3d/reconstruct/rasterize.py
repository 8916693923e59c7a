"""Scanline rasterization of triangles into horizontal spans of texels."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from acc3d.meshes import Floats, Indices


def enumerate_repeats(counts: Indices) -> Indices:
    """Return the concatenation of `arange(count)` for each of `counts`."""
    return np.arange(counts.sum()) - (np.cumsum(counts) - counts).repeat(counts)


@dataclass(frozen=True)
class Spans:
    """S runs of texels, each in one row and one face. The center of a texel is at x = column, y = row."""

    triangles: Floats  # (F, 3, 2), the (x, y) of each face's corners
    faces: Indices  # (S,), ascending
    rows: Indices  # (S,)
    columns: Indices  # (S,), of the first texel
    lengths: Indices  # (S,), positive

    @classmethod
    def from_uv(cls, uv_triangles: Floats, image_size: int) -> Self:
        """Rasterize `uv_triangles` (F, 3, 2). A texel whose center is on an edge belongs to only one of its faces."""
        triangles = uv_triangles * [image_size, -image_size] + [-0.5, image_size - 0.5]
        corner_order = np.argsort(triangles[..., 1], axis=1)
        x, y = np.take_along_axis(triangles, corner_order[..., None], axis=1).T
        first_rows, middle_rows, end_rows = np.ceil(y).astype(np.intp)
        row_counts = end_rows - first_rows
        faces = np.arange(len(triangles)).repeat(row_counts)
        rows = first_rows[faces] + enumerate_repeats(row_counts)
        # The edges from the first corner to the middle one, from that to the last, and from the first to the last.
        starts, ends = [0, 1, 0], [1, 2, 2]
        slopes = (x[ends] - x[starts]) / np.maximum(y[ends] - y[starts], 1e-9)
        intercepts = x[starts] - slopes * y[starts]
        short_edges, long_edges = faces + len(triangles) * (rows >= middle_rows[faces]), faces + 2 * len(triangles)
        crossings = [np.ceil(intercepts.take(edges) + slopes.take(edges) * rows) for edges in (short_edges, long_edges)]
        columns, lengths = np.minimum(*crossings).astype(np.intp), np.abs(crossings[0] - crossings[1]).astype(np.intp)
        return cls(triangles, faces, rows, columns, lengths).select_spans(np.flatnonzero(lengths))

    def select_spans(self, indices: Indices | slice) -> Self:
        return type(self)(
            self.triangles, self.faces[indices], self.rows[indices], self.columns[indices], self.lengths[indices]
        )

    def split_batches(self, texel_count: int) -> Iterator[Self]:
        """Yield consecutive groups of spans, of about `texel_count` texels each."""
        boundaries = np.searchsorted(np.cumsum(self.lengths), np.arange(0, self.lengths.sum(), texel_count), "right")
        for start, stop in pairwise(np.unique(np.append(boundaries, len(self.lengths)))):
            yield self.select_spans(slice(start, stop))

    def get_texel_indices(self, image_size: int) -> Indices:
        """Return the row-major index (N,) of each texel."""
        return (self.rows * image_size + self.columns).repeat(self.lengths) + enumerate_repeats(self.lengths)

    def interpolate_corners(self, corner_values: Floats) -> Floats:
        """Return `corner_values` (F, 3, C) at each texel, as float32 (C, N)."""
        face_range = slice(self.faces[0], self.faces[-1] + 1)
        triangles, values, faces = self.triangles[face_range], corner_values[face_range].T, self.faces - self.faces[0]
        (x1, x2), (y1, y2) = (triangles[:, 1:] - triangles[:, :1]).T
        determinants = x1 * y2 - x2 * y1
        determinants[np.abs(determinants) < 1e-12] = np.inf
        first_deltas, second_deltas = (values[:, corner] - values[:, 0] for corner in (1, 2))
        x_gradients = ((first_deltas * y2 - second_deltas * y1) / determinants).take(faces, axis=1)
        y_gradients = ((second_deltas * x1 - first_deltas * x2) / determinants).take(faces, axis=1)
        x_offsets, y_offsets = self.columns - triangles[faces, 0, 0], self.rows - triangles[faces, 0, 1]
        start_values = values[:, 0].take(faces, axis=1) + x_gradients * x_offsets + y_gradients * y_offsets
        texel_values = x_gradients.astype(np.float32).repeat(self.lengths, axis=1)
        texel_values *= enumerate_repeats(self.lengths).astype(np.float32)
        texel_values += start_values.astype(np.float32).repeat(self.lengths, axis=1)
        return texel_values

    def find_overlaps(self, image_size: int) -> tuple[Indices, Indices, int]:
        """Return the two faces (P,) of pairs that share texels, and the number of texels that are covered twice."""
        starts = self.rows * image_size + self.columns
        order = np.argsort(starts)
        starts, ends, faces = starts[order], (starts + self.lengths)[order], self.faces[order]
        running_ends = np.maximum.accumulate(ends)
        running_indices = np.maximum.accumulate(np.arange(len(ends)) * (ends == running_ends))
        previous_ends, next_ends = running_ends[:-1], ends[1:]
        shared_counts = np.minimum(previous_ends, next_ends) - starts[1:]
        indices = np.flatnonzero(shared_counts > 0)
        return faces[running_indices[indices]], faces[indices + 1], int(shared_counts[indices].sum())
