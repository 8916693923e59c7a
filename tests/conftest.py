import gc
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

os.environ["HF_HUB_OFFLINE"] = "1"
ASSETS_CACHE = tempfile.TemporaryDirectory(prefix="acc3d-tests-")  # training runs cache their teacher's samples there
os.environ["HF_ASSETS_CACHE"] = ASSETS_CACHE.name
pytest_plugins = ["tiny_run", "tiny_image_models", "export_fixtures"]
gc.set_threshold(100_000)  # with the default, garbage collection takes 15% of the imports and 5% of a training run
# xdist assigns whole files to workers. The slowest ones run first, so that no worker is idle for long at the end.
SLOWEST_TEST_FILES = (
    *("test_contracts.py", "test_fake_device.py", "test_resume.py", "test_train.py", "test_setting_pairs.py"),
    *("test_run_safety.py", "test_app.py", "test_bench.py", "test_mesh.py", "test_eval.py", "test_stages.py"),
    *("test_view_import.py", "test_infer.py", "test_migrations.py", "test_bundle.py", "test_act.py"),
)


def pytest_collection_modifyitems(items):
    file_ranks = {name: rank for rank, name in enumerate(SLOWEST_TEST_FILES)}
    items.sort(key=lambda item: file_ranks.get(item.path.name, len(file_ranks)))


@pytest.fixture(scope="session")
def shared():
    """Return the reference data directory, which defaults to `shared` next to the checkout."""
    directory = Path(os.environ.get("ACC3D_REFERENCE", Path(__file__).parents[2] / "shared"))
    if not directory.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"the reference data is not in {directory}")
    return directory


@pytest.fixture(scope="session")
def tiny_era3d(shared):
    """Return a model directory with random weights in the published layout."""
    return shared / "era3d/tiny-era3d"


@pytest.fixture(scope="session")
def tiny_wonder3d(shared):
    return shared / "wonder3d/tiny"


@pytest.fixture(scope="session")
def tiny_zero123plus(shared):
    return shared / "zero123plus/tiny"


@pytest.fixture(scope="session")
def tiny_lora(shared):
    return shared / "era3d/tiny-acc3d-lora"


@pytest.fixture(scope="session")
def copy_directories(tmp_path_factory):
    """Return a function that merges directories into a writable copy. Later ones overwrite earlier ones."""

    def copy_and_merge(*directories):
        output_directory = tmp_path_factory.mktemp("copy")
        for directory in directories:
            for file in filter(Path.is_file, directory.rglob("*")):
                path = output_directory / file.relative_to(directory)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(file.read_bytes())
        return output_directory

    return copy_and_merge


@pytest.fixture(scope="session")
def small_era3d(tiny_era3d, copy_directories):
    """Return `tiny_era3d` with a `sample_size` of 8 instead of 16, for tests that train it."""
    directory = copy_directories(tiny_era3d)
    config_path = directory / "unet/config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"sample_size": 8}))
    return directory


@pytest.fixture(scope="session")
def tiny_ortho(shared, tiny_era3d, copy_directories):
    return copy_directories(tiny_era3d, shared / "era3d/tiny-era3d-ortho")


@pytest.fixture(scope="session")
def toy_image():
    return Path(__file__).parents[1] / "data/examples/toy.png"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Escape the surrogates of non-UTF-8 file names in captured logs, which xdist cannot serialize."""
    report = yield
    report.sections = [(title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections]
    return report


@pytest.fixture(scope="session")
def validate_gltf():
    validator_directory = Path(__file__).with_name("gltf_validator")
    if not (shutil.which("node") and (validator_directory / "node_modules").is_dir()):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(
            "needs Node.js and `npm ci --prefix tests/gltf_validator`"
        )

    def run_validator(path):
        return json.loads(subprocess.check_output(["node", validator_directory / "validate.mjs", path]))

    return run_validator
