"""The assignments of cameras to figures that tools and artists use, each with a prior cost."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from acc3d.rigs.base import Camera, Rig
from acc3d.rigs.registry import get_rig, list_rigs
from acc3d.rigs.turnaround import TURNAROUND_RIG
from acc3d.view_import.file_names import Direction
from acc3d.view_import.placement import is_level, is_polar

# Costs are negative log-probabilities, relative to the most common choice.
NAMED_REVERSAL_COST, REVERSAL_COST = 0.2, 0.05  # of azimuths that run the other way
POLAR_SWAP_COST = 2.0  # of the bottom view before the top view
POLAR_AZIMUTH_COSTS = {(0, 0): 0.0, (180, 180): 0.3, (0, 180): 1.5, (180, 0): 1.5, (90, 90): 2.0, (270, 270): 2.0}
OTHER_GRID_COST = 4.0  # of any other cameras, for a grid with the shape that a rig's model generates
VARIANT_COST = 1.5  # of a registered pinhole rig that is not the first with its grid shape
OTHER_SHEET_COST = 1.5  # of other level cameras than those of the rig that the user named
SHEET_AZIMUTH_COSTS = {
    (0, 90): 0.0, (0, 180): 0.5, (0, 45): 1.5,
    (0, 90, 180): 0.0, (0, 180, 90): 0.5, (0, 90, 270): 1.0, (0, 45, 90): 1.3, (0, 45, 180): 2.0, (0, 120, 240): 2.0,
    (0, 90, 180, 270): 0.0, (0, 180, 90, 270): 0.3, (0, 90, 270, 180): 0.3, (0, 45, 90, 180): 1.0,
    (45, 0, 90, 180): 2.0, (0, 90, 180, 45): 2.0, (0, 90, 180, 315): 2.0,
    (0, 45, 90, 135, 180): 0.0, (0, 45, 90, 180, 270): 0.5, (0, 90, 180, 270, 315): 1.0, (0, 90, 180, 270, 45): 1.5,
    (45, 0, 90, 180, 270): 2.0, (0, 72, 144, 216, 288): 1.5,
    (0, 45, 90, 180, 270, 315): 0.0, (0, 60, 120, 180, 240, 300): 1.5, (0, 45, 90, 135, 180, 270): 1.5,
    (0, 45, 90, 135, 180, 225, 270): 0.5, (0, 45, 90, 135, 180, 270, 315): 0.5, (0, 45, 90, 180, 225, 270, 315): 0.5,
    (0, 45, 90, 135, 180, 225, 270, 315): 0.0,
}  # fmt: skip


@dataclass(frozen=True)
class Hypothesis:
    """A camera for each figure."""

    cameras: tuple[Camera, ...]
    prior_cost: float
    rig: Rig | None = None  # the registered or the user's rig that has these cameras, in any order


def list_hypotheses(
    view_count: int,
    directions: Sequence[Direction] | None,
    rig: Rig | None,
    *,
    has_framing: bool,
    grid_shape: tuple[int, int] | None,
) -> list[Hypothesis]:
    """Return the candidates for `view_count` figures with the named `directions`, restricted to any named `rig`."""
    rigs = [rig] if rig else _list_distinct_rigs()
    if directions:
        hypotheses = list(_list_named_hypotheses(directions, rigs if has_framing or rig else []))
    else:
        hypotheses = [
            *_list_sheet_hypotheses(view_count),
            *_list_rig_hypotheses(view_count, rigs, has_framing or bool(rig)),
        ]
    hypotheses = [replace(each, rig=each.rig or _find_rig(each.cameras, rigs)) for each in hypotheses]
    if rig is None:
        grid_rigs = [each for each in rigs if grid_shape and each.grid_shape == grid_shape]
        return [
            each if not grid_rigs or each.rig in grid_rigs else _add_cost(each, OTHER_GRID_COST) for each in hypotheses
        ]
    matching = [each for each in hypotheses if each.rig]
    if rig != TURNAROUND_RIG:  # which also stands for sheets with other azimuths
        return matching
    others = [each for each in hypotheses if not each.rig and all(map(is_level, each.cameras))]
    return matching + [_add_cost(each, OTHER_SHEET_COST) for each in others]


def _add_cost(hypothesis: Hypothesis, cost: float) -> Hypothesis:
    return replace(hypothesis, prior_cost=hypothesis.prior_cost + cost)


def _list_distinct_rigs() -> list[Rig]:
    """Return the registered level-frame rigs, without those that differ from an earlier one only in scale."""
    rigs: dict[tuple[tuple[float, float, float | None], ...], Rig] = {}
    for rig in map(get_rig, list_rigs()):
        if not rig.is_aligned:
            rigs.setdefault(tuple((each.azimuth, each.elevation, each.field_of_view) for each in rig.cameras), rig)
    return list(rigs.values())


def match_cameras(cameras: Sequence[Camera], rig: Rig) -> list[int] | None:
    """Return the index in `cameras` of each camera of `rig`, or None. A polar camera matches at any azimuth."""
    unused_indices, indices = list(range(len(cameras))), []
    poses = [_remove_polar_azimuth(camera) for camera in cameras]
    for expected in map(_remove_polar_azimuth, rig.cameras):
        index = next((index for index in unused_indices if poses[index].matches_pose(expected)), None)
        if index is None:
            return None
        unused_indices.remove(index)
        indices.append(index)
    return None if unused_indices else indices


def _remove_polar_azimuth(camera: Camera) -> Camera:
    return Camera("", 0, camera.elevation, None, camera.width) if is_polar(camera) else camera


def _find_rig(cameras: Sequence[Camera], rigs: Sequence[Rig]) -> Rig | None:
    return next((rig for rig in rigs if len(rig.cameras) == len(cameras) and match_cameras(cameras, rig)), None)


def _vary_conventions(hypothesis: Hypothesis, reversal_cost: float) -> Iterator[Hypothesis]:
    """Yield `hypothesis` with azimuths in both directions, and with each rotation of its top and bottom views."""
    cameras = hypothesis.cameras
    is_reversible = any(camera.azimuth % 180 for camera in cameras)
    polar_costs = POLAR_AZIMUTH_COSTS if any(map(is_polar, cameras)) else {(0, 0): 0.0}
    for sign, ((top, bottom), polar_cost) in product((1, -1)[: 1 + is_reversible], polar_costs.items()):
        azimuths = [
            (top if each.elevation > 0 else bottom) if is_polar(each) else sign * each.azimuth for each in cameras
        ]
        varied = tuple(replace(each, azimuth=azimuth % 360) for each, azimuth in zip(cameras, azimuths, strict=True))
        yield Hypothesis(varied, hypothesis.prior_cost + polar_cost + reversal_cost * (sign < 0))


def _list_named_hypotheses(directions: Sequence[Direction], rigs: Sequence[Rig]) -> Iterator[Hypothesis]:
    """Yield orthographic cameras at `directions`, and the cameras of each pinhole rig with the same azimuths."""
    is_signed = any(direction.is_signed and direction.azimuth % 180 for direction in directions)
    unsigned_indices = [index for index, direction in enumerate(directions) if not direction.is_signed]
    free_indices = unsigned_indices[(0 if is_signed else 1) :][:3]
    for signs in product((1, -1), repeat=len(free_indices)):
        flips = dict(zip(free_indices, signs, strict=True))
        angles = [(flips.get(index, 1) * each.azimuth % 360, each.elevation) for index, each in enumerate(directions)]
        if len(set(angles)) < len(angles):
            continue
        cameras = tuple(Camera("", azimuth, elevation) for azimuth, elevation in angles)
        reversal_cost = NAMED_REVERSAL_COST if is_signed else REVERSAL_COST
        for hypothesis in _vary_conventions(Hypothesis(cameras, REVERSAL_COST * signs.count(-1)), reversal_cost):
            yield hypothesis
            yield from _list_pinhole_variants(hypothesis, rigs)


def _list_pinhole_variants(hypothesis: Hypothesis, rigs: Sequence[Rig]) -> Iterator[Hypothesis]:
    for rig in rigs:
        by_azimuth = {camera.azimuth % 360: camera for camera in rig.cameras if camera.field_of_view}
        azimuths = [camera.azimuth for camera in hypothesis.cameras]
        if sorted(azimuths) == sorted(by_azimuth) and len(azimuths) == len(rig.cameras):
            cameras = tuple(by_azimuth[azimuth] for azimuth in azimuths)
            yield replace(hypothesis, cameras=cameras, rig=rig, prior_cost=hypothesis.prior_cost + VARIANT_COST)


def _list_sheet_hypotheses(view_count: int) -> Iterator[Hypothesis]:
    """Yield level cameras in the orders of `SHEET_AZIMUTH_COSTS`, and four sides followed by the top and the bottom."""
    for azimuths, cost in SHEET_AZIMUTH_COSTS.items():
        cameras = tuple(Camera("", azimuth) for azimuth in azimuths)
        if len(cameras) == view_count:
            yield from _vary_conventions(Hypothesis(cameras, cost), REVERSAL_COST)
        elif view_count == 6 and sorted(azimuths) == [0, 90, 180, 270]:
            poles = Camera("", 0, 90), Camera("", 0, -90)
            yield from _vary_conventions(Hypothesis(cameras + poles, cost), REVERSAL_COST)
            yield from _vary_conventions(Hypothesis(cameras + poles[::-1], cost + POLAR_SWAP_COST), REVERSAL_COST)


def _list_rig_hypotheses(view_count: int, rigs: Sequence[Rig], has_framing: bool) -> Iterator[Hypothesis]:
    """Yield the cameras of each of `rigs` in its own order, unless they are among the sheet hypotheses."""
    sheet_rigs = [Rig("", hypothesis.cameras) for hypothesis in _list_sheet_hypotheses(view_count)]
    grid_shapes: set[tuple[int, int] | None] = {None}
    for rig in rigs:
        if has_framing and len(rig.cameras) == view_count and not any(map(rig.matches_cameras, sheet_rigs)):
            yield Hypothesis(rig.cameras, VARIANT_COST * (rig.grid_shape in grid_shapes), rig)
            grid_shapes.add(rig.grid_shape)
