"""The overwrite rule: acc3d replaces or deletes only files that it wrote, and only if they are unmodified.

Each output directory has a manifest of JSON lines, with the name and SHA-256 of every file written there. Entries are
appended before a file is renamed into place, so concurrent writers need no lock, and a crash leaves no unrecorded file.
"""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from acc3d.errors import Acc3DError
from acc3d.files import STAGING_PREFIX, apply_umask, create_staging_path, hash_file, list_files

MANIFEST_FILE = ".acc3d-manifest"
MANIFEST_VERSION = 1

type Manifest = dict[str, set[str]]  # file name -> every SHA-256 that acc3d wrote under that name


class OutputConflictError(Acc3DError):
    """An output would replace or delete a file that acc3d did not write, or that was modified since."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths
        is_recorded = paths[0].name in read_manifest(paths[0].parent)
        cause = "was modified after acc3d wrote it" if is_recorded else "exists, and acc3d has no record of writing it"
        count_suffix = f" (and {len(paths) - 1} more)" if len(paths) > 1 else ""
        super().__init__(f"{paths[0]}{count_suffix} {cause}, so it is not replaced: move it, or choose another --out")

    def __reduce__(self) -> tuple[type, tuple[list[Path]]]:
        return type(self), (self.paths,)


def read_manifest(directory: Path) -> Manifest:
    """Return the manifest of `directory`, which is empty if there is none. Truncated lines are skipped."""
    manifest: Manifest = {}
    with suppress(FileNotFoundError, NotADirectoryError):
        for line in (directory / MANIFEST_FILE).read_bytes().splitlines():
            with suppress(ValueError, KeyError, TypeError):
                manifest.setdefault((entry := json.loads(line))["file"], set()).add(entry["sha256"])
    return manifest


def record_outputs(digests: Mapping[Path, str]) -> None:
    """Append each path's SHA-256 to the manifest of its directory, which is created if necessary."""
    for directory, paths in _group_by_directory(digests).items():
        directory.mkdir(parents=True, exist_ok=True)
        entries = [{"version": MANIFEST_VERSION, "file": path.name, "sha256": digests[path]} for path in paths]
        with (directory / MANIFEST_FILE).open("ab") as file:
            # The leading newline terminates a line that a full disk truncated.
            file.write("".join(f"\n{json.dumps(entry)}" for entry in entries).encode())


def list_outputs(directory: Path) -> list[Path]:
    """Return the existing files under `directory` that acc3d wrote, whether or not they were modified since."""
    recorded_paths = []
    for parent, paths in _group_by_directory(_list_content_files([directory])).items():
        manifest = read_manifest(parent)
        recorded_paths += [path for path in paths if path.name in manifest]
    return recorded_paths


def find_conflicts(paths: Iterable[Path]) -> list[Path]:
    """Return the existing files among `paths`, or under them, that acc3d did not write or that were modified since."""
    conflicts = []
    for directory, files in _group_by_directory(_list_content_files(paths)).items():
        manifest = read_manifest(directory)
        for file in files:
            if file.name not in manifest or file.is_symlink() or hash_file(file) not in manifest[file.name]:
                conflicts.append(file)
    return conflicts


def require_replaceable(paths: Iterable[Path]) -> None:
    """Raise `OutputConflictError` if `find_conflicts` finds any. Call it before expensive work, to fail early."""
    if conflicts := find_conflicts(paths):
        raise OutputConflictError(conflicts)


def remove_outputs(paths: Iterable[Path]) -> None:
    """Delete files or directories. Raise `OutputConflictError`, and delete nothing, if any file is a conflict."""
    files = _list_content_files(paths)
    require_replaceable(files)
    _delete_files(files)


@contextmanager
def write_output(target: Path, obsolete: Iterable[Path] = ()) -> Iterator[Path]:
    """Yield a staging path to write a file or a directory at. If the block succeeds, move it to `target`.

    A directory is merged into an existing one, whose other files stay unless `obsolete` lists them. If any file to be
    replaced or deleted is a conflict, `OutputConflictError` is raised and nothing changes. A symbolic link at `target`
    is followed.
    """
    target = _follow_link(target)
    with create_staging_path(target) as staging_path:
        yield staging_path
        _commit_outputs({target: staging_path}, obsolete)


def write_output_files(contents: Mapping[Path, bytes]) -> None:
    """Write several files under the rule of `write_output`: all of them, or none."""
    with ExitStack() as stack:
        staging_paths = {}
        for path, content in contents.items():
            target = _follow_link(path)
            staging_paths[target] = stack.enter_context(create_staging_path(target))
            staging_paths[target].write_bytes(content)
        _commit_outputs(staging_paths, ())


def _commit_outputs(staging_paths: Mapping[Path, Path], obsolete: Iterable[Path]) -> None:
    sources: dict[Path, Path] = {}  # destination file -> staged file
    for target, staging_path in staging_paths.items():
        apply_umask(staging_path)
        sources |= {target / file.relative_to(staging_path): file for file in _list_content_files([staging_path])}
    if directories := [path for path in sources if path.is_dir()]:
        raise Acc3DError(f"{directories[0]} is a directory, but the output is a file: choose another --out")
    digests = {destination: hash_file(source) for destination, source in sources.items()}
    real_destinations = {destination.resolve() for destination in sources}
    obsolete_files = [file for file in _list_content_files(obsolete) if file.resolve() not in real_destinations]

    # A file that already has the new content loses nothing, whoever wrote it.
    changed_paths = [path for path in sources if not (path.is_file() and hash_file(path) == digests[path])]
    require_replaceable([*changed_paths, *obsolete_files])
    record_outputs(digests)
    for destination in changed_paths:
        sources[destination].replace(destination)
    _delete_files(obsolete_files)


def _delete_files(files: list[Path]) -> None:
    """Delete `files`, and each of their directories in which only a manifest remains."""
    for file in files:
        file.unlink(missing_ok=True)
    for directory in sorted({file.parent for file in files}, reverse=True):
        if all(entry.name == MANIFEST_FILE for entry in directory.iterdir()):
            (directory / MANIFEST_FILE).unlink(missing_ok=True)
            with suppress(OSError):  # the working directory, a mount point or a symbolic link
                directory.rmdir()


def _follow_link(path: Path) -> Path:
    return path.resolve() if path.is_symlink() or path.name in ("", "..") else path


def _list_content_files(paths: Iterable[Path]) -> list[Path]:
    """Return the existing files among or under `paths`, without manifests and other writers' staging directories."""
    files = []
    for path in filter(os.path.lexists, paths):
        root = _follow_link(path) if path.is_dir() else path
        for file in list_files(root):
            is_staged = any(part.startswith(STAGING_PREFIX) for part in file.relative_to(root).parts)
            if file.name != MANIFEST_FILE and not is_staged:
                files.append(file)
    return files


def _group_by_directory(paths: Iterable[Path]) -> dict[Path, list[Path]]:
    groups = defaultdict(list)
    for path in paths:
        groups[path.parent].append(path)
    return groups
