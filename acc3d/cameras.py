"""The world coordinate frame, the encoding of normals, and the constants of Era3D's six cameras.

The world frame is glTF's: +X right, +Y up, +Z toward the front camera. It equals the front camera's frame, which all
normal maps use. Era3D's cameras are orthographic and level, look at the origin, and have a square view volume of width
1. A point therefore projects to the same row in every view. Code for any cameras takes an `acc3d.rigs.base.Rig`.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Degrees from the front camera, counter-clockwise seen from above: "right" looks from +X.
AZIMUTHS = {"front": 0, "front_right": 45, "right": 90, "back": 180, "left": 270, "front_left": 315}
VIEWS = tuple(AZIMUTHS)
DOMAINS = ("normal", "color")  # an object's 12 images are its six normal maps, then its six color views
IMAGES_PER_OBJECT = len(DOMAINS) * len(VIEWS)

SENSOR_WIDTH_MM = 32  # a focal length f means a camera at f / 32 times the width that it sees at the origin

Z_UP_TO_Y_UP = np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]])  # a rotation, which maps a -Y front to +Z


def compute_camera_rotation(azimuth: float, elevation: float = 0) -> NDArray[np.float64]:
    """Return the world-to-camera rotation (3, 3) for angles in degrees. Rows: the right, up and backward axes."""
    theta, phi = np.radians([azimuth, elevation])
    right = np.array([np.cos(theta), 0, -np.sin(theta)])
    backward = np.array([np.sin(theta) * np.cos(phi), np.sin(phi), np.cos(theta) * np.cos(phi)])
    return np.stack([right, np.cross(backward, right), backward])


ROTATIONS = np.stack([compute_camera_rotation(azimuth) for azimuth in AZIMUTHS.values()])  # (6, 3, 3)


def compute_pixel_centers(image_size: int) -> NDArray[np.float64]:
    """Return the camera-frame x of each column's center. The y of each row is its negation: row 0 is on top."""
    return (np.arange(image_size) + 0.5) / image_size - 0.5


def project_to_pixels(points: NDArray[np.floating], image_size: int) -> NDArray[np.floating]:
    """Project camera-frame `points` (..., 3) to (row, column), with integer coordinates at pixel centers."""
    return (np.stack([-points[..., 1], points[..., 0]], axis=-1) + 0.5) * image_size - 0.5


def encode_normals(normals: Any) -> Any:
    """Map unit `normals`, an array or a tensor, to RGB in [0, 1]."""
    return (normals + 1) / 2


def decode_normals(rgb: NDArray[np.uint8 | np.floating]) -> NDArray[np.float32]:
    """Map 8-bit `rgb` (..., 3) to vectors, without normalizing: generated ones are short, and white has length 1.73."""
    return rgb.astype(np.float32) / np.float32(127.5) - np.float32(1)


def compute_pose_target(elevation: float, focal_length: float | None) -> tuple[float, float]:
    """Return Era3D's regression target for an input camera with `elevation` in degrees and `focal_length` in mm.

    The target is the elevation in radians, and 24 / `focal_length`, or 0 for an orthographic camera.
    """
    return math.radians(elevation), 24 / focal_length if focal_length else 0.0


def compute_front_frame_rotations(
    camera_rotations: NDArray[np.float64], source_frame: str, azimuth: float = 0
) -> NDArray[np.float64]:
    """Return each view's rotation (V, 3, 3) of normals from `source_frame` to the front camera's frame.

    `source_frame` is "front", "own" (that of the view's entry in `camera_rotations`), or "world": a Z-up frame in which
    the front camera is `azimuth` degrees from the -Y axis.
    """
    matrices = {
        "front": np.eye(3),
        "own": camera_rotations.transpose(0, 2, 1),
        "world": compute_camera_rotation(azimuth) @ Z_UP_TO_Y_UP,
    }
    return np.broadcast_to(matrices[source_frame], camera_rotations.shape)


def rotate_normal_map(rgb: NDArray[np.uint8], matrix: NDArray[np.floating]) -> NDArray[np.uint8]:
    """Return the 8-bit normal map `rgb` (..., 3) with each vector multiplied by `matrix` (3, 3)."""
    rotated = decode_normals(rgb) @ matrix.T.astype(np.float32)
    return np.rint(encode_normals(rotated).clip(0, 1) * 255).astype(np.uint8)
