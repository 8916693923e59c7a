"""Runs every command that uses a device on the fake device. `test_fake_device.py` starts it in a subprocess.

Arguments: the reference data's directory, then optionally the names of the scenarios to run. Later scenarios read the
outputs of earlier ones, in the working directory. Each one's traceback or operation count goes to `results.json`.
"""

import json
import sys
import traceback
from dataclasses import replace
from pathlib import Path
from unittest import mock

import layouts
import numpy as np
import pytest
import torch
import transformers
import trimesh
from fake_device import FakeDeviceTensor, register_fake_device
from PIL import Image
from safetensors.torch import save_file
from tiny_run import reduce_probe_and_sheet_costs

from acc3d import Acc3DPipeline
from acc3d.cli import main
from acc3d.diffusion.samplers import Sampler

TOY_IMAGE = Path(__file__).parents[1] / "data/examples/toy.png"
NEW_MODEL = [
    *("model=new", "network.size=32", "network.widths=[8,16]", "network.groups=2", "network.head_width=16"),
    *("network.latent_channels=4", "network.layers=1"),
]
ACT_MODEL = ["generator.size=8", "generator.widths=[8,16]", "generator.groups=2", "generator.head_width=8"]
SCENARIOS = {}


def register_scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def run_command(*arguments):
    assert main([str(argument) for argument in arguments]) == 0, f"{arguments} failed"


def get_era3d_options(shared):
    return ["--model", shared / "era3d/tiny-era3d", "--adapter", shared / "era3d/tiny-acc3d-lora"]


def create_stage_settings(*stages):
    settings = [f"{stage}.{setting}" for stage in stages for setting in ("steps=1", "batch_size=1", "accumulate=1")]
    return [f"stages=[{','.join(stages)}]", *settings]


@register_scenario
def reject_invalid_operations(shared):
    x = torch.ones(3, device="fake")
    assert (x * torch.tensor(2.0))[torch.tensor([0])].tolist() == [2]  # CUDA accepts CPU scalars and indices
    for operation in (
        lambda: x + torch.ones(3),
        lambda: torch.cat([torch.ones(3), x]),
        lambda: torch.ones(3)[x.long()],
        lambda: torch.nn.Linear(3, 1)(x),
        lambda: torch.zeros(()).add_(x.sum()),
    ):
        with pytest.raises(RuntimeError, match="found one on cpu"):
            operation()
    for operation in (x.double, lambda: torch.from_numpy(np.zeros(3)).to("fake")):
        with pytest.raises(TypeError, match="float64"):
            operation()
    with pytest.raises(RuntimeError, match="numpy"):
        x.numpy()


@register_scenario
def compute_float64_statistics(shared):
    from acc3d.metrics.distributions import compute_frechet_distance, compute_inception_score
    from acc3d.models.codec import PatchCodec

    images, features = torch.rand(2, 3, 8, 8), torch.randn(8, 2).to("fake")
    actual, expected = PatchCodec(2, 4).to("fake").fit(images.to("fake")), PatchCodec(2, 4).fit(images)
    torch.testing.assert_close(actual.analysis.cpu(), expected.analysis)
    assert compute_frechet_distance(features + 1, features) == pytest.approx(2)
    assert compute_inception_score(torch.zeros_like(features)) == pytest.approx(1)


@register_scenario
def infer_mini(shared):
    for device in ("cpu", "fake"):
        run_command("infer", TOY_IMAGE, "--model", "mini", "--no-mesh", "--device", device, "--out", device)
    assert json.loads(Path("fake/toy/report.json").read_text())["dtype"] == "float16"
    expected, actual = (np.asarray(Image.open(f"{device}/toy/views.png"), float) for device in ("cpu", "fake"))
    assert np.abs(actual - expected).mean() < 1


@register_scenario
def infer_era3d_with_lora(shared):
    run_command("infer", TOY_IMAGE, *get_era3d_options(shared), "--guidance", 2, "--no-mesh", "--out", "era3d")


@register_scenario
def train_every_stage(shared):
    run_command("render", "--shapes", 10, "--size", 32, "--rig", "level", "--workers", 1, "--out", "data")
    settings = [*NEW_MODEL, *create_stage_settings("teacher", "warmup", "edge"), "data.root=data", "data.held_out=2"]
    settings += ["edge.judge_second_step=1", "edge.distillation_weight=0.25", "edge.ema=0.9", "edge.target_ema=0.9"]
    run_command("train", *settings, "data.in_memory=true", "--out", "run")


@register_scenario
def measure_diversity(shared):
    run_command("diversity", TOY_IMAGE, "--model", "run", "--steps", 1, "--seeds", 2, "--out", "diversity")


