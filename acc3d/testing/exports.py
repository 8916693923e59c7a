"""The contract of an export: plain diffusers loads it, where neither acc3d nor the backbone's package is installed."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from acc3d.pipeline import Acc3DPipeline
from acc3d.testing.random_data import create_random_cutout

UNAVAILABLE_PACKAGES = ("acc3d", "einops", "scipy", "trimesh")  # diffusers does not depend on them
STEP_COUNT = 2
MAX_PIXEL_ERROR = 1e-3
SAMPLING_SCRIPT = f"""
import sys
from pathlib import Path

sys.modules.update(dict.fromkeys(sys.argv[1:]))
import numpy, torch
from diffusers import DiffusionPipeline

for directory in Path().glob("model-*"):
    pipeline = DiffusionPipeline.from_pretrained(directory, trust_remote_code=True)
    image_path = "input.png" if pipeline.backbone.rig else None
    output = pipeline(image_path, {STEP_COUNT}, torch.Generator().manual_seed(0), output_type="np")
    numpy.save(directory / "images.npy", output.images)
"""


def check_standalone_exports(*pipelines: Acc3DPipeline) -> None:
    """Each float32 CPU pipeline, once saved, generates the same images in a process that cannot import its code."""
    own_packages = {pipeline.backbone_class.__module__.partition(".")[0] for pipeline in pipelines} - {"__main__"}
    with TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        create_random_cutout(0).save(directory / "input.png")
        for index, pipeline in enumerate(pipelines):
            pipeline.save_pretrained(directory / f"model-{index}")
        environment = os.environ | {"HF_MODULES_CACHE": str(directory / "modules")}
        command = [sys.executable, "-c", SAMPLING_SCRIPT, *UNAVAILABLE_PACKAGES, *own_packages]
        result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True, check=False)
        assert result.returncode == 0, f"an export does not run without acc3d:\n{result.stderr}"
        for index, pipeline in enumerate(pipelines):
            image_path = directory / "input.png" if pipeline.backbone.rig else None
            expected = pipeline(image_path, STEP_COUNT, torch.Generator().manual_seed(0), output_type="np").images
            error = np.abs(np.load(directory / f"model-{index}/images.npy") - expected).max()
            assert error < MAX_PIXEL_ERROR, f"the export of {pipeline.backbone_class.__name__} differs by {error:.3g}"
