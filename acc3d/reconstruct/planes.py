"""Detection of the flat regions of a mesh, and of the narrow bevels between them."""

from typing import NamedTuple

import numpy as np

from acc3d.meshes import Floats, label_graph_components, normalize_vectors
from acc3d.reconstruct.arrays import Mask
from acc3d.reconstruct.mesh import Mesh

SEED_COUNT = 256
CORE_COSINE, REGION_COSINE = np.cos(np.radians([4, 12]))  # between the normals of a face and of its plane
MIN_CORE_FRACTION = 0.6  # of the area within `REGION_COSINE`; it is 1/3 on a cylinder, and 1/9 on a sphere
MIN_AREA_FRACTION = 0.004  # of the whole surface, for one connected region
PLANE_TOLERANCE, SEARCH_DISTANCE = 0.004, 0.02  # from a plane, as fractions of the longest side
BEVEL_DEPTH, BEVEL_WIDTH = 0.012, 0.05  # the distances of a bevel from its nearer plane, and from the other one
BEVEL_RING_COUNT = 12
MAX_BEVEL_FRACTION = 0.3  # of the area of the flat regions; with more, the edges are rounded by design
MAX_BEVEL_COSINE = 0.9  # between the normals of two planes; nearly parallel planes may intersect far away


class FlatRegion(NamedTuple):
    normal: Floats  # (3,)
    offset: float  # normal · point, for the points of the plane
    face_mask: Mask  # (F,)


def find_flat_regions(mesh: Mesh) -> list[FlatRegion]:
    """Return the disjoint regions of `mesh` that are within `PLANE_TOLERANCE` of a plane."""
    areas, centers, size = mesh.areas, mesh.triangles.mean(axis=1), mesh.extents.max()
    min_area = MIN_AREA_FRACTION * areas.sum()
    seeds = np.searchsorted(np.cumsum(areas), (np.arange(SEED_COUNT) + 0.5) / SEED_COUNT * areas.sum())
    is_visited, is_assigned = np.zeros((2, len(areas)), bool)
    regions = []
    for seed in seeds[np.argsort(-areas[seeds], kind="stable")]:  # a large face has an accurate normal
        if is_visited[seed]:
            continue
        normal, point = mesh.face_normals[seed], centers[seed]
        for _ in range(2):
            cosines, distances = mesh.face_normals @ normal, np.abs(centers @ normal - point @ normal)
            is_near = (distances < SEARCH_DISTANCE * size) & ~is_assigned
            core_areas = areas * (is_near & (cosines > CORE_COSINE))
            if core_areas.sum() < min_area / 2:
                break
            normal = normalize_vectors(core_areas @ mesh.face_normals)
            core_areas *= np.abs(centers @ normal - point @ normal) < 2 * PLANE_TOLERANCE * size
            point = core_areas @ centers / max(core_areas.sum(), 1e-30)
        if core_areas.sum() < max(min_area, MIN_CORE_FRACTION * areas[is_near & (cosines > REGION_COSINE)].sum()):
            continue
        is_on_plane = np.abs(mesh.vertices @ normal - point @ normal) < PLANE_TOLERANCE * size
        face_mask = is_on_plane[mesh.faces].all(axis=1) & (cosines > REGION_COSINE) & ~is_assigned
        is_visited |= face_mask | (core_areas > 0)
        face_mask = _select_large_components(mesh, face_mask, float(min_area))
        if face_mask.any():
            is_assigned |= face_mask
            regions.append(FlatRegion(normal, float(point @ normal), face_mask))
    return regions


def _select_large_components(mesh: Mesh, face_mask: Mask, min_area: float) -> Mask:
    faces = mesh.faces[face_mask]
    labels = label_graph_components(faces[:, :2].ravel(), faces[:, 1:].ravel(), len(mesh.vertices))[mesh.faces[:, 0]]
    return face_mask & (np.bincount(labels, mesh.areas * face_mask)[labels] >= min_area)


def find_bevel_faces(mesh: Mesh, regions: list[FlatRegion]) -> Mask:
    """Return a mask (F,) of the faces that round off an edge between two of `regions`, or barely leave one."""
    distances = np.full((len(regions), len(mesh.vertices)), np.inf)  # to each plane, of the vertices near its region
    for index, (normal, offset, face_mask) in enumerate(regions):
        plane_distances = np.abs(mesh.vertices @ normal - offset) / mesh.extents.max()
        is_near = np.bincount(mesh.faces[face_mask].ravel(), minlength=len(mesh.vertices)) > 0
        for _ in range(BEVEL_RING_COUNT):
            is_near |= (plane_distances < BEVEL_WIDTH) & (mesh.adjacency @ is_near > 0)
        distances[index, is_near] = plane_distances[is_near]
    normals = np.array([region.normal for region in regions])
    is_intersecting = (np.abs(normals @ normals.T) < MAX_BEVEL_COSINE)[distances.argmin(axis=0)].T
    is_at_edge = (is_intersecting & (distances < BEVEL_WIDTH)).any(axis=0)
    face_depths = distances.min(axis=0)[mesh.faces].max(axis=1)
    is_bevel = face_depths < np.where(is_at_edge[mesh.faces].any(axis=1), BEVEL_DEPTH, PLANE_TOLERANCE)
    is_flat = np.any([region.face_mask for region in regions], axis=0)
    return is_bevel & (mesh.areas[is_bevel & ~is_flat].sum() < MAX_BEVEL_FRACTION * mesh.areas[is_flat].sum())
