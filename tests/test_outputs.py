"""The overwrite rule and the directory walker."""

import os
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from acc3d.discovery import find_files, get_natural_sort_key
from acc3d.outputs import (
    MANIFEST_FILE,
    OutputConflictError,
    list_outputs,
    remove_outputs,
    write_output,
    write_output_files,
)


def write_directory(target, contents, obsolete=()):
    with write_output(target, obsolete) as staging_path:
        for name, text in contents.items():
            (staging_path / name).parent.mkdir(parents=True, exist_ok=True)
            (staging_path / name).write_text(text)


def read_directory(directory):
    return {path.relative_to(directory).as_posix(): path.read_text() for path in find_files(directory)}


def test_unmodified_output_is_replaced(tmp_path):
    for content in (b"first", b"second"):
        write_output_files({tmp_path / "a": content})
    assert read_directory(tmp_path) == {"a": "second"}
    assert sorted(path.name for path in tmp_path.iterdir()) == [MANIFEST_FILE, "a"]


@pytest.mark.parametrize("is_recorded", [False, True])
def test_one_conflict_prevents_every_write(tmp_path, is_recorded):
    if is_recorded:
        write_output_files({tmp_path / "b": b"generated"})
    (tmp_path / "b").write_text("user")
    with pytest.raises(OutputConflictError, match="b was modified" if is_recorded else "b exists"):
        write_output_files({tmp_path / "a": b"new", tmp_path / "b": b"new"})
    assert read_directory(tmp_path) == {"b": "user"}


def test_identical_content_is_no_conflict(tmp_path):
    (tmp_path / "a").write_text("same")
    write_output_files({tmp_path / "a": b"same"})
    assert list_outputs(tmp_path) == [tmp_path / "a"]


def test_obsolete_outputs_are_deleted_and_user_files_stay(tmp_path):
    write_directory(tmp_path / "out", {"a": "1", "encoder/b": "1"})
    (tmp_path / "out/notes").write_text("user")
    write_directory(tmp_path / "out", {"a": "2"}, list_outputs(tmp_path / "out"))
    assert read_directory(tmp_path / "out") == {"a": "2", "notes": "user"}
    assert not (tmp_path / "out/encoder").exists()


def test_modified_output_is_not_deleted(tmp_path):
    write_directory(tmp_path, {"a": "1", "b": "1"})
    (tmp_path / "b").write_text("user")
    with pytest.raises(OutputConflictError):
        write_directory(tmp_path, {"a": "2"}, [tmp_path / "b"])
    with pytest.raises(OutputConflictError):
        remove_outputs([tmp_path])
    assert read_directory(tmp_path) == {"a": "1", "b": "user"}


def test_moved_directory_and_truncated_manifest_keep_ownership(tmp_path):
    write_directory(tmp_path / "old", {"a": "1"})
    with (tmp_path / "old" / MANIFEST_FILE).open("a") as manifest:
        manifest.write('\n{"version": 1, "fi')
    (tmp_path / "old").rename(tmp_path / "new")
    for text in "23":
        write_directory(tmp_path / "new", {"a": text})
    assert read_directory(tmp_path / "new") == {"a": "3"}


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="needs a second file system")
def test_output_follows_link_to_another_file_system(tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other_directory:
        (tmp_path / "link").symlink_to(other_directory)
        write_directory(tmp_path / "link", {"a": "1", "b": "1"})
        write_directory(tmp_path / "link", {"a": "2"}, list_outputs(tmp_path / "link"))
        assert read_directory(Path(other_directory)) == {"a": "2"}


@pytest.mark.parametrize(("umask", "expected_mode"), [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)])
def test_outputs_follow_umask(tmp_path, umask, expected_mode):
    previous_umask = os.umask(umask)
    try:
        with write_output(tmp_path / "weights") as staging_path:
            save_file({"x": torch.zeros(1)}, staging_path)
    finally:
        os.umask(previous_umask)
    assert (tmp_path / "weights").stat().st_mode & 0o777 == expected_mode


def test_walker_follows_links_and_skips_cycles_hidden_and_excluded_directories(tmp_path):
    for name in ("root/a/1", "root/.git/2", "root/__MACOSX/3", "root/out/4", "elsewhere/5"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    root = tmp_path / "root"
    (root / "linked").symlink_to(tmp_path / "elsewhere")
    (root / "a/cycle").symlink_to(root)
    assert find_files(root, exclude=[root / "out"]) == [root / "a/1", root / "linked/5"]


def test_natural_sort_orders_numbers_by_value():
    assert sorted(["10", "b", "2", "a10", "a9"], key=get_natural_sort_key) == ["2", "10", "a9", "a10", "b"]
