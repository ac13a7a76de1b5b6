"""What a family brings to training. Lengths are in cells, unless said."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from ct_deploy.networks.assembly import Head
from ct_deploy.networks.base import Maps
from ct_deploy.networks.necks import TopDownNeck
from ct_deploy.runtime.suppression import Suppression
from ct_deploy.training.examples import Objects

Targets: TypeAlias = dict[str, NDArray[Any]]
AnyHead = TypeVar("AnyHead", bound=Head)

RESNET_WEIGHTS = "resnet18.tv_in1k"  # torchvision's, which MMDetection starts from
IGNORED = -1.0
"""In a heatmap's target: a cell that is neither object nor background."""


@dataclass(frozen=True)
class Objective(Generic[AnyHead]):
    head: AnyHead

    new_head: ClassVar[Head]
    """The head of a new network, but for its classes."""
    backbone: ClassVar[str | None] = RESNET_WEIGHTS
    """The default, of timm's. None is MMDetection's CenterNet."""
    suppression: ClassVar[Suppression | None] = Suppression(iou=0.5)
    candidates_per_object: ClassVar[int] = 1
    faster_outputs: ClassVar[tuple[str, ...]] = ()
    """Those whose values are far from 1, so that their last layer must learn faster."""
    clash: ClassVar[str] = "share their centre cell with another"

    @classmethod
    def neck(cls, widths: list[int]) -> nn.Module:
        """From a backbone's levels to `new_head`'s width."""
        return TopDownNeck(widths, cls.new_head.width)

    def for_fine_tuning(self, classes: int) -> AnyHead:
        """The head, without those of its framework's options that training does not follow."""
        return replace(self.head, classes=classes)

    def usual_outputs(self, usual_side: float) -> dict[str, float | list[float]]:
        """Where each output starts, for objects of this side in pixels. That spares the first hundreds of steps."""
        raise NotImplementedError

    def targets(self, objects: Objects, side: int) -> Targets:
        """For one square crop. Their shapes depend on `side` alone."""
        raise NotImplementedError

    def losses(self, maps: Maps, targets: dict[str, Tensor]) -> dict[str, Tensor]:
        """The terms that are summed, for a batch."""
        raise NotImplementedError

    def clashes(self, objects: Objects) -> int:
        """How many of the objects lose their place on the maps to another."""
        cells = np.floor(self.centres_and_sizes(objects)[0])
        return len(cells) - len(np.unique(cells, axis=0))

    def centres_and_sizes(self, objects: Objects) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        boxes = objects.boxes.astype(np.float64) / self.head.stride
        return (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]

    def background(self, objects: Objects, side: int, stride: int | None = None) -> NDArray[np.float32]:
        """A heatmap (classes, rows, columns) with no object yet."""
        stride = stride or self.head.stride
        heatmap = np.zeros((self.head.classes, *[math.ceil(side / stride)] * 2), np.float32)
        for box, label in zip(objects.boxes[objects.ignored], objects.labels[objects.ignored], strict=True):
            left, top, right, bottom = (box / stride).round().astype(int)
            heatmap[label, top:bottom, left:right] = IGNORED
        return heatmap


def logit(score: float) -> float:
    return math.log(score / (1 - score))


def centre_cell(centre: NDArray[np.float64], heatmap: NDArray[np.float32]) -> NDArray[np.int64]:
    """Its column and row."""
    return np.minimum(centre.astype(np.int64), heatmap.shape[-1] - 1)
