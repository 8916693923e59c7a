"""Selection of the cameras and the normal frame that explain a set of figures best."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from acc3d.rigs.base import Camera
from acc3d.view_import.consistency import THUMBNAIL_MARGIN, Thumbnail, VisualHull
from acc3d.view_import.figures import Figure, compute_mirror_iou
from acc3d.view_import.hypotheses import Hypothesis
from acc3d.view_import.normal_frames import compute_back_facing_fraction, has_local_frames
from acc3d.view_import.placement import Placement, get_frame, place_figures
from acc3d.view_import.segmentation import filter_maximum

# The first three are rounded weights of a multinomial logistic model, fitted to warped and lit training scans.
SILHOUETTE_WEIGHT, MIRROR_WEIGHT, AGREEMENT_WEIGHT, BACK_FACING_WEIGHT = 2.5, 2.6, 10.0, 40.0
SILHOUETTE_ERROR_FLOOR, MIRROR_ERROR_FLOOR = 0.01, 0.04
TYPICAL_MIRROR_ERROR = 0.15  # between views that are not opposite
REFRAMING_COST = 1.0  # of cameras that fit images of one size only after each is moved and scaled
MAX_COMPARED_COUNT = 16  # of hypotheses whose colors are compared
PRUNING_MARGIN = 4.0  # a hypothesis is dropped if its cost so far exceeds the least by this much


@dataclass(frozen=True)
class Solution:
    hypothesis: Hypothesis
    placements: list[Placement]
    normals_are_local: bool  # whether each normal map is in its own camera's frame
    silhouette_error: float
    cost: float  # a negative log-probability, up to a constant


def rank_hypotheses(figures: Sequence[Figure], hypotheses: Sequence[Hypothesis], has_framing: bool) -> list[Solution]:
    """Return the plausible `hypotheses` for `figures`, from the best."""
    thumbnails = [Thumbnail.from_figure(figure) for figure in figures]
    normals = [each.normals[each.mask.ravel()] for each in thumbnails if each.normals is not None]
    mirror_costs = _compute_mirror_costs(thumbnails)
    costs = [
        each.prior_cost + MIRROR_WEIGHT * sum(mirror_costs[pair] for pair in _list_opposite_pairs(each.cameras))
        for each in hypotheses
    ]
    frames = [get_frame(figure) for figure in figures]
    candidates: list[tuple[Solution, VisualHull]] = []
    max_cost = math.inf
    for index in np.argsort(costs, kind="stable").tolist():
        hypothesis, cost = hypotheses[index], costs[index]
        if cost > max_cost:
            break
        cameras = hypothesis.cameras
        are_local = bool(normals) and has_local_frames(normals, cameras)
        if normals and not are_local:
            cost += BACK_FACING_WEIGHT * compute_back_facing_fraction(normals, cameras)
        placements = place_figures(figures, cameras, has_framing)
        hull = VisualHull(thumbnails, cameras, placements)
        cost += SILHOUETTE_WEIGHT * math.log1p(hull.silhouette_error / SILHOUETTE_ERROR_FLOOR)
        cost += REFRAMING_COST * (has_framing and placements != frames)
        candidates.append((Solution(hypothesis, placements, are_local, hull.silhouette_error, cost), hull))
        max_cost = min(max_cost, cost + PRUNING_MARGIN)
    candidates = sorted((each for each in candidates if each[0].cost <= max_cost), key=lambda each: each[0].cost)
    solutions = _add_agreement_costs(candidates[:MAX_COMPARED_COUNT])
    best, *others = sorted(solutions, key=lambda solution: solution.cost)
    # Normalizing is wrong where one view lacks a thin part at its outline, such as an antenna.
    if has_framing and best.placements != frames:
        frame_error = VisualHull(thumbnails, best.hypothesis.cameras, frames).silhouette_error
        if frame_error < best.silhouette_error:
            best = replace(best, placements=frames, silhouette_error=frame_error)
    return [best, *others]


def compute_contradicted_fraction(figures: Sequence[Figure], solution: Solution) -> float:
    """Return the silhouette error of `solution` with a tolerance, without which parts thinner than a voxel count."""
    thumbnails = [Thumbnail.from_figure(figure) for figure in figures]
    dilated = [replace(each, outer_mask=filter_maximum(each.outer_mask, THUMBNAIL_MARGIN - 1)) for each in thumbnails]
    return VisualHull(dilated, solution.hypothesis.cameras, solution.placements).silhouette_error


def _add_agreement_costs(candidates: Sequence[tuple[Solution, VisualHull]]) -> list[Solution]:
    """Return the solutions with the cost of their appearance. One that has no neighboring views gets the best."""
    agreements = [hull.compute_agreement(solution.normals_are_local) for solution, hull in candidates]
    default = max((each for each in agreements if each is not None), default=0)
    return [
        replace(solution, cost=solution.cost - AGREEMENT_WEIGHT * (default if agreement is None else agreement))
        for (solution, _), agreement in zip(candidates, agreements, strict=True)
    ]


def _list_opposite_pairs(cameras: Sequence[Camera]) -> list[tuple[int, int]]:
    return [
        (first, second)
        for (first, a), (second, b) in combinations(enumerate(cameras), 2)
        if a.elevation == b.elevation == 0 and (a.azimuth - b.azimuth) % 360 == 180
    ]


def _compute_mirror_costs(thumbnails: Sequence[Thumbnail]) -> dict[tuple[int, int], float]:
    """Return the log-ratio of each pair's mirror error to the mean. It is negative for a pair that looks opposite."""
    pairs = list(combinations(range(len(thumbnails)), 2))
    errors = np.array([1 - compute_mirror_iou(thumbnails[a].mask, thumbnails[b].mask) for a, b in pairs])
    reference = (errors.sum() + TYPICAL_MIRROR_ERROR / 2) / (len(errors) + 0.5)
    log_ratios = np.log((errors + MIRROR_ERROR_FLOOR) / (reference + MIRROR_ERROR_FLOOR))
    return dict(zip(pairs, log_ratios.tolist(), strict=True))
