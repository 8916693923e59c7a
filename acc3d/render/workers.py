"""Run render jobs in parallel worker processes.

Workers are new interpreters that run this module and exchange JSON lines. `multiprocessing` would either fork, which is
unsafe once torch or Embree has threads, or re-import the caller's script, which needs a `__main__` guard. loky needs
neither, but one crash fails every job in its pool, and its resource tracker imports modules from the working directory.
"""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from queue import SimpleQueue

from acc3d.render.jobs import Job, run_job
from acc3d.rigs.base import Camera, Rig
from acc3d.rigs.registry import get_rig


def get_cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_jobs(jobs: Sequence[Job], max_workers: int) -> Iterator[str | None]:
    """Yield the result of `run_job` for each of `jobs`, in order."""
    process_count = min(max_workers, len(jobs))
    if max_workers == 1 or len(jobs) <= 1:
        yield from map(run_job, jobs)
        return
    workers = [_Worker() for _ in range(process_count)]
    idle_workers: SimpleQueue[_Worker] = SimpleQueue()
    for worker in workers:
        idle_workers.put(worker)

    def run_on_idle_worker(job: Job) -> str | None:
        worker = idle_workers.get()
        try:
            return worker.run_job(job)
        finally:
            idle_workers.put(worker)

    executor = ThreadPoolExecutor(process_count)
    try:
        yield from executor.map(run_on_idle_worker, jobs)
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.stop_process()
        executor.shutdown()


class _Worker:
    def __init__(self) -> None:
        self.is_stopped = False
        self.process = _start_process()

    def run_job(self, job: Job) -> str | None:
        """Run `job` in the worker process. A crash fails only this job: the next job restarts the process."""
        if self.process.poll() is not None and not self.is_stopped:
            _terminate_process(self.process)
            self.process = _start_process()
        assert self.process.stdin and self.process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(asdict(job)), file=self.process.stdin, flush=True)
        if line := self.process.stdout.readline():
            reply = json.loads(line)
            if "os_error" in reply:
                raise OSError(reply["os_error"])
            return reply["error_message"]
        exit_status = _terminate_process(self.process)
        job.remove_staging_directories()
        return f"{job.label} crashed its worker with exit status {exit_status}: if memory ran out, use fewer --workers"

    def stop_process(self) -> None:
        self.is_stopped = True
        _terminate_process(self.process)


def _start_process() -> "subprocess.Popen[str]":
    environment_overrides = {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    command = [sys.executable, "-P", "-m", __name__]  # -P: import nothing from the working directory
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | environment_overrides
    )


def _terminate_process(process: "subprocess.Popen[str]") -> int:
    process.terminate()
    with suppress(BrokenPipeError), process:  # closes the pipes, and waits
        pass
    return process.wait()


def _decode_job(line: str) -> Job:
    fields = json.loads(line)
    cameras = tuple(Camera(**camera) for camera in fields["rig"]["cameras"])
    return Job(**fields | {"rig": get_rig(Rig(**fields["rig"] | {"cameras": cameras}))})


def _serve_jobs() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent process handles Ctrl-C
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # unwind the stack, to remove the staging directory
    reply_stream = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # redirect library output, including from C, away from the reply stream
    for line in sys.stdin:
        try:
            reply = {"error_message": run_job(_decode_job(line))}
        except OSError as error:  # such as a full disk, which aborts the run
            reply = {"os_error": str(error)}
        print(json.dumps(reply), file=reply_stream, flush=True)


if __name__ == "__main__":
    _serve_jobs()
