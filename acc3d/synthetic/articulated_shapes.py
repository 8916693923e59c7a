"""Procedural shape families with a head and limbs."""

import numpy as np

from acc3d.meshes import Floats, normalize_vectors
from acc3d.synthetic import primitives
from acc3d.synthetic.procedural_textures import ProceduralMaterial
from acc3d.synthetic.shape_builder import ShapeBuilder


def _add_head(builder: ShapeBuilder, position: Floats, radius: float, roundness: float = 1.0) -> None:
    size = radius * builder.uniform((0.9, 0.8, 0.8), (1.2, 1.05, 1.1))
    material = builder.choose_material(0.75)
    builder.add_superellipsoid(material, position, size, roundness)
    surface_scale = 1 + 0.25 * (1 - roundness)
    if builder.sample_bernoulli(0.3):  # a face in the secondary material
        builder.add_superellipsoid(
            builder.secondary_material,
            position + size * (0, -0.05, 0.42 * surface_scale),
            size * (0.75, 0.68, 0.62),
            roundness,
        )
    if builder.sample_bernoulli(0.75):  # a muzzle or a beak
        muzzle_size, center = (
            size * builder.uniform((0.28, 0.13, 0.25), (0.55, 0.4, 0.65)),
            position + size * (0, -builder.uniform(0.15, 0.35), 0.8),
        )
        builder.add_superellipsoid(builder.choose_material(0.25), center, muzzle_size)
        if builder.sample_bernoulli(0.6):
            builder.add_superellipsoid(
                builder.dark_material, center + muzzle_size * (0, 0.3, 0.9), radius * builder.uniform(0.08, 0.17)
            )
    if builder.sample_bernoulli(0.9):
        eye_position = (
            position
            + size
            * normalize_vectors(np.array([builder.uniform(0.3, 0.65), builder.uniform(0.1, 0.4), 0.85]))
            * surface_scale
        )
        builder.add_superellipsoid(
            builder.dark_material if builder.sample_bernoulli(0.8) else builder.accent_material,
            eye_position,
            radius * builder.uniform(0.07, 0.17),
            mirror=True,
        )
    if builder.sample_bernoulli(0.65):  # ears: round, long or drooping
        angle, length = (
            builder.uniform(20, 95),
            builder.uniform(0.25, 0.4) if builder.sample_bernoulli(0.65) else builder.uniform(0.5, 0.9),
        )
        root = position + size * np.array([np.sin(np.radians(angle)), np.cos(np.radians(angle)), 0]) * (
            0.85 + length / 2
        )
        ear_size = radius * np.array([builder.uniform(0.2, 0.38), length, builder.uniform(0.1, 0.2)])
        builder.add_superellipsoid(
            material if builder.sample_bernoulli(0.7) else builder.secondary_material,
            root,
            ear_size,
            euler_angles=(0, 0, -angle * builder.uniform(0.5, 1.7)),
            mirror=True,
        )
    if builder.sample_bernoulli(0.1):  # horns or antennae
        horn_points = position + size * np.array(
            [(0.4, 0.7, 0), (builder.uniform(0.5, 1.2), 1.2, 0), builder.uniform((0.3, 1.3, -0.6), (1.2, 1.9, 0.6))]
        )
        builder.add_tube(builder.accent_material, horn_points, (radius * 0.14, radius * 0.05), mirror=True)
    elif builder.sample_bernoulli(0.15):  # a hat
        builder.add_grid(
            primitives.create_cylinder(builder.uniform(0, 1), builder.resolution),
            builder.accent_material,
            position + size * (0, 1.1, 0),
            size * (0.75, 0.4, 0.75),
        )


def _add_limb_pair(
    builder: ShapeBuilder,
    material: ProceduralMaterial,
    root: Floats,
    tip_offset: Floats,
    radius: float,
    end_material: ProceduralMaterial | None,
) -> None:
    """Add two limbs, mirrored or posed independently. With an `end_material`, add their hands or feet too."""
    mirror, taper, end_scale = builder.sample_bernoulli(0.7), builder.uniform(0.7, 1.15), builder.uniform(1, 1.35, 3)
    length = np.linalg.norm(tip_offset)
    for side_sign in [np.ones(3)] if mirror else [np.ones(3), np.array([-1, 1, 1])]:
        tip = root + tip_offset + (0 if mirror else length * builder.rng.normal(0, 0.2, 3))
        midpoint = (root + tip) / 2 + length * builder.rng.normal(0, 0.12, 3)
        builder.add_tube(material, np.array([root, midpoint, tip]) * side_sign, (radius, radius * taper), mirror)
        if end_material is not None:
            builder.add_superellipsoid(
                end_material,
                (tip + np.array([0, 0, 0.3 * radius])) * side_sign,
                radius * taper * end_scale * (1, 1, 1.2),
                mirror=mirror,
            )


