"""UV unwrapping: segment meshes into charts by normal direction, project them and pack them in one square."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from acc3d.cameras import compute_camera_rotation
from acc3d.errors import Acc3DError
from acc3d.mesh_options import MAX_TEXTURE_SIZE
from acc3d.meshes import Floats, Indices, label_graph_components, normalize_vectors
from acc3d.reconstruct.arrays import Mask, compute_dot, sum_by_index
from acc3d.reconstruct.mesh import Mesh, concatenate_meshes
from acc3d.reconstruct.packing import orient_charts, pack_charts
from acc3d.reconstruct.rasterize import Spans

PROJECTION_FRAMES = np.stack(
    [
        compute_camera_rotation(0),
        compute_camera_rotation(90),
        compute_camera_rotation(180),
        compute_camera_rotation(270),
        compute_camera_rotation(0, 90),
        compute_camera_rotation(0, -90),
    ]
)
MAX_OVERLAP_FRACTION = 2e-5  # of the texture's area
LOD_DENSITY_EXPONENT = 0.25  # a level of detail with 1/16 of the faces has half of the texels per unit length


@dataclass(frozen=True)
class UnwrappedMesh:
    """A mesh with its U render vertices, which are duplicated along UV seams and sharp edges."""

    mesh: Mesh
    vertex_indices: Indices  # (U,), the mesh vertex of each render vertex
    faces: Indices  # (F, 3), render vertex indices, in the order of the mesh faces
    uv: Floats  # (U, 2) in [0, 1], with v = 0 at the bottom
    normals: Floats  # (U, 3)
    tangents: Floats  # (U, 3), toward increasing u. No chart is mirrored, so the bitangent is normal x tangent

    @property
    def positions(self) -> Floats:
        return self.mesh.vertices[self.vertex_indices]


@dataclass(frozen=True)
class Atlas:
    """The UV layout of one texture. Each level of detail has its own charts, and so its own normal map."""

    levels: tuple[UnwrappedMesh, ...]
    size: int  # side length in texels
    spans: Spans  # of the faces of all levels, in order


def unwrap_uv(levels: Sequence[Mesh], texture_size: int, front_scale: float = 1, can_grow: bool = False) -> Atlas:
    """Return a UV atlas for `levels`. Charts that face the front camera are scaled by `front_scale` along each axis.

    With `can_grow`, `texture_size` is doubled until the padding between the charts leaves them enough texels.
    """
    mesh, face_counts = concatenate_meshes(levels), np.array([len(level.faces) for level in levels])
    corner_normals = np.concatenate([level.corner_normals for level in levels]).reshape(-1, 3)
    is_smooth = (corner_normals == corner_normals[mesh.next_half_edges[mesh.twin_half_edges]]).all(axis=1)
    frame_indices = _select_projection_frames(mesh)
    level_scales = (face_counts / face_counts[0]) ** LOD_DENSITY_EXPONENT
    face_scales = level_scales.repeat(face_counts) * np.where(frame_indices == 0, front_scale, 1)
    projected_corners = mesh.triangles @ PROJECTION_FRAMES[frame_indices].swapaxes(1, 2)
    planar_corners = (projected_corners[..., :2] * face_scales[:, None, None]).reshape(-1, 2)
    face_heights = projected_corners[..., 2].mean(axis=1)
    group_labels = frame_indices.copy()
    for _ in range(8):
        faces, corner_indices, vertex_charts = _split_vertices(mesh, group_labels, is_smooth)
        uv, texture_size = _lay_out_charts(planar_corners[corner_indices], vertex_charts, texture_size, can_grow)
        spans = Spans.from_uv(uv[faces], texture_size)
        first_faces, second_faces, shared_texel_count = spans.find_overlaps(texture_size)
        if shared_texel_count <= MAX_OVERLAP_FRACTION * texture_size**2:
            break
        lower_faces = np.where(face_heights[first_faces] < face_heights[second_faces], first_faces, second_faces)
        group_labels[lower_faces] += len(PROJECTION_FRAMES)  # split off the lower layer of a self-overlapping chart
    level_faces = np.split(faces, np.cumsum(face_counts)[:-1])
    normals = corner_normals[corner_indices]
    unwrapped_levels = (_extract_level(*pair, uv, normals) for pair in zip(levels, level_faces, strict=True))
    return Atlas(tuple(unwrapped_levels), texture_size, spans)


def _select_projection_frames(mesh: Mesh) -> Indices:
    """Return an index into `PROJECTION_FRAMES` for each face.

    It is the frame that best matches the smoothed normal, among those toward which the face is front-facing.
    """
    face_neighbors = mesh.face_neighbors
    face_cosines = normalize_vectors(mesh.area_vectors) @ PROJECTION_FRAMES[:, 2].T
    smoothed_cosines = face_cosines
    for _ in range(6):
        smoothed_cosines = (smoothed_cosines + smoothed_cosines.take(face_neighbors.T, axis=0).sum(axis=0)) / 4
    frame_indices = np.where(face_cosines > 0.25, smoothed_cosines, face_cosines - 2).argmax(axis=1)
    for _ in range(3):  # an outlier face takes the frame that two of its neighbors have in common
        neighbor_frames = np.sort(frame_indices[face_neighbors], axis=1)
        median_frames = neighbor_frames[:, 1]
        has_majority = (median_frames == neighbor_frames[:, 0]) | (median_frames == neighbor_frames[:, 2])
        is_reassigned = has_majority & (face_cosines[np.arange(len(face_cosines)), median_frames] > 0.1)
        frame_indices = np.where(is_reassigned, median_frames, frame_indices)
    return frame_indices


def _split_vertices(mesh: Mesh, group_labels: Indices, is_smooth: Mask) -> tuple[Indices, Indices, Indices]:
    """Cut `mesh` between groups of faces, and along the half-edges that are not `is_smooth`.

    Return the faces (F, 3) of the render vertices, a corner (U,) at each of them, and their ascending charts (U,).
    """
    twin_indices = mesh.twin_half_edges
    is_joined = is_smooth & (group_labels.repeat(3) == group_labels[twin_indices // 3])
    half_edges = np.flatnonzero(is_joined)
    chart_edges = half_edges[is_joined[twin_indices[half_edges]]]
    face_charts = label_graph_components(chart_edges // 3, twin_indices[chart_edges] // 3, len(group_labels))
    corner_charts = face_charts.repeat(3)
    half_edges = half_edges[corner_charts[half_edges] == corner_charts[twin_indices[half_edges]]]
    fan_labels = label_graph_components(half_edges, mesh.next_half_edges[twin_indices[half_edges]], len(twin_indices))
    _, corner_indices, faces = np.unique(
        corner_charts * len(fan_labels) + fan_labels, return_index=True, return_inverse=True
    )
    return faces.reshape(-1, 3), corner_indices, corner_charts[corner_indices]


def _lay_out_charts(points: Floats, vertex_charts: Indices, texture_size: int, can_grow: bool) -> tuple[Floats, int]:
    """Return the UV coordinates of the planar `points` (U, 2), and the texture size."""
    points, extents = orient_charts(points, vertex_charts)
    while (packing := pack_charts(extents, texture_size, min_relative_scale=0.5 if can_grow else 0.05)) is None:
        if not can_grow or 2 * texture_size > MAX_TEXTURE_SIZE:
            raise Acc3DError(
                f"the {len(extents):,} UV charts do not fit in a texture of {texture_size} px: "
                "increase --texture-size, or reduce --faces"
            )
        texture_size *= 2
    scale, positions = packing
    return (points * scale + positions[vertex_charts]) / texture_size, texture_size


def _extract_level(mesh: Mesh, faces: Indices, uv: Floats, normals: Floats) -> UnwrappedMesh:
    """Return the level `mesh`, whose `faces` use one contiguous range of the rows of `uv` and `normals`."""
    vertex_range = slice(faces.min(), faces.max() + 1)
    faces, uv, normals = faces - faces.min(), uv[vertex_range], normals[vertex_range].astype(float)
    normals[compute_dot(normals, normals) < 0.5] = (0, 1, 0)  # a face with no area has no normal
    vertex_indices = np.empty(len(uv), np.intp)
    vertex_indices[faces] = mesh.faces
    return UnwrappedMesh(mesh, vertex_indices, faces, uv, normals, _compute_tangents(mesh, faces, uv, normals))


def _compute_tangents(mesh: Mesh, faces: Indices, uv: Floats, normals: Floats) -> Floats:
    """Return unit tangents (U, 3), weighted by corner angle as in MikkTSpace, which some importers recompute."""
    edges = mesh.triangles[:, 1:] - mesh.triangles[:, :1]
    v_deltas = uv[faces[:, 1:], 1] - uv[faces[:, :1], 1]
    face_tangents = normalize_vectors(edges[:, 0] * v_deltas[:, 1:] - edges[:, 1] * v_deltas[:, :1])
    corner_tangents = face_tangents[:, None] * mesh.corner_angles[..., None]
    fallback_tangent = 1e-6 * np.array([0.6, 0.3, 0.7])
    tangent_sums = sum_by_index(faces.ravel(), corner_tangents.reshape(-1, 3), len(uv)) + fallback_tangent
    return normalize_vectors(tangent_sums - normals * compute_dot(tangent_sums, normals)[:, None])
