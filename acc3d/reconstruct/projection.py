"""Projection of the points of a simplified or edited mesh onto the detailed surface that it was made from."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from acc3d import meshes
from acc3d.meshes import Floats, decode_srgb
from acc3d.reconstruct.arrays import compute_dot
from acc3d.reconstruct.mesh import Mesh
from acc3d.reconstruct.surface import Surface, SurfaceShader
from acc3d.render.raycast import Scene

# Fractions of the longest side.
RAY_OVERLAP = 1e-3  # a ray starts behind its point, so that it hits a surface that passes through the point
MAX_RAY_LENGTH = 0.05


@dataclass(frozen=True)
class SurfaceSampler:
    """Gives any point near a surface the appearance of the corresponding point on it."""

    mesh: Mesh
    shader: SurfaceShader
    vertex_colors: Floats
    scene: Scene
    vertex_tree: Any  # a `cKDTree`

    @classmethod
    def from_surface(cls, surface: Surface) -> Self:
        from scipy.spatial import cKDTree  # a slow import, which the default options do not need

        mesh = surface.mesh
        colors = surface.shader.compute_vertex_colors(mesh).clip(0, 1)
        normals = mesh.vertex_normals[mesh.faces]
        scene = Scene.from_mesh(
            meshes.Mesh.from_arrays(mesh.vertices, mesh.faces, normals=normals, colors=decode_srgb(colors))
        )
        scene.cast_rays(np.zeros((1, 3)), np.ones(3))  # builds the hierarchy, which threads must not do at once
        return cls(mesh, surface.shader, colors, scene, cKDTree(mesh.vertices, balanced_tree=False))

    def sample_points(self, points: Floats, normals: Floats) -> tuple[Floats, Floats]:
        """Return the colors (N, 3) and the detail normals (N, 3) for `points`, whose unit normals are `normals`.

        A point maps to the nearest hit along its normal that faces the same way, or else to the nearest vertex.
        """
        size = float(self.mesh.extents.max())
        distances = np.full(len(points), MAX_RAY_LENGTH * size)
        samples = np.empty((3, len(points), 3), np.float32)  # position, normal and fallback color
        indices = np.arange(len(points))
        for sign in (-1, 1):
            directions = sign * normals.take(indices, axis=0)
            origins = points.take(indices, axis=0) - RAY_OVERLAP * size * directions
            hits = self.scene.cast_rays(origins, directions)
            indices, origins, directions = indices[hits.mask], origins[hits.mask], directions[hits.mask]
            cosines = sign * compute_dot(self.mesh.face_normals.take(hits.faces, axis=0), directions)
            is_nearer = (cosines > 0) & (hits.distances < distances[indices])
            hit_samples = np.stack([origins + directions * hits.distances[:, None], -sign * hits.normals, hits.colors])
            samples[:, indices[is_nearer]] = hit_samples[:, is_nearer]
            distances[indices[is_nearer]] = hits.distances[is_nearer]
            indices = np.flatnonzero(distances > 4 * RAY_OVERLAP * size)
        indices = np.flatnonzero(distances >= MAX_RAY_LENGTH * size)
        vertex_indices = self.vertex_tree.query(points[indices], eps=0.1)[1]
        attributes = (self.mesh.vertices, self.mesh.vertex_normals, self.vertex_colors)
        samples[:, indices] = [values[vertex_indices] for values in attributes]
        return self.shader.shade_points(*samples)
