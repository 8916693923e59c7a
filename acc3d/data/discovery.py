"""Discovery of the view sets in a dataset directory."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from acc3d.data.example import Example
from acc3d.data.index import ExampleIndex, ObjectIndex
from acc3d.data.layouts import Era3DLayout, Layout, detect_layout
from acc3d.discovery import walk_directories
from acc3d.errors import Acc3DError
from acc3d.outputs import MANIFEST_FILE
from acc3d.render.name_lists import list_spellings, read_names
from acc3d.rigs.base import Rig
from acc3d.rigs.camera_file import CAMERAS_FILE, read_camera_record
from acc3d.rigs.registry import is_registered

logger = logging.getLogger(__name__)

LIST_FILE = "dataset.json"
MANIFEST_PATHS = {MANIFEST_FILE, *(f"{name}/{MANIFEST_FILE}" for name in Era3DLayout.subdirectory_names)}
ROTATED_SET_PATTERN = re.compile(r"turn-\d+")


@dataclass(frozen=True, slots=True)
class DataDirectory:
    path: Path
    files: frozenset[str]  # includes files in Era3D's subdirectories (`image/000.png`), and hidden or empty directories
    layout: Layout | None  # None if the directory is not a view set

    @property
    def object_name(self) -> str:
        directory = get_object_directory(self.path)
        return directory.resolve().name if directory.name in ("", "..") else directory.name

    def list_examples(self, aligned: bool = False) -> list[Example]:
        if self.layout is None:
            return []
        layout, inputs = self.layout.read_view_set(self.path, self.files, aligned)
        object_name = self.object_name
        return [Example(object_name, self.path, layout, *entry) for entry in inputs]

    def find_missing_files(self, examples: Sequence[Example]) -> list[str]:
        """Return the names of the files that `examples` require and that do not exist."""
        required_files = self.layout.get_required_metadata_files(self.files) if self.layout else set()
        if CAMERAS_FILE in required_files - self.files:  # without it, the names of the other files are unknown
            return [CAMERAS_FILE]
        for example in examples:
            required_files.add(example.input_file)
            required_files.update(example.layout.get_view_files(example.input_file))
        return sorted(file for file in required_files - self.files if not (self.path / file).is_file())


def get_object_directory(view_set_directory: Path) -> Path:
    """Return the directory of a view set's object. A rotated view set (`turn-NNN`) is a subdirectory of it."""
    return view_set_directory.parent if ROTATED_SET_PATTERN.fullmatch(view_set_directory.name) else view_set_directory


def walk_data_directories(root: Path) -> Iterator[DataDirectory]:
    """Yield each directory under `root` that has files. An empty directory is yielded as a file of its parent."""
    for directory, subdirectory_names, file_names in walk_directories(root, list_hidden=True):
        if not (subdirectory_names or file_names or directory == root):
            yield DataDirectory(directory.parent, frozenset([directory.name]), None)
        for name in list(subdirectory_names):
            if era3d_files := _list_era3d_files(directory, name):
                subdirectory_names.remove(name)
                file_names += era3d_files
        if files := frozenset(file_names) - MANIFEST_PATHS:
            yield DataDirectory(directory, files, _detect_view_set_layout(directory, files))


def _detect_view_set_layout(directory: Path, files: frozenset[str]) -> Layout | None:
    """Return the layout of `files`, or None. A `cameras.json` with no views and no inputs only defines a rig."""
    if layout := detect_layout(files - {CAMERAS_FILE}):
        return layout
    if CAMERAS_FILE in files:
        with suppress(Acc3DError):
            if "inputs" not in read_camera_record(directory / CAMERAS_FILE):
                return None
    return detect_layout(files)


def _list_era3d_files(directory: Path, subdirectory_name: str) -> list[str]:
    """Return the files of an Era3D subdirectory, or [] for any other, such as an object that is named `camera`."""
    if subdirectory_name not in Era3DLayout.subdirectory_names:
        return []
    files = [f"{subdirectory_name}/{path.name}" for path in (directory / subdirectory_name).iterdir()]
    return files if any(map(Era3DLayout.marker_pattern.fullmatch, files)) else []


