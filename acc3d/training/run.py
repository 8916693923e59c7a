"""A complete training run: data, the configured stages, validation and export."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from acc3d.backbones.registry import (
    get_backbone_class,
    get_backbone_name,
    get_stored_backbone_class,
    is_named_model,
)
from acc3d.bundle import LIBRARY_NAMES, build_class_source, build_pipeline_source
from acc3d.cameras import DOMAINS
from acc3d.data.example import Example
from acc3d.diffusion.denoiser import Denoiser
from acc3d.errors import Acc3DError
from acc3d.metrics.features import load_feature_extractor
from acc3d.models.checkpoint_loading import suppress_library_logging
from acc3d.models.latents import to_normalized_tensor
from acc3d.models.model_registry import BASE_DIRECTORY
from acc3d.models.versions import compute_fingerprint
from acc3d.objectives.base import Objective
from acc3d.objectives.cache import TensorCache
from acc3d.objectives.context import ObjectiveContext
from acc3d.objectives.teacher import require_prediction_type
from acc3d.outcome import REPORT_FILE
from acc3d.outputs import list_outputs, write_output
from acc3d.pipeline import Acc3DPipeline
from acc3d.plugins import is_reference
from acc3d.rigs.era3d import ALIGNED_RIG
from acc3d.rng import get_example_index
from acc3d.sampling import MultiViewPipeline
from acc3d.seeds import to_torch_seed
from acc3d.training import checkpoints
from acc3d.training.checkpoints import Checkpoint
from acc3d.training.config import NEW_MODEL, TrainConfig
from acc3d.training.defaults import resolve_config, select_defaults, serialize_defaults
from acc3d.training.examples import BackboneExamples, EncodedExamples, ImageExamples, InMemoryExamples
from acc3d.training.export import export
from acc3d.training.networks import create_pipeline, make_student, measure_longest_side
from acc3d.training.precision import enable_channels_last, select_precision
from acc3d.training.provenance import (
    copy_model,
    locate_base_model,
    measure_crop_size,
)
from acc3d.training.report import Report, ReportBuilder, create_unmeasured_report, format_report
from acc3d.training.settings import list_sweep_runs, resolve_run_directory
from acc3d.training.sharing import copy_finished_stage, open_teacher_cache
from acc3d.training.splits import prepare_image_splits, prepare_view_splits, render_shapes
from acc3d.training.trainer import BaseModelInfo, StageValidation, Trainer, open_trainer
from acc3d.training.validation import TeacherCache, Validator
from acc3d.training.workspace import find_saved_config, read_first_checkpoint, write_run_file

logger = logging.getLogger(__name__)

CODEC_PIXELS = 128 * 64 * 64  # object count times pixels per view, in the sample that a new model's codec is fitted to


class RegressionError(Acc3DError):
    """The trained model is worse than the untrained one, so the run did not export it."""


def train(
    config: TrainConfig | str | Path | None = None,
    overrides: Sequence[str] = (),
    *,
    out: str | Path | None = None,
    max_steps: int | None = None,
    device: str | None = None,
) -> Path:
    """Run or resume training, and return the exported pipeline's directory.

    `config` is a YAML file, a preset's name or a `TrainConfig`, modified by the `key=value` strings in `overrides`.
    If it is None, an existing run uses its saved settings.
    `out` defaults to `runs/<config's name>`. `max_steps` stops every stage early, and a later call resumes from there.
    If the outcome in report.json is "regressed", nothing is exported, and `RegressionError` is raised.
    """
    run_directory = resolve_run_directory(out, config, "default")
    if "" not in list_sweep_runs(config, overrides):
        raise Acc3DError("an override has several values: run a sweep with acc3d.train_sweep")
    settings, defaults = load_run_settings(config, overrides, run_directory)
    with open_trainer(settings, run_directory, max_steps, device) as trainer:
        trainer.metadata_files |= serialize_defaults(defaults)
        with trainer.accelerator.main_process_first():
            run = TrainingRun(settings, trainer)
        run.run_stages()
    return run_directory / "pipeline"


def load_run_settings(
    config: TrainConfig | str | Path | None, overrides: Sequence[str], run_directory: Path
) -> tuple[TrainConfig, dict[str, Any]]:
    """Return the settings of a new or an existing run, and their defaults by dotted key."""
    source = config or find_saved_config(run_directory)
    defaults = select_defaults(source, overrides, run_directory)
    return _resolve_config_paths(resolve_config(source, overrides, defaults)), defaults


def _resolve_config_paths(config: TrainConfig) -> TrainConfig:
    """Return `config` with absolute paths, so that a run resumes and exports from any working directory."""

    def resolve_path(path: str | None) -> str | None:
        return path and str(Path(path).expanduser().resolve())

    is_local_model = (
        config.model != NEW_MODEL and not is_named_model(config.model) and Path(config.model).expanduser().exists()
    )
    data = replace(config.data, root=resolve_path(config.data.root), validation=resolve_path(config.data.validation))
    return replace(
        config,
        model=str(resolve_path(config.model)) if is_local_model else config.model,
        data=data,
        reuse_run=resolve_path(config.reuse_run),
        cache_directory=resolve_path(config.cache_directory),
    )


def _require_exportable(pipeline: Acc3DPipeline) -> None:
    """Raise now, and not after training, if the code of the pipeline's backbone or components cannot be bundled."""
    build_pipeline_source(MultiViewPipeline, pipeline.backbone_class)
    for component in pipeline.components.values():
        if component is not None and type(component).__module__.partition(".")[0] not in LIBRARY_NAMES:
            build_class_source(type(component))


