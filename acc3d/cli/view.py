"""Open a mesh in a desktop window."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("mesh", metavar="MESH", help="a mesh file, or a directory written by acc3d infer")
    add_argument("--up", choices=("y", "z"), help="the file's up axis (default: z for STL and 3MF, else y)")
    add_argument("--screenshot", metavar="PNG", help="save the first rendered frame, and close the window")


def run_command(args: argparse.Namespace) -> None:
    from acc3d.app.viewer import view_mesh

    view_mesh(**vars(args))
