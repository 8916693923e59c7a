"""3 x 3 CPU convolutions by Winograd's minimal filtering (Lavin and Gray 2016).

A 4 x 4 output tile takes 36 multiplications for 144, and an 8 x 8 tile takes 100 for 576. The result is exact up to
rounding error, which requires float32.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from acc3d.models.cpu_runtime import BUFFER_POOL, map_chunks, split_evenly

# An interpolation point is the tangent of one of these angles, in degrees. Even spacing minimizes the rounding error.
INTERPOLATION_ANGLES = {4: range(0, 180, 30), 8: range(0, 180, 18)}  # by tile size
UPSAMPLING_ANGLES = {4: (-45, 0, 45, 90, -30, 30), 8: (-45, 0, 45, 90, -22, 22, -38, 38, -70, 70)}
MIN_LARGE_TILE_COUNT = 256  # with fewer 8 x 8 tiles, transforming the weights costs more than the larger tile saves
WEIGHT_CHUNK_SIZE = 2**15  # 3 x 3 kernels


@cache
def build_toom_cook_matrices(tile_size: int, upsample: bool) -> list[NDArray[np.float32]]:
    """Return Bᵀ, G and Aᵀ, such that Aᵀ((G g) ⊙ (Bᵀ d)) is `tile_size` outputs, for three taps g and the inputs d.

    With `upsample`, the inputs (a, b, c, d) represent (a, b, b, c, c, d). The product at the point -1 is then always
    zero, and is left out.
    """
    angles = np.radians(list((UPSAMPLING_ANGLES if upsample else INTERPOLATION_ANGLES)[tile_size]))

    def build_evaluation_matrix(term_count: int) -> Any:
        return np.vander(np.sin(angles), term_count, increasing=True) * np.vander(np.cos(angles), term_count)

    input_transform = np.linalg.inv(build_evaluation_matrix(tile_size + 2)).T
    kernel_transform = build_evaluation_matrix(3)
    output_transform = build_evaluation_matrix(tile_size).T
    if upsample:
        repetition = np.eye(tile_size // 2 + 2).repeat(2, axis=0)[1:-1]
        input_transform = input_transform[1:] @ repetition
        kernel_transform = kernel_transform[1:]
        output_transform = output_transform[:, 1:]
    return [matrix.astype(np.float32, order="C") for matrix in (input_transform, kernel_transform, output_transform)]


def choose_tile_size(image_count: int, height: int, width: int) -> int | None:
    """Return the fastest tile size for outputs of this shape, or None if no tile size divides it."""
    if not (height % 8 or width % 8) and image_count * height * width >= 64 * MIN_LARGE_TILE_COUNT:
        return 8
    return None if height % 4 or width % 4 else 4


def _transform_tiles(matrix: Tensor, tiles: Tensor) -> Tensor:
    """Return M t Mᵀ for `tiles` (row, column, ...), as (row, column, value)."""
    output_size, input_size = matrix.shape
    tiles = tiles.view(input_size, input_size, -1)
    for _ in range(2):
        lines = tiles.transpose(0, 1)
        result = BUFFER_POOL.allocate(len(lines), output_size, lines.shape[2])
        tiles = torch.bmm(matrix.expand(len(lines), -1, -1), lines, out=result)
        del lines  # the next allocation reuses its memory
    return tiles


class WinogradKernel:
    """The transformed weights of a 3 x 3 `conv`, which follows nearest upsampling by 2 if `upsample`."""

    def __init__(self, conv: Any, tile_size: int, upsample: bool) -> None:
        matrices = map(torch.tensor, build_toom_cook_matrices(tile_size, upsample))
        self.input_transform, kernel_transform, self.output_transform = matrices
        self.tile_size, self.bias = tile_size, conv.bias
        self.row_multiple = tile_size // (1 + upsample)  # of an input band
        self.chunk_pixels = min(max(conv.in_channels // 2, 128), 256) * self.row_multiple**2
        kernels, transform = conv.weight.reshape(-1, 9), torch.kron(kernel_transform, kernel_transform)
        weights = BUFFER_POOL.allocate(len(transform), len(kernels))
        map_chunks(
            lambda chunk: torch.mm(transform, kernels[chunk].T.contiguous(), out=weights[:, chunk]),
            split_evenly(len(kernels), WEIGHT_CHUNK_SIZE),
        )
        self.weights = weights.view(-1, conv.out_channels, conv.in_channels).mT

    def __call__(self, band: Tensor, output: Tensor) -> None:
        """Write the convolution of the padded `band` to `output`. Both are (image, row, column, channel)."""
        (point_count, in_channels, out_channels), size = self.weights.shape, self.tile_size
        window = (self.input_transform.shape[1], self.row_multiple)
        windows = band.unfold(1, *window).unfold(2, *window).permute(4, 5, 0, 1, 2, 3)
        tiles = _transform_tiles(self.input_transform, BUFFER_POOL.allocate(*windows.shape).copy_(windows))
        tiles = tiles.view(point_count, -1, in_channels)
        tiles = torch.bmm(tiles, self.weights, out=BUFFER_POOL.allocate(*tiles.shape[:2], out_channels))
        tiles = _transform_tiles(self.output_transform, tiles).view(size, size, *windows.shape[2:5], out_channels)
        output_tiles = output.unflatten(2, (-1, size)).unflatten(1, (-1, size))
        torch.add(tiles.permute(2, 3, 0, 4, 1, 5), self.bias, out=output_tiles)