@register_scenario
def train_and_resume_lora(shared):
    settings = [
        "model=run/teacher",
        "data.root=data",
        "data.held_out=0",
        "lora.rank=2",
        *create_stage_settings("warmup"),
    ]
    settings += ["warmup.steps=2", "precision=fp16", "gradient_checkpointing=true"]
    unscale_gradients = torch.amp.GradScaler.unscale_

    def unscale_in_float32(scaler, optimizer):
        """`GradScaler` inverts its scale in float64, except on a device that is named MPS."""
        with mock.patch.object(FakeDeviceTensor, "double", lambda tensor: tensor):
            unscale_gradients(scaler, optimizer)

    with mock.patch.object(torch.amp.GradScaler, "unscale_", unscale_in_float32):
        run_command("train", *settings, "--max-steps", 1, "--out", "lora")
        run_command("train", *settings, "--out", "lora")


@register_scenario
def train_era3d_teacher(shared):
    layouts.write_era3d(
        Path("era3d-data/object"), layouts.create_scene(0), image_size=32
    )  # with poses in float64 files
    settings = [f"model={shared}/era3d/tiny-era3d", "data.root=era3d-data", "data.held_out=0"]
    run_command("train", *settings, *create_stage_settings("teacher"), "--out", "era3d-teacher")


@register_scenario
def train_act_stage(shared):
    settings = ["model=run/teacher", "data.root=data", "data.held_out=0", *create_stage_settings("act", "lcm", "dmd2")]
    run_command("train", *settings, "precision=bf16", "--out", "view-act")


@register_scenario
def export_and_reload(shared):
    run_command("export", "run", "--half", "--out", "export")
    pipeline = Acc3DPipeline.from_pretrained("export")
    assert pipeline.device.type == "fake" and len(pipeline(TOY_IMAGE).images) == 12


@register_scenario
def offload_pipelines(shared):
    """Not sequential offload, which needs parameters of the class `nn.Parameter`."""
    from export_helpers import generate_images, save_image_teacher

    models = [shared / path for path in ("era3d/tiny-era3d", "wonder3d/tiny", "zero123plus/tiny")]
    for model in (*models, "run", save_image_teacher(Path("image-teacher"))):
        pipeline = Acc3DPipeline.from_pretrained(model, torch_dtype=torch.float32)
        options = {"num_inference_steps": 1, "guidance_scale": 1}
        expected = generate_images(pipeline, TOY_IMAGE, **options)
        pipeline.enable_model_cpu_offload(device="fake")
        assert np.abs(generate_images(pipeline, TOY_IMAGE, **options) - expected).max() < 1 / 255
        assert pipeline.unet.device.type == "cpu"


@register_scenario
def evaluate_model(shared):
    from acc3d.metrics import networks

    Path("meshes").mkdir()
    trimesh.creation.box((1, 0.6, 0.4)).export("meshes/box.glb")
    config = transformers.Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    transformers.Dinov2Model(config).save_pretrained("dino")
    weights, input_width = {}, 3
    for block, width in zip(networks.VGG_BLOCKS, (64, 128, 256, 512, 512), strict=True):
        for index in block:
            output_width = width if index == block[-1] else 4
            weights[f"features.{index}.weight"] = torch.randn(output_width, input_width, 3, 3) / 10
            weights[f"features.{index}.bias"], input_width = torch.ones(output_width), output_width
    save_file(weights, "vgg.safetensors")
    with mock.patch.multiple(networks, DINO="dino", hf_hub_download=lambda *_: "vgg.safetensors"):
        assert not networks.load_networks(["lpips", "features"], torch.device("fake"))[1].keys() - {"quality"}
        run_command("eval", "folder", "meshes", "--model", "run", "--size", 32, "--no-mesh", "--out", "benchmark")
    assert json.loads(Path("benchmark/results.json").read_text())["mean"]["lpips"] > 0


@register_scenario
def run_act_commands(shared):
    images = np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), dtype=np.uint8)
    np.savez("images.npz", images=images, labels=[0, 1] * 3)
    Image.fromarray(images[0]).save("image.png")
    Image.fromarray(images[1, ..., 0]).save("mask.png")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, layer_type="basic")
    transformers.ResNetForImageClassification(config).save_pretrained("resnet")
    settings = [*ACT_MODEL, "generator.classes=2", "act.steps=2", "act.batch_size=2", "act.penalty_every=1"]
    settings += ["augment.enabled=true", "augment.step=1", "augment.tau=1e-12"]
    for max_steps in (1, 2):  # the second call resumes
        run_command("act", "train", *settings, "--data", "images.npz", "--max-steps", max_steps, "--out", "act")
    run_command("act", "sample", "act", "--count", 2, "--steps", 2, "--out", "samples")
    run_command("act", "inpaint", "act", "image.png", "--mask", "mask.png", "--steps", 2, "--out", "inpainted.png")
    with mock.patch("acc3d.metrics.distributions.RESNET", "resnet"):
        run_command("act", "eval", "act", "--data", "images.npz", "--count", 4)


