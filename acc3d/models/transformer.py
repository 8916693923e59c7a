"""The parts that all transformer blocks share. Once `is_optimized` is set, they process CPU batches in chunks."""

from collections.abc import Callable
from itertools import product
from typing import Annotated, Any, NamedTuple

import torch
from diffusers import Transformer2DModel
from torch import Tensor, nn
from torch.nn.functional import linear

from acc3d.models.chunked_convolution import Band, compute_group_norm_affine, list_bands, to_channels_last
from acc3d.models.cpu_runtime import BUFFER_POOL, get_worker_count, map_chunks, split_evenly, supports_cpu_kernels

Tokens = Annotated[Tensor, "image (row column) channel"]

TOKEN_CHUNK_SIZE = 1024


class Grouping(NamedTuple):
    """A shape for the tokens. One sequence has all `images` and `tokens`, at one index of `outer` and of `inner`."""

    outer: int
    images: int
    inner: int
    tokens: int


def add_sublayer(
    x: Tokens, norm: nn.Module, layer: Callable[..., Tensor], grouping: Grouping, *contexts: Tensor, is_chunked: bool
) -> Tokens:
    """Return `x + layer(norm(x), *contexts)`, where `layer` gets the (sequence, token, channel) batch of `grouping`.

    A context has one row for each index of `grouping.outer`.
    """

    def group_tokens(tokens: Tokens) -> Tensor:
        return tokens.reshape(*grouping, tokens.shape[-1]).transpose(1, 2)

    def apply_layer(groups: Tensor, outer: slice) -> Tensor:
        sequences = groups.flatten(2, 3).flatten(0, 1)
        return layer(sequences, *(context[outer] for context in contexts)).reshape(groups.shape)

    if not is_chunked:
        return x + apply_layer(group_tokens(norm(x)), slice(None)).transpose(1, 2).reshape(x.shape)
    y = BUFFER_POOL.allocate(*x.shape, dtype=x.dtype)
    groups, output_groups = group_tokens(x), group_tokens(y)
    outer_count, inner_count = groups.shape[:2]
    sequence_count = TOKEN_CHUNK_SIZE // groups.shape[2:4].numel()
    outer_slices = split_evenly(outer_count, sequence_count // inner_count, min(get_worker_count(), 2))
    map_chunks(
        lambda chunk: torch.add(groups[chunk], apply_layer(norm(groups[chunk]), chunk[0]), out=output_groups[chunk]),
        list(product(outer_slices, split_evenly(inner_count, sequence_count))),
    )
    return y


def add_context_and_feed_forward(block: Any, x: Tokens, context: Tensor | None, is_chunked: bool) -> Tokens:
    """Apply the last two sublayers of `block`: attention to `context` (image, token, channel), and feed-forward."""
    if is_chunked and context is not None and context.shape[1] == 1 and hasattr(block, "attn2"):
        x = x + block.attn2(x[:, :1], context)  # attention to a single token does not depend on the query
    elif context is not None and hasattr(block, "attn2"):
        x = add_sublayer(x, block.norm2, block.attn2, Grouping(len(x), 1, 1, -1), context, is_chunked=is_chunked)
    grouping = Grouping(-1, 1, 1, 1 if is_chunked else x.shape[1])  # a chunk may end at any token
    return add_sublayer(x, block.norm3, block.ff, grouping, is_chunked=is_chunked)


def project_channels(layer: Any, x: Tensor) -> Tensor:
    """Apply a linear layer or a 1 x 1 convolution to the last axis of `x`."""
    return linear(x, layer.weight.flatten(1), layer.bias)


class SpatialTransformer(Transformer2DModel):
    """On the CPU, keeps its feature maps channels-last, and fuses the projections with the norm and the residual."""

    is_optimized = False

    def can_use_chunks(self, x: Tensor) -> bool:
        return self.is_optimized and supports_cpu_kernels(x, self.proj_in, self.proj_out)

    def _operate_on_continuous_inputs(self, x: Tensor) -> tuple[Tokens, int]:
        if not self.can_use_chunks(x):
            return super()._operate_on_continuous_inputs(x)
        feature_maps = to_channels_last(x)
        scale, shift = compute_group_norm_affine(feature_maps, self.norm)
        tokens = BUFFER_POOL.allocate(*feature_maps.shape[:3], self.inner_dim, dtype=x.dtype)

        def project_band(band: Band) -> None:
            normalized = torch.addcmul(shift[band[0]], feature_maps[band], scale[band[0]])
            tokens[band] = project_channels(self.proj_in, normalized.to(x.dtype))

        map_chunks(project_band, list_bands(feature_maps, TOKEN_CHUNK_SIZE))
        return tokens.flatten(1, 2), self.inner_dim

    def _get_output_for_continuous_inputs(
        self, hidden_states: Tokens, residual: Tensor, batch_size: int, height: int, width: int, inner_dim: int
    ) -> Tensor:
        if not self.can_use_chunks(residual):
            return super()._get_output_for_continuous_inputs(
                hidden_states, residual, batch_size, height, width, inner_dim
            )
        tokens, feature_maps = hidden_states.unflatten(1, (height, width)), to_channels_last(residual)
        y = BUFFER_POOL.allocate(*feature_maps.shape, dtype=residual.dtype)
        map_chunks(
            lambda band: torch.add(project_channels(self.proj_out, tokens[band]), feature_maps[band], out=y[band]),
            list_bands(y, TOKEN_CHUNK_SIZE),
        )
        return y.movedim(-1, 1)
