"""Validation of one view set, which decodes all its images."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from acc3d.data.example import Example
from acc3d.data_validation.diagnostics import Diagnostic
from acc3d.data_validation.duplicates import compute_signature
from acc3d.data_validation.geometry import Era3DGeometryValidator
from acc3d.data_validation.normals import NormalValidator
from acc3d.data_validation.visual_hull import check_silhouettes
from acc3d.errors import Acc3DError
from acc3d.images import read_rgba_image
from acc3d.meshes import Floats
from acc3d.rigs.era3d import has_era3d_cameras
from acc3d.silhouette_consistency import OPAQUE_COVERAGE, compute_contour_distance
from acc3d.silhouettes import get_border_pixels
from acc3d.views import is_on_white

MAX_ANALYSIS_SIZE = 128  # larger images are downsampled to this side length for the geometry checks
MAX_CONTOUR_DISTANCE = 0.08  # pixels, between two masks of one view

ImagesByPath = dict[Path, Image.Image]


@dataclass
class InspectionResult:
    """The diagnostics of one view set, and the features that are compared across view sets."""

    example: Example
    diagnostics: list[Diagnostic] = field(default_factory=list)
    image_size: int | None = None
    backgrounds: dict[str, Path] = field(default_factory=dict)  # color name -> an image with that background
    signature: NDArray[np.uint8] | None = None


def inspect_view_set(examples: Sequence[Example]) -> InspectionResult:
    """Validate `examples`, which are all from one directory."""
    first_example = examples[0]
    result = InspectionResult(first_example, list(_check_camera_files(examples)))
    images: ImagesByPath = {}
    paths = dict.fromkeys(
        path for example in examples for path in (*example.view_files, example.directory / example.input_file)
    )
    for path in paths:
        try:
            images[path] = read_rgba_image(path)
        except Acc3DError as error:
            result.diagnostics.append(Diagnostic("corrupt file", str(error)))
    if len(images) < len(paths):
        return result
    result.image_size = image_size = Counter(image.width for image in images.values()).most_common(1)[0][0]
    for path, image in images.items():
        if image.size != (image_size, image_size):
            message = f"{path} is {image.width}x{image.height}, not {image_size}x{image_size}"
            result.diagnostics.append(Diagnostic("mixed sizes", message))
            return result

    normal_paths = {path for example in examples for path in example.normal_files}
    unmasked_paths = set() if first_example.layout.has_normal_masks else normal_paths
    unmasked_paths |= _find_filled_views(first_example, images)
    masked_images = {path: image for path, image in images.items() if path not in unmasked_paths}
    diagnostic = _check_backgrounds(masked_images, result.backgrounds)
    examples_by_views = {tuple(example.view_files): example for example in reversed(examples)}
    for example in reversed(examples_by_views.values()):
        diagnostic = diagnostic or _check_views(example, images)
    diagnostic = diagnostic or _check_inputs(examples, images)
    if diagnostic:
        result.diagnostics.append(diagnostic)
    else:
        result.signature = compute_signature(first_example, [images[path] for path in first_example.view_files])
    return result


def _check_camera_files(examples: Sequence[Example]) -> Iterator[Diagnostic]:
    for example in examples:
        try:
            example.layout.read_pose(example.directory, example.input_file)
        except Acc3DError as error:
            yield Diagnostic("unknown pose", str(error))
            return


def _find_filled_views(example: Example, images: ImagesByPath) -> set[Path]:
    """Return the view files in which the object can cover the whole border, and does, so that no background shows."""
    filled_paths = set()
    for path, camera in zip(example.view_files, cycle(example.rig.cameras), strict=False):
        if example.rig.can_fill_view(camera):
            pixels = np.asarray(images[path])
            if get_border_pixels(pixels[..., 3]).all() and not is_on_white(pixels):
                filled_paths.add(path)
    return filled_paths


def _check_backgrounds(images: ImagesByPath, backgrounds: dict[str, Path]) -> Diagnostic | None:
    """Record each image's background color in `backgrounds`. Return a diagnostic for the first opaque image."""
    diagnostic = None
    for path, image in images.items():
        pixels = np.asarray(image)
        border = get_border_pixels(pixels)
        is_transparent = border[:, 3] == 0
        transparent_border = border[is_transparent]  # an object may overflow its view
        color = _classify_color(np.median(transparent_border if len(transparent_border) else border, axis=0)[:3])
        is_opaque = pixels[..., 3].min() > 127
        if is_opaque or path.suffix == ".png":  # WebP discards the color of transparent pixels
            backgrounds.setdefault(color, path)
        if is_opaque and not diagnostic and (pixels == pixels[0, 0]).all():
            diagnostic = Diagnostic("blank render", f"{path} is uniformly {color}")
        elif is_opaque and not diagnostic:
            diagnostic = Diagnostic("missing mask", f"{path} has no transparency, and a {color} background")
    return diagnostic


