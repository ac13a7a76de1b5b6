"""CenterNet (Objects as Points): a heatmap of centres, with a size and an offset at each."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ct_deploy.networks.base import Network, Normalisation
from ct_deploy.networks.peaks import divide, read_cells, top_peaks


@dataclass(frozen=True)
class CenterNetHead:
    classes: int
    width: int = 64
    """Of the 3x3 layer before each map's 1x1. With 0 there is none."""
    stride: int = 4
    """Canvas pixels per cell."""
    peak_window: int = 3
    batch_norm: bool = False
    has_offset: bool = True
    """Without one, a centre is the middle of its cell."""
    size_per_class: bool = False
    one_class_per_cell: bool = False


class CenterNetMaps(Network):
    """The decode of any network whose `forward` gives CenterNet's maps.

    `heatmap` has a logit per class. `size` is (width, height) and `offset` is (x, y), both in cells.
    """

    def __init__(self, head: CenterNetHead, normalisation: Normalisation) -> None:
        super().__init__(normalisation)
        self.head = head

    def decode(self, maps: dict[str, Tensor], top_k: int) -> tuple[Tensor, Tensor, Tensor]:
        head = self.head
        fewest_cells = max(1, 32 // head.stride) ** 2  # no canvas is smaller than 32x32
        scores, cells, labels = top_peaks(
            maps["heatmap"], top_k, head.peak_window, fewest_cells, head.one_class_per_cell
        )
        rows, columns = divide(cells, maps["heatmap"].shape[3])
        offsets = read_cells(maps["offset"], cells) if head.has_offset else 0.5
        centres = torch.stack([columns, rows], dim=1).float() + offsets
        sizes = read_cells(maps["size"], cells)
        if head.size_per_class:
            sizes = sizes.gather(1, torch.stack([2 * labels, 2 * labels + 1], dim=1))
        reach = sizes * 0.5
        boxes = torch.cat([centres - reach, centres + reach], dim=1) * float(head.stride)
        return boxes.transpose(1, 2), scores, labels.int()


class CenterNet(CenterNetMaps):
    def __init__(
        self, backbone: nn.Module, neck: nn.Module, channels: int, head: CenterNetHead, normalisation: Normalisation
    ) -> None:
        super().__init__(head, normalisation)
        self.backbone, self.neck, self.channels = backbone, neck, channels
        outputs = {"heatmap": head.classes, "size": 2 * head.classes if head.size_per_class else 2}
        outputs |= {"offset": 2} if head.has_offset else {}
        self.heads = nn.ModuleDict({name: _branch(channels, count, head) for name, count in outputs.items()})

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features = self.neck(self.backbone(images))
        return {name: head(features) for name, head in self.heads.items()}


def _branch(channels: int, outputs: int, head: CenterNetHead) -> nn.Module:
    if not head.width:
        return nn.Conv2d(channels, outputs, 1)
    norm = [nn.BatchNorm2d(head.width)] if head.batch_norm else []
    first = nn.Conv2d(channels, head.width, 3, padding=1, bias=not norm)
    return nn.Sequential(first, *norm, nn.ReLU(), nn.Conv2d(head.width, outputs, 1))
