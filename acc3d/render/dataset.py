"""`acc3d render`: render meshes and procedural shapes into a training dataset."""

import logging
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tqdm import tqdm

from acc3d.errors import Acc3DError
from acc3d.render.formats import get_up_axis
from acc3d.render.jobs import Job
from acc3d.render.planning import plan_jobs
from acc3d.render.references import hash_mesh
from acc3d.render.rigs import require_cameras_outside_object
from acc3d.render.sources import filter_meshes_by_name, find_meshes
from acc3d.render.workers import get_cpu_count, run_jobs
from acc3d.rigs.registry import RigSource, get_rig
from acc3d.seeds import to_numpy_seed

logger = logging.getLogger(__name__)

MAX_IMAGE_SIZE = 4096  # side length in pixels


def render_dataset(
    meshes: str | Path | None,
    out: str | Path,
    *,
    size: int = 512,
    up: str = "y",
    rig: RigSource = "era3d",
    crop_size: int | None = None,
    turns: int = 0,
    augment: bool = False,
    shapes: int = 0,
    names: Iterable[str] | str | Path | None = None,
    seed: int = 0,
    workers: int | None = None,
    shard: tuple[int, int] = (0, 1),
) -> list[Path]:
    """Render a mesh file or a directory of meshes, and `shapes` procedural shapes. Return each view set's directory.

    Each mesh yields `out/<name>/` and `turns` rotated sets in its subdirectories; each shape yields one set. `names`
    (an iterable or a list file) filters the meshes. Complete sets are skipped, unless a file that their mesh references
    has changed. Invalid meshes raise `Acc3DError` after all other meshes are rendered. `shard=(i, n)` renders the
    zero-based shard i of n; shards may run concurrently with the same `out`. `rig` is a `Rig`, a rig's name, the path
    of a `cameras.json` or a `module:RIG` reference.
    """
    out, seed = Path(out), to_numpy_seed(seed)
    workers = get_cpu_count() if workers is None else workers
    _check_choice("up", up, ("y", "z"))
    rig = get_rig(rig)
    require_cameras_outside_object(rig)
    _check_minimums(size=(size, 8), turns=(turns, 0), shapes=(shapes, 0), workers=(workers, 1))
    if not 0 <= shard[0] < shard[1]:
        raise Acc3DError(f"shard {shard[0]}/{shard[1]} does not exist: the valid shards for a count N are 0/N to N-1/N")
    mesh_paths = _resolve_mesh_paths(meshes, names, shapes, out)
    shape_indices = {f"shape-{seed}-{index:05d}": index for index in range(shapes)}
    if conflicting_paths := [path for name, path in mesh_paths.items() if name.casefold() in shape_indices]:
        raise Acc3DError(f"{conflicting_paths[0]} has the name of a generated shape: rename it")
    if size > MAX_IMAGE_SIZE:
        raise Acc3DError(f"size must be at most {MAX_IMAGE_SIZE}, not {size}")
    if crop_size is not None and not (rig.is_aligned and 1 <= crop_size <= size):
        raise Acc3DError(
            f"crop size must be from 1 to {size} and requires an aligned rig (got {crop_size}, rig={rig.name})"
        )
    if augment and not (turns and mesh_paths):
        logger.warning("Nothing is augmented: --augment applies only to the rotated view sets of mesh files (--turns)")

    fill_fraction = crop_size / size if crop_size else rig.crop_fraction
    create_job = partial(Job, size=size, rig=rig, fill_fraction=fill_fraction, augment=augment, seed=seed)
    turn_indices = tuple(range(turns + 1))
    shard_names = set(sorted([*mesh_paths, *shape_indices])[shard[0] :: shard[1]])
    mesh_paths = {name: path for name, path in mesh_paths.items() if name in shard_names}
    with ThreadPoolExecutor(workers) as executor:
        digests = list(executor.map(hash_mesh, mesh_paths.values()))
    jobs = [
        create_job(
            directory=str(out / name),
            source=str(path),
            digest=mesh_digest,
            sources_digest=sources_digest,
            up=get_up_axis(path, up),
            turns=turn_indices,
        )
        for (name, path), (mesh_digest, sources_digest) in zip(mesh_paths.items(), digests, strict=True)
    ]
    create_shape_job = partial(create_job, digest=None, sources_digest=None, up="y", turns=(0,))
    jobs += [
        create_shape_job(directory=str(out / name), source=index)
        for name, index in shape_indices.items()
        if name in shard_names
    ]
    _render_pending_sets(jobs, out, workers)
    return [job.get_set_directory(turn) for job in jobs for turn in job.turns]


def _resolve_mesh_paths(
    meshes: str | Path | None, names: Iterable[str] | str | Path | None, shape_count: int, output_directory: Path
) -> dict[str, Path]:
    if meshes is None:
        if names is not None:
            raise Acc3DError("a list of names requires a directory of meshes to filter")
        if not shape_count:
            raise Acc3DError("nothing to render: pass a mesh file, a directory of meshes or --shapes N")
        return {}
    mesh_paths = find_meshes(Path(meshes), exclude=[output_directory])
    return mesh_paths if names is None else filter_meshes_by_name(mesh_paths, names)


def _render_pending_sets(jobs: list[Job], output_directory: Path, worker_count: int) -> None:
    """Render the view sets of `jobs` that are missing or stale."""
    if output_directory.exists() and not output_directory.is_dir():
        raise Acc3DError(f"{output_directory} is a file; the output must be a directory")
    pending_jobs = [pending_job for job in jobs for pending_job in plan_jobs(job)]
    pending_set_count = sum(len(job.turns) for job in pending_jobs)
    requested_sets = {job.get_set_directory(turn) for job in jobs for turn in job.turns}
    complete_sets = requested_sets - {job.get_set_directory(turn) for job in pending_jobs for turn in job.turns}
    output_directory.mkdir(parents=True, exist_ok=True)
    error_messages, rendered_count = [], 0
    with tqdm(
        total=pending_set_count, desc="render", unit="set", disable=None if pending_jobs else True
    ) as progress_bar:
        for job, error_message in zip(pending_jobs, run_jobs(pending_jobs, worker_count), strict=True):
            progress_bar.update(len(job.turns))
            if error_message:
                error_messages.append(error_message)
                progress_bar.set_postfix(skipped=len(error_messages))
                if job.unverified_turn is not None:
                    complete_sets.discard(job.get_set_directory(job.unverified_turn))
            else:
                rendered_count += len(job.turns)
    logger.info(
        "View sets in %s: %d rendered, %d already complete", output_directory, rendered_count, len(complete_sets)
    )
    if error_messages:
        raise Acc3DError("\n  ".join([f"skipped {len(error_messages)} of {len(jobs)} objects:", *error_messages]))


def _check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise Acc3DError(f"{name} must be {' or '.join(choices)}, not {value!r}")


def _check_minimums(**settings: tuple[int, int]) -> None:
    for name, (value, minimum) in settings.items():
        if value < minimum:
            raise Acc3DError(f"{name} must be at least {minimum}, not {value}")
