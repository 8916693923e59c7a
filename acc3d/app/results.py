"""Meshing a result directory, and describing it. This runs in a worker process."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from acc3d.cameras import compute_camera_rotation
from acc3d.errors import Acc3DError
from acc3d.mesh_options import TEXTURED_FORMATS, MeshOptions
from acc3d.outputs import write_output_files
from acc3d.reconstruct.api import mesh_views
from acc3d.result_directory import REPORT_FILE, TURNTABLE_FILE
from acc3d.rigs.base import Rig
from acc3d.views import COLOR_ONLY, MESH_FILE, list_view_files, read_directory_rig

SIDE_AZIMUTHS = (0, 180, 270, 90)  # front, back, left, right


def list_visible_names(directory: Path) -> list[str]:
    return sorted(path.name for path in directory.iterdir() if not path.name.startswith("."))


def write_mesh_format(
    views_directory: Path, output_directory: Path, file_format: str, mesh_options: Mapping[str, Any]
) -> list[str]:
    """Write `mesh.<file_format>` and return the new file names. Options that only a textured format has are dropped."""
    output_path, previous_names = output_directory / f"mesh.{file_format}", list_visible_names(output_directory)
    if output_path.suffix not in TEXTURED_FORMATS:
        mesh_options = {**mesh_options, "texture_size": None, "faces": MeshOptions(**mesh_options).face_counts[0]}
    mesh_views(views_directory, output_path, **mesh_options)
    return [name for name in list_visible_names(output_directory) if name not in previous_names]


def mesh_directory(directory: Path, mesh_options: Mapping[str, Any]) -> None:
    """Add the GLB and the turntable to a directory of views, and their report or their error to its report."""
    report = _read_report(directory)
    try:
        mesh_report = mesh_views(directory, directory / MESH_FILE, turntable=directory / TURNTABLE_FILE, **mesh_options)
        report["mesh"] = mesh_report | {"file": MESH_FILE}
        report.setdefault("seconds", {})["mesh"] = round(sum(mesh_report["seconds"].values()), 3)
    except Acc3DError as error:
        report["mesh_error"] = str(error).replace(f"{directory}/", "")
    write_report(directory, report)


def write_report(directory: Path, report: Mapping[str, Any]) -> None:
    write_output_files({directory / REPORT_FILE: (json.dumps(report, indent=1) + "\n").encode()})


def complete_result(directory: Path, job: Mapping[str, Any]) -> dict[str, Any]:
    """Write the job's further mesh formats, and return the fields of its `Outcome`."""
    report, rig = _read_report(directory), read_directory_rig(directory)
    error = f"meshing failed: {report['mesh_error']}" if "mesh_error" in report else None
    mesh_files = {}
    if mesh_report := report.get("mesh"):
        mesh_files["glb"] = [name for name in list_visible_names(directory) if name.endswith(".glb")]
        for file_format in job["formats"]:
            try:
                mesh_files[file_format] = write_mesh_format(directory, directory, file_format, job["mesh_options"])
            except Acc3DError as format_error:
                error = str(format_error)
    names = list_visible_names(directory)
    return {
        "error": error,
        "warnings": list(dict.fromkeys([*job["warnings"], *_list_warnings(report, job["kind"])])),
        "files": names,
        "views": [name for name in list_view_files(rig, ("color", "normal")) if name in names],
        "side_views": _choose_side_views(rig),
        "mesh_files": mesh_files,
        "mesh": mesh_report,
    }


def _read_report(directory: Path) -> dict[str, Any]:
    report: dict[str, Any] = json.loads((directory / REPORT_FILE).read_bytes())
    return report


def _list_warnings(report: Mapping[str, Any], job_kind: str) -> Sequence[str]:
    warnings = [f"check the cutout: {doubt}" for doubt in report["cutout"]["doubts"]] if job_kind == "image" else []
    if reason := report.get("mesh_skipped"):
        warnings.append(f"there is no mesh: {reason}")
    mesh_report = report.get("mesh", {})
    if cause := mesh_report.get("front_mismatch"):
        warnings.append(f"front.png is not used: {cause}")
    return [*warnings, *mesh_report.get("input_warnings", ()), *mesh_report.get("warnings", ())]


def _choose_side_views(rig: Rig) -> list[str]:
    """Return, for each of `SIDE_AZIMUTHS`, the color view whose camera looks most nearly from that direction."""
    directions, names = rig.rotations[:, 2], list_view_files(rig, COLOR_ONLY)
    return [names[int(np.argmax(directions @ compute_camera_rotation(azimuth)[2]))] for azimuth in SIDE_AZIMUTHS]
