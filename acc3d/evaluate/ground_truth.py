"""A case's stored ground truth, which is rendered again when its mesh, or a file that the mesh references, changes."""

from pathlib import Path
from tempfile import TemporaryDirectory

from acc3d.errors import Acc3DError
from acc3d.evaluate import store
from acc3d.evaluate.protocol import Case, Protocol, Scan
from acc3d.evaluate.store import compute_fingerprint, read_record, write_record
from acc3d.metrics import image_metrics

MIN_EQUIVALENT_PSNR = 60.0  # dB, between two renders of one mesh that differ only by floating-point rounding


def update_ground_truth(protocol: Protocol, case: Case, directory: Path) -> str:
    """Render the ground truth into `directory` unless it is up to date. Return the key that scores refer to it by.

    A record with no `inputs` field has a key of the mesh file alone. It keeps that key, and so its rows keep their
    scores, if a new render is equivalent to the stored one.
    """
    record_path, input_key = directory / store.TRUTH_FILE, _compute_key(case.scan, case.scan.digests.sources)
    if protocol.image_format:  # the contact sheet and the features depend on it
        input_key = compute_fingerprint(input_key, protocol.image_format)
    record = read_record(record_path) or {}
    if record.get("inputs") == input_key:
        return str(record["key"])
    if record and "inputs" not in record:
        has_same_mesh = record.get("key") == _compute_key(case.scan, case.scan.digests.mesh)
        if has_same_mesh and _matches_new_render(protocol, case, directory):
            return str(write_record(record_path, {"key": record["key"], "inputs": input_key})["key"])
        key = compute_fingerprint(input_key, record.get("key"))  # input_key may equal the outdated key
    else:
        key = input_key

    obsolete_paths = [directory / name for name in (store.TRUTH_FILE, store.SCORES_FILE, store.FEATURES_FILE)]
    with store.write_directory(directory, obsolete_paths) as staging_directory:
        protocol.write_ground_truth(case, staging_directory)
        protocol.save_contact_sheet(protocol.read_images(staging_directory), staging_directory / store.SHEET_FILE)
    write_record(record_path, {"key": key, "inputs": input_key})
    return key


def _compute_key(scan: Scan, mesh_digest: str | None) -> str:
    """The key also covers the reference images that some protocols read from the mesh's directory."""
    return compute_fingerprint(mesh_digest, scan.up, store.hash_file_metadata(scan.mesh_path.parent.glob("0??.png")))


def _matches_new_render(protocol: Protocol, case: Case, directory: Path) -> bool:
    with TemporaryDirectory() as temporary_directory:
        protocol.write_ground_truth(case, Path(temporary_directory))
        rendered_images = protocol.read_images(Path(temporary_directory))
    try:
        stored_images = protocol.read_images(directory)
    except Acc3DError:
        return False
    view_psnrs = [
        image_metrics.compute_psnr(a[None], b[None]) for a, b in zip(stored_images, rendered_images, strict=True)
    ]
    return min(view_psnrs) >= MIN_EQUIVALENT_PSNR