def build_plush_toy(builder: ShapeBuilder) -> None:
    """Build a plush toy with a large head, seated or standing."""
    body_size, head_radius = builder.uniform((0.55, 0.65, 0.45), (0.85, 1.0, 0.75)), builder.uniform(0.45, 0.85)
    builder.add_superellipsoid(builder.choose_material(0.85), (0, 0, 0), body_size, builder.uniform(0.7, 1))
    if builder.sample_bernoulli(0.35):
        builder.add_superellipsoid(
            builder.secondary_material, body_size * (0, -0.1, 0.42), body_size * (0.7, 0.7, 0.65)
        )
    _add_head(
        builder,
        np.array(
            [
                builder.rng.normal(0, 0.04),
                body_size[1] + head_radius * builder.uniform(0.3, 0.65),
                builder.uniform(0, 0.2),
            ]
        ),
        head_radius,
        builder.uniform(0.8, 1),
    )
    if builder.sample_bernoulli(0.25):
        builder.add_grid(
            primitives.create_torus(0.25, builder.resolution),
            builder.accent_material,
            body_size * (0, 0.78, 0.1),
            body_size[0] * 0.85,
        )
    material, end_material = (
        builder.choose_material(0.85),
        builder.choose_material(0.2) if builder.sample_bernoulli(0.5) else None,
    )
    _add_limb_pair(
        builder,
        material,
        body_size * (0.7, 0.5, 0),
        builder.uniform((0.1, -1.0, 0), (0.7, 0.1, 0.7)),
        builder.uniform(0.16, 0.3),
        end_material,
    )
    leg_offset = (
        builder.uniform((0.1, -0.4, 0.5), (0.65, 0, 1.1))
        if builder.sample_bernoulli(0.65)
        else builder.uniform((0, -1.1, 0), (0.25, -0.5, 0.2))
    )
    _add_limb_pair(
        builder, material, body_size * (0.5, -0.65, 0.1), leg_offset, builder.uniform(0.2, 0.35), end_material
    )
    if builder.sample_bernoulli(0.4):
        builder.add_superellipsoid(builder.choose_material(), body_size * (0, -0.55, -0.9), builder.uniform(0.12, 0.28))


def build_figurine(builder: ShapeBuilder) -> None:
    """Build a doll or a robot."""
    body_size, head_radius, roundness = (
        builder.uniform((0.35, 0.5, 0.25), (0.7, 0.8, 0.5)),
        builder.uniform(0.25, 0.6),
        builder.sample_roundness(0.5),
    )
    builder.add_superellipsoid(builder.primary_material, (0, 0, 0), body_size, roundness * 0.85)
    _add_head(builder, np.array([0, body_size[1] + head_radius * 0.75, 0]), head_radius, roundness)
    _add_limb_pair(
        builder,
        builder.choose_material(),
        body_size * (1, 0.65, 0),
        builder.uniform((0.1, -1.1, -0.1), (0.8, 0.3, 0.5)),
        builder.uniform(0.1, 0.22),
        builder.choose_material(0.2),
    )
    _add_limb_pair(
        builder,
        builder.choose_material(0.3),
        body_size * (0.5, -0.8, 0),
        builder.uniform((0, -1.5, -0.1), (0.35, -0.5, 0.2)),
        builder.uniform(0.14, 0.27),
        builder.choose_material(0),
    )
    if builder.sample_bernoulli(0.25):
        builder.add_grid(
            primitives.create_cylinder(0.6, builder.resolution),
            builder.choose_material(0.3),
            body_size * (0, -1, 0),
            body_size * (1.5, 0.6, 1.7),
        )
    if builder.sample_bernoulli(0.3):
        builder.add_superellipsoid(
            builder.choose_material(0),
            body_size * (0, 0.1, builder.rng.choice([-0.9, 0.7])),
            body_size * (0.65, 0.55, 0.5),
            0.3,
        )


