"""The license that an export inherits from its teacher."""

import logging
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import yaml
from huggingface_hub import ModelCard, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import RemoteEntryNotFoundError

from acc3d.backbones.base import PublishedModel
from acc3d.backbones.registry import list_published_models, locate_model
from acc3d.errors import Acc3DError
from acc3d.failures import summarize_error
from acc3d.models.model_registry import BASE_DIRECTORY, BUNDLED_MODELS
from acc3d.training.checkpoints import Checkpoint

logger = logging.getLogger(__name__)

CARD_FILE = "README.md"
LICENSE_FILE_PATTERN = re.compile(r"(licen[cs]e|notice|copying)([-_][\w.-]+)?(\.(md|txt))?", re.IGNORECASE)
# Identifiers that the Hub accepts as `license`. Other terms are stated as `license: other`, with a `license_name`.
HUB_LICENSE_PATTERN = re.compile(
    r"apache-2\.0|mit|bsd-[23]-clause|[al]?gpl-3\.0|gpl-2\.0|mpl-2\.0|cc0-1\.0|cc-by(-nc)?(-sa|-nd)?-4\.0"
    r"|openrail(\+\+)?|creativeml-openrail-m|unknown"
)


@dataclass(frozen=True)
class License:
    """The fields of a model card's front matter that state the terms of its weights."""

    license: str | list[str] = "unknown"
    license_name: str | None = None
    license_link: str | None = None
    attribution: str | None = None  # a credit that derived models must keep

    @classmethod
    def from_text(cls, text: str | None) -> Self:
        """Convert a `Backbone.license`, such as "AGPL-3.0". A remark after a comma is ignored."""
        identifier = (text or "unknown").partition(",")[0].strip().lower()
        if HUB_LICENSE_PATTERN.fullmatch(identifier):
            return cls(identifier)
        return cls("other", re.sub(r"[^a-z0-9.]+", "-", str(text).lower()).strip("-") or None)


BUNDLED_LICENSE = License(  # as NOTICE.md states it
    "apache-2.0",
    attribution="Trained partly on Scanned Objects by Google Research, copyright 2020 Google LLC (Downs et al., ICRA "
    "2022), and on the YCB Object and Model Set (Calli, Singh, Walsman, Srinivasa, Abbeel and Dollar), both under "
    "CC BY 4.0.",
)


def find_published_model(model: str) -> PublishedModel | None:
    """Return the model that acc3d knows under the name or the Hub id `model`."""
    models = {name: published_model for name, (published_model, _) in list_published_models().items()}
    return models.get(model) or next((each for each in models.values() if each.repository == model), None)


def get_known_license(model: str) -> License | None:
    """Return the license of a bundled or a published model, which needs no card."""
    if model in BUNDLED_MODELS:
        return BUNDLED_LICENSE
    published_model = find_published_model(model)
    return License.from_text(published_model.license) if published_model else None


def list_license_files(model_directory: Path) -> list[Path]:
    paths = sorted(model_directory.glob("*"))
    return [path for path in paths if LICENSE_FILE_PATTERN.fullmatch(path.name) and path.is_file()]


def locate_card(model: str, model_directory: Path) -> Path | None:
    """Return the card of `model`, whose weights are in `model_directory`, or None if it has none.

    The card of a Hub id is downloaded, unless its license is known. If that fails, `Acc3DError` is raised.
    """
    if (model_directory / CARD_FILE).is_file():
        return model_directory / CARD_FILE
    if get_known_license(model) or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", model):
        return None
    try:
        with suppress(RemoteEntryNotFoundError):
            if isinstance(try_to_load_from_cache(model, CARD_FILE), str | None):  # else the Hub has reported no card
                return Path(hf_hub_download(model, CARD_FILE))
    except Exception as error:  # the Hub's client raises its own errors, and those of its HTTP library
        raise Acc3DError(f"the model card of {model} could not be downloaded ({summarize_error(error)})") from error
    return None


def read_card_license(card_path: Path, files: Sequence[Path]) -> License | None:
    """Return the license in a card's front matter, or None if it states none. `files` are the license's texts."""
    try:
        metadata = ModelCard.load(card_path, ignore_metadata_errors=True).data.to_dict()
    except (ValueError, TypeError, yaml.YAMLError) as error:
        raise Acc3DError(f"the front matter of {card_path} is not valid UTF-8 YAML") from error
    if not (stated := metadata.get("license")):
        return None
    name, link, attribution = (metadata.get(key) for key in ("license_name", "license_link", "attribution"))
    if not (str(link).startswith(("https://", "http://")) or link in [path.name for path in files]):
        link = None  # it would point to a file that the export does not have
    if isinstance(stated, list):
        identifier: str | list[str] = [str(each).lower() for each in stated]
    elif re.fullmatch(r"[\w.+-]+", str(stated)):
        identifier = str(stated).lower()
    else:
        converted = License.from_text(str(stated))
        identifier, name = converted.license, name or converted.license_name
    return License(identifier, name and str(name), link, attribution and str(attribution))


def read_license(model: str, model_directory: Path) -> License | None:
    """Return the license in the card of `model`: None if there is no statement, and unknown if it is unreadable."""
    files = list_license_files(model_directory)
    try:
        card_path = locate_card(model, model_directory)
        return read_card_license(card_path, files) if card_path else None
    except Acc3DError as error:
        logger.warning("The export states its license as unknown: %s", error)
        return License()


def copy_license(model: str, model_directory: Path, destination: Path) -> None:
    """Copy the card and the license files of `model`, whose weights are in `model_directory`, into `destination`."""
    for path in list_license_files(model_directory):
        shutil.copyfile(path, destination / path.name)
    with suppress(Acc3DError):  # the export tries the download again, and warns
        if card_path := locate_card(model, model_directory):
            shutil.copyfile(card_path, destination / CARD_FILE)


def find_inherited_license(
    run_directory: Path, checkpoint: Checkpoint, teacher_directory: Path, backbone_license: str | None
) -> License:
    """Return the license of the teacher of `checkpoint`, which is in `teacher_directory`.

    A teacher that the run trained passes on its own card's license or, with no card, that of the run's first model.
    """
    model, model_directory = checkpoint.config["model"], teacher_directory
    if checkpoint.base.startswith("./") and checkpoint.base != f"./{BASE_DIRECTORY}":
        if teacher_license := read_license(str(teacher_directory.absolute()), teacher_directory):
            return teacher_license
        model_directory = run_directory / BASE_DIRECTORY
        if Path(model).is_absolute() and not model_directory.is_dir():  # earlier releases made no copy
            try:
                model_directory = locate_model(model).directory
            except Acc3DError:
                return License()
    return get_known_license(model) or read_license(model, model_directory) or License.from_text(backbone_license)
