"""The keywords of `benchmark`, as records. Each validates what it can without reading a file."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING

from acc3d.errors import Acc3DError

if TYPE_CHECKING:
    from acc3d.backbones.registry import BackboneChoice
    from acc3d.pipeline import Acc3DPipeline
    from acc3d.rigs.base import Rig

DATASETS = ("gso", "dtc", "folder")
TRACKS = ("level", "tilted", "syncdreamer")
SKIPPABLE_NETWORKS = ("lpips", "features")
MIN_IMAGE_SIZE, MAX_IMAGE_SIZE = 16, 1024  # side length of scored images, in pixels


@dataclass(frozen=True)
class DatasetOptions:
    layout: str
    root: Path
    names: Iterable[str] | str | Path | None
    up: str | None

    def __post_init__(self) -> None:
        _require_choice("dataset", self.layout, DATASETS)
        _require_choice("up", self.up or "y", ("y", "z"))


@dataclass(frozen=True)
class ModelOptions:
    """The fields have the names of their command-line options."""

    model: "str | Path | Acc3DPipeline | None" = None
    adapter: str | Path | None = None
    backbone: "BackboneChoice" = None
    steps: int | Sequence[int] | None = None
    timesteps: Sequence[float] | None = None
    crop_size: int | None = None
    guidance: float | None = None
    eta: float | None = None
    seed: int = 0
    seeds: int = 1

    def __post_init__(self) -> None:
        _require_positive("seeds", self.seeds)

    def require_defaults(self) -> None:
        """Raise `Acc3DError` if an option is set. Call it when no model runs."""
        for field in fields(self):
            value = getattr(self, field.name)
            if value is not None and (field.default is None or value != field.default):
                option = field.name.replace("_", "-")
                raise Acc3DError(f"--{option} applies to a model, and none runs with --predictions or --truth-only")


@dataclass(frozen=True)
class ToolOptions:
    """An external tool's predictions and cameras. With `truth_only`, only its inputs are rendered."""

    predictions: Path | None
    rig: "str | Path | Rig | None"
    aligned: bool
    truth_only: bool

    @property
    def replaces_model(self) -> bool:
        return self.predictions is not None or self.truth_only

    def __post_init__(self) -> None:
        if not self.replaces_model and (self.aligned or self.rig):
            option = "--aligned" if self.aligned else "--rig"
            raise Acc3DError(f"{option} describes predictions: a model defines its own rig")


@dataclass(frozen=True)
class ProtocolOptions:
    track: str
    image_size: int | None
    direction_count: int

    def __post_init__(self) -> None:
        _require_choice("track", self.track, TRACKS)
        _require_positive("directions", self.direction_count)
        if self.image_size is not None and not MIN_IMAGE_SIZE <= self.image_size <= MAX_IMAGE_SIZE:
            raise Acc3DError(f"size must be from {MIN_IMAGE_SIZE} to {MAX_IMAGE_SIZE} px, not {self.image_size}")


@dataclass(frozen=True)
class MetricOptions:
    mesh: bool
    skip: Collection[str]
    quality: bool
    sample_count: int | None = None  # for a model of single images, as is `inception`
    inception: str | Path | None = None

    def __post_init__(self) -> None:
        for network_name in self.skip:
            _require_choice("skip", network_name, SKIPPABLE_NETWORKS)

    @property
    def network_names(self) -> list[str]:
        return [name for name in SKIPPABLE_NETWORKS if name not in self.skip] + ["quality"] * self.quality


@dataclass(frozen=True)
class BenchmarkOptions:
    output_directory: Path
    dataset: DatasetOptions
    model: ModelOptions
    tool: ToolOptions
    protocol: ProtocolOptions
    metrics: MetricOptions
    label: str | None
    device: str | None
    reference: str | None = None  # the name of the row that paired differences are from

    def __post_init__(self) -> None:
        if self.tool.replaces_model:
            self.model.require_defaults()
        elif self.protocol.track == "syncdreamer" and not self.metrics.mesh:
            raise Acc3DError("the syncdreamer track scores a model by its mesh: remove --no-mesh")

    @property
    def roots(self) -> list[Path]:
        """The directories that failure reasons name files relative to."""
        return [path for path in (self.dataset.root, self.tool.predictions, self.output_directory) if path]


def _require_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise Acc3DError(f"{name} must be {' or '.join(choices)}, not {value!r}")


def _require_positive(name: str, count: int) -> None:
    if count < 1:
        raise Acc3DError(f"{name} must be at least 1, not {count}")
