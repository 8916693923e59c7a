"""The registered backbones, and the resolution of `--model` and `--backbone`."""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from acc3d.backbones.base import Backbone, PublishedModel
from acc3d.bundle import INDEX_FILE
from acc3d.errors import Acc3DError
from acc3d.models.model_assembly import UNET_WEIGHT_PATTERNS, assemble_model
from acc3d.models.model_registry import (
    ADAPTER_CONFIG,
    BUNDLED_MODELS,
    BUNDLED_TEACHER,
    Repository,
    is_cached,
    resolve_directory,
)
from acc3d.plugins import find_subclasses, import_subclass, is_reference

ADAPTER_CHOICES = "An adapter is a PEFT directory, a run directory or a Hub id"

BackboneChoice = str | type[Backbone] | None


class ModelSource(NamedTuple):
    name: str
    directory: Path
    adapter: Path | None
    backbone_class: type[Backbone] | None  # where the model's name or Hub id implies it


@cache
def list_backbones() -> dict[str, type[Backbone]]:
    return find_subclasses("acc3d.backbones", Backbone)  # type: ignore[type-abstract]


def list_published_models() -> dict[str, tuple[PublishedModel, type[Backbone]]]:
    """Return each model that `--model` downloads by name, with its backbone."""
    return {
        name: (model, backbone_class)
        for backbone_class in list_backbones().values()
        for name, model in vars(backbone_class).get("published_models", {}).items()
    }


def is_named_model(model: str | Path) -> bool:
    """Return whether `model` is the name of a bundled or a published model, whose weights do not change."""
    return model in BUNDLED_MODELS or model in list_published_models()


def get_backbone_name(backbone_class: type[Backbone]) -> str:
    """Return the name that `--backbone` accepts: the registered name, or `module:Class` for a user's class."""
    is_registered = backbone_class in list_backbones().values()
    return backbone_class.name if is_registered else f"{backbone_class.__module__}:{backbone_class.__name__}"


def get_backbone_class(backbone: str | type[Backbone]) -> type[Backbone]:
    """Return the backbone that the user chose. A `module:Class` reference is imported, so it must be the user's own."""
    if not isinstance(backbone, str):
        return backbone
    if is_reference(backbone):
        return import_subclass(backbone, Backbone)  # type: ignore[type-abstract]
    if backbone not in list_backbones():
        raise Acc3DError(f"unknown backbone {backbone!r}: choose {', '.join(list_backbones())} or module:Class")
    return list_backbones()[backbone]


def get_stored_backbone_class(stored_name: str, source: Path | str) -> type[Backbone]:
    """Return the backbone that the file or directory `source` names. Only a registered one is accepted."""
    if stored_name in list_backbones():
        return list_backbones()[stored_name]
    if is_reference(stored_name):
        raise Acc3DError(
            f"{source} needs the backbone {stored_name}, and acc3d imports no code that a file names. "
            f"If you trust that class, pass --backbone {stored_name}"
        )
    raise Acc3DError(f"{source} needs the backbone {stored_name!r}, which this acc3d does not have: upgrade acc3d")


def detect_backbone_class(model_directory: Path, model_index: dict[str, Any]) -> type[Backbone]:
    """Return the backbone that an export names, or the first whose layout `model_directory` has."""
    if stored_name := model_index.get("backbone_name"):
        return get_stored_backbone_class(str(stored_name), model_directory)
    for backbone_class in list_backbones().values():
        if backbone_class.matches_directory(model_directory, model_index):
            return backbone_class
    raise Acc3DError(
        f"{model_directory} contains a {model_index.get('_class_name')} that matches no backbone "
        f"({', '.join(list_backbones())}): for a backbone of your own, pass --backbone module:Class"
    )


def locate_model(model: str | Path, adapter: str | Path | None = None) -> ModelSource:
    """Return the directories of `model` and `adapter`, downloading Hub ids. A `Path` is never treated as a name."""
    published_models = list_published_models()
    model_choices = (
        f"Choose mini or {BUNDLED_TEACHER} (bundled), {', '.join(published_models)} (downloaded), "
        "a model directory, a run directory or a Hub id"
    )
    published_model, backbone_class = _find_published_model(model) or (None, None)
    adapter_directory, adapter_hint = None, ADAPTER_CHOICES
    if published_model and not adapter:
        adapter, adapter_hint = published_model.adapter, model_choices
    if adapter:
        adapter_directory = resolve_directory(_describe_adapter(adapter), ADAPTER_CONFIG, "adapter", adapter_hint)
    if published_model and backbone_class:
        model_directory = _locate_published_model(published_model, backbone_class.name, model_choices)
    else:
        location = BUNDLED_MODELS[str(model)] if model in BUNDLED_MODELS else model
        model_directory = resolve_directory(location, INDEX_FILE, "pipeline", model_choices)
    return ModelSource(str(model), model_directory, adapter_directory, backbone_class)


def list_repositories(model: PublishedModel) -> list[Repository]:
    """Return the repository of `model`, and then its base repository if it has one. Its adapter is not included."""
    repositories = [Repository(model.repository, model.license, model.file_patterns)]
    if model.base_repository:
        repositories.append(Repository(model.base_repository, model.license, ignore_patterns=UNET_WEIGHT_PATTERNS))
    return repositories


def is_model_cached(model: PublishedModel) -> bool:
    """Return whether `model` loads without a download."""
    repositories = list_repositories(model) + ([Repository(model.adapter)] if model.adapter else [])
    return all(is_cached(each.id, each.file_patterns, each.ignore_patterns) for each in repositories)


def _find_published_model(model: str | Path) -> tuple[PublishedModel, type[Backbone]] | None:
    """Return the published model that has the name or the Hub id `model`. The Hub ignores the case of an id."""
    if isinstance(model, Path):
        return None
    published_models = list_published_models()
    by_repository = {entry[0].repository.lower(): entry for entry in published_models.values() if not entry[0].adapter}
    return published_models.get(model) or by_repository.get(model.lower())


def _locate_published_model(model: PublishedModel, backbone_name: str, hint: str) -> Path:
    repository, *base_repositories = list_repositories(model)
    if not base_repositories:
        return resolve_directory(repository, INDEX_FILE, "pipeline", hint)
    base_directory = resolve_directory(base_repositories[0], INDEX_FILE, "pipeline", hint)
    weights_name = model.file_patterns[0]
    weights_path = resolve_directory(repository, weights_name, "unet", hint) / weights_name
    return assemble_model(base_directory, weights_path, backbone_name)


def _describe_adapter(location: str | Path) -> str | Path | Repository:
    """Return `location` with its license, if it is the Hub id of a published adapter."""
    for model, _ in list_published_models().values():
        if model.adapter and location == model.adapter:
            return Repository(model.adapter, model.adapter_license)
    return location
