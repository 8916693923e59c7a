"""Make one table and one figure of several training runs."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("runs", nargs="+", metavar="RUN", help="the directories of finished runs")
    add_argument("--reference", metavar="RUN", help="the run that differences are from; needed for two or more runs")
    add_argument(
        "--out",
        dest="output_directory",
        default="comparison",
        metavar="DIR",
        help="receives table.md, .csv and .tex, and figure.png and .pdf (default: comparison)",
    )
    add_argument("--steps", type=int, metavar="N", help="compare the students at N steps (default: each one's own)")


def run_command(args: argparse.Namespace) -> None:
    from acc3d.comparison import compare_runs
    from acc3d.errors import Acc3DError

    if not args.reference and len(args.runs) > 1:
        raise Acc3DError(f"name the run that differences are from, such as --reference {args.runs[0]}")
    compare_runs(args.runs, args.reference or args.runs[0], args.output_directory, steps=args.steps)
