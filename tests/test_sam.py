"""SAM runs on a smaller token grid than it was trained with. On the original grid it equals transformers' model."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from acc3d.background_removal import sam


@pytest.fixture
def tiny_sam(monkeypatch):
    vision_config = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1, "global_attn_indexes": [1]}
    config = transformers.SamConfig(
        vision_config=vision_config | {"mlp_dim": 8, "output_channels": 32, "num_pos_feats": 16},
        prompt_encoder_config={"hidden_size": 32},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 8},
    )
    model, generator = transformers.SamModel(config).eval().requires_grad_(False), torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.normal_(std=0.5, generator=generator)
    monkeypatch.setattr(sam, "_load_sam", lambda device: model)
    return model


def test_original_grid_matches_transformers(tiny_sam, monkeypatch):
    monkeypatch.setattr(sam, "TOKEN_COUNT", 64 * 64)
    rgb = np.random.default_rng(0).integers(0, 256, (1024, 1024, 3), np.uint8)
    segmenter = sam.Segmenter(Image.fromarray(rgb))
    pixels = (torch.from_numpy(rgb) / 255 - sam.PIXEL_MEAN) / sam.PIXEL_STD
    embedding = tiny_sam.get_image_embeddings(pixels.movedim(-1, 0)[None])
    points, boxes = torch.tensor([[[0.2, 0.7], [0.6, 0.1]]]), torch.tensor([[0.1, 0.2, 0.9, 0.6]])
    labels = torch.tensor([[1, 0]])
    for arguments, reference_arguments in (
        ({"points": points}, {"input_points": 1024 * points[None]}),
        (
            {"points": points, "point_labels": labels > 0},
            {"input_points": 1024 * points[None], "input_labels": labels[None]},
        ),
        ({"boxes": boxes}, {"input_boxes": 1024 * boxes[None]}),
    ):
        actual = segmenter.predict_masks(**{name: value.tolist() for name, value in arguments.items()})
        expected = tiny_sam(image_embeddings=embedding, **reference_arguments)
        np.testing.assert_allclose(actual.logits, expected.pred_masks[0, 0], atol=1e-3, rtol=1e-4)
        np.testing.assert_allclose(actual.predicted_ious, expected.iou_scores[0, 0], atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    ("photo_size", "token_grid", "mask_shape"),
    [((16, 16), (32, 32), (256, 256)), ((1024, 768), (28, 37), (192, 256)), ((2, 1024), (64, 1), (256, 1))],
)
def test_masks_keep_the_proportions_of_the_photo(photo_size, token_grid, mask_shape, tiny_sam):
    segmenter = sam.Segmenter(Image.new("RGB", photo_size))
    assert segmenter.embedding.shape[-2:] == token_grid
    assert segmenter.predict_masks(points=[[[0.5, 0.5]]] * 5).logits.shape == (15, *mask_shape)
