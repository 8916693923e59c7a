"""A benchmark's output directory: its settings, and the records from which it resumes."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from acc3d.errors import Acc3DError
from acc3d.exclusion import BENCHMARK_DIRECTORIES, BENCHMARK_FILE, is_benchmark
from acc3d.outputs import MANIFEST_FILE, read_manifest, write_output
from acc3d.rigs.base import Rig
from acc3d.rigs.camera_file import parse_stored_rig

FORMAT_VERSION = 1
SETTINGS_FILE, ROW_FILE, TRUTH_FILE, SCORES_FILE = BENCHMARK_FILE, "row.json", "truth.json", "scores.json"
FEATURES_FILE, SHEET_FILE = "features.npy", "scored.png"
REPORT_FILES = RESULTS_FILE, CSV_FILE, TABLE_FILE, PAGE_FILE = "results.json", "objects.csv", "table.md", "index.html"
TRUTH_DIRECTORY, ROWS_DIRECTORY, SUPERSEDED_DIRECTORY = BENCHMARK_DIRECTORIES
LOCKS_DIRECTORY = ".locks"

Record = dict[str, Any]


def compute_fingerprint(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:16]


def hash_file_metadata(paths: Iterable[Path]) -> str:
    """Return a hash of the names, sizes and mtimes of `paths`. It changes if a file is rewritten, added or removed."""
    return compute_fingerprint([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(paths)])


def read_record(path: Path, key: str | None = None) -> Record | None:
    """Return the JSON record at `path`, or None if it is missing, corrupt, or does not match `key` (if not None)."""
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return record if isinstance(record, dict) and key in (None, record.get("key")) else None


def encode_record(record: Record) -> bytes:
    return (json.dumps({"version": FORMAT_VERSION} | record, indent=1, allow_nan=False) + "\n").encode()


def write_record(path: Path, record: Record) -> Record:
    with write_directory(path.parent) as staging_directory:
        (staging_directory / path.name).write_bytes(encode_record(record))
    return record


@contextmanager
def write_directory(directory: Path, obsolete_paths: Sequence[Path] = ()) -> Iterator[Path]:
    """Yield an empty staging directory, whose files are then merged into `directory` as by `write_output`."""
    with write_output(directory, obsolete_paths) as staging_directory:
        staging_directory.mkdir()
        yield staging_directory
        staged_names = [path.name for path in staging_directory.iterdir() if path.name != MANIFEST_FILE]
        _move_unrecorded_files(directory, [*(directory / name for name in staged_names), *obsolete_paths])


def _move_unrecorded_files(directory: Path, paths: list[Path]) -> None:
    """In a benchmark that was created before manifests existed, move unrecorded `paths` to `superseded/`.

    No hash records whether such a file was modified, so it must not be replaced, but the benchmark must resume.
    """
    manifest = read_manifest(directory)
    unrecorded_paths = [path for path in dict.fromkeys(paths) if path.name not in manifest and path.is_file()]
    if not unrecorded_paths:
        return
    output_directory = next((parent for parent in directory.parents if is_benchmark(parent)), None)
    if output_directory is None or SETTINGS_FILE in read_manifest(output_directory):
        return
    for path in unrecorded_paths:
        if not (destination := output_directory / SUPERSEDED_DIRECTORY / path.relative_to(output_directory)).exists():
            destination.parent.mkdir(parents=True, exist_ok=True)
            path.rename(destination)


def list_generated_directories(output_directory: Path) -> list[Path]:
    """Return the subdirectories in which a benchmark stores images and meshes."""
    return [output_directory / name for name in BENCHMARK_DIRECTORIES]


def create_lock(output_directory: Path, name: str) -> FileLock:
    return FileLock(output_directory / LOCKS_DIRECTORY / compute_fingerprint(name))


def read_settings(output_directory: Path) -> Record:
    """Return the settings of the benchmark in `output_directory`, or an empty dict if it has none yet."""
    if output_directory.exists() and not output_directory.is_dir():
        raise Acc3DError(f"{output_directory} is a file; the output must be a directory")
    existing_names = [
        name
        for name in (SETTINGS_FILE, TRUTH_DIRECTORY, ROWS_DIRECTORY, *REPORT_FILES)
        if (output_directory / name).exists()
    ]
    stored_settings = read_record(output_directory / SETTINGS_FILE) or {}
    if existing_names and "protocol" not in stored_settings:
        path = output_directory / existing_names[0]
        raise Acc3DError(f"{path} is not from a benchmark, and would be replaced: choose another --out")
    return stored_settings


def read_rig(output_directory: Path) -> Rig | None:
    """Return the rig of the benchmark in `output_directory`, or None if it has no settings yet."""
    settings = read_settings(output_directory)
    return parse_stored_rig(settings.get("cameras", {}), output_directory / SETTINGS_FILE) if settings else None


def initialize_benchmark(output_directory: Path, settings: Record) -> None:
    """Store `settings`, or verify that they equal the stored ones: all rows use the same ground truth.

    Until the benchmark has a row, settings may be added.
    """
    with create_lock(output_directory, ""):
        stored_settings = read_settings(output_directory)
        is_extensible = not stored_settings or not (output_directory / ROWS_DIRECTORY).exists()
        for key, value in ({"version": FORMAT_VERSION} | settings).items():
            if key not in stored_settings and is_extensible:
                continue
            if stored_settings.get(key) != value:
                raise Acc3DError(
                    f"{output_directory} contains a benchmark with {key} {stored_settings.get(key)}, not {value}: "
                    "choose another --out"
                )
        if settings.keys() - stored_settings.keys():
            write_record(output_directory / SETTINGS_FILE, settings)
