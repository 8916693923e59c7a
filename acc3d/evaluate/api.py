"""`acc3d eval`: score a model, or any tool's predictions, against ground truth meshes."""

import logging
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import torch

from acc3d.backbones.registry import BackboneChoice
from acc3d.errors import Acc3DError
from acc3d.evaluate import store
from acc3d.evaluate.datasets import find_scans
from acc3d.evaluate.history import require_replaceable_reports, write_reports
from acc3d.evaluate.image_benchmark import is_image_benchmark, run_image_benchmark
from acc3d.evaluate.method_loading import load_methods
from acc3d.evaluate.methods import BLANK_BASELINE, COPY_BASELINE, BaselineMethod, EvaluatedMethod, ModelMethod
from acc3d.evaluate.options import (
    BenchmarkOptions,
    DatasetOptions,
    MetricOptions,
    ModelOptions,
    ProtocolOptions,
    ToolOptions,
)
from acc3d.evaluate.protocol import Case, Scan
from acc3d.evaluate.protocol_selection import choose_protocol
from acc3d.evaluate.report import format_markdown
from acc3d.evaluate.results import METRICS, collect_rows
from acc3d.evaluate.rows import Row, open_row
from acc3d.evaluate.scoring import Scorer
from acc3d.evaluate.sharding import choose_process_device, get_rank, score_scans
from acc3d.evaluate.store import Record
from acc3d.metrics.networks import load_networks
from acc3d.metrics.statistics import MIN_OBJECT_COUNT
from acc3d.pipeline import Acc3DPipeline
from acc3d.redaction import redact_record
from acc3d.rigs.base import Rig

logger = logging.getLogger(__name__)


def benchmark(
    dataset: str,
    root: str | Path,
    out: str | Path,
    *,
    model: str | Path | Acc3DPipeline | None = None,
    adapter: str | Path | None = None,
    backbone: BackboneChoice = None,
    steps: int | Sequence[int] | None = None,
    timesteps: Sequence[float] | None = None,
    predictions: str | Path | None = None,
    label: str | None = None,
    reference: str | None = None,
    names: Iterable[str] | str | Path | None = None,
    track: str = "level",
    rig: str | Path | Rig | None = None,
    aligned: bool = False,
    directions: int = 1,
    seeds: int = 1,
    seed: int = 0,
    size: int | None = None,
    crop_size: int | None = None,
    guidance: float | None = None,
    eta: float | None = None,
    up: str | None = None,
    mesh: bool = True,
    skip: Collection[str] = (),
    quality: bool = False,
    count: int | None = None,
    inception: str | Path | None = None,
    truth_only: bool = False,
    device: str | None = None,
) -> Record:
    """Add rows to the benchmark in the directory `out`, write its reports, and return the content of `results.json`.

    Objects that fail are listed under `failed`, and raise no exception. With `truth_only`, and on every rank except 0,
    only the ground truth failures are returned. A model of single images is scored against the images in `root`.
    """
    options = BenchmarkOptions(
        output_directory=Path(out),
        dataset=DatasetOptions(dataset, Path(root), names, up),
        model=ModelOptions(model, adapter, backbone, steps, timesteps, crop_size, guidance, eta, seed, seeds),
        tool=ToolOptions(None if predictions is None else Path(predictions), rig, aligned, truth_only),
        protocol=ProtocolOptions(track, size, directions),
        metrics=MetricOptions(mesh, skip, quality, count, inception),
        label=label,
        device=device,
        reference=reference,
    )
    if is_image_benchmark(options):
        return run_image_benchmark(options)
    if count is not None or inception:
        raise Acc3DError("--count and --inception need a --model of single images, and a `folder` of images")
    return _run_benchmark(options)


