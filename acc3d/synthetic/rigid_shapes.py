"""Procedural shape families of manufactured objects and abstract solids."""

import numpy as np

from acc3d.meshes import Floats, normalize_vectors
from acc3d.synthetic import primitives
from acc3d.synthetic.procedural_textures import ProceduralMaterial, sample_material, sample_printed_material
from acc3d.synthetic.shape_builder import ShapeBuilder


def build_vehicle(builder: ShapeBuilder) -> None:
    body_size = builder.uniform((0.4, 0.18, 0.8), (0.65, 0.45, 1.3))
    builder.add_superellipsoid(builder.primary_material, (0, 0, 0), body_size, builder.uniform(0.1, 0.6))
    cabin_size, roundness = (
        body_size * builder.uniform((0.75, 0, 0.3), (0.95, 0, 0.8)) + (0, builder.uniform(0.2, 0.4), 0),
        builder.uniform(0.1, 0.7),
    )
    position = np.array(
        [0, body_size[1] + cabin_size[1] * 0.5, builder.uniform(-0.9, 0.7) * (body_size[2] - cabin_size[2])]
    )
    builder.add_superellipsoid(builder.choose_material(0.6), position, cabin_size, roundness)
    if builder.sample_bernoulli(0.7):  # windows
        window_material = builder.dark_material if builder.sample_bernoulli(0.6) else builder.secondary_material
        for extent in ((1.03, 0.35, 0.7), (0.75, 0.35, 1.03)):
            builder.add_superellipsoid(
                window_material, position + cabin_size * (0, 0.25, 0), cabin_size * extent, roundness
            )
    radius, width, tire_material = (
        builder.uniform(0.18, 0.42),
        builder.uniform(0.07, 0.18),
        builder.dark_material if builder.sample_bernoulli(0.7) else builder.secondary_material,
    )
    for z in np.linspace(-0.62, 0.62, 3 if radius < 0.25 and builder.sample_bernoulli(0.4) else 2):
        builder.add_superellipsoid(
            tire_material, body_size * (1, -0.85, z), (radius, width, radius), (0.4, 1), (0, 0, 90), mirror=True
        )
        builder.add_superellipsoid(
            builder.accent_material, body_size * (1, -0.85, z), (width * 1.2, radius / 2, radius / 2), 0.8, mirror=True
        )
    if builder.sample_bernoulli(0.5):
        builder.add_superellipsoid(builder.accent_material, body_size * (0.6, 0.1, 0.95), 0.09, mirror=True)


def build_furniture(builder: ShapeBuilder) -> None:
    """Build a table, a stool, a chair or a sofa."""
    seat_size, height, roundness = (
        builder.uniform((0.5, 0.05, 0.45), (1.2, 0.25, 0.7)),
        builder.uniform(0.25, 1.2),
        builder.uniform(0.1, 0.5),
    )
    has_back = builder.sample_bernoulli(0.6)
    builder.add_superellipsoid(
        builder.primary_material,
        (0, 0, 0),
        seat_size,
        (roundness, roundness if has_back or builder.sample_bernoulli(0.5) else 1),
    )
    material, thickness, splay = builder.choose_material(0.3), builder.uniform(0.05, 0.12), builder.uniform(0.65, 0.95)
    for z in (-1, 1):
        builder.add_tube(
            material,
            [seat_size * (0.68, -0.5, 0.68 * z), seat_size * (splay, 0, splay * z) - (0, height, 0)],
            2 * (thickness,),
            True,
        )
    if has_back:
        backrest_size = np.array([seat_size[0], builder.uniform(0.3, 0.7), builder.uniform(0.05, 0.18)])
        builder.add_superellipsoid(
            builder.choose_material(0.7),
            (0, backrest_size[1], -seat_size[2]),
            backrest_size,
            roundness,
            (-builder.uniform(0, 12), 0, 0),
        )
        if builder.sample_bernoulli(0.5):
            builder.add_superellipsoid(
                builder.choose_material(0.7),
                (seat_size[0], 0.2, 0),
                (builder.uniform(0.06, 0.18), 0.28, seat_size[2]),
                roundness,
                mirror=True,
            )


