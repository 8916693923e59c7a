"""Mesh file formats: which are supported, and their up axes."""

import re
from contextlib import suppress
from pathlib import Path

from acc3d.errors import Acc3DError
from acc3d.render.gltf_container import GLTF_SUFFIXES

SUFFIXES = (*GLTF_SUFFIXES, ".obj", ".ply", ".stl")
UNSUPPORTED_SUFFIXES = (
    *(".dae", ".zae", ".fbx", ".3ds", ".3mf", ".amf", ".off", ".x3d", ".wrl", ".vrml", ".vrm", ".abc", ".drc"),
    *(".usd", ".usda", ".usdc", ".usdz", ".vtk", ".vtp", ".vox", ".lwo", ".pmx", ".md2", ".md5mesh", ".ctm"),
    *(".blend", ".max", ".ma", ".mb", ".c4d", ".skp", ".ztl"),
    *(".step", ".stp", ".iges", ".igs", ".3dm", ".3dxml", ".ifc", ".dxf", ".dwg", ".sldprt", ".f3d"),
)
CONVERSION_HINT = f"convert it to one of {', '.join(SUFFIXES)} (in Blender: File > Export > glTF 2.0)"

# The header pattern and up axis of each format that `acc3d mesh` writes.
EXPORT_SIGNATURES = {
    ".stl": (re.compile(rb"acc3d, millimetres"), "z"),
    ".obj": (re.compile(rb"# acc3d\b|(mtllib \S+)?\r?\nusemtl surface\r?\nv "), "y"),
    ".ply": (re.compile(rb"ply\nformat \S+ 1\.0\ncomment acc3d\b"), "y"),
}
SIGNATURE_BYTES = 512


def require_supported_format(path: Path) -> None:
    if path.suffix.lower() in UNSUPPORTED_SUFFIXES:
        raise Acc3DError(f"{path} is in an unsupported format ({path.suffix.lower()}): {CONVERSION_HINT}")


def get_up_axis(path: Path, default: str) -> str:
    """Return "y" or "z": the axis that glTF or an `acc3d mesh` export defines, or else `default`."""
    suffix = path.suffix.lower()
    if suffix in EXPORT_SIGNATURES:
        signature, up_axis = EXPORT_SIGNATURES[suffix]
        with suppress(OSError), path.open("rb") as file:  # loading reports an unreadable file
            if signature.match(file.read(SIGNATURE_BYTES)):
                return up_axis
    return "y" if suffix in GLTF_SUFFIXES else default
