"""Surfaces with a known shape and appearance, which replace the reconstruction in tests of assets."""

import json
from contextlib import redirect_stdout
from io import StringIO
from unittest.mock import Mock, patch

import numpy as np
import trimesh
from scipy import ndimage
from skimage.measure import marching_cubes

from acc3d.cli import main
from acc3d.reconstruct import api
from acc3d.reconstruct.mesh import Mesh
from acc3d.reconstruct.simplify import simplify_mesh
from acc3d.reconstruct.surface import Surface


class PositionShader:
    """The color of a point is its position plus 0.5."""

    def compute_vertex_colors(self, mesh):
        return mesh.vertices + 0.5

    def shade_points(self, points, normals, fallback_colors):
        return points + 0.5, normals


def run_mesh_command(mesh, output_path, arguments=""):
    """Run `acc3d mesh` as if `mesh` had been reconstructed, and return its report."""
    surface = Surface(mesh, PositionShader(), 256, 1, lambda _: {}, {"front_mismatch": None})
    imported_views = Mock(to_report=lambda: {"input_warnings": []})
    with (
        patch.object(api, "import_views", return_value=imported_views),
        patch.object(api, "reconstruct_surface", return_value=surface),
        redirect_stdout(StringIO()) as output,
    ):
        assert main(["mesh", "views", "--out", str(output_path), "--json", *arguments.split()]) == 0
    return json.loads(output.getvalue())


def convert_trimesh(mesh):
    return Mesh(np.array(mesh.vertices), np.array(mesh.faces))


def compute_box_field(points, center, radii):
    return (radii - np.abs(points - center)).min(axis=-1)


def extract_blurred_mesh(compute_field, resolution=80, max_faces=6000):
    """Return the solid where `compute_field(points)` is positive, with a reconstruction's rounded edges and noise."""
    points = (np.moveaxis(np.indices((resolution,) * 3), 0, -1) + 0.5) / resolution - 0.5
    field = compute_field(points) * resolution + np.random.default_rng(0).normal(0, 0.04, points.shape[:3])
    vertices, faces, *_ = marching_cubes(ndimage.gaussian_filter(field, 0.5), 0)
    return simplify_mesh(Mesh((vertices + 0.5) / resolution - 0.5, faces[:, ::-1].astype(np.intp)), max_faces)


def load_welded_mesh(path):
    mesh = trimesh.load(path, force="mesh")
    return trimesh.Trimesh(mesh.vertices, mesh.faces)
