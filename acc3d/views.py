"""An object's view images, and their file format."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from acc3d.cameras import DOMAINS, VIEWS
from acc3d.errors import Acc3DError
from acc3d.front_image import FRONT_INFO_KEY
from acc3d.images import composite_on_white, read_rgba_image
from acc3d.outputs import find_conflicts, write_output
from acc3d.rigs.base import Rig
from acc3d.rigs.camera_file import CAMERAS_FILE, describe_rig, parse_stored_rig, read_camera_record
from acc3d.rigs.era3d import ERA3D_RIG
from acc3d.silhouettes import (
    BACKGROUND_TOLERANCE,
    compute_border_color,
    estimate_color_silhouette,
    estimate_coverage,
    estimate_silhouette,
    get_border_pixels,
    has_flat_normal_background,
)

COLOR_ONLY = ("color",)
FILE_PREFIXES = {"normal": "normals", "color": "color"}  # by modality
VIEW_FILE_PATTERN = re.compile(r"(normals|color)_.+_masked\.png")
WONDER3D_FILES = tuple(f"{kind}_000_{view}.png" for kind in ("normals", "rgb") for view in VIEWS)
FRONT_FILE = "front.png"
FRONT_REFERENCE_FILE = ".front_reference.png"
MESH_FILE = "mesh.glb"
VIEW_SUFFIXES = (".png", ".webp", ".avif", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".bmp", ".tga", ".gif")
MAX_COMPRESSION_ERROR = 16  # 8-bit levels, between the block means of two encodings of one image


def list_view_files(rig: Rig, modalities: Sequence[str] = DOMAINS) -> tuple[str, ...]:
    """Return the file names of the views of `rig`: every view of the first of `modalities`, then of the next."""
    return tuple(f"{FILE_PREFIXES[modality]}_{name}_masked.png" for modality in modalities for name in rig.view_names)


VIEW_FILES = list_view_files(ERA3D_RIG)


@dataclass(frozen=True)
class Views:
    """Color views and optional normal maps, each (V, S, S, 4) RGBA in the order of the V cameras of `rig`."""

    normals: NDArray[np.uint8] | None
    colors: NDArray[np.uint8]
    front: NDArray[np.uint8] | None = None  # an optional high-resolution RGBA image aligned with the front view
    # (modality, S, S, 4): the front normal map and color view as generated. A difference from them is a user's edit.
    front_reference: NDArray[np.uint8] | None = None
    rig: Rig = ERA3D_RIG

    @classmethod
    def from_pictures(
        cls, pictures: Any, front: NDArray[np.uint8] | None = None, *, rig: Rig = ERA3D_RIG, background: int = 255
    ) -> Self:
        """Build views from a model's RGB images on the gray level `background`, and add alpha. RGB is unchanged.

        `pictures` has a color view for each camera of `rig`, after a normal map for each if the model makes them.
        `front` defaults to the front image that an aligned pipeline attached to its PIL images.
        """
        images, view_count = np.asarray(pictures), len(rig.cameras)
        if len(images) not in (view_count, 2 * view_count):
            raise Acc3DError(
                f"the rig {rig.name} has {view_count} cameras: expected {view_count} color views, "
                f"or {2 * view_count} images with normal maps, not {len(images)}"
            )
        normals, colors = _split_modalities(_add_alpha(images, view_count, background), view_count)
        infos = [image.info for image in pictures if isinstance(image, Image.Image)]
        metadata = next((info[FRONT_INFO_KEY] for info in infos if FRONT_INFO_KEY in info), None)
        if front is not None or metadata is None:
            return cls(normals, colors, front, rig=rig)
        front_image, *unedited_images = metadata
        return cls(normals, colors, np.array(front_image), _add_alpha(np.asarray(unedited_images), 1, background), rig)

    @classmethod
    def load(cls, folder: str | Path, rig: Rig | None = None) -> Self:
        """Read the views of `rig`, by default those in `cameras.json`, or else Era3D's or Wonder3D's files.

        An image on an opaque background gets its mask from its normal map or, without one, from its border color.
        """
        directory = Path(folder)
        rig = rig or read_directory_rig(directory)
        files = find_view_files(directory, rig)
        normals, colors = _split_modalities(read_view_images(files), len(rig.cameras))
        for index, color in enumerate(colors):
            if rig.can_fill_view(rig.cameras[index]) and not is_on_white(color):
                continue  # an opaque border is the object itself
            if normals is not None:
                _estimate_missing_alpha(normals[index], color, files[index])
            elif _has_opaque_background(color):
                color[..., 3] *= estimate_color_silhouette(color[..., :3], compute_border_color(color[..., :3]))
        front_file = find_image_files(directory, [FRONT_FILE])[0]
        if not front_file.is_file():
            return cls(normals, colors, rig=rig)
        front_reference = _read_front_reference(directory, len(files) // len(colors), colors.shape[1])
        return cls(normals, colors, np.array(read_rgba_image(front_file)), front_reference, rig)

    def get_normals(self) -> NDArray[np.uint8]:
        """Return `normals`, for code that cannot work without them."""
        if self.normals is None:
            raise Acc3DError("these views have no normal maps")
        return self.normals

    @property
    def size(self) -> int:
        return int(self.colors.shape[1])

    @property
    def modalities(self) -> tuple[str, ...]:
        return COLOR_ONLY if self.normals is None else DOMAINS

    @property
    def images(self) -> NDArray[np.uint8]:
        """All images (N, S, S, 4) in the model's order: any normal maps, then the color views."""
        return self.colors.copy() if self.normals is None else np.concatenate([self.normals, self.colors])

    @property
    def file_names(self) -> tuple[str, ...]:
        """The file name of each of `images`."""
        return list_view_files(self.rig, self.modalities)

    def save(self, folder: str | Path, **metadata: Any) -> None:
        """Write the images, and `cameras.json` with any further `metadata`, under the overwrite rule."""
        directory = Path(folder)
        images = dict(zip(self.file_names, self.images, strict=True))
        if self.front is not None:
            images[FRONT_FILE] = self.front
            if self.front_reference is not None:
                images[FRONT_REFERENCE_FILE] = np.vstack(list(self.front_reference))
        view_names = filter(VIEW_FILE_PATTERN.fullmatch, (path.name for path in directory.glob("*.png")))
        earlier_names = {FRONT_FILE, FRONT_REFERENCE_FILE, *view_names}
        earlier_paths = [directory / name for name in earlier_names - set(self.file_names)]
        obsolete_paths = set(earlier_paths) - set(find_conflicts(earlier_paths))
        # `load` would pair these with the new color views, so one that cannot be deleted is a conflict.
        obsolete_paths |= {directory / name for name in list_view_files(self.rig) if name not in images}
        with write_output(directory, obsolete=obsolete_paths) as staging:
            staging.mkdir()
            for name, image in images.items():
                Image.fromarray(image).save(staging / name, compress_level=3)
            (staging / CAMERAS_FILE).write_text(json.dumps(describe_rig(self.rig, self.size) | metadata, indent=1))

    def to_contact_sheet(self) -> Image.Image:
        """Return a contact sheet with the color views above any normal maps."""
        rows = [self.colors] if self.normals is None else [self.colors, self.normals]
        return create_contact_sheet(np.stack(rows)[..., :3])


