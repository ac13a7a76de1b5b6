"""Let the first convolution read the image's bytes as they are."""

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ct_deploy.build.graph import TO_NCHW, TO_NHWC, Writer, activated, ints, replace
from ct_deploy.build.passes.input_scaling import find_stem


def stem_on_bytes(model: ir.Model) -> None:
    """Rewrite a stride-2 stem to read four pixels as 12 channels, and to write two neighbouring cells at once.

    Integer kernels are slow on three channels, and channels-last both regroupings are free. The mean moves into
    the bias, and the image is padded with it, rounded to whole grey levels, where the convolution padded with
    zeros. The canvas's width must be a multiple of 4. Other stems stay as they are.
    """
    stem = find_stem(model)
    if stem is None or not 0 <= stem.mean.min() <= stem.mean.max() <= 255:
        return
    outputs, _, height, side = stem.weight.shape
    pad = side // 2
    if height != side or side % 2 == 0 or (ints(stem.conv, "strides"), ints(stem.conv, "pads")) != ((2, 2), (pad,) * 4):
        return
    quads = (side + 5) // 4  # the second cell's window starts two pixels after the first one's
    windows = np.zeros((2, outputs, 3, side, 4 * quads), np.float32)
    windows[0, ..., :side] = windows[1, ..., 2 : side + 2] = stem.weight
    weight = windows.reshape(2 * outputs, 3, side, quads, 4).transpose(0, 4, 1, 2, 3).reshape(-1, 12, side, quads)
    bias = np.tile(stem.bias - np.einsum("oihw,i->o", stem.weight, stem.mean), 2)

    op = Writer(model.graph)
    colour = stem.mean.round().astype(np.uint8)
    pixels = _padded(op, model.graph.inputs[0], colour, axis=2, before=pad, after=4 * (quads - 1) - pad)
    pixels = _padded(op, pixels, colour, axis=1, before=pad, after=pad)
    planes = op.Transpose(op.Cast(op.Reshape(pixels, [0, 0, -1, 12]), to=ir.DataType.FLOAT), perm=TO_NCHW)
    pairs = op.Conv(planes, weight, bias, strides=(2, 1), name=stem.conv.name)
    result = activated(stem.conv)
    pairs = op.Transpose(pairs if result is stem.conv.outputs[0] else op.Relu(pairs), perm=TO_NHWC)
    replace(result, op.Transpose(op.Reshape(pairs, [0, 0, -1, outputs]), perm=TO_NCHW))


def _padded(op: Writer, pixels: ir.Value, colour: NDArray[np.uint8], axis: int, before: int, after: int) -> ir.Value:
    """Pad takes one value for all channels, so join strips of the colour instead."""
    along = np.eye(4, dtype=np.int64)[axis]
    across = op.Mul(op.Shape(pixels), 1 - along)
    first, last = (op.Expand(colour, op.Add(across, along * length)) for length in (before, after))
    return op.Concat(first, pixels, last, axis=axis)
