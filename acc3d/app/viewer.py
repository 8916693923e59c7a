"""`acc3d view`: displaying a mesh in an Open3D window."""

import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from acc3d.errors import Acc3DError
from acc3d.extras import import_optional_module
from acc3d.meshes import Mesh, encode_srgb
from acc3d.outputs import require_replaceable, write_output
from acc3d.render.loading import load_mesh
from acc3d.views import MESH_FILE

Z_UP_SUFFIXES = (".stl", ".3mf")  # 3D printing formats


def view_mesh(mesh: str | Path, *, up: str | None = None, screenshot: str | Path | None = None) -> None:
    """Show a mesh file, or the mesh in a result directory, until the window is closed or `screenshot` is saved."""
    path = Path(mesh) / MESH_FILE if Path(mesh).is_dir() else Path(mesh)
    if screenshot and Path(screenshot).suffix.lower() != ".png":
        raise Acc3DError(f"{screenshot} must end in .png")
    if screenshot:
        require_replaceable([Path(screenshot).resolve()])
    if path.suffix.lower() == ".3mf":
        import_optional_module("lxml", "view")  # trimesh's 3MF loader requires it
    loaded_mesh = load_mesh(path, up or ("z" if path.suffix.lower() in Z_UP_SUFFIXES else "y"))
    open3d = import_optional_module("open3d", "view")
    window = open3d.visualization.Visualizer()
    is_headless = sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys()
    with open3d.utility.VerbosityContextManager(open3d.utility.VerbosityLevel.Error):
        # Without a display, Open3D renders offscreen, and `run` would block indefinitely.
        if (is_headless and not screenshot) or not window.create_window(f"acc3d: {path.name}", 960, 720):
            raise Acc3DError("cannot open a window: a display and OpenGL are required. `acc3d app` needs neither")
    try:
        for texture_id in np.unique(loaded_mesh.texture_ids).tolist():
            window.add_geometry(_create_submesh(open3d, loaded_mesh, texture_id))
        options = window.get_render_option()
        options.mesh_show_back_face, options.background_color = True, (0.85, 0.85, 0.87)
        options.mesh_shade_option = open3d.visualization.MeshShadeOption.Color  # smooth shading
        if screenshot:
            pixels = np.asarray(window.capture_screen_float_buffer(do_render=True))
            with write_output(Path(screenshot)) as staging_path:
                Image.fromarray(np.rint(pixels * 255).astype(np.uint8)).save(staging_path)
        else:
            window.run()
    finally:
        window.destroy_window()


def _create_submesh(open3d: Any, mesh: Mesh, texture_id: int) -> Any:
    """Return the faces with `texture_id` (-1: untextured). Vertices are duplicated per face to preserve hard edges."""
    face_mask, to_vectors = mesh.texture_ids == texture_id, open3d.utility.Vector3dVector
    vertex_indices = mesh.faces[face_mask].ravel()
    positions = (mesh.vertices[vertex_indices] - mesh.vertices.min(axis=0)) / np.ptp(mesh.vertices, axis=0).max()
    faces = open3d.utility.Vector3iVector(np.arange(len(vertex_indices), dtype=np.int32).reshape(-1, 3))
    submesh = open3d.geometry.TriangleMesh(to_vectors(positions.astype(float)), faces)
    submesh.compute_triangle_normals()
    submesh.vertex_normals = to_vectors(mesh.normals[face_mask].reshape(-1, 3).astype(float))
    if texture_id < 0:
        submesh.vertex_colors = to_vectors(encode_srgb(mesh.colors[vertex_indices]).astype(float))
    else:
        submesh.triangle_uvs = open3d.utility.Vector2dVector(mesh.uv[vertex_indices].astype(float))
        submesh.textures = [open3d.geometry.Image(np.ascontiguousarray(mesh.textures[texture_id][::-1, :, :3]))]
        submesh.triangle_material_ids = open3d.utility.IntVector(np.zeros(len(vertex_indices) // 3, np.int32))
    return submesh
