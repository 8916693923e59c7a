"""Recognizing failures of the environment, whichever library raised or wrapped them. This imports no library."""

import errno
import re
from collections.abc import Iterator

from acc3d.errors import Acc3DError

OUT_OF_MEMORY_PATTERN = re.compile(
    r"out of memory"  # CUDA and MPS
    r"|DefaultCPUAllocator|Cannot allocate memory|bad_alloc|bad allocation"  # the CPU
    r"|_STATUS_ALLOC_FAILED"  # cuBLAS and cuDNN
    r"|Invalid buffer size"  # MPS, for one tensor above its limit
)
MEMORY_REMEDIES = {  # by command
    "infer": "use --fast-decode, --model mini or another --device",
    "app": "use --model mini or another --device",
    "mesh": "use smaller views",
    "render": "lower --size or --workers",
    "train": "lower the stage's batch_size and raise its accumulate, or set gradient_checkpointing=true",
    "eval": "lower --size, or use --skip lpips features or another --device",
    "diversity": "lower --seeds, or use another --device",
    "act": "lower act.batch_size or --count, or use another --device",
    "bench": "lower --train-size, or use another --device",
}


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error`, and each exception that it was explicitly raised from."""
    visited_ids = set()
    while error is not None and id(error) not in visited_ids:
        visited_ids.add(id(error))
        yield error
        error = error.__cause__


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` or one of its causes is a failed allocation, on any device."""
    return any(
        isinstance(cause, MemoryError)
        or type(cause).__name__ == "OutOfMemoryError"
        or (isinstance(cause, OSError) and cause.errno == errno.ENOMEM)
        or (isinstance(cause, RuntimeError) and OUT_OF_MEMORY_PATTERN.search(str(cause)))
        for cause in _iterate_causes(error)
    )


def describe_hub_denial(error: BaseException) -> str | None:
    """Return the status and the remedy if `error` or one of its causes is an HTTP 401 or 403, and otherwise None."""
    for cause in _iterate_causes(error):
        status_code = getattr(getattr(cause, "response", None), "status_code", None)
        if status_code in (401, 403):
            return (
                f"the Hugging Face Hub denied access (HTTP {status_code}): check the model's name, accept its terms if "
                "it is gated, and run `hf auth login` or set HF_TOKEN to a valid token"
            )
    return None


def summarize_error(error: BaseException) -> str:
    """Return one line: the remedy for a Hub denial, or else the first line of the message of `error`."""
    return describe_hub_denial(error) or str(error).strip().split("\n")[0].rstrip(".") or type(error).__name__


def describe_error(error: Exception, command: str) -> str | None:
    """Return the message for an error that the user of `command` can remedy, or None for a bug."""
    if is_out_of_memory(error):
        remedy = MEMORY_REMEDIES.get(command, "use a machine with more memory")
        return f"out of memory: close other programs, or {remedy}"
    if isinstance(error, Acc3DError):
        return str(error)
    return describe_hub_denial(error) or (str(error) if isinstance(error, OSError) else None)
