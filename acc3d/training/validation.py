"""Validation on held-out objects: their samples, scores and contact sheets."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import batched, product

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from acc3d.diffusion.denoiser import Denoiser, Latents, map_condition
from acc3d.diffusion.noise import create_noise_source
from acc3d.diffusion.samplers import Sampler
from acc3d.images import composite_on_gray
from acc3d.metrics.distributions import NEIGHBOR_COUNT, compute_kid, compute_precision_recall
from acc3d.metrics.features import FeatureExtractor
from acc3d.metrics.image_metrics import Images, compute_psnr, compute_sample_variance
from acc3d.metrics.patches import compute_patch_cdfs, compute_patch_distance
from acc3d.metrics.statistics import compute_kernel_distance
from acc3d.models.latents import to_uint8_array
from acc3d.objectives.cache import TensorCache, Tensors
from acc3d.outcome import ObjectScores
from acc3d.rng import create_seeded_generator
from acc3d.training.examples import BackboneExamples
from acc3d.training.precision import create_autocast
from acc3d.views import create_contact_sheet

SHEET_OBJECT_COUNT = 4  # pairs of rows
SHEET_COLUMN_COUNT = 8  # for a model of single images
BATCH_PIXELS = 8 * 64 * 64
SECOND_STEP_FRACTIONS = (0.7, 0.5, 0.4, 0.3, 0.2, 0.1, 0.05)  # of the student's first timestep, whatever t* is


@dataclass(frozen=True)
class TeacherCache:
    """The samples of the frozen `denoiser`, and image features, which all runs with that teacher share."""

    denoiser: Denoiser
    tensors: TensorCache


@dataclass
class Validator:
    """Samples every model from the same noise, and compares it with the codec's reconstruction of the ground truth."""

    examples: BackboneExamples
    noise_key: str = "validation"
    precision: str = "fp32"
    extractors: Mapping[str, FeatureExtractor] | None = None  # by feature space
    teacher_cache: TeacherCache | None = None

    def __post_init__(self) -> None:
        self.backbone = self.examples.backbone
        self.batch_size = max(1, BATCH_PIXELS // self.backbone.image_size**2)

    def _get_cache(self, denoiser: Denoiser) -> TensorCache | None:
        return self.teacher_cache.tensors if self.teacher_cache and denoiser is self.teacher_cache.denoiser else None

    def _sample_latents(self, denoiser: Denoiser, sampler: Sampler, keys: Sequence[tuple[int, int]]) -> Latents:
        """Return a sample for each (example index, seed) of `keys`."""
        generators = [create_seeded_generator(self.noise_key, *key) for key in keys]
        x0, condition, _ = self.examples.get_batch([index for index, _ in keys], generators)

        def sample_rows(rows: list[int]) -> Tensors:
            noise = create_noise_source([generators[row] for row in rows], x0.device)
            row_condition = map_condition(lambda tensor: tensor[rows], condition)
            with create_autocast(x0.device, self.precision):
                return {"x0": denoiser.sample(noise(*x0.shape[1:]), row_condition, sampler, noise).x0}

        if (cache := self._get_cache(denoiser)) is None:
            return sample_rows(list(range(len(keys))))["x0"]
        cache_keys = [(self.noise_key, sampler, key, self.examples.get_cache_key(key[0])) for key in keys]
        return cache.get_or_compute(cache_keys, sample_rows)["x0"]

    def _decode_latents(self, latents: Latents) -> np.ndarray:
        return to_uint8_array(self.backbone.decode_latents(latents).nan_to_num())

    def _generate_images(
        self, denoiser: Denoiser, sampler: Sampler, example_count: int, seed_count: int = 1
    ) -> Iterator[Images]:
        """Yield the images (image, S, S, 3) of each seed of the first example, then of the second, and so on."""
        for keys in batched(product(range(example_count), range(seed_count)), self.batch_size):
            yield from self._decode_latents(self._sample_latents(denoiser, sampler, keys))

    def _read_ground_truth(self, example_count: int) -> Iterator[Images]:
        for indices in batched(range(example_count), self.batch_size):
            yield from self._decode_latents(self.examples.get_batch(indices, [torch.Generator()] * len(indices)).x0)

    def create_contact_sheet(self, denoiser: Denoiser, sampler: Sampler) -> Image.Image:
        """Return pairs of rows: ground truth images, then generated images. With a rig, each starts with the input."""
        backbone, objects_per_row = self.backbone, 1 if self.backbone.rig else SHEET_COLUMN_COUNT
        objects_per_row = min(objects_per_row, len(self.examples))
        pair_count = min(SHEET_OBJECT_COUNT, len(self.examples) // objects_per_row)
        example_count, rows = pair_count * objects_per_row, []
        for objects in (
            self._read_ground_truth(example_count),
            self._generate_images(denoiser, sampler, example_count),
        ):
            images = np.concatenate(list(objects))
            rows.append(images.reshape(pair_count, -1, *images.shape[1:]))
        inputs = (self.examples.read_input(index, backbone.image_size) for index in range(pair_count))
        if input_tiles := [composite_on_gray(rgba, backbone.background) for rgba in inputs if rgba is not None]:
            input_column = np.stack(input_tiles)[:, None]
            rows = [np.concatenate([input_column, tiles], axis=1) for tiles in rows]
        interleaved_rows = np.stack(rows, axis=1).reshape(-1, *rows[0].shape[1:])
        return create_contact_sheet(interleaved_rows, min_tile_size=128)

    @cached_property
    def _ground_truth(self) -> list[Images]:
        return list(self._read_ground_truth(len(self.examples)))

    @cached_property
    def _object_indices(self) -> list[list[int]]:
        """The indices of each object's examples. They are correlated, so an interval counts the object once."""
        indices_by_object = defaultdict(list)
        for index in range(len(self.examples)):
            indices_by_object[self.examples.get_object_key(index)].append(index)
        return list(indices_by_object.values())

    @property
    def object_count(self) -> int:
        return len(self._object_indices)

    @cached_property
    def data_digest(self) -> str:
        """A hash of the examples in their order. Scores with equal digests can be paired."""
        keys = [self.examples.get_content_key(index) for index in range(len(self.examples))]
        return hashlib.sha256(repr((keys, self._object_indices)).encode()).hexdigest()[:16]

    def _average_objects(self, values: Sequence[np.ndarray | float]) -> np.ndarray:
        return np.stack([np.mean([values[index] for index in indices], axis=0) for indices in self._object_indices])

    def _compute_cdfs(self, images: Images) -> np.ndarray:
        return np.stack([compute_patch_cdfs(each) for each in np.split(images, len(self.backbone.modalities))])

    @cached_property
    def _ground_truth_cdfs(self) -> np.ndarray:
        return self._average_objects([self._compute_cdfs(images) for images in self._ground_truth])

    def _select_color_images(self, images: Images) -> Images:
        return np.split(images, len(self.backbone.modalities))[-1]

    def _score_example(self, samples: Sequence[Images], ground_truth: Images) -> dict[str, np.ndarray | float]:
        """Return the measurements of one example's `samples`, averaged over their seeds."""
        values: dict[str, np.ndarray | float] = {"cdfs": np.mean([self._compute_cdfs(x) for x in samples], axis=0)}
        if rig := self.backbone.rig:  # one PSNR of all of an object's pixels
            flat_truth = np.concatenate(ground_truth)[None]
            values["psnr"] = np.mean([compute_psnr(np.concatenate(x)[None], flat_truth) for x in samples])
            if rig.is_aligned:  # the first color view is the input
                target, *views = (self._select_color_images(x)[:1] for x in (ground_truth, *samples))
                values["input_psnr"] = np.mean([compute_psnr(view, target) for view in views])
        if len(samples) > 1:
            values["variance"] = compute_sample_variance(list(samples))
        return values

    def compute_scores(self, denoiser: Denoiser, sampler: Sampler, seed_count: int = 1) -> ObjectScores:
        """Return each metric's values, for each object. The variance needs `seed_count` above 1."""
        has_condition = self.backbone.rig is not None or self.backbone.class_count > 0
        sample_count = seed_count if has_condition else 1  # with no condition, every example is another seed
        images = self._generate_images(denoiser, sampler, len(self.examples), sample_count)
        measurements, color_images = defaultdict(list), []
        for samples, ground_truth in zip(batched(images, sample_count), self._ground_truth, strict=True):
            for name, value in self._score_example(samples, ground_truth).items():
                measurements[name].append(value)
            if self.extractors or not has_condition:
                color_images.append(self._select_color_images(samples[0]).copy())
        scores = {name: self._average_objects(values) for name, values in measurements.items()}
        scores = {"patch_distance": compute_patch_distance(scores.pop("cdfs"), self._ground_truth_cdfs)} | scores
        if not has_condition and seed_count > 1 and len(color_images) > 1:
            scores["variance"] = _compute_variance_terms(color_images)
        if self.object_count > NEIGHBOR_COUNT:
            for space in self.extractors or {}:
                features = self._extract_features(space, color_images, self._get_cache(denoiser))
                scores |= self._compare_features(space, features)
        return {name: values.tolist() for name, values in scores.items()}

    def _extract_features(self, space: str, color_images: Sequence[Images], cache: TensorCache | None) -> Tensor:
        """Return the features (object, view, d) of each object's first example."""
        extractor = (self.extractors or {})[space]
        objects = [color_images[indices[0]] for indices in self._object_indices]

        def extract_rows(rows: list[int]) -> Tensors:
            features = extractor(np.concatenate([objects[row] for row in rows]))
            return {"features": features.unflatten(0, (len(rows), -1))}

        if cache is None:
            return extract_rows(list(range(len(objects))))["features"]
        keys = [(space, hashlib.sha256(images.tobytes()).hexdigest()) for images in objects]
        return cache.get_or_compute(keys, extract_rows)["features"].cpu()

    @cached_property
    def _ground_truth_features(self) -> dict[str, Tensor]:
        color_images = [self._select_color_images(images) for images in self._ground_truth]
        cache = self.teacher_cache.tensors if self.teacher_cache else None
        return {space: self._extract_features(space, color_images, cache) for space in self.extractors or {}}

    def _compare_features(self, space: str, features: Tensor) -> dict[str, np.ndarray]:
        real_features = self._ground_truth_features[space]
        if self.backbone.rig:
            pseudo_values = compute_kernel_distance(features.numpy(), real_features.numpy())
        else:  # an object is one generated and one real image, which the jackknife leaves out together
            kid = compute_kid(features[:, 0], real_features[:, 0])
            pseudo_values = kid.pseudo_values_a + kid.pseudo_values_b - kid.value
        _, recall = compute_precision_recall(features.flatten(0, 1), real_features.flatten(0, 1))
        kid_scale = (self.extractors or {})[space].kid_scale
        return {f"kid_{space}": kid_scale * pseudo_values, f"recall_{space}": np.array([recall])}

    @property
    def selection_metric(self) -> str:
        """The distance that selects samplers and checkpoints: KID in the first feature space, if it is computed."""
        has_kid = self.extractors and self.object_count > NEIGHBOR_COUNT
        return f"kid_{next(iter(self.extractors or {}))}" if has_kid else "patch_distance"

    def compute_metrics(self, denoiser: Denoiser, sampler: Sampler) -> dict[str, float]:
        """Return the mean scores of one sample for each example."""
        return {name: float(np.mean(values)) for name, values in self.compute_scores(denoiser, sampler).items()}


def _compute_variance_terms(samples: Sequence[Images]) -> np.ndarray:
    """Return each sample's term of the unbiased pixel variance across `samples`, scaled to [0, 1]."""
    mean_image = np.mean(samples, axis=0, dtype=np.float32)
    squared_errors = np.array([np.square((sample - mean_image) / 255).mean() for sample in samples])
    return squared_errors * len(samples) / (len(samples) - 1)
