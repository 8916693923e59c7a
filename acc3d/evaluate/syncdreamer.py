"""SyncDreamer's protocol (Liu et al. 2024), which most published GSO figures follow."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from acc3d.cameras import compute_camera_rotation, compute_pixel_centers
from acc3d.errors import Acc3DError
from acc3d.evaluate.alignment import align_scene
from acc3d.evaluate.protocol import INPUT_FILE, Case, Protocol, render_shaded_image
from acc3d.images import composite_on_white, read_rgba_image
from acc3d.meshes import Floats
from acc3d.metrics.image_metrics import Images, Scores
from acc3d.metrics.mesh_metrics import (
    build_kd_tree,
    compute_chamfer_distance,
    compute_fscore,
    compute_volume_iou,
    get_triangles,
)
from acc3d.render.raycast import CENTER_SAMPLE, SENSOR_WIDTH_MM, Scene
from acc3d.views import VIEW_FILES

IMAGE_SIZE, FOCAL_LENGTH_PX = 256, 280  # px
CAMERA_DISTANCE = 1.5  # in units of the object's longest side
ELEVATION = 30  # degrees
VIEW_WIDTH = CAMERA_DISTANCE * IMAGE_SIZE / FOCAL_LENGTH_PX  # of the view frustum at the origin
FOCAL_LENGTH_MM = SENSOR_WIDTH_MM * FOCAL_LENGTH_PX / IMAGE_SIZE
FIRST_AZIMUTH = 90  # view 000 looks from +X
CAMERAS = [compute_camera_rotation(FIRST_AZIMUTH + 22.5 * view, ELEVATION) for view in range(16)]
VIEW_FILE_NAMES = [f"{view:03d}.png" for view in range(len(CAMERAS))]
VOXEL_SIZE, GRID_RESOLUTION = 0.01, 64

# Rotations about the up axis, in degrees, for some of SyncDreamer's 30 objects, under its own object names.
OBJECT_ROTATIONS = {
    90: "alarm backpack blocks chicken CHICKEN_NESTING grandfather grandmother lion lunch_bag mario oil soap sofa",
    180: "elephant school_bus1",
    135: "school_bus2 shoe train turtle",
    -112.5: "sorter",
}


@dataclass(frozen=True)
class SyncDreamerProtocol(Protocol):
    """16 perspective color views of an object whose longest side is 1. Predictions are already in that frame."""

    prediction_up: ClassVar[str] = "z"

    def build_ground_truth_scene(self, case: Case) -> Scene:
        return self._normalize_pose(case.scan.geometry, case.scan.name)

    def write_ground_truth(self, case: Case, directory: Path) -> None:
        """Copy the authors' renders from the mesh's directory, or render with the same cameras but other lighting."""
        mesh_directory = case.scan.mesh_path.parent
        if (mesh_directory / VIEW_FILE_NAMES[0]).exists():
            images = self._open_images(mesh_directory)
        else:
            images = _render_views(self._normalize_pose(case.scan.scene, case.scan.name))
        directory.mkdir(parents=True, exist_ok=True)
        for name, image in zip([INPUT_FILE, *VIEW_FILE_NAMES], [images[0], *images], strict=True):
            image.save(directory / name, compress_level=3)

    def list_image_paths(self, directory: Path) -> list[Path]:
        return [directory / name for name in VIEW_FILE_NAMES]

    def read_images(self, directory: Path) -> Images:
        return composite_on_white(np.array(self._open_images(directory)))

    def render_images(self, scene: Scene) -> Images:
        return composite_on_white(np.array(_render_views(scene)))

    def create_blank_images(self) -> Images:
        return np.full((len(VIEW_FILE_NAMES), IMAGE_SIZE, IMAGE_SIZE, 3), 255, np.uint8)

    def create_input_copies(self, input_image: Image.Image) -> Images:
        return np.stack([composite_on_white(np.asarray(input_image))] * len(VIEW_FILE_NAMES))

    def align_images(self, images: Images, ground_truth: Images) -> Images:
        return images

    def align_mesh(self, scene: Scene, ground_truth: Scene, directory: Path) -> Scene:
        """Rotate a mesh that accompanies the 12 views from their frame to face view 000, and fit its bounding box."""
        if not (directory / VIEW_FILES[0]).exists():
            return scene
        return align_scene(
            scene.apply_transform(compute_camera_rotation(FIRST_AZIMUTH, ELEVATION if self.rig == "aligned" else 0).T),
            ground_truth,
        )

    def split_domains(self, images: NDArray[Any]) -> dict[str, NDArray[Any]]:
        return {"color": images}

    def compute_mesh_metrics(self, scene: Scene | None, ground_truth: Scene) -> Scores:
        points = compute_visible_points(scene) if scene else np.zeros((1, 3))
        target_points = compute_visible_points(ground_truth)
        forward_distances = build_kd_tree(target_points).query(points)[0]
        backward_distances = build_kd_tree(points).query(target_points)[0]
        if not scene:
            return {
                "chamfer": compute_chamfer_distance(forward_distances, backward_distances),
                "fscore": 0.0,
                "iou": 0.0,
            }
        iou = compute_volume_iou(
            get_triangles(scene), get_triangles(ground_truth), -np.ones(3), np.ones(3), GRID_RESOLUTION
        )
        return {
            "chamfer": compute_chamfer_distance(forward_distances, backward_distances),
            "fscore": compute_fscore(forward_distances, backward_distances),
            "iou": iou,
        }

    def _normalize_pose(self, scene: Scene, name: str) -> Scene:
        box_min, box_max = scene.points.min(1), scene.points.max(1)
        scale = 1 / (box_max - box_min).max()
        rotation_degrees = next((degrees for degrees, names in OBJECT_ROTATIONS.items() if name in names.split()), 0)
        return scene.apply_transform(np.eye(3) * scale, -scale * (box_min + box_max) / 2).apply_transform(
            compute_camera_rotation(-rotation_degrees)
        )

    def _open_images(self, directory: Path) -> list[Image.Image]:
        images = [read_rgba_image(path) for path in self.list_image_paths(directory)]
        for name, image in zip(VIEW_FILE_NAMES, images, strict=True):
            if image.size != (IMAGE_SIZE, IMAGE_SIZE):
                raise Acc3DError(
                    f"{directory / name} is {image.width}x{image.height}, expected {IMAGE_SIZE}x{IMAGE_SIZE}"
                )
        return images


def _render_views(scene: Scene) -> list[Image.Image]:
    return [
        render_shaded_image(scene.apply_transform(np.eye(3) / VIEW_WIDTH), camera, IMAGE_SIZE, FOCAL_LENGTH_MM)
        for camera in CAMERAS
    ]


def compute_visible_points(scene: Scene) -> Floats:
    """Return the 16 unprojected depth maps, downsampled to one mean point per voxel, or the origin if all are empty."""
    coordinates = compute_pixel_centers(IMAGE_SIZE) * VIEW_WIDTH
    targets = np.stack(np.broadcast_arrays(coordinates, -coordinates[:, None]), axis=-1)
    point_clouds = []
    for camera in CAMERAS:
        buffers = scene.apply_transform(np.eye(3) / VIEW_WIDTH).render_view(
            camera, IMAGE_SIZE, focal_length=FOCAL_LENGTH_MM, sample_offsets=CENTER_SAMPLE
        )
        depth = buffers.depth[buffers.mask, None] * VIEW_WIDTH
        point_clouds.append(np.hstack([targets[buffers.mask] * (1 - depth / CAMERA_DISTANCE), depth]) @ camera)
    points = np.concatenate(point_clouds)
    if not len(points):
        return np.zeros((1, 3))
    voxel_coordinates = ((points - points.min(0)) / VOXEL_SIZE + 0.5).astype(np.int64)
    _, voxel_indices, point_counts = np.unique(
        voxel_coordinates @ [1 << 42, 1 << 21, 1], return_inverse=True, return_counts=True
    )
    return np.stack([np.bincount(voxel_indices, axis) for axis in points.T], axis=1) / point_counts[:, None]