def read_directory_rig(directory: Path) -> Rig:
    """Return the rig in the `cameras.json` of a directory of views, or Era3D's if there is no such file."""
    path = directory / CAMERAS_FILE
    return parse_stored_rig(read_camera_record(path), path) if path.is_file() else ERA3D_RIG


def find_view_files(directory: str | Path, rig: Rig | None = None) -> list[Path]:
    """Return the paths of a directory's views, under acc3d's names or Wonder3D's, whichever it has more of.

    `rig` defaults to the directory's own. The normal maps are omitted if there are color views and no normal map.
    """
    directory = Path(directory)
    if not directory.is_dir():
        raise Acc3DError(f"{directory} is not a directory of views")
    rig = rig or read_directory_rig(directory)
    naming_schemes = [list_view_files(rig)] + [WONDER3D_FILES] * (rig.view_names == VIEWS)
    layouts = [find_image_files(directory, names) for names in naming_schemes]
    paths = max(layouts, key=lambda files: sum(file.exists() for file in files))
    normal_paths, color_paths = paths[: len(rig.cameras)], paths[len(rig.cameras) :]
    is_color_only = any(map(Path.exists, color_paths)) and not any(map(Path.exists, normal_paths))
    return color_paths if is_color_only else paths


def find_image_files(directory: Path, names: Sequence[str]) -> list[Path]:
    """Return the path of each PNG name in `directory`. A file of that stem in another format replaces a missing one."""
    paths = [directory / name for name in names]
    return [path if path.exists() else next(iter(_find_other_formats(path)), path) for path in paths]


def _find_other_formats(path: Path) -> list[Path]:
    """Return the other image files with the stem of `path`, ignoring case."""
    matches = path.parent.glob(f"{path.stem}.*", case_sensitive=False)
    images = [match for match in matches if match.suffix.lower() in VIEW_SUFFIXES and match.name != path.name]
    return sorted(image for image in images if image.stem.lower() == path.stem.lower())


def read_view_images(files: Sequence[Path]) -> NDArray[np.uint8]:
    """Return the RGBA pixels (N, S, S, 4) of `files`, with their own alpha. They must be squares of one size."""
    images = [_read_view(file) for file in files]
    image_size = Counter(len(image) for image in images).most_common(1)[0][0]
    for file, image in zip(files, images, strict=True):
        if image.shape[:2] != (image_size, image_size):
            height, width = image.shape[:2]
            raise Acc3DError(f"{file} is {width}x{height}; all {len(files)} views must be {image_size}x{image_size}")
    return np.stack(images)


