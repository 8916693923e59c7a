"""Random rotations, scales and color changes of an object, for its additional view sets."""

import numpy as np

from acc3d.cameras import compute_camera_rotation
from acc3d.meshes import Floats
from acc3d.rigs.base import Rig

UNTILTED_PROBABILITY = 0.45  # for an aligned rig: the probability that a rotation has no elevation or roll


def sample_rotation(rng: np.random.Generator, rig: Rig, front_probability: float = 0.0) -> Floats:
    """Sample a rotation (3, 3). An aligned rig adds a handheld camera's tilt, and favors the object's own axes.

    `front_probability` is the additional probability of a near-frontal azimuth, for objects with a known front.
    """
    azimuth = rng.uniform(0, 360)
    if rng.random() < front_probability:
        azimuth = rng.normal(0, 22)
    elif rig.is_aligned and rng.random() < 0.5:
        azimuth = 90 * rng.integers(4) + rng.normal(0, rng.choice([2, 10]))
    if not rig.is_aligned or rng.random() < UNTILTED_PROBABILITY:
        return compute_camera_rotation(azimuth)
    elevation = rng.uniform(-10, 30) if rng.random() < 0.85 else rng.uniform(-20, 50)
    roll = np.radians(rng.normal(0, 3))
    roll_matrix = np.array([[np.cos(roll), -np.sin(roll), 0], [np.sin(roll), np.cos(roll), 0], [0, 0, 1]])
    return roll_matrix @ compute_camera_rotation(azimuth, elevation)


def sample_scale_matrix(rng: np.random.Generator) -> Floats:
    """Sample a per-axis scale matrix (3, 3), which mirrors X with probability 0.5."""
    return np.diag(np.exp(rng.uniform(-0.3, 0.3, 3)) * [rng.choice([-1, 1]), 1, 1])


def sample_color_transform(rng: np.random.Generator) -> Floats:
    """Sample an affine sRGB transform (4, 3) that changes hue, saturation, brightness and color cast."""
    gray_projection = np.full((3, 3), 1 / 3)
    angle = rng.uniform(0, 2 * np.pi) if rng.random() < 0.7 else 0
    hue_rotation = np.cos(angle) * (np.eye(3) - gray_projection) + np.sin(angle) * np.cross(
        np.eye(3), np.full(3, 3**-0.5)
    )
    matrix = (gray_projection + rng.uniform(0.4, 1.25) * hue_rotation) * np.exp(
        rng.normal(0, 0.18) + rng.normal(0, 0.05, 3)
    )
    return np.vstack([matrix, np.full(3, rng.uniform(-0.03, 0.1))]).astype(np.float32)
