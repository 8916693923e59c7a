"""Device selection, and the precision that networks run in."""

import logging
import os
import platform
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from acc3d.errors import Acc3DError
from acc3d.failures import summarize_error

logger = logging.getLogger(__name__)

GPU_TYPES = ("cuda", "mps")  # in order of preference
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}  # by precision
BFLOAT16_CAPABILITIES = ("avx512_bf16", "amx_bf16", "bf16")  # the last is Arm's
MIN_BFLOAT16_PARAMETER_COUNT = 20_000_000  # a smaller network gains little from bfloat16 on a CPU


def list_gpus() -> list[torch.device]:
    """Return the GPUs that torch counts, whether or not they are usable."""
    device_counts = {device_type: getattr(torch, device_type).device_count() for device_type in GPU_TYPES}
    return [torch.device(device_type, index) for device_type, count in device_counts.items() for index in range(count)]


def probe_device(device: torch.device) -> str | None:
    """Run one kernel on `device`. Return the reason if that fails, as with an old driver, and otherwise None."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch's warning duplicates the error
        try:
            (torch.ones(2, device=device) + 1).cpu()
        except Exception as error:  # RuntimeError, AssertionError or DeferredCudaCallError, depending on the build
            return summarize_error(error)
    return None


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """Return the device `name`, or raise `Acc3DError` if it is missing or unusable.

    The default is CUDA, else MPS, else the CPU. An unusable default GPU is logged, and replaced by the CPU. Under a
    distributed launcher, a GPU type with no index means the GPU of this process's `LOCAL_RANK`.
    """
    if str(name) == "cpu":
        return torch.device("cpu")
    gpus = list_gpus()
    choices = [*dict.fromkeys(gpu.type for gpu in gpus), *map(str, gpus), "cpu"]
    if name is not None and str(name) not in choices:
        detail = f" ({probe_device(torch.device(name))})" if str(name) == "cuda" else ""
        raise Acc3DError(f"no device {str(name)!r} is available{detail}: choose from {', '.join(choices)}")
    device = torch.device(name or choices[0])
    if device.type == "cpu":
        return device
    if device.index is None and "LOCAL_RANK" in os.environ:
        candidates = [gpu for gpu in gpus if gpu.type == device.type]
        device = candidates[int(os.environ["LOCAL_RANK"]) % len(candidates)]
    if (reason := probe_device(device)) is None:
        return device
    if name is not None:
        raise Acc3DError(f"device {name} is unusable ({reason}): fix the driver or torch's build, or use --device cpu")
    logger.warning("Using the CPU, because device %s is unusable: %s", device, reason)
    return torch.device("cpu")


def describe_device(device: torch.device) -> str:
    """Return the product name of a usable `device`."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpu_info_path = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.+)", cpu_info_path.read_text()) if cpu_info_path.exists() else None
    name = match[1] if match else platform.processor() or platform.machine()
    return f"{name}, " + (f"{torch.get_num_threads()} threads" if device.type == "cpu" else device.type)


def has_native_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has bfloat16 instructions. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    capabilities = torch.cpu.get_capabilities()
    has_instructions = device.type == "cpu" and any(capabilities.get(name) for name in BFLOAT16_CAPABILITIES)
    # torch reaches these instructions through oneDNN, which some builds lack.
    return has_instructions and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def get_default_dtype(device: torch.device) -> torch.dtype:
    """Return the fastest dtype for inference with a large model on `device`."""
    if device.type != "cpu":
        return torch.float16
    return torch.bfloat16 if has_native_bfloat16(device) else torch.float32


def select_dtype(device: torch.device, precision: str | None, parameter_count: int) -> torch.dtype:
    """Return the dtype of `precision`. For None or "auto", it is the default, but float32 for a small CPU model."""
    if precision in DTYPES:
        return DTYPES[precision]
    if precision not in (None, "auto"):
        raise Acc3DError(f"precision must be one of auto, {', '.join(DTYPES)}, not {precision!r}")
    is_small = device.type == "cpu" and parameter_count < MIN_BFLOAT16_PARAMETER_COUNT
    return torch.float32 if is_small else get_default_dtype(device)


@contextmanager
def enable_tf32() -> Iterator[None]:
    """Run CUDA's float32 matrix products in TF32, as cuDNN's convolutions do by default. No other device is affected.

    The caller's setting is restored. Reading `allow_tf32` raises once it disagrees with `fp32_precision`, so only
    `fp32_precision` is read, and `allow_tf32`, which sets both, is written.
    """
    matmul = torch.backends.cuda.matmul
    previous_precision = matmul.fp32_precision
    if previous_precision == "tf32":
        yield
        return
    matmul.allow_tf32 = True
    try:
        yield
    finally:
        matmul.allow_tf32 = False
        matmul.fp32_precision = previous_precision