def _run_benchmark(options: BenchmarkOptions) -> Record:
    output_directory, direction_count = options.output_directory, options.protocol.direction_count
    excluded_paths = [*store.list_generated_directories(output_directory), *filter(None, [options.tool.predictions])]
    scans = find_scans(options.dataset, excluded_paths)
    store.read_settings(output_directory)  # rejects an unrelated directory before a model is loaded
    if not options.tool.truth_only and not get_rank():
        require_replaceable_reports(output_directory)
    device = choose_process_device(options.device)
    group = load_methods(options, scans, device)
    protocol = choose_protocol(options.protocol, group, output_directory)
    store.initialize_benchmark(output_directory, protocol.settings)
    if options.tool.truth_only:
        scorer = Scorer(output_directory, protocol, [], {}, direction_count, False, options.roots)
        return {"failed": score_scans(scorer, scans)}

    networks, missing_reasons = load_networks(options.metrics.network_names, device)
    if "features" in networks and len(scans) < MIN_OBJECT_COUNT:
        missing_reasons["features"] = f"a distance between sets needs {MIN_OBJECT_COUNT} objects"
    if "normal" not in protocol.modalities:
        missing_reasons["normals"] = (
            "the normal angle and the silhouette IoU need normal maps, and only color is scored"
        )
    if options.metrics.mesh and group.no_mesh_reason:
        missing_reasons["mesh"] = group.no_mesh_reason
    method_rows: list[tuple[EvaluatedMethod, Row]] = [
        (method, _open_method_row(output_directory, method, device, group.seconds)) for method in group.methods
    ]
    row_names = [row.name for _, row in method_rows]
    for baseline in (BaselineMethod(BLANK_BASELINE), BaselineMethod(COPY_BASELINE)):
        method_rows.append((baseline, _open_method_row(output_directory, baseline, device, {})))
    has_mesh = any(method.has_mesh for method in group.methods)
    scorer = Scorer(output_directory, protocol, method_rows, networks, direction_count, has_mesh, options.roots)
    failures = score_scans(scorer, scans)
    if get_rank():
        return {"failed": failures}
    return _write_results(scorer, scans, row_names, failures, missing_reasons, options.reference)


def _open_method_row(
    output_directory: Path, method: EvaluatedMethod, device: torch.device, seconds: dict[str, float]
) -> Row:
    with store.create_lock(output_directory, ""):
        row = open_row(output_directory, method.name, method.settings, str(device), seconds)
        if isinstance(method, ModelMethod):
            row.add_training_objects(method.pipeline.training_objects)
    return row


def _write_results(
    scorer: Scorer,
    scans: list[Scan],
    row_names: list[str],
    failures: list[Record],
    missing_reasons: dict[str, str],
    reference: str | None,
) -> Record:
    output_directory, protocol, direction_count = scorer.output_directory, scorer.protocol, scorer.direction_count
    failed_names = {failure["name"] for failure in failures}
    objects = [
        [Case(scan, direction) for direction in range(direction_count)]
        for scan in scans
        if scan.name not in failed_names
    ]
    reference_name = reference or (store.read_record(output_directory / store.RESULTS_FILE) or {}).get("reference")
    rows = collect_rows(output_directory, protocol, objects, reference_name or row_names[0])
    if reference_name and reference_name not in (available_names := [row["name"] for row in rows]):
        if reference:
            raise Acc3DError(
                f"--reference {reference!r} is none of the rows {available_names}. The scores are stored: run again"
            )
        reference_name, rows = None, collect_rows(output_directory, protocol, objects, row_names[0])
    empty_row: Record = {"mean": dict.fromkeys(METRICS), "ci95": dict.fromkeys(METRICS), "objects": []}
    empty_row["training_objects"] = []
    main_row = next((row for row in rows if row["name"] == row_names[0]), empty_row)
    results: Record = {
        "version": store.FORMAT_VERSION,
        "protocol": protocol.settings,
        "counts": {"listed": len(scans), "scored": len(objects), "directions": direction_count},
        "row": row_names[0],
        **({"reference": reference_name} if reference_name else {}),
        **{key: main_row[key] for key in ("mean", "ci95", "objects", "training_objects")},
        "failed": failures + [failure for row in rows if row["name"] in row_names for failure in row["failed"]],
        "not_measured": missing_reasons,
        "rows": rows,
    }
    results = write_reports(output_directory, redact_record(results, scorer.roots))
    logger.info("%s\nThe HTML report is in %s", format_markdown(results), output_directory / store.PAGE_FILE)
    return results
