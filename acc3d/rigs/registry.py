"""Lookup of a rig by name, by the path of a `cameras.json`, or by a `module:RIG` reference."""

from dataclasses import replace
from functools import cache
from pathlib import Path

from acc3d.errors import Acc3DError
from acc3d.plugins import import_reference, is_reference, scan_package
from acc3d.rigs.base import Camera, Rig
from acc3d.rigs.camera_file import CAMERAS_FILE, read_rig_file
from acc3d.rigs.validation import validate_rig

RIG_ALIASES = {"level": "era3d"}

type RigSource = Rig | str | Path


@cache
def _find_rigs() -> dict[str, Rig]:
    return {value.name: value for value in scan_package("acc3d.rigs") if isinstance(value, Rig)}


def list_rigs() -> list[str]:
    """Return the sorted names of the registered rigs."""
    return sorted(_find_rigs())


def get_rig(source: RigSource) -> Rig:
    """Return the validated rig for a `Rig`, a name, a `module:RIG` reference, or a `cameras.json` or its directory.

    A reference runs its module's code, so `source` must come from the user, and never from a model or a dataset.
    """
    if isinstance(source, Rig):
        return _normalize_rig(source, f"rig {source.name!r}")
    if isinstance(source, str) and (rig := _find_rigs().get(RIG_ALIASES.get(source, source))):
        return rig
    if isinstance(source, str) and is_reference(source):
        if not isinstance(value := import_reference(source), Rig):
            raise Acc3DError(f"{source} must be an instance of acc3d.rigs.base.Rig")
        return _normalize_rig(value, source)
    path = Path(source).expanduser()
    if source and path.is_dir():
        return read_rig_file(path / CAMERAS_FILE)
    if path.is_file() or path.suffix.lower() == ".json":
        return read_rig_file(path)
    raise Acc3DError(f"rig must be {', '.join(list_rigs())}, a cameras.json file or module:RIG, not {str(source)!r}")


def is_registered(rig: Rig) -> bool:
    """Return whether `get_rig(rig.name)` returns `rig`."""
    return _find_rigs().get(rig.name) == rig


def _normalize_rig(rig: Rig, source: str) -> Rig:
    """Validate `rig`, and return it with tuples and built-in floats, so that it is hashable and JSON-serializable."""
    validate_rig(rig, source)
    if is_registered(rig):
        return _find_rigs()[rig.name]
    min_elevation, max_elevation = map(float, rig.input_elevations)
    return replace(
        rig,
        cameras=tuple(map(_normalize_camera, rig.cameras)),
        input_elevations=(min_elevation, max_elevation),
        crop_fraction=float(rig.crop_fraction),
        grid_shape=rig.grid_shape and (rig.grid_shape[0], rig.grid_shape[1]),
    )


def _normalize_camera(camera: Camera) -> Camera:
    field_of_view = None if camera.field_of_view is None else float(camera.field_of_view)
    return Camera(camera.name, float(camera.azimuth), float(camera.elevation), field_of_view, float(camera.width))
