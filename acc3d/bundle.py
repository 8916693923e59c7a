"""Saving a pipeline together with its code, so that diffusers loads it where acc3d is not installed.

A Hub download fetches one Python file per class, so each file must be self-contained. It is a concatenation of the
class's module and of the modules that it imports from acc3d or from its own package. Those imports must have the form
`from package.module import name`, at module level. Functions marked `@loader_only` are left out, with their imports.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from acc3d.source_bundler import build_standalone_source

FORMAT_VERSION = 3
INDEX_FILE = "model_index.json"
LIBRARY_NAMES = ("diffusers", "transformers")  # whose classes are referenced, and not bundled


def loader_only[Function: Callable[..., Any]](function: Function) -> Function:
    """Mark a function or method that only acc3d's loader calls. It is not bundled, so it may use any library."""
    return function


def build_class_source(cls: type, pipeline_class: type | None = None) -> str:
    """Return the file that defines `cls` in an export. With `pipeline_class`, `cls` is that pipeline's backbone.

    The file stores its own text in `cls` when it runs, for saving again: diffusers copies the files of all local
    exports to one cache path, so `inspect` would return the source of the export that was loaded last.
    """
    if bundled_source := vars(cls).get("_bundled_source"):
        return str(bundled_source)
    footer = ["import pathlib", "", f'{cls.__name__}._bundled_source = pathlib.Path(__file__).read_text("utf-8")']
    if pipeline_class:
        footer.append(f"{pipeline_class.__name__}.backbone_class = {cls.__name__}")
    source = build_standalone_source(*filter(None, (pipeline_class, cls)))
    return "\n".join([source, "", *footer, ""])


def build_pipeline_source(pipeline_class: type, backbone_class: type) -> str:
    return build_class_source(backbone_class, pipeline_class)


def bundle_code(model_directory: Path, pipeline_class: type, backbone_class: type, components: dict[str, Any]) -> None:
    """Write the code of a saved pipeline and of its own components, and reference it in `model_index.json`."""
    model_index = json.loads((model_directory / INDEX_FILE).read_text())
    model_index.pop("_name_or_path", None)
    (model_directory / "pipeline.py").write_text(build_pipeline_source(pipeline_class, backbone_class), "utf-8")
    model_index["_class_name"] = ["pipeline", pipeline_class.__name__]
    model_index["_acc3d_format"] = FORMAT_VERSION
    for name, component in components.items():
        component_class = type(getattr(component, "_orig_mod", component))  # inside `torch.compile`'s wrapper
        if component is not None and component_class.__module__.partition(".")[0] not in LIBRARY_NAMES:
            (model_directory / name / f"{name}.py").write_text(build_class_source(component_class), "utf-8")
            model_index[name] = [name, component_class.__name__]
    (model_directory / INDEX_FILE).write_text(json.dumps(model_index, indent=2) + "\n")
    for path in model_directory.glob("*/*config.json"):  # diffusers records each component's private source path
        config = json.loads(path.read_text())
        config.pop("_name_or_path", None)
        path.write_text(json.dumps(config, indent=2) + "\n")
