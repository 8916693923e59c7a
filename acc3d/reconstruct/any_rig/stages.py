"""The geometry stages for any rig."""

from collections.abc import Sequence

from acc3d.reconstruct.any_rig.field import estimate_field
from acc3d.reconstruct.any_rig.refinement import refine_surface
from acc3d.reconstruct.any_rig.registration import (
    MAX_CONSISTENT_MISMATCH,
    dilate_silhouettes,
    register_views,
    repair_silhouettes,
)
from acc3d.reconstruct.cavity import carve_cavity
from acc3d.reconstruct.mesh import Mesh
from acc3d.reconstruct.posed_view import PosedView
from acc3d.reconstruct.refine import smooth_mesh
from acc3d.reconstruct.simplify import simplify_mesh
from acc3d.reconstruct.solid import connect_components, fill_cavities
from acc3d.reconstruct.timing import StageTimer

STRUT_MARGIN = 2  # in cells: how much farther outside the hull a strut between two components may run
TOLERANCE_RATIO = 4  # of the silhouettes' tolerance to their mismatch


def reconstruct_mesh(
    views: Sequence[PosedView],
    labels: Sequence[object],
    timer: StageTimer,
    *,
    is_first_fixed: bool,
    face_count: int,
    open_top: bool,
) -> tuple[Mesh, list[PosedView]]:
    """Return a watertight mesh of at most `face_count` faces, and `views` with their refined cameras.

    `labels` name the views in error messages.
    """
    with timer.time_stage("align"):
        views, mismatch = register_views(views, labels, is_first_fixed)
        tolerance = TOLERANCE_RATIO * mismatch if mismatch > MAX_CONSISTENT_MISMATCH else 0.0
        hull_views = repair_silhouettes(dilate_silhouettes(views, tolerance)) if tolerance else views
    with timer.time_stage("match"):
        grid, field, hull = estimate_field(hull_views, tolerance)
    with timer.time_stage("fuse"):
        connect_components(field, hull + STRUT_MARGIN)
        field = fill_cavities(carve_cavity(field) if open_top else field)
        mesh = grid.extract_surface(field)
    with timer.time_stage("fit"):
        mesh = refine_surface(smooth_mesh(mesh, 3), views, grid, field > 0, tolerance)
        return simplify_mesh(mesh, face_count), views
