"""CentripetalNet (arXiv 2003.09119): CornerNet's corners, paired where both point at the middle of their box."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torchvision.ops import DeformConv2d

from ct_deploy.networks.base import Maps
from ct_deploy.networks.blocks import deform
from ct_deploy.networks.families.cornernet import CORNERS, CornerHead
from ct_deploy.networks.keypoints import Keypoints
from ct_deploy.networks.peaks import exp_length, read_cells

_LARGE_AREA = 3500.0
_MIDDLE_OF_LARGE, _MIDDLE_OF_SMALL = 1 / 2.1, 1 / 2.4  # shares of the box's width and height


class ShiftBranch(nn.Module):
    """A first guess of the shift steers a deformable convolution, whose result gives the shift."""

    def __init__(self, channels: int, guide: nn.Module, shift: nn.Module) -> None:
        super().__init__()
        self.guide, self.steering, self.shift = guide, nn.Conv2d(2, 18, 1, bias=False), shift
        self.adaption = DeformConv2d(channels, channels, 3, padding=1, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        return self.shift(deform(self.adaption, features, self.steering(self.guide(features))))


@dataclass(frozen=True)
class CentripetalHead(CornerHead):
    """In place of an embedding, each corner has a `shift`: the log of the way to the centre, in cells."""

    def outputs(self) -> dict[str, int]:
        return {"heatmap": self.classes, "offset": 2, "shift": 2}

    def layers(self, channels: int) -> dict[str, nn.Module]:
        layers = super().layers(channels)
        for name in (f"{corner}_shift" for corner in CORNERS):
            layers[name] = ShiftBranch(channels, self.branch(channels, 2), layers[name])
        return layers

    def belong_together(self, maps: Maps, first: Keypoints, second: Keypoints, starts: Tensor, sides: Tensor) -> Tensor:
        def pointed_at(corner: Keypoints, name: str, direction: float) -> Tensor:
            centres = corner.places() + exp_length(read_cells(maps[name], corner.cells)) * direction
            return torch.maximum(corner.pixels(centres), maps["margin"])

        one, other = pointed_at(first, "tl_shift", 1.0)[..., None], pointed_at(second, "br_shift", -1.0)[:, :, None]
        is_large = _area(sides)[:, None] > _LARGE_AREA
        middle, centres = (
            sides * (_MIDDLE_OF_SMALL + is_large * (_MIDDLE_OF_LARGE - _MIDDLE_OF_SMALL)),
            starts + sides / 2,
        )
        inside = (torch.maximum((one - centres).abs(), (other - centres).abs()) - middle / 2).amax(dim=1) < 0
        return inside & (_area(other - one).abs() <= _area(middle) * self.max_distance)


def _area(sides: Tensor) -> Tensor:
    return sides[:, 0] * sides[:, 1]
