"""One view's maps with its camera, which may be orthographic or pinhole."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from acc3d.meshes import Floats, Indices
from acc3d.reconstruct.arrays import compute_dot, compute_norm, sample_bilinear
from acc3d.render.raycast import RenderBuffers, Scene
from acc3d.rigs.base import Camera

MAX_BUFFER_SIZE = 1024  # pixels


@dataclass(frozen=True)
class Projection:
    """A camera with an adjustable scale and principal point.

    Image coordinates are (down, right), from -0.5 to 0.5. Depth increases toward the camera, and is 0 at the origin.
    """

    rotation: Floats  # (3, 3), world to camera
    width: float  # that the image spans at depth 0
    inverse_distance: float  # 0 for an orthographic camera
    offset: Floats  # (2,), the image coordinates of the origin

    @classmethod
    def from_camera(cls, camera: Camera, unit_length: float = 1) -> Self:
        """Return the projection of `camera`, in a world whose lengths are divided by `unit_length`."""
        rotation = camera.rotation.astype(np.float32)
        return cls(rotation, camera.width / unit_length, unit_length / camera.distance, np.zeros(2, np.float32))

    def project_points(self, points: Floats) -> tuple[Floats, Floats]:
        """Return the image coordinates (N, 2) and the depths (N,) of world `points` (N, 3)."""
        x, y, depths = self.rotation @ points.T
        magnifications = 1 / self.compute_visible_widths(depths)
        return np.stack([self.offset[0] - y * magnifications, self.offset[1] + x * magnifications]).T, depths

    def unproject_points(self, coordinates: Floats, depths: Floats) -> Floats:
        """Return the world points (..., 3) at image `coordinates` (..., 2) and `depths` (...), which broadcast."""
        plane_points = ((coordinates - self.offset) * np.float32([-1, 1])) @ self.rotation[[1, 0]]
        return plane_points * self.compute_visible_widths(depths)[..., None] + depths[..., None] * self.rotation[2]

    def compute_visible_widths(self, depths: Floats) -> Floats:
        """Return the world length that the image spans at each of `depths`. It stays positive behind the camera."""
        return self.width * np.maximum(1 - depths * self.inverse_distance, 0.01)

    def compute_image_size(self, resolution: float) -> int:
        """Return the side in pixels, from 2 to `MAX_BUFFER_SIZE`, of an image with `resolution` pixels per unit."""
        return int(np.clip(resolution * self.width, 2, MAX_BUFFER_SIZE))

    def compute_view_cosines(self, points: Floats, normals: Floats) -> Floats:
        """Return the cosines (N,) between unit `normals` and the directions from `points` toward the camera."""
        if not self.inverse_distance:
            return normals @ self.rotation[2]
        directions = self.rotation[2] - points * np.float32(self.inverse_distance)
        return compute_dot(normals, directions) / compute_norm(directions)

    def adjust_image(self, scale: float, shift: Floats) -> Self:
        """Return the projection whose image coordinates are `scale` times this one's, plus `shift` (2,)."""
        return replace(self, width=self.width / scale, offset=(self.offset * scale + shift).astype(np.float32))


@dataclass(frozen=True)
class PosedView:
    """Square maps of any size each. Colors and normals are nearest-filled outside the silhouette."""

    projection: Projection
    silhouette_sdf: Floats  # (S, S), distance to the contour in image widths, positive inside
    colors: Floats  # (H, H, 3) in [0, 1]
    normals: Floats | None = None  # (N, N, 3), unit, in the world frame

    def sample_silhouette(self, points: Floats) -> Floats:
        """Return the signed world distances (N,) from `points` (N, 3) to the silhouette's cone, positive inside."""
        coordinates, depths = self.projection.project_points(points)
        return sample_image(self.silhouette_sdf, coordinates) * self.projection.compute_visible_widths(depths)


def sample_image(image: Floats, coordinates: Floats) -> Floats:
    """Sample a square `image` bilinearly at image `coordinates` (..., 2), clamped to its bounds."""
    return sample_bilinear(image, coordinates * len(image) + (len(image) - 1) / 2)


def compute_pixel_indices(coordinates: Floats, image_size: int) -> Indices:
    """Return the flat indices (N,) of the pixels that contain image `coordinates` (N, 2), clamped to the image."""
    rows, columns = np.clip((coordinates.T + 0.5) * image_size, 0, image_size - 1).astype(np.int32)
    return (rows * image_size + columns).astype(np.intp)


def sample_nearest(image: Floats, coordinates: Floats) -> Floats:
    """Return the pixels of a square `image` that contain the image `coordinates` (N, 2), clamped to its bounds."""
    return image.reshape(-1, *image.shape[2:]).take(compute_pixel_indices(coordinates, len(image)), axis=0)


def render_projection(scene: Scene, projection: Projection, image_size: int) -> RenderBuffers:
    """Return the coverage, depth and normals of `scene`, with one ray through the center of each pixel."""
    coordinates, depths = projection.project_points(scene.points.T)
    corners = np.stack([coordinates.min(axis=0), coordinates.max(axis=0)])
    (top, bottom), (left, right) = np.divmod(compute_pixel_indices(corners, image_size), image_size)
    rows, columns = np.mgrid[top : bottom + 1, left : right + 1].reshape(2, -1)
    pixels = (np.stack([rows, columns], axis=-1, dtype=np.float32) + 0.5) / image_size - 0.5
    near_depth = np.float32([depths.max() + 0.01])
    origins = projection.unproject_points(pixels, near_depth)
    hits = scene.cast_rays(origins, projection.unproject_points(pixels, near_depth - 1) - origins)
    shapes = [(image_size, image_size, *channels) for channels in ((), (), (3,), (3,))]
    buffers = RenderBuffers(*(np.zeros(shape, np.float32) for shape in shapes))
    hit_pixels = rows[hits.mask], columns[hits.mask]
    buffers.coverage[hit_pixels], buffers.normals[hit_pixels] = 1, hits.normals
    buffers.depth[hit_pixels] = near_depth - hits.distances
    return buffers
