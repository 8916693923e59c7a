"""The scores of a training run on held-out objects, their paired differences, and the outcome that they imply."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from acc3d.metrics.statistics import compute_ci95_half_width

type Outcome = Literal["improved", "not_improved", "regressed"]
# By metric: one value for each object, whose mean is the score. A distance between sets has jackknife pseudo-values.
# A metric with no interval has a single value.
type ObjectScores = Mapping[str, Sequence[float]]

REPORT_FILE, REPORT_VERSION = "report.json", 2
METRICS = {  # the heading and the number of decimals, in the order of the columns
    "patch_distance": ("patch distance ↓", 3),
    "kid_resnet50": ("KID, ResNet-50 × 1000 ↓", 1),
    "kid_dinov2": ("KID, DINOv2 ↓", 1),
    "recall_resnet50": ("recall, ResNet-50 ↑", 2),
    "recall_dinov2": ("recall, DINOv2 ↑", 2),
    "psnr": ("PSNR ↑", 2),
    "input_psnr": ("input view PSNR ↑", 2),
    "variance": ("variance across seeds", 4),
}
MIN_IMPROVEMENT, MIN_REGRESSION = 0.05, 0.1  # fractions of the untrained model's distance
MAX_PSNR_LOSS = 3.0  # dB. A true sample has twice the squared error of the blurred mean that it is drawn around
MIN_VARIANCE_RATIO = 1 / 3  # in the Acc3D paper, a student that is regressed onto the true views has 0.19
DIVERGED_PATCH_DISTANCE, DIVERGED_RATIO = 0.9, 2  # blank images score 1


class Interval(NamedTuple):
    mean: float
    ci95: float | None  # the half-width; None for a single value

    @property
    def is_positive(self) -> bool:
        return self.ci95 is not None and self.mean > self.ci95

    @property
    def is_negative(self) -> bool:
        return self.ci95 is not None and self.mean < -self.ci95


def compute_interval(values: Sequence[float] | np.ndarray) -> Interval:
    return Interval(float(np.mean(values)), compute_ci95_half_width(values))


def compute_paired_difference(values: Sequence[float], reference_values: Sequence[float]) -> Interval:
    return compute_interval(np.subtract(values, reference_values))


def list_distances(scores: ObjectScores) -> list[str]:
    """Return the metrics that decide the outcome: every KID or, if there is none, the patch distance."""
    return [metric for metric in scores if metric.startswith("kid_")] or ["patch_distance"]


@dataclass(frozen=True)
class Finding:
    """The outcome that one metric supports."""

    outcome: Outcome
    reason: str


def _compare_distance(metric: str, trained: ObjectScores, untrained: ObjectScores) -> Finding:
    before, after = np.mean(untrained[metric]), np.mean(trained[metric])
    difference = compute_paired_difference(trained[metric], untrained[metric])
    change = f"from {before:.3g} to {after:.3g}"
    if difference.is_negative and before - after > MIN_IMPROVEMENT * abs(before):
        return Finding("improved", f"{metric} fell {change}")
    if difference.is_positive and after - before > MIN_REGRESSION * abs(before):
        return Finding("regressed", f"{metric} rose {change}")
    return Finding("not_improved", f"{metric} went {change}, which is too small or too uncertain a change")


def _find_failures(trained: ObjectScores, untrained: ObjectScores, teacher: ObjectScores) -> Iterator[Finding]:
    """Yield a finding for divergence, for lost fidelity and for collapse. Each prevents the outcome "improved"."""
    before, after = np.mean(untrained["patch_distance"]), np.mean(trained["patch_distance"])
    if after > max(DIVERGED_PATCH_DISTANCE, DIVERGED_RATIO * before):
        yield Finding("regressed", f"the model diverged: its patch_distance is {after:.3g}, and blank images score 1")
    if "psnr" in trained:
        margins = compute_interval(np.subtract(trained["psnr"], untrained["psnr"]) + MAX_PSNR_LOSS)
        if margins.mean < 0:
            reason = f"psnr fell by {MAX_PSNR_LOSS - margins.mean:.1f} dB, so the views follow their input less"
            yield Finding("regressed" if margins.is_negative else "not_improved", reason)
    if "variance" in teacher:
        variance, teacher_variance = np.mean(trained["variance"]), np.mean(teacher["variance"])
        if variance < MIN_VARIANCE_RATIO * teacher_variance:
            margins = compute_interval(trained["variance"] - MIN_VARIANCE_RATIO * np.array(untrained["variance"]))
            reason = f"the variance across seeds is only {variance / teacher_variance:.0%} of the teacher's"
            yield Finding("regressed" if margins.is_negative else "not_improved", reason)


def decide_outcome(
    trained: ObjectScores, untrained: ObjectScores, teacher: ObjectScores | None = None
) -> tuple[Outcome, list[str]]:
    """Return the outcome and its reasons. `teacher`, at its most steps, is the reference for the variance."""
    distances = [_compare_distance(metric, trained, untrained) for metric in list_distances(trained)]
    failures = list(_find_failures(trained, untrained, teacher or {}))
    directions = {finding.outcome for finding in distances} - {"not_improved"}
    reasons = [finding.reason for finding in (*distances, *failures)]
    if directions == {"regressed"} or any(finding.outcome == "regressed" for finding in failures):
        return "regressed", reasons
    return "improved" if directions == {"improved"} and not failures else "not_improved", reasons
