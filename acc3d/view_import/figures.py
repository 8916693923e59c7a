"""One view as it was saved, before its camera and its placement in a square image are known."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from acc3d.errors import Acc3DError
from acc3d.silhouettes import compute_border_color, estimate_coverage, has_flat_normal_background
from acc3d.view_import.segmentation import Mask, Pixels, find_window, has_transparent_background, segment_image

MIN_OBJECT_AREA = 4  # pixels


@dataclass(frozen=True)
class Figure:
    """A segmented color view (H, W, 4) of any shape, with an optional normal map of the same shape."""

    label: Path  # its file, or its position in one, for error messages
    color: Pixels
    gaps: Mask  # enclosed regions of the background's color, which the alpha of `color` includes
    normal: Pixels | None = None
    normal_label: Path | None = None

    @classmethod
    def from_image(cls, label: Path, image: Pixels) -> Self:
        """Segment the RGBA `image`."""
        alpha, gaps = segment_image(image)
        return cls(label, np.dstack([image[..., :3], alpha]), gaps)

    @cached_property
    def mask(self) -> Mask:
        return self.color[..., 3] > 127

    @cached_property
    def box(self) -> tuple[int, int, int, int]:
        """The left, top, right and bottom edges of the object, in pixels."""
        window = find_window(self.mask)
        if window is None or np.count_nonzero(self.mask) < MIN_OBJECT_AREA:
            raise Acc3DError(f"{self.label} is blank: it shows no object")
        rows, columns = window
        return columns.start, rows.start, columns.stop, rows.stop

    @property
    def size(self) -> tuple[int, int]:
        """The image's width and height."""
        return self.color.shape[1], self.color.shape[0]

    def attach_normal_map(self, label: Path, image: Pixels, *, can_stretch: bool = False) -> Self:
        """Return the figure with the RGBA normal map `image`, resized to the color view.

        The silhouette is the normal map's, unless its background encodes a normal. Unless `can_stretch`, the aspect
        ratios must be equal.
        """
        height, width = image.shape[:2]
        if not can_stretch and abs(width / height * self.size[1] / self.size[0] - 1) > 0.02:
            raise Acc3DError(
                f"{label} is {width}x{height} and {self.label} is {self.size[0]}x{self.size[1]}: "
                "a normal map must have the aspect ratio of its color view"
            )
        rgb = image[..., :3]
        if can_stretch or has_transparent_background(image):
            alpha = image[..., 3]
        elif has_flat_normal_background(rgb):
            return replace(
                self, normal=np.dstack([resize_image(rgb, self.size), self.color[..., 3]]), normal_label=label
            )
        else:
            alpha = np.rint(estimate_coverage(rgb, compute_border_color(rgb)) * 255).astype(np.uint8)
        normal = resize_image(np.dstack([rgb, alpha]), self.size)
        color = np.dstack([self.color[..., :3], normal[..., 3]])
        return replace(self, color=color, gaps=np.zeros_like(self.gaps), normal=normal, normal_label=label)


def resize_image(image: Pixels, size: tuple[int, int]) -> Pixels:
    """Return `image` at `size`, a width and a height. It is unchanged if it has that size."""
    if image.shape[1::-1] == size:
        return image
    return np.array(Image.fromarray(image).resize(size, Image.Resampling.BICUBIC))


def compute_mirror_iou(first: Mask, second: Mask) -> float:
    """Return the IoU of `first` and the mirror image of `second`, each scaled to one height and centered."""
    return compute_iou(_normalize_mask(first), _normalize_mask(second)[:, ::-1])


def compute_iou(first: Mask, second: Mask) -> float:
    return int(np.count_nonzero(first & second)) / max(1, int(np.count_nonzero(first | second)))


def _normalize_mask(mask: Mask, height: int = 48, width: int = 192) -> Mask:
    rows, columns = find_window(mask) or (slice(0, 1), slice(0, 1))
    step = (rows.stop - rows.start) / height
    row_indices = (rows.start + (np.arange(height) + 0.5) * step).astype(int)
    center = (columns.start + columns.stop) / 2
    column_indices = np.floor(center + (np.arange(width) + 0.5 - width / 2) * step).astype(int)
    is_inside = (column_indices >= 0) & (column_indices < mask.shape[1])
    return mask[row_indices][:, column_indices.clip(0, mask.shape[1] - 1)] & is_inside
