"""Image-to-views sampling: the part of the pipeline that is bundled with an exported model."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import DiffusionPipeline
from diffusers.utils import BaseOutput
from PIL import Image
from torch import Tensor

from acc3d.backbones.base import Backbone
from acc3d.bundle import bundle_code
from acc3d.diffusion.denoiser import Condition, Denoiser, DenoiserOutput, Latents
from acc3d.diffusion.noise import NoiseSource, create_noise_source
from acc3d.diffusion.samplers import Sampler
from acc3d.errors import Acc3DError
from acc3d.front_image import attach_front_image
from acc3d.images import ImageSource, open_cutout, open_unsegmented_image
from acc3d.models.adapter import Adapter, locate_adapter, merge_adapter, read_adapter, require_teacher
from acc3d.models.cpu_runtime import BUFFER_POOL
from acc3d.models.latents import iterate_offload_hooks, to_uint8_array
from acc3d.models.optimized_blocks import compile_blocks, optimize_blocks

OUTPUT_TYPES = ("pil", "np", "pt", "latent")

StepEndCallback = Callable[[Any, int, float, dict[str, Tensor]], dict[str, Tensor] | None]


def read_synchronized_clock(device: torch.device) -> float:
    """Return `time.perf_counter()` in seconds, after synchronizing `device`."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


@dataclass
class MultiViewOutput(BaseOutput):
    """`images` contains each object's images in turn: its normal maps if the model has any, then its color images."""

    images: Any
    inputs: list[Image.Image] | None = None  # the cropped and centered RGBA cutouts that conditioned the model
    pose: Tensor | None = None  # (inputs, 2): elevation in radians and 24 / focal length in mm, if regressed
    seconds: dict[str, float] | None = None  # by stage


class _SamplingInterruptedError(Exception):
    """A callback set `pipeline._interrupt`. The argument is the current latents."""


