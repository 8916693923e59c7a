"""Zero123++ (Shi et al. 2023): Stable Diffusion 2 with reference attention, which generates six views as one grid."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from acc3d.backbones.base import LARGE_MODEL_TRAINING_DEFAULTS, Backbone, PublishedModel
from acc3d.bundle import loader_only
from acc3d.diffusion.denoiser import Condition, Latents, NetworkOutput
from acc3d.diffusion.noise import NoiseSource
from acc3d.diffusion.samplers import Sampler
from acc3d.diffusion.schedule import DiscreteSchedule, NoiseSchedule, Time, reshape_per_object
from acc3d.errors import Acc3DError
from acc3d.models.latents import get_execution_device, get_vae_scale_factor
from acc3d.models.reference_unet import ReferenceUNet
from acc3d.models.zero123plus_conditioner import Zero123PlusConditioner
from acc3d.models.zero123plus_layout import load_zero123plus_components
from acc3d.rigs.base import Rig
from acc3d.rigs.zero123plus import ZERO123PLUS_RIG, ZERO123PLUS_V1_1_RIG, ZERO123PLUS_WHITE_RIG

if TYPE_CHECKING:
    from acc3d.models.component_loader import ComponentLoader

GRID_ROW_COUNT, GRID_COLUMN_COUNT = 3, 2
GRID_PIXEL_SCALE = 0.5 / 0.8  # from [-1, 1] to the VAE's input, which is (p - 0.5) / 0.8 for p in [0, 1]
GRID_LATENT_SHIFT, GRID_LATENT_SCALE = 0.22, 0.75
UNET_PICKLE = "diffusion_pytorch_model.bin"

# The sizes are estimates: 1.92 billion parameters, stored in float16.
ZERO123PLUS = PublishedModel(
    "sudo-ai/zero123plus-v1.2", "CC-BY-NC-4.0, non-commercial", download_gb=3.8, float32_memory_gb=9.0
)


class EulerAncestralSchedule(DiscreteSchedule):
    """With this schedule, DDIM with eta=1 equals diffusers' `EulerAncestralDiscreteScheduler`."""

    def get_step_targets(self, timesteps: Sequence[float]) -> list[float]:
        return [*timesteps[1:], self.CLEAN_TIMESTEP]

    def scale_initial_noise(self, z: Tensor, t: Time) -> Tensor:
        return self.get_alpha_sigma(t, z)[1] * z


def tile_grid(views: Tensor) -> Tensor:
    """Rearrange (object, view, channel, row, column) to (object, channel, grid row, grid column), in reading order."""
    tiles = views.unflatten(1, (GRID_ROW_COUNT, GRID_COLUMN_COUNT))
    return tiles.permute(0, 3, 1, 4, 2, 5).flatten(4, 5).flatten(2, 3)


