"""Optimized forward passes for the blocks of the UNet and the VAE. All are exact up to rounding error.

`optimize_blocks` changes only the class or a flag of a block: no weight is copied, cached or renamed. A block falls
back to its plain forward pass when gradients are enabled, or an adapter, autocast or offloading affects its layers.
"""

from typing import Any

import torch
from diffusers import Transformer2DModel, UNet2DModel
from diffusers.models.autoencoders.vae import Decoder
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn
from torch.nn.functional import conv_transpose2d, silu

from acc3d.models.chunked_convolution import (
    Band,
    compute_group_norm_affine,
    compute_subpixel_taps,
    convolve_in_bands,
    to_channels_last,
)
from acc3d.models.cpu_runtime import BUFFER_POOL, is_plain_inference, supports_cpu_kernels
from acc3d.models.transformer import project_channels

MIN_WIDTH = 128  # narrower layers are not faster with these blocks
RECOMPILE_LIMIT = 128  # input shapes per block class. Era3D's resnets have about 20 per batch size


class FastGroupNorm(nn.GroupNorm):
    """A GroupNorm that keeps its precision on the channels-last tensors that the other blocks return on the CPU."""

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 4 or x.is_contiguous() or not supports_cpu_kernels(x):
            return super().forward(x)
        feature_maps = to_channels_last(x)
        scale, shift = compute_group_norm_affine(feature_maps, self)
        output = BUFFER_POOL.allocate(*feature_maps.shape, dtype=x.dtype)
        return torch.addcmul(shift, feature_maps, scale, out=output).movedim(-1, 1)


class FastResnet(ResnetBlock2D):
    """On the CPU, two convolutions fused with the normalizations, activations and additions."""

    def forward(self, x: Tensor, temb: Tensor | None) -> Tensor:
        if not supports_cpu_kernels(x, self.conv1, self.conv2, self.conv_shortcut):
            return super().forward(x, temb)
        feature_maps = to_channels_last(x)

        def get_residual(band: Band) -> Tensor:
            residual = feature_maps[band]
            return residual if self.conv_shortcut is None else project_channels(self.conv_shortcut, residual)

        if temb is None or self.time_emb_proj is None:
            hidden = convolve_in_bands(feature_maps, self.conv1, norm=self.norm1)
        else:
            shift = self.time_emb_proj(silu(temb))[:, None, None].expand(len(x), -1, -1, -1)
            hidden = convolve_in_bands(
                feature_maps, self.conv1, norm=self.norm1, get_addend=lambda band: shift[band[0]]
            )
        return convolve_in_bands(hidden, self.conv2, norm=self.norm2, get_addend=get_residual).movedim(-1, 1)


def convolve_subpixel(x: Tensor, conv: Any) -> Tensor:
    """Compute nearest upsampling followed by the 3 x 3 `conv` as one transposed convolution, in 4/9 of the FLOPs."""
    taps = compute_subpixel_taps(conv.weight).flip(2, 3).transpose(0, 1)
    return conv_transpose2d(x, taps.to(x.dtype), conv.bias, stride=2, padding=1)


class FastUpsample(Upsample2D):
    """Convolves the low-resolution input, without materializing the upsampled tensor."""

    def forward(self, x: Tensor, output_size: Any = None) -> Tensor:
        if output_size is not None or not is_plain_inference(x, self.conv):
            return super().forward(x, output_size)
        if supports_cpu_kernels(x):
            return convolve_in_bands(to_channels_last(x), self.conv, upsample=True).movedim(-1, 1)
        return convolve_subpixel(x, self.conv)


class FastDecoder(Decoder):
    """On the CPU, fuses the last normalization, activation and convolution, which run at the full resolution."""

    def forward(self, x: Tensor, latent_embeds: Tensor | None = None) -> Tensor:
        if latent_embeds is not None or not supports_cpu_kernels(x, self.conv_out):
            return super().forward(x, latent_embeds)
        x = self.mid_block(self.conv_in(x))
        for block in self.up_blocks:
            x = block(x)
        return convolve_in_bands(to_channels_last(x), self.conv_out, norm=self.conv_norm_out).movedim(-1, 1)


OPTIMIZED_CLASSES: dict[type, type[nn.Module]] = {  # by the class that they replace
    nn.GroupNorm: FastGroupNorm,
    ResnetBlock2D: FastResnet,
    Upsample2D: FastUpsample,
    Decoder: FastDecoder,
}


def _has_default_options(module: Any) -> bool:
    """Return whether the optimized class of `module` computes the same function."""
    if isinstance(module, ResnetBlock2D):
        is_additive = module.time_embedding_norm in ("default", "group") and module.output_scale_factor == 1
        has_silu = isinstance(module.nonlinearity, nn.SiLU) and not module.skip_time_act
        return is_additive and has_silu and not (module.up or module.down or module.dropout.p)
    if isinstance(module, Upsample2D):
        conv: Any = getattr(module, "conv", None)
        has_plain_conv = isinstance(conv, nn.Conv2d) and (conv.kernel_size, conv.padding) == ((3, 3), (1, 1))
        return has_plain_conv and getattr(conv, "bias", None) is not None and module.interpolate and module.norm is None
    if isinstance(module, Decoder):
        return isinstance(module.conv_norm_out, nn.GroupNorm)
    return module.affine


def optimize_blocks(model: Any, min_width: int = MIN_WIDTH) -> None:
    """Switch each block of a UNet or an `AutoencoderKL` to its optimized class, if that class implements its options.

    `model` is unchanged if it has a level narrower than `min_width`, or an activation other than SiLU.
    """
    config = model.config
    if isinstance(model, UNet2DModel):  # it keeps the rounding of stock diffusers, which sampling amplifies
        return
    if min(config.get("block_out_channels", [0])) < min_width or config.get("act_fn", "silu") != "silu":
        return
    for module in model.modules():
        if hasattr(module, "is_optimized"):  # acc3d's own blocks, of which an export has its own copies
            module.is_optimized = True
        elif type(module) in OPTIMIZED_CLASSES and _has_default_options(module):
            module.__class__ = OPTIMIZED_CLASSES[type(module)]


def compile_blocks(model: Any, **options: Any) -> None:
    """Convert convolutions to channels-last, and compile each block on first use. Equal shapes reuse compiled code."""
    dynamo_config = torch._dynamo.config
    dynamo_config.recompile_limit = max(dynamo_config.recompile_limit, RECOMPILE_LIMIT)
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
        elif isinstance(module, ResnetBlock2D | Upsample2D | Transformer2DModel):
            module.compile(dynamic=False, **options)
