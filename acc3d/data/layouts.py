"""The on-disk layouts of a view set: its cameras, its file names, and the coordinate frame of its normals."""

import re
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from acc3d.cameras import DOMAINS, compute_pose_target
from acc3d.data.pickles import read_dictionary
from acc3d.errors import Acc3DError
from acc3d.rigs.base import Camera, Rig
from acc3d.rigs.camera_file import CAMERAS_FILE, parse_stored_rig, read_camera_record
from acc3d.rigs.era3d import ALIGNED_RIG, ERA3D_RIG
from acc3d.views import COLOR_ONLY, VIEW_FILE_PATTERN, WONDER3D_FILES, list_view_files

Pose = tuple[float, float]


class InputEntry(NamedTuple):
    file: str
    pose: Pose | None = None  # set if it is known without reading another file
    is_aligned: bool = False  # whether the camera metadata states that it overlays the first view


@dataclass(frozen=True)
class Layout:
    """Base class. By default, a view set has one group of views, and its first color view is the input."""

    rig: Rig = ERA3D_RIG
    modalities: tuple[str, ...] = DOMAINS  # those that are stored

    title: ClassVar[str]
    normal_frame: ClassVar[str]  # a `source_frame` of `cameras.compute_front_frame_rotations`
    marker_pattern: ClassVar[re.Pattern[str]]  # a directory with a matching file is a view set
    auxiliary_pattern: ClassVar[re.Pattern[str] | None] = None  # other files that belong to a view set
    has_normal_masks = True  # if False, the normal maps use the color views' alpha

    @cached_property
    def view_files(self) -> tuple[str, ...]:
        return list_view_files(self.rig, self.modalities)

    def recognizes_file(self, file: str) -> bool:
        """Return whether `file` belongs to a view set, even if training does not read it."""
        patterns = (self.marker_pattern, self.auxiliary_pattern)
        return any(pattern.fullmatch(file) for pattern in patterns if pattern)

    def get_required_metadata_files(self, files: Collection[str]) -> set[str]:
        """Return the non-image files that a view set with `files` requires."""
        return set()

    def get_view_files(self, input_file: str) -> tuple[str, ...]:
        """Return the file names of the target views of `input_file`."""
        return self.view_files

    def get_azimuth(self, input_file: str) -> float:
        """Return the world azimuth, in degrees, of the front camera of the target views of `input_file`."""
        return 0

    def list_inputs(self, directory: Path, files: Collection[str], aligned: bool) -> list[InputEntry]:
        """Return the training inputs; with `aligned`, only those that are aligned with their front view."""
        return [InputEntry(self.view_files[-len(self.rig.cameras)])]

    def read_view_set(
        self, directory: Path, files: Collection[str], aligned: bool
    ) -> tuple["Layout", list[InputEntry]]:
        """Return this layout with the rig and the modalities of the view set in `directory`, and the set's inputs."""
        return self, self.list_inputs(directory, files, aligned)

    def read_pose(self, directory: Path, input_file: str) -> Pose | None:
        """Return the pose in the camera file of `input_file`, or None if the layout has no such files."""
        return None


class NativeLayout(Layout):
    """The output of `acc3d render`, with or without its normal maps. Era3D's views alone are also valid."""

    title, normal_frame = "acc3d render", "front"
    marker_pattern = re.compile(f"{VIEW_FILE_PATTERN.pattern}|{re.escape(CAMERAS_FILE)}")

    def recognizes_file(self, file: str) -> bool:
        return file == CAMERAS_FILE or file in self.view_files

    def get_required_metadata_files(self, files: Collection[str]) -> set[str]:
        has_era3d_names = any(name in files for name in self.view_files)
        return {CAMERAS_FILE} if "input.png" in files or not has_era3d_names else set()

    def read_view_set(self, directory: Path, files: Collection[str], aligned: bool) -> tuple[Layout, list[InputEntry]]:
        if CAMERAS_FILE not in files:
            layout = _get_native_layout(ERA3D_RIG, files)
            return layout, layout.list_inputs(directory, files, aligned)
        path = directory / CAMERAS_FILE
        record = read_camera_record(path)
        rig = parse_stored_rig(record, path)
        try:
            inputs = [_parse_input(input_record, rig.cameras[0]) for input_record in record["inputs"]]
        except (ValueError, KeyError, TypeError, AttributeError):
            inputs = []
        if not inputs:
            raise Acc3DError(f"{path} lists no input images: it is corrupt, or was not written by `acc3d render`")
        return _get_native_layout(rig, files), [entry for entry in inputs if entry.is_aligned or not aligned]


