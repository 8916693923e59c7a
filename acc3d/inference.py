"""`acc3d infer`: image files to directories of views and meshes."""

import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import imageio.v3 as iio
import numpy as np
from PIL import Image

from acc3d.background_removal.api import Cutout, Point, cut_out, register_heic_decoder
from acc3d.discovery import walk_directories
from acc3d.errors import Acc3DError
from acc3d.files import hash_file
from acc3d.images import IMAGE_SUFFIXES, ImageSource, open_image_file, open_unsegmented_image
from acc3d.input_placement import describe_placement, read_upright_size
from acc3d.mesh_options import MeshOptions
from acc3d.outputs import MANIFEST_FILE
from acc3d.progress import report_progress
from acc3d.reconstruct.api import check_mesh_settings, mesh_views
from acc3d.reconstruct.checks import describe_unsupported_views
from acc3d.redaction import shorten_absolute_path
from acc3d.result_directory import (
    CUTOUT_FILE,
    GRID_FILE,
    INPUT_FILE,
    SHEET_FILE,
    TURNTABLE_FILE,
    choose_result_directory,
    get_result_name,
    list_result_names,
    write_result,
)
from acc3d.seeds import to_torch_seed
from acc3d.time_left import ProgressLog
from acc3d.views import MESH_FILE, Views, create_contact_sheet

if TYPE_CHECKING:
    from acc3d.backbones.registry import BackboneChoice
    from acc3d.diffusion.samplers import Sampler
    from acc3d.pipeline import Acc3DPipeline

logger = logging.getLogger(__name__)

MAX_CUTOUT_SIZE = 2048  # pixels, of the saved cutout's longer side


def infer(
    images: str | Path | Sequence[str | Path],
    out: str | Path = "outputs",
    *,
    model: "str | Path | Acc3DPipeline | None" = None,
    adapter: str | Path | None = None,
    backbone: "BackboneChoice" = None,
    steps: int | None = None,
    timesteps: Sequence[float] | None = None,
    seed: int = 0,
    crop_size: int | None = None,
    guidance: float | None = None,
    eta: float | None = None,
    mesh: bool = True,
    device: str | None = None,
    fast_decode: bool = False,
    mask: ImageSource | None = None,
    points: Sequence[Point] = (),
    exclude: Sequence[Point] = (),
    precision: str | None = None,
    **mesh_options: Any,
) -> list[Path]:
    """Write `out/<stem>/` for each image, or each image in a directory, and return those directories.

    If that would overwrite a modified file, a mesh or another image's result, the result is written to `<stem>-2`.
    An invalid image does not stop the others: its error is raised after they are processed. `mask`, `points` and
    `exclude` are those of `cut_out`, for a single image. `mesh_options` are the fields of `MeshOptions`.
    `precision` is "fp32", "bf16" or "fp16"; by default the hardware and the model decide. `timesteps` replaces the
    model's own. Views that `mesh_views` does not support get no mesh, and `mesh_skipped` in the report says why.
    """
    output_directory, errors = Path(out), list[str]()
    paths = list_readable_images([images] if isinstance(images, str | Path) else images, errors)
    if not paths:
        raise Acc3DError(
            "\n".join(errors) or "no input images were given; the files of an earlier result are not inputs"
        )
    if len(paths) + len(errors) > 1 and (mask is not None or len(points) or len(exclude)):
        raise Acc3DError("mask, points and exclude apply to a single image, but several images were given")
    _require_writable_directory(output_directory)
    check_mesh_settings(output_directory / MESH_FILE, MeshOptions(**mesh_options))

    start_time = time.perf_counter()
    pipeline = load_pipeline(model, adapter, device, fast_decode, precision, backbone)
    sampler, crop_size = pipeline.choose_sampler(steps, guidance, eta, timesteps), pipeline.choose_crop_size(crop_size)
    sampler.get_timesteps(pipeline.denoiser.schedule)  # invalid timesteps are one error, not one for each image
    load_seconds = time.perf_counter() - start_time
    job = InferenceJob(pipeline, sampler, crop_size, seed, str(adapter) if adapter else None, load_seconds)
    create_cutout: Callable[[Path], Cutout] = partial(
        cut_out, mask=mask, points=points, exclude=exclude, device=str(pipeline.device)
    )
    if pipeline.keeps_background(crop_size) and mask is None and not (len(points) or len(exclude)):
        create_cutout = _keep_background
    directories: list[Path] = []
    mesh_skip_reason = None
    progress_log = ProgressLog(len(paths))
    for path in paths:
        with _collect_errors(errors), progress_log.track_image(pipeline, sampler.steps, sampler.guidance != 1):
            result = job.process_file(path, create_cutout)
            contents = result.encode_files(mesh, **mesh_options)
            mesh_skip_reason = result.report.get("mesh_skipped")
            image_sha256 = result.report["input"]["sha256"]
            preferred_directory = output_directory / get_result_name(path)
            directories.append(choose_result_directory(preferred_directory, image_sha256, contents, directories))
            result.write_files(directories[-1], contents)
    if mesh_skip_reason:
        logger.info("There is no mesh: %s", mesh_skip_reason)
    if errors:
        raise Acc3DError("\n".join(errors))
    return directories


