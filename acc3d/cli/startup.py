"""Shortcuts for a command's start and exit. They change the whole process, so only the `acc3d` program uses them."""

import atexit
import gc
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module, metadata
from types import SimpleNamespace
from typing import Any

# diffusers imports each of these if it is installed, and continues without it otherwise. None blocks an import.
OPTIONAL_MODULES: dict[str, Any] = dict.fromkeys(["peft", "transformers", "torch._dynamo"])
# Its video models import these names, which import SymPy.
FLEX_ATTENTION_STUB = {"torch.nn.attention.flex_attention": SimpleNamespace(BlockMask=object, create_block_mask=None)}
COLLECTION_THRESHOLD = 100_000  # new objects. With the default, collection slows later imports, such as SAM's


def run_without_teardown(run_program: Callable[[], int]) -> int:
    """Return the exit status of `run_program`. At exit, the process ends with it before any module is freed.

    Threads are still joined, and the exit handlers that `run_program` registers still run.
    """
    exit_status: int | None = None

    def exit_process() -> None:
        if exit_status is None:  # an exception is propagating
            gc.unfreeze()  # some extension modules report frozen objects as leaks
            return
        logging.shutdown()
        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        os._exit(exit_status)

    atexit.register(exit_process)
    exit_status = run_program()
    return exit_status


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the collector during imports, and exclude their objects, which are permanent, from later passes."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(COLLECTION_THRESHOLD)
        gc.enable()


def import_minimal_diffusers() -> None:
    """Import diffusers without its integration of `OPTIONAL_MODULES`, which can still be imported afterward.

    Its UNets and `DiffusionPipeline` work. LoRA loaders, stock pipelines, FlexAttention and `torch.compile` may not.
    """
    import torch

    try:
        # `packages_distributions` reads every installed package's file list, to find further optional packages.
        with (
            _replace_modules(OPTIONAL_MODULES | {"scipy": None}),
            _replace_attribute(metadata, "packages_distributions", dict),
        ):
            torch_utils: Any = import_module("diffusers.utils.torch_utils")
        # The originals of this function and of `torch.compiler.disable` import torch._dynamo.
        is_compiled_module = torch_utils.is_compiled_module
        torch_utils.is_compiled_module = lambda module: "torch._dynamo" in sys.modules and is_compiled_module(module)
        with (
            _replace_modules(OPTIONAL_MODULES | FLEX_ATTENTION_STUB),
            _replace_attribute(torch.compiler, "disable", _keep_function),
        ):
            import_module("diffusers.pipelines.pipeline_utils")
    except Exception:  # another version of diffusers: the next import starts over, and raises any real error
        for name in [name for name in sys.modules if name.partition(".")[0] == "diffusers"]:
            del sys.modules[name]


@contextmanager
def _replace_modules(replacements: dict[str, Any]) -> Iterator[None]:
    imported_modules = {name: sys.modules[name] for name in replacements if name in sys.modules}
    sys.modules.update(replacements)
    try:
        yield
    finally:
        for name in replacements:
            del sys.modules[name]
        sys.modules.update(imported_modules)


@contextmanager
def _replace_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    original_value = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original_value)


def _keep_function(function: Callable[..., Any] | None = None, *_: Any, **__: Any) -> Callable[..., Any]:
    """A decorator that changes nothing, with or without arguments."""
    return function or _keep_function
