"""Memory and threads for CPU inference in chunks."""

import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

CPU_KERNEL_DTYPES = (torch.float32, torch.bfloat16)
BUFFER_ALIGNMENT = 64  # bytes: one cache line
MAX_IDLE_BUFFER_BYTES = 2**29
MAX_BUFFER_SLACK = 4  # an idle buffer is reused for a request that is at most this many times smaller
MAX_WORKER_COUNT = 16  # more Python threads would contend for the GIL, so each worker gets several cores instead


def is_plain_inference(x: Tensor, *layers: Any) -> bool:
    """Return whether no gradient, autocast, adapter or offloading affects `layers`, so their weights can be read."""
    if torch.is_grad_enabled() or x.is_meta or torch.is_autocast_enabled(x.device.type):
        return False
    plain_types = (nn.Conv2d, nn.Linear, nn.GroupNorm, nn.LayerNorm)
    return all(type(layer) in plain_types and layer.weight.device == x.device for layer in layers if layer is not None)


def supports_cpu_kernels(x: Tensor, *layers: Any) -> bool:
    is_supported = x.device.type == "cpu" and x.dtype in CPU_KERNEL_DTYPES and not torch.compiler.is_compiling()
    return is_supported and is_plain_inference(x, *layers)


class BufferPool:
    """Reuses the memory of freed tensors. The first write to new memory costs several times an addition."""

    def __init__(self) -> None:
        self.idle_blocks: list[NDArray[np.uint8]] = []  # oldest first
        self.user_count = 0
        self.lock = threading.Lock()

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Keep freed memory until the outermost active block ends."""
        with self.lock:
            self.user_count += 1
        try:
            yield
        finally:
            with self.lock:
                self.user_count -= 1
                if not self.user_count:
                    self.idle_blocks = []

    def allocate(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return an uninitialized tensor. NumPy requests huge pages on Linux, whose first write is 6x faster."""
        byte_count = math.prod(shape) * dtype.itemsize
        block = self._take_block(byte_count + BUFFER_ALIGNMENT)
        offset = -block.ctypes.data % BUFFER_ALIGNMENT
        array = block[offset : offset + byte_count]
        if self.user_count:
            weakref.finalize(array, self._release_block, block)  # the tensor's storage keeps `array` alive
        return torch.from_numpy(array).view(dtype).view(shape)

    def _take_block(self, byte_count: int) -> NDArray[np.uint8]:
        with self.lock:
            sizes = list(map(len, self.idle_blocks))
            candidates = [index for index, size in enumerate(sizes) if 1 <= size / byte_count <= MAX_BUFFER_SLACK]
            if candidates:  # of equal sizes, the last one is the most likely to be in the cache
                return self.idle_blocks.pop(min(reversed(candidates), key=sizes.__getitem__))
            while sum(map(len, self.idle_blocks)) > MAX_IDLE_BUFFER_BYTES:
                del self.idle_blocks[0]
        return np.empty(byte_count, np.uint8)

    def _release_block(self, block: NDArray[np.uint8]) -> None:
        if self.user_count:
            self.idle_blocks.append(block)  # without the lock: the garbage collector may call this while it is held


BUFFER_POOL = BufferPool()


def split_evenly(length: int, max_length: int, min_part_count: int = 1) -> list[slice]:
    """Return consecutive slices of `range(length)`, each at most `max_length` long, whose lengths differ by 1 at most.

    Their number is a multiple of `min_part_count`, unless that exceeds `length`.
    """
    part_count = min(length, min_part_count * math.ceil(length / max(max_length, 1) / min_part_count))
    return [slice(length * index // part_count, length * (index + 1) // part_count) for index in range(part_count)]


def get_worker_count() -> int:
    thread_count = torch.get_num_threads()
    return thread_count // math.ceil(thread_count / MAX_WORKER_COUNT)


@cache
def _start_workers(worker_count: int, thread_count: int, process_id: int) -> ThreadPoolExecutor:
    """Return workers that share `thread_count` cores. `process_id` is in the cache key, since a fork has no threads."""
    executor, barrier = ThreadPoolExecutor(worker_count, "acc3d-cpu"), threading.Barrier(worker_count)

    def initialize_worker(_: int) -> None:
        torch.get_num_threads()  # torch's lazy initialization of this thread would undo the next line
        torch.set_num_threads(thread_count // worker_count)
        barrier.wait()

    list(executor.map(initialize_worker, range(worker_count)))
    torch.set_num_threads(thread_count)  # the setting is per thread, but is also the default for new threads
    return executor


def map_chunks[Chunk, Result](function: Callable[[Chunk], Result], chunks: Sequence[Chunk]) -> list[Result]:
    """Return `function(chunk)` for each chunk, without gradients.

    Each chunk runs on one core, so its data stays in that core's cache, and no core waits for another after each
    operation. Chunks that would leave over a fifth of the cores idle run in turn instead, on torch's own threads.
    """
    worker_count, is_inference_mode = get_worker_count(), torch.is_inference_mode_enabled()
    is_balanced = 5 * len(chunks) >= 4 * worker_count * math.ceil(len(chunks) / worker_count)
    is_traced = torch._C._len_torch_dispatch_stack() > 0  # a FLOP counter sees only its own thread

    def process_chunk(chunk: Chunk) -> Result:
        with torch.inference_mode(is_inference_mode), torch.no_grad():
            return function(chunk)

    with BUFFER_POOL.activate():
        if worker_count == 1 or is_traced or not is_balanced:
            return list(map(process_chunk, chunks))
        return list(_start_workers(worker_count, torch.get_num_threads(), os.getpid()).map(process_chunk, chunks))
