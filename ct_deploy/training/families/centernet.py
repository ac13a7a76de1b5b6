"""CenterNet as MMDetection trains it: a round peak at each centre, and L1 on the size and the offset there."""

import math
from dataclasses import replace
from typing import ClassVar

import numpy as np
from torch import Tensor

from ct_deploy.networks.base import Maps
from ct_deploy.networks.families.centernet import CenterNetHead
from ct_deploy.runtime.suppression import Suppression
from ct_deploy.training.examples import Objects
from ct_deploy.training.families.heatmap import count_peaks, draw_peak, gaussian_focal_loss
from ct_deploy.training.families.objective import Objective, Targets, centre_cell, logit

_LEAST_IOU = 0.3
_WEIGHTS = {"size": 0.1, "offset": 1.0}


class CenterNetObjective(Objective[CenterNetHead]):
    new_head = CenterNetHead(0)
    backbone = None
    suppression: ClassVar[Suppression | None] = None
    faster_outputs = ("size",)

    def for_fine_tuning(self, classes: int) -> CenterNetHead:
        return replace(self.head, classes=classes, has_offset=True, size_per_class=False, one_class_per_cell=False)

    def usual_outputs(self, usual_side: float) -> dict[str, float | list[float]]:
        return {"heatmap": logit(0.02), "size": usual_side / self.head.stride, "offset": 0.5}

    def targets(self, objects: Objects, side: int) -> Targets:
        heatmap, objects = self.background(objects, side), objects[~objects.ignored]
        sizes, offsets = np.zeros((2, 2, *heatmap.shape[1:]), np.float32)
        for label, centre, size in zip(objects.labels, *self.centres_and_sizes(objects), strict=True):
            radius = int(corner_radius(*size))
            draw_peak(heatmap[label], centre, (radius, radius))
            column, row = cell = centre_cell(centre, heatmap)
            sizes[:, row, column], offsets[:, row, column] = size, centre - cell
        return {"heatmap": heatmap, "size": sizes, "offset": offsets}

    def losses(self, maps: Maps, targets: dict[str, Tensor]) -> dict[str, Tensor]:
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
