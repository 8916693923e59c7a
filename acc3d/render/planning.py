"""Comparing the sets in an output directory with those requested, to find the work that remains."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from acc3d.errors import Acc3DError
from acc3d.outputs import require_replaceable
from acc3d.render.gltf_container import GLTF_SUFFIXES, read_gltf_document
from acc3d.render.jobs import Job
from acc3d.render.rigs import DEFAULT_FILL_FRACTION
from acc3d.rigs.base import Rig
from acc3d.rigs.camera_file import CAMERAS_FILE, parse_stored_rig

CONFLICT_HINT = "choose another output directory, or delete it"
VERSION_1_FILL_TOLERANCE = 0.02
# The glTF features that render versions 1 and 2 ignored.
FORMERLY_IGNORED_FEATURES = re.compile(
    r"KHR_mesh_quantization|KHR_texture_transform|KHR_texture_basisu|KHR_node_visibility|EXT_mesh_gpu_instancing"
    r'|"(texCoord": [1-9]|mode": [56]|wrap[ST]": 33|magFilter": 9728|sparse"|skin"|weights")'
)

type Settings = dict[str, Any]


def plan_jobs(job: Job) -> list[Job]:
    """Return the jobs that make `job`'s sets complete and current.

    Raise `Acc3DError` if a set has other settings, or if a file to be replaced is the user's or was modified.
    """
    turns, incomplete_turns, unverified_turns = [], [], []
    for turn in job.turns:
        paths = [job.get_set_directory(turn) / name for name in job.file_names]
        stored_settings = _read_stored_settings(job, job.get_set_directory(turn))
        if stored_settings is not None:
            _require_same_settings(job, turn, stored_settings)
        if stored_settings is None or _is_stale(job, stored_settings):
            require_replaceable(paths)
            turns.append(turn)
            continue
        if "sources" not in stored_settings:
            unverified_turns.append(turn)
        if not all(path.is_file() for path in paths):
            turns.append(turn)
            if stored_settings.get("version") == 1:  # its random draws differ, so new files would not match the others
                require_replaceable(paths)
            else:
                incomplete_turns.append(turn)
    unverified_turn = unverified_turns[0] if unverified_turns and _may_render_differently(job) else None
    pending_job = replace(job, turns=(*turns,), incomplete_turns=(*incomplete_turns,), unverified_turn=unverified_turn)
    return [pending_job] * bool(turns or unverified_turn is not None) + _plan_unrequested_turns(job)


def _plan_unrequested_turns(job: Job) -> list[Job]:
    """Return jobs for the stale sets of an earlier run with more turns, so that all sets of an object match."""
    jobs = []
    for directory in sorted(Path(job.directory).glob("turn-*")) if job.digest else ():
        turn_text = directory.name.removeprefix("turn-")
        if not turn_text.isdecimal() or int(turn_text) in job.turns or not directory.is_dir():
            continue
        stored_settings = _read_stored_settings(job, directory)
        if stored_settings is not None and _is_stale(job, stored_settings):
            turn_job = replace(job, turns=(int(turn_text),), augment=bool(stored_settings.get("augment")))
            _require_same_settings(turn_job, int(turn_text), stored_settings)
            require_replaceable(directory / name for name in job.file_names)
            jobs.append(turn_job)
    return jobs


def _read_stored_settings(job: Job, directory: Path) -> Settings | None:
    """Return `render` from the set's `cameras.json`, with its `Rig`, or None if that file is missing or is not JSON."""
    try:
        cameras = json.loads((directory / CAMERAS_FILE).read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    except NotADirectoryError:
        raise Acc3DError(
            f"{directory} is a file, but a view set is a directory: move it, or choose another --out"
        ) from None
    if not isinstance(cameras, dict) or not isinstance(cameras.get("render"), dict):
        raise Acc3DError(f"{directory} contains views that `acc3d render` did not write: {CONFLICT_HINT}")
    rig = parse_stored_rig(cameras, directory / CAMERAS_FILE)
    return _migrate_settings(cameras["render"], job.fill_fraction) | {"rig": rig}


def _migrate_settings(stored_settings: Settings, requested_fill: float) -> Settings:
    """Add the `fill` that version 1 did not record. It rendered the default, which served for any crop size near it."""
    is_near_default = abs(requested_fill - DEFAULT_FILL_FRACTION) < VERSION_1_FILL_TOLERANCE
    return {"fill": requested_fill if is_near_default else DEFAULT_FILL_FRACTION} | stored_settings


def _require_same_settings(job: Job, turn: int, stored_settings: Settings) -> None:
    directory, stored_rig = job.get_set_directory(turn), stored_settings["rig"]
    if _get_image_settings(stored_rig) != _get_image_settings(job.rig):
        requested = "another definition of it" if stored_rig.name == job.rig.name else job.rig.name
        raise Acc3DError(f"{directory} was rendered with rig {stored_rig.name}, not {requested}: {CONFLICT_HINT}")
    for key, value in job.get_render_settings(turn).items():
        if key not in ("version", "sources", "rig") and stored_settings.get(key) != value:
            change = (
                "from another mesh file" if key == "mesh" else f"with {key} {stored_settings.get(key)}, not {value}"
            )
            raise Acc3DError(f"{directory} was rendered {change}: {CONFLICT_HINT}")


def _get_image_settings(rig: Rig) -> tuple[object, ...]:
    """Return the fields of `rig` that determine a set's image files. `fill` stands for `crop_fraction`."""
    return rig.cameras, rig.frame, None if rig.is_aligned else (rig.normalization, rig.input_elevations)


def _is_stale(job: Job, stored_settings: Settings) -> bool:
    return stored_settings.get("sources", job.sources_digest) != job.sources_digest


def _may_render_differently(job: Job) -> bool:
    """Return whether the mesh file's digest alone cannot show that a set of version 1 or 2 is current."""
    if job.sources_digest != job.digest:
        return True
    if not isinstance(job.source, str) or Path(job.source).suffix.lower() not in GLTF_SUFFIXES:
        return False
    try:
        with Path(job.source).open("rb") as file:
            return bool(FORMERLY_IGNORED_FEATURES.search(json.dumps(read_gltf_document(file))))
    except (OSError, ValueError):
        return True  # so that loading reports the cause
