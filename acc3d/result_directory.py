"""The files of an `acc3d infer` result, and the selection of an output directory that avoids data loss."""

import json
import logging
import os
from collections.abc import Collection, Mapping
from itertools import count
from pathlib import Path
from typing import Any

from acc3d.mesh_options import FORMATS
from acc3d.outputs import find_conflicts, read_manifest, write_output
from acc3d.rigs.camera_file import CAMERAS_FILE
from acc3d.views import FRONT_FILE, FRONT_REFERENCE_FILE, MESH_FILE, VIEW_FILE_PATTERN, VIEW_FILES

logger = logging.getLogger(__name__)

REPORT_FILE, TURNTABLE_FILE = "report.json", "turntable.gif"
CUTOUT_FILE, INPUT_FILE, SHEET_FILE, GRID_FILE = "cutout.png", "input.png", "views.png", "grid.png"
FRONT_FILES = (FRONT_FILE, FRONT_REFERENCE_FILE)
MESH_FILES = (MESH_FILE, TURNTABLE_FILE)
COMMON_FILES = (*FRONT_FILES, *MESH_FILES, CAMERAS_FILE, REPORT_FILE, CUTOUT_FILE, INPUT_FILE, SHEET_FILE)  # of any rig

type Contents = Mapping[str, bytes]  # by file name


def get_result_name(image_path: Path) -> str:
    """Return the stem of `image_path`, without the dots that would hide a directory or refer to its parent."""
    return image_path.stem.strip(". ") or "picture"


def read_report(directory: Path) -> dict[str, Any]:
    """Return the report that `acc3d infer` wrote in `directory`, or an empty dictionary if there is none."""
    try:
        report = json.loads((directory / REPORT_FILE).read_bytes())
    except (OSError, ValueError):
        return {}
    return report if isinstance(report, dict) and {"cutout", "settings"} <= report.keys() else {}


def list_result_names(directory: Path) -> set[str]:
    """Return the file names in `directory` that belong to a result. A result from release 0.1 has no manifest."""
    if not read_report(directory):
        return set()
    names = _list_owned_names(directory, {})
    return names.intersection(read_manifest(directory) or names)


def _list_owned_names(directory: Path, contents: Contents) -> set[str]:
    """Return the file names that writing `contents` replaces or deletes, including an earlier result's of any rig."""
    recorded_names = (name for name in read_manifest(directory) if name == GRID_FILE or _is_view_file(name))
    return {*COMMON_FILES, *VIEW_FILES, *recorded_names, *contents}


def _is_view_file(name: str) -> bool:
    """Return whether `name` is an input of meshing."""
    return name in FRONT_FILES or (bool(VIEW_FILE_PATTERN.fullmatch(name)) and Path(name).name == name)


def choose_result_directory(
    preferred_directory: Path, image_sha256: str, contents: Contents, reserved_directories: Collection[Path]
) -> Path:
    """Return the first of `preferred_directory`, `<preferred_directory>-2`, ... where `contents` cause no data loss.

    A directory that already has the same views takes precedence, so a repeated command reuses its own directory.
    """
    reserved_names = {directory.name.casefold() for directory in reserved_directories}
    reasons: dict[Path, str | None] = {}
    for suffix_number in count(1):
        directory = (
            preferred_directory.with_name(f"{preferred_directory.name}-{suffix_number}")
            if suffix_number > 1
            else preferred_directory
        )
        if directory.name.casefold() in reserved_names:
            continue
        reasons[directory] = _find_reason_to_preserve(directory, image_sha256, contents)
        if not os.path.lexists(directory):
            break
    available_directories = [directory for directory, reason in reasons.items() if reason is None]
    selected_directory = next(
        (directory for directory in available_directories if _has_same_views(directory, contents)),
        available_directories[0],
    )
    if reason := reasons.get(preferred_directory):
        logger.info("Leaving %s unchanged: %s", preferred_directory, reason)
    return selected_directory


def write_result(directory: Path, contents: Contents, report: dict[str, Any]) -> None:
    """Write `contents` and `report` atomically. If `contents` has no mesh, an existing mesh of the same views stays."""
    obsolete_names = _list_owned_names(directory, contents)
    if MESH_FILE not in contents and (directory / MESH_FILE).exists() and _has_same_views(directory, contents):
        obsolete_names -= set(MESH_FILES)
        report = report | {key: value for key, value in read_report(directory).items() if key == "mesh"}
    with write_output(directory, obsolete=[directory / name for name in obsolete_names]) as staging_directory:
        staging_directory.mkdir()
        for name, content in contents.items():
            (staging_directory / name).write_bytes(content)
        (staging_directory / REPORT_FILE).write_text(json.dumps(report, indent=1) + "\n")


def _find_reason_to_preserve(directory: Path, image_sha256: str, contents: Contents) -> str | None:
    """Return why `contents` must not be written to `directory`, or None if it may be."""
    if not directory.is_dir():
        return "it is not a directory" if os.path.lexists(directory) else None
    owned_names = sorted(_list_owned_names(directory, contents))
    result_paths = [directory / name for name in owned_names if os.path.lexists(directory / name)]
    if not result_paths:
        return None
    if conflicts := find_conflicts(result_paths):
        return f"{conflicts[0].name} was modified, or acc3d has no record of writing it"
    if read_report(directory).get("input", {}).get("sha256") != image_sha256:
        return "it contains the result of another image"
    if _has_same_views(directory, contents):
        return None
    view_stems = {Path(name).stem for name in owned_names if _is_view_file(name)}
    for path in sorted(directory.iterdir()):
        is_derived = path.suffix.lower() in FORMATS or (path.stem in view_stems and path.name not in owned_names)
        if is_derived and path.name not in contents:
            return f"{path.name} was derived from the existing views, which differ from the new ones"
    return None


def _has_same_views(directory: Path, contents: Contents) -> bool:
    paths = (directory / name for name in _list_owned_names(directory, contents) if _is_view_file(name))
    return all((path.read_bytes() if path.is_file() else None) == contents.get(path.name) for path in paths)
