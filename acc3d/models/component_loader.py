"""Loading a pipeline's components from a model directory. No code in the directory is run."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import diffusers
import torch

from acc3d.errors import Acc3DError
from acc3d.models.checkpoint_loading import (
    load_model,
    read_json,
    read_stored_dtype,
    suppress_library_logging,
    wrap_load_errors,
)
from acc3d.models.model_registry import TINY_DECODER, locate_component
from acc3d.models.weight_files import count_stored_parameters, open_weights
from acc3d.models.weight_streaming import stream_weights

MODEL_COMPONENTS = ("unet", "vae", "conditioner", "image_encoder")
STABLE_DIFFUSION_WIDTHS = (128, 256, 512, 512)  # the VAE's block_out_channels
LARGE_PARAMETER_COUNT = 100_000_000


def is_large_model(component_directory: Path) -> bool:
    """Return whether a network is large enough to gain from bfloat16 on a CPU, and from keeping its weights on disk."""
    with suppress(Acc3DError), wrap_load_errors(component_directory):  # the loader reports unreadable weights
        return count_stored_parameters(component_directory) >= LARGE_PARAMETER_COUNT
    return False


@dataclass(frozen=True)
class ComponentLoader:
    """Loads frozen components onto the CPU, and raises `Acc3DError` for any missing, unused or mismatched tensor."""

    directory: Path
    model_index: dict[str, Any]
    device: torch.device  # for computation while loading, such as prompt embeddings
    dtype: torch.dtype
    component_classes: Sequence[type]
    scheduler_choices: Mapping[str, tuple[Any, ...]]
    keeps_unet_dtype: bool = False  # so that an adapter is merged before the UNet is rounded
    low_memory: bool = False  # whether the weights of large networks stay on disk

    @property
    def is_export(self) -> bool:
        """Whether acc3d wrote the directory."""
        return "_acc3d_format" in self.model_index

    def require_subdirectories(self, *names: str) -> None:
        if missing_names := [name for name in names if not (self.directory / name).is_dir()]:
            raise Acc3DError(f"{self.directory} is incomplete: it has no {', '.join(missing_names)}")

    def load_model(self, model_class: Any, subdirectory: str, **options: Any) -> Any:
        """Load a diffusers or transformers model. `options` are those of `checkpoint_loading.load_model`."""
        path = self.directory / subdirectory
        keeps_dtype = self.keeps_unet_dtype and subdirectory in ("unet", "")
        is_streamed = self.low_memory and subdirectory != "vae" and is_large_model(path)
        dtype = read_stored_dtype(path) if keeps_dtype or is_streamed else self.dtype
        model = load_model(
            model_class, path, dtype, ignore_spare_tensors=not self.is_export, is_mapped=is_streamed, **options
        )
        if not is_streamed:
            return model
        rename_key = options.get("rename_key") or str
        stream_weights(model, {rename_key(name): reader for name, reader in open_weights(path, "pread").items()})
        return model if keeps_dtype else torch.nn.Module.to(model, self.dtype)  # diffusers' override logs a warning

    def load_scheduler(
        self, subdirectory: str = "scheduler", scheduler_class: Any = diffusers.DDIMScheduler, **overrides: Any
    ) -> Any:
        """Return the scheduler as a `scheduler_class`, whatever its stored class, with the settings `overrides`."""
        path = self.directory / subdirectory
        with wrap_load_errors(path), suppress_library_logging():
            scheduler = scheduler_class.from_config(read_json(path / "scheduler_config.json"), **overrides)
        for key, choices in self.scheduler_choices.items():
            if scheduler.config[key] not in choices:
                raise Acc3DError(f"{path}: {key}={scheduler.config[key]!r} is not supported, only {list(choices)}")
        return scheduler

    def load_indexed_components(self) -> dict[str, Any]:
        """Load the scheduler, and each of `MODEL_COMPONENTS` with the class that `model_index.json` names."""
        components = {"scheduler": self.load_scheduler()}
        for name in MODEL_COMPONENTS:
            library_name, class_name = self.model_index.get(name) or (None, None)
            if class_name:
                components[name] = self.load_model(self._get_model_class(library_name, class_name), name)
        return components

    def _get_model_class(self, library_name: str | None, class_name: str) -> Any:
        for model_class in self.component_classes:
            if model_class.__name__ == class_name:
                return model_class
        if library_name in ("diffusers", "transformers"):
            library = import_module(library_name)
            base_class = diffusers.ModelMixin if library is diffusers else library.PreTrainedModel
            library_class = getattr(library, class_name, None)
            if isinstance(library_class, type) and issubclass(library_class, base_class):
                return library_class
        raise Acc3DError(f"{self.directory} needs the class {class_name!r}, which its backbone does not define")


def is_stable_diffusion_vae(vae: Any) -> bool:
    widths = tuple(vae.config.get("block_out_channels", ())) if vae else ()
    return widths == STABLE_DIFFUSION_WIDTHS and vae.config.latent_channels == 4


def load_tiny_decoder(vae: Any) -> Any:
    """Load TAESD, which decodes only the latents of Stable Diffusion's VAE."""
    if not is_stable_diffusion_vae(vae):
        raise Acc3DError("--fast-decode is for models with Stable Diffusion's VAE, such as acc3d and era3d: omit it")
    decoder_directory = locate_component(TINY_DECODER, "Only --fast-decode needs it")
    return load_model(diffusers.AutoencoderTiny, decoder_directory, vae.dtype, ignore_spare_tensors=True).to(vae.device)
