"""The directory traversal that every command uses for its input."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

type FileId = tuple[int, int]  # device and inode


def get_natural_sort_key(name: str) -> tuple[list[int | str], str]:
    """Return a key that sorts digit runs by value, so that `2` precedes `10`."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def is_hidden(name: str) -> bool:
    """Return whether `name` is a dot file, or the metadata directory of a macOS archive."""
    return name.startswith(".") or name == "__MACOSX"


def walk_directories(
    root: Path, exclude: Iterable[Path] = (), *, list_hidden: bool = False
) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Yield `(directory, subdirectory names, file names)` top-down in name order, like `Path.walk`.

    Symbolic links are followed, except to an ancestor. Hidden entries and the directories in `exclude` are skipped.
    With `list_hidden`, hidden files and directories are listed among the file names, and still not entered.
    The caller may prune the walk by removing subdirectory names.
    """
    excluded_ids = {_get_file_id(path) for path in exclude if path.is_dir()}
    yield from _walk_subtree(root, {_get_file_id(root), *excluded_ids}, list_hidden)


def find_files(root: Path, exclude: Iterable[Path] = ()) -> list[Path]:
    """Return the files that `walk_directories` finds, sorted by path. A dangling symbolic link counts as a file."""
    return sorted(directory / name for directory, _, names in walk_directories(root, exclude) for name in names)


def _walk_subtree(
    directory: Path, skipped_ids: set[FileId], list_hidden: bool
) -> Iterator[tuple[Path, list[str], list[str]]]:
    file_names, directory_ids = [], {}
    with os.scandir(directory) as entries:
        for entry in entries:
            if is_hidden(entry.name):
                if list_hidden:
                    file_names.append(entry.name)
            elif not entry.is_dir():
                file_names.append(entry.name)
            elif (directory_id := _get_file_id(directory / entry.name)) not in skipped_ids:
                directory_ids[entry.name] = directory_id
    directory_names = sorted(directory_ids)
    yield directory, directory_names, sorted(file_names)
    for name in directory_names:
        yield from _walk_subtree(directory / name, skipped_ids | {directory_ids[name]}, list_hidden)


def _get_file_id(path: Path) -> FileId:
    status = path.stat()
    return status.st_dev, status.st_ino