class MultiViewPipeline(DiffusionPipeline):
    """Generates the views of a cutout or, with a backbone that has no rig, unconditional images."""

    _optional_components = ["vae", "conditioner", "image_encoder"]  # noqa: RUF012
    model_cpu_offload_seq = "image_encoder->unet->vae"
    _exclude_from_cpu_offload = ["conditioner"]  # noqa: RUF012  # its parameters are read outside `forward`
    _callback_tensor_inputs = ("latents",)
    _interrupt = False  # a callback sets it to skip the remaining steps
    num_timesteps = 0  # of the current call, for callbacks
    backbone_class: type[Backbone]  # set by acc3d's loader, or by the last line of an export's pipeline.py
    tiny_decoder: Any = None  # an `AutoencoderTiny` to decode with. It is not a component, so it is never saved

    def __init__(  # type: ignore[no-untyped-def]  # diffusers would check the components against any annotation
        self,
        unet,
        scheduler,
        vae=None,
        conditioner=None,
        image_encoder=None,
        sampler=None,
        crop_size=-1,
        backbone_name=None,
    ):
        super().__init__()
        self.register_modules(
            unet=unet, vae=vae, conditioner=conditioner, scheduler=scheduler, image_encoder=image_encoder
        )
        self.register_to_config(sampler=sampler or {}, crop_size=crop_size, backbone_name=backbone_name)
        for model in filter(None, (unet, vae)):
            optimize_blocks(model)

    def compile(self, **options: Any) -> None:
        """Compile the UNet and the VAE's decoder, with `torch.compile`'s `options`. Intended for a GPU server.

        The next call takes minutes, as does the first call at each new batch size.
        """
        compile_blocks(self.unet, **options)
        if self.vae is not None:
            compile_blocks(getattr(self.vae, "decoder", self.vae), **options)

    def enable_sequential_cpu_offload(self, gpu_id: int | None = None, device: Any = None) -> None:
        """Move each layer to `device` only while it runs. It may also be the CPU, which diffusers names `cpu:0`."""
        super().enable_sequential_cpu_offload(gpu_id, device)
        if self._offload_device.type == "cpu":  # accelerate's move to `cpu:0` would turn parameters into tensors
            for hook in chain.from_iterable(map(iterate_offload_hooks, self.components.values())):
                hook.execution_device = torch.device("cpu")

    def load_lora_weights(self, pretrained_model_name_or_path: str | Path) -> None:
        """Merge an adapter into this teacher, and set the sampler and the crop size that it was trained for.

        The argument is an adapter's directory, a run directory or a Hub id. The merge cannot be undone. An adapter for
        other weights or another backbone, and a second adapter, raise `Acc3DError` and change nothing.
        """
        adapter = read_adapter(locate_adapter(pretrained_model_name_or_path))
        offload_device = self._execution_device if self.unet.device.type == "meta" else None
        if offload_device:  # sequential offload keeps the weights in its hooks
            self.remove_all_hooks()
        try:
            require_teacher(self.unet, self.choose_sampler(), adapter, "this pipeline")
            require_same_backbone(self.config.backbone_name, adapter.backbone_name, f"the adapter {adapter.name}")
            merge_adapter(self.unet, adapter)
        finally:
            if offload_device:
                self.enable_sequential_cpu_offload(device=offload_device)
        self._apply_adapter_settings(adapter)

    def _apply_adapter_settings(self, adapter: Adapter) -> None:
        crop_size = adapter.get_crop_size(self.size, self.config.crop_size)
        self.register_to_config(sampler=asdict(adapter.sampler), crop_size=crop_size)

    @property
    def backbone(self) -> Backbone:
        return self.backbone_class(self.unet, self.scheduler, self.vae, self.conditioner, self.image_encoder)

    @property
    def denoiser(self) -> Denoiser:
        return self.backbone.create_denoiser()

    @property
    def size(self) -> int:
        """The side length of a generated image, in pixels."""
        return self.backbone.image_size

    @property
    def aligned(self) -> bool:
        """Whether the first view is pixel-aligned with the input."""
        rig = self.backbone.rig
        return rig is not None and rig.is_aligned

    def choose_sampler(
        self,
        steps: int | None = None,
        guidance: float | None = None,
        eta: float | None = None,
        timesteps: Sequence[float] | None = None,
    ) -> Sampler:
        """Return the model's sampler, overridden by the arguments that are not None."""
        arguments: dict[str, Any] = {"steps": steps, "guidance": guidance, "eta": eta}
        if timesteps is not None:
            row = torch.as_tensor(timesteps).tolist()
            if steps not in (None, len(row)):
                raise Acc3DError(f"steps={steps} contradicts the {len(row)} timesteps {row}: give only one of them")
            arguments |= {"steps": len(row), "timesteps": [row]}
        overrides = {name: value for name, value in arguments.items() if value is not None}
        return replace(Sampler(**self.config.sampler), **overrides)

    def choose_crop_size(self, crop_size: int | None = None) -> int:
        selected_size, input_size = self.config.crop_size if crop_size is None else crop_size, self.backbone.input_size
        if selected_size != -1 and not 1 <= selected_size <= input_size:
            raise Acc3DError(
                f"crop size must be from 1 to {input_size} (the model's input size) or -1, not {selected_size}"
            )
        return selected_size

    def keeps_background(self, crop_size: int) -> bool:
        """Return whether an input at `crop_size` reaches the model as it is, with no background removal."""
        return crop_size == -1 and self.backbone_class.accepts_photos

    @torch.no_grad()
    def __call__(
        self,
        image: ImageSource | Sequence[ImageSource] | None = None,
        num_inference_steps: int | None = None,
        generator: torch.Generator | Sequence[torch.Generator] | None = None,
        guidance_scale: float | None = None,
        eta: float | None = None,
        crop_size: int | None = None,
        output_type: str = "pil",
        *,
        timesteps: Sequence[float] | None = None,
        latents: Tensor | None = None,
        callback_on_step_end: StepEndCallback | None = None,
        callback_on_step_end_tensor_inputs: Sequence[str] = ("latents",),
        batch_size: int | None = None,
        class_labels: int | Sequence[int] | Tensor | None = None,
    ) -> MultiViewOutput:
        """Sample the views of one or several RGBA images. Arguments that are None take the model's defaults.

        With one generator per object, a result does not depend on its batch. `output_type` is "pil", or "np" or "pt"
        for floats (n, S, S, 3) and (n, 3, S, S) in [0, 1], or "latent". `latents` is the initial unit Gaussian noise,
        shaped like the "latent" output. `callback_on_step_end(pipeline, step_index, timestep, {"latents": latents})`
        may return a dict with new `latents`; `callback_on_step_end_tensor_inputs` selects the keys of its last
        argument. An unconditional model takes `batch_size` in place of `image`. If it has classes,
        `class_labels` has one index, or one for each image; by default the classes cycle.
        """
        backbone, device = self.backbone, self._execution_device
        images = self._list_images(image, batch_size)
        default_count = len(generator) if isinstance(generator, Sequence) else 1
        object_count = len(images) or batch_size or default_count
        generators = list(generator) if isinstance(generator, Sequence) else [generator] * object_count
        if len(generators) != object_count or object_count < 1:
            raise Acc3DError(f"got {object_count} images and {len(generators)} generators")
        if output_type not in OUTPUT_TYPES:
            raise Acc3DError(f"unknown output_type {output_type!r}: choose pil, np, pt or latent")
        sampler = self.choose_sampler(num_inference_steps, guidance_scale, eta, timesteps)
        crop_size = self.choose_crop_size(crop_size)
        class_condition = _encode_class_labels(class_labels, object_count, backbone.class_count, device)
        self.num_timesteps, self._interrupt = len(sampler.get_timesteps(backbone.schedule)), False
        tensor_names = getattr(callback_on_step_end, "tensor_inputs", callback_on_step_end_tensor_inputs) or ()
        if not set(tensor_names) <= set(self._callback_tensor_inputs):
            raise Acc3DError(
                f"callback_on_step_end_tensor_inputs must be among {self._callback_tensor_inputs}, not {tensor_names}"
            )
        if latents is not None:
            latents = _unflatten_latents(latents, object_count, backbone.latent_shape).to(device, torch.float32)

        timestamps = [read_synchronized_clock(device)]
        noise = create_noise_source(generators, device)
        load_image = open_unsegmented_image if self.keeps_background(crop_size) else self._load_cutout
        cutouts = [load_image(input_image) for input_image in images]
        inputs = [backbone.preprocess_image(cutout, crop_size) for cutout in cutouts]
        condition = self.encode_condition(inputs, noise, is_guided=sampler.guidance != 1) | class_condition
        timestamps.append(read_synchronized_clock(device))
        initial_noise = noise(*backbone.latent_shape) if latents is None else latents
        sample = self._sample_latents(initial_noise, condition, sampler, noise, callback_on_step_end, tensor_names)
        timestamps.append(read_synchronized_clock(device))
        output_images = self.postprocess_latents(sample.x0, output_type)
        timestamps.append(read_synchronized_clock(device))
        if getattr(self, "_all_hooks", None):
            self.maybe_free_model_hooks()
        if self.aligned and "normal" in backbone.modalities and output_type == "pil":
            for index, cutout in enumerate(cutouts):
                first_index = index * backbone.image_count
                attach_front_image(output_images[first_index : first_index + backbone.image_count], cutout, crop_size)
        seconds = dict(zip(("encode", "sample", "decode"), np.diff(timestamps).tolist(), strict=True))
        return MultiViewOutput(images=output_images, inputs=inputs, pose=sample.pose, seconds=seconds)

    def _list_images(
        self, image: ImageSource | Sequence[ImageSource] | None, batch_size: int | None
    ) -> list[ImageSource]:
        images = [] if image is None else [image] if isinstance(image, ImageSource) else list(image)
        if self.backbone.rig is None:
            if images:
                raise Acc3DError("this model is unconditional, so it takes no image: use batch_size, or `acc3d sample`")
        elif not images or batch_size is not None:
            raise Acc3DError(f"this model needs images and no batch_size, but got {len(images)} images")
        return images

    @BUFFER_POOL.activate()
    def _sample_latents(
        self,
        initial_noise: Latents,
        condition: Condition,
        sampler: Sampler,
        noise: NoiseSource,
        callback_on_step_end: StepEndCallback | None,
        tensor_names: Sequence[str],
    ) -> DenoiserOutput:
        def run_callback(step_index: int, t: float, x: Latents) -> Latents:
            if callback_on_step_end is None:
                return x
            tensors = {"latents": x.flatten(0, -4)} if "latents" in tensor_names else {}
            replacements = callback_on_step_end(self, step_index, t, tensors) or {}
            x = _unflatten_latents(replacements.get("latents", x), len(x), x.shape[1:]).to(x)
            if self._interrupt:
                raise _SamplingInterruptedError(x)
            return x

        try:
            return self.denoiser.sample(initial_noise, condition, sampler, noise, run_callback)
        except _SamplingInterruptedError as interruption:
            return DenoiserOutput(interruption.args[0], {}, None)

    def _load_cutout(self, image: ImageSource) -> Image.Image:
        return open_cutout(image)

    def encode_condition(self, inputs: Sequence[Image.Image], noise: NoiseSource, is_guided: bool = True) -> Condition:
        """Return the network's condition for the preprocessed RGBA `inputs`."""
        backbone = self.backbone
        return backbone.encode_condition(
            backbone.encode_inputs([np.asarray(each) for each in inputs]), noise, is_guided
        )

    def postprocess_latents(self, latents: Latents, output_type: str = "pil") -> Any:
        """Convert `latents` to `output_type`. PIL images are quantized before the transfer to the CPU."""
        if output_type == "latent":
            return latents.flatten(0, -4)
        backbone = self.backbone
        if self.tiny_decoder is not None:
            backbone.vae = self.tiny_decoder.to(latents.device, self.vae.dtype)
        images = backbone.decode_latents(latents).flatten(0, -4)
        if images.isnan().any():
            remedy = "the weights are corrupt"
            if self.unet.dtype == torch.float16:
                remedy += ", or the UNet overflowed. Retry with torch_dtype=torch.float32, or --device cpu"
            raise Acc3DError(f"decoded images contain NaN (dtype={self.unet.dtype}): {remedy}")
        if output_type == "pil":
            return [Image.fromarray(image) for image in to_uint8_array(images)]
        return images.cpu().numpy() if output_type == "np" else images.cpu().movedim(-1, 1)

    def save_pretrained(self, save_directory: str | Path, **options: Any) -> None:
        """Save the weights, the sampler, and the code that `trust_remote_code=True` runs."""
        if options.get("push_to_hub"):  # diffusers would upload the directory before the code is written
            raise Acc3DError("save_pretrained(push_to_hub=True) is not supported: use pipeline.push_to_hub(repo_id)")
        super().save_pretrained(save_directory, **options)
        bundle_code(Path(save_directory), MultiViewPipeline, self.backbone_class, self.components)


