"""What the models that generate six normal maps and six color images with `MultiViewUNet` have in common.

Their condition has `latents` (object, 12, channel, row, column), `labels` (object, 12, width) and, optionally,
`prompts` (object, 12, token, width). The UNet's own row order, with the domain first, appears only here.
"""

from typing import Any

import torch
from torch import Tensor

from acc3d.backbones.base import Backbone, zero_objects
from acc3d.cameras import DOMAINS, IMAGES_PER_OBJECT, VIEWS
from acc3d.diffusion.denoiser import Condition, Latents, NetworkOutput
from acc3d.diffusion.noise import NoiseSource


def to_rows(x: Tensor) -> Tensor:
    """Rearrange (object, 12, ...) to (domain object view, ...)."""
    return x.unflatten(1, (len(DOMAINS), len(VIEWS))).transpose(0, 1).flatten(0, 2)


def to_objects(rows: Tensor) -> Tensor:
    """Invert `to_rows`."""
    return rows.unflatten(0, (len(DOMAINS), -1, len(VIEWS))).transpose(0, 1).flatten(1, 2)


class CrossDomainBackbone(Backbone):
    modalities = DOMAINS
    dropped_keys: tuple[str, ...] = ("latents",)  # the entries of the condition that are zero when unconditional

    def drop_condition(self, condition: Condition, drop_mask: Tensor) -> Condition:
        return condition | {name: zero_objects(condition[name], drop_mask) for name in self.dropped_keys}

    def concatenate_inputs(self, network: Any, x: Latents, condition: Condition) -> Tensor:
        """Return the input of the network's first convolution, (object, 12, channel, row, column)."""
        return torch.cat([x, condition["latents"]], dim=2)

    def run_network(
        self, network: Any, x: Latents, t: Tensor, condition: Condition, noise: NoiseSource, return_features: bool
    ) -> NetworkOutput:
        dtype = network.conv_in.weight.dtype
        output = network(
            to_rows(self.concatenate_inputs(network, x, condition)).to(dtype),
            to_rows(t[:, None].expand(-1, IMAGES_PER_OBJECT)),
            to_rows(condition["prompts"]).to(dtype) if "prompts" in condition else None,
            to_rows(condition["labels"]).to(dtype),
        )
        features = {
            domain: [feature.chunk(len(DOMAINS))[index] for feature in output.features]
            for index, domain in enumerate(DOMAINS)
        }
        return NetworkOutput(to_objects(output.sample), features, output.pose)
