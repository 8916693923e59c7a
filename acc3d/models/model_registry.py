"""Resolution of a model's name, path or Hub id to a local directory."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import snapshot_download, try_to_load_from_cache

from acc3d.bundle import INDEX_FILE
from acc3d.errors import Acc3DError
from acc3d.failures import describe_hub_denial, summarize_error

logger = logging.getLogger(__name__)

ADAPTER_CONFIG = "adapter_config.json"
MODEL_FILES = ("*.json", "*.safetensors", "*.txt")
PICKLE_SUFFIX = ".bin"
PICKLE_FILES = [f"{prefix}pytorch_model{shard}.bin" for prefix in ("", "diffusion_") for shard in ("", "-*-of-*")]
WEIGHTS_STEM_PATTERN = re.compile(r"((diffusion_)?pytorch_)?model(-\d+-of-\d+)?|packed-\d+")
BUNDLED_TEACHER = "mini-teacher"
BUNDLED_MODELS = {
    path.parent.name: path.parent for path in sorted(Path(__file__).parents[1].glob(f"weights/*/{INDEX_FILE}"))
}
BASE_DIRECTORY = "base"  # a run's copy of its initial weights


class Repository(NamedTuple):
    """A Hub repository that acc3d itself refers to. Its license is logged on the first download."""

    id: str
    license: str | None = None
    file_patterns: tuple[str, ...] = MODEL_FILES
    ignore_patterns: tuple[str, ...] = ()


TINY_DECODER = Repository("madebyollin/taesd")
SAM = Repository("facebook/sam-vit-base", "Apache-2.0")


def choose_default_model(device_type: str) -> str:
    return "mini" if device_type == "cpu" else "acc3d"


def find_weight_files(component_directory: Path) -> list[Path]:
    """Return a network's safetensors files or, if it has none, its `.bin` files, without variants such as `.fp16`."""
    for suffix in (".safetensors", PICKLE_SUFFIX):
        candidates = sorted(component_directory.glob(f"*{suffix}"))
        if paths := [path for path in candidates if WEIGHTS_STEM_PATTERN.fullmatch(path.stem)]:
            return paths
    return []


def is_cached(
    repository_id: str, file_patterns: Sequence[str] = MODEL_FILES, ignore_patterns: Sequence[str] = ()
) -> bool:
    """Return whether the Hub's cache has the model's files. No request is made."""
    try:
        _fetch_files(repository_id, file_patterns, ignore_patterns, local_files_only=True)
    except OSError:
        return False
    return True


def locate_component(
    location: str | Path | Repository, hint: str, weights_file: str = "diffusion_pytorch_model.safetensors"
) -> Path:
    """Return the directory of one network, such as a VAE. `location` is a directory or a Hub id.

    A `Repository` has fixed weights, so once they are cached, no request is made.
    """
    if isinstance(location, Repository) and not Path(location.id).exists():
        cached_paths = [try_to_load_from_cache(location.id, name) for name in ("config.json", weights_file)]
        if all(isinstance(path, str) for path in cached_paths):
            return Path(str(cached_paths[0])).parent
    return resolve_directory(location, "config.json", "vae", hint, file_patterns=("config.json", weights_file))


def resolve_directory(
    location: str | Path | Repository,
    marker_file: str,
    run_subdirectory: str,
    hint: str,
    file_patterns: tuple[str, ...] | None = None,
) -> Path:
    """Return the directory that contains `marker_file`: `location` itself, or its `run_subdirectory`.

    A Hub id is downloaded, unless a local path of that name exists. For a `Repository`, that path must also contain
    `marker_file`. `hint` ends the error messages.
    """
    repository = location if isinstance(location, Repository) else Repository(str(location))
    directory = Path(repository.id).expanduser()
    is_local = (directory / marker_file if isinstance(location, Repository) else directory).exists()
    if not (is_local or isinstance(location, Path)) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", repository.id):
        directory = _download_snapshot(repository, marker_file, hint, file_patterns or repository.file_patterns)
    elif not directory.exists():
        raise Acc3DError(f"{repository.id} does not exist. {hint}")
    for candidate in (directory, directory / run_subdirectory):
        if (candidate / marker_file).is_file():
            return candidate
    if (directory / "checkpoints").is_dir():
        remedy = f"finish training, or use `acc3d export {repository.id} --out DIR`"
        raise Acc3DError(f"the run {repository.id} has no {run_subdirectory}/: {remedy}")
    raise Acc3DError(f"{repository.id} has no {marker_file}. {hint}")


def _fetch_files(
    repository_id: str, file_patterns: Sequence[str], ignore_patterns: Sequence[str], local_files_only: bool = False
) -> Path:
    """Download the matching files. If they include all safetensors, add the `.bin` files of networks that have none."""

    def fetch_patterns(patterns: Sequence[str]) -> Path:
        options: dict[str, Any] = {"ignore_patterns": list(ignore_patterns), "local_files_only": local_files_only}
        return Path(snapshot_download(repository_id, allow_patterns=list(patterns), **options))

    snapshot_directory = fetch_patterns(file_patterns)
    if "*.safetensors" not in file_patterns:
        return snapshot_directory
    pickle_patterns = [
        (config_path.parent.relative_to(snapshot_directory) / file_name).as_posix()
        for config_path in snapshot_directory.rglob("config.json")
        if all(path.suffix == PICKLE_SUFFIX for path in find_weight_files(config_path.parent))
        for file_name in PICKLE_FILES
    ]
    return fetch_patterns([*file_patterns, *pickle_patterns]) if pickle_patterns else snapshot_directory


def _download_snapshot(repository: Repository, marker_file: str, hint: str, file_patterns: Sequence[str]) -> Path:
    try:
        if repository.license and not isinstance(try_to_load_from_cache(repository.id, marker_file), str):
            logger.warning("Downloading %s. License of these weights: %s.", repository.id, repository.license)
        return _fetch_files(repository.id, file_patterns, repository.ignore_patterns)
    except Exception as error:  # the Hub's client raises its own errors, and those of its HTTP library
        if denial := describe_hub_denial(error):
            raise Acc3DError(f"{repository.id} does not exist locally, and {denial}. {hint}") from error
        cause = summarize_error(error).split(". ")[0]
        raise Acc3DError(
            f"{repository.id} does not exist locally and could not be downloaded ({cause}). "
            f"Check the name and the connection, and retry. {hint}"
        ) from error
