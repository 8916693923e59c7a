"""Framing an object for a rig, and rendering the rig's views and input images."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from acc3d.cameras import compute_camera_rotation, encode_normals
from acc3d.errors import Acc3DError
from acc3d.meshes import Floats
from acc3d.render.lighting import Light
from acc3d.render.raycast import RenderBuffers, Scene
from acc3d.rigs.base import Rig
from acc3d.rigs.era3d import ALIGNED_RIG, ERA3D_RIG, has_era3d_cameras
from acc3d.rigs.registry import RigSource, get_rig
from acc3d.views import Views

DEFAULT_FILL_FRACTION = ALIGNED_RIG.crop_fraction
MAX_HALF_EXTENT = 0.495  # aligned rigs: the maximum distance of any silhouette from the image center, in view widths
PINHOLE_FIT_ITERATIONS = 30
FOCAL_LENGTHS = (35, 50, 85, 105, 135)  # mm, of the perspective inputs of level rigs
PERSPECTIVE_INPUT_COUNT = 3
INPUT_WIDTH_RATIO = 1.1  # to the bounding sphere's diameter: the smallest at which the sphere fits a 35 mm lens


class _Viewpoint(NamedTuple):
    rotation: Floats
    focal_length: float | None
    width: float


@dataclass(frozen=True)
class InputImage:
    """A shaded RGBA input image (S, S, 4) and its camera parameters."""

    file: str
    elevation: float  # degrees
    focal_length: float | None  # mm, or None if orthographic
    width: float  # of the square that the camera sees at the origin
    image: NDArray[np.uint8]

    def to_metadata(self) -> dict[str, Any]:
        metadata = {"file": self.file, "elevation": self.elevation, "focal_length": self.focal_length}
        return metadata if self.width == 1 else metadata | {"width": self.width}


def list_input_files(rig: Rig) -> tuple[str, ...]:
    """Return the file names of a view set's input images."""
    elevated_count = 0 if rig.is_aligned else PERSPECTIVE_INPUT_COUNT + 1
    return ("input.png", *(f"input-{index + 1}.png" for index in range(elevated_count)))


def require_cameras_outside_object(rig: Rig) -> None:
    """Raise `Acc3DError` if a camera of a level rig can be inside the object. An aligned rig scales it to fit."""
    for camera in () if rig.is_aligned else rig.cameras:
        if camera.distance <= rig.bounding_radius:
            raise Acc3DError(
                f"camera {camera.name!r} is {camera.distance:.2f} from the origin, within the object's radius of "
                f"{rig.bounding_radius:.2f}: reduce its field_of_view, or increase its width"
            )


def pose_scene(
    scene: Scene,
    rig: RigSource,
    rotation_matrix: Floats,
    fill_fraction: float | None = None,
    allow_depth_scaling: bool = False,
) -> Scene:
    """Return `scene` rotated by `rotation_matrix` (3, 3) and framed for `rig`.

    `fill_fraction` replaces an aligned rig's `crop_fraction`. With `allow_depth_scaling`, an aligned rig of Era3D's
    cameras may scale the object down along Z.
    """
    rig = get_rig(rig)
    if not rig.is_aligned:
        return fit_to_level_rig(scene, rig).apply_transform(rotation_matrix)
    scene, fill_fraction = scene.apply_transform(rotation_matrix), fill_fraction or rig.crop_fraction
    if allow_depth_scaling and has_era3d_cameras(rig):
        scene = _limit_depth(scene, fill_fraction)
    return fit_to_aligned_rig(scene, fill_fraction, rig)


def _limit_depth(scene: Scene, fill_fraction: float) -> Scene:
    """Scale Z down until every aligned view fits at `fill_fraction`, the scale of every input at inference."""
    bounds_min, bounds_max = scene.points.min(1), scene.points.max(1)
    x, _, z = np.abs(scene.points - (bounds_min + bounds_max)[:, None] / 2)
    half_extent = MAX_HALF_EXTENT / fill_fraction * (bounds_max - bounds_min)[:2].max()
    max_depths = np.minimum(half_extent, half_extent * 2**0.5 - x)  # the limits of the side and diagonal views
    return scene.apply_transform(np.diag([1, 1, 1 / max(1, (z / max_depths).max())]))


def fit_to_level_rig(scene: Scene, rig: Rig = ERA3D_RIG) -> Scene:
    """Center the bounding box, and scale the object so that the measure named by `rig.normalization` is 1."""
    bounds_min, bounds_max = scene.points.min(1), scene.points.max(1)
    if rig.normalization == "sphere":
        extent = 2 * np.linalg.norm(scene.points - (bounds_min + bounds_max)[:, None] / 2, axis=0).max()
    else:
        extent = np.linalg.norm(bounds_max - bounds_min, np.inf if rig.normalization == "cube" else None)
    scale = 1 / extent
    return scene.apply_transform(np.eye(3) * scale, -scale * (bounds_min + bounds_max) / 2)


