"""The `cameras.json` format. Reading it never imports anything: a rig's name in the file is only a label.

Version 1 describes Era3D's cameras, in the level or the aligned rig, and is still written for those two. Version 2
describes any rig. A hand-written file needs only `views`, with each camera's angles.
"""

import json
import math
from collections.abc import Collection
from dataclasses import replace
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from acc3d.errors import Acc3DError
from acc3d.rigs.base import POSE_TOLERANCE, Camera, Rig
from acc3d.rigs.era3d import ALIGNED_RIG, ERA3D_RIG
from acc3d.rigs.validation import require_number, validate_rig

CAMERAS_FILE = "cameras.json"
CAMERAS_VERSION = 2
AXES_DESCRIPTION = "+X right, +Y up, +Z towards the front camera; normals are stored in this frame"
VERSION_1_RIGS = {"level": ERA3D_RIG, "aligned": ALIGNED_RIG}
PLACEMENT_KEYS = ("frame", "normalization", "input_elevations", "crop_fraction", "grid_shape")
LENS_KEYS = ("projection", "field_of_view", "width", "distance")  # of a camera, or at the top level for all cameras
CAMERA_KEYS = ("name", "azimuth", "elevation", "world_to_camera", *LENS_KEYS)
RIG_KEYS = ("rig", "views", *PLACEMENT_KEYS, *LENS_KEYS)
METADATA_KEYS = ("version", "axes", "size", "inputs", "render", "original_image", "comment", "description")
RIG_KEY_ALIASES = {"name": "rig", "cameras": "views", "fov": "field_of_view"}
CAMERA_KEY_ALIASES = {"fov": "field_of_view"}

type Record = dict[str, Any]


def get_stored_rig_name(rig: Rig) -> str:
    """Return the name of `rig` in stored records, where Era3D's is `level`."""
    return "level" if rig == ERA3D_RIG else rig.name


def describe_rig(rig: Rig, image_size: int) -> Record:
    """Return the content of `cameras.json` for views of `rig`, in the earliest version that can describe it."""
    if rig in VERSION_1_RIGS.values():
        views = [_describe_camera(camera) for camera in ERA3D_RIG.cameras]
        header = {"version": 1, "frame": AXES_DESCRIPTION, "projection": "orthographic", "width": 1.0}
        return header | {"size": image_size, "views": views, "rig": get_stored_rig_name(rig)}
    views = [
        _describe_camera(camera) | {"field_of_view": camera.field_of_view, "width": camera.width}
        for camera in rig.cameras
    ]
    placement = {key: getattr(rig, key) for key in PLACEMENT_KEYS}
    header = {"version": CAMERAS_VERSION, "rig": rig.name, "axes": AXES_DESCRIPTION}
    return header | placement | {"size": image_size, "views": views}


def _describe_camera(camera: Camera) -> Record:
    matrix = (camera.rotation.round(9) + 0.0).tolist()
    elevation = camera.elevation or 0  # version 1 has the integer
    return {"name": camera.name, "azimuth": camera.azimuth, "elevation": elevation, "world_to_camera": matrix}


_VERSION_1_FIELDS = {key: value for key, value in describe_rig(ERA3D_RIG, 0).items() if key in RIG_KEYS}


