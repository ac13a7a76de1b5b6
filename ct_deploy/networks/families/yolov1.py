"""YOLOv1 (arXiv 1506.02640): each cell of a coarse grid gives class scores and two boxes with their confidence."""

from dataclasses import dataclass

import torch

from ct_deploy.networks.assembly import Head
from ct_deploy.networks.base import Candidates, Maps
from ct_deploy.networks.peaks import best_candidates, boxes_round, cell_points, read_cells, top_peaks

UNIT = 448.0
"""Pixels: the side of the paper's image."""
BOXES = 2


@dataclass(frozen=True)
class YoloHead(Head):
    """All maps are linear. Each box is (x, y) as shares of the cell, and the roots of (width, height) in units."""

    def outputs(self) -> dict[str, int]:
        return {"heatmap": self.classes, "boxes": 4 * BOXES, "confidence": BOXES}

    def decode(self, maps: Maps, top_k: int) -> Candidates:
        class_scores, confidence, found = maps["heatmap"].clamp(0, 1), maps["confidence"].clamp(0, 1), []
        for box in range(BOXES):
            dense = class_scores * confidence[:, box : box + 1]
            scores, cells, labels = top_peaks(dense, top_k, 1, self.stride, score=torch.relu)
            numbers = read_cells(maps["boxes"][:, 4 * box : 4 * box + 4], cells)
            centres, sizes = cell_points(cells, dense) + numbers[:, :2], numbers[:, 2:] ** 2 * (UNIT / self.stride)
            found.append((boxes_round(centres, sizes, self.stride), scores, labels))
        return best_candidates(found, top_k)
