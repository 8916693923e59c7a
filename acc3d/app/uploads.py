"""Saving uploaded files. A client's file name is never used as a path."""

import re
import shutil
import unicodedata
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from acc3d.app.config import MAX_VIEW_FILE_COUNT
from acc3d.errors import Acc3DError
from acc3d.views import FRONT_REFERENCE_FILE

MAX_STEM_BYTES, MAX_SUFFIX_LENGTH = 120, 12
RESERVED_CHARACTERS = re.compile(r'[<>:"|?*]')  # in Windows file names
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, UnicodeDecodeError)


class Upload(NamedTuple):
    name: str  # as the client gave it
    file: IO[bytes]


def split_file_name(client_name: str) -> tuple[str, str]:
    """Return the stem and the suffix of the last component of `client_name`, printable and of limited length."""
    name = re.split(r"[/\\]", client_name)[-1]
    name = "".join(character for character in name if unicodedata.category(character) not in ("Cc", "Cf", "Cs"))
    suffix = match[0] if (match := re.search(rf"\.[A-Za-z0-9]{{1,{MAX_SUFFIX_LENGTH}}}$", name)) else ""
    stem = name.removesuffix(suffix).encode()[:MAX_STEM_BYTES].decode(errors="ignore")
    return stem.strip(". ") or "image", suffix


def get_safe_file_name(client_name: str) -> str:
    if PurePosixPath(client_name).name == FRONT_REFERENCE_FILE:
        return FRONT_REFERENCE_FILE
    return RESERVED_CHARACTERS.sub("_", "".join(split_file_name(client_name)))


def save_upload(upload: Upload, directory: Path) -> Path:
    path = directory / get_safe_file_name(upload.name)
    directory.mkdir(exist_ok=True)
    try:
        with path.open("xb") as file:
            shutil.copyfileobj(upload.file, file)
    except FileExistsError:
        raise Acc3DError(f"two files are named {path.name}: upload the views of one object") from None
    return path


def find_upload(directory: Path) -> Path | None:
    """Return the file that `save_upload` wrote to `directory`, or None if there is none."""
    paths = sorted(path for path in directory.glob("*") if path.name != ".DS_Store")
    return paths[0] if paths else None


def save_view_uploads(uploads: Sequence[Upload], directory: Path, max_bytes: int) -> list[Path]:
    """Save `uploads`, or the files in them if they are one ZIP archive, directly in `directory`."""
    if len(uploads) != 1 or split_file_name(uploads[0].name)[1].lower() != ".zip":
        _check_file_count(len(uploads))
        return [save_upload(upload, directory) for upload in uploads]
    archive_name = get_safe_file_name(uploads[0].name)
    try:
        with zipfile.ZipFile(uploads[0].file) as archive:
            members = [member for member in archive.infolist() if _is_content(member)]
            _check_file_count(len(members))
            if sum(member.file_size for member in members) > max_bytes:
                raise Acc3DError(f"the files in {archive_name} exceed the limit of {max_bytes / 1e6:g} MB")
            return [save_upload(Upload(member.filename, archive.open(member)), directory) for member in members]
    except ZIP_ERRORS as error:
        raise Acc3DError(f"{archive_name} cannot be read as a ZIP archive: {error}") from None


def _is_content(member: zipfile.ZipInfo) -> bool:
    name = PurePosixPath(member.filename).name
    return not member.is_dir() and (name == FRONT_REFERENCE_FILE or not name.startswith("."))


def _check_file_count(file_count: int) -> None:
    if not 1 <= file_count <= MAX_VIEW_FILE_COUNT:
        raise Acc3DError(f"views must be 1 to {MAX_VIEW_FILE_COUNT} files, not {file_count}")
