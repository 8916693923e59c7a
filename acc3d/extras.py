"""Imports of optional dependencies."""

from importlib import import_module
from types import ModuleType

from acc3d.errors import Acc3DError


def import_optional_module(module_name: str, extra: str) -> ModuleType:
    """Import `module_name`. If it is missing, raise `Acc3DError` with the command that installs `extra`."""
    try:
        return import_module(module_name)
    except ModuleNotFoundError as error:
        raise Acc3DError(f'{module_name} is required but not installed: pip install "acc3d[{extra}]"') from error
    except (ImportError, OSError) as error:
        raise Acc3DError(f"{module_name} is installed, but cannot be imported: {error}") from error
