"""Workers whose behavior depends on the uploaded image's name, and a server that runs them.

python tests/app_fakes.py OUTPUT_DIRECTORY {scripted,token,mini}
"""

import hashlib
import json
import logging
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from acc3d.app.config import AppConfig
from acc3d.errors import Acc3DError
from acc3d.outputs import write_output_files
from acc3d.progress import report_progress

TIMEOUT = 240  # seconds
TOKEN = "test-token"
MISSING_MODEL = "example/missing-model"


def run_script(job, state_directory):
    """Crash, fail, block without reporting progress, or report progress until the file `release` exists."""
    if job["name"] == "crash":
        os._exit(7)
    if job["name"] == "invalid":
        raise Acc3DError(f"{state_directory}/image/invalid.png shows no object")
    if job["name"] in ("slow", "unresponsive"):
        report_progress("sample", 1, 4)
        while not Path(state_directory, "release").exists():
            time.sleep(0.02)
            if job["name"] == "slow":
                report_progress("sample", 1, 4)


class ScriptedTasks:
    """Stands in for both workers, and imports no numerical library."""

    def describe_model(self, model):
        if model["model"] == MISSING_MODEL:
            raise Acc3DError(f"{MISSING_MODEL} could not be downloaded")
        return {"name": "scripted", "description": "scripted", "image_size": 8, "is_preview": False, "defaults": {}}

    def check_image(self, image, **_):
        return hashlib.sha256(Path(image).read_bytes()).hexdigest()

    def run_image_job(self, job, model, state_directory, result_directory):
        directory = Path(result_directory)
        write_output_files({directory / "views.png": b"views"})
        run_script(job, state_directory)
        write_output_files({directory / "report.json": json.dumps({"pid": os.getpid()}).encode()})
        return {"files": ["report.json", "views.png"]}


def create_mini_tasks():
    from acc3d.app.model_tasks import ModelTasks
    from acc3d.cli.startup import import_minimal_diffusers

    import_minimal_diffusers()  # as `acc3d infer` does for `mini`, which saves seconds

    class ScriptedModelTasks(ModelTasks):
        def run_image_job(self, job, model, state_directory, result_directory):
            run_script(job, state_directory)
            return super().run_image_job(job, model, state_directory, result_directory)

    return ScriptedModelTasks()


def create_image_tasks():
    """Return the real tasks with SAM replaced: a prompt's masks are the nonwhite component under it."""
    import numpy as np
    from scipy import ndimage

    from acc3d.app.image_tasks import ImageTasks
    from acc3d.background_removal.api import BackgroundRemover
    from acc3d.background_removal.prompts import ForegroundSelector

    class ComponentSegmenter:
        def __init__(self, photo):
            self.labels, _ = ndimage.label(np.asarray(photo.reduce(4)).min(axis=-1) < 250)

        def predict_masks(self, points=None, point_labels=None, boxes=None):
            centers = np.reshape(boxes, (-1, 2, 2)).mean(axis=1) if points is None else np.asarray(points)[:, 0]
            columns, rows = (centers * self.labels.shape[::-1]).astype(int).T
            masks = self.labels == self.labels[rows, columns][:, None, None]
            return np.where(masks, 8, -8).astype(np.float32), np.ones(len(masks), np.float32)

    BackgroundRemover._get_selector = lambda remover, _: ForegroundSelector(ComponentSegmenter(remover.photo))
    return ImageTasks()


def create_scripted_config(output_directory, **settings):
    tasks = "app_fakes:ScriptedTasks"
    return AppConfig(output_directory=output_directory, model_tasks=tasks, image_tasks=tasks, **settings)


@contextmanager
def start_server(output_directory, kind):
    """Yield the process and the URL of a server on a free loopback port."""
    command = [sys.executable, "-u", __file__, str(output_directory), kind]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, next(match[0] for line in process.stdout if (match := re.search(r"http://[\d.:]+", line)))
        finally:
            process.send_signal(signal.SIGINT)


def wait_until(get_value):
    deadline = time.monotonic() + TIMEOUT
    while not (value := get_value()):
        assert time.monotonic() < deadline, f"the condition was not met within {TIMEOUT} s"
        time.sleep(0.02)
    return value


def wait_for_job(client, job_id, statuses=("succeeded", "failed", "cancelled")):
    return wait_until(lambda: (job := client.get(f"/api/jobs/{job_id}").json())["status"] in statuses and job)


if __name__ == "__main__":
    from acc3d.app.server import serve_app

    logging.basicConfig(level=logging.INFO, stream=sys.stdout)
    output_directory, kind = Path(sys.argv[1]), sys.argv[2]
    config = create_scripted_config(output_directory, token=TOKEN if kind == "token" else None)
    if kind == "mini":
        tasks = {"model_tasks": "app_fakes:create_mini_tasks", "image_tasks": "app_fakes:create_image_tasks"}
        config = AppConfig(output_directory=output_directory, models=["mini", MISSING_MODEL], device="cpu", **tasks)
    with suppress(KeyboardInterrupt):
        serve_app(config, "127.0.0.1", 0)
