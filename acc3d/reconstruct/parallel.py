"""Thread parallelism for array code. NumPy, SciPy and OpenCV release the GIL on large arrays."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from threadpoolctl import threadpool_limits

MAX_THREAD_COUNT = 6  # one per view, which also bounds the peak memory


def map_in_threads[T](function: Callable[..., T], *iterables: Iterable[Any]) -> list[T]:
    """Return `list(map(function, *iterables))`, computed with one thread per available CPU core."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with ThreadPoolExecutor(min(core_count, MAX_THREAD_COUNT)) as executor:
        return list(executor.map(function, *iterables))


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Run BLAS on one thread. Its idle threads spin between the small products, on the cores of `map_in_threads`."""
    with threadpool_limits(1, user_api="blas"):
        yield
