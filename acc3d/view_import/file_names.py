"""What the names of a directory's images say about their order, their cameras and their modality."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

from acc3d.discovery import get_natural_sort_key, walk_directories
from acc3d.errors import Acc3DError
from acc3d.images import IMAGE_SUFFIXES
from acc3d.outputs import read_manifest
from acc3d.views import FRONT_FILE, VIEW_FILE_PATTERN

TOKEN_PATTERN = re.compile(r"(?<![^\W_])-\d+(?:\.\d+)?|\d+(?:\.\d+)?|[^\W\d_]+")
MODALITY_WORDS = {
    **dict.fromkeys(("color", "colors", "colour", "colours", "rgb", "rgba", "albedo", "image", "images"), "color"),
    **dict.fromkeys(("normal", "normals", "nrm", "normalmap"), "normal"),
    **dict.fromkeys(("mask", "masks", "alpha"), "mask"),
    **dict.fromkeys(("depth", "depths", "roughness", "metallic", "position", "xyz", "ccm"), "other"),
}
AZIMUTH_WORDS = {"front": 0, "right": 90, "back": 180, "rear": 180, "behind": 180, "left": 270}
ELEVATION_WORDS = {"top": 90, "up": 90, "above": 90, "bottom": -90, "down": -90, "below": -90, "under": -90}
SIDE_WORDS, QUARTER_WORDS = ("side", "profile"), ("quarter", "threequarter", "quarters", "angle")
DIRECTION_PATTERN = re.compile("|".join([*AZIMUTH_WORDS, *ELEVATION_WORDS, *SIDE_WORDS, *QUARTER_WORDS, "view"]))
ANGLE_PATTERNS = [
    re.compile(rf"(?<![a-z])(?:{names})[_= ]?(-?\d+(?:\.\d+)?)")
    for names in ("azimuth|azim|azi|az|yaw", "elevation|elev|ele|el")
]

type Tokens = tuple[str, ...]


@dataclass(frozen=True)
class Direction:
    """The camera that a name states, in degrees. Whether azimuths run clockwise is unknown."""

    azimuth: float
    elevation: float = 0
    is_signed: bool = True  # false for a name such as "side", which may be on either side


@dataclass(frozen=True)
class ViewFiles:
    color: Path
    normal: Path | None
    mask: Path | None
    tokens: Tokens  # of the name, without the modality
    direction: Direction | None = None


def list_image_files(directory: Path) -> list[Path]:
    """Return the images in `directory` and in its subdirectories of one modality, without textures that acc3d wrote."""
    paths = []
    for parent, directory_names, file_names in walk_directories(directory):
        directory_names[:] = [
            name for name in directory_names if parent == directory and name.lower() in MODALITY_WORDS
        ]
        output_names = {name for name in read_manifest(parent) if not VIEW_FILE_PATTERN.fullmatch(name)}
        if any(map(VIEW_FILE_PATTERN.fullmatch, file_names)):
            output_names.add(FRONT_FILE)  # the input image of those views
        names = [name for name in file_names if Path(name).suffix.lower() in IMAGE_SUFFIXES]
        paths += [parent / name for name in sorted(set(names) - output_names, key=get_natural_sort_key)]
    return paths


def split_name(name: str) -> Tokens:
    """Return the lowercase words and numbers of `name`. Joined direction words, as in "frontleft", are separated."""
    tokens = []
    for token in TOKEN_PATTERN.findall(re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=az|el)(?=-)", "_", name).lower()):
        words = DIRECTION_PATTERN.findall(token)
        tokens += words if "".join(words) == token else [token]
    return tuple(tokens)


def group_view_files(directory: Path, paths: Sequence[Path]) -> list[ViewFiles]:
    """Return each color view of `paths` with the normal map and the mask of the same name."""
    names = [split_name(str(path.relative_to(directory).with_suffix(""))) for path in paths]
    # A word in every name, as in "normal_guy_front", is the object's name.
    common_words = set(names[0]).intersection(*names)
    groups: dict[Tokens, dict[str, Path]] = defaultdict(dict)
    for path, tokens in zip(paths, names, strict=True):
        modalities = {MODALITY_WORDS[token] for token in set(tokens) - common_words if token in MODALITY_WORDS}
        modality = max(modalities, default="color")  # "color" sorts first
        key = tuple(token for token in tokens if token not in MODALITY_WORDS and token != "masked")
        other_path = groups[key].setdefault(modality, path)
        is_copy = other_path.parent == directory != path.parent  # Wonder3D repeats its views in subdirectories
        if other_path != path and modality != "other" and not is_copy:
            if other_path.with_suffix("") != path.with_suffix(""):
                raise Acc3DError(f"{other_path} and {path.name} name the same view: remove one")
            groups[key][modality] = min(other_path, path, key=lambda each: IMAGE_SUFFIXES.index(each.suffix.lower()))
    return [
        ViewFiles(group["color"], group.get("normal"), group.get("mask"), key)
        for key, group in groups.items()
        if "color" in group
    ]


def select_views(views: Sequence[ViewFiles]) -> list[ViewFiles]:
    """Return the views with a direction in their names, else the longest numbered series, else all, in name order."""
    for find_directions in (_find_stated_angles, _find_direction_words):
        if len(selected := find_directions(views)) >= 2:
            return _resolve_duplicates(selected)
    series: dict[Tokens, list[ViewFiles]] = defaultdict(list)
    for view in views:
        series[tuple("#" if _is_number(token) else token for token in view.tokens)].append(view)
    for pattern, members in list(series.items()):  # "view.png" precedes "view (1).png"
        if len(members) == 1 and "#" not in pattern and (*pattern, "#") in series:
            series[*pattern, "#"].insert(0, series.pop(pattern)[0])
    longest, *others = sorted(series.values(), key=len, reverse=True)
    if len(longest) < 2 or (len(others) >= len(longest) and len(others[0]) < 2):
        return list(views)
    if others and len(others[0]) == len(longest):
        raise Acc3DError(
            f"{longest[0].color} and {others[0][0].color.name} start two series of views: keep one in the directory"
        )
    return _interpret_numbers(longest)


def _is_number(token: str) -> bool:
    return token[-1].isdecimal()


def _find_stated_angles(views: Sequence[ViewFiles]) -> list[ViewFiles]:
    matches = [[pattern.search(view.color.stem.lower()) for pattern in ANGLE_PATTERNS] for view in views]
    named = [(view, pair) for view, pair in zip(views, matches, strict=True) if pair[0]]
    angles = [[match[1] if match else "0" for match in pair] for _, pair in named]
    has_separator = all(azimuth.startswith("-") for azimuth, _ in angles)  # as in "az-90", which is not negative
    values = [[float(text.removeprefix("-" * has_separator)) for text in pair] for pair in angles]
    return [
        replace(view, direction=Direction(azimuth % 360, elevation))
        for (view, _), (azimuth, elevation) in zip(named, values, strict=True)
        if abs(elevation) <= 90
    ]


def _find_direction_words(views: Sequence[ViewFiles]) -> list[ViewFiles]:
    named = [view for view in views if any(_parse_direction(pair) for pair in _list_token_windows(view.tokens))]
    token_lists = [view.tokens for view in named]
    for end in (0, -1):  # the object's own name may have a direction word, as in "left_shoe_front"
        while len(named) > 1 and min(map(len, token_lists)) > 1 and len({tokens[end] for tokens in token_lists}) == 1:
            token_lists = [tokens[:-1] if end else tokens[1:] for tokens in token_lists]
    directions = map(_parse_direction, token_lists)
    return [replace(view, direction=direction) for view, direction in zip(named, directions, strict=True) if direction]


def _list_token_windows(tokens: Tokens) -> list[Tokens]:
    """Return each token, and each two adjacent ones, as in "3-4"."""
    return [*zip(tokens), *pairwise(tokens)]


def _parse_direction(tokens: Tokens) -> Direction | None:
    azimuths = {AZIMUTH_WORDS[token] for token in tokens if token in AZIMUTH_WORDS}
    elevations = [ELEVATION_WORDS[token] for token in tokens if token in ELEVATION_WORDS]
    text = f" {' '.join(tokens)} "
    is_quarter = any(token in QUARTER_WORDS for token in tokens) or bool(re.search(r" (3 4|34|3 q) ", text))
    has_side = any(token in SIDE_WORDS for token in tokens)
    sides, ends = azimuths & {90, 270}, azimuths & {0, 180}
    if len(sides) > 1 or len(ends) > 1 or (elevations and azimuths):
        return None
    if elevations:
        return Direction(0, elevations[0])
    if is_quarter or (ends and sides):
        azimuth = 135 if 180 in ends else 45
        return Direction(360 - azimuth if 270 in sides else azimuth, is_signed=bool(sides))
    if azimuths:
        return Direction(azimuths.pop())
    return Direction(90, is_signed=False) if has_side else None


def _resolve_duplicates(views: Sequence[ViewFiles]) -> list[ViewFiles]:
    """Return `views` by azimuth. Two with the same direction are an error, unless one can be on the other side."""
    by_angles: dict[tuple[float, float], ViewFiles] = {}
    for view in sorted(views, key=lambda view: not (view.direction and view.direction.is_signed)):
        direction = view.direction
        assert direction is not None
        if (direction.azimuth, direction.elevation) in by_angles and not direction.is_signed:
            direction = replace(direction, azimuth=360 - direction.azimuth)
        other = by_angles.setdefault((direction.azimuth, direction.elevation), replace(view, direction=direction))
        if other.color != view.color:
            raise Acc3DError(
                f"{other.color} and {view.color.name} name the same view: keep one object in the directory"
            )
    return [
        by_angles[angles] for angles in sorted(by_angles, key=lambda angles: (abs(angles[1]), -angles[1], angles[0]))
    ]


def _interpret_numbers(series: Sequence[ViewFiles]) -> list[ViewFiles]:
    """Return `series` in numeric order, with directions if its one varying number is an azimuth and not an index."""
    columns = zip(*([float(token) for token in view.tokens if _is_number(token)] for view in series), strict=False)
    varying = [column for column in columns if len(set(column)) > 1]
    if len(varying) != 1:
        return list(series)
    numbers = sorted(varying[0])
    ordered = [view for _, view in sorted(zip(varying[0], series, strict=True), key=lambda pair: pair[0])]
    min_step = min(second - first for first, second in pairwise(numbers))
    if min_step < 10 or numbers[-1] - numbers[0] < 90 or max(map(abs, numbers)) > 360 or numbers[0] > 60:
        return ordered
    views = [replace(view, direction=Direction(number % 360)) for view, number in zip(ordered, numbers, strict=True)]
    return _resolve_duplicates(views[:-1] if numbers[-1] - numbers[0] == 360 else views)
