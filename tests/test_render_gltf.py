"""glTF files built from arrays, whose correct images follow from the specification."""

import base64
import io
import json

import meshopt
import numpy as np
import pytest
from PIL import Image

from acc3d.cameras import ROTATIONS
from acc3d.errors import Acc3DError
from acc3d.render.loading import load_mesh
from acc3d.render.raycast import Scene
from acc3d.render.rigs import fit_to_level_rig

RED, GREEN, BLUE, WHITE = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255)
QUADRANT_COLORS = np.array([[RED, GREEN], [BLUE, WHITE]], np.uint8)
POSITIONS = np.array([(-1, -1, 0), (1, -1, 0), (1, 1, 0), (-1, 1, 0)], "<f4")
UV = np.array([(0, 1), (1, 1), (1, 0), (0, 0)], "<f4")
INDICES = np.array([0, 1, 2, 0, 2, 3], "<u2")
COMPONENT_TYPES = {"int8": 5120, "uint8": 5121, "int16": 5122, "uint16": 5123, "uint32": 5125, "float32": 5126}
ACCESSOR_TYPES = {1: "SCALAR", 2: "VEC2", 3: "VEC3", 4: "VEC4", 16: "MAT4"}


def encode_data_uri(content):
    return "data:application/octet-stream;base64," + base64.b64encode(content).decode()


class QuadBuilder:
    """A square that faces +Z and shows `QUADRANT_COLORS`. Tests edit its parts before `save_file`."""

    def __init__(self, path):
        self.path = path
        self.node, self.texture_info, self.sampler = {"mesh": 0}, {"index": 0}, {}
        self.material = {"pbrMetallicRoughness": {"baseColorTexture": self.texture_info}}
        self.document = {"asset": {"version": "2.0"}, "buffers": [], "bufferViews": [], "accessors": []}
        self.attributes = {"POSITION": self.add_accessor(POSITIONS), "TEXCOORD_0": self.add_accessor(UV)}
        self.primitive = {"attributes": self.attributes, "indices": self.add_accessor(INDICES), "material": 0}
        stream = io.BytesIO()
        Image.fromarray(QUADRANT_COLORS.repeat(8, 0).repeat(8, 1)).save(stream, "PNG")
        self.document |= {
            "scenes": [{"nodes": [0]}],
            "nodes": [self.node],
            "meshes": [{"primitives": [self.primitive]}],
            "materials": [self.material],
            "textures": [{"source": 0, "sampler": 0}],
            "samplers": [self.sampler],
            "images": [{"uri": encode_data_uri(stream.getvalue())}],
        }

    def append_item(self, collection, item):
        self.document[collection].append(item)
        return len(self.document[collection]) - 1

    def add_buffer(self, content):
        index = self.append_item("buffers", {"uri": encode_data_uri(content), "byteLength": len(content)})
        return {"buffer": index, "byteLength": len(content)}

    def add_buffer_view(self, values):
        return self.append_item("bufferViews", self.add_buffer(values.tobytes()))

    def add_accessor(self, values, **properties):
        accessor = {
            "bufferView": self.add_buffer_view(values),
            "componentType": COMPONENT_TYPES[values.dtype.name],
            "count": len(values),
            "type": ACCESSOR_TYPES[values[0].size],
        }
        return self.append_item("accessors", accessor | properties)

    def save_file(self):
        self.path.write_text(json.dumps(self.document))
        return self.path

    def load_vertices(self):
        return load_mesh(self.save_file()).vertices

    def render_quadrant_colors(self):
        """Return the colors at the centers of the top left, top right, bottom left and bottom right quadrants."""
        scene = fit_to_level_rig(Scene.from_mesh(load_mesh(self.save_file())))
        centers = np.array([(-1, 1, 9), (1, 1, 9), (-1, -1, 9), (1, -1, 9)]) * 2**0.5 / 8
        return [tuple(color) for color in np.rint(scene.cast_rays(centers, np.array([0, 0, -1.0])).colors * 255)]


