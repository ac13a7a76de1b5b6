"""CenterNet as MMDetection trains it: a round peak at each centre, and L1 on the size and the offset there."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ct_deploy.training.examples import Objects
from ct_deploy.training.families.heatmap import IGNORED, HeatmapObjective, draw_peak

_LEAST_IOU = 0.3
_WEIGHTS = {"size": 0.1, "offset": 1.0}


class CenterNetObjective(HeatmapObjective):
    def targets(self, objects: Objects, side: int) -> dict[str, NDArray[Any]]:
        heatmap, objects = self.background(objects, side), objects[~objects.ignored]
        sizes, offsets = np.zeros((2, 2, *heatmap.shape[1:]), np.float32)
        for label, centre, size in zip(objects.labels, *self.centres_and_sizes(objects), strict=True):
            radius = int(corner_radius(*size))
            draw_peak(heatmap[label], centre, (radius, radius))
            column, row = cell = np.minimum(centre.astype(int), len(heatmap[0]) - 1)
            sizes[:, row, column], offsets[:, row, column] = size, centre - cell
        return {"heatmap": heatmap, "size": sizes, "offset": offsets}

    def losses(self, maps: dict[str, Tensor], targets: dict[str, Tensor]) -> dict[str, Tensor]:
        at_centres, numbers = targets["size"][:, :1] > 0, 2 * count_peaks(targets["heatmap"])
        return {"heatmap": gaussian_focal_loss(maps["heatmap"], targets["heatmap"])} | {
            name: weight * ((maps[name] - targets[name]).abs() * at_centres).sum() / numbers
            for name, weight in _WEIGHTS.items()
        }


def corner_radius(width: float, height: float) -> float:
    """How far a box's corners may move, the same way, inwards or outwards, before its IoU falls to the least."""
    sides, area = width + height, width * height
    shifted = (sides - math.sqrt(sides**2 - 4 * area * (1 - _LEAST_IOU) / (1 + _LEAST_IOU))) / 2
    shrunk = (sides - math.sqrt(sides**2 - 4 * area * (1 - _LEAST_IOU))) / 4
    grown = (math.sqrt(sides**2 + 4 * area * (1 / _LEAST_IOU - 1)) - sides) / 4
    return min(shifted, shrunk, grown)


def count_peaks(target: Tensor) -> Tensor:
    return (target == 1).sum().clamp(min=1)


def gaussian_focal_loss(logits: Tensor, target: Tensor) -> Tensor:
    """With the exponents 2 and 4, per peak."""
    score = logits.sigmoid()
    at_peaks = (1 - score) ** 2 * functional.softplus(-logits)
    elsewhere = (1 - target) ** 4 * score**2 * functional.softplus(logits) * (target != IGNORED)
    return torch.where(target == 1, at_peaks, elsewhere).sum() / count_peaks(target)
