"""Print the machine, the versions and each model's requirements, for a bug report."""

import argparse
import json
import logging

from acc3d.cli.common import add_backbone_argument, add_device_argument
from acc3d.errors import Acc3DError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_argument = parser.add_argument
    add_argument(
        "--model", metavar="M", help="also run a short self-check of this model, which is downloaded if necessary"
    )
    add_argument("--adapter", metavar="A", help="a LoRA to merge for the self-check")
    add_backbone_argument(add_argument)
    add_device_argument(add_argument)
    add_argument("--json", dest="as_json", action="store_true", help="print the report as JSON, and nothing else")


def run_command(args: argparse.Namespace) -> None:
    from acc3d.doctor import diagnose_environment, format_report

    if args.as_json:
        logging.getLogger("acc3d").setLevel(logging.ERROR)
    report = diagnose_environment(args.model, adapter=args.adapter, backbone=args.backbone, device=args.device)
    print(json.dumps(report, indent=1) if args.as_json else format_report(report))
    if args.model and not report["self_check"]["passed"]:
        raise Acc3DError(f"the self-check failed: {report['self_check']['results']['error']}")