def _keep_background(path: Path) -> Cutout:
    return Cutout(open_unsegmented_image(path), "none", [])


@contextmanager
def _collect_errors(errors: list[str]) -> Iterator[None]:
    try:
        yield
    except Acc3DError as error:
        errors.append(str(error))


def list_readable_images(sources: Sequence[str | Path], errors: list[str]) -> list[Path]:
    """Return the image paths whose headers are valid. Only headers are read, so that errors are reported early."""
    paths = []
    for source in map(Path, sources):
        candidate_paths = _list_input_images(source, errors) if source.is_dir() else [source]
        for path in candidate_paths:
            with _collect_errors(errors):
                register_heic_decoder(path)
                with open_image_file(path):
                    paths.append(path)
    return paths


def _list_input_images(directory: Path, errors: list[str]) -> list[Path]:
    """Return the images directly in `directory`, without hidden files and the files of an earlier result."""
    _, _, file_names = next(walk_directories(directory))
    image_names = [name for name in file_names if Path(name).suffix.lower() in IMAGE_SUFFIXES]
    result_names = list_result_names(directory)
    if not image_names:
        errors.append(f"the directory {directory} contains no images")
    elif result_names:
        logger.info("Skipping the files that acc3d infer wrote in %s", directory)
    return [directory / name for name in image_names if name not in result_names]


def _require_writable_directory(output_directory: Path) -> None:
    existing_path = next(path for path in (output_directory, *output_directory.absolute().parents) if path.exists())
    if not existing_path.is_dir():
        raise Acc3DError(f"{existing_path} is a file, but the output must be a directory")
    if not os.access(existing_path, os.W_OK):
        raise Acc3DError(f"{existing_path} is read-only: choose another directory with --out")


def load_pipeline(
    model: "str | Path | Acc3DPipeline | None",
    adapter: str | Path | None,
    device: str | None,
    fast_decode: bool,
    precision: str | None = None,
    backbone: "BackboneChoice" = None,
) -> "Acc3DPipeline":
    from acc3d.pipeline import Acc3DPipeline  # deferred, so that an invalid file name fails immediately

    if isinstance(model, Acc3DPipeline):
        if adapter or backbone or device or fast_decode or precision:
            raise Acc3DError(
                "adapter, backbone, device, fast_decode and precision cannot be set for a loaded pipeline: "
                "pass them to from_pretrained"
            )
        pipeline = model
    else:
        pipeline = Acc3DPipeline.from_pretrained(
            model,
            adapter=adapter,
            backbone=backbone,
            device=device,
            precision=precision,
            fast_decode=fast_decode,
            low_memory=True,
        )
        logger.info("Model: %s", describe_pipeline(pipeline, adapter))
    if pipeline.backbone.rig is None:
        raise Acc3DError(f"{pipeline.name_or_path} is an unconditional model, so it takes no image: use `acc3d sample`")
    return pipeline


