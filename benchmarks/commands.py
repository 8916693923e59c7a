"""Time each command on a small and a large input, as a new process and as a Python call.

    python benchmarks/commands.py --cutouts DIR --meshes DIR --cifar FILE [--only COMMAND ...]

The Python figure is the command's own function, called with the same arguments in a process that has imported acc3d.
`meshing.py`, `app_load.py` and `acc3d bench` time the rest.
"""

import argparse
import io
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import acc3d
from acc3d.cli import main as run_command
from acc3d.render.sources import find_meshes

CASES = {  # later cases read the output of earlier ones
    "infer, 1 cutout": "infer {cutout} --model mini --out {out}/infer-1",
    "infer, 8 cutouts": "infer {cutouts} --model mini --out {out}/infer-8",
    "render, 1 scan": "render {meshes} --list {lists}/1.txt --out {out}/render-1",
    "render, 12 scans": "render {meshes} --list {lists}/12.txt --out {out}/render-12",
    "check, 1 scan": "check {out}/render-1",
    "check, 12 scans": "check {out}/render-12",
    "eval, 1 scan": "eval gso {meshes} --list {lists}/1.txt --model mini --out {out}/eval-1",
    "eval, 3 scans": "eval gso {meshes} --list {lists}/3.txt --model mini --out {out}/eval-3",
    "diversity, 1 cutout": "diversity {cutout} --model mini --out {out}/diversity-1",
    "diversity, 8 cutouts": "diversity {cutouts} --model mini --out {out}/diversity-8",
    "sample, 1 image in 2 steps": "sample --model ddpm-cifar10 --steps 2 --count 1 --out {out}/sample-1",
    "sample, 32 images in 2 steps": "sample --model ddpm-cifar10 --steps 2 --count 32 --out {out}/sample-32",
    "train, its first 2 updates": "train --max-steps 2 --out {out}/run",
    "export": "export {out}/run --out {out}/export",
    "act train, 2 updates": "act train --data {cifar} --max-steps 2 --out {out}/act",
    "act sample, 64 images": "act sample {out}/act --out {out}/act-samples",
    "doctor": "doctor",
}


def time_process(arguments: list[str]) -> float:
    start_time = time.perf_counter()
    result = subprocess.run([sys.executable, "-m", "acc3d", *arguments], capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"acc3d {shlex.join(arguments)} failed: {result.stderr}")
    return time.perf_counter() - start_time


def time_call(arguments: list[str]) -> float:
    start_time, output = time.perf_counter(), io.StringIO()
    with redirect_stdout(output), redirect_stderr(output):
        exit_status = run_command(arguments)
    if exit_status:
        sys.exit(f"acc3d {shlex.join(arguments)} failed: {output.getvalue()}")
    return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cutouts", type=Path, required=True, help="a directory with 8 PNG cutouts or more")
    parser.add_argument("--meshes", type=Path, required=True, help="a directory with 12 scans or more")
    parser.add_argument("--cifar", required=True, help="32 px images, as `acc3d act train --data` takes them")
    parser.add_argument("--only", nargs="+", metavar="COMMAND")
    args = parser.parse_args()
    for name in acc3d.__all__:
        getattr(acc3d, name)
    cutout_paths, mesh_names = sorted(map(str, args.cutouts.glob("*.png")))[:8], list(find_meshes(args.meshes))
    with tempfile.TemporaryDirectory() as directory:
        for count in (1, 3, 12):
            Path(directory, f"{count}.txt").write_text("\n".join(mesh_names[-count:]))
        paths = {"cutout": cutout_paths[0], "meshes": args.meshes, "cifar": args.cifar, "lists": directory}
        fields = {name: shlex.quote(str(path)) for name, path in paths.items()} | {"cutouts": shlex.join(cutout_paths)}
        print("| command and input | command line, s | Python, s |\n|---|---|---|")
        for name, template in CASES.items():
            if args.only and template.split()[0] not in args.only:
                continue
            seconds = [
                measure(shlex.split(template.format(out=shlex.quote(f"{directory}/{measure.__name__}"), **fields)))
                for measure in (time_process, time_call)
            ]
            print(f"| {name} | {seconds[0]:.1f} | {seconds[1]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
