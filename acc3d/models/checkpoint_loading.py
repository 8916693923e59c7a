"""Strict loading of model files: a missing, unused or corrupt tensor raises `Acc3DError`."""

import inspect
import json
import logging
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import SafetensorError, safe_open

from acc3d.errors import Acc3DError
from acc3d.failures import describe_hub_denial, is_out_of_memory
from acc3d.models.model_registry import PICKLE_SUFFIX, find_weight_files
from acc3d.models.packing import PACKED_FILE, load_packed_weights
from acc3d.models.weight_files import read_pickled_weights, read_weights, require_weight_files

logger = logging.getLogger(__name__)

HALF_DTYPES = {"F16": torch.float16, "BF16": torch.bfloat16}  # by their names in a safetensors header


@contextmanager
def wrap_load_errors(path: Path | str) -> Iterator[None]:
    """Convert a library's exception while loading `path` to a short `Acc3DError`. Out-of-memory errors propagate."""
    try:
        yield
    except Acc3DError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        if is_out_of_memory(error):
            raise
        cause = f"{error} is missing" if isinstance(error, KeyError) else " ".join(str(error).split())[:300]
        raise Acc3DError(f"cannot load {path}: {describe_hub_denial(error) or cause}") from error


def read_json(path: Path) -> dict[str, Any]:
    with wrap_load_errors(path):
        return dict(json.loads(path.read_bytes()))


def require_utf8_path(path: Path) -> None:
    """Raise unless `path` is valid UTF-8: safetensors writes to any path, but reads only from such a one."""
    try:
        str(path).encode()
    except UnicodeEncodeError:
        raise Acc3DError(f"{path} is not valid UTF-8, so safetensors cannot read weights there: rename it") from None


def require_version(path: Path, version: Any, max_version: int) -> None:
    if version not in range(1, max_version + 1):
        raise Acc3DError(
            f"{path} has format version {version}, and this acc3d reads up to {max_version}: upgrade acc3d"
        )


def require_matching_tensors(error_prefix: str, **names_by_kind: Collection[str]) -> None:
    """Raise if any collection of tensor names in `names_by_kind` is not empty."""
    summaries = [f"{len(names)} {kind} (such as {min(names)})" for kind, names in names_by_kind.items() if names]
    if summaries:
        raise Acc3DError(f"{error_prefix}. Tensors: {', '.join(summaries)}")


@contextmanager
def suppress_library_logging() -> Iterator[None]:
    """Disable the warnings and progress bars of diffusers and transformers. acc3d raises where they would warn."""
    libraries = [sys.modules[name] for name in ("diffusers", "transformers") if name in sys.modules]  # those in use
    logging_modules = [library.utils.logging for library in libraries]
    previous_states = [
        (logging_module.get_verbosity(), logging_module.is_progress_bar_enabled()) for logging_module in logging_modules
    ]
    for logging_module in logging_modules:
        logging_module.set_verbosity_error()
        logging_module.disable_progress_bar()
    try:
        yield
    finally:
        for logging_module, (verbosity, had_progress_bar) in zip(logging_modules, previous_states, strict=True):
            logging_module.set_verbosity(verbosity)
            if had_progress_bar:
                logging_module.enable_progress_bar()


def read_stored_dtype(model_directory: Path) -> torch.dtype:
    """Return the narrowest dtype in which `load_model` rounds no weight. Only the files' headers are read."""
    dtypes: set[torch.dtype | None] = set()
    with wrap_load_errors(model_directory):
        for path in find_weight_files(model_directory):
            if path.suffix == PICKLE_SUFFIX:
                dtypes.update(tensor.dtype for tensor in read_pickled_weights(path).values())
                continue
            with safe_open(path, "pt") as file:
                dtypes.update(HALF_DTYPES.get(file.get_slice(key).get_dtype()) for key in file.keys())  # noqa: SIM118
    return next((dtype for dtype in HALF_DTYPES.values() if dtypes == {dtype}), torch.float32)


def is_spare_tensor(model: torch.nn.Module, key: str) -> bool:
    """Return whether the unexpected `key` belongs to an optional module that the config of `model` does not create.

    An additional tensor of an existing layer, or an additional member of a list of layers, means another architecture.
    """
    parent, path = model, key.split(".")
    while len(path) > 1 and (child := dict(parent.named_children()).get(path[0])) is not None:
        parent, path = child, path[1:]
    is_block = any(parent.children()) and not isinstance(parent, torch.nn.ModuleList | torch.nn.Sequential)
    return parent is model or (is_block and len(path) > 1)


