"""Load `acc3d app` with jobs from many clients, and kill it once on the way.

    python benchmarks/app_load.py [--jobs 200] [--clients 20] [--kind mixed|views|mesh] [--model mini]

A `mesh` job is the default request. A `views` job has `no_mesh`, and is about ten times as short. `mixed` makes every
tenth job a `mesh` job. The server is the real command, on a free loopback port. The exit status is 1 if a target is
missed.
"""

import argparse
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path
from typing import Any

import httpx2
import psutil

import acc3d

IMAGE_PATH = Path(__file__).parents[1] / "data/examples/toy.png"
MIXED_MESH_PERIOD = 10
KILL_FRACTION = 0.25  # of the jobs that finish before the kill, which leaves a long run to measure memory in
POLL_INTERVAL, RECONNECT_TIMEOUT = 0.5, 300  # seconds
MAX_STATUS_SECONDS, MAX_COST_RATIO, MAX_MEMORY_RATIO = 0.2, 1.1, 1.1


class Server:
    def __init__(self, output_directory: Path, model: str) -> None:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        self.url, self.ready_time = f"http://127.0.0.1:{port}", float("inf")
        options = ["--out", str(output_directory), "--port", str(port), "--model", model]
        self.command = [sys.executable, "-u", "-m", "acc3d", "app", *options]

    def start_process(self) -> None:
        self.process = subprocess.Popen(
            self.command, stdout=subprocess.PIPE, text=True, env=os.environ | {"ACC3D_TOKEN": ""}
        )
        if not any(self.url in line for line in self.process.stdout):
            sys.exit("the server did not start")
        httpx2.get(f"{self.url}/api/info", timeout=RECONNECT_TIMEOUT, trust_env=False)
        self.ready_time = time.perf_counter()

    def kill_process(self) -> None:
        self.ready_time = float("inf")
        with self.process:
            self.process.kill()

    def measure_memory_mb(self) -> tuple[float, float]:
        """Return the resident memory of the server, and of its workers together."""
        process = psutil.Process(self.process.pid)
        return process.memory_info().rss / 1e6, sum(child.memory_info().rss for child in process.children()) / 1e6


class Client:
    def __init__(self, server: Server) -> None:
        self.server, self.status_seconds = server, []
        self.session = httpx2.Client(base_url=server.url, timeout=RECONNECT_TIMEOUT, trust_env=False)

    def send_request(self, method: str, path: str, **options: Any) -> httpx2.Response:
        """Send a request, and repeat it while the server is down."""
        deadline = time.monotonic() + RECONNECT_TIMEOUT
        while True:
            try:
                return self.session.request(method, path, **options)
            except httpx2.TransportError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(POLL_INTERVAL)

    def run_job(self, seed: int, has_mesh: bool) -> dict[str, Any] | None:
        """Return the finished job, or None if it was lost, failed, or lacks a file."""
        form, files = {"seed": seed, "mesh": has_mesh}, {"image": (IMAGE_PATH.name, IMAGE_PATH.read_bytes())}
        job = self.send_request("POST", "/api/jobs", data=form, files=files).raise_for_status().json()
        path = f"/api/jobs/{job['id']}"
        while job.get("status") in ("queued", "running"):
            time.sleep(POLL_INTERVAL)
            start_time = time.perf_counter()
            job = self.send_request("GET", path).json()
            if start_time > self.server.ready_time:
                self.status_seconds.append(time.perf_counter() - start_time)
        if (
            job.get("status") != "succeeded"
            or self.send_request("GET", f"{path}/files/report.json").json()["seed"] != seed
        ):
            return None
        name, signature = ("mesh.glb", b"glTF") if has_mesh else ("views.png", b"\x89PNG")
        return job if self.send_request("GET", f"{path}/files/{name}").content.startswith(signature) else None


def compare_warm_cost(server: Server, pipeline: Any, has_mesh: bool, repeat_count: int) -> tuple[float, float]:
    """Return the median seconds of a job, from before its upload to `finished_at`, and of `acc3d.infer`, alternated."""
    client, server_seconds, python_seconds = Client(server), [], []
    for seed in range(repeat_count + 1):  # the first of each is a warm-up
        start_time = time.time()
        if (job := client.run_job(seed, has_mesh)) is None:
            sys.exit("a job failed")
        server_seconds.append(datetime.fromisoformat(job["finished_at"]).timestamp() - start_time)
        with tempfile.TemporaryDirectory() as directory:
            start_time = time.time()
            acc3d.infer(IMAGE_PATH, directory, model=pipeline, seed=seed, mesh=has_mesh)
            python_seconds.append(time.time() - start_time)
    return statistics.median(server_seconds[1:]), statistics.median(python_seconds[1:])


