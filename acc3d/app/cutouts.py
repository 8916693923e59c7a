"""Cutouts that a user is still correcting. They are temporary: a job copies the one that it uses."""

import secrets
import shutil
import threading
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from acc3d.app.errors import RequestError
from acc3d.app.store import IMAGE_DIRECTORY, MASK_DIRECTORY
from acc3d.app.uploads import Upload, save_upload, split_file_name
from acc3d.app.worker import Worker

MAX_CUTOUT_COUNT = 50  # beyond it, the least recently used is discarded


class CutoutState(BaseModel):
    id: str
    name: str
    method: str = Field(description="alpha, plain, sam or mask")
    warnings: list[str]
    click_count: int
    revision: str = Field(description="changes whenever the preview does")


class Click(BaseModel):
    x: float = Field(ge=0, le=1, description="a fraction of the image's width, from the left")
    y: float = Field(ge=0, le=1, description="a fraction of the image's height, from the top")
    action: Literal["add", "remove", "select"]


@dataclass
class EditableCutout:
    directory: Path
    name: str
    image_path: Path
    history: list[CutoutState] = field(default_factory=list)
    lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def state(self) -> CutoutState:
        return self.history[-1]

    @property
    def alpha_path(self) -> Path:
        return self.directory / f"{self.state.revision}.png"

    @property
    def preview_path(self) -> Path:
        return self.alpha_path.with_suffix(".jpg")

    @property
    def mask_path(self) -> Path | None:
        """The mask for a job, or None if the job finds the same cutout by itself, without SAM."""
        return self.alpha_path if self.state.method in ("sam", "mask") else None


class CutoutEditor:
    def __init__(self, worker: Worker, temporary_directory: Path, device: str | None) -> None:
        self._worker, self._temporary_directory, self._device = worker, temporary_directory, device
        self._cutouts: dict[str, EditableCutout] = {}  # from the least recently used
        self._lock = threading.Lock()

    def get_cutout(self, cutout_id: str) -> EditableCutout:
        with self._lock:
            if cutout_id not in self._cutouts:
                message = "the server no longer has this cutout: choose the image again"
                raise RequestError(message, "image", HTTPStatus.NOT_FOUND)
            cutout = self._cutouts[cutout_id] = self._cutouts.pop(cutout_id)
            return cutout

    def create_cutout(self, image: Upload, mask: Upload | None) -> CutoutState:
        (directory := self._temporary_directory / secrets.token_hex(8)).mkdir(parents=True)
        try:
            image_path = save_upload(image, directory / IMAGE_DIRECTORY)
            cutout = EditableCutout(directory, split_file_name(image.name)[0], image_path)
            self._add_revision(cutout, "create_cutout", mask=mask and save_upload(mask, directory / MASK_DIRECTORY))
        except BaseException:
            shutil.rmtree(directory, ignore_errors=True)
            raise
        with self._lock:
            self._cutouts[directory.name] = cutout
            if len(self._cutouts) > MAX_CUTOUT_COUNT:
                shutil.rmtree(self._cutouts.pop(next(iter(self._cutouts))).directory, ignore_errors=True)
        return cutout.state

    def apply_click(self, cutout_id: str, click: Click) -> CutoutState:
        cutout = self.get_cutout(cutout_id)
        with cutout.lock:
            self._add_revision(cutout, "edit_cutout", alpha_path=cutout.alpha_path, **dict(click))
            return cutout.state

    def undo_click(self, cutout_id: str) -> CutoutState:
        cutout = self.get_cutout(cutout_id)
        with cutout.lock:
            cutout.history = cutout.history[:-1] or cutout.history
            return cutout.state

    def _add_revision(self, cutout: EditableCutout, method: str, **arguments: Any) -> None:
        revision = secrets.token_hex(4)
        output_path = cutout.directory / f"{revision}.png"
        fields = self._worker.call_method(
            method, image=cutout.image_path, device=self._device, output_path=output_path, **arguments
        )
        fields |= {"id": cutout.directory.name, "name": cutout.name, "revision": revision}
        cutout.history.append(CutoutState(click_count=len(cutout.history), **fields))
