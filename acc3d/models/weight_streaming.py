"""Inference with weights that stay on disk: each block reads its own just before it runs, and frees them after."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from acc3d.models.cpu_runtime import BUFFER_POOL, map_chunks

# Classes whose weights are read only within their own forward pass. Names, so that transformers is not imported.
STREAMED_BLOCKS = {"ResnetBlock2D", "Transformer2DModel", "Upsample2D", "Downsample2D", "CLIPEncoderLayer"}


@dataclass
class StreamedWeight:
    """The source of a layer's weight. Between calls, the layer has a meta tensor of the same shape and dtype."""

    read: Callable[[], Tensor]
    updates: list[Callable[[Tensor], object]] = field(default_factory=list)  # each changes a float32 copy in place

    def load(self, dtype: torch.dtype) -> Tensor:
        """Return the weight with its updates, rounded once to `dtype`."""
        weight = self.read()
        if self.updates:
            weight = BUFFER_POOL.allocate(*weight.shape).copy_(weight)
            for update in self.updates:
                update(weight)
        return weight if weight.dtype == dtype else BUFFER_POOL.allocate(*weight.shape, dtype=dtype).copy_(weight)


def _iterate_blocks(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if any(base_class.__name__ in STREAMED_BLOCKS for base_class in type(child).__mro__):
            yield prefix + name, child
        else:
            yield from _iterate_blocks(child, f"{prefix}{name}.")


def _list_streamed_layers(module: nn.Module) -> list[Any]:
    return [layer for layer in module.modules() if hasattr(layer, "streamed_weight")]


def _load_weights(block: nn.Module, _: object) -> None:
    def load_weight(layer: Any) -> None:
        layer.weight = nn.Parameter(layer.streamed_weight.load(layer.weight.dtype), requires_grad=False)

    map_chunks(load_weight, _list_streamed_layers(block))


def _free_weights(block: nn.Module, *_: object) -> None:
    for layer in _list_streamed_layers(block):
        placeholder = torch.empty(layer.weight.shape, dtype=layer.weight.dtype, device="meta")
        layer.weight = nn.Parameter(placeholder, requires_grad=False)


def stream_weights(model: nn.Module, readers: Mapping[str, Callable[[], Tensor]]) -> None:
    """Replace the matrices in the blocks of `model` by `readers`, which are keyed by tensor name. The rest stays."""
    for block_name, block in _iterate_blocks(model):
        layer: Any
        for name, layer in block.named_modules(prefix=block_name):
            if type(layer) in (nn.Linear, nn.Conv2d) and f"{name}.weight" in readers:
                layer.streamed_weight = StreamedWeight(readers[f"{name}.weight"])
        _free_weights(block)
        block.register_forward_pre_hook(_load_weights)
        block.register_forward_hook(_free_weights, always_call=True)
    for parameter in model.parameters():
        if not parameter.is_meta:  # a view would keep the whole file mapped
            parameter.data = parameter.data.clone()


def is_streamed(model: nn.Module) -> bool:
    return bool(_list_streamed_layers(model))
