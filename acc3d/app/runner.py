"""The queue, which runs jobs in order in a worker process that keeps a model loaded."""

import logging
import threading
from collections import deque
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from http import HTTPStatus
from pathlib import Path
from typing import Any

from acc3d.app.config import AppConfig
from acc3d.app.errors import RequestError
from acc3d.app.records import STAGES, Job, JobRecord, Outcome, Progress
from acc3d.app.store import JobStore
from acc3d.app.worker import Worker, WorkerExitError
from acc3d.redaction import shorten_absolute_path

logger = logging.getLogger(__name__)

CANCEL_TIMEOUT = 2.0  # seconds for a cancelled job to reach its next stage, before its worker is killed


@dataclass
class _Run:
    """One attempt at a job."""

    record: JobRecord
    progress: Progress
    cancellation: Future[None] = field(default_factory=Future)

    def update_progress(self, stage: str, completed_count: int, step_count: int) -> None:
        """Record a call of `report_progress`. Every stage after `decode` is a part of meshing."""
        stages = STAGES[self.record.kind][: -1 if self.record.mesh_options is None else None]
        detail = f"step {min(completed_count + 1, step_count)} of {step_count}" if step_count > 1 else None
        if stage not in stages:
            is_meshing = "mesh" in stages and self.progress.stage in ("decode", "mesh")
            stage, detail, completed_count = "mesh" if is_meshing else self.progress.stage, stage, 0
        fraction = (stages.index(stage) + completed_count / step_count) / len(stages)
        self.progress = Progress(stage=stage, detail=detail, fraction=round(max(fraction, self.progress.fraction), 3))