@register_scenario
def sample_and_score_image_model(shared):
    from diffusers import DDIMScheduler
    from tiny_image_models import save_tiny_unet2d

    save_tiny_unet2d("unet2d", DDIMScheduler(thresholding=True), in_channels=1, out_channels=1)
    for device in ("cpu", "fake"):
        options = ["--count", 1, "--steps", 2, "--eta", 1, "--device", device]
        run_command("sample", "--model", "unet2d", *options, "--out", f"{device}-samples")
    expected, actual = (np.asarray(Image.open(f"{device}-samples/0-000000.png"), int) for device in ("cpu", "fake"))
    assert np.abs(actual - expected).max() <= 1
    with mock.patch("acc3d.metrics.distributions.RESNET", "resnet"):
        run_command("eval", "folder", "images.npz", "--model", "unet2d", "--steps", 1, "--out", "image-scores")


@register_scenario
def run_benchmark(shared):
    from acc3d.bench.architectures import ERA3D

    unet_settings = ERA3D.dry_run_unet | {"block_out_channels": (32, 32), "sample_size": 4}
    architecture = replace(ERA3D, dry_run_unet=unet_settings)
    # FLOPs are counted on tensors with no data, which cannot wrap those of the fake device. test_bench.py checks them.
    with (
        mock.patch.dict("acc3d.bench.architectures.ARCHITECTURES", era3d=architecture),
        mock.patch.multiple("acc3d.bench.api", DRY_RUN=architecture.shrink_networks(), WARMUP_COUNT=0, REPEAT_COUNT=1),
        mock.patch("acc3d.bench.api.count_iteration_tflop", return_value=1.0),
        mock.patch("acc3d.bench.profiler.count_tflop", return_value=1.0),
        mock.patch("acc3d.bench.pipelines.count_tflop", return_value=1.0),
    ):
        run_command("bench", "--dry-run", "--train-size", 8)


@register_scenario
def run_doctor(shared):
    run_command("doctor", "--model", "run")


@register_scenario
def run_app_job(shared):
    from acc3d.app.model_tasks import ModelTasks

    Path("job/image").mkdir(parents=True)
    Path("job/image/toy.png").write_bytes(TOY_IMAGE.read_bytes())
    job = {"kind": "image", "seed": 0, "sampling_options": {}, "mesh_options": None, "warnings": []}
    model = {"model": "run", "adapter": None, "device": None, "fast_decode": False}
    assert len(ModelTasks().run_image_job(job, model, "job", "job/result")["views"]) == 12
    assert json.loads(Path("job/result/report.json").read_text())["device"] == "fake:0"


@register_scenario
def segment_photo(shared):
    from acc3d.background_removal import sam

    vision_config = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "global_attn_indexes": []}
    widths = {"vision_config": vision_config | {"mlp_dim": 8, "output_channels": 32, "num_pos_feats": 16}}
    widths |= {"prompt_encoder_config": {"hidden_size": 32}, "mask_decoder_config": {"hidden_size": 32, "mlp_dim": 8}}
    transformers.SamModel(transformers.SamConfig(**widths)).save_pretrained("sam")
    with mock.patch.dict("os.environ", ACC3D_SAM="sam"):
        segmenter = sam.Segmenter(Image.new("RGB", (64, 64)))
    assert segmenter.predict_masks([[[0.5, 0.5]]], [[True]], [[0.1, 0.1, 0.9, 0.9]]).logits.shape == (3, 256, 256)


@mock.patch("acc3d.training.validation.SHEET_OBJECT_COUNT", 1)
@mock.patch("acc3d.training.sampler_search.FEW_STEP_COUNTS", ())
@mock.patch("acc3d.training.validation.SECOND_STEP_FRACTIONS", (0.5,))
# Truncate a teacher's 40 sampling steps to 2.
@mock.patch.object(Sampler, "get_timesteps", lambda *args, original=Sampler.get_timesteps: original(*args)[:2])
def run_scenarios(shared, names):
    register_fake_device()
    reduce_probe_and_sheet_costs(pytest.MonkeyPatch())
    results = {}
    for name in names or SCENARIOS:
        FakeDeviceTensor.operation_count = 0
        try:
            SCENARIOS[name](shared)
            results[name] = {"operation_count": FakeDeviceTensor.operation_count}
        except (Exception, SystemExit, pytest.fail.Exception):
            results[name] = {"traceback": traceback.format_exc()}
    Path("results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    run_scenarios(Path(sys.argv[1]), sys.argv[2:])
