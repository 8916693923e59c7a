"""Validation of a request for a job, and the copying of its inputs into the store."""

import shutil
from datetime import UTC, datetime
from http import HTTPStatus
from pathlib import Path
from typing import Any

from fastapi import UploadFile

from acc3d.app.errors import RequestError, attribute_errors
from acc3d.app.forms import IMAGE_FIELDS, BaseJobForm
from acc3d.app.records import JobRecord
from acc3d.app.service import JobService
from acc3d.app.store import IMAGE_DIRECTORY, MASK_DIRECTORY, UPLOAD_DIRECTORY, VIEWS_DIRECTORY, create_job_id
from acc3d.app.uploads import Upload, save_upload, save_view_uploads, split_file_name
from acc3d.rigs.registry import list_rigs

type Fields = dict[str, Any]  # of a `JobRecord`


def to_upload(file: UploadFile) -> Upload:
    return Upload(file.filename or "", file.file)


def submit_job(service: JobService, form: BaseJobForm) -> str:
    """Queue the job that `form` describes, and return its id. An invalid `form` raises `RequestError`."""
    is_image_job = _check_field_combination(form)
    mesh_options, formats = form.parse_mesh_options(), form.parse_formats()
    has_mesh = form.mesh and not form.no_mesh
    if formats and not has_mesh:
        raise RequestError("format needs a mesh, so it cannot be combined with no_mesh", "format")
    with service.store.create_work_directory() as directory:
        stage_inputs = _stage_image if is_image_job else _stage_source if form.source else _stage_views
        fields = stage_inputs(service, form, directory)
        job_id = create_job_id(fields["name"])
        fields |= {"id": job_id, "formats": formats, "mesh_options": mesh_options if has_mesh else None}
        fields.setdefault("group", job_id)
        service.runner.submit_job(JobRecord(**fields, created_at=datetime.now(UTC)), directory)
    return job_id


def _check_field_combination(form: BaseJobForm) -> bool:
    """Return whether `form` asks for sampling. Raise `RequestError` if a field does not apply to its input."""
    given_fields = form.list_given_fields()
    inputs = [name for name in ("image", "cutout", "source", "views") if name in given_fields]
    if len(inputs) != 1 and inputs != ["source", "views"]:
        detail = f", not {' and '.join(inputs)}" if inputs else ""
        raise RequestError(f"a job needs one of image, views, cutout and source{detail}", "image")
    inapplicable_fields = {
        "image": ("rig", "replace"),
        "cutout": ("rig", "replace", "mask", "point", "exclude"),
        "views": (*IMAGE_FIELDS, "replace"),
        "source": (*IMAGE_FIELDS, "rig"),
    }
    for name in given_fields:
        if name in inapplicable_fields[inputs[0]]:
            raise RequestError(f"{name} does not apply to a job with {inputs[0]}", name)
    return inputs[0] in ("image", "cutout")


def _stage_image(service: JobService, form: BaseJobForm, directory: Path) -> Fields:
    model, options = form.model or service.runner.default_model, form.parse_sampling_options()
    points, exclude = form.parse_points("point"), form.parse_points("exclude")
    service.runner.check_sampling_options(model, options)
    if form.image:
        name = split_file_name(form.image.filename or "")[0]
        image_path = save_upload(to_upload(form.image), directory / IMAGE_DIRECTORY)
        mask_path = form.mask and save_upload(to_upload(form.mask), directory / MASK_DIRECTORY)
    else:
        cutout = service.cutouts.get_cutout(form.cutout or "")
        name, image_path = cutout.name, _copy_file(cutout.image_path, directory / IMAGE_DIRECTORY)
        mask_path = cutout.mask_path and _copy_file(cutout.mask_path, directory / MASK_DIRECTORY)
    image_sha256 = service.image_worker.call_method(
        "check_image", is_concurrent=True, image=image_path, mask=mask_path, points=points, exclude=exclude
    )
    options |= {key: values for key, values in (("points", points), ("exclude", exclude)) if values}
    fields = {"model": model, "seed": form.seed, "sampling_options": options}
    return {"kind": "image", "name": name, "group": image_sha256[:16], **fields}


def _stage_views(service: JobService, form: BaseJobForm, directory: Path) -> Fields:
    if form.rig is not None and form.rig not in list_rigs():  # anything else would be a path, or code to import
        message = f"rig must be one of {', '.join(list_rigs())}, not {form.rig!r}. For another, upload its cameras.json"
        raise RequestError(message, "rig")
    uploads = [to_upload(file) for file in form.views]
    with attribute_errors("views"):
        paths = save_view_uploads(uploads, directory / UPLOAD_DIRECTORY, service.config.max_upload_bytes)
        warnings = _import_views(service, paths[0] if len(paths) == 1 else paths[0].parent, form.rig, directory)
    # A browser sends the files of a directory as `directory/file`.
    name = split_file_name(uploads[0].name if len(uploads) == 1 else uploads[0].name.rpartition("/")[0] or "views")[0]
    return {"kind": "views", "name": name, "warnings": warnings}


def _stage_source(service: JobService, form: BaseJobForm, directory: Path) -> Fields:
    with service.store.create_work_directory() as source_copy:
        with attribute_errors("source"), service.store.lock:
            source = service.store.get_job(form.source or "")
            if not (paths := service.store.list_result_paths(source)):
                raise RequestError(f"the job {source.id} has no views", status_code=HTTPStatus.CONFLICT)
            mesh_names = {name for names in source.mesh_files.values() for name in names}
            for path in paths:
                if path.name not in mesh_names:
                    _copy_file(path, source_copy)
        with attribute_errors("views" if form.views else "source"):
            replaced_views = _replace_views(form, source, source_copy, directory / UPLOAD_DIRECTORY)
            warnings = _import_views(service, source_copy, None, directory)
    inherited_fields = {name: getattr(source, name) for name in ("name", "group", "model", "seed")}
    replaced_views = sorted({*source.replaced_views, *replaced_views})
    return inherited_fields | {
        "kind": "views",
        "source": source.id,
        "replaced_views": replaced_views,
        "warnings": warnings,
    }


def _replace_views(form: BaseJobForm, source: JobRecord, views_directory: Path, upload_directory: Path) -> list[str]:
    """Copy each upload over the view that `form.replace`, or else its own name, names. Return the views' names."""
    if form.replace and len(form.views) != 1:
        raise RequestError(f"replace needs one file in views, not {len(form.views)}", "replace")
    replaced_views = []
    for file in form.views:
        view_name = split_file_name(form.replace or file.filename or "")[0] + ".png"
        if view_name not in source.views:
            message = f"the job has no view {view_name}: set replace to one of {', '.join(source.views)}"
            raise RequestError(message, "replace")
        shutil.copyfile(save_upload(to_upload(file), upload_directory), views_directory / view_name)
        replaced_views.append(view_name)
    return replaced_views


def _import_views(service: JobService, source: Path, rig: str | None, directory: Path) -> list[str]:
    warnings: list[str] = service.image_worker.call_method(
        "import_views", is_concurrent=True, source=source, rig=rig, output_directory=directory / VIEWS_DIRECTORY
    )
    return warnings


def _copy_file(path: Path, directory: Path) -> Path:
    directory.mkdir(exist_ok=True)
    return Path(shutil.copyfile(path, directory / path.name))
