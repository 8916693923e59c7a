"""An animated GIF of one full rotation of a textured mesh."""

from typing import Any

import imageio.v3 as iio
import numpy as np
from PIL import Image

from acc3d import meshes
from acc3d.cameras import compute_camera_rotation
from acc3d.meshes import normalize_vectors
from acc3d.reconstruct.arrays import compute_norm
from acc3d.reconstruct.bake import Textures
from acc3d.reconstruct.parallel import map_in_threads
from acc3d.render.raycast import CENTER_SAMPLE, Scene

FRAME_COUNT, FRAME_SIZE, ELEVATION_DEGREES = 24, 256, 15
FRAME_DURATION_MS = 120
LIGHT_DIRECTION = normalize_vectors(np.array([-0.4, 0.6, 0.7]))  # in the camera's frame


def render_turntable_gif(textures: Textures) -> bytes:
    level, texture = textures.atlas.levels[0], np.ascontiguousarray(textures.color)
    vertices = level.positions * 0.48 / compute_norm(level.positions).max()
    normals = level.normals[level.faces]
    render_mesh = meshes.Mesh.from_arrays(vertices, level.faces, normals=normals, uv=level.uv, texture=texture)
    scene = Scene.from_mesh(render_mesh)
    azimuths = [-360 * frame_index / FRAME_COUNT for frame_index in range(FRAME_COUNT)]
    frames = [_render_frame(scene, azimuths[0])]  # a scene's first query is not thread-safe
    frames += map_in_threads(lambda azimuth: _render_frame(scene, azimuth), azimuths[1:])
    frame_strip = Image.fromarray(np.vstack(frames))
    frame_strip = frame_strip.quantize(method=Image.Quantize.FASTOCTREE)  # a global palette prevents flicker
    palette_indices = np.asarray(frame_strip).reshape(FRAME_COUNT, FRAME_SIZE, FRAME_SIZE)
    options: dict[str, Any] = {"palette": frame_strip.getpalette(), "duration": FRAME_DURATION_MS, "loop": 0}
    return bytes(iio.imwrite("<bytes>", palette_indices, plugin="pillow", extension=".gif", **options))


def _render_frame(scene: Scene, azimuth: float) -> np.ndarray:
    camera = compute_camera_rotation(azimuth, ELEVATION_DEGREES)
    buffers = scene.render_view(camera, FRAME_SIZE, sample_offsets=CENTER_SAMPLE)
    shading = 0.62 + 0.38 * np.clip(buffers.normals @ (LIGHT_DIRECTION @ camera), -0.3, 1)
    rgba = buffers.to_rgba(buffers.colors * shading[..., None])
    # Without anti-aliasing, a pixel is opaque or else transparent and white, so no compositing is needed.
    return rgba[..., :3]
