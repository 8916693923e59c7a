"""The axes, the unit and the origin of each output format."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from acc3d.cameras import Z_UP_TO_Y_UP
from acc3d.mesh_options import PRINT_FORMATS, MeshOptions
from acc3d.meshes import Floats
from acc3d.reconstruct.mesh import Mesh

METER_FORMATS = (".glb", ".usdz")
UNITLESS_FORMATS = (".obj", ".ply")  # written in the unit of the option that sets the size


@dataclass(frozen=True)
class Placement:
    """The transform from view widths with +Y up to the coordinates of a file."""

    origin: Floats  # (3,), in view widths
    matrix: Floats  # (3, 3), applied to row vectors. It rotates only for formats that store no vertex normals

    @classmethod
    def from_options(cls, mesh: Mesh, options: MeshOptions, suffix: str) -> Self:
        """Return the placement that gives `mesh` the size and the origin of `options` in the format `suffix`."""
        millimeters_per_unit = options.compute_scale(suffix, mesh.extents.tolist())
        is_in_meters = suffix in METER_FORMATS or (suffix in UNITLESS_FORMATS and options.height is not None)
        scale = 1.0 if millimeters_per_unit is None else millimeters_per_unit / (1000 if is_in_meters else 1)
        (left, bottom, back), (right, top, front) = mesh.bounds
        center_x, center_y, center_z = (left + right) / 2, (bottom + top) / 2, (back + front) / 2
        origins = {
            None: (left, bottom, front) if suffix in PRINT_FORMATS else (0, 0, 0),
            "base": (center_x, bottom, center_z),
            "center": (center_x, center_y, center_z),
        }
        return cls(np.array(origins[options.origin]), scale * (Z_UP_TO_Y_UP if suffix in PRINT_FORMATS else np.eye(3)))

    def transform_points(self, points: Floats) -> Floats:
        return (points - self.origin) @ self.matrix