class DatasetScanner:
    """Iterates over a dataset's directories, skipping the objects that its JSON list omits.

    `source` is the dataset directory, or a JSON list in it.
    """

    def __init__(self, source: Path) -> None:
        if not source.exists():
            raise Acc3DError(f"the data directory {source} does not exist")
        if source.is_file() and source.suffix.lower() != ".json":
            raise Acc3DError(f"{source} is a file: pass the data directory, or a JSON list of objects in it")
        self.root, self.list_path = (source.parent, source) if source.is_file() else (source, source / LIST_FILE)
        self.entries = read_names(self.list_path) if self.list_path.is_file() else None
        self.matched_names: set[str] = set()

    def __iter__(self) -> Iterator[DataDirectory]:
        listed_names = {name for entry in self.entries or () for name in list_spellings(entry)}
        for directory in walk_data_directories(self.root):
            if directory.layout and self.entries is not None:
                if directory.object_name not in listed_names:
                    continue
                self.matched_names.add(directory.object_name)
            yield directory

    def describe_unmatched_entries(self) -> str | None:
        """Return a message about the list entries that matched no view set, or None. Call it after iterating."""
        names = [entry for entry in self.entries or () if self.matched_names.isdisjoint(list_spellings(entry))]
        return f"{self.list_path} lists {len(names)} objects that have no views, such as {names[0]}" if names else None


def describe_empty_dataset(root: Path, rig: Rig | None = None) -> str:
    return f"{root} contains no training data: create it with {_format_render_command(rig)}"


def describe_mixed_rigs(first: Example, other: Example) -> str:
    return f"{other.directory} (rig {other.rig.name}) has other cameras than {first.directory} (rig {first.rig.name})"


def _format_render_command(rig: Rig | None) -> str:
    if rig is None:
        return "`acc3d render MESHES --out DATA`"
    if is_registered(rig):
        return f"`acc3d render MESHES --rig {rig.name} --out DATA`"
    return "`acc3d render MESHES --rig RIG --out DATA`; RIG is the model's module:RIG, or its results' cameras.json"


def find_examples(root: Path, rig: Rig | None = None, modalities: Sequence[str] = ("color",)) -> ExampleIndex:
    """Index the examples under `root`, in any layout, for a model with `rig` and `modalities`.

    Raise `Acc3DError` if a view set lacks one of `modalities`, or has other cameras than `rig` or than another set. An
    aligned `rig` keeps only the inputs that overlay their first view.
    """
    scanner = DatasetScanner(root)

    def iterate_examples() -> Iterator[Example]:
        first_example, accepted_layouts = None, []
        for directory in scanner:
            examples = directory.list_examples(aligned=rig is not None and rig.is_aligned)
            if missing_files := directory.find_missing_files(examples):
                raise Acc3DError(f"{directory.path} has no {missing_files[0]}: render it again, or remove it")
            for example in (examples or directory.list_examples())[:1]:
                first_example = first_example or example
                if example.layout not in accepted_layouts:
                    _require_compatible(example, first_example, rig, modalities)
                    accepted_layouts.append(example.layout)
                if not examples:
                    raise Acc3DError(
                        f"{directory.path} has no input that overlays its first view, which the model requires: "
                        f"render data with {_format_render_command(rig)}"
                    )
            yield from examples

    index = ExampleIndex.from_examples(iterate_examples(), sort=True)
    if message := scanner.describe_unmatched_entries():
        logger.warning(message)
    if not index:
        raise Acc3DError(describe_empty_dataset(root, rig))
    return index


def _require_compatible(example: Example, first_example: Example, rig: Rig | None, modalities: Sequence[str]) -> None:
    if rig is not None and not example.rig.matches_cameras(rig):
        raise Acc3DError(
            f"{example.directory} has the cameras of the rig {example.rig.name}, which differ from those of the "
            f"model's rig {rig.name}: render data with {_format_render_command(rig)}"
        )
    if rig is None and not example.rig.matches_cameras(first_example.rig):
        raise Acc3DError(f"{describe_mixed_rigs(first_example, example)}: use one data directory for each rig")
    if missing_modalities := set(modalities) - set(example.layout.modalities):
        raise Acc3DError(
            f"{example.directory} has no {min(missing_modalities)} images, which the model requires: "
            f"render data with {_format_render_command(rig)}"
        )


def group_by_object(examples: Sequence[Example]) -> ObjectIndex:
    """Group `examples` by object, ordered by a hash of the name, so that adding or removing objects keeps the order."""
    index = examples if isinstance(examples, ExampleIndex) else ExampleIndex.from_examples(examples)
    return index.objects
