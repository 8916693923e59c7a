"""Measure the full-size model's time, FLOPs and memory, compared with the authors' pipeline."""

import argparse
import json
import logging

from acc3d.cli.common import add_device_argument, treat_sigterm_as_interrupt


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument("--json", dest="as_json", action="store_true", help="print the whole report as JSON, and nothing else")
    add_argument("--image", metavar="FILE", help="an RGBA cutout (default: a render of a generated shape)")
    add_argument(
        "--backbone", default=argparse.SUPPRESS, metavar="B", help="era3d (the default), wonder3d or zero123plus"
    )
    add_argument("--steps", type=int, default=2, metavar="N", help="the step count of both pipelines (default: 2)")
    add_device_argument(add_argument)
    add_argument(
        "--precision", choices=("auto", "fp32", "bf16", "fp16"), help="the dtype of acc3d's pipeline, as for infer"
    )
    add_argument(
        "--vae",
        default=argparse.SUPPRESS,
        metavar="V",
        help="a directory, a Hub id or random (default: stabilityai/sd-vae-ft-mse)",
    )
    add_argument(
        "--whole",
        action="store_true",
        help="on a CPU, run all of the baseline, without extrapolation: takes about twice as long",
    )
    add_argument(
        "--compile", dest="compiled", action="store_true", help="compile acc3d's pipeline first; intended for a GPU"
    )
    add_argument(
        "--preset",
        default=argparse.SUPPRESS,
        metavar="P",
        help="the training preset or YAML file to profile (default: era3d-fast)",
    )
    add_argument("--train-size", type=int, metavar="PX", help="also run one training iteration, on images of this size")
    add_argument("--dry-run", action="store_true", help="check the benchmark itself in seconds, on tiny networks")


def run_command(args: argparse.Namespace) -> None:
    from acc3d.bench.api import time_pipeline
    from acc3d.bench.table import format_report_table

    options = dict(vars(args))
    if as_json := options.pop("as_json"):
        logging.getLogger("acc3d").setLevel(logging.ERROR)
    with treat_sigterm_as_interrupt():  # so that the temporary checkpoint is removed
        report = time_pipeline(**options)
    print(json.dumps(report, indent=1) if as_json else format_report_table(report))