class JobRunner:
    def __init__(self, store: JobStore, config: AppConfig) -> None:
        self.store, self.config = store, config
        self.worker = Worker(config.model_tasks, store.temporary_directory)
        self.models: dict[str, str] = {}  # the `--model` of each name that a request may use
        self.model_info: dict[str, Any] = {}  # about the default model
        self._queue = deque(record.id for record in store.list_jobs() if record.status == "queued")
        self._condition = threading.Condition(store.lock)
        self._run: _Run | None = None
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run_queue, daemon=True)

    def start_queue(self) -> None:
        """Load the default model, and raise `Acc3DError` if that fails. Then run jobs in the background."""
        models: list[Any] = list(self.config.models) or [None]
        first_model, *other_models = models
        self.model_info = self.worker.call_method("describe_model", model=self._get_load_arguments(first_model, True))
        default_name = self.model_info["name"]
        self.models = {shorten_absolute_path(default_name): first_model or default_name}
        for model in filter(None, other_models):
            name = shorten_absolute_path(model)
            is_ambiguous = self.models.get(name, model) != model
            self.models[f"{name}-{len(self.models) + 1}" if is_ambiguous else name] = model
        self._thread.start()

    def stop_queue(self) -> None:
        """Stop the worker. The running job is queued again, for the next start."""
        with self._condition:
            self._is_stopping = True
            self._condition.notify()
        self.worker.close()
        if self._thread.is_alive():
            self._thread.join()

    @property
    def default_model(self) -> str:
        return next(iter(self.models))

    @property
    def queued_count(self) -> int:
        return len(self._queue)

    def require_capacity(self) -> None:
        if self.queued_count >= self.config.max_queue_length:
            message = f"the queue is full ({self.config.max_queue_length} jobs): retry when some have finished"
            raise RequestError(message, status_code=HTTPStatus.TOO_MANY_REQUESTS)

    def check_sampling_options(self, model: str, options: dict[str, Any]) -> None:
        """Raise `RequestError` if `model` is not offered, or if the worker can tell that it refuses `options`."""
        arguments = self._get_model(model, options.get("precision"))
        if options:
            with suppress(WorkerExitError):  # another job was cancelled, and this one is checked when it runs
                self.worker.call_method("check_sampling_options", is_concurrent=True, model=arguments, options=options)

    def submit_job(self, record: JobRecord, staging_directory: Path) -> None:
        with self._condition:
            self.require_capacity()
            self.store.add_job(record, staging_directory)
            self._queue.append(record.id)
            self._condition.notify()

    def retry_job(self, job_id: str) -> JobRecord:
        with self._condition:
            record = self.store.get_job(job_id)
            if record.status not in ("failed", "cancelled") or record.files:
                message = "only a failed or cancelled job without files can be run again"
                raise RequestError(message, status_code=HTTPStatus.CONFLICT)
            self.require_capacity()
            self._queue.append(job_id)
            self._condition.notify()
            cleared_fields = dict.fromkeys(("error", "error_field", "started_at", "finished_at"))
            return self.store.update_job(job_id, status="queued", attempt_count=0, **cleared_fields)

    def cancel_job(self, job_id: str) -> JobRecord:
        """Cancel a queued or running job. A finished one is returned unchanged."""
        with self._condition:
            record = self.store.get_job(job_id)
            if record.is_finished:
                return record
            if record.status == "queued":
                self._queue.remove(job_id)
            elif self._run:
                self._run.cancellation.set_result(None)
            return self.store.update_job(job_id, status="cancelled", finished_at=datetime.now(UTC))

    def describe_job(self, record: JobRecord) -> Job:
        run = self._run
        if record.status == "running" and run and run.record.id == record.id:
            progress = run.progress
        elif record.status == "queued":
            progress = Progress(stage="queued", detail=None, fraction=0)
        else:
            progress = Progress(stage="done", detail=None, fraction=float(bool(record.files)))
        fields: dict[str, Any] = dict(record) | ({} if record.is_finished else {"files": []})
        return Job(**fields, progress=progress)

    def _get_model(self, name: str, precision: str | None = None) -> dict[str, Any]:
        if name not in self.models:
            choices = ", ".join(self.models)
            raise RequestError(f"the server was not started with the model {name!r}: choose {choices}", "model")
        arguments = self._get_load_arguments(self.models[name], name == self.default_model)
        return arguments | ({"precision": precision} if precision else {})

    def _get_load_arguments(self, model: str | None, is_default: bool) -> dict[str, Any]:
        """Return the keyword arguments of `load_pipeline`."""
        config = self.config
        arguments = {"device": config.device, "precision": config.precision, "fast_decode": config.fast_decode}
        adapter, backbone = (config.adapter, config.backbone) if is_default else (None, None)
        return {"model": model, "adapter": adapter, "backbone": backbone, **arguments}

    def _run_queue(self) -> None:
        while run := self._wait_for_job():
            try:
                with self.store.create_work_directory() as work_directory:
                    self._run_job(run, work_directory / "result")
            except RequestError as error:
                self._finish_run(run, Outcome(error=str(error), error_field=error.field, warnings=run.record.warnings))
            except Exception as error:  # such as a full disk. The queue must outlive it
                logger.exception("The job %s failed", run.record.id)
                self._finish_run(run, Outcome(error=f"the result was not saved: {getattr(error, 'strerror', error)}"))
            if not (self.worker.is_running or self._queue):
                with suppress(RequestError, OSError):  # reload the model before the next job needs it
                    self.worker.submit_call("describe_model", {"model": self._get_model(self.default_model)})

    def _wait_for_job(self) -> _Run | None:
        with self._condition:
            self._condition.wait_for(lambda: self._queue or self._is_stopping)
            if self._is_stopping:
                return None
            record = self.store.get_job(self._queue.popleft())
            self._run = _Run(record, Progress(stage=STAGES[record.kind][0], detail=None, fraction=0))
            attempt_count = record.attempt_count + 1
            self.store.update_job(
                record.id, status="running", started_at=datetime.now(UTC), attempt_count=attempt_count
            )
            return self._run

    def _run_job(self, run: _Run, result_directory: Path) -> None:
        record = run.record
        arguments = {
            "job": record.model_dump(mode="json"),
            "state_directory": self.store.get_state_directory(record.id),
            "result_directory": result_directory,
        }
        if record.kind == "image":
            arguments["model"] = self._get_model(record.model or "", record.sampling_options.get("precision"))
        call_id, future = self.worker.submit_call(f"run_{record.kind}_job", arguments, listener=run.update_progress)
        wait([future, run.cancellation], return_when=FIRST_COMPLETED)
        if not future.done():
            self.worker.cancel_call(call_id)
            if not wait([future], CANCEL_TIMEOUT).done:
                self.worker.kill_process()
        self._finish_run(run, Outcome(**future.result()), result_directory)

    def _finish_run(self, run: _Run, outcome: Outcome, result_directory: Path | None = None) -> None:
        with self._condition:
            if run.cancellation.done():
                return
            if self._is_stopping and result_directory is None:
                attempt_count = run.record.attempt_count
                self.store.update_job(run.record.id, status="queued", started_at=None, attempt_count=attempt_count)
            else:
                self.store.finish_job(run.record.id, outcome, result_directory)
