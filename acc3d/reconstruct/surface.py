"""Reconstruction of a detailed surface, and of its colors, from views. `asset.py` builds the output from it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from acc3d.meshes import Floats
from acc3d.reconstruct import shape
from acc3d.reconstruct.any_rig import stages
from acc3d.reconstruct.any_rig.preparation import prepare_posed_views, substitute_normal_alpha
from acc3d.reconstruct.arrays import compute_dot, resize_image
from acc3d.reconstruct.checks import describe_unsupported_views, load_validated_views, supports_row_matching
from acc3d.reconstruct.decoding import prepare_maps
from acc3d.reconstruct.edits import describe_front_mismatch, fill_erased_patches, merge_front_edits
from acc3d.reconstruct.maps import ViewMaps
from acc3d.reconstruct.mesh import Mesh
from acc3d.reconstruct.parallel import map_in_threads
from acc3d.reconstruct.posed_view import PosedView, Projection, render_projection
from acc3d.reconstruct.raycast_scene import build_scene
from acc3d.reconstruct.texture import ViewProjector
from acc3d.reconstruct.timing import StageTimer
from acc3d.render.raycast import RenderBuffers
from acc3d.rigs.era3d import ERA3D_CAMERAS
from acc3d.view_import.api import ImportedViews
from acc3d.views import Views


class SurfaceShader(Protocol):
    """The appearance of a surface. Points are on `Surface.mesh`, or within about a pixel of it."""

    def compute_vertex_colors(self, mesh: Mesh) -> Floats:
        """Return sRGB colors (V, 3) in [0, 1] for every vertex of `mesh`, including those that no view shows."""

    def shade_points(self, points: Floats, normals: Floats, fallback_colors: Floats) -> tuple[Floats, Floats]:
        """Return the sRGB colors and the unit detail normals at `points`. All arrays are float32 (N, 3).

        A point that no view shows gets its `fallback_colors` and `normals`. Several threads may call this at once.
        """


@dataclass(frozen=True)
class Surface:
    """A detailed watertight mesh with +Y up and its front toward +Z, in view widths, and its appearance."""

    mesh: Mesh
    shader: SurfaceShader
    image_size: int  # of the color views, which sets the default texture size
    front_scale: float  # the texel density of the front, relative to the other sides
    compute_disagreement: Callable[[Mesh], dict[str, Any]]  # between the views and `mesh`, or a mesh derived from it
    report: dict[str, Any]  # further entries of the report of `mesh_views`


class _Reconstruction(NamedTuple):
    mesh: Mesh
    registered_views: list[PosedView]  # which texture the mesh
    reference_views: list[PosedView]  # the unwarped images, which the mesh is compared with


def reconstruct_surface(source: ImportedViews, timer: StageTimer, *, face_count: int, open_top: bool) -> Surface:
    """Return the surface that `source` shows. A mesh of at most `face_count` faces needs no further simplification."""
    with timer.time_stage("read"):
        input_path = source.directory / "input.png" if source.directory else None
        views = load_validated_views(source)
        is_row_matched = supports_row_matching(views)
        edited_views = fill_erased_patches(views) if is_row_matched else substitute_normal_alpha(views)
        front_mismatch = describe_front_mismatch(edited_views)
        front = None if front_mismatch else merge_front_edits(edited_views, input_path).front
        views = replace(edited_views if is_row_matched else views, front=front)
    mesh, registered_views, reference_views = (
        _reconstruct_from_rows(views, timer, face_count, open_top)
        if is_row_matched
        else _reconstruct_from_any_rig(views, source.paths, timer, face_count, open_top)
    )
    with timer.time_stage("texture"):
        render_buffers = _render_views(mesh, registered_views)
        pixel_width = 1 / min(views.size, len(registered_views[0].silhouette_sdf))
        shader = ViewProjector.from_views(registered_views, render_buffers, pixel_width)

    def compute_disagreement(output_mesh: Mesh) -> dict[str, Any]:
        output_buffers = render_buffers if output_mesh is mesh else _render_views(output_mesh, registered_views)
        return _compute_disagreement(views.rig.view_names, reference_views, output_buffers)

    front_scale = float(np.clip(len(registered_views[0].colors) / len(registered_views[1].colors), 1, 2))
    return Surface(mesh, shader, views.size, front_scale, compute_disagreement, {"front_mismatch": front_mismatch})


def can_reconstruct(views: Views) -> bool:
    """Return whether `mesh_views` supports the cameras of `views`."""
    return describe_unsupported_views(views.rig) is None


def _reconstruct_from_rows(views: Views, timer: StageTimer, face_count: int, open_top: bool) -> _Reconstruction:
    """Match the rows of Era3D's 12 images."""
    with timer.time_stage("read"):
        unaligned_maps = prepare_maps(views)
    with timer.time_stage("align"):
        maps = shape.align_maps(unaligned_maps)
    with timer.time_stage("match"):
        depth_maps = shape.compute_depth_maps(maps)
    with timer.time_stage("fuse"):
        mesh = shape.build_dense_mesh(maps, depth_maps, open_top)
    with timer.time_stage("fit"):
        mesh = shape.fit_mesh(mesh, maps, face_count)
    return _Reconstruction(mesh, _pose_maps(maps), _pose_maps(unaligned_maps))


def _reconstruct_from_any_rig(
    views: Views, paths: Sequence[Path], timer: StageTimer, face_count: int, open_top: bool
) -> _Reconstruction:
    with timer.time_stage("read"):
        posed_views = prepare_posed_views(views)
    mesh, posed_views = stages.reconstruct_mesh(
        posed_views, paths, timer, is_first_fixed=views.rig.is_aligned, face_count=face_count, open_top=open_top
    )
    return _Reconstruction(mesh, posed_views, posed_views)


def _pose_maps(maps: ViewMaps) -> list[PosedView]:
    projections = map(Projection.from_camera, ERA3D_CAMERAS)
    return list(map(PosedView, projections, maps.silhouette_sdfs, maps.colors, maps.normals))


def _render_views(mesh: Mesh, views: list[PosedView]) -> list[RenderBuffers]:
    scene = build_scene(mesh, smooth_shading=True)
    return map_in_threads(lambda view: render_projection(scene, view.projection, len(view.silhouette_sdf)), views)


def _compute_disagreement(
    view_names: Sequence[str], views: list[PosedView], render_buffers: list[RenderBuffers]
) -> dict[str, Any]:
    """Return the silhouette IoU, and the mean normal angle in degrees or None, between `render_buffers` and `views`."""
    view_metrics: dict[str, dict[str, Any]] = {}
    for view_name, view, buffers in zip(view_names, views, render_buffers, strict=True):
        intersection, union = buffers.mask & (view.silhouette_sdf > 0), buffers.mask | (view.silhouette_sdf > 0)
        normal_degrees = None
        if view.normals is not None:
            normals = resize_image(view.normals, len(intersection))
            cosines = compute_dot(normals[intersection], buffers.normals[intersection])
            angles = np.degrees(np.arccos(np.clip(cosines, -1, 1)))
            normal_degrees = round(float(angles.mean()), 2) if intersection.any() else 90.0
        silhouette_iou = round(float(intersection.sum() / union.sum()), 4)
        view_metrics[view_name] = {"silhouette_iou": silhouette_iou, "normal_degrees": normal_degrees}
    means = {
        key: None if value is None else round(float(np.mean([metrics[key] for metrics in view_metrics.values()])), 4)
        for key, value in view_metrics[view_names[0]].items()
    }
    return means | {"views": view_metrics}
