"""The triangles of a glTF 2.0 file's default scene, in world space and in their default pose."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from acc3d.errors import Acc3DError
from acc3d.meshes import Floats, Indices, Surface, transform_points
from acc3d.render.gltf_buffers import (
    DRACO_EXTENSION,
    MESHOPT_EXTENSIONS,
    GltfBuffers,
    get_extension,
    normalize_integers,
)
from acc3d.render.gltf_container import JsonObject
from acc3d.render.gltf_materials import (
    IMAGE_EXTENSIONS,
    SPECULAR_GLOSSINESS_EXTENSION,
    GltfMaterial,
    GltfMaterialReader,
)
from acc3d.render.materials import DEFAULT_COLOR, MaterialResolver

TRIANGLES, TRIANGLE_STRIP, TRIANGLE_FAN = 4, 5, 6
# These affect only lighting, which is not read from the file.
LIGHTING_EXTENSIONS = (
    *(f"KHR_materials_{name}" for name in ("unlit", "emissive_strength", "ior", "specular", "clearcoat", "sheen")),
    *(f"KHR_materials_{name}" for name in ("transmission", "diffuse_transmission", "volume", "dispersion")),
    *("KHR_materials_anisotropy", "KHR_materials_iridescence", "KHR_lights_punctual", "EXT_lights_image_based"),
)
SUPPORTED_EXTENSIONS = (
    *("KHR_mesh_quantization", "KHR_texture_transform", "KHR_node_visibility", "EXT_mesh_gpu_instancing"),
    *("KHR_materials_variants", SPECULAR_GLOSSINESS_EXTENSION, DRACO_EXTENSION),
    *MESHOPT_EXTENSIONS,
    *IMAGE_EXTENSIONS,
    *LIGHTING_EXTENSIONS,
)
SKIN_ATTRIBUTES = (("JOINTS_0", "WEIGHTS_0"), ("JOINTS_1", "WEIGHTS_1"))


def read_gltf_surfaces(path: Path) -> list[Surface]:
    """Return one surface for each instance of each triangle primitive."""
    buffers = GltfBuffers(path, MaterialResolver(path).get)
    if unsupported := [n for n in buffers.document.get("extensionsRequired", []) if n not in SUPPORTED_EXTENSIONS]:
        raise Acc3DError(
            f"{path} requires the unsupported glTF extension {', '.join(unsupported)}: export the mesh without it"
        )
    return list(_SceneReader(buffers).read_surfaces())


def triangulate_indices(indices: Indices, mode: int) -> Indices:
    """Return the faces (F, 3) of a triangle list, strip or fan, with the specification's winding."""
    if mode == TRIANGLES:
        return indices[: len(indices) // 3 * 3].reshape(-1, 3)
    i = np.arange(len(indices) - 2)
    corners = (i, i + 1 + i % 2, i + 2 - i % 2) if mode == TRIANGLE_STRIP else (i + 1, i + 2, np.zeros_like(i))
    return indices[np.stack(corners, axis=1)]


def compose_transforms(translation: Any = (0, 0, 0), rotation: Any = (0, 0, 0, 1), scale: Any = (1, 1, 1)) -> Floats:
    """Return T * R * S as (..., 4, 4). The arguments broadcast, and `rotation` is a quaternion (x, y, z, w)."""
    linear = Rotation.from_quat(np.array(rotation, float)).as_matrix() * np.asarray(scale)[..., None, :]
    matrices = np.zeros((*np.broadcast_shapes(linear.shape[:-2], np.shape(translation)[:-1]), 4, 4))
    matrices[..., :3, :3], matrices[..., :3, 3], matrices[..., 3, 3] = linear, translation, 1
    return matrices


class _SceneReader:
    def __init__(self, buffers: GltfBuffers) -> None:
        self.buffers, self.material_reader = buffers, GltfMaterialReader(buffers)
        nodes = buffers.document.get("nodes", [])
        child_indices = {child for node in nodes for child in node.get("children", [])}
        self.root_indices = [index for index in range(len(nodes)) if index not in child_indices]
        self.world_transforms = dict(self._traverse_nodes(self.root_indices, include_hidden=True))

    def read_surfaces(self) -> Iterator[Surface]:
        root_indices = self.root_indices
        if self.buffers.document.get("scenes"):
            root_indices = self.buffers.get_item("scenes", self.buffers.document.get("scene", 0)).get("nodes", [])
        for index, transform in self._traverse_nodes(root_indices, include_hidden=False):
            node = self.buffers.get_item("nodes", index)
            if "mesh" in node:
                for primitive in self.buffers.get_item("meshes", node["mesh"])["primitives"]:
                    yield from self._read_primitive(primitive, node, transform)

    def _traverse_nodes(self, root_indices: Iterable[int], include_hidden: bool) -> Iterator[tuple[int, Floats]]:
        """Yield each node's index and world transform (4, 4), depth first."""
        stack = [(index, np.eye(4), 0) for index in reversed(list(root_indices))]
        while stack:
            index, parent_transform, depth = stack.pop()
            node = self.buffers.get_item("nodes", index)
            if depth > len(self.buffers.document["nodes"]):
                raise ValueError(f"nodes[{index}] is its own ancestor")
            if include_hidden or get_extension(node, "KHR_node_visibility").get("visible", True):
                transform = parent_transform @ _get_local_transform(node)
                yield index, transform
                stack += [(child, transform, depth + 1) for child in reversed(node.get("children", []))]

    def _read_primitive(self, primitive: JsonObject, node: JsonObject, transform: Floats) -> Iterator[Surface]:
        mode = primitive.get("mode", TRIANGLES)
        if mode not in (TRIANGLES, TRIANGLE_STRIP, TRIANGLE_FAN) or "POSITION" not in primitive["attributes"]:
            return
        material = GltfMaterial(np.ones(3) if "COLOR_0" in primitive["attributes"] else DEFAULT_COLOR)
        if "material" in primitive:
            material = self.material_reader.read_material(primitive["material"])
        if not material.is_visible:
            return
        names = ["POSITION", "COLOR_0", material.uv_attribute, *(name for pair in SKIN_ATTRIBUTES for name in pair)]
        attributes, indices = self.buffers.read_primitive(primitive, names)
        if len({len(values) for values in attributes.values()}) > 1:
            raise ValueError(f"the attributes of meshes[{node['mesh']}] have different counts")
        faces = triangulate_indices(indices, TRIANGLES if get_extension(primitive, DRACO_EXTENSION) else mode)
        self._apply_morph_targets(attributes, primitive, node)

        colors, uv, texture = material.factor, None, None
        if "COLOR_0" in attributes:
            colors = colors * normalize_integers(attributes["COLOR_0"])[:, :3]
        if material.texture is not None and material.uv_attribute in attributes:
            uv, texture = material.transform_uv(attributes[material.uv_attribute]), material.texture
        if "skin" in node and "JOINTS_0" in attributes:  # the joints replace the node's own transform
            instances: Iterable[Floats] = [self._skin_vertices(attributes, node["skin"])]
        else:
            matrices = transform @ self._read_instance_transforms(node)
            instances = (transform_points(attributes["POSITION"], matrix) for matrix in matrices)
        for vertices in instances if len(faces) else ():
            yield Surface(vertices, faces, colors, uv, texture, material.sampler)

    def _apply_morph_targets(
        self, attributes: dict[str, NDArray[Any]], primitive: JsonObject, node: JsonObject
    ) -> None:
        weights = node.get("weights") or self.buffers.get_item("meshes", node["mesh"]).get("weights", [])
        for weight, target in zip(weights, primitive.get("targets", []), strict=False):
            for name in target.keys() & attributes.keys() if weight else ():
                attributes[name] = attributes[name] + float(weight) * self.buffers.read_accessor(target[name])

    def _skin_vertices(self, attributes: dict[str, NDArray[Any]], skin_index: int) -> Floats:
        """Return the world positions (V, 3) under linear blend skinning."""
        skin = self.buffers.get_item("skins", skin_index)
        joint_matrices = np.stack([self.world_transforms[joint] for joint in skin["joints"]])
        if "inverseBindMatrices" in skin:
            columns = self.buffers.read_accessor(skin["inverseBindMatrices"]).reshape(-1, 4, 4)
            joint_matrices = joint_matrices @ columns[: len(joint_matrices)].transpose(0, 2, 1)
        pairs = [pair for pair in SKIN_ATTRIBUTES if pair[0] in attributes]
        joints, weights = (np.hstack([attributes[name] for name in names]) for names in zip(*pairs, strict=True))
        weights = weights.astype(float)
        weights[weights.sum(axis=1) == 0, 0] = 1  # an unweighted vertex follows its first joint
        weights /= weights.sum(axis=1, keepdims=True)
        positions = np.column_stack([attributes["POSITION"], np.ones(len(joints))])
        vertices = np.zeros((len(joints), 3))
        for joint_indices, joint_weights in zip(joints.T.astype(np.intp), weights.T, strict=True):
            matrices = joint_matrices[np.where(joint_weights > 0, joint_indices, 0), :3]
            vertices += np.einsum("v,vij,vj->vi", joint_weights, matrices, positions)
        return vertices

    def _read_instance_transforms(self, node: JsonObject) -> Floats:
        """Return (N, 4, 4) from EXT_mesh_gpu_instancing, or one identity matrix."""
        accessor_indices = get_extension(node, "EXT_mesh_gpu_instancing").get("attributes", {})
        names = accessor_indices.keys() & {"TRANSLATION", "ROTATION", "SCALE"}
        components = {name.lower(): self.buffers.read_accessor(accessor_indices[name]) for name in names}
        return compose_transforms(**components).reshape(-1, 4, 4)


def _get_local_transform(node: JsonObject) -> Floats:
    if "matrix" in node:
        return np.array(node["matrix"], float).reshape(4, 4).T  # column-major
    components = {key: node[key] for key in ("translation", "rotation", "scale") if any(node.get(key, ()))}
    return compose_transforms(**components | {"scale": node.get("scale", (1, 1, 1))})
