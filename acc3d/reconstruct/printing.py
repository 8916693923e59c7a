"""Preparation of a mesh for 3D printing: a flat base, one body and a minimum wall thickness."""

from collections.abc import Callable

import numpy as np
from manifold3d import CrossSection, Manifold
from scipy.spatial import ConvexHull, cKDTree

from acc3d.errors import Acc3DError
from acc3d.meshes import Floats
from acc3d.reconstruct.arrays import compute_dot
from acc3d.reconstruct.booleans import convert_to_manifold, unite_solids
from acc3d.reconstruct.decimate import decimate_mesh
from acc3d.reconstruct.mesh import Mesh
from acc3d.reconstruct.thickening import add_spheres, relax_thin_spots, select_wall_samples
from acc3d.reconstruct.walls import measure_walls

CUT_DEPTHS = np.r_[0.0025, np.arange(1, 13) * 0.005, 0.08, 0.1, 0.12]  # fractions of the height
MAX_USUAL_CUT_DEPTH = 0.06  # a deeper cut is made only if the object would otherwise tip over
CUT_DEPTH_PENALTY = 5  # against the square root of the contact area's fraction; a sphere loses 3% of its height
MIN_TIPPING_SLOPE = 0.03  # the tilt, in radians, that a stable object withstands
STRUT_RADIUS = 0.0125  # of the longest side
DECIMATION_FRACTION = 0.9  # of the budget; the rest lets the last spheres be added with no further decimation
MAX_ITERATIONS = 20
MAX_LOCAL_SAMPLE_COUNT = 500  # if more thin samples persist, the face budget is too low for the shape


def choose_base_height(mesh: Mesh) -> float:
    """Return the y of the cut that gives a large and stable contact area for little lost height."""
    solid = convert_to_manifold(mesh).rotate((90, 0, 0))  # (x, y, z) becomes (x, -z, y)
    bottom, height, footprint_area = mesh.bounds[0, 1], mesh.extents[1], mesh.area_vectors[:, 1].clip(0).sum()
    volumes = compute_dot(mesh.triangles[:, 0], mesh.area_vectors)
    center_of_mass = volumes @ mesh.triangles.sum(axis=1) / (4 * volumes.sum())

    def rank_cut(depth: float) -> tuple[bool, bool, float]:
        section = solid.slice(bottom + depth * height)
        area = min(section.area(), solid.slice(bottom + 2 * depth * height).area())  # leaves a bowl half of its floor
        is_stable = _is_stable(section, center_of_mass - [0, bottom, 0])
        return is_stable, depth <= MAX_USUAL_CUT_DEPTH, np.sqrt(area / footprint_area) - CUT_DEPTH_PENALTY * depth

    return float(bottom + max(CUT_DEPTHS, key=rank_cut) * height)


def _is_stable(section: CrossSection, center_of_mass: Floats) -> bool:
    if section.area() < 1e-10:
        return False
    x, y, z = center_of_mass
    edge_equations = ConvexHull(np.vstack(section.to_polygons())).equations
    return bool((edge_equations @ [x, -z, 1]).max() < -MIN_TIPPING_SLOPE * y)


def make_printable(
    mesh: Mesh, max_faces: int, base_height: float | None, get_min_thickness: Callable[[Mesh], float]
) -> Mesh:
    """Return `mesh` as one body of at most `max_faces`, cut at y = `base_height`, with no wall below the minimum.

    `get_min_thickness` returns the minimum in the units of a mesh, or 0. It varies, since thickening changes the scale.
    """
    if base_height is not None:
        mesh = unite_solids(mesh, [], base_height)
    thin_samples, thin_counts = None, list[int]()
    if thickness := get_min_thickness(mesh):
        thin_samples = select_wall_samples(mesh, measure_walls(mesh), thickness)
    for iteration in range(MAX_ITERATIONS):
        if thin_samples is not None and len(thin_samples.points):
            # Decimation removes some of the added material, so each further attempt adds more.
            mesh = add_spheres(mesh, thin_samples.midpoints, thickness * (1 + 0.03 * iteration), base_height)
        if mesh.shell_labels.any():
            strut_radius = max(STRUT_RADIUS * float(mesh.extents.max()), 0.6 * thickness)
            mesh = unite_solids(mesh, _build_struts(mesh, strut_radius), base_height)
        if len(mesh.faces) > max_faces:
            target_faces = int(DECIMATION_FRACTION * max_faces) if thickness else max_faces
            mesh = decimate_mesh(mesh, target_faces, base_height, sharpens_edges=not thickness)
        if len(mesh.faces) > max_faces:
            break
        if thickness:
            mesh = relax_thin_spots(mesh, measure_walls(mesh), get_min_thickness(mesh), base_height)
            samples, thickness = measure_walls(mesh), get_min_thickness(mesh)
            thin_samples = samples.select_samples(samples.thicknesses < thickness)
            thin_counts.append(len(thin_samples.points))
            if len(thin_counts) > 3 and thin_counts[-1] > max(thin_counts[-4] / 2, MAX_LOCAL_SAMPLE_COUNT):
                break
        if not mesh.shell_labels.any() and (thin_samples is None or not len(thin_samples.points)):
            return mesh
    goal = "one body with this --min-wall-thickness" if thickness else "one body"
    raise Acc3DError(f"cannot make {goal} from {max_faces} triangles: increase --faces")


def _build_struts(mesh: Mesh, radius: float) -> list[Manifold]:
    """Return capsules that join the shells of `mesh` along a minimum spanning tree of their nearest vertices."""
    is_joined, sphere, struts = mesh.shell_labels == 0, Manifold.sphere(radius, 12), []
    while not is_joined.all():
        joined_points, other_indices = mesh.vertices[is_joined], np.flatnonzero(~is_joined)
        distances, nearest_indices = cKDTree(joined_points).query(mesh.vertices[other_indices], eps=0.1)
        index = distances.argmin()
        endpoints = joined_points[nearest_indices[index]], mesh.vertices[other_indices[index]]
        struts.append(Manifold.batch_hull([sphere.translate(tuple(endpoint)) for endpoint in endpoints]))
        is_joined = is_joined | (mesh.shell_labels == mesh.shell_labels[other_indices[index]])
    return struts
