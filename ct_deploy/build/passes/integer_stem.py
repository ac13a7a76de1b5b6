"""Let the first convolution read the image's bytes as they are."""

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ct_deploy.build.graph import TO_NCHW, TO_NHWC, Writer, activated, ints, replace
from ct_deploy.build.passes.input_scaling import Stem, find_stem


def stem_on_bytes(model: ir.Model) -> None:
    """Rewrite a stride-2 stem to read four pixels as 12 channels, and to write two neighbouring cells at once.

    Integer kernels are slow on three channels, and channels-last both regroupings are free. The mean moves into
    the bias, and the image is padded with it, rounded to whole grey levels, where the convolution padded with
    zeros. The canvas's width must be a multiple of 4. Other stems stay as they are.
    """
    if (stem := _halving_stem(model)) is None:
        return
    outputs, _, _, side = stem.weight.shape
    pad = side // 2
    quads = (side + 5) // 4  # the second cell's window starts two pixels after the first one's
    windows = np.zeros((2, outputs, 3, side, 4 * quads), np.float32)
    windows[0, ..., :side] = windows[1, ..., 2 : side + 2] = stem.weight
    weight = windows.reshape(2 * outputs, 3, side, quads, 4).transpose(0, 4, 1, 2, 3).reshape(-1, 12, side, quads)

    op = Writer(model.graph)
    pixels, bias = _padded_with_mean(op, model, stem, right=4 * (quads - 1) - pad)
    planes = op.Transpose(op.Cast(op.Reshape(pixels, [0, 0, -1, 12]), to=ir.DataType.FLOAT), perm=TO_NCHW)
    pairs = op.Conv(planes, weight, np.tile(bias, 2), strides=(2, 1), name=stem.conv.name)
    result = activated(stem.conv)
    pairs = op.Transpose(pairs if result is stem.conv.outputs[0] else op.Relu(pairs), perm=TO_NHWC)
    replace(result, op.Transpose(op.Reshape(pairs, [0, 0, -1, outputs]), perm=TO_NCHW))


def pad_stem_bytes(model: ir.Model) -> None:
    """The same move of the mean, without the regrouping. OpenVINO then makes no pass over the image in float."""
    if stem := _halving_stem(model):
        op = Writer(model.graph)
        pixels, bias = _padded_with_mean(op, model, stem, right=stem.weight.shape[3] // 2)
        planes = op.Transpose(op.Cast(pixels, to=ir.DataType.FLOAT), perm=TO_NCHW)
        replace(stem.conv.outputs[0], op.Conv(planes, stem.weight, bias, strides=(2, 2), name=stem.conv.name))


def _halving_stem(model: ir.Model) -> Stem | None:
    stem = find_stem(model)
    if stem is None or not 0 <= stem.mean.min() <= stem.mean.max() <= 255:
        return None
    height, side = stem.weight.shape[2:]
    geometry = ints(stem.conv, "strides"), ints(stem.conv, "pads")
    return stem if height == side and side % 2 and geometry == ((2, 2), (side // 2,) * 4) else None


def _padded_with_mean(op: Writer, model: ir.Model, stem: Stem, right: int) -> tuple[ir.Value, NDArray[np.float32]]:
    """The images' bytes, and the bias that goes with them."""
    colour, pad = stem.mean.round().astype(np.uint8), stem.weight.shape[3] // 2
    pixels = _padded(op, model.graph.inputs[0], colour, axis=2, before=pad, after=right)
    pixels = _padded(op, pixels, colour, axis=1, before=pad, after=pad)
    return pixels, stem.bias - np.einsum("oihw,i->o", stem.weight, stem.mean)


def _padded(op: Writer, pixels: ir.Value, colour: NDArray[np.uint8], axis: int, before: int, after: int) -> ir.Value:
    """Pad takes one value for all channels, so join strips of the colour instead."""
    along = np.eye(4, dtype=np.int64)[axis]
    across = op.Mul(op.Shape(pixels), 1 - along)
    first, last = (op.Expand(colour, op.Add(across, along * length)) for length in (before, after))
    return op.Concat(first, pixels, last, axis=axis)
