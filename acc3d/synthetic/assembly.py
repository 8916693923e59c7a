"""Assemble primitives with materials into one mesh."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from acc3d.meshes import Floats, Mesh, decode_srgb, normalize_vectors
from acc3d.synthetic import primitives
from acc3d.synthetic.primitives import Grid
from acc3d.synthetic.procedural_textures import ProceduralMaterial


class MeshAssembly:
    """Parts are scaled by `size` (half extents), rotated by `euler_angles` (XYZ, degrees) and moved to `position`.

    `mirror` also adds a part's reflection across x = 0. `resolution` is the segment count of a quarter circle.
    """

    def __init__(self, resolution: int = 4) -> None:
        self.resolution = resolution
        self.parts: list[Mesh] = []

    def add_grid(
        self,
        grid: Grid,
        material: ProceduralMaterial,
        position: ArrayLike = (0, 0, 0),
        size: ArrayLike = 1.0,
        euler_angles: ArrayLike | None = None,
        mirror: bool = False,
    ) -> None:
        points, normals = (array.reshape(-1, 3) for array in grid)
        faces = primitives.triangulate_grid(*grid[0].shape[:2])
        uv = None if material.texture is None else _compute_grid_uv(grid[0], material.is_cylindrical)
        colors = decode_srgb(material.color) if material.texture is None else 1.0
        scale = np.asarray(size, float)
        points, normals = points * scale, normalize_vectors(normals / scale)
        if euler_angles is not None:
            matrix = Rotation.from_euler("xyz", euler_angles, degrees=True).as_matrix()
            points, normals = points @ matrix.T, normals @ matrix.T
        points = points + np.asarray(position)
        instances = [(points, normals, faces)]
        if mirror:
            instances.append((points * (-1, 1, 1), normals * (-1, 1, 1), faces[:, ::-1]))
        for points, normals, faces in instances:
            face_corner_normals = normals.astype(np.float32).take(faces, axis=0)
            self.parts.append(
                Mesh.from_arrays(
                    points, faces, normals=face_corner_normals, colors=colors, uv=uv, texture=material.texture
                )
            )

    def add_superellipsoid(
        self,
        material: ProceduralMaterial,
        position: ArrayLike,
        size: ArrayLike,
        roundness: float | tuple[float, float] = 1.0,
        euler_angles: ArrayLike | None = None,
        mirror: bool = False,
    ) -> None:
        """Add a superellipsoid. `roundness` 1 is an ellipsoid and 0.1 a box; a pair is (profile, cross section)."""
        profile_exponent, section_exponent = roundness if isinstance(roundness, tuple) else (roundness, roundness)
        resolution = self.resolution + 2 if np.max(np.asarray(size)) > 0.5 else self.resolution - 1
        self.add_grid(
            primitives.create_superellipsoid(round(profile_exponent, 1), round(section_exponent, 1), resolution),
            material,
            position,
            size,
            euler_angles,
            mirror,
        )

    def add_tube(
        self, material: ProceduralMaterial, control_points: ArrayLike, radii: tuple[float, float], mirror: bool = False
    ) -> None:
        """Add a tube along the Bézier curve of `control_points` (K, 3), with its radius interpolated over `radii`."""
        points = np.asarray(control_points, float)[:, None]
        t = np.linspace(0, 1, 2 if len(points) == 2 else 2 * self.resolution)[:, None]
        while len(points) > 1:
            starts, ends = points[:-1], points[1:]
            points = (1 - t) * starts + t * ends
        self.add_grid(
            primitives.create_tube(points[0], np.linspace(*radii, len(t)), self.resolution), material, mirror=mirror
        )

    def build_mesh(self) -> Mesh:
        return Mesh.from_parts(self.parts)


def _compute_grid_uv(points: Floats, is_cylindrical: bool) -> Floats:
    """Return uv (rows * columns, 2) for a grid of `points`: a cylindrical mapping, or a planar projection along Z."""
    xy = points.reshape(-1, 3)[:, :2]
    uv = 0.01 + 0.98 * (xy - xy.min(0)) / np.maximum(np.ptp(xy, axis=0), 1e-6)
    if is_cylindrical:
        uv[:, 0] = np.tile(np.linspace(0, 1, points.shape[1]), len(points))
    return uv
