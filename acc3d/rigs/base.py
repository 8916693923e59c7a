"""Cameras, and rigs of them, in the world frame of `acc3d.cameras`."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from acc3d.cameras import SENSOR_WIDTH_MM, compute_camera_rotation

POSE_TOLERANCE = 0.01  # degrees, or units of length


@dataclass(frozen=True)
class Camera:
    """A camera with a square image that looks at the origin, with +Y up and no roll. Angles are in degrees."""

    name: str
    azimuth: float  # from +Z toward +X
    elevation: float = 0.0  # positive from above
    field_of_view: float | None = None  # of a pinhole camera; None is orthographic
    width: float = 1.0  # of the square that it sees in the plane through the origin

    @property
    def rotation(self) -> NDArray[np.float64]:
        """The world-to-camera rotation (3, 3). Its rows are the right, up and backward axes."""
        return compute_camera_rotation(self.azimuth, self.elevation)

    @property
    def distance(self) -> float:
        """The distance from the origin, which is infinite for an orthographic camera."""
        if self.field_of_view is None:
            return math.inf
        return self.width / 2 / math.tan(math.radians(self.field_of_view / 2))

    @property
    def focal_length(self) -> float | None:
        """The focal length in mm, on a sensor of `SENSOR_WIDTH_MM`, or None for an orthographic camera."""
        return None if self.field_of_view is None else SENSOR_WIDTH_MM * self.distance / self.width

    @property
    def is_frontal(self) -> bool:
        """Whether the camera is on the +Z axis."""
        return self.azimuth % 360 == 0 and self.elevation == 0

    def project_points(self, points: NDArray[np.floating], image_size: int) -> NDArray[np.floating]:
        """Project world `points` (..., 3) to (row, column), with integer coordinates at pixel centers."""
        x, y, z = np.moveaxis(points @ self.rotation.T, -1, 0)
        visible_width = self.width * (1 - z / self.distance)
        return (np.stack([-y, x], axis=-1) / visible_width[..., None] + 0.5) * image_size - 0.5

    def matches_pose(self, other: "Camera") -> bool:
        """Return whether `other` takes the same image, whatever its name."""
        differences = (
            (self.azimuth - other.azimuth + 180) % 360 - 180,
            self.elevation - other.elevation,
            (self.field_of_view or 0) - (other.field_of_view or 0),
            self.width - other.width,
        )
        return max(map(abs, differences)) <= POSE_TOLERANCE


@dataclass(frozen=True)
class Rig:
    """A named, ordered set of cameras, and how an object and its input image are placed relative to them.

    In the "level" frame, +Y is the object's own up axis. The input camera has azimuth 0, an elevation within
    `input_elevations` and any lens, and the object is scaled so that its `normalization` measure is 1: the diagonal of
    its bounding box, the diameter of its bounding sphere, or the longest side of its bounding box.

    In the "input" frame, the first camera is the input camera, so the rig tilts with the input. The object's longer
    side spans `crop_fraction` of that view.
    """

    name: str
    cameras: tuple[Camera, ...]
    frame: Literal["level", "input"] = "level"
    normalization: Literal["diagonal", "sphere", "cube"] = "diagonal"
    input_elevations: tuple[float, float] = (-20, 40)
    crop_fraction: float = 52 / 64
    grid_shape: tuple[int, int] | None = None  # rows and columns, where the views are generated as one image

    @property
    def view_names(self) -> tuple[str, ...]:
        return tuple(camera.name for camera in self.cameras)

    @property
    def is_aligned(self) -> bool:
        """Whether the first view overlays the input image."""
        return self.frame == "input"

    @cached_property
    def rotations(self) -> NDArray[np.float64]:
        """The world-to-camera rotation (V, 3, 3) of each camera. It is read-only."""
        rotations = np.stack([camera.rotation for camera in self.cameras])
        rotations.flags.writeable = False
        return rotations

    @property
    def bounding_radius(self) -> float:
        """In the "level" frame, the maximum distance of a normalized object's points from the origin."""
        return math.sqrt(3) / 2 if self.normalization == "cube" else 0.5

    def can_fill_view(self, camera: Camera) -> bool:
        """Return whether a normalized object can cover the corners of the view of `camera`, and leave no background."""
        half_diagonal = camera.width / math.sqrt(2)
        corner_ray_distance = half_diagonal / math.hypot(1, half_diagonal / camera.distance)
        return not self.is_aligned and corner_ray_distance < self.bounding_radius

    def matches_cameras(self, other: "Rig") -> bool:
        """Return whether `other` has the same cameras in the same order, so that its views can train this rig."""
        if self.cameras is other.cameras:
            return True
        return len(self.cameras) == len(other.cameras) and all(map(Camera.matches_pose, self.cameras, other.cameras))
