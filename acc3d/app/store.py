"""The jobs in an output directory.

    <id>/                       a result, in the layout of `acc3d infer`. It appears by one rename, so it is complete
    .acc3d-jobs/<id>/job.json   the record, which is replaced atomically
    .acc3d-jobs/<id>/...        the uploads, and thumbnails
    .acc3d-jobs/.tmp/           unfinished work, which is cleared at startup

Records are immutable, so reading needs no lock and never waits for the disk.
"""

import json
import logging
import os
import re
import secrets
import shutil
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from http import HTTPStatus
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from acc3d.app.errors import RequestError
from acc3d.app.records import JOB_FORMAT_VERSION, JobRecord, Outcome
from acc3d.errors import Acc3DError
from acc3d.files import write_atomically
from acc3d.outputs import MANIFEST_FILE, find_conflicts, remove_outputs, write_output_files
from acc3d.views import FRONT_REFERENCE_FILE

logger = logging.getLogger(__name__)

STATE_DIRECTORY, RECORD_FILE = ".acc3d-jobs", "job.json"
# The subdirectories of a job's state directory.
IMAGE_DIRECTORY, MASK_DIRECTORY, UPLOAD_DIRECTORY, VIEWS_DIRECTORY = "image", "mask", "upload", "views"
MAX_ATTEMPT_COUNT = 3  # so that a job that exhausts the machine's memory does not do so at every start


