"""The layers that the UNets derived from Stable Diffusion have in common, under diffusers' tensor names."""

from typing import Any

from diffusers import ConfigMixin, ModelMixin
from diffusers.models.embeddings import TimestepEmbedding, Timesteps
from diffusers.models.unets import unet_2d_blocks
from torch import Tensor, nn

from acc3d.models.transformer import SpatialTransformer

FEATURE_BLOCK_COUNT = 3  # the discriminators read the outputs of this many up blocks, the last ones


class StableDiffusionUNetBase(ModelMixin, ConfigMixin):
    """Builds stock diffusers blocks from `self.config`. A subclass adapts their transformers, and defines `forward`."""

    _supports_gradient_checkpointing = True

    def _adapt_transformer(self, transformer: Any) -> None:
        """Modify a new `SpatialTransformer` in place."""
        raise NotImplementedError

    def _build_input_layers(self) -> None:
        config, first_width = self.config, self.config.block_out_channels[0]
        self.conv_in = nn.Conv2d(config.in_channels, first_width, 3, padding=1)
        self.time_proj = Timesteps(first_width, config.flip_sin_to_cos, config.freq_shift)
        self.time_embedding = TimestepEmbedding(first_width, 4 * first_width)

    def _build_blocks(self) -> None:
        """Build the down, middle and up blocks, and the output layers."""
        config, widths = self.config, self.config.block_out_channels
        levels = range(len(widths))
        self.down_blocks: Any = nn.ModuleList(map(self._build_down_block, levels, config.down_block_types))
        self.mid_block: Any = self._adapt_block(
            unet_2d_blocks.UNetMidBlock2DCrossAttn(in_channels=widths[-1], **self._get_block_options(-1))
        )
        self.up_blocks: Any = nn.ModuleList(map(self._build_up_block, reversed(levels), config.up_block_types))
        self.conv_norm_out = nn.GroupNorm(config.norm_num_groups, widths[0], config.norm_eps)
        self.conv_out = nn.Conv2d(widths[0], config.out_channels, 3, padding=1)

    def _embed_timesteps(self, timestep: Tensor, sample: Tensor) -> Tensor:
        return self.time_embedding(self.time_proj(timestep.expand(len(sample))).to(sample.dtype))

    def _get_block_options(self, level: int) -> dict[str, Any]:
        config, head_counts = self.config, self.config.attention_head_dim
        return {
            "temb_channels": 4 * config.block_out_channels[0],
            "resnet_eps": config.norm_eps,
            "resnet_act_fn": "silu",
            "resnet_groups": config.norm_num_groups,
            "num_attention_heads": head_counts if isinstance(head_counts, int) else head_counts[level],
            "cross_attention_dim": config.cross_attention_dim or 1,  # the diffusers blocks require a value
            "use_linear_projection": config.use_linear_projection,
        }

    def _build_down_block(self, level: int, block_type: str) -> nn.Module:
        widths = self.config.block_out_channels
        block = unet_2d_blocks.get_down_block(
            block_type.replace("MV", ""),
            num_layers=self.config.layers_per_block,
            in_channels=widths[max(level - 1, 0)],
            out_channels=widths[level],
            add_downsample=level < len(widths) - 1,
            downsample_padding=1,
            attention_head_dim=1,
            **self._get_block_options(level),
        )
        return self._adapt_block(block)

    def _build_up_block(self, level: int, block_type: str) -> nn.Module:
        widths = self.config.block_out_channels
        block = unet_2d_blocks.get_up_block(
            block_type.replace("MV", ""),
            num_layers=self.config.layers_per_block + 1,
            in_channels=widths[max(level - 1, 0)],
            out_channels=widths[level],
            prev_output_channel=widths[min(level + 1, len(widths) - 1)],
            add_upsample=level > 0,
            attention_head_dim=1,
            **self._get_block_options(level),
        )
        return self._adapt_block(block)

    def _adapt_block(self, block: nn.Module) -> nn.Module:
        for transformer in getattr(block, "attentions", ()):
            transformer.__class__ = SpatialTransformer
            self._adapt_transformer(transformer)
        return block


def get_upsample_size(x: Tensor, skip_connections: list[Tensor]) -> tuple[int, ...] | None:
    """Return the size of the next skip connection if it is not twice that of `x`, as after halving an odd side."""
    if not skip_connections:
        return None
    target_size = tuple(skip_connections[-1].shape[2:])
    return None if target_size == (2 * x.shape[2], 2 * x.shape[3]) else target_size
