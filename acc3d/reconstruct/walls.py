"""Measurement of wall thickness by ray casting."""

from typing import NamedTuple

import numpy as np

from acc3d.meshes import Floats, Indices, normalize_vectors
from acc3d.reconstruct.arrays import Mask, compute_dot
from acc3d.reconstruct.mesh import Mesh
from acc3d.reconstruct.raycast_scene import build_scene

AREA_SAMPLE_COUNT = 100_000
FACE_SAMPLE_WEIGHTS = np.vstack([np.eye(3) * 0.85 + 0.05, np.full(3, 1 / 3)])  # near each corner, and the centroid
RAY_OFFSET = 2e-6  # of the longest side, between a ray's origin and its face
MAX_CROSSING_DEPTH = 0.01  # of the longest side
MAX_WALL_COSINE = np.cos(np.radians(55))  # two faces that meet at a larger angle form an edge, not a wall


class WallSamples(NamedTuple):
    """N chords through a solid, each from a point of its surface along the inward normal."""

    thicknesses: Floats  # (N,)
    points: Floats  # (N, 3), on the surface
    midpoints: Floats  # (N, 3)
    faces: Indices  # (N, 2), at both ends

    def select_samples(self, mask: Mask) -> "WallSamples":
        return WallSamples(self.thicknesses[mask], self.points[mask], self.midpoints[mask], self.faces[mask])


def measure_walls(mesh: Mesh, face_mask: Mask | None = None) -> WallSamples:
    """Measure the wall thickness of `mesh` in every face, or in those of `face_mask`.

    Beside an edge the chord is short however thick the solid is, so there the chord along the bisector counts too.
    """
    faces, points = _sample_surface(mesh, np.ones(len(mesh.faces), bool) if face_mask is None else face_mask)
    scene, ray_offset = build_scene(mesh), RAY_OFFSET * mesh.extents.max()
    normals = mesh.face_normals.take(faces, axis=0)
    hits = scene.cast_rays(points - ray_offset * normals, -normals)
    thicknesses, opposite_faces = np.full(len(faces), np.inf), faces.copy()
    thicknesses[hits.mask], opposite_faces[hits.mask] = hits.distances + ray_offset, hits.faces
    midpoints = points - normals * np.where(hits.mask, thicknesses, 0)[:, None] / 2
    opposite_normals = mesh.face_normals.take(opposite_faces, axis=0)
    cosines = -compute_dot(normals, opposite_normals)

    edge_indices = np.flatnonzero((cosines > 0) & (cosines < MAX_WALL_COSINE))
    bisectors = -normalize_vectors(normals[edge_indices] + opposite_normals[edge_indices])
    hits = scene.cast_rays(midpoints[edge_indices], bisectors)
    hit_indices = edge_indices[hits.mask]
    longer_chords = np.maximum(thicknesses[hit_indices], hits.distances)
    thicknesses[hit_indices] = longer_chords

    # Where the two sides of a wall have crossed, the inward ray leaves the solid, and the outward ray hits at once.
    crossed_indices = np.flatnonzero(cosines <= 0)
    hits = scene.cast_rays(points[crossed_indices] + ray_offset * normals[crossed_indices], normals[crossed_indices])
    is_close = hits.distances < MAX_CROSSING_DEPTH * mesh.extents.max()
    crossed_indices, depths = crossed_indices[hits.mask][is_close], hits.distances[is_close, None]
    thicknesses[crossed_indices], opposite_faces[crossed_indices] = 0, hits.faces[is_close]
    midpoints[crossed_indices] = points[crossed_indices] + normals[crossed_indices] * depths / 2
    return WallSamples(thicknesses, points, midpoints, np.column_stack([faces, opposite_faces]))


def _sample_surface(mesh: Mesh, face_mask: Mask) -> tuple[Indices, Floats]:
    """Return the faces (N,) and the points (N, 3) of fixed samples in each face, and of samples spread by area."""
    face_indices = np.flatnonzero(face_mask & (mesh.areas > 0))
    sample_counts = np.rint(mesh.areas[face_indices] / mesh.areas.sum() * AREA_SAMPLE_COUNT).astype(np.intp)
    area_faces = face_indices.repeat(sample_counts)
    weights = np.random.default_rng(0).dirichlet(np.ones(3), len(area_faces)) * 0.97 + 0.01
    area_points = np.einsum("nk,nkc->nc", weights, mesh.triangles.take(area_faces, axis=0))
    face_points = (FACE_SAMPLE_WEIGHTS @ mesh.triangles[face_indices]).reshape(-1, 3)
    return np.r_[area_faces, face_indices.repeat(len(FACE_SAMPLE_WEIGHTS))], np.vstack([area_points, face_points])
