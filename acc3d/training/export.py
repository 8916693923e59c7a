"""Export of a checkpoint as a diffusers pipeline or a PEFT adapter."""

import logging
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from acc3d.backbones.registry import (
    BackboneChoice,
    get_backbone_class,
    get_backbone_name,
    get_stored_backbone_class,
    is_named_model,
    locate_model,
)
from acc3d.diffusion.samplers import Sampler, create_student_sampler
from acc3d.errors import Acc3DError
from acc3d.models.adapter import Adapter, merge_adapter, write_adapter
from acc3d.models.checkpoint_loading import read_json, suppress_library_logging
from acc3d.models.model_registry import BASE_DIRECTORY
from acc3d.models.packing import save_packed_weights
from acc3d.models.training_objects import TrainingObjects
from acc3d.models.versions import find_model_version
from acc3d.outcome import REPORT_FILE
from acc3d.pipeline import Acc3DPipeline
from acc3d.redaction import shorten_absolute_path
from acc3d.sampling import require_same_backbone
from acc3d.training import checkpoints
from acc3d.training.checkpoints import Checkpoint
from acc3d.training.config import NEW_MODEL
from acc3d.training.consistency_export import save_consistency_pipeline
from acc3d.training.export_directory import keep_earlier_teacher, prepare_output_directory, write_export
from acc3d.training.licenses import find_inherited_license, find_published_model, list_license_files
from acc3d.training.model_card import ExportDescription, create_model_card

logger = logging.getLogger(__name__)


def export(
    source: str | Path,
    out: str | Path,
    *,
    adapter: bool = False,
    half: bool = False,
    packed: bool = False,
    model: str | Path | None = None,
    backbone: BackboneChoice = None,
) -> Path:
    """Write a run's latest checkpoint, or a checkpoint file, to `out`: as a whole pipeline, or as only its LoRA.

    A `packed` pipeline has an 8-bit UNet and no code, so only acc3d loads it. `model` is the new location of a teacher
    that has moved. `backbone` is needed if the run used a class of the user's own.
    """
    run_directory, path = checkpoints.find_checkpoint(Path(source))
    output_directory, checkpoint = Path(out), Checkpoint.read(path)
    has_lora = not checkpoint.is_teacher and bool(checkpoint.config.get("lora", {}).get("rank"))
    if adapter and not has_lora:
        raise Acc3DError(f"{path} holds full weights, so there is no adapter to export: train with lora.rank=N")
    if packed and (adapter or checkpoint.is_image_model):
        raise Acc3DError("only a whole pipeline from `acc3d train` can be packed: use --half")
    if checkpoint.is_image_model and (model or backbone):
        raise Acc3DError(f"{path} is from `acc3d act train`, which has no teacher: drop --model and --backbone")
    prepare_output_directory(output_directory, run_directory)
    if checkpoint.is_image_model:
        with write_export(output_directory, create_model_card(ExportDescription("act", checkpoint))) as directory:
            save_consistency_pipeline(path, directory, half)
        return output_directory

    backbone = _choose_backbone(backbone, checkpoint, path)
    teacher_directory = _locate_teacher(run_directory, checkpoint, model, exact=has_lora)
    if output_directory.exists() and output_directory.samefile(teacher_directory):
        raise Acc3DError(f"{output_directory} holds the weights that {path} was trained on: choose another --out")
    pipeline = Acc3DPipeline.from_pretrained(teacher_directory, backbone=backbone, device="cpu", precision="fp32")
    pipeline.training_objects |= TrainingObjects.load(run_directory)
    report = _read_report(run_directory, checkpoint)
    if report.get("outcome") == "regressed":
        logger.warning("The outcome of %s is regressed: %s", path, "; ".join(report["reasons"]))
    sampler = _choose_sampler(pipeline, checkpoint, report)
    description = ExportDescription(
        kind="adapter" if adapter else "packed" if packed else "pipeline",
        checkpoint=checkpoint,
        license=find_inherited_license(run_directory, checkpoint, teacher_directory, pipeline.backbone.license),
        base_model=_get_base_model_name(checkpoint),
        teacher=_get_teacher_name(checkpoint),
        is_teacher_named=is_named_model(checkpoint.base),
        backbone_name=pipeline.config.backbone_name,
        is_multi_view=pipeline.backbone.rig is not None,
        sampler=sampler,
        is_half=half,
        report=report,
    )
    export_context = write_export(
        output_directory, create_model_card(description), list_license_files(teacher_directory)
    )
    weights = checkpoints.read_trained_weights(path)
    if adapter:  # only a stored adapter is rounded: a merged one is rounded once, with the weights
        stored_weights = {name: value.half() if half else value.float() for name, value in weights.items()}
        with export_context as directory:
            write_adapter(directory, _create_adapter(path, stored_weights, checkpoint, pipeline, sampler))
            pipeline.training_objects.save(directory)
        return output_directory

    if has_lora:
        merge_adapter(pipeline.unet, _create_adapter(path, weights, checkpoint, pipeline, sampler))
    else:
        _load_full_weights(pipeline.unet, weights, teacher_directory)
    if checkpoint.prediction_type:
        pipeline.scheduler.register_to_config(prediction_type=checkpoint.prediction_type)
    pipeline.register_to_config(sampler=asdict(sampler), crop_size=checkpoint.crop_size or pipeline.config.crop_size)
    if half or packed:
        _require_roundable(pipeline.unet.state_dict(), packed)
    keep_earlier_teacher(output_directory, pipeline.unet)
    with export_context as directory:
        _save_pipeline(pipeline, directory, half, packed)
    return output_directory