def build_shoe(builder: ShapeBuilder) -> None:
    """Build a shoe, from a slipper to a tall boot."""
    width, toe_height, shaft_height = (
        builder.uniform(0.32, 0.45),
        builder.uniform(0.22, 0.38),
        builder.uniform(0.3, 0.5) if builder.sample_bernoulli(0.5) else builder.uniform(0.5, 1.1),
    )
    heel_height, sole_material = (
        builder.uniform(0.15, 0.45) if builder.sample_bernoulli(0.4) else 0,
        builder.dark_material if builder.sample_bernoulli(0.3) else builder.choose_material(0.1),
    )
    pitch = (np.degrees(np.arctan(heel_height / 1.4)), 0, 0)
    builder.add_superellipsoid(
        sole_material, (0, 0, 0), (width * 1.05, builder.uniform(0.05, 0.12), 1.03), (0.3, 0.8), pitch
    )
    builder.add_superellipsoid(
        builder.primary_material,
        (0, toe_height * 0.7, 0),
        (width, toe_height * 0.8, 1),
        (0.7, builder.uniform(0.7, 1.1)),
        pitch,
    )
    builder.add_tube(
        builder.primary_material,
        [(0, toe_height * 0.9, 0.35), (0, toe_height + heel_height / 2 + 0.2, -0.35)],
        (toe_height * 0.75, width * 0.9),
    )
    top_radius, position = builder.uniform(0.9, 1.25), np.array([0, heel_height * 0.4 + shaft_height + 0.03, -0.52])
    profile = [0, 1, 1, 0.88, top_radius, top_radius, top_radius - 0.15, 0.7, 0], [-1, -1, -1, 0, 1, 1, 1, 0.2, 0.2]
    builder.add_grid(
        primitives.revolve_profile(*profile, builder.resolution + 1),
        builder.choose_material(0.8),
        position,
        (width * 0.95, shaft_height, 0.46),
    )
    if builder.sample_bernoulli(0.4):
        builder.add_grid(
            primitives.create_torus(0.2, builder.resolution),
            builder.choose_material(0),
            position + np.array([0, shaft_height, 0]),
            top_radius * np.array([width * 1.1, 0.5, 0.52]),
        )
    if heel_height:
        builder.add_superellipsoid(
            sole_material,
            (0, -heel_height * 0.15, -0.68),
            (width * builder.uniform(0.4, 0.85), heel_height * 0.65, builder.uniform(0.12, 0.28)),
            0.3,
        )


def build_vessel(builder: ShapeBuilder) -> None:
    """Build a vase, a bottle, a cup, a bowl or a pot, optionally with handles and a spout."""
    height, t = np.exp(builder.uniform(-1, 0.5)), np.linspace(0, 1, 12)
    knots = builder.uniform(0.35, 0.9, builder.rng.integers(2, 5))
    has_neck = height > 0.7 and builder.sample_bernoulli(0.4)
    if has_neck:
        knots = np.r_[knots[0], knots[0], knots[0], 0.25, 0.22]
    radii = np.interp(t, np.linspace(0, 1, len(knots)), knots)
    radii = np.convolve(np.pad(radii, 1, "edge"), [0.25, 0.5, 0.25], "valid")
    heights = (2 * t - 1) * height
    if not has_neck and builder.sample_bernoulli(0.65):
        top_profile = np.r_[radii[-1] - 0.07, radii[:0:-2] - 0.07, 0], np.r_[height, heights[:0:-2], heights[1]]
    else:
        top_profile = np.zeros(1), np.array([height])
        builder.add_superellipsoid(
            builder.choose_material(0.2),
            (0, height, 0),
            (radii[-1] * 1.08, builder.uniform(0.08, 0.25), radii[-1] * 1.08),
            (builder.uniform(0.2, 1), 1),
        )
    profile = (
        np.r_[0, radii[0], radii, radii[-1], top_profile[0]],
        np.r_[-height, -height, heights, height, top_profile[1]],
    )
    builder.add_grid(
        primitives.revolve_profile(*profile, builder.resolution + 2),
        builder.primary_material,
        size=(1, 1, builder.uniform(0.5, 1) if builder.sample_bernoulli(0.2) else 1),
    )
    if builder.sample_bernoulli(0.45):
        handle_bottom, handle_top, handle_offset = (
            np.array([radii[3], heights[3], 0]),
            np.array([radii[9], heights[9], 0]),
            builder.uniform(0.45, 0.8),
        )
        handle_points = [
            handle_bottom,
            handle_bottom + np.array([handle_offset, -0.1, 0]),
            handle_top + np.array([handle_offset, 0.2, 0]),
            handle_top,
        ]
        builder.add_tube(
            builder.choose_material(0.7),
            handle_points,
            2 * (builder.uniform(0.05, 0.1),),
            mirror=builder.sample_bernoulli(0.25),
        )
        if builder.sample_bernoulli(0.3):
            builder.add_tube(
                builder.primary_material,
                np.array(
                    [-handle_bottom * (1, -1, 1), (-radii[4] - 0.4, heights[4], 0), (-radii[6] - 0.55, heights[10], 0)]
                ),
                (0.16, 0.07),
            )


