"""The FastAPI application: the API, its errors, and the page's files."""

import mimetypes
from http import HTTPStatus
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from pydantic import BaseModel, Field
from starlette.middleware.body_limit import RequestBodyLimitMiddleware

from acc3d import __version__
from acc3d.app import cutout_routes, job_routes
from acc3d.app.config import MAX_VIEW_FILE_COUNT
from acc3d.app.errors import RequestError
from acc3d.app.forms import FORMAT_NAMES
from acc3d.app.security import STATIC_DIRECTORY, RequestGuard, create_error_response
from acc3d.app.service import JobService
from acc3d.images import MAX_PIXEL_COUNT
from acc3d.rigs.registry import list_rigs


class ErrorBody(BaseModel):
    detail: str
    field: str | None = Field(None, description="the request field that caused the error")


class ModelInfo(BaseModel):
    description: str
    image_size: int
    is_preview: bool = Field(description="whether it is a bundled low-resolution model")
    full_size_note: str | None = Field(None, description="for a preview: what the full-size model would take here")
    defaults: dict[str, float]


class ServerInfo(BaseModel):
    version: str
    models: list[str] = Field(description="the values of `model`; the first is the default")
    default_model: ModelInfo
    rigs: list[str]
    formats: list[str]
    examples: list[str] = Field(description="images under /examples/")
    limits: dict[str, int]


def create_app(service: JobService) -> FastAPI:
    """Return the application of `service`, which must have been entered."""
    app = FastAPI(
        title="acc3d",
        version=__version__,
        description="One image, or a set of views, to a textured mesh.",
        docs_url=None,  # these two pages load their scripts from another host
        redoc_url=None,
        responses={"4XX": {"model": ErrorBody, "description": "The request was refused"}},
        generate_unique_id_function=lambda route: route.name,
        telemetry={"auto_configure": False, "tracing": False, "metrics": False, "logs": False},
    )
    app.state.service, config = service, service.config
    app.add_middleware(RequestBodyLimitMiddleware, max_body_size=config.max_upload_bytes)  # for chunked uploads
    app.add_middleware(RequestGuard, config=config, require_capacity=service.runner.require_capacity)
    for error_type in (RequestError, RequestValidationError, OSError):
        app.add_exception_handler(error_type, _handle_error)
    app.include_router(job_routes.router)
    app.include_router(cutout_routes.router)
    mimetypes.add_type("text/javascript", ".js")  # the Windows registry may say otherwise
    app.mount("/static", StaticFiles(directory=STATIC_DIRECTORY))
    app.mount("/examples", StaticFiles(directory=_find_example_directory()))
    server_info = _describe_server(service)

    @app.get("/api/info", tags=["server"])
    async def get_info() -> ServerInfo:
        """Return the server's models, rigs, formats and limits."""
        return server_info

    @app.get("/", include_in_schema=False)
    async def get_page() -> Response:
        return FileResponse(STATIC_DIRECTORY / "index.html")

    return app


def _find_example_directory() -> Path:
    package_directory = Path(__file__).parents[1]
    installed_directory = package_directory / "examples"  # a wheel's copy of data/examples/
    return installed_directory if installed_directory.is_dir() else package_directory.parent / "data/examples"


def _describe_server(service: JobService) -> ServerInfo:
    return ServerInfo(
        version=__version__,
        models=list(service.runner.models),
        default_model=ModelInfo(**service.runner.model_info),
        rigs=list_rigs(),
        formats=list(FORMAT_NAMES),
        examples=sorted(path.name for path in _find_example_directory().glob("*.png")),
        limits={
            "upload_bytes": service.config.max_upload_bytes,
            "pixel_count": MAX_PIXEL_COUNT,
            "view_file_count": MAX_VIEW_FILE_COUNT,
            "queue_length": service.config.max_queue_length,
        },
    )


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = _convert_validation_error(error)
    elif not isinstance(error, RequestError):
        cause = getattr(error, "strerror", None) or type(error).__name__
        error = RequestError(f"the server cannot access its files: {cause}", None, HTTPStatus.INSUFFICIENT_STORAGE)
    return create_error_response(error)


def _convert_validation_error(error: RequestValidationError) -> RequestError:
    """Return the first problem in `error` as one sentence."""
    problem = error.errors()[0]
    field = next((part for part in problem["loc"][1:] if isinstance(part, str)), "the request's body")[:100]
    if problem["type"] == "extra_forbidden":
        return RequestError(f"unknown field {field!r}: /openapi.json lists the fields", field)
    expectations = {"int_parsing": "an integer", "float_parsing": "a number", "bool_parsing": "true or false"}
    if expectation := expectations.get(problem["type"]):
        return RequestError(f"{field} must be {expectation}, not {problem['input'][:100]!r}", field)
    if "UploadFile" in problem["msg"]:
        return RequestError(f"{field} must be an uploaded file, as in curl -F {field}=@FILE", field)
    return RequestError(f"{field} is invalid: {problem['msg']}", field)
