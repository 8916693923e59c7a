"""Creation of the evaluated methods, from a model or from a directory of predictions."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from acc3d.backbones.registry import get_backbone_class, get_backbone_name
from acc3d.cameras import DOMAINS
from acc3d.errors import Acc3DError
from acc3d.evaluate import store
from acc3d.evaluate.backgrounds import WHITE_LEVEL, detect_background
from acc3d.evaluate.methods import BLANK_BASELINE, COPY_BASELINE, ExternalMethod, ModelMethod
from acc3d.evaluate.options import BenchmarkOptions, ModelOptions
from acc3d.evaluate.protocol import Scan, read_prediction_rig
from acc3d.evaluate.scoring import find_mesh_file
from acc3d.evaluate.weights import hash_weights
from acc3d.images import read_rgba_image
from acc3d.pipeline import Acc3DPipeline
from acc3d.reconstruct.checks import describe_unsupported_views
from acc3d.rigs.base import Rig
from acc3d.rigs.camera_file import CAMERAS_FILE
from acc3d.rigs.era3d import ERA3D_RIG
from acc3d.rigs.registry import get_rig
from acc3d.views import COLOR_ONLY, find_view_files, read_directory_rig, read_view_images

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class MethodGroup:
    """The rows of one command, and what their predictions have in common."""

    methods: Sequence[ModelMethod | ExternalMethod]
    rig: Rig
    is_aligned: bool
    image_size: int | None = None
    modalities: tuple[str, ...] = DOMAINS
    background: int = WHITE_LEVEL
    no_mesh_reason: str | None = None
    seconds: dict[str, float] = field(default_factory=dict)


def load_methods(options: BenchmarkOptions, scans: list[Scan], device: torch.device) -> MethodGroup:
    if options.tool.predictions is not None:
        return _load_predictions(options.tool.predictions, options, scans)
    if options.tool.truth_only:
        rig = _choose_tool_rig(options, [])
        return MethodGroup([], rig, options.tool.aligned or rig.is_aligned)
    return _load_model(options, device)


def _load_model(options: BenchmarkOptions, device: torch.device) -> MethodGroup:
    """Return one method for each step count."""
    model_options, start_time = options.model, time.perf_counter()
    pipeline = load_pipeline(model_options, device)
    seconds = {"load": time.perf_counter() - start_time}
    backbone = pipeline.backbone
    if backbone.rig is None:
        raise Acc3DError(f"{pipeline.name_or_path} is unconditional: use `acc3d eval folder` on a directory of images")
    no_mesh_reason = describe_unsupported_views(backbone.rig)
    if no_mesh_reason and options.protocol.track == "syncdreamer":
        raise Acc3DError(f"the syncdreamer track scores a model by its mesh, but {no_mesh_reason}")
    title, backbone_name = describe_model(pipeline, options), _get_chosen_backbone_name(model_options)
    weights_hash = hash_weights(pipeline.components.values())
    crop_size = pipeline.choose_crop_size(model_options.crop_size)
    steps = model_options.steps
    step_counts: Sequence[int | None] = steps if isinstance(steps, Sequence) else [steps]
    methods = []
    for step_count in dict.fromkeys(step_counts or [None]):
        sampler = pipeline.choose_sampler(
            step_count, model_options.guidance, model_options.eta, model_options.timesteps
        )
        method = ModelMethod(
            name=f"{title}, {sampler.steps} step{'s' * (sampler.steps > 1)}",
            pipeline=pipeline,
            weights_hash=weights_hash,
            backbone_name=backbone_name,
            sampler=sampler,
            timesteps=sampler.get_timesteps(pipeline.denoiser.schedule),
            crop_size=crop_size,
            seed=model_options.seed,
            seed_count=model_options.seeds,
            has_mesh=options.metrics.mesh and not no_mesh_reason,
        )
        methods.append(method)
    return MethodGroup(
        methods,
        backbone.rig,
        pipeline.aligned,
        pipeline.size,
        backbone.modalities,
        backbone.background,
        no_mesh_reason,
        seconds,
    )


def load_pipeline(options: ModelOptions, device: torch.device, dtype: torch.dtype | None = None) -> Acc3DPipeline:
    if not isinstance(options.model, Acc3DPipeline):
        return Acc3DPipeline.from_pretrained(
            options.model, adapter=options.adapter, backbone=options.backbone, device=device, torch_dtype=dtype
        )
    if options.adapter or options.backbone:
        name = "adapter" if options.adapter else "backbone"
        raise Acc3DError(f"{name} cannot be applied to a loaded pipeline: pass it to from_pretrained")
    return options.model


def describe_model(pipeline: Acc3DPipeline, options: BenchmarkOptions) -> str:
    """Log the model, and return the name of its rows without the step count."""
    title = pipeline.name_or_path + (f" with {options.model.adapter}" if options.model.adapter else "")
    logger.info("Model: %s (%d px), on %s", title, pipeline.size, pipeline.device)
    return options.label or ", ".join([title, *_describe_overrides(options.model)])


def _get_chosen_backbone_name(options: ModelOptions) -> str | None:
    return get_backbone_name(get_backbone_class(options.backbone)) if options.backbone else None


def _describe_overrides(options: ModelOptions) -> list[str]:
    overrides = {
        "backbone": _get_chosen_backbone_name(options),
        "timesteps": None if options.timesteps is None else " ".join(f"{t:g}" for t in options.timesteps),
        "crop": options.crop_size,
        "guidance": options.guidance,
        "eta": options.eta,
        "seed": options.seed or None,
    }
    return [f"{name} {value}" for name, value in overrides.items() if value is not None]


def _load_predictions(root: Path, options: BenchmarkOptions, scans: list[Scan]) -> MethodGroup:
    """Return the method for the predictions in `root`. If one of them has a mesh, all require one."""
    directories = [root / scan.name for scan in scans if (root / scan.name).is_dir()]
    if not directories:
        raise Acc3DError(f"{root} has no directory for any of the objects, such as {root / scans[0].name}")
    if options.label in (BLANK_BASELINE, COPY_BASELINE):
        raise Acc3DError(f"{options.label!r} is the name of a baseline: choose another label")
    has_mesh = any(map(find_mesh_file, directories))
    method = ExternalMethod(options.label or f"{root}/", root, options.metrics.mesh and has_mesh)
    if options.protocol.track == "syncdreamer":  # it has its own cameras
        return MethodGroup([method], ERA3D_RIG, options.tool.aligned)
    rig = _choose_tool_rig(options, directories)
    group = _inspect_views(MethodGroup([method], rig, options.tool.aligned or rig.is_aligned), directories)
    if not has_mesh and ("normal" not in group.modalities or describe_unsupported_views(rig)):
        return replace(group, no_mesh_reason="the predictions contain no mesh")
    return group


def _choose_tool_rig(options: BenchmarkOptions, directories: list[Path]) -> Rig:
    """Return the first that exists: `--rig`, the rig in a prediction's `cameras.json`, the benchmark's, Era3D's."""
    if options.tool.rig:
        return get_rig(options.tool.rig)
    for directory in directories:
        with suppress(Acc3DError):  # reported when this object is scored
            if (directory / CAMERAS_FILE).is_file():
                return read_directory_rig(directory)
    return store.read_rig(options.output_directory) or ERA3D_RIG


def _inspect_views(group: MethodGroup, directories: list[Path]) -> MethodGroup:
    """Return `group` with the format of the views in `directories`. If one has normal maps, all require them."""
    color_group = None
    for directory in directories:
        with suppress(Acc3DError):  # reported when this object is scored
            paths = find_view_files(directory, read_prediction_rig(directory, group.rig))
            if len(paths) > len(group.rig.cameras):
                return replace(group, image_size=read_rgba_image(paths[0]).width)
            if color_group is None:
                views = read_view_images(paths)
                background = detect_background(directory, views)
                color_group = replace(group, image_size=views.shape[1], modalities=COLOR_ONLY, background=background)
    return color_group or group
