"""ExtremeNet (arXiv 1901.08043): an object's four outermost points, grouped where a centre lies between them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ct_deploy.networks.assembly import Head
from ct_deploy.networks.base import Candidates, Maps
from ct_deploy.networks.keypoints import Keypoints, odd_canvas
from ct_deploy.networks.peaks import divide, padded_top_k, top_peaks
from ct_deploy.networks.running import running_max, running_sum
from ct_deploy.runtime.suppression import FAINT

SIDES = ("left", "top", "right", "bottom")
_AGGREGATION = 0.1
_LEAST_SCORE = 0.1
_RULED_OUT = -10.0  # more than the other five terms of a sum can make up


@dataclass(frozen=True)
class ExtremeHead(Head):
    """Each side has a `heatmap` of logits and an `offset` in cells. `heatmap` alone has the centres."""

    points: int = 40
    """Of each side."""

    def outputs(self) -> dict[str, int]:
        each = {"heatmap": self.classes, "offset": 2}
        return {"heatmap": self.classes} | {f"{side}_{name}": count for side in SIDES for name, count in each.items()}

    def maps(self, layers: nn.ModuleDict, body: Callable[[Tensor], Any], images: Tensor) -> Maps:
        return super().maps(layers, body, odd_canvas(images))

    def decode(self, maps: Maps, top_k: int) -> Candidates:
        left, top, right, bottom = points = [self._points(maps, side) for side in SIDES]
        sums, places = padded_top_k(_quadruples(maps["heatmap"], left, top, right, bottom), top_k, self.points**4)
        across, down = divide(places, self.points**2)
        (at_left, at_right), (at_top, at_bottom) = divide(across, self.points), divide(down, self.points)
        edges = [
            one.pixels(one.places())[:, edge % 2].gather(1, chosen)
            for edge, (one, chosen) in enumerate(zip(points, (at_left, at_top, at_right, at_bottom), strict=True))
        ]
        scores = torch.where(sums > 0, sums / 6, sums.exp() * FAINT)
        return torch.stack(edges, dim=2), scores, top.labels.gather(1, at_top).int()

    def _points(self, maps: Maps, side: str) -> Keypoints:
        scores = maps[f"{side}_heatmap"].sigmoid()
        scores = aggregate_edges(scores) if side in ("top", "bottom") else aggregate_edges(scores.mT).mT
        peaks = top_peaks(scores, self.points, 3, self.stride, score=lambda values: values.clamp(0, 1))
        return Keypoints(*peaks, maps[f"{side}_heatmap"], maps[f"{side}_offset"], self.stride)


def aggregate_edges(scores: Tensor) -> Tensor:
    """Add a tenth of the cells passed on walking both ways along the row, as long as the scores do not rise."""
    rises = scores[..., 1:] - scores[..., :-1]
    passed = []
    for from_the_end, stops in (False, (rises < 0).float()), (True, (rises > 0).float()):
        sums = running_sum(scores, from_the_end)
        # Sums only grow, so the largest at a stop is the one at the nearest stop.
        at_stops = sums * functional.pad(stops, (0, 1) if from_the_end else (1, 0))
        passed.append(sums - running_max(at_stops, from_the_end))
    return scores + (passed[0] + passed[1]) * _AGGREGATION


def _quadruples(centres: Tensor, left: Keypoints, top: Keypoints, right: Keypoints, bottom: Keypoints) -> Tensor:
    """(N, left * right * top * bottom): the four scores and twice the centre's, or a negative number.

    Upstream tests every quadruple twenty ways. All of that follows from tests on the four pairs of neighbouring sides,
    and the centre's row depends only on top and bottom. So the full table is one copy of rows, and two sums.
    """
    (left_y, left_x), (top_y, top_x), (right_y, right_x), (bottom_y, bottom_x) = (
        divide(one.cells, centres.shape[3]) for one in (left, top, right, bottom)
    )

    def with_top_and_bottom(side: Keypoints, x: Tensor, y: Tensor, inward: int) -> Tensor:
        """(N, side, top * bottom)."""

        def fit(other: Keypoints, other_x: Tensor, other_y: Tensor, downward: int) -> Tensor:
            apart = ((other_x[:, None] - x[..., None]) * inward < 0) | (
                (y[..., None] - other_y[:, None]) * downward < 0
            )
            return (apart | (side.labels[..., None] != other.labels[:, None])) * _RULED_OUT

        # Top and bottom count half with the left, and half with the right.
        upper = fit(top, top_x, top_y, 1) + _counted(top.scores)[:, None] * 0.5 + _counted(side.scores)[..., None]
        lower = fit(bottom, bottom_x, bottom_y, -1) + _counted(bottom.scores)[:, None] * 0.5
        return (upper[..., None] + lower[:, :, None]).flatten(2)

    rows = top.labels[..., None] * centres.shape[2] + divide(top_y[..., None] + bottom_y[:, None], 2)[0]
    columns = divide(left_x[..., None] + right_x[:, None], 2)[0]
    lines = _counted(_read_rows(centres.flatten(1, 2), rows.flatten(1)).sigmoid()) * 2
    table = _read_rows(lines.mT, columns.flatten(1)).unflatten(1, columns.shape[1:])
    table = table + with_top_and_bottom(left, left_x, left_y, 1)[:, :, None]
    return (table + with_top_and_bottom(right, right_x, right_y, -1)[:, None]).flatten(1)


def _counted(scores: Tensor) -> Tensor:
    return scores + (scores < _LEAST_SCORE) * _RULED_OUT


def _read_rows(table: Tensor, rows: Tensor) -> Tensor:
    """(N, K, C) from a table (N, R, C) and rows (N, K). Engines copy whole rows; `gather` indexes each cell."""
    everywhere = rows + torch.arange(table.shape[0])[:, None] * table.shape[1]
    return table.flatten(0, 1).index_select(0, everywhere.flatten()).view(*rows.shape, table.shape[2])
