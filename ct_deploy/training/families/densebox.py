"""DenseBox: a disc of positives in each box, squared errors, and as many negatives as positives, half of them hard."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ct_deploy.networks.base import Maps
from ct_deploy.networks.families.densebox import UNIT, DenseBoxHead
from ct_deploy.training.examples import Objects
from ct_deploy.training.families.objective import IGNORED, Objective, Targets, centre_cell

_RADIUS = 0.3  # of the box's shorter side
_GREY_CELLS = 2
_HARD_SHARE = 0.01
_CORNERS_WEIGHT = 3.0


class DenseBoxObjective(Objective[DenseBoxHead]):
    new_head = DenseBoxHead(0)
    candidates_per_object = 3

    def usual_outputs(self, usual_side: float) -> dict[str, float | list[float]]:
        reach = usual_side / 2 / UNIT
        return {"heatmap": 0.0, "corners": [reach, reach, -reach, -reach]}

    def targets(self, objects: Objects, side: int) -> Targets:
        heatmap, objects = self.background(objects, side), objects[~objects.ignored]
        corners, nearest = np.zeros((4, *heatmap.shape[1:]), np.float32), np.full(heatmap.shape[1:], np.inf)
        middles = np.indices(nearest.shape)[::-1] + 0.5
        for label, centre, size in zip(objects.labels, *self.centres_and_sizes(objects), strict=True):
            distances = np.hypot(*(middles - centre[:, None, None]))
            disc = distances <= _RADIUS * size.min()
            disc[tuple(centre_cell(centre, heatmap)[::-1])] = True  # however small the object
            heatmap[label, disc] = 1
            owned = disc & (distances < nearest)
            box = np.concatenate([centre - size / 2, centre + size / 2])[:, None]
            corners[:, owned] = (np.tile(middles[:, owned], (2, 1)) - box) * self.head.stride / UNIT
            nearest[owned] = distances[owned]
        return {"heatmap": heatmap, "corners": corners}

    def losses(self, maps: Maps, targets: dict[str, Tensor]) -> dict[str, Tensor]:
        positive = targets["heatmap"] == 1
        errors = (maps["heatmap"].sigmoid() - positive.float()) ** 2
        near_a_disc = functional.max_pool2d(positive.float(), 2 * _GREY_CELLS + 1, 1, _GREY_CELLS) > 0
        positives = errors[positive]
        negatives = mined(errors[~near_a_disc & (targets["heatmap"] != IGNORED)], max(len(positives), 2))
        wanted, found = (one["corners"].permute(0, 2, 3, 1)[positive.any(dim=1)] for one in (targets, maps))
        # The paper scales every object to one unit. Here its errors are scaled in its place.
        sides = (wanted[:, :2] - wanted[:, 2:]).prod(dim=1, keepdim=True).sqrt().clamp(min=self.head.stride / UNIT)
        used = max(len(positives) + len(negatives), 1)
        return {
            "heatmap": (positives.sum() + negatives.sum()) / used,
            "corners": _CORNERS_WEIGHT * (((found - wanted) / sides) ** 2).sum() / used,
        }


def mined(errors: Tensor, count: int) -> Tensor:
    """Up to `count` of them: half drawn from the worst hundredth, and the rest from all others."""
    hard = errors.detach().topk(math.ceil(_HARD_SHARE * len(errors))).indices
    hard = hard[torch.randperm(len(hard), device=errors.device)[: count // 2]]
    draws = torch.rand_like(errors).index_fill(0, hard, 2)
    return errors[draws.topk(min(count, len(errors)), sorted=False).indices]
