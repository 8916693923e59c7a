"""Ray casting against an untextured mesh."""

import numpy as np

from acc3d import meshes
from acc3d.meshes import Floats, normalize_vectors
from acc3d.reconstruct.arrays import Mask
from acc3d.reconstruct.mesh import Mesh
from acc3d.render.raycast import Scene, build_embree_scene


def build_scene(mesh: Mesh, smooth_shading: bool = False) -> Scene:
    """Return a scene of `mesh` without colors, flat-shaded unless `smooth_shading` is set."""
    normals = (
        mesh.vertex_normals[mesh.faces]
        if smooth_shading
        else np.repeat(normalize_vectors(mesh.area_vectors)[:, None], 3, axis=1)
    )
    return Scene.from_mesh(meshes.Mesh.from_arrays(mesh.vertices, mesh.faces, normals=normals))


class OcclusionTester:
    """Tests rays against a mesh of about unit size, without the cost of interpolating attributes. It is thread-safe."""

    def __init__(self, mesh: Mesh) -> None:
        self._embree_scene = build_embree_scene(mesh.vertices, mesh.faces)
        self.find_unoccluded(np.zeros((1, 3)), np.ones(3))  # builds the hierarchy

    def find_unoccluded(self, origins: Floats, direction: Floats) -> Mask:
        """Return whether each ray from `origins` (N, 3) along `direction` (3,) misses the mesh."""
        directions = np.tile(direction.astype(np.float32), (len(origins), 1))
        return self._embree_scene.run(np.ascontiguousarray(origins, np.float32), directions, query="OCCLUDED") < 0
