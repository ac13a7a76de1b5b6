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
    stride: int = 4
    """Canvas pixels per cell."""
    peak_window: int = 3


class CenterNet(Network):
    def __init__(
        self, backbone: nn.Module, neck: nn.Module, channels: int, head: CenterNetHead, normalisation: Normalisation
    ) -> None:
        super().__init__(normalisation)
        self.backbone, self.neck, self.head = backbone, neck, head
        self.heads = nn.ModuleDict(
            {
                name: nn.Sequential(
                    nn.Conv2d(channels, head.width, 3, padding=1), nn.ReLU(), nn.Conv2d(head.width, outputs, 1)
                )
                for name, outputs in {"heatmap": head.classes, "size": 2, "offset": 2}.items()
            }
        )

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """`heatmap` has a logit per class. `size` is (width, height) and `offset` is (x, y), both in cells."""
        features = self.neck(self.backbone(images))
        return {name: head(features) for name, head in self.heads.items()}

    def decode(self, maps: dict[str, Tensor], top_k: int) -> tuple[Tensor, Tensor, Tensor]:
        width = maps["heatmap"].shape[3]
        fewest_cells = (32 // self.head.stride) ** 2  # the backbone needs a canvas of 32x32 or more
        scores, cells, labels = top_peaks(maps["heatmap"], top_k, self.head.peak_window, fewest_cells)
        rows, columns = divide(cells, width)
        centres = torch.stack([columns, rows], dim=1).float() + read_cells(maps["offset"], cells)
        reach = read_cells(maps["size"], cells) * 0.5
        boxes = torch.cat([centres - reach, centres + reach], dim=1) * float(self.head.stride)
        return boxes.transpose(1, 2), scores, labels.int()
