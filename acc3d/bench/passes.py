"""The cost of a training stage in forward passes of its teacher, for comparisons of methods at equal cost.

The real objective and training loop run on a tiny proxy network, whose matrix products are counted. A backward pass
thus costs one pass for the input's gradient, and one more if all weights are trained. Guidance doubles a pass. The
discriminators' heads, the optimizers and gradient checkpointing are not counted.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from acc3d.bench.flops import count_tflop
from acc3d.diffusion.denoiser import Condition, Features, Latents, NetworkOutput
from acc3d.diffusion.noise import NoiseSource
from acc3d.objectives.base import Objective
from acc3d.objectives.cache import TensorCache, Tensors
from acc3d.objectives.context import Batch, ObjectiveContext
from acc3d.pipeline import Acc3DPipeline
from acc3d.training.config import TrainConfig
from acc3d.training.loop import run_updates

PROXY_WIDTH, PROXY_HIDDEN_WIDTH = 12, 100  # the width is that of a flattened 2x2 RGB image
PROXY_UPDATE_COUNT = 160  # a multiple of the objectives' default intervals. Random branches leave an error near 1%
PROXY_SETTINGS: dict[str, Any] = {"steps": PROXY_UPDATE_COUNT, "batch_size": 1, "accumulate": 1, "ema": 0.0}


class _ProxyNetwork(nn.Module):
    """Two blocks. The first returns the features, and has `feature_fraction` of the cost."""

    def __init__(self, feature_fraction: float) -> None:
        super().__init__()
        feature_width = round(feature_fraction * PROXY_HIDDEN_WIDTH)
        self.input_scale = nn.Parameter(torch.ones(PROXY_WIDTH))
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(PROXY_WIDTH, width, False), nn.Tanh(), nn.Linear(width, PROXY_WIDTH, False))
            if width
            else nn.Identity()
            for width in (feature_width, PROXY_HIDDEN_WIDTH - feature_width)
        )


class _ProxyBackbone:
    """The `NetworkInterface` of a `_ProxyNetwork`, and its `Examples`."""

    def extract_features(
        self, network: Any, x: Latents, t: Tensor, condition: Condition, noise: NoiseSource
    ) -> Features:
        return {"color": [network.blocks[0](x.flatten(1) * network.input_scale).view(-1, 3, 2, 2)]}

    def run_network(
        self, network: Any, x: Latents, t: Tensor, condition: Condition, noise: NoiseSource, return_features: bool
    ) -> NetworkOutput:
        features = self.extract_features(network, x, t, condition, noise)
        return NetworkOutput(network.blocks[1](features["color"][0].flatten(1)).view(x.shape), features)

    def drop_condition(self, condition: Condition, drop_mask: Tensor) -> Condition:
        return condition

    def __len__(self) -> int:
        return 1

    def get_cache_key(self, index: int) -> object:
        return index

    def get_batch(self, indices: Sequence[int], generators: Sequence[torch.Generator]) -> Batch:
        return Batch(torch.zeros(len(indices), 1, 3, 2, 2), {}, torch.zeros(len(indices), 2))


class _ProxyPassCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.pass_count = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.mm.default and PROXY_WIDTH in (*args[0].shape, *args[1].shape):
            self.pass_count += args[0].numel() * args[1].shape[1] / (2 * PROXY_WIDTH * PROXY_HIDDEN_WIDTH)
        return func(*args, **kwargs or {})


class _ProxyCache(TensorCache):
    """Computes one entry, records its cost, and returns it for every key."""

    def __init__(self) -> None:
        self.entry: Tensors = {}
        self.passes_per_entry = 0.0

    def get_or_compute(self, keys: Sequence[object], compute: Callable[[list[int]], Tensors]) -> Tensors:
        if not self.entry:
            with _ProxyPassCounter() as counter, torch.no_grad():
                self.entry = compute([0])
            self.passes_per_entry = counter.pass_count
        return self.entry


class StageCost(NamedTuple):
    cache_passes: float  # for the cached entries of a whole epoch, such as the warm-up's pairs
    update_passes: float  # the mean for one update


class PassCounter:
    """Counts the passes, each on one example, that stages make when they distill the teacher in `pipeline`."""

    def __init__(self, pipeline: Acc3DPipeline, condition: Condition) -> None:
        """`condition` is that of one example."""
        self.pipeline, teacher = pipeline, pipeline.denoiser
        x = torch.zeros(1, *pipeline.backbone.latent_shape, device=pipeline.device)
        arguments = x, 0, condition, lambda *shape: x.new_zeros(1, *shape)
        with torch.no_grad():
            feature_tflop = count_tflop(lambda: teacher.extract_features(*arguments))
            self.feature_fraction = feature_tflop / count_tflop(lambda: teacher.predict_x0(*arguments))

    def count_stage_passes(self, objective_class: type[Objective], config: TrainConfig) -> StageCost:
        stage_settings = config.stage_settings[objective_class.name]
        with torch.random.fork_rng(devices=[]):
            cache = _ProxyCache()
            objective = objective_class(self._create_context(config, cache), replace(stage_settings, **PROXY_SETTINGS))
            for trainable_module in objective.trainable_modules.values():
                trainable_module.optimizers.clear()
            with _ProxyPassCounter() as counter:
                list(run_updates(objective, Accelerator(mixed_precision="no"), range(PROXY_UPDATE_COUNT), seed=0))
        examples_per_update = stage_settings.batch_size * stage_settings.accumulate
        passes_per_example = (counter.pass_count - cache.passes_per_entry) / PROXY_UPDATE_COUNT
        return StageCost(cache.passes_per_entry * objective.epoch_size, passes_per_example * examples_per_update)

    def _create_context(self, config: TrainConfig, cache: TensorCache) -> ObjectiveContext:
        backbone, network = _ProxyBackbone(), _ProxyNetwork(self.feature_fraction)
        student_network = copy.deepcopy(network)
        student_network.blocks.requires_grad_(not config.lora.rank)
        teacher = replace(self.pipeline.denoiser, network=network.requires_grad_(False), backbone=backbone)
        return ObjectiveContext(
            student=teacher.replace_network(student_network),
            teacher=teacher,
            examples=backbone,
            teacher_sampler=self.pipeline.choose_sampler(),
            cache=cache,
            first_timestep=config.first_timestep or self.pipeline.backbone.first_timestep,
        )
