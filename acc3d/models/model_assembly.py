"""One model directory, in the Hub's cache of assets, for a model whose UNet is published in another repository."""

import hashlib
import json
import shutil
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from acc3d.bundle import INDEX_FILE
from acc3d.files import list_files, write_atomically
from acc3d.models.checkpoint_loading import read_json

UNET_WEIGHT_PATTERNS = ("unet/*.safetensors*", "unet/*.bin*")  # with the index files of shards


def assemble_model(base_directory: Path, unet_weights_path: Path, backbone_name: str) -> Path:
    """Return a directory of links to the files of `base_directory`, with `unet_weights_path` as the UNet's weights.

    Its `model_index.json` names the backbone. Each file is created atomically, so concurrent processes may call this.
    """
    base_directory, unet_weights_path = base_directory.resolve(), unet_weights_path.absolute()
    sources = {path.relative_to(base_directory): path for path in list_files(base_directory)}
    sources = {name: path for name, path in sources.items() if not any(map(name.match, UNET_WEIGHT_PATTERNS))}
    sources[Path("unet", unet_weights_path.name)] = unet_weights_path
    signatures = [(str(name), str(path.resolve()), path.stat().st_mtime_ns) for name, path in sorted(sources.items())]
    digest = hashlib.sha256(repr(signatures).encode()).hexdigest()[:16]
    model_directory = Path(constants.HF_ASSETS_CACHE).expanduser() / "acc3d" / digest / backbone_name
    for name, source_path in sources.items():
        if (model_directory / name).exists():
            continue
        if name == Path(INDEX_FILE):
            with write_atomically(model_directory / name) as staging_path:
                staging_path.write_text(json.dumps(read_json(source_path) | {"backbone_name": backbone_name}))
        else:
            _link_or_copy(source_path.resolve(), model_directory / name)
    return model_directory


def _link_or_copy(source_path: Path, target_path: Path) -> None:
    target_path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with suppress(FileExistsError):  # another process created it
            target_path.symlink_to(source_path)
    except OSError:  # Windows allows symbolic links only in developer mode
        with write_atomically(target_path) as staging_path:
            shutil.copyfile(source_path, staging_path)
