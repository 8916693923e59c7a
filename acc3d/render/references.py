"""The files that a mesh file references (buffers, material libraries, textures), and a hash that covers them."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import NamedTuple
from urllib.parse import unquote

from acc3d.files import hash_file
from acc3d.render.gltf_container import GLTF_SUFFIXES, read_gltf_document

DIGEST_LENGTH = 16  # hexadecimal digits of a SHA-256
TEXTURE_DIRECTORIES = (".", "textures", "../textures", "../materials/textures")  # the last is GSO's
FLAT_GSO_MESH, FLAT_GSO_TEXTURE = "model.obj", "texture.png"  # that repack's OBJ names an MTL which is absent
OBJ_LIBRARY = re.compile(rb"mtllib([^\r\n]*)")
MTL_TEXTURE = re.compile(rb"(?:^|\r)\s*(?:map_\w+|bump|norm|disp)[ \t]+([^\r\n]*)", re.IGNORECASE | re.MULTILINE)
PLY_TEXTURE = re.compile(rb"texturefile([^\r\n]*)", re.IGNORECASE)
MAX_PLY_HEADER_BYTES = 1 << 16


class MeshDigests(NamedTuple):
    """Both are None if the mesh file is unreadable, which loading it reports."""

    mesh: str | None  # of the mesh file alone; it identifies the object
    sources: str | None  # of it and every file that it references; equal to `mesh` if there are none


def hash_mesh(path: Path) -> MeshDigests:
    """Hash the mesh file, alone and with its references. Neither digest depends on the directory or on timestamps."""
    try:
        mesh_digest = hash_file(path)
        reference_digests = [hash_file(file) for file in find_referenced_files(path)]
    except OSError:
        return MeshDigests(None, None)
    combined_digest = hashlib.sha256("".join([mesh_digest, *reference_digests]).encode()).hexdigest()
    sources_digest = combined_digest if reference_digests else mesh_digest
    return MeshDigests(mesh_digest[:DIGEST_LENGTH], sources_digest[:DIGEST_LENGTH])


def hash_mesh_with_references(path: Path) -> str | None:
    """Return a digest that changes with the mesh file, its `.mtl` and `.bin` files, and its textures."""
    return hash_mesh(path).sources


def find_referenced_files(mesh_path: Path) -> list[Path]:
    """Return the existing files that the mesh references, directly or through a material library."""
    paths = (resolve_reference(mesh_path, name) for name in _list_references(mesh_path))
    return list(dict.fromkeys(path for path in paths if path))


def resolve_reference(mesh_path: Path, name: str) -> Path | None:
    """Find the file `name` under the mesh's directory or, by its last component, in `TEXTURE_DIRECTORIES`."""
    spellings = [PureWindowsPath(text.strip()) for text in (name, unquote(name))]  # parses both path separators
    relative_paths = [path.as_posix().lstrip("/") for path in spellings if ".." not in path.parts and not path.drive]
    relative_paths += [f"{directory}/{path.name}" for directory in TEXTURE_DIRECTORIES for path in spellings]
    for relative_path in relative_paths:
        with suppress(OSError):  # a name that is too long
            if (path := mesh_path.parent / relative_path).is_file():
                return path
    return resolve_reference(mesh_path.resolve(), name) if mesh_path.is_symlink() and mesh_path.exists() else None


def _list_references(mesh_path: Path) -> Iterator[str]:
    suffix = mesh_path.suffix.lower()
    with mesh_path.open("rb") as file:
        if suffix in GLTF_SUFFIXES:
            with suppress(ValueError, TypeError, AttributeError):  # a malformed document, which loading reports
                document = read_gltf_document(file)
                uris = [item.get("uri") for key in ("buffers", "images") for item in document.get(key, [])]
                yield from (uri for uri in uris if uri and not uri.startswith("data:"))
        elif suffix == ".ply":
            yield from _find_names(PLY_TEXTURE, file.read(MAX_PLY_HEADER_BYTES).partition(b"end_header")[0])
        elif suffix == ".obj":
            for library_name in _find_names(OBJ_LIBRARY, file.read()):
                yield library_name
                if library_path := resolve_reference(mesh_path, library_name):
                    yield from _find_names(MTL_TEXTURE, library_path.read_bytes())
            if mesh_path.name == FLAT_GSO_MESH:
                yield FLAT_GSO_TEXTURE


def _find_names(pattern: re.Pattern[bytes], content: bytes) -> list[str]:
    return [name.decode(errors="replace") for name in pattern.findall(content)]
