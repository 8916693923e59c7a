"""Benchmark a model, or any tool's predictions, on scanned objects."""

import argparse
from importlib import import_module

from acc3d.cli.common import add_model_arguments, add_sampling_arguments
from acc3d.cli.startup import pause_garbage_collection
from acc3d.cli.timesteps import add_timesteps_argument, join_timesteps
from acc3d.errors import Acc3DError

preprocess_arguments = join_timesteps


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument(
        "dataset", choices=("gso", "dtc", "folder"), help="the layout of ROOT; `folder` is any directory of meshes"
    )
    add_argument("root", metavar="ROOT", help="the ground-truth objects, as downloaded")
    add_argument(
        "--out", required=True, metavar="DIR", help="a new directory, or an existing benchmark to resume or extend"
    )
    add_argument("--list", dest="names", metavar="FILE", help="score only the objects named in FILE, one per line")
    add_argument(
        "--up",
        choices=("y", "z"),
        help="the up axis of ground-truth OBJ, PLY and STL files (default: z for gso, else y)",
    )
    add_argument("--label", metavar="TEXT", help="the row's name (default: the model's, or the directory's)")
    add_argument(
        "--reference",
        metavar="ROW",
        help="the row that paired differences are from. Later commands keep it (default: this command's first row)",
    )

    add_argument = parser.add_argument_group("a model", "--device also applies to the metrics' networks").add_argument
    add_model_arguments(add_argument)
    add_argument(
        "--steps", type=int, nargs="+", metavar="N", help="one row per step count; the first is the primary row"
    )
    add_timesteps_argument(add_argument)
    add_argument("--seed", type=int, default=0, metavar="N", help="the first seed (default: 0)")
    add_argument(
        "--seeds", type=int, default=1, metavar="N", help="2 or more measure the variance across seeds (default: 1)"
    )
    add_sampling_arguments(add_argument)

    add_argument = parser.add_argument_group("another tool").add_argument
    add_argument(
        "--truth-only",
        action="store_true",
        help="write only the ground truth and its inputs: DIR/truth/<name>/input.png",
    )
    add_argument(
        "--predictions", metavar="DIR", help="score DIR/<name>/, which contains the views, a mesh.glb, or both"
    )
    add_argument(
        "--rig",
        metavar="R",
        help="the tool's cameras: a rig's name or a cameras.json (default: the predictions' cameras.json, else era3d)",
    )
    add_argument("--aligned", action="store_true", help="on the tilted track: the tool's cameras tilt with its input")

    add_argument = parser.add_argument_group("protocol and metrics").add_argument
    add_argument(
        "--track", choices=("level", "tilted", "syncdreamer"), default="level", help="the cameras (default: level)"
    )
    add_argument("--directions", type=int, default=1, metavar="N", help="input azimuths per object (default: 1)")
    add_argument("--size", type=int, metavar="PX", help="the size of scored images (default: the predictions' own)")
    add_argument("--no-mesh", dest="mesh", action="store_false", help="skip meshing and mesh metrics")
    add_argument("--skip", nargs="+", choices=("lpips", "features"), default=(), help="skip these pretrained metrics")
    add_argument("--quality", action="store_true", help="add MUSIQ, CLIP-IQA and MANIQA; needs the `quality` extra")

    add_argument = parser.add_argument_group("a model of single images", "ROOT is images or .npz files").add_argument
    add_argument("--count", type=int, metavar="N", help="samples to score (default: as many as ROOT has, up to 2000)")
    add_argument("--inception", metavar="FILE", help="the standard FID network's weights (default: use a ResNet-50)")


def preload_modules(args: argparse.Namespace) -> None:
    with pause_garbage_collection():
        import_module("acc3d.evaluate.api")


def run_command(args: argparse.Namespace) -> None:
    from acc3d.evaluate.api import benchmark

    # A meshing failure is a valid benchmark result. Any other failure indicates invalid input files.
    failures = [failure for failure in benchmark(**vars(args))["failed"] if failure["stage"] != "meshing"]
    if failures:
        reasons = list(dict.fromkeys(failure["reason"] for failure in failures))
        object_count = len({failure["name"] for failure in failures})
        heading = f"the benchmark is in {args.out}, but {object_count} of its objects failed:"
        raise Acc3DError("\n  ".join([heading, *reasons[:10]]))
