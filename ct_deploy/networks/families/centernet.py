"""CenterNet (arXiv 1904.07850): a heatmap of centres, with a size and an offset at each."""

from dataclasses import dataclass

import torch

from ct_deploy.networks.assembly import Head
from ct_deploy.networks.base import Candidates, Maps
from ct_deploy.networks.peaks import boxes_round, cell_points, read_cells, top_peaks


@dataclass(frozen=True)
class CenterNetHead(Head):
    """`heatmap` has logits. `size` is (width, height) and `offset` is (x, y), both in cells."""

    peak_window: int = 3
    has_offset: bool = True
    """Without one, a centre is the middle of its cell."""
    size_per_class: bool = False
    one_class_per_cell: bool = False

    def outputs(self) -> dict[str, int]:
        outputs = {"heatmap": self.classes, "size": 2 * self.classes if self.size_per_class else 2}
        return outputs | ({"offset": 2} if self.has_offset else {})

    def decode(self, maps: Maps, top_k: int) -> Candidates:
        scores, cells, labels = top_peaks(
            maps["heatmap"], top_k, self.peak_window, self.stride, self.one_class_per_cell
        )
        offsets = read_cells(maps["offset"], cells) if self.has_offset else 0.5
        sizes = read_cells(maps["size"], cells)
        if self.size_per_class:
            sizes = sizes.gather(1, torch.stack([2 * labels, 2 * labels + 1], dim=1))
        return boxes_round(cell_points(cells, maps["heatmap"]) + offsets, sizes, self.stride), scores, labels.int()
