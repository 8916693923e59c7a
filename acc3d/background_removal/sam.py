"""Segment Anything (Kirillov et al. 2023): mask prediction from point and box prompts."""

import math
import os
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor
from torch.nn import functional

from acc3d.background_removal.regions import Floats
from acc3d.devices import choose_device
from acc3d.models.checkpoint_loading import load_model
from acc3d.models.model_registry import SAM, locate_component

TOKEN_COUNT = 32 * 32  # a quarter of the count that SAM was trained with, at a fifth of the cost
MAX_GRID_SIZE = 64  # tokens per side, as in training
MASK_SIZE = 256  # pixels, of a mask's longer side
PIXEL_MEAN, PIXEL_STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
PROMPT_BATCH_SIZE = 4


class MaskPredictions(NamedTuple):
    logits: Floats  # (masks, rows, columns) with the photo's proportions, positive inside
    predicted_ious: Floats  # (masks,)


@cache
def _load_sam(device: str | None) -> Any:
    remedy = "Segmenting this image requires it. Set ACC3D_SAM to a local model directory, or give --mask or a cutout"
    model_directory = locate_component(os.environ.get("ACC3D_SAM", SAM), remedy, weights_file="model.safetensors")
    return load_model(transformers.SamModel, model_directory, torch.float32).to(choose_device(device))


def choose_token_grid(photo_size: tuple[int, int]) -> tuple[int, int]:
    """Return the row and column counts of a grid of about `TOKEN_COUNT` tokens, with the proportions of the photo."""
    width, height = photo_size
    scale = min(math.sqrt(TOKEN_COUNT / (width * height)), MAX_GRID_SIZE / max(photo_size))
    return max(1, round(height * scale)), max(1, round(width * scale))


def encode_pixels(encoder: Any, pixels: Tensor) -> Tensor:
    """Run SAM's image encoder on `pixels` (1, 3, H, W), whose sides may be any multiples of its patch size.

    Its own `forward` takes only the padded square that it was trained on. Here the position embedding is resized to
    the longer side, and cropped where the padding would be. The layers resize their relative embeddings themselves.
    """
    patches = encoder.patch_embed.projection(pixels)
    row_count, column_count = patches.shape[-2:]
    positions = functional.interpolate(encoder.pos_embed.movedim(-1, 1), max(row_count, column_count), mode="bicubic")
    tokens = (patches + positions[..., :row_count, :column_count]).movedim(1, -1).contiguous()
    for layer in encoder.layers:
        tokens = layer(tokens)
    return encoder.neck(tokens)


class Segmenter:
    """Encodes one photo once, so that each prompt runs only the decoder. Coordinates (x, y) are in [0, 1]."""

    @torch.no_grad()
    def __init__(self, photo: Image.Image, device: str | None = None) -> None:
        self.model = _load_sam(device)
        row_count, column_count = choose_token_grid(photo.size)
        patch_size, grid_size = self.model.config.vision_config.patch_size, max(row_count, column_count)
        resized_photo = photo.resize((column_count * patch_size, row_count * patch_size), Image.Resampling.BILINEAR)
        pixels = (torch.from_numpy(np.array(resized_photo)) / 255 - PIXEL_MEAN) / PIXEL_STD
        self.embedding = encode_pixels(self.model.vision_encoder, pixels.movedim(-1, 0)[None].to(self.model.device))

        token_indices = torch.stack(torch.meshgrid(torch.arange(column_count), torch.arange(row_count), indexing="xy"))
        token_centers = (token_indices.movedim(0, -1)[None] + 0.5) / grid_size  # (1, rows, columns, 2), as (x, y)
        self.positions = self.model.shared_image_embedding(token_centers.to(self.model.device)).movedim(-1, 1)
        # The prompt encoder takes pixels of the padded square.
        square_size = self.model.config.prompt_encoder_config.image_size
        self.prompt_scale = torch.tensor([column_count, row_count]) * square_size / grid_size
        self.mask_shape = [max(1, round(length * MASK_SIZE / max(photo.size))) for length in photo.size[::-1]]

    @torch.no_grad()
    def predict_masks(
        self, points: ArrayLike | None = None, point_labels: ArrayLike | None = None, boxes: ArrayLike | None = None
    ) -> MaskPredictions:
        """Return 3 masks for each of N prompts: `points` (N, P, 2) with `point_labels` (N, P), or `boxes` (N, 4).

        A true label marks a foreground point, which is the default.
        """
        if points is not None and point_labels is None:
            point_labels = np.ones(np.shape(points)[:-1])
        prompt_embeddings, no_mask_embedding = self.model.prompt_encoder(
            input_points=self._convert_prompt(points, self.prompt_scale),
            input_labels=self._convert_prompt(point_labels, torch.tensor(1)),
            input_boxes=self._convert_prompt(boxes, self.prompt_scale.tile(2)),
            input_masks=None,
        )
        outputs = [
            self.model.mask_decoder(
                self.embedding, self.positions, batch, no_mask_embedding[..., :1, :1], multimask_output=True
            )
            for batch in prompt_embeddings.split(PROMPT_BATCH_SIZE, 1)
        ]
        logits = torch.cat([output[0].flatten(1, 2) for output in outputs], 1)
        predicted_ious = torch.cat([output[1].flatten() for output in outputs])
        logits = functional.interpolate(logits, self.mask_shape, mode="bilinear")[0]
        return MaskPredictions(logits.cpu().numpy(), predicted_ious.cpu().numpy())

    def _convert_prompt(self, values: ArrayLike | None, scale: Tensor) -> Tensor | None:
        """Return `values` times `scale`, in the dtype of `scale`, as a batch of one image on the model's device."""
        if values is None:
            return None
        return (torch.tensor(np.asarray(values), dtype=scale.dtype) * scale)[None].to(self.model.device)
