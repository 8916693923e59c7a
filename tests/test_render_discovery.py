"""Mesh file discovery, and the parsing of object name lists."""

import json

import pytest
import trimesh

from acc3d.cli import main
from acc3d.data.discovery import find_examples
from acc3d.data_validation.api import check_dataset
from acc3d.errors import Acc3DError
from acc3d.render.dataset import render_dataset
from acc3d.render.sources import filter_meshes_by_name, find_meshes
from acc3d.rigs.era3d import ALIGNED_RIG

MESHES = dict.fromkeys(["box", "café chair", "Shoe", "set #2", "a, b", "007", "sub_cup_obj", "cup_glb"])
LIST_FORMS = {
    "utf-16": "box\r\ncafé chair\r\n".encode("utf-16"),
    "utf-16 big-endian": "\ufeffbox\ncafé chair".encode("utf-16-be"),
    "carriage returns": "box\rcafé chair\r".encode(),
    "concatenated files": "\ufeffbox\n\ufeffcafé chair\n".encode(),
    "case and decomposed accent": "BOX.GLB\ncafe\u0301\u00a0chair # comment".encode(),
    "paths": "./meshes/box.glb\nC:\\scans\\café chair\\\n".encode(),
    "csv": 'name,\n"box",\n"café chair",\n,\n'.encode(),
    "table": "sep=;\nid;Name;remark\n1;box;like cup.glb\n2;café chair;\n".encode(),
    "python list": "['box', 'café chair']".encode(),
    "typed json": '```json\n// held out\n[\n  "box",\n  "café chair",\n]\n```\n'.encode(),
    "one line": "box, café chair".encode(),
    "bullets": "- box\n2. café chair".encode(),
    "json": json.dumps(["renders/box/", "café chair.glb"]).encode(),
}


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("lists")
    for name in ("box.glb", "café chair.glb", "cup.glb", "cup.stl"):
        trimesh.creation.box((3, 2, 1)).export(root / name)
    render_dataset(root, root / "data", size=16, rig="aligned", workers=1)
    return root / "data"


def find_leaked_names(data_directory, list_path):
    diagnostics = check_dataset(data_directory, test=list_path, sample=1).diagnostics
    messages = [diagnostic.message for diagnostic in diagnostics if diagnostic.kind == "test object in training set"]
    return [message.removeprefix(f"{data_directory}/").partition(" is also in")[0] for message in messages]


@pytest.mark.parametrize("form", LIST_FORMS)
def test_every_list_form_selects_and_checks_same_objects(data_directory, tmp_path, form):
    list_path = tmp_path / "names.txt"
    list_path.write_bytes(LIST_FORMS[form])
    assert list(filter_meshes_by_name(MESHES, list_path)) == ["box", "café chair"]
    assert find_leaked_names(data_directory, list_path) == ["box", "café chair"]


def test_single_line_may_be_space_separated():
    assert list(filter_meshes_by_name(MESHES, ["box.glb Shoe"])) == ["box", "Shoe"]


def test_known_name_takes_precedence_over_list_syntax(tmp_path):
    (tmp_path / "names.txt").write_text("set #2\na, b\n007\ngso/Shoe/meshes/model.obj\nsub/cup.obj\ncup.glb\n")
    assert list(filter_meshes_by_name(MESHES, tmp_path / "names.txt")) == [
        "set #2",
        "a, b",
        "007",
        "Shoe",
        "sub_cup_obj",
        "cup_glb",
    ]


def test_ambiguous_list_is_rejected_or_matches_every_candidate(data_directory, tmp_path):
    list_path = tmp_path / "names.txt"
    list_path.write_text("cup\n")
    with pytest.raises(Acc3DError, match="no mesh is named 'cup'"):
        filter_meshes_by_name(MESHES, list_path)
    assert find_leaked_names(data_directory, list_path) == ["cup_glb", "cup_stl"]
    list_path.write_bytes("café chair".encode("cp1252"))
    with pytest.raises(Acc3DError, match="save it as UTF-8"):
        filter_meshes_by_name(MESHES, list_path)


def test_dataset_list_accepts_mesh_file_names(data_directory):
    (data_directory / "subset.json").write_text('["meshes/box.glb"]', encoding="utf-16")
    assert [example.name for example in find_examples(data_directory / "subset.json", ALIGNED_RIG)] == ["box"]


def test_directory_links_are_followed_once(tmp_path):
    create_files(tmp_path, "root/real/a.glb", "external/b.glb", "store/1f3a/meshes/model.obj", "root/__MACOSX/c.glb")
    links = {"linked": "external", "alias": "root/real", "Shoe": "store/1f3a", "real/loop": "root"}
    for name, target in links.items():
        (tmp_path / "root" / name).symlink_to(tmp_path / target)
    expected = {"a": "real/a.glb", "b": "linked/b.glb", "Shoe": "Shoe/meshes/model.obj"}
    assert find_meshes(tmp_path / "root") == {name: tmp_path / "root" / path for name, path in expected.items()}


def test_excluded_directory_is_not_searched(tmp_path):
    create_files(tmp_path, "a.glb", "results/a/mesh.glb")
    assert list(find_meshes(tmp_path, exclude=[tmp_path / "results", tmp_path / "absent"])) == ["a"]


def test_unsupported_formats_are_named_and_fail_run(tmp_path, capsys):
    create_files(tmp_path, "meshes/cone.dae", "meshes/sub/robot.FBX", "meshes/notes.txt")
    trimesh.creation.box().export(tmp_path / "meshes/box.obj")
    arguments = ["render", str(tmp_path / "meshes"), "--out", str(tmp_path / "data"), "--size", "8", "--workers", "1"]
    assert main(arguments) == 1
    message = capsys.readouterr().err
    assert "cone.dae is in an unsupported" in message and "robot.FBX is in an unsupported" in message
    assert "convert it to one of .glb" in message and "notes.txt" not in message
    assert [path.name for path in (tmp_path / "data").iterdir()] == ["box"]
    (tmp_path / "names.txt").write_text("box")
    assert main([*arguments, "--list", str(tmp_path / "names.txt")]) == 0


def test_unsupported_copy_of_supported_mesh_is_only_logged(tmp_path, caplog):
    create_files(tmp_path, "glb/chair.glb", "fbx/chair.fbx", "Shoe/model.obj", "Shoe/model.dae")
    assert set(find_meshes(tmp_path)) == {"chair", "Shoe"}
    assert "chair.fbx" in caplog.text and "model.dae" in caplog.text
