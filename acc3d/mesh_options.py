"""The options of a mesh. The command-line flags, the Python keywords and the HTTP fields all derive from them.

This module imports no numerical library, so that argument parsing stays fast.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from acc3d.errors import Acc3DError

TEXTURED_FORMATS = (".glb", ".obj", ".usdz")
PRINT_FORMATS = (".stl", ".3mf")
VERTEX_COLOR_FORMATS = (".ply", ".3mf")
FORMATS = (*TEXTURED_FORMATS, ".ply", *PRINT_FORMATS)
ORIGINS = ("base", "center")
DEFAULT_FACES, MIN_FACES, MAX_FACES = 20_000, 100, 500_000
MAX_LOD_COUNT = 8
MIN_TEXTURE_SIZE, MAX_TEXTURE_SIZE = 64, 8192
DEFAULT_PRINT_SIZE_MM = 100.0
MAX_WALL_FRACTION = 0.2  # of the requested size


def parse_face_counts(text: str) -> tuple[int, ...]:
    """Parse face counts that are separated by whitespace. A comma could be a thousands separator, so it is invalid."""
    try:
        return tuple(int(word) for word in text.split())
    except ValueError:
        raise Acc3DError(f"faces must be integers separated by spaces, such as 5000 1000; not {text!r}") from None


def _define_option(default: Any, parse: Callable[[str], Any] | None, metavar: str | None, help_text: str) -> Any:
    """Return a dataclass field. `parse` converts the option's text to its value, and is None for a Boolean flag."""
    return field(default=default, metadata={"parse": parse, "metavar": metavar, "help": help_text})


@dataclass(frozen=True, kw_only=True)
class MeshOptions:
    """Validated mesh options. Each field's metadata has its `parse` function, `metavar` and `help`."""

    faces: int | Sequence[int] = _define_option(
        DEFAULT_FACES,
        parse_face_counts,
        "N [N ...]",
        f"the maximum triangle count, or one count per level of detail (default: {DEFAULT_FACES})",
    )
    size_mm: float | None = _define_option(
        None, float, "MM", "the longest side (default: a view is 1 wide; STL and 3MF: 100 mm)"
    )
    height: float | None = _define_option(None, float, "M", "the height in meters, instead of --size-mm")
    origin: str | None = _define_option(
        None, str, "|".join(ORIGINS), "put the origin at the center of the bounding box's bottom face, or of the box"
    )
    texture_size: int | None = _define_option(
        None, int, "PX", "the side length of the color texture and the normal map (default: set by the views' size)"
    )
    flat_base: bool = _define_option(False, None, None, "cut the underside flat, so that a print stands on the bed")
    min_wall_thickness: float | None = _define_option(None, float, "MM", "thicken every part that is thinner than this")
    open_top: bool = _define_option(False, None, None, "hollow the solid from above, as for a cup, a bowl or a vase")

    def __post_init__(self) -> None:
        if not 1 <= len(self.face_counts) <= MAX_LOD_COUNT:
            raise Acc3DError(f"faces must be 1 to {MAX_LOD_COUNT} different counts, not {len(self.face_counts)}")
        _check_range("the size", self.size_mm, 1, 100_000, " mm")
        _check_range("the height", self.height, 0.001, 1000, " m")
        _check_range("the texture size", self.texture_size, MIN_TEXTURE_SIZE, MAX_TEXTURE_SIZE, " px", Integral)
        _check_range("the minimum wall thickness", self.min_wall_thickness, 0.01, 10_000, " mm")
        if self.origin not in (None, *ORIGINS):
            raise Acc3DError(f"the origin must be {' or '.join(ORIGINS)}, not {self.origin!r}")
        for name in ("flat_base", "open_top"):
            if getattr(self, name) not in (False, True):
                raise Acc3DError(f"{name} must be True or False, not {getattr(self, name)!r}")
        if self.size_mm is not None and self.height is not None:
            raise Acc3DError("--size-mm and --height both set the scale: give only one of them")

    @property
    def face_counts(self) -> tuple[int, ...]:
        """The face budget of each level of detail, in descending order."""
        is_sequence = isinstance(self.faces, Iterable) and not isinstance(self.faces, str)
        counts: list[Any] = list(self.faces) if is_sequence else [self.faces]  # type: ignore[arg-type]
        for count in counts:
            _check_range("faces", str(count) if count is None else count, MIN_FACES, MAX_FACES, "", Integral)
        return tuple(sorted(set(map(int, counts)), reverse=True))

    def check_format(self, suffix: str) -> None:
        """Raise `Acc3DError` if an option cannot apply to the format `suffix`, which is one of `FORMATS`."""
        if suffix not in TEXTURED_FORMATS:
            textured_formats = ", ".join(TEXTURED_FORMATS)
            if self.texture_size is not None:
                raise Acc3DError(f"{suffix} has no texture: omit --texture-size, or write one of {textured_formats}")
            if len(self.face_counts) > 1:
                raise Acc3DError(
                    f"{suffix} has no levels of detail: give --faces one count, or write one of {textured_formats}"
                )
        if self.min_wall_thickness is None:
            return
        size_mm = self.compute_scale(suffix, (1, 1, 1))
        if size_mm is None:
            raise Acc3DError(f"--min-wall-thickness is in millimeters, so {suffix} also needs --size-mm or --height")
        if self.min_wall_thickness > MAX_WALL_FRACTION * size_mm:
            raise Acc3DError(
                f"--min-wall-thickness {self.min_wall_thickness:g} is more than {MAX_WALL_FRACTION:.0%} of the "
                f"object's size, {size_mm:g} mm: give a smaller thickness or a larger size"
            )

    def compute_scale(self, suffix: str, extents: Sequence[float]) -> float | None:
        """Return the millimeters per unit of a mesh with `extents` and +Y up, or None if it has no physical size."""
        if self.height is not None:
            return 1000 * self.height / extents[1]
        size_mm = self.size_mm or (DEFAULT_PRINT_SIZE_MM if suffix in PRINT_FORMATS else None)
        return None if size_mm is None else size_mm / max(extents)


def _check_range(name: str, value: Any, minimum: float, maximum: float, unit: str, number_type: type = Real) -> None:
    """Raise `Acc3DError` unless `value` is None, or a `number_type` from `minimum` to `maximum`."""
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, number_type):
        raise Acc3DError(f"{name} must be {'an integer' if number_type is Integral else 'a number'}, not {value!r}")
    if not minimum <= value <= maximum:  # type: ignore[operator]
        raise Acc3DError(f"{name} must be from {minimum:,} to {maximum:,}{unit}, not {value}")
