"""Dataset validation: `acc3d check`, and the sampled validation before training."""

import heapq
import logging
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

from tqdm import tqdm

from acc3d.data.discovery import (
    DataDirectory,
    DatasetScanner,
    describe_empty_dataset,
    describe_mixed_rigs,
    get_object_directory,
    group_by_object,
)
from acc3d.data.example import Example
from acc3d.data.layouts import Layout
from acc3d.data_validation.diagnostics import Diagnostic, ValidationReport, format_diagnostics
from acc3d.data_validation.duplicates import Signature, find_duplicates
from acc3d.data_validation.inspection import InspectionResult, inspect_view_set
from acc3d.errors import Acc3DError
from acc3d.render.formats import SUFFIXES, UNSUPPORTED_SUFFIXES
from acc3d.render.name_lists import match_names, read_names
from acc3d.render.sources import find_meshes
from acc3d.render.workers import get_cpu_count
from acc3d.rigs.era3d import has_era3d_cameras

logger = logging.getLogger(__name__)

PREFLIGHT_SAMPLE_SIZE = 32  # view sets that are read before training
MIN_OBJECT_COUNT = 5  # with fewer objects, training holds none out
LATENT_SUFFIXES = (".pt", ".pth", ".npz", ".npy", ".safetensors")
FORMAT_QUALIFIER = re.compile(f"_({'|'.join(suffix[1:] for suffix in SUFFIXES)})$", re.IGNORECASE)
LEAKAGE_KIND = "test object in training set"


def check_dataset(
    data: str | Path, *, test: Iterable[str | Path] | str | Path = (), batch: int = 1, sample: int | None = None
) -> ValidationReport:
    """Validate the dataset at `data` without modifying it, and return the diagnostics.

    Each of `test` is a dataset directory, a mesh directory or a name list that must have no object in common with
    `data`. `batch` is the number of objects per update. With `sample`, all files are listed, but only that many view
    sets are read.
    """
    for name, value in (("batch", batch), ("sample", sample)):
        if value is not None and value < 1:
            raise Acc3DError(f"{name} must be at least 1, not {value}")
    scanner, report = DatasetScanner(Path(data)), ValidationReport()
    object_directories: dict[str, Path] = {}
    examples_by_layout: dict[Layout, Example] = {}  # one for each combination of rig and modalities
    test_sources = [test] if isinstance(test, str | Path) else test
    test_objects = {source: _load_test_objects(Path(source)) for source in test_sources}

    def iterate_complete_view_sets() -> Iterator[list[Example]]:
        for directory in scanner:
            examples, diagnostics = _validate_file_names(directory, scanner.list_path)
            report.diagnostics += diagnostics
            if directory.layout:
                report.view_set_count += 1
                report.layout_counts[directory.layout.title] += 1
                object_directories[directory.object_name] = get_object_directory(directory.path)
            if examples:
                examples_by_layout.setdefault(examples[0].layout, examples[0])
                yield examples

    validator = _DatasetValidator(_sample_view_sets(iterate_complete_view_sets(), sample), report)
    report.object_count = len(object_directories)
    if not object_directories:
        report.diagnostics.append(Diagnostic("no data", describe_empty_dataset(scanner.root)))
    if message := scanner.describe_unmatched_entries():
        report.diagnostics.append(Diagnostic("listed but absent", message))
    report.diagnostics += _compare_layouts(list(examples_by_layout.values()))
    report.diagnostics += _check_object_count(scanner.root, len(object_directories), batch)
    for source, (test_names, test_view_sets) in test_objects.items():
        leaked_paths = {object_directories[name] for name in _find_listed_objects(test_names, object_directories)}
        report.diagnostics += [Diagnostic(LEAKAGE_KIND, f"{path} is also in {source}") for path in leaked_paths]
        test_validator = _DatasetValidator(_sample_view_sets(test_view_sets, sample), ValidationReport())
        report.diagnostics += validator.find_leakage(test_validator, leaked_paths)
    report.diagnostics.sort()
    return report


