"""Validate a training dataset."""

import argparse
from pathlib import Path

from acc3d.errors import Acc3DError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument(
        "data",
        type=Path,
        metavar="DATA",
        help="a directory from `acc3d render` with any one rig, or an Era3D, Acc3D or Wonder3D dataset",
    )
    add_argument(
        "--test",
        dest="test_paths",
        type=Path,
        action="append",
        default=[],
        metavar="PATH",
        help="objects that must not be in DATA: a dataset, a directory of meshes or a list of names; may be repeated",
    )
    add_argument(
        "--batch",
        dest="batch_size",
        type=int,
        default=1,
        metavar="N",
        help="warn if there are fewer objects than a batch of N",
    )
    add_argument(
        "--sample",
        dest="sample_count",
        type=int,
        metavar="N",
        help="read the images of only N view sets (default: all)",
    )
    add_argument(
        "--all",
        dest="show_all",
        action="store_true",
        help="print every diagnostic, instead of the first 3 of each kind",
    )
    add_argument("--strict", action="store_true", help="fail on warnings too")


def run_command(args: argparse.Namespace) -> None:
    from acc3d.data_validation.api import check_dataset
    from acc3d.data_validation.diagnostics import DEFAULT_MESSAGE_LIMIT, format_diagnostics

    report = check_dataset(args.data, test=args.test_paths, batch=args.batch_size, sample=args.sample_count)
    layout_summary = "".join(
        f" ({layout_name}: {set_count})" for layout_name, set_count in sorted(report.layout_counts.items())
    )
    counts = f"Objects: {report.object_count}. View sets: {report.view_set_count}{layout_summary}."
    print(f"{counts} Sets read: {report.inspected_count}.")
    print(
        format_diagnostics(report.diagnostics, None if args.show_all else DEFAULT_MESSAGE_LIMIT) or "No problems found."
    )
    if failures := report.diagnostics if args.strict else report.errors:
        raise Acc3DError(
            f"{args.data} failed validation: {', '.join(dict.fromkeys(diagnostic.kind for diagnostic in failures))}"
        )
