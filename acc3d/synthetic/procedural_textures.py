"""Random palettes and patterns for generated shapes."""

from collections.abc import Callable, Sequence
from colorsys import hsv_to_rgb
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from acc3d.meshes import Floats

TEXTURE_SIZE = 64
# The sampling probability, then the ranges of hue, saturation and value.
COLOR_CATEGORIES = {
    "saturated": (0.30, (0, 1), (0.6, 1), (0.55, 1)),
    "warm": (0.10, (-0.03, 0.17), (0.65, 1), (0.7, 1)),
    "muted": (0.13, (0, 1), (0.15, 0.6), (0.25, 0.8)),
    "pastel": (0.07, (0, 1), (0.15, 0.45), (0.8, 1)),
    "brown": (0.16, (0.03, 0.12), (0.2, 0.75), (0.25, 0.9)),
    "gray": (0.09, (0, 1), (0, 0.1), (0.25, 0.75)),
    "white": (0.08, (0.05, 0.2), (0, 0.14), (0.82, 0.98)),
    "black": (0.07, (0, 1), (0, 0.3), (0.04, 0.2)),
}


@dataclass(frozen=True)
class ProceduralMaterial:
    """A constant sRGB color, or a texture with cylindrical or planar mapping."""

    color: Floats  # (3,)
    texture: NDArray[np.uint8] | None = None  # (T, T, 3)
    is_cylindrical: bool = True


def sample_color(rng: np.random.Generator, category: str | None = None) -> Floats:
    """Sample an sRGB color (3,) from `category`, or from a random entry of `COLOR_CATEGORIES`."""
    category = (
        category
        or list(COLOR_CATEGORIES)[
            rng.choice(len(COLOR_CATEGORIES), p=[probability for probability, *_ in COLOR_CATEGORIES.values()])
        ]
    )
    hue, saturation, value = (rng.uniform(*limits) for limits in COLOR_CATEGORIES[category][1:])
    return np.array(hsv_to_rgb(hue % 1, saturation, value))


def sample_material(rng: np.random.Generator, color: Floats, pattern_probability: float) -> ProceduralMaterial:
    """Return a material with base `color`, which is textured with probability `pattern_probability`."""
    if rng.random() >= pattern_probability:
        return ProceduralMaterial(color)
    pattern = PATTERNS[rng.integers(len(PATTERNS))]
    return _composite_patterns(
        rng, color, [pattern] * int(rng.integers(2, 5) if pattern in (_generate_label, _generate_band) else 1)
    )


def sample_printed_material(rng: np.random.Generator, color: Floats) -> ProceduralMaterial:
    """Return a packaging material: bands, labels and lettering composited over `color`."""
    return _composite_patterns(
        rng,
        color,
        [
            _generate_gradient,
            _generate_band,
            _generate_label,
            _generate_label,
            _generate_lettering,
            _generate_lettering,
        ][rng.integers(3) :],
    )


def _composite_patterns(
    rng: np.random.Generator, color: Floats, patterns: Sequence[Callable[..., Floats]]
) -> ProceduralMaterial:
    texture = np.broadcast_to(color, (TEXTURE_SIZE, TEXTURE_SIZE, 3))
    for pattern in patterns:
        pattern_color = (
            (color * rng.uniform(0.5, 1.4)).clip(0, 1) if pattern is _generate_mottling else sample_color(rng)
        )
        texture = texture + pattern(rng).clip(0, 1)[..., None] * (pattern_color - texture)
    return ProceduralMaterial(color, (texture * 255 + 0.5).astype(np.uint8), is_cylindrical=rng.random() < 0.6)


# A pattern function returns the blend weights (T, T) of a second color, which the caller clips to [0, 1].
_U, _V = np.meshgrid(*2 * [(np.arange(TEXTURE_SIZE) + 0.5) / TEXTURE_SIZE])


def _generate_stripes(rng: np.random.Generator) -> Floats:
    coordinate = (_V, _V, _U, _U + _V)[rng.integers(4)]
    return 4 * (np.cos(2 * np.pi * rng.integers(2, 8) * coordinate) - rng.uniform(-0.2, 0.6))


def _generate_checkerboard(rng: np.random.Generator) -> Floats:
    frequency = rng.integers(1, 5)
    return 0.5 + 8 * np.sin(2 * np.pi * frequency * _U) * np.sin(2 * np.pi * frequency * _V)


def _generate_spots(rng: np.random.Generator) -> Floats:
    frequency = rng.integers(3, 7)
    return 5 * (np.cos(2 * np.pi * frequency * _U) * np.cos(2 * np.pi * frequency * _V) - rng.uniform(0.3, 0.6))


def _generate_noise(rng: np.random.Generator, frequency_count: int) -> Floats:
    """Return smooth, tileable noise (T, T) with unit variance."""
    phases = 2 * np.pi * np.outer(_U[0], np.arange(1, frequency_count + 1))
    basis = np.hstack([np.cos(phases), np.sin(phases)])
    return basis @ rng.normal(0, 1 / frequency_count, (2 * frequency_count, 2 * frequency_count)) @ basis.T


def _generate_patches(rng: np.random.Generator) -> Floats:
    return rng.uniform(1.5, 6) * (_generate_noise(rng, int(rng.integers(1, 4))) - 0.3)


def _generate_mottling(rng: np.random.Generator) -> Floats:
    return 0.4 + 0.2 * _generate_noise(rng, 2) + 0.2 * _generate_noise(rng, 12)


def _generate_gradient(rng: np.random.Generator) -> Floats:
    return 0.5 + (_V - rng.uniform(0.3, 0.7)) * rng.choice([-1, 1]) * rng.uniform(1, 6)


def _generate_band(rng: np.random.Generator) -> Floats:
    return TEXTURE_SIZE * (rng.uniform(0.02, 0.15) - np.abs(_V - rng.uniform(0.1, 0.9)))


def _generate_label(rng: np.random.Generator) -> Floats:
    u, v = np.abs(_U - rng.normal(0.5, 0.1)), np.abs(_V - rng.uniform(0.25, 0.75)) * rng.uniform(0.7, 3)
    return TEXTURE_SIZE * (rng.uniform(0.08, 0.3) - (np.maximum(u, v) if rng.random() < 0.6 else np.hypot(u, v)))


def _generate_lettering(rng: np.random.Generator) -> Floats:
    return _generate_label(rng).clip(0, 1) * 3 * _generate_noise(rng, int(rng.integers(6, 16)))


PATTERNS = (
    _generate_stripes,
    _generate_checkerboard,
    _generate_spots,
    _generate_patches,
    _generate_mottling,
    _generate_mottling,
    _generate_mottling,
    _generate_gradient,
    _generate_gradient,
    _generate_band,
    _generate_label,
)
