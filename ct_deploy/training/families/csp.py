"""CSP: one positive cell under a Gaussian that fills the box, and the log of the size on the 5x5 cells round it."""

import math

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ct_deploy.networks.base import Maps
from ct_deploy.networks.families.csp import CspHead
from ct_deploy.training.examples import Objects
from ct_deploy.training.families.heatmap import count_peaks, gaussian_focal_loss
from ct_deploy.training.families.objective import Objective, Targets, centre_cell, logit

_SCALE_RADIUS = 2
_WEIGHTS = {"heatmap": 0.01, "scale": 1.0, "offset": 0.1}


class CspObjective(Objective[CspHead]):
    new_head = CspHead(0)
    candidates_per_object = 5

    def usual_outputs(self, usual_side: float) -> dict[str, float | list[float]]:
        return {"heatmap": logit(0.01), "scale": math.log(usual_side / self.head.stride), "offset": 0.0}

    def targets(self, objects: Objects, side: int) -> Targets:
        heatmap, objects = self.background(objects, side), objects[~objects.ignored]
        scales, offsets = np.zeros((2, 2, *heatmap.shape[1:]), np.float32)
        has_scale = np.zeros((1, *heatmap.shape[1:]), np.float32)
        centres, sizes = self.centres_and_sizes(objects)
        for label, centre, size in zip(objects.labels, centres, sizes, strict=True):
            left, top = starts = np.ceil(centre - size / 2).astype(int)
            right, bottom = ends = np.maximum(np.floor(centre + size / 2).astype(int), starts)
            across, down = map(_bell, ends - starts)
            inside = heatmap[label, top:bottom, left:right]
            np.maximum(inside, np.minimum(np.outer(down, across), 0.999), out=inside)  # 1 marks a centre
            column, row = cell = centre_cell(centre, heatmap)
            heatmap[label, row, column], offsets[:, row, column] = 1, centre - cell - 0.5
            rows, columns = (slice(max(at - _SCALE_RADIUS, 0), at + _SCALE_RADIUS + 1) for at in (row, column))
            scales[:, rows, columns], has_scale[:, rows, columns] = np.log(size)[:, None, None], 1
        return {"heatmap": heatmap, "scale": scales, "offset": offsets, "has_scale": has_scale}

    def losses(self, maps: Maps, targets: dict[str, Tensor]) -> dict[str, Tensor]:
        def errors(name: str) -> Tensor:
            return functional.smooth_l1_loss(maps[name], targets[name], reduction="none")

        at_centres = (targets["heatmap"] == 1).any(dim=1, keepdim=True)
        losses = {
            "heatmap": gaussian_focal_loss(maps["heatmap"], targets["heatmap"]),
            "scale": (errors("scale") * targets["has_scale"]).sum() / targets["has_scale"].sum().clamp(min=1),
            "offset": (errors("offset") * at_centres).sum() / count_peaks(targets["heatmap"]),
        }
        return {name: _WEIGHTS[name] * loss for name, loss in losses.items()}


def _bell(cells: int) -> NDArray[np.float64]:
    return np.exp(-0.5 * ((np.arange(cells) - cells // 2) / (0.15 * (cells - 1) + 0.5)) ** 2)
