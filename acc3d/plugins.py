"""Discovery of rigs, backbones and objectives: by scanning a package, or from a `module:name` reference."""

import os
import pkgutil
import re
import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from acc3d.errors import Acc3DError

REFERENCE_PATTERN = re.compile(r"[^\W\d][\w.]*:[^\W\d]\w*")


def scan_package(package_name: str) -> Iterator[Any]:
    """Import every module of a package, and yield each of their public module-level objects once, in a fixed order."""
    seen_ids = set()
    for module_info in pkgutil.iter_modules(import_module(package_name).__path__, f"{package_name}."):
        for name, value in list(vars(import_module(module_info.name)).items()):
            if not name.startswith("_") and id(value) not in seen_ids:
                seen_ids.add(id(value))
                yield value


def find_subclasses[Base](package_name: str, base_class: type[Base]) -> dict[str, type[Base]]:
    """Return the subclasses of `base_class` in a package that define a `name`, by that name."""
    classes = (value for value in scan_package(package_name) if isinstance(value, type))
    return {vars(cls)["name"]: cls for cls in classes if issubclass(cls, base_class) and "name" in vars(cls)}


def is_reference(text: str) -> bool:
    """Return whether `text` has the form `my_package.module:name`."""
    return bool(REFERENCE_PATTERN.fullmatch(text))


def import_reference(reference: str) -> Any:
    """Import `my_package.module:name`, from the installed packages or else from the working directory.

    This runs the module's code. Pass only text from the command line or from the user's own configuration file, never
    text from a model, a checkpoint or a download.
    """
    module_name, _, attribute_name = reference.partition(":")
    working_directory = os.getcwd()  # noqa: PTH109
    if working_directory not in sys.path:
        sys.path.append(working_directory)
    try:
        module = import_module(module_name)
    except ImportError as error:
        raise Acc3DError(f"cannot import {reference}: {error}") from error
    if not hasattr(module, attribute_name):
        raise Acc3DError(f"cannot import {reference}: {module_name} does not define {attribute_name}")
    return getattr(module, attribute_name)


def import_subclass[Base](reference: str, base_class: type[Base]) -> type[Base]:
    """Return the class that `import_reference` finds. It must derive from `base_class`."""
    cls = import_reference(reference)
    if not (isinstance(cls, type) and issubclass(cls, base_class)):
        raise Acc3DError(f"{reference} must be a subclass of {base_class.__module__}.{base_class.__name__}")
    return cls