def _add_random_primitive(
    builder: ShapeBuilder,
    material: ProceduralMaterial,
    position: Floats,
    size: Floats,
    euler_angles: Floats | None,
    mirror: bool = False,
) -> None:
    type_sample = builder.rng.random()
    if type_sample < 0.6:
        builder.add_superellipsoid(
            material,
            position,
            size,
            (builder.sample_roundness(0.45), builder.sample_roundness(0.4)),
            euler_angles,
            mirror,
        )
    elif type_sample < 0.8:
        builder.add_grid(
            primitives.create_cylinder(
                1 if builder.sample_bernoulli(0.6) else builder.uniform(0, 1), builder.resolution + 1
            ),
            material,
            position,
            size,
            euler_angles,
            mirror,
        )
    elif type_sample < 0.9:
        builder.add_grid(
            primitives.create_torus(builder.uniform(0.15, 0.4), builder.resolution + 1),
            material,
            position,
            size.max(),
            euler_angles,
            mirror,
        )
    else:
        control_points = position + np.vstack([np.zeros(3), builder.rng.normal(0, size.max() * 1.2, (3, 3))])
        builder.add_tube(
            material, control_points, (float(size.min()) * 0.5, float(size.min()) * builder.uniform(0.2, 0.5)), mirror
        )


def build_package(builder: ShapeBuilder) -> None:
    """Build one large solid (a box, a bag, a tin or a ball), optionally with a pocket, a handle or feet."""
    size, roundness = (
        builder.uniform((0.55, 0.5, 0.25), (1, 1.1, 0.9)),
        (builder.sample_roundness(0.65), builder.sample_roundness(0.6)),
    )
    builder.add_superellipsoid(
        sample_material(builder.rng, builder.primary_material.color, 0.85), (0, 0, 0), size, roundness
    )
    if builder.sample_bernoulli(0.4):
        builder.add_superellipsoid(
            builder.choose_material(0.2),
            size * (0, builder.uniform(-0.35, 0.1), 0.8),
            size * builder.uniform((0.5, 0.3, 0.25), (0.8, 0.6, 0.5)),
            builder.sample_roundness(0.6),
        )
    if builder.sample_bernoulli(0.35):
        handle_points = size * np.array([(-0.4, 0.8, 0), (-0.5, 1.6, 0), (0.5, 1.6, 0), (0.4, 0.8, 0)])
        builder.add_tube(builder.choose_material(0.2), handle_points, 2 * (builder.uniform(0.04, 0.09),))
    if builder.sample_bernoulli(0.25):
        builder.add_superellipsoid(
            builder.choose_material(0),
            size * (0.6, builder.rng.choice([-0.9, 0.9]), 0),
            builder.uniform(0.12, 0.3, 3),
            builder.sample_roundness(),
            mirror=True,
        )


def build_stack(builder: ShapeBuilder) -> None:
    """Build primitives stacked along Y, such as a lamp, a chess piece or a snowman."""
    y = 0.0
    for _ in range(builder.rng.integers(2, 5)):
        radius, height = builder.uniform(0.2, 0.9), builder.uniform(0.15, 0.6)
        position, size = (0, y + height * 0.85, 0), (radius, height, radius)
        if builder.sample_bernoulli(0.65):
            builder.add_superellipsoid(
                builder.choose_material(0.4),
                position,
                size,
                (builder.sample_roundness(0.4), builder.sample_roundness(0.2)),
            )
        else:
            builder.add_grid(
                primitives.create_cylinder(builder.uniform(0.3, 1.1), builder.resolution + 1),
                builder.choose_material(0.4),
                position,
                size,
            )
        y += 1.7 * height


def build_cluster(builder: ShapeBuilder) -> None:
    """Build randomly attached primitives, symmetric about x = 0 with probability 0.5."""
    mirror, anchors = builder.sample_bernoulli(0.5), [(np.zeros(3), builder.uniform(0.35, 0.9, 3))]
    builder.add_superellipsoid(
        builder.primary_material, *anchors[0], (builder.sample_roundness(0.4), builder.sample_roundness(0.4))
    )
    for _ in range(builder.rng.integers(1, 5 if mirror else 7)):
        center, extent = anchors[builder.rng.integers(len(anchors))]
        position, size = (
            center + extent * normalize_vectors(builder.rng.normal(size=3)) * 0.9,
            builder.uniform(0.15, 0.65, 3),
        )
        _add_random_primitive(
            builder,
            builder.choose_material(0.35),
            position,
            size,
            builder.uniform(0, 360, 3) if builder.sample_bernoulli(0.6) else None,
            mirror,
        )
        anchors.append((position, np.full(3, size.min())))


