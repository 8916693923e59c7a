"""Check acc3d's mesh files in Blender and PrusaSlicer, where those are installed.

    python pipelines/check_assets.py [--views DIR] [--out DIR] [--blender PROGRAM] [--bpy PYTHON] [--slicer PROGRAM]

Blender must import each format at the requested size, upright, facing -Y and with its colors; for PLY, the up axis
is set to Y. PrusaSlicer must slice the STL and the 3MF as one part with no repair. The default views show a generated
object with no symmetry. The exit status is 1 if a check fails, or if neither program is installed.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import trimesh

import acc3d
from acc3d.cameras import Z_UP_TO_Y_UP

ENGINE_OPTIONS: dict[str, Any] = {"height": 1.8, "origin": "base", "faces": 1000}
PRINTER_OPTIONS: dict[str, Any] = {"size_mm": 80, "flat_base": True, "min_wall_thickness": 1}
OPTIONS_BY_FILE = {
    "engine.glb": ENGINE_OPTIONS,
    "levels.glb": ENGINE_OPTIONS | {"faces": [1000, 300]},
    "engine.obj": ENGINE_OPTIONS,
    "engine.usdz": ENGINE_OPTIONS,
    "engine.ply": ENGINE_OPTIONS,
    "print.stl": PRINTER_OPTIONS,
    "print.3mf": PRINTER_OPTIONS,
}
BLENDER_SCRIPT = Path(__file__).with_name("blender_import.py")
REPAIR_KEYS = ("degenerate_facets", "edges_fixed", "facets_removed", "facets_reversed", "backwards_edges", "open_edges")
TIMEOUT_SECONDS = 900


def render_example_views(directory: Path) -> Path:
    """Render a figure with a head, a nose on its front and a thin fin on one side."""
    parts = [
        (trimesh.creation.icosphere(3).apply_scale((0.5, 0.8, 0.4)), (200, 60, 40)),
        (trimesh.creation.icosphere(3, 0.3).apply_translation((0, 0.95, 0)), (240, 200, 60)),
        (trimesh.creation.icosphere(3, 0.15).apply_translation((0, 0.95, 0.4)), (40, 160, 70)),
        (trimesh.creation.box((0.7, 0.5, 0.02)).apply_translation((0.7, 0, 0)), (50, 80, 210)),
    ]
    for part, color in parts:
        part.visual.vertex_colors = color
    trimesh.util.concatenate([part for part, _ in parts]).export(directory / "source.ply")
    return Path(acc3d.render_dataset(directory / "source.ply", directory / "views", size=192, rig="aligned")[0])


def run_program(command: list[str], *arguments: str | Path) -> str:
    result = subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    if result.returncode:
        causes = re.findall(r"(?m)^\w*Error: .*", result.stderr) or [result.stderr[-300:]]
        raise ChildProcessError(f"{command[0]} exited with status {result.returncode}: {causes[0]}")
    return result.stdout + result.stderr


def compute_expected_size(report: dict[str, Any], is_in_meters: bool) -> np.ndarray:
    """Return the extents of a mesh with +Z up."""
    return np.array([report["size_mm"][side] for side in ("width", "depth", "height")]) / (1000 if is_in_meters else 1)


def check_in_blender(
    command: list[str], path: Path, report: dict[str, Any], reference: trimesh.Trimesh
) -> dict[str, bool] | None:
    """Return the result of each check, or None if this build has no importer. `reference` is the GLB, with +Y up."""
    result_path = path.with_name(f"{path.name}.json")
    run_program(command, path, result_path)
    if (result := json.loads(result_path.read_text())) is None:
        return None
    is_print = path.suffix in (".stl", ".3mf")
    mesh = trimesh.Trimesh(result["vertices"], result["faces"])
    center, expected_center = ((part.center_mass - part.bounds[0]) / part.extents for part in (mesh, reference))
    expected_center = (expected_center - 0.5) @ Z_UP_TO_Y_UP + 0.5
    checks = {
        "size": np.allclose(mesh.extents, compute_expected_size(report, not is_print), rtol=1e-3),
        "on the ground": abs(mesh.bounds[0, 2]) < 1e-4,
        "upright and facing -Y": np.abs(center - expected_center).max() < 0.03,
        "face count": len(mesh.faces) == report["faces"],
        "watertight": mesh.is_volume,
    }
    if path.suffix != ".stl":
        colors = reference.visual.to_color().vertex_colors[reference.faces, :3].mean(axis=1) / 255
        expected_color = np.average(colors, axis=0, weights=reference.area_faces)
        checks["colors"] = bool(result["color"]) and np.abs(result["color"] - expected_color).max() < 0.05
    if report["texture_size"]:
        checks["normal map"] = result["has_normal_map"]
    return checks


def check_in_slicer(command: list[str], path: Path, report: dict[str, Any]) -> dict[str, bool]:
    info = dict(re.findall(r"(?m)^(\w+) = +(\S+)", run_program(command, "--info", path)))
    gcode_path = path.with_name(f"{path.name}.gcode")
    run_program(command, "--export-gcode", "--center", "100,100", "--output", gcode_path, path)
    layer_heights = [float(height) for height in re.findall(r"(?m)^;Z:(\S+)", gcode_path.read_text())]
    size = [float(info[f"size_{axis}"]) for axis in "xyz"]
    return {
        "size": np.allclose(size, compute_expected_size(report, False), rtol=1e-3),
        "volume": np.isclose(float(info["volume"]), report["volume_mm3"], rtol=1e-3),
        "manifold": info["manifold"] == "yes",
        "one part": info["number_of_parts"] == "1",
        "no repair": not any(int(info.get(key, 0)) for key in REPAIR_KEYS),
        "sliced to the top": abs(max(layer_heights) - size[2]) < 0.5,
    }


def print_checks(label: str, run_checks: Callable[..., dict[str, bool] | None], *arguments: Any) -> bool:
    """Print one line with the results of `run_checks(*arguments)`, and return whether none failed."""
    try:
        checks = run_checks(*arguments)
    except ChildProcessError as error:
        print(f"{label}: FAILED, since {error}")
        return False
    if checks is None:
        print(f"{label}: skipped, since this build has no importer")
        return True
    failures = [name for name, has_passed in checks.items() if not has_passed]
    print(f"{label}: FAILED {', '.join(failures)}" if failures else f"{label}: passed {', '.join(checks)}")
    return not failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--views", type=Path, help="the input of `acc3d mesh`")
    parser.add_argument("--out", dest="output_directory", type=Path, help="a new directory to keep the files in")
    parser.add_argument("--blender", default="blender")
    parser.add_argument("--bpy", metavar="PYTHON", help="also check with an interpreter that has Blender's bpy package")
    parser.add_argument("--slicer", default="prusa-slicer")
    args = parser.parse_args()
    if args.output_directory and args.output_directory.exists():
        parser.error(f"--out {args.output_directory} exists: give a new directory")
    blender_commands = {}  # by label
    if shutil.which(args.blender):
        options = ["--background", "--python-exit-code", "1", "--python", str(BLENDER_SCRIPT), "--"]
        blender_commands[run_program([args.blender], "--version").splitlines()[0]] = [args.blender, *options]
    if args.bpy:
        version = run_program([args.bpy], "-c", "import bpy; print(bpy.app.version_string)").splitlines()[0]
        blender_commands[f"bpy {version}"] = [args.bpy, str(BLENDER_SCRIPT)]
    if not blender_commands:
        print("Blender is not installed")
    if not (has_slicer := shutil.which(args.slicer)):
        print("PrusaSlicer is not installed")
    if not (blender_commands or has_slicer):
        return 1
    results = []
    with tempfile.TemporaryDirectory(prefix="acc3d-assets-") as temporary_directory:
        directory = (args.output_directory or Path(temporary_directory)).absolute()
        directory.mkdir(parents=True, exist_ok=True)
        views = args.views or render_example_views(directory)
        for name, mesh_options in OPTIONS_BY_FILE.items():
            path = directory / name
            report = acc3d.mesh_views(views, path, **mesh_options)
            reference = trimesh.load(directory / "engine.glb", force="mesh")
            for label, command in blender_commands.items():
                results.append(print_checks(f"{label}, {name}", check_in_blender, command, path, report, reference))
            if has_slicer and mesh_options is PRINTER_OPTIONS:
                results.append(print_checks(f"PrusaSlicer, {name}", check_in_slicer, [args.slicer], path, report))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
