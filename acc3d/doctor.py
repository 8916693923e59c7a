"""`acc3d doctor`: the machine, the installed versions, and each model's requirements. It contains nothing private."""

import platform
import shutil
import textwrap
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch
from huggingface_hub import constants, get_token

from acc3d import __version__
from acc3d.backbones.registry import BackboneChoice, is_model_cached, list_published_models
from acc3d.devices import choose_device, describe_device, get_default_dtype, list_gpus, probe_device
from acc3d.errors import Acc3DError
from acc3d.models.model_registry import BUNDLED_TEACHER, choose_default_model
from acc3d.redaction import redact_text
from acc3d.speed_estimate import estimate_full_size_seconds
from acc3d.time_left import format_duration

LIBRARIES = (
    *("torch", "diffusers", "transformers", "accelerate", "peft", "huggingface-hub", "safetensors", "numpy", "scipy"),
    *("pillow", "opencv-python-headless", "trimesh", "embreex", "scikit-image", "fast-simplification"),
    *("fastapi", "open3d", "xformers"),
)
BUNDLED_MEMORY_GB = 1.0
STREAMED_MEMORY_GB = 5.0  # of `acc3d infer` on a CPU, where the weights stay on disk


def diagnose_environment(
    model: str | Path | None = None,
    *,
    adapter: str | Path | None = None,
    backbone: BackboneChoice = None,
    device: str | None = None,
) -> dict[str, Any]:
    """Return a report on this machine. With `model`, also load it and run it, and add the result as `self_check`.

    A failed self-check is reported, and raises nothing. Only a self-check downloads anything.
    """
    if (adapter or backbone) and not model:
        option = "--adapter" if adapter else "--backbone"
        raise Acc3DError(f"{option} applies only to the self-check: it requires --model")
    selected_device = choose_device(device)
    free_memory_gb = _measure_free_memory_gb(selected_device)
    report = {
        "version": 1,
        "acc3d": __version__,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        "libraries": {name: _get_library_version(name) for name in LIBRARIES},
        "cuda_build": torch.version.cuda,
        "cpu": describe_device(torch.device("cpu")),
        "memory_gb": round(psutil.virtual_memory().total / 1e9, 1),
        "gpus": [_inspect_gpu(gpu) for gpu in list_gpus()],
        "device": str(selected_device),
        "dtype": str(get_default_dtype(selected_device)).removeprefix("torch."),
        "free_memory_gb": free_memory_gb,
        "default_model": choose_default_model(selected_device.type),
        "hub": _inspect_hub_settings(),
        "models": {
            name: _inspect_model(name, selected_device, free_memory_gb)
            for name in ("mini", BUNDLED_TEACHER, *list_published_models())
        },
    }
    if model:
        from acc3d.self_check import run_self_check  # this imports diffusers

        report["self_check"] = run_self_check(model, adapter, backbone, selected_device)
    return report


def describe_full_size_cost(device: torch.device, command: str) -> str:
    """Return how `command` runs the full-size model, and the time, memory and download that it takes on `device`."""
    name, free_memory_gb = choose_default_model("cuda"), _measure_free_memory_gb(device)
    model = _inspect_model(name, device, free_memory_gb)
    cost = f"{model['memory_gb']:g} GB of memory ({free_memory_gb:g} GB is free)"
    if device.type == "cpu":
        cost = f"roughly {format_duration(estimate_full_size_seconds())} per image and {cost}"
    download = "" if model["is_available_offline"] else f", after a download of {model['download_gb']:g} GB"
    return f"For full quality, run `{command} --model {name}`. On this machine that takes {cost}{download}."


def _get_library_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _measure_free_memory_gb(device: torch.device) -> float:
    free_bytes = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    return round(free_bytes / 1e9, 1)


def _inspect_gpu(gpu: torch.device) -> dict[str, Any]:
    error = probe_device(gpu)
    return {"device": str(gpu), "name": None if error else describe_device(gpu), "error": error and redact_text(error)}


def _inspect_hub_settings() -> dict[str, Any]:
    cache_directory = Path(constants.HF_HUB_CACHE).expanduser().absolute()
    existing_directory = next(path for path in (cache_directory, *cache_directory.parents) if path.exists())
    return {
        "offline": constants.HF_HUB_OFFLINE,
        "has_token": get_token() is not None,
        "free_disk_gb": round(shutil.disk_usage(existing_directory).free / 1e9, 1),
    }


def _inspect_model(name: str, device: torch.device, free_memory_gb: float) -> dict[str, Any]:
    model, _ = list_published_models().get(name, (None, None))
    licenses = {model.repository: model.license} if model else {}
    if model and model.adapter:
        licenses[model.adapter] = model.adapter_license
    memory_gb = model.float32_memory_gb if model else BUNDLED_MEMORY_GB
    is_available_offline = True
    if model:
        is_available_offline = is_model_cached(model)
        memory_gb = min(memory_gb, STREAMED_MEMORY_GB) if device.type == "cpu" else memory_gb / 2  # a GPU uses float16
    return {
        "download_gb": model.download_gb if model else 0.0,
        "is_available_offline": is_available_offline,
        "memory_gb": memory_gb,
        "fits_in_memory": memory_gb <= free_memory_gb,
        "licenses": licenses,
    }


def format_report(report: dict[str, Any]) -> str:
    """Return the report of `diagnose_environment` as plain text."""
    hub = report["hub"]
    libraries = ", ".join(f"{name} {version or 'not installed'}" for name, version in report["libraries"].items())
    gpus = [f"{gpu['device']}, {gpu['name'] or 'unusable: ' + gpu['error']}" for gpu in report["gpus"]]
    torch_build = f"built for CUDA {report['cuda_build']}" if report["cuda_build"] else "built without CUDA"
    name_width = 2 + max(map(len, report["models"]))
    lines = [
        f"acc3d {report['acc3d']}, Python {report['python']}, {report['system']}",
        textwrap.fill(f"Libraries: {libraries}", 110, subsequent_indent="  ", break_on_hyphens=False),
        f"CPU: {report['cpu']}; {report['memory_gb']} GB of memory",
        f"GPU: {'; '.join(gpus) or 'none'} (torch is {torch_build})",
        f"Device: {report['device']}, {report['dtype']}, {report['free_memory_gb']} GB free",
        f"Default model: {report['default_model']}",
        f"Hub: offline mode is {'on' if hub['offline'] else 'off'}, {'a' if hub['has_token'] else 'no'} token is set, "
        f"{hub['free_disk_gb']} GB of disk is free for its cache",
        "",
        f"{'model':{name_width}}{'download':10}{'memory':10}{'fits':6}license",
    ]
    for name, model in report["models"].items():
        download = "none" if model["is_available_offline"] else f"{model['download_gb']} GB"
        memory, fits = f"{model['memory_gb']:g} GB", "yes" if model["fits_in_memory"] else "no"
        licenses = "; adapter: ".join(model["licenses"].values()) or "see NOTICE.md"
        lines.append(f"{name:{name_width}}{download:10}{memory:10}{fits:6}{licenses}")
    if self_check := report.get("self_check"):
        lines += ["", f"Self-check of {self_check['model']}: {'passed' if self_check['passed'] else 'FAILED'}"]
        lines += [f"  {name}: {value}" for name, value in self_check["results"].items()]
    return "\n".join(lines)
