"""Reading a directory in acc3d's own format, which Era3D and Wonder3D also write."""

from pathlib import Path

from acc3d.errors import Acc3DError
from acc3d.images import open_image_file
from acc3d.rigs.base import Rig
from acc3d.view_import.assembly import MAX_VIEW_SIZE, MIN_VIEW_SIZE
from acc3d.views import find_view_files


def find_stored_files(directory: Path, rig: Rig, is_exact: bool) -> list[Path] | None:
    """Return the paths that `Views.load` reads for `rig`, or None if `directory` needs the general reader.

    Incomplete or mismatched files in this format are also returned, so that `Views.load` names the faulty one.
    """
    paths, view_count = find_view_files(directory, rig), len(rig.cameras)
    exists = [path.exists() for path in paths]
    has_whole_views = len(paths) == view_count or exists[:view_count] == exists[view_count:]
    if not any(exists) or (not is_exact and has_whole_views and sum(exists) < 2 * view_count):
        return None
    if all(exists):
        sizes = list(map(_read_image_size, paths))
        normal_sizes, color_sizes = set(sizes[:view_count]), set(sizes[-view_count:])
        width, height = sizes[0]
        if len(normal_sizes) == len(color_sizes) == 1 and (normal_sizes != color_sizes or width != height):
            return None
        check_view_size(width, paths[0])
    return paths


def check_view_size(image_size: int, path: Path) -> None:
    if not MIN_VIEW_SIZE <= image_size <= MAX_VIEW_SIZE:
        raise Acc3DError(f"{path} is {image_size} px wide; views must be {MIN_VIEW_SIZE} to {MAX_VIEW_SIZE} px")


def _read_image_size(path: Path) -> tuple[int, int]:
    with open_image_file(path) as image:
        return image.size
