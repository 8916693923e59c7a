"""The parser for all lists of object names: `--list`, `check --test` and a dataset's JSON list."""

import csv
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path, PurePath, PureWindowsPath

from acc3d.errors import Acc3DError
from acc3d.render.formats import SUFFIXES, UNSUPPORTED_SUFFIXES

GENERIC_FILE_NAMES = ("model.obj", "3d-asset.glb")  # GSO and DTC use one file name for every object
COLUMN_HEADERS = ("name", "names", "id", "ids", "uid", "object", "objects", "file", "filename", "path", "mesh", "model")
COMMENT = re.compile(r"(^|\s)#.*")
LIST_MARKER = re.compile(r"^([-*•]|\d+[.)])\s+")
FIELD_SEPARATOR = re.compile(r"[,;\t]")
IGNORED_LINE = re.compile(r"#.*|//(?![^ /]+/).*|```\w*|sep=.?|")  # comments, code fences, Excel's hint, blank lines
TRAILING_COMMA = re.compile(r",\s*\]$")
QUOTES = "\"'“”‘’`"
ZERO_WIDTH_CHARACTERS = re.compile("[\ufeff\u200b]")  # concatenated files have a byte-order mark in the middle


def read_names(path: str | Path) -> list[str]:
    """Return the entries of a JSON array, or the lines of a text file that are neither blank nor comments.

    `match_names` interprets an entry, because only the known names tell whether a `#` or a comma is part of one.
    """
    path = Path(path)
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))  # UTF-8, UTF-16 or UTF-32
    except FileNotFoundError:
        raise Acc3DError(f"{path} does not exist") from None
    except IsADirectoryError:
        raise Acc3DError(f"{path} is a directory, not a list of names") from None
    except UnicodeDecodeError:
        raise Acc3DError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    lines = [line.strip(" ") for line in ZERO_WIDTH_CHARACTERS.sub("", text).splitlines()]
    lines = ["" if IGNORED_LINE.fullmatch(line.strip()) else line for line in lines]  # keeps JSON's line numbers
    text = "\n".join(lines)
    if path.suffix.lower() == ".json" or re.match(r'\s*(\[\s*("|\d+\s*,)|\{\s*")', text):
        return _parse_json_array(path, TRAILING_COMMA.sub("]", text.rstrip()))
    return [line for line in lines if line]


def match_names(entries: Iterable[str], known_names: Iterable[str]) -> tuple[list[str], list[str]]:
    """Return the known names that `entries` denote, in order and once each, and the entries that denote none.

    An exact match takes precedence. Otherwise case, quotes, a list marker and a trailing comment are ignored, a path
    denotes its object, and an entry may hold several names between commas, semicolons or tabs. Of a table
    with a header, only the column of names is read.
    """
    names_by_key = defaultdict(list)
    for name in known_names:
        names_by_key[_normalize_name(name)].append(name)

    def find_names(text: str) -> list[str]:
        for spelling in list_spellings(text):
            if names := names_by_key.get(_normalize_name(spelling)):
                return [spelling] if spelling in names else names
        return []

    matched_names, unknown_entries = [], []
    entries = _extract_name_column(list(entries), find_names)
    for entry in entries:
        uncommented = COMMENT.sub("", entry)
        if names := find_names(entry) or find_names(uncommented):
            matched_names += names
            continue
        fields = FIELD_SEPARATOR.split(LIST_MARKER.sub("", uncommented).strip("[]"))
        if len(entries) == len(fields) == 1 and any(map(find_names, fields[0].split())):
            fields = fields[0].split()  # as `echo *` writes
        for field in fields:
            names, text = find_names(field), field.strip().strip(QUOTES)
            matched_names += names
            if text and not names:
                unknown_entries.append(text)
    return list(dict.fromkeys(matched_names)), unknown_entries


def list_spellings(entry: str) -> list[str]:
    """Return the names that `entry`, a name or a path, may denote, with the most specific first."""
    path = PureWindowsPath(entry.strip().strip(QUOTES).strip())  # parses both path separators
    spellings = [entry, path.name]
    if path.suffix.lower() in (*SUFFIXES, *UNSUPPORTED_SUFFIXES):
        spellings += [get_qualified_name(PureWindowsPath(*path.parts[start:])) for start in range(len(path.parts))]
        spellings.append(get_object_name(path))
    return spellings


def get_object_name(mesh_path: PurePath) -> str:
    """Return the file's stem or, for a generic file name, its directory's name."""
    if mesh_path.name not in GENERIC_FILE_NAMES:
        return mesh_path.stem.strip(".") or "mesh"
    directory = mesh_path.parent
    return (directory.parent if directory.name == "meshes" else directory).name or mesh_path.stem


def get_qualified_name(relative_path: PurePath) -> str:
    """Return the name of a mesh whose `get_object_name` is not unique: `sub/a.obj` gives `sub_a_obj`."""
    return "_".join([*relative_path.parent.parts, relative_path.stem, relative_path.suffix[1:]])


def _extract_name_column(entries: list[str], find_names: Callable[[str], list[str]]) -> list[str]:
    """If the first entry is a header, return the cells of the column with the most known names; else `entries`."""
    if len(entries) < 2:
        return entries
    reader = csv.reader(entries, delimiter=max(",;\t", key=entries[0].count), skipinitialspace=True)
    header = next(reader)
    is_name_column = [title.strip().casefold() in COLUMN_HEADERS for title in header]
    if not any(is_name_column) or any(map(find_names, header)):
        return entries
    if len(header) == 1:
        return entries[1:]
    rows = list(reader)
    columns = [[row[index] for row in rows if index < len(row)] for index in range(len(header))]
    match_counts = [sum(bool(find_names(cell)) for cell in column) for column in columns]
    return columns[max(range(len(header)), key=lambda index: (match_counts[index], is_name_column[index]))]


def _normalize_name(name: str) -> str:
    """macOS stores accents decomposed, and word processors insert no-break spaces."""
    return unicodedata.normalize("NFKC", name).casefold()


def _parse_json_array(path: Path, text: str) -> list[str]:
    try:
        entries = json.loads(text)
    except ValueError as error:
        raise Acc3DError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(entries, list) or not all(type(entry) in (str, int) for entry in entries):
        raise Acc3DError(f'{path} must be a list of object ids or directories, such as ["a1", "b2"]')
    return [name for entry in entries if (name := str(entry).strip())]
