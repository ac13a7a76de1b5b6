"""What a caller asks for in each image, checked once, and how it is found with any engine."""

import numbers
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from ct_deploy.runtime.batch import batches
from ct_deploy.runtime.detections import Detections, from_outputs, labels_of
from ct_deploy.runtime.engines import Runner
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.framing import Pixels, size_of
from ct_deploy.runtime.images import ImageInput, load_image
from ct_deploy.runtime.tiling import SMALLEST_TILE, merge, tiles

DEFAULT_THRESHOLD = 0.3

Threshold: TypeAlias = float | Mapping[str, float]
"""The lowest score: one for all, or by class name. Classes that are not named have the default."""


class Query:
    def __init__(self, runner: Runner, threshold: Threshold, tile: int | None) -> None:
        self._runner, self._tile, self._by_label = runner, tile, None
        if tile is not None and not (isinstance(tile, numbers.Integral) and tile >= SMALLEST_TILE):
            raise DeployError(f"The tile is {tile!r}. Give a side in pixels, from {SMALLEST_TILE}.")
        for score in threshold.values() if isinstance(threshold, Mapping) else [threshold]:
            if not (isinstance(score, numbers.Real) and 0 <= float(score) <= 1):
                raise DeployError(f"The threshold is {score!r}. Give a score from 0 to 1.")
        if isinstance(threshold, Mapping):
            names = runner.spec.class_names
            self._by_label = np.full(len(names), DEFAULT_THRESHOLD, np.float32)
            self._by_label[labels_of(list(threshold), names)] = list(threshold.values())
            threshold = float(self._by_label.min())
        self._lowest = threshold

    def find(self, images: Iterable[ImageInput]) -> list[Detections]:
        if self._tile is None:
            return self._in_wholes(images)
        return [self._in_tiles(load_image(image), self._tile) for image in images]

    def _in_wholes(self, images: Iterable[ImageInput]) -> list[Detections]:
        runner, results = self._runner, list[Detections]()
        for batch in batches(images, runner.spec.framing, runner.batch_limit):
            results += from_outputs(runner.run(batch), batch.placements, runner.spec, self._lowest)
        if self._by_label is None:
            return results
        return [found[found.scores >= self._by_label[found.labels]] for found in results]

    def _in_tiles(self, pixels: Pixels, side: int) -> Detections:
        views = tiles(size_of(pixels), side)
        results = self._in_wholes(pixels[top:bottom, left:right] for left, top, right, bottom in views)
        corners = views[:, [0, 1, 0, 1]].astype(np.float32)
        return merge([replace(one, boxes=one.boxes + at) for one, at in zip(results, corners, strict=True)], views)
