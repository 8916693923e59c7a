"""Scoring of one object: its ground truth and every row's metrics. Up-to-date stored results are reused."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from acc3d.errors import Acc3DError
from acc3d.evaluate import store
from acc3d.evaluate.ground_truth import update_ground_truth
from acc3d.evaluate.methods import BLANK_BASELINE, BaselineMethod, EvaluatedMethod, PredictionRecord
from acc3d.evaluate.protocol import INPUT_FILE, Case, Protocol, Scan
from acc3d.evaluate.rows import Row
from acc3d.evaluate.store import Record, compute_fingerprint, read_record, write_record
from acc3d.images import read_rgba_image
from acc3d.metrics import image_metrics
from acc3d.metrics.image_metrics import Images, Scores
from acc3d.metrics.networks import NETWORK_METRICS
from acc3d.outputs import MANIFEST_FILE, OutputConflictError
from acc3d.redaction import redact_paths, redact_record
from acc3d.render.loading import load_mesh
from acc3d.render.raycast import Scene
from acc3d.render.sources import SUFFIXES


def find_mesh_file(directory: Path) -> Path | None:
    return next((path for suffix in SUFFIXES if (path := directory / f"mesh{suffix}").is_file()), None)


@dataclass(frozen=True)
class Scorer:
    output_directory: Path
    protocol: Protocol
    method_rows: list[tuple[EvaluatedMethod, Row]]
    networks: dict[str, Any]
    direction_count: int
    score_meshes: bool
    roots: list[Path]  # of the data, the predictions and the output: failure reasons name files relative to these

    def score_scan(self, scan: Scan) -> str | None:
        """Score `scan`, and return its ground truth error or None. Prediction failures are stored in their records."""
        with store.create_lock(self.output_directory, scan.name):
            try:
                for direction in range(self.direction_count):
                    self._score_case(Case(scan, direction))
            except OutputConflictError:
                raise
            except Acc3DError as error:
                return redact_paths(str(error), self.roots)
        return None

    def _score_case(self, case: Case) -> None:
        truth_directory = self.output_directory / store.TRUTH_DIRECTORY / case.relative_path
        truth_key = update_ground_truth(self.protocol, case, truth_directory)
        read_ground_truth = cache(partial(self.protocol.read_images, truth_directory))
        if "features" in self.networks and not read_record(truth_directory / store.SCORES_FILE, truth_key):
            with store.write_directory(truth_directory) as staging_directory:
                self._write_features(read_ground_truth(), staging_directory)
            write_record(truth_directory / store.SCORES_FILE, {"key": truth_key})
        for method, row in self.method_rows:
            self._update_scores(
                case, method, row.directory / case.relative_path, row.get_source_key(truth_key), read_ground_truth
            )

    def _update_scores(
        self,
        case: Case,
        method: EvaluatedMethod,
        directory: Path,
        source_key: str,
        read_ground_truth: Callable[[], Images],
    ) -> None:
        """Compute the requested metrics. Other stored metrics are kept while their inputs are unchanged."""
        input_path = self.output_directory / store.TRUTH_DIRECTORY / case.relative_path / INPUT_FILE
        prediction = None if isinstance(method, BaselineMethod) else method.get_prediction(case, input_path, directory)
        state = self._get_prediction_state(prediction) if prediction else None
        stored_record = read_record(directory / store.SCORES_FILE) or {}
        stored_scores = stored_record["scores"] if stored_record.get("source") == source_key else {}
        stored_networks = _list_measured_networks(stored_scores, directory)
        needs_mesh = (
            prediction.has_mesh
            if prediction
            else method.name == BLANK_BASELINE and self.score_meshes and not case.direction
        )
        is_complete = self.networks.keys() <= set(stored_networks) and (not needs_mesh or "chamfer" in stored_scores)
        if is_complete and stored_record.get("key") == compute_fingerprint(source_key, stored_networks, state):
            return

        if "chamfer" in stored_scores and (
            not prediction or find_mesh_file(prediction.directory) or stored_record["faults"]
        ):
            needs_mesh = True
        if prediction:
            images, record = self._evaluate_prediction(
                case, replace(prediction, has_mesh=needs_mesh), read_ground_truth()
            )
        else:
            images, record = self._evaluate_baseline(case, method, read_ground_truth(), needs_mesh)
        record["scores"] |= self._score_images(images, read_ground_truth(), directory, stored_scores)
        key = compute_fingerprint(source_key, _list_measured_networks(record["scores"], directory), state)
        write_record(
            directory / store.SCORES_FILE, {"key": key, "source": source_key} | redact_record(record, self.roots)
        )

    def _get_prediction_state(self, prediction: PredictionRecord) -> object:
        directories = [prediction.directory, *prediction.seed_directories]
        path_groups = [[path for path in directory.glob("*") if _is_prediction_file(path)] for directory in directories]
        return prediction.failures, [store.hash_file_metadata(paths) for paths in path_groups]

    def _evaluate_baseline(
        self, case: Case, method: EvaluatedMethod, ground_truth: Images, has_mesh: bool
    ) -> tuple[Images, Record]:
        protocol = self.protocol
        input_path = self.output_directory / store.TRUTH_DIRECTORY / case.relative_path / INPUT_FILE
        images = (
            protocol.create_blank_images()
            if method.name == BLANK_BASELINE
            else protocol.create_input_copies(read_rgba_image(input_path))
        )
        scores = protocol.compute_mesh_metrics(None, protocol.build_ground_truth_scene(case)) if has_mesh else {}
        return protocol.align_images(images, ground_truth), {"scores": scores, "seconds": {}, "faults": {}}

    def _evaluate_prediction(
        self, case: Case, prediction: PredictionRecord, ground_truth: Images
    ) -> tuple[Images, Record]:
        """Return the aligned images and the record of `prediction`. Missing or unreadable parts are scored as blank."""
        protocol, failures, scores = self.protocol, dict(prediction.failures), dict(prediction.scores)
        has_views = prediction.directory.is_dir() and any(
            path.exists() for path in protocol.list_image_paths(prediction.directory)
        )
        scene = None
        if not failures and (prediction.has_mesh or (not has_views and find_mesh_file(prediction.directory))):
            try:
                scene = protocol.align_mesh(
                    self._read_mesh(prediction.directory), protocol.build_ground_truth_scene(case), prediction.directory
                )
            except Acc3DError as error:
                failures["mesh"] = str(error)
        images, seed_images = protocol.create_blank_images(), []
        try:
            if has_views or scene:
                images = (
                    protocol.read_images(prediction.directory)
                    if has_views or not scene
                    else protocol.render_images(scene)
                )
                images = protocol.align_images(images, ground_truth)
                seed_images = [
                    protocol.align_images(protocol.read_images(seed_directory), ground_truth)
                    for seed_directory in prediction.seed_directories
                    if has_views
                ]
            elif not failures:
                raise Acc3DError(f"{prediction.directory} contains neither views nor a mesh")
        except Acc3DError as error:
            failures["views"] = str(error)
        if seed_images:
            scores["variance"] = image_metrics.compute_sample_variance([images, *seed_images])
        if prediction.has_mesh:
            scores |= protocol.compute_mesh_metrics(scene, protocol.build_ground_truth_scene(case))
        return images, {"scores": scores, "seconds": prediction.seconds, "faults": failures}

    def _read_mesh(self, directory: Path) -> Scene:
        if not (path := find_mesh_file(directory)):
            raise Acc3DError(f"{directory} has no mesh.glb" if directory.is_dir() else f"{directory} does not exist")
        return Scene.from_mesh(load_mesh(path, self.protocol.prediction_up))

    def _score_images(self, images: Images, target_images: Images, directory: Path, stored_scores: Scores) -> Scores:
        """Return the image metrics, and write the contact sheet and the features.

        If the pixel metrics equal `stored_scores`, the images are unchanged, and the networks' stored results are kept.
        """
        scores = self.protocol.compute_image_metrics(images, target_images)
        is_unchanged = all(
            math.isclose(value, stored_scores.get(metric, math.nan), rel_tol=1e-6, abs_tol=1e-6)
            for metric, value in scores.items()
        )
        stored_networks = _list_measured_networks(stored_scores, directory) if is_unchanged else []
        scores |= {metric: stored_scores[metric] for name in stored_networks for metric in NETWORK_METRICS[name]}
        pending_networks = self.networks.keys() - stored_networks
        colors, target_colors = (
            self.protocol.split_domains(image_set)["color"] for image_set in (images, target_images)
        )
        if "lpips" in pending_networks:
            scores["lpips"] = self.networks["lpips"](colors, target_colors)
        if "quality" in pending_networks:
            scores |= self.networks["quality"](colors)
        obsolete_paths = [] if is_unchanged else [directory / store.SCORES_FILE, directory / store.FEATURES_FILE]
        with store.write_directory(directory, obsolete_paths) as staging_directory:
            if not (is_unchanged and (directory / store.SHEET_FILE).is_file()):
                self.protocol.save_contact_sheet(images, staging_directory / store.SHEET_FILE)
            if "features" in pending_networks:
                self._write_features(images, staging_directory)
        return scores

    def _write_features(self, images: Images, directory: Path) -> None:
        np.save(directory / store.FEATURES_FILE, self.networks["features"](images))


def _list_measured_networks(scores: Scores, directory: Path) -> list[str]:
    """Return the sorted names of the networks whose results are in `scores` or, for the features, in `directory`."""
    names = [name for name, metric_names in NETWORK_METRICS.items() if scores.keys() & set(metric_names)]
    return sorted([*names, "features"] if (directory / store.FEATURES_FILE).is_file() else names)


def _is_prediction_file(path: Path) -> bool:
    return path.is_file() and path.name not in (store.SCORES_FILE, store.FEATURES_FILE, store.SHEET_FILE, MANIFEST_FILE)
