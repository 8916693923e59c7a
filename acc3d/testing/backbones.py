"""The contract of a backbone. Each check takes a small float32 pipeline that has the backbone."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from acc3d.diffusion.denoiser import DenoiserOutput
from acc3d.diffusion.noise import create_noise_source
from acc3d.pipeline import Acc3DPipeline
from acc3d.rng import create_seeded_generator
from acc3d.testing.random_data import RandomExamples
from acc3d.training.config import LoraConfig
from acc3d.training.networks import make_student

HOST_TRANSFERS = (Tensor.cpu, Tensor.numpy, Tensor.tolist, Tensor.__array__)
GUIDANCE = 2.0


class _RejectHostTransfers(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        assert function not in HOST_TRANSFERS, f"Tensor.{function.__name__} synchronizes with the host"
        return function(*args, **kwargs or {})


class _RejectDataDependence(TorchDispatchMode):
    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        assert torch.Tag.data_dependent_output not in operator.tags, f"{operator} synchronizes with the host"
        has_dynamic_shape = torch.Tag.dynamic_output_shape in operator.tags
        if operator is torch.ops.aten.index.Tensor:
            has_dynamic_shape = any(index is not None and index.dtype == torch.bool for index in args[1])
        assert not has_dynamic_shape, f"the output shape of {operator} depends on the data"
        return operator(*args, **kwargs or {})


def _prepare_prediction(
    examples: RandomExamples, indices: Sequence[int], network: Any = None
) -> Callable[..., DenoiserOutput]:
    """Return `predict_x0` for the examples at `indices`, each with its own timestep and noise."""
    denoiser = examples.backbone.create_denoiser(network)
    generators = [create_seeded_generator("contract", index) for index in indices]
    x0, condition, _ = examples.get_batch(indices, generators)
    noise = create_noise_source(generators, x0.device)
    t = torch.tensor([(index + 1) * denoiser.schedule.last_timestep // 5 for index in indices], device=x0.device)
    x_t = denoiser.schedule.add_noise(x0, noise(*x0.shape[1:]), t)
    return lambda **options: denoiser.predict_x0(x_t, t, condition, noise, **options)


@torch.no_grad()
def check_shapes_and_ranges(pipeline: Acc3DPipeline) -> None:
    """Latents, images, the condition and the features have the documented shapes, dtypes and ranges."""
    backbone = pipeline.backbone
    examples = RandomExamples(backbone)
    x0, condition, _ = examples.get_batch([0, 1], [create_seeded_generator(index) for index in range(2)])
    output = _prepare_prediction(examples, [0, 1])(return_features=True)
    for name, latents in (("encode_images", x0), ("run_network", output.x0)):
        assert latents.shape == (2, *backbone.latent_shape), f"{name} returned {latents.shape}, not latent_shape"
        assert latents.dtype == torch.float32 and latents.isfinite().all(), f"{name} must return finite float32 values"
    for name, values in condition.items():
        assert len(values) == 2, f"the first axis of condition[{name!r}] must be the object"
    images = backbone.decode_latents(10 * x0)
    expected_shape = (2, backbone.image_count, backbone.image_size, backbone.image_size, 3)
    assert images.shape == expected_shape, f"decode_latents returned {images.shape}, not {expected_shape}"
    assert 0 <= images.min() <= images.max() <= 1, "decode_latents must return values in [0, 1]"
    assert tuple(output.features) == backbone.modalities, "run_network must return features for each modality"
    for feature_maps in output.features.values():
        row_counts = {len(feature_map) for feature_map in feature_maps}
        is_valid = len(row_counts) == 1 and min(row_counts) % 2 == 0 and all(each.ndim == 4 for each in feature_maps)
        assert is_valid, "each feature map must have the shape (object * image, channel, row, column)"


@torch.no_grad()
def check_batch_independence(pipeline: Acc3DPipeline) -> None:
    """An object's prediction and features do not depend on the other objects in its batch."""
    examples = RandomExamples(pipeline.backbone)

    def assert_same_last_object(batched: Tensor, single: Tensor) -> None:
        error = (batched[len(single) :] - single).abs().max()
        assert error <= 1e-3 * single.abs().max(), f"an object's result differs by {error:.3g} in another batch"

    for options in ({"guidance": GUIDANCE}, {"return_features": True}):
        batched, single = (_prepare_prediction(examples, indices)(**options) for indices in ([0, 1], [1]))
        assert_same_last_object(batched.x0, single.x0)
        for modality, feature_maps in single.features.items():
            for batched_map, single_map in zip(batched.features[modality], feature_maps, strict=True):
                assert_same_last_object(batched_map, single_map)


@torch.no_grad()
def check_static_graph(pipeline: Acc3DPipeline) -> None:
    """The denoiser has static shapes and no host synchronization, as `torch.compile` and CUDA graphs require."""
    predict_x0 = _prepare_prediction(RandomExamples(pipeline.backbone), [0])
    with _RejectHostTransfers(), _RejectDataDependence():
        predict_x0(guidance=GUIDANCE)
        predict_x0(return_features=True)


def check_lora_targets(pipeline: Acc3DPipeline) -> None:
    """`lora_targets` names layers that affect the prediction."""
    backbone = pipeline.backbone
    student = make_student(backbone.unet, LoraConfig(rank=1), backbone.lora_targets)
    _prepare_prediction(RandomExamples(backbone), [0], student)().x0.square().mean().backward()
    gradients = [weight.grad for weight in student.parameters() if weight.grad is not None]
    assert any(gradient.any() for gradient in gradients), f"no layer of {backbone.lora_targets} received a gradient"


BACKBONE_CHECKS = (check_shapes_and_ranges, check_batch_independence, check_static_graph, check_lora_targets)


def check_backbone(pipeline: Acc3DPipeline) -> None:
    """Run all `BACKBONE_CHECKS`. `check_standalone_exports` is separate, because it starts a process."""
    for check in BACKBONE_CHECKS:
        check(pipeline)
