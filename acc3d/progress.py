"""Progress of a long call, by stage. A listener may raise an exception to cancel the call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

type ProgressListener = Callable[[str, int, int], None]  # (stage, completed step count, step count)

_listener: ContextVar[ProgressListener | None] = ContextVar("progress_listener", default=None)


def report_progress(stage: str, completed_count: int = 0, step_count: int = 1) -> None:
    """Tell the listener, if there is one, that `completed_count` of the `step_count` steps of `stage` are done."""
    if listener := _listener.get():
        listener(stage, completed_count, step_count)


@contextmanager
def listen_to_progress(listener: ProgressListener) -> Iterator[None]:
    """Call `listener` for each `report_progress` in this thread, until the block ends."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
