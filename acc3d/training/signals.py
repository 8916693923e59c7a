"""Deferral of termination signals until a checkpoint is saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

# Ctrl-C, kill, a closed terminal, and a cluster scheduler's time limit warning.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1") if hasattr(signal, name)]


@dataclass
class StopRequest:
    signal_number: int = 0  # 0 until a signal is received


@contextmanager
def defer_stop_signals() -> Iterator[StopRequest]:
    """Record a termination signal, and raise it when the block exits. A second Ctrl-C interrupts immediately."""
    request = StopRequest()

    def record_signal(signal_number: int, _: Any) -> None:
        if request.signal_number and signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal_number = signal_number

    is_main_thread = threading.current_thread() is threading.main_thread()
    handled_signals = [
        signal_number
        for signal_number in STOP_SIGNALS
        if is_main_thread and signal.getsignal(signal_number) not in (signal.SIG_IGN, None)
    ]
    previous_handlers = {
        signal_number: signal.signal(signal_number, record_signal) for signal_number in handled_signals
    }
    try:
        yield request
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
    if request.signal_number:
        signal.raise_signal(request.signal_number)
        raise KeyboardInterrupt  # the application's signal handler returned without exiting
