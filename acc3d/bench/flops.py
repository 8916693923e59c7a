"""FLOP counting, by running the real code on tensors that have shapes but no data."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry, sdpa_flop_count

aten = torch.ops.aten


class FlopCounter(TorchDispatchMode):
    """Sums the FLOPs of matmuls, convolutions and attention by torch's formulas: a multiply-add is 2 FLOPs."""

    def __init__(self) -> None:
        super().__init__()
        self.tflop = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator, kwargs = func.overloadpacket, kwargs or {}
        result = func(*args, **kwargs)
        if operator is aten._scaled_dot_product_flash_attention_for_cpu:  # missing from torch's flop_registry
            self.tflop += sdpa_flop_count(*(tensor.shape for tensor in args[:3])) / 1e12
        elif operator in flop_registry:
            self.tflop += flop_registry[operator](*args, **kwargs, out_val=result) / 1e12
        return result


def _has_meta_tensor(value: Any) -> bool:
    return any(map(_has_meta_tensor, value)) if isinstance(value, list | tuple) else getattr(value, "is_meta", False)


def _get_layout(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_get_layout, value)) if isinstance(value, list | tuple) else (type(value), value)


class ReadableMetaMode(TorchDispatchMode):
    """Runs code that logs its losses on the meta device: meta tensors read as ones, and can be mixed with real ones.

    torch's meta kernels are slow and training repeats the same operations, so output layouts are cached.
    """

    def __init__(self) -> None:
        super().__init__()
        self.layouts: dict[Any, Any] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or not _has_meta_tensor(args):
            return func(*args, **kwargs)
        is_read = func is aten._to_copy.default and kwargs.get("device", args[0].device).type != "meta"
        if is_read or func is aten._local_scalar_dense.default:
            return func(torch.ones_like(args[0], device="cpu"), **kwargs)
        if func._schema.is_mutable:
            return args[0] if isinstance(args[0], Tensor) and not args[0].is_meta else func(*args, **kwargs)
        if (key := (func, _get_layout([args, *kwargs.items()]))) in self.layouts:
            shape, strides, dtype = self.layouts[key]
            return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        result = func(*tree_map_only(Tensor, lambda tensor: tensor.to("meta"), args), **kwargs)
        if isinstance(result, Tensor) and result.is_meta:
            self.layouts[key] = _get_layout(result)
        return result


class ShapeOnlyMode(TorchDispatchMode):
    """Skips every kernel: a result is uninitialized memory of the right layout, on the device of the inputs.

    No tensor is modified, and a scalar reads as one, so that overflow checks pass. torch's `FakeTensorMode` is too
    slow for the hundreds of thousands of operations of the chunked CPU blocks.
    """

    def __init__(self) -> None:
        super().__init__()
        self.meta_results: dict[Any, Any] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view or func is aten._unsafe_view.default or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            return kwargs.get("out", args[0])
        if func is aten._local_scalar_dense.default:
            return func(torch.ones((), dtype=args[0].dtype))
        if (first_tensor := next((leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)), None)) is None:
            return func(*args, **kwargs)
        if (key := (func, _get_layout([args, *kwargs.items()]))) not in self.meta_results:
            meta_args, meta_kwargs = tree_map_only(Tensor, partial(_allocate_like, device="meta"), (args, kwargs))
            self.meta_results[key] = func(
                *meta_args, **meta_kwargs | ({"device": "meta"} if "device" in kwargs else {})
            )
        device = kwargs.get("device") or first_tensor.device
        return tree_map_only(Tensor, partial(_allocate_like, device=device), self.meta_results[key])


def _allocate_like(tensor: Tensor, device: torch.device | str) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def count_tflop(function: Callable[[], object]) -> float:
    """Return the TFLOP of `function`, on the code path for its device, without executing any kernel."""
    with torch.compiler.set_stance("force_eager"), ShapeOnlyMode(), FlopCounter() as counter:
        function()
    return counter.tflop
