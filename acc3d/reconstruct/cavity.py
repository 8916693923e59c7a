"""Hollow a solid from above, for `open_top`. Zero-elevation cameras cannot see a cavity, so its walls are inferred."""

import numpy as np
from scipy import ndimage

from acc3d.errors import Acc3DError
from acc3d.meshes import Floats
from acc3d.reconstruct.arrays import Mask

WALL_FRACTION = 0.035  # wall thickness, over the largest inscribed radius of a horizontal slice
MIN_WALL_THICKNESS = 2  # in cells
RIM_FRACTION = 0.12  # of the largest inscribed radius: the rim is the widest slice within this distance of the top
HANDLE_FRACTION = 0.4  # a part stays solid if its inscribed radius is under this fraction of its slice's


def carve_cavity(field: Floats) -> Floats:
    """Return `field` (y, z, x), in cells and positive inside, minus a cavity that opens at the top."""
    occupancy = field > 0
    slice_indices = np.flatnonzero(occupancy.any(axis=(1, 2)))
    body, radii = np.zeros_like(occupancy), np.zeros(len(occupancy))
    for slice_index in slice_indices:
        body[slice_index], radii[slice_index] = _remove_handles(occupancy[slice_index])
    top_indices = slice_indices[-max(3, round(RIM_FRACTION * radii.max())) :]
    rim_index = top_indices[radii[top_indices] > radii[top_indices].max() - 1][-1]
    body[rim_index:] = body[rim_index]  # extrude to the top of the grid, so that the cavity is open

    wall_thickness = max(WALL_FRACTION * radii.max(), MIN_WALL_THICKNESS)
    depth = ndimage.distance_transform_edt(body).astype(np.float32) - 0.5
    cavity = ndimage.gaussian_filter(depth - wall_thickness, 1.5, mode="nearest")
    if cavity[rim_index].max() < 1:
        raise Acc3DError("cannot hollow the object: its top is too narrow for an opening. Omit --open-top")
    return np.minimum(field, -cavity)


def _remove_handles(section: Mask) -> tuple[Mask, float]:
    """Return the morphological opening of a horizontal `section` (z, x), and its inscribed radius in cells."""
    section = ndimage.binary_fill_holes(section)
    depth = ndimage.distance_transform_edt(section)
    opening_radius = HANDLE_FRACTION * depth.max()
    return section & (ndimage.distance_transform_edt(depth <= opening_radius) <= opening_radius + 1), depth.max()
