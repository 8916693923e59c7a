"""The precision and the memory format of training's forward passes. The weights stay float32 and contiguous."""

from typing import Any

import torch
from torch import Tensor, nn

from acc3d.devices import DTYPES, MIN_BFLOAT16_PARAMETER_COUNT, has_native_bfloat16


def select_precision(precision: str, network: nn.Module) -> str:
    """Resolve "auto" for `network` on its device. That is never fp16, which can overflow and needs loss scaling."""
    if precision != "auto":
        return precision
    weights = list(network.parameters())
    is_large = sum(weight.numel() for weight in weights) >= MIN_BFLOAT16_PARAMETER_COUNT
    return "bf16" if is_large and has_native_bfloat16(weights[0].device) else "fp32"


def create_autocast(device: torch.device, precision: str) -> torch.autocast:
    """There is no weight cache: a cast made under no_grad would be reused by a forward pass that needs gradients."""
    device_type = "cpu" if device.type == "meta" else device.type  # `acc3d bench` counts FLOPs on the meta device
    is_enabled = precision != "fp32"
    return torch.autocast(device_type, DTYPES[precision] if is_enabled else None, is_enabled, cache_enabled=False)


def enable_channels_last(network: nn.Module, precision: str) -> None:
    """Run the convolutions of `network`, and of its later copies, channels-last if that is a CPU's fast path.

    Only activations are converted: fused optimizers need weights in the memory format of their checkpointed moments.
    """
    device = next(network.parameters()).device
    if not (precision == "bf16" and device.type == "cpu" and has_native_bfloat16(device)):
        return
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            module.register_forward_pre_hook(_convert_to_channels_last)
        elif isinstance(module, nn.GroupNorm):
            module.register_forward_pre_hook(_make_detached_input_contiguous)


def _convert_to_channels_last(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return inputs[0].contiguous(memory_format=torch.channels_last), *inputs[1:]


def _make_detached_input_contiguous(norm: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The CPU's GroupNorm crashes in the backward pass to its weight, if a channels-last input needs no gradient."""
    is_trained = torch.is_grad_enabled() and norm.affine and norm.weight.requires_grad
    return (inputs[0].contiguous(), *inputs[1:]) if is_trained and not inputs[0].requires_grad else inputs