def build_toy_quadruped(builder: ShapeBuilder) -> None:
    """Build a stylized animal with four legs, a neck and a tail."""
    body_size = builder.uniform((0.35, 0.35, 0.7), (0.6, 0.6, 1.15))
    builder.add_superellipsoid(builder.primary_material, (0, 0, 0), body_size, builder.uniform(0.7, 1))
    head_position, radius = (
        body_size * (0, 0.3, 0.85) + builder.uniform((-0.1, 0, 0.1), (0.1, 0.9, 0.5)),
        builder.uniform(0.25, 0.55),
    )
    builder.add_tube(
        builder.primary_material, [body_size * (0, 0.1, 0.6), head_position], (body_size[0] * 0.7, radius * 0.6)
    )
    _add_head(builder, head_position, radius)
    material, length, thickness, end_material = (
        builder.choose_material(0.8),
        builder.uniform(0.35, 1.1),
        builder.uniform(0.1, 0.24),
        builder.choose_material(0) if builder.sample_bernoulli(0.4) else None,
    )
    for z in (-0.6, 0.55):
        _add_limb_pair(
            builder,
            material,
            body_size * (0.55, -0.3, z),
            np.array([builder.uniform(0, 0.2), -length, builder.uniform(-0.1, 0.15)]),
            thickness,
            end_material,
        )
    root = body_size * (0, 0.2, -0.8)
    tail_points = [
        root,
        root + builder.uniform((0, -0.2, -0.6), (0, 0.3, -0.2)),
        root + builder.uniform((-0.3, -0.6, -1.2), (0.3, 0.8, -0.3)),
    ]
    builder.add_tube(builder.choose_material(0.7), tail_points, (builder.uniform(0.06, 0.3), 0.05))


def build_bird(builder: ShapeBuilder) -> None:
    """Build a rounded body with wings or fins: a bird or, without a head, a fish or an aircraft."""
    has_head = builder.sample_bernoulli(0.65)
    body_size = (
        builder.uniform((0.55, 0.45, 0.65), (0.85, 0.8, 1.1))
        if has_head
        else builder.uniform((0.2, 0.25, 1), (0.5, 0.6, 1.4))
    )
    builder.add_superellipsoid(builder.primary_material, (0, 0, 0), body_size, builder.uniform(0.75, 1))
    material = builder.choose_material(0.65)
    if has_head:
        radius = builder.uniform(0.35, 0.62)
        _add_head(
            builder,
            body_size * (0, 0.85, builder.uniform(0.2, 0.6)) + (0, radius * builder.uniform(0.3, 0.7), 0),
            radius,
        )
    else:
        builder.add_superellipsoid(
            material,
            body_size * (0, 0.9, builder.uniform(-0.9, 0)),
            (0.05, builder.uniform(0.2, 0.45), 0.25),
            euler_angles=(-25, 0, 0),
        )
    if has_head and builder.sample_bernoulli(0.8):
        builder.add_superellipsoid(
            material,
            body_size * (0.85, 0.1, -0.1),
            body_size * (0.25, 0.5, 0.65),
            euler_angles=(builder.uniform(0, 30), 0, 0),
            mirror=True,
        )
    else:
        span = builder.uniform(0.35, 0.9)
        builder.add_superellipsoid(
            material,
            (span, 0, 0.1),
            (span, 0.06, builder.uniform(0.2, 0.4)),
            0.7,
            (0, builder.uniform(0, 30), builder.uniform(-25, 25)),
            mirror=True,
        )
    builder.add_superellipsoid(
        material,
        body_size * (0, 0.35, -0.9),
        builder.uniform((0.2, 0.08, 0.2), (0.5, 0.25, 0.45)),
        euler_angles=(builder.uniform(0, 55), 0, 0),
    )
    if has_head and builder.sample_bernoulli(0.4):
        _add_limb_pair(
            builder,
            builder.accent_material,
            body_size * (0.35, -0.8, 0),
            np.array([0, -builder.uniform(0.2, 0.7), 0.1]),
            builder.uniform(0.06, 0.12),
            builder.accent_material,
        )


