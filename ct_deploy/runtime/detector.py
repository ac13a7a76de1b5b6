"""One loaded model, from images to boxes."""

import os
from collections.abc import Callable, Generator, Iterable, Sequence
from pathlib import Path
from typing import Any, cast, overload

import numpy as np

from ct_deploy.runtime.artifacts import read_spec
from ct_deploy.runtime.batch import batches
from ct_deploy.runtime.cpus import usable_cpus
from ct_deploy.runtime.detections import Detections
from ct_deploy.runtime.engines import CLOSED, Engine, EngineOptions, open_engine
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.files import StrPath
from ct_deploy.runtime.framing import Size
from ct_deploy.runtime.images import ImageInput
from ct_deploy.runtime.query import DEFAULT_THRESHOLD, Query, Threshold
from ct_deploy.runtime.sources import Picture, media_paths
from ct_deploy.runtime.spec import Spec
from ct_deploy.runtime.streaming import OwnThreads, stream

MAX_THREADS = 1024


class Detector:
    """Runs a model that `ct-deploy export` or `build` wrote. Threads may share one.

    `engine="auto"` takes the engine that the file was built for. `threads` defaults to the CPUs that this
    process may use, by its affinity and its container's quota. `device` is "cpu" or "cuda:N".

    With `engine="trt"` an ONNX file is built into the cache on first use, unless `build` is False, and at most
    `contexts` threads use the GPU at once.
    """

    def __init__(
        self,
        model: StrPath,
        engine: str = "auto",
        threads: int | None = None,
        *,
        device: str | None = None,
        build: bool = True,
        contexts: int = 2,
    ) -> None:
        self.threads = usable_cpus() if threads is None else threads
        for name, count in ("threads", self.threads), ("contexts", contexts):
            if not (isinstance(count, int) and 1 <= count <= MAX_THREADS):
                raise DeployError(f"{name} is {count!r}. Give a whole number from 1 to {MAX_THREADS}.")
        built_for = read_spec(model).engine
        self.path = Path(model).resolve()
        self.engine_name = (built_for or "ort") if engine == "auto" else engine
        options = EngineOptions(self.threads, device, build and engine != "auto", contexts)
        self._engine: Engine | None = open_engine(self.engine_name, self.path, options)
        self.spec = self._engine.spec
        self._arguments = {"engine": engine, "threads": threads, "device": device, "build": build, "contexts": contexts}

    @overload
    def detect(self, images: ImageInput, threshold: Threshold = ..., *, tile: int | None = ...) -> Detections: ...  # type: ignore[overload-overlap]
    @overload
    def detect(
        self, images: Sequence[ImageInput], threshold: Threshold = ..., *, tile: int | None = ...
    ) -> list[Detections]: ...
    def detect(
        self,
        images: ImageInput | Sequence[ImageInput],
        threshold: Threshold = DEFAULT_THRESHOLD,
        *,
        tile: int | None = None,
    ) -> Detections | list[Detections]:
        """The objects that score at least `threshold`. A list of images gives a list of results.

        An image is a uint8 array in BGR order, a path, encoded bytes or a PIL image. `threshold` may be a dict by
        class name. With `tile`, a larger image is also looked at in overlapping squares of that side.
        """
        query = Query(self.engine, threshold, tile)
        return query.find(images) if isinstance(images, list | tuple) else query.find([cast(ImageInput, images)])[0]

    def stream(
        self,
        sources: StrPath | Iterable[StrPath],
        threshold: Threshold = DEFAULT_THRESHOLD,
        *,
        tile: int | None = None,
        on_error: Callable[[DeployError], object] | None = None,
    ) -> Generator[tuple[Picture, Detections], None, None]:
        """Each picture of images, folders and videos, in order, with its detections. The next ones run meanwhile.

        A file that cannot be read goes to `on_error`. Without one, its error is raised after the last picture.
        """
        engine = OwnThreads(self.engine, self.threads)
        paths = media_paths([sources] if isinstance(sources, str | os.PathLike) else sources)
        return stream(Query(engine, threshold, tile), engine, paths, on_error)

    def warm_up(self, size: Size = (640, 480)) -> None:
        """Do ahead of traffic what would make the first calls slow, for frames of this (width, height)."""
        blank = np.zeros((size[1], size[0], 3), np.uint8)
        self.engine.warm_up(next(batches([blank], self.spec.framing, self.engine.batch_limit)))

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise DeployError(CLOSED)
        return self._engine

    def close(self) -> None:
        """Free the engine's memory and threads."""
        engine, self._engine = self._engine, None
        if engine is not None:
            engine.close()

    def __enter__(self) -> "Detector":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> tuple[Path, dict[str, Any], Spec]:
        """A pickle holds the model's path, not its weights."""
        return self.path, self._arguments, self.engine.spec

    def __setstate__(self, state: tuple[Path, dict[str, Any], Spec]) -> None:
        path, arguments, spec = state
        Detector.__init__(self, path, **arguments)
        if self.spec != spec:
            raise DeployError(f"{path} is not the model that was pickled. Make a new Detector in this process.")

    def __repr__(self) -> str:
        return f"Detector({str(self.path)!r}, engine={self.engine_name!r}, threads={self.threads})"
