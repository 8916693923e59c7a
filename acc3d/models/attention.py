"""The transformer blocks that attend across an object's 12 images."""

from typing import Any

from diffusers.models.attention import FeedForward
from diffusers.models.attention_processor import Attention
from torch import Tensor, nn

from acc3d.models.cpu_runtime import supports_cpu_kernels
from acc3d.models.transformer import Grouping, Tokens, add_context_and_feed_forward, add_sublayer


class CrossViewBlock(nn.Module):
    """A replacement for `BasicTransformerBlock`, for images in the order (domain object view)."""

    is_optimized = False
    norm3: nn.LayerNorm

    def list_self_attentions(self, token_count: int) -> list[tuple[nn.Module, nn.Module, Grouping]]:
        """Return each self-attention's norm, layer and grouping, for images of `token_count` tokens."""
        raise NotImplementedError

    def forward(
        self, x: Tokens, attention_mask: None, encoder_hidden_states: Tensor | None, *_: Any, **__: Any
    ) -> Tokens:
        is_chunked = self.is_optimized and supports_cpu_kernels(x, self.norm3)
        for norm, attention, grouping in self.list_self_attentions(x.shape[1]):
            x = add_sublayer(x, norm, attention, grouping, is_chunked=is_chunked)
        return add_context_and_feed_forward(self, x, encoder_hidden_states, is_chunked)


def group_domains(token_count: int) -> Grouping:
    """Group the tokens of each view's normal map and color image into one sequence."""
    return Grouping(1, 2, -1, token_count)


class MultiViewBlock(CrossViewBlock):
    """Era3D's block: joint, row-wise and prompt attention, then a feed-forward layer."""

    def __init__(self, width: int, head_count: int, view_count: int, prompt_width: int | None) -> None:
        super().__init__()
        self.views = view_count
        attention_options = {"query_dim": width, "heads": head_count, "dim_head": width // head_count}
        self.norm1, self.attn1 = nn.LayerNorm(width), Attention(**attention_options)
        self.norm_mv, self.attn_mv = nn.LayerNorm(width), Attention(**attention_options)
        if prompt_width:
            self.norm2 = nn.LayerNorm(width)
            self.attn2 = Attention(cross_attention_dim=prompt_width, **attention_options)
        self.norm3, self.ff = nn.LayerNorm(width), FeedForward(width)

    def list_self_attentions(self, token_count: int) -> list[tuple[nn.Module, nn.Module, Grouping]]:
        """Equal rows of all views form one sequence: for level orthographic cameras they share an epipolar plane."""
        side_length = round(token_count**0.5)
        rows = Grouping(-1, self.views, side_length, side_length)
        return [(self.norm1, self.attn1, group_domains(token_count)), (self.norm_mv, self.attn_mv, rows)]


class DenseMultiViewBlock(CrossViewBlock):
    """Wonder3D's block: attention over all tokens of a domain's views, joint and image attention, then feed-forward."""

    def __init__(self, width: int, head_count: int, view_count: int, prompt_width: int) -> None:
        super().__init__()
        self.view_count = view_count
        attention_options = {"query_dim": width, "heads": head_count, "dim_head": width // head_count}
        self.norm1, self.attn1 = nn.LayerNorm(width), Attention(**attention_options)
        self.norm_joint_mid, self.attn_joint_mid = nn.LayerNorm(width), Attention(**attention_options)
        self.norm2, self.attn2 = nn.LayerNorm(width), Attention(cross_attention_dim=prompt_width, **attention_options)
        self.norm3, self.ff = nn.LayerNorm(width), FeedForward(width)

    def list_self_attentions(self, token_count: int) -> list[tuple[nn.Module, nn.Module, Grouping]]:
        views = Grouping(-1, self.view_count, 1, token_count)
        return [(self.norm1, self.attn1, views), (self.norm_joint_mid, self.attn_joint_mid, group_domains(token_count))]
