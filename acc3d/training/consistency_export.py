"""Loading and export of the checkpoints of `acc3d act train`, which hold a whole model and have no base model."""

import json
from pathlib import Path

from diffusers import CMStochasticIterativeScheduler, ConsistencyModelPipeline

from acc3d.backbones.consistency import ACT_RECORD_FILE, ACT_RECORD_VERSION, ConsistencyBackbone
from acc3d.models.checkpoint_loading import suppress_library_logging
from acc3d.models.consistency_unet import GeneratorConfig, build_unet
from acc3d.training import checkpoints


def load_consistency_backbone(checkpoint_path: Path) -> ConsistencyBackbone:
    """Return the trained model of a checkpoint, on the CPU."""
    unet = build_unet(GeneratorConfig(**checkpoints.Checkpoint.read(checkpoint_path).config["generator"]))
    unet.load_state_dict(checkpoints.read_trained_weights(checkpoint_path))
    return ConsistencyBackbone(unet.requires_grad_(False), CMStochasticIterativeScheduler())


def save_consistency_pipeline(checkpoint_path: Path, output_directory: Path, half: bool) -> None:
    """Write a stock `ConsistencyModelPipeline`, and the class name of each label."""
    backbone = load_consistency_backbone(checkpoint_path)
    with suppress_library_logging():
        unet = backbone.unet.half() if half else backbone.unet
        ConsistencyModelPipeline(unet, backbone.scheduler).save_pretrained(output_directory)
    class_names = checkpoints.Checkpoint.read(checkpoint_path).config.get("class_names", [])
    record = {"version": ACT_RECORD_VERSION, "class_names": class_names}
    (output_directory / ACT_RECORD_FILE).write_text(json.dumps(record))
