"""A training example, and the decoding of its images."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from acc3d.cameras import DOMAINS, compute_front_frame_rotations, rotate_normal_map
from acc3d.data.layouts import Layout, Pose
from acc3d.errors import Acc3DError
from acc3d.images import composite_on_gray, read_rgba_image
from acc3d.rigs.base import Rig


@dataclass(frozen=True, slots=True)
class Example:
    """One input image and its target views."""

    name: str  # of the object; its rotated view sets have the same name
    directory: Path
    layout: Layout
    input_file: str
    listed_pose: Pose | None
    is_aligned: bool = False  # whether the camera metadata states that the input overlays the first view

    @property
    def rig(self) -> Rig:
        return self.layout.rig

    @property
    def pose(self) -> Pose | None:
        """The input's `cameras.compute_pose_target`, or None if the camera metadata is missing or unreadable."""
        try:
            return self.listed_pose or self.layout.read_pose(self.directory, self.input_file)
        except Acc3DError:
            return None

    @property
    def view_files(self) -> list[Path]:
        """The paths of the stored views: any normal maps, then the color views."""
        return [self.directory / name for name in self.layout.get_view_files(self.input_file)]

    @property
    def normal_files(self) -> list[Path]:
        return self.view_files[: -len(self.rig.cameras)]

    @property
    def color_files(self) -> list[Path]:
        return self.view_files[-len(self.rig.cameras) :]

    @property
    def front_frame_rotations(self) -> NDArray[np.float64]:
        """The rotations (V, 3, 3) from the frame of the stored normals to the front camera's frame."""
        azimuth = self.layout.get_azimuth(self.input_file)
        return compute_front_frame_rotations(self.rig.rotations, self.layout.normal_frame, azimuth)

    def read_views(
        self, image_size: int, modalities: Sequence[str] = DOMAINS, background: int = 255
    ) -> NDArray[np.uint8]:
        """Return every view of each of `modalities` (N, image_size, image_size, 3), on the gray level `background`.

        Normals are in the front camera's frame.
        """
        if missing_modalities := set(modalities) - set(self.layout.modalities):
            raise Acc3DError(f"{self.directory} has no {min(missing_modalities)} images, which the model requires")
        paths = self.view_files if "normal" in modalities else self.color_files
        views = self.preprocess_views([_read_square_image(path) for path in paths], image_size, background)
        view_count = len(self.rig.cameras)
        views_by_modality = {"normal": views[:view_count], "color": views[-view_count:]}
        return np.concatenate([views_by_modality[modality] for modality in modalities])

    def preprocess_views(self, images: list[Image.Image], image_size: int, background: int = 255) -> NDArray[np.uint8]:
        """Resize and composite `images`, the decoded `view_files` or `color_files`, as `read_views` does."""
        rgba = np.stack([_resize_image(image, image_size) for image in self.add_normal_masks(images)])
        if self.layout.normal_frame != "front":
            normal_maps = rgba[: -len(self.rig.cameras), ..., :3]
            for normals, rotation in zip(normal_maps, self.front_frame_rotations, strict=False):
                normals[:] = rotate_normal_map(normals, rotation)
        return composite_on_gray(rgba, background)

    def add_normal_masks(self, images: list[Image.Image]) -> list[Image.Image]:
        """Copy each color view's alpha to its normal map, in place, if the layout stores none. Return `images`."""
        if not self.layout.has_normal_masks:
            for normal_map, color_view in zip(images, images[len(self.rig.cameras) :], strict=False):
                normal_map.putalpha(color_view.getchannel("A").resize(normal_map.size))
        return images

    def read_input(self, image_size: int) -> NDArray[np.uint8]:
        """Return the RGBA input image (image_size, image_size, 4)."""
        return _resize_image(_read_square_image(self.directory / self.input_file), image_size)


def _read_square_image(path: Path) -> Image.Image:
    image = read_rgba_image(path)
    if image.width != image.height:
        raise Acc3DError(f"{path} is {image.width}x{image.height}, but training images must be square")
    return image


def _resize_image(image: Image.Image, image_size: int) -> NDArray[np.uint8]:
    return np.asarray(image.resize((image_size, image_size), Image.Resampling.BICUBIC))
