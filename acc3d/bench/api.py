"""`acc3d bench`: profile the baseline and the optimized pipeline sequentially, in one process."""

import gc
import logging
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from PIL import Image

from acc3d.bench.architectures import Architecture, get_architecture
from acc3d.bench.networks import DRY_RUN, FULL_SIZE, RANDOM_VAE, REAL_VAE, Checkpoint, write_checkpoint
from acc3d.bench.pipelines import (
    PipelineResults,
    Workload,
    create_workload,
    load_baseline,
    run_baseline,
    run_optimized_pipeline,
)
from acc3d.bench.profiler import StageProfiler
from acc3d.bench.training import count_iteration_tflop, load_single_object_config, run_iteration
from acc3d.cameras import ROTATIONS
from acc3d.devices import choose_device, describe_device, get_default_dtype, select_dtype
from acc3d.diffusion.samplers import Sampler
from acc3d.errors import Acc3DError
from acc3d.images import open_cutout
from acc3d.inference import load_pipeline
from acc3d.pipeline import Acc3DPipeline
from acc3d.render.raycast import Scene
from acc3d.render.rigs import fit_to_level_rig
from acc3d.synthetic.shapes import generate_shape

logger = logging.getLogger(__name__)

MIN_FREE_MEMORY_GB = 11  # for the baseline's full-size networks in float32
MIN_FREE_DISK_GB = 4  # for the full-size checkpoint
WARMUP_COUNT, REPEAT_COUNT = 2, 5  # on a GPU
MAX_AGREEMENT_DB = 99.0  # reported for identical outputs


def time_pipeline(
    image: str | Path | None = None,
    *,
    backbone: str = FULL_SIZE.backbone_class.name,
    steps: int = 2,
    device: str | None = None,
    precision: str | None = None,
    vae: str | Path = REAL_VAE,
    whole: bool = False,
    compiled: bool = False,
    preset: str = "era3d-fast",
    train_size: int | None = None,
    dry_run: bool = False,
) -> dict[str, Any]:
    """Profile full-size inference against the authors' pipeline, and count a training iteration of `preset` on Era3D.

    `image` is an RGBA cutout, by default a render of a generated shape. `precision` is that of acc3d's pipeline; the
    baseline runs in float32 and in the device's fastest dtype. On a CPU, the baseline's repeated encoder and decoder
    passes are extrapolated, unless `whole` is set; a GPU always runs every stage in full, after warmup. `train_size`
    also runs one training iteration, on images of that size in pixels. `dry_run` runs the GPU procedure on tiny
    networks, so its measurements are not meaningful.
    """
    torch_device, config = choose_device(device), load_single_object_config(preset)
    architecture, training_architecture = get_architecture(backbone), FULL_SIZE
    if dry_run:
        architecture, training_architecture, vae = architecture.shrink_networks(), DRY_RUN, RANDOM_VAE
    cutout = _render_default_input() if image is None else open_cutout(image)
    Sampler(steps=steps)  # this and the next line validate their arguments
    select_dtype(torch_device, precision, 0)
    if train_size is not None:
        training_architecture.validate_train_size(train_size)
    if not dry_run:
        _require_free_resources(torch_device)

    warm_up = dry_run or torch_device.type != "cpu"
    warmup_count, repeat_count = (WARMUP_COUNT, REPEAT_COUNT) if warm_up else (0, 1)
    report: dict[str, Any] = {
        "version": 1,
        "hardware": describe_device(torch_device),
        "torch": torch.__version__,
        "backbone": backbone,
        "steps": steps,
        "vae": str(vae),
        "dry_run": dry_run,
        "scaled": not (whole or warm_up),
        "compiled": compiled,
    }
    with torch.random.fork_rng(devices=[]), tempfile.TemporaryDirectory(prefix="acc3d-bench-") as temporary_directory:
        torch.default_generator.manual_seed(0)
        logger.info("Writing %s with random weights to a temporary directory", backbone)
        checkpoint = write_checkpoint(architecture, vae, Path(temporary_directory))
        profiler = StageProfiler("ours", torch_device, max(warmup_count, compiled), repeat_count)
        workload, results = _time_optimized_pipeline(checkpoint, cutout, precision, profiler, report)
        baseline_results = _time_baselines(
            architecture,
            checkpoint,
            workload,
            lambda name: StageProfiler(name, torch_device, warmup_count, repeat_count),
            torch_device,
            report,
        )
        report["agreement_db"] = compute_agreement(results, baseline_results)
        gc.collect()
        logger.info("Counting the FLOPs of a training iteration of %s", preset)
        report |= {"train_preset": preset, "train_tflop": count_iteration_tflop(training_architecture, config)}
        if train_size is not None:
            logger.info("Running a training iteration at %d px", train_size)
            report["train_run"] = run_iteration(training_architecture, config, train_size, torch_device)
    return report


