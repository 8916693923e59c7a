"""`acc3d diversity`: the variance of a model's views across seeds, as a table and a grid. It needs no ground truth."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from acc3d.backbones.registry import BackboneChoice
from acc3d.background_removal.api import cut_out
from acc3d.errors import Acc3DError
from acc3d.figures import require_result_directory, to_printable, write_result_files
from acc3d.images import composite_on_white
from acc3d.inference import list_readable_images, load_pipeline
from acc3d.metrics.image_metrics import Images, compute_sample_variance
from acc3d.outcome import compute_interval
from acc3d.pipeline import Acc3DPipeline
from acc3d.redaction import shorten_absolute_path
from acc3d.seeds import to_torch_seed
from acc3d.tables import format_interval

if TYPE_CHECKING:
    from matplotlib.figure import Figure

logger = logging.getLogger(__name__)

MAX_SEED_COUNT = 256
GRID_ROW_COUNT, GRID_SEED_COUNT, TILE_SIZE = 12, 8, 128  # the figure shows the first objects and seeds
TILE_INCHES = 0.75

type Model = str | Path | Acc3DPipeline


@dataclass(frozen=True)
class ObjectDiversity:
    variance: float  # of 8-bit pixel values, over all of the object's images
    input_tile: Images
    tiles: Images  # (seed, modality, S, S, 3): the color view and any normal map of the side opposite the input


def measure_diversity(
    images: str | Path | Sequence[str | Path],
    out: str | Path = "diversity",
    *,
    models: Model | Sequence[Model] | None = None,
    adapter: str | Path | None = None,
    backbone: BackboneChoice = None,
    steps: int | None = None,
    seeds: int = 8,
    seed: int = 0,
    device: str | None = None,
) -> dict[str, dict[str, float]]:
    """Sample each image with `seeds` consecutive seeds, and write the table and the figure to `out`.

    Return the variance across seeds, in squared 8-bit levels, by model and then by image.
    """
    output_directory, errors = Path(out), list[str]()
    if not 2 <= seeds <= MAX_SEED_COUNT:
        raise Acc3DError(f"--seeds must be from 2 to {MAX_SEED_COUNT}, not {seeds}")
    paths = list(dict.fromkeys(list_readable_images([images] if isinstance(images, str | Path) else images, errors)))
    if errors or not paths:
        raise Acc3DError("\n".join(errors) or "no input images were given")
    model_list: list[Model | None] = [models] if isinstance(models, str | Path | Acc3DPipeline) else [*(models or [])]
    if adapter and len(model_list) > 1:
        raise Acc3DError("--adapter applies to one --model: to compare several, give each run's directory as --model")
    require_result_directory(output_directory)

    cutouts: dict[Path, Image.Image] = {}
    model_names, results = [], []
    for model in model_list or [None]:
        pipeline = load_pipeline(model, adapter, device, fast_decode=False, backbone=backbone)
        step_count = pipeline.choose_sampler(steps).steps
        model_name = shorten_absolute_path(pipeline.name_or_path or "model")
        model_names.append(f"{model_name}, {step_count} step{'s' * (step_count > 1)}")
        cutouts = cutouts or {path: cut_out(path, device=str(pipeline.device)).picture for path in paths}
        progress_bar = tqdm(cutouts.values(), desc="sample", disable=None)
        seed_range = range(seed, seed + seeds)
        results.append([_measure_object(pipeline, cutout, step_count, seed_range) for cutout in progress_bar])
        del pipeline  # before the next one loads
    object_names = _make_unique([path.stem for path in paths])
    objects_by_model = dict(zip(_make_unique(model_names), results, strict=True))
    variances = {
        model_name: {name: each.variance for name, each in zip(object_names, objects, strict=True)}
        for model_name, objects in objects_by_model.items()
    }
    records: list[list[Any]] = [[name, *(column[name] for column in variances.values())] for name in object_names]
    header = ["object", *variances]
    table = [header, *([name, *(f"{value:.2f}" for value in values)] for name, *values in records)]
    table.append(["mean", *(format_interval(*compute_interval([*each.values()]), 2) for each in variances.values())])
    caption = (
        f"Variance across {seeds} seeds of pixel values from 0 to 255, averaged over all pixels of all of an object's "
        "images. Each ± is a 95% interval over objects."
    )
    draw_figure = partial(_draw_grid, objects_by_model, object_names, seed)
    markdown = write_result_files(output_directory, table, caption, [header, *records], draw_figure)
    logger.info("%s\nWrote the table and the figure to %s", markdown, output_directory)
    return variances


def _make_unique(names: Sequence[str]) -> list[str]:
    """Return printable `names`. Those that occur twice get their position as a suffix."""
    suffixes = (f" ({index + 1})" * (names.count(name) > 1) for index, name in enumerate(names))
    return [to_printable(name) + suffix for name, suffix in zip(names, suffixes, strict=True)]


def _measure_object(pipeline: Acc3DPipeline, cutout: Image.Image, step_count: int, seeds: range) -> ObjectDiversity:
    """Each seed gives the views that `acc3d infer --seed` does."""
    samples = []
    for seed in seeds:
        output: Any = pipeline(cutout, step_count, torch.Generator().manual_seed(to_torch_seed(seed)))
        samples.append(np.stack(output.images))
    rig = pipeline.backbone.rig
    assert rig is not None  # `load_pipeline` rejects unconditional models
    view_count = len(rig.cameras)
    view_index = min(range(view_count), key=lambda index: abs(rig.cameras[index].azimuth % 360 - 180))
    tiles = [[*map(_resize_tile, sample[view_index::view_count][::-1])] for sample in samples[:GRID_SEED_COUNT]]
    input_tile = _resize_tile(composite_on_white(np.asarray(output.inputs[0])))
    return ObjectDiversity(255**2 * compute_sample_variance(samples), input_tile, np.array(tiles))


def _resize_tile(image: Images) -> Images:
    return np.asarray(Image.fromarray(image).resize((TILE_SIZE, TILE_SIZE)))


def _draw_grid(
    objects_by_model: dict[str, list[ObjectDiversity]], object_names: Sequence[str], first_seed: int, figure: "Figure"
) -> None:
    rows = [
        (f"{name}\n{model_name}\nvariance {objects[index].variance:.0f}", objects[index])
        for index, name in enumerate(object_names)
        for model_name, objects in objects_by_model.items()
    ][:GRID_ROW_COUNT]
    seed_count = len(rows[0][1].tiles)
    height_ratios = [row.tiles.shape[1] for _, row in rows]
    figure.set_size_inches(TILE_INCHES * (seed_count + 1) + 2, TILE_INCHES * sum(height_ratios) + 0.3)
    panels = figure.subplots(len(rows), squeeze=False, height_ratios=height_ratios)[:, 0]
    for panel, (label, row) in zip(panels, rows, strict=True):
        seed_columns = [np.concatenate(tiles) for tiles in row.tiles]
        margin = (len(seed_columns[0]) - TILE_SIZE) // 2
        input_column = np.pad(row.input_tile, ((margin, margin), (0, 0), (0, 0)), constant_values=255)
        panel.imshow(np.hstack([input_column, *seed_columns]))
        panel.set_yticks([len(input_column) / 2], [label], fontsize=8)
        panel.set_xticks([])
        panel.set_frame_on(False)
        panel.tick_params(length=0, labeltop=True, labelbottom=False)
    headings = ["input", *(f"seed {first_seed + index}" for index in range(seed_count))]
    panels[0].set_xticks(TILE_SIZE * (np.arange(len(headings)) + 0.5), headings)
