"""Reading, merging and writing LoRA adapters in PEFT's format. Reading and merging are bundled with exports."""

import json
import re
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from acc3d.diffusion.samplers import Sampler
from acc3d.errors import Acc3DError
from acc3d.models.checkpoint_loading import read_json, require_matching_tensors, require_version, wrap_load_errors
from acc3d.models.lora import DEFAULT_TARGET_MODULES
from acc3d.models.model_registry import ADAPTER_CONFIG, resolve_directory
from acc3d.models.versions import FINGERPRINT_TOLERANCE, compute_fingerprint, compute_fingerprint_distance

ADAPTER_FORMAT_VERSION = 3
WEIGHTS_FILE, SETTINGS_FILE = "adapter_model.safetensors", "acc3d.json"
KEY_PREFIX = "base_model.model."
UNSUPPORTED_OPTIONS = ("use_dora", "use_rslora", "rank_pattern", "alpha_pattern", "fan_in_fan_out", "modules_to_save")
AUTHORS_SAMPLER, AUTHORS_CROP_FRACTION = Sampler("dpm_heun", 2, 1.0, 0.0), 350 / 512


@dataclass(frozen=True)
class Adapter:
    name: str
    tensors: dict[str, Tensor]  # "<module>.lora_A.weight" and "<module>.lora_B.weight"
    rank: int
    alpha: float
    targets: Any = DEFAULT_TARGET_MODULES  # module names or name suffixes, or one regular expression
    sampler: Sampler = AUTHORS_SAMPLER
    base: str | None = None
    base_fingerprint: list[float] | None = None  # the authors' adapter has none
    training_crop_size: int | None = None
    backbone_name: str | None = None

    def get_crop_size(self, image_size: int, base_crop_size: int) -> int:
        default_crop_size = base_crop_size if self.base_fingerprint else round(AUTHORS_CROP_FRACTION * image_size)
        return self.training_crop_size or default_crop_size


def has_fingerprint(unet: Any, expected: list[float]) -> bool:
    distance = compute_fingerprint_distance(compute_fingerprint(unet.state_dict()), expected)
    return distance <= max(FINGERPRINT_TOLERANCE, torch.finfo(unet.dtype).eps)


def locate_adapter(location: str | Path) -> Path:
    """Return the directory of an adapter, a run's adapter or a Hub id, which is downloaded."""
    hint = "An adapter is a PEFT directory, a run directory or a Hub id"
    return resolve_directory(location, ADAPTER_CONFIG, "adapter", hint)


def read_adapter(adapter_directory: Path) -> Adapter:
    config = read_json(adapter_directory / ADAPTER_CONFIG)
    if config.get("peft_type") != "LORA":
        raise Acc3DError(f"{adapter_directory} is a {config.get('peft_type')} adapter, and only LORA is supported")
    if unsupported_keys := [key for key in UNSUPPORTED_OPTIONS if config.get(key)]:
        raise Acc3DError(f"the adapter {adapter_directory} uses {', '.join(unsupported_keys)}, which is not supported")
    if not (adapter_directory / WEIGHTS_FILE).is_file():
        raise Acc3DError(f"{adapter_directory} has no {WEIGHTS_FILE}. Pickled weights (.bin) are never read")
    with wrap_load_errors(adapter_directory):
        metadata: dict[str, Any] = {"base": config.get("base_model_name_or_path")}
        if (adapter_directory / SETTINGS_FILE).exists():
            settings = read_json(adapter_directory / SETTINGS_FILE)
            require_version(adapter_directory, settings["version"], ADAPTER_FORMAT_VERSION)
            metadata |= {"sampler": Sampler(**settings["sampler"]), "base_fingerprint": settings["base_fingerprint"]}
            metadata["training_crop_size"] = settings.get("crop_size")
            metadata["backbone_name"] = settings.get("backbone_name")
        tensors = {
            key.removeprefix(KEY_PREFIX): value for key, value in load_file(adapter_directory / WEIGHTS_FILE).items()
        }
        return Adapter(
            str(adapter_directory), tensors, config["r"], config["lora_alpha"], config["target_modules"], **metadata
        )


