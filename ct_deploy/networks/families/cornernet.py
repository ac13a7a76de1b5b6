"""CornerNet (arXiv 1808.01244): top-left and bottom-right corners, paired where their embeddings are close."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ct_deploy.networks.assembly import Head
from ct_deploy.networks.base import Candidates, Maps
from ct_deploy.networks.blocks import conv_norm
from ct_deploy.networks.keypoints import Keypoints, odd_canvas
from ct_deploy.networks.peaks import divide, padded_top_k, read_cells, top_peaks
from ct_deploy.networks.running import running_max
from ct_deploy.runtime.suppression import FAINT

CORNERS = ("tl", "br")
_BEYOND_ANY_CANVAS = 1e5
_SAME_COLOUR = 1e-3  # a grey level is over 1/255, once normalised


class CornerPooling(nn.Module):
    """Tells each cell the most that lies on the two lines from it along the edges of a box with its corner there."""

    def __init__(self, channels: int, width: int, top_left: bool) -> None:
        super().__init__()
        self.top_left = top_left
        self.vertical, self.horizontal = conv_norm(channels, width, 3), conv_norm(channels, width, 3)
        self.joined = conv_norm(width, channels, 3, relu=False)
        self.shortcut = conv_norm(channels, channels, 1, relu=False)
        self.last = conv_norm(channels, channels, 3)

    def forward(self, features: Tensor) -> Tensor:
        # `abs` changes no value. It keeps an INT8 build's pooling in float, where it is six times as fast.
        vertical, horizontal = self.vertical(features).abs(), self.horizontal(features).abs()
        pooled = running_max(vertical.mT, self.top_left).mT + running_max(horizontal, self.top_left)
        return self.last((self.joined(pooled) + self.shortcut(features)).relu())


@dataclass(frozen=True)
class CornerHead(Head):
    """Each corner has a `heatmap` of logits, an `offset` in cells and an `embedding`."""

    pool_width: int = 128
    corners: int = 100
    """Of each kind."""
    peak_window: int = 3
    max_distance: float = 0.5
    padding: tuple[float, ...] = (0.0, 0.0, 0.0)
    """Its colour, once normalised."""

    def outputs(self) -> dict[str, int]:
        return {"heatmap": self.classes, "offset": 2, "embedding": 1}

    def layers(self, channels: int) -> dict[str, nn.Module]:
        layers: dict[str, nn.Module] = {}
        for corner in CORNERS:
            layers[f"{corner}_pool"] = CornerPooling(channels, self.pool_width, corner == "tl")
            layers |= {f"{corner}_{name}": branch for name, branch in super().layers(channels).items()}
        return layers

    def maps(self, layers: nn.ModuleDict, body: Callable[[Tensor], Any], images: Tensor) -> Maps:
        features, maps = body(odd_canvas(images)), {"margin": _margin(images, self.padding)}
        for corner in CORNERS:
            pooled = layers[f"{corner}_pool"](features)
            maps |= {f"{corner}_{name}": layers[f"{corner}_{name}"](pooled) for name in self.outputs()}
        return maps

    def decode(self, maps: Maps, top_k: int) -> Candidates:
        first, second = (
            Keypoints(
                *top_peaks(maps[f"{corner}_heatmap"], self.corners, self.peak_window, self.stride),
                maps[f"{corner}_heatmap"],
                maps[f"{corner}_offset"],
                self.stride,
            )
            for corner in CORNERS
        )
        starts, ends = (torch.maximum(one.pixels(one.places()), maps["margin"]) for one in (first, second))
        sides = ends[:, :, None] - starts[..., None]  # (N, 2, first, second), as are all pairs below
        valid = (sides.amin(dim=1) > 0) & (first.labels[..., None] == second.labels[:, None])
        valid = valid & self.belong_together(maps, first, second, starts[..., None], sides)
        are_peaks = torch.minimum(first.scores[..., None], second.scores[:, None]) > 0
        pairs = (first.scores[..., None] + second.scores[:, None]) * 0.5 * are_peaks
        pairs = torch.where(valid, pairs, pairs * (FAINT / 2))
        scores, places = padded_top_k(pairs.flatten(1), top_k, self.corners**2)
        one, other = divide(places, self.corners)
        boxes = torch.cat([read_cells(starts, one), read_cells(ends, other)], dim=1)
        return boxes.transpose(1, 2), scores.relu(), first.labels.gather(1, one).int()

    def belong_together(self, maps: Maps, first: Keypoints, second: Keypoints, starts: Tensor, sides: Tensor) -> Tensor:
        one, other = read_cells(maps["tl_embedding"], first.cells), read_cells(maps["br_embedding"], second.cells)
        return (one.mT - other).abs() <= self.max_distance


def _margin(images: Tensor, padding: tuple[float, ...]) -> Tensor:
    """(N, 2, 1): the columns and rows of padding before the image, whose edge upstream holds corners to.

    The graph is not told where the image sits, so it looks for lines of nothing but the padding's colour.
    """
    differences = (images - torch.tensor(padding).view(1, 3, 1, 1)).abs().amax(dim=1)
    lines = differences.amax(dim=1), differences.amax(dim=2)
    firsts = [
        (torch.arange(line.shape[1]).float() + (line < _SAME_COLOUR) * _BEYOND_ANY_CANVAS).amin(dim=1) for line in lines
    ]
    return torch.stack(firsts, dim=1)[..., None]