class JobStore:
    def __init__(self, output_directory: Path) -> None:
        self.output_directory = output_directory.resolve()
        self.state_directory = self.output_directory / STATE_DIRECTORY
        self.temporary_directory = self.state_directory / ".tmp"
        self.lock = threading.RLock()  # held for every change
        try:
            self.state_directory.mkdir(parents=True, exist_ok=True)
            self._file_lock = FileLock(self.state_directory / ".lock", blocking=False, thread_local=False)
            self._file_lock.acquire()
        except Timeout:
            raise Acc3DError(f"another acc3d app is using {output_directory}: choose another --out") from None
        except OSError as error:
            raise Acc3DError(f"cannot write to {output_directory} ({error.strerror}): choose another --out") from None
        shutil.rmtree(self.temporary_directory, ignore_errors=True)
        self.temporary_directory.mkdir(exist_ok=True)
        records = filter(None, map(_read_record, self.state_directory.glob(f"*/{RECORD_FILE}")))
        self._records = {record.id: record for record in sorted(records, key=lambda record: record.sequence)}
        for record in self.list_jobs():
            if record.status == "running":
                self._recover_job(record)

    def release_directory(self) -> None:
        shutil.rmtree(self.temporary_directory, ignore_errors=True)
        self._file_lock.release()

    def list_jobs(self) -> list[JobRecord]:
        """Return the records in the order of submission."""
        return list(self._records.copy().values())

    def get_job(self, job_id: str) -> JobRecord:
        if (record := self._records.get(job_id)) is None:
            raise RequestError(f"there is no job {job_id!r}", status_code=HTTPStatus.NOT_FOUND)
        return record

    def get_result_directory(self, job_id: str) -> Path:
        return self.output_directory / job_id

    def get_state_directory(self, job_id: str) -> Path:
        return self.state_directory / job_id

    def list_result_paths(self, record: JobRecord) -> list[Path]:
        """Return the job's own files that still exist. Other files in its directory, and links, are never served."""
        names = [*record.files, FRONT_REFERENCE_FILE] if record.is_finished and record.files else []
        paths = (self.get_result_directory(record.id) / Path(name).name for name in names)
        return [path for path in paths if path.is_file() and not path.is_symlink()]

    @contextmanager
    def create_work_directory(self) -> Iterator[Path]:
        """Yield an empty directory on the store's file system. It may be renamed, and is otherwise deleted."""
        self.temporary_directory.mkdir(parents=True, exist_ok=True)  # a user may have emptied the output directory
        with tempfile.TemporaryDirectory(dir=self.temporary_directory, ignore_cleanup_errors=True) as parent:
            (directory := Path(parent) / "work").mkdir()  # unlike its parent, it has the umask's mode
            yield directory

    def add_job(self, record: JobRecord, staging_directory: Path) -> None:
        """Store `record`, with `staging_directory` as its state directory."""
        with self.lock:
            last_record = next(reversed(self._records.values()), None)
            record = record.model_copy(update={"sequence": last_record.sequence + 1 if last_record else 0})
            _write_record(record, staging_directory)
            staging_directory.rename(self.get_state_directory(record.id))
            self._records[record.id] = record

    def update_job(self, job_id: str, **changes: Any) -> JobRecord:
        """Change a record. If the disk refuses the write, the change still holds until the server stops."""
        with self.lock:
            record = self._records[job_id] = self.get_job(job_id).model_copy(update=changes)
            try:
                _write_record(record, self.get_state_directory(job_id))
            except OSError as error:
                logger.warning("Cannot save the status of the job %s: %s", job_id, error)
            return record

    def finish_job(self, job_id: str, outcome: Outcome, staging_directory: Path | None = None) -> None:
        """Record `outcome`, and move `staging_directory`, if there is one, to the job's result directory."""
        with self.lock:
            if staging_directory:
                self.update_job(job_id, **dict(outcome))  # `_recover_job` relies on this order
                staging_directory.rename(self.get_result_directory(job_id))
            status = "failed" if outcome.error else "succeeded"
            self.update_job(job_id, **dict(outcome), status=status, finished_at=datetime.now(UTC))
            if staging_directory:
                shutil.rmtree(self.get_state_directory(job_id) / VIEWS_DIRECTORY, ignore_errors=True)

    def add_mesh_files(self, job_id: str, file_format: str, contents: Mapping[str, bytes]) -> JobRecord:
        with self.lock:
            record, directory = self.get_job(job_id), self.get_result_directory(job_id)
            write_output_files({directory / name: content for name, content in contents.items()})
            mesh_files = record.mesh_files | {file_format: sorted(contents)}
            return self.update_job(job_id, files=sorted({*record.files, *contents}), mesh_files=mesh_files)

    def remove_job(self, job_id: str) -> list[str]:
        """Delete a finished job. Return the names of the files that stay, because a user edited or added them."""
        with self.lock, self.create_work_directory() as trash_directory:
            paths = self.list_result_paths(self.get_job(job_id))
            remove_outputs(set(paths) - set(find_conflicts(paths)))
            if (state_directory := self.get_state_directory(job_id)).exists():
                state_directory.rename(trash_directory / job_id)
            del self._records[job_id]
        return sorted(path.name for path in self.get_result_directory(job_id).glob("*") if path.name != MANIFEST_FILE)

    def _recover_job(self, record: JobRecord) -> None:
        """Finish, requeue or fail a job that was running when the server was killed."""
        if record.files and self.get_result_directory(record.id).is_dir():
            self.finish_job(record.id, Outcome(**{name: getattr(record, name) for name in Outcome.model_fields}))
        elif record.attempt_count < MAX_ATTEMPT_COUNT:
            self.update_job(record.id, status="queued", started_at=None, files=[], mesh_files={}, error=None)
        else:
            error = f"the server was killed {MAX_ATTEMPT_COUNT} times while this job ran, possibly for lack of memory"
            self.finish_job(record.id, Outcome(error=error))


def create_job_id(name: str) -> str:
    """Return a unique directory name that starts with `name`, and is safe in a URL and in a shell."""
    prefix = re.sub(r"[^a-z0-9]+", "-", name.lower())[:40].strip("-") or "job"
    return f"{prefix}-{secrets.token_hex(5)}"


def _write_record(record: JobRecord, directory: Path) -> None:
    with write_atomically(directory / RECORD_FILE) as path, path.open("w", encoding="utf-8") as file:
        json.dump(record.model_dump(mode="json"), file, indent=1)
        file.flush()
        os.fsync(file.fileno())


def _read_record(path: Path) -> JobRecord | None:
    """Return the record at `path`. One that cannot be read is logged and skipped, and its files are left unchanged."""
    try:
        fields = json.loads(path.read_bytes())
        if fields["version"] > JOB_FORMAT_VERSION:
            logger.warning("Skipping %s, which has version %s: upgrade acc3d", path, fields["version"])
            return None
        return JobRecord.model_validate(fields | {"id": path.parent.name})
    except (OSError, ValueError, KeyError, TypeError):
        logger.warning("Skipping %s, which is not a valid job record", path)
        return None
