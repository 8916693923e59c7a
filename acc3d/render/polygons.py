"""Triangulate the polygons of OBJ and PLY files before trimesh parses them.

trimesh uses fan triangulation, which covers the concavity of a concave face, and it cannot parse a binary PLY file
whose faces have different corner counts.
"""

import re
import struct
from collections.abc import Callable, Iterator, Sequence
from io import BytesIO

import numpy as np

from acc3d.meshes import Floats

PLY_TYPES = {"char": "b", "uchar": "B", "short": "h", "ushort": "H", "int": "i", "uint": "I", "float": "f"}
PLY_TYPES |= {"int8": "b", "uint8": "B", "int16": "h", "uint16": "H", "int32": "i", "uint32": "I", "float32": "f"}
PLY_TYPES |= {"double": "d", "float64": "d"}

Triangle = tuple[int, int, int]


def triangulate_concave_polygons(vertices: Floats, polygons: Sequence[Sequence[int]]) -> dict[int, list[Triangle]]:
    """Map the index of each concave polygon to its triangles, given as indices into that polygon's corners."""
    triangulations, corner_counts = {}, np.array([len(polygon) for polygon in polygons])
    for corner_count in np.unique(corner_counts[corner_counts > 3]):
        polygon_indices = np.flatnonzero(corner_counts == corner_count)
        points = vertices[np.array([polygons[polygon_index] for polygon_index in polygon_indices.tolist()])]
        points -= points[:, :1].copy()
        edges = np.roll(points, -1, axis=1) - points
        normals = np.cross(points, edges).sum(1)
        convexities = np.einsum("pci,pi->pc", np.cross(np.roll(edges, 1, axis=1), edges), normals)
        for index in np.flatnonzero((convexities < -1e-6 * convexities.max(1, keepdims=True)).any(1)):
            triangulations[int(polygon_indices[index])] = list(_clip_ears(points[index], normals[index]))
    return triangulations


def _clip_ears(points: Floats, normal: Floats) -> Iterator[Triangle]:
    """Yield triangles by ear clipping: repeatedly remove a convex corner whose triangle contains no other corner."""
    remaining, attempt_count = list(range(len(points))), 0
    while len(remaining) >= 3:
        ear = points[remaining[:3]]
        inward_normals = np.cross(normal, np.roll(ear, -1, axis=0) - ear)
        offsets = points[remaining[3:], None] - ear
        is_inside = (np.einsum("pci,ci->pc", offsets, inward_normals) >= 0).all(1) & (np.abs(offsets).sum(2).min(1) > 0)
        if (inward_normals[0] @ (ear[2] - ear[0]) > 0 and not is_inside.any()) or attempt_count > len(
            remaining
        ):  # the polygon may self-intersect
            yield remaining[0], remaining.pop(1), remaining[1]
            attempt_count = 0
        else:
            remaining.append(remaining.pop(0))
            attempt_count += 1


def triangulate_obj(text: str) -> str:
    """Return the OBJ source `text` with its concave faces triangulated."""
    text = text.replace("\t", " ").replace("\\\n", " ")
    if not re.search(r"^ *f(?: +\S+){4}", text, re.MULTILINE):
        return text
    lines, vertices, polygons, line_indices = text.split("\n"), [], [], []
    for line_index, line in enumerate(lines):
        tokens = line.partition("#")[0].split()
        if tokens[:1] == ["v"]:
            vertices.append([float(token) for token in tokens[1:4]])
        elif tokens[:1] == ["f"] and len(tokens) > 4:
            obj_indices = (int(token.partition("/")[0]) for token in tokens[1:])
            polygons.append(
                [obj_index - 1 if obj_index > 0 else len(vertices) + obj_index for obj_index in obj_indices]
            )
            line_indices.append(line_index)
    for polygon_index, triangles in triangulate_concave_polygons(np.array(vertices), polygons).items():
        corners = lines[line_indices[polygon_index]].split()[1:]
        lines[line_indices[polygon_index]] = "\n".join(
            f"f {corners[a]} {corners[b]} {corners[corner_index]}" for a, b, corner_index in triangles
        )
    return "\n".join(lines)