def build_person(builder: ShapeBuilder) -> None:
    """Build a posed figure with realistic proportions, optionally with an item in its hand or on its back."""
    chest_size, head_radius, limb_radius = (
        builder.uniform((0.3, 0.35, 0.2), (0.55, 0.5, 0.38)),
        builder.uniform(0.18, 0.36),
        builder.uniform(0.09, 0.2),
    )
    lean_offset, leg_material, skin_material = (
        builder.rng.normal(0.04, 0.08),
        builder.choose_material(0.4),
        builder.choose_material(0.5),
    )
    builder.add_superellipsoid(builder.primary_material, (0, 0.2, lean_offset), chest_size, builder.uniform(0.6, 1))
    builder.add_superellipsoid(
        leg_material, (0, -0.25, 0), chest_size * builder.uniform(0.7, 1.1), builder.uniform(0.7, 1)
    )
    _add_head(builder, np.array([0, 0.2 + chest_size[1] + head_radius * 0.7, 2 * lean_offset]), head_radius)
    shoulder, arm_offset = (
        chest_size * (0.95, 0.6, 0) + (0, 0.2, lean_offset),
        builder.uniform((0.1, -1.1, -0.1), (0.6, -0.2, 0.55)),
    )
    _add_limb_pair(builder, skin_material, shoulder, arm_offset, limb_radius, builder.choose_material(0.3))
    hip, leg_offset = chest_size * (0.5, 0, 0) - (0, 0.45, 0), builder.uniform((0, -1.4, -0.15), (0.45, -0.6, 0.15))
    builder.add_tube(
        leg_material,
        [hip, hip + leg_offset * (0.8, 0.5, 0) + (0, 0, builder.uniform(0, 0.3)), hip + leg_offset],
        (limb_radius * 1.35, limb_radius),
        mirror=True,
    )
    builder.add_superellipsoid(
        builder.choose_material(0.3),
        hip + leg_offset + (0, -limb_radius / 2, limb_radius),
        limb_radius * builder.uniform((1, 0.6, 1.7), (1.4, 1, 2.4)),
        mirror=True,
    )
    if builder.sample_bernoulli(0.35):
        builder.add_superellipsoid(
            builder.choose_material(0.2),
            (0, 0.05, -chest_size[2] * 0.8),
            chest_size * builder.uniform((0.7, 0.9, 0.4), (1.15, 1.6, 0.9)),
            builder.sample_roundness(),
        )
    if builder.sample_bernoulli(0.2):
        builder.add_tube(
            builder.accent_material,
            [shoulder + arm_offset, shoulder + arm_offset + builder.rng.normal(0, 0.45, 3)],
            (0.05, 0.04),
        )


def build_realistic_quadruped(builder: ShapeBuilder) -> None:
    """Build a realistically proportioned animal with a long body: cattle, a cat, a horse or a thick-tailed reptile."""
    builder.resolution += 2
    body_size, is_reptile = builder.uniform((0.24, 0.28, 0.6), (0.42, 0.45, 0.95)), builder.sample_bernoulli(0.35)
    builder.add_superellipsoid(builder.primary_material, (0, 0, 0), body_size, builder.uniform(0.7, 1))
    radius, head_position = (
        builder.uniform(0.15, 0.3),
        body_size * (0, 0.3, 0.85) + builder.uniform((-0.15, -0.1, 0.2), (0.15, 0.8, 0.65)),
    )
    builder.add_tube(
        builder.choose_material(0.7),
        [body_size * (0, 0.05, 0.55), head_position],
        (body_size[0] * builder.uniform(0.75, 1.2), radius * builder.uniform(0.6, 1)),
    )
    _add_head(builder, head_position, radius)
    builder.add_tube(
        builder.primary_material,
        [head_position, head_position + radius * builder.uniform((0, -0.9, 0.7), (0, 0, 1.5))],
        (radius * 0.8, radius * 0.5),
    )
    length, paw_material = builder.uniform(0.45, 1), builder.choose_material(0.3)
    for z in (-0.65, 0.6):
        leg_length = length * (0.4 if is_reptile and z > 0 and builder.sample_bernoulli(0.5) else 1)
        for side_sign in (-1, 1):
            root = body_size * (0.6 * side_sign, -0.2, z)
            foot = root + np.array([side_sign * builder.uniform(0, 0.12), -leg_length, builder.rng.normal(0, 0.13)])
            builder.add_tube(
                builder.primary_material,
                [root, (root + foot) / 2 + (0, 0, builder.rng.normal(0, 0.1)), foot],
                (body_size[0] * 0.5, 0.07),
            )
            builder.add_superellipsoid(paw_material, foot + np.array([0, 0, 0.03]), (0.09, 0.06, 0.12))
    root = body_size * (0, 0.2, -0.75)
    tip = root + (
        builder.uniform((-0.5, -0.5, -1.6), (0.5, 0.4, -0.8))
        if is_reptile
        else builder.uniform((-0.2, -0.8, -0.7), (0.2, 0.4, -0.2))
    )
    builder.add_tube(
        builder.primary_material,
        [root, root - (0, 0, 0.45), tip],
        (body_size[0] * 0.75 if is_reptile else builder.uniform(0.04, 0.1), 0.04),
    )
