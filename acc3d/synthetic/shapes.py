"""A seeded generator of colored procedural shapes, so that training needs no download.

Each family arranges primitives at random, with +Y up and facing +Z, at a scale of about 1.
"""

import numpy as np

from acc3d.meshes import Mesh
from acc3d.synthetic import articulated_shapes, rigid_shapes
from acc3d.synthetic.shape_builder import ShapeBuilder

SOFT_DEFORMATION, RIGID_DEFORMATION = 0.13, 0.025  # the slope of the sinusoidal displacement, in radians
FAMILIES = (  # (build function, sampling probability, deformation)
    (articulated_shapes.build_plush_toy, 0.12, SOFT_DEFORMATION),
    (articulated_shapes.build_figurine, 0.06, RIGID_DEFORMATION),
    (articulated_shapes.build_person, 0.07, SOFT_DEFORMATION),
    (articulated_shapes.build_toy_quadruped, 0.05, SOFT_DEFORMATION),
    (articulated_shapes.build_realistic_quadruped, 0.07, SOFT_DEFORMATION),
    (articulated_shapes.build_bird, 0.09, SOFT_DEFORMATION),
    (rigid_shapes.build_vehicle, 0.07, RIGID_DEFORMATION),
    (rigid_shapes.build_furniture, 0.03, RIGID_DEFORMATION),
    (rigid_shapes.build_shoe, 0.08, SOFT_DEFORMATION),
    (rigid_shapes.build_vessel, 0.06, RIGID_DEFORMATION),
    (rigid_shapes.build_can, 0.04, RIGID_DEFORMATION),
    (rigid_shapes.build_dish, 0.03, RIGID_DEFORMATION),
    (rigid_shapes.build_package, 0.05, SOFT_DEFORMATION),
    (rigid_shapes.build_carton, 0.07, RIGID_DEFORMATION),
    (rigid_shapes.build_tool, 0.025, RIGID_DEFORMATION),
    (rigid_shapes.build_rod_frame, 0.015, SOFT_DEFORMATION),
    (rigid_shapes.build_stack, 0.03, RIGID_DEFORMATION),
    (rigid_shapes.build_cluster, 0.04, SOFT_DEFORMATION),
)


def generate_shape(seed: int, index: int) -> Mesh:
    """Return a procedural mesh that depends only on `seed` and `index`."""
    builder = ShapeBuilder(np.random.default_rng([seed, index]))
    build_shape, _, deformation = FAMILIES[
        builder.rng.choice(len(FAMILIES), p=[probability for _, probability, _ in FAMILIES])
    ]
    build_shape(builder)
    return builder.build_perturbed_mesh(deformation)
