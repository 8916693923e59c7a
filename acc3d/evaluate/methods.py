"""The evaluated methods, one per table row: a model at one step count, a directory of predictions, or a baseline."""

import hashlib
import time
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from acc3d.diffusion.samplers import Sampler
from acc3d.errors import Acc3DError
from acc3d.evaluate.protocol import FRONT_AND_BACK, Case
from acc3d.evaluate.store import Record, compute_fingerprint, read_record, write_directory, write_record
from acc3d.front_image import create_front_image
from acc3d.images import open_cutout
from acc3d.metrics.image_metrics import compute_iou
from acc3d.reconstruct.api import mesh_views
from acc3d.redaction import redact_paths
from acc3d.rigs.era3d import has_era3d_cameras
from acc3d.rng import create_seeded_generator
from acc3d.views import MESH_FILE, Views

if TYPE_CHECKING:
    from acc3d.pipeline import Acc3DPipeline

SAMPLE_FILE = "sample.json"
BLANK_BASELINE, COPY_BASELINE = "blank", "copy of the input"


@dataclass(frozen=True)
class PredictionRecord:
    """The location of a prediction, with the durations and failures of its stages."""

    directory: Path
    has_mesh: bool  # whether a mesh is expected
    seed_directories: list[Path] = field(default_factory=list)  # samples of the same input with additional seeds
    seconds: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)  # by stage
    scores: dict[str, float] = field(default_factory=dict)  # metrics that need no ground truth


@dataclass(frozen=True)
class BaselineMethod:
    name: str

    @property
    def settings(self) -> Record:
        return {"kind": "baseline"}


@dataclass(frozen=True)
class ExternalMethod:
    """The output directory of any external tool."""

    name: str
    root: Path
    has_mesh: bool

    @property
    def settings(self) -> Record:
        return {"kind": "predictions", "folder": str(self.root.resolve())}

    def get_prediction(self, case: Case, input_path: Path, directory: Path) -> PredictionRecord:
        prediction_directory = self.root / case.relative_path
        seed_directories = sorted(prediction_directory.glob("seed-*/")) if not case.direction else []
        return PredictionRecord(prediction_directory, self.has_mesh and not case.direction, seed_directories)


@dataclass(frozen=True)
class ModelMethod:
    """A pipeline with one sampler. Additional seeds and the mesh are expensive, so only direction 0 gets them."""

    name: str
    pipeline: "Acc3DPipeline"
    weights_hash: str
    backbone_name: str | None  # if the user chose it
    sampler: Sampler
    timesteps: list[float]  # of `sampler`
    crop_size: int
    seed: int
    seed_count: int
    has_mesh: bool

    @property
    def settings(self) -> Record:
        settings = {"kind": "model", "weights": self.weights_hash, "crop_size": self.crop_size, "seed": self.seed}
        if self.backbone_name:
            settings["backbone"] = self.backbone_name
        sampler = replace(self.sampler, timesteps=[list(row) for row in self.sampler.timesteps])
        return settings | {"sampler": asdict(sampler), "dtype": str(self.pipeline.unet.dtype)}

    def get_prediction(self, case: Case, input_path: Path, directory: Path) -> PredictionRecord:
        """Generate the views of the image at `input_path`, and their mesh, unless `directory` already contains them."""
        has_mesh = self.has_mesh and not case.direction
        key = compute_fingerprint(self.settings, hashlib.sha256(input_path.read_bytes()).hexdigest())
        seed_count = 1 if case.direction else self.seed_count
        # the variance includes an earlier run's seeds
        while read_record(directory / f"seed-{seed_count}" / SAMPLE_FILE, key):
            seed_count += 1
        seed_directories = [directory / f"seed-{seed_offset}" for seed_offset in range(1, seed_count)]
        samples = [
            self._sample_views(case, input_path, sample_directory, seed_offset, key)
            for seed_offset, sample_directory in enumerate([directory, *seed_directories])
        ]
        if failure := next((sample["fault"] for sample in samples if "fault" in sample), None):
            return PredictionRecord(directory, has_mesh, failures={"sample": failure})
        record = samples[0]
        if has_mesh and "mesh" not in record:
            record = write_record(
                directory / SAMPLE_FILE, record | {"mesh": self._reconstruct_mesh(input_path, directory)}
            )
        mesh_record = record.get("mesh", {"seconds": {}, "faults": {}})
        return PredictionRecord(
            directory,
            has_mesh,
            seed_directories,
            record["seconds"] | mesh_record["seconds"],
            mesh_record["faults"],
            record["scores"],
        )

    def _sample_views(self, case: Case, input_path: Path, directory: Path, seed_offset: int, key: str) -> Record:
        if record := read_record(directory / SAMPLE_FILE, key):
            return record
        generator, sampler = (
            create_seeded_generator(self.seed + seed_offset, ascii(case.scan.name), case.direction),
            self.sampler,
        )
        try:
            output: Any = self.pipeline(
                input_path,
                sampler.steps,
                generator,
                sampler.guidance,
                sampler.eta,
                self.crop_size,
                timesteps=self.timesteps,
            )
        except Acc3DError as error:
            return {"fault": str(error)}
        # without the front image, which `_reconstruct_mesh` adds
        backbone = self.pipeline.backbone
        assert backbone.rig is not None
        views = Views.from_pictures(np.asarray(output.images), rig=backbone.rig, background=backbone.background)
        with write_directory(directory, [directory / SAMPLE_FILE, directory / MESH_FILE]) as staging_directory:
            views.save(staging_directory)
        scores = {}
        if self.pipeline.aligned and has_era3d_cameras(views.rig) and output.inputs[0].size == (views.size, views.size):
            scores["input_iou"] = _compute_input_iou(views, np.asarray(output.inputs[0]))
        return write_record(directory / SAMPLE_FILE, {"key": key, "seconds": output.seconds, "scores": scores})

    def _reconstruct_mesh(self, input_path: Path, directory: Path) -> Record:
        views = Views.load(directory)
        if self.pipeline.aligned:
            views = replace(
                views, front=create_front_image(open_cutout(input_path), self.pipeline.size, self.crop_size)
            )
        start_time = time.perf_counter()
        with write_directory(directory) as staging_directory:
            try:
                mesh_views(views, staging_directory / MESH_FILE)
            except OSError:
                raise  # such as a full disk, which these views did not cause
            except MemoryError:  # a host failure, which must not be scored as a model failure
                raise
            except Exception as error:  # one object's degenerate views must not abort the whole run
                return {"seconds": {}, "faults": {"meshing": redact_paths(str(error)) or type(error).__name__}}
        return {"seconds": {"mesh": time.perf_counter() - start_time}, "faults": {}}


EvaluatedMethod = BaselineMethod | ExternalMethod | ModelMethod


def _compute_input_iou(views: Views, input_image: np.ndarray) -> float:
    """Return the IoU of an aligned model's front and back silhouettes with its input mask, without resampling."""
    input_mask = input_image[..., 3] > 127
    return float(
        compute_iou(views.colors[FRONT_AND_BACK, ..., 3] > 127, np.stack([input_mask, input_mask[:, ::-1]])).mean()
    )
