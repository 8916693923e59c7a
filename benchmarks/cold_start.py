"""Time `acc3d infer` in new processes: a cutout to a GLB with `mini`, SAM's share for a photo, and a model's start.

    python benchmarks/cold_start.py [--photo FILE] [--model DIR [--adapter DIR]] [--repeats N]

Each figure is the median wall time of N runs, after one run that fills the file system's cache and acc3d's own.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLE_PATH = Path(__file__).parents[1] / "data/examples/robot.png"
# The `acc3d` program, ended at the first forward pass of any network.
UNTIL_FIRST_PASS = """
import os, sys
from acc3d.cli.startup import pause_garbage_collection
with pause_garbage_collection():
    import torch
torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: os._exit(0))
from acc3d.cli import main
sys.exit(main() or "no network ran")
"""


def time_infer(launcher: list[str], arguments: list[str], repeat_count: int) -> dict[str, float]:
    """Return the median seconds of the whole process, and of each stage in its report."""
    runs = []
    for _ in range(1 + repeat_count):
        with tempfile.TemporaryDirectory() as output_directory:
            command = [sys.executable, *launcher, "infer", *arguments, "--device", "cpu", "--out", output_directory]
            start_time = time.perf_counter()
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            seconds = {"process": time.perf_counter() - start_time}
            for report_path in Path(output_directory).glob("*/report.json"):
                seconds |= json.loads(report_path.read_text())["seconds"]
            runs.append(seconds)
    return {stage: round(statistics.median(run[stage] for run in runs[1:]), 2) for stage in runs[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--photo", help="a photo with a cluttered background; its `cutout` stage is SAM's share")
    parser.add_argument("--model", help="a model to time until its first network pass")
    parser.add_argument("--adapter", help="that model's adapter")
    parser.add_argument("--repeats", dest="repeat_count", type=int, default=3)
    args = parser.parse_args()
    cases = {"cutout to GLB": (["-m", "acc3d"], [str(EXAMPLE_PATH), "--model", "mini"])}
    if args.photo:
        cases["photo to views"] = (["-m", "acc3d"], [args.photo, "--model", "mini", "--no-mesh"])
    if args.model:
        model_arguments = ["--model", args.model, *(["--adapter", args.adapter] if args.adapter else [])]
        cases["start to first network pass"] = (["-c", UNTIL_FIRST_PASS], [str(EXAMPLE_PATH), *model_arguments])
    for name, (launcher, arguments) in cases.items():
        print(f"{name}, in seconds: {time_infer(launcher, arguments, args.repeat_count)}")


if __name__ == "__main__":
    main()
