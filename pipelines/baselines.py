"""Train Acc3D, its ablations and its baselines on one teacher at equal cost, and compare them.

    python pipelines/baselines.py data.root=IMAGES

Every method gets as many network passes as `full` takes, so `edge.steps=N` sets the budget of all. The runs of one
seed share their warm-up. Run the same command again to resume.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from acc3d import Acc3DError, Acc3DPipeline, cli
from acc3d.bench.passes import PassCounter
from acc3d.outcome import REPORT_FILE
from acc3d.settings.layers import LayerParser
from acc3d.testing.random_data import RandomExamples
from acc3d.training.config import TrainConfig
from acc3d.training.defaults import resolve_config
from acc3d.training.run import load_run_settings
from acc3d.training.settings import list_presets, serialize_config
from acc3d.training.workspace import CONFIG_FILE

REFERENCE_METHOD = "full"
ABLATIONS = ("no-warmup", "no-distillation", "no-discriminators", "whole-range")
BASELINES = ("lcm", "dmd2", "act-only", "act-aug")


@dataclass(frozen=True)
class Method:
    name: str
    overrides: list[str]  # of the base preset
    steps: dict[str, int]  # by stage
    pass_count: float


def list_method_paths() -> dict[str, Path]:
    return {path.stem: path for name, path in list_presets().items() if name.startswith("ablations/")}


def read_overrides(path: Path) -> list[str]:
    """Return the settings of the YAML file `path` as `key=value` strings."""
    layer, _ = LayerParser(TrainConfig()).parse_file(path)
    return [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in layer.values.items()]


def plan_methods(base: str, names: Sequence[str], user_overrides: Sequence[str]) -> list[Method]:
    """Return the reference method and then `names`, each with its last stage's steps set to match that one's cost."""
    shared_overrides = [override.replace("?=", "=", 1).replace("=", "?=", 1) for override in user_overrides]
    base_config = resolve_config(base, shared_overrides)
    pipeline = Acc3DPipeline.from_pretrained(
        base_config.model, backbone=base_config.backbone, device="cpu", precision="fp32"
    )
    counter = PassCounter(pipeline, RandomExamples(pipeline.backbone).get_batch([0], [torch.Generator()]).condition)
    methods: list[Method] = []
    for name in dict.fromkeys([REFERENCE_METHOD, *names]):
        overrides = [*shared_overrides, *read_overrides(list_method_paths()[name])]
        config = resolve_config(base, overrides)
        steps = {stage: config.stage_settings[stage].steps for stage in config.stage_names}
        costs = {objective.name: counter.count_stage_passes(objective, config) for objective in config.objectives}
        pass_count = sum(cost.cache_passes + cost.update_passes * steps[stage] for stage, cost in costs.items())
        if methods:
            last_stage = config.stage_names[-1]
            added_steps = round((methods[0].pass_count - pass_count) / costs[last_stage].update_passes)
            added_steps = max(added_steps, 1 - steps[last_stage])
            steps[last_stage] += added_steps
            pass_count += added_steps * costs[last_stage].update_passes
            overrides.append(f"{last_stage}.steps={steps[last_stage]}")
        methods.append(Method(name, overrides, steps, pass_count))
    return methods


def has_current_report(base: str, overrides: Sequence[str], method: Method, run_directory: Path) -> bool:
    """Return whether the run has finished and was scored with these settings."""
    report_path, config_path = run_directory / REPORT_FILE, run_directory / CONFIG_FILE
    if not (report_path.is_file() and config_path.is_file()):
        return False
    config, _ = load_run_settings(base, overrides, run_directory)
    return (
        config_path.read_text("utf-8") == serialize_config(config)
        and config_path.stat().st_mtime <= report_path.stat().st_mtime
        and json.loads(report_path.read_bytes())["steps"] == method.steps
    )


def train_methods(args: argparse.Namespace, methods: Sequence[Method]) -> tuple[list[Path], list[Path]]:
    """Return the runs that have a report, including those that regressed, and the runs that stopped with an error."""
    scored_runs, failed_runs = [], []
    for seed in dict.fromkeys(args.seeds):
        reference_run = args.output_directory / f"{REFERENCE_METHOD}-seed{seed}"
        for method in methods:
            run_directory = args.output_directory / f"{method.name}-seed{seed}"
            overrides = [*method.overrides, f"seed={seed}"]
            if run_directory != reference_run and "warmup" in method.steps:
                overrides.append(f"reuse_run={reference_run}")
            if not has_current_report(args.base, overrides, method, run_directory):
                print(f"Training {run_directory}", flush=True)
                device_option = ["--device", args.device] if args.device else []
                status = cli.main(["train", args.base, *overrides, "--out", str(run_directory), *device_option])
                if status > 1:  # a signal stopped it
                    sys.exit(status)
            is_scored = has_current_report(args.base, overrides, method, run_directory)
            (scored_runs if is_scored else failed_runs).append(run_directory)
            if not scored_runs:
                raise Acc3DError(f"the reference run {reference_run} failed, so no other run was started")
    return scored_runs, failed_runs


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_argument = parser.add_argument
    add_argument("overrides", nargs="*", metavar="key=value", help="a setting, for each run in which it has an effect")
    add_argument("--base", default="ddpm-cifar10", help="the teacher's preset or YAML file (default: %(default)s)")
    add_argument("--out", dest="output_directory", type=Path, default=Path("runs/baselines"), metavar="DIR")
    add_argument("--seeds", type=int, nargs="+", default=[0, 1], metavar="N")
    method_names = sorted(list_method_paths())
    add_argument("--methods", nargs="+", choices=method_names, default=[*ABLATIONS, *BASELINES], metavar="NAME")
    add_argument("--device")
    add_argument("--plan", action="store_true", help="print each method's updates and cost, and train nothing")
    return parser.parse_intermixed_args(arguments)


def main(arguments: Sequence[str] | None = None) -> int:
    args = parse_arguments(arguments)
    methods = plan_methods(args.base, args.methods, args.overrides)
    for method in methods:
        steps = ", ".join(f"{stage}.steps={step_count}" for stage, step_count in method.steps.items())
        print(f"{method.name:20} {method.pass_count:10,.0f} passes  {steps}", flush=True)
    if args.plan:
        return 0
    scored_runs, failed_runs = train_methods(args, methods)
    runs = [str(run) for run in scored_runs]
    for step_count, directory_name in ((1, "table-1-step"), (2, "table")):
        options = ["--steps", str(step_count), "--out", str(args.output_directory / directory_name)]
        if status := cli.main(["compare", *runs, "--reference", runs[0], *options]):
            return status
    if failed_runs:
        raise Acc3DError(
            f"these runs stopped with an error, and are not in the table: {', '.join(map(str, failed_runs))}"
        )
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Acc3DError as error:
        sys.exit(f"error: {error}")
