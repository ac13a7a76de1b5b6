"""Heatmaps of centres. Lengths are in cells."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from ct_deploy.networks.centernet import CenterNetHead
from ct_deploy.runtime.spec import Suppression
from ct_deploy.training.examples import Objects

IGNORED = -1.0
"""In a heatmap's target: a cell that is neither object nor background."""


@dataclass(frozen=True)
class HeatmapObjective:
    """The part that families with one peak for each object share."""

    head: CenterNetHead
    suppression: ClassVar[Suppression | None] = None

    def clashes(self, objects: Objects) -> int:
        cells = np.floor(self.centres_and_sizes(objects[~objects.ignored])[0])
        return len(cells) - len(np.unique(cells, axis=0))

    def centres_and_sizes(self, objects: Objects) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        boxes = objects.boxes.astype(np.float64) / self.head.stride
        return (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]

    def background(self, objects: Objects, side: int) -> NDArray[np.float32]:
        """A heatmap (classes, rows, columns) with no peak yet."""
        cells, stride = side // self.head.stride, self.head.stride
        heatmap = np.zeros((self.head.classes, cells, cells), np.float32)
        for box, label in zip(objects.boxes[objects.ignored], objects.labels[objects.ignored], strict=True):
            left, top, right, bottom = (box / stride).round().astype(int)
            heatmap[label, top:bottom, left:right] = IGNORED
        return heatmap


def draw_peak(
    plane: NDArray[np.float32], centre: NDArray[np.float64], radii: tuple[int, int]
) -> tuple[tuple[slice, slice], NDArray[np.float32]]:
    """Raise the plane to a Gaussian whose sigma is a sixth of its diameter. Return its window, and its values."""
    spans, factors = [], []
    for place, radius, length in zip(centre[::-1], radii[::-1], plane.shape, strict=True):
        cell = min(int(place), length - 1)
        spans.append(slice(max(cell - radius, 0), min(cell + radius + 1, length)))
        factors.append(np.exp(-0.5 * ((np.r_[spans[-1]] - cell) * 6 / (2 * radius + 1)) ** 2))
    window, gaussian = (spans[0], spans[1]), np.outer(*factors).astype(np.float32)
    plane[window] = np.maximum(plane[window], gaussian)
    return window, gaussian
