"""Encoding of an asset in each output format."""

import hashlib
import io
import os
import re
import zipfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from acc3d.errors import Acc3DError
from acc3d.mesh_options import MAX_LOD_COUNT, PRINT_FORMATS, TEXTURED_FORMATS, MeshOptions
from acc3d.outputs import find_conflicts
from acc3d.reconstruct.asset import Asset
from acc3d.reconstruct.atlas import UnwrappedMesh
from acc3d.reconstruct.bake import Textures
from acc3d.reconstruct.gltf import encode_glb
from acc3d.reconstruct.mesh import Mesh
from acc3d.reconstruct.placement import Placement
from acc3d.reconstruct.usdz import encode_usdz

SCHEMA_BASE_URL = "http://schemas.openxmlformats.org/package/2006"
CONTENT_TYPES = (
    f'<Types xmlns="{SCHEMA_BASE_URL}/content-types">'
    '<Default Extension="rels" ContentType="application/vnd.openxmlformats-package.relationships+xml"/>'
    '<Default Extension="model" ContentType="application/vnd.ms-package.3dmanufacturing-3dmodel+xml"/></Types>'
)
RELATIONSHIPS = (
    f'<Relationships xmlns="{SCHEMA_BASE_URL}/relationships"><Relationship Target="/3D/3dmodel.model" Id="model" '
    'Type="http://schemas.microsoft.com/3dmanufacturing/2013/01/3dmodel"/></Relationships>'
)


def encode_mesh_files(asset: Asset, output_path: Path, options: MeshOptions) -> dict[Path, bytes]:
    """Return the contents of `output_path` and its sidecar files, with the size and the origin of `options`."""
    suffix = output_path.suffix.lower()
    placement = Placement.from_options(asset.mesh, options, suffix)
    if suffix in TEXTURED_FORMATS:
        assert asset.textures is not None
        if suffix == ".obj":
            return _encode_obj_files(asset.textures, placement, output_path)
        return {output_path: (encode_glb if suffix == ".glb" else encode_usdz)(asset.textures, placement)}
    mesh = asset.mesh.replace_vertices(placement.transform_points(asset.mesh.vertices))
    if suffix in PRINT_FORMATS and not mesh.is_watertight():
        raise Acc3DError(f"{output_path} was not written: the mesh is not watertight. Try another value of --faces")
    if suffix == ".stl":
        return {output_path: _encode_stl(mesh)}
    assert asset.vertex_colors is not None
    return {output_path: (_encode_3mf if suffix == ".3mf" else _encode_ply)(mesh, asset.vertex_colors)}


def list_output_paths(output_path: Path, level_count: int = 1) -> list[Path]:
    """Return the paths that `encode_mesh_files` returns for `output_path` and `level_count` levels of detail."""
    if output_path.suffix.lower() != ".obj":
        return [output_path]
    level_paths = [output_path.with_stem(f"{output_path.stem}_LOD{index}") for index in range(1, level_count)]
    return [output_path, *level_paths, *map(output_path.with_name, _get_obj_sidecar_names(output_path))]


def find_obsolete_levels(output_path: Path, level_count: int) -> list[Path]:
    """Return the unmodified OBJ files of an earlier run's further levels, whose UVs no longer match the textures."""
    header = f"mtllib {_get_obj_sidecar_names(output_path)[0]}\n".encode()
    paths = [path for path in list_output_paths(output_path, MAX_LOD_COUNT)[level_count:-3] if path.is_file()]
    return [path for path in paths if not find_conflicts([path]) and path.read_bytes().startswith(header)]


def _get_obj_sidecar_names(obj_path: Path) -> tuple[str, str, str]:
    """Return the file names of the material library, the color texture and the normal map."""
    stem = re.sub(r"[\s#\ud800-\udfff]", "_", obj_path.stem)  # OBJ cannot quote a name, and is written in UTF-8
    if stem != obj_path.stem:  # "a b.obj" must not share the sidecars of "a_b.obj"
        stem += "_" + hashlib.sha256(os.fsencode(obj_path.stem)).hexdigest()[:6]
    return f"{stem}.mtl", f"{stem}_color.png", f"{stem}_normal.png"


def _format_rows(template: str, rows: NDArray[np.number]) -> str:
    return template * len(rows) % tuple(rows.ravel().tolist())


