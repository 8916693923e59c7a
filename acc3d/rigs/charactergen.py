"""CharacterGen's four level pinhole cameras, in the order of its files."""

import math

from acc3d.rigs.base import Camera, Rig

FIELD_OF_VIEW, DISTANCE = 40, 1.5
WIDTH = 2 * DISTANCE * math.tan(math.radians(FIELD_OF_VIEW / 2))
AZIMUTHS = {"back": 180, "front": 0, "left": 270, "right": 90}

CHARACTERGEN_RIG = Rig(
    "charactergen",
    tuple(Camera(name, azimuth, 0, FIELD_OF_VIEW, WIDTH) for name, azimuth in AZIMUTHS.items()),
    normalization="cube",
)
