"""The settings of a training run. The defaults are the whole method of the Acc3D paper.

`Backbone.training_defaults` replaces those that depend on the teacher, in `acc3d.training.defaults`.
Each stage's settings are declared beside its objective, in `acc3d/objectives/`.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, make_dataclass
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, cast

from acc3d.diffusion.samplers import MAX_STEPS
from acc3d.errors import Acc3DError
from acc3d.objectives.base import Objective
from acc3d.objectives.config import IF_STUDENT, StageConfig
from acc3d.objectives.registry import import_objective, list_objectives
from acc3d.settings.schema import FRACTION, POSITIVE, RESUMABLE, Range, Requires, find_range_errors
from acc3d.settings.values import FALSE_STRINGS, TRUE_STRINGS

NEW_MODEL = "new"
DEFAULT_MODEL = "mini-teacher"
DEFAULT_WANDB_PROJECT = "acc3d"

IF_NEW_MODEL = Requires(lambda config: config.model == NEW_MODEL, "model=new")
IF_STORED_MODEL = Requires(lambda config: config.model != NEW_MODEL, "model names an existing model")
IF_GENERATED_DATA = Requires(lambda config: config.data.root is None, "data.root is null")
IF_LORA = Requires(lambda config: config.lora.rank, "lora.rank is above 0")


@dataclass(kw_only=True)
class NetworkConfig:
    """The model that `model: new` builds."""

    size: Annotated[int, POSITIVE] = 64  # side length of a view, in pixels
    patch_size: Annotated[int, POSITIVE] = 4
    latent_channels: Annotated[int, POSITIVE] = 16
    widths: list[int] = field(default_factory=lambda: [48, 64, 96])  # every level but the first has attention
    layers: Annotated[int, POSITIVE] = 1  # per level
    head_width: Annotated[int, POSITIVE] = 32
    groups: Annotated[int, POSITIVE] = 8  # number of GroupNorm groups
    floor: float = 0.18  # the codec fades patches whose latent norm is below this to white
    temperature: Annotated[float, POSITIVE, FRACTION] = 0.5  # scale of the teacher's sampling noise
    # shift of that noise toward the teacher's first estimate, which prevents thin objects
    lean: Annotated[float, FRACTION] = 0.2


@dataclass(kw_only=True)
class DataConfig:
    # a data directory (see docs/data.md), which is recognized by its content if it moves; if null, shapes are generated
    root: Annotated[str | None, RESUMABLE] = None
    shapes: Annotated[int, POSITIVE, IF_GENERATED_DATA] = 320  # number of generated shapes
    # a separate validation directory; if null, objects are held out of `root`
    validation: Annotated[str | None, RESUMABLE] = None
    check: Annotated[bool, RESUMABLE] = True  # validate a sample of the data before training
    # encode all the data at the start, and keep it on the device: for small models on a GPU
    in_memory: Annotated[bool, RESUMABLE] = False
    # number of validation view sets or images, for sampler selection and for the report
    held_out: Annotated[int, RESUMABLE] = 64
    # how many of them select the samplers and the best checkpoint; if null, half
    selection: Annotated[int | None, POSITIVE, RESUMABLE] = None
    # upper limit on the fraction of the objects or images in `root` that are held out
    max_held_out_fraction: Annotated[float, Range(maximum=0.5)] = 0.2


@dataclass(kw_only=True)
class ReportConfig:
    """The measurements on held-out data."""

    # pretrained feature spaces for KID and recall, which are downloaded. They then decide the outcome
    features: list[Literal["resnet50", "dinov2"]] = field(default_factory=list)
    # the distance that selects samplers and the best checkpoint: the patch distance, or KID in a feature space
    select_by: Literal["patch_distance", "resnet50", "dinov2"] = "patch_distance"
    seeds: Annotated[int, Range(2, 64)] = 2  # samples of each input, for the variance
    # the step counts at which the teacher is scored; if null, 2, 6 and its own
    teacher_steps: Annotated[list[int] | None, Range(1, MAX_STEPS), IF_STUDENT] = None
    # the candidates for the student's second timestep; if null, fixed fractions of its first timestep
    second_timesteps: Annotated[list[int] | None, IF_STUDENT] = None


@dataclass(kw_only=True)
class LoraConfig:
    rank: int = 0  # of the student's adapter; 0 trains all its weights
    alpha: Annotated[float, POSITIVE, IF_LORA] = 8.0


@dataclass(kw_only=True)
class RunConfig:
    """The settings common to all kinds of training run."""

    presets: ClassVar[tuple[str, ...]]  # glob patterns in configs/
    seed: Annotated[int, Range(minimum=float("-inf"))] = 0
    # "auto" is bf16 where the device has instructions for it and the model is not small, and otherwise fp32
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16"], RESUMABLE] = "auto"
    gradient_checkpointing: Annotated[bool, RESUMABLE] = False
    checkpoint_every: Annotated[int, POSITIVE, RESUMABLE] = 100  # interval in updates
    validate_every: Annotated[int, POSITIVE, RESUMABLE] = 100
    # a Weights & Biases project to send the logs and the contact sheets to; true selects "acc3d", and false none
    wandb: Annotated[str | None, RESUMABLE] = None

    def __post_init__(self) -> None:
        wandb_value = str(self.wandb).strip().lower()
        if wandb_value in (*FALSE_STRINGS, "none", "null", "~", "disabled"):
            self.wandb = None
        elif wandb_value in TRUE_STRINGS:
            self.wandb = DEFAULT_WANDB_PROJECT

    @property
    def stage_settings(self) -> dict[str, StageConfig]:
        """Every section that configures a stage, by name, whether or not the stage runs."""
        return {name: value for name, value in vars(self).items() if isinstance(value, StageConfig)}

    @property
    def stage_names(self) -> list[str]:
        """The stages that run, in order."""
        return list(self.stage_settings)

    def find_errors(self) -> Iterator[str]:
        yield from find_range_errors(self)
        for settings in self.stage_settings.values():
            yield from settings.find_errors()


@dataclass(kw_only=True)
class _CommonTrainConfig(RunConfig):
    """The settings of `acc3d train` that belong to no objective."""

    presets: ClassVar[tuple[str, ...]] = ("*.yaml", "ablations/*.yaml")
    objective_classes: ClassVar[Mapping[str, type[Objective]]] = {}  # by the entry of `stages` that selects it
    model: str = DEFAULT_MODEL  # anything that `--model` takes, or "new"
    # a registered name or module:Class; if null, it is detected from the model
    backbone: Annotated[str | None, RESUMABLE, IF_STORED_MODEL] = None
    # each is an objective's name or module:Class
    stages: Annotated[list[str], RESUMABLE] = field(default_factory=lambda: ["warmup", "edge"])
    # at which the student starts from pure noise; if null, the backbone's
    first_timestep: Annotated[int | None, POSITIVE, IF_STUDENT] = None
    # scale of the student's sampling noise
    student_temperature: Annotated[float, POSITIVE, FRACTION, RESUMABLE, IF_STUDENT] = 1.0
    network: Annotated[NetworkConfig, IF_NEW_MODEL] = field(default_factory=NetworkConfig)
    data: DataConfig = field(default_factory=DataConfig)
    lora: Annotated[LoraConfig, IF_STUDENT] = field(default_factory=LoraConfig)
    report: Annotated[ReportConfig, RESUMABLE] = field(default_factory=ReportConfig)
    # another run, whose finished stages are copied while their settings, teacher and data equal this run's
    reuse_run: Annotated[str | None, RESUMABLE] = None
    # holds the teacher's samples for all runs; if null, acc3d/teachers in the Hugging Face assets cache
    cache_directory: Annotated[str | None, RESUMABLE] = None

    @property
    def objectives(self) -> list[type[Objective]]:
        """The objective of each valid entry of `stages`."""
        return [self.objective_classes[entry] for entry in self.stages if entry in self.objective_classes]

    @property
    def stage_names(self) -> list[str]:
        return [objective.name for objective in self.objectives]

    @property
    def trains_student(self) -> bool:
        return not all(objective.trains_teacher for objective in self.objectives)

    def _find_stage_errors(self) -> Iterator[str]:
        objectives = self.objectives
        positions = [objective.stage_order for objective in objectives if objective.stage_order is not None]
        if not self.stages or len(set(objectives)) < len(self.stages) or positions != sorted(positions):
            yield (
                f"stages must be a subset of {list(list_objectives())}, in that order, "
                f"with any objective of your own as module:Class, not {self.stages}"
            )
        elif teacher_stages := [objective.name for objective in objectives[1:] if objective.trains_teacher]:
            yield f"{teacher_stages[0]} trains the teacher, so it must be the first of stages"
        elif self.model == NEW_MODEL and not objectives[0].trains_teacher:
            yield "a new model has nothing to distill yet: add teacher to stages"
        for objective in objectives:
            if objective.prediction_type and self.lora.rank:
                yield f"{objective.name} changes the prediction type, which an adapter cannot store: set lora.rank=0"

    def find_errors(self) -> Iterator[str]:
        yield from super().find_errors()
        yield from self._find_stage_errors()
        if self.data.selection and self.data.selection >= self.data.held_out > 0:
            yield f"data.selection must be below data.held_out={self.data.held_out}, not {self.data.selection}"
        if self.report.second_timesteps == []:
            yield "report.second_timesteps needs at least one timestep, or null"
        network = self.network
        if len(network.widths) < 2 or any(width < 1 or width % network.groups for width in network.widths):
            yield f"network.widths must be two or more multiples of network.groups, not {network.widths}"
        elif any(width % network.head_width for width in network.widths[1:]):
            yield "network.widths after the first must be multiples of network.head_width"
        if network.size % (stride := network.patch_size * 2 ** (len(network.widths) - 1)):
            yield f"network.size must be a multiple of {stride}"
        if network.latent_channels > 3 * network.patch_size**2:
            yield f"network.latent_channels can be at most {3 * network.patch_size**2}, the values per patch"


def _create_section_field(objective: type[Objective]) -> tuple[str, Any, Any]:
    """Return the `make_dataclass` field that holds the settings of `objective`."""
    name, settings_class = objective.name, objective.settings_class
    shared_keys = tuple(f"{name}.{key}" for key in objective.shared_settings)
    requirement = Requires(lambda config: name in config.stage_names, f"stages includes {name}", shared_keys)
    return name, Annotated[settings_class, requirement], field(default_factory=settings_class)


def _add_objective_sections(schema: Any, objectives: Mapping[str, type[Objective]]) -> Any:
    """Return a subclass of `schema` that accepts the keys of `objectives` as stages, with a section for each."""
    new_objectives = [cls for cls in dict.fromkeys(objectives.values()) if cls not in schema.objective_classes.values()]
    reserved_names = {"extends", *dir(schema), *(each.name for each in fields(schema))}
    for objective in new_objectives:
        if objective.name in reserved_names:
            raise Acc3DError(f"the name {objective.name!r} of {objective.__name__} is in use: set another `name`")
        reserved_names.add(objective.name)
    section_fields = [_create_section_field(objective) for objective in new_objectives]
    namespace = {"objective_classes": {**schema.objective_classes, **objectives}}
    return make_dataclass(schema.__name__, section_fields, bases=(schema,), namespace=namespace, kw_only=True)


_RegisteredObjectivesConfig: Any = _add_objective_sections(_CommonTrainConfig, list_objectives())


class TrainConfig(_RegisteredObjectivesConfig, _CommonTrainConfig):
    """The settings of `acc3d train`: the common ones, and a section for each objective, such as `edge`."""


def extend_schema[Config: RunConfig](schema: type[Config], stage_references: Iterable[str]) -> type[Config]:
    """Return `schema` with a section for each `module:Class` in `stage_references`, which are imported."""
    known_entries = getattr(schema, "objective_classes", {})
    objectives = {entry: import_objective(entry) for entry in stage_references if entry not in known_entries}
    return _get_extended_schema(cast(Any, schema), tuple(objectives.items())) if objectives else schema


@cache
def _get_extended_schema(schema: Any, objectives: tuple[tuple[str, type[Objective]], ...]) -> Any:
    """The result is cached because dataclass instances are equal only if their classes are identical."""
    return _add_objective_sections(schema, dict(objectives))


def flatten_settings(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the nested `settings` by dotted key."""
    flat_settings: dict[str, Any] = {}
    for key, value in settings.items():
        flat_settings |= (
            flatten_settings(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return flat_settings
