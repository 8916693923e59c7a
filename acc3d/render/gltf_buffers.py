"""glTF's binary data as arrays: buffers, buffer views and accessors, with meshopt and Draco decompression."""

import base64
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from acc3d.errors import Acc3DError
from acc3d.render.gltf_container import JsonObject, read_glb_chunk, read_gltf_document

COMPONENT_DTYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
COMPONENT_COUNTS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4, "MAT4": 16}
MESHOPT_EXTENSIONS = ("EXT_meshopt_compression", "KHR_meshopt_compression")
DRACO_EXTENSION = "KHR_draco_mesh_compression"


def get_extension(item: JsonObject, name: str) -> JsonObject:
    """Return the properties of extension `name` on `item`, which are empty if it is absent."""
    return item.get("extensions", {}).get(name, {})


class GltfBuffers:
    """A glTF document and its data, decoded on demand. `read_reference` returns an external file's content."""

    def __init__(self, path: Path, read_reference: Callable[[str], bytes]) -> None:
        self.path, self.read_reference = path, read_reference
        with path.open("rb") as file:
            self.document = read_gltf_document(file)
            self.binary_chunk = read_glb_chunk(file)
        self.buffers: dict[int, bytes] = {}
        self.buffer_views: dict[int, memoryview] = {}

    def get_item(self, collection: str, index: int) -> JsonObject:
        items = self.document.get(collection, [])
        if not 0 <= index < len(items):
            raise ValueError(f"it references {collection}[{index}], which does not exist")
        return items[index]

    def read_uri(self, uri: str) -> bytes:
        return base64.b64decode(uri.partition(",")[2]) if uri.startswith("data:") else self.read_reference(uri)

    def read_buffer_view(self, index: int) -> memoryview:
        if index not in self.buffer_views:
            view = self.get_item("bufferViews", index)
            compression = next(filter(None, (get_extension(view, name) for name in MESHOPT_EXTENSIONS)), None)
            self.buffer_views[index] = self._decode_meshopt(compression) if compression else self._read_range(view)
        return self.buffer_views[index]

    def read_accessor(self, index: int) -> NDArray[Any]:
        """Return (count, components), with sparse values substituted and normalized integers as floats."""
        accessor = self.get_item("accessors", index)
        shape = accessor["count"], COMPONENT_COUNTS[accessor["type"]]
        dtype = COMPONENT_DTYPES[accessor["componentType"]]
        values = self._read_array(accessor, shape, dtype) if "bufferView" in accessor else np.zeros(shape, dtype)
        if sparse := accessor.get("sparse"):
            index_dtype = COMPONENT_DTYPES[sparse["indices"]["componentType"]]
            rows = self._read_array(sparse["indices"], (sparse["count"], 1), index_dtype)[:, 0]
            values = values.copy()
            values[rows] = self._read_array(sparse["values"], (sparse["count"], shape[1]), dtype)
        return normalize_integers(values) if accessor.get("normalized") else values

    def read_primitive(self, primitive: JsonObject, names: list[str]) -> tuple[dict[str, NDArray[Any]], NDArray[Any]]:
        """Return those of the attributes `names` that the primitive has, and its vertex indices (N,)."""
        accessor_indices = {name: index for name, index in primitive["attributes"].items() if name in names}
        draco = get_extension(primitive, DRACO_EXTENSION)
        is_compressed = draco and "bufferView" not in self.get_item("accessors", accessor_indices["POSITION"])
        attributes = {name: self.read_accessor(index) for name, index in accessor_indices.items()}
        if is_compressed:
            decoded_attributes, indices = self._decode_draco(draco)
            for name in decoded_attributes.keys() & attributes.keys():
                is_normalized = self.get_item("accessors", accessor_indices[name]).get("normalized")
                values = decoded_attributes[name]
                attributes[name] = normalize_integers(values) if is_normalized else values
        elif "indices" in primitive:
            indices = self.read_accessor(primitive["indices"])
        else:
            indices = np.arange(len(attributes["POSITION"]))
        return attributes, indices.ravel().astype(np.intp)

    def _read_range(self, byte_range: JsonObject) -> memoryview:
        index, start, byte_count = byte_range["buffer"], byte_range.get("byteOffset", 0), byte_range["byteLength"]
        uri = self.get_item("buffers", index).get("uri")
        if index not in self.buffers:
            self.buffers[index] = self.read_uri(uri) if uri else self.binary_chunk
        if start + byte_count > len(self.buffers[index]):
            name = uri if uri and not uri.startswith("data:") else f"buffers[{index}]"
            raise ValueError(f"{name} is truncated: it has {len(self.buffers[index])} of {start + byte_count} bytes")
        return memoryview(self.buffers[index])[start : start + byte_count]

    def _read_array(self, location: JsonObject, shape: tuple[int, int], dtype: str) -> NDArray[Any]:
        component_size = np.dtype(dtype).itemsize
        stride = self.get_item("bufferViews", location["bufferView"]).get("byteStride") or shape[1] * component_size
        content = self.read_buffer_view(location["bufferView"])
        return np.ndarray(shape, dtype, content, location.get("byteOffset", 0), (stride, component_size))

    def _decode_meshopt(self, compression: JsonObject) -> memoryview:
        import meshopt

        layout = compression["count"], compression["byteStride"], compression["mode"], compression.get("filter", "NONE")
        try:
            return memoryview(meshopt.decode_gltf_buffer(bytes(self._read_range(compression)), *layout).tobytes())
        except (ValueError, RuntimeError) as error:
            raise ValueError(f"its meshopt data is corrupt: {error}") from None

    def _decode_draco(self, draco: JsonObject) -> tuple[dict[str, NDArray[Any]], NDArray[Any]]:
        if not find_spec("DracoPy"):
            raise Acc3DError(f"{self.path} is Draco-compressed: run `pip install DracoPy`")
        import DracoPy

        mesh = DracoPy.decode(bytes(self.read_buffer_view(draco["bufferView"])))
        arrays = {attribute["unique_id"]: attribute["data"] for attribute in mesh.attributes}
        return {name: arrays[unique_id] for name, unique_id in draco["attributes"].items()}, np.asarray(mesh.faces)


def normalize_integers(values: NDArray[Any]) -> NDArray[Any]:
    """Map unsigned integers to [0, 1], and signed integers to [-1, 1]. Floats are returned unchanged."""
    return values if values.dtype.kind == "f" else np.maximum(values / np.iinfo(values.dtype).max, -1)