def describe_pipeline(pipeline: "Acc3DPipeline", adapter: str | Path | None = None) -> str:
    from acc3d.models.model_registry import BUNDLED_MODELS

    name = pipeline.name_or_path
    note = f", a low-resolution preview ({pipeline.size} px)" if name in BUNDLED_MODELS else ""
    return name + (f" with {adapter}" if adapter else "") + f"{note}, on {pipeline.device}"


@dataclass(frozen=True)
class InferenceResult:
    """The views of one image and their report, in memory."""

    views: Views
    cutout: Image.Image
    model_input: Image.Image
    report: dict[str, Any]
    background: int  # the gray level that the views were generated on
    placement: dict[str, Any]  # entries of cameras.json, from `describe_placement`

    @property
    def unsupported_reason(self) -> str | None:
        """Why `mesh_views` does not support the views, or None if it does."""
        return describe_unsupported_views(self.views.rig)

    def encode_files(self, mesh: bool = True, **mesh_options: Any) -> dict[str, bytes]:
        """Return each file's content, except the report's. A meshing failure is stored in `report["mesh_error"]`."""
        with tempfile.TemporaryDirectory(prefix="acc3d-infer-") as temporary_directory:
            directory, start_time = Path(temporary_directory), time.perf_counter()
            metadata = {"background": self.background} if self.views.normals is None else {}
            self.views.save(directory, **metadata, **self.placement)
            images = {SHEET_FILE: self.views.to_contact_sheet(), INPUT_FILE: self.model_input, CUTOUT_FILE: self.cutout}
            if grid_shape := self.views.rig.grid_shape:
                tiles = self.views.colors[..., :3].reshape(*grid_shape, self.views.size, self.views.size, 3)
                images[GRID_FILE] = create_contact_sheet(tiles, min_tile_size=1)
            for name, image in images.items():
                iio.imwrite(directory / name, np.asarray(image), plugin="pillow", compress_level=3)
            self.report["seconds"]["write"] = round(time.perf_counter() - start_time, 3)
            if mesh and self.unsupported_reason:
                self.report["mesh_skipped"] = self.unsupported_reason
            elif mesh:
                self._write_mesh(directory, mesh_options)
            return {path.name: path.read_bytes() for path in directory.iterdir() if path.name != MANIFEST_FILE}

    def write_files(self, directory: Path, contents: dict[str, bytes]) -> None:
        """Write `contents` from `encode_files` and the report. Then raise `Acc3DError` if meshing failed."""
        write_result(directory, contents, self.report)
        seconds = self.report["seconds"]
        logger.info("Wrote %s in %.1f s", directory, sum(seconds.values()) - seconds["load"])
        if warnings := self.report["cutout"]["doubts"]:
            logger.warning(
                "Check %s: %s. See --point, --exclude and --mask", directory / CUTOUT_FILE, "; ".join(warnings)
            )
        if mesh_error := self.report.get("mesh_error"):
            raise Acc3DError(f"the views are in {directory}, but meshing failed: {mesh_error}")

    def _write_mesh(self, directory: Path, mesh_options: dict[str, Any]) -> None:
        self.report.pop("mesh_error", None)
        try:
            mesh_report = mesh_views(
                self.views, directory / MESH_FILE, turntable=directory / TURNTABLE_FILE, **mesh_options
            )
        except Acc3DError as error:
            self.report["mesh_error"] = str(error)
            return
        self.report["mesh"] = mesh_report | {"file": MESH_FILE}
        self.report["seconds"]["mesh"] = round(sum(mesh_report["seconds"].values()), 3)


