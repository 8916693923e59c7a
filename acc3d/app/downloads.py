"""The names and the archives that a job's files are downloaded as."""

import io
import zipfile
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from starlette.responses import Response

from acc3d.app.records import JobRecord
from acc3d.app.uploads import RESERVED_CHARACTERS
from acc3d.mesh_options import FORMATS
from acc3d.result_directory import SHEET_FILE, TURNTABLE_FILE


def get_download_stem(record: JobRecord) -> str:
    seed_suffix = "" if record.seed is None else f"-seed{record.seed}"
    return RESERVED_CHARACTERS.sub("_", record.name) + seed_suffix[:40]


def get_download_name(record: JobRecord, file_name: str) -> str:
    """Return `file_name` with the image's name. Files that others refer to, or that acc3d reads back, keep theirs."""
    if file_name.startswith("mesh") and file_name.endswith(FORMATS):
        return get_download_stem(record) + file_name.removeprefix("mesh")
    return f"{get_download_stem(record)}-{file_name}" if file_name in (SHEET_FILE, TURNTABLE_FILE) else file_name


def create_archive_response(members: Sequence[tuple[Path, str]], archive_name: str) -> Response:
    """Return a ZIP of `members`, each a path and its name. It has no manifest, so acc3d never replaces its files."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
        for path, name in members:
            archive.write(path, name)
    headers = {"Content-Disposition": f"attachment; filename*=utf-8''{quote(archive_name)}"}
    return Response(buffer.getvalue(), headers=headers, media_type="application/zip")
