"""The diagnostics of `acc3d check`, and their formatting."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

DEFAULT_MESSAGE_LIMIT = 3  # messages per diagnostic kind, in `format_diagnostics`

# Diagnostic kind -> suggested fix. Errors make training fail, or give it incorrect targets.
ERRORS = {
    "no data": "",
    "missing file": "run `acc3d render` again, which regenerates incomplete sets, or remove the directory",
    "corrupt file": "delete the file and render again",
    "mixed sizes": "give all the images of a set one square size",
    "missing mask": "save the images as RGBA, with a transparent background",
    "mask mismatch": "check whether the color views are out of order, or render the set again",
    "blank render": "render the set again, or remove it",
    "view order": "order the cameras counter-clockwise seen from above: `right` looks from +X, the viewer's right",
    "perspective": "render the six views with level orthographic cameras; only inputs may have perspective",
    "camera mismatch": "check the view order and the cameras in cameras.json, or render the set again",
    "mixed rigs": "use one data directory for each rig",
    "normal frame": "convert the normal maps, or generate the data with `acc3d render`",
    "flipped normal axis": "convert the normal maps: X is right, Y is up and Z is toward the camera",
    "normal encoding": "store unit normals as (n + 1) / 2, with no gamma or color management",
    "test object in training set": "remove it from the training set or the test set",
}
WARNINGS = {
    "duplicate": "remove one, or it is weighted twice and may leak into the validation set",
    "few objects": "add meshes, or generated shapes with `acc3d render --shapes N`",
    "mixed sizes across sets": "training resizes them all, so small ones will be blurred",
    "small images": "training upsamples them, so the model will learn blurred views",
    "mixed backgrounds": "use one color; training composites on white, but soft edges may keep a fringe",
    "blank view": "render the set again, unless the object is flat and seen edge-on",
    "mixed modalities": "a model that generates normal maps cannot train on the sets that have none",
    "blank input": "the object is flat and seen edge-on: rotate it, or remove the set",
    "unknown pose": "such inputs train with no pose loss",
    "listed but absent": "training uses the remaining objects",
    "stale latent cache": "delete it; training keeps its own cache, and invalidates it when an image changes",
    "stray file": "training ignores it",
}


class Diagnostic(NamedTuple):
    kind: str  # a key of ERRORS or WARNINGS
    message: str  # names the file and the cause


@dataclass
class ValidationReport:
    object_count: int = 0
    view_set_count: int = 0
    inspected_count: int = 0  # view sets whose images were read
    layout_counts: Counter[str] = field(default_factory=Counter)
    diagnostics: list[Diagnostic] = field(default_factory=list)

    @property
    def errors(self) -> list[Diagnostic]:
        return [diagnostic for diagnostic in self.diagnostics if diagnostic.kind in ERRORS]

    @property
    def warnings(self) -> list[Diagnostic]:
        return [diagnostic for diagnostic in self.diagnostics if diagnostic.kind in WARNINGS]


def format_diagnostics(diagnostics: Iterable[Diagnostic], message_limit: int | None = DEFAULT_MESSAGE_LIMIT) -> str:
    """Return a text block per diagnostic kind, with its first `message_limit` messages and its suggested fix."""
    messages_by_kind: dict[str, list[str]] = {}
    for kind, message in sorted(diagnostics):
        messages_by_kind.setdefault(kind, []).append(message)
    lines = []
    for kind, suggested_fix in (ERRORS | WARNINGS).items():
        if messages := messages_by_kind.get(kind):
            lines.append(f"{'error' if kind in ERRORS else 'warning'}: {kind} ({len(messages)})")
            lines += [f"  {message}" for message in messages[:message_limit]]
            if message_limit is not None and len(messages) > message_limit:
                lines.append(f"  and {len(messages) - message_limit} more")
            if suggested_fix:
                lines.append(f"  -> {suggested_fix}")
    return "\n".join(lines)