@dataclass(frozen=True)
class InferenceJob:
    """The settings common to all images of one call."""

    pipeline: "Acc3DPipeline"
    sampler: "Sampler"
    crop_size: int
    seed: int
    adapter: str | None = None
    load_seconds: float = 0.0

    @property
    def timesteps(self) -> list[float]:
        return self.sampler.get_timesteps(self.pipeline.denoiser.schedule)

    def process_file(self, path: Path, create_cutout: Callable[[Path], Cutout]) -> InferenceResult:
        report_progress("cutout")
        start_time = time.perf_counter()
        cutout = create_cutout(path)
        cutout_seconds = round(time.perf_counter() - start_time, 3)
        try:
            result = self.process_cutout(cutout, read_upright_size(path))
        except Acc3DError as error:
            raise Acc3DError(f"{path}: {error}") from error
        result.report["input"] = {"file": path.name, "sha256": hash_file(path)}
        result.report["seconds"]["cutout"] = cutout_seconds
        return result

    def process_cutout(self, cutout: Cutout, original_size: tuple[int, int] | None = None) -> InferenceResult:
        """Return the views of `cutout`. `original_size` is that of the upright image, if `cutout` was reduced."""
        import torch

        pipeline, sampler, image = self.pipeline, self.sampler, cutout.picture
        generator = torch.Generator().manual_seed(to_torch_seed(self.seed))

        def report_step(_pipeline: Any, step_index: int, _timestep: float, _tensors: Any) -> dict[str, Any]:
            report_progress("sample", step_index + 1, sampler.steps)
            if step_index + 1 == sampler.steps:
                report_progress("decode")
            return {}

        report_progress("sample", 0, sampler.steps)
        options: dict[str, Any] = {"timesteps": self.timesteps, "callback_on_step_end": report_step}
        output: Any = pipeline(
            image, sampler.steps, generator, sampler.guidance, sampler.eta, self.crop_size, **options
        )
        stage_seconds = {"load": self.load_seconds} | output.seconds
        report = self._create_settings_report() | {
            "cutout": {"method": cutout.method, "doubts": cutout.doubts},
            "seconds": {stage: round(duration, 3) for stage, duration in stage_seconds.items()},
        }
        if output.pose is not None:
            elevation, inverse_focal = output.pose[0].tolist()
            report["input_camera"] = {"elevation": float(np.degrees(elevation)), "24_over_focal_length": inverse_focal}
        saved_cutout = image.copy()
        saved_cutout.thumbnail((MAX_CUTOUT_SIZE, MAX_CUTOUT_SIZE))
        backbone = pipeline.backbone
        assert backbone.rig is not None  # `load_pipeline` rejects unconditional models
        views = Views.from_pictures(output.images, rig=backbone.rig, background=backbone.background)
        model_input = output.inputs[0]
        placement = describe_placement(backbone.rig, image, model_input, self.crop_size, original_size or image.size)
        return InferenceResult(views, saved_cutout, model_input, report, backbone.background, placement)

    def _create_settings_report(self) -> dict[str, Any]:
        pipeline, sampler = self.pipeline, self.sampler
        return {
            "version": 1,
            "model": shorten_absolute_path(pipeline.name_or_path),
            "adapter": self.adapter and shorten_absolute_path(self.adapter),
            "backbone": pipeline.config.backbone_name,
            "device": str(pipeline.device),
            "dtype": str(pipeline.unet.dtype).removeprefix("torch."),
            "seed": self.seed,
            "settings": {
                "sampler": sampler.method,
                "steps": sampler.steps,
                "timesteps": self.timesteps,
                "guidance": sampler.guidance,
                "eta": sampler.eta,
                "crop_size": self.crop_size,
                "size": pipeline.size,
                "fast_decode": pipeline.tiny_decoder is not None,
            },
        }
