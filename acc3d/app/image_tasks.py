"""The methods of the worker process that needs no diffusion model, and so answers while a job runs.

It decodes every upload, so that a file that crashes a decoder or exhausts memory cannot stop the server.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from acc3d.app.errors import attribute_errors
from acc3d.app.results import list_visible_names, write_mesh_format, write_report
from acc3d.background_removal.api import BackgroundRemover, Cutout, Point, register_heic_decoder
from acc3d.files import hash_file, write_atomically
from acc3d.images import open_photo, reject_inverted_alpha, require_object
from acc3d.outputs import write_output
from acc3d.result_directory import CUTOUT_FILE, INPUT_FILE, SHEET_FILE, read_report
from acc3d.rigs.camera_file import CAMERAS_FILE, describe_rig, read_camera_record
from acc3d.view_import.api import import_views

PREVIEW_SIZE, THUMBNAIL_SIZE = 768, 256  # pixels, of the longer side
BACKGROUND_TINT = (56, 44, 120)  # against which both black and white objects show
MIN_SEGMENTATION_SIZE = 16
MESH_REPORT_KEYS = ("mesh", "mesh_error", "mesh_skipped")


class ImageTasks:
    _remover: BackgroundRemover | None = None  # of the last image, with its SAM embedding

    def check_image(self, image: str, mask: str | None, points: Sequence[Point], exclude: Sequence[Point]) -> str:
        """Raise the errors of `cut_out` that need no segmentation. Return the SHA-256 of `image`."""
        with attribute_errors("image"):
            remover = BackgroundRemover(image)
            require_object(remover.alpha, image)
        for field, field_points in (("point", points), ("exclude", exclude)):
            with attribute_errors(field):
                for point in field_points:
                    remover.create_prompt(point, is_foreground=True)
        if mask:
            with attribute_errors("mask"):
                remover.remove_background(mask, points, exclude)
        elif not (points or exclude):
            with attribute_errors("image"):
                is_uniform = remover.photo.getcolors(1) is not None
                if is_uniform or min(remover.photo.size) < MIN_SEGMENTATION_SIZE:
                    remover.remove_background()
                if remover.has_object_mask:
                    reject_inverted_alpha(remover.alpha, image)
        return hash_file(Path(image))

    def import_views(self, source: str, rig: str | None, output_directory: str) -> list[str]:
        """Write the views in `source` to `output_directory`, in the layout of `acc3d infer`. Return the warnings."""
        imported, directory = import_views(source, rig), Path(output_directory)
        views, source_directory = imported.views, imported.directory
        metadata, report = {}, {"version": 1}
        if source_directory and (source_directory / CAMERAS_FILE).is_file():
            rig_keys = {*describe_rig(views.rig, views.size), "folder"}
            camera_record = read_camera_record(source_directory / CAMERAS_FILE)
            metadata = {key: value for key, value in camera_record.items() if key not in rig_keys}
            report |= read_report(source_directory)
        views.save(directory, **metadata)
        write_report(directory, {key: value for key, value in report.items() if key not in MESH_REPORT_KEYS})
        with write_output(directory) as staging_directory:
            staging_directory.mkdir()
            views.to_contact_sheet().save(staging_directory / SHEET_FILE, compress_level=3)
            for name in (INPUT_FILE, CUTOUT_FILE):
                if source_directory and (source_directory / name).is_file():
                    shutil.copyfile(source_directory / name, staging_directory / name)
        return list(imported.warnings)

    def export_mesh(
        self, views_directory: str, output_directory: str, file_format: str, mesh_options: dict[str, Any]
    ) -> list[str]:
        write_mesh_format(Path(views_directory), Path(output_directory), file_format, mesh_options)
        return list_visible_names(Path(output_directory))

    def write_thumbnail(self, image: str, output_path: str) -> None:
        register_heic_decoder(image)
        thumbnail, _ = open_photo(image)
        thumbnail.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
        with write_atomically(Path(output_path)) as path:
            thumbnail.save(path, "PNG")

    def create_cutout(self, image: str, mask: str | None, device: str | None, output_path: str) -> dict[str, Any]:
        """Write the alpha channel to `output_path`, and a preview beside it. Return the method and the warnings."""
        with attribute_errors("image"):
            remover = self._get_remover(image, device)
        with attribute_errors("mask" if mask else "image"):
            return _save_cutout(remover.photo, remover.remove_background(mask), Path(output_path))

    def edit_cutout(
        self, image: str, alpha_path: str, x: float, y: float, action: str, device: str | None, output_path: str
    ) -> dict[str, Any]:
        """Like `create_cutout`, for a click on the cutout `alpha_path`. `x` and `y` are fractions of the image."""
        remover = self._get_remover(image, device)
        width, height = (side_length * remover.reduction_factor for side_length in remover.photo.size)
        point = (min(x * width, width - 1), min(y * height, height - 1))
        if action == "select":
            cutout = remover.remove_background(points=[point])
        else:
            previous_image = remover.photo.copy()
            with Image.open(alpha_path) as alpha:
                previous_image.putalpha(alpha)
            cutout = remover.edit_cutout(Cutout(previous_image, "mask", []), point, action == "add")
        return _save_cutout(remover.photo, cutout, Path(output_path))

    def _get_remover(self, image: str, device: str | None) -> BackgroundRemover:
        if self._remover is None or self._remover.source_name != image:
            self._remover = BackgroundRemover(image, device)
        return self._remover


def _save_cutout(photo: Image.Image, cutout: Cutout, alpha_path: Path) -> dict[str, Any]:
    cutout.picture.getchannel("A").save(alpha_path, compress_level=1)
    photo, foreground = (ImageOps.contain(image, (PREVIEW_SIZE, PREVIEW_SIZE)) for image in (photo, cutout.picture))
    tint = Image.new("RGBA", photo.size, BACKGROUND_TINT)
    dimmed_photo = Image.blend(Image.alpha_composite(tint, photo), tint, 0.72)
    Image.alpha_composite(dimmed_photo, foreground).convert("RGB").save(alpha_path.with_suffix(".jpg"), quality=90)
    return {"method": cutout.method, "warnings": cutout.doubts}