def write_adapter(adapter_directory: Path, adapter: Adapter) -> None:
    from peft import LoraConfig

    config = LoraConfig(r=adapter.rank, lora_alpha=adapter.alpha, target_modules=list(adapter.targets))
    config.base_model_name_or_path, config.inference_mode = adapter.base, True
    config.save_pretrained(adapter_directory)
    tensors = {KEY_PREFIX + key: value.contiguous() for key, value in adapter.tensors.items()}
    save_file(tensors, adapter_directory / WEIGHTS_FILE, metadata={"format": "pt"})
    settings: dict[str, Any] = {"sampler": asdict(adapter.sampler), "base_fingerprint": adapter.base_fingerprint}
    settings |= {"crop_size": adapter.training_crop_size, "backbone_name": adapter.backbone_name}
    record = {"version": ADAPTER_FORMAT_VERSION} | settings
    (adapter_directory / SETTINGS_FILE).write_text(json.dumps(record, indent=2) + "\n")


def _find_target_layers(unet: Any, targets: Any) -> dict[str, Any]:
    pattern = targets if isinstance(targets, str) else rf"(.*\.)?({'|'.join(map(re.escape, targets))})"
    layer_types = (torch.nn.Linear, torch.nn.Conv2d)
    layers = ((name, module) for name, module in unet.named_modules() if isinstance(module, layer_types))
    return {name: layer for name, layer in layers if re.fullmatch(pattern, name)}


def check_adapter(unet: Any, adapter: Adapter) -> None:
    """Raise `Acc3DError` unless the shapes and the base fingerprint of `adapter` match `unet`."""
    error_prefix = f"the adapter {adapter.name} is for another model" + (f" ({adapter.base})" if adapter.base else "")
    layers, tensors = _find_target_layers(unet, adapter.targets), adapter.tensors
    expected_shapes: dict[str, tuple[int, ...]] = {}
    for name, layer in layers.items():
        weight = layer.weight
        expected_shapes[f"{name}.lora_A.weight"] = (adapter.rank, *weight.shape[1:])
        expected_shapes[f"{name}.lora_B.weight"] = (len(weight), adapter.rank, *[1] * (weight.ndim - 2))
    require_matching_tensors(
        error_prefix,
        missing=expected_shapes.keys() - tensors.keys(),
        unused=tensors.keys() - expected_shapes.keys(),
        mismatched=[
            key for key in expected_shapes.keys() & tensors.keys() if tensors[key].shape != expected_shapes[key]
        ],
    )
    if adapter.base_fingerprint and not has_fingerprint(unet, adapter.base_fingerprint):
        raise Acc3DError(f"{error_prefix}: the tensor shapes match, but it was trained on other weights")
    if not adapter.base_fingerprint and not getattr(unet, "regresses_pose", False):
        raise Acc3DError(
            f"{error_prefix}: with no {SETTINGS_FILE} it is assumed to be Acc3D's, which needs non-ortho Era3D"
        )


def require_teacher(unet: Any, sampler: Sampler, adapter: Adapter, model_name: str | Path) -> None:
    """Raise `Acc3DError` if the model is a student. A merged model stores its adapter's `sampler`."""
    if not sampler.is_teacher:
        check_adapter(unet, adapter)
        raise Acc3DError(
            f"{model_name} is a student with a LoRA already merged, so the adapter {adapter.name} would be a second "
            "merge: drop the adapter, or load the teacher that it was trained on"
        )


@torch.no_grad()
def merge_adapter(
    unet: Any, adapter: Adapter, device: torch.device | None = None, dtype: torch.dtype | None = None
) -> None:
    """Compute W + (alpha / r)·B·A in float32, one layer at a time, and round it once to `dtype`.

    `unet` is moved to `device` and cast to `dtype`, which default to its current device and dtype. A streamed
    weight is merged each time that it is read.
    """
    check_adapter(unet, adapter)
    device, dtype = device or unet.device, dtype or unet.dtype
    for name, layer in _find_target_layers(unet, adapter.targets).items():
        if hasattr(layer, "streamed_weight"):
            layer.streamed_weight.updates.append(partial(_add_lora_update, adapter, name))
            continue
        weight = layer.weight.to(device, torch.float32, copy=True, memory_format=torch.contiguous_format)
        layer.weight = torch.nn.Parameter(_add_lora_update(adapter, name, weight).to(dtype), layer.weight.requires_grad)
    unet.type(dtype)
    if unet.device != device:
        unet.to(device)


def _add_lora_update(adapter: Adapter, layer_name: str, weight: Tensor) -> Tensor:
    """Add the layer's update to its contiguous float32 `weight`, in place."""
    a, b = (adapter.tensors[f"{layer_name}.lora_{factor}.weight"].to(weight).flatten(1) for factor in "AB")
    weight.flatten(1).addmm_(b, a, alpha=adapter.alpha / adapter.rank)
    return weight
