"""The endpoints under `/api/jobs`.

Status endpoints are `async` and read only memory, so they never wait for a thread, the disk or a worker.
"""

from http import HTTPStatus
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Form, Query, Request, Response
from fastapi.responses import FileResponse

from acc3d.app import submission
from acc3d.app.downloads import create_archive_response, get_download_name, get_download_stem
from acc3d.app.errors import RequestError
from acc3d.app.forms import JobForm, parse_format
from acc3d.app.records import Deletion, Job, JobList, Status
from acc3d.app.service import JobService

DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE = 50, 200
BINARY_RESPONSE: dict[str, Any] = {"response_class": Response, "responses": {200: {"content": {"*/*": {}}}}}


async def get_service(request: Request) -> JobService:
    service: JobService = request.app.state.service
    return service


Service = Annotated[JobService, Depends(get_service)]
router = APIRouter(prefix="/api/jobs", tags=["jobs"])


@router.post("", status_code=HTTPStatus.ACCEPTED)
def create_job(
    service: Service, form: Annotated[JobForm, Form(media_type="multipart/form-data")], response: Response
) -> Job:
    """Queue a job for `image`, `views`, a corrected `cutout`, or the views of the job `source`."""
    job_id = submission.submit_job(service, form)
    response.headers["Location"] = f"/api/jobs/{job_id}"
    return service.runner.describe_job(service.store.get_job(job_id))


@router.get("")
async def list_jobs(
    service: Service,
    offset: Annotated[int, Query(ge=0)] = 0,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE)] = DEFAULT_PAGE_SIZE,
    status: Status | None = None,
    group: str | None = None,
) -> JobList:
    """List the jobs, newest first."""
    records, describe_job = service.store.list_jobs()[::-1], service.runner.describe_job
    matches = [record for record in records if status in (None, record.status) and group in (None, record.group)]
    return JobList(
        jobs=[describe_job(record) for record in matches[offset : offset + limit]],
        total=len(matches),
        offset=offset,
        limit=limit,
        running=next((describe_job(record) for record in records if record.status == "running"), None),
        queued_count=service.runner.queued_count,
    )


@router.get("/{job_id}")
async def get_job(service: Service, job_id: str) -> Job:
    """Return the job's status, progress, error and files."""
    return service.runner.describe_job(service.store.get_job(job_id))


@router.delete("/{job_id}")
def delete_job(service: Service, job_id: str) -> Deletion:
    """Cancel a queued or running job, or remove a finished one. Files that a user edited or added stay."""
    with service.store.lock:
        if service.store.get_job(job_id).is_finished:
            return Deletion(id=job_id, status="removed", kept_files=service.store.remove_job(job_id))
        service.runner.cancel_job(job_id)
    return Deletion(id=job_id, status="cancelled", kept_files=[])


@router.post("/{job_id}/cancel")
def cancel_job(service: Service, job_id: str) -> Job:
    """Cancel a queued or running job. Unlike DELETE, this keeps a job that has just finished."""
    return service.runner.describe_job(service.runner.cancel_job(job_id))


@router.post("/{job_id}/retry", status_code=HTTPStatus.ACCEPTED)
def retry_job(service: Service, job_id: str) -> Job:
    """Queue a failed or cancelled job again."""
    return service.runner.describe_job(service.runner.retry_job(job_id))


@router.put("/{job_id}/formats/{file_format}")
def add_format(service: Service, job_id: str, file_format: str) -> Job:
    """Add the mesh in another format to a finished job. The response comes when the files are written."""
    return service.runner.describe_job(service.export_mesh(job_id, parse_format(file_format)))


@router.get("/{job_id}/files/{name}", **BINARY_RESPONSE)
def get_file(service: Service, job_id: str, name: str) -> Response:
    """Download one of the job's `files`."""
    record = service.store.get_job(job_id)
    for path in service.store.list_result_paths(record):
        if path.name == name:
            return FileResponse(path, filename=get_download_name(record, name))
    raise RequestError(f"the job has no file {name!r}; its status is {record.status}", None, HTTPStatus.NOT_FOUND)


@router.get("/{job_id}/archive", **BINARY_RESPONSE)
def get_archive(service: Service, job_id: str, format: str | None = None) -> Response:
    """Download a ZIP of the job's directory, or only of the mesh files in `format`."""
    record = service.store.get_job(job_id)
    members, stem = [(path, path.name) for path in service.store.list_result_paths(record)], get_download_stem(record)
    if format:
        names, stem = record.mesh_files.get(parse_format(format), []), f"{stem}.{parse_format(format)}"
        members = [(path, get_download_name(record, name)) for path, name in members if name in names]
    if not members:
        raise RequestError(f"the job has no such files; its status is {record.status}", None, HTTPStatus.NOT_FOUND)
    return create_archive_response(members, f"{stem}.zip")


@router.get("/{job_id}/thumbnail", **BINARY_RESPONSE)
def get_thumbnail(service: Service, job_id: str) -> Response:
    """Download a small PNG of the job's input."""
    return FileResponse(service.create_thumbnail(job_id), headers={"Cache-Control": "private, max-age=86400"})
