"""Export a checkpoint as a diffusers pipeline or a PEFT adapter."""

import argparse

from acc3d.cli.common import add_backbone_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run directory, for its latest checkpoint, or a checkpoint file")
    parser.add_argument("--out", dest="output_directory", required=True, metavar="DIR", help="the output directory")
    parser.add_argument("--adapter", action="store_true", help="write only the LoRA, in PEFT's format")
    parser.add_argument("--half", action="store_true", help="store the weights in float16")
    parser.add_argument("--packed", action="store_true", help="store the UNet in 8 bits, which only acc3d loads")
    parser.add_argument("--model", metavar="PATH", help="the new location of the run's teacher, if it has moved")
    add_backbone_argument(parser.add_argument)


def run_command(args: argparse.Namespace) -> None:
    from acc3d.training.export import export

    export_path = export(
        args.run,
        args.output_directory,
        adapter=args.adapter,
        half=args.half,
        packed=args.packed,
        model=args.model,
        backbone=args.backbone,
    )
    print(f"Wrote {export_path}")
