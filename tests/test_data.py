import json
import os
import pickle
import shutil
import tracemalloc
import zlib
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from layouts import create_scene, write_era3d, write_wonder3d

from acc3d.cameras import compute_camera_rotation
from acc3d.data.discovery import find_examples, group_by_object
from acc3d.data.index import ExampleIndex
from acc3d.data.pickles import read_dictionary
from acc3d.errors import Acc3DError
from acc3d.images import composite_on_white
from acc3d.render.dataset import render_dataset
from acc3d.render.rigs import render_view_set
from acc3d.rigs.era3d import ALIGNED_RIG


@pytest.fixture(scope="module")
def scene():
    return create_scene(3)


@pytest.fixture(scope="module")
def era3d_root(scene, tmp_path_factory):
    return write_era3d(tmp_path_factory.mktemp("era3d") / "a1b2", scene).parent


@pytest.fixture(scope="module")
def view_set_directory(tmp_path_factory):
    return render_dataset(None, tmp_path_factory.mktemp("rendered"), size=16, shapes=1, workers=1)[0]


def assert_views_match_scene(example, scene):
    expected = composite_on_white(render_view_set(scene, "aligned", 64, np.random.default_rng(0))[0].images)
    assert (np.abs(example.read_views(64).astype(int) - expected) > 3).mean() < 1e-3


@pytest.mark.parametrize(("directory", "with_cameras"), [("a1/a1b2", True), ("out_renderings_scale/0/a1b2", False)])
def test_wonder3d_and_acc3d_layouts_match_native_render(scene, tmp_path, directory, with_cameras):
    write_wonder3d(tmp_path / directory, scene, with_cameras=with_cameras)
    (example,) = find_examples(tmp_path, ALIGNED_RIG)
    assert (example.name, example.input_file, example.pose) == ("a1b2", "rgb_000_front.webp", None)
    assert_views_match_scene(example, scene)


def test_era3d_views_and_normal_frame_rotate_with_input(scene, era3d_root):
    examples = find_examples(era3d_root)
    steps = [int(Path(example.input_file).stem) // 5 for example in examples]
    assert Counter(min(abs(step - 12), 4) for step in steps) == {0: 7, 2: 2, 4: 1}
    assert [int(path.stem) for path in examples[0].view_files[6:]] == [60, 70, 0, 20, 40, 50]
    for step, example in dict(zip(steps, examples, strict=True)).items():
        assert_views_match_scene(example, scene.apply_transform(compute_camera_rotation(22.5 * (step - 12))))


def test_era3d_poses_are_read_from_camera_files(era3d_root):
    poses = {int(Path(example.input_file).stem) % 5: example.pose for example in find_examples(era3d_root)}
    elevation = np.radians(10)
    assert poses == {0: (0, 0), 1: (elevation, 0.48), 2: (elevation, 0.48), 3: (elevation, 0.48), 4: (elevation, 0)}
    assert {example.pose for example in find_examples(era3d_root, ALIGNED_RIG)} == {(0, 0)}


def test_era3d_with_no_camera_files_has_unknown_poses(era3d_root, copy_directories):
    root = copy_directories(era3d_root)
    shutil.rmtree(root / "a1b2/camera")
    assert {example.pose for example in find_examples(root)} == {None}


def save_pickled_array(path, value, protocol):
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "|O", "fortran_order": False, "shape": ()})
        pickle.dump(np.array(value, object), file, protocol)


@pytest.mark.parametrize("protocol", [3, 4])
def test_pickled_dictionary_round_trips(tmp_path, protocol):
    builtin_values = {"camera": "persp", "near": 0.1, "far": 70000, "fov": [1, -2.5], "flag": True, "none": None}
    arrays = {"a": np.arange(6.0).reshape(2, 3).T, "b": np.float32(1.5), "c": np.arange(3, dtype=">i2")}
    path = tmp_path / "000.npy"
    save_pickled_array(path, builtin_values | arrays | {"d": np.str_("ortho")}, protocol)
    np.testing.assert_equal(read_dictionary(path), builtin_values | arrays | {"d": "ortho"})
    if protocol == 3:  # as NumPy 1 wrote them
        path.write_bytes(path.read_bytes().replace(b"numpy._core", b"numpy.core"))
        assert read_dictionary(path)["b"] == 1.5