def run_load(server: Server, mesh_flags: list[bool], client_count: int) -> list[tuple[str, str, bool]]:
    """Run one job per entry of `mesh_flags`, and return the rows of the report."""
    clients, jobs, memory_samples = [Client(server) for _ in range(client_count)], [], []
    finished_jobs = threading.Semaphore(0)

    def run_client(client_index: int) -> None:
        for seed in range(client_index, len(mesh_flags), client_count):
            job = None
            try:
                job = clients[client_index].run_job(seed, mesh_flags[seed])
            except (httpx2.HTTPError, KeyError) as error:
                print(f"job {seed}: {error!r}", file=sys.stderr)
            finally:
                jobs.append(job)
                finished_jobs.release()

    start_time, kill_index = time.perf_counter(), int(KILL_FRACTION * len(mesh_flags))
    with ThreadPoolExecutor(client_count) as executor:
        executor.map(run_client, range(client_count))
        for job_index in range(len(mesh_flags)):
            if job_index == kill_index:
                server.kill_process()
                server.start_process()
            finished_jobs.acquire()
            if job_index >= kill_index:
                memory_samples.append(server.measure_memory_mb())
    latencies = sorted(seconds for client in clients for seconds in client.status_seconds)
    percentiles = " / ".join(f"{1000 * latencies[int(q * (len(latencies) - 1))]:.0f}" for q in (0.5, 0.99, 1))
    completed_text = f"{sum(map(bool, jobs))} of {len(jobs)}, in {time.perf_counter() - start_time:.0f} s"
    rows = [
        (f"jobs with correct files ({sum(mesh_flags)} with a mesh)", completed_text, all(jobs)),
        (
            f"{len(latencies)} status calls: median / 99% / maximum",
            f"{percentiles} ms",
            latencies[-1] <= MAX_STATUS_SECONDS,
        ),
    ]
    for name, samples in zip(("server", "workers"), zip(*memory_samples, strict=True), strict=True):
        third = max(1, len(samples) // 3)
        thirds = [
            statistics.median(part) for part in (samples[:third], samples[third:-third] or samples, samples[-third:])
        ]
        text = " / ".join(f"{megabytes:.0f}" for megabytes in thirds) + " MB"
        rows.append((f"memory of the {name}, by third after the kill", text, thirds[2] <= MAX_MEMORY_RATIO * thirds[1]))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--clients", type=int, default=20)
    parser.add_argument("--kind", choices=("mixed", "views", "mesh"), default="mixed")
    parser.add_argument("--model", default="mini")
    parser.add_argument("--repeats", type=int, default=9, help="timed warm jobs with a mesh; twice as many without")
    args = parser.parse_args()
    mesh_period = {"mixed": MIXED_MESH_PERIOD, "mesh": 1, "views": None}[args.kind]
    mesh_flags = [mesh_period is not None and index % mesh_period == 0 for index in range(args.jobs)]
    pipeline = acc3d.Acc3DPipeline.from_pretrained(args.model) if args.repeats else None
    with tempfile.TemporaryDirectory() as directory:
        server, rows = Server(Path(directory), args.model), []
        server.start_process()
        try:
            for has_mesh in sorted(set(mesh_flags), reverse=True) if pipeline else ():
                job_seconds, python_seconds = compare_warm_cost(
                    server, pipeline, has_mesh, args.repeats * (2 - has_mesh)
                )
                ratio = job_seconds / python_seconds
                name = f"a warm {'mesh' if has_mesh else 'views'} job / the same in Python"
                rows.append(
                    (name, f"{job_seconds:.3f} / {python_seconds:.3f} s = {ratio:.2f}", ratio <= MAX_COST_RATIO)
                )
            rows += run_load(server, mesh_flags, args.clients)
        finally:
            with server.process:
                server.process.terminate()
    print("| | measured | target |\n|---|---|---|")
    for name, text, is_met in rows:
        print(f"| {name} | {text} | {'met' if is_met else 'MISSED'} |")
    sys.exit(not all(is_met for _, _, is_met in rows))


if __name__ == "__main__":
    main()
