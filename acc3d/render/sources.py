"""Finding mesh files, and naming the objects in them."""

import logging
from collections import Counter
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

from acc3d.discovery import find_files
from acc3d.errors import Acc3DError
from acc3d.render.formats import SUFFIXES, UNSUPPORTED_SUFFIXES
from acc3d.render.name_lists import get_object_name, get_qualified_name, match_names, read_names

logger = logging.getLogger(__name__)


def find_meshes(source: Path, exclude: Iterable[Path] = ()) -> dict[str, Path]:
    """Map a name, unique even without case, to each mesh file at or under `source`, outside the `exclude` directories.

    A mesh in an unsupported format is included, so that loading reports it, unless it duplicates a supported one.
    """
    if not source.exists():
        raise Acc3DError(f"{source} does not exist")
    root = source if source.is_dir() else source.parent
    paths = _find_unique_files(root, exclude) if source.is_dir() else [source]
    supported_paths = [path for path in paths if path.suffix.lower() in SUFFIXES]
    if source.is_dir():
        supported_paths = [path for path in supported_paths if not path.match("model_collision_*.obj")]
    meshes = _name_meshes(supported_paths, root)

    used_names = {name.casefold() for name in meshes} | {_get_name(path, root).casefold() for path in meshes.values()}
    used_stems = {path.with_suffix("") for path in supported_paths}
    unsupported_paths = []
    for path in paths:
        if path.suffix.lower() not in UNSUPPORTED_SUFFIXES:
            continue
        if path.with_suffix("") in used_stems or _get_name(path, root).casefold() in used_names:
            logger.warning("Skipping %s: its format is unsupported, and a supported mesh has the same name", path)
        else:
            unsupported_paths.append(path)
    meshes |= {name: path for name, path in _name_meshes(unsupported_paths, root).items() if name not in meshes}
    if not meshes:
        raise Acc3DError(f"found no mesh in {source}; the formats are {', '.join(SUFFIXES)}")
    return meshes


def filter_meshes_by_name(meshes: dict[str, Path], names: Iterable[str] | str | Path) -> dict[str, Path]:
    """Return the meshes that `names`, or the list file at that path, denotes. An unknown name is an error."""
    entries = read_names(names) if isinstance(names, str | Path) else names
    selected_names, unknown_names = match_names(entries, meshes)
    if unknown_names:
        remainder_note = f" (nor {len(unknown_names) - 1} more in the list)" if len(unknown_names) > 1 else ""
        hint = "".join(f"; did you mean {name!r}?" for name in get_close_matches(unknown_names[0], meshes, 1))
        raise Acc3DError(f"no mesh is named {unknown_names[0]!r}{remainder_note}{hint}")
    if not selected_names:
        raise Acc3DError("the list names no objects")
    return {name: meshes[name] for name in selected_names}


def _find_unique_files(root: Path, exclude: Iterable[Path]) -> list[Path]:
    """List a directory that has several paths once, under the path with no symbolic link if there is one."""
    paths = find_files(root, exclude)
    real_root = root.resolve()
    preferred_directories: dict[Path, Path] = {}
    for directory in dict.fromkeys(path.parent for path in paths):
        real_directory = directory.resolve()
        if real_directory not in preferred_directories or real_directory == real_root / directory.relative_to(root):
            preferred_directories[real_directory] = directory
    directories = set(preferred_directories.values())
    for path in paths:
        if not path.suffix and not path.exists():
            logger.warning("Skipping %s: it is a dangling symbolic link", path)
    return [path for path in paths if path.parent in directories]


def _name_meshes(paths: list[Path], root: Path) -> dict[str, Path]:
    names = [_get_name(path, root) for path in paths]
    name_counts = Counter(name.casefold() for name in names)
    meshes: dict[str, tuple[str, Path]] = {}
    for name, path in zip(names, paths, strict=True):
        if name_counts[name.casefold()] > 1:
            name = get_qualified_name(path.relative_to(root))
        if name.casefold() in meshes:
            raise Acc3DError(f"{meshes[name.casefold()][1]} and {path} would both be named {name}: rename one")
        meshes[name.casefold()] = name, path
    return dict(meshes.values())


def _get_name(path: Path, root: Path) -> str:
    """`root` is resolved because it may be `.`; a symbolic link under it keeps its own name."""
    relative_path = path.relative_to(root)
    is_named_by_root = relative_path.parent.parts in ((), ("meshes",))
    return get_object_name(root.resolve() / relative_path if is_named_by_root else relative_path)
