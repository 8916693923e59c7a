import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from unittest.mock import MagicMock

import numpy as np
import pytest
import trimesh
from PIL import Image

from acc3d.cli import main


@pytest.fixture
def mesh_directory(tmp_path):
    """Return a directory with a square mesh facing +Z: red at the top left, green at the top right, blue below."""
    texture = Image.new("RGB", (64, 64), "blue")
    texture.paste("red", (0, 0, 32, 32))
    texture.paste("lime", (32, 0, 64, 32))
    vertices = np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]])
    material = trimesh.visual.material.PBRMaterial(baseColorTexture=texture)
    visual = trimesh.visual.TextureVisuals(uv=vertices[:, :2], material=material)
    trimesh.Trimesh(vertices, [[0, 1, 2], [0, 2, 3]], visual=visual).export(tmp_path / "mesh.glb")
    return tmp_path


def test_errors_name_the_file_or_the_extra(mesh_directory, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "open3d", None)
    for mesh, message in (
        ("absent.glb", "absent.glb does not exist"),
        (str(mesh_directory), 'pip install "acc3d[view]"'),
    ):
        assert main(["view", mesh]) == 1
        assert message in capsys.readouterr().err


def test_screenshot_replaces_only_an_unmodified_screenshot(mesh_directory, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "open3d", open3d := MagicMock())
    screenshot_path = mesh_directory / "screenshot.png"
    arguments = ["view", str(mesh_directory), "--screenshot", str(screenshot_path)]
    for level in (0, 1):
        open3d.visualization.Visualizer().capture_screen_float_buffer.return_value = np.full((2, 2, 3), level)
        assert main(arguments) == 0
        assert np.all(np.asarray(Image.open(screenshot_path)) == 255 * level)
    screenshot_path.write_text("annotated")
    assert main(arguments) == 1
    assert "screenshot.png was modified" in capsys.readouterr().err and screenshot_path.read_text() == "annotated"


@pytest.mark.skipif(not (find_spec("open3d") and shutil.which("xvfb-run")), reason="needs the view extra and Xvfb")
def test_window_renders_front_view_with_upright_texture(mesh_directory):
    command = [sys.executable, "-m", "acc3d", "view", mesh_directory, "--screenshot", mesh_directory / "screenshot.png"]
    subprocess.run(["xvfb-run", "-a", *command], check=True)
    screenshot = np.asarray(Image.open(mesh_directory / "screenshot.png"))
    assert [screenshot[y, x].argmax() for x, y in ((380, 260), (580, 260), (480, 460))] == [0, 1, 2]
    headless_environment = {name: value for name, value in os.environ.items() if "DISPLAY" not in name}
    process = subprocess.run(command[:-2], env=headless_environment, capture_output=True, text=True)
    assert process.returncode == 1 and "cannot open a window" in process.stderr