class TrainingRun:
    def __init__(self, config: TrainConfig, trainer: Trainer) -> None:
        self.config, self.trainer = config, trainer
        self.run_directory, self.accelerator = trainer.run_directory, trainer.accelerator
        self.base = config.model if is_named_model(config.model) else f"./{BASE_DIRECTORY}"
        self.cache = TensorCache(self.run_directory / "cache", trainer.device)
        first_checkpoint = read_first_checkpoint(self.run_directory)
        should_store_base = not first_checkpoint and self.base.startswith("./") and self.accelerator.is_main_process
        if config.model == NEW_MODEL and not first_checkpoint:
            render_shapes(trainer, config.data, ALIGNED_RIG, config.network.size)
            view_splits = prepare_view_splits(trainer, config.data, ALIGNED_RIG, DOMAINS, config.network.size)
            if should_store_base:
                self._create_model(view_splits[0])
            self._load_pipeline(self.run_directory / self.base)
            splits = self._encode_view_splits(view_splits)
        else:
            model = self._locate_stored_base(first_checkpoint) if first_checkpoint else config.model
            self._load_pipeline(model, first_checkpoint)
            splits = self._prepare_splits()
            if should_store_base:
                copy_model(config.model, self.run_directory / self.base)
        self.training_examples, self.selection_examples, self.report_examples = splits
        self.teacher_cache: TeacherCache | None = None  # once the teacher is frozen
        # A failed download must stop the run before it trains.
        feature_spaces = {*config.report.features, config.report.select_by} - {"patch_distance"}
        self.extractors = {space: load_feature_extractor(space, trainer.device) for space in feature_spaces}

    def _prepare_splits(self) -> Sequence[BackboneExamples]:
        """Return the examples for training, for sampler selection, and for the report."""
        trainer, data, backbone = self.trainer, self.config.data, self.pipeline.backbone
        if backbone.rig is None:
            image_splits = prepare_image_splits(trainer, data, backbone)
            return [ImageExamples(dataset, indices, self.pipeline, self.cache) for dataset, indices in image_splits]
        render_size, crop_size = max(backbone.image_size, backbone.input_size), self.pipeline.choose_crop_size()
        render_crop_size = round(crop_size * render_size / backbone.input_size) if crop_size > 0 else None
        render_shapes(trainer, data, backbone.rig, render_size, render_crop_size)
        view_splits = prepare_view_splits(trainer, data, backbone.rig, backbone.modalities, backbone.image_size)
        return self._encode_view_splits(view_splits)

    def _encode_view_splits(self, view_splits: Sequence[Sequence[Example]]) -> Sequence[BackboneExamples]:
        """Also record the framing of the training inputs, which exports use."""
        training_split, *validation_splits = view_splits
        pipeline, model_crop_size = self.pipeline, self.pipeline.choose_crop_size()
        self.trainer.crop_size = measure_crop_size(training_split, pipeline.backbone.input_size, model_crop_size)
        if self.trainer.crop_size != model_crop_size:
            logger.info("The export will frame images as the data does, with a crop size of %d", self.trainer.crop_size)
        examples_class = InMemoryExamples if self.config.data.in_memory else EncodedExamples
        validation_examples = (EncodedExamples(split, pipeline, self.cache) for split in validation_splits)
        return [examples_class(training_split, pipeline, self.cache), *validation_examples]

    def _locate_stored_base(self, checkpoint: Checkpoint) -> Path:
        """Return the weights that the run began with. If `model` has changed since, it must have those weights too."""
        model, stored_model = self.config.model, checkpoint.config["model"]
        if model == stored_model:
            self.base = checkpoint.base
        elif NEW_MODEL in (model, stored_model):
            raise Acc3DError(
                f"{self.run_directory} was trained with model={stored_model}, not {model}: choose another --out"
            )
        else:
            locate_base_model(self.run_directory, model, checkpoint)
            self.base = checkpoint.base if checkpoint.base.startswith("./") else model
        return locate_base_model(self.run_directory, self.base, checkpoint)

    def _load_pipeline(self, model: str | Path, checkpoint: Checkpoint | None = None) -> None:
        """Load the teacher, with the backbone of the run's first `checkpoint`, and check the settings against it."""
        config, stored_name = self.config, checkpoint.backbone_name if checkpoint else None
        backbone_class = get_backbone_class(config.backbone) if config.backbone else None
        if stored_name and not backbone_class:
            if is_reference(stored_name):
                raise Acc3DError(
                    f"{self.run_directory} needs the backbone {stored_name}, and acc3d imports no code that a run's "
                    f"files name. If you trust that class, pass backbone={stored_name}"
                )
            backbone_class = get_stored_backbone_class(stored_name, self.run_directory)
        pipeline = Acc3DPipeline.from_pretrained(model, backbone=backbone_class, device="cpu", precision="fp32")
        self.pipeline = pipeline.to(self.trainer.device)
        self.precision = select_precision(config.precision, pipeline.unet)
        enable_channels_last(pipeline.unet, self.precision)
        backbone_name = self.trainer.backbone_name = get_backbone_name(self.pipeline.backbone_class)
        if stored_name not in (None, backbone_name):
            raise Acc3DError(f"{self.run_directory} was trained with backbone={stored_name}, not {backbone_name}")
        if is_reference(backbone_name):
            _require_exportable(self.pipeline)
        schedule = self.pipeline.denoiser.schedule
        if (config.first_timestep or 0) > schedule.last_timestep:
            raise Acc3DError(f"first_timestep can be at most {schedule.last_timestep}, not {config.first_timestep}")
        first_timestep = config.first_timestep or self.pipeline.backbone.first_timestep or schedule.last_timestep
        if max(second_timesteps := config.report.second_timesteps or [0]) > first_timestep:
            raise Acc3DError(f"report.second_timesteps can be at most {first_timestep}, not {second_timesteps}")
        for objective in config.objectives:
            if message := next(objective.find_schedule_errors(config.stage_settings[objective.name], schedule), None):
                raise Acc3DError(message)
        if not self.pipeline.choose_sampler().is_teacher:
            raise Acc3DError(f"{config.model} is already a student: choose a teacher, such as mini-teacher or era3d")
        if config.gradient_checkpointing:
            self.pipeline.unet.enable_gradient_checkpointing()

    def _create_model(self, examples: Sequence[Example]) -> None:
        image_size = self.config.network.size
        indices = [get_example_index(i, len(examples), "codec") for i in range(max(8, CODEC_PIXELS // image_size**2))]
        torch.manual_seed(to_torch_seed(self.config.seed))
        views_by_index = {index: examples[index].read_views(image_size) for index in set(indices)}
        views = np.concatenate([views_by_index[index] for index in indices])
        inputs = np.stack([examples[index].read_input(image_size) for index in views_by_index])
        pipeline = create_pipeline(self.config.network, to_normalized_tensor(views), measure_longest_side(inputs))
        base_directory = self.run_directory / self.base
        with (
            write_output(base_directory, obsolete=list_outputs(base_directory)) as staging_directory,
            suppress_library_logging(),
        ):
            pipeline.save_pretrained(staging_directory)

    def run_stages(self) -> None:
        config, teacher = self.config, self.pipeline.denoiser
        objective_classes = config.objectives
        if objective_classes[0].trains_teacher:
            teacher_class = objective_classes.pop(0)
            teacher.network.requires_grad_(True)
            self._run_stage(teacher_class, teacher, teacher, self._describe_base_model())
            teacher.network.requires_grad_(False)
            if not objective_classes:
                if self.accelerator.is_main_process:
                    self._finish_run(self._create_teacher_report(teacher), teacher_class.name, ["pipeline"])
                return
            self._export_model("teacher", checkpoints.list_checkpoints(self.run_directory, teacher_class.name)[-1])
            self.base = "./teacher"

        require_prediction_type(teacher, self.training_examples)
        base_model, self.teacher_cache = self._describe_base_model(), self._open_teacher_cache(teacher)
        torch.manual_seed(to_torch_seed(config.seed))
        student_network = make_student(teacher.network, config.lora, self.pipeline.backbone.lora_targets)
        student = teacher.replace_network(student_network)
        for objective_class in objective_classes[:-1]:  # each objective, with its optimizer state, is freed in turn
            student = self._run_stage(objective_class, student, teacher, base_model).student
        objective = self._run_stage(objective_classes[-1], student, teacher, base_model)
        if self.accelerator.is_main_process:
            export_names = ["pipeline", "adapter"] if config.lora.rank else ["pipeline"]
            self._finish_run(self._create_student_report(objective), objective.name, export_names)

    def _describe_base_model(self) -> BaseModelInfo:
        return BaseModelInfo(self.base, compute_fingerprint(self.pipeline.unet.state_dict()), self.pipeline.unet)

    def _open_teacher_cache(self, teacher: Denoiser) -> TeacherCache:
        """A backbone of the user's own may change between runs, so by default its samples stay in the run."""
        directory, run_cache_directory = self.config.cache_directory, self.cache.directory / "teachers"
        if not directory and is_reference(self.pipeline.config.backbone_name):
            directory = str(run_cache_directory)
        return TeacherCache(teacher, open_teacher_cache(self.pipeline, self.precision, directory, run_cache_directory))

    def _create_validator(self, examples: BackboneExamples, noise_key: str, spaces: Sequence[str]) -> Validator:
        extractors = {str(space): extractor for space, extractor in self.extractors.items() if space in spaces}
        return Validator(examples, noise_key, self.precision, extractors, self.teacher_cache)

    def _create_selector(self) -> Validator:
        """Return the validator of the selection examples. If there are none, contact sheets show training examples."""
        examples = self.selection_examples if len(self.selection_examples) else self.training_examples
        return self._create_validator(examples, "validation", [self.config.report.select_by])

    def _run_stage(
        self, objective_class: type[Objective], student: Denoiser, teacher: Denoiser, base_model: BaseModelInfo
    ) -> Objective:
        config = self.config
        context = ObjectiveContext(
            student=student,
            teacher=teacher,
            examples=self.training_examples,
            teacher_sampler=self.pipeline.choose_sampler(),
            cache=self.cache,
            teacher_cache=self.teacher_cache.tensors if self.teacher_cache else None,
            first_timestep=config.first_timestep or self.pipeline.backbone.first_timestep,
            max_second_timestep=config.edge.t_star,
            temperature=config.student_temperature,
        )
        objective = objective_class(context, config.stage_settings[objective_class.name])
        self.trainer.prediction_type = objective.prediction_type or self.trainer.prediction_type
        if config.reuse_run and self.accelerator.is_main_process:
            copy_finished_stage(Path(config.reuse_run), self.trainer, objective, base_model)
        selector, validation = self._create_selector(), None
        model = objective.student.replace_network(objective.ema_network), objective.preview_sampler
        if len(self.selection_examples):
            metric = selector.selection_metric
            protocol = repr((metric, selector.data_digest, objective.preview_sampler, self.trainer.completed_steps))
            validation = StageValidation(partial(selector.compute_metrics, *model), metric, protocol)
        self.trainer.run_stage(objective, partial(selector.create_contact_sheet, *model), base_model, validation)
        return objective

    def _create_report_builder(self) -> ReportBuilder:
        validator = self._create_validator(self.report_examples, "report", self.config.report.features)
        return ReportBuilder(self._create_selector(), validator, self.config.report, self.trainer.completed_steps)

    def _create_student_report(self, objective: Objective) -> Report:
        if not len(self.report_examples):
            return create_unmeasured_report(objective.sampler, self.trainer.completed_steps)
        return self._create_report_builder().create_student_report(objective)

    def _create_teacher_report(self, teacher: Denoiser) -> Report:
        sampler = self.pipeline.choose_sampler()
        if not len(self.report_examples):
            return create_unmeasured_report(sampler, self.trainer.completed_steps)
        first_checkpoint = Checkpoint.read(checkpoints.list_checkpoints(self.run_directory)[0])
        base_directory = locate_base_model(self.run_directory, self.base, first_checkpoint)
        backbone_class = self.pipeline.backbone_class
        base = Acc3DPipeline.from_pretrained(base_directory, backbone=backbone_class, device="cpu", precision="fp32")
        untrained_teacher = teacher.replace_network(base.unet.to(self.trainer.device))
        return self._create_report_builder().create_teacher_report(teacher, untrained_teacher, sampler)

    def _finish_run(self, report: Report, last_stage: str, export_names: Sequence[str]) -> None:
        """Write `report`, from which exports take their sampler, and export the model unless it has regressed."""
        write_run_file(self.run_directory / REPORT_FILE, json.dumps(report, indent=1).encode())
        has_regressed = report["outcome"] == "regressed"
        for name in [] if has_regressed else export_names:
            self._export_model(name)
        logger.info("%s", format_report(report))
        if has_regressed:
            best_path = checkpoints.get_best_checkpoint_path(self.run_directory, last_stage)
            raise RegressionError(
                f"the outcome of {self.run_directory} is regressed, so no export was written or replaced. Its "
                f"checkpoints stay: train further, lower {last_stage}.learning_rate in a new run, or `acc3d export` "
                f"one such as {best_path.name}"
            )

    def _export_model(self, name: str, checkpoint: Path | None = None) -> None:
        if self.accelerator.is_main_process:
            source = checkpoint or self.run_directory
            backbone_class = self.pipeline.backbone_class
            model = None if self.base.startswith("./") else self.base  # it may have moved since the last checkpoint
            output_directory = export(
                source, self.run_directory / name, adapter=name == "adapter", model=model, backbone=backbone_class
            )
            logger.info("Wrote %s", output_directory)
