"""Sampling with any supported model."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image

from acc3d.backbones.base import Backbone
from acc3d.backbones.registry import (
    BackboneChoice,
    ModelSource,
    detect_backbone_class,
    get_backbone_class,
    get_backbone_name,
    get_stored_backbone_class,
    locate_model,
)
from acc3d.background_removal.api import cut_out
from acc3d.bundle import FORMAT_VERSION, INDEX_FILE
from acc3d.devices import choose_device, select_dtype
from acc3d.diffusion.samplers import Sampler
from acc3d.errors import Acc3DError
from acc3d.images import ImageSource
from acc3d.models.adapter import Adapter, locate_adapter, merge_adapter, read_adapter, require_teacher
from acc3d.models.checkpoint_loading import read_json, require_version, wrap_load_errors
from acc3d.models.component_loader import (
    LARGE_PARAMETER_COUNT,
    MODEL_COMPONENTS,
    ComponentLoader,
    is_large_model,
    load_tiny_decoder,
)
from acc3d.models.model_registry import BASE_DIRECTORY, choose_default_model
from acc3d.models.training_objects import TrainingObjects
from acc3d.models.versions import find_model_version
from acc3d.models.weight_streaming import is_streamed
from acc3d.sampling import MultiViewPipeline


class Acc3DPipeline(MultiViewPipeline):
    """`MultiViewPipeline` with a strict loader, which never runs code from a model's directory."""

    training_objects = TrainingObjects()  # of the model, its teacher and its adapter

    @classmethod
    def from_backbone(cls, backbone: Backbone, sampler: Sampler | None = None, crop_size: int | None = None) -> Self:
        """Create a pipeline from the components of `backbone`. The other arguments default to the backbone's."""
        pipeline = cls(
            **{name: getattr(backbone, name) for name in (*MODEL_COMPONENTS, "scheduler")},
            sampler=asdict(sampler or backbone.default_sampler),
            crop_size=crop_size or round(backbone.crop_fraction * backbone.input_size),
            backbone_name=get_backbone_name(type(backbone)),
        )
        pipeline.backbone_class = type(backbone)
        return pipeline

    @classmethod
    def from_pretrained(
        cls,
        model: str | Path | None = None,
        *,
        adapter: str | Path | None = None,
        backbone: BackboneChoice = None,
        device: str | torch.device | None = None,
        precision: str | None = None,
        torch_dtype: torch.dtype | None = None,
        fast_decode: bool = False,
        low_memory: bool = False,
    ) -> Self:
        """Load a named model, a model directory, a run directory or a Hub id, and merge `adapter` into it.

        The default is `acc3d` on a GPU, and `mini` on the CPU. `backbone` is a registered name, a `Backbone` subclass
        or `module:Class`; by default it is detected. `precision` is "fp32", "bf16", "fp16" or "auto", the default: see
        `select_dtype`. `fast_decode` downloads TAESD and decodes with it, which is much faster than the VAE and less
        accurate. With `low_memory`, a large model's weights stay on disk while it runs on the CPU. Such a pipeline
        samples the same images, but cannot be moved, compiled, trained or saved.
        """
        device = choose_device(device)
        if precision and torch_dtype:
            raise Acc3DError(f"precision={precision!r} and torch_dtype={torch_dtype} both set the dtype: give only one")
        backbone_class = get_backbone_class(backbone) if backbone else None
        source = locate_model(model or choose_default_model(device.type), adapter)
        lora = read_adapter(source.adapter) if source.adapter else None
        if lora:
            source = _select_base_version(source, lora)
            if lora.backbone_name and not backbone_class:
                backbone_class = get_stored_backbone_class(lora.backbone_name, lora.name)
        parameter_count = LARGE_PARAMETER_COUNT if is_large_model(source.directory / "unet") else 0
        dtype = torch_dtype or select_dtype(device, precision, parameter_count)
        backbone_class, low_memory = backbone_class or source.backbone_class, low_memory and device.type == "cpu"
        pipeline = cls._load_directory(source.directory, backbone_class, lora, device, dtype, low_memory)
        pipeline.training_objects = TrainingObjects.load(source.directory)
        if source.adapter:
            pipeline.training_objects |= TrainingObjects.load(source.adapter)
        if fast_decode:
            pipeline.tiny_decoder = load_tiny_decoder(pipeline.vae)
        pipeline.register_to_config(_name_or_path=source.name)
        return pipeline

    @classmethod
    def _load_directory(
        cls,
        model_directory: Path,
        backbone_class: type[Backbone] | None,
        adapter: Adapter | None,
        device: torch.device,
        dtype: torch.dtype,
        low_memory: bool,
    ) -> Self:
        model_index = read_json(model_directory / INDEX_FILE)
        sampler = crop_size = None
        with wrap_load_errors(model_directory / INDEX_FILE):
            if "_acc3d_format" in model_index:
                require_version(model_directory, model_index["_acc3d_format"], FORMAT_VERSION)
                sampler, crop_size = Sampler(**model_index["sampler"]), int(model_index["crop_size"])
            backbone_class = backbone_class or detect_backbone_class(model_directory, model_index)
        loader = ComponentLoader(
            model_directory,
            model_index,
            device,
            dtype,
            backbone_class.component_classes,
            backbone_class.scheduler_choices,
            keeps_unet_dtype=adapter is not None,
            low_memory=low_memory,
        )
        with wrap_load_errors(model_directory):
            components = (
                loader.load_indexed_components() if loader.is_export else backbone_class.load_components(loader)
            )
        if adapter:
            if sampler:
                require_teacher(components["unet"], sampler, adapter, model_directory)
            merge_adapter(components["unet"], adapter, device, dtype)
        for name in MODEL_COMPONENTS:
            if components.get(name) is not None and device.type != "cpu":
                components[name].to(device)
        pipeline = cls.from_backbone(backbone_class(**components), sampler, crop_size)
        if adapter:
            pipeline._apply_adapter_settings(adapter)
        return pipeline

    def load_lora_weights(self, pretrained_model_name_or_path: str | Path) -> None:
        adapter_directory = locate_adapter(pretrained_model_name_or_path)
        training_objects = TrainingObjects.load(adapter_directory)
        super().load_lora_weights(adapter_directory)
        self.training_objects |= training_objects

    def save_pretrained(self, save_directory: str | Path, **options: Any) -> None:
        self._require_resident_weights("saved")
        super().save_pretrained(save_directory, **options)
        self.training_objects.save(Path(save_directory))

    def compile(self, **options: Any) -> None:
        self._require_resident_weights("compiled")
        super().compile(**options)

    def _require_resident_weights(self, action: str) -> None:
        if any(is_streamed(model) for name in MODEL_COMPONENTS if (model := getattr(self, name)) is not None):
            raise Acc3DError(f"a pipeline whose weights stay on disk cannot be {action}: load it with low_memory=False")

    def _load_cutout(self, image: ImageSource) -> Image.Image:
        """Remove the background of `image` if needed. A standalone exported pipeline accepts only cutouts."""
        device = self._execution_device  # offloading names the CPU "cpu:0"
        return cut_out(image, device="cpu" if device.type == "cpu" else str(device)).picture


def _select_base_version(source: ModelSource, adapter: Adapter) -> ModelSource:
    """Return `source` with the version of its weights that `adapter` was trained on, if the teacher has changed since.

    The copy in the adapter's run counts only if the adapter names `source` as its base.
    """
    if not (source.adapter and adapter.base_fingerprint):
        return source
    is_adapter_base = adapter.base in (source.name, Path(source.name).resolve().name)
    copies = [source.adapter.parent / BASE_DIRECTORY] if is_adapter_base else []
    match = find_model_version(source.directory, adapter.base_fingerprint, copies)
    return source._replace(directory=match or source.directory)
