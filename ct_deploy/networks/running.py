"""Running maxima and sums along rows, in operators that every engine has, for maps of any size."""

import torch
from torch import Tensor

_BLOCK = 16


def running_max(dense: Tensor, from_the_end: bool) -> Tensor:
    """Of a map (N, C, H, W) with no negative value, whose width is a multiple of 16. Each cell counts itself."""
    if not torch.onnx.is_in_onnx_export():
        return dense.flip(3).cummax(3).values.flip(3) if from_the_end else dense.cummax(3).values
    # ONNX has no such operator. Pool one-sidedly within blocks, then carry each block's maximum to the later ones.
    batch, channels, height, width = dense.shape
    blocks = dense.reshape(batch, channels, -1, _BLOCK)
    pads = [0, 0, 0, _BLOCK - 1] if from_the_end else [0, _BLOCK - 1, 0, 0]
    within = torch.onnx.ops.symbolic(
        "::MaxPool", (blocks,), {"kernel_shape": [1, _BLOCK], "pads": pads}, dtype=dense.dtype, shape=blocks.shape
    )
    within = within.view(batch, channels * height, width // _BLOCK, _BLOCK)
    maxima = within[..., :1] if from_the_end else within[..., -1:]
    carried = (maxima * _comes_before(width // _BLOCK, from_the_end)).amax(dim=2)
    return torch.maximum(within, carried[..., None]).view(dense.shape)


def running_sum(dense: Tensor, from_the_end: bool) -> Tensor:
    """No cell counts itself. It is a product with a triangle, since TensorRT 10.3 makes a loop of CumSum."""
    return dense @ _comes_before(dense.shape[3], from_the_end)


def _comes_before(length: int, from_the_end: bool) -> Tensor:
    """(length, length): 1 where the row's place is reached before the column's."""
    places = torch.arange(length)
    return (places[:, None] > places if from_the_end else places[:, None] < places).float()