@pytest.fixture
def quad(tmp_path):
    return QuadBuilder(tmp_path / "quad.gltf")


@pytest.mark.parametrize("in_extension", [False, True])
def test_tex_coord_selects_uv_set(quad, in_extension):
    assert quad.render_quadrant_colors() == [RED, GREEN, BLUE, WHITE]
    quad.attributes["TEXCOORD_1"] = quad.add_accessor(1 - UV)
    quad.texture_info |= {"extensions": {"KHR_texture_transform": {"texCoord": 1}}} if in_extension else {"texCoord": 1}
    assert quad.render_quadrant_colors() == [WHITE, BLUE, GREEN, RED]


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        ({"offset": [0.5, 0]}, [GREEN, RED, WHITE, BLUE]),
        ({"offset": [0, 0.5], "scale": [1, 0.5]}, [BLUE, WHITE, BLUE, WHITE]),
        ({"offset": [0, 1], "rotation": np.pi / 2}, [BLUE, RED, WHITE, GREEN]),  # (u, v) becomes (v, 1 - u)
        ({"offset": [0, 1], "rotation": np.pi / 2, "scale": [0.5, 1]}, [BLUE, BLUE, WHITE, WHITE]),
    ],
)
def test_texture_transform_scales_rotates_then_offsets(quad, transform, expected):
    quad.texture_info["extensions"] = {"KHR_texture_transform": transform}
    assert quad.render_quadrant_colors() == expected


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        ({"wrapS": 33071}, [GREEN, GREEN, WHITE, WHITE]),
        ({"wrapT": 33071}, [BLUE, WHITE, BLUE, WHITE]),
        ({"wrapS": 33648}, [GREEN, RED, WHITE, BLUE]),
        ({"wrapS": 33648, "wrapT": 33648}, [WHITE, BLUE, GREEN, RED]),
    ],
)
def test_wrap_modes_apply_per_axis(quad, sampler, expected):
    quad.attributes["TEXCOORD_0"] = quad.add_accessor(UV + 1)
    assert quad.render_quadrant_colors() == [RED, GREEN, BLUE, WHITE]
    quad.sampler |= sampler
    assert quad.render_quadrant_colors() == expected


def test_nearest_filter_does_not_blend_texels(quad):
    quad.attributes["TEXCOORD_0"] = quad.add_accessor(0.49 + 0.02 * UV)
    quad.sampler["magFilter"] = 9728
    assert quad.render_quadrant_colors() == [RED, GREEN, BLUE, WHITE]


def test_one_image_keeps_each_sampler(quad):
    texture_index = quad.append_item(
        "textures", {"source": 0, "sampler": quad.append_item("samplers", {"wrapS": 33071})}
    )
    material_index = quad.append_item(
        "materials", {"pbrMetallicRoughness": {"baseColorTexture": {"index": texture_index}}}
    )
    quad.document["meshes"][0]["primitives"].append(quad.primitive | {"material": material_index})
    mesh = load_mesh(quad.save_file())
    assert [mesh.samplers[index].wrap_u for index in mesh.texture_ids] == ["repeat", "repeat", "clamp", "clamp"]


@pytest.mark.parametrize("is_indexed", [True, False])
@pytest.mark.parametrize(("mode", "order"), [(5, [0, 1, 3, 2]), (6, [0, 1, 2, 3])])
def test_strips_and_fans_cover_quad_with_front_faces(quad, mode, order, is_indexed):
    quad.primitive |= {"mode": mode, "indices": quad.add_accessor(np.array(order, "u1"))}
    if not is_indexed:
        del quad.primitive["indices"]
        quad.attributes |= {"POSITION": quad.add_accessor(POSITIONS[order]), "TEXCOORD_0": quad.add_accessor(UV[order])}
    assert quad.render_quadrant_colors() == [RED, GREEN, BLUE, WHITE]
    np.testing.assert_allclose(load_mesh(quad.path).normals[..., 2], np.ones((2, 3)))


