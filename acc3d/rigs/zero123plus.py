"""Zero123++'s six pinhole cameras. Their azimuths are relative to the input camera, and their elevations absolute."""

import math
from dataclasses import replace

from acc3d.rigs.base import Camera, Rig


def _create_grid_cameras(elevations: tuple[float, float], field_of_view: float, width: float = 1) -> tuple[Camera, ...]:
    return tuple(Camera(str(index), 30 + 60 * index, elevations[index % 2], field_of_view, width) for index in range(6))


ZERO123PLUS_RIG = Rig(
    "zero123plus",
    _create_grid_cameras((20, -10), 30),
    normalization="sphere",
    input_elevations=(-20, 45),
    grid_shape=(3, 2),
)
# InstantMesh's fine-tuning fitted objects to a unit cube, and reconstructs them at a distance of 2.
ZERO123PLUS_WHITE_RIG = replace(
    ZERO123PLUS_RIG,
    name="zero123plus-white",
    cameras=_create_grid_cameras((20, -10), 30, width=4 * math.tan(math.radians(15))),
    normalization="cube",
)
# The camera distance of version 1.1 is not published. This assumes version 1.2's width at the origin.
ZERO123PLUS_V1_1_RIG = replace(ZERO123PLUS_RIG, name="zero123plus-v1.1", cameras=_create_grid_cameras((30, -20), 49.13))
