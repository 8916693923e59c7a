"""Profiling of a function's latency, FLOPs and peak memory."""

import ctypes
import logging
import platform
import statistics
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

import psutil
import torch

from acc3d.bench.flops import count_tflop
from acc3d.sampling import read_synchronized_clock

logger = logging.getLogger(__name__)

T = TypeVar("T")
POLL_INTERVAL_SECONDS = 0.02


@dataclass
class ResourceUsage:
    seconds: float = 0.0
    tflop: float = 0.0
    peak_gb: float = 0.0

    def __add__(self, other: "ResourceUsage") -> "ResourceUsage":
        return ResourceUsage(self.seconds + other.seconds, self.tflop + other.tflop, max(self.peak_gb, other.peak_gb))


@contextmanager
def track_peak_memory(device: torch.device, usage: ResourceUsage) -> Iterator[None]:
    """Record the peak memory, weights included, in `usage`: torch's allocation on a GPU, else the process's RSS."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        yield
        usage.peak_gb = torch.cuda.max_memory_reserved(device) / 1e9
        return
    if platform.libc_ver()[0] == "glibc":  # glibc otherwise retains memory that was freed earlier
        ctypes.CDLL(None).malloc_trim(0)
    process, stop_event = psutil.Process(), threading.Event()

    def poll_memory() -> None:
        while True:
            used_bytes = torch.mps.driver_allocated_memory() if device.type == "mps" else process.memory_info().rss
            usage.peak_gb = max(usage.peak_gb, used_bytes / 1e9)
            if stop_event.wait(POLL_INTERVAL_SECONDS):
                return

    polling_thread = threading.Thread(target=poll_memory, daemon=True)
    polling_thread.start()
    try:
        yield
    finally:
        stop_event.set()
        polling_thread.join()


class StageProfiler:
    """Accumulates one pipeline's resource usage by stage.

    A duration is the median of `repeat_count` runs, after `warmup_count` untimed runs.
    """

    def __init__(self, name: str, device: torch.device, warmup_count: int = 0, repeat_count: int = 1) -> None:
        self.name, self.device, self.warmup_count, self.repeat_count = name, device, warmup_count, repeat_count
        self.stages: dict[str, ResourceUsage] = {}

    @torch.no_grad()
    def __call__(
        self,
        stage: str,
        function: Callable[[], T],
        scale: float = 1,
        count_stage_tflop: Callable[[], float] | None = None,
    ) -> T:
        """Profile `function`, which is 1 / `scale` of `stage`, and return its result.

        `count_stage_tflop` replaces counting `function` without data, which fails if it branches on values.
        """
        usage, durations = ResourceUsage(), []
        for _ in range(self.warmup_count):
            function()
        with track_peak_memory(self.device, usage):
            for _ in range(self.repeat_count):
                start_time = read_synchronized_clock(self.device)
                result = function()
                durations.append(read_synchronized_clock(self.device) - start_time)
        usage.seconds = scale * statistics.median(durations)
        usage.tflop = count_stage_tflop() if count_stage_tflop else scale * count_tflop(function)
        logger.debug("%s, %s: %g x %.3f s", self.name, stage, scale, usage.seconds / scale)
        self.stages[stage] = self.stages.get(stage, ResourceUsage()) + usage
        return result

    def build_report(self) -> dict[str, Any]:
        total = sum(self.stages.values(), ResourceUsage())
        return {stage: asdict(usage) for stage, usage in (self.stages | {"total": total}).items()}
