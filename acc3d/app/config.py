"""The server's settings and limits."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

MAX_UPLOAD_BYTES = 200_000_000  # of one request, and of the files in a ZIP archive
MAX_VIEW_FILE_COUNT = 200
DEFAULT_MAX_QUEUE_LENGTH = 500


@dataclass(frozen=True, kw_only=True)
class AppConfig:
    output_directory: Path
    models: Sequence[str] = ()  # the first is the default; none means the device's default
    adapter: str | None = None  # of the first model, as is `backbone`
    backbone: str | None = None
    device: str | None = None
    precision: str | None = None
    fast_decode: bool = False
    token: str | None = None  # without one, only requests to a loopback host name are answered
    max_queue_length: int = DEFAULT_MAX_QUEUE_LENGTH
    max_upload_bytes: int = MAX_UPLOAD_BYTES
    model_tasks: str = "acc3d.app.model_tasks:ModelTasks"  # the class that each worker process runs
    image_tasks: str = "acc3d.app.image_tasks:ImageTasks"
