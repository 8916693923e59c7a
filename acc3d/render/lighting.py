"""Shading of the input images: ambient light, directional lights without shadows, and ambient occlusion."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.ndimage import gaussian_filter1d

from acc3d.meshes import Floats, decode_srgb, encode_srgb, normalize_vectors
from acc3d.render.raycast import RenderBuffers


@dataclass(frozen=True)
class Light:
    ambient_intensity: float  # of the hemispherical ambient term
    directional_lights: Floats  # (K, 3): direction in the camera frame, times intensity
    tint: Floats  # (3,): mean irradiance over the object, in linear RGB
    specular_intensity: float  # of the first directional light's highlight
    occlusion_strength: float  # fraction of the irradiance lost at full occlusion, in [0, 1]

    @classmethod
    def from_rng(cls, rng: np.random.Generator) -> Self:
        """Sample lighting from mostly ambient to mostly directional, biased to above and in front, as in photos."""
        light_count = rng.integers(1, 4)
        directions = normalize_vectors(rng.normal([0, 0.6, 0.7], [0.6, 0.4, 0.35], (light_count, 3)))
        ambient_intensity = rng.uniform(0.2, 0.8)
        directional_lights = (
            directions * np.sort(rng.dirichlet(np.ones(light_count)))[::-1, None] * (1 - ambient_intensity) * 1.5
        )
        tint = np.exp(rng.normal(-0.05, 0.1) + rng.normal(0, 0.04) * np.array([1, 0, -1]))
        return cls(ambient_intensity, directional_lights, tint, max(0, rng.uniform(-0.2, 0.2)), rng.uniform(0.1, 0.7))

    def shade_view(self, buffers: RenderBuffers, rotation: Floats) -> Floats:
        """Return shaded sRGB (S, S, 3) for `buffers`, which were rendered with the world-to-camera `rotation`."""
        is_covered = buffers.coverage > 0
        shaded_colors = np.ones_like(buffers.colors)
        if not is_covered.any():
            return shaded_colors
        normals = buffers.normals[is_covered] @ rotation.T
        irradiance = self.ambient_intensity * (1 + 0.25 * normals[:, 1]) + np.maximum(
            normals @ self.directional_lights.T, 0
        ).sum(1)
        irradiance *= 1 - self.occlusion_strength * _estimate_ambient_occlusion(buffers)[is_covered]
        irradiance /= irradiance.mean()  # auto-exposure
        half_vector = normalize_vectors(normalize_vectors(self.directional_lights[0]) + np.array([0, 0, 1]))
        specular = self.specular_intensity * np.maximum(normals @ half_vector, 0) ** 40
        shaded_colors[is_covered] = encode_srgb(
            decode_srgb(buffers.colors[is_covered]) * irradiance[:, None] * self.tint + specular[:, None]
        )
        return shaded_colors.clip(0, 1)


def _estimate_ambient_occlusion(buffers: RenderBuffers) -> Floats:
    """Return screen-space occlusion (S, S) in [0, 1], from each pixel's depth behind its neighborhood's mean."""
    sigma, (rows, columns) = 0.03 * len(buffers.depth), buffers.bounding_box

    def blur_image(values: Floats) -> Floats:
        """Blur `values` in place. The result is valid only in the bounding box, which holds all covered pixels.

        Blurring the full image would take 10% of the render time of a view set.
        """
        values[:, columns] = gaussian_filter1d(values[:, columns], sigma, axis=0)
        values[rows] = gaussian_filter1d(values[rows], sigma, axis=1)
        return values

    local_mean_depth = blur_image(buffers.depth * buffers.coverage) / np.maximum(
        blur_image(buffers.coverage.copy()), 1e-6
    )
    return np.tanh(np.maximum(local_mean_depth - buffers.depth, 0) / 0.05) * np.minimum(buffers.coverage, 1)
