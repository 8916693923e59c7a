"""The `--timesteps` option, whose values may be separated by commas or by spaces."""

import argparse
import os
import re
from functools import partial

from acc3d.cli.common import AddArgument, join_option_values

OPTION = "--timesteps"
NUMBERS_PATTERN = re.compile(r",?(?:-?\d+(?:\.\d*)?(?:,\s*|\s+|$))*")


def add_timesteps_argument(add_argument: AddArgument) -> None:
    """Add the option. The command's module must define `preprocess_arguments` as `join_timesteps`."""
    add_argument(
        OPTION,
        type=_parse_timesteps,
        metavar="T,T",
        help="the descending timesteps to sample at, such as 999,500 or 999 500 (default: the model's)",
    )


def join_timesteps(parser: argparse.ArgumentParser, arguments: list[str]) -> list[str]:
    """Join the numbers after `--timesteps` into one argument."""
    return join_option_values(arguments, OPTION, partial(_continues_list, parser))


def _continues_list(parser: argparse.ArgumentParser, values: str, argument: str) -> bool:
    if not argument or not NUMBERS_PATTERN.fullmatch(argument):
        return False
    if values.endswith(",") or not os.path.lexists(argument):
        return True
    if "," not in values:
        parser.error(
            f"{argument} is both a timestep and a path: separate the timesteps by commas, or write ./{argument}"
        )
    return False


def _parse_timesteps(text: str) -> list[float]:
    try:
        values = [float(word) for word in text.replace(",", " ").split()]
    except ValueError:
        values = []
    if not values:
        raise argparse.ArgumentTypeError(f"timesteps are numbers, such as 999,500; not {text!r}")
    return [int(value) if value.is_integer() else value for value in values]
