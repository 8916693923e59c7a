"""Optimizers, the learning rate schedule, and exponential moving averages (EMA) of weights."""

import copy
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from acc3d.objectives.config import StageConfig

INPUT_OUTPUT_LAYERS = (
    *("conv_in.", "class_embedding.linear_1.", "camera_embedding.linear_1."),
    *("conv_out.", "gates.", "linear_out."),
)
MAX_CHUNK_ELEMENTS = 2**23  # maximum number of elements in a batch of matrices that is orthogonalized


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Map all singular values of `matrices` (n, rows, columns) to about 1, by five quintic Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    """Orthogonalized Nesterov momentum (Jordan et al. 2024), scaled to use the same learning rates as AdamW.

    `torch.optim.Muon` does not support convolutions, and computes in bfloat16, which most CPUs only emulate.
    """

    def __init__(self, params: Iterable[Tensor], lr: float, weight_decay: float, momentum: float = 0.9) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            weights_by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    weights_by_shape[weight.shape].append(weight)
            for shape, weights in weights_by_shape.items():
                chunk_size = max(1, MAX_CHUNK_ELEMENTS // shape.numel())
                for start in range(0, len(weights), chunk_size):
                    self._update_chunk(weights[start : start + chunk_size], group)

    def _update_chunk(self, weights: list[Any], group: dict[str, Any]) -> None:
        """Update `weights` of equal shape as a batch. Separate updates would be limited by GPU kernel launches."""
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["average"] = torch.zeros_like(weight)
        momentum_buffers = [self.state[weight]["average"] for weight in weights]
        gradients = [weight.grad for weight in weights]
        torch._foreach_lerp_(momentum_buffers, gradients, 1 - group["momentum"])
        nesterov_momentum = torch.stack(gradients).lerp_(torch.stack(momentum_buffers), group["momentum"])
        updates = orthogonalize_matrices(nesterov_momentum.flatten(2))
        step_size = group["lr"] * 0.2 * max(updates.shape[1:]) ** 0.5
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(weights, updates.reshape(-1, *weights[0].shape).contiguous().unbind(), alpha=-step_size)


def get_trainable_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in module.named_parameters() if weight.requires_grad}


def build_optimizers(module: nn.Module, settings: StageConfig) -> list[torch.optim.Optimizer]:
    """Return AdamW or RAdam for all parameters, or Muon for the hidden-layer matrices and AdamW for the others."""
    muon_parameters: list[Tensor] = []
    other_parameters: list[Tensor] = []
    for name, weight in get_trainable_parameters(module).items():
        is_hidden_matrix = weight.ndim > 1 and not any(layer in name for layer in INPUT_OUTPUT_LAYERS)
        (muon_parameters if is_hidden_matrix and settings.optimizer == "muon" else other_parameters).append(weight)
    learning_rate, weight_decay = settings.learning_rate, settings.weight_decay
    if settings.optimizer == "radam":  # with ACT's betas
        options: dict[str, Any] = {"weight_decay": weight_decay, "decoupled_weight_decay": True}
        return [torch.optim.RAdam(other_parameters, learning_rate, (0.0, 0.99), **options)]
    optimizers: list[torch.optim.Optimizer] = []
    if muon_parameters:
        optimizers.append(Muon(muon_parameters, learning_rate, weight_decay))
    if other_parameters:
        optimizers.append(torch.optim.AdamW(other_parameters, learning_rate, weight_decay=weight_decay, fused=True))
    return optimizers


def compute_learning_rate_factor(step: int, settings: StageConfig) -> float:
    """Return the learning rate multiplier at `step`: linear warmup, a constant phase, then linear decay."""
    warmup_factor = (step + 1) / max(settings.ramp_steps, 1)
    decay_factor = (settings.steps - step) / max(settings.steps * settings.decay_share, 1)
    return min(warmup_factor, 1, decay_factor)


def create_frozen_copy(network: Any) -> Any:
    """Return a frozen copy of `network` that shares the memory of its non-trainable parameters."""
    shared_parameters = {id(weight): weight for weight in network.parameters() if not weight.requires_grad}
    return copy.deepcopy(network, shared_parameters).requires_grad_(False)


@torch.no_grad()
def update_ema(ema_model: nn.Module, network: nn.Module, decay: float) -> None:
    """Update `ema_model` with the trainable parameters of `network`."""
    ema_parameters, weights = dict(ema_model.named_parameters()), get_trainable_parameters(network)
    torch._foreach_lerp_([ema_parameters[name] for name in weights], [*weights.values()], 1 - decay)
