"""The methods of the worker process that keeps a model loaded and runs the jobs."""

import gc
import shutil
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from acc3d.app.errors import RequestError, attribute_errors
from acc3d.app.results import complete_result, mesh_directory
from acc3d.app.store import IMAGE_DIRECTORY, MASK_DIRECTORY, VIEWS_DIRECTORY
from acc3d.app.uploads import find_upload
from acc3d.errors import Acc3DError
from acc3d.inference import describe_pipeline, infer, load_pipeline
from acc3d.progress import report_progress
from acc3d.redaction import redact_paths
from acc3d.result_directory import REPORT_FILE

if TYPE_CHECKING:
    from acc3d.pipeline import Acc3DPipeline

SAMPLER_OPTIONS = ("steps", "guidance", "eta", "timesteps")


class ModelTasks:
    """Each `model` argument holds the keyword arguments of `load_pipeline`."""

    _loaded_model: "tuple[dict[str, Any], Acc3DPipeline] | None" = None

    def __init__(self) -> None:
        import_module("acc3d.pipeline")  # now, so that the worker's two threads never import torch at once

    def describe_model(self, model: dict[str, Any]) -> dict[str, Any]:
        """Load `model`, and return the fields of `ModelInfo`."""
        from acc3d.doctor import describe_full_size_cost
        from acc3d.models.model_registry import BUNDLED_MODELS

        pipeline = self._load_model(model)
        sampler, is_preview = pipeline.choose_sampler(), pipeline.name_or_path in BUNDLED_MODELS
        return {
            "name": pipeline.name_or_path,
            "description": redact_paths(describe_pipeline(pipeline, model["adapter"])),
            "image_size": pipeline.size,
            "is_preview": is_preview,
            "full_size_note": describe_full_size_cost(pipeline.device, "acc3d app") if is_preview else None,
            "defaults": {
                "steps": sampler.steps,
                "guidance": sampler.guidance,
                "eta": sampler.eta,
                "crop_size": pipeline.choose_crop_size(),
            },
        }

    def check_sampling_options(self, model: dict[str, Any], options: dict[str, Any]) -> None:
        """Raise `RequestError` for an invalid option. If `model` is not loaded, only general ranges are checked."""
        from acc3d.diffusion.samplers import Sampler

        loaded_model = self._loaded_model
        pipeline = loaded_model[1] if loaded_model and loaded_model[0]["model"] == model["model"] else None
        sampler_options = {}
        for name in filter(options.__contains__, SAMPLER_OPTIONS):
            sampler_options[name] = options[name]
            with attribute_errors(name):
                if pipeline:
                    pipeline.choose_sampler(**sampler_options).get_timesteps(pipeline.denoiser.schedule)
                elif name != "timesteps":
                    Sampler(**{name: options[name]})
        if pipeline:
            with attribute_errors("crop_size"):
                pipeline.choose_crop_size(options.get("crop_size"))

    def run_image_job(
        self, job: dict[str, Any], model: dict[str, Any], state_directory: str, result_directory: str
    ) -> dict[str, Any]:
        """Write the result to `result_directory`, and return the fields of `Outcome`."""
        try:
            pipeline = self._load_model(model)
        except Acc3DError as error:  # without the list of models, which a request cannot choose from
            raise RequestError(str(error).partition(". Choose ")[0], "model") from error
        output_directory = Path(result_directory).with_name("inference")
        image_path, mask_path = (find_upload(Path(state_directory, name)) for name in (IMAGE_DIRECTORY, MASK_DIRECTORY))
        if image_path is None:
            raise Acc3DError("the uploaded image was deleted from the server: submit it again")
        options = {name: value for name, value in job["sampling_options"].items() if name != "precision"}
        options |= {"mesh": False} if job["mesh_options"] is None else job["mesh_options"]
        try:
            infer(image_path, output_directory, model=pipeline, seed=job["seed"], mask=mask_path, **options)
        except Acc3DError:
            if not any(output_directory.glob(f"*/{REPORT_FILE}")):  # else only meshing failed, and the report says why
                raise
        next(output_directory.glob(f"*/{REPORT_FILE}")).parent.rename(result_directory)
        return complete_result(Path(result_directory), job)

    def run_views_job(self, job: dict[str, Any], state_directory: str, result_directory: str) -> dict[str, Any]:
        """Write the result to `result_directory`, and return the fields of `Outcome`."""
        shutil.copytree(Path(state_directory, VIEWS_DIRECTORY), result_directory)
        mesh_directory(Path(result_directory), job["mesh_options"])
        return complete_result(Path(result_directory), job)

    def _load_model(self, model: dict[str, Any]) -> "Acc3DPipeline":
        if self._loaded_model is None or self._loaded_model[0] != model:
            report_progress("load")
            if self._loaded_model:
                self._loaded_model = None  # two full-size models would not fit in most machines
                gc.collect()
            pipeline = load_pipeline(**model)
            self._loaded_model = (model | {"model": model["model"] or pipeline.name_or_path}, pipeline)
        return self._loaded_model[1]
