"""A tiny teacher of each backbone. diffusers is imported only when one is requested."""

import shutil
from pathlib import Path

import pytest

BACKBONE_NAMES = ("mini", "era3d", "wonder3d", "zero123plus-white", "unet2d")


@pytest.fixture(scope="session")
def image_teacher(tmp_path_factory):
    from export_helpers import save_image_teacher

    return save_image_teacher(tmp_path_factory.mktemp("image") / "tiny-ddpm")


@pytest.fixture(scope="session")
def stored_runs(tmp_path_factory):
    """Return a directory with `run` and `act`, as the release of format version 2 wrote them."""
    directory = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(Path(__file__).parent / "fixtures/version-2.tar.xz", directory, filter="data")
    return directory


@pytest.fixture(scope="session")
def model_directories(stored_runs, tiny_era3d, tiny_wonder3d, tiny_zero123plus, image_teacher):
    """Return a teacher for each of `BACKBONE_NAMES`, and a consistency model, by their backbones' names."""
    directories = (stored_runs / "run/teacher", tiny_era3d, tiny_wonder3d, tiny_zero123plus, image_teacher)
    teachers = {name: directory.resolve() for name, directory in zip(BACKBONE_NAMES, directories, strict=True)}
    return teachers | {"consistency": stored_runs / "act/pipeline"}