def build_carton(builder: ShapeBuilder) -> None:
    """Build a printed box with sharp edges, from a flat pack to a long bar."""
    size = np.exp(builder.uniform((-0.8, -1.3, -1.4), 0))
    builder.add_superellipsoid(
        sample_printed_material(builder.rng, builder.primary_material.color)
        if builder.sample_bernoulli(0.75)
        else builder.primary_material,
        (0, 0, 0),
        size,
        builder.rng.choice([0.1, 0.1, 0.2]),
    )
    if builder.sample_bernoulli(0.25):  # a lid, a tab or a plug
        axis = np.eye(3)[builder.rng.integers(3)]
        builder.add_superellipsoid(
            builder.choose_material(0.2), size * axis, size * (builder.uniform(0.5, 1.05, 3) - 0.4 * axis), 0.1
        )


def build_can(builder: ShapeBuilder) -> None:
    """Build a cylinder: a tin, a beaker or, with a horizontal axis, a roll."""
    height, top_radius = (
        np.exp(builder.uniform(-0.8, 1.1)),
        1 if builder.sample_bernoulli(0.6) else builder.uniform(0.9, 1.35),
    )
    material, euler_angles = (
        sample_printed_material(builder.rng, builder.primary_material.color)
        if builder.sample_bernoulli(0.5)
        else builder.primary_material,
        (90 * builder.sample_bernoulli(0.15), 0, 0),
    )
    floor_height = builder.uniform(-0.9, -0.6) if builder.sample_bernoulli(0.45) else builder.uniform(0.9, 1)
    radii = [0, 1, 1, top_radius, top_radius, top_radius - 0.08, top_radius - 0.08, 0.9, 0.9, 0]
    profile = primitives.revolve_profile(
        radii, [-1, -1, -1, 1, 1, 1, 1, floor_height, floor_height, floor_height], builder.resolution + 3
    )
    builder.add_grid(profile, material, size=(1, height, 1), euler_angles=euler_angles)


def build_dish(builder: ShapeBuilder) -> None:
    """Build a wide, open container: a plate, a bowl or, with a square cross section, a tray or a basket."""
    points, normals = primitives.create_superellipsoid(
        round(builder.uniform(0.2, 1), 1), 0.3 if builder.sample_bernoulli(0.4) else 1, builder.resolution + 2
    )
    half_row_count = len(points) // 2 + 1
    inner_points = points[:half_row_count][::-1] * 0.93
    size = (1, np.exp(builder.uniform(-2, 0)), builder.uniform(0.55, 1) if builder.sample_bernoulli(0.4) else 1)
    builder.add_grid(
        (
            np.vstack([points[:half_row_count], inner_points]),
            np.vstack([normals[:half_row_count], -normals[:half_row_count][::-1]]),
        ),
        builder.primary_material,
        size=size,
    )


def build_tool(builder: ShapeBuilder) -> None:
    """Build a long, horizontal tool: a handle with a shaft, a head or a ring."""
    builder.resolution += 2
    grip_radius, length = builder.uniform(0.12, 0.22), builder.uniform(0.4, 0.9)
    builder.add_tube(
        builder.primary_material,
        [(0, 0, -length), (builder.rng.normal(0, 0.1), 0, -length / 2), (0, 0, 0)],
        (grip_radius, grip_radius * builder.uniform(0.6, 1.2)),
    )
    type_sample, material, head_size = builder.rng.random(), builder.choose_material(0.3), builder.uniform(0.2, 0.55)
    if type_sample < 0.3:
        builder.add_grid(
            primitives.create_torus(builder.uniform(0.1, 0.3), builder.resolution + 1),
            material,
            (0, 0, head_size),
            head_size,
        )
    elif type_sample < 0.7:
        builder.add_superellipsoid(
            material,
            (0, 0, head_size * 0.7),
            (builder.uniform(0.1, 0.5), builder.uniform(0.03, 0.15), head_size),
            builder.sample_roundness(0.5),
        )
    else:
        builder.add_tube(
            material,
            [(0, 0, 0), (builder.uniform(0, 0.3), 0, 2 * head_size)],
            (grip_radius / 2, grip_radius / 3),
            mirror=builder.sample_bernoulli(0.5),
        )


def build_rod_frame(builder: ShapeBuilder) -> None:
    """Build curved rods with a solid at each end: an arch, a stand or a clamp."""
    radius, axis_permutation = builder.uniform(0.04, 0.16), np.roll(np.eye(3), builder.rng.choice([0, 0, 1, 2]), axis=0)
    for _ in range(builder.rng.integers(1, 3)):
        end = builder.uniform((0.3, -1, -0.2), (0.9, -0.2, 0.2))
        control_points = (
            np.array([end, end * (1.6, -1.5, 0), end * (-1.6, -1.5, 0), end * (-1, 1, 1)]) @ axis_permutation
        )
        builder.add_tube(builder.choose_material(), control_points, (radius, radius))
        material, size, roundness = (
            builder.choose_material(),
            builder.uniform(0.12, 0.42, 3),
            builder.sample_roundness(),
        )
        for endpoint in control_points[[0, -1]]:
            builder.add_superellipsoid(material, endpoint, size, roundness)
