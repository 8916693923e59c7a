"""Discovery of a dataset's ground truth meshes. acc3d's own runs, benchmarks and results are excluded."""

from pathlib import Path

from acc3d.errors import Acc3DError
from acc3d.evaluate.options import DatasetOptions
from acc3d.evaluate.protocol import Scan
from acc3d.exclusion import find_generated_directories, is_inferred_mesh
from acc3d.render.sources import filter_meshes_by_name, find_meshes

DTC_FILE = "3d-asset.glb"


def find_scans(dataset: DatasetOptions, excluded_paths: list[Path]) -> list[Scan]:
    mesh_paths = find_meshes(dataset.root, [*excluded_paths, *find_generated_directories(dataset.root)])
    if dataset.layout == "dtc":
        mesh_paths = {name: path for name, path in mesh_paths.items() if path.name == DTC_FILE}
        if not mesh_paths:
            raise Acc3DError(
                f"{dataset.root} contains no <name>/{DTC_FILE}: for other layouts, use `acc3d eval folder`"
            )
    if dataset.names is not None:
        mesh_paths = filter_meshes_by_name(mesh_paths, dataset.names)
    else:
        mesh_paths = {name: path for name, path in mesh_paths.items() if not is_inferred_mesh(path)} or mesh_paths
    up_axis = dataset.up or ("z" if dataset.layout == "gso" else "y")
    return [Scan(name, path, up_axis) for name, path in mesh_paths.items()]
