"""The store, the queue and the workers of one server."""

from pathlib import Path
from types import TracebackType
from typing import Self

from acc3d.app.config import AppConfig
from acc3d.app.cutouts import CutoutEditor
from acc3d.app.errors import RequestError, attribute_errors
from acc3d.app.records import JobRecord
from acc3d.app.runner import JobRunner
from acc3d.app.store import IMAGE_DIRECTORY, VIEWS_DIRECTORY, JobStore
from acc3d.app.uploads import find_upload
from acc3d.app.worker import Worker
from acc3d.views import VIEW_FILE_PATTERN

IMAGE_WORKER_IDLE_TIMEOUT = 900  # seconds, after which the memory of SAM and of meshing is released


class JobService:
    """A context manager. Entering it waits until the default model is loaded."""

    def __init__(self, config: AppConfig) -> None:
        self.config, self.store = config, JobStore(config.output_directory)
        self.runner = JobRunner(self.store, config)
        self.image_worker = Worker(config.image_tasks, self.store.temporary_directory, IMAGE_WORKER_IDLE_TIMEOUT)
        self.cutouts = CutoutEditor(self.image_worker, self.store.temporary_directory, config.device)

    def __enter__(self) -> Self:
        try:
            self.image_worker.start_process()
            self.runner.start_queue()
        except BaseException:
            self.__exit__(None, None, None)
            raise
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.runner.stop_queue()
        self.image_worker.close()
        self.store.release_directory()

    def export_mesh(self, job_id: str, file_format: str) -> JobRecord:
        """Add the mesh in `file_format` to a finished job, unless the job has it. This does not wait for the queue."""
        record = self.store.get_job(job_id)
        existing_names = {path.name for path in self.store.list_result_paths(record)}
        if file_format in record.mesh_files and existing_names.issuperset(record.mesh_files[file_format]):
            return record
        if not (record.is_finished and record.mesh):
            raise RequestError("this job has no mesh to download yet", "format", status_code=409)
        with self.store.create_work_directory() as directory, attribute_errors("format"):
            names = self.image_worker.call_method(
                "export_mesh",
                views_directory=self.store.get_result_directory(job_id),
                output_directory=directory,
                file_format=file_format,
                mesh_options=record.mesh_options,
            )
            contents = {name: (directory / name).read_bytes() for name in names}
            return self.store.add_mesh_files(job_id, file_format, contents)

    def create_thumbnail(self, job_id: str) -> Path:
        """Return the path of a small PNG of the job's input: its image, or else its front view."""
        record, state_directory = self.store.get_job(job_id), self.store.get_state_directory(job_id)
        thumbnail_path = state_directory / "thumbnail.png"
        if not thumbnail_path.exists():
            candidates = [
                *self.store.list_result_paths(record),
                *sorted((state_directory / VIEWS_DIRECTORY).glob("*")),
            ]
            views = [path for path in candidates if VIEW_FILE_PATTERN.fullmatch(path.name)]
            front_view = min(views, key=lambda path: ("color_front_masked" not in path.name, path.name), default=None)
            if (image := find_upload(state_directory / IMAGE_DIRECTORY) or front_view) is None:
                raise RequestError("the job's images were deleted", status_code=404)
            self.image_worker.call_method(
                "write_thumbnail", is_concurrent=True, image=image, output_path=thumbnail_path
            )
        return thumbnail_path
