"""One loaded model, from images to boxes."""

import numbers
from collections.abc import Sequence
from pathlib import Path
from typing import cast, overload

import numpy as np

from ct_deploy.runtime.artifacts import read_spec
from ct_deploy.runtime.batch import batches
from ct_deploy.runtime.cpus import usable_cpus
from ct_deploy.runtime.detections import Detections, from_candidates
from ct_deploy.runtime.engines import Engine, EngineOptions, open_engine
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.files import StrPath
from ct_deploy.runtime.framing import Size
from ct_deploy.runtime.images import ImageInput

DEFAULT_THRESHOLD = 0.3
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

    @overload
    def detect(self, images: ImageInput, threshold: float = ...) -> Detections: ...  # type: ignore[overload-overlap]
    @overload
    def detect(self, images: Sequence[ImageInput], threshold: float = ...) -> list[Detections]: ...
    def detect(
        self, images: ImageInput | Sequence[ImageInput], threshold: float = DEFAULT_THRESHOLD
    ) -> Detections | list[Detections]:
        """The objects that score at least `threshold`. A list of images gives a list of results.

        An image is a uint8 array in BGR order, a path, encoded bytes or a PIL image.
        """
        if not (isinstance(threshold, numbers.Real) and 0 <= float(threshold) <= 1):
            raise DeployError(f"The threshold is {threshold!r}. Give a score from 0 to 1.")
        several = isinstance(images, list | tuple)
        engine, names = self.engine, self.spec.class_names
        found = [
            from_candidates(Detections(boxes, scores, labels, names), placement, threshold, self.spec.suppression)
            for batch in batches(
                cast(Sequence[ImageInput], images if several else [images]), self.spec.framing, engine.batch_limit
            )
            for boxes, scores, labels, placement in zip(*engine.run(batch), batch.placements, strict=True)
        ]
        return found if several else found[0]

    def warm_up(self, size: Size = (640, 480)) -> None:
        """Do ahead of traffic what would make the first calls slow, for frames of this (width, height)."""
        blank = np.zeros((size[1], size[0], 3), np.uint8)
        self.engine.warm_up(next(batches([blank], self.spec.framing, self.engine.batch_limit)))

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise DeployError("This detector is closed. Make a new Detector.")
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

    def __repr__(self) -> str:
        return f"Detector({str(self.path)!r}, engine={self.engine_name!r}, threads={self.threads})"
