"""Peak extraction on a heatmap, in operators that every engine runs fast."""

import torch
from torch import Tensor
from torch.nn import functional

# Times any gap between two float32 logits, this takes a cell far below every peak, and still does not overflow.
_PENALTY = 1e25
_NO_PEAK = -1e4
_EARLIER_NEIGHBOURS = ((-1, -1), (-1, 0), (-1, 1), (0, -1))


def top_peaks(
    heatmap: Tensor, top_k: int, window: int, fewest_cells: int, one_class_per_cell: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """The best local maxima of logits (N, C, H, W): scores, cells (row * W + column) and labels, each (N, K).

    Scores fall, and are 0 where there is no peak left. No map has fewer than `fewest_cells` cells.
    The sigmoid comes last, on K values: near 1, it rounds neighbours to one number.
    """
    batch, classes, height, width = heatmap.shape
    candidates = logits = _flat(heatmap)
    if window > 1:
        # An arithmetic mask: Equal and Where on the whole map cost more than the top-k itself.
        maxima = _flat(functional.max_pool2d(heatmap, window, stride=1, padding=window // 2))
        candidates = logits + (logits - maxima) * _PENALTY
    per_cell = 1 if one_class_per_cell else classes
    if one_class_per_cell:
        candidates, best_class = candidates.view(batch, -1, classes).max(dim=2)
    if per_cell * fewest_cells < top_k:  # TensorRT needs a constant K, so the map must be long enough for it
        candidates = torch.cat([candidates, candidates.new_full((batch, top_k), 2 * _NO_PEAK)], dim=1)
    values, places = candidates.topk(top_k)
    places = places.clamp(max=height * width * per_cell - 1)
    if one_class_per_cell:
        places = places * classes + best_class.gather(1, places)
    is_peak = values > _NO_PEAK
    if window > 1:
        is_peak = is_peak & _leads_its_plateau(logits, places, values, width, classes)
    scores, order = (values.sigmoid() * is_peak).topk(top_k)
    return scores, *divide(places.gather(1, order), classes)


def read_cells(dense: Tensor, cells: Tensor) -> Tensor:
    """The channels (N, C, K) of a map (N, C, H, W) at `cells` (N, K)."""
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
