"""`acc3d act train`: ACT's objective on a new consistency model, with no teacher."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import CMStochasticIterativeScheduler
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from acc3d.act.adversary import ImageAdversary
from acc3d.act.config import ImageTrainingConfig
from acc3d.act.networks import build_discriminator
from acc3d.backbones.consistency import ConsistencyBackbone
from acc3d.data.image_dataset import ImageDataset
from acc3d.data.image_discovery import find_dataset_files, infer_unrecorded_class_names, list_class_directories
from acc3d.diffusion.denoiser import Denoiser, Latents
from acc3d.diffusion.losses import compute_pseudo_huber_distance
from acc3d.diffusion.schedule import reshape_per_object
from acc3d.errors import Acc3DError
from acc3d.image_generation import ImageGenerator
from acc3d.metrics.networks import Lpips
from acc3d.models.checkpoint_loading import wrap_load_errors
from acc3d.models.consistency_unet import build_unet
from acc3d.models.latents import to_normalized_tensor
from acc3d.objectives.act import ActObjective, DistanceFunction
from acc3d.objectives.context import Batch, Examples, ObjectiveContext
from acc3d.pipeline import Acc3DPipeline
from acc3d.seeds import to_torch_seed
from acc3d.training import checkpoints
from acc3d.training.config import flatten_settings
from acc3d.training.data_fingerprint import compute_image_fingerprint
from acc3d.training.export import export
from acc3d.training.networks import zero_init_layers
from acc3d.training.settings import load_settings, resolve_run_directory
from acc3d.training.trainer import open_trainer
from acc3d.training.workspace import find_saved_config
from acc3d.views import create_contact_sheet

logger = logging.getLogger(__name__)

PREVIEW_GRID_SIZE = 8


@dataclass(frozen=True)
class LabeledImageExamples:
    dataset: ImageDataset
    settings: ImageTrainingConfig
    device: torch.device

    def __len__(self) -> int:
        return len(self.dataset)

    def get_cache_key(self, index: int) -> object:
        return self.dataset.read_images([index]).tobytes()

    def get_batch(self, indices: Sequence[int], generators: Sequence[torch.Generator]) -> Batch:
        images = to_normalized_tensor(self.dataset.read_images(indices))
        is_flipped = torch.cat([torch.rand(1, generator=each) for each in generators]) < 0.5 * self.settings.flip
        images = images.flip(-1).where(reshape_per_object(is_flipped, images), images)
        condition = {}
        if self.settings.generator.classes and self.dataset.labels is not None:
            condition["class_labels"] = torch.tensor(self.dataset.labels[list(indices)], device=self.device)
        return Batch(images.to(self.device)[:, None], condition, torch.full((len(images), 2), torch.nan))


def train(
    config: ImageTrainingConfig | str | Path | None = None,
    overrides: Sequence[str] = (),
    *,
    data: str | Path | None = None,
    out: str | Path | None = None,
    max_steps: int | None = None,
    device: str | None = None,
) -> Path:
    """Run or resume training on `data`, and return the exported pipeline's directory. See also `acc3d.train`."""
    run_directory = resolve_run_directory(out, config, "act")
    stored_config = _read_checkpoint_config(run_directory)
    # A run's config file may predate these settings, so they default to the values that it was trained with.
    early_keys = flatten_settings(checkpoints.EARLY_ACT_SETTINGS)
    default_values = {key: value for key, value in flatten_settings(stored_config).items() if key in early_keys}
    config_source = config or find_saved_config(run_directory, is_image_model=True)
    settings = load_settings(ImageTrainingConfig, config_source, overrides, default_values)
    if data is not None and any(override.startswith("data=") for override in overrides):
        raise Acc3DError("--data and data= both name the training images: give one of them")
    if not (source := settings.data if data is None else data):
        raise Acc3DError("no training images are specified: pass --data DIR")
    data_path = Path(source).expanduser().resolve()
    dataset = _load_dataset(data_path, settings, run_directory, stored_config)
    settings = replace(settings, data=str(data_path))
    if settings.generator.classes and dataset.class_names:
        settings = replace(settings, class_names=dataset.class_names)
    with open_trainer(settings, run_directory, max_steps, device) as trainer:
        trainer.register_data(
            "data",
            compute_image_fingerprint(dataset),
            lambda path: compute_image_fingerprint(_load_dataset(path, settings, run_directory, stored_config)),
        )
        torch.manual_seed(to_torch_seed(settings.seed))
        network = build_unet(settings.generator).to(trainer.device)
        zero_init_layers(network, "conv_out.weight", "conv2.", "to_out.")  # the output layer and every residual branch
        if settings.gradient_checkpointing:
            network.enable_gradient_checkpointing()
        discriminator = None
        if settings.act.w:
            discriminator = build_discriminator(settings.generator, settings.discriminator).to(trainer.device)
        backbone = ConsistencyBackbone(network, CMStochasticIterativeScheduler())
        examples = LabeledImageExamples(dataset, settings, trainer.device)
        objective = create_objective(backbone.create_denoiser(), discriminator, examples, settings)
        trainer.run_stage(objective, lambda: _render_preview(replace(backbone, unet=objective.ema_network)))
        if trainer.accelerator.is_main_process:
            logger.info("Wrote %s", export(run_directory, run_directory / "pipeline"))
    return run_directory / "pipeline"


