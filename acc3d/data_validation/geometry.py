"""The further checks that hold for Era3D's six cameras: exact silhouette invariants, and diagnosis of a view order."""

from collections.abc import Iterator
from functools import cached_property
from itertools import permutations

import numpy as np

from acc3d.cameras import VIEWS
from acc3d.data_validation.diagnostics import Diagnostic
from acc3d.data_validation.normals import (
    MAX_BACKFACING,
    MAX_RESIDUAL_RATIO,
    SUSPECT_BACKFACING,
    Hypothesis,
    NormalValidator,
)
from acc3d.meshes import Floats, Indices
from acc3d.normal_statistics import compute_backfacing_fractions, compute_neighbor_distance
from acc3d.silhouette_consistency import compute_convexity_error, compute_mirror_error, count_inconsistent_rows

VIEW_ORDERS = np.array(list(permutations(range(len(VIEWS)))))  # each row maps a view index to an image index
IDENTITY_ORDER = VIEW_ORDERS[0]
# Thresholds on the measures of `silhouette_consistency`.
MAX_MIRROR_ERROR, SUSPECT_CONVEXITY_ERROR, INCONSISTENT_ROW_THRESHOLD = 0.04, 0.25, 2
MAX_NEIGHBOR_DISTANCE_RATIO = 0.7  # another order is accepted if it reduces the neighbor distance below this fraction


class Era3DGeometryValidator(NormalValidator):
    def find_first_error(self) -> Diagnostic | None:
        """Return the diagnostic of the first check that fails. Each check assumes that the previous ones passed."""
        return (
            self._check_encoding()
            or self._check_blank_views()
            or self._check_silhouettes()
            or self._check_normal_frame()
            or self._check_neighbor_views()
        )

    @cached_property
    def backfacing_fractions(self) -> Floats:
        """The fraction (6, 6) of each image's normals that face away from each camera."""
        return compute_backfacing_fractions(self.normals, self.masks, self.camera_rotations[:, 2].astype(np.float32))

    @cached_property
    def neighbor_distances(self) -> Floats:
        """The neighbor distance of each view order; 0 for normals in a common frame, which identify their camera."""
        if self.example.layout.normal_frame != "own":
            return np.zeros(len(VIEW_ORDERS))
        return compute_neighbor_distance(self.normals, self.masks, VIEW_ORDERS)

    @cached_property
    def view_backfacing(self) -> Floats:
        return self.backfacing_fractions.diagonal()

    def _compute_backfacing(self, rotations: Floats) -> Floats:
        return compute_backfacing_fractions(self.normals, self.masks, rotations[:, 2].astype(np.float32)).diagonal()

    def _check_silhouettes(self) -> Diagnostic | None:
        mirror_error = compute_mirror_error(self.masks, IDENTITY_ORDER[None])[0]
        convexity_error = compute_convexity_error(self.masks, IDENTITY_ORDER[None])[0]
        if count_inconsistent_rows(self.masks) >= INCONSISTENT_ROW_THRESHOLD:
            cause = "the object's height differs between views"
        elif mirror_error > MAX_MIRROR_ERROR or convexity_error > SUSPECT_CONVEXITY_ERROR:
            max_backfacing = self._compute_max_backfacing(IDENTITY_ORDER) + SUSPECT_BACKFACING
            if (order := self._find_best_order(max_backfacing, MAX_RESIDUAL_RATIO * convexity_error)) is not None:
                return self._describe_view_order(order)
            if mirror_error <= MAX_MIRROR_ERROR:
                return None
            cause = "opposite views do not mirror each other"
        else:
            return None
        message = f"{self.example.directory}: {cause}, as in perspective, tilted or permuted views"
        return Diagnostic("perspective", message)

    def _compute_max_backfacing(self, orders: Indices) -> Floats:
        return self.backfacing_fractions[orders, IDENTITY_ORDER].max(-1)

    def _find_best_order(self, max_backfacing: float | Floats, max_convexity_error: float) -> Indices | None:
        """Return the non-identity order within both limits that fits best and moves the fewest images, or None."""
        orders = VIEW_ORDERS[1:]
        backfacing = self._compute_max_backfacing(orders)
        convexity_errors = compute_convexity_error(self.masks, orders)
        is_feasible = (
            (backfacing <= max_backfacing)
            & (convexity_errors <= max(max_convexity_error, 0.02))
            & (compute_mirror_error(self.masks, orders) <= MAX_MIRROR_ERROR)
        )
        moved_counts = (orders != IDENTITY_ORDER).sum(1)
        costs = 10 * backfacing + convexity_errors + 10 * self.neighbor_distances[1:] + 0.05 * moved_counts
        return orders[is_feasible][costs[is_feasible].argmin()] if is_feasible.any() else None

    def _describe_view_order(self, order: Indices) -> Diagnostic:
        names = self.example.rig.view_names
        swaps = [f"{names[image]} shows {names[view]}" for view, image in enumerate(order) if view != image]
        return Diagnostic("view order", f"{self.example.directory} has swapped views: {', '.join(swaps)}")

    def _check_neighbor_views(self) -> Diagnostic | None:
        """Detect what silhouettes cannot: clockwise cameras, or a symmetric object with front and back swapped."""
        threshold = MAX_NEIGHBOR_DISTANCE_RATIO * self.neighbor_distances[0] - 0.03
        if self.neighbor_distances.min() < threshold:
            order = self._find_best_order(MAX_BACKFACING, SUSPECT_CONVEXITY_ERROR)
            if order is not None and self.neighbor_distances[(order == VIEW_ORDERS).all(1)] < threshold:
                return self._describe_view_order(order)
        return None

    def _generate_hypotheses(self, max_backfacing: float) -> Iterator[Hypothesis]:
        yield from super()._generate_hypotheses(max_backfacing)
        if (order := self._find_best_order(max_backfacing, SUSPECT_CONVEXITY_ERROR)) is not None:
            yield self._describe_view_order(order), self.camera_rotations, order
