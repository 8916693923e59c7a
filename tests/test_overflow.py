"""Encoders and decoders whose activations overflow float16."""

import copy

import numpy as np
import pytest
import torch

from acc3d import Acc3DError, Acc3DPipeline
from acc3d.bench.flops import count_tflop
from acc3d.models.codec import PatchCodec
from acc3d.models.latents import decode_latents, encode_images


@pytest.fixture(scope="module")
def pipeline(tiny_era3d):
    return Acc3DPipeline.from_pretrained(tiny_era3d, device="cpu", torch_dtype=torch.float16)


def amplify_layer(layer):
    """Scale the weights to the limit of float16. A normalization follows, so float32 outputs keep their range."""
    layer.weight.copy_(layer.weight.float() * (6e4 / layer.weight.abs().max().item()))


@pytest.mark.parametrize(
    ("submodule", "run_codec", "shape"),
    [("decoder", decode_latents, (2, 4, 4, 4)), ("encoder", encode_images, (2, 3, 32, 32))],
)
def test_overflowing_vae_is_rerun_in_float32(pipeline, submodule, run_codec, shape):
    vae, inputs = copy.deepcopy(pipeline.vae), torch.randn(shape, generator=torch.Generator().manual_seed(0))
    amplify_layer(getattr(vae, submodule).conv_in)
    assert getattr(vae, submodule)(inputs.half()).isnan().any()
    torch.testing.assert_close(run_codec(vae, inputs), run_codec(copy.deepcopy(vae).float(), inputs), atol=1e-4, rtol=0)
    assert vae.dtype == torch.float16


def test_overflowing_image_encoder_is_rerun_in_float32(pipeline):
    encoder, inputs = copy.deepcopy(pipeline.image_encoder), np.full((1, 32, 32, 4), 255, np.uint8)
    amplify_layer(encoder.vision_model.embeddings.patch_embedding)
    actual, expected = (
        pipeline.conditioner.encode(inputs, pipeline.vae, model)["embedding"]
        for model in (encoder, copy.deepcopy(encoder).float())
    )
    torch.testing.assert_close(actual, expected)


def test_only_overflowing_samples_are_rerun():
    codec, calls = PatchCodec(patch_size=1, latent_channels=2).requires_grad_(False).half(), []
    codec.synthesis.fill_(1)
    original_decode = codec.decode
    codec.decode = lambda latents: calls.append((len(latents), latents.dtype)) or original_decode(latents)
    latents = torch.tensor([[-0.5, -0.5], [7e4, -7e4 - 1.5], [0, -2]])[..., None, None]
    assert decode_latents(codec, latents[::2])[:, 0, 0, 0].tolist() == [0.5, 0]
    assert calls == [(2, torch.float16)]
    assert decode_latents(codec, latents)[:, 0, 0, 0].tolist() == [0.5, 0.25, 0]
    assert calls[1:] == [(3, torch.float16), (1, torch.float32)]


def test_flop_count_passes_overflow_check(pipeline):
    latents, float32_vae = torch.zeros(1, 4, 4, 4), copy.deepcopy(pipeline.vae).float()
    assert (
        count_tflop(lambda: decode_latents(pipeline.vae, latents))
        == count_tflop(lambda: decode_latents(float32_vae, latents))
        > 0
    )


def test_nan_latents_raise_with_remedy(pipeline):
    with pytest.raises(Acc3DError, match=r"torch_dtype=torch\.float32"):
        pipeline.postprocess_latents(torch.full((1, 4, 4, 4), torch.nan))
