"""Train or distill a model, and export it. Run it again to resume."""

import argparse
from pathlib import Path

from acc3d.cli.common import add_device_argument
from acc3d.errors import Acc3DError


def add_arguments(
    parser: argparse.ArgumentParser, default_description: str = "distill mini-teacher on generated shapes"
) -> None:
    parser.add_argument(
        "config",
        nargs="?",
        metavar="CONFIG",
        help=f"a YAML file or a preset's name (default: {default_description})",
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="setting overrides, such as seed=1")
    parser.add_argument(
        "--out", dest="run_directory", metavar="RUN", help="the run directory (default: runs/<CONFIG's name>)"
    )
    parser.add_argument("--max-steps", type=int, metavar="N", help="stop every stage after this many updates")
    add_device_argument(parser.add_argument)


def get_config_and_overrides(args: argparse.Namespace) -> tuple[str | None, list[str]]:
    """Return CONFIG and the overrides. If CONFIG is omitted, argparse assigns the first override to it."""
    if args.config == "":
        raise Acc3DError("CONFIG is empty: give a YAML file or a preset's name, or omit it")
    if args.config and "=" in args.config and not Path(args.config).is_file():
        return None, [args.config, *args.overrides]
    return args.config, args.overrides


def run_command(args: argparse.Namespace) -> None:
    from acc3d.training.config import TrainConfig
    from acc3d.training.settings import list_sweep_runs, load_settings

    config, overrides = get_config_and_overrides(args)
    runs = list_sweep_runs(config, overrides)
    # Report an invalid setting before diffusers loads. With no CONFIG, the base may be the run's saved settings.
    if config or not (args.run_directory or Path("runs/default").exists()):
        for run_overrides in runs.values():
            load_settings(TrainConfig, config, run_overrides, allow_unused=True)

    from acc3d.training.run import train
    from acc3d.training.sweep import train_sweep

    run_training = train if "" in runs else train_sweep
    run_training(config, overrides, out=args.run_directory, max_steps=args.max_steps, device=args.device)
