"""What the families that find a box's outer points share.

Their frameworks pad to one pixel under a multiple of 128. Our canvas is the multiple, and its first row and column are
dropped, which leaves theirs.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ct_deploy.networks.peaks import cell_points, read_cells

MULTIPLE = 128


def odd_canvas(images: Tensor) -> Tensor:
    return images[:, :, 1:, 1:]


@dataclass(frozen=True)
class Keypoints:
    """The best peaks of one heatmap. Scores, cells and labels are (N, K)."""

    scores: Tensor
    cells: Tensor
    labels: Tensor
    heatmap: Tensor
    offset_map: Tensor
    stride: int

    def places(self) -> Tensor:
        """(N, 2, K): x and y in cells, with their offsets."""
        return cell_points(self.cells, self.heatmap) + read_cells(self.offset_map, self.cells)

    def pixels(self, places: Tensor) -> Tensor:
        """On our canvas. The odd one makes a cell a little narrower than the stride."""
        sides = torch.stack([places.new_full((1,), self.heatmap.shape[axis]) for axis in (3, 2)])
        return places * (self.stride - 1 / sides) + 1
