"""Writing a benchmark's reports without losing a measurement or an edit in the previous ones."""

import re
from contextlib import suppress
from pathlib import Path

from acc3d.evaluate.report import encode_reports
from acc3d.evaluate.store import REPORT_FILES, RESULTS_FILE, TABLE_FILE, Record, read_record
from acc3d.files import hash_file
from acc3d.outputs import read_manifest, record_outputs, require_replaceable, write_output_files
from acc3d.redaction import redact_record

ARCHIVE_PATTERN = re.compile(r"results-([0-9]+)\.json")
RESULT_KEYS = {"version", "protocol", "counts", "row", "mean", "ci95", "objects", "failed", "not_measured", "rows"}

type Measurement = tuple[str, str | None, str, str]  # row directory, object name (None for a mean), metric, value


def require_replaceable_reports(output_directory: Path) -> None:
    """Raise `OutputConflictError` if a report was modified after acc3d wrote it."""
    if RESULTS_FILE not in read_manifest(output_directory):
        _record_reproducible_reports(output_directory)
    require_replaceable(output_directory / name for name in REPORT_FILES)


def write_reports(output_directory: Path, results: Record) -> Record:
    """Write the reports, and return `results` with the names of the archived ones under `earlier_results`.

    If the previous results have a measurement that `results` lacks, they are archived as `results-<n>.json` and
    `table-<n>.md`, unless an archive has all their measurements already.
    """
    matches = (ARCHIVE_PATTERN.fullmatch(path.name) for path in output_directory.iterdir())
    archives = {int(match[1]): match[0] for match in matches if match}
    contents = {}
    previous_results = read_record(output_directory / RESULTS_FILE) or {}
    if not (measurements := _list_measurements(previous_results)) <= _list_measurements(results):
        archived_results = (read_record(output_directory / name) or {} for name in archives.values())
        if not any(measurements <= _list_measurements(archived) for archived in archived_results):
            archive_index = max(archives, default=0) + 1
            archives[archive_index] = f"results-{archive_index}.json"
            reports = encode_reports(redact_record(previous_results))
            contents = {
                archives[archive_index]: reports[RESULTS_FILE],
                f"table-{archive_index}.md": reports[TABLE_FILE],
            }
    results = results | {"earlier_results": [archives[archive_index] for archive_index in sorted(archives)]}
    contents |= encode_reports(results)
    write_output_files({output_directory / name: content for name, content in contents.items()})
    return results


def _list_measurements(results: Record) -> set[Measurement]:
    measurements = set()
    for row in results.get("rows", []):
        for scores in [row["mean"], *row["objects"]]:
            values = {metric: value for metric, value in scores.items() if isinstance(value, float)}
            measurements |= {(row["folder"], scores.get("name"), key, f"{value:z.6f}") for key, value in values.items()}
    return measurements


def _record_reproducible_reports(output_directory: Path) -> None:
    """Add to the manifest the reports that were written before manifests existed, if `results.json` reproduces them."""
    results = read_record(output_directory / RESULTS_FILE) or {}
    with suppress(LookupError, TypeError, ValueError):  # an edited results.json may lack any field
        reports = encode_reports({key: value for key, value in results.items() if key in RESULT_KEYS})
        paths = [output_directory / name for name in REPORT_FILES if (output_directory / name).is_file()]
        unmodified_paths = [path for path in paths if path.read_bytes() == reports[path.name]]
        record_outputs({path: hash_file(path) for path in unmodified_paths})
