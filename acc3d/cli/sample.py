"""Write samples of a model that takes no input image, as PNG files."""

import argparse
from importlib import import_module

from acc3d.cli.common import add_backbone_argument, add_device_argument, treat_sigterm_as_interrupt
from acc3d.cli.startup import pause_garbage_collection
from acc3d.cli.timesteps import add_timesteps_argument, join_timesteps

preprocess_arguments = join_timesteps


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("--model", required=True, metavar="M", help="a name, a model directory, a run directory or a Hub id")
    add_argument("--adapter", metavar="A", help="a LoRA to merge: a PEFT directory, a run directory or a Hub id")
    add_backbone_argument(add_argument)
    add_argument("--out", required=True, metavar="DIR", help="receives <seed>-<index>.png")
    add_argument("--count", type=int, default=64, metavar="N", help="the number of images (default: 64)")
    add_argument("--steps", type=int, metavar="N", help="the step count (default: the model's)")
    add_timesteps_argument(add_argument)
    add_argument("--eta", type=float, metavar="E", help="the stochasticity of a teacher's steps, from 0 (default) to 1")
    add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")
    add_argument("--label", type=int, metavar="N", help="the class to sample, for a class-conditional model")
    add_device_argument(add_argument)


def preload_modules(args: argparse.Namespace) -> None:
    with pause_garbage_collection():
        import_module("acc3d.image_samples")


def run_command(args: argparse.Namespace) -> None:
    from acc3d.image_samples import sample

    with treat_sigterm_as_interrupt():
        sample(**vars(args))
