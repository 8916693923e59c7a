"""The network that `acc3d act train` creates: a stock `UNet2DModel`, and its settings."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from diffusers import UNet2DModel

from acc3d.settings.schema import POSITIVE


@dataclass(kw_only=True)
class GeneratorConfig:
    size: Annotated[int, POSITIVE] = 32  # images are center-cropped and resized to this side length
    classes: int = 0  # the number of classes; above 0, the model is class-conditional
    widths: list[int] = field(default_factory=lambda: [16, 16, 32, 64])
    # the indices of the levels with attention; the middle block always has it
    attention: list[int] = field(default_factory=list)
    layers: Annotated[int, POSITIVE] = 1  # per level
    head_width: Annotated[int, POSITIVE] = 32
    groups: Annotated[int, POSITIVE] = 4  # GroupNorm's group count
    scale_shift: bool = True  # the time embedding scales each block's features as well as shifting them


def build_unet(config: GeneratorConfig, **overrides: Any) -> Any:
    block_templates = ["Attn" * (level in config.attention) + "{}Block2D" for level in range(len(config.widths))]
    options = {
        "sample_size": config.size,
        "block_out_channels": config.widths,
        "down_block_types": [template.format("Down") for template in block_templates],
        "up_block_types": [template.format("Up") for template in reversed(block_templates)],
        "layers_per_block": config.layers,
        "attention_head_dim": config.head_width,
        "norm_num_groups": config.groups,
        "num_class_embeds": config.classes or None,
        "resnet_time_scale_shift": "scale_shift" if config.scale_shift else "default",
    }
    return UNet2DModel(**options | overrides)
