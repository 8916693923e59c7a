"""The `acc3d` command.

Each subcommand is a module with `add_arguments(parser)` and `run_command(args)`. Its docstring is its help text. It
imports its dependencies inside `run_command`, so that no command loads another's libraries.

A short command may define `preload_modules(args)`, with the shortcuts of `acc3d.cli.startup`. If the process is the
`acc3d` program, that function runs first, and the process exits without the interpreter's teardown.
"""

import argparse
import io
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module

from acc3d import __version__
from acc3d.cli.startup import run_without_teardown
from acc3d.failures import describe_error

COMMANDS = (
    "infer",
    "sample",
    "mesh",
    "render",
    "check",
    "train",
    "compare",
    "export",
    "eval",
    "diversity",
    "act",
    "bench",
    "app",
    "view",
    "doctor",
)
DEVICE_LOGGER = "acc3d.devices"


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. With no `argv`, the process is the `acc3d` program itself."""
    with _escape_unencodable_output():
        command, args = _parse_arguments(list(sys.argv[1:] if argv is None else argv))
        module = import_module(f"acc3d.cli.{command}")
        if argv is None and hasattr(module, "preload_modules"):
            return run_without_teardown(lambda: _run_steps(command, args, module.preload_modules, module.run_command))
        return _run_steps(command, args, module.run_command)


def _run_steps(command: str, args: argparse.Namespace, *steps: Callable[[argparse.Namespace], None]) -> int:
    """Call each of `steps` with `args`, and return the exit status. An error with a remedy is printed as one line."""
    try:
        with _log_to_terminal():
            for run_step in steps:
                run_step(args)
    except KeyboardInterrupt:
        print("acc3d: interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        if (message := describe_error(error, command)) is None:
            raise
        print(f"acc3d: error: {message}", file=sys.stderr)
        return 1
    return 0


def _parse_arguments(arguments: list[str]) -> tuple[str, argparse.Namespace]:
    """Return the command's name and its parsed arguments."""
    parser = argparse.ArgumentParser(prog="acc3d", description="One image to 12 views and a mesh, in two steps.")
    parser.add_argument("--version", action="version", version=f"acc3d {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    modules = {name: import_module(f"acc3d.cli.{name}") for name in COMMANDS}
    for name, module in modules.items():
        module.add_arguments(subparsers.add_parser(name, help=module.__doc__, description=module.__doc__))
    if not arguments or arguments[0] not in modules:
        parser.parse_args(arguments)  # prints the help, the version or the choices, and exits
    command, *remaining_arguments = arguments
    parser = subparsers.choices[command]
    if hasattr(modules[command], "create_action_parser"):  # a command with subcommands
        action = parser.parse_args(remaining_arguments[:1]).action
        parser, remaining_arguments = modules[command].create_action_parser(action), remaining_arguments[1:]
    if hasattr(modules[command], "preprocess_arguments"):  # a command with syntax that argparse cannot express
        remaining_arguments = modules[command].preprocess_arguments(parser, remaining_arguments)
    return command, parser.parse_intermixed_args(remaining_arguments)


@contextmanager
def _escape_unencodable_output() -> Iterator[None]:
    """Print characters that the terminal's encoding lacks, and a file name's undecodable bytes, as escapes."""
    with ExitStack() as stack:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stack.callback(stream.reconfigure, errors=stream.errors)
                stream.reconfigure(errors="backslashreplace")
        yield


@contextmanager
def _log_to_terminal() -> Iterator[None]:
    """Log progress to stdout, and a device fallback to stderr, since any command may precede its JSON with one."""
    with ExitStack() as stack:
        for name, stream in (("acc3d", sys.stdout), (DEVICE_LOGGER, sys.stderr)):
            logger, handler = logging.getLogger(name), logging.StreamHandler(stream)
            if name != DEVICE_LOGGER:
                handler.addFilter(lambda record: record.name != DEVICE_LOGGER)
            stack.callback(logger.setLevel, logger.level)
            stack.callback(logger.removeHandler, handler)
            logger.setLevel(logging.INFO)
            logger.addHandler(handler)
        yield
