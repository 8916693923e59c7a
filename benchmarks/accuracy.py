"""Measure the PSNR of acc3d's CPU inference against stock float32 modules, on pretrained weights.

python benchmarks/accuracy.py IMAGE... [--size 256]

Each image goes through Stable Diffusion's VAE. The UNet is the CIFAR-10 DDPM's, with 1, 2 and 20 steps.
"""

import argparse
import copy
from contextlib import nullcontext

import diffusers
import numpy as np
import torch
from PIL import Image, ImageOps
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from acc3d import Acc3DPipeline
from acc3d.devices import has_native_bfloat16
from acc3d.images import composite_on_white
from acc3d.models.latents import decode_latents, encode_images, to_normalized_tensor
from acc3d.models.optimized_blocks import optimize_blocks

VAE, UNET = "stabilityai/sd-vae-ft-mse", "google/ddpm-cifar10-32"
TIMESTEPS = ([600], [500, 150], [2 * step**2 for step in range(20, 0, -1)])


class Bfloat16Emulation(TorchFunctionMode):
    """Computes products of bfloat16 operands in float32 and rounds the result, as bfloat16 instructions do."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        is_product = func in (functional.conv2d, functional.linear, functional.scaled_dot_product_attention)
        if is_product and args[0].dtype == torch.bfloat16:
            return func(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs or {}).bfloat16()
        return func(*args, **kwargs or {})


def compute_psnr(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    return -10 * (actual - expected).square().flatten(1).mean(1).log10()


def measure_vae(image_paths: list[str], size: int) -> None:
    reference = diffusers.AutoencoderKL.from_pretrained(VAE)
    optimized = {dtype: copy.deepcopy(reference).type(dtype) for dtype in (torch.float32, torch.bfloat16)}
    for vae in optimized.values():
        optimize_blocks(vae)
    for path in image_paths:
        rgba = ImageOps.fit(Image.open(path).convert("RGBA"), (size, size))
        image = to_normalized_tensor(composite_on_white(np.asarray(rgba))[None])
        latents = encode_images(reference, image)
        expected = decode_latents(reference, latents)
        for dtype, vae in optimized.items():
            decoded = compute_psnr(decode_latents(vae, latents), expected).item()
            round_trip = compute_psnr(decode_latents(vae, encode_images(vae, image)), expected).item()
            print(f"{path}, {dtype}: decoder {decoded:.1f} dB, encoder and decoder {round_trip:.1f} dB", flush=True)


def measure_unet(image_count: int) -> None:
    pipelines = [Acc3DPipeline.from_pretrained(UNET, device="cpu", precision=name) for name in ("bf16", "fp32")]
    for timesteps in TIMESTEPS:
        options = {"batch_size": image_count, "timesteps": timesteps, "output_type": "pt"}
        images = [pipeline(generator=torch.Generator().manual_seed(0), **options).images for pipeline in pipelines]
        psnr = compute_psnr(*images)
        print(f"UNet, bfloat16, {len(timesteps)} steps: mean {psnr.mean():.1f} dB, minimum {psnr.min():.1f} dB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", nargs="+", metavar="IMAGE")
    parser.add_argument("--size", type=int, default=256)
    parser.add_argument("--samples", type=int, default=4, help="of the UNet")
    args = parser.parse_args()
    is_native = has_native_bfloat16(torch.device("cpu"))
    if not is_native:
        torch.set_num_threads(1)  # the emulation applies only to its own thread
    print(f"bfloat16 is {'native' if is_native else 'emulated'}")
    with nullcontext() if is_native else Bfloat16Emulation():
        measure_unet(args.samples)
        measure_vae(args.images, args.size)


if __name__ == "__main__":
    main()
