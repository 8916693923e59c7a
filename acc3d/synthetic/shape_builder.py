"""The builder of one procedural shape."""

from dataclasses import replace

import numpy as np

from acc3d.meshes import Mesh, normalize_vectors
from acc3d.synthetic.assembly import MeshAssembly
from acc3d.synthetic.procedural_textures import ProceduralMaterial, sample_color, sample_material


class ShapeBuilder(MeshAssembly):
    """A mesh assembly with its own RNG and material palette."""

    def __init__(self, rng: np.random.Generator) -> None:
        super().__init__()
        self.rng, self.uniform = rng, rng.uniform
        color = sample_color(rng)
        related_color = (
            color + (1 - color) * self.uniform(0.3, 0.8)
            if self.sample_bernoulli(0.6)
            else color * self.uniform(0.4, 0.8)
        )
        self.primary_material = sample_material(rng, color, 0.5)
        self.secondary_material = sample_material(
            rng, related_color if self.sample_bernoulli(0.5) else sample_color(rng), 0.2
        )
        self.accent_material = ProceduralMaterial(sample_color(rng))
        self.dark_material = ProceduralMaterial(sample_color(rng, "black"))

    def sample_bernoulli(self, probability: float) -> bool:
        return bool(self.rng.random() < probability)

    def choose_material(self, primary_probability: float = 0.5) -> ProceduralMaterial:
        """Return the primary material with probability `primary_probability`, or else the secondary or accent one."""
        return (
            self.primary_material
            if self.sample_bernoulli(primary_probability)
            else self.secondary_material
            if self.sample_bernoulli(0.6)
            else self.accent_material
        )

    def sample_roundness(self, box_probability: float = 0.2) -> float:
        return self.uniform(0.1, 0.5) if self.sample_bernoulli(box_probability) else self.uniform(0.7, 1.05)

    def build_perturbed_mesh(self, deformation: float) -> Mesh:
        """Return the mesh with random anisotropic scale, sinusoidal displacement and baked shading.

        `deformation` is the approximate slope of the displacement, in radians.
        """
        mesh = self.build_mesh().apply_transform(np.diag(np.exp(self.rng.normal(0, 0.1, 3))))
        wave_vectors = (
            self.rng.normal(0, [[3], [3], [6], [6], [14], [14]], (6, 3)) / np.ptp(mesh.vertices, axis=0).max()
        )
        amplitudes = self.rng.normal(0, deformation * self.uniform(), (6, 3)) / np.linalg.norm(
            wave_vectors, axis=1, keepdims=True
        ).clip(min=1)
        phases = mesh.vertices @ wave_vectors.T + self.uniform(0, 2 * np.pi, 6)
        normals = normalize_vectors(
            mesh.normals - (np.cos(phases)[mesh.faces] * (mesh.normals @ amplitudes.T)) @ wave_vectors
        )
        height = mesh.vertices[:, 1] - mesh.vertices[:, 1].max()
        shading = np.exp(self.uniform(0, 0.6) * height / np.ptp(height) + np.sin(phases) @ self.rng.normal(0, 0.06, 6))
        colors = (mesh.colors * shading[:, None]).clip(0, 1)
        return replace(mesh, vertices=mesh.vertices + np.sin(phases) @ amplitudes, normals=normals, colors=colors)
