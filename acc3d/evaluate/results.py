"""Aggregation of the per-case records into the means of each row."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from acc3d.evaluate import store
from acc3d.evaluate.methods import BLANK_BASELINE, COPY_BASELINE
from acc3d.evaluate.protocol import Case, Protocol, Scan
from acc3d.evaluate.rows import Row, list_rows
from acc3d.evaluate.store import Record, read_record
from acc3d.meshes import Floats
from acc3d.metrics.statistics import MIN_OBJECT_COUNT, compute_ci95_half_width, compute_kernel_distance
from acc3d.models.training_objects import TrainingObjects

# Each metric's column heading and number of decimals. The arrow shows whether higher or lower is better.
METRICS = {
    "psnr": ("PSNR ↑", 2),
    "ssim": ("SSIM ↑", 3),
    "lpips": ("LPIPS ↓", 3),
    "feature_distance": ("feature distance ↓", 2),
    "normal_degrees": ("normal angle ↓", 1),
    "silhouette_iou_front_back": ("silhouette IoU, front and back ↑", 3),
    "silhouette_iou_others": ("other four ↑", 3),
    "variance": ("variance across seeds", 4),
    "musiq": ("MUSIQ ↑", 2),
    "clip_iqa": ("CLIP-IQA ↑", 3),
    "maniqa": ("MANIQA ↑", 3),
    "chamfer": ("Chamfer ↓", 4),
    "iou": ("volume IoU ↑", 3),
    "fscore": ("F-score ↑", 3),
}
MetricValues = dict[str, dict[str, float]]  # by metric, then by object


def collect_rows(
    output_directory: Path, protocol: Protocol, objects: list[list[Case]], reference_name: str
) -> list[Record]:
    """Return every row that has scores for all `objects`, with its paired differences from the row `reference_name`."""
    truth_records = {
        case: read_record(output_directory / store.TRUTH_DIRECTORY / case.relative_path / store.TRUTH_FILE)
        for cases in objects
        for case in cases
    }
    truth_keys = {case: record["key"] for case, record in truth_records.items() if record}
    summaries = []
    for stored_row in list_rows(output_directory):
        if records := _read_case_records(stored_row, truth_keys):
            values = _average_directions(records) | _compute_feature_distances(
                output_directory, stored_row.directory, protocol, objects
            )
            training_names = _find_training_objects(stored_row, [cases[0].scan for cases in objects])
            summaries.append((_summarize_row(stored_row, records, values, training_names), values))
    reference_values = next((values for row, values in summaries if row["name"] == reference_name), {})
    for row, values in summaries:
        common_metrics = [
            metric
            for metric in values
            if metric in reference_values and values[metric].keys() == reference_values[metric].keys()
        ]
        differences = {
            metric: {
                name: values[metric][name] - reference_value
                for name, reference_value in reference_values[metric].items()
            }
            for metric in common_metrics
        }
        row["difference"] = _compute_statistics(differences)
    return sorted((row for row, _ in summaries), key=_get_sort_key)


def _get_sort_key(row: Record) -> tuple[bool, bool, str, int]:
    steps = row["settings"].get("sampler", {}).get("steps", 0)
    return (
        row["name"] != BLANK_BASELINE,
        row["name"] != COPY_BASELINE,
        row["name"].rpartition(", ")[0] or row["name"],
        steps,
    )


def _find_training_objects(row: Row, scans: list[Scan]) -> list[str]:
    """Return the names of the `scans` that the row's model was trained on."""
    training_objects = row.load_training_objects()
    if training_objects == TrainingObjects():
        return []
    return [scan.name for scan in scans if training_objects.contains_object(scan.name, scan.digests.mesh)]


def _read_case_records(row: Row, truth_keys: dict[Case, str]) -> dict[str, list[Record]]:
    """Return the case records by object name, or an empty dict if any record is missing or stale."""
    records = defaultdict(list)
    for case, truth_key in truth_keys.items():
        record = read_record(row.directory / case.relative_path / store.SCORES_FILE)
        if not record or record["source"] != row.get_source_key(truth_key):
            return {}
        records[case.scan.name].append(record)
    return records


