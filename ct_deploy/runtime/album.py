"""A folder of drawn pictures and videos, laid out as their sources are."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import cv2

from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.files import staged
from ct_deploy.runtime.framing import Pixels, size_of
from ct_deploy.runtime.sources import Picture
from ct_deploy.runtime.video import video_writer


class Album(ExitStack):
    """Files are named SOURCE.KIND.SUFFIX, so none replaces an original. Leaving it ends the last video."""

    def __init__(self, folder: Path, sources: Sequence[Path], kind: str) -> None:
        super().__init__()
        self._folder, self._kind = folder, kind
        self._add_frame: Callable[[Pixels], None] | None = None
        places = {parent.resolve() for parent in {source.absolute().parent for source in sources}}
        self._root = Path(os.path.commonpath(list(places)))
        if any(folder.resolve() in (place, *place.parents) for place in places):
            raise DeployError(
                f"{folder} holds some of the sources, so drawings would mix with them. Choose another folder."
            )

    def add(self, picture: Picture, pixels: Pixels) -> None:
        """As a JPEG, or as the next frame of an MP4."""
        if picture.frame_rate is None:
            self.add_still(picture, pixels, "jpg")
            return
        if self._add_frame is None or picture.frame == 0:
            self.close()
            path = Path(f"{self._place(picture)}.{self._kind}.mp4")
            self._add_frame = self.enter_context(video_writer(path, size_of(pixels), picture.frame_rate))
        self._add_frame(pixels)

    def add_still(self, picture: Picture, pixels: Pixels, suffix: str) -> None:
        """A video's frames go into a folder of its name."""
        stem = self._place(picture) if picture.frame is None else self._place(picture) / f"{picture.frame:06}"
        encoded, data = cv2.imencode(f".{suffix}", pixels)
        if not encoded:
            raise DeployError(f"{picture} is too large to be saved as {suffix}. Use --json in its place.")
        with staged(Path(f"{stem}.{self._kind}.{suffix}")) as draft:
            draft.write_bytes(data.tobytes())

    def _place(self, picture: Picture) -> Path:
        return self._folder / picture.path.absolute().parent.resolve().relative_to(self._root) / picture.path.name
