"""Image decoding, alpha cleanup, and the cropping and centering that the models expect."""

import io
import math
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms, ImageOps

from acc3d.errors import Acc3DError

ImageSource = str | Path | Image.Image

HEIC_SUFFIXES = (".heic", ".heif")
IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff", ".tga"),
    *HEIC_SUFFIXES,
)
MAX_PIXEL_COUNT = 250_000_000  # the largest phone sensors have 200 million
WORKING_PIXEL_COUNT = 4096**2  # a larger photo is downscaled by an integer factor
FAINT_ALPHA_FRACTION = 0.1  # of the image's maximum alpha

_pixel_limit_lock = threading.Lock()


@contextmanager
def open_image_file(path: str | Path) -> Iterator[Image.Image]:
    """Yield the image at `path` with its header read and its size validated.

    A decoding error inside the `with` block is raised as an `Acc3DError` that names `path`.
    """
    Image.preinit()  # registers the common formats first
    Image.init()
    formats = [format_name for format_name in Image.ID if format_name != "EPS"]  # EPS would run Ghostscript
    try:
        with _override_pixel_limit():
            image = Image.open(path, formats=formats)
        is_large = image.width * image.height > WORKING_PIXEL_COUNT  # some decoders check the limit again
        with image, _override_pixel_limit() if is_large else nullcontext():
            yield image
    except Acc3DError:
        raise
    except FileNotFoundError:
        raise Acc3DError(f"{path} does not exist") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise Acc3DError(f"{path} exceeds the limit of {MAX_PIXEL_COUNT // 10**6} megapixels: downscale it") from None
    except Image.UnidentifiedImageError:
        raise Acc3DError(f"{path} cannot be read as an image: it is empty, or in an unknown format") from None
    except (OSError, SyntaxError, ValueError, EOFError, struct.error) as error:
        raise Acc3DError(f"{path} cannot be read as an image: {error}") from None


@contextmanager
def _override_pixel_limit() -> Iterator[None]:
    """Temporarily set Pillow's global pixel limit to `MAX_PIXEL_COUNT`. Its default rejects some phone photos."""
    with _pixel_limit_lock, warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
        previous_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXEL_COUNT
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = previous_limit


def read_rgba_image(path: str | Path) -> Image.Image:
    """Return the upright RGBA image without color management, as views and normal maps require."""
    with open_image_file(path) as image:
        return convert_to_8_bit(ImageOps.exif_transpose(image)).convert("RGBA")


def open_photo(source: ImageSource) -> tuple[Image.Image, int]:
    """Return the upright sRGB RGBA image without metadata, and its reduction factor to `WORKING_PIXEL_COUNT`."""
    if not isinstance(source, Image.Image):
        with open_image_file(source) as image:
            return open_photo(image)
    source.load()
    icc_profile = source.info.get("icc_profile")
    reduction_factor = math.ceil(math.sqrt(source.width * source.height / WORKING_PIXEL_COUNT))
    image = convert_to_8_bit(source)
    if image.mode not in ("L", "RGB", "CMYK", "LA", "RGBA") or "transparency" in image.info:
        image = image.convert("LA" if image.mode == "L" else "RGBA")
    if reduction_factor > 1:
        image = image.reduce(reduction_factor)
    image = ImageOps.exif_transpose(image)
    photo = _convert_to_srgb(image, icc_profile) if icc_profile else image.convert("RGBA")
    photo.info = {}
    return photo, reduction_factor


