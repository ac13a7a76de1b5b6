"""Fold the input's colour order and scale into the first convolution."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ct_deploy.build.graph import TO_NCHW, Writer, constant, ints, is_plain, operand, sole_reader, weights_of


@dataclass(frozen=True)
class Stem:
    """A convolution that reads `(planes[:, order] - mean) * scale`."""

    planes: ir.Value
    """The images as float (N, 3, H, W)."""
    conv: ir.Node
    weight: NDArray[np.float32]
    """With the order and the scale folded in, so that it applies to `planes - mean`."""
    bias: NDArray[np.float32]
    mean: NDArray[np.float32]
    """In the images' own order."""


def find_stem(model: ir.Model) -> Stem | None:
    """The one convolution that reads the normalised images, if the graph starts so."""
    cast = next((node for node in model.graph.inputs[0].consumers() if node.op_type == "Cast"), None)
    transpose = cast and sole_reader(cast.outputs[0], "Transpose")
    if transpose is None or ints(transpose, "perm") != TO_NCHW:
        return None
    order, mean, scale = np.arange(3), np.zeros(3), np.ones(3)
    value = transpose.outputs[0]
    while (node := sole_reader(value, "Gather", "Sub", "Div")) and operand(node) is value:
        numbers = constant(node, 1)
        if numbers is None:
            return None
        if node.op_type == "Gather":
            if node.attributes.get_int("axis", 0) != 1 or sorted(numbers.ravel()) != [0, 1, 2] or numbers.ndim != 1:
                return None
            order, mean, scale = order[numbers], mean[numbers], scale[numbers]
        elif numbers.size != 1 and numbers.shape[-3:] != (3, 1, 1):
            return None
        elif node.op_type == "Sub":
            mean = mean + numbers.ravel() / scale
        else:
            scale = scale / numbers.ravel()
        value = node.outputs[0]
    conv = sole_reader(value, "Conv")
    if conv is None or not is_plain(conv) or (weights := weights_of(conv)) is None:
        return None
    back = np.argsort(order)
    weight = (weights[0] * scale[:, None, None])[:, back]
    return Stem(transpose.outputs[0], conv, weight.astype(np.float32), weights[1], mean[back].astype(np.float32))


def fold_input_scaling(model: ir.Model) -> None:
    """Leave only the mean's subtraction, which cannot fold: the convolution pads with zeros after it."""
    if stem := find_stem(model):
        op = Writer(model.graph)
        stem.conv.replace_input_with(0, op.Sub(stem.planes, stem.mean.reshape(1, 3, 1, 1)))
        stem.conv.replace_input_with(1, op.constant(stem.weight))
