"""The code that exports carry, and loading them where acc3d is not installed."""

import ast
import os
import subprocess
import sys
import uuid
from importlib import import_module
from textwrap import dedent

import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler
from export_helpers import create_lora_run, generate_images, load_pipeline

from acc3d import Acc3DError, Acc3DPipeline, export
from acc3d.backbones.registry import list_backbones
from acc3d.bundle import build_class_source, build_pipeline_source
from acc3d.models.adapter import read_adapter
from acc3d.sampling import MultiViewPipeline
from acc3d.source_bundler import build_standalone_source

DIFFUSERS_DEPENDENCIES = {"diffusers", "huggingface_hub", "numpy", "PIL", "safetensors", "torch"}
USER_PACKAGE = {
    "__init__": "from .network import Network\nfrom .constants import GAIN\n__all__ = ['Network', 'GAIN']",
    "constants": "GAIN = 0.5; UNUSED = 1",
    "network": """
        from __future__ import annotations
        import torch
        from diffusers import ConfigMixin, ModelMixin
        from diffusers.configuration_utils import register_to_config
        from .constants import GAIN as OUTPUT_GAIN

        class Network(ModelMixin, ConfigMixin):
            @register_to_config
            def __init__(self, sample_size: int = 16, out_channels: int = 3):
                super().__init__()
                self.mix = torch.nn.Conv2d(3, 3, 1)

            def forward(self, x):
                return OUTPUT_GAIN * self.mix(x)
    """,
    "backbone": """
        import einops
        from acc3d.backbones.base import Backbone
        from acc3d.bundle import loader_only
        from acc3d.diffusion.denoiser import NetworkOutput
        from . import GAIN, Network

        class MyBackbone(Backbone):
            name, rig, image_size = "mine", None, 16
            component_classes, lora_targets = (Network,), ("mix",)

            @classmethod
            @loader_only
            def matches_directory(cls, model_directory, model_index):
                import acc3d.training
                return einops is None

            def decode_latents(self, latents):
                return (GAIN * latents).sigmoid().movedim(-3, -1)

            def run_network(self, network, x, t, condition, noise, return_features):
                return NetworkOutput(network(x[:, 0])[:, None])

        if __name__ == "__main__":
            import acc3d
    """,
}
STANDALONE_SCRIPT = """
import os, sys
package_name, image_path, *directories = sys.argv[1:]
for name in ("acc3d", "peft", "einops", "trimesh", package_name):
    sys.modules[name] = None
import numpy, torch
from diffusers import DiffusionPipeline

# All are loaded before any is saved, since diffusers runs their code in one module.
pipelines = [DiffusionPipeline.from_pretrained(f"{path}/teacher", trust_remote_code=True) for path in directories]
for path, pipeline in zip(directories, pipelines):
    if os.path.isdir(f"{path}/adapter"):
        pipeline.load_lora_weights(f"{path}/adapter")
    pipeline.save_pretrained(f"{path}/resaved")
for path in directories:
    pipeline = DiffusionPipeline.from_pretrained(f"{path}/resaved", trust_remote_code=True)
    image = image_path if pipeline.backbone.rig else None
    result = pipeline(image, generator=torch.Generator().manual_seed(0), output_type="np")
    numpy.save(f"{path}/images.npy", result.images)
"""


@pytest.fixture
def create_package(tmp_path, monkeypatch):
    """Return a function that writes an importable package from its modules' sources, and returns its name."""

    def write_package(sources):
        name = f"package_{uuid.uuid4().hex}"
        (tmp_path / "packages" / name).mkdir(parents=True)
        for module_name, source in ({"__init__": ""} | sources).items():
            (tmp_path / "packages" / name / f"{module_name}.py").write_text(dedent(source) + "\n")
        monkeypatch.syspath_prepend(tmp_path / "packages")
        return name

    return write_package


def test_exports_load_merge_and_save_without_acc3d(model_directories, create_package, toy_image, tmp_path):
    package_name = create_package(USER_PACKAGE)
    module = import_module(f"{package_name}.backbone")
    scheduler = DDIMScheduler(clip_sample=False, set_alpha_to_one=False, prediction_type="sample")
    Acc3DPipeline.from_backbone(module.MyBackbone(module.Network(), scheduler)).save_pretrained(tmp_path / "mine")
    teachers = [*model_directories.items(), (module.MyBackbone, tmp_path / "mine")]

    expected_images = {}
    for index, (backbone, teacher_directory) in enumerate(teachers):
        directory, pipeline = tmp_path / str(index), load_pipeline(teacher_directory, backbone=backbone)
        pipeline.save_pretrained(directory / "teacher")
        if pipeline.choose_sampler().is_teacher:
            create_lora_run(directory, teacher_directory, teacher=pipeline, base=str(teacher_directory))
            pipeline.load_lora_weights(export(directory, directory / "adapter", adapter=True, backbone=backbone))
            assert read_adapter(directory / "adapter").backbone_name == pipeline.config.backbone_name
        expected_images[directory] = generate_images(pipeline, toy_image)
    command = [sys.executable, "-c", STANDALONE_SCRIPT, package_name, toy_image, *expected_images]
    subprocess.run(command, check=True, cwd=tmp_path, env=os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")})

    for (backbone, _), (directory, expected) in zip(teachers, expected_images.items(), strict=True):
        assert np.abs(np.load(directory / "images.npy") - expected).max() < 1e-4, backbone
        assert not load_pipeline(directory / "resaved", backbone=backbone).choose_sampler().is_teacher
        for path in (directory / "teacher").rglob("*.py"):
            assert (directory / "resaved" / path.relative_to(directory / "teacher")).read_text() == path.read_text()


def test_every_backbone_bundles_with_only_diffusers_dependencies():
    """One bundle also proves that no two backbones' names collide, when diffusers runs their exports in one module."""
    backbones = list_backbones().values()
    component_classes = [cls for backbone in backbones for cls in backbone.component_classes]
    source = build_standalone_source(MultiViewPipeline, *backbones, *component_classes)
    nodes = list(ast.walk(ast.parse(source, feature_version=(3, 12))))
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert {name.partition(".")[0] for name in modules} - sys.stdlib_module_names <= DIFFUSERS_DEPENDENCIES
    assert "def load_components" not in source and "def write_adapter" not in source


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def zero_objects(): pass", "the name zero_objects has another meaning"),
        ("class Image: pass", "the name Image has another meaning"),
        ("from os import replace\nFUNCTION = replace", "the name replace has another meaning"),
        ("def max(): pass", "the name max has another meaning"),
        ("def helper():\n    from acc3d.errors import Acc3DError", "at module level"),
        ("from acc3d import errors\nERROR = errors.Acc3DError", "at module level"),
        ("from acc3d.errors import *", "at module level"),
        ("from acc3d.bundle import loader_only\n@loader_only\ndef load(): pass\nLOADER = load", "load is @loader_only"),
    ],
)
def test_code_that_cannot_be_bundled_is_refused(create_package, source, message):
    name = create_package({"mine": f"from acc3d.backbones.base import Backbone\n{source}\nclass Mine(Backbone): pass"})
    with pytest.raises(Acc3DError, match=message):
        build_pipeline_source(MultiViewPipeline, import_module(f"{name}.mine").Mine)


def test_local_class_is_refused():
    class Local(torch.nn.Module):
        pass

    with pytest.raises(Acc3DError, match="at the top level of its module"):
        build_class_source(Local)