def _encode_obj_files(textures: Textures, placement: Placement, output_path: Path) -> dict[Path, bytes]:
    """Return an OBJ file for each level of detail, and the material library and the textures that they share."""
    library_name, color_name, normal_map_name = _get_obj_sidecar_names(output_path)
    material = "newmtl surface\nKa 1 1 1\nKd 1 1 1\nKs 0 0 0\nillum 1\n"
    material += f"map_Kd {color_name}\nnorm {normal_map_name}\nmap_Bump {normal_map_name}\n"  # Blender reads map_Bump
    levels = [_encode_obj(level, placement, library_name) for level in textures.atlas.levels]
    contents = [*levels, material.encode(), *textures.png_files]
    return dict(zip(list_output_paths(output_path, len(levels)), contents, strict=True))


def _encode_obj(level: UnwrappedMesh, placement: Placement, library_name: str) -> bytes:
    corner_indices = np.stack([level.mesh.faces, level.faces, level.faces], axis=-1) + 1
    return (
        f"mtllib {library_name}\nusemtl surface\n"
        + _format_rows("v %.8g %.8g %.8g\n", placement.transform_points(level.mesh.vertices))
        + _format_rows("vt %.6f %.6f\n", level.uv)
        + _format_rows("vn %.5f %.5f %.5f\n", level.normals)
        + _format_rows("f" + " %d/%d/%d" * 3 + "\n", corner_indices)
    ).encode()


def _encode_ply(mesh: Mesh, colors: NDArray[np.uint8]) -> bytes:
    vertices = np.empty(len(mesh.vertices), [("position_normal", "<f4", 6), ("color", "u1", 3)])
    vertices["position_normal"], vertices["color"] = np.hstack([mesh.vertices, mesh.vertex_normals]), colors
    faces = np.empty(len(mesh.faces), [("count", "u1"), ("vertices", "<i4", 3)])
    faces["count"], faces["vertices"] = 3, mesh.faces
    header = [
        "ply",
        "format binary_little_endian 1.0",
        "comment acc3d, +Y up",
        f"element vertex {len(vertices)}",
        *(f"property float {name}" for name in ("x", "y", "z", "nx", "ny", "nz")),
        *(f"property uchar {name}" for name in ("red", "green", "blue")),
        f"element face {len(faces)}",
        "property list uchar int vertex_indices",
        "end_header\n",
    ]
    return "\n".join(header).encode() + vertices.tobytes() + faces.tobytes()


def _encode_stl(mesh: Mesh) -> bytes:
    facets = np.zeros(len(mesh.faces), [("normal", "<f4", 3), ("vertices", "<f4", (3, 3)), ("unused", "<u2")])
    facets["normal"], facets["vertices"] = mesh.face_normals, mesh.triangles
    return b"acc3d, millimetres".ljust(80) + len(facets).to_bytes(4, "little") + facets.tobytes()


def _encode_3mf(mesh: Mesh, colors: NDArray[np.uint8]) -> bytes:
    model = (
        '<model unit="millimeter" xmlns="http://schemas.microsoft.com/3dmanufacturing/core/2015/02" '
        'xmlns:m="http://schemas.microsoft.com/3dmanufacturing/material/2015/02"><resources><m:colorgroup id="1">'
        + _format_rows('<m:color color="#%02X%02X%02X"/>', colors)
        + '</m:colorgroup><object id="2" type="model" pid="1" pindex="0"><mesh><vertices>'
        + _format_rows('<vertex x="%.8g" y="%.8g" z="%.8g"/>', mesh.vertices)
        + "</vertices><triangles>"
        + _format_rows('<triangle v1="%d" v2="%d" v3="%d" pid="1" p1="%d" p2="%d" p3="%d"/>', np.tile(mesh.faces, 2))
        + '</triangles></mesh></object></resources><build><item objectid="2"/></build></model>'
    )
    parts = {"[Content_Types].xml": CONTENT_TYPES, "_rels/.rels": RELATIONSHIPS, "3D/3dmodel.model": model}
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, text in parts.items():
            archive.writestr(
                zipfile.ZipInfo(name), '<?xml version="1.0" encoding="UTF-8"?>' + text, zipfile.ZIP_DEFLATED
            )
    return stream.getvalue()
