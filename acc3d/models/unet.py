"""The multi-view UNet. Its config keys and tensor names are those of Era3D's and Wonder3D's checkpoints."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import torch
from diffusers.configuration_utils import register_to_config
from diffusers.models.embeddings import TimestepEmbedding
from torch import Tensor, nn
from torch.nn.functional import silu

from acc3d.models.attention import DenseMultiViewBlock, MultiViewBlock
from acc3d.models.unet_base import FEATURE_BLOCK_COUNT, StableDiffusionUNetBase, get_upsample_size

Rows = Annotated[Tensor, "(domain object view) ..."]


class UNetOutput(NamedTuple):
    sample: Rows
    pose: Annotated[Tensor, "object 2"] | None  # elevation in radians, and 24 / focal length in mm
    features: list[Rows]  # the outputs of the last three up blocks, which the discriminators read


class PoseRegressor(nn.Module):
    """A residual MLP from a view's pooled features to one scalar."""

    def __init__(self, in_features: int, width: int, depth: int) -> None:
        super().__init__()
        self.linear_in = nn.Sequential(nn.Linear(in_features, width), nn.SiLU())
        self.blocks: Any = nn.ModuleList(
            nn.ModuleDict({"linear1": nn.Linear(width, width), "linear2": nn.Linear(width, width)})
            for _ in range(depth)
        )
        self.linear_out = nn.Linear(width, 1)

    def forward(self, x: Tensor) -> Tensor:
        x = self.linear_in(x)
        for block in self.blocks:
            x = silu(x + block.linear2(silu(block.linear1(x))))
        return self.linear_out(x)


class Shortcut(nn.Module):
    """A gated sum of the noisy latents and the condition latents, whose detail a narrow network would blur."""

    def __init__(self, width: int, embedding_width: int, channel_count: int) -> None:
        super().__init__()
        self.by_place = nn.Conv2d(width, 2 * channel_count, 1)
        self.by_picture = nn.Linear(embedding_width, 2 * channel_count)

    def forward(self, sample: Rows, features: Rows, embedding: Rows) -> Rows:
        gates = self.by_place(features) + self.by_picture(silu(embedding))[..., None, None]
        gated_noisy, gated_condition = (gates * sample[:, : gates.shape[1]]).chunk(2, dim=1)
        return gated_noisy + gated_condition


class MultiViewUNet(StableDiffusionUNetBase):
    """Standard diffusers blocks with multi-view attention, and optional regression of the input's camera.

    The defaults are Era3D's. `attention_head_dim` is the number of heads at each level, as in diffusers. If
    `cross_attention_dim` is None there is no prompt attention. `gated_shortcut` is acc3d's addition, for small models.
    `cd_attention_mid` selects Wonder3D's transformer block.
    """

    @register_to_config
    def __init__(
        self,
        sample_size: int = 64,
        in_channels: int = 8,
        out_channels: int = 4,
        block_out_channels: Sequence[int] = (320, 640, 1280, 1280),
        down_block_types: Sequence[str] = (*3 * ["CrossAttnDownBlockMV2D"], "DownBlock2D"),
        up_block_types: Sequence[str] = ("UpBlock2D", *3 * ["CrossAttnUpBlockMV2D"]),
        layers_per_block: int = 2,
        attention_head_dim: int | Sequence[int] = (5, 10, 20, 20),
        cross_attention_dim: int | None = 1024,
        projection_class_embeddings_input_dim: int = 2048,
        norm_num_groups: int = 32,
        norm_eps: float = 1e-5,
        flip_sin_to_cos: bool = True,
        freq_shift: int = 0,
        num_views: int = 6,
        regress_elevation: bool = True,
        regress_focal_length: bool = True,
        num_regress_blocks: int = 3,
        regress_hidden_dim: int = 1280,
        gated_shortcut: bool = False,
        use_linear_projection: bool = True,
        cd_attention_mid: bool = False,
    ) -> None:
        super().__init__()
        first_width, last_width = block_out_channels[0], block_out_channels[-1]
        self._build_input_layers()
        self.class_embedding = TimestepEmbedding(projection_class_embeddings_input_dim, 4 * first_width)
        self._build_blocks()
        self.gates = Shortcut(first_width, 4 * first_width, out_channels) if gated_shortcut else None
        self.regresses_pose = regress_elevation and regress_focal_length
        if self.regresses_pose:
            self.elevation_regressor = PoseRegressor(2 * last_width, regress_hidden_dim, num_regress_blocks)
            self.focal_regressor = PoseRegressor(2 * last_width, regress_hidden_dim, num_regress_blocks)
            self.camera_embedding = TimestepEmbedding(4, 4 * first_width)

    def _adapt_transformer(self, transformer: Any) -> None:
        config = self.config
        block_class = DenseMultiViewBlock if config.cd_attention_mid else MultiViewBlock
        transformer.transformer_blocks[0] = block_class(
            transformer.inner_dim, transformer.num_attention_heads, config.num_views, config.cross_attention_dim
        )

    def forward(
        self, sample: Rows, timestep: Tensor, encoder_hidden_states: Rows | None, class_labels: Rows
    ) -> UNetOutput:
        """Denoise `sample`: noisy and condition latents, stacked along channels. `timestep` is scalar or per row."""

        def get_prompt_kwargs(block: nn.Module) -> dict[str, Any]:
            return {"encoder_hidden_states": encoder_hidden_states} if hasattr(block, "attentions") else {}

        embedding = self._embed_timesteps(timestep, sample) + self.class_embedding(class_labels)

        x = self.conv_in(sample)
        skip_connections = [x]
        for block in self.down_blocks:
            x, block_outputs = block(x, temb=embedding, **get_prompt_kwargs(block))
            skip_connections += block_outputs
        x = self.mid_block(x, temb=embedding, **get_prompt_kwargs(self.mid_block))

        pose = self._regress_pose(x.detach()) if self.regresses_pose else None
        if pose is not None:
            camera_embedding = self.camera_embedding(torch.cat([pose.sin(), pose.cos()], dim=1))
            embedding = embedding + camera_embedding.repeat_interleave(self.config.num_views, dim=0).repeat(2, 1)

        features = []
        for block in self.up_blocks:
            block_skips = skip_connections[-len(block.resnets) :]
            skip_connections = skip_connections[: -len(block.resnets)]
            upsample_size = get_upsample_size(x, skip_connections)
            x = block(x, block_skips, embedding, upsample_size=upsample_size, **get_prompt_kwargs(block))
            features.append(x)
        x = silu(self.conv_norm_out(x))
        output = self.conv_out(x) if self.gates is None else self.conv_out(x) + self.gates(sample, x, embedding)
        return UNetOutput(output, pose, features[-FEATURE_BLOCK_COUNT:])

    def _regress_pose(self, x: Rows) -> Tensor:
        view_features = torch.cat(x.mean(dim=(2, 3)).chunk(2), dim=1)
        view_poses = torch.cat([self.elevation_regressor(view_features), self.focal_regressor(view_features)], dim=1)
        return view_poses.reshape(-1, self.config.num_views, 2).mean(dim=1)
