"""The base color of a geometry loaded by trimesh, and the resolution of its material and texture files."""

from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import trimesh
from numpy.typing import NDArray
from PIL import Image
from trimesh.resolvers import FilePathResolver

from acc3d.errors import Acc3DError
from acc3d.images import convert_to_8_bit, read_rgba_image
from acc3d.meshes import Floats, decode_srgb
from acc3d.render.references import FLAT_GSO_MESH, FLAT_GSO_TEXTURE, resolve_reference

DEFAULT_COLOR = decode_srgb(np.full(3, 0.5))  # gray, for a mesh that specifies no color

Texture = NDArray[np.uint8]


def decode_texture(image: Image.Image, alpha_cutoff: float | None, mesh_path: Path) -> Texture:
    """Return RGB, or RGBA with binary alpha if any alpha is below `alpha_cutoff`."""
    try:
        rgba = np.array(convert_to_8_bit(image).convert("RGBA"))
    except (OSError, SyntaxError) as error:
        raise Acc3DError(f"{mesh_path} has a texture that cannot be read: {error}") from None
    rgba[..., 3] = 255 * (rgba[..., 3] >= 255 * (alpha_cutoff or 0))
    return np.ascontiguousarray(rgba[..., :3]) if rgba[..., 3].all() else rgba


class MaterialResolver(FilePathResolver):
    """Resolves the files that one mesh references, and records the unreadable ones, which trimesh silently ignores."""

    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        self.path = path
        self.missing_names: list[str] = []
        self.textures: dict[tuple[int, float | None], Texture] = {}

    def get(self, name: str) -> bytes:
        try:
            if not (file := resolve_reference(self.path, name)):
                raise FileNotFoundError(name)
            content = file.read_bytes()
            if Path(name).suffix.lower() in Image.registered_extensions():
                Image.open(BytesIO(content))
        except OSError:
            self.missing_names.append(name)
            raise OSError(f"it needs {name}, which is missing or unreadable") from None
        return content

    def read_appearance(self, geometry: trimesh.Trimesh) -> tuple[Floats, Floats | None, Texture | None]:
        """Return linear colors (V, 3) or (3,), uv (V, 2), and the texture that the colors multiply."""
        visual: Any = geometry.visual
        colors = self._read_vertex_colors(geometry)
        material = visual.material if visual.kind == "texture" else None
        uv = None if material is None else visual.uv
        texture = None if uv is None else self._read_texture(material)
        if texture is None and colors is None and self.missing_names:
            raise Acc3DError(
                f"{self.path} needs {self.missing_names[0]} for its colors: put a readable copy in its directory"
            )
        if texture is not None:
            colors = np.ones(3)  # exporters write an arbitrary Kd for a textured material
        elif colors is None:
            has_diffuse_color = material is not None and "kd" in material.kwargs
            colors = decode_srgb(visual.material.diffuse[:3] / 255) if has_diffuse_color else DEFAULT_COLOR
        return colors, None if texture is None else np.nan_to_num(np.asarray(uv), posinf=0, neginf=0), texture

    def _read_vertex_colors(self, geometry: trimesh.Trimesh) -> Floats | None:
        """Return linear colors. The file's are sRGB."""
        visual: Any = geometry.visual
        if visual.kind == "texture":
            raw_colors = visual.vertex_attributes.get("color", geometry.vertex_attributes.get("color"))
        else:
            raw_colors = visual.vertex_colors if visual.kind else None
        if raw_colors is None:
            return None
        colors = np.asarray(raw_colors)[:, :3]
        if colors.dtype.kind != "f":
            colors = colors / (65535 if colors.dtype == np.uint16 else 255)
        return decode_srgb(colors)

    def _read_texture(self, material: Any) -> Texture | None:
        if material.image is not None and material.image.format:  # trimesh's gray placeholder has no format
            return self._decode_cached_texture(material.image, 0.5 if "map_d" in material.kwargs else None)
        flat_gso_path = self.path.with_name(FLAT_GSO_TEXTURE)
        if self.path.name == FLAT_GSO_MESH and "kd" not in material.kwargs and flat_gso_path.is_file():
            return np.ascontiguousarray(read_rgba_image(flat_gso_path).convert("RGB"))
        return None

    def _decode_cached_texture(self, image: Image.Image, alpha_cutoff: float | None) -> Texture:
        """Decode `image` once per `alpha_cutoff`, so that materials with the same image share one array."""
        key = id(image), alpha_cutoff
        if key not in self.textures:
            self.textures[key] = decode_texture(image, alpha_cutoff, self.path)
        return self.textures[key]
