"""One object's view sets: rendering them, and saving them under the overwrite rule."""

import hashlib
import json
import os
import shutil
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from acc3d.errors import Acc3DError
from acc3d.images import read_rgba_image
from acc3d.outputs import record_outputs, write_output_files
from acc3d.render.augmentation import sample_color_transform, sample_rotation, sample_scale_matrix
from acc3d.render.formats import require_supported_format
from acc3d.render.loading import load_mesh
from acc3d.render.raycast import Scene
from acc3d.render.rigs import InputImage, list_input_files, pose_scene, render_view_set
from acc3d.rigs.base import Rig
from acc3d.rigs.camera_file import CAMERAS_FILE, describe_rig, get_stored_rig_name
from acc3d.synthetic.shapes import generate_shape
from acc3d.views import Views, list_view_files

RENDER_VERSION = 3  # increment when equal settings yield different images. Sets of any version are kept
# A stored view is stale if more than this fraction of its object's pixels differs by more than this many levels.
MAX_CHANGED_FRACTION, LEVEL_TOLERANCE = 0.002, 8


@dataclass(frozen=True, kw_only=True)
class Job:
    """The view sets to render for one object."""

    directory: str
    source: str | int  # a mesh file, or the index of a generated shape
    digest: str | None  # of the mesh file
    sources_digest: str | None  # of the mesh file and the files that it references
    turns: tuple[int, ...]  # indices of the view sets to render; 0 is the unrotated set
    incomplete_turns: tuple[int, ...] = ()  # those of `turns` whose existing files are kept
    unverified_turn: int | None = None  # a stored set with no `sources_digest`, to compare with a new rendering
    size: int
    up: str
    rig: Rig
    fill_fraction: float
    augment: bool
    seed: int

    @property
    def label(self) -> str:
        return self.source if isinstance(self.source, str) else Path(self.directory).name

    def get_set_directory(self, turn: int) -> Path:
        return Path(self.directory) / f"turn-{turn:03d}" if turn else Path(self.directory)

    @property
    def file_names(self) -> tuple[str, ...]:
        return (*list_view_files(self.rig), *list_input_files(self.rig), CAMERAS_FILE)

    def get_staging_directory(self, turn: int) -> Path:
        directory = self.get_set_directory(turn)
        return directory.with_name(f".{directory.name}.partial")

    def remove_staging_directories(self) -> None:
        for turn in self.turns:
            shutil.rmtree(self.get_staging_directory(turn), ignore_errors=True)

    def get_render_settings(self, turn: int) -> dict[str, Any]:
        """Return every setting that determines the images of view set `turn`."""
        return {
            "version": RENDER_VERSION,
            "rig": get_stored_rig_name(self.rig),
            "size": self.size,
            "fill": self.fill_fraction,
            "seed": self.seed,
            "up": self.up,
            "augment": self.augment and turn > 0,
            "mesh": self.digest,
            "sources": self.sources_digest,
        }


def run_job(job: Job) -> str | None:
    """Render and save the view sets of `job`. Return an error message if its mesh fails, or None."""
    try:
        if isinstance(job.source, str):
            require_supported_format(Path(job.source))
        mesh = load_mesh(job.source, job.up) if isinstance(job.source, str) else generate_shape(job.seed, job.source)
        scene = Scene.from_mesh(mesh)
        if job.unverified_turn is not None:
            _verify_stored_set(job, scene, job.unverified_turn)
        for turn in job.turns:
            views, inputs = _render_set(job, scene, turn)
            if isinstance(job.source, str) and not views.colors[..., 3].any():
                raise Acc3DError(
                    f"{job.source} covers no pixel in any view: it is transparent, too thin, or a horizontal plane"
                )
            _save_set(job, turn, views, inputs)
    except Acc3DError as error:
        return str(error)
    except OSError:  # such as a full disk, which aborts the run
        raise
    except MemoryError:
        return f"{job.label} does not fit in memory: use fewer --workers, or simplify it"
    except Exception as error:  # an unexpected failure on one file of a large dataset must not abort the run
        return f"{job.label} could not be rendered: {error!r}"
    return None


def _render_set(job: Job, scene: Scene, turn: int) -> tuple[Views, list[InputImage]]:
    """Render one view set. Its RNG is seeded only by `job.seed`, the object name and `turn`."""
    name_hash = int.from_bytes(hashlib.sha256(os.fsencode(Path(job.directory).name)).digest()[:8])
    rng = np.random.default_rng([job.seed, name_hash, turn])
    is_procedural = isinstance(job.source, int)
    rotation = (
        sample_rotation(rng, job.rig, front_probability=0.25 * is_procedural) if turn or is_procedural else np.eye(3)
    )
    color_transform = None
    if job.augment and turn:
        scene, color_transform = scene.apply_transform(sample_scale_matrix(rng)), sample_color_transform(rng)
    posed_scene = pose_scene(
        scene, job.rig, rotation, job.fill_fraction, allow_depth_scaling=is_procedural or color_transform is not None
    )
    return render_view_set(posed_scene, job.rig, job.size, rng, color_transform)


def _verify_stored_set(job: Job, scene: Scene, turn: int) -> None:
    """Raise `Acc3DError` unless the stored views match what the mesh and its references give now."""
    views, _ = _render_set(job, scene, turn)
    for name, expected in zip(views.file_names, views.images, strict=True):
        if not (path := job.get_set_directory(turn) / name).exists():
            continue
        actual = np.asarray(read_rgba_image(path), np.int16)
        if actual.shape == expected.shape:
            changed_count = np.count_nonzero(np.abs(actual - expected).max(axis=-1) > LEVEL_TOLERANCE)
            if changed_count <= MAX_CHANGED_FRACTION * np.count_nonzero(expected[..., 3]):
                continue
        raise Acc3DError(
            f"{path} is stale or was edited: {job.source} and the files that it references now render differently. "
            f"An earlier release wrote it with no manifest, so it is not replaced: delete or move {job.directory}, "
            "or choose another --out"
        )


def _save_set(job: Job, turn: int, views: Views, inputs: list[InputImage]) -> None:
    """A new set appears atomically. In an existing set, `cameras.json` is replaced last: it marks the set current."""
    directory = job.get_set_directory(turn)
    images = dict(zip(views.file_names, views.images, strict=True))
    images |= {input_image.file: input_image.image for input_image in inputs}
    contents = {name: _encode_png(image) for name, image in images.items()}
    metadata = {
        "inputs": [input_image.to_metadata() for input_image in inputs],
        "render": job.get_render_settings(turn),
    }
    contents[CAMERAS_FILE] = json.dumps(describe_rig(job.rig, views.size) | metadata, indent=1).encode()
    if turn in job.incomplete_turns:
        contents = {name: content for name, content in contents.items() if not (directory / name).exists()}
    if directory.exists():
        write_output_files({directory / name: content for name, content in contents.items()})
        return

    staging_directory = job.get_staging_directory(turn)
    shutil.rmtree(staging_directory, ignore_errors=True)  # left by a killed process
    try:
        record_outputs({staging_directory / name: hashlib.sha256(data).hexdigest() for name, data in contents.items()})
        for name, content in contents.items():
            (staging_directory / name).write_bytes(content)
        staging_directory.rename(directory)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


def _encode_png(image: NDArray[np.uint8]) -> bytes:
    stream = BytesIO()
    Image.fromarray(image).save(stream, "PNG", compress_level=3)
    return stream.getvalue()
