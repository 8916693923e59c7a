"""A worker process, whose methods the server calls through JSON lines.

A worker runs one call at a time on its main thread, and short concurrent calls on a second one. It exits as soon as
its standard input closes, so it does not outlive a killed server.
"""

import gc
import json
import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from http import HTTPStatus
from itertools import count
from pathlib import Path
from pkgutil import resolve_name
from queue import SimpleQueue
from typing import Any, NoReturn

from acc3d.app.errors import RequestError
from acc3d.failures import describe_error, summarize_error
from acc3d.progress import ProgressListener, listen_to_progress
from acc3d.redaction import redact_paths

type Message = dict[str, Any]
type PendingCalls = dict[int, tuple[Future[Any], ProgressListener | None]]  # by call id

# glibc reuses freed blocks of up to 32 MiB, and keeps 128 MiB, so that each job does not fault its pages in again.
ALLOCATOR_SETTINGS = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(128 << 20)}


class WorkerExitError(RequestError):
    def __init__(self, exit_status: int) -> None:
        message = f"the worker process ended with exit status {exit_status}: it crashed, or ran out of memory"
        super().__init__(message, status_code=HTTPStatus.SERVICE_UNAVAILABLE)


class CancelledCallError(BaseException):
    """Raised inside the worker. It is not an `Exception`, so that no library handles it."""


class Worker:
    """The server's end. The process starts at the first call, and again at the first call after it has ended."""

    def __init__(self, tasks_reference: str, temporary_directory: Path, idle_timeout: float | None = None) -> None:
        """`tasks_reference` is the `module:Class` whose methods are called. `idle_timeout` is in seconds."""
        self._command = [sys.executable, "-P", "-m", __name__, tasks_reference, str(temporary_directory)]
        self._idle_timeout = idle_timeout
        self._idle_timer: threading.Timer | None = None
        self._lock, self._call_ids, self._is_closed = threading.RLock(), count(), False
        self._process: subprocess.Popen[str] | None = None
        self._pending_calls: PendingCalls = {}

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def submit_call(
        self, method: str, arguments: Message, is_concurrent: bool = False, listener: ProgressListener | None = None
    ) -> tuple[int, Future[Any]]:
        """Return the call's id, and a future of its result. Paths in `arguments` arrive as strings."""
        future: Future[Any] = Future()
        with self._lock:
            self.start_process()
            call_id = next(self._call_ids)
            self._pending_calls[call_id] = (future, listener)
            self._send({"id": call_id, "method": method, "arguments": arguments, "is_concurrent": is_concurrent})
        return call_id, future

    def call_method(self, method: str, /, *, is_concurrent: bool = False, **arguments: Any) -> Any:
        return self.submit_call(method, arguments, is_concurrent)[1].result()

    def cancel_call(self, call_id: int) -> None:
        """Make the call fail when it next reports progress."""
        with self._lock:
            self._send({"cancel": call_id})

    def start_process(self) -> None:
        with self._lock:
            if self._is_closed:
                raise RequestError("the server is stopping", status_code=HTTPStatus.SERVICE_UNAVAILABLE)
            if self._process is None:
                environment = ALLOCATOR_SETTINGS | dict(os.environ) | {"PYTHONPATH": os.pathsep.join(sys.path)}
                pipe = subprocess.PIPE
                self._process = subprocess.Popen(self._command, stdin=pipe, stdout=pipe, text=True, env=environment)
                self._pending_calls = {}
                arguments = (self._process, self._pending_calls)
                threading.Thread(target=self._read_replies, args=arguments, daemon=True).start()

    def kill_process(self) -> None:
        with self._lock:
            if process := self._process:
                self._process = None
                process.kill()
                process.wait()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self.kill_process()

    def _send(self, message: Message) -> None:
        if self._process and self._process.stdin:
            with suppress(OSError):  # the process has ended, and `_read_replies` fails its calls
                print(json.dumps(message, default=os.fspath), file=self._process.stdin, flush=True)

    def _read_replies(self, process: "subprocess.Popen[str]", pending_calls: PendingCalls) -> None:
        assert process.stdout
        for line in process.stdout:
            if not line.endswith("\n"):
                break  # the process was killed while writing
            reply = json.loads(line)
            future, listener = pending_calls[reply["id"]]
            if "progress" in reply:
                if listener:
                    listener(*reply["progress"])
                continue
            del pending_calls[reply["id"]]
            if "error" in reply:
                future.set_exception(RequestError(reply["error"], reply["field"]))
            else:
                future.set_result(reply["result"])
            self._restart_idle_timer()
        with self._lock:
            if self._process is process:
                self._process = None
        with suppress(OSError), process:  # closes the pipes, and waits
            pass
        for future, _ in pending_calls.values():
            future.set_exception(WorkerExitError(process.wait()))

    def _restart_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        if self._idle_timeout is not None:
            self._idle_timer = threading.Timer(self._idle_timeout, self._kill_if_idle)
            self._idle_timer.daemon = True
            self._idle_timer.start()

    def _kill_if_idle(self) -> None:
        with self._lock:
            if not self._pending_calls:
                self.kill_process()