def fit_to_aligned_rig(scene: Scene, fill_fraction: float = DEFAULT_FILL_FRACTION, rig: Rig = ALIGNED_RIG) -> Scene:
    """Center the first view's silhouette, and scale its longer side to `fill_fraction`, as for an input at inference.

    The scale is reduced if a view would be clipped.
    """
    bounds_min, bounds_max = scene.points.min(1), scene.points.max(1)
    center, camera = (bounds_min + bounds_max) / 2, rig.cameras[0]
    silhouette_extent: Any = (bounds_max - bounds_min)[:2].max()

    def compute_scale() -> float:
        unclipped_inverse_scale = _compute_unclipped_inverse_scale(scene.points - center[:, None], rig)
        return 1 / max(silhouette_extent / (fill_fraction * camera.width), unclipped_inverse_scale)

    scale = compute_scale()
    for _ in range(PINHOLE_FIT_ITERATIONS if camera.field_of_view else 0):  # perspective depends on the scale
        points = scene.points - center[:, None]
        projected = points[:2] / (1 - scale * points[2] / camera.distance)
        center[:2] += (projected.min(1) + projected.max(1)) / 4  # half of the offset, which prevents oscillation
        silhouette_extent = (silhouette_extent + np.ptp(projected, axis=1).max()) / 2
        scale = compute_scale()
    return scene.apply_transform(np.eye(3) * scale, -scale * center)


def _compute_unclipped_inverse_scale(points: Floats, rig: Rig) -> float:
    """Return the smallest divisor of `points` (3, V) that keeps them within `MAX_HALF_EXTENT` in every view."""
    if has_era3d_cameras(rig):  # every view has the rows of the first
        return np.abs(rig.rotations[:, 0] @ points).max() / MAX_HALF_EXTENT
    divisors = []
    for camera, rotation in zip(rig.cameras, rig.rotations, strict=True):
        camera_points = rotation @ points
        half_extents = np.abs(camera_points[:2]).max(0) / (MAX_HALF_EXTENT * camera.width)
        depth_fractions = camera_points[2] / camera.distance
        divisors += [(half_extents + depth_fractions).max(), 1.1 * depth_fractions.max()]  # the camera stays outside
    return max(divisors)


def render_views(scene: Scene, rig: RigSource, image_size: int) -> Views:
    """Render the normal maps and the unlit color views of a posed `scene`."""
    rig = get_rig(rig)
    return _create_views([_render_buffers(scene, viewpoint, image_size) for viewpoint in _list_viewpoints(rig)], rig)


def render_view_set(
    scene: Scene, rig: RigSource, image_size: int, rng: np.random.Generator, color_transform: Floats | None = None
) -> tuple[Views, list[InputImage]]:
    """Render the views and the input images of a posed `scene`. `color_transform` (4, 3) is affine in sRGB.

    An aligned rig's input is its first view. A level rig's first input is orthographic and as level as
    `rig.input_elevations` allows, and its other inputs share one random elevation.
    """
    rig = get_rig(rig)
    viewpoints = _list_viewpoints(rig)
    view_buffers = [_render_buffers(scene, viewpoint, image_size, color_transform) for viewpoint in viewpoints]
    first_camera = rig.cameras[0]
    width = first_camera.width if rig.is_aligned else _compute_input_width(scene, rig)

    def render_input(file_name: str, elevation: float, focal_length: float | None) -> InputImage:
        viewpoint = _Viewpoint(compute_camera_rotation(0, elevation), focal_length, width)
        is_first_view = first_camera.is_frontal and elevation == 0 and viewpoint[1:] == viewpoints[0][1:]
        buffers = view_buffers[0] if is_first_view else _render_buffers(scene, viewpoint, image_size, color_transform)
        shaded_colors = Light.from_rng(rng).shade_view(buffers, viewpoint.rotation)
        return InputImage(file_name, elevation, focal_length, width, buffers.to_rgba(shaded_colors))

    first_file, *other_files = list_input_files(rig)
    if rig.is_aligned:
        return _create_views(view_buffers, rig), [render_input(first_file, 0, first_camera.focal_length)]
    min_elevation, max_elevation = rig.input_elevations
    inputs = [render_input(first_file, min(max(0, min_elevation), max_elevation), None)]
    elevation = round(rng.uniform(min_elevation, max_elevation), 2)
    focal_lengths = [*rng.choice(FOCAL_LENGTHS, PERSPECTIVE_INPUT_COUNT, replace=False).tolist(), None]
    inputs += [render_input(name, elevation, lens) for name, lens in zip(other_files, focal_lengths, strict=True)]
    return _create_views(view_buffers, rig), inputs


def _compute_input_width(scene: Scene, rig: Rig) -> float:
    """Return the width at which a level rig's input cameras see the whole object. Era3D's normalization gives 1."""
    if rig.normalization == "diagonal":
        return 1
    return round(INPUT_WIDTH_RATIO * 2 * float(np.linalg.norm(scene.points, axis=0).max()), 4)


def _list_viewpoints(rig: Rig) -> list[_Viewpoint]:
    cameras = zip(rig.cameras, rig.rotations, strict=True)
    return [_Viewpoint(rotation, camera.focal_length, camera.width) for camera, rotation in cameras]


def _render_buffers(
    scene: Scene, viewpoint: _Viewpoint, image_size: int, color_transform: Floats | None = None
) -> RenderBuffers:
    buffers = scene.render_view(
        viewpoint.rotation, image_size, focal_length=viewpoint.focal_length, width=viewpoint.width
    )
    if color_transform is None:
        return buffers
    return replace(buffers, colors=(buffers.colors @ color_transform[:3] + color_transform[3]).clip(0, 1))


def _create_views(view_buffers: list[RenderBuffers], rig: Rig) -> Views:
    normals = np.stack([buffers.to_rgba(encode_normals(buffers.normals)) for buffers in view_buffers])
    return Views(normals, np.stack([buffers.to_rgba(buffers.colors) for buffers in view_buffers]), rig=rig)