@pytest.mark.parametrize("has_buffer_view", [True, False])
def test_sparse_accessor_substitutes_values(quad, has_buffer_view):
    accessor = quad.document["accessors"][quad.attributes["POSITION"]]
    accessor["sparse"] = {
        "count": 3,
        "indices": {"bufferView": quad.add_buffer_view(np.array([1, 2, 3], "u1")), "componentType": 5121},
        "values": {"bufferView": quad.add_buffer_view(3 * POSITIONS[1:])},
    }
    if not has_buffer_view:
        del accessor["bufferView"]
    np.testing.assert_array_equal(quad.load_vertices(), [POSITIONS[0] * has_buffer_view, *3 * POSITIONS[1:]])


@pytest.mark.parametrize("dtype", ["i1", "u1", "<i2", "<u2"])
def test_quantized_attributes_are_normalized_and_strided(quad, dtype):
    maximum = np.iinfo(dtype).max
    padded_positions = np.pad((POSITIONS + 1) / 2 * maximum, ((0, 0), (0, 1))).astype(dtype)
    quad.attributes["POSITION"] = quad.add_accessor(padded_positions, type="VEC3", normalized=True)
    quad.document["bufferViews"][-1]["byteStride"] = padded_positions[0].nbytes
    quad.attributes["TEXCOORD_0"] = quad.add_accessor((UV * maximum).astype(dtype), normalized=True)
    quad.node |= {"scale": [2, 2, 2], "translation": [-1, -1, -1]}
    quad.document["extensionsRequired"] = ["KHR_mesh_quantization"]
    np.testing.assert_allclose(quad.load_vertices(), POSITIONS, atol=1.01 / maximum)
    assert quad.render_quadrant_colors() == [RED, GREEN, BLUE, WHITE]


@pytest.mark.parametrize("extension", ["EXT_meshopt_compression", "KHR_meshopt_compression"])
def test_meshopt_buffer_views_are_decoded(quad, extension):
    fallback_index = quad.append_item("buffers", {"byteLength": 48, "extensions": {extension: {"fallback": True}}})
    for index, (values, mode) in enumerate([(POSITIONS, "ATTRIBUTES"), (UV, "ATTRIBUTES"), (INDICES, "TRIANGLES")]):
        compression = quad.add_buffer(meshopt.encode_gltf_buffer(values, mode))
        compression |= {"mode": mode, "count": len(values), "byteStride": values[0].nbytes}
        quad.document["bufferViews"][index] |= {"buffer": fallback_index, "extensions": {extension: compression}}
    quad.document["extensionsRequired"] = [extension]
    assert quad.render_quadrant_colors() == [RED, GREEN, BLUE, WHITE]
    compression["byteLength"] -= 5
    with pytest.raises(Acc3DError, match="meshopt data is corrupt"):
        quad.load_vertices()


@pytest.mark.parametrize("name", ["quantised", "meshopt"])
def test_gltfpack_output_matches_plain_file(shared, name):
    scenes = [
        fit_to_level_rig(Scene.from_mesh(load_mesh(shared / f"faults/packed/{stem}.glb"))) for stem in (name, "plain")
    ]
    for camera in ROTATIONS[:3]:
        actual, expected = (scene.render_view(camera, 64) for scene in scenes)
        assert np.abs(actual.coverage - expected.coverage).mean() < 1e-3
        assert np.abs(actual.colors - expected.colors)[expected.mask].mean() < 2 / 255
        assert np.abs(actual.normals - expected.normals)[expected.mask].mean() < 0.01


def test_default_morph_weights_are_applied(quad):
    quad.primitive["targets"] = [{"POSITION": quad.add_accessor(POSITIONS)}]
    quad.document["meshes"][0]["weights"] = [0.5]
    np.testing.assert_allclose(quad.load_vertices(), 1.5 * POSITIONS)
    quad.node["weights"] = [1]
    np.testing.assert_allclose(quad.load_vertices(), 2 * POSITIONS)


