"""Tests of the validation of mesh options, and of the flags that derive from them."""

from dataclasses import asdict
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from acc3d.cli import main
from acc3d.errors import Acc3DError
from acc3d.mesh_options import MeshOptions


@pytest.fixture
def parse_command(monkeypatch, tmp_path):
    """Return a function that returns the parsed arguments of a command line, in an empty working directory."""
    monkeypatch.chdir(tmp_path)

    def get_arguments(command_line):
        command, *arguments = command_line.split()
        monkeypatch.setattr(f"acc3d.cli.{command}.run_command", run_command := Mock())
        assert main([command, *arguments]) == 0
        return run_command.call_args.args[0]

    return get_arguments


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--faces 5000 {}", (5000,)),
        ("--faces 5000 1000 200 {}", (5000, 1000, 200)),
        ("--faces=5000 1000 {}", (5000, 1000)),
        ("{} --face 5000 1000", (5000, 1000)),
    ],
)
@pytest.mark.parametrize("input_name", ["a.png", "0042"])
def test_faces_do_not_consume_positional_arguments(parse_command, arguments, expected, input_name):
    Path(input_name).touch()
    mesh_arguments = parse_command(f"mesh {arguments.format(input_name)} --out a.glb")
    infer_arguments = parse_command(f"infer {arguments.format(input_name)}")
    assert (mesh_arguments.faces, str(mesh_arguments.views)) == (expected, input_name)
    assert (infer_arguments.faces, infer_arguments.images) == (expected, [input_name])


@pytest.mark.parametrize("command_line", ["mesh views --out a.glb", "infer a.png"])
def test_flag_defaults_equal_option_defaults(parse_command, command_line):
    assert asdict(MeshOptions()).items() <= vars(parse_command(command_line)).items()


def test_thousands_separator_is_not_read_as_two_counts(capsys):
    with pytest.raises(SystemExit):
        main(["mesh", "views", "--out", "a.glb", "--faces", "150,500"])
    assert "separated by spaces" in capsys.readouterr().err


def test_face_counts_are_sorted_in_descending_order():
    assert MeshOptions(faces=np.array([200, 5000, 1000, 200])).face_counts == (5000, 1000, 200)
    assert MeshOptions(faces=np.int64(300)).face_counts == (300,)


@pytest.mark.parametrize(
    ("options", "suffix", "expected_message"),
    [
        ({"faces": [5000, 3]}, ".glb", "faces must be from 100 to 500,000, not 3"),
        ({"faces": []}, ".glb", "1 to 8 different counts"),
        ({"faces": "5000"}, ".glb", "must be an integer"),
        ({"faces": None}, ".glb", "must be an integer"),
        ({"height": float("nan")}, ".glb", "height must be from"),
        ({"height": True}, ".glb", "must be a number"),
        ({"height": 1, "size_mm": 80}, ".glb", "both set the scale"),
        ({"origin": "top"}, ".glb", "base or center"),
        ({"texture_size": 16384}, ".glb", "from 64 to 8,192 px"),
        ({"flat_base": "no"}, ".stl", "True or False"),
        ({"texture_size": 512}, ".stl", "has no texture"),
        ({"faces": [500, 200]}, ".3mf", "has no levels of detail"),
        ({"min_wall_thickness": 1}, ".glb", "also needs --size-mm or --height"),
        ({"min_wall_thickness": 30}, ".stl", "more than 20% of the object's size, 100 mm"),
    ],
)
def test_invalid_or_conflicting_options_are_rejected(options, suffix, expected_message):
    with pytest.raises(Acc3DError, match=expected_message):
        MeshOptions(**options).check_format(suffix)