def read_ply_face_count(ply: bytes) -> int:
    """Return the face count declared in the header of `ply`, or 0 if there is none."""
    match = re.search(rb"^element\s+face\s+(\d+)", ply[: ply.find(b"end_header")], re.MULTILINE)
    return int(match[1]) if match else 0


def triangulate_ply(ply: bytes) -> bytes:
    """Convert `ply` of any encoding to triangulated ASCII PLY. Triangles keep their face's color and UV coordinates."""
    header, body = re.split(rb"end_header *\r?\n", ply, maxsplit=1)
    lines = [line.split() for line in header.decode(errors="replace").splitlines() if line.strip()]
    read_values = _create_ply_reader(body, next(tokens[1] for tokens in lines if tokens[0] == "format"))
    element_starts = [line_index for line_index, tokens in enumerate(lines) if tokens[0] == "element"]
    vertices, rows = np.zeros((0, 3)), []
    for start, stop in zip(element_starts, [*element_starts[1:], None], strict=True):
        _, element, item_count = lines[start]
        properties = [tokens[1:] for tokens in lines[start:stop] if tokens[0] == "property"]
        names = [tokens[-1] for tokens in properties]
        items = [
            [
                read_values(declaration[2], int(read_values(declaration[1], 1)[0]))
                if declaration[0] == "list"
                else read_values(declaration[0], 1)
                for declaration in properties
            ]
            for _ in range(int(item_count))
        ]
        is_list_property = [tokens[0] == "list" for tokens in properties]
        if element == "vertex":
            vertices = np.array([[item[names.index(axis)][0] for axis in "xyz"] for item in items], float)
        elif element == "face":
            items = list(
                _triangulate_faces(
                    vertices,
                    items,
                    is_list_property,
                    next(index for index, name in enumerate(names) if "vertex_i" in name),
                )
            )
            lines[start][2] = str(len(items))
        for item in items:
            rows.append(
                [
                    value
                    for values, is_list in zip(item, is_list_property, strict=True)
                    for value in [len(values)] * is_list + values
                ]
            )
    lines = [["format ascii 1.0"] if tokens[0] == "format" else tokens for tokens in lines]
    return "".join(" ".join(map(str, tokens)) + "\n" for tokens in [*lines, ["end_header"], *rows]).encode()


def _create_ply_reader(body: bytes, encoding: str) -> Callable[[str, int], list]:
    """Return a function that reads the next `value_count` values of a PLY type from `body`."""
    tokens, stream = iter(body.decode().split() if encoding == "ascii" else ()), BytesIO(body)

    def read_values(type_name: str, value_count: int) -> list:
        struct_format = f"{'>' if 'big' in encoding else '<'}{value_count}{PLY_TYPES[type_name]}"
        try:
            if encoding == "ascii":
                return [next(tokens) for _ in range(value_count)]
            return list(struct.unpack(struct_format, stream.read(struct.calcsize(struct_format))))
        except (StopIteration, struct.error):
            raise ValueError("its PLY body is truncated") from None

    return read_values


def _triangulate_faces(
    vertices: Floats, faces: list[list[list]], is_list_property: list[bool], vertex_property_index: int
) -> Iterator[list[list]]:
    """Yield the triangles of `faces`. A face is a list of properties, with its vertices at `vertex_property_index`."""
    triangulations = triangulate_concave_polygons(
        vertices, [list(map(int, face[vertex_property_index])) for face in faces]
    )
    for face_index, face in enumerate(faces):
        corner_count = len(face[vertex_property_index])
        for triangle in triangulations.get(face_index) or [
            (0, corner, corner + 1) for corner in range(1, corner_count - 1)
        ]:
            yield [
                [
                    value
                    for corner_index in triangle
                    for value in values[
                        corner_index * len(values) // corner_count : (corner_index + 1) * len(values) // corner_count
                    ]
                ]
                if is_list
                else values
                for values, is_list in zip(face, is_list_property, strict=True)
            ]