def load_model(
    model_class: Any,
    model_directory: Path,
    dtype: torch.dtype,
    *,
    ignore_spare_tensors: bool = False,
    config_overrides: Mapping[str, Any] | None = None,
    rename_key: Callable[[str], str] | None = None,
    is_mapped: bool = False,
) -> Any:
    """Load a frozen diffusers or transformers model from safetensors or, if there are none, from `.bin` tensors.

    `ignore_spare_tensors` is for published checkpoints, whose reference code ignores them: see `is_spare_tensor`.
    `config_overrides` and `rename_key`, which maps a stored tensor's name to the model's, are for diffusers models.
    `is_mapped` permits tensors that are views of the file, for a model whose weights the caller replaces.
    """
    weight_paths = require_weight_files(model_directory)
    with wrap_load_errors(model_directory), suppress_library_logging():
        config = read_json(model_directory / "config.json")
        if "quantization_config" in config:
            raise Acc3DError(f"{model_directory} is quantized, which is not supported")
        if (model_directory / PACKED_FILE).exists():
            model, loading_info = _assign_weights(model_class, config, load_packed_weights(model_directory), dtype)
        elif rename_key or config_overrides:
            weights = _rename_weights(read_weights(model_directory), rename_key or str, model_directory)
            config |= config_overrides or {}
            model, loading_info = _assign_weights(model_class, config, weights, dtype, copy=not is_mapped)
        else:
            is_pickled = weight_paths[0].suffix == PICKLE_SUFFIX
            for path in weight_paths if is_pickled else ():
                read_pickled_weights(path)  # for its validation; both libraries also load with weights_only=True
            model, loading_info = model_class.from_pretrained(
                model_directory,
                torch_dtype=dtype,
                use_safetensors=not is_pickled,
                local_files_only=True,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    spare_keys = {
        key for key in loading_info["unexpected_keys"] if ignore_spare_tensors and is_spare_tensor(model, key)
    }
    require_matching_tensors(
        f"the weights in {model_directory} do not match their config",
        missing=loading_info["missing_keys"],
        unused=set(loading_info["unexpected_keys"]) - spare_keys,
        mismatched=[name for name, *_ in loading_info["mismatched_keys"]],
    )
    if spare_keys:
        message = "Ignoring %d tensors in %s that its config does not use, such as %s"
        logger.warning(message, len(spare_keys), model_directory, min(spare_keys))
    return model.requires_grad_(False)


def _rename_weights(
    weights: dict[str, torch.Tensor], rename_key: Callable[[str], str], model_directory: Path
) -> dict[str, torch.Tensor]:
    renamed_weights = {rename_key(key): weight for key, weight in weights.items()}
    duplicate_keys = [key for key in weights if rename_key(key) != key and rename_key(key) in weights]
    require_matching_tensors(f"{model_directory} has weights under an old and a new name", duplicate=duplicate_keys)
    return renamed_weights


def _assign_weights(
    model_class: Any, config: dict[str, Any], weights: dict[str, torch.Tensor], dtype: torch.dtype, copy: bool = True
) -> tuple[Any, dict[str, Any]]:
    """Return a diffusers model with `weights`, and the loading info that `from_pretrained` would return."""
    from diffusers.models.modeling_utils import no_init_weights  # deferred: SAM loads without diffusers

    parameter_names = inspect.signature(model_class.__init__).parameters
    with init_empty_weights(), no_init_weights():  # initializing a meta tensor is slow, and imports SymPy
        # Other keys would stay in the config, and diffusers would warn of them in an export.
        model = model_class.from_config({key: value for key, value in config.items() if key in parameter_names})
    shapes = {key: value.shape for key, value in model.state_dict().items()}
    mismatched_keys = [key for key in shapes.keys() & weights.keys() if weights[key].shape != shapes[key]]
    # A pickle's tensors may share their storage or be strided, and safetensors cannot save those.
    state_dict = {
        key: weights.pop(key).to(dtype, copy=copy, memory_format=torch.contiguous_format)
        for key in list(weights)
        if key not in mismatched_keys
    }
    missing_keys, unexpected_keys = model.load_state_dict(state_dict, strict=False, assign=True)
    return model.eval(), {
        "missing_keys": set(missing_keys).difference(mismatched_keys),
        "unexpected_keys": unexpected_keys,
        "mismatched_keys": [(key,) for key in mismatched_keys],
    }
