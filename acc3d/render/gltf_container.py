"""The JSON document and the binary chunk of a `.gltf` or `.glb` file."""

import json
import struct
from typing import Any, BinaryIO

GLTF_SUFFIXES = (".glb", ".gltf")
GLB_MAGIC = b"glTF"

type JsonObject = dict[str, Any]


def read_gltf_document(file: BinaryIO) -> JsonObject:
    """Parse the JSON, and leave `file` at the binary chunk. Raise `ValueError` unless the file is glTF 2."""
    header = file.read(12)
    if not header.startswith(GLB_MAGIC):
        document = json.loads(header + file.read())
    elif header[4:8] == struct.pack("<I", 2):
        document = json.loads(read_glb_chunk(file).rstrip(b"\0"))  # some exporters pad with NUL
    else:
        raise ValueError("its GLB container is not version 2")
    if not isinstance(document, dict) or not str(document.get("asset", {}).get("version", 2)).startswith("2"):
        raise ValueError("it is not glTF version 2")
    return document


def read_glb_chunk(file: BinaryIO) -> bytes:
    """Return the content of the next chunk, which is empty at the end of `file`."""
    byte_count = int.from_bytes(file.read(8)[:4], "little")
    content = file.read(byte_count)
    if len(content) < byte_count:
        raise ValueError(f"it is truncated: a chunk has {len(content)} of {byte_count} bytes")
    return content
