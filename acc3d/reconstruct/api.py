"""The entry point that converts views to a mesh file."""

import os
from pathlib import Path
from typing import Any

from acc3d.errors import Acc3DError
from acc3d.mesh_options import DEFAULT_FACES, FORMATS, TEXTURED_FORMATS, MeshOptions
from acc3d.outputs import remove_outputs, require_replaceable, write_output_files
from acc3d.reconstruct.asset import build_asset
from acc3d.reconstruct.formats import encode_mesh_files, find_obsolete_levels, list_output_paths
from acc3d.reconstruct.measurements import measure_solid
from acc3d.reconstruct.parallel import limit_blas_threads
from acc3d.reconstruct.surface import reconstruct_surface
from acc3d.reconstruct.timing import StageTimer
from acc3d.reconstruct.turntable import render_turntable_gif
from acc3d.reconstruct.usdz import require_usd
from acc3d.rigs.registry import RigSource
from acc3d.view_import.api import import_views
from acc3d.views import Views


@limit_blas_threads()
def mesh_views(
    views: Views | str | Path,
    out: str | Path,
    rig: RigSource | None = None,
    *,
    turntable: str | Path | None = None,
    **mesh_options: Any,
) -> dict[str, Any]:
    """Write a watertight, textured mesh of `views`, in the format given by the suffix of `out`.

    `views` is a `Views`, a directory or one image, and `rig` defaults to the one that its names or its layout imply.
    `mesh_options` are the fields of `MeshOptions`, such as `faces`, `height` and `size_mm`. `turntable` is the path of
    an additional GIF. Return a report with the face count, the error between the mesh and the views, and the seconds
    per stage.
    """
    options, timer = MeshOptions(**mesh_options), StageTimer()
    output_path, turntable_path = Path(out), Path(turntable) if turntable else None
    check_mesh_settings(output_path, options, turntable_path)
    suffix, level_count = output_path.suffix.lower(), len(options.face_counts)
    output_paths = [*list_output_paths(output_path, level_count), *([turntable_path] if turntable_path else [])]
    require_replaceable(path.resolve() if path.is_symlink() else path for path in output_paths)

    with timer.time_stage("read"):
        imported_views = import_views(views, rig)
    face_count = max(DEFAULT_FACES, *options.face_counts)
    surface = reconstruct_surface(imported_views, timer, face_count=face_count, open_top=options.open_top)
    asset = build_asset(surface, options, suffix, timer, needs_textures=turntable_path is not None)
    file_contents = {}
    if turntable_path and asset.textures:
        with timer.time_stage("turntable"):
            file_contents[turntable_path] = render_turntable_gif(asset.textures)
    with timer.time_stage("measure"):
        millimeters_per_unit = options.compute_scale(suffix, asset.mesh.extents.tolist())
        measurements = measure_solid(asset.mesh, millimeters_per_unit) if millimeters_per_unit else {}
        disagreement = surface.compute_disagreement(asset.mesh)
    with timer.time_stage("write"):
        write_output_files(file_contents | encode_mesh_files(asset, output_path, options))
        remove_outputs(find_obsolete_levels(output_path, level_count))
    return {
        "file": str(output_path),
        **imported_views.to_report(),
        "faces": len(asset.mesh.faces),
        "lod_faces": [len(level.faces) for level in asset.levels],
        "watertight": all(level.is_watertight() for level in asset.levels),
        "body_count": int(asset.mesh.shell_labels.max()) + 1,
        **measurements,
        "opened_top": options.open_top,
        **surface.report,
        "texture_size": asset.textures.atlas.size if asset.textures and suffix in TEXTURED_FORMATS else None,
        "disagreement": disagreement,
        "seconds": timer.seconds,
    }


def check_mesh_settings(output_path: Path, options: MeshOptions, turntable_path: Path | None = None) -> None:
    """Raise `Acc3DError` if a path is unwritable or has an unsupported suffix, or if `options` conflict with it."""
    if output_path.suffix.lower() not in FORMATS:
        raise Acc3DError(f"{output_path} must end in one of {', '.join(FORMATS)}")
    if turntable_path and turntable_path.suffix.lower() != ".gif":
        raise Acc3DError(f"{turntable_path} must end in .gif")
    for path in filter(None, (output_path, turntable_path)):
        directory = next(parent for parent in path.absolute().parents if parent.exists())
        if path.is_dir():
            raise Acc3DError(f"{path} is a directory: expected an output file path")
        if not (directory.is_dir() and os.access(directory, os.W_OK)):
            raise Acc3DError(f"{path} cannot be written: {directory} is not a writable directory")
    options.check_format(output_path.suffix.lower())
    if output_path.suffix.lower() == ".usdz":
        require_usd()
