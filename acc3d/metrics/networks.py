"""Metrics that need pretrained networks. If a network fails to load, its metric is omitted, with no fallback."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from torch import Tensor
from torch.nn import functional

from acc3d.extras import import_optional_module
from acc3d.failures import is_out_of_memory, summarize_error
from acc3d.files import hash_file
from acc3d.meshes import Floats
from acc3d.metrics.image_metrics import Images, Scores
from acc3d.models.checkpoint_loading import suppress_library_logging

logger = logging.getLogger(__name__)

VGG, DINO = "timm/vgg16.tv_in1k", "facebook/dinov2-small"
VGG_BLOCKS = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))  # conv layer indices in `features`
LPIPS_HEADS = "torchmetrics/functional/image/lpips_models/vgg.pth"  # Zhang et al.'s version 0.1
LPIPS_HEADS_SHA256 = "a78928a0af1e5f0fcb1f3b9e8f8c3a2a5a3de244d830ad5c1feddc79b8432868"
PYIQA_METRICS = {"musiq": "musiq", "clip_iqa": "clipiqa", "maniqa": "maniqa"}  # metric name -> pyiqa name
NETWORK_METRICS: dict[str, tuple[str, ...]] = {"lpips": ("lpips",), "features": (), "quality": tuple(PYIQA_METRICS)}
MAX_BATCH_PIXELS = 6 * 128**2


def convert_to_tensor(images: Images, device: torch.device) -> Tensor:
    return torch.tensor(images, device=device).movedim(-1, 1) / 255


def normalize_imagenet(x: Tensor) -> Tensor:
    """Normalize `x` (n, 3, S, S) by ImageNet's mean and standard deviation, as LPIPS's scaling layer also does."""
    mean, std = x.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (x - mean) / std


class Lpips:
    """LPIPS (Zhang et al. 2018), with VGG-16."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        with safe_open(hf_hub_download(VGG, "model.safetensors"), "pt") as file:
            self.blocks = [
                [
                    [
                        file.get_tensor(f"features.{index}.{tensor_name}").to(device)
                        for tensor_name in ("weight", "bias")
                    ]
                    for index in block
                ]
                for block in VGG_BLOCKS
            ]
        heads_path = Path(str(distribution("torchmetrics").locate_file(LPIPS_HEADS)))
        # torch 2.16 rejects this file's legacy format with weights_only=True. Only the known bytes are exempt.
        heads = torch.load(heads_path, "cpu", weights_only=hash_file(heads_path) != LPIPS_HEADS_SHA256)
        self.heads = [heads[f"lin{index}.model.1.weight"].to(device) for index in range(len(VGG_BLOCKS))]
        self.target_cache: tuple[bytes, list[Tensor]] = b"", []  # cache: consecutive predictions share one target

    def __call__(self, images: Images, target: Images) -> float:
        """Return the mean LPIPS over the views."""
        total, batch_size = 0.0, max(1, MAX_BATCH_PIXELS // target.shape[1] ** 2)
        for start in range(0, len(target), batch_size):
            batch, target_batch = images[start : start + batch_size], target[start : start + batch_size]
            if self.target_cache[0] != target_batch.tobytes():
                self.target_cache = (
                    target_batch.tobytes(),
                    list(self._compute_activations(convert_to_tensor(target_batch, self.device))),
                )
            total += float(
                self._compare_activations(
                    self._compute_activations(convert_to_tensor(batch, self.device)), self.target_cache[1]
                ).sum()
            )
        return total / len(target)

    def compute_distances(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the differentiable LPIPS (n,) of each pair of images in `x` and `y` (n, 3, S, S), in [0, 1]."""
        return self._compare_activations(self._compute_activations(x), self._compute_activations(y))

    def _compare_activations(self, activations: Iterable[Tensor], target_activations: Iterable[Tensor]) -> Tensor:
        layers = zip(self.heads, activations, target_activations, strict=True)
        return torch.stack([(head * (a - b).square()).sum(1).mean((1, 2)) for head, a, b in layers]).sum(0)

    def _compute_activations(self, x: Tensor) -> Iterator[Tensor]:
        x = normalize_imagenet(x)
        for block_index, block in enumerate(self.blocks):
            x = functional.max_pool2d(x, 2) if block_index else x
            for weight, bias in block:
                x = functional.conv2d(x, weight, bias, padding=1).relu_()
            activations = x.float()  # under float16 autocast, the epsilon would round to zero
            yield activations / (activations.norm(dim=1, keepdim=True) + 1e-10)


class DinoFeatures:
    """DINOv2-small's class token."""

    def __init__(self, device: torch.device) -> None:
        from transformers import Dinov2Model

        with suppress_library_logging():
            self.network = Dinov2Model.from_pretrained(DINO, use_safetensors=True).to(device).eval()

    @torch.no_grad()
    def __call__(self, images: Images) -> Floats:
        """Return features (n, 384). Images of at most 112 px run at 112 px instead of 224, at 1/4 of the cost."""
        input_size = 112 if images.shape[1] <= 112 else 224
        # a baseline's images may all be identical
        unique_images = images[:1] if (images == images[0]).all() else images
        x = functional.interpolate(
            convert_to_tensor(unique_images, self.network.device), input_size, mode="bicubic", antialias=True
        )
        tokens = self.network(normalize_imagenet(x.clamp(0, 1))).pooler_output
        return tokens.expand(len(images), -1).cpu().numpy()


class QualityMetrics:
    """The no-reference metrics MUSIQ, CLIP-IQA and MANIQA, from pyiqa."""

    def __init__(self, device: torch.device) -> None:
        pyiqa = import_optional_module("pyiqa", "quality")
        self.device = device
        self.metrics = {
            name: pyiqa.create_metric(pyiqa_name, device=device) for name, pyiqa_name in PYIQA_METRICS.items()
        }

    @torch.no_grad()
    def __call__(self, images: Images) -> Scores:
        single_images = convert_to_tensor(images, self.device).split(1)
        return {
            name: float(np.mean([float(metric(x)) for x in single_images])) for name, metric in self.metrics.items()
        }


NETWORKS: dict[str, Callable[[torch.device], Any]] = {
    "lpips": Lpips,
    "features": DinoFeatures,
    "quality": QualityMetrics,
}


def load_networks(requested_names: Collection[str], device: torch.device) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the loaded networks, and the reason why each other network is missing, both by name."""
    networks, missing_reasons = {}, {name: "it was not asked for" for name in NETWORKS if name not in requested_names}
    for name in requested_names:
        try:
            networks[name] = NETWORKS[name](device)
        except Exception as error:  # the Hub client, its HTTP library and each weights loader raise different types
            if is_out_of_memory(error):
                raise
            missing_reasons[name] = "it did not load: " + summarize_error(error)
            logger.warning("Not measured: %s, since %s", name, missing_reasons[name])
    return networks, missing_reasons
