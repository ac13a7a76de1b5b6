"""YOLOv1: the cell that holds an object's centre owns it, and the better of its two boxes learns it. Summed squares."""

import math

import numpy as np
import torch
from torch import Tensor

from ct_deploy.networks.base import Maps
from ct_deploy.networks.families.yolov1 import BOXES, UNIT, YoloHead
from ct_deploy.training.examples import Objects
from ct_deploy.training.families.objective import IGNORED, Objective, Targets, centre_cell

_BOX_WEIGHT, _NO_OBJECT_WEIGHT = 5.0, 0.5


class YoloObjective(Objective[YoloHead]):
    new_head = YoloHead(0, width=256, stride=32)
    candidates_per_object = 2

    def usual_outputs(self, usual_side: float) -> dict[str, float | list[float]]:
        root = math.sqrt(usual_side / UNIT)
        return {"heatmap": 1 / self.head.classes, "boxes": [0.5, 0.5, root, root] * BOXES, "confidence": 0.05}

    def targets(self, objects: Objects, side: int) -> Targets:
        """`owner` has the class of each cell's object, counted from 1."""
        owner = self.background(objects, side).min(axis=0)
        objects, boxes = objects[~objects.ignored], np.zeros((*owner.shape, 4), np.float32)
        for label, centre, size in zip(objects.labels, *self.centres_and_sizes(objects), strict=True):
            column, row = cell = centre_cell(centre, owner)
            owner[row, column] = label + 1
            boxes[row, column] = *(centre - cell), *np.sqrt(size * self.head.stride / UNIT)
        return {"owner": owner, "boxes": boxes}

    def losses(self, maps: Maps, targets: dict[str, Tensor]) -> dict[str, Tensor]:
        owned, images = targets["owner"] > 0, len(targets["owner"])
        scores, boxes, confidence = (maps[name].permute(0, 2, 3, 1)[owned] for name in self.head.outputs())
        boxes, wanted = boxes.view(-1, BOXES, 4), targets["boxes"][owned][:, None]
        errors, iou = ((boxes - wanted) ** 2).sum(dim=2), self._iou(boxes.detach(), wanted)
        best = torch.where(iou.amax(dim=1) > 0, iou.argmax(dim=1), errors.argmin(dim=1))
        responsible = torch.arange(BOXES, device=best.device) == best[:, None]
        counted = (maps["confidence"] ** 2 * (targets["owner"] != IGNORED)[:, None]).sum()
        is_its_class = torch.arange(self.head.classes, device=best.device) == targets["owner"][owned][:, None] - 1
        losses = {
            "boxes": _BOX_WEIGHT * errors[responsible].sum(),
            "objects": ((confidence - iou)[responsible] ** 2).sum(),
            "background": _NO_OBJECT_WEIGHT * (counted - (confidence[responsible] ** 2).sum()),
            "classes": ((scores - is_its_class.float()) ** 2).sum(),
        }
        return {name: loss / images for name, loss in losses.items()}

    def _iou(self, one: Tensor, other: Tensor) -> Tensor:
        """Of boxes in one cell, as the maps have them."""
        first, second = (boxes[..., 2:] ** 2 * (UNIT / self.head.stride) for boxes in (one, other))
        sides = ((first + second) / 2 - (one - other)[..., :2].abs()).clamp(min=0)
        shared = torch.minimum(sides, torch.minimum(first, second)).prod(dim=2)
        return shared / (first.prod(dim=2) + second.prod(dim=2) - shared)
