"""Six level orthographic cameras: Era3D's rig, and the rigs that tilt the same cameras with the input."""

from acc3d.cameras import AZIMUTHS
from acc3d.rigs.base import Camera, Rig

ERA3D_CAMERAS = tuple(Camera(name, azimuth) for name, azimuth in AZIMUTHS.items())

ERA3D_RIG = Rig("era3d", ERA3D_CAMERAS)
ALIGNED_RIG = Rig("aligned", ERA3D_CAMERAS, frame="input")
WONDER3D_RIG = Rig("wonder3d", ERA3D_CAMERAS, frame="input", crop_fraction=0.75)


def has_era3d_cameras(rig: Rig) -> bool:
    """Return whether `rig` has Era3D's six cameras, whatever its names, frame and normalization."""
    return rig.matches_cameras(ERA3D_RIG)
