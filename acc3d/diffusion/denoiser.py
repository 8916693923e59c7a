"""A network as a function from noisy latents to clean latents. Every tensor here has the object as its first axis."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple, Protocol, Self

import torch
from torch import Tensor, nn

from acc3d.diffusion.noise import NoiseSource
from acc3d.diffusion.parameterization import Parameterization
from acc3d.diffusion.samplers import Sampler, StepCallback
from acc3d.diffusion.schedule import NoiseSchedule, Time

Latents = Annotated[Tensor, "object *latent_shape"]
Condition = dict[str, Annotated[Tensor, "object ..."]]  # its keys are the backbone's own; empty if unconditional
Features = dict[str, list[Annotated[Tensor, "(object image) channel row column"]]]  # by modality


def map_condition(function: Callable[[Tensor], Tensor], condition: Condition) -> Condition:
    return {name: function(value) for name, value in condition.items()}


class NetworkOutput(NamedTuple):
    prediction: Latents  # ε, v or x0, as the parameterization expects
    features: Features | None = None  # the discriminators' input; required only when requested
    pose: Annotated[Tensor, "object 2"] | None = None  # the input camera, if the network regresses it


class DenoiserOutput(NamedTuple):
    x0: Latents
    features: Features
    pose: Annotated[Tensor, "object 2"] | None


class NetworkInterface(Protocol):
    """The part of a backbone that a denoiser uses. `acc3d.backbones.base.Backbone` documents it."""

    def run_network(
        self, network: nn.Module, x: Latents, t: Tensor, condition: Condition, noise: NoiseSource, return_features: bool
    ) -> NetworkOutput: ...

    def extract_features(
        self, network: nn.Module, x: Latents, t: Tensor, condition: Condition, noise: NoiseSource
    ) -> Features: ...

    def drop_condition(self, condition: Condition, drop_mask: Tensor) -> Condition: ...


@dataclass(frozen=True)
class Denoiser:
    """F(x_t, t). The network runs in its own precision; everything around it is float32.

    A teacher, its student and their EMA copies are denoisers that differ only in `network`.
    """

    network: nn.Module
    backbone: NetworkInterface
    schedule: NoiseSchedule
    parameterization: Parameterization

    def replace_network(self, network: nn.Module) -> Self:
        return replace(self, network=network)

    def predict_x0(
        self,
        x: Latents,
        t: Time,
        condition: Condition,
        noise: NoiseSource,
        guidance: float = 1,
        return_features: bool = False,
    ) -> DenoiserOutput:
        """Predict the clean latents of `x` at `t`. `noise` is for backbones that sample noise in every evaluation."""
        times = torch.as_tensor(t).to(x.device).expand(len(x))
        if guidance != 1:
            return self._predict_with_guidance(x, times, condition, noise, guidance)
        network_input, network_times = self.parameterization.prepare_input(self.schedule, x, times)
        output = self.backbone.run_network(
            self.network, network_input, network_times, condition, noise, return_features
        )
        x0 = self.parameterization.compute_x0(self.schedule, output.prediction.float(), x, times)
        return DenoiserOutput(x0, output.features or {}, None if output.pose is None else output.pose.float())

    def extract_features(self, x: Latents, t: Time, condition: Condition, noise: NoiseSource) -> Features:
        """Return the features of `predict_x0`. The backbone may skip the layers that follow them."""
        times = torch.as_tensor(t).to(x.device).expand(len(x))
        network_input, network_times = self.parameterization.prepare_input(self.schedule, x, times)
        return self.backbone.extract_features(self.network, network_input, network_times, condition, noise)

    @torch.no_grad()
    def sample(
        self,
        z: Latents,
        condition: Condition,
        sampler: Sampler,
        noise: NoiseSource,
        callback: StepCallback | None = None,
    ) -> DenoiserOutput:
        """Sample clean latents from the unit noise `z`. The returned pose is the last step's estimate."""
        pose = None

        def denoise(x: Latents, t: float) -> Latents:
            nonlocal pose
            x0, _, pose = self.predict_x0(x, t, condition, noise, sampler.guidance)
            return x0

        return DenoiserOutput(sampler(denoise, z, self.schedule, noise, callback), {}, pose)

    def _predict_with_guidance(
        self, x: Latents, times: Tensor, condition: Condition, noise: NoiseSource, guidance: float
    ) -> DenoiserOutput:
        """Apply classifier-free guidance in one doubled batch, whose first half is unconditional."""

        def duplicate_batch(value: Tensor) -> Tensor:
            return torch.cat([value, value])

        def sample_doubled_noise(*shape: int) -> Tensor:
            return noise(2, *shape).transpose(0, 1).flatten(0, 1)

        def combine_predictions(value: Tensor) -> Tensor:
            return torch.lerp(value[: len(x)], value[len(x) :], guidance)

        is_unconditional = torch.arange(2 * len(x), device=x.device) < len(x)
        doubled_condition = self.backbone.drop_condition(map_condition(duplicate_batch, condition), is_unconditional)
        x0, _, pose = self.predict_x0(
            duplicate_batch(x), duplicate_batch(times), doubled_condition, sample_doubled_noise
        )
        return DenoiserOutput(combine_predictions(x0), {}, None if pose is None else combine_predictions(pose))
