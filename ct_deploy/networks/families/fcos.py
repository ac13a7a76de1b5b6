"""FCOS (arXiv 1904.01355): on each level of a pyramid, class scores and the distances to a box's four edges.

Once trained, FoveaBox (arXiv 1904.03797) and FSAF (arXiv 1903.00621) differ from it only in these settings.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from msgspec import Meta
from torch import Tensor, nn

from ct_deploy.networks.assembly import Head
from ct_deploy.networks.base import COARSEST_STRIDE, Candidates, Maps
from ct_deploy.networks.peaks import best_candidates, cell_points, exp_length, read_cells, top_peaks
from ct_deploy.runtime.suppression import FAINT


@dataclass(frozen=True)
class FcosHead(Head):
    """Each level has `heatmap_N` and `centerness_N` as logits, and `distances_N` to the left, top, right and bottom."""

    stride: int = 8
    depth: Annotated[int, Meta(ge=1, le=16)] = 4
    """Layers in each of the two towers."""
    groups: int = 0
    """Of the towers' GroupNorm. With 0 there is none."""
    tower_bias: bool = True
    centerness: Literal["class_tower", "box_tower"] | None = "box_tower"
    """The tower that it reads."""
    joint_score: bool = True
    """Candidates are chosen by the root of class score times centerness. Otherwise by the class score alone, and
    multiplied by the centerness afterwards."""
    min_class_score: float = 0.0
    per_level: int = 1000
    """Candidates from each level."""
    exponential: bool = True
    """A distance is `unit * exp(gain * output)`, or else `unit * relu(gain * output)`."""
    gains: tuple[float, ...] = ()
    """By level. By default 1."""
    units: tuple[float, ...] = ()
    """By level, in pixels. By default the stride."""
    point: float = 0.5
    """Where in its cell the distances start."""
    spread_points: bool = False
    """Points are the canvas's side over the map's apart, rounded down, which on coarse maps is under the stride."""

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(self.stride << level for level in range((COARSEST_STRIDE // self.stride).bit_length()))

    def outputs(self) -> dict[str, int]:
        return {"heatmap": self.classes, "distances": 4} | ({"centerness": 1} if self.centerness else {})

    def layers(self, channels: int) -> dict[str, nn.Module]:
        towers = {name: self._tower(channels) for name in ("class_tower", "box_tower")}
        return towers | {name: nn.Conv2d(self.width, count, 3, padding=1) for name, count in self.outputs().items()}

    def maps(self, layers: nn.ModuleDict, body: Callable[[Tensor], Any], images: Tensor) -> Maps:
        reads = {"heatmap": "class_tower", "distances": "box_tower", "centerness": str(self.centerness)}
        maps: Maps = {}
        for level, features in enumerate(body(images)):
            towers = {name: layers[name](features) for name in ("class_tower", "box_tower")}
            maps |= {f"{name}_{level}": layers[name](towers[reads[name]]) for name in self.outputs()}
        return maps

    def distances(self, maps: Maps, level: int) -> Tensor:
        """In pixels."""
        outputs = maps[f"distances_{level}"] * (self.gains[level] if self.gains else 1.0)
        unit = float((self.units or self.strides)[level])
        return (exp_length(outputs) if self.exponential else outputs.relu()) * unit

    def decode(self, maps: Maps, top_k: int) -> Candidates:
        count = min(self.per_level, top_k)
        return best_candidates([self._candidates(maps, level, count) for level in range(len(self.strides))], top_k)

    def _candidates(self, maps: Maps, level: int, count: int) -> Candidates:
        logits, stride = maps[f"heatmap_{level}"], self.strides[level]
        centerness = maps[f"centerness_{level}"].sigmoid() if self.centerness else None
        if centerness is not None and self.joint_score:
            scores, cells, labels = top_peaks(logits.sigmoid() * centerness, count, 1, stride, score=torch.relu)
            scores = scores.sqrt()
        else:
            scores, cells, labels = top_peaks(logits, count, 1, stride)
            faint = (scores + 0.01) * FAINT  # an engine's sigmoid can round to 0
            scores = torch.where(scores > self.min_class_score, scores, faint)
            scores = scores if centerness is None else scores * read_cells(centerness, cells)[:, 0]
        points = (cell_points(cells, logits) + self.point) * self._steps(maps, level)
        reach = read_cells(self.distances(maps, level), cells)
        return torch.cat([points - reach[:, :2], points + reach[:, 2:]], dim=1).transpose(1, 2), scores, labels

    def _steps(self, maps: Maps, level: int) -> Tensor | float:
        if not self.spread_points:
            return float(self.strides[level])
        finest, dense = maps["heatmap_0"], maps[f"heatmap_{level}"]
        steps = [dense.new_full((1,), self.stride * finest.shape[axis] // dense.shape[axis]) for axis in (3, 2)]
        return torch.stack(steps)

    def _tower(self, channels: int) -> nn.Module:
        tower = nn.Sequential()
        for index in range(self.depth):
            conv = nn.Conv2d(self.width if index else channels, self.width, 3, padding=1, bias=self.tower_bias)
            nn.init.kaiming_uniform_(conv.weight)  # torch's default would fade through layers with no norm
            norm = nn.GroupNorm(self.groups, self.width) if self.groups else nn.Identity()
            tower.append(nn.Sequential(conv, norm, nn.ReLU(inplace=True)))
        return tower
