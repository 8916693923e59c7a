"""Small datasets in other projects' layouts, based on their published conventions, not on acc3d's readers."""

import struct
import zlib

import numpy as np
from PIL import Image

from acc3d.render.raycast import Scene
from acc3d.render.rigs import fit_to_level_rig
from acc3d.synthetic.shapes import generate_shape

VIEW_AZIMUTHS = {"front": 0, "front_right": 45, "right": 90, "back": 180, "left": 270, "front_left": 315}


def create_scene(index):
    return fit_to_level_rig(Scene.from_mesh(generate_shape(0, index)))


def convert_to_z_up(scene):
    return scene.apply_transform(np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]]))


def compute_z_up_camera(degrees):
    """Return the world-to-camera rotation in a Z-up world, for an azimuth of `degrees` from -Y toward +X."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return np.array([(cos, sin, 0), (0, 0, 1), (sin, -cos, 0)])


def write_wonder3d(directory, scene, image_size=64, with_cameras=True, **webp_options):
    """Write a view set in Wonder3D's layout, or in Acc3D's if `with_cameras` is False."""
    directory.mkdir(parents=True)
    for view, degrees in VIEW_AZIMUTHS.items():
        buffers = convert_to_z_up(scene).render_view(compute_z_up_camera(degrees), image_size)
        for prefix, rgb in (
            ("rgb", buffers.colors),
            ("normals", (buffers.normals @ compute_z_up_camera(degrees).T + 1) / 2),
        ):
            Image.fromarray(buffers.to_rgba(rgb)).save(
                directory / f"{prefix}_000_{view}.webp", **webp_options or {"lossless": True}
            )
        if with_cameras:
            np.savetxt(directory / f"000_{view}_RT.txt", np.c_[compute_z_up_camera(degrees), (0, 0, -1.3)])
    return directory


def write_era3d(directory, scene, image_size=64):
    """Write an Era3D view set. Images are level, but input cameras specify 10 degrees, and 50 mm or orthographic."""
    for subdirectory_name in ("image", "normal", "camera"):
        (directory / subdirectory_name).mkdir(parents=True)
    np.save(directory / "meta.npy", {"scale": 1.0})
    for azimuth_step in range(16):
        buffers = convert_to_z_up(scene).render_view(compute_z_up_camera(22.5 * azimuth_step + 90), image_size)
        normals = encode_16_bit_png((buffers.normals + 1) / 2)
        for camera_index in range(5):
            Image.fromarray(buffers.to_rgba(buffers.colors)).save(
                directory / f"image/{5 * azimuth_step + camera_index:03d}.png", compress_level=1
            )
            (directory / f"normal/{5 * azimuth_step + camera_index:03d}.png").write_bytes(normals)
            metadata = {
                "extrinsic": np.eye(3, 4),
                "elevation": np.float64(10 * (camera_index > 0)),
                "focal": np.int64(50),
            }
            np.save(
                directory / f"camera/{5 * azimuth_step + camera_index:03d}.npy",
                metadata | {"camera": "persp" if camera_index % 4 else "ortho"},
            )
    return directory


def encode_16_bit_png(rgb):
    def encode_chunk(chunk_type, data):
        return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))

    rows = b"".join(b"\0" + row.tobytes() for row in np.rint(rgb.clip(0, 1) * 65535).astype(">u2"))
    header = struct.pack(">IIBBBBB", len(rgb), len(rgb), 16, 2, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n"
        + encode_chunk(b"IHDR", header)
        + encode_chunk(b"IDAT", zlib.compress(rows))
        + encode_chunk(b"IEND", b"")
    )
