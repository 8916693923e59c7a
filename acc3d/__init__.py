"""Two-step multi-view diffusion: distill a model, and convert one image to 12 views and a mesh."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Imported on first use, so that meshing and rendering never load a diffusion library.
_EXPORT_MODULES = {
    "Acc3DError": "acc3d.errors",
    "Acc3DPipeline": "acc3d.pipeline",
    "Views": "acc3d.views",
    "benchmark": "acc3d.evaluate.api",
    "check_dataset": "acc3d.data_validation.api",
    "compare_runs": "acc3d.comparison",
    "cut_out": "acc3d.background_removal.api",
    "diagnose_environment": "acc3d.doctor",
    "export": "acc3d.training.export",
    "infer": "acc3d.inference",
    "launch_app": "acc3d.app.server",
    "measure_diversity": "acc3d.diversity",
    "mesh_views": "acc3d.reconstruct.api",
    "render_dataset": "acc3d.render.dataset",
    "sample": "acc3d.image_samples",
    "time_pipeline": "acc3d.bench.api",
    "train": "acc3d.training.run",
    "train_sweep": "acc3d.training.sweep",
    "view_mesh": "acc3d.app.viewer",
}
__all__ = list(_EXPORT_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'acc3d' has no attribute {name!r}")
    return getattr(import_module(_EXPORT_MODULES[name]), name)
