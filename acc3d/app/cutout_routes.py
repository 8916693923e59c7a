"""The endpoints under `/api/cutouts`, with which the page corrects a cutout before it starts a job."""

from contextlib import ExitStack
from http import HTTPStatus
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Form, Response, UploadFile
from fastapi.responses import FileResponse

from acc3d.app.cutouts import Click, CutoutState
from acc3d.app.errors import RequestError
from acc3d.app.job_routes import BINARY_RESPONSE, Service
from acc3d.app.store import IMAGE_DIRECTORY, MASK_DIRECTORY
from acc3d.app.submission import to_upload
from acc3d.app.uploads import Upload, find_upload

router = APIRouter(prefix="/api/cutouts", tags=["cutouts"])


@router.post("", status_code=HTTPStatus.CREATED)
def create_cutout(
    service: Service,
    image: UploadFile | None = None,
    mask: UploadFile | None = None,
    job: Annotated[str | None, Form(description="instead of `image`: the job whose image and mask to use")] = None,
    cutout: Annotated[str | None, Form(description="instead of `image`: the cutout whose image to use")] = None,
) -> CutoutState:
    """Remove an image's background. The response comes when that is done, which takes seconds for a photo."""
    image_path: Path | None = None
    mask_path: Path | None = None
    name = ""
    if job:
        name, directory = service.store.get_job(job).name, service.store.get_state_directory(job)
        image_path, mask_path = find_upload(directory / IMAGE_DIRECTORY), find_upload(directory / MASK_DIRECTORY)
    elif cutout:
        previous_cutout = service.cutouts.get_cutout(cutout)
        name, image_path = previous_cutout.name, previous_cutout.image_path
    with ExitStack() as stack:

        def open_upload(file: UploadFile | None, path: Path | None) -> Upload | None:
            if file is None and path is not None:
                return Upload(name + path.suffix, stack.enter_context(path.open("rb")))
            return to_upload(file) if file else None

        if (image_upload := open_upload(image, image_path)) is None:
            raise RequestError("choose an image first", "image")
        return service.cutouts.create_cutout(image_upload, open_upload(mask, mask_path))


@router.get("/{cutout_id}")
def get_cutout(service: Service, cutout_id: str) -> CutoutState:
    return service.cutouts.get_cutout(cutout_id).state


@router.get("/{cutout_id}/preview", **BINARY_RESPONSE)
def get_preview(service: Service, cutout_id: str) -> Response:
    """Download the image with its background dimmed."""
    return FileResponse(service.cutouts.get_cutout(cutout_id).preview_path)


@router.post("/{cutout_id}/clicks")
def apply_click(service: Service, cutout_id: str, click: Click) -> CutoutState:
    """Add or remove the part at a point, or select the object there."""
    return service.cutouts.apply_click(cutout_id, click)


@router.delete("/{cutout_id}/clicks/last")
def undo_click(service: Service, cutout_id: str) -> CutoutState:
    return service.cutouts.undo_click(cutout_id)