def _classify_color(rgb: Floats) -> str:
    if rgb.min() > 230 or rgb.max() < 25:
        return "white" if rgb.min() > 230 else "black"
    return "gray" if np.ptp(rgb) < 16 else "colored"


def _extract_mask(image: Image.Image) -> Floats:
    side_length = min(image.width, MAX_ANALYSIS_SIZE)
    return np.asarray(image.getchannel("A").resize((side_length, side_length), Image.Resampling.BOX)) / np.float32(255)


def _check_views(example: Example, images: ImagesByPath) -> Diagnostic | None:
    rig, color_paths = example.rig, example.color_files
    views = example.add_normal_masks([images[path] for path in example.view_files])
    masks = np.stack([_extract_mask(view) for view in views])
    if not example.normal_files:
        return check_silhouettes(rig, masks, color_paths) or _check_blank_color_views(masks, color_paths)
    normal_masks, color_masks = np.split(masks, 2)
    if diagnostic := _compare_masks(example, normal_masks, color_masks):
        return diagnostic
    # Nearest-neighbor resampling preserves the length of the normals.
    normal_maps = [view.resize(masks.shape[1:], Image.Resampling.NEAREST) for view in views[: len(rig.cameras)]]
    rgb = np.stack([np.asarray(normal_map) for normal_map in normal_maps])[..., :3]
    if has_era3d_cameras(rig):
        return Era3DGeometryValidator(example, rgb, normal_masks).find_first_error()
    diagnostic = check_silhouettes(rig, color_masks, color_paths)
    return diagnostic or NormalValidator(example, rgb, normal_masks).find_first_error()


def _check_blank_color_views(masks: Floats, paths: Sequence[Path]) -> Diagnostic | None:
    """Without normals, only a set that is entirely blank is certain not to be a flat object seen edge-on."""
    if not (blank_paths := [path for path, mask in zip(paths, masks, strict=True) if not mask.any()]):
        return None
    return Diagnostic("blank view" if masks.any() else "blank render", f"{blank_paths[0]} shows no object")


def _compare_masks(example: Example, normal_masks: Floats, color_masks: Floats) -> Diagnostic | None:
    for view_index, (normal_mask, color_mask) in enumerate(zip(normal_masks, color_masks, strict=True)):
        if compute_contour_distance(normal_mask, color_mask) > MAX_CONTOUR_DISTANCE:
            normal_path, color_path = example.normal_files[view_index], example.color_files[view_index]
            if not (normal_mask.any() and color_mask.any()):
                return Diagnostic("blank render", f"{color_path if normal_mask.any() else normal_path} shows no object")
            for name, other_mask in zip(example.rig.view_names, normal_masks, strict=True):
                if compute_contour_distance(other_mask, color_mask) <= MAX_CONTOUR_DISTANCE:
                    return Diagnostic("view order", f"{color_path} has the silhouette of the {name} normal map")
            return Diagnostic("mask mismatch", f"{color_path} and {normal_path.name} have different masks")
    return None


def _check_inputs(examples: Sequence[Example], images: ImagesByPath) -> Diagnostic | None:
    for example in examples:
        input_path, (front_path, *other_paths) = example.directory / example.input_file, example.color_files
        input_mask, front_mask = _extract_mask(images[input_path]), _extract_mask(images[front_path])
        front_camera, *other_cameras = example.rig.cameras
        if not input_mask.any():
            is_visible = front_camera.is_frontal and (front_mask > OPAQUE_COVERAGE).any()
            return Diagnostic("blank render" if is_visible else "blank input", f"{input_path} shows no object")
        if example.is_aligned and compute_contour_distance(input_mask, front_mask) > MAX_CONTOUR_DISTANCE:
            for camera, path in zip(other_cameras, other_paths, strict=True):
                if compute_contour_distance(input_mask, _extract_mask(images[path])) <= MAX_CONTOUR_DISTANCE:
                    message = f"has the silhouette of the {camera.name} view, not of the {front_camera.name}"
                    return Diagnostic("view order", f"{input_path} {message}")
            message = f"{input_path} should align with {front_path.name}, but has a different silhouette"
            return Diagnostic("mask mismatch", message)
    return None
