"""Serve a web page and an HTTP API that convert images or views to meshes, and keep every job."""

import argparse
from typing import Any

from acc3d.app.config import DEFAULT_MAX_QUEUE_LENGTH
from acc3d.cli.common import add_loading_arguments, add_model_arguments, treat_sigterm_as_interrupt


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add_argument(flag: str, **options: Any) -> argparse.Action:
        if flag == "--model":
            options |= {"action": "append", "help": f"{options['help']}. Repeat it to offer several models"}
        return parser.add_argument(flag, **options)

    add_argument("--out", default="outputs", metavar="DIR", help="keep each job in DIR/<id>/ (default: outputs)")
    add_model_arguments(add_argument)
    add_loading_arguments(add_argument)
    add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1, this machine only)")
    add_argument("--port", type=int, metavar="N", help="default: the first free port from 7860")
    add_argument(
        "--token",
        metavar="T",
        help="the secret that requests must carry (default: $ACC3D_TOKEN; else none on loopback, and a random one "
        "on any other --host)",
    )
    add_argument(
        "--max-queue-length",
        type=int,
        default=DEFAULT_MAX_QUEUE_LENGTH,
        metavar="N",
        help=f"refuse jobs while this many are waiting (default: {DEFAULT_MAX_QUEUE_LENGTH})",
    )


def run_command(args: argparse.Namespace) -> None:
    from acc3d.app.server import launch_app

    with treat_sigterm_as_interrupt():
        launch_app(**vars(args))