def _read_checkpoint_config(run_directory: Path) -> dict[str, Any]:
    """Return the settings in the run's latest valid checkpoint. They are empty for a new run."""
    paths = checkpoints.list_checkpoints(run_directory, ActObjective.name)
    return checkpoints.Checkpoint.read(checkpoints.find_latest_valid_checkpoint(paths)).config if paths else {}


def _load_dataset(
    source: Path, settings: ImageTrainingConfig, run_directory: Path, stored_config: dict[str, Any]
) -> ImageDataset:
    """Load `source` without `run_directory`. Classes keep their labels from the checkpoint's `stored_config`."""
    class_count, known_names, exclude = settings.generator.classes, settings.class_names, [run_directory]
    if not class_count:
        if known_names:
            raise Acc3DError("class_names is set, but the model has no classes: set generator.classes")
        return ImageDataset(source, settings.generator.size, exclude)
    if stored_config and source.is_dir():
        directory_names = list_class_directories(source, find_dataset_files(source, exclude))
        unrecorded_names = known_names or infer_unrecorded_class_names(source, directory_names)
        stored_names = stored_config.get("class_names", unrecorded_names)
        if known_names[: len(stored_names)] != stored_names[: len(known_names)]:
            raise Acc3DError(f"{run_directory} was trained with class_names={stored_names}, not {known_names}")
        known_names = max(stored_names, known_names, key=len)
        # A run from before symbolic links were followed may have no label left for a linked class.
        for name in list(dict.fromkeys([*known_names, *directory_names]))[class_count:]:
            if (source / name).is_symlink():
                logger.warning("Skipping %s: generator.classes=%d has no label for it", source / name, class_count)
                exclude.append(source / name)
    dataset = ImageDataset(source, settings.generator.size, exclude)
    dataset.assign_labels(known_names)
    dataset.require_classes(class_count)
    return dataset


def create_objective(
    generator: Denoiser, discriminator: nn.Module | None, examples: Examples, settings: ImageTrainingConfig
) -> ActObjective:
    context = ObjectiveContext(student=generator, teacher=generator, examples=examples)
    adversary = None if discriminator is None else ImageAdversary(discriminator, generator, settings)
    compute_distance: DistanceFunction = compute_pseudo_huber_distance
    if settings.act.distance == "lpips":
        compute_distance = _create_lpips_distance(settings.act.lpips_size, next(generator.network.parameters()).device)
    return ActObjective(context, settings.act, adversary, compute_distance, settings.act.gap_power)


def _create_lpips_distance(image_size: int, device: torch.device) -> DistanceFunction:
    with wrap_load_errors("the LPIPS network"):
        lpips = Lpips(device)

    def resize_images(x: Latents) -> Tensor:
        return functional.interpolate(x[:, 0] / 2 + 0.5, image_size, mode="bilinear")

    return lambda estimate, target: lpips.compute_distances(resize_images(estimate), resize_images(target.clamp(-1, 1)))


def _render_preview(backbone: ConsistencyBackbone) -> Image.Image:
    generator = ImageGenerator(Acc3DPipeline.from_backbone(backbone), backbone.default_sampler)
    images = np.concatenate(list(generator.generate_batches(PREVIEW_GRID_SIZE**2)))
    image_grid = images.reshape(PREVIEW_GRID_SIZE, PREVIEW_GRID_SIZE, *images.shape[1:])
    return create_contact_sheet(image_grid, min_tile_size=64)
