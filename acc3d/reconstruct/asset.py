"""Build the meshes and textures to be written from a reconstructed surface."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from acc3d.mesh_options import PRINT_FORMATS, TEXTURED_FORMATS, VERTEX_COLOR_FORMATS, MeshOptions
from acc3d.reconstruct.atlas import unwrap_uv
from acc3d.reconstruct.bake import Textures, bake_textures, bake_vertex_colors
from acc3d.reconstruct.decimate import decimate_mesh
from acc3d.reconstruct.mesh import Mesh
from acc3d.reconstruct.simplify import simplify_mesh, subdivide_mesh
from acc3d.reconstruct.surface import Surface
from acc3d.reconstruct.timing import StageTimer

LOW_FACE_BUDGET = 10_000  # below it, the slower `decimate_mesh` gives a visibly better shape than `simplify_mesh`
MAX_DECIMATION_FACES = 30_000
MIN_SHAPE_FACES, MIN_SUBDIVISION_FACES = 1000, 4000  # with vertex colors; the first has priority
MAX_BOUNDS_CORRECTION = 0.03  # of an extent; a level that differs by more has lost a part, and is not stretched


@dataclass(frozen=True)
class Asset:
    """The levels of detail, from the most detailed, with +Y up and in view widths."""

    levels: tuple[Mesh, ...]
    textures: Textures | None = None
    vertex_colors: NDArray[np.uint8] | None = None  # (V, 3), of the only level

    @property
    def mesh(self) -> Mesh:
        return self.levels[0]


def build_asset(
    surface: Surface, options: MeshOptions, suffix: str, timer: StageTimer, needs_textures: bool = False
) -> Asset:
    """Return what the format `suffix` stores. With `needs_textures`, textures are baked for any format."""
    with timer.time_stage("simplify"):
        levels = _build_levels(surface.mesh, options, suffix)
    textures = vertex_colors = None
    if needs_textures or suffix in TEXTURED_FORMATS:
        with timer.time_stage("unwrap"):
            texture_size = options.texture_size or _choose_texture_size(surface.image_size, len(levels))
            atlas = unwrap_uv(levels, texture_size, surface.front_scale, can_grow=options.texture_size is None)
        with timer.time_stage("texture"):
            textures = bake_textures(surface, atlas, levels[0].bounds[0, 1] if options.flat_base else None)
    if suffix in VERTEX_COLOR_FORMATS:
        with timer.time_stage("texture"):
            vertex_colors = bake_vertex_colors(surface, levels[0])
    return Asset(tuple(levels), textures, vertex_colors)


def _choose_texture_size(image_size: int, level_count: int) -> int:
    return 1024 + 512 * (image_size > 640) + 512 * (level_count > 1)


def _build_levels(source_mesh: Mesh, options: MeshOptions, suffix: str) -> list[Mesh]:
    levels: list[Mesh] = []
    is_edited = options.flat_base or options.min_wall_thickness is not None
    for max_faces in options.face_counts:
        shape_faces = _count_shape_faces(max_faces) if suffix in VERTEX_COLOR_FORMATS else max_faces
        mesh = source_mesh if is_edited else _reduce_mesh(source_mesh, shape_faces)
        if is_edited or (suffix in PRINT_FORMATS and mesh.shell_labels.any()):
            mesh = _prepare_for_printing(source_mesh, shape_faces, options, suffix, levels[0] if levels else None)
        if levels and options.min_wall_thickness is None:
            mesh = _match_bounds(mesh, levels[0])
        levels.append(subdivide_mesh(mesh, max_faces) if suffix in VERTEX_COLOR_FORMATS else mesh)
    return levels


def _count_shape_faces(max_faces: int) -> int:
    """Return the faces that carry the shape under vertex colors. The rest subdivide it, to color flat regions too."""
    subdivision_faces = max(max_faces // 2, MIN_SUBDIVISION_FACES)
    return max(max_faces - subdivision_faces, min(max_faces, MIN_SHAPE_FACES))


def _prepare_for_printing(
    mesh: Mesh, max_faces: int, options: MeshOptions, suffix: str, first_level: Mesh | None
) -> Mesh:
    """Apply the printer options. A further level of detail has the base and the scale of `first_level`."""
    from acc3d.reconstruct.printing import choose_base_height, make_printable  # a slow import

    def get_min_thickness(edited_mesh: Mesh) -> float:
        millimeters_per_unit = options.compute_scale(suffix, (first_level or edited_mesh).extents.tolist())
        return (options.min_wall_thickness or 0) / (millimeters_per_unit or 1)

    mesh, base_height = simplify_mesh(mesh, max(max_faces, MAX_DECIMATION_FACES)), None
    if options.flat_base:
        base_height = first_level.bounds[0, 1] if first_level else choose_base_height(mesh)
    return make_printable(mesh, max_faces, base_height, get_min_thickness)


def _reduce_mesh(mesh: Mesh, max_faces: int) -> Mesh:
    if max_faces < LOW_FACE_BUDGET:
        mesh = decimate_mesh(simplify_mesh(mesh, MAX_DECIMATION_FACES), max_faces)
    return simplify_mesh(mesh, max_faces)  # which closes tunnels if decimation cannot meet the budget


def _match_bounds(mesh: Mesh, reference_mesh: Mesh) -> Mesh:
    """Stretch `mesh` to the bounding box of `reference_mesh`, so that all levels have the same size and base."""
    is_close = np.abs(mesh.bounds - reference_mesh.bounds) < MAX_BOUNDS_CORRECTION * reference_mesh.extents
    minimum, maximum = np.where(is_close, reference_mesh.bounds, mesh.bounds)
    return mesh.replace_vertices((mesh.vertices - mesh.bounds[0]) / mesh.extents * (maximum - minimum) + minimum)
