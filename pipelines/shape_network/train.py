"""Train the shape network on the samples of generate_samples.py, and write its weights into the package.

python pipelines/shape_network/train.py SAMPLE_DIRECTORY [--steps N] [--resume] [--output FILE]
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import save_file

from acc3d.reconstruct.any_rig.features import FEATURE_COUNT
from acc3d.reconstruct.any_rig.network import (
    LEVEL_LAYOUTS,
    WEIGHTS_PATH,
    build_levels,
    evaluate_network,
    load_weights,
)

CHANNEL_COUNTS = (16, 32, 40, 48)
INPUT_WIDTH = 32
TEMPERATURE = 0.5  # in cells: a signed distance divided by it is the logit of the occupancy
CROP_PROBABILITY, CROP_VOXEL_COUNT = 0.75, 7000
MOMENTUM = 0.95
REPORT_INTERVAL = 250


class GatherRows(torch.autograd.Function):
    """`network.gather_rows` for tensors. Its backward pass is a gather too, which is faster than a scatter."""

    @staticmethod
    def forward(context, values, indices, inverse_indices):
        context.tables, context.channel_count = (indices, inverse_indices), values.shape[1]
        return select_rows(values, indices)

    @staticmethod
    def backward(context, gradient):
        indices, inverse_indices = context.tables
        rows = gradient.reshape(-1, context.channel_count)
        if inverse_indices is not None:
            return select_rows(rows, inverse_indices), None, None
        tap_count = indices.shape[1]
        row_indices = torch.from_numpy(indices[:, ::-1] * tap_count + np.arange(tap_count))
        is_present = (row_indices < len(rows)).float()
        sums = torch.nn.functional.embedding_bag(
            row_indices.clamp(max=len(rows) - 1), rows, mode="sum", per_sample_weights=is_present
        )
        return sums, None, None


def select_rows(values: torch.Tensor, indices: np.ndarray) -> torch.Tensor:
    padded = torch.cat([values, torch.zeros_like(values[:1])])
    return torch.from_numpy(padded.numpy().take(indices, axis=0)).reshape(len(indices), -1)


def initialize_weights() -> dict[str, torch.Tensor]:
    layers = {"input": (FEATURE_COUNT, INPUT_WIDTH, 1.4), "embedding": (INPUT_WIDTH, CHANNEL_COUNTS[0], 1)}
    layers["output"] = CHANNEL_COUNTS[0], 1, 0.3
    for index, (width, (stencil, *block_counts)) in enumerate(zip(CHANNEL_COUNTS, LEVEL_LAYOUTS, strict=True)):
        for name, block_count in zip(("encoder", "decoder"), block_counts, strict=True):
            for block_index in range(block_count):
                layers[f"{name}.{index}.{block_index}.spatial"] = len(stencil) * width, width, 1.2
                layers[f"{name}.{index}.{block_index}.pointwise"] = width, width, 0.3
        if index:
            layers[f"down.{index - 1}"] = 8 * CHANNEL_COUNTS[index - 1], width, 1
            layers[f"up.{index - 1}"] = width, 8 * CHANNEL_COUNTS[index - 1], 0.3
    weights = {}
    for name, (input_width, output_width, gain) in layers.items():
        weight = torch.randn(input_width, output_width) * gain / input_width**0.5
        if name.startswith("up"):  # starts as nearest-neighbor upsampling, which has no checkerboard pattern
            weight = weight[:, : output_width // 8].repeat(1, 8)
        weights |= {f"{name}.weight": weight, f"{name}.bias": torch.zeros(output_width)}
    return weights


def load_sample(path: Path, rng: np.random.Generator) -> tuple[np.ndarray, torch.Tensor, torch.Tensor]:
    """Return the mask, the features and the true distances of a sample, mirrored, cropped and shifted at random."""
    with np.load(path) as sample:
        mask, features, distances = sample["mask"], sample["features"], sample["distances"]
    indices = np.full(mask.shape, -1, np.int32)
    indices[mask] = np.arange(len(features))
    indices = indices[:, :: rng.choice([-1, 1]), :: rng.choice([-1, 1])].transpose(0, *rng.permutation([1, 2]))
    if rng.random() < CROP_PROBABILITY:  # a horizontal slab teaches nearly as much, in half the time
        slab_height = int(len(indices) * min(CROP_VOXEL_COUNT / len(features), 1))
        center = np.nonzero(mask)[0][rng.integers(len(features))]
        indices = indices[max(center - slab_height // 2, 0) : center + slab_height // 2 + 1]
    indices = np.pad(indices, [(rng.integers(8), 0) for _ in range(3)], constant_values=-1)
    order = indices[indices >= 0]
    return indices >= 0, *(torch.from_numpy(values.take(order, axis=0)).float() for values in (features, distances))


def orthogonalize_update(update: torch.Tensor) -> torch.Tensor:
    """Return Muon's update (Jordan et al., 2024). torch's own runs in bfloat16, which most CPUs emulate."""
    is_tall = update.shape[0] > update.shape[1]
    matrix = (update.T if is_tall else update) / (update.norm() + 1e-9)
    for _ in range(4):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (-4.775 * gram + 2.0315 * gram @ gram) @ matrix
    return matrix.T if is_tall else matrix


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sample_directory", type=Path)
    parser.add_argument("--steps", type=int, default=3500, help="optimizer steps of one sample each (default: 3500)")
    parser.add_argument("--learning-rate", type=float, default=0.006, help="the peak for Muon (default: 0.006)")
    parser.add_argument("--resume", action="store_true", help="start from the package's weights")
    parser.add_argument("--output", type=Path, default=WEIGHTS_PATH)
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    rng = np.random.default_rng(args.steps)
    paths = sorted(args.sample_directory.glob("*.npz"))
    weights = {name: torch.tensor(values) for name, values in load_weights().items()} if args.resume else None
    weights = {name: values.requires_grad_() for name, values in (weights or initialize_weights()).items()}
    momenta = {name: torch.zeros_like(values) for name, values in weights.items()}
    errors = []
    for step in range(1, args.steps + 1):
        mask, features, distances = load_sample(paths[rng.integers(len(paths))], rng)
        predictions = evaluate_network(weights, features, build_levels(mask), GatherRows.apply)
        targets = torch.sigmoid(distances / TEMPERATURE)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(predictions / TEMPERATURE, targets)
        gradients = torch.autograd.grad(loss, list(weights.values()))
        # Normalizing each sample's gradient keeps the ambiguous samples from dominating.
        gradient_scale = 1 / torch.stack([gradient.norm() for gradient in gradients]).norm().clamp(min=1e-6)
        learning_rate = args.learning_rate * min(step / 50, 1.02 - step / args.steps)
        with torch.no_grad():
            for (name, weight), gradient in zip(weights.items(), gradients, strict=True):
                update = momenta[name].lerp_(gradient * gradient_scale, 1 - MOMENTUM)
                if weight.ndim == 2 and weight.shape[1] > 1:
                    weight.mul_(1 - 0.02 * learning_rate).sub_(orthogonalize_update(update), alpha=learning_rate)
                else:
                    weight.sub_(update / (update.norm() + 1e-9), alpha=learning_rate)
            is_in_hull, is_inside = features[:, 1] > 0, distances > 0
            errors.append([(((predictions > 0) & is_in_hull) != is_inside).sum(), (is_in_hull != is_inside).sum()])
        if step % REPORT_INTERVAL == 0 or step == args.steps:
            network_errors, hull_errors = np.array(errors[-REPORT_INTERVAL:]).T
            ratio = np.median(network_errors / np.maximum(hull_errors, 1))
            print(f"step {step}: {ratio:.3f} of the hull's wrong voxels, {time.process_time():.0f} s", flush=True)
            save_file({name: values.detach().half().numpy() for name, values in weights.items()}, args.output)


if __name__ == "__main__":
    main()
