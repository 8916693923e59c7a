"""3 x 3 CPU convolutions in bands that fit in the cache, fused with the GroupNorm, SiLU and additions around them.

Normalization and SiLU are computed in float32, whatever the dtype of the feature maps.
"""

from collections.abc import Callable
from itertools import product
from typing import Annotated, Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, pad, silu

from acc3d.models.cpu_runtime import BUFFER_POOL, get_worker_count, map_chunks, split_evenly
from acc3d.models.winograd import WinogradKernel, choose_tile_size

FeatureMaps = Annotated[Tensor, "image row column channel"]
Affine = tuple[Tensor, Tensor]  # a scale and a shift, each (image, 1, 1, channel)
Band = tuple[slice, slice]  # images and rows

NORM_CHUNK_SIZE = 2**19  # values
MEAN_SAMPLE_STRIDE = 7  # pixels, along each axis
DIRECT_CHUNK_PIXELS = 4096
MIN_WINOGRAD_WIDTH = 8  # output channels


def to_channels_last(x: Tensor) -> FeatureMaps:
    return x.movedim(1, -1).contiguous()


def list_bands(x: FeatureMaps, max_pixels: int, row_multiple: int = 1) -> list[Band]:
    """Split `x` into groups of small images, or into bands of a large image's rows."""
    image_count, height, width, _ = x.shape
    if height * width <= max_pixels and image_count > 1:
        image_slices = split_evenly(image_count, max_pixels // (height * width), min(get_worker_count(), 2))
        return [(images, slice(0, height)) for images in image_slices]
    row_slices = split_evenly(height // row_multiple, max_pixels // (width * row_multiple))
    return [
        (images, slice(rows.start * row_multiple, rows.stop * row_multiple))
        for images, rows in product(split_evenly(image_count, 1), row_slices)
    ]


def compute_group_norm_affine(x: FeatureMaps, norm: nn.GroupNorm) -> Affine:
    """Return the float32 scale and shift that `norm` applies to `x`.

    Moments are taken around an estimate of the mean: torch's algorithm is inaccurate on nearly constant images.
    """
    estimate = x[:, ::MEAN_SAMPLE_STRIDE, ::MEAN_SAMPLE_STRIDE].mean((1, 2), keepdim=True, dtype=torch.float32)

    def sum_moments(band: Band) -> Tensor:
        deviations = torch.sub(x[band], estimate[band[0]], out=BUFFER_POOL.allocate(*x[band].shape))
        return torch.stack([deviations.sum((1, 2), keepdim=True), deviations.square_().sum((1, 2), keepdim=True)])

    def average_by_group(values: Tensor) -> Tensor:
        groups = values.unflatten(-1, (norm.num_groups, -1))
        return groups.mean(-1, keepdim=True).expand_as(groups).flatten(-2)

    bands, sums = list_bands(x, NORM_CHUNK_SIZE // x.shape[3]), estimate.new_zeros(2, *estimate.shape)
    for (images, _), band_sums in zip(bands, map_chunks(sum_moments, bands), strict=True):
        sums[:, images] += band_sums
    offset, mean_square = sums / (x.shape[1] * x.shape[2])
    mean = average_by_group(estimate + offset)
    variance = average_by_group(mean_square - offset**2 + (estimate + offset - mean) ** 2)
    scale = norm.weight * (variance.clamp(min=0) + norm.eps).rsqrt()
    return scale, norm.bias - mean * scale


def compute_subpixel_taps(weight: Tensor) -> Tensor:
    """Return the 4 x 4 sums of neighboring taps of a 3 x 3 `weight`, in float32.

    After nearest upsampling by 2, an output pixel at an even (odd) row or column uses the even (odd) taps.
    """
    taps = pad(weight.float(), (1, 1, 1, 1))
    taps = taps[:, :, 1:] + taps[:, :, :-1]
    return taps[..., 1:] + taps[..., :-1]


class DirectKernel:
    """`WinogradKernel`'s interface on torch's own convolution. With `upsample`, it runs four 2 x 2 convolutions."""

    row_multiple = 1

    def __init__(self, conv: Any, upsample: bool) -> None:
        self.bias, self.scale, self.chunk_pixels = conv.bias, 1 + upsample, DIRECT_CHUNK_PIXELS
        weights = [conv.weight]
        if upsample:
            taps = compute_subpixel_taps(conv.weight).to(conv.weight.dtype)
            weights = [taps[..., row::2, column::2] for row, column in product(range(2), repeat=2)]
        self.weights = [weight.contiguous(memory_format=torch.channels_last) for weight in weights]

    def __call__(self, band: FeatureMaps, output: FeatureMaps) -> None:
        scale, (_, height, width, _) = self.scale, output.shape
        if band.dtype != output.dtype:
            band = BUFFER_POOL.allocate(*band.shape, dtype=output.dtype).copy_(band)
        for (row, column), weight in zip(product(range(scale), repeat=2), self.weights, strict=True):
            phase = conv2d(band.movedim(-1, 1), weight, self.bias).movedim(1, -1)
            output[:, row::scale, column::scale] = phase[
                :, row : row + height // scale, column : column + width // scale
            ]


def _extract_padded_band(x: FeatureMaps, band: Band, affine: Affine | None) -> FeatureMaps:
    """Return `band` of the activated `x`, with a one-pixel border that is zero outside the image."""
    (images, rows), (_, height, width, channel_count) = band, x.shape
    shape = (images.stop - images.start, rows.stop - rows.start + 2, width + 2, channel_count)
    padded = BUFFER_POOL.allocate(*shape, dtype=x.dtype if affine is None else torch.float32)
    start_row, stop_row = max(rows.start - 1, 0), min(rows.stop + 1, height)
    padded[:, :: shape[1] - 1] = 0
    padded[:, :, :: shape[2] - 1] = 0
    source, interior = (
        x[images, start_row:stop_row],
        padded[:, start_row - rows.start + 1 : stop_row - rows.start + 1, 1:-1],
    )
    if affine is None or source.dtype != interior.dtype:
        source = interior.copy_(source)
    if affine is not None:
        torch.addcmul(affine[1][images], source, affine[0][images], out=interior)
        silu(padded, inplace=True)
    return padded


def convolve_in_bands(
    x: FeatureMaps,
    conv: Any,
    *,
    norm: nn.GroupNorm | None = None,
    get_addend: Callable[[Band], Tensor] | None = None,
    upsample: bool = False,
) -> FeatureMaps:
    """Return `conv(x)`, optionally after `silu(norm(x))` and nearest upsampling by 2.

    `conv` is 3 x 3, with a bias, and a stride and padding of 1. `get_addend(band)` is added to each band of the output.
    """
    scale = 1 + upsample
    y = BUFFER_POOL.allocate(len(x), scale * x.shape[1], scale * x.shape[2], conv.out_channels, dtype=x.dtype)
    tile_size = choose_tile_size(*y.shape[:3])
    kernel: WinogradKernel | DirectKernel
    if tile_size and x.dtype == torch.float32 and conv.out_channels >= MIN_WINOGRAD_WIDTH:
        kernel = WinogradKernel(conv, tile_size, upsample)
    else:
        kernel = DirectKernel(conv, upsample)
    affine = None if norm is None else compute_group_norm_affine(x, norm)

    def convolve_band(band: Band) -> None:
        output_band = (band[0], slice(scale * band[1].start, scale * band[1].stop))
        output = y[output_band]
        kernel(_extract_padded_band(x, band, affine), output)
        if get_addend:
            output += get_addend(output_band)

    map_chunks(convolve_band, list_bands(x, kernel.chunk_pixels, kernel.row_multiple))
    return y
