"""The settings of `acc3d act train`. The defaults are a small model of 32 px images, for a CPU."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal

from acc3d.models.consistency_unet import GeneratorConfig
from acc3d.objectives.act import IF_ACT_DISCRIMINATOR, CommonActConfig
from acc3d.objectives.augment import AugmentConfig
from acc3d.settings.schema import POSITIVE, RESUMABLE, Requires
from acc3d.training.config import RunConfig

IF_DDPM = Requires(lambda config: config.discriminator.kind == "ddpm", "discriminator.kind=ddpm")
IF_PROJECTED = Requires(lambda config: config.discriminator.kind == "projected", "discriminator.kind=projected")
# Disabling augmentation is valid with no discriminator too.
IF_AUGMENTABLE = Requires(lambda config: config.act.w or not config.augment.enabled, "act.w is above 0")
IF_LPIPS = Requires(lambda config: config.act.distance == "lpips", "act.distance=lpips")


@dataclass(kw_only=True)
class DiscriminatorConfig:
    kind: Literal["ddpm", "projected"] = "ddpm"  # the generator's down path, or heads on a frozen pretrained network
    optimizer: Literal["radam", "muon"] = "muon"
    layers: Annotated[int, POSITIVE, IF_DDPM] = 1  # per level, for ddpm
    final_norm: Annotated[bool, IF_DDPM] = True  # for ddpm
    conditional: bool = False  # x_t is an additional input; for ddpm
    # a convolutional transformers model, on the Hub or in a directory
    backbone: Annotated[str, IF_PROJECTED] = "microsoft/resnet-50"
    backbone_size: Annotated[int, POSITIVE, IF_PROJECTED] = 224


@dataclass(kw_only=True)
class ImageActConfig(CommonActConfig):
    steps: int = 5500
    batch_size: int = 16
    learning_rate: float = 4e-3
    weight_decay: float = 0.0
    ema: float = 0.995
    s1: int = 10
    mu0: float = 0.1
    w: float = 0.04
    w_mid: float = 0.01
    discriminator_rate: float = 2e-3
    penalty_weight: float = 1.0
    gap_power: float = 0.75  # a pair's distance is divided by the gap between its times, to this power
    distance: Literal["pseudo_huber", "lpips"] = "pseudo_huber"
    lpips_size: Annotated[int, POSITIVE, IF_LPIPS] = 224  # both images are resized to this side length


@dataclass(kw_only=True)
class ImageTrainingConfig(RunConfig):
    presets: ClassVar[tuple[str, ...]] = ("act/*.yaml",)
    checkpoint_every: int = 500
    validate_every: int = 500
    # a directory of images, or an array file, which is recognized by its content if it moves
    data: Annotated[str | None, RESUMABLE] = None
    # The class directory of each label, which training records. Other directories follow in numeric order
    class_names: Annotated[list[str], RESUMABLE] = field(default_factory=list)
    flip: bool = True  # flip training images horizontally with probability 0.5
    generator: GeneratorConfig = field(default_factory=GeneratorConfig)
    discriminator: Annotated[DiscriminatorConfig, IF_ACT_DISCRIMINATOR] = field(default_factory=DiscriminatorConfig)
    augment: Annotated[AugmentConfig, IF_AUGMENTABLE] = field(default_factory=AugmentConfig)
    act: ImageActConfig = field(default_factory=ImageActConfig)

    def find_errors(self) -> Iterator[str]:
        yield from super().find_errors()
        if len(set(self.class_names)) < len(self.class_names):
            yield f"class_names must be distinct, not {self.class_names}"
        generator, level_count = self.generator, len(self.generator.widths)
        if not level_count or any(width < 1 or width % generator.groups for width in generator.widths):
            yield f"generator.widths must be multiples of generator.groups, not {generator.widths}"
        if not set(generator.attention) <= set(range(level_count)):
            yield f"generator.attention must name levels from 0 to {level_count - 1}, not {generator.attention}"
        if any(generator.widths[level] % generator.head_width for level in [*generator.attention, -1]):
            yield "the widths of the levels with attention, and the last, must be multiples of generator.head_width"
        if generator.size % 2**level_count:
            yield f"generator.size must be a multiple of {2**level_count}"
        if self.discriminator.conditional and self.discriminator.kind != "ddpm":
            yield "only the ddpm discriminator can be conditional"
