"""The registered objectives, and the import of a user's own."""

import inspect
import math
from dataclasses import MISSING, fields
from functools import cache
from keyword import iskeyword

from acc3d.errors import Acc3DError
from acc3d.objectives.base import Objective
from acc3d.objectives.config import StageConfig
from acc3d.plugins import find_subclasses, import_subclass


@cache
def list_objectives() -> dict[str, type[Objective]]:
    """Return the objectives in `acc3d.objectives` by name, in the order in which their stages may run."""
    objectives = find_subclasses("acc3d.objectives", Objective)  # type: ignore[type-abstract]
    return dict(sorted(objectives.items(), key=lambda item: _get_sort_key(item[1])))


def _get_sort_key(objective: type[Objective]) -> float:
    return math.inf if objective.stage_order is None else objective.stage_order


def import_objective(reference: str) -> type[Objective]:
    """Import and check the objective `module:Class`. This runs the module's code, so it must be the user's own."""
    objective = import_subclass(reference, Objective)  # type: ignore[type-abstract]
    name, settings_class = getattr(objective, "name", None), objective.settings_class
    if not (isinstance(name, str) and name.isidentifier()) or iskeyword(name):
        raise Acc3DError(f"{reference} needs a `name` that is an identifier, such as my_loss, not {name!r}")
    if inspect.isabstract(objective):
        raise Acc3DError(f"{reference} must define {', '.join(sorted(objective.__abstractmethods__))}")
    if not (issubclass(settings_class, StageConfig) and "__dataclass_fields__" in vars(settings_class)):
        raise Acc3DError(f"the settings_class of {reference} must be a @dataclass that derives from StageConfig")
    for setting in fields(settings_class):
        if setting.default is MISSING and setting.default_factory is MISSING:
            raise Acc3DError(f"the setting {name}.{setting.name} of {reference} needs a default value")
    return objective
