"""Any stock diffusers `UNet2DModel` that generates images in pixel space, sampled as `DDIMPipeline` does."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from diffusers import UNet2DModel
from torch import Tensor

from acc3d.backbones.base import Backbone, PublishedModel, capture_outputs
from acc3d.bundle import loader_only
from acc3d.diffusion.ddim_schedule import DdimSchedule
from acc3d.diffusion.denoiser import Condition, Features, Latents, NetworkOutput
from acc3d.diffusion.noise import NoiseSource
from acc3d.diffusion.parameterization import PARAMETERIZATIONS
from acc3d.diffusion.samplers import Sampler
from acc3d.diffusion.schedule import NoiseSchedule
from acc3d.errors import Acc3DError
from acc3d.models.checkpoint_loading import read_json
from acc3d.models.latents import get_execution_device

if TYPE_CHECKING:
    from acc3d.models.component_loader import ComponentLoader

MAX_ERROR_GAIN = 6.2  # σ/α at a student's first timestep, for ε-prediction. It gives timestep 600 on DDPM's schedule
LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # ITU-R 601, as in Pillow


class UNet2DBackbone(Backbone):
    """The latents are the pixels. A model with one channel is trained on luma, and decodes to three equal channels."""

    name = "unet2d"
    default_sampler = Sampler("ddim", steps=50, guidance=1.0, eta=0.0)
    lora_targets = (
        *("to_q", "to_k", "to_v", "to_out.0"),
        *("conv1", "conv2", "conv_shortcut", "downsamplers.0.conv", "upsamplers.0.conv", "time_emb_proj"),
    )
    training_defaults: ClassVar = {  # all weights, at the rates that distill ddpm-cifar10
        "teacher.optimizer": "adamw",
        "teacher.learning_rate": 1e-4,
        "warmup.steps": 160,
        "warmup.pairs": 1024,
        "warmup.batch_size": 16,
        "warmup.accumulate": 1,
        "warmup.learning_rate": 5e-5,
        "edge.steps": 400,
        "edge.batch_size": 16,
        "edge.accumulate": 1,
        "edge.learning_rate": 2e-5,
        "edge.decay_share": 0.5,
        "edge.discriminator_rate": 1e-3,
        "edge.discriminator_every": 1,
        **{
            f"{stage}.{key}": value
            for stage in ("act", "lcm", "dmd2")
            for key, value in {
                "steps": 600,
                "batch_size": 16,
                "accumulate": 1,
                "learning_rate": 2e-5,
                "decay_share": 0.5,
            }.items()
        },
        "act.optimizer": "adamw",
        "act.w": 0.3,  # as published for CIFAR-10
        "act.w_mid": 0.3,
        "act.s1": 10,  # a short grid and a fast target, so that a few hundred updates reach the first timestep
        "act.mu0": 0.1,
        **{f"{stage}.ema": 0.95 for stage in ("act", "lcm", "dmd2")},
    }
    published_models: ClassVar = {
        "ddpm-cifar10": PublishedModel("google/ddpm-cifar10-32", "Apache-2.0", download_gb=0.14, float32_memory_gb=1.0)
    }
    scheduler_choices: ClassVar[dict[str, tuple[Any, ...]]] = {
        "prediction_type": tuple(PARAMETERIZATIONS),
        "timestep_spacing": ("leading", "trailing", "linspace"),
    }

    @classmethod
    @loader_only
    def matches_directory(cls, model_directory: Path, model_index: dict[str, Any]) -> bool:
        has_consistency_scheduler = model_index.get("scheduler", [None])[-1] == "CMStochasticIterativeScheduler"
        return model_index.get("unet", [None])[-1] == UNet2DModel.__name__ and not has_consistency_scheduler

    @classmethod
    @loader_only
    def load_components(cls, loader: "ComponentLoader") -> dict[str, Any]:
        """Load `unet/` and `scheduler/` or, in the flat layout of early diffusers, the directory itself."""
        scheduler = loader.load_scheduler("scheduler" if (loader.directory / "scheduler").is_dir() else "")
        if "sigma_max" in scheduler.config and "beta_schedule" in scheduler.config.get("_use_default_values", ()):
            raise Acc3DError(f"{loader.directory}: a scheduler with sigma_max and no beta_schedule is not supported")
        return {"scheduler": scheduler, "unet": cls.load_unet(loader)}

    @classmethod
    @loader_only
    def load_unet(cls, loader: "ComponentLoader") -> Any:
        subdirectory = "unet" if (loader.directory / "unet").is_dir() else ""
        config_path = loader.directory / subdirectory / "config.json"
        config = read_json(config_path)
        channel_counts = config.get("in_channels", 3), config.get("out_channels", 3)
        if codec_names := sorted({"vae", "vqvae"} & loader.model_index.keys()):
            raise Acc3DError(f"{loader.directory} has a {codec_names[0]}, but {cls.name} supports only pixel models")
        if channel_counts not in ((1, 1), (3, 3)):
            raise Acc3DError(f"{config_path}: in_channels and out_channels must both be 1 or 3, not {channel_counts}")
        if config.get("class_embed_type"):
            raise Acc3DError(f"{config_path}: class_embed_type={config['class_embed_type']!r} is not supported")
        if not config.get("sample_size"):
            raise Acc3DError(f"{config_path} has no sample_size: set it to the images' side length in pixels")
        return loader.load_model(UNet2DModel, subdirectory)

    @property
    def rig(self) -> None:
        return None

    @property
    def class_count(self) -> int:
        return self.unet.config.num_class_embeds or 0

    @property
    def latent_shape(self) -> tuple[int, ...]:
        size = self.unet.config.sample_size
        row_count, column_count = (size, size) if isinstance(size, int) else size
        return 1, self.unet.config.out_channels, row_count, column_count

    @property
    def image_size(self) -> int:
        """The longer side of a generated image, in pixels."""
        return max(self.latent_shape[-2:])

    @property
    def schedule(self) -> NoiseSchedule:
        return DdimSchedule.from_scheduler(self.scheduler, get_execution_device(self.unet))

    @property
    def first_timestep(self) -> int | None:  # type: ignore[override]
        """For ε-prediction, the last timestep at which an error in ε grows by at most `MAX_ERROR_GAIN` in x0."""
        if self.scheduler.config.get("prediction_type") != "epsilon":
            return None
        error_gains = (1 / self.scheduler.alphas_cumprod - 1).sqrt()
        return max(0, int((error_gains <= MAX_ERROR_GAIN).sum()) - 1)

    def encode_images(self, images: Tensor) -> Latents:
        _, channel_count, row_count, column_count = self.latent_shape
        if row_count != column_count:
            raise Acc3DError(f"training needs a model of square images, not sample_size={[row_count, column_count]}")
        pixels = images.to(get_execution_device(self.unet), torch.float32)
        if channel_count == 1:
            pixels = (pixels * pixels.new_tensor(LUMA_WEIGHTS)[:, None, None]).sum(dim=-3, keepdim=True)
        return pixels.contiguous()

    def decode_latents(self, latents: Latents) -> Tensor:
        return (latents / 2 + 0.5).clamp(0, 1).expand(-1, -1, 3, -1, -1).movedim(-3, -1).contiguous()

    def drop_condition(self, condition: Condition, drop_mask: Tensor) -> Condition:
        """There is no unconditional class, so guidance has no effect."""
        return condition

    def run_network(
        self, network: Any, x: Latents, t: Tensor, condition: Condition, noise: NoiseSource, return_features: bool
    ) -> NetworkOutput:
        with capture_outputs(_get_feature_blocks(network) if return_features else []) as outputs:
            prediction = _run_unet(network, x, t, condition)
        return NetworkOutput(prediction[:, None], _collect_features(outputs) if return_features else None)

    def extract_features(
        self, network: Any, x: Latents, t: Tensor, condition: Condition, noise: NoiseSource
    ) -> Features:
        """The features come from the down path, so the up path, which is most of the cost, does not run."""
        blocks = _get_feature_blocks(network)
        with (
            capture_outputs(blocks) as outputs,
            blocks[-1].register_forward_hook(_stop_forward_pass),
            suppress(_StopForwardPassError),
        ):
            _run_unet(network, x, t, condition)
        return _collect_features(outputs)


class _StopForwardPassError(Exception):
    """Ends a forward pass early. `UNet2DModel` has no method for its down path alone."""


def _stop_forward_pass(*_: object) -> None:
    raise _StopForwardPassError


def _run_unet(network: Any, x: Latents, t: Tensor, condition: Condition) -> Tensor:
    if network.config.time_embedding_type == "learned":
        t = t.float().round().long()
    return network(x[:, 0].to(network.conv_in.weight.dtype), t, condition.get("class_labels")).sample


def _get_feature_blocks(network: Any) -> list[Any]:
    """Return the first, the middle and the last of the down blocks and the middle block."""
    blocks = [block for block in (*network.down_blocks, network.mid_block) if block is not None]
    return [blocks[index] for index in sorted({0, len(blocks) // 2, len(blocks) - 1})]


def _collect_features(outputs: list[Any]) -> Features:
    # Contiguous, because the CPU's GroupNorm crashes in the backward pass on detached channels-last input.
    return {"color": [(output[0] if isinstance(output, tuple) else output).contiguous() for output in outputs]}
