"""Behavior common to all commands: the version, environment failures, and the terminal encoding."""

import errno
import io
import json
import logging
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import trimesh

import acc3d
from acc3d import cli
from acc3d.cli import main
from acc3d.models.checkpoint_loading import wrap_load_errors

UNENCODABLE_NAME = "é模\udce9"  # in cp1252, not in cp1252, and a byte that is not UTF-8
ARGUMENTS = {
    "infer": "a.png",
    "mesh": "views --out a.glb",
    "render": "meshes --out data",
    "check": "data",
    "compare": "run",
    "diversity": "a.png",
    "export": "run --out export",
    "eval": "folder meshes --out benchmark",
    "act": "sample run --out samples",
    "sample": "--model run --out samples",
    "view": "a.glb",
}


def replace_command(monkeypatch, command, function):
    """Return the arguments that reach `function`, which replaces the command's `run_command`."""
    monkeypatch.setattr(f"acc3d.cli.{command}.run_command", lambda args: function())
    return [command, *ARGUMENTS.get(command, "").split()]


def raise_error(error):
    raise error


def allocate_while_loading():
    with wrap_load_errors("model"):
        torch.empty(2**60, dtype=torch.uint8)


def test_version_needs_no_installation(tmp_path):
    """`-S` hides site-packages, and with it the package's metadata and every library."""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "-S", "-m", "acc3d", "--version"]
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert process.stdout == f"acc3d {acc3d.__version__}\n", process.stderr


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_out_of_memory_prints_one_line(command, monkeypatch, capsys):
    errors = [
        MemoryError(),
        OSError(errno.ENOMEM, "Cannot allocate memory"),
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`\nSecond line"),
        RuntimeError("MPS backend out of memory (MPS allocated: 17.52 GB)"),
    ]
    for function in (allocate_while_loading, *(lambda error=error: raise_error(error) for error in errors)):
        assert main(replace_command(monkeypatch, command, function)) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert line.startswith("acc3d: error: out of memory: close other programs, or ")


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_hub_denial_prints_one_line(command, monkeypatch, capsys):
    error = OSError("a library's wrapper,\nof several lines")
    error.__cause__ = Exception("401 Client Error")
    error.__cause__.response = SimpleNamespace(status_code=401)
    assert main(replace_command(monkeypatch, command, lambda: raise_error(error))) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "hf auth login" in line


def test_bug_keeps_its_traceback(monkeypatch):
    with pytest.raises(RuntimeError, match="shape mismatch"):
        main(replace_command(monkeypatch, "infer", lambda: raise_error(RuntimeError("shape mismatch"))))


def run_with_encoding(command, encoding, monkeypatch):
    """Return the exit code and the output of `command`, on a terminal with `encoding`."""
    stream = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stream)
        patch.setattr(sys, "stderr", stream)
        exit_code = main(command.split())
    assert stream.errors == "strict"
    return exit_code, stream.buffer.getvalue().decode(encoding)


@pytest.mark.parametrize("command", cli.COMMANDS)
@pytest.mark.parametrize(("encoding", "expected"), [("cp1252", r"é\u6a21\udce9"), ("utf-8", r"é模\udce9")])
def test_printed_and_logged_names_are_escaped(command, encoding, expected, monkeypatch):
    def report_name():
        print(UNENCODABLE_NAME)
        logging.getLogger("acc3d.module").info(UNENCODABLE_NAME)
        raise acc3d.Acc3DError(UNENCODABLE_NAME)

    arguments = " ".join(replace_command(monkeypatch, command, report_name))
    assert run_with_encoding(arguments, encoding, monkeypatch) == (
        1,
        f"{expected}\n{expected}\nacc3d: error: {expected}\n",
    )


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject a file name that is not Unicode")
def test_commands_accept_unencodable_file_name(toy_image, tmp_path, monkeypatch):
    name = UNENCODABLE_NAME
    monkeypatch.chdir(tmp_path)
    Path(name).mkdir()
    shutil.copy(toy_image, f"{name}.png")
    trimesh.creation.box().export(f"{name}/{name}.stl")
    for command in (
        f"infer {name}.png --model mini --no-mesh --out outputs",
        f"render {name} --size 32 --workers 1 --out {name}-data",
        f"check {name}-data",
        f"eval folder {name} --size 32 --no-mesh --skip lpips features --model mini --out {name}-benchmark",
        f"mesh {name}-data/{name} --out {name}.obj",
    ):
        exit_code, output = run_with_encoding(command, "cp1252", monkeypatch)
        assert exit_code == 0 and r"\u6a21" in output and "Traceback" not in output, (command, output)
    assert json.loads(Path(f"outputs/{name}/report.json").read_bytes())["input"]["file"] == f"{name}.png"
    for command in (f"train --out {name}-run", f"export {name} --out export"):
        exit_code, output = run_with_encoding(command, "cp1252", monkeypatch)
        assert exit_code == 1 and "is not valid UTF-8" in output
    assert not Path(f"{name}-run").exists()


def parse_infer_arguments(arguments, monkeypatch):
    parsed_arguments = []
    monkeypatch.setattr("acc3d.cli.infer.run_command", parsed_arguments.append)
    assert main(["infer", *shlex.split(arguments)]) == 0
    return parsed_arguments[0]


@pytest.mark.parametrize(
    "arguments",
    [
        "--timesteps 999,500 1.png 2.png",
        "--timesteps 999 500 1.png 2.png",
        "1.png --timesteps 999, 500 2.png",
        "1.png --timesteps=999 500 2.png",
        "1.png --timestep 999.0 500 --seed 3 2.png",
        "1.png 2.png --timesteps '999 500'",
    ],
)
def test_timesteps_do_not_consume_images(arguments, monkeypatch):
    args = parse_infer_arguments(arguments, monkeypatch)
    assert (str(args.timesteps), args.images) == ("[999, 500]", ["1.png", "2.png"])


def test_numeric_path_after_timesteps_needs_commas(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("100").mkdir()
    args = parse_infer_arguments("--timesteps 999,500 100", monkeypatch)
    assert (args.timesteps, args.images) == ([999, 500], ["100"])
    for arguments, message in (("999 100 a.png", "100 is both a timestep and a path"), ("a.png", "are numbers")):
        with pytest.raises(SystemExit, match="2"):
            main(["infer", "--timesteps", *arguments.split()])
        assert message in capsys.readouterr().err
