"""INT8 as TensorRT wants it: symmetric Q/DQ on the inputs of layers, over an FP16 graph."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ct_deploy.build.calibration import Activation, Calibration
from ct_deploy.build.graph import Writer, decode_nodes, is_residual, made_by, operand
from ct_deploy.build.passes.weight_rounding import round_weights

_LIMIT = 127


def quantise_for_tensorrt(model: ir.Model, calibration: Calibration, layers: Collection[str]) -> None:
    """Quantise the input and the weights of the named FP16 convolutions. Biases stay in FP16.

    The other operand of a residual sum is quantised too, which lets TensorRT fuse the sum into the convolution.
    """
    op, decode = Writer(model.graph), decode_nodes(model)

    def measured(value: ir.Value) -> Activation:
        cast = made_by(value, "Cast") if value.name not in calibration else None
        return calibration[(operand(cast) if cast else value).name]

    def quantise_input(node: ir.Node, index: int) -> np.float16:
        scale = np.float16(max(measured(operand(node, index)).magnitude / _LIMIT, float(np.finfo(np.float16).tiny)))
        node.replace_input_with(index, _pair(op, operand(node, index), np.array(scale)))
        return scale

    for node in list(model.graph):
        if node.name in layers:
            source = measured(operand(node))
            weights = round_weights(node, source, np.float32(quantise_input(node, 0)), _LIMIT, np.float16)
            # Float weights through Q, which every version takes. They lie on the grid, so Q gives our own rounding.
            on_grid = (weights.steps * weights.scales[:, None, None, None]).astype(np.float16)
            node.resize_inputs(3)
            node.replace_input_with(1, _pair(op, op.constant(on_grid), weights.scales.astype(np.float16), axis=0))
            node.replace_input_with(2, op.constant(weights.bias.astype(np.float16)))
        elif is_residual(node) and node not in decode:
            convs = [made_by(operand(node, index), "Conv") for index in (0, 1)]
            fused = [index for index, conv in enumerate(convs) if conv is not None and conv.name in layers]
            if fused:
                quantise_input(node, 1 - fused[0])


def _pair(op: Writer, value: ir.Value, scale: NDArray[np.float16], **axis: int) -> ir.Value:
    zero = np.zeros(scale.shape, np.int8)
    return op.DequantizeLinear(op.QuantizeLinear(value, scale, zero, **axis), scale, zero, **axis)
