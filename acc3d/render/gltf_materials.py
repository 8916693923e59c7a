"""The base color of a glTF material: its factor, texture, sampler and texture coordinates."""

from dataclasses import dataclass, field
from io import BytesIO

import numpy as np
from PIL import Image
from trimesh.visual.gloss import specular_to_pbr

from acc3d.errors import Acc3DError
from acc3d.meshes import Floats, TextureSampler
from acc3d.render.gltf_buffers import GltfBuffers, get_extension
from acc3d.render.gltf_container import JsonObject
from acc3d.render.materials import Texture, decode_texture

WRAP_MODES = {10497: "repeat", 33071: "clamp", 33648: "mirror"}
NEAREST = 9728
IMAGE_EXTENSIONS = ("EXT_texture_webp", "EXT_texture_avif")
SPECULAR_GLOSSINESS_EXTENSION = "KHR_materials_pbrSpecularGlossiness"


@dataclass(frozen=True)
class GltfMaterial:
    factor: Floats  # (3,), linear
    is_visible: bool = True
    texture: Texture | None = None
    texture_info: JsonObject = field(default_factory=dict)
    sampler: TextureSampler = field(default_factory=TextureSampler)

    @property
    def uv_attribute(self) -> str:
        transform = get_extension(self.texture_info, "KHR_texture_transform")
        return f"TEXCOORD_{transform.get('texCoord', self.texture_info.get('texCoord', 0))}"

    def transform_uv(self, uv: Floats) -> Floats:
        """Apply KHR_texture_transform to `uv` (V, 2), and move v = 0 from the texture's top to its bottom."""
        transform = get_extension(self.texture_info, "KHR_texture_transform")
        cosine, sine = np.cos(transform.get("rotation", 0)), np.sin(transform.get("rotation", 0))
        matrix = np.array([[cosine, sine], [-sine, cosine]]) * transform.get("scale", (1, 1))
        transformed = np.nan_to_num(uv, posinf=0, neginf=0) @ matrix.T + transform.get("offset", (0, 0))
        return transformed * (1, -1) + (0, 1)


class GltfMaterialReader:
    """Decodes each material and each image once."""

    def __init__(self, buffers: GltfBuffers) -> None:
        self.buffers = buffers
        self.materials: dict[int, GltfMaterial] = {}
        self.textures: dict[tuple[int, float | None], Texture] = {}  # by image index and alpha cutoff

    def read_material(self, index: int) -> GltfMaterial:
        if index not in self.materials:
            self.materials[index] = self._parse_material(self.buffers.get_item("materials", index))
        return self.materials[index]

    def _parse_material(self, material: JsonObject) -> GltfMaterial:
        pbr = material.get("pbrMetallicRoughness", {})
        texture_info = pbr.get("baseColorTexture")
        if specular_glossiness := get_extension(material, SPECULAR_GLOSSINESS_EXTENSION):
            texture_info = specular_glossiness.get("diffuseTexture") or specular_glossiness.get(
                "specularGlossinessTexture"
            )
            inputs: JsonObject = {
                key: self._open_image(value) if key.endswith("Texture") else value
                for key, value in specular_glossiness.items()
            }
            pbr = specular_to_pbr(**inputs)
        factor = np.array([*pbr.get("baseColorFactor", (1, 1, 1)), 1], float)[:4]

        alpha_cutoff = None  # on the texture's alpha
        if material.get("alphaMode") == "MASK":
            alpha_cutoff = material.get("alphaCutoff", 0.5) / max(factor[3], 1e-6)
        elif material.get("alphaMode") == "BLEND":  # nothing is translucent, so tinted glass is opaque
            alpha_cutoff = 0.5 if factor[3] > 0 else np.inf
        is_visible = alpha_cutoff is None or alpha_cutoff <= 1
        if not texture_info or not is_visible:
            return GltfMaterial(factor[:3], is_visible)

        if specular_glossiness:
            texture = decode_texture(pbr["baseColorTexture"], alpha_cutoff, self.buffers.path)
        else:
            key = self._get_image_index(texture_info), alpha_cutoff
            if key not in self.textures:
                self.textures[key] = decode_texture(self._open_image(texture_info), alpha_cutoff, self.buffers.path)
            texture = self.textures[key]
        return GltfMaterial(factor[:3], True, texture, texture_info, self._read_sampler(texture_info))

    def _read_sampler(self, texture_info: JsonObject) -> TextureSampler:
        texture = self.buffers.get_item("textures", texture_info["index"])
        sampler = self.buffers.get_item("samplers", texture["sampler"]) if "sampler" in texture else {}
        wrap_u, wrap_v = (WRAP_MODES.get(sampler.get(key, 0), "repeat") for key in ("wrapS", "wrapT"))
        return TextureSampler(wrap_u, wrap_v, is_nearest=sampler.get("magFilter") == NEAREST)

    def _get_image_index(self, texture_info: JsonObject) -> int:
        texture = self.buffers.get_item("textures", texture_info["index"])
        for candidate in (*(get_extension(texture, name) for name in IMAGE_EXTENSIONS), texture):
            if "source" in candidate:
                return candidate["source"]
        extensions = "".join(f" (it uses {name})" for name in texture.get("extensions", {}))
        raise ValueError(f"textures[{texture_info['index']}] has no PNG, JPEG, WebP or AVIF image{extensions}")

    def _open_image(self, texture_info: JsonObject) -> Image.Image:
        index = self._get_image_index(texture_info)
        image = self.buffers.get_item("images", index)
        uri = image.get("uri")
        content = self.buffers.read_uri(uri) if uri else self.buffers.read_buffer_view(image["bufferView"])
        try:
            return Image.open(BytesIO(content))
        except OSError:
            raise Acc3DError(f"{self.buffers.path} has a texture that cannot be read: images[{index}]") from None
