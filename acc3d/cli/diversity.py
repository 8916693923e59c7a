"""Measure how a model's views vary across seeds, and draw a grid of them."""

import argparse
from importlib import import_module

from acc3d.cli.common import add_backbone_argument, add_device_argument
from acc3d.cli.startup import pause_garbage_collection


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("images", nargs="+", metavar="IMAGE", help="photos or cutouts, or directories of them")
    add_argument(
        "--out",
        default="diversity",
        metavar="DIR",
        help="receives table.md, .csv and .tex, and figure.png and .pdf (default: diversity)",
    )
    add_argument(
        "--model",
        dest="models",
        action="append",
        metavar="M",
        help="a model, as for `acc3d infer`; repeat it to compare several",
    )
    add_argument("--adapter", metavar="A", help="a LoRA to merge into a single --model")
    add_backbone_argument(add_argument)
    add_argument("--steps", type=int, metavar="N", help="the step count (default: each model's own)")
    add_argument("--seeds", type=int, default=8, metavar="N", help="the number of seeds (default: 8)")
    add_argument("--seed", type=int, default=0, metavar="N", help="the first seed (default: 0)")
    add_device_argument(add_argument)


def preload_modules(args: argparse.Namespace) -> None:
    with pause_garbage_collection():
        import_module("acc3d.diversity")


def run_command(args: argparse.Namespace) -> None:
    from acc3d.diversity import measure_diversity

    measure_diversity(**vars(args))