def check_before_training(
    training: Sequence[Example],
    validation: Sequence[Example] | None = None,
    *,
    image_size: int = 0,
    batch_size: int = 1,
    read_images: bool = True,
) -> None:
    """Validate a sample of `training` and `validation`. Raise on errors, and log warnings.

    `image_size` is the model's, in pixels. Without `read_images`, only the object names are compared.
    """
    objects, report = group_by_object(training), ValidationReport()
    if validation:
        validation_names = set(group_by_object(validation).iterate_names())
        if leaked_name := min(filter(validation_names.__contains__, objects.iterate_names()), default=None):
            raise Acc3DError(f"{leaked_name} is in both data.root and data.validation")
    if not read_images:
        return
    validator = _DatasetValidator(_select_preflight_view_sets(training), report, quiet=True)
    if validation:
        held_out_validator = _DatasetValidator(_select_preflight_view_sets(validation), report, quiet=True)
        report.diagnostics += validator.find_leakage(held_out_validator)
    root = get_object_directory(training[0].directory).parent
    report.diagnostics += _check_object_count(root, len(objects), batch_size, 1 if validation else MIN_OBJECT_COUNT)
    report.diagnostics += [
        Diagnostic("small images", f"{directory} is {side_length} px, and the model {image_size} px")
        for side_length, (_, directory) in validator.image_sizes.items()
        if side_length < image_size
    ]
    if report.warnings:
        logger.warning(format_diagnostics(report.warnings, 1))
    if report.errors:
        header = f"the data has errors in a sample of {report.inspected_count} sets; `acc3d check DATA` lists them all"
        raise Acc3DError(f"{header}\n{format_diagnostics(report.errors, 1)}")


class _DatasetValidator:
    """Reads `view_sets`, and adds the diagnostics within each set and across sets to `report`."""

    def __init__(self, view_sets: Iterable[Sequence[Example]], report: ValidationReport, quiet: bool = False) -> None:
        self.image_sizes: dict[int, tuple[int, Path]] = {}  # image size -> view set count, and one such view set
        self.directories: list[Path] = []
        self.signatures: list[Signature] = []
        backgrounds: dict[str, dict[str, Path]] = {}  # by layout, since each has its own convention
        for result in tqdm(_inspect_view_sets(view_sets), desc="check", unit="set", leave=False, disable=quiet or None):
            directory = result.example.directory
            report.inspected_count += 1
            report.diagnostics += result.diagnostics
            backgrounds.setdefault(result.example.layout.title, {}).update(result.backgrounds)
            if result.image_size:
                previous_count = self.image_sizes.get(result.image_size, (0,))[0]
                self.image_sizes[result.image_size] = previous_count + 1, directory
            if result.signature is not None:
                self.directories.append(directory)
                self.signatures.append(result.signature)
        if len(self.image_sizes) > 1:
            descriptions = [
                f"{view_set_count} at {image_size} px, such as {path}"
                for image_size, (view_set_count, path) in sorted(self.image_sizes.items())
            ]
            report.diagnostics.append(Diagnostic("mixed sizes across sets", "; ".join(descriptions)))
        for colors in backgrounds.values():
            if len(colors) > 1:
                descriptions = [f"{color} in {path}" for color, path in sorted(colors.items())]
                report.diagnostics.append(Diagnostic("mixed backgrounds", "; ".join(descriptions)))
        pairs = sorted(self._find_duplicate_objects(self), reverse=True)
        originals = {duplicate: original for original, duplicate in pairs if original < duplicate}
        for duplicate, original in originals.items():
            report.diagnostics.append(Diagnostic("duplicate", f"{duplicate} is a near-duplicate of {original}"))

    def _find_duplicate_objects(self, other: "_DatasetValidator") -> set[tuple[Path, Path]]:
        """Return the pairs of object directories, from `self` and `other`, that have a near-duplicate view set."""
        return {
            (get_object_directory(self.directories[index]), get_object_directory(other.directories[other_index]))
            for index, other_index in find_duplicates(self.signatures, other.signatures)
        }

    def find_leakage(self, test: "_DatasetValidator", reported_paths: Iterable[Path] = ()) -> list[Diagnostic]:
        """Return a diagnostic for each object that has a near-duplicate in `test` and is not in `reported_paths`."""
        test_paths = dict(sorted(self._find_duplicate_objects(test)))
        return [
            Diagnostic(LEAKAGE_KIND, f"{path} is a near-duplicate of {test_paths[path]}")
            for path in test_paths.keys() - reported_paths
        ]


def _inspect_view_sets(view_sets: Iterable[Sequence[Example]]) -> Iterator[InspectionResult]:
    """Inspect `view_sets` in a thread pool, in bounded chunks. Image decoding and NumPy release the GIL."""
    iterator, thread_count = iter(view_sets), min(get_cpu_count(), 8)
    with ThreadPoolExecutor(thread_count) as executor:
        while chunk := list(islice(iterator, 8 * thread_count)):
            yield from executor.map(inspect_view_set, chunk)


