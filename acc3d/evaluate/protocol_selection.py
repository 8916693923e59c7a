"""The choice of the protocol that suits both the evaluated methods and the benchmark's stored settings."""

from pathlib import Path

from acc3d.cameras import DOMAINS
from acc3d.errors import Acc3DError
from acc3d.evaluate import store, syncdreamer
from acc3d.evaluate.backgrounds import WHITE_LEVEL
from acc3d.evaluate.method_loading import MethodGroup
from acc3d.evaluate.options import MAX_IMAGE_SIZE, MIN_IMAGE_SIZE, ProtocolOptions
from acc3d.evaluate.protocol import Protocol
from acc3d.evaluate.store import Record
from acc3d.render.rigs import require_cameras_outside_object
from acc3d.rigs.base import Rig
from acc3d.rigs.era3d import has_era3d_cameras

DEFAULT_IMAGE_SIZE = 256  # side length of scored images, in pixels


def choose_protocol(options: ProtocolOptions, group: MethodGroup, output_directory: Path) -> Protocol:
    """Return the protocol for `group`. The first run that scores a row determines the modalities and the background."""
    # with a level input, both frames have the same ground truth
    frame = "aligned" if group.is_aligned and options.track != "level" else "level"
    if options.track == "syncdreamer":
        if options.direction_count > 1 or options.image_size not in (None, syncdreamer.IMAGE_SIZE):
            raise Acc3DError(f"the syncdreamer track has one direction, at {syncdreamer.IMAGE_SIZE} px")
        return syncdreamer.SyncDreamerProtocol(options.track, frame, syncdreamer.IMAGE_SIZE)
    stored_settings = store.read_settings(output_directory)
    native_size = min(max(group.image_size or DEFAULT_IMAGE_SIZE, MIN_IMAGE_SIZE), MAX_IMAGE_SIZE)
    image_size = options.image_size or stored_settings.get("size") or native_size
    rig = _choose_rig(group.rig, output_directory)
    require_cameras_outside_object(rig)
    modalities, background = _choose_image_format(group, stored_settings, output_directory)
    return Protocol(options.track, frame, image_size, rig, modalities, background)


def _choose_rig(rig: Rig, output_directory: Path) -> Rig:
    """Return the stored rig if it renders the same ground truth as `rig`, whatever its names. Raise if it does not."""
    stored_rig = store.read_rig(output_directory)
    if stored_rig is None or (has_era3d_cameras(rig) and has_era3d_cameras(stored_rig)):
        return rig
    has_same_placement = (rig.frame, rig.normalization) == (stored_rig.frame, stored_rig.normalization)
    if not (has_same_placement and rig.matches_cameras(stored_rig)):
        raise Acc3DError(
            f"{output_directory} contains a benchmark with the cameras of the rig {stored_rig.name}, "
            f"which differ from those of {rig.name}: choose another --out"
        )
    return stored_rig


def _choose_image_format(
    group: MethodGroup, stored_settings: Record, output_directory: Path
) -> tuple[tuple[str, ...], int]:
    """Return the scored modalities and the background's gray level. Normal maps give a mask, so they allow white."""
    if "modalities" in stored_settings:
        return tuple(stored_settings["modalities"]), stored_settings["background"]
    if "normal" in group.modalities:
        return DOMAINS, WHITE_LEVEL
    if (output_directory / store.ROWS_DIRECTORY).exists():
        raise Acc3DError(
            f"{output_directory} contains a benchmark that scores normal maps, and {group.methods[0].name} has none: "
            "choose another --out"
        )
    return group.modalities, group.background
