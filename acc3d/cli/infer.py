"""Generate views and a mesh from each image."""

import argparse
from importlib import import_module
from pathlib import Path
from typing import Any

from acc3d.cli.common import (
    add_loading_arguments,
    add_mesh_arguments,
    add_model_arguments,
    add_sampling_arguments,
    create_pair_parser,
    join_face_counts,
    treat_sigterm_as_interrupt,
)
from acc3d.cli.startup import import_minimal_diffusers, pause_garbage_collection
from acc3d.cli.timesteps import add_timesteps_argument, join_timesteps


def preprocess_arguments(parser: argparse.ArgumentParser, arguments: list[str]) -> list[str]:
    return join_face_counts(parser, join_timesteps(parser, arguments))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("images", nargs="+", metavar="IMAGE", help="photos or cutouts, or directories of them")
    add_argument(
        "--out", default="outputs", metavar="DIR", help="write results to DIR/<image name>/ (default: outputs)"
    )
    add_model_arguments(add_argument)
    add_loading_arguments(add_argument)
    add_argument("--steps", type=int, metavar="N", help="the step count (default: the model's)")
    add_timesteps_argument(add_argument)
    add_argument("--seed", type=int, default=0, metavar="N", help="the seed of each image's noise (default: 0)")
    add_sampling_arguments(add_argument)
    add_argument("--mask", metavar="FILE", help="a foreground mask: white on the object, or an RGBA cutout")
    parse_point = create_pair_parser(float, ",", "a point is two numbers, such as 640,480; not {!r}")
    point_options: dict[str, Any] = {"type": parse_point, "action": "append", "default": [], "metavar": "X,Y"}
    add_argument(
        "--point", dest="points", help="a pixel on the object, from the top left; may be repeated", **point_options
    )
    add_argument("--exclude", help="a pixel that is not on the object; may be repeated", **point_options)
    add_mesh_arguments(add_argument)
    add_argument("--no-mesh", dest="mesh", action="store_false", help="stop after the views")


def preload_modules(args: argparse.Namespace) -> None:
    if not any(Path(image).exists() for image in args.images):
        return  # the error needs no library
    with pause_garbage_collection():
        import_module("acc3d.inference")
        if _uses_bundled_model(args):
            import_minimal_diffusers()
        import_module("acc3d.pipeline")


def _uses_bundled_model(args: argparse.Namespace) -> bool:
    """Return whether the model is one of those in the wheel. Any other backbone may need all of diffusers."""
    from acc3d.devices import list_gpus
    from acc3d.models.model_registry import BUNDLED_MODELS, choose_default_model

    device_type = "cpu" if args.device == "cpu" or not list_gpus() else "cuda"
    return not args.backbone and (args.model or choose_default_model(device_type)) in BUNDLED_MODELS


def run_command(args: argparse.Namespace) -> None:
    from acc3d.inference import infer

    with treat_sigterm_as_interrupt():
        infer(**vars(args))
    if args.model is None and args.adapter is None and _uses_bundled_model(args):
        from acc3d.devices import choose_device
        from acc3d.doctor import describe_full_size_cost

        print(describe_full_size_cost(choose_device("cpu"), "acc3d infer IMAGE"))