def convert_to_8_bit(image: Image.Image) -> Image.Image:
    """Rescale a high-bit-depth grayscale image to 8 bits. Pillow's own conversion clips the values instead."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    values = np.asarray(image, np.float32)
    white_level = next((maximum for maximum in (1, 255) if image.mode == "F" and values.max() <= maximum), 65535)
    gray = Image.fromarray(np.rint(values * (255 / white_level)).clip(0, 255).astype(np.uint8))
    gray.info = {key: value for key, value in image.info.items() if key != "transparency"}
    return gray


def _convert_to_srgb(image: Image.Image, icc_profile: bytes) -> Image.Image:
    try:
        colors = image.convert(image.mode.removesuffix("A"))
        photo = ImageCms.profileToProfile(
            colors, io.BytesIO(icc_profile), ImageCms.createProfile("sRGB"), outputMode="RGB"
        )
    except ImageCms.PyCMSError:  # editors leave profiles that do not match the image mode, and viewers ignore them
        return image.convert("RGBA")
    assert photo is not None
    photo.putalpha(image.getchannel("A") if image.has_transparency_data else 255)
    return photo


def get_source_name(source: ImageSource) -> str:
    return "the image" if isinstance(source, Image.Image) else str(source)


def open_cutout(source: ImageSource) -> Image.Image:
    """Return `source` as an RGBA image. Raise `Acc3DError` unless its alpha channel marks an object."""
    image, _ = open_photo(source)
    alpha = np.asarray(image.getchannel("A"))
    if alpha.min() == 255:
        raise Acc3DError(
            f"{get_source_name(source)} has no transparent background: remove the background, and save it as a PNG"
        )
    reject_inverted_alpha(alpha, get_source_name(source))
    alpha = remove_faint_alpha(alpha)
    require_object(alpha, get_source_name(source))
    image.putalpha(Image.fromarray(alpha))
    return image


def open_unsegmented_image(source: ImageSource) -> Image.Image:
    """Return `source` as an RGBA image with its alpha unchanged, and black where it is fully transparent."""
    photo, _ = open_photo(source)
    alpha = np.asarray(photo.getchannel("A"))
    require_object(alpha, get_source_name(source))
    return Image.composite(photo, Image.new("RGBA", photo.size), Image.fromarray(alpha > 0))


def require_object(alpha: NDArray[np.uint8], source_name: str) -> None:
    box = Image.fromarray(alpha > FAINT_ALPHA_FRACTION * alpha.max()).getbbox()
    if box is None or min(box[2] - box[0], box[3] - box[1]) < 2:
        raise Acc3DError(f"{source_name} shows no object: it is transparent, or under 2 pixels wide or high")


def reject_inverted_alpha(alpha: NDArray[np.uint8], source_name: str) -> None:
    """Raise `Acc3DError` if `alpha` is opaque along the image border, around a transparent region."""
    opaque = alpha > alpha.max() // 2
    if (
        _measure_border_fraction(opaque) > 0.9
        and opaque[[0, 0, -1, -1], [0, -1, 0, -1]].sum() >= 3
        and opaque.mean() < 0.99
    ):
        raise Acc3DError(
            f"the alpha channel of {source_name} looks inverted: it is opaque along the image border "
            "and transparent inside. Invert it, or add a transparent margin if the object fills the image"
        )


def remove_faint_alpha(alpha: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Clear floors, shadows and haze: alpha of at most half the maximum that lies outside the object.

    The object's antialiased edge and the translucent regions that it surrounds are kept, unless they are as faint as
    what lies outside. An image with no such alpha is returned unchanged.
    """
    opaque, translucent = alpha > alpha.max() // 2, alpha > alpha.max() // 4
    if opaque.sum() < 0.25 * translucent.sum() and _measure_border_fraction(translucent) == 0:
        opaque = translucent  # glass, whose only opaque parts are highlights or a cap
    if (box := Image.fromarray(opaque).getbbox()) is None:
        return alpha
    edge_width = 2 + max(box[2] - box[0], box[3] - box[1]) // 150
    is_exterior = (alpha > 0) & ~_dilate_mask(opaque, edge_width)
    if is_exterior.any():
        is_exterior &= ~(_fill_spans(opaque) & _fill_spans(opaque.T).T)
    exterior_values = np.sort(alpha[is_exterior])
    outlier_count = opaque.sum() // 500  # a few stray pixels do not set the level of the haze
    haze_level = exterior_values[-outlier_count - 1] if len(exterior_values) > outlier_count else 0
    return alpha * (~is_exterior & (alpha > haze_level))


