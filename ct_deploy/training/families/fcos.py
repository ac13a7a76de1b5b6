"""FCOS: each level takes one range of sizes, and its points near a box's centre learn the distances to the edges."""

import math
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from torchvision.ops import generalized_box_iou_loss, sigmoid_focal_loss

from ct_deploy.networks.base import Maps
from ct_deploy.networks.families.fcos import FcosHead
from ct_deploy.networks.necks import PyramidNeck
from ct_deploy.runtime.suppression import Suppression
from ct_deploy.training.examples import Objects
from ct_deploy.training.families.objective import IGNORED, Objective, Targets, logit

_RADIUS = 1.5  # strides from the centre
_MOST_REACH = 8  # strides to the farthest edge; a longer one is the next level's


class FcosObjective(Objective[FcosHead]):
    new_head = FcosHead(0)
    suppression = Suppression(iou=0.6)
    candidates_per_object = 10
    clash = "have no point of their own on any level"

    @classmethod
    def neck(cls, widths: list[int]) -> nn.Module:
        return PyramidNeck(widths, cls.new_head.width)

    def for_fine_tuning(self, classes: int) -> FcosHead:
        centerness = self.head.centerness or "box_tower"
        return replace(
            self.head,
            classes=classes,
            centerness=centerness,
            joint_score=True,
            min_class_score=0.0,
            spread_points=False,
        )

    def usual_outputs(self, usual_side: float) -> dict[str, float | list[float]]:
        reach = min(usual_side / 2 / self.head.stride, _MOST_REACH / 2)
        return {"heatmap": logit(0.01), "distances": math.log(reach), "centerness": 0.0}

    def targets(self, objects: Objects, side: int) -> Targets:
        """For the points of all levels in one row."""
        planes = [self.background(objects, side, stride).reshape(self.head.classes, -1) for stride in self.head.strides]
        heatmap, objects = np.hstack(planes), objects[~objects.ignored]
        points, owners, reach = self._assign(objects.boxes, side)
        heatmap[objects.labels[owners], points] = 1
        distances = np.zeros((heatmap.shape[1], 4), np.float32)
        distances[points] = reach
        return {"heatmap": heatmap, "distances": distances}

    def losses(self, maps: Maps, targets: dict[str, Tensor]) -> dict[str, Tensor]:
        def in_a_row(levels: list[Tensor]) -> Tensor:
            return torch.cat([dense.flatten(2) for dense in levels], dim=2)

        levels, positive = range(len(self.head.strides)), targets["distances"][..., 0] > 0
        logits, centerness = (in_a_row([maps[f"{name}_{n}"] for n in levels]) for name in ("heatmap", "centerness"))
        found = in_a_row([self.head.distances(maps, level) for level in levels]).mT[positive]
        wanted, count = targets["distances"][positive], positive.sum().clamp(min=1)
        starts, ends = wanted[:, :2], wanted[:, 2:]
        centred = (torch.minimum(starts, ends) / torch.maximum(starts, ends)).prod(dim=1).sqrt()
        outward = wanted.new_tensor([-1, -1, 1, 1])
        focal = sigmoid_focal_loss(logits, targets["heatmap"].clamp(min=0)) * (targets["heatmap"] != IGNORED)
        misses = generalized_box_iou_loss(found * outward, wanted * outward)
        errors = functional.binary_cross_entropy_with_logits(centerness[:, 0][positive], centred, reduction="sum")
        return {
            "heatmap": focal.sum() / count,
            "boxes": (misses * centred).sum() / centred.sum().clamp(min=1e-6),
            "centerness": errors / count,
        }

    def clashes(self, objects: Objects) -> int:
        owners = self._assign(objects.boxes, int(objects.boxes.max(initial=0)) + 1)[1]
        return len(objects.boxes) - len(np.unique(owners))

    def _assign(
        self, boxes: NDArray[np.float32], side: int
    ) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float64]]:
        """The positive points, the box that each learns, which is the smallest that claims it, and its distances."""
        strides = np.array(self.head.strides)[:, None, None]  # levels, then boxes, then the 4x4 cells round a centre
        sides, centres = -(-side // strides), (boxes[:, None, :2] + boxes[:, None, 2:]) / 2
        cells = np.floor(centres / strides[..., None] - self.head.point) + np.indices((4, 4)).reshape(2, -1).T - 1
        places = (cells + self.head.point) * strides[..., None]
        reach = np.concatenate([places - boxes[:, None, :2], boxes[:, None, 2:] - places], axis=3)
        farthest = reach.max(axis=3) / strides
        claims = (reach.min(axis=3) > 0) & (np.abs(places - centres).max(axis=3) < _RADIUS * strides)
        claims[:-1] &= farthest[:-1] <= _MOST_REACH
        claims[1:] &= farthest[1:] >= _MOST_REACH / 2
        earlier = (np.cumsum(sides**2) - sides.ravel() ** 2)[:, None, None]
        points = (earlier + cells[..., 1] * sides + cells[..., 0])[claims].astype(np.int64)
        owners = claims.nonzero()[1]
        by_area = np.argsort((boxes[:, 2:] - boxes[:, :2]).prod(axis=1)[owners], kind="stable")
        winners = by_area[np.unique(points[by_area], return_index=True)[1]]
        return points[winners], owners[winners], reach[claims][winners]