def _parse_input(record: dict[str, Any], first_camera: Camera) -> InputEntry:
    elevation, focal_length = record["elevation"], record["focal_length"]
    lens = focal_length or None, record.get("width", 1)
    is_aligned = elevation == 0 and first_camera.is_frontal and lens == (first_camera.focal_length, first_camera.width)
    return InputEntry(str(record["file"]), compute_pose_target(elevation, focal_length), is_aligned)


def _get_native_layout(rig: Rig, files: Collection[str]) -> Layout:
    """Return the color-only layout if `files` has no normal map of `rig`, and else the full one."""
    full_layout, color_layout = _create_native_layouts(rig)
    has_normals = any(name in files for name in full_layout.view_files[: len(rig.cameras)])
    return full_layout if has_normals else color_layout


@lru_cache(maxsize=16)  # so that the view sets of a dataset share their layout
def _create_native_layouts(rig: Rig) -> tuple[Layout, Layout]:
    return NativeLayout(rig), NativeLayout(rig, COLOR_ONLY)


class Wonder3DLayout(Layout):
    """Wonder3D's and Acc3D's layout. The rig tilts with the input camera, so it provides no elevation label."""

    title, normal_frame = "Acc3D or Wonder3D", "own"
    view_files = tuple(name.replace(".png", ".webp") for name in WONDER3D_FILES)
    marker_pattern = re.compile(r"(rgb|normals)_000_\w+\.webp")
    auxiliary_pattern = re.compile(
        r"(rgb|normals|depth|mask)_\d{3}_\w+\.\w+|\d{3}_\w+_RT\.txt|scale_offset_matrix\.txt"
    )


class Era3DLayout(Layout):
    """File 5k + m is from azimuth step k, of 16 from +X, and camera m. Camera 0 is level and orthographic."""

    title, normal_frame, has_normal_masks = "Era3D", "world", False
    subdirectory_names = ("image", "normal", "camera")
    marker_pattern = re.compile(r"(image|normal)/\d{3}\.png|camera/\d{3}\.npy")
    auxiliary_pattern = re.compile(r"meta\.npy")

    def get_view_files(self, input_file: str) -> tuple[str, ...]:
        input_step = self._parse_azimuth_step(input_file)
        steps = [(input_step + round(camera.azimuth * 16 / 360)) % 16 for camera in self.rig.cameras]
        return tuple(f"{domain}/{5 * step:03d}.png" for domain in ("normal", "image") for step in steps)

    def get_azimuth(self, input_file: str) -> float:
        return 22.5 * self._parse_azimuth_step(input_file) + 90

    def list_inputs(self, directory: Path, files: Collection[str], aligned: bool) -> list[InputEntry]:
        """Return ten inputs in Era3D's proportions: seven from the front, two from a diagonal and one from a side."""
        name_hash = zlib.crc32(directory.name.encode(errors="replace"))
        steps = [*7 * [12], 10, 14, name_hash % 2 * 8]
        cameras = [0 if aligned else (name_hash + index) % 5 for index in range(len(steps))]
        return [InputEntry(f"image/{5 * step + camera:03d}.png") for step, camera in zip(steps, cameras, strict=True)]

    def read_pose(self, directory: Path, input_file: str) -> Pose:
        path = directory / "camera" / f"{Path(input_file).stem}.npy"
        camera = read_dictionary(path)
        try:
            focal_length = None if camera["camera"] == "ortho" else np.asarray(camera["focal"], float).item()
            pose = compute_pose_target(np.asarray(camera["elevation"], float).item(), focal_length)
            if np.isfinite(pose).all():
                return pose
        except (KeyError, ValueError, TypeError):
            pass
        raise Acc3DError(f"{path} has no valid values for the keys `camera`, `elevation` and `focal`")

    @staticmethod
    def _parse_azimuth_step(file: str) -> int:
        return int(file[-7:-4]) // 5


LAYOUTS: tuple[Layout, ...] = (NativeLayout(), Wonder3DLayout(ALIGNED_RIG), Era3DLayout())


def detect_layout(files: Collection[str]) -> Layout | None:
    return next((layout for layout in LAYOUTS if any(map(layout.marker_pattern.fullmatch, files))), None)
