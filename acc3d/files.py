"""Atomic writes and content hashes. Files that a user may keep are written through `acc3d.outputs`."""

import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

STAGING_PREFIX = ".partial-"


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file's content, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def list_files(path: Path) -> list[Path]:
    """Return `path` if it is not a directory, else every file and symbolic link under it. Links are not followed."""
    if path.is_symlink() or not path.is_dir():
        return [path]
    return sorted(directory / name for directory, _, names in path.walk() for name in names)


@contextmanager
def create_staging_path(target: Path) -> Iterator[Path]:
    """Yield an unused path on the file system of `target`, with the same name. It is deleted when the block ends."""
    parent = target if target.is_dir() else target.parent  # an existing directory may be a mount point
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=parent) as temporary_directory:
        staging_directory = Path(temporary_directory) / "staging"
        staging_directory.mkdir()  # unlike its parent, it has the umask's mode
        yield staging_directory / target.name


def apply_umask(staging_path: Path) -> None:
    """Give the files at a path from `create_staging_path` the default mode. safetensors creates them with 0600."""
    mode = staging_path.parent.stat().st_mode & 0o666
    for file in list_files(staging_path):
        if file.stat().st_mode & 0o777 != mode:
            file.chmod(mode)


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a path to write one file at, and rename it to `target` if the block succeeds.

    This replaces `target` unconditionally, so it is only for caches and for files that carry their own checksum.
    """
    with create_staging_path(target) as staging_path:
        yield staging_path
        apply_umask(staging_path)
        staging_path.replace(target)
