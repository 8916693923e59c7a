"""The evaluation protocol: inputs, expected outputs and their comparison. It is specified in docs/benchmarks.md."""

import json
import re
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from acc3d.cameras import DOMAINS, ROTATIONS, VIEWS, compute_camera_rotation, encode_normals
from acc3d.errors import Acc3DError
from acc3d.evaluate.alignment import align_images, align_scene
from acc3d.evaluate.backgrounds import WHITE_LEVEL, has_soft_alpha, is_background, place_on_background
from acc3d.images import composite_on_gray, composite_on_white
from acc3d.meshes import Floats
from acc3d.metrics import image_metrics
from acc3d.metrics.image_metrics import Images, Scores
from acc3d.metrics.mesh_metrics import compute_geometry_metrics, get_triangles
from acc3d.render.lighting import Light
from acc3d.render.loading import load_mesh
from acc3d.render.raycast import Scene
from acc3d.render.references import MeshDigests, hash_mesh
from acc3d.render.rigs import fit_to_level_rig, pose_scene, render_views
from acc3d.rigs.base import Rig
from acc3d.rigs.camera_file import CAMERAS_FILE, describe_rig
from acc3d.rigs.era3d import ALIGNED_RIG, ERA3D_RIG, has_era3d_cameras
from acc3d.silhouettes import compute_border_color, estimate_silhouette
from acc3d.views import Views, find_view_files, read_directory_rig, read_view_images

PROTOCOL_VERSION = 1  # increment when the same prediction would get a different score
INPUT_FILE, INPUT_SIZE = "input.png", 512
LIGHT = Light(
    ambient_intensity=0.5,
    directional_lights=np.array([[-0.25, 0.45, 0.55]]),
    tint=np.ones(3),
    specular_intensity=0.0,
    occlusion_strength=0.4,
)
TILT_DEGREES, FOCAL_LENGTH_MM = 20, 50
TILTED_SCALE = 0.9  # below 1, so that the perspective projection never crops the object
GOLDEN_ANGLE = 180 * (3 - 5**0.5)  # azimuth step: any number of directions is well distributed, and no two are opposite
FRONT_AND_BACK = np.isin(VIEWS, ("front", "back"))
MAX_SHEET_HEIGHT = 256  # pixels


@dataclass(frozen=True)
class Scan:
    """A ground truth object. Its mesh is loaded lazily."""

    name: str
    mesh_path: Path
    up: str

    @cached_property
    def digests(self) -> MeshDigests:
        return hash_mesh(self.mesh_path)

    @cached_property
    def scene(self) -> Scene:
        return Scene.from_mesh(load_mesh(self.mesh_path, self.up))

    @cached_property
    def geometry(self) -> Scene:
        """The scene for geometry metrics, for which an OBJ file needs neither its MTL file nor its texture."""
        if self.mesh_path.suffix.lower() != ".obj":
            return self.scene
        with TemporaryDirectory() as directory:
            stripped_path = Path(directory, self.mesh_path.name)
            stripped_path.write_bytes(re.sub(rb"mtllib.*", b"", self.mesh_path.read_bytes()))
            try:
                return Scene.from_mesh(load_mesh(stripped_path, self.up))
            except Acc3DError:
                return self.scene  # its error message names the original file


@dataclass(frozen=True)
class Case:
    """An object and the index of its input direction."""

    scan: Scan
    direction: int

    @property
    def relative_path(self) -> Path:
        """The directory of this case, relative to a ground truth or predictions directory."""
        return Path(self.scan.name, f"direction-{self.direction}" if self.direction else "")