def test_pickle_reader_executes_no_code(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    np.save(tmp_path / "000.npy", {"elevation": DirectoryCreator()})
    with pytest.raises(Acc3DError, match=r"000\.npy.*disallowed global \w+\.mkdir"):
        read_dictionary(tmp_path / "000.npy")
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize("opcodes", [b"Nr\xff\xff\xff\x7f", b"\x96" + (1 << 34).to_bytes(8, "little")])
def test_pickle_with_oversized_memo_index_or_length_is_rejected(tmp_path, opcodes):
    with (tmp_path / "000.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "|O", "fortran_order": False, "shape": ()})
        file.write(b"\x80\x05" + opcodes + b".")
    with pytest.raises(Acc3DError, match=r"memo index|only 1 remain"):
        read_dictionary(tmp_path / "000.npy")


def test_pickled_object_array_is_rejected(tmp_path):
    np.save(tmp_path / "000.npy", {"elevation": np.array([None, 1])})
    with pytest.raises(Acc3DError, match="unsupported dtype"):
        read_dictionary(tmp_path / "000.npy")


def test_truncated_camera_file_raises(era3d_root, tmp_path):
    content = (era3d_root / "a1b2/camera/061.npy").read_bytes()
    for length in range(0, len(content), 7):
        (tmp_path / "truncated.npy").write_bytes(content[:length])
        with pytest.raises(Acc3DError, match=r"truncated\.npy"):
            read_dictionary(tmp_path / "truncated.npy")


def test_json_list_filters_objects(scene, tmp_path, caplog):
    for name in "abc":
        write_wonder3d(tmp_path / "renders" / name, scene, image_size=8)
    entries = ["training_data/out_renderings_scale/a/", "D:\\renders\\b", "missing"]
    (tmp_path / "dataset.json").write_text(json.dumps(entries), encoding="utf-8-sig")
    (tmp_path / "subset.json").write_text('["c"]')
    assert [example.name for example in find_examples(tmp_path, ALIGNED_RIG)] == ["a", "b"]
    assert "such as missing" in caplog.text
    assert [example.name for example in find_examples(tmp_path / "subset.json", ALIGNED_RIG)] == ["c"]
    for text, cause in (('{"a": 1}', "must be a list"), ("[", "not valid JSON"), ("[]", "no training data")):
        (tmp_path / "subset.json").write_text(text)
        with pytest.raises(Acc3DError, match=cause):
            find_examples(tmp_path / "subset.json", ALIGNED_RIG)


def test_view_sets_are_discovered_recursively_and_named_by_object(view_set_directory, tmp_path):
    for name in ("camera", "camera/turn-001", "image", "more/größe 1", ".draft.partial"):
        shutil.copytree(view_set_directory, tmp_path / name)
    (tmp_path / "more/loop").symlink_to(tmp_path)
    assert [example.name for example in find_examples(tmp_path, ALIGNED_RIG)] == [
        "camera",
        "image",
        "camera",
        "größe 1",
    ]


def test_views_without_metadata_are_valid_but_incomplete_render_raises(view_set_directory, copy_directories):
    directory = copy_directories(view_set_directory)
    (directory / "cameras.json").write_text('{"version": 3}')
    with pytest.raises(Acc3DError, match="version 3"):
        find_examples(directory)
    (directory / "cameras.json").unlink()
    with pytest.raises(Acc3DError, match=r"has no cameras\.json"):
        find_examples(directory)
    (directory / "input.png").unlink()
    (example,) = find_examples(directory)
    assert (example.input_file, example.pose) == ("color_front_masked.png", None)


@pytest.mark.parametrize("seed", range(5))
def test_index_matches_list_semantics(view_set_directory, seed):
    rng, template = np.random.default_rng(seed), find_examples(view_set_directory)[1]
    names = rng.choice(["plumless", "buckeroo", "a", "ö", "\udcff", "b"], 30).tolist()  # two have the same CRC
    examples = [
        replace(template, name=name, directory=Path(f"/{position}/{name}")) for position, name in enumerate(names)
    ]
    index_slice = slice(rng.integers(5), rng.integers(15, 40), rng.integers(1, 3))
    index, examples = ExampleIndex.from_examples(examples)[index_slice], examples[index_slice]
    assert list(index) == examples and index[-1] == examples[-1]
    order = sorted(
        {example.name for example in examples}, key=lambda name: (zlib.crc32(name.encode(errors="replace")), name)
    )
    groups = [[example for example in examples if example.name == name] for name in order]
    objects = group_by_object(index)
    assert [list(group) for group in objects] == groups and list(objects.iterate_names()) == order
    for object_slice in (np.s_[:0], np.s_[2:], np.s_[:2], np.s_[1::2]):
        assert list(objects[object_slice].examples) == [example for group in groups[object_slice] for example in group]


def test_index_memory_is_independent_of_example_count(view_set_directory):
    template = find_examples(view_set_directory, ALIGNED_RIG)[0]
    tracemalloc.start()
    try:
        objects = group_by_object(
            ExampleIndex.from_examples(replace(template, name=f"object-{number}") for number in range(10_000))
        )
        assert len(objects[64:].examples) == 9_936
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()
