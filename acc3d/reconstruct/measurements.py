"""The size, the volume, the thinnest wall and the overhang of a mesh."""

from typing import Any

import numpy as np

from acc3d.reconstruct.mesh import Mesh
from acc3d.reconstruct.walls import measure_walls

OVERHANG_DEGREES = 45  # from the vertical
BED_TOLERANCE = 1e-3  # of the height; faces this close to the lowest point lie on the bed


def measure_solid(mesh: Mesh, millimeters_per_unit: float) -> dict[str, Any]:
    """Return the entries of the report that describe `mesh`, which has +Y up, as a physical object."""
    width, height, depth = mesh.extents * millimeters_per_unit
    is_on_bed = mesh.triangles[..., 1].max(axis=1) < mesh.bounds[0, 1] + BED_TOLERANCE * mesh.extents[1]
    is_downward = mesh.face_normals[:, 1] < -np.sin(np.radians(OVERHANG_DEGREES)) - 1e-6
    measurements = {
        "volume_mm3": mesh.volume * millimeters_per_unit**3,
        "thinnest_wall_mm": measure_walls(mesh).thicknesses.min() * millimeters_per_unit,
        "overhang_fraction": mesh.areas[is_downward & ~is_on_bed].sum() / mesh.areas.sum(),
        "base_area_mm2": mesh.areas[is_downward & is_on_bed].sum() * millimeters_per_unit**2,
    }
    size = {"width": width, "height": height, "depth": depth}
    return {"size_mm": _round_values(size), **_round_values(measurements)}


def _round_values(values: dict[str, Any]) -> dict[str, float]:
    return {name: float(f"{value:.6g}") for name, value in values.items()}
