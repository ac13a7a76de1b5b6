"""CenterNet's network and decode, with targets that teach it far sooner.

Every cell under an object's peak learns its box, by GIoU, as in TTFNet (arXiv 1909.00700). The heatmap learns the
Gaussian times that box's IoU, by the quality focal loss (arXiv 2006.04388). CenterNet's own loss rewards one exact
cell, which a large object does not show, so there large objects score no higher than specks.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import generalized_box_iou_loss

from ct_deploy.networks.base import Maps
from ct_deploy.runtime.suppression import Suppression
from ct_deploy.training.examples import Objects
from ct_deploy.training.families.centernet import CenterNetObjective
from ct_deploy.training.families.heatmap import draw_peak
from ct_deploy.training.families.objective import IGNORED, Targets

_PEAK_SHARE = 0.54  # of the box's width and height
_WEIGHTS = {"heatmap": 4.0, "boxes": 2.0}
_LEAST_SIZE = 0.05


class CenterNetIouObjective(CenterNetObjective):
    suppression = Suppression(iou=0.5)  # a broad peak can have two tips

    def targets(self, objects: Objects, side: int) -> Targets:
        heatmap, objects = self.background(objects, side), objects[~objects.ignored]
        boxes, weights = np.zeros((*heatmap.shape[1:], 4), np.float32), np.zeros(heatmap.shape[1:], np.float32)
        owners_peak = np.zeros_like(weights)
        centres, sizes = self.centres_and_sizes(objects)
        for index in np.argsort(-sizes.prod(axis=1)):
            width, height = sizes[index]
            radii = round(_PEAK_SHARE * width / 2), round(_PEAK_SHARE * height / 2)
            window, gaussian = draw_peak(heatmap[objects.labels[index]], centres[index], radii)
            owned = gaussian >= owners_peak[window]  # a cell goes to the peak that is higher there, or the smaller
            share = gaussian / gaussian.sum() * math.log(max(width * height * self.head.stride**2, 2))
            boxes[window][owned] = objects.boxes[index] / self.head.stride
            weights[window][owned], owners_peak[window][owned] = share[owned], gaussian[owned]
        return {"heatmap": heatmap, "boxes": boxes, "weights": weights}

    def losses(self, maps: Maps, targets: dict[str, Tensor]) -> dict[str, Tensor]:
        images, rows, columns = cells = targets["weights"].nonzero(as_tuple=True)
        sizes, offsets = (maps[name][images, :, rows, columns] for name in ("size", "offset"))
        centres, reach = torch.stack([columns, rows], dim=1) + offsets, sizes.clamp(min=_LEAST_SIZE) / 2
        misses = generalized_box_iou_loss(torch.cat([centres - reach, centres + reach], dim=1), targets["boxes"][cells])
        shortfall = (_LEAST_SIZE - sizes).relu().sum(dim=1)  # the clamp would leave these with no gradient
        weights = targets["weights"][cells]

        quality = torch.zeros_like(targets["weights"]).index_put(cells, (1 - misses.detach()).clamp(min=0))
        logits, peaks = maps["heatmap"], targets["heatmap"].clamp(min=0)
        wanted = peaks * quality[:, None]
        errors = functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
        errors = errors * (logits.sigmoid() - wanted) ** 2 * (targets["heatmap"] != IGNORED)
        return {
            "heatmap": _WEIGHTS["heatmap"] * errors.sum() / peaks.sum().clamp(min=1),
            "boxes": _WEIGHTS["boxes"] * ((misses + shortfall) * weights).sum() / weights.sum().clamp(min=1e-6),
        }
