"""The wall-clock time of each meshing stage."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from acc3d.progress import report_progress


class StageTimer:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def time_stage(self, name: str) -> Iterator[None]:
        """Add the duration of the block to `seconds[name]`."""
        report_progress(name)
        start_time = time.perf_counter()
        yield
        self.seconds[name] = round(self.seconds.get(name, 0) + time.perf_counter() - start_time, 3)