def require_same_backbone(actual_name: str | None, expected_name: str | None, source: str | Path) -> None:
    """Raise if `source` was trained with another backbone. A user's class may have moved to another module."""
    if actual_name and expected_name and actual_name.rpartition(":")[2] != expected_name.rpartition(":")[2]:
        raise Acc3DError(f"{source} was trained with the backbone {expected_name}, not {actual_name}")


def _encode_class_labels(
    class_labels: int | Sequence[int] | Tensor | None, object_count: int, class_count: int, device: torch.device
) -> Condition:
    if class_labels is None:
        return {"class_labels": torch.arange(object_count, device=device) % class_count} if class_count else {}
    labels = torch.as_tensor(class_labels).flatten().tolist()
    if len(labels) not in (1, object_count) or not all(label in range(class_count) for label in labels):
        raise Acc3DError(
            f"class_labels must have 1 or {object_count} indices into the model's {class_count} classes, not {labels}"
        )
    return {"class_labels": torch.tensor(labels, device=device).long().expand(object_count)}


def _unflatten_latents(latents: Tensor, object_count: int, latent_shape: tuple[int, ...]) -> Latents:
    """Return the caller's `latents`, with or without the object axis, as (object, *latent_shape)."""
    shape = torch.Size([object_count, *latent_shape])
    flat_shape = (shape[:-3].numel(), *shape[-3:])
    if tuple(latents.shape) not in (tuple(shape), flat_shape):
        raise Acc3DError(f"latents must have the shape {flat_shape}, not {tuple(latents.shape)}")
    return latents.reshape(shape)
