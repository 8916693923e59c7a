"""The training loop that all objectives use."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator

import torch
from accelerate import Accelerator
from torch import Tensor

from acc3d.errors import Acc3DError
from acc3d.objectives.base import Losses, Objective, TrainableModule
from acc3d.objectives.optimizers import compute_learning_rate_factor, get_trainable_parameters
from acc3d.rng import SeededRng, get_example_index
from acc3d.training.precision import create_autocast, select_precision

logger = logging.getLogger(__name__)

MAX_SKIPPED_UPDATES = 20  # consecutive non-finite updates; more than the fp16 loss scale needs to decrease to 1


def run_updates(
    objective: Objective, accelerator: Accelerator, steps: range, seed: int, precision: str = "fp32"
) -> Iterator[dict[str, float]]:
    """Run one update for each of `steps`, and yield its mean losses and gradient norms.

    A micro-batch's data and noise are determined by `seed` and `objective.position`, so a run resumes exactly.
    """
    settings, use_loss_scaling, skip_count = objective.settings, precision == "fp16", 0
    device = next(objective.network.parameters()).device
    autocast = create_autocast(device, select_precision(precision, objective.network))
    for step in steps:
        means: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=device))
        for _ in range(settings.accumulate):
            shared_key = (seed, objective.name, int(objective.position)) if accelerator.num_processes > 1 else None
            start_position = int(objective.position) + accelerator.process_index * settings.batch_size
            objective.position += accelerator.num_processes * settings.batch_size
            indices = [
                get_example_index(start_position + i, objective.epoch_size, seed, objective.name)
                for i in range(settings.batch_size)
            ]
            rng = SeededRng(seed, objective.name, start_position, shared_key=shared_key)
            loss_groups = objective.compute_losses(indices, step, rng)
            while (loss_group := autocast(next)(loss_groups, None)) is not None:
                losses = {name: terms for name, terms in loss_group.items() if objective.is_update_step(name, step)}
                for term, mean in _backpropagate_losses(objective, losses, use_loss_scaling).items():
                    means[term] += mean
        for name, trainable_module in objective.trainable_modules.items():
            if weights := [weight for weight in trainable_module.module.parameters() if weight.grad is not None]:
                _average_gradients(weights, accelerator)
                means[f"{name}_grad_norm"] = _step_optimizers(
                    objective, trainable_module, weights, step, use_loss_scaling
                )
        reduced_means = accelerator.reduce(torch.stack([*means.values()]), "mean")
        metrics = dict(zip(means, reduced_means.tolist(), strict=True))
        objective.finish_update(step, metrics)

        skip_count = 0 if all(map(math.isfinite, metrics.values())) else skip_count + 1
        if skip_count >= min(MAX_SKIPPED_UPDATES, settings.steps):
            raise Acc3DError(
                f"the {objective.name} stage diverged at update {step + 2 - skip_count}. Its checkpoints are valid: "
                f"run again with a lower {objective.name}.learning_rate to resume from the latest"
            )
        if skip_count and not use_loss_scaling:
            logger.warning("Skipped update %d of %s: a gradient was not finite", step + 1, objective.name)
        yield metrics


def _backpropagate_losses(objective: Objective, losses: Losses, use_loss_scaling: bool) -> dict[str, Tensor]:
    """Accumulate gradients, and return each term's contribution to its mean over the update.

    Each loss is backpropagated only to the parameters of its own module.
    """
    means: dict[str, Tensor] = {}
    accumulation_steps = objective.settings.accumulate
    for backward_count, (name, terms) in enumerate(reversed(losses.items()), start=1):
        trainable_module = objective.trainable_modules[name]
        total_loss = torch.stack([(weight * values.float()).mean() for weight, values in terms.values()]).sum()
        total_loss = (
            trainable_module.scaler.scale(total_loss) if use_loss_scaling else total_loss
        ) / accumulation_steps
        total_loss.backward(
            inputs=list(get_trainable_parameters(trainable_module.module).values()),
            retain_graph=backward_count < len(losses),
        )
        means |= {term: values.detach().float().mean() / accumulation_steps for term, (_, values) in terms.items()}
    return means


def _average_gradients(weights: list[torch.nn.Parameter], accelerator: Accelerator) -> None:
    """Average the gradients over all processes. DDP allows one forward pass per backward; objectives run several."""
    if accelerator.num_processes > 1:
        gradients = [weight.grad.flatten() for weight in weights if weight.grad is not None]
        flat_gradients = accelerator.reduce(torch.cat(gradients), "mean")
        for weight, mean in zip(weights, flat_gradients.split([weight.numel() for weight in weights]), strict=True):
            weight.grad = mean.view_as(weight)


def _step_optimizers(
    objective: Objective,
    trainable_module: TrainableModule,
    weights: list[torch.nn.Parameter],
    step: int,
    use_loss_scaling: bool,
) -> Tensor:
    """Step the optimizers, unless the gradient is not finite, and return the gradient norm.

    `GradScaler.step` would skip each optimizer separately, but clipping spreads one's overflow to all of them.
    """
    if use_loss_scaling:
        for optimizer in trainable_module.optimizers:
            trainable_module.scaler.unscale_(optimizer)
    gradient_norm = torch.nn.utils.clip_grad_norm_(weights, objective.settings.max_grad_norm or math.inf)
    for optimizer in trainable_module.optimizers:
        for group in optimizer.param_groups:
            group["lr"] = optimizer.defaults["lr"] * compute_learning_rate_factor(step, objective.settings)
        if gradient_norm.isfinite():
            optimizer.step()
        optimizer.zero_grad()
    if use_loss_scaling:
        trainable_module.scaler.update()
    return gradient_norm
