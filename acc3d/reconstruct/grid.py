"""The voxel grid of the reconstruction. A field on it has axes (y, z, x), is in cells and is positive inside."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from skimage.measure import marching_cubes

from acc3d.cameras import project_to_pixels
from acc3d.meshes import Floats
from acc3d.reconstruct.arrays import Mask, sample_bilinear
from acc3d.reconstruct.maps import OPPOSITE_VIEWS, ROTATIONS, ViewMaps
from acc3d.reconstruct.mesh import Mesh


@dataclass(frozen=True)
class VoxelGrid:
    x: Floats
    y: Floats
    z: Floats
    size: int  # cells per view width

    @classmethod
    def from_maps(cls, maps: ViewMaps, resolution: int) -> Self:
        minimum, maximum = maps.compute_bounds(margin=2.5 / resolution + float(maps.silhouette_tolerances.max()))
        x, y, z = (
            np.arange(a, b + 1 / resolution, 1 / resolution, dtype=np.float32)
            for a, b in zip(minimum, maximum, strict=True)
        )
        return cls(x, y, z, resolution)

    def get_cell_positions(self, cell_mask: Mask) -> Floats:
        """Return the world positions (N, 3) of the cells in `cell_mask`."""
        iy, iz, ix = np.nonzero(cell_mask)
        return np.stack([self.x[ix], self.y[iy], self.z[iz]], axis=-1)

    def compute_visual_hull(self, maps: ViewMaps) -> Floats:
        """Return the field of the intersection of the six silhouettes, each dilated by its tolerance.

        A silhouette with a tolerance includes the opposite one, which keeps a thin part that they displace.
        """
        sample_count = 2 * maps.size
        sample_x = (np.arange(sample_count) + 0.5) / sample_count - 0.5
        pixel_coordinates = project_to_pixels(np.stack(np.meshgrid(sample_x, self.y), axis=-1), maps.size)
        visual_hull = np.full((len(self.y), len(self.z), len(self.x)), np.inf, np.float32)
        silhouette_sdfs = list(maps.silhouette_sdfs)
        for a, b in OPPOSITE_VIEWS.items():
            if maps.silhouette_tolerances[a] > 0:
                own_sdf, opposite_sdf = maps.silhouette_sdfs[a], maps.silhouette_sdfs[b, :, ::-1]
                union_sdf = np.maximum(own_sdf, opposite_sdf)
                silhouette_sdfs[a] = union_sdf
        for silhouette_sdf, tolerance, (right, _, _) in zip(
            silhouette_sdfs, maps.silhouette_tolerances, ROTATIONS, strict=True
        ):
            columns = ((self.x * right[0] + self.z[:, None] * right[2] + 0.5) * sample_count).astype(np.intp)
            distances = (sample_bilinear(silhouette_sdf, pixel_coordinates) + tolerance) * self.size
            np.minimum(visual_hull, distances.take(columns, axis=1, mode="clip"), out=visual_hull)
        return visual_hull

    def extract_surface(self, field: Floats) -> Mesh:
        """Return the zero level set of `field` in world coordinates, by marching cubes."""
        vertices, faces, *_ = marching_cubes(np.pad(field, 1, constant_values=-1), 0)
        origin = np.array([self.x[0], self.y[0], self.z[0]], float)
        return Mesh((vertices[:, [2, 0, 1]].astype(float) - 1) / self.size + origin, faces[:, ::-1].astype(np.intp))
