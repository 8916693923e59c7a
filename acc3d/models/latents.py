"""Encoding and decoding of images with `AutoencoderKL` or `PatchCodec`, in chunks that bound memory use."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from acc3d.models.cpu_runtime import BUFFER_POOL

# Pixels per forward pass of the codec. Stable Diffusion's VAE needs about 1 GB per 512 x 512 pixels in float32.
CPU_CHUNK_PIXELS, GPU_CHUNK_PIXELS = 2 * 512 * 512, 4 * 512 * 512


def get_vae_scale_factor(vae: Any) -> int:
    return vae.config.get("patch_size") or 2 ** (len(vae.config.block_out_channels) - 1)


def iterate_offload_hooks(model: Any) -> Iterator[Any]:
    """Yield accelerate's hooks that move `model` or its layers to a device. Without CPU offload there are none."""
    for module in model.modules() if hasattr(model, "_hf_hook") else ():
        hook = getattr(module, "_hf_hook", None)
        for member in getattr(hook, "hooks", [hook]):
            if getattr(member, "execution_device", None) is not None:
                yield member


def get_execution_device(model: Any) -> torch.device:
    """Return the device on which `model` computes. With CPU offload, `model.device` is the CPU or meta instead."""
    hook = next(iterate_offload_hooks(model), None)
    return torch.device(hook.execution_device) if hook else model.device


def to_normalized_tensor(images: NDArray[np.uint8] | Tensor) -> Tensor:
    """Convert 8-bit RGB `images` (..., S, S, 3) to a tensor (..., 3, S, S) in [-1, 1]."""
    return torch.asarray(images, copy=True).movedim(-1, -3) / 255 * 2 - 1


def run_with_float32_fallback(model: Any, forward: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """Return `forward(inputs)` in float32, where `forward` runs `model` on a batch.

    Samples that overflow a float16 `model` are run again in float32, one at a time. `force_upcast` is not read: it is
    on by default, and would slow down every VAE, including those that never overflow.
    """

    def run_batch(batch: Tensor) -> Tensor:
        # Not channels-last: there the CPU's GroupNorm loses precision on a mostly white image.
        return forward(batch.to(get_execution_device(model), model.dtype).contiguous()).float()

    outputs = run_batch(inputs)
    if model.dtype != torch.float16 or outputs.isfinite().all():
        return outputs
    is_finite = outputs.isfinite().flatten(1).all(dim=1).tolist()
    try:
        model.float()
        samples = zip(inputs.split(1), outputs.split(1), is_finite, strict=True)
        return torch.cat([output if finite else run_batch(sample) for sample, output, finite in samples])
    finally:
        model.half()


def _split_batch(vae: Any, batch: Tensor, image_size: int) -> list[Tensor]:
    chunk_pixels = CPU_CHUNK_PIXELS if get_execution_device(vae).type == "cpu" else GPU_CHUNK_PIXELS
    chunk_size = max(1, chunk_pixels // image_size**2)
    return list(batch.flatten(0, -4).split(chunk_size))


@torch.no_grad()
@BUFFER_POOL.activate()
def encode_images(vae: Any, images: Tensor) -> Tensor:
    """Return the scaled posterior mean (..., c, h, w), in float32, of `images` (..., 3, S, S) in [-1, 1]."""
    chunks = _split_batch(vae, images, images.shape[-1])
    means = [run_with_float32_fallback(vae, lambda x: vae.encode(x).latent_dist.mode(), chunk) for chunk in chunks]
    return torch.cat(means).unflatten(0, images.shape[:-3]) * vae.config.scaling_factor


@torch.no_grad()
@BUFFER_POOL.activate()
def decode_latents(vae: Any, latents: Tensor, device: str | torch.device = "cpu") -> Tensor:
    """Decode `latents` (..., c, h, w) to RGB images (..., S, S, 3) in [0, 1], on `device`."""
    chunks = _split_batch(vae, latents / vae.config.scaling_factor, latents.shape[-1] * get_vae_scale_factor(vae))
    decoded_chunks = (run_with_float32_fallback(vae, lambda z: vae.decode(z).sample, chunk) for chunk in chunks)
    images = torch.cat([chunk.to(device) for chunk in decoded_chunks])
    return (images / 2 + 0.5).clamp(0, 1).movedim(1, -1).unflatten(0, latents.shape[:-3])


def to_uint8_array(images: Tensor) -> NDArray[np.uint8]:
    return (images * 255 + 0.5).to(torch.uint8).contiguous().cpu().numpy()
