"""CSP (arXiv 1904.02948): a heatmap of centres, with the logarithm of the size. NMS takes the place of peaks."""

from dataclasses import dataclass

from ct_deploy.networks.assembly import Head
from ct_deploy.networks.base import Candidates, Maps
from ct_deploy.networks.peaks import boxes_round, cell_points, exp_length, read_cells, top_peaks


@dataclass(frozen=True)
class CspHead(Head):
    """`heatmap` has logits. `scale` is the log of (width, height), and `offset` is from the cell's middle, in cells."""

    def outputs(self) -> dict[str, int]:
        return {"heatmap": self.classes, "scale": 2, "offset": 2}

    def decode(self, maps: Maps, top_k: int) -> Candidates:
        scores, cells, labels = top_peaks(maps["heatmap"], top_k, 1, self.stride)
        centres = cell_points(cells, maps["heatmap"]) + 0.5 + read_cells(maps["offset"], cells)
        return boxes_round(centres, exp_length(read_cells(maps["scale"], cells)), self.stride), scores, labels.int()