def _choose_backbone(backbone: BackboneChoice, checkpoint: Checkpoint, path: Path) -> BackboneChoice:
    """Return the user's `backbone` if it is the checkpoint's, or else the registered one that the checkpoint names."""
    if not backbone:
        return get_stored_backbone_class(checkpoint.backbone_name, path) if checkpoint.backbone_name else None
    backbone_class = get_backbone_class(backbone)
    require_same_backbone(get_backbone_name(backbone_class), checkpoint.backbone_name, path)
    return backbone_class


def _locate_teacher(run_directory: Path, checkpoint: Checkpoint, model: str | Path | None, exact: bool) -> Path:
    """Return the directory with the weights that `checkpoint` was trained on: `model`, or where the run left them.

    Without `exact` and `model`, the stored location may have another UNet, since `checkpoint` replaces all of it.
    """
    base = checkpoint.base
    remedy = "pass the teacher that it was trained on as --model PATH"
    if model:
        directory = locate_model(model).directory
    elif base.startswith("./") or Path(base).is_absolute():
        directory = run_directory / base
        if directory.is_dir():
            directory = locate_model(directory).directory
    else:
        directory = locate_model(base).directory
    if match := find_model_version(directory, checkpoint.base_fingerprint):
        return match
    if not directory.is_dir():
        raise Acc3DError(f"the teacher of {run_directory} is missing from {base}: {remedy}")
    if exact or model:
        problem = f"the {checkpoint.stage} stage of {run_directory} was trained on another model"
        raise Acc3DError(f"{problem}: {model or base} has other weights; {remedy}")
    logger.warning("The UNet of %s has changed since the run. The export takes its other components", base)
    return directory


def _read_report(run_directory: Path, checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the run's report if it describes `checkpoint`, and otherwise an empty one."""
    report = read_json(run_directory / REPORT_FILE) if (run_directory / REPORT_FILE).exists() else {}
    return report if report.get("steps") == checkpoint.after | {checkpoint.stage: checkpoint.step} else {}


def _choose_sampler(teacher: Acc3DPipeline, checkpoint: Checkpoint, report: Mapping[str, Any]) -> Sampler:
    """Return a teacher's own sampler, or the one that the run chose for a student, or else its objective's."""
    if checkpoint.is_teacher:
        return teacher.choose_sampler()
    if report:
        return Sampler(**report["sampler"])
    if checkpoint.sampler:
        return checkpoint.sampler
    second_timestep = checkpoint.config["edge"]["t_star"] // 2  # earlier releases stored no sampler
    temperature = checkpoint.config.get("student_temperature", 1.0)
    return create_student_sampler(teacher.denoiser.schedule.last_timestep, second_timestep, temperature)


def _get_base_model_name(checkpoint: Checkpoint) -> str | None:
    """Return the Hub id or the name of the model that the run began with. Of a path, that is the last component."""
    model = checkpoint.config["model"]
    if published_model := find_published_model(model):
        return published_model.repository
    return None if model == NEW_MODEL else shorten_absolute_path(model)


def _get_teacher_name(checkpoint: Checkpoint) -> str:
    """Return the name or Hub id of the model that `checkpoint` was trained on, or the last component of its path."""
    is_copy = checkpoint.base == f"./{BASE_DIRECTORY}" and checkpoint.config["model"] != NEW_MODEL
    name = checkpoint.config["model"] if is_copy else checkpoint.base
    return shorten_absolute_path(name.removeprefix("./"))


def _create_adapter(
    path: Path, weights: Mapping[str, Tensor], checkpoint: Checkpoint, teacher: Acc3DPipeline, sampler: Sampler
) -> Adapter:
    return Adapter(
        name=str(path),
        tensors={key.replace(".default.", "."): value for key, value in weights.items()},
        rank=checkpoint.config["lora"]["rank"],
        alpha=checkpoint.config["lora"]["alpha"],
        targets=teacher.backbone.lora_targets,
        sampler=sampler,
        base=_get_teacher_name(checkpoint),
        base_fingerprint=checkpoint.base_fingerprint,
        training_crop_size=checkpoint.crop_size,
        backbone_name=teacher.config.backbone_name,
    )


def _load_full_weights(unet: Any, weights: Mapping[str, Tensor], teacher_directory: Path) -> None:
    try:
        unet.load_state_dict(weights)
    except RuntimeError as error:
        raise Acc3DError(
            f"{teacher_directory} has another architecture than the checkpoint: pass its teacher as --model PATH"
        ) from error


def _require_roundable(weights: Mapping[str, Tensor], packed: bool) -> None:
    """Raise if float16, which also holds the scales of packed weights, cannot represent a tensor."""
    flag = "--packed" if packed else "--half"
    for name, weight in weights.items():
        if packed and not weight.is_floating_point():
            raise Acc3DError(f"the UNet's tensor {name} has dtype={weight.dtype}, which cannot be packed: drop {flag}")
        if weight.is_floating_point() and weight.half().isinf().any():
            raise Acc3DError(f"the UNet's tensor {name} exceeds the range of float16: drop {flag}")


def _save_pipeline(pipeline: Acc3DPipeline, directory: Path, half: bool, packed: bool) -> None:
    with suppress_library_logging():
        (pipeline.to(dtype=torch.float16) if half else pipeline).save_pretrained(directory)
    if packed:
        for file in [*directory.rglob("*.py"), *directory.glob("unet/*.safetensors*")]:
            file.unlink()
        save_packed_weights(pipeline.unet.state_dict(), directory / "unet")
