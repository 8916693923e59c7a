"""Measure ACT's gradient penalty, which controls ACT-Aug, with the discriminator alone against a fixed generator.

    python benchmarks/act_penalty.py IMAGES

IMAGES has 4,000 images or more. `blurred` fakes stand for an underfit generator. `real` fakes are other real images,
which a discriminator with 64 training images separates only by overfitting.
"""

import sys
from itertools import product
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from acc3d.act.adversary import ImageAdversary
from acc3d.act.config import ImageTrainingConfig
from acc3d.act.networks import build_discriminator
from acc3d.backbones.consistency import ConsistencyBackbone
from acc3d.data.image_dataset import ImageDataset
from acc3d.diffusion.losses import compute_discriminator_loss, compute_gradient_penalty
from acc3d.models.latents import to_normalized_tensor
from acc3d.rng import SeededRng
from acc3d.training.settings import load_settings

IMAGE_SIZE, BATCH_SIZE, STEP_COUNT, AVERAGED_PENALTY_COUNT = 8, 16, 321, 8


def measure_penalty(real_images: Tensor, fake_images: Tensor, overrides: list[str], probability: float) -> list[float]:
    """Train a discriminator, and return the means of its last penalties and of the classification losses with them."""
    torch.manual_seed(0)
    config = load_settings(
        ImageTrainingConfig, None, ["generator.widths=[16,16]", "generator.head_width=16", *overrides]
    )
    discriminator = build_discriminator(config.generator, config.discriminator)
    adversary = ImageAdversary(discriminator, ConsistencyBackbone(discriminator, None).create_denoiser(), config)
    adversary.extra_state["augmentation"][0] = probability
    optimizers, t, rows = adversary.build_optimizers(config.act), torch.full((BATCH_SIZE,), 80.0), []
    for step in range(STEP_COUNT):
        rng = SeededRng(step)
        batches = (x[rng.sample_integers(0, len(x) - 1, BATCH_SIZE), None] for x in (real_images, fake_images))
        real, fake = (adversary.prepare_input(x, x, t, rng) for x in batches)
        real.requires_grad_(step % config.act.penalty_every == 0)
        with adversary.enable_double_backward():
            real_logits, fake_logits = (adversary.compute_logits(x, t, {}, rng) for x in (real, fake))
        loss = compute_discriminator_loss(real_logits, fake_logits).mean()
        if real.requires_grad:
            penalty = config.act.penalty_weight * compute_gradient_penalty(real_logits, real).mean()
            rows.append([penalty.item(), loss.item()])
            loss = loss + penalty
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return torch.tensor(rows[-AVERAGED_PENALTY_COUNT:]).mean(dim=0).tolist()


def main() -> None:
    torch.set_flush_denormal(True)
    images = to_normalized_tensor(ImageDataset(Path(sys.argv[1]), IMAGE_SIZE).read_images(range(4000)))
    downsampled = interpolate(images[2000:], scale_factor=0.5, mode="area")
    blurred = interpolate(downsampled, scale_factor=2, mode="bilinear")
    cases = [("blurred", images[:2000], blurred, weight) for weight in (1, 10)]
    cases.append(("real", images[:64], images[2000:], 1))
    print("fakes", "penalty_weight", "optimizer", "probability", "penalty", "classification_loss", sep="\t")
    for (name, real, fake, weight), optimizer, probability in product(cases, ("muon", "radam"), (0, 1)):
        overrides = [f"act.penalty_weight={weight}", f"discriminator.optimizer={optimizer}"]
        results = measure_penalty(real, fake, overrides, probability)
        print(name, weight, optimizer, probability, *(f"{value:.3g}" for value in results), sep="\t", flush=True)


if __name__ == "__main__":
    main()
