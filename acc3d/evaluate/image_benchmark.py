"""`acc3d eval folder` for a model with no input image: its reports collect one row for each model and sampler."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from acc3d.data.image_discovery import ARRAY_SUFFIXES
from acc3d.discovery import walk_directories
from acc3d.errors import Acc3DError
from acc3d.evaluate import store
from acc3d.evaluate.image_scores import ImageScorer
from acc3d.evaluate.method_loading import describe_model, load_pipeline
from acc3d.evaluate.options import BenchmarkOptions
from acc3d.evaluate.sharding import choose_process_device, get_rank
from acc3d.evaluate.store import Record
from acc3d.evaluate.weights import hash_weights
from acc3d.image_generation import ImageGenerator
from acc3d.images import IMAGE_SUFFIXES
from acc3d.outputs import require_replaceable, write_output_files
from acc3d.redaction import redact_record
from acc3d.render.formats import SUFFIXES as MESH_SUFFIXES

logger = logging.getLogger(__name__)

TABLE_HEADINGS = {"fid": "FID ↓", "is": "IS ↑", "precision": "precision ↑", "recall": "recall ↑"}


def is_image_benchmark(options: BenchmarkOptions) -> bool:
    """Return whether a model is scored on a `folder` that has images or array files, and no mesh."""
    root = options.dataset.root
    if options.dataset.layout != "folder" or options.model.model is None or not root.exists():
        return False
    name_lists = (file_names for _, _, file_names in walk_directories(root)) if root.is_dir() else [[root.name]]
    suffixes: set[str] = set()
    for file_names in name_lists:
        suffixes.update(Path(name).suffix.lower() for name in file_names)
        if suffixes.intersection(MESH_SUFFIXES):
            return False
    return bool(suffixes.intersection((*IMAGE_SUFFIXES, *ARRAY_SUFFIXES)))


def run_image_benchmark(options: BenchmarkOptions) -> Record:
    """Add the model's rows to the reports, and return the results. Under a launcher, only rank 0 does so."""
    output_directory, model_options = options.output_directory, options.model
    if get_rank():
        return {"failed": []}
    if output_directory.exists() and not output_directory.is_dir():
        raise Acc3DError(f"{output_directory} is a file; the output must be a directory")
    require_replaceable(output_directory / name for name in (store.RESULTS_FILE, store.TABLE_FILE))
    pipeline = load_pipeline(model_options, choose_process_device(options.device), torch.float32)
    if pipeline.backbone.rig is not None:
        raise Acc3DError(f"found no mesh in {options.dataset.root}, and a multi-view model is scored on meshes")
    _require_no_mesh_options(options)
    title, generators = describe_model(pipeline, options), {}
    for step_count in model_options.steps if isinstance(model_options.steps, Sequence) else [model_options.steps]:
        sampler = pipeline.choose_sampler(step_count, eta=model_options.eta, timesteps=model_options.timesteps)
        generators[f"{title}, {sampler.steps} step{'s' * (sampler.steps > 1)}"] = ImageGenerator(pipeline, sampler)
    scorer = ImageScorer(pipeline, options.dataset.root, options.metrics.sample_count, options.metrics.inception)
    results = _score_rows(generators, scorer, options)
    logger.info("%s\nThe results are in %s", _format_table(results), output_directory / store.RESULTS_FILE)
    return results


def _require_no_mesh_options(options: BenchmarkOptions) -> None:
    is_specified = {
        "list": options.dataset.names is not None,
        "up": options.dataset.up is not None,
        "seeds": options.model.seeds != 1,
        "crop-size": options.model.crop_size is not None,
        "guidance": options.model.guidance is not None,
        "track": options.protocol.track != "level",
        "directions": options.protocol.direction_count != 1,
        "size": options.protocol.image_size is not None,
        "skip features": "features" in options.metrics.skip,
        "reference": options.reference is not None,
        "quality": options.metrics.quality,
    }
    if names := [name for name, value in is_specified.items() if value]:
        raise Acc3DError(f"--{names[0]} applies to multi-view models, and this model generates single images")


def _score_rows(generators: dict[str, ImageGenerator], scorer: ImageScorer, options: BenchmarkOptions) -> Record:
    """Write the reports after each row. A row with the same weights, settings and seed is not computed again."""
    output_directory, seed = options.output_directory, options.model.seed
    protocol = scorer.protocol | {"real_pictures_hash": scorer.real_images_hash}
    row_keys = []
    for name, generator in generators.items():
        weights_hash = hash_weights(generator.pipeline.components.values())
        row_keys.append(key := store.compute_fingerprint(weights_hash, generator.settings, seed))
        stored_row = _read_rows(output_directory, protocol).get(key)
        scores = stored_row["mean"] if stored_row else scorer.compute_scores(generator, seed)
        row = {"name": name, "key": key, "weights": weights_hash, "settings": generator.settings, "seed": seed}
        row = redact_record(row | {"mean": scores}, options.roots)
        with store.create_lock(output_directory, ""):  # another command may have added a row meanwhile
            rows = _read_rows(output_directory, protocol)
            if any(other["name"] == row["name"] and other["key"] != key for other in rows.values()):
                row["name"] += f" ({key[:6]})"
            rows[key] = row
            main_row = rows[row_keys[0]]
            results = {"version": store.FORMAT_VERSION, "protocol": protocol, "row": main_row["name"]}
            results |= {"mean": main_row["mean"], "failed": [], "rows": list(rows.values())}
            reports = {store.RESULTS_FILE: store.encode_record(results)}
            reports[store.TABLE_FILE] = _format_table(results).encode(errors="backslashreplace")
            write_output_files({output_directory / file_name: content for file_name, content in reports.items()})
    return store.read_record(output_directory / store.RESULTS_FILE) or {}


def _read_rows(output_directory: Path, protocol: Record) -> dict[str, Record]:
    """Return the stored rows by key. Raise if they were scored under another `protocol`."""
    results = store.read_record(output_directory / store.RESULTS_FILE) or {"protocol": protocol, "rows": []}
    if changed_keys := [key for key, value in protocol.items() if results["protocol"].get(key) != value]:
        raise Acc3DError(f"{output_directory} has results with other {changed_keys[0]}: choose another --out")
    return {row["key"]: row for row in results["rows"]}


def _format_table(results: Record) -> str:
    protocol = results["protocol"]
    table = [["model", *TABLE_HEADINGS.values()], ["---"] * (len(TABLE_HEADINGS) + 1)]
    for row in results["rows"]:
        table.append([row["name"].replace("|", r"\|"), *(f"{row['mean'][key]:.3f}" for key in TABLE_HEADINGS)])
    caption = f"{protocol['samples']} samples against {protocol['real_pictures']} real images, "
    caption += f"in the features of {protocol['feature_network']}."
    if not protocol["standard_network"]:
        caption += " These scores do not compare with published ones."
    return "\n".join([*(f"| {' | '.join(cells)} |" for cells in table), "", caption, ""])