def test_joints_replace_transform_of_skinned_node(quad):
    joints = [quad.append_item("nodes", {"translation": [0, 0, z]}) for z in (0, 4)]
    inverse_bind_matrices = np.tile(np.diag([2, 2, 2, 1]).astype("<f4").ravel(), (2, 1))
    quad.document["skins"] = [{"joints": joints, "inverseBindMatrices": quad.add_accessor(inverse_bind_matrices)}]
    quad.attributes["JOINTS_0"] = quad.add_accessor(np.array(4 * [(0, 1, 0, 0)], "u1"))
    quad.attributes["WEIGHTS_0"] = quad.add_accessor(np.array(4 * [(0.75, 0.25, 0, 0)], "<f4"))
    quad.node |= {"skin": 0, "translation": [50, 0, 0]}
    np.testing.assert_allclose(quad.load_vertices(), 2 * POSITIONS + (0, 0, 1))


def test_instances_are_expanded_and_hidden_nodes_skipped(quad):
    translations = np.array([(0, 0, 1), (0, 0, 2)], "<f4")
    instancing = {"attributes": {"TRANSLATION": quad.add_accessor(translations)}}
    quad.node |= {"scale": [1, 1, 3], "extensions": {"EXT_mesh_gpu_instancing": instancing}}
    hidden_node = {"mesh": 0, "extensions": {"KHR_node_visibility": {"visible": False}}}
    quad.node["children"] = [quad.append_item("nodes", hidden_node)]
    assert quad.load_vertices()[:, 2].tolist() == 4 * [3] + 4 * [6]


def test_specular_glossiness_uses_diffuse_texture(quad):
    specular_glossiness = {
        "diffuseTexture": {"index": 0, "texCoord": 1},
        "specularFactor": [0, 0, 0],
        "glossinessFactor": 0,
    }
    quad.document["materials"] = [{"extensions": {"KHR_materials_pbrSpecularGlossiness": specular_glossiness}}]
    quad.attributes["TEXCOORD_1"] = quad.add_accessor(1 - UV)
    np.testing.assert_allclose(quad.render_quadrant_colors(), [WHITE, BLUE, GREEN, RED], atol=2)


@pytest.mark.parametrize(("alpha_mode", "alpha"), [("MASK", 0.4), ("BLEND", 0)])
def test_alpha_factor_hides_primitive(quad, alpha_mode, alpha):
    material = {"alphaMode": alpha_mode, "pbrMetallicRoughness": {"baseColorFactor": [1, 1, 1, alpha]}}
    quad.document["meshes"][0]["primitives"].append(
        quad.primitive | {"material": quad.append_item("materials", material)}
    )
    assert len(load_mesh(quad.save_file()).faces) == 2


@pytest.mark.parametrize("extension", ["KHR_texture_basisu", "VENDOR_new_geometry"])
def test_unsupported_extension_is_named_only_if_required(quad, extension):
    quad.document["extensionsUsed"] = [extension]
    assert quad.render_quadrant_colors() == [RED, GREEN, BLUE, WHITE]
    quad.document["extensionsRequired"] = ["KHR_materials_unlit", extension]
    with pytest.raises(Acc3DError, match=f"quad.gltf requires the unsupported glTF extension {extension}:"):
        quad.load_vertices()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"nodes": [{"mesh": 0, "children": [0]}]}, "its own ancestor"),
        ({"nodes": [{"mesh": 7}]}, r"meshes\[7\], which does not exist"),
        ({"images": [{"uri": "absent.png"}]}, "needs absent.png"),
        ({"images": [{"uri": encode_data_uri(b"text")}]}, "texture that cannot be read"),
        ({"buffers": 3 * [{"uri": encode_data_uri(b"1234")}]}, "is truncated"),
        ({"asset": {"version": "1.0"}}, "not glTF version 2"),
    ],
)
def test_malformed_document_is_reported_with_cause(quad, change, cause):
    quad.document |= change
    with pytest.raises(Acc3DError, match=f"quad.gltf.*{cause}"):
        quad.load_vertices()
