"""The hashes of the objects that a model was trained on, so that a benchmark can exclude them."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from acc3d.models.checkpoint_loading import read_json, require_version, wrap_load_errors

FORMAT_VERSION = 1
TRAINING_OBJECTS_FILE = "training_objects.json"
DIGEST_LENGTH = 16  # hexadecimal digits of a SHA-256


def hash_object_name(name: str) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:DIGEST_LENGTH]


@dataclass(frozen=True)
class TrainingObjects:
    """An object is identified by the hash of its mesh file or, where the data does not state that, of its name."""

    mesh_digests: frozenset[str] = frozenset()
    name_digests: frozenset[str] = frozenset()

    def __or__(self, other: Self) -> Self:
        return type(self)(self.mesh_digests | other.mesh_digests, self.name_digests | other.name_digests)

    def contains_object(self, name: str, mesh_digest: str | None) -> bool:
        """`mesh_digest` is the SHA-256 of the mesh file in hexadecimal, complete or truncated to `DIGEST_LENGTH`."""
        return (mesh_digest or "")[:DIGEST_LENGTH] in self.mesh_digests or hash_object_name(name) in self.name_digests

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Read the record in a pipeline's, an adapter's or a run's `directory`. It is empty if there is no file."""
        path = directory / TRAINING_OBJECTS_FILE
        if not path.is_file():
            return cls()
        record = read_json(path)
        with wrap_load_errors(path):
            require_version(path, record["version"], FORMAT_VERSION)
            return cls(frozenset(record["meshes"]), frozenset(record["names"]))

    def serialize(self) -> bytes:
        record = {"version": FORMAT_VERSION, "meshes": sorted(self.mesh_digests), "names": sorted(self.name_digests)}
        return (json.dumps(record, indent=1) + "\n").encode()

    def save(self, directory: Path) -> None:
        (directory / TRAINING_OBJECTS_FILE).write_bytes(self.serialize())
