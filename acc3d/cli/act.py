"""Train and use a one-step generator of images, by adversarial consistency training."""

import argparse
import json

from acc3d.cli import train
from acc3d.cli.common import add_device_argument

ACTIONS = {
    "train": "train on images, with no teacher. Run it again to resume",
    "sample": "write samples as PNG files",
    "inpaint": "inpaint a masked region of an image",
    "eval": "print FID, IS, precision and recall as JSON",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action", choices=ACTIONS, help="; ".join(f"{name}: {description}" for name, description in ACTIONS.items())
    )


def create_action_parser(action: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"acc3d act {action}", description=ACTIONS[action])
    parser.set_defaults(action=action)
    add_argument = parser.add_argument
    if action in ("train", "eval"):
        add_argument(
            "--data", required=action == "eval", metavar="DIR", help="a directory of images, or an .npy or .npz file"
        )
    if action == "train":
        train.add_arguments(parser, default_description="a small model of 32 px images, for a CPU")
        return parser
    add_argument("run", metavar="RUN", help="a run directory, a checkpoint or an export")
    add_argument("--steps", type=int, metavar="N", help=f"from 1 to 40 (default: {40 if action == 'inpaint' else 1})")
    add_argument("--seed", type=int, metavar="N", help="default: 0")
    add_device_argument(add_argument)
    if action != "eval":
        add_argument("--label", type=int, metavar="N", help="the class to sample, for a class-conditional model")
    if action == "sample":
        add_argument("--count", type=int, metavar="N", help="default: 64")
        add_argument("--out", required=True, metavar="DIR")
    elif action == "inpaint":
        add_argument("image", metavar="IMAGE")
        add_argument(
            "--mask", required=True, metavar="MASK", help="the same size as IMAGE; white marks the missing pixels"
        )
        add_argument("--out", required=True, metavar="FILE", help="a .png file")
    else:
        add_argument(
            "--count", type=int, metavar="N", help="samples to score (default: 2000; published figures use 50000)"
        )
        add_argument(
            "--inception", metavar="FILE", help="the standard FID network's weights (default: use a ResNet-50)"
        )
    return parser


def run_command(args: argparse.Namespace) -> None:
    options = {name: value for name, value in vars(args).items() if value is not None and name != "action"}

    from acc3d.act import api

    if args.action == "train":
        config, overrides = train.get_config_and_overrides(args)
        api.train(
            config, overrides, data=args.data, out=args.run_directory, max_steps=args.max_steps, device=args.device
        )
    elif args.action == "eval":
        print(json.dumps(api.evaluate(**options), indent=1))
    else:
        getattr(api, args.action)(**options)