class _CallServer:
    """The worker's end."""

    def __init__(self, temporary_directory: Path) -> None:
        # Libraries, including those in C, get no access to the two streams of the protocol.
        self._requests, self._replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._reply_lock = threading.Lock()
        self._queues: dict[bool, SimpleQueue[Message]] = {False: SimpleQueue(), True: SimpleQueue()}
        self._cancelled_id: int | None = None
        state_directory = re.escape(str(temporary_directory.parent))
        self._private_directories = re.compile(rf"{state_directory}(?:[/\\][\w.-]+)*[/\\]")

    def serve_calls(self, create_tasks: Callable[[], Any]) -> NoReturn:
        threading.Thread(target=self._read_requests, daemon=True).start()
        tasks = create_tasks()
        gc.freeze()  # later collections skip the imported modules
        threading.Thread(target=self._run_calls, args=(tasks, True), daemon=True).start()
        self._run_calls(tasks, False)

    def _read_requests(self) -> None:
        try:
            for request in map(json.loads, self._requests):
                if "cancel" in request:
                    self._cancelled_id = request["cancel"]
                else:
                    self._queues[request["is_concurrent"]].put(request)
        finally:
            os._exit(0)

    def _run_calls(self, tasks: Any, is_concurrent: bool) -> NoReturn:
        while True:
            request = self._queues[is_concurrent].get()
            self._send({"id": request["id"], **self._run_call(tasks, request)})

    def _run_call(self, tasks: Any, request: Message) -> Message:
        def send_progress(*progress: Any) -> None:
            if self._cancelled_id == request["id"]:
                raise CancelledCallError
            self._send({"id": request["id"], "progress": progress})

        try:
            with listen_to_progress(send_progress):
                return {"result": getattr(tasks, request["method"])(**request["arguments"])}
        except CancelledCallError:
            return {"error": "cancelled", "field": None}
        except Exception as error:
            if (message := describe_error(error, "app")) is None:
                traceback.print_exc()
                message = f"unexpected {type(error).__name__}: {summarize_error(error)}. The server's log has details"
            return {"error": redact_paths(self._shorten_paths(message)), "field": getattr(error, "field", None)}

    def _shorten_paths(self, value: Any) -> Any:
        """Reduce each path inside the store, in any string of the JSON `value`, to its file name."""
        match value:
            case str():
                return self._private_directories.sub("", value)
            case list():
                return [self._shorten_paths(item) for item in value]
            case dict():
                return {key: self._shorten_paths(item) for key, item in value.items()}
        return value

    def _send(self, reply: Message) -> None:
        with self._reply_lock, suppress(BrokenPipeError):
            print(json.dumps(self._shorten_paths(reply)), file=self._replies, flush=True)


def _run_worker(tasks_reference: str, temporary_directory: str) -> NoReturn:
    for signal_number in (signal.SIGINT, signal.SIGTERM):  # the server handles them, and requeues the running job
        signal.signal(signal_number, signal.SIG_IGN)
    tempfile.tempdir = temporary_directory
    logging.getLogger("acc3d.inference").setLevel(logging.ERROR)  # its warnings become part of the job
    _CallServer(Path(temporary_directory)).serve_calls(lambda: resolve_name(tasks_reference)())


if __name__ == "__main__":
    _run_worker(*sys.argv[1:])
