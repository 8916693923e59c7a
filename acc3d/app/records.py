"""A job, as the API describes it and as `job.json` stores it."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

JOB_FORMAT_VERSION = 1
STAGES = {"image": ("load", "cutout", "sample", "decode", "mesh"), "views": ("mesh",)}  # by the job's kind

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]


class Progress(BaseModel):
    stage: str = Field(description="queued, load, cutout, sample, decode, mesh or done")
    detail: str | None = Field(default=None, description="the part of the stage, such as 'step 2 of 40'")
    fraction: float = Field(description="of the job's stages that are complete. They differ in duration")


class Outcome(BaseModel):
    """What the worker reports about a job."""

    model_config = ConfigDict(frozen=True)

    error: str | None = None
    error_field: str | None = Field(default=None, description="the request field that caused the error")
    warnings: list[str] = []
    files: list[str] = Field(default=[], description="the names that /api/jobs/{id}/files/{name} serves")
    views: list[str] = Field(default=[], description="the files that `replace` accepts")
    side_views: list[str] = Field(default=[], description="the color views nearest to the front, back, left and right")
    mesh_files: dict[str, list[str]] = Field(default={}, description="the files of each mesh format that was written")
    mesh: dict[str, Any] | None = Field(default=None, description="the report of `acc3d mesh --json`")


class JobFields(Outcome):
    id: str = Field(description="also the name of the result's directory")
    status: Status = "queued"
    name: str = Field(description="the uploaded file's name, without its suffix")
    kind: Literal["image", "views"] = Field(description="an image job samples views; a views job only meshes them")
    group: str = Field(description="the same for all jobs that derive from one image, or from one upload of views")
    source: str | None = Field(default=None, description="the job whose views were meshed again")
    replaced_views: list[str] = Field(
        default=[], description="the views that differ from those first sampled or uploaded"
    )
    model: str | None = Field(default=None, description="that sampled the views")
    seed: int | None = Field(default=None, description="that the views were sampled with")
    formats: list[str] = Field(default=[], description="the requested mesh formats other than glb")
    sampling_options: dict[str, Any] = {}
    mesh_options: dict[str, Any] | None = Field(default=None, description="null if the job stops after the views")
    created_at: datetime
    started_at: datetime | None = None
    finished_at: datetime | None = None

    @property
    def is_finished(self) -> bool:
        return self.status not in ("queued", "running")


class JobRecord(JobFields):
    version: int = JOB_FORMAT_VERSION
    sequence: int = 0  # the order of submission
    attempt_count: int = 0  # runs that were started and not stopped by a clean shutdown


class Job(JobFields):
    progress: Progress


class JobList(BaseModel):
    jobs: list[Job] = Field(description="newest first")
    total: int
    offset: int
    limit: int
    running: Job | None = Field(description="the running job, whether or not it is on this page")
    queued_count: int


class Deletion(BaseModel):
    id: str
    status: Literal["cancelled", "removed"]
    kept_files: list[str] = Field(
        default=[], description="files of the job's directory that were edited or added, and stay"
    )
