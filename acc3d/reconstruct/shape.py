"""The geometry stages, and the resolution of each."""

import numpy as np

from acc3d.meshes import Floats
from acc3d.reconstruct.align import optimize_alignment
from acc3d.reconstruct.arrays import blur_volume
from acc3d.reconstruct.cavity import carve_cavity
from acc3d.reconstruct.fuse import fuse_depth_maps
from acc3d.reconstruct.grid import VoxelGrid
from acc3d.reconstruct.maps import ViewMaps
from acc3d.reconstruct.mesh import Mesh
from acc3d.reconstruct.refine import refine_mesh, smooth_mesh
from acc3d.reconstruct.sheets import close_sheet_holes
from acc3d.reconstruct.simplify import simplify_mesh
from acc3d.reconstruct.solid import connect_components, fill_cavities, restore_missing_parts
from acc3d.reconstruct.stereo import DepthMaps, estimate_depths

# In the bounding box, to limit time and memory. A thin object gets smaller cells. The accuracy of warped views is
# limited by their registration, so more cells would not improve it.
MAX_CELL_COUNT, MAX_WARPED_CELL_COUNT = 2.2e6, 1.3e6
ALIGNMENT_THRESHOLD = 0.0004  # view widths: views with a lower mismatch were rendered, and need no alignment
ALIGNMENT_SCALES = (0.33, 0.33, 0.5)
MAX_BLUR_SIGMA = 0.022  # view widths: the smoothing of the field when `DepthMaps.inconsistency` is 1


def align_maps(maps: ViewMaps) -> ViewMaps:
    """Return the registered `maps`, or `maps` itself if its silhouette mismatch is below `ALIGNMENT_THRESHOLD`."""
    if maps.silhouette_mismatch < ALIGNMENT_THRESHOLD:
        return maps
    max_resolution = _compute_max_resolution(maps)
    image_sizes = [min(int(scale * max_resolution), round(1 / maps.pixel_width)) for scale in ALIGNMENT_SCALES]
    return optimize_alignment(maps, image_sizes)


def compute_depth_maps(maps: ViewMaps) -> DepthMaps:
    """Return depth maps from stereo matching, at a resolution limited by `maps.min_feature_size`."""
    image_size = min(_compute_max_resolution(maps), int(1.25 / maps.min_feature_size))
    return estimate_depths(maps.resample_maps(image_size), feature_noise=0.05 + 30 * maps.silhouette_mismatch)


def build_dense_mesh(maps: ViewMaps, depth_maps: DepthMaps, open_top: bool) -> Mesh:
    """Return a dense watertight mesh, which is hollowed from above if `open_top` is set."""
    grid = VoxelGrid.from_maps(maps, min(_compute_max_resolution(maps), int(2 / maps.min_feature_size)))
    visual_hull = grid.compute_visual_hull(maps)
    sigma = (maps.min_feature_size / 2 + MAX_BLUR_SIGMA * depth_maps.inconsistency**3) * grid.size
    field = _blur_field(fuse_depth_maps(maps, depth_maps, grid, visual_hull), sigma)
    restore_missing_parts(field, visual_hull, maps, depth_maps, grid)
    field = _blur_field(field, MAX_BLUR_SIGMA / 2 * depth_maps.inconsistency**3 * grid.size)
    close_sheet_holes(field, visual_hull, grid.size)
    connect_components(field, visual_hull)
    return grid.extract_surface(fill_cavities(carve_cavity(field) if open_top else field))


def fit_mesh(mesh: Mesh, maps: ViewMaps, max_faces: int) -> Mesh:
    """Simplify a dense `mesh` to at most `max_faces`, and refine it against `maps`."""
    return refine_mesh(simplify_mesh(smooth_mesh(mesh, 2), max_faces), maps, 3 if maps.is_warped else 4)


def _blur_field(field: Floats, sigma: float) -> Floats:
    return blur_volume(field, sigma) if sigma > 0.6 else field


def _compute_max_resolution(maps: ViewMaps) -> int:
    """Return the highest resolution, in cells per view width, within `MAX_CELL_COUNT` and `maps.size`."""
    volume = np.prod(np.ptp(maps.compute_bounds(margin=0.01), axis=0))
    max_cell_count = MAX_WARPED_CELL_COUNT if maps.is_warped else MAX_CELL_COUNT
    return int(min(maps.size, (max_cell_count / volume) ** (1 / 3)))
