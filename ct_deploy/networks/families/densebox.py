"""DenseBox (arXiv 1509.04874): every cell near an object's centre gives a score and the box's two corners."""

from dataclasses import dataclass

from ct_deploy.networks.assembly import Head
from ct_deploy.networks.base import Candidates, Maps
from ct_deploy.networks.peaks import cell_points, read_cells, top_peaks

UNIT = 50.0
"""Pixels: the height of the paper's standard object."""


@dataclass(frozen=True)
class DenseBoxHead(Head):
    """`heatmap` has logits. `corners` is the cell's middle minus (x1, y1, x2, y2), in units."""

    def outputs(self) -> dict[str, int]:
        return {"heatmap": self.classes, "corners": 4}

    def decode(self, maps: Maps, top_k: int) -> Candidates:
        # Peaks only: one large object's disc has more cells than there are candidates.
        scores, cells, labels = top_peaks(maps["heatmap"], top_k, 3, self.stride)
        middles = (cell_points(cells, maps["heatmap"]) + 0.5) * float(self.stride)
        boxes = middles.repeat(1, 2, 1) - read_cells(maps["corners"], cells) * UNIT
        return boxes.transpose(1, 2), scores, labels.int()