def _sample_view_sets(view_sets: Iterable[list[Example]], sample_size: int | None) -> Iterable[list[Example]]:
    def hash_view_set(examples: list[Example]) -> int:
        return zlib.crc32(f"{examples[0].name}/{examples[0].directory.name}".encode(errors="replace"))

    return view_sets if sample_size is None else heapq.nsmallest(sample_size, view_sets, key=hash_view_set)


def _select_preflight_view_sets(examples: Sequence[Example]) -> Iterator[list[Example]]:
    """Yield one view set for each of the first `PREFLIGHT_SAMPLE_SIZE` objects."""
    for index, object_examples in enumerate(group_by_object(examples)[:PREFLIGHT_SAMPLE_SIZE]):
        directory = object_examples[index % len(object_examples)].directory
        yield [example for example in object_examples if example.directory == directory]


def _validate_file_names(directory: DataDirectory, list_path: Path) -> tuple[list[Example], list[Diagnostic]]:
    """Return the examples of `directory`, or [] if a file is missing, and the diagnostics of its file listing."""
    try:
        examples = list(dict.fromkeys(directory.list_examples() + directory.list_examples(aligned=True)))
    except (Acc3DError, OSError) as error:
        return [], [Diagnostic("corrupt file", str(error))]
    layout = examples[0].layout if examples else None
    missing_files = directory.find_missing_files(examples)
    diagnostics = [Diagnostic("missing file", f"{directory.path} has no {name}") for name in missing_files]
    input_files = {example.input_file for example in examples}
    is_complete = bool(examples) and not missing_files
    for name in directory.files - input_files:
        path = directory.path / name
        if path == list_path or (layout and layout.recognizes_file(name)):
            continue
        if path.suffix in LATENT_SUFFIXES and is_complete and _is_stale(path, examples[0].view_files):
            diagnostics.append(Diagnostic("stale latent cache", f"{path} is older than the views"))
        else:
            diagnostics.append(Diagnostic("stray file", f"{path} belongs to no view set"))
    return [] if missing_files else examples, diagnostics


def _compare_layouts(examples: list[Example]) -> Iterator[Diagnostic]:
    """Yield the differences in cameras and modalities between `examples`, one for each layout of a dataset."""
    for example in examples[1:]:
        if not example.rig.matches_cameras(examples[0].rig):
            yield Diagnostic("mixed rigs", describe_mixed_rigs(examples[0], example))
    if with_normals := next((example for example in examples if example.normal_files), None):
        for example in examples:
            if not example.normal_files:
                # Every published model with Era3D's cameras generates normal maps.
                kind = "missing file" if has_era3d_cameras(example.rig) else "mixed modalities"
                yield Diagnostic(kind, f"{example.directory} has no normal maps, unlike {with_normals.directory}")


def _is_stale(path: Path, source_paths: list[Path]) -> bool:
    return path.exists() and path.stat().st_mtime < max(source.stat().st_mtime for source in source_paths)


def _check_object_count(
    root: Path, object_count: int, batch_size: int, minimum: int = MIN_OBJECT_COUNT
) -> list[Diagnostic]:
    causes = [f"none is held out of fewer than {minimum}"] * (object_count < minimum)
    causes += [f"a batch of {batch_size} repeats objects"] * (object_count < batch_size)
    if not (object_count and causes):
        return []
    noun = "object" if object_count == 1 else "objects"
    return [Diagnostic("few objects", f"{root} has {object_count} {noun}: {', and '.join(causes)}")]


def _find_listed_objects(entries: list[str], object_names: Collection[str]) -> list[str]:
    """Return the `object_names` that `entries` match.

    `chair` also matches `chair_glb` and `chair_obj`, as `acc3d render` names one stem in two formats.
    """
    stems = {name: FORMAT_QUALIFIER.sub("", name).casefold() for name in object_names}
    listed_stems = set(match_names(entries, set(stems.values()))[0])
    listed_names = set(match_names(entries, object_names)[0])
    return [name for name, stem in stems.items() if name in listed_names or stem in listed_stems]


def _load_test_objects(source: Path) -> tuple[list[str], list[list[Example]]]:
    """Return the entries that name the test objects, and their view sets if they have any."""
    view_sets: list[list[Example]] = []
    names: Iterable[str]
    if source.is_dir():
        directories = [directory for directory in DatasetScanner(source) if directory.layout]
        view_sets = [examples for directory in directories if (examples := _validate_file_names(directory, source)[0])]
        names = [directory.object_name for directory in directories] or find_meshes(source)
    elif source.suffix.lower() in (*SUFFIXES, *UNSUPPORTED_SUFFIXES):
        names = find_meshes(source)
    else:
        names = read_names(source)
    if not names:
        raise Acc3DError(f"{source} names no test objects")
    return list(names), view_sets
