"""Binary glTF, with the normals and tangents against which the normal map was baked."""

import json
import struct
from typing import Any

import numpy as np

from acc3d.meshes import Floats
from acc3d.reconstruct.atlas import UnwrappedMesh
from acc3d.reconstruct.bake import Textures
from acc3d.reconstruct.placement import Placement

FLOAT, UNSIGNED_INT = 5126, 5125
ARRAY_BUFFER, ELEMENT_ARRAY_BUFFER = 34962, 34963
LINEAR, LINEAR_MIPMAP_LINEAR, CLAMP_TO_EDGE = 9729, 9987, 33071
ROUGHNESS = 0.8
LOD_EXTENSION = "MSFT_lod"
MATERIAL = {
    "name": "surface",
    "pbrMetallicRoughness": {"baseColorTexture": {"index": 0}, "metallicFactor": 0, "roughnessFactor": ROUGHNESS},
    "normalTexture": {"index": 1},
}


def encode_glb(textures: Textures, placement: Placement) -> bytes:
    """Return one GLB with a node for each level of detail. Only the first level is in the default scene."""
    accessors: list[dict[str, Any]] = []
    blocks: list[tuple[bytes, int | None]] = []
    meshes, levels = [], textures.atlas.levels
    names = [f"object_LOD{index}" for index in range(len(levels))] if len(levels) > 1 else ["object"]
    for name, level in zip(names, levels, strict=True):
        attributes = _compute_attributes(level, placement)
        accessor_indices = {attribute: len(accessors) + index for index, attribute in enumerate(attributes)}
        primitive = {"attributes": accessor_indices, "indices": len(accessors) + len(attributes), "material": 0}
        meshes.append({"name": name, "primitives": [primitive]})
        accessors += map(_describe_attribute, attributes.values())
        accessors.append({"componentType": UNSIGNED_INT, "count": level.faces.size, "type": "SCALAR"})
        blocks += [(values.tobytes(), ARRAY_BUFFER) for values in attributes.values()]
        blocks.append((level.faces.astype("<u4").tobytes(), ELEMENT_ARRAY_BUFFER))
    buffer, buffer_views = _pack_buffer(blocks + [(content, None) for content in textures.png_files])
    nodes: list[dict[str, Any]] = [{"mesh": index, "name": name} for index, name in enumerate(names)]
    sampler = {"magFilter": LINEAR, "minFilter": LINEAR_MIPMAP_LINEAR, "wrapS": CLAMP_TO_EDGE, "wrapT": CLAMP_TO_EDGE}
    document: dict[str, Any] = {
        "asset": {"version": "2.0", "generator": "acc3d"},
        "scene": 0,
        "scenes": [{"nodes": [index], "name": name} for index, name in enumerate(names)],
        "nodes": nodes,
        "meshes": meshes,
        "materials": [MATERIAL],
        "textures": [{"source": i, "sampler": 0} for i in range(2)],
        "samplers": [sampler],
        "images": [{"bufferView": len(accessors) + i, "mimeType": "image/png"} for i in range(2)],
        "accessors": [accessor | {"bufferView": i} for i, accessor in enumerate(accessors)],
        "bufferViews": buffer_views,
        "buffers": [{"byteLength": len(buffer)}],
    }
    if len(levels) > 1:
        document["extensionsUsed"] = [LOD_EXTENSION]
        nodes[0]["extensions"] = {LOD_EXTENSION: {"ids": list(range(1, len(levels)))}}
    text = json.dumps(document, separators=(",", ":")).encode()
    body = _encode_chunk(b"JSON", text + b" " * (-len(text) % 4)) + _encode_chunk(b"BIN\0", buffer)
    return b"glTF" + struct.pack("<II", 2, 12 + len(body)) + body


def _compute_attributes(level: UnwrappedMesh, placement: Placement) -> dict[str, Floats]:
    attributes = {
        "POSITION": placement.transform_points(level.positions),
        "NORMAL": level.normals,
        "TANGENT": np.column_stack([level.tangents, np.ones(len(level.uv))]),
        "TEXCOORD_0": level.uv * [1, -1] + [0, 1],  # glTF's v starts at the top
    }
    return {name: values.astype("<f4") for name, values in attributes.items()}


def _describe_attribute(values: Floats) -> dict[str, Any]:
    bounds = {"min": values.min(axis=0).tolist(), "max": values.max(axis=0).tolist()}
    return {"componentType": FLOAT, "count": len(values), "type": f"VEC{values.shape[1]}", **bounds}


def _pack_buffer(blocks: list[tuple[bytes, int | None]]) -> tuple[bytes, list[dict[str, Any]]]:
    buffer, buffer_views = b"", []
    for data, target in blocks:
        buffer_view = {"buffer": 0, "byteOffset": len(buffer), "byteLength": len(data)}
        buffer_views.append(buffer_view | {"target": target} if target else buffer_view)
        buffer += data + bytes(-len(data) % 4)
    return buffer, buffer_views


def _encode_chunk(chunk_type: bytes, data: bytes) -> bytes:
    return struct.pack("<I", len(data)) + chunk_type + data
