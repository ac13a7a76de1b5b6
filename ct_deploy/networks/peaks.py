"""From heatmaps to candidates, in operators that every engine runs fast."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ct_deploy.networks.base import Candidates

# Times any gap between two float32 logits, this takes a cell far below every peak, and still does not overflow.
_PENALTY = 1e25
_NO_PEAK = -1e4
_SMALLEST_CANVAS = 32
_MOST_EXPONENT = 20.0
_EARLIER_NEIGHBOURS = ((-1, -1), (-1, 0), (-1, 1), (0, -1))


def top_peaks(
    heatmap: Tensor,
    top_k: int,
    window: int,
    stride: int,
    one_class_per_cell: bool = False,
    score: Callable[[Tensor], Tensor] = torch.sigmoid,
) -> tuple[Tensor, Tensor, Tensor]:
    """The best local maxima of a map (N, C, H, W): scores, cells (row * W + column) and labels, each (N, K).

    Scores fall, and are 0 where there is no peak left. With a window of 1, every cell is one.
    `score` comes last, on K values: near 1, a sigmoid rounds neighbours to one number.
    """
    batch, classes, _, width = heatmap.shape
    candidates = logits = _flat(heatmap)
    if window > 1:
        # An arithmetic mask: Equal and Where on the whole map cost more than the top-k itself.
        maxima = _flat(functional.max_pool2d(heatmap, window, stride=1, padding=window // 2))
        candidates = logits + (logits - maxima) * _PENALTY
    per_cell = 1 if one_class_per_cell else classes
    if one_class_per_cell:
        candidates, best_class = candidates.view(batch, -1, classes).max(dim=2)
    values, places = padded_top_k(candidates, top_k, per_cell * max(1, _SMALLEST_CANVAS // stride) ** 2)
    if one_class_per_cell:
        places = places * classes + best_class.gather(1, places)
    if window == 1:
        return score(values), *divide(places, classes)
    is_peak = (values > _NO_PEAK) & _leads_its_plateau(logits, places, values, width, classes)
    scores, order = (score(values) * is_peak).topk(top_k)
    return scores, *divide(places.gather(1, order), classes)


def padded_top_k(values: Tensor, top_k: int, fewest: int) -> tuple[Tensor, Tensor]:
    """Of rows that may be as short as `fewest`. TensorRT needs a constant K, so the rest is very low values."""
    if fewest >= top_k:
        return values.topk(top_k)
    best, places = torch.cat([values, values.new_full((values.shape[0], top_k), 2 * _NO_PEAK)], dim=1).topk(top_k)
    return best, places.clamp(max=values.shape[1] - 1)


def best_candidates(parts: Sequence[Candidates], top_k: int) -> Candidates:
    boxes, scores, labels = (torch.cat(tensors, dim=1) for tensors in zip(*parts, strict=True))
    scores, rows = padded_top_k(scores, top_k, scores.shape[1])
    return boxes.gather(1, rows[..., None].expand(-1, -1, 4)), scores.relu(), labels.gather(1, rows).int()


def cell_points(cells: Tensor, dense: Tensor) -> Tensor:
    """(N, 2, K): the column and the row of cells of a map."""
    rows, columns = divide(cells, dense.shape[3])
    return torch.stack([columns, rows], dim=1).float()


def boxes_round(centres: Tensor, sizes: Tensor, stride: int) -> Tensor:
    """Boxes (N, K, 4) in pixels, from centres and sizes (N, 2, K) in cells."""
    reach = sizes * 0.5
    return (torch.cat([centres - reach, centres + reach], dim=1) * float(stride)).transpose(1, 2)


def exp_length(logarithms: Tensor) -> Tensor:
    """It stays finite, and so does its square, in cells that no loss has reached."""
    return logarithms.clamp(max=_MOST_EXPONENT).exp()


def read_cells(dense: Tensor, cells: Tensor) -> Tensor:
    """The channels (N, C, K) of a map (N, C, ...) at `cells` (N, K)."""
    return dense.flatten(2).gather(2, cells.unsqueeze(1).expand(-1, dense.shape[1], -1))


def divide(indices: Tensor, divisor: int) -> tuple[Tensor, Tensor]:
    """Quotient and remainder of indices, exact at any size."""
    if torch.onnx.is_in_onnx_export():
        # One integer Div: torch exports its own divisions through float32, or with operators for negative numbers.
        operands = (indices, indices.new_full((), divisor))
        quotient = torch.onnx.ops.symbolic("::Div", operands, dtype=indices.dtype, shape=indices.shape)
    else:
        quotient = indices // divisor
    return quotient, indices - quotient * divisor


def _flat(dense: Tensor) -> Tensor:
    """(N, H * W * C). Channels go last, where the engines' fast kernels leave them."""
    return dense.permute(0, 2, 3, 1).flatten(1)


def _leads_its_plateau(logits: Tensor, places: Tensor, values: Tensor, width: int, classes: int) -> Tensor:
    """Equal neighbours all equal their window's maximum. Keep only the first, or one object gets several boxes."""
    down, right = map(torch.tensor, zip(*_EARLIER_NEIGHBOURS, strict=True))
    rows, columns = divide(divide(places[..., None], classes)[0], width)
    inside = (rows + down >= 0) & (columns + right >= 0) & (columns + right < width)
    neighbours = (places[..., None] + (down * width + right) * classes).clamp(min=0)
    tied = logits.gather(1, neighbours.flatten(1)).view_as(neighbours) >= values[..., None]
    return (tied & inside).float().sum(2) < 0.5
