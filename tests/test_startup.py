"""The `acc3d` program's shortcuts at start and exit change no result, and never reach a caller of `main(argv)`."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest

from acc3d.cli import main


def run_python(code, *arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "PYTHONUNBUFFERED": ""}
    return subprocess.run([sys.executable, "-c", code, *arguments], env=environment, capture_output=True, text=True)


def test_program_runs_mini_without_optional_libraries(toy_image, tmp_path):
    arguments = ["infer", str(toy_image), "--device", "cpu", "--no-mesh", "--out"]
    code = """
import sys
from acc3d.cli import main
status = main()
print(sorted({"peft", "transformers", "torch._dynamo", "sympy", "scipy.stats", "trimesh"} & sys.modules.keys()))
sys.exit(status)
"""
    process = run_python(code, *arguments, tmp_path / "program")
    assert (process.returncode, process.stderr, process.stdout.splitlines()[-1]) == (0, "", "[]")

    frozen_count = gc.get_freeze_count()
    assert main([*arguments, str(tmp_path / "function")]) == 0
    assert gc.get_freeze_count() == frozen_count
    actual, expected = (tmp_path / name / toy_image.stem / "views.png" for name in ("program", "function"))
    assert actual.read_bytes() == expected.read_bytes()


@pytest.mark.parametrize(("result", "expected_status"), [("3", 3), ("1 / 0", 1)])
def test_exit_keeps_status_output_and_exit_handlers(result, expected_status):
    process = run_python(f"""
import atexit, sys
from acc3d.cli.startup import run_without_teardown
def run_program():
    atexit.register(print, "handler")
    print("buffered")
    return {result}
sys.exit(run_without_teardown(run_program))
""")
    assert (process.returncode, process.stdout) == (expected_status, "buffered\nhandler\n")
    assert ("ZeroDivisionError" in process.stderr) == (expected_status == 1)


def test_missing_image_is_reported_before_torch_is_imported():
    code = "import sys; from acc3d.cli import main; status = main(); print('torch' in sys.modules); sys.exit(status)"
    process = run_python(code, "infer", "absent.png")
    assert (process.returncode, process.stdout) == (1, "False\n") and "does not exist" in process.stderr
