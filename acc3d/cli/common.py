"""Arguments and helpers used by several commands."""

import argparse
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from acc3d.errors import Acc3DError
from acc3d.mesh_options import MeshOptions, parse_face_counts

AddArgument = Callable[..., argparse.Action]  # the `add_argument` of a parser, or of one of its groups


def add_device_argument(add_argument: AddArgument) -> None:
    add_argument("--device", metavar="D", help="cuda, cuda:N, mps or cpu (default: the first of these that exists)")


def add_backbone_argument(add_argument: AddArgument) -> None:
    add_argument(
        "--backbone",
        metavar="B",
        help="the model's family: a backbone's name, or module:Class for your own (default: detected from the model)",
    )


def add_model_arguments(add_argument: AddArgument) -> None:
    add_argument(
        "--model",
        metavar="M",
        help="a name that `acc3d doctor` lists, a model directory, a run directory or a Hub id "
        "(default: acc3d on a GPU, else mini)",
    )
    add_argument("--adapter", metavar="A", help="a LoRA to merge: a PEFT directory, a run directory or a Hub id")
    add_backbone_argument(add_argument)
    add_device_argument(add_argument)


def add_loading_arguments(add_argument: AddArgument) -> None:
    add_argument(
        "--precision",
        choices=("auto", "fp32", "bf16", "fp16"),
        help="the networks' dtype (default: fp16 on a GPU, bf16 for a large model on a CPU that has it, else fp32)",
    )
    add_argument(
        "--fast-decode", action="store_true", help="decode with TAESD, which is downloaded: faster, but less accurate"
    )


def add_sampling_arguments(add_argument: AddArgument) -> None:
    add_argument(
        "--crop-size",
        type=int,
        metavar="PX",
        help="the object's longer side on the model's canvas; -1 keeps the image's framing",
    )
    add_argument(
        "--guidance",
        type=float,
        metavar="G",
        help="classifier-free guidance scale; 1 disables it (default: the model's)",
    )
    add_argument(
        "--eta",
        type=float,
        metavar="E",
        help="the stochasticity of a teacher's steps, from 0 to 1 (default: the model's)",
    )


def add_mesh_arguments(add_argument: AddArgument) -> None:
    """Add a flag for each field of `MeshOptions`. The command's `preprocess_arguments` must call `join_face_counts`."""
    for option in fields(MeshOptions):
        flag, metadata = "--" + option.name.replace("_", "-"), option.metadata
        if metadata["parse"] is None:
            add_argument(flag, action="store_true", help=metadata["help"])
        else:
            parse = _parse_face_counts if option.name == "faces" else metadata["parse"]
            add_argument(flag, type=parse, default=option.default, metavar=metadata["metavar"], help=metadata["help"])


def get_mesh_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the values of the flags of `add_mesh_arguments`, as keyword arguments."""
    return {option.name: getattr(args, option.name) for option in fields(MeshOptions)}


def _parse_face_counts(text: str) -> tuple[int, ...]:
    try:
        return parse_face_counts(text)
    except Acc3DError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def join_face_counts(parser: argparse.ArgumentParser, arguments: list[str]) -> list[str]:
    """Join the integers after `--faces` into one argument. An integer that names an existing path is positional."""
    return join_option_values(
        arguments, "--faces", lambda _, argument: argument.isdecimal() and not os.path.lexists(argument)
    )


def join_option_values(arguments: list[str], option: str, continues_list: Callable[[str, str], bool]) -> list[str]:
    """Join the values of `option` into one argument. `nargs="+"` would also consume positional arguments.

    `continues_list(values, argument)` returns whether `argument` is one more value. `option` may be abbreviated.
    """
    joined_arguments: list[str] = []
    is_in_list = False
    for argument in arguments:
        if is_in_list and continues_list(joined_arguments[-1], argument):
            joined_arguments[-1] += f" {argument}"
            continue
        previous_argument = joined_arguments[-1] if joined_arguments else ""
        option_name, separator, _ = argument.partition("=")
        abbreviation = option_name if separator else previous_argument
        is_in_list = abbreviation.startswith(option[:4]) and option.startswith(abbreviation)
        joined_arguments.append(argument)
    return joined_arguments


def create_pair_parser(
    parse_number: Callable[[str], float], separator: str, error_template: str
) -> Callable[[str], tuple[float, float]]:
    """Return an argparse type that parses two numbers. Invalid text is formatted into `error_template`."""

    def parse_pair(text: str) -> tuple[float, float]:
        try:
            first, second = map(parse_number, text.split(separator))
        except ValueError:
            raise argparse.ArgumentTypeError(error_template.format(text)) from None
        return first, second

    return parse_pair


@contextmanager
def treat_sigterm_as_interrupt() -> Iterator[None]:
    """Raise `KeyboardInterrupt` on SIGTERM, so that staging and temporary files are removed."""
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
