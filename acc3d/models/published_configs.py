"""Reading and validating the config files of published checkpoints."""

import inspect
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import diffusers

from acc3d.cameras import VIEWS
from acc3d.errors import Acc3DError
from acc3d.models.checkpoint_loading import read_json, wrap_load_errors
from acc3d.models.image_preprocessing import ImagePreprocessor

# These keys do not affect any network's output. All but the first two are left over from an EMA of the weights.
INERT_UNET_KEYS = {
    *("sample_size", "upcast_attention"),
    *("decay", "min_decay", "inv_gamma", "power", "optimization_step", "update_after_step", "use_ema_warmup"),
}
MULTI_VIEW_BLOCK_TYPES = ("CrossAttnDownBlockMV2D", "DownBlock2D", "CrossAttnUpBlockMV2D", "UpBlock2D")
MULTI_VIEW_SETTINGS = {
    "multiview_attention": True,
    "num_views": len(VIEWS),
    "class_embed_type": "projection",
    "mid_block_type": "UNetMidBlockMV2DCrossAttn",
}
PREPROCESSOR_STEPS = ("do_resize", "do_center_crop", "do_rescale", "do_normalize")


@dataclass(frozen=True)
class UNetConfigSchema:
    """The variants of a published UNet config that `unet_class` implements.

    Any other key that the class does not read must have `UNet2DConditionModel`'s default, or be falsy if it has none.
    """

    unet_class: Any
    block_types: Collection[str]
    required_settings: Mapping[str, Any]  # an absent key counts as False
    ignored_keys: Collection[str] = ()
    equal_keys: Mapping[str, str] = field(default_factory=dict)  # each key must have the value of the other

    def check_file(self, path: Path) -> None:
        """Raise unless the config file at `path` describes a supported network."""
        with wrap_load_errors(path):
            errors = self.find_unsupported_settings(read_json(path))
        if errors:
            raise Acc3DError(f"{path} describes an unsupported network: {'; '.join(errors)}")

    def find_unsupported_settings(self, config: dict[str, Any]) -> list[str]:
        """Return a message for each unsupported value in `config`."""
        diffusers_parameters = inspect.signature(diffusers.UNet2DConditionModel.__init__).parameters
        handled_keys = {*INERT_UNET_KEYS, *self.ignored_keys, *inspect.signature(self.unet_class.__init__).parameters}
        defaults = {
            key: diffusers_parameters[key].default if key in diffusers_parameters else False
            for key, value in config.items()
            if key not in handled_keys and not key.startswith("_") and (key in diffusers_parameters or value)
        }
        linked_settings = {key: config.get(other_key) for key, other_key in self.equal_keys.items()}
        errors = [
            f"{key} is {config.get(key)!r}, not {expected!r}"
            for key, expected in {**defaults, **linked_settings, **self.required_settings}.items()
            if (config.get(key) or False) != (expected or False)
        ]
        unknown_types = {*config["down_block_types"], *config["up_block_types"]} - set(self.block_types)
        return errors + [f"unknown block {block_type}" for block_type in sorted(unknown_types)]


def read_multi_view_config(model_directory: Path, model_index: dict[str, Any]) -> dict[str, Any] | None:
    """Return the UNet's config if it has the class name that Era3D and Wonder3D share, and otherwise None."""
    if model_index.get("unet", [None])[-1] != "UNetMV2DConditionModel":
        return None
    return read_json(model_directory / "unet" / "config.json")


def read_image_preprocessor(processor_directory: Path) -> ImagePreprocessor:
    """Read the config of a `CLIPImageProcessor`. Older versions of transformers stored its sizes as integers."""
    path = processor_directory / "preprocessor_config.json"
    config = read_json(path)
    with wrap_load_errors(path):
        size, crop = config["size"], config["crop_size"]
        shortest_edge = size if isinstance(size, int) else size["shortest_edge"]
        crop_height, crop_width = (crop, crop) if isinstance(crop, int) else (crop["height"], crop["width"])
        errors = [f"{key} is false" for key in PREPROCESSOR_STEPS if not config.get(key, True)]
        if crop_height != crop_width or crop_width > shortest_edge:
            errors.append(f"crop_size is {crop}, not a square of side {shortest_edge} or less")
        if abs(255 * config.get("rescale_factor", 1 / 255) - 1) > 1e-6:
            errors.append(f"rescale_factor is {config['rescale_factor']}, not 1/255")
        if errors:
            raise Acc3DError(f"{path} describes unsupported preprocessing: {'; '.join(errors)}")
        resample = config.get("resample", ImagePreprocessor.resample)
        return ImagePreprocessor(shortest_edge, crop_width, config["image_mean"], config["image_std"], resample)
