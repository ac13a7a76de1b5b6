"""One loaded model, from images to boxes."""

import numbers
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import overload

import numpy as np

from ct_deploy.runtime.cpus import usable_cpus
from ct_deploy.runtime.detections import Detections, from_candidates
from ct_deploy.runtime.engines import Engine, EngineOptions, open_engine
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.files import StrPath
from ct_deploy.runtime.framing import Pixels, Placement, size_of
from ct_deploy.runtime.images import ImageInput, load_image
from ct_deploy.runtime.spec import read_spec

DEFAULT_THRESHOLD = 0.3
MAX_THREADS = 1024


class Detector:
    """Runs a model that `ct-deploy export` or `build` wrote. Threads may share one.

    `engine="auto"` takes the engine that the file was built for. `threads` defaults to the CPUs that this
    process may use, by its affinity and its container's quota.
    """

    def __init__(self, model: StrPath, engine: str = "auto", threads: int | None = None) -> None:
        if threads is not None and not (isinstance(threads, int) and 1 <= threads <= MAX_THREADS):
            raise DeployError(f"threads is {threads!r}. Give a whole number from 1 to {MAX_THREADS}.")
        built_for = read_spec(model).engine
        self.path = Path(model).resolve()
        self.engine_name = (built_for or "ort") if engine == "auto" else engine
        self.threads = threads or usable_cpus()
        self._engine: Engine | None = open_engine(self.engine_name, self.path, EngineOptions(self.threads))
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
        if isinstance(images, list | tuple):
            return [found for batch in self._batches(images) for found in self._run(batch, threshold)]
        return self._run(next(self._batches([images])), threshold)[0]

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

    def _batches(self, images: Iterable[ImageInput]) -> Iterator[list[tuple[Pixels, Placement]]]:
        """Runs of images with one canvas. Padding to a common size would make boxes depend on the batch."""
        batch: list[tuple[Pixels, Placement]] = []
        for image in images:
            pixels = load_image(image)
            placement = self.spec.framing.place(size_of(pixels))
            if batch and placement.canvas != batch[0][1].canvas:
                yield batch
                batch = []
            batch.append((pixels, placement))
            if len(batch) == self.engine.batch_limit(placement.canvas):
                yield batch
                batch = []
        if batch:
            yield batch

    def _run(self, batch: list[tuple[Pixels, Placement]], threshold: float) -> list[Detections]:
        width, height = batch[0][1].canvas
        canvases = np.empty((len(batch), height, width, 3), np.uint8)
        for canvas, (pixels, placement) in zip(canvases, batch, strict=True):
            placement.draw(pixels, canvas)
        return [
            from_candidates(Detections(boxes, scores, labels, self.spec.class_names), placement, threshold)
            for boxes, scores, labels, (_, placement) in zip(*self.engine.run(canvases), batch, strict=True)
        ]
