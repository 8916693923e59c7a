"""Tiny stock diffusers models of single images, with random weights."""

import pytest

TINY_UNET_CONFIG = {
    "sample_size": 8,
    "block_out_channels": (8, 16),
    "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
    "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    "layers_per_block": 1,
    "norm_num_groups": 2,
}


def create_tiny_unet(**overrides):
    import torch
    from diffusers import UNet2DModel

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return UNet2DModel(**TINY_UNET_CONFIG | overrides).eval()


def save_tiny_unet2d(model_directory, scheduler=None, **unet_overrides):
    from diffusers import DDPMPipeline, DDPMScheduler

    DDPMPipeline(create_tiny_unet(**unet_overrides), scheduler or DDPMScheduler()).save_pretrained(model_directory)
    return model_directory


@pytest.fixture(scope="session")
def tiny_unet2d(tmp_path_factory):
    """Return the directory of a `DDPMPipeline` of 8 px images, with ε-prediction."""
    return save_tiny_unet2d(tmp_path_factory.mktemp("tiny-unet2d"))


@pytest.fixture(scope="session")
def tiny_consistency(tmp_path_factory):
    """Return the directory of a `ConsistencyModelPipeline` of 8 px images."""
    from diffusers import CMStochasticIterativeScheduler, ConsistencyModelPipeline

    model_directory = tmp_path_factory.mktemp("tiny-consistency")
    ConsistencyModelPipeline(create_tiny_unet(), CMStochasticIterativeScheduler()).save_pretrained(model_directory)
    return model_directory


@pytest.fixture(scope="session")
def tiny_resnet(tmp_path_factory):
    """Return the directory of a feature network that replaces `acc3d.metrics.distributions.RESNET`."""
    from transformers import ResNetConfig, ResNetForImageClassification

    model_directory = tmp_path_factory.mktemp("resnet")
    config = ResNetConfig(embedding_size=8, hidden_sizes=[8, 8, 8, 8], depths=[1] * 4, layer_type="basic", num_labels=5)
    ResNetForImageClassification(config).save_pretrained(model_directory)
    return model_directory
