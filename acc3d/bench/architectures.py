"""The published models that `acc3d bench` rebuilds, and what their authors' pipelines compute."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch

from acc3d.backbones.base import Backbone
from acc3d.backbones.era3d import Era3DBackbone
from acc3d.backbones.wonder3d import Wonder3DBackbone
from acc3d.backbones.zero123plus import Zero123PlusBackbone
from acc3d.cameras import IMAGES_PER_OBJECT
from acc3d.errors import Acc3DError
from acc3d.models.component_loader import STABLE_DIFFUSION_WIDTHS
from acc3d.models.conditioners import ClipConditioner
from acc3d.models.image_preprocessing import ImagePreprocessor
from acc3d.models.prompts import PROMPT_TOKEN_COUNT
from acc3d.models.reference_unet import ReferenceUNet
from acc3d.models.unet import MultiViewUNet
from acc3d.models.wonder3d_conditioner import LABEL_WIDTH, Wonder3DConditioner
from acc3d.models.zero123plus_conditioner import Zero123PlusConditioner
from acc3d.training.config import LoraConfig

VIT_H = {"hidden_size": 1280, "intermediate_size": 5120, "num_hidden_layers": 32, "num_attention_heads": 16}
VIT_L = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
TINY_VIT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TINY_UNET = {  # the smallest that exercises the same code paths
    "block_out_channels": (128, 128),
    "down_block_types": ("DownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "UpBlock2D"),
    "layers_per_block": 1,
    "attention_head_dim": (2, 2),
    "cross_attention_dim": 32,
}
CLIP_PREPROCESSOR = ImagePreprocessor(224, 224, [0.5] * 3, [0.25] * 3)


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A model's dimensions, and the work of its authors' pipeline."""

    backbone_class: type[Backbone]
    unet_class: Any
    unet: dict[str, Any] = field(default_factory=dict)  # overrides of the defaults of `unet_class`
    dry_run_unet: dict[str, Any] = field(default_factory=dict)  # further overrides, besides `TINY_UNET`
    clip: dict[str, Any]
    vae_widths: tuple[int, ...] = STABLE_DIFFUSION_WIDTHS
    scheduler: dict[str, Any] = field(default_factory=dict)  # overrides of Era3D's settings
    create_conditioner: Callable[[Any, int], Any]  # from the UNet and `pixels_per_latent`
    lora: LoraConfig | None = None  # the authors' few-step adapter, which they leave unmerged
    input_copy_count: int = 1  # that the authors pass through CLIP and the VAE
    encodes_blank_image: bool = False  # whether the authors also encode the unconditional input in each call

    @property
    def pixels_per_latent(self) -> int:
        return 2 ** (len(self.vae_widths) - 1)

    def validate_train_size(self, image_size: int) -> None:
        stride = self.pixels_per_latent * 2 ** (len(self.build_meta_unet().down_blocks) - 1)
        if image_size < stride or image_size % stride:
            raise Acc3DError(f"--train-size must be a multiple of {stride} pixels, not {image_size}")

    def build_meta_unet(self) -> Any:
        with torch.device("meta"):
            return self.unet_class(**self.unet)

    def shrink_networks(self) -> "Architecture":
        """Return the architecture of a dry run."""
        return replace(self, unet=self.unet | TINY_UNET | self.dry_run_unet, clip=TINY_VIT, vae_widths=(128, 128))


def create_era3d_conditioner(unet: Any, pixels_per_latent: int | None = None) -> ClipConditioner:
    conditioner = ClipConditioner(
        embedding_dim=unet.config.projection_class_embeddings_input_dim // 2,
        prompt_shape=[PROMPT_TOKEN_COUNT, unet.config.cross_attention_dim],
        image_size=CLIP_PREPROCESSOR.crop_size,
        image_mean=[0.5] * 3,
        image_std=[0.25] * 3,
        noise_level=0,
        noise_alpha_cumprod=1.0,
    ).requires_grad_(False)
    conditioner.prompts.normal_()
    return conditioner


def _create_zero123plus_conditioner(unet: Any, pixels_per_latent: int) -> Zero123PlusConditioner:
    """With Stable Diffusion's VAE, a view is 320 px and the reference 512 px. A smaller VAE shrinks both."""
    view_latent_size, reference_latent_size = 5 * pixels_per_latent, 8 * pixels_per_latent
    reference_size = reference_latent_size * pixels_per_latent
    conditioner = Zero123PlusConditioner(
        view_size=view_latent_size * pixels_per_latent,
        ramping_coefficients=[1.0] * PROMPT_TOKEN_COUNT,
        embedding_dim=unet.config.cross_attention_dim,
        reference_shape=[unet.config.in_channels, reference_latent_size, reference_latent_size],
        vae_preprocessor=asdict(ImagePreprocessor(reference_size, reference_size, 0.5, 0.8)),
        clip_preprocessor=asdict(CLIP_PREPROCESSOR),
    ).requires_grad_(False)
    conditioner.empty_prompt.normal_()
    return conditioner


ERA3D = Architecture(
    backbone_class=Era3DBackbone,
    unet_class=MultiViewUNet,
    dry_run_unet={"sample_size": 8, "projection_class_embeddings_input_dim": 64, "regress_hidden_dim": 32},
    clip=VIT_H,
    create_conditioner=create_era3d_conditioner,
    lora=LoraConfig(rank=64, alpha=8),
    input_copy_count=IMAGES_PER_OBJECT,
)
WONDER3D = Architecture(
    backbone_class=Wonder3DBackbone,
    unet_class=MultiViewUNet,
    unet={
        "sample_size": 32,
        "attention_head_dim": 8,
        "cross_attention_dim": 768,
        "projection_class_embeddings_input_dim": LABEL_WIDTH,
        "use_linear_projection": False,
        "cd_attention_mid": True,
        "regress_elevation": False,
        "regress_focal_length": False,
    },
    dry_run_unet={"sample_size": 8},
    clip=VIT_L | {"hidden_act": "quick_gelu"},
    scheduler={"beta_schedule": "scaled_linear", "prediction_type": "epsilon"},
    create_conditioner=lambda *_: Wonder3DConditioner(asdict(CLIP_PREPROCESSOR)).requires_grad_(False),
    input_copy_count=IMAGES_PER_OBJECT,
)
ZERO123PLUS = Architecture(
    backbone_class=Zero123PlusBackbone,
    unet_class=ReferenceUNet,
    clip=VIT_H,
    scheduler={"timestep_spacing": "trailing"},
    create_conditioner=_create_zero123plus_conditioner,
    encodes_blank_image=True,
)
ARCHITECTURES = {architecture.backbone_class.name: architecture for architecture in (ERA3D, WONDER3D, ZERO123PLUS)}


def get_architecture(backbone_name: str) -> Architecture:
    if backbone_name not in ARCHITECTURES:
        raise Acc3DError(f"backbone must be one of {', '.join(ARCHITECTURES)}, not {backbone_name!r}")
    return ARCHITECTURES[backbone_name]