def _require_free_resources(device: torch.device) -> None:
    free_gb = psutil.virtual_memory().available / 1e9
    if device.type == "cpu" and free_gb < MIN_FREE_MEMORY_GB:
        raise Acc3DError(
            f"the baseline needs {MIN_FREE_MEMORY_GB} GB of free memory, but only {free_gb:.1f} GB is available"
        )
    free_gb = shutil.disk_usage(tempfile.gettempdir()).free / 1e9
    if free_gb < MIN_FREE_DISK_GB:
        raise Acc3DError(
            f"the full-size checkpoint needs {MIN_FREE_DISK_GB} GB in {tempfile.gettempdir()}, but only "
            f"{free_gb:.1f} GB is free: set TMPDIR to another directory"
        )


def _time_optimized_pipeline(
    checkpoint: Checkpoint, cutout: Image.Image, precision: str | None, profiler: StageProfiler, report: dict[str, Any]
) -> tuple[Workload, PipelineResults]:
    """Load `checkpoint` as `acc3d infer` does, profile it, and add the measurements to `report`."""
    gc.collect()
    (model_directory, adapter_directory), device = checkpoint, str(profiler.device)
    start_time = time.perf_counter()
    if report["compiled"]:  # as a server would load it, with all weights in memory
        pipeline = Acc3DPipeline.from_pretrained(
            model_directory, adapter=adapter_directory, device=device, precision=precision
        )
        pipeline.compile()
    else:
        pipeline = load_pipeline(model_directory, adapter_directory, device, False, precision)
    report["load_seconds"] = time.perf_counter() - start_time
    workload = create_workload(pipeline, cutout, report["steps"])
    logger.info("Timing acc3d's pipeline")
    results = run_optimized_pipeline(pipeline, workload, profiler)
    report |= {"dtype": _get_dtype_name(pipeline.unet.dtype), "size": pipeline.size, "view_count": len(results.images)}
    report["ours"] = profiler.build_report()
    report["infer_tflop"] = report["ours"]["total"]["tflop"]
    return workload, results


def _time_baselines(
    architecture: Architecture,
    checkpoint: Checkpoint,
    workload: Workload,
    create_profiler: Callable[[str], StageProfiler],
    device: torch.device,
    report: dict[str, Any],
) -> PipelineResults:
    """Add the baseline's measurements to `report`, and return its results in float32.

    A second dtype is timed only where the hardware implements it, since an emulated one is slower than float32.
    """
    usages, results = {}, {}
    for dtype in dict.fromkeys([torch.float32, get_default_dtype(device)]):
        gc.collect()
        name = _get_dtype_name(dtype)
        logger.info("Timing the baseline in %s%s", name, " (minutes, on a CPU)" * report["scaled"])
        backbone, profiler = load_baseline(architecture, checkpoint, device, dtype), create_profiler(name)
        results[name] = run_baseline(architecture, backbone, workload, profiler, is_full_run=not report["scaled"])
        usages[name] = profiler.build_report()
        del backbone
    report |= compare_baselines(usages, report["ours"])
    return results["float32"]


def compare_baselines(usages: dict[str, Any], optimized_usage: dict[str, Any]) -> dict[str, Any]:
    """Return the report's entries for the baseline's `usages`, which are keyed by the name of a dtype."""
    speedups = {name: usage["total"]["seconds"] / optimized_usage["total"]["seconds"] for name, usage in usages.items()}
    fastest_name = min(speedups, key=speedups.__getitem__)
    return {
        "baseline_dtype": fastest_name,
        "baseline": usages[fastest_name],
        "baseline_float32": usages["float32"],
        "speedup": speedups[fastest_name],
        "speedup_float32": speedups["float32"],
    }


def _get_dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def compute_agreement(optimized_results: PipelineResults, baseline_results: PipelineResults) -> dict[str, float]:
    """Return the SNR of the sampled latents and the PSNR of the 8-bit images against the baseline, in dB."""

    def compute_decibels(power: float, error: float) -> float:
        return MAX_AGREEMENT_DB if error == 0 else float(np.minimum(10 * np.log10(power / error), MAX_AGREEMENT_DB))

    baseline_pixels = np.array(baseline_results.images)  # fewer images, if its decoding was extrapolated
    pixel_errors = np.array(optimized_results.images[: len(baseline_pixels)], np.float32) - baseline_pixels
    power, error = (
        float(x.square().mean())
        for x in (baseline_results.latents, optimized_results.latents - baseline_results.latents)
    )
    return {
        "latents": compute_decibels(power, error),
        "pictures": compute_decibels(255**2, float(np.mean(pixel_errors**2))),
    }


def _render_default_input() -> Image.Image:
    buffers = fit_to_level_rig(Scene.from_mesh(generate_shape(0, 0))).render_view(ROTATIONS[0], 512)
    return Image.fromarray(buffers.to_rgba(buffers.colors))
