"""The interface between a family of models and the pipeline, the trainer and the benchmarks."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from acc3d.bundle import loader_only
from acc3d.diffusion.denoiser import Condition, Denoiser, Features, Latents, NetworkOutput
from acc3d.diffusion.noise import NoiseSource
from acc3d.diffusion.parameterization import PARAMETERIZATIONS, Parameterization
from acc3d.diffusion.samplers import Sampler
from acc3d.diffusion.schedule import DiscreteSchedule, NoiseSchedule, reshape_per_object
from acc3d.images import crop_and_center_image
from acc3d.models.latents import decode_latents, encode_images, get_execution_device, get_vae_scale_factor
from acc3d.models.lora import DEFAULT_TARGET_MODULES
from acc3d.rigs.base import Rig

if TYPE_CHECKING:
    from acc3d.models.component_loader import ComponentLoader

# For a teacher of Stable Diffusion's size: Acc3D's LoRA for a student, and Era3D's recipe for fine-tuning.
LARGE_MODEL_TRAINING_DEFAULTS = {
    "lora.rank": 64,
    "teacher.optimizer": "adamw",
    "teacher.learning_rate": 1e-4,
    "teacher.weighting": "min_snr",
}


@dataclass(frozen=True)
class PublishedModel:
    """A model on the Hub that `--model` accepts by name."""

    repository: str
    license: str
    download_gb: float
    float32_memory_gb: float  # for inference
    file_patterns: tuple[str, ...] = ("*.json", "*.safetensors", "*.txt")
    adapter: str | None = None  # the repository of a LoRA that is merged by default
    adapter_license: str = "none is known"
    base_repository: str | None = None  # if set, `repository` has only the UNet's weights, and this has the rest


@dataclass
class Backbone(ABC):
    """Everything about a model that distillation leaves frozen: its images, its latents and its conditioning.

    The fields are the pipeline's components; all but `unet` and `scheduler` may be None. `conditioner` holds any
    further frozen weights. An object has `image_count` images: every view of the first modality, then of the second.
    The defaults describe a latent diffusion model with one latent map for each image.

    A subclass's module is bundled with exports. See `acc3d.bundle` for what it may import.
    """

    name: ClassVar[str]
    modalities: ClassVar[tuple[str, ...]] = ("color",)  # ("color",) or ("normal", "color")
    background: ClassVar[int] = 255  # the gray level behind the object, in generated images
    crop_fraction: ClassVar[float] = 0.8  # the default length of the object's longer side, relative to `input_size`
    accepts_photos: ClassVar[bool] = False  # whether a `crop_size` of -1 also skips background removal
    default_sampler: ClassVar[Sampler] = Sampler()
    first_timestep: ClassVar[int | None] = None  # at which a student starts by default; None is the last timestep
    lora_targets: ClassVar[tuple[str, ...]] = DEFAULT_TARGET_MODULES
    training_defaults: ClassVar[Mapping[str, Any]] = {}  # by dotted key; they replace the defaults of `acc3d train`
    component_classes: ClassVar[tuple[type, ...]] = ()  # those that are in neither diffusers nor transformers
    published_models: ClassVar[Mapping[str, PublishedModel]] = {}
    license: ClassVar[str | None] = None  # of the weights, where the model's directory does not state one
    scheduler_choices: ClassVar[Mapping[str, tuple[Any, ...]]] = {  # the scheduler settings that `schedule` implements
        "prediction_type": tuple(PARAMETERIZATIONS),
        "timestep_spacing": ("leading", "trailing"),
        "clip_sample": (False,),
        "thresholding": (False,),
        "set_alpha_to_one": (False,),
    }

    unet: Any
    scheduler: Any
    vae: Any = None
    conditioner: Any = None
    image_encoder: Any = None

    @classmethod
    @loader_only
    def matches_directory(cls, model_directory: Path, model_index: dict[str, Any]) -> bool:
        """Return whether a directory that names no backbone has this backbone's layout. Read no weights."""
        return False

    @classmethod
    @loader_only
    def load_components(cls, loader: "ComponentLoader") -> dict[str, Any]:
        """Return the fields' values for a directory in the published layout. acc3d loads its own exports itself."""
        return loader.load_indexed_components()

    @property
    @abstractmethod
    def rig(self) -> Rig | None:
        """The cameras of the views, or None for a model of single images, which has no input image."""

    @property
    def image_count(self) -> int:
        return len(self.modalities) * (len(self.rig.cameras) if self.rig else 1)

    @property
    def class_count(self) -> int:
        """The number of classes of a model with no rig. If it has any, its condition has `class_labels` (object,)."""
        return 0

    @property
    def image_size(self) -> int:
        """The side length of a generated image, in pixels."""
        return self.unet.config.sample_size * get_vae_scale_factor(self.vae)

    @property
    def input_size(self) -> int:
        """The side length of the preprocessed input image, in pixels."""
        return self.image_size

    @property
    def latent_shape(self) -> tuple[int, ...]:
        """The shape of one object's latents. It ends in channels, rows and columns."""
        latent_size = self.unet.config.sample_size
        return self.image_count, self.unet.config.out_channels, latent_size, latent_size

    @property
    def schedule(self) -> NoiseSchedule:
        return DiscreteSchedule.from_scheduler(self.scheduler, get_execution_device(self.unet))

    @property
    def parameterization(self) -> Parameterization:
        return PARAMETERIZATIONS[self.scheduler.config.prediction_type]

    def create_denoiser(self, network: nn.Module | None = None) -> Denoiser:
        """Return a denoiser around `network`, which is `unet` by default."""
        return Denoiser(self.unet if network is None else network, self, self.schedule, self.parameterization)

    def preprocess_image(self, cutout: Image.Image, crop_size: int) -> Image.Image:
        """Return the RGBA input for an RGBA `cutout`. A `crop_size` of -1 keeps the cutout's own framing."""
        return crop_and_center_image(cutout, self.input_size, crop_size)

    def encode_images(self, images: Tensor) -> Latents:
        """Return the float32 latents of `images` (object, image_count, 3, S, S) in [-1, 1]. It is deterministic."""
        return encode_images(self.vae, images)

    def decode_latents(self, latents: Latents) -> Tensor:
        """Return the RGB images (object, image_count, S, S, 3) in [0, 1] of `latents`, on their device."""
        return decode_latents(self.vae, latents, latents.device)

    def encode_inputs(self, inputs: Sequence[NDArray[np.uint8]]) -> dict[str, Tensor]:
        """Return float32 tensors (object, ...) for the preprocessed RGBA `inputs`, each (rows, columns, 4).

        This is the expensive and deterministic half of conditioning. Training caches its result in float16.
        """
        return {}

    def encode_condition(self, encoded_inputs: dict[str, Tensor], noise: NoiseSource, is_guided: bool) -> Condition:
        """Return the condition for the result of `encode_inputs`. `drop_condition` is called on it only if `is_guided`.

        This is the cheap half of conditioning. It runs for every batch, and may sample `noise`.
        """
        return encoded_inputs

    def drop_condition(self, condition: Condition, drop_mask: Tensor) -> Condition:
        """Return `condition` with the unconditional input for each object where `drop_mask` (object,) is true."""
        return {name: zero_objects(value, drop_mask) for name, value in condition.items()}

    @abstractmethod
    def run_network(
        self, network: Any, x: Latents, t: Tensor, condition: Condition, noise: NoiseSource, return_features: bool
    ) -> NetworkOutput:
        """Evaluate `network`, which has the architecture of `unet`, on float32 latents `x` at times `t` (object,).

        Cast the inputs to the network's dtype. Shapes must be static, and nothing may synchronize with the host. If
        `return_features`, the output has a few feature maps for each modality.
        """

    def extract_features(
        self, network: Any, x: Latents, t: Tensor, condition: Condition, noise: NoiseSource
    ) -> Features:
        """Return the features of `run_network`. An override may skip the layers that follow them."""
        return self.run_network(network, x, t, condition, noise, True).features or {}


def zero_objects(value: Tensor, drop_mask: Tensor) -> Tensor:
    """Return `value` (object, ...) with zeros for each object where `drop_mask` (object,) is true."""
    return value.masked_fill(reshape_per_object(drop_mask, value), 0)


@contextmanager
def capture_outputs(modules: Sequence[nn.Module]) -> Iterator[list[Tensor]]:
    """Yield a list that receives the output of each of `modules` that runs in the block, for use as features."""
    outputs: list[Tensor] = []
    hooks = [module.register_forward_hook(lambda _, __, output: outputs.append(output)) for module in modules]
    try:
        yield outputs
    finally:
        for hook in hooks:
            hook.remove()
