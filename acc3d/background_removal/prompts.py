"""Foreground selection with SAM, which segments regions but does not rank them: prompt many positions, then score.

SAM is most confident on walls, floors and lawns, so these are identified first. Their complement locates the object.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from acc3d.background_removal.regions import (
    Floats,
    Mask,
    compute_bounding_box,
    compute_component_fractions,
    dilate_mask,
    label_connected_components,
    select_seeded_components,
)

if TYPE_CHECKING:
    from acc3d.background_removal.sam import MaskPredictions, Segmenter

GRID_POINTS = [(x, y) for y in np.linspace(0.2, 0.8, 5) for x in np.linspace(0.2, 0.8, 5)]
BORDER_POINTS = [(0.04, 0.04), (0.96, 0.04), (0.04, 0.96), (0.96, 0.96), (0.04, 0.5), (0.96, 0.5)]
CENTERED_BOXES = [(x, y, 1 - x, 1 - y) for x, y in ((0.04, 0.04), (0.15, 0.15), (0.3, 0.3), (0.25, 0.06), (0.06, 0.25))]
MIN_CONFIDENCE = 0.8  # of a region that is accepted without a warning
SATURATED_LOGIT = 4.0  # a logit whose probability is close to 1


class PointPrompt(NamedTuple):
    x: float  # normalized to [0, 1]
    y: float
    is_foreground: bool

    def get_pixel_index(self, mask: Mask) -> tuple[int, int]:
        height, width = mask.shape
        return min(int(self.y * height), height - 1), min(int(self.x * width), width - 1)

    def is_in_mask(self, mask: Mask) -> bool:
        return bool(mask[self.get_pixel_index(mask)])


class Region(NamedTuple):
    logits: Floats  # (H, W)
    mask: Mask  # its largest connected component
    confidence: float  # SAM's predicted IoU, times the mask's stability under a change of threshold


class ForegroundSelector:
    def __init__(self, segmenter: "Segmenter") -> None:
        self.predict_masks = segmenter.predict_masks

    def select_foreground(self, prompts: Sequence[PointPrompt]) -> tuple[Floats, list[str]]:
        """Return the logits of the most salient object that is consistent with `prompts`, and warnings."""
        regions = self._candidate_regions + (
            self._predict_regions(prompts) if any(prompt.is_foreground for prompt in prompts) else []
        )
        foreground_prompts = [prompt for prompt in prompts if prompt.is_foreground]

        def compute_rank(region: Region) -> tuple[bool, float]:
            return any(prompt.is_in_mask(region.mask) for prompt in foreground_prompts), self._compute_saliency(region)

        ranked_regions = sorted(regions, key=compute_rank, reverse=True)
        best_region = ranked_regions[0]
        logits = self._add_attached_parts(best_region)
        for prompt in sorted(prompts, key=lambda prompt: not prompt.is_foreground):
            logits = self._apply_prompt(logits, prompt, prompts)
        if prompts:
            return logits, []
        other_regions = (
            region
            for region in ranked_regions
            if region.confidence > MIN_CONFIDENCE and (logits > 0)[region.mask].mean() < 0.2
        )
        has_second_object = any(
            self._compute_saliency(region) > self._compute_saliency(best_region) / 3 for region in other_regions
        )
        conditions = {
            "no object stands out clearly": best_region.confidence < MIN_CONFIDENCE
            or self._background_mask[best_region.mask].mean() > 0.5,
            "something that touches the object was kept with it": (logits > 0).sum() > 1.05 * best_region.mask.sum(),
            "there seems to be a second object": has_second_object,
        }
        return logits, [warning for warning, applies in conditions.items() if applies]

    def refine_mask(self, coarse_mask: Mask) -> Floats:
        """Return the logits of the object that `coarse_mask`, of any resolution, marks."""
        regions = _extract_regions(self.predict_masks(boxes=[_compute_normalized_box(coarse_mask)]))
        coarse_mask = _resize_mask(coarse_mask, regions[0].mask)

        def compute_weighted_iou(region: Region) -> float:
            return float(region.confidence * (region.mask & coarse_mask).sum() / (region.mask | coarse_mask).sum())

        best_region = max(regions, key=compute_weighted_iou)
        return _restrict_logits(best_region.logits, best_region.mask)

    def predict_edit(self, mask: Mask, prompt: PointPrompt) -> Floats:
        """Return the logits of the part that `prompt` adds to or removes from `mask`, of any resolution."""
        previous_mask = _resize_mask(mask, self._background_mask)
        updated_logits = self._apply_prompt(
            np.where(previous_mask, SATURATED_LOGIT, -SATURATED_LOGIT).astype(np.float32), prompt, []
        )
        changed = dilate_mask((updated_logits > 0) != previous_mask, 2)
        return np.where(
            changed, updated_logits + 1 if prompt.is_foreground else 1 - updated_logits, -SATURATED_LOGIT
        ).astype(np.float32)

    @cached_property
    def _initial_regions(self) -> list[Region]:
        point_predictions = (
            self.predict_masks(points=np.array(points)[:, None]) for points in (GRID_POINTS, BORDER_POINTS)
        )
        return [
            region
            for predictions in (*point_predictions, self.predict_masks(boxes=CENTERED_BOXES))
            for region in _extract_regions(predictions)
        ]

    @cached_property
    def _background_mask(self) -> Mask:
        """The union of the confident regions that extend along at least two image borders."""
        background = np.zeros_like(self._initial_regions[0].mask)
        for region in self._initial_regions:
            border_fractions = [strip.mean() for strip in _get_border_strips(region.mask)]
            if region.confidence > 0.75 and sum(border_fractions) > 0.5 and sorted(border_fractions)[-2] > 0.1:
                background |= region.logits > 0
        return background

    @cached_property
    def _candidate_regions(self) -> list[Region]:
        """The initial regions, and those predicted for the boxes of the 3 best-scoring non-background components."""
        labels, areas = label_connected_components(ndimage.binary_opening(~self._background_mask, np.ones((3, 3))))
        components = [labels == label for label in np.argsort(-areas)[:12] if areas[label]]
        boxes = [_compute_normalized_box(component) for component in sorted(components, key=_compute_layout_score)[-3:]]
        return self._initial_regions + (_extract_regions(self.predict_masks(boxes=boxes)) if boxes else [])

    def _predict_regions(self, prompts: Sequence[PointPrompt]) -> list[Region]:
        points, labels = [(prompt.x, prompt.y) for prompt in prompts], [prompt.is_foreground for prompt in prompts]
        return _extract_regions(self.predict_masks(points=[points], point_labels=[labels]))

    def _compute_saliency(self, region: Region) -> float:
        foreground_fraction = 1 - self._background_mask[region.mask].mean()
        return float(region.confidence**3 * _compute_layout_score(region.mask) * (0.02 + foreground_fraction**2))

    def _add_attached_parts(self, region: Region) -> Floats:
        """Return the logits of `region` with adjacent small non-background parts, such as an antenna or a handle."""
        remainder = ndimage.binary_opening(~self._background_mask & ~dilate_mask(region.mask), np.ones((2, 2)))
        labels, areas = label_connected_components(remainder)
        touches_border = np.isin(np.arange(len(areas)), np.concatenate(_get_border_strips(labels)))
        touches_region = compute_component_fractions(labels, dilate_mask(region.mask, 2), remainder) > 0
        area_fractions = areas / region.mask.sum()
        parts = (touches_region & ~touches_border & (area_fractions > 0.008) & (area_fractions < 0.35))[labels]
        parts |= dilate_mask(parts) & dilate_mask(region.mask) & ~self._background_mask
        return _add_mask_to_logits(_restrict_logits(region.logits, region.mask), parts)

    def _apply_prompt(self, logits: Floats, prompt: PointPrompt, prompts: Sequence[PointPrompt]) -> Floats:
        """If `logits` contradict `prompt`, add or remove the largest confident region that contains it.

        Regions that contain one of `prompts` with the opposite label are not considered.
        """
        if prompt.is_in_mask(logits > 0) == prompt.is_foreground:
            return logits
        opposite_prompts = [other for other in prompts if other.is_foreground != prompt.is_foreground]
        eligible_regions = [
            region
            for region in self._candidate_regions + self._predict_regions([prompt._replace(is_foreground=True)])
            if prompt.is_in_mask(region.mask) and not any(other.is_in_mask(region.mask) for other in opposite_prompts)
            if (
                _compute_layout_score(region.mask) > 0.002
                if prompt.is_foreground
                else region.mask[logits > 0].mean() < 0.6
            )
        ]
        if not eligible_regions:
            return logits
        part = max(eligible_regions, key=lambda region: region.confidence**6 * _compute_layout_score(region.mask))
        if prompt.is_foreground:
            return _add_part(logits, part, prompt)
        logits = np.minimum(logits, -_restrict_logits(part.logits, part.mask))
        return _restrict_logits(
            logits, select_seeded_components(logits > 0, ndimage.binary_erosion(logits > 0, iterations=2))
        )


def _add_part(logits: Floats, region: Region, prompt: PointPrompt) -> Floats:
    """Return `logits` with the connected part of `region` that lies outside them and contains `prompt`.

    `region` is often the whole object, whose outline differs slightly from that of `logits`. That rim is not added.
    """
    object_mask, seeds = logits > 0, np.zeros_like(region.mask)
    seeds[prompt.get_pixel_index(seeds)] = True
    new_pixels = region.mask & ~dilate_mask(object_mask) | seeds
    neighborhood = dilate_mask(select_seeded_components(dilate_mask(new_pixels), seeds))
    part_logits = np.where(neighborhood, _restrict_logits(region.logits, region.mask), -SATURATED_LOGIT)
    merged_logits: Floats = np.maximum(logits, part_logits)
    gaps = ndimage.binary_closing(merged_logits > 0, np.ones((3, 3))) & (merged_logits <= 0)
    return _add_mask_to_logits(merged_logits, gaps & neighborhood & dilate_mask(object_mask))


def _extract_regions(predictions: "MaskPredictions") -> list[Region]:
    regions = []
    for logits, predicted_iou in zip(*predictions, strict=True):
        mask = logits >= min(logits.max(), 1e-6)
        labels, areas = label_connected_components(dilate_mask(mask))  # so that a thin gap does not split an object
        stability = (logits > 1).sum() / max(1, (logits > -1).sum())
        confidence = float(np.clip(predicted_iou, 0, 1) * stability)
        regions.append(Region(logits, mask & (labels == areas.argmax()), confidence))
    return regions


def _compute_layout_score(mask: Mask) -> float:
    """Return a score that is high if `mask` is large, compact, centered and away from the image border."""
    left, top, right, bottom = compute_bounding_box(mask)
    center = np.array(ndimage.center_of_mass(mask)) / mask.shape
    centrality = np.exp(-((center - 0.5) ** 2).sum() / (2 * 0.25**2))
    border_factor = np.exp(-10 * np.concatenate(_get_border_strips(mask)).mean())
    box_fill_fraction = mask[top:bottom, left:right].mean()
    return float(np.sqrt(mask.mean()) * centrality * border_factor * min(1, box_fill_fraction / 0.3))


def _get_border_strips(values: NDArray[Any]) -> list[NDArray[Any]]:
    """Return the rows and columns 2 pixels inside the four image borders, where SAM's masks are still reliable."""
    return [view[min(2, len(view) - 1)] for view in (values, values[::-1], values.T, values.T[::-1])]


def _resize_mask(mask: Mask, reference: Mask) -> Mask:
    return np.asarray(Image.fromarray(mask).resize(reference.shape[::-1]))


def _compute_normalized_box(mask: Mask) -> NDArray[np.float64]:
    return np.divide(compute_bounding_box(mask), mask.shape[::-1] * 2)


def _restrict_logits(logits: Floats, mask: Mask) -> Floats:
    """Return logits that are positive only in `mask`, and saturated in its interior and its pinholes."""
    labels, areas = label_connected_components(~mask)
    pinholes = (areas < 0.002 * mask.sum())[labels] & ~mask & (logits > -SATURATED_LOGIT)
    interior = ~dilate_mask(~(mask | pinholes))
    return _add_mask_to_logits(
        np.where(dilate_mask(mask), logits, np.minimum(logits, -SATURATED_LOGIT)), interior | pinholes
    )


def _add_mask_to_logits(logits: Floats, mask: Mask) -> Floats:
    mask_logits: Floats = np.where(mask, np.float32(SATURATED_LOGIT), np.float32(-SATURATED_LOGIT))
    merged_logits: Floats = np.maximum(logits, mask_logits)
    return np.where(dilate_mask(mask), merged_logits, logits).astype(np.float32)