def _average_directions(records: dict[str, list[Record]]) -> MetricValues:
    """Return the means over directions. Only the variance may omit an object, if that object failed."""
    values: MetricValues = defaultdict(dict)
    for name, case_records in records.items():
        for metric in case_records[0]["scores"]:
            scores = [record["scores"][metric] for record in case_records if metric in record["scores"]]
            values[metric][name] = float(np.mean(scores))
    has_variance = all(
        name in values.get("variance", {}) or case_records[0]["faults"] for name, case_records in records.items()
    )
    return {
        metric: object_values
        for metric, object_values in values.items()
        if len(object_values) == len(records) or (metric == "variance" and has_variance)
    }


def _compute_feature_distances(
    output_directory: Path, directory: Path, protocol: Protocol, objects: list[list[Case]]
) -> MetricValues:
    def load_features(root: Path) -> dict[str, Floats]:
        """Return the features (object, image, d) of each domain."""
        case_features = np.array(
            [[np.load(root / case.relative_path / store.FEATURES_FILE) for case in cases] for cases in objects]
        )
        domains = protocol.split_domains(np.moveaxis(case_features, 2, 0))
        return {name: np.moveaxis(x, 0, 2).reshape(len(objects), -1, x.shape[-1]) for name, x in domains.items()}

    if len(objects) < MIN_OBJECT_COUNT:
        return {}
    try:
        predicted, target = load_features(directory), load_features(output_directory / store.TRUTH_DIRECTORY)
    except FileNotFoundError:
        return {}
    distances = {
        f"feature_distance_{domain}": compute_kernel_distance(predicted[domain], target[domain]) for domain in predicted
    }
    distances["feature_distance"] = np.mean(list(distances.values()), axis=0)
    names = [cases[0].scan.name for cases in objects]
    return {
        metric: dict(zip(names, object_values.tolist(), strict=True)) for metric, object_values in distances.items()
    }


def _compute_statistics(values: MetricValues) -> Record:
    """Return the mean and 95% confidence half-width of each metric. An unmeasured metric of `METRICS` is None."""
    samples = {metric: list(object_values.values()) for metric, object_values in values.items()}
    defaults = dict.fromkeys(METRICS)
    return {
        "mean": defaults | {metric: float(np.mean(object_values)) for metric, object_values in samples.items()},
        "ci95": defaults
        | {metric: compute_ci95_half_width(object_values) for metric, object_values in samples.items()},
    }


def _summarize_row(
    row: Row, records: dict[str, list[Record]], values: MetricValues, training_names: list[str]
) -> Record:
    per_object_values = {
        metric: object_values for metric, object_values in values.items() if not metric.startswith("feature_distance")
    }
    seconds = defaultdict(list, {stage: [value] for stage, value in row.record["seconds"].items()})
    failures = []
    for name, case_records in records.items():
        for direction, record in enumerate(case_records):
            location = {"name": name, "row": row.name, "direction": direction}
            failures += [location | {"stage": stage, "reason": reason} for stage, reason in record["faults"].items()]
            for stage, value in record["seconds"].items():
                seconds[stage].append(value)
    objects: list[Record] = [
        {"name": name}
        | {metric: object_values[name] for metric, object_values in per_object_values.items() if name in object_values}
        for name in records
    ]
    training_name_set = set(training_names)
    return {
        "name": row.name,
        "settings": row.settings,
        "device": row.record["device"],
        **_compute_statistics(values),
        "seconds": {stage: float(np.median(object_values)) for stage, object_values in seconds.items()},
        "objects": [
            scores | {"trained_on": True} if scores["name"] in training_name_set else scores for scores in objects
        ],
        "training_objects": training_names,
        "failed": failures,
        "folder": row.directory.name,
    }
