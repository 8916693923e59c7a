"""Render meshes, or generated shapes, to training data."""

import argparse
from pathlib import Path

from acc3d.cli.common import create_pair_parser


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument(
        "meshes",
        nargs="?",
        type=Path,
        metavar="MESHES",
        help="a GLB, glTF, OBJ, PLY or STL file, or a directory of them",
    )
    add_argument(
        "--out", required=True, type=Path, metavar="DATA", help="the output directory; complete view sets are kept"
    )
    add_argument("--size", type=int, default=512, metavar="PX", help="the side length of each image (default: 512)")
    add_argument(
        "--up",
        choices=("y", "z"),
        default="y",
        help="the up axis of OBJ, PLY and STL files that acc3d did not write (default: y; GSO's is z)",
    )
    add_argument(
        "--rig",
        default="era3d",
        metavar="RIG",
        help="the cameras: a rig's name, such as era3d (default; also named level), aligned, wonder3d or zero123plus; "
        "the path of a cameras.json; or module:RIG",
    )
    add_argument(
        "--crop-size",
        type=int,
        metavar="PX",
        help="the object's size in an aligned rig's input (default: the rig's own)",
    )
    add_argument("--turns", type=int, default=0, metavar="N", help="additional view sets per mesh, randomly rotated")
    add_argument("--augment", action="store_true", help="also stretch, mirror and recolor the rotated view sets")
    add_argument(
        "--shapes", type=int, default=0, metavar="N", help="add N generated shapes; MESHES may then be omitted"
    )
    add_argument(
        "--list", dest="names", type=Path, metavar="FILE", help="render only the objects in FILE, a text or JSON list"
    )
    add_argument(
        "--seed", type=int, default=0, metavar="N", help="the seed of shapes, rotations and lighting (default: 0)"
    )
    add_argument("--workers", type=int, metavar="N", help="the worker process count (default: one per core)")
    parse_shard = create_pair_parser(int, "/", "{!r} is not I/N, such as 0/8")
    add_argument(
        "--shard",
        type=parse_shard,
        default=(0, 1),
        metavar="I/N",
        help="render shard I of N, counted from 0, such as 0/8",
    )


def run_command(args: argparse.Namespace) -> None:
    from acc3d.render.dataset import render_dataset

    render_dataset(**vars(args))
