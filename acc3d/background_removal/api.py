"""Background removal by the first method that applies: a mask, points, the alpha channel, color keying, SAM."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from acc3d.background_removal.alpha import (
    clean_alpha,
    has_residual_background,
    is_object_mask,
    list_shape_warnings,
    read_mask,
)
from acc3d.background_removal.color_key import compute_color_key_alpha
from acc3d.background_removal.prompts import ForegroundSelector, PointPrompt
from acc3d.background_removal.regions import Box, Floats, compute_bounding_box, expand_box
from acc3d.errors import Acc3DError
from acc3d.extras import import_optional_module
from acc3d.images import HEIC_SUFFIXES, ImageSource, get_source_name, open_photo, reject_inverted_alpha

Point = tuple[float, float]
MAX_SEGMENTATION_SIZE = 1024  # pixels, of the longer side
CUTOUT_INFO_KEY = "acc3d_cutout"  # in `Image.info`: the alpha channel is already a result of `cut_out`


@dataclass(frozen=True)
class Cutout:
    picture: Image.Image  # the whole upright RGBA image, black where it is transparent
    method: str  # "mask", "alpha", "plain" or "sam"
    doubts: list[str]  # warnings about the segmentation's quality


def cut_out(
    source: ImageSource,
    *,
    mask: ImageSource | None = None,
    points: Sequence[Point] = (),
    exclude: Sequence[Point] = (),
    device: str | None = None,
) -> Cutout:
    """Segment the object in `source`.

    `points` are foreground and `exclude` are background points, as (x, y) in pixels of the upright image.
    """
    has_prompt = mask is not None or len(points) or len(exclude)
    if isinstance(source, Image.Image) and source.mode == "RGBA" and CUTOUT_INFO_KEY in source.info and not has_prompt:
        return Cutout(source, "alpha", [])
    return BackgroundRemover(source, device).remove_background(mask, points, exclude)


def register_heic_decoder(path: str | Path) -> None:
    """Register the decoder of the `heic` extra. If installed, it also reads HEIC files that have another suffix."""
    if Path(path).suffix.lower() in HEIC_SUFFIXES or find_spec("pillow_heif"):
        try:
            import_optional_module("pillow_heif", "heic").register_heif_opener()
        except Acc3DError as error:
            raise Acc3DError(f"{path}: {error}") from None


class BackgroundRemover:
    """Segments one image any number of times. SAM encodes each window of the image only once."""

    def __init__(self, source: ImageSource, device: str | None = None) -> None:
        if not isinstance(source, Image.Image):
            register_heic_decoder(source)
        self.source_name, self.device = get_source_name(source), device
        self.photo, self.reduction_factor = open_photo(source)
        self.alpha = np.asarray(self.photo.getchannel("A"))
        self.has_object_mask = is_object_mask(self.alpha)
        if not self.has_object_mask:
            self.alpha = (self.alpha > self.alpha.max() // 2) * np.uint8(255)
            self.photo.putalpha(Image.fromarray(self.alpha))
        self._selectors: dict[Box, ForegroundSelector] = {}

    def remove_background(
        self, mask: ImageSource | None = None, points: Sequence[Point] = (), exclude: Sequence[Point] = ()
    ) -> Cutout:
        prompts = [self.create_prompt(point, True) for point in points]
        prompts += [self.create_prompt(point, False) for point in exclude]
        if mask is not None:
            if prompts:
                raise Acc3DError("mask cannot be combined with points or exclude: give a mask or points, not both")
            return self._create_cutout(read_mask(mask, self.photo.size), "mask", [])
        if not self.alpha.any() or (self.has_object_mask and not prompts):
            reject_inverted_alpha(self.alpha, self.source_name)
            warnings = ["its alpha seems to keep some of the background"] * has_residual_background(self.photo)
            return self._create_cutout(self.alpha, "alpha", warnings)
        content_box = compute_bounding_box(self.alpha > 0)
        if min(content_box[2] - content_box[0], content_box[3] - content_box[1]) < 16:
            raise Acc3DError(
                f"{self.source_name} is too small to segment: its width and height must be at least 16 pixels"
            )
        if not prompts and (key_result := self._segment_by_color_key(content_box)):
            alpha, warnings = key_result
            return self._create_cutout(alpha, "plain", warnings)
        alpha, warnings = self._segment_by_sam(prompts)
        return self._create_cutout(np.minimum(alpha, self.alpha), "sam", warnings)

    def edit_cutout(self, cutout: Cutout, point: Point, is_foreground: bool) -> Cutout:
        """Return `cutout`, a cutout of this image, with the part at `point` added if `is_foreground`, else removed."""
        window, alpha = (0, 0, *self.photo.size), np.asarray(cutout.picture.getchannel("A"))
        part_logits = self._get_selector(window).predict_edit(alpha > 127, self.create_prompt(point, is_foreground))
        part_alpha = self._expand_to_alpha(part_logits, window)
        if is_foreground:
            visible_part_alpha = np.minimum(part_alpha, self.alpha)
            alpha = np.maximum(alpha, visible_part_alpha)
        else:
            alpha = np.minimum(alpha, 255 - part_alpha)
        return self._create_cutout(alpha, "sam", [])

    def create_prompt(self, point: Point, is_foreground: bool) -> PointPrompt:
        x, y = point
        width, height = (side_length * self.reduction_factor for side_length in self.photo.size)
        if not (0 <= x < width and 0 <= y < height):
            raise Acc3DError(f"point {x:g},{y:g} is outside {self.source_name}, which is {width}x{height} when upright")
        return PointPrompt((x + 0.5) / width, (y + 0.5) / height, is_foreground)

    def _segment_by_color_key(self, window: Box) -> tuple[NDArray[np.uint8], list[str]] | None:
        if (key_result := compute_color_key_alpha(self._crop_window(window))) is None:
            return None
        window_alpha, warnings = key_result
        if not window_alpha.any():
            raise Acc3DError(f"{self.source_name} shows no object: it has a uniform color")
        alpha = self._expand_to_alpha(window_alpha, window)
        zoom_window = self._choose_zoom_window(alpha, window, 2 * MAX_SEGMENTATION_SIZE, 3)
        zoomed_result = compute_color_key_alpha(self._crop_window(zoom_window)) if zoom_window else None
        if zoom_window and zoomed_result and zoomed_result[0].any():
            window_alpha, warnings = zoomed_result
            alpha = self._expand_to_alpha(window_alpha, zoom_window)
        return alpha, warnings

    def _segment_by_sam(self, prompts: list[PointPrompt]) -> tuple[NDArray[np.uint8], list[str]]:
        window = (0, 0, *self.photo.size)
        try:
            logits, warnings = self._get_selector(window).select_foreground(prompts)
        except Acc3DError as error:
            raise Acc3DError(f"{self.source_name}: {error}") from error
        alpha = self._expand_to_alpha(logits, window)
        if not prompts and (zoom_window := self._choose_zoom_window(alpha, window, 256, 2)):
            coarse_mask = np.asarray(Image.fromarray(alpha).crop(zoom_window)) > 127
            alpha = self._expand_to_alpha(self._get_selector(zoom_window).refine_mask(coarse_mask), zoom_window)
        return alpha, warnings

    def _get_selector(self, window: Box) -> ForegroundSelector:
        from acc3d.background_removal.sam import Segmenter  # deferred, because it imports torch

        if window not in self._selectors:
            self._selectors[window] = ForegroundSelector(Segmenter(self._crop_window(window), self.device))
        return self._selectors[window]

    def _choose_zoom_window(self, alpha: NDArray[np.uint8], window: Box, min_size: int, min_zoom: int) -> Box | None:
        """Return a window around the object if `window` is over `min_size` pixels, and `min_zoom` times as large."""
        if not (alpha > 127).any():
            return None
        zoom_window = expand_box(compute_bounding_box(alpha > 127), 0.3, self.photo.size)
        window_size, zoom_size = (max(right - left, bottom - top) for left, top, right, bottom in (window, zoom_window))
        return zoom_window if window_size > min_size and window_size > min_zoom * zoom_size else None

    def _crop_window(self, window: Box) -> Image.Image:
        """Return `window` of the photo as RGB on white, downscaled to at most `MAX_SEGMENTATION_SIZE`."""
        crop = self.photo.crop(window)
        crop.thumbnail((MAX_SEGMENTATION_SIZE, MAX_SEGMENTATION_SIZE))
        return Image.alpha_composite(Image.new("RGBA", crop.size, "white"), crop).convert("RGB")

    def _expand_to_alpha(self, values: Floats, window: Box) -> NDArray[np.uint8]:
        """Return the full-size alpha from the coverage or logits of `window`. Logits from 0 to 1 give a soft edge."""
        left, top, right, bottom = window
        values = np.asarray(Image.fromarray(values).resize((right - left, bottom - top), Image.Resampling.BILINEAR))
        alpha = np.zeros_like(self.alpha)
        alpha[top:bottom, left:right] = np.rint(values.clip(0, 1) * 255)
        return alpha

    def _create_cutout(self, alpha: NDArray[np.uint8], method: str, warnings: list[str]) -> Cutout:
        translucent_area = (alpha > alpha.max() // 4).sum()
        alpha = clean_alpha(alpha, self.source_name)
        if translucent_area > 1.5 * np.count_nonzero(alpha):
            warnings = [*warnings, "a large translucent region was removed as a floor or shadow"]
        image = Image.new("RGBA", self.photo.size)
        image.paste(self.photo, mask=Image.fromarray(alpha > 0))
        image.putalpha(Image.fromarray(alpha))
        image.info[CUTOUT_INFO_KEY] = True
        return Cutout(image, method, warnings + list_shape_warnings(alpha))
