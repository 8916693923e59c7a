"""Wonder3D's conditioning: the input's latents, its CLIP embedding as one token, and 12 fixed class labels."""

from typing import Any

import numpy as np
import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from numpy.typing import NDArray
from torch import Tensor, nn

from acc3d.images import composite_on_white
from acc3d.models.image_preprocessing import ImagePreprocessor, embed_clip_images
from acc3d.models.latents import encode_images, to_normalized_tensor

LABEL_WIDTH = 10
# In radians. Training labeled every object with the angles of one tilted rig, so these are not the views' own angles.
LABEL_POLAR_OFFSETS = (0, -0.2362404, -0.1686187, 0.5220366, 0.6906554, 0.3733139)
LABEL_AZIMUTH_OFFSETS = (0, 0.8123775, 1.6934898, 3.1415927, 4.8350825, 5.5860105)
DOMAIN_ONE_HOT_CODES = ((1, 0), (0, 1))  # normal, color


def compute_camera_labels() -> Tensor:
    """Return (12, 10): the sines, then the cosines, of [0, polar offset, azimuth offset, is normal, is color]."""
    view_angles = list(zip(LABEL_POLAR_OFFSETS, LABEL_AZIMUTH_OFFSETS, strict=True))
    codes = torch.tensor([[0, *angles, *domain] for domain in DOMAIN_ONE_HOT_CODES for angles in view_angles])
    return torch.cat([codes.sin(), codes.cos()], dim=1)


class Wonder3DConditioner(ModelMixin, ConfigMixin):
    @register_to_config
    def __init__(self, clip_preprocessor: dict[str, Any]) -> None:
        super().__init__()
        self.labels = nn.Parameter(compute_camera_labels())

    @torch.no_grad()
    def encode(self, inputs: NDArray[np.uint8], vae: Any, image_encoder: Any) -> dict[str, Tensor]:
        """Return the arguments of `forward` for the cropped and centered RGBA `inputs` (b, S, S, 4)."""
        images = composite_on_white(inputs)
        embedding = embed_clip_images(image_encoder, ImagePreprocessor(**self.config.clip_preprocessor)(images))
        return {"latents": encode_images(vae, to_normalized_tensor(images)), "embedding": embedding}

    def forward(self, latents: Tensor, embedding: Tensor) -> dict[str, Tensor]:
        image_count = len(self.labels)
        return {
            "latents": latents[:, None].expand(-1, image_count, -1, -1, -1),
            "labels": self.labels.float().expand(len(latents), -1, -1),
            "prompts": embedding[:, None, None].expand(-1, image_count, -1, -1),
        }
