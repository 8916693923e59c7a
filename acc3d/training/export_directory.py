"""The directory of an export: what may be replaced in it, and the atomic write of its files and its card."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCard

from acc3d.bundle import INDEX_FILE
from acc3d.discovery import find_files
from acc3d.errors import Acc3DError
from acc3d.models.adapter import SETTINGS_FILE
from acc3d.models.checkpoint_loading import read_json
from acc3d.models.model_registry import ADAPTER_CONFIG
from acc3d.models.versions import compute_fingerprint, read_fingerprint
from acc3d.outputs import find_conflicts, list_outputs, read_manifest, require_replaceable, write_output
from acc3d.training.checkpoints import CHECKPOINT_DIRECTORY
from acc3d.training.model_card import choose_card_name, is_card
from acc3d.training.workspace import EXPORT_DIRECTORIES, keep_earlier_version


def prepare_output_directory(output_directory: Path, run_directory: Path) -> None:
    """Raise unless `output_directory` is empty or holds an unmodified export. A user's model card may be there."""
    if not output_directory.exists():
        return
    if not output_directory.is_dir():
        raise Acc3DError(f"{output_directory} is a file, but an export is a directory: choose another --out")
    if {INDEX_FILE, ADAPTER_CONFIG} & read_manifest(output_directory).keys():
        require_replaceable(path for path in list_outputs(output_directory) if not is_card(path))
    elif _is_run_export(output_directory) and output_directory.parent.samefile(run_directory):
        _keep_earlier_export(output_directory)  # from a release that wrote no manifest
    elif files := [path for path in find_files(output_directory) if not is_card(path)]:
        raise Acc3DError(
            f"{output_directory} is not an earlier export that acc3d has a record of, and contains {files[0]}: "
            "choose another --out"
        )


def keep_earlier_teacher(output_directory: Path, unet: Any) -> None:
    """Keep a run's exported teacher if `unet` has other weights, since students may have been trained on it."""
    if not _is_run_export(output_directory):
        return
    is_teacher = _read_index(output_directory).get("sampler", {}).get("method") == "ddim"
    if is_teacher and read_fingerprint(output_directory) != compute_fingerprint(unet.state_dict()):
        _keep_earlier_export(output_directory)


@contextmanager
def write_export(output_directory: Path, card: ModelCard, license_files: Sequence[Path] = ()) -> Iterator[Path]:
    """Yield a staging directory. With `card` and `license_files`, it then replaces every file of an earlier export."""
    edited_cards = _list_edited_cards(output_directory)
    obsolete_paths = [path for path in list_outputs(output_directory) if path not in edited_cards]
    with write_output(output_directory, obsolete=obsolete_paths) as staging_directory:
        yield staging_directory
        card.save(staging_directory / choose_card_name(output_directory))
        for path in license_files:
            shutil.copyfile(path, staging_directory / path.name)


def _list_edited_cards(directory: Path) -> list[Path]:
    return find_conflicts(filter(is_card, directory.glob("*.md")))


def _keep_earlier_export(output_directory: Path) -> None:
    """Rename the export to its next version. A copy of each edited card stays in `output_directory`."""
    edited_cards = {path: path.read_bytes() for path in _list_edited_cards(output_directory)}
    keep_earlier_version(output_directory)
    for path, content in edited_cards.items():
        output_directory.mkdir(exist_ok=True)
        path.write_bytes(content)  # with no entry in the manifest, so that it stays the user's


def _is_run_export(directory: Path) -> bool:
    """Return whether `directory` is one of the exports that `acc3d train` writes into a run."""
    if directory.name not in EXPORT_DIRECTORIES or not (directory.parent / CHECKPOINT_DIRECTORY).is_dir():
        return False
    return (directory / SETTINGS_FILE).is_file() or "_acc3d_format" in _read_index(directory)


def _read_index(directory: Path) -> dict[str, Any]:
    return read_json(directory / INDEX_FILE) if (directory / INDEX_FILE).is_file() else {}
