"""Import a mesh file with Blender's default settings, and write what the scene holds as JSON. See `check_assets.py`.

blender --background --python blender_import.py -- MESH RESULT.json
"""

import json
import sys
from pathlib import Path

import bpy
import numpy as np

IMPORTERS = {  # the newest operator first
    ".glb": ["import_scene.gltf"],
    ".obj": ["wm.obj_import"],
    ".usdz": ["wm.usd_import"],
    ".ply": ["wm.ply_import", "import_mesh.ply"],
    ".stl": ["wm.stl_import", "import_mesh.stl"],
    ".3mf": ["wm.threemf_import", "import_mesh.threemf"],
}


def import_file(path):
    """Import `path`, and return whether this build has an importer for it."""
    for name in IMPORTERS[path.suffix]:
        category, operator = name.split(".")
        if operator in dir(getattr(bpy.ops, category)):
            getattr(getattr(bpy.ops, category), operator)(filepath=str(path))
            return True
    return False


def find_image(socket):
    """Return the image that feeds the shader input `socket`, or None."""
    for link in socket.links:
        if link.from_node.type == "TEX_IMAGE":
            return link.from_node.image
        return next(filter(None, map(find_image, link.from_node.inputs)), None)
    return None


def describe_object(scene_object):
    mesh = scene_object.data
    nodes = mesh.materials[0].node_tree.nodes if mesh.materials else []
    shader = next((node for node in nodes if node.type == "BSDF_PRINCIPLED"), None)
    image, normal_map = (shader and find_image(shader.inputs[name]) for name in ("Base Color", "Normal"))
    face_colors = None
    if image and image.size[0]:
        pixels = np.empty(len(image.pixels), np.float32)
        image.pixels.foreach_get(pixels)
        uv = np.array([loop.uv[:] for loop in mesh.uv_layers[0].data]).reshape(-1, 3, 2).mean(axis=1)
        columns, rows = (uv * image.size[0]).astype(int).T
        face_colors = pixels.reshape(image.size[1], image.size[0], 4)[rows, columns, :3]
    elif mesh.color_attributes:
        attribute = mesh.color_attributes[0]
        colors = np.array([element.color_srgb[:3] for element in attribute.data])
        colors = colors[[loop.vertex_index for loop in mesh.loops]] if attribute.domain == "POINT" else colors
        face_colors = colors.reshape(-1, 3, 3).mean(axis=1)
    areas = [polygon.area for polygon in mesh.polygons]
    return {
        "vertices": [(scene_object.matrix_world @ vertex.co)[:] for vertex in mesh.vertices],
        "faces": [polygon.vertices[:] for polygon in mesh.polygons],
        "color": None if face_colors is None else np.average(face_colors, axis=0, weights=areas).tolist(),
        "has_normal_map": bool(normal_map and normal_map.size[0]),
    }


def main():
    mesh_path, result_path = map(Path, sys.argv[-2:])
    bpy.ops.wm.read_factory_settings(use_empty=True)
    result = None
    if import_file(mesh_path):
        (scene_object,) = (item for item in bpy.context.visible_objects if item.type == "MESH")
        if mesh_path.suffix == ".ply":  # PLY stores no up axis; this equals choosing Up = Y in the import dialog
            scene_object.rotation_euler = (np.pi / 2, 0, 0)
        bpy.context.view_layer.update()
        result = describe_object(scene_object)
    result_path.write_text(json.dumps(result))


main()
