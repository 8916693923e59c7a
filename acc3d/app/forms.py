"""The fields of `POST /api/jobs`: the options of `acc3d infer` and `acc3d mesh`, with underscores for hyphens."""

import math
from dataclasses import fields
from typing import TYPE_CHECKING, Any, Literal

from fastapi import UploadFile
from pydantic import BaseModel, ConfigDict, Field, create_model

from acc3d.app.errors import RequestError, attribute_errors
from acc3d.errors import Acc3DError
from acc3d.mesh_options import FORMATS, MeshOptions, parse_face_counts

FORMAT_NAMES = tuple(suffix.removeprefix(".") for suffix in FORMATS)
MESH_FIELDS = tuple(option.name for option in fields(MeshOptions))
SAMPLING_FIELDS = ("precision", "steps", "guidance", "eta", "crop_size")  # those that need no parsing
IMAGE_FIELDS = (*SAMPLING_FIELDS, "mask", "model", "seed", "timesteps", "point", "exclude", "mesh", "no_mesh")
MAX_POINT_COUNT = 100


class BaseJobForm(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    image: UploadFile | None = Field(None, description="a photo or a cutout")
    cutout: str | None = Field(None, description="instead of `image`: the id of a cutout from /api/cutouts")
    views: list[UploadFile] = Field([], description="one file per view, a ZIP of them, or one grid, strip or sheet")
    source: str | None = Field(None, description="the id of a finished job, whose views are meshed again")
    replace: str | None = Field(None, description="the view of `source` that the one file in `views` replaces")
    rig: str | None = Field(None, description="the name of the cameras of `views` (default: detected)")
    mask: UploadFile | None = Field(None, description="a foreground mask: white on the object, or an RGBA cutout")
    point: list[str] = Field([], max_length=MAX_POINT_COUNT, description="X,Y of a pixel on the object")
    exclude: list[str] = Field([], max_length=MAX_POINT_COUNT, description="X,Y of a pixel that is not on the object")
    model: str | None = Field(None, description="one of the server's models (default: the first)")
    precision: Literal["auto", "fp32", "bf16", "fp16"] | None = Field(None, description="a change reloads the model")
    seed: int = Field(0, description="the seed of the noise")
    steps: int | None = Field(None, description="the step count (default: the model's)")
    timesteps: str | None = Field(None, max_length=4000, description="descending timesteps, such as 999,500")
    guidance: float | None = Field(None, description="classifier-free guidance scale; 1 disables it")
    eta: float | None = Field(None, description="the stochasticity of a teacher's steps, from 0 to 1")
    crop_size: int | None = Field(None, description="the object's longer side in pixels; -1 keeps the image's framing")
    mesh: bool = Field(True, description="false stops after the views")
    no_mesh: bool = Field(False, description="true stops after the views")
    format: list[str] = Field([], description=f"mesh formats besides the GLB: {', '.join(FORMAT_NAMES[1:])}")

    def list_given_fields(self) -> list[str]:
        """Return the names of the fields whose value is not the default."""
        return [name for name, field in type(self).model_fields.items() if getattr(self, name) != field.default]

    def parse_sampling_options(self) -> dict[str, Any]:
        """Return the given options that depend on the model, as keyword arguments of `infer`."""
        options = {name: getattr(self, name) for name in SAMPLING_FIELDS if getattr(self, name) is not None}
        if self.timesteps is not None:
            if not (values := _parse_numbers(self.timesteps)):
                raise RequestError(f"timesteps are numbers, such as 999,500; not {self.timesteps!r}", "timesteps")
            options["timesteps"] = [int(value) if value.is_integer() else value for value in values]
        return options

    def parse_points(self, field: str) -> list[list[float]]:
        for text in getattr(self, field):
            if len(_parse_numbers(text)) != 2:
                raise RequestError(f"a point is two numbers, such as 640,480; not {text!r}", field)
        return [_parse_numbers(text) for text in getattr(self, field)]

    def parse_mesh_options(self) -> dict[str, Any]:
        """Return the given mesh options, as keyword arguments of `MeshOptions`."""
        options = {name: getattr(self, name) for name in self.list_given_fields() if name in MESH_FIELDS}
        if face_counts := " ".join(options.pop("faces", [])).strip():
            with attribute_errors("faces"):
                options["faces"] = list(parse_face_counts(face_counts))
        if message := _find_mesh_error(options):
            # The error is about the first option without which it does not occur.
            causes = (name for name in options if _find_mesh_error(_omit_key(options, name)) != message)
            raise RequestError(message, next(causes, None))
        return options

    def parse_formats(self) -> list[str]:
        return sorted({parse_format(text) for text in self.format if text} - {"glb"})


def parse_format(text: str) -> str:
    if (file_format := text.strip().lower().removeprefix(".")) not in FORMAT_NAMES:
        raise RequestError(f"format must be one of {', '.join(FORMAT_NAMES)}, not {text!r}", "format")
    return file_format


def _parse_numbers(text: str) -> list[float]:
    """Return the finite numbers that commas or spaces separate in `text`, or no numbers if it has anything else."""
    try:
        values = [float(word) for word in text.replace(",", " ").split()]
    except ValueError:
        return []
    return values if all(map(math.isfinite, values)) else []


def _find_mesh_error(options: dict[str, Any]) -> str | None:
    try:
        MeshOptions(**options).check_format(".glb")
    except Acc3DError as error:
        return str(error)
    return None


def _omit_key(options: dict[str, Any], omitted_key: str) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key != omitted_key}


def _define_mesh_fields() -> dict[str, Any]:
    definitions: dict[str, Any] = {}
    for option in fields(MeshOptions):
        parse, description = option.metadata["parse"], option.metadata["help"]
        if parse is None:
            definitions[option.name] = (bool, Field(False, description=description))
        elif isinstance(parse, type):
            definitions[option.name] = (parse | None, Field(None, description=description))
        else:  # a list, whose values are separated by spaces or are in repeated fields
            definitions[option.name] = (list[str], Field([], description=description))
    return definitions


if TYPE_CHECKING:
    JobForm = BaseJobForm
else:
    JobForm = create_model("JobForm", __base__=BaseJobForm, **_define_mesh_fields())
