"""The decision between camera hypotheses, and the messages for those that the images do not settle."""

from pathlib import Path

from acc3d.errors import Acc3DError
from acc3d.rigs.base import Rig
from acc3d.view_import.camera_search import Solution, compute_contradicted_fraction, rank_hypotheses
from acc3d.view_import.figures import compute_mirror_iou
from acc3d.view_import.hypotheses import Hypothesis, list_hypotheses
from acc3d.view_import.layouts import MAX_DETECTED_VIEW_COUNT, FigureSet
from acc3d.view_import.placement import can_normalize, is_polar

AMBIGUITY_MARGIN = 1.0  # of the cost, between the best solution and another
MAX_SILHOUETTE_ERROR = 0.25
MIN_SYMMETRY_IOU = 0.9  # between silhouettes that other azimuths may exchange without changing the shape
RIG_CHOICES = "--rig era3d, zero123plus, turnaround, cube, or a cameras.json file"


def select_cameras(path: Path, figure_set: FigureSet, rig: Rig | None, is_exact: bool) -> tuple[Solution, list[str]]:
    """Return the best cameras for the figures that were read from `path`, and warnings about close alternatives."""
    figures, has_framing = figure_set.figures, figure_set.has_framing
    if rig and is_exact:
        hypotheses = [Hypothesis(rig.cameras, 0, rig)] if len(rig.cameras) == len(figures) else []
    else:
        hypotheses = list_hypotheses(
            len(figures), figure_set.directions, rig, has_framing=has_framing, grid_shape=figure_set.grid_shape
        )
    if not hypotheses:
        raise Acc3DError(_describe_missing_rig(path, figure_set, rig))
    hypotheses = [each for each in hypotheses if has_framing or can_normalize(each.cameras)]
    if not hypotheses:
        raise Acc3DError(
            f"{path} is {figure_set.layout} with unequal frames, which pinhole or tilted cameras cannot use: "
            "save the views uncropped, as equal tiles or files"
        )
    best, *others = rank_hypotheses(figures, hypotheses, has_framing)
    is_suspect = best.silhouette_error > MAX_SILHOUETTE_ERROR and not is_exact
    if is_suspect and (fraction := compute_contradicted_fraction(figures, best)) > MAX_SILHOUETTE_ERROR:
        subject = f"the rig {rig.name}" if rig else "any known rig"
        raise Acc3DError(
            f"the silhouettes in {path} ({figure_set.layout}) do not fit {subject}: {fraction:.0%} of "
            "their area is contradicted. Check that they show one object on a plain background, and state the "
            f"cameras with {RIG_CHOICES}"
        )
    rivals = [each.hypothesis for each in others if each.cost < best.cost + AMBIGUITY_MARGIN]
    return best, _describe_rivals(path, figure_set, best.hypothesis, rivals)


def _describe_missing_rig(path: Path, figure_set: FigureSet, rig: Rig | None) -> str:
    if rig is None:
        return (
            f"{path} is {figure_set.layout}, and cameras are detected for 2 to {MAX_DETECTED_VIEW_COUNT}: "
            "state them with --rig FILE"
        )
    return (
        f"{path} is {figure_set.layout}, which does not match the {len(rig.cameras)} cameras of the rig {rig.name} "
        f"({', '.join(rig.view_names)}). Omit --rig, or choose {RIG_CHOICES}"
    )


def _describe_rivals(path: Path, figure_set: FigureSet, best: Hypothesis, rivals: list[Hypothesis]) -> list[str]:
    """Return a warning if `rivals` would give another shape. Raise if one is an unrelated rig, as likely as `best`."""
    for rival in rivals:
        if best.rig and rival.rig and sorted(_list_azimuths(best)) != sorted(_list_azimuths(rival)):
            raise Acc3DError(
                f"the cameras of {path} are ambiguous: the images fit both {best.rig.name} and {rival.rig.name}. "
                f"Choose --rig {best.rig.name} or --rig {rival.rig.name}"
            )
    masks, azimuths = [figure.mask for figure in figure_set.figures], _list_azimuths(best)
    side_masks = [mask for mask, camera in zip(masks, best.cameras, strict=True) if camera.azimuth % 180]
    equivalents = [azimuths]
    if all(compute_mirror_iou(mask, mask) > MIN_SYMMETRY_IOU for mask in side_masks):
        equivalents.append([-azimuth % 360 for azimuth in azimuths])
    alternatives = [each for each in map(_list_azimuths, rivals) if each not in equivalents]
    is_round = len(masks) > 2 and all(compute_mirror_iou(masks[0], mask) > MIN_SYMMETRY_IOU for mask in masks)
    if not alternatives or is_round:
        return []
    names = ", ".join(figure.label.name for figure in figure_set.figures) if figure_set.directions else "its views"
    return [
        f"the cameras of {path} are ambiguous. The azimuths of {names} are taken as {azimuths}, but "
        f"{alternatives[0]} fits almost as well. If the mesh is wrong, state them with --rig FILE"
    ]


def _list_azimuths(hypothesis: Hypothesis) -> list[float]:
    """Return the azimuths of the cameras that are not polar."""
    return [camera.azimuth for camera in hypothesis.cameras if not is_polar(camera)]
