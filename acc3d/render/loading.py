"""Load mesh files as `Mesh`, in glTF's coordinate frame."""

from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from io import BytesIO, StringIO
from pathlib import Path

import numpy as np
import trimesh

from acc3d.cameras import Z_UP_TO_Y_UP
from acc3d.errors import Acc3DError
from acc3d.meshes import Indices, Mesh, Surface, transform_points
from acc3d.render.formats import get_up_axis, require_supported_format
from acc3d.render.gltf_container import GLTF_SUFFIXES
from acc3d.render.gltf_scene import read_gltf_surfaces
from acc3d.render.materials import MaterialResolver
from acc3d.render.polygons import read_ply_face_count, triangulate_obj, triangulate_ply


def load_mesh(path: str | Path, up: str = "y") -> Mesh:
    """Return every triangle of a file, in its units. `up` is ignored for glTF and for `acc3d mesh` exports."""
    path = Path(path)
    if not path.is_file():
        raise Acc3DError(f"{path} does not exist")
    if not (path.suffix.lower() == ".3mf" and find_spec("lxml")):  # `acc3d view` shows a 3MF's geometry
        require_supported_format(path)
    try:
        surfaces = read_gltf_surfaces(path) if path.suffix.lower() in GLTF_SUFFIXES else _read_trimesh_surfaces(path)
    except (Acc3DError, MemoryError):
        raise
    except Exception as error:  # a malformed file makes the parsers raise any type
        cause = f"the entry {error} is missing or invalid" if isinstance(error, KeyError) else error
        raise Acc3DError(f"{path} cannot be read as a mesh: {cause}") from None
    if not surfaces:
        raise Acc3DError(f"{path} has no triangles: it is empty, corrupt, transparent, or has only points or lines")
    if get_up_axis(path, up) == "z":
        surfaces = [surface._replace(vertices=surface.vertices @ Z_UP_TO_Y_UP.T) for surface in surfaces]
    parts = [part for surface in surfaces if (part := _build_part(surface, path))]
    if not parts:
        raise Acc3DError(f"{path} has no extent: no triangle has any area")
    return Mesh.from_parts(parts)


def _read_trimesh_surfaces(path: Path) -> list[Surface]:
    materials = MaterialResolver(path)
    scene = _load_scene(path, materials)
    surfaces = []
    for node in sorted(scene.graph.nodes_geometry, key=str):
        transform, name = scene.graph[node]
        geometry = scene.geometry[name]
        if not isinstance(geometry, trimesh.Trimesh) or not len(geometry.faces):
            continue
        if geometry.visual is not None and geometry.visual.kind == "face":
            _require_valid_indices(geometry.faces, len(geometry.vertices), path)
            geometry.unmerge_vertices()  # or adjacent faces' colors would blend
        vertices = transform_points(np.asarray(geometry.vertices), transform)
        surfaces.append(Surface(vertices, np.asarray(geometry.faces), *materials.read_appearance(geometry)))
    return surfaces


def _load_scene(path: Path, materials: MaterialResolver) -> trimesh.Scene:
    load_scene = partial(trimesh.load_scene, file_type=path.suffix[1:].lower(), resolver=materials, process=False)
    if path.suffix.lower() == ".obj":
        return load_scene(StringIO(triangulate_obj(path.read_text("utf-8-sig", "replace"))))
    content = path.read_bytes()
    if path.suffix.lower() == ".ply" and (face_count := read_ply_face_count(content)):
        with suppress(ValueError, LookupError, TypeError):
            scene = load_scene(BytesIO(content))
            if sum(len(getattr(item, "faces", ())) for item in scene.geometry.values()) == face_count:
                return scene  # every face is a triangle
        content = triangulate_ply(content)
    return load_scene(BytesIO(content))


def _require_valid_indices(faces: Indices, vertex_count: int, path: Path) -> None:
    if faces.min() < 0 or faces.max() >= vertex_count:
        raise Acc3DError(f"{path} is corrupt: its faces have vertex indices outside [0, {vertex_count})")


def _build_part(surface: Surface, path: Path) -> Mesh | None:
    """Drop the faces that have no area or a NaN vertex. Return None if no face remains."""
    vertices = surface.vertices
    _require_valid_indices(surface.faces, len(vertices), path)
    a, b, c = vertices[surface.faces.T]
    faces = surface.faces[np.abs(np.cross(b - a, c - a)).sum(1) > 0]  # false for NaN too
    if not len(faces):
        return None
    used_indices, faces = np.unique(faces, return_inverse=True)
    colors = np.broadcast_to(surface.colors, vertices.shape)[used_indices]
    uv = None if surface.uv is None else surface.uv[used_indices]
    return Mesh.from_arrays(
        vertices[used_indices],
        faces.reshape(-1, 3),
        colors=colors,
        uv=uv,
        texture=surface.texture,
        sampler=surface.sampler,
    )