@dataclass(frozen=True)
class Protocol:
    """The acc3d protocol. `rig` is "aligned" if the cameras of `camera_rig` are tilted with the input, else "level".

    The stored ground truth always has both modalities, and alpha. It is scored on `modalities`, over `background`.
    """

    track: str
    rig: str
    size: int
    camera_rig: Rig = ERA3D_RIG
    modalities: tuple[str, ...] = DOMAINS
    background: int = WHITE_LEVEL

    prediction_up: ClassVar[str] = "y"

    @property
    def settings(self) -> dict[str, Any]:
        """The content of `benchmark.json`. It omits Era3D's cameras and the default image format."""
        settings = {"protocol": PROTOCOL_VERSION, "track": self.track, "rig": self.rig, "size": self.size}
        if not has_era3d_cameras(self.camera_rig):
            settings["cameras"] = json.loads(json.dumps(describe_rig(self.camera_rig, self.size)))  # without tuples
        return settings | self.image_format

    @property
    def image_format(self) -> dict[str, Any]:
        """The settings that describe the scored images, or an empty dict for both modalities on white."""
        return {} if self.modalities == DOMAINS else {"modalities": [*self.modalities], "background": self.background}

    @property
    def image_count(self) -> int:
        return len(self.modalities) * len(self.camera_rig.cameras)

    def build_ground_truth_scene(self, case: Case) -> Scene:
        """Return the ground truth mesh in the coordinate frame of the cameras."""
        tilt = compute_camera_rotation(0, TILT_DEGREES if self.rig == "aligned" else 0)
        if has_era3d_cameras(self.camera_rig):  # orthographic, so alignment undoes any model's own framing
            return self._rotate_to_direction(case).apply_transform(tilt)
        rotation = tilt @ compute_camera_rotation(case.direction * GOLDEN_ANGLE)
        return pose_scene(case.scan.scene, self.camera_rig, rotation)

    def write_ground_truth(self, case: Case, directory: Path) -> None:
        views = self._render_views(self.build_ground_truth_scene(case))
        if not views.colors[0, ..., 3].any():
            raise Acc3DError(f"{case.scan.mesh_path} is not visible from the front: it is transparent, or too thin")
        views.save(directory)
        if self.track == "tilted":
            input_image = render_shaded_image(
                self._rotate_to_direction(case).apply_transform(np.eye(3) * TILTED_SCALE),
                compute_camera_rotation(0, TILT_DEGREES),
                INPUT_SIZE,
                FOCAL_LENGTH_MM,
            )
        else:
            input_image = render_shaded_image(
                self._rotate_to_direction(case), ROTATIONS[0], max(INPUT_SIZE, self.size), None
            )
        input_image.save(directory / INPUT_FILE, compress_level=3)

    def list_image_paths(self, directory: Path) -> list[Path]:
        try:
            return find_view_files(directory, read_prediction_rig(directory, self.camera_rig))
        except Acc3DError:
            return [directory / CAMERAS_FILE]  # `read_images` reports the error

    def read_images(self, directory: Path) -> Images:
        """Return the images in `directory` on `background`. One already on it, without soft alpha, is unchanged."""
        rig = read_prediction_rig(directory, self.camera_rig)
        paths = find_view_files(directory, rig)
        if "normal" not in self.modalities:
            return place_on_background(read_view_images(paths[-self.image_count :]), self.background)
        if len(paths) < self.image_count:
            raise Acc3DError(f"{directory} has no normal maps, which this benchmark scores")
        load_views = cache(lambda: Views.load(directory, rig).images)
        has_own_masks, images = (directory / CAMERAS_FILE).is_file(), []
        for index, file_rgba in enumerate(read_view_images(paths)):
            # A mask that acc3d stored is final, even if it covers most of the border.
            rgba = file_rgba if has_own_masks and not file_rgba[..., 3].all() else load_views()[index]
            rgb = rgba[..., :3]
            is_final = not has_soft_alpha(file_rgba[..., 3]) and is_background(compute_border_color(rgb), WHITE_LEVEL)
            images.append(rgb if is_final else composite_on_white(rgba))
        return np.stack(images)

    def render_images(self, scene: Scene) -> Images:
        """Render the images of a prediction that consists only of a mesh."""
        return composite_on_gray(self._render_views(scene).images[-self.image_count :], self.background)

    def create_blank_images(self) -> Images:
        return np.full((self.image_count, self.size, self.size, 3), self.background, np.uint8)

    def create_input_copies(self, input_image: Image.Image) -> Images:
        """Return `input_image` in every view, as a billboard that faces the camera."""
        image = np.asarray(input_image.resize((self.size, self.size), Image.Resampling.BOX))
        billboards = np.tile(image, (self.image_count, 1, 1, 1))
        if "normal" in self.modalities:
            directions = self.camera_rig.rotations[:, 2]
            billboards[: len(directions), ..., :3] = np.rint(255 * encode_normals(directions[:, None, None]))
        return composite_on_gray(billboards, self.background)

    def align_images(self, images: Images, ground_truth: Images) -> Images:
        return align_images(images, ground_truth, self.camera_rig, self.background)

    def align_mesh(self, scene: Scene, ground_truth: Scene, directory: Path) -> Scene:
        """Return the mesh `scene` of the prediction in `directory`, in the coordinate frame of `ground_truth`."""
        return align_scene(scene, ground_truth)

    def split_domains(self, images: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """Split `images`, or any array with one row per image, by domain."""
        return dict(zip(self.modalities, np.split(images, len(self.modalities)), strict=True))

    def save_contact_sheet(self, images: Images, path: Path) -> None:
        """Write one row of the HTML report: the color views, then any normal maps."""
        sheet = Image.fromarray(np.hstack(list(np.concatenate([*self.split_domains(images).values()][::-1]))))
        sheet.thumbnail((sheet.width, MAX_SHEET_HEIGHT))
        sheet.save(path, compress_level=3)

    def compute_image_metrics(self, images: Images, ground_truth: Images) -> Scores:
        predicted, target = self.split_domains(images), self.split_domains(ground_truth)
        scores = {"psnr": image_metrics.compute_psnr(predicted["color"], target["color"])}
        scores["ssim"] = image_metrics.compute_ssim(predicted["color"], target["color"])
        if "normal" in predicted:
            masks, target_masks = (
                np.stack([estimate_silhouette(view) for view in domain_images["normal"]])
                for domain_images in (predicted, target)
            )
            ious = image_metrics.compute_iou(masks, target_masks)
            scores["normal_degrees"] = image_metrics.compute_normal_angle(
                predicted["normal"], target["normal"], masks & target_masks
            )
            scores["silhouette_iou"] = float(ious.mean())
            if has_era3d_cameras(self.camera_rig):
                scores["silhouette_iou_front_back"] = float(ious[FRONT_AND_BACK].mean())
                scores["silhouette_iou_others"] = float(ious[~FRONT_AND_BACK].mean())
        return scores

    def compute_mesh_metrics(self, scene: Scene | None, ground_truth: Scene) -> Scores:
        return compute_geometry_metrics(get_triangles(scene) if scene else None, get_triangles(ground_truth))

    def _rotate_to_direction(self, case: Case) -> Scene:
        return fit_to_level_rig(case.scan.scene).apply_transform(compute_camera_rotation(case.direction * GOLDEN_ANGLE))

    def _render_views(self, scene: Scene) -> Views:
        rig = self.camera_rig
        if has_era3d_cameras(rig):  # the same files, whichever model or tool came first
            rig = ALIGNED_RIG if self.rig == "aligned" else ERA3D_RIG
        return render_views(scene, rig, self.size)


def read_prediction_rig(directory: Path, expected_rig: Rig) -> Rig:
    """Return the rig that names the views in `directory`: its own, which must have the cameras of `expected_rig`."""
    if not (directory / CAMERAS_FILE).is_file():
        return expected_rig
    rig = read_directory_rig(directory)
    if not rig.matches_cameras(expected_rig):
        raise Acc3DError(
            f"{directory / CAMERAS_FILE} has the cameras of the rig {rig.name}, "
            f"which differ from those of the benchmark's rig, {expected_rig.name}"
        )
    return rig


def render_shaded_image(scene: Scene, camera: Floats, image_size: int, focal_length: float | None) -> Image.Image:
    buffers = scene.render_view(camera, image_size, focal_length=focal_length)
    return Image.fromarray(buffers.to_rgba(LIGHT.shade_view(buffers, camera)))