def _read_view(path: Path) -> NDArray[np.uint8]:
    check_other_formats(path)
    return np.array(read_rgba_image(path))


def check_other_formats(path: Path) -> None:
    """Raise `Acc3DError` if the view at `path` is also saved in another format, with other content."""
    for other_path in _find_other_formats(path):
        pair = [Image.fromarray(composite_on_white(np.asarray(read_rgba_image(each)))) for each in (path, other_path)]
        first, second = (np.asarray(version.resize((16, 16), Image.Resampling.BOX), int) for version in pair)
        if np.abs(first - second).max() > MAX_COMPRESSION_ERROR:
            raise Acc3DError(f"{path} and {other_path.name} are different images of the same view: remove one")


def _read_front_reference(directory: Path, modality_count: int, image_size: int) -> NDArray[np.uint8] | None:
    """Return `Views.front_reference`, or None if it was not saved or the views were resized since."""
    path = directory / FRONT_REFERENCE_FILE
    if not path.is_file():
        return None
    pixels = np.array(read_rgba_image(path))
    has_expected_shape = pixels.shape == (modality_count * image_size, image_size, 4)
    return pixels.reshape(modality_count, image_size, image_size, 4) if has_expected_shape else None


def _split_modalities(images: NDArray[np.uint8], view_count: int) -> tuple[NDArray[np.uint8] | None, NDArray[np.uint8]]:
    """Return the normal maps of `images`, or None if it has only `view_count` images, and the color views."""
    return images[:view_count] if len(images) > view_count else None, images[-view_count:]


def _add_alpha(images: NDArray[np.uint8], view_count: int, background: int) -> NDArray[np.uint8]:
    """Convert RGB `images` (N, S, S, 3) on `background` to RGBA. A normal map gives the alpha of its color view too."""
    estimate_mask = estimate_silhouette if len(images) > view_count else estimate_color_silhouette
    masks = [estimate_mask(image, np.full(3, background, np.uint8)) for image in images[:view_count]]
    alpha = np.stack(masks * (len(images) // view_count)) * np.uint8(255)
    return np.concatenate([images, alpha[..., None]], -1)


def is_on_white(image: NDArray[np.uint8]) -> bool:
    """Return whether the RGBA `image` is opaque, with a white border."""
    return bool(image[..., 3].min() > 127 and compute_border_color(image[..., :3]).min() > 255 - BACKGROUND_TOLERANCE)


def _has_opaque_background(image: NDArray[np.uint8]) -> bool:
    """Return whether alpha fails to mark the background. It may still be 254, or 0 in an erased patch."""
    return bool((get_border_pixels(image[..., 3]) > 127).mean() > 0.6)


def _estimate_missing_alpha(normal_map: NDArray[np.uint8], color: NDArray[np.uint8], normal_path: Path) -> None:
    """Set the alpha of either RGBA image that has an opaque background, in place. Erased pixels stay transparent."""
    object_alpha = normal_map[..., 3]
    if _has_opaque_background(normal_map):
        is_erased = normal_map[..., 3] <= 127
        background = compute_border_color(normal_map[..., :3])
        if not has_flat_normal_background(normal_map[..., :3]):
            rgb = np.where(is_erased[..., None], background, normal_map[..., :3])
            normal_map[..., 3] = np.rint(estimate_coverage(rgb, background) * 255)
        elif not _has_opaque_background(color):
            normal_map[..., 3] = np.where(is_erased, 0, color[..., 3])
        else:
            raise Acc3DError(
                f"{normal_path} has the background {tuple(background.tolist())}, which also encodes a valid normal, so "
                "the silhouette is ambiguous: save the views with alpha, or on white, black or (128, 128, 128)"
            )
        if is_erased.any():  # a patch that was erased from the normal map alone is not a hole in the color view
            is_patch = is_erased & ndimage.binary_fill_holes(normal_map[..., 3] > 127)
            object_alpha = np.where(is_patch, np.uint8(255), object_alpha)
    if _has_opaque_background(color):
        color[..., 3] = np.where(color[..., 3] > 127, object_alpha, 0)


def create_contact_sheet(tiles: NDArray[np.uint8], min_tile_size: int = 192) -> Image.Image:
    """Return `tiles` (rows, columns, S, S, 3) as one image, upscaled by the factor `max(1, min_tile_size // S)`."""
    sheet = Image.fromarray(np.vstack([np.hstack(list(row)) for row in tiles]))
    factor = max(1, min_tile_size // tiles.shape[2])
    return sheet.resize((sheet.width * factor, sheet.height * factor), Image.Resampling.BICUBIC)