def _measure_border_fraction(mask: NDArray[np.bool_]) -> float:
    return float(np.r_[mask[0], mask[-1], mask[:, 0], mask[:, -1]].mean())


def _dilate_mask(mask: NDArray[np.bool_], radius: int) -> NDArray[np.bool_]:
    """Dilate by a square of side `2 * radius + 1`. An exported pipeline cannot rely on SciPy."""
    dilated = mask.copy()
    for axis_view in (dilated, dilated.T):
        for _ in range(radius):
            axis_view[1:] |= axis_view[:-1]
            axis_view[:-1] |= axis_view[1:]
    return dilated


def _fill_spans(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Fill each column of `mask` from its first true element to its last."""
    return np.logical_or.accumulate(mask) & np.logical_or.accumulate(mask[::-1])[::-1]


def crop_and_center_image(cutout: Image.Image, image_size: int, crop_size: int, zoom_factor: int = 1) -> Image.Image:
    """Center the object on a transparent square of `image_size` pixels, with a longer side of `crop_size` pixels.

    `crop_size=-1` keeps the margins. `zoom_factor` gives the same layout at that multiple of the resolution. The crop
    omits the object's last row and column, as Era3D's does: the published weights are sampled that way.
    """
    if crop_size == -1:
        square = _center_on_canvas(cutout, max(cutout.size))
        return square.resize((image_size * zoom_factor, image_size * zoom_factor), Image.Resampling.BICUBIC)
    crop_box, (width, height) = _plan_crop(cutout, crop_size)
    resized_crop = cutout.crop(crop_box).resize((width * zoom_factor, height * zoom_factor), Image.Resampling.BICUBIC)
    return _center_on_canvas(resized_crop, image_size, zoom_factor)


def locate_canvas(cutout: Image.Image, image_size: int, crop_size: int) -> tuple[float, float, float, float]:
    """Return the left, top, right and bottom edges of the result of `crop_and_center_image` in `cutout`'s pixels."""
    crop_box, resized_size = (0, 0, *cutout.size), cutout.size
    if crop_size == -1:
        image_size = max(cutout.size)
    else:
        crop_box, resized_size = _plan_crop(cutout, crop_size)
    scales = np.subtract(crop_box[2:], crop_box[:2]) / resized_size
    corner = crop_box[:2] - (image_size - np.array(resized_size)) // 2 * scales
    left, top, right, bottom = np.r_[corner, corner + image_size * scales].tolist()
    return left, top, right, bottom


def _plan_crop(cutout: Image.Image, crop_size: int) -> tuple[tuple[int, int, int, int], tuple[int, int]]:
    """Return the box that is cropped from `cutout`, and the width and height that it is resized to."""
    left, top, right, bottom = cutout.getchannel("A").getbbox() or (0, 0, *cutout.size)
    width, height = right - 1 - left, bottom - 1 - top
    scale = crop_size / max(width, height)
    return (left, top, right - 1, bottom - 1), (max(1, int(scale * width)), max(1, int(scale * height)))


def _center_on_canvas(image: Image.Image, image_size: int, zoom_factor: int = 1) -> Image.Image:
    canvas = Image.new("RGBA", (image_size * zoom_factor, image_size * zoom_factor))
    left, top = ((image_size - side_length // zoom_factor) // 2 * zoom_factor for side_length in image.size)
    canvas.paste(image, (left, top))
    return canvas


def composite_on_white(rgba: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Composite `rgba` (..., 4) over white and return RGB (..., 3). Values are truncated, as in Era3D."""
    return composite_on_gray(rgba, 255)


def composite_on_gray(rgba: NDArray[np.uint8], level: int) -> NDArray[np.uint8]:
    """Composite `rgba` (..., 4) over the 8-bit gray `level` and return RGB (..., 3). Values are truncated."""
    values = rgba.astype(np.float32) / 255
    rgb, alpha = values[..., :3], values[..., 3:]
    return ((rgb * alpha + (1 - alpha) * (level / 255)) * 255).astype(np.uint8)
