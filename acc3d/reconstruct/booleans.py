"""Boolean operations on solids, with the Manifold library."""

from collections.abc import Iterable

import numpy as np
from manifold3d import Manifold, Mesh64, OpType

from acc3d.reconstruct.mesh import Mesh
from acc3d.reconstruct.simplify import remove_small_shells

SLIVER_TOLERANCE = 2e-5  # view widths; shorter edges could vanish in the float32 coordinates of a file


def convert_to_manifold(mesh: Mesh) -> Manifold:
    return Manifold(Mesh64(np.array(mesh.vertices, np.float64, order="C"), np.array(mesh.faces, np.uint64, order="C")))


def unite_solids(mesh: Mesh, additions: Iterable[Manifold], base_height: float | None) -> Mesh:
    """Return the union of the shells of `mesh` and `additions`, without what is below y = `base_height`."""
    solid = Manifold.batch_boolean([*convert_to_manifold(mesh).decompose(), *additions], OpType.Add)
    if base_height is not None:
        solid = solid.trim_by_plane((0, 1, 0), base_height)
    result = solid.as_original().simplify(SLIVER_TOLERANCE).to_mesh64()
    vertices = np.array(result.vert_properties)
    if base_height is not None:
        vertices[vertices[:, 1] < base_height + SLIVER_TOLERANCE, 1] = base_height
    return remove_small_shells(Mesh(vertices, np.array(result.tri_verts, np.intp)))
