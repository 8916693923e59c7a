"""Validation of any rig's normal maps, and diagnosis of the convention error behind a mismatch."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from acc3d.cameras import compute_front_frame_rotations, compute_pixel_centers, decode_normals
from acc3d.data.example import Example
from acc3d.data_validation.diagnostics import Diagnostic
from acc3d.meshes import Floats, Indices, decode_srgb, encode_srgb, normalize_vectors
from acc3d.normal_statistics import (
    BACKFACING_TOLERANCE,
    compute_flip_score,
    count_contour_votes,
    count_integrability_votes,
)
from acc3d.silhouette_consistency import OPAQUE_COVERAGE

FRAME_LABELS = {"front": "the front camera's frame", "own": "each view's own frame", "world": "a Z-up world frame"}
# Thresholds on the measures of `normal_statistics`. Exceeding a SUSPECT threshold is an error only if a hypothesis
# explains it.
SUSPECT_BACKFACING, MAX_BACKFACING = 0.04, 0.3
INTEGRABILITY_THRESHOLD, VIEW_INTEGRABILITY_THRESHOLD, CONTOUR_THRESHOLD = 0.3, 0.6, 0.5
# For a whole view set. A cylinder has no mixed derivatives, but its six contours add a few dozen spurious votes.
INTEGRABILITY_PSEUDOCOUNT = 50
MAX_RESIDUAL_RATIO = 0.25  # an accepted hypothesis leaves at most this fraction of the error

type Hypothesis = tuple[Diagnostic, Floats, Indices]  # with the rotations (V, 3, 3) and view order (V,) that correct it


@dataclass(frozen=True)
class NormalValidator:
    example: Example
    rgb: NDArray[np.uint8]  # (V, S, S, 3), as stored
    masks: Floats  # (V, S, S), in [0, 1]

    def find_first_error(self) -> Diagnostic | None:
        """Return the diagnostic of the first check that fails. Each check assumes that the previous ones passed."""
        return self._check_encoding() or self._check_blank_views() or self._check_normal_frame()

    @cached_property
    def normals(self) -> Floats:
        return normalize_vectors(decode_normals(self.rgb))

    @cached_property
    def camera_rotations(self) -> Floats:
        """The rotations (V, 3, 3) from the layout's normal frame to each view's camera frame."""
        return self.example.rig.rotations @ self.example.front_frame_rotations

    @cached_property
    def view_backfacing(self) -> Floats:
        """The result (V,) of `_compute_backfacing` for the layout's own normal frame."""
        return self._compute_backfacing(self.camera_rotations)

    def _compute_backfacing(self, rotations: Floats) -> Floats:
        """Return the fraction (V,) of each view's normals that face away from their ray, after `rotations`."""
        centers, is_opaque = compute_pixel_centers(self.masks.shape[1]), self.masks > OPAQUE_COVERAGE
        backfacing_counts = []
        for index, camera in enumerate(self.example.rig.cameras):
            rows, columns = is_opaque[index].nonzero()
            slope = camera.width / camera.distance
            directions = np.stack([-centers[columns] * slope, centers[rows] * slope, np.ones(len(rows))], -1)
            camera_normals = self.normals[index, rows, columns] @ rotations[index].T
            cosines = (camera_normals * normalize_vectors(directions)).sum(1)
            backfacing_counts.append(np.count_nonzero(cosines < -BACKFACING_TOLERANCE))
        areas = is_opaque.sum((1, 2))
        return np.array(backfacing_counts) / np.maximum(areas, max(16, areas.max() / 10))  # down-weights small views

    def _get_path(self, view_index: int | np.integer) -> Path:
        return self.example.view_files[view_index]

    def _check_encoding(self) -> Diagnostic | None:
        for view_index, (rgb, mask) in enumerate(zip(self.rgb, self.masks, strict=True)):
            values = rgb[mask > OPAQUE_COVERAGE] / np.float32(255)
            if len(values) < 4 or (error := _compute_length_error(values)) < 0.06:
                continue
            for cause, invert_gamma in (("gamma-encoded", decode_srgb), ("gamma-decoded", encode_srgb)):
                if _compute_length_error(invert_gamma(values)) < error / 3:
                    return Diagnostic("normal encoding", f"{self._get_path(view_index)} is {cause}")
            if error > 0.15:
                return Diagnostic("normal encoding", f"{self._get_path(view_index)} does not contain unit normals")
        return None

    def _check_blank_views(self) -> Diagnostic | None:
        """Report an empty view, unless all the surfaces in the other views are edge-on to its camera."""
        is_blank = ~self.masks.any((1, 2))
        for view_index in np.flatnonzero(is_blank):
            camera_direction = self.example.rig.rotations[view_index, 2]
            directions = self.example.front_frame_rotations.transpose(0, 2, 1) @ camera_direction
            cosines = np.abs(np.einsum("vhwi,vi->vhw", self.normals, directions))[self.masks > OPAQUE_COVERAGE]
            if is_blank.all() or cosines.sum() > max(8, 0.02 * len(cosines)):
                return Diagnostic("blank render", f"{self._get_path(view_index)} shows no object")
        return None

    def _compute_flip_scores(self, rotations: Floats, order: Indices) -> tuple[Floats, Floats]:
        """Return the flipped-axis scores of the whole set (3,) and of each view (V,), scaled to a threshold of 1."""
        camera_normals = self.normals[order] @ rotations.transpose(0, 2, 1)[:, None].astype(np.float32)
        masks = self.masks[order]
        votes = count_integrability_votes(camera_normals, masks)
        integrability_score = compute_flip_score(votes.sum(0), INTEGRABILITY_PSEUDOCOUNT) / INTEGRABILITY_THRESHOLD
        contour_scores = compute_flip_score(count_contour_votes(camera_normals, masks).sum(1)) / CONTOUR_THRESHOLD
        view_scores = compute_flip_score(votes) / VIEW_INTEGRABILITY_THRESHOLD
        return np.array([integrability_score, *contour_scores]), view_scores

    def _check_normal_frame(self) -> Diagnostic | None:
        backfacing = self.view_backfacing
        set_scores, view_scores = self._compute_flip_scores(self.camera_rotations, np.arange(len(self.masks)))
        is_flipped = max(set_scores.max(), view_scores.max()) >= 1
        if backfacing.max() < SUSPECT_BACKFACING and not is_flipped:
            return None
        max_backfacing = MAX_RESIDUAL_RATIO * max(float(backfacing.max()), SUSPECT_BACKFACING)
        max_backfacing += SUSPECT_BACKFACING * is_flipped
        total_score = float(set_scores.sum())
        # A box has no votes for either sign, so a hypothesis with a score of 0 must be acceptable.
        baseline_score = max(total_score, 0) if backfacing.max() > MAX_BACKFACING else total_score
        candidates: list[tuple[int, int, Diagnostic]] = []
        for diagnostic, rotations, order in self._generate_hypotheses(max_backfacing):
            set_residuals, view_residuals = self._compute_flip_scores(rotations, order)
            if max(set_residuals.max(), view_residuals.max()) < 1 and set_residuals.sum() <= baseline_score + 0.1:
                candidates.append((round(set_residuals.sum()), len(candidates), diagnostic))
        if candidates:
            return min(candidates)[-1]
        if backfacing.max() > MAX_BACKFACING:
            expected = FRAME_LABELS[self.example.layout.normal_frame]
            message = f"{backfacing.max():.0%} of its normals face away from the camera; they should be in {expected}"
            return Diagnostic("normal frame", f"{self._get_path(backfacing.argmax())}: {message}")
        if is_flipped:
            path = self._get_path(view_scores.argmax())
            return Diagnostic("flipped normal axis", f"{path}: its X or Y axis is flipped")
        return None

    def _generate_hypotheses(self, max_backfacing: float) -> Iterator[Hypothesis]:
        """Yield the convention errors whose correction satisfies `max_backfacing`, the most likely first."""
        example, expected_frame = self.example, self.example.layout.normal_frame
        axis_signs = sorted(product((1, -1), repeat=3), key=lambda signs: signs.count(-1))
        transforms = {_describe_flipped_axes(signs): np.diag(signs) for signs in axis_signs}
        transforms["red and blue exchanged"] = np.eye(3)[::-1]
        combinations = product(transforms, FRAME_LABELS)
        hypotheses = sorted(combinations, key=lambda pair: bool(pair[0]) + (pair[1] != expected_frame))[1:]
        azimuth = example.layout.get_azimuth(example.input_file)
        for transform_label, frame in hypotheses:
            front_rotations = compute_front_frame_rotations(example.rig.rotations, frame, azimuth)
            rotations = example.rig.rotations @ front_rotations @ transforms[transform_label]
            if self._compute_backfacing(rotations).max() > max_backfacing:
                continue
            if frame == expected_frame:
                kind, cause = "flipped normal axis", f"the normal maps have {transform_label}"
            else:
                actual = FRAME_LABELS[frame] + (f", with {transform_label}" if transform_label else "")
                kind, cause = "normal frame", f"the normals are in {actual}, not in {FRAME_LABELS[expected_frame]}"
            yield Diagnostic(kind, f"{example.directory}: {cause}"), rotations, np.arange(len(self.masks))


def _describe_flipped_axes(signs: tuple[int, ...]) -> str:
    axes = " and ".join(axis for axis, sign in zip("XYZ", signs, strict=True) if sign < 0)
    return axes and f"{axes} flipped"


def _compute_length_error(encoded_normals: Floats) -> float:
    return float(np.abs(np.linalg.norm(2 * encoded_normals - 1, axis=1) - 1).mean())
