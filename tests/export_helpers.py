"""Tiny teachers of each backbone, and runs that are written without training."""

import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

from acc3d import Acc3DPipeline
from acc3d.diffusion.samplers import create_student_sampler
from acc3d.models.versions import compute_fingerprint
from acc3d.training.checkpoints import Checkpoint
from acc3d.training.provenance import copy_model

STUDENT_SAMPLER = create_student_sampler(800, 123)
STUDENT_CROP_SIZE = 13


def save_image_teacher(directory, seed=0, **options):
    torch.manual_seed(seed)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    unet = UNet2DModel(sample_size=16, layers_per_block=1, norm_num_groups=2, **blocks, **options)
    DDPMPipeline(unet, DDPMScheduler()).save_pretrained(directory)
    return directory


def load_pipeline(model, **options):
    return Acc3DPipeline.from_pretrained(model, device="cpu", **options)


def generate_images(pipeline, image_path, **options):
    image = image_path if pipeline.backbone.rig else None
    return pipeline(image, generator=torch.Generator().manual_seed(0), **{"output_type": "np"} | options).images


def create_lora_run(run_directory, model, backbone=None, *, base="./base", teacher=None):
    """Write a run whose only checkpoint holds a random LoRA of rank 1 for `model`, whose pipeline is `teacher`."""
    teacher, generator = teacher or load_pipeline(model, backbone=backbone), torch.Generator().manual_seed(1)
    state = {}
    for name, layer in teacher.unet.named_modules():
        is_target = f".{name}".endswith(tuple(f".{target}" for target in teacher.backbone.lora_targets))
        if is_target and isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
            shape = layer.weight.shape
            for factor, factor_shape in (("A", (1, *shape[1:])), ("B", (shape[0], *[1] * (len(shape) - 1)))):
                state[f"network/{name}.lora_{factor}.default.weight"] = 0.1 * torch.randn(
                    factor_shape, generator=generator
                )
    config = {"model": str(model), "lora": {"rank": 1, "alpha": 1}, "edge": {"steps": 3}}
    fingerprint = compute_fingerprint(teacher.unet.state_dict())
    details = {"sampler": STUDENT_SAMPLER, "backbone_name": teacher.config.backbone_name}
    Checkpoint("edge", 3, {}, base, fingerprint, config, STUDENT_CROP_SIZE, **details).save(run_directory, state)
    if base == "./base":
        copy_model(str(model), run_directory / "base")
    return run_directory
