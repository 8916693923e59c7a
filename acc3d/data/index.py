"""Disk-backed sequences of examples, whose memory use is independent of the dataset size.

The storage is a temporary SQLite database: it sorts on disk, caches 2 MB, and is deleted with its last reference.
"""

import os
import sqlite3
import weakref
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import count
from pathlib import Path
from typing import Any, Self, overload

from acc3d.data.example import Example
from acc3d.data.layouts import Layout


class _TemporaryDatabase:
    def __init__(self) -> None:
        self.connection = sqlite3.connect("", check_same_thread=False, isolation_level=None)
        self.layouts: list[Layout] = []  # the distinct layouts, which rows reference by index
        self.table_counter = count()
        weakref.finalize(self, self.connection.close)

    def create_table(self, query: str, *parameters: object) -> tuple[str, range]:
        """Store the result of `query` in a new table. Return the table's name and row IDs."""
        table = f"t{next(self.table_counter)}"
        self.connection.execute(f"CREATE TABLE {table} AS {query}", parameters)
        (row_count,) = self.fetch_row(f"SELECT count(*) FROM {table}")
        return table, range(1, row_count + 1)

    def fetch_row(self, query: str, *parameters: object) -> Any:
        return self.connection.execute(query, parameters).fetchone()


class ExampleIndex(Sequence[Example]):
    """A read-only sequence of examples. Slicing does not copy."""

    def __init__(self, database: _TemporaryDatabase, table: str, row_ids: range) -> None:
        self.database, self.table, self.row_ids = database, table, row_ids  # each row of `table` holds an example ID

    @classmethod
    def from_examples(cls, examples: Iterable[Example], sort: bool = False) -> Self:
        """Build an index. With `sort`, order the examples by directory depth, then by path."""
        database = _TemporaryDatabase()
        connection = database.connection
        connection.executescript(
            "CREATE TABLE examples "
            "(name, directory, layout, file, is_aligned, elevation, inverse_focal, depth, name_hash); BEGIN"
        )
        rows = (_encode_row(example, database.layouts) for example in examples)
        connection.executemany("INSERT INTO examples VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
        connection.commit()
        order = "depth, directory, rowid" if sort else "rowid"
        return cls(database, *database.create_table(f"SELECT rowid AS id FROM examples ORDER BY {order}"))

    def __len__(self) -> int:
        return len(self.row_ids)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> "ExampleIndex": ...
    def __getitem__(self, index: int | slice) -> "Example | ExampleIndex":
        if isinstance(index, slice):
            return ExampleIndex(self.database, self.table, self.row_ids[index])
        query = f"SELECT examples.* FROM {self.table} t JOIN examples ON examples.rowid = id WHERE t.rowid = ?"
        row = self.database.fetch_row(query, self.row_ids[index])
        name, encoded_directory, layout_index, input_file, is_aligned, elevation, inverse_focal, *_ = row
        directory = Path(*os.fsdecode(encoded_directory).split("\0"))
        pose = None if elevation is None else (elevation, inverse_focal)
        layout = self.database.layouts[layout_index]
        return Example(os.fsdecode(name), directory, layout, input_file, pose, bool(is_aligned))

    @cached_property
    def objects(self) -> "ObjectIndex":
        """The examples by object, ordered by a hash of the name, so that adding or removing objects keeps the order."""
        if self.row_ids.step != 1:
            return ExampleIndex.from_examples(self).objects
        table, row_ids = self.database.create_table(
            f"SELECT id, examples.name FROM {self.table} t JOIN examples ON examples.rowid = id "
            "WHERE t.rowid >= ? AND t.rowid < ? ORDER BY name_hash, examples.name, t.rowid",
            self.row_ids.start,
            self.row_ids.stop,
        )
        query = f"SELECT name, min(rowid) - 1 AS start, max(rowid) AS stop FROM {table} GROUP BY name ORDER BY start"
        return ObjectIndex(ExampleIndex(self.database, table, row_ids), *self.database.create_table(query))


class ObjectIndex(Sequence[ExampleIndex]):
    """A read-only sequence with one `ExampleIndex` per object."""

    def __init__(self, grouped_examples: ExampleIndex, table: str, row_ids: range) -> None:
        self.grouped_examples = grouped_examples
        self.table, self.row_ids = table, row_ids  # each row of `table` holds an index range of `grouped_examples`

    def __len__(self) -> int:
        return len(self.row_ids)

    @overload
    def __getitem__(self, index: int) -> ExampleIndex: ...
    @overload
    def __getitem__(self, index: slice) -> "ObjectIndex": ...
    def __getitem__(self, index: int | slice) -> "ExampleIndex | ObjectIndex":
        if isinstance(index, slice):
            return ObjectIndex(self.grouped_examples, self.table, self.row_ids[index])
        return self.grouped_examples[slice(*self._fetch_range(self.row_ids[index]))]

    @property
    def examples(self) -> ExampleIndex:
        """The examples of all these objects, concatenated in object order."""
        if self.row_ids.step != 1 or not self.row_ids:
            return ExampleIndex.from_examples(example for examples in self for example in examples)
        start, stop = self._fetch_range(self.row_ids[0])[0], self._fetch_range(self.row_ids[-1])[1]
        return self.grouped_examples[start:stop]

    def iterate_names(self) -> Iterator[str]:
        query = f"SELECT name FROM {self.table} WHERE rowid = ?"
        for row_id in self.row_ids:
            yield os.fsdecode(self.grouped_examples.database.fetch_row(query, row_id)[0])

    def _fetch_range(self, row_id: int) -> tuple[int, int]:
        return self.grouped_examples.database.fetch_row(f"SELECT start, stop FROM {self.table} WHERE rowid = ?", row_id)


def _encode_row(example: Example, layouts: list[Layout]) -> tuple[object, ...]:
    """Return the row of `example`, and append its layout to `layouts` if it is new."""
    if example.layout not in layouts:
        layouts.append(example.layout)
    name, directory, depth, name_hash = _encode_view_set(example.name, example.directory)
    elevation, inverse_focal = example.listed_pose or (None, None)
    layout_index, is_aligned = layouts.index(example.layout), int(example.is_aligned)  # SQLite adapts a bool slowly
    return name, directory, layout_index, example.input_file, is_aligned, elevation, inverse_focal, depth, name_hash


@lru_cache(maxsize=1)  # consecutive examples share a view set
def _encode_view_set(name: str, directory: Path) -> tuple[bytes, bytes, int, int]:
    """Names are bytes, as they need not be UTF-8. NUL-joined paths sort by component."""
    parts = directory.parts
    return os.fsencode(name), os.fsencode("\0".join(parts)), len(parts), zlib.crc32(name.encode(errors="replace"))
