"""Validation of a rig that a user defined, in Python or in a `cameras.json`."""

import math
import re
import unicodedata
from numbers import Real
from typing import cast

from acc3d.errors import Acc3DError
from acc3d.rigs.base import Camera, Rig

SAFE_NAME_PATTERN = re.compile(r"[\w+-][\w .+-]{0,47}")  # a camera's name is part of its file names
FRAMES = ("level", "input")
NORMALIZATIONS = ("diagonal", "sphere", "cube")


def validate_rig(rig: Rig, source: str) -> None:
    """Raise `Acc3DError` if a field of `rig` is invalid. The message starts with `source`."""
    try:
        _validate_cameras(rig)
        _validate_placement(rig)
    except ValueError as error:
        raise Acc3DError(f"{source}: {error}") from None


def require_number(name: str, value: object, minimum: float = -math.inf, maximum: float = math.inf) -> float:
    """Return `value`. Raise `ValueError` unless it is a finite number from `minimum` to `maximum`."""
    is_number = isinstance(value, Real) and not isinstance(value, bool) and -1e100 < cast(float, value) < 1e100
    if not (is_number and minimum <= value <= maximum):  # type: ignore[operator]
        bounds = f" from {minimum:g} to {maximum:g}" if math.isfinite(maximum) else ""
        raise ValueError(f"{name} must be a number{bounds}, not {value!r}")
    return float(value)  # type: ignore[arg-type]


def _validate_cameras(rig: Rig) -> None:
    if not (isinstance(rig.name, str) and rig.name and rig.name.isprintable()):
        raise ValueError(f"the rig's name must be one line of text, not {rig.name!r}")
    is_sequence = isinstance(rig.cameras, tuple | list)
    if not (is_sequence and rig.cameras and all(isinstance(camera, Camera) for camera in rig.cameras)):
        raise ValueError("a rig requires a list of one or more cameras")
    folded_names = set()
    for camera in rig.cameras:
        if not (isinstance(camera.name, str) and SAFE_NAME_PATTERN.fullmatch(camera.name)):
            raise ValueError(
                f"the camera name {camera.name!r} is not safe in a file name: use 1 to 48 letters, digits, _ or -"
            )
        if (folded_name := unicodedata.normalize("NFKC", camera.name).casefold()) in folded_names:
            raise ValueError(f"two cameras are named {camera.name!r}, ignoring case")
        folded_names.add(folded_name)
        require_number(f"azimuth of camera {camera.name!r}", camera.azimuth)
        require_number(f"elevation of camera {camera.name!r}", camera.elevation, -90, 90)
        require_number(f"width of camera {camera.name!r}", camera.width, 0.01, 100)
        if camera.field_of_view is not None:
            require_number(f"field_of_view of camera {camera.name!r}, in degrees,", camera.field_of_view, 2, 150)


def _validate_placement(rig: Rig) -> None:
    for name, value, choices in (("frame", rig.frame, FRAMES), ("normalization", rig.normalization, NORMALIZATIONS)):
        if value not in choices:
            raise ValueError(f"{name} must be {' or '.join(choices)}, not {value!r}")
    first_camera = rig.cameras[0]
    if rig.is_aligned and not first_camera.is_frontal:
        raise ValueError(
            f"with frame 'input', the first camera {first_camera.name!r} must have azimuth and elevation 0"
        )
    require_number("crop_fraction", rig.crop_fraction, 0.01, 1)
    if not _is_pair(rig.input_elevations):
        raise ValueError(f"input_elevations must be a minimum and a maximum, not {rig.input_elevations!r}")
    min_elevation = require_number("the minimum of input_elevations", rig.input_elevations[0], -90, 90)
    require_number("the maximum of input_elevations", rig.input_elevations[1], min_elevation, 90)
    if rig.grid_shape is not None:
        is_valid = _is_pair(rig.grid_shape) and all(type(count) is int and count > 0 for count in rig.grid_shape)
        if not (is_valid and math.prod(rig.grid_shape) == len(rig.cameras)):
            raise ValueError(
                f"grid_shape must be the rows and columns of {len(rig.cameras)} views, not {rig.grid_shape!r}"
            )


def _is_pair(value: object) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2