def split_grid(grid: Tensor) -> Tensor:
    """Invert `tile_grid`. A feature map that does not divide into tiles is pooled to the next size that does."""
    tile_size = -(-grid.shape[-1] // GRID_COLUMN_COUNT)
    grid_size = (GRID_ROW_COUNT * tile_size, GRID_COLUMN_COUNT * tile_size)
    if grid.shape[-2:] != grid_size:
        grid = adaptive_avg_pool2d(grid, grid_size)
    tiles = grid.unflatten(3, (GRID_COLUMN_COUNT, tile_size)).unflatten(2, (GRID_ROW_COUNT, tile_size))
    return tiles.permute(0, 2, 4, 1, 3, 5).flatten(1, 2)


def paste_on_gray(rgba: NDArray[np.uint8], level: int) -> NDArray[np.uint8]:
    """Composite `rgba` (rows, columns, 4) over the gray `level`, and return RGB. Values are rounded, not truncated."""
    image = Image.fromarray(rgba)
    canvas = Image.new("RGB", image.size, (level, level, level))
    canvas.paste(image, mask=image)
    return np.asarray(canvas)


class Zero123PlusBackbone(Backbone):
    """Version 1.2. The variants have the same files, and differ in their cameras and background."""

    name = "zero123plus"
    license = "CC-BY-NC-4.0"
    background = 127
    crop_fraction = 0.75
    accepts_photos = True
    training_defaults = LARGE_MODEL_TRAINING_DEFAULTS
    default_sampler = Sampler(steps=28, guidance=4.0)
    component_classes = (ReferenceUNet, Zero123PlusConditioner)
    published_models: ClassVar = {"zero123plus": ZERO123PLUS}

    @classmethod
    @loader_only
    def matches_directory(cls, model_directory: Path, model_index: dict[str, Any]) -> bool:
        if cls is not Zero123PlusBackbone or model_index.get("_class_name") != "Zero123PlusPipeline":
            return False
        logging.getLogger(__name__).warning(
            "Loading %s as Zero123++ v1.2, since its files do not state the variant. For another variant, choose the "
            "backbone zero123plus-v1.1 or zero123plus-white.",
            model_directory,
        )
        return True

    @classmethod
    @loader_only
    def load_components(cls, loader: "ComponentLoader") -> dict[str, Any]:
        return load_zero123plus_components(loader)

    @property
    def rig(self) -> Rig:
        return ZERO123PLUS_RIG

    @property
    def image_size(self) -> int:
        return self.conditioner.config.view_size

    @property
    def input_size(self) -> int:
        return self.conditioner.config.vae_preprocessor["crop_size"]

    @property
    def latent_shape(self) -> tuple[int, ...]:
        tile_size = self.image_size // get_vae_scale_factor(self.vae)
        return 1, self.unet.config.out_channels, GRID_ROW_COUNT * tile_size, GRID_COLUMN_COUNT * tile_size

    @cached_property
    def schedule(self) -> NoiseSchedule:
        """Cached, so that `run_network` does not copy its table to the device."""
        return EulerAncestralSchedule.from_scheduler(self.scheduler, get_execution_device(self.unet))

    def preprocess_image(self, cutout: Image.Image, crop_size: int) -> Image.Image:
        """With a `crop_size` of -1 the image keeps its size: each encoder resizes it, and crops the central square."""
        return cutout if crop_size == -1 else super().preprocess_image(cutout, crop_size)

    def encode_images(self, images: Tensor) -> Latents:
        latents = super().encode_images(GRID_PIXEL_SCALE * tile_grid(images)[:, None])
        return (latents - GRID_LATENT_SHIFT) * GRID_LATENT_SCALE

    def decode_latents(self, latents: Latents) -> Tensor:
        low_contrast_grid = super().decode_latents(latents / GRID_LATENT_SCALE + GRID_LATENT_SHIFT)[:, 0]
        grid = ((low_contrast_grid - 0.5) / GRID_PIXEL_SCALE + 0.5).clamp(0, 1)
        return split_grid(grid.movedim(-1, 1)).movedim(2, -1)

    def encode_inputs(self, inputs: Sequence[NDArray[np.uint8]]) -> dict[str, Tensor]:
        images = [paste_on_gray(np.asarray(rgba), self.background) for rgba in inputs]
        return self.conditioner.encode(images, self.vae, self.image_encoder)

    def encode_condition(self, encoded_inputs: dict[str, Tensor], noise: NoiseSource, is_guided: bool) -> Condition:
        return self.conditioner(noise, is_guided, **encoded_inputs)

    def drop_condition(self, condition: Condition, drop_mask: Tensor) -> Condition:
        def select_branch(name: str) -> Tensor:
            is_dropped = reshape_per_object(drop_mask, condition[name])
            return torch.where(is_dropped, condition[f"unconditional_{name}"], condition[name])

        return condition | {name: select_branch(name) for name in ("context", "reference")}

    def run_network(
        self, network: Any, x: Latents, t: Tensor, condition: Condition, noise: NoiseSource, return_features: bool
    ) -> NetworkOutput:
        dtype, reference = network.conv_in.weight.dtype, condition["reference"]
        noisy_reference = self.schedule.add_noise(reference, noise(*reference.shape[1:]), t)
        output = network(x[:, 0].to(dtype), t, condition["context"].to(dtype), noisy_reference.to(dtype))
        features = None
        if return_features:
            features = {"color": [split_grid(feature).flatten(0, 1) for feature in output.features]}
        return NetworkOutput(output.sample[:, None], features)


class Zero123PlusV11Backbone(Zero123PlusBackbone):
    name = "zero123plus-v1.1"
    published_models: ClassVar = {"zero123plus-v1.1": replace(ZERO123PLUS, repository="sudo-ai/zero123plus-v1.1")}

    @property
    def rig(self) -> Rig:
        return ZERO123PLUS_V1_1_RIG


class Zero123PlusWhiteBackbone(Zero123PlusBackbone):
    """Version 1.2 with the UNet that InstantMesh (Xu et al. 2024) fine-tuned on white backgrounds."""

    name = "zero123plus-white"
    background = 255
    crop_fraction = 0.85
    published_models: ClassVar = {
        "zero123plus-white": replace(
            ZERO123PLUS,
            repository="TencentARC/InstantMesh",
            file_patterns=(UNET_PICKLE,),
            base_repository=ZERO123PLUS.repository,
        )
    }

    @classmethod
    @loader_only
    def load_components(cls, loader: "ComponentLoader") -> dict[str, Any]:
        pickle_path = loader.directory / "unet" / UNET_PICKLE
        if pickle_path.exists() and pickle_path.with_suffix(".safetensors").exists():
            raise Acc3DError(
                f"{pickle_path.parent} has both {UNET_PICKLE} and a .safetensors file, so the UNet of {cls.name} is "
                "ambiguous: move out the one that is not InstantMesh's"
            )
        return super().load_components(loader)

    @property
    def rig(self) -> Rig:
        return ZERO123PLUS_WHITE_RIG
