"""The stored rows of a benchmark. A row is identified by its name and its settings, and is never redefined."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from acc3d.evaluate import store
from acc3d.evaluate.store import Record, compute_fingerprint
from acc3d.models.model_registry import BUNDLED_MODELS
from acc3d.models.training_objects import TRAINING_OBJECTS_FILE, TrainingObjects
from acc3d.redaction import redact_paths


@dataclass(frozen=True)
class Row:
    name: str  # unique in the benchmark, with no absolute path
    directory: Path
    record: Record  # the content of row.json

    @property
    def settings(self) -> Record:
        return redact_settings(self.record["settings"])

    def get_source_key(self, truth_key: str) -> str:
        """Return the key of this row's scores against the ground truth with `truth_key`."""
        return compute_fingerprint(truth_key, self.record["settings"])

    def load_training_objects(self) -> TrainingObjects:
        """For a bundled model's row that was stored without this record, return the bundled model's."""
        model_name = re.split(", | with ", self.name)[0]
        is_stored = (self.directory / TRAINING_OBJECTS_FILE).is_file()
        is_bundled = self.settings["kind"] == "model" and model_name in BUNDLED_MODELS
        return TrainingObjects.load(BUNDLED_MODELS[model_name] if is_bundled and not is_stored else self.directory)

    def add_training_objects(self, training_objects: TrainingObjects) -> None:
        stored_objects = TrainingObjects.load(self.directory)
        is_stored = (self.directory / TRAINING_OBJECTS_FILE).is_file()
        if not is_stored or stored_objects | training_objects != stored_objects:
            with store.write_directory(self.directory) as staging_directory:
                (stored_objects | training_objects).save(staging_directory)


def redact_settings(settings: Record) -> Record:
    """Replace the absolute path of a predictions directory with its name and a hash."""
    if settings["kind"] != "predictions" or "path_hash" in settings:
        return settings
    return settings | {"folder": Path(settings["folder"]).name, "path_hash": compute_fingerprint(settings["folder"])}


def list_rows(output_directory: Path) -> list[Row]:
    rows: dict[str, Row] = {}
    for path in sorted((output_directory / store.ROWS_DIRECTORY).glob(f"*/{store.ROW_FILE}")):
        if record := store.read_record(path):
            name = _make_unique_name(redact_paths(record["name"]), rows)
            rows[name] = Row(name, path.parent, record)
    return list(rows.values())


def open_row(output_directory: Path, name: str, settings: Record, device: str, seconds: dict[str, float]) -> Row:
    """Return the row with `name` and `settings`, or create it. If `name` has other settings, it gets a suffix `(2)`."""
    name, settings, rows = redact_paths(name), redact_settings(settings), list_rows(output_directory)
    name_pattern = re.compile(rf"{re.escape(name)}( \(\d+\))?")
    for row in rows:
        if name_pattern.fullmatch(row.name) and compute_fingerprint(row.settings) == compute_fingerprint(settings):
            return row
    name = _make_unique_name(name, [row.name for row in rows])
    slug = re.sub("[^a-z0-9]+", "-", name.lower())[-48:].strip("-")
    directory = output_directory / store.ROWS_DIRECTORY / f"{slug}-{compute_fingerprint(name)[:6]}"
    record = {"name": name, "settings": settings, "device": device, "seconds": seconds}
    return Row(name, directory, store.write_record(directory / store.ROW_FILE, record))


def _make_unique_name(name: str, existing_names: Collection[str]) -> str:
    candidates = (name if number == 1 else f"{name} ({number})" for number in count(1))
    return next(candidate for candidate in candidates if candidate not in existing_names)