def read_camera_record(path: Path) -> Record:
    """Return the JSON object in `path`. A top-level list is read as the value of `views`."""
    try:
        record = json.loads(path.read_bytes())
    except OSError as error:
        raise Acc3DError(f"{path} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise Acc3DError(f"{path} is corrupt, or is not valid JSON: {error}") from None
    if not isinstance(record, dict):
        return {"views": record}
    version = record.get("version", 1)
    if isinstance(version, int | float) and version > CAMERAS_VERSION:
        raise Acc3DError(f"{path} has format version {version}, which is too new: upgrade acc3d")
    return record


def read_rig_file(path: Path) -> Rig:
    """Return the rig in a file that a user named. Unless acc3d wrote the file, an unknown key is an error."""
    record = read_camera_record(path)
    if not {"version", "size"} <= record.keys():
        try:
            _reject_unknown_keys(record, (*RIG_KEYS, *METADATA_KEYS, *RIG_KEY_ALIASES), "the rig")
        except ValueError as error:
            raise Acc3DError(f"{path}: {error}") from None
    return parse_rig(record, path)


def parse_stored_rig(record: Record, path: Path) -> Rig:
    """Return the rig of a directory of views, from its `cameras.json`. One that lists no cameras means Era3D's."""
    return parse_rig(record, path) if "views" in record or "cameras" in record else ERA3D_RIG


def parse_rig(record: Record, path: Path) -> Rig:
    """Return the validated rig that `record`, the content of `path`, describes."""
    try:
        fields = _resolve_aliases(record, RIG_KEY_ALIASES)
        fields = {key: fields[key] for key in RIG_KEYS if key in fields}
        name = fields.setdefault("rig", "level" if fields.get("frame") == AXES_DESCRIPTION else "custom")
        if name in tuple(VERSION_1_RIGS) and fields == _VERSION_1_FIELDS | {"rig": name}:
            return VERSION_1_RIGS[name]
        return _create_rig(json.dumps(fields))
    except (ValueError, Acc3DError) as error:
        raise Acc3DError(f"{path}: {error}") from None


@lru_cache(maxsize=16)  # every view set of a dataset repeats its rig
def _create_rig(fields_json: str) -> Rig:
    fields = json.loads(fields_json)
    if fields.get("frame") == AXES_DESCRIPTION:  # an edited copy of a version 1 file
        fields["frame"] = "input" if fields["rig"] == "aligned" else "level"
        fields |= {"rig": "custom", "projection": None}
    views = fields.get("views")
    if not (isinstance(views, list) and views and all(isinstance(view, dict) for view in views)):
        raise ValueError('`views` must be a list of cameras, such as [{"name": "front", "azimuth": 0, "elevation": 0}]')
    lens_defaults = {key: fields[key] for key in LENS_KEYS if key in fields}
    cameras = tuple(_parse_camera(view, index, lens_defaults) for index, view in enumerate(views))
    placement = {key: fields[key] for key in PLACEMENT_KEYS if key in fields}
    placement = {key: tuple(value) if isinstance(value, list) else value for key, value in placement.items()}
    rig = Rig(fields["rig"], cameras, **placement)
    validate_rig(rig, "invalid rig")
    for view, camera in zip(views, cameras, strict=True):
        _check_rotation(view, camera)
    return rig


def _parse_camera(view: Record, index: int, lens_defaults: Record) -> Camera:
    name = view.get("name", index)
    name = str(name) if type(name) is int else name
    label = f"camera {name!r}"
    fields = lens_defaults | _resolve_aliases(view, CAMERA_KEY_ALIASES)
    _reject_unknown_keys(fields, (*CAMERA_KEYS, "comment", "description"), label)
    if "azimuth" not in fields:
        raise ValueError(f"{label} has no azimuth")
    field_of_view = None if fields.get("field_of_view") == 0 else fields.get("field_of_view")
    valid_projections = ("orthographic",) if field_of_view is None else ("pinhole", "perspective")
    if fields.get("projection") not in (None, *valid_projections):
        raise ValueError(
            f"{label} has projection {fields['projection']!r} and field_of_view {field_of_view}: a pinhole camera "
            "requires a field_of_view in degrees, and an orthographic one has none"
        )
    camera = Camera(name, fields["azimuth"], fields.get("elevation", 0), field_of_view, fields.get("width", 1.0))
    if field_of_view is None or "distance" not in fields:  # distance has no effect on an orthographic image
        return camera
    half_angle = math.radians(require_number(f"field_of_view of {label}", field_of_view)) / 2
    width = 2 * require_number(f"distance of {label}", fields["distance"], 0.01, 1000) * math.tan(half_angle)
    if "width" in fields and abs(require_number(f"width of {label}", fields["width"]) - width) > POSE_TOLERANCE:
        raise ValueError(f"the distance of {label} implies width {width:.3f}, not {fields['width']}: remove one")
    return replace(camera, width=width)


def _check_rotation(view: Record, camera: Camera) -> None:
    """Raise `ValueError` if the optional `world_to_camera` contradicts the angles, as after editing only one."""
    if "world_to_camera" not in view:
        return
    try:
        matrix = np.array(view["world_to_camera"], float)
        is_consistent = matrix.shape == (3, 3) and np.allclose(matrix, camera.rotation, atol=1e-3)
    except (ValueError, TypeError, OverflowError):
        is_consistent = False
    if not is_consistent:
        raise ValueError(f"world_to_camera of camera {camera.name!r} contradicts its angles: remove world_to_camera")


def _resolve_aliases(record: Record, aliases: dict[str, str]) -> Record:
    """Return `record` with each alias renamed, unless the key that it stands for is present."""
    if aliases.keys().isdisjoint(record):
        return record
    return {aliases[key] if key in aliases and aliases[key] not in record else key: record[key] for key in record}


def _reject_unknown_keys(record: Record, known_keys: Collection[str], label: str) -> None:
    for key in record:
        if key not in known_keys:
            matches = get_close_matches(key.lower(), known_keys, 1)
            hint = f"did you mean {matches[0]!r}?" if matches else f"the keys are {', '.join(known_keys)}"
            raise ValueError(f"{label} has the unknown key {key!r}: {hint}")
