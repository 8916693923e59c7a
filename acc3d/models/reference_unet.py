"""Stable Diffusion's UNet with reference attention. Its config keys and tensor names are `UNet2DConditionModel`'s."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any, NamedTuple

import torch
from diffusers.configuration_utils import register_to_config
from torch import Tensor, nn
from torch.nn.functional import silu

from acc3d.models.transformer import Grouping, SpatialTransformer, add_context_and_feed_forward, add_sublayer
from acc3d.models.unet_base import FEATURE_BLOCK_COUNT, StableDiffusionUNetBase, get_upsample_size


class ReferenceUNetOutput(NamedTuple):
    sample: Tensor
    features: list[Tensor]  # the outputs of the last three up blocks, which the discriminators read


class ReferenceTransformer(SpatialTransformer):
    """A transformer whose self-attention also takes keys and values from the tokens of a reference image."""

    def forward(self, x: Tensor, context: Tensor, reference_tokens: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Return the output (b, c, h, w) and, without `reference_tokens`, the input (b, h·w, c) of the attention."""
        block, is_chunked = self.transformer_blocks[0], self.can_use_chunks(x)

        def attend_to_self(query_tokens: Tensor, *references: Tensor) -> Tensor:
            return block.attn1(query_tokens, torch.cat([query_tokens, *references], dim=1))

        tokens, width = self._operate_on_continuous_inputs(x)
        written_tokens = block.norm1(tokens) if reference_tokens is None else None
        references = [] if reference_tokens is None else [reference_tokens]
        grouping = Grouping(len(x), 1, 1, -1)
        tokens = add_sublayer(tokens, block.norm1, attend_to_self, grouping, *references, is_chunked=is_chunked)
        tokens = add_context_and_feed_forward(block, tokens, context, is_chunked)
        return self._get_output_for_continuous_inputs(tokens, x, len(x), x.shape[2], x.shape[3], width), written_tokens


class ReferenceUNet(StableDiffusionUNetBase):
    """Runs on the reference (the write pass), then on the sample (the read pass). The defaults are Zero123++'s.

    The written tokens are return values and arguments, never module state, so gradients flow through both passes,
    and gradient checkpointing recomputes a layer from the same tokens.
    """

    @register_to_config
    def __init__(
        self,
        in_channels: int = 4,
        out_channels: int = 4,
        block_out_channels: Sequence[int] = (320, 640, 1280, 1280),
        down_block_types: Sequence[str] = (*3 * ["CrossAttnDownBlock2D"], "DownBlock2D"),
        up_block_types: Sequence[str] = ("UpBlock2D", *3 * ["CrossAttnUpBlock2D"]),
        layers_per_block: int = 2,
        attention_head_dim: int | Sequence[int] = (5, 10, 20, 20),
        cross_attention_dim: int = 1024,
        use_linear_projection: bool = True,
        norm_num_groups: int = 32,
        norm_eps: float = 1e-5,
        flip_sin_to_cos: bool = True,
        freq_shift: int = 0,
    ) -> None:
        super().__init__()
        if not use_linear_projection:
            raise ValueError("ReferenceUNet requires use_linear_projection=True")
        self.gradient_checkpointing = False
        self._build_input_layers()
        self._build_blocks()

    def _adapt_transformer(self, transformer: Any) -> None:
        transformer.__class__ = ReferenceTransformer

    def forward(
        self, sample: Tensor, timestep: Tensor, encoder_hidden_states: Tensor, reference: Tensor
    ) -> ReferenceUNetOutput:
        """Denoise `sample`. `reference` is already noised to `timestep`, which is scalar or per row."""
        embedding = self._embed_timesteps(timestep, sample)
        _, reference_tokens = self._run_pass(reference, embedding, encoder_hidden_states, None)
        features, _ = self._run_pass(sample, embedding, encoder_hidden_states, reference_tokens)
        output = self.conv_out(silu(self.conv_norm_out(features[-1])))
        return ReferenceUNetOutput(output, features[-FEATURE_BLOCK_COUNT:])

    def _run_pass(
        self, x: Tensor, embedding: Tensor, context: Tensor, reference_tokens: list[Tensor] | None
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return each up block's output and, if `reference_tokens` is None, each self-attention's input."""
        reference_iterator = iter(reference_tokens or repeat(None))
        written_tokens = []

        def run_layer(block: Any, index: int, x: Tensor) -> Tensor:
            x = self._call_module(block.resnets[index], x, embedding)
            if index < len(getattr(block, "attentions", ())):
                x, tokens = self._call_module(block.attentions[index], x, context, next(reference_iterator))
                if reference_tokens is None:
                    written_tokens.append(tokens)
            return x

        x = self.conv_in(x)
        skip_connections = [x]
        for block in self.down_blocks:
            for index in range(len(block.resnets)):
                x = run_layer(block, index, x)
                skip_connections.append(x)
            for downsampler in block.downsamplers or ():
                x = downsampler(x)
                skip_connections.append(x)
        for index in range(len(self.mid_block.resnets)):
            x = run_layer(self.mid_block, index, x)
        features = []
        for block in self.up_blocks:
            for index in range(len(block.resnets)):
                x = run_layer(block, index, torch.cat([x, skip_connections.pop()], dim=1))
            for upsampler in block.upsamplers or ():
                x = upsampler(x, get_upsample_size(x, skip_connections))
            features.append(x)
        return features, written_tokens

    def _call_module(self, module: nn.Module, *inputs: Tensor | None) -> Any:
        if self.gradient_checkpointing and torch.is_grad_enabled():
            return self._gradient_checkpointing_func(module, *inputs)
        return module(*inputs)
