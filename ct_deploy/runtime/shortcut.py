"""`detect()`: detection with no object to keep."""

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import overload

from ct_deploy.runtime.detections import Detections
from ct_deploy.runtime.detector import Detector
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.files import StrPath
from ct_deploy.runtime.images import ImageInput
from ct_deploy.runtime.query import DEFAULT_THRESHOLD, Threshold

_MOST_MODELS = 8

_loaded: dict[tuple[Path, str, str | None], tuple[object, Detector]] = {}
_loading = threading.Lock()


@overload
def detect(  # type: ignore[overload-overlap]
    images: ImageInput,
    model: StrPath | None = ...,
    *,
    threshold: Threshold = ...,
    tile: int | None = ...,
    engine: str = ...,
    device: str | None = ...,
) -> Detections: ...
@overload
def detect(
    images: Sequence[ImageInput],
    model: StrPath | None = ...,
    *,
    threshold: Threshold = ...,
    tile: int | None = ...,
    engine: str = ...,
    device: str | None = ...,
) -> list[Detections]: ...
def detect(
    images: ImageInput | Sequence[ImageInput],
    model: StrPath | None = None,
    *,
    threshold: Threshold = DEFAULT_THRESHOLD,
    tile: int | None = None,
    engine: str = "auto",
    device: str | None = None,
) -> Detections | list[Detections]:
    """`Detector(model, engine).detect(images, threshold)`, with the model loaded once and again if its file changes.

    `model` defaults to the environment variable CT_DEPLOY_MODEL.
    """
    model = os.environ.get("CT_DEPLOY_MODEL") if model is None else model
    if not isinstance(model, str | os.PathLike) or not model:
        raise DeployError("No model was named. Call detect(image, model='models/NAME.onnx'), or set CT_DEPLOY_MODEL.")
    return _detector(Path(model).absolute(), engine, device).detect(images, threshold, tile=tile)


def _detector(path: Path, engine: str, device: str | None) -> Detector:
    stamp = None
    with suppress(OSError, ValueError):
        status = path.stat()
        stamp = (status.st_ino, status.st_size, status.st_mtime_ns)

    def current() -> Detector | None:
        known_stamp, detector = _loaded.get((path, engine, device), (None, None))
        return detector if stamp in (known_stamp, None) else None  # a deleted file goes on serving

    if detector := current():
        return detector
    with _loading:
        if detector := current():
            return detector
        detector = Detector(path, engine, device=device)
        _loaded[path, engine, device] = stamp, detector
        if len(_loaded) > _MOST_MODELS:
            del _loaded[next(iter(_loaded))]  # not closed: another thread may be using it
        return detector


def _renew_lock() -> None:
    global _loading  # the thread that held it at the fork does not exist in the child
    _loading = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
