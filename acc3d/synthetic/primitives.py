"""Primitive solids as grids of points and normals. Each is centered, spans about [-1, 1], and has +Y as its axis."""

from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from acc3d.meshes import Floats, Indices, normalize_vectors

Grid = tuple[Floats, Floats]  # points and outward normals, each (rows, columns, 3); the last column repeats the first


@cache
def create_superellipsoid(profile_exponent: float, section_exponent: float, resolution: int) -> Grid:
    """Return a superellipsoid. Exponents of 1 give a sphere; near 0, the profile or the cross section is square."""
    latitude = np.linspace(-np.pi / 2, np.pi / 2, 2 * resolution + 1)[:, None]
    longitude = np.linspace(-np.pi, np.pi, 4 * resolution + 1)

    def evaluate_surface(a: float, b: float) -> Floats:
        ring_radius = _compute_signed_power(np.cos(latitude), a)
        x, z = (
            ring_radius * _compute_signed_power(np.sin(longitude), b),
            ring_radius * _compute_signed_power(np.cos(longitude), b),
        )
        return np.stack([x, np.broadcast_to(_compute_signed_power(np.sin(latitude), a), x.shape), z], -1)

    return evaluate_surface(profile_exponent, section_exponent), normalize_vectors(
        evaluate_surface(2 - profile_exponent, 2 - section_exponent)
    )


def revolve_profile(radii: ArrayLike, heights: ArrayLike, resolution: int) -> Grid:
    """Revolve a profile about +Y. List its points from the bottom up the outside; a repeated point is a sharp edge."""
    radius, height = np.asarray(radii, float), np.asarray(heights, float)
    angle = np.linspace(-np.pi, np.pi, 4 * resolution + 1)

    def revolve_curve(radial: Floats, axial: Floats) -> Floats:
        return np.stack(
            [np.outer(radial, np.sin(angle)), np.outer(axial, np.ones_like(angle)), np.outer(radial, np.cos(angle))], -1
        )

    return revolve_curve(radius, height), normalize_vectors(revolve_curve(np.gradient(height), -np.gradient(radius)))


def create_cylinder(top_radius: float, resolution: int) -> Grid:
    """Return a cylinder with radius 1 at the bottom and `top_radius` at the top. A `top_radius` of 0 gives a cone."""
    return revolve_profile([0, 1, 1, top_radius, top_radius, 0], [-1, -1, -1, 1, 1, 1], resolution)


def create_torus(thickness: float, resolution: int) -> Grid:
    angle = np.linspace(-np.pi, np.pi, 2 * resolution + 3)
    return revolve_profile(1 - thickness + thickness * np.cos(angle), thickness * np.sin(angle), resolution)


def create_tube(path: Floats, radii: Floats, resolution: int) -> Grid:
    """Return a closed tube with hemispherical caps along `path` (N, 3), with `radii` (N,)."""
    tangents = normalize_vectors(np.gradient(path, axis=0))
    reference_axis = np.linalg.eigh(tangents.T @ tangents)[1][:, 0]  # the axis least aligned with the tangents
    binormals = normalize_vectors(np.cross(tangents, reference_axis))
    cap_angles = np.linspace(0, np.pi / 2, max(2, resolution // 2) + 1)[1:]
    latitudes = np.concatenate([-cap_angles[::-1], np.zeros(len(path)), cap_angles])[:, None, None]
    taper = np.pad(
        np.gradient(radii) / np.linalg.norm(np.gradient(path, axis=0), axis=1).clip(min=1e-9), len(cap_angles)
    )
    path_indices = np.clip(np.arange(len(latitudes)) - len(cap_angles), 0, len(path) - 1)
    angle = np.linspace(-np.pi, np.pi, 2 * resolution + 3)[:, None]
    outward = (
        np.cos(angle) * binormals[path_indices, None]
        + np.sin(angle) * np.cross(tangents, binormals)[path_indices, None]
    )
    normals = np.cos(latitudes) * outward + np.sin(latitudes) * tangents[path_indices, None]
    return path[path_indices, None] + radii[path_indices, None, None] * normals, normalize_vectors(
        normals - taper[:, None, None] * tangents[path_indices, None]
    )


@cache
def triangulate_grid(row_count: int, column_count: int) -> Indices:
    """Return the faces (F, 3) of a grid, with outward winding."""
    a = (np.arange(row_count - 1)[:, None] * column_count + np.arange(column_count - 1)).ravel()
    return np.stack([a, a + 1, a + column_count + 1, a, a + column_count + 1, a + column_count], 1).reshape(-1, 3)


def _compute_signed_power(values: Floats, exponent: float) -> Floats:
    return np.sign(values.round(9)) * np.abs(values) ** exponent
