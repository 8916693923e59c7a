"""The entry point that converts a directory or an image file to `Views`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from acc3d.errors import Acc3DError
from acc3d.rigs.base import Rig
from acc3d.rigs.camera_file import CAMERAS_FILE
from acc3d.rigs.era3d import ERA3D_RIG
from acc3d.rigs.registry import RIG_ALIASES, RigSource, get_rig, list_rigs
from acc3d.view_import.assembly import assemble_views
from acc3d.view_import.camera_selection import select_cameras
from acc3d.view_import.directories import read_directory, read_pixels
from acc3d.view_import.layouts import FigureSet, split_image
from acc3d.view_import.normal_frames import check_normal_axes, convert_local_frames
from acc3d.view_import.stored import check_view_size, find_stored_files
from acc3d.views import Views, read_directory_rig


@dataclass(frozen=True)
class ImportedViews:
    """Views with a description of where each one was read."""

    views: Views
    paths: tuple[Path, ...]  # a label for each of `views.images`, for error messages
    layout: str
    warnings: tuple[str, ...] = ()
    directory: Path | None = None  # set if the files are in acc3d's own format
    has_local_normals: bool = False  # whether each normal map was saved in its own camera's frame

    def to_report(self) -> dict[str, Any]:
        """Return the entries of the meshing report that describe the input."""
        cameras = self.views.rig.cameras
        sources = {
            camera.name: {"image": path.name, "azimuth": camera.azimuth, "elevation": camera.elevation}
            for camera, path in zip(cameras, self.paths[-len(cameras) :], strict=True)
        }
        normal_frame = None if self.views.normals is None else "own" if self.has_local_normals else "front"
        return {
            "rig": self.views.rig.name,
            "layout": self.layout,
            "cameras": sources,
            "normal_frame": normal_frame,
            "input_warnings": list(self.warnings),
        }


type ViewSource = ImportedViews | Views | str | Path


def import_views(source: ViewSource, rig: RigSource | None = None) -> ImportedViews:
    """Return the views in `source`, a directory or one image. `rig` defaults to the one that `source` implies.

    A rig's name selects its cameras, and their order is still found from the images. Any other `rig`, like a
    directory's `cameras.json`, is exact: its cameras are assigned by name, or else in order.
    """
    if isinstance(source, ImportedViews):
        return source
    selected_rig = None if rig is None else get_rig(rig)
    if isinstance(source, Views):
        return _import_from_memory(source, selected_rig)
    path, is_exact = Path(source), rig is not None and rig not in (*list_rigs(), *RIG_ALIASES)
    if not path.is_dir():
        return _import_figures(path, split_image(path, read_pixels(path), selected_rig), selected_rig, is_exact)
    if rig is None and (path / CAMERAS_FILE).is_file():
        selected_rig, is_exact = read_directory_rig(path), True
    stored_rig = selected_rig or ERA3D_RIG
    if paths := find_stored_files(path, stored_rig, is_exact):
        views = Views.load(path, stored_rig)
        converted_views = convert_local_frames(views)
        layout = f"a directory of {len(stored_rig.cameras)} views"
        return ImportedViews(converted_views or views, tuple(paths), layout, (), path, converted_views is not None)
    return _import_figures(path, read_directory(path, selected_rig, is_exact), selected_rig, is_exact)


def _import_from_memory(views: Views, rig: Rig | None) -> ImportedViews:
    if rig and len(rig.cameras) != len(views.colors):
        raise Acc3DError(f"the rig {rig.name} has {len(rig.cameras)} cameras, and there are {len(views.colors)} views")
    views = replace(views, rig=rig) if rig else views
    paths = tuple(map(Path, views.file_names))
    check_view_size(views.size, paths[0])
    return ImportedViews(views, paths, "memory")


def _import_figures(path: Path, figure_set: FigureSet, rig: Rig | None, is_exact: bool) -> ImportedViews:
    solution, warnings = select_cameras(path, figure_set, rig, is_exact)
    views, order = assemble_views(figure_set.figures, solution)
    check_normal_axes(views, path)
    figures = [figure_set.figures[index] for index in order]
    labels = (*(each.normal_label for each in figures if each.normal_label), *(each.label for each in figures))
    warnings = [*figure_set.warnings, *warnings]
    return ImportedViews(views, labels, figure_set.layout, tuple(warnings), None, solution.normals_are_local)
