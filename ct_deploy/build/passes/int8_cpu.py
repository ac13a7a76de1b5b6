"""INT8 for CPUs: uint8 activations and 7-bit weights, as standard Q/DQ.

`onnxruntime.quantization` is not used, because it can neither feed a convolution with the image's own bytes nor
correct biases, and the gate needs many variants from one calibration.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ct_deploy.build.calibration import Activation, Calibration
from ct_deploy.build.graph import Writer, activated, decode_nodes, is_residual, operand
from ct_deploy.build.passes.weight_rounding import round_weights

# Without VNNI, x86 sums two uint8 x int8 products in 16 bits, which saturate unless 2 x 255 x weight fits.
WEIGHT_LIMIT = 64


@dataclass(frozen=True)
class _Integers:
    """A tensor that stands for `(value - zero) * scale`."""

    value: ir.Value
    scale: np.float32
    zero: np.uint8

    def dequantised(self, op: Writer) -> ir.Value:
        """A new DQ each time: ONNX Runtime fuses one only into a reader that has it to itself."""
        return op.DequantizeLinear(self.value, self.scale, self.zero)


def quantise_for_cpu(
    model: ir.Model,
    calibration: Calibration,
    layers: Collection[str],
    weight_limit: int = WEIGHT_LIMIT,
    raw_bytes: bool = True,
) -> None:
    """Run the named convolutions on integers, with the residual sums, pools and shuffles between them.

    With `raw_bytes` the image's bytes are dequantised as they are. OpenVINO sees integers only behind a Q.
    """
    op, decode = Writer(model.graph), decode_nodes(model)
    integers: dict[ir.Value | None, _Integers] = {}  # by the float tensor that each stands for
    for node in list(model.graph):
        inputs = list(node.inputs)
        source = integers.get(inputs[0]) if inputs else None
        if raw_bytes and node.op_type == "Cast" and _is_bytes(operand(node)):
            integers[node.outputs[0]] = _Integers(operand(node), np.float32(1), np.uint8(0))
        elif source and node.op_type == "Shape":
            node.replace_input_with(0, source.value)
        elif source and (node.op_type == "GatherND" or (_picks_values(node) and node not in decode)):
            picked = getattr(op, node.op_type)(source.value, *inputs[1:], **node.attributes)
            integers[node.outputs[0]] = replace(source, value=picked)
        elif node.name in layers:
            activation = calibration[operand(node).name]
            _convolve_integers(op, node, source or _quantised(op, operand(node), activation), activation, weight_limit)
            integers[activated(node)] = _quantised(op, activated(node), calibration[activated(node).name])
        else:
            if is_residual(node) and node not in decode and all(value in integers for value in inputs):
                integers[activated(node)] = _quantised(op, activated(node), calibration[activated(node).name])
            for index, value in enumerate(inputs):
                if value in integers:
                    node.replace_input_with(index, integers[value].dequantised(op))


def _picks_values(node: ir.Node) -> bool:
    """Whether it works on the integers as they are."""
    if node.op_type == "Resize":
        return node.attributes.get_string("mode", "nearest") == "nearest"
    return node.op_type in ("MaxPool", "Reshape", "Slice", "Transpose") and len(node.outputs) == 1


def _is_bytes(value: ir.Value) -> bool:
    """Whether it is the images, perhaps padded and reshaped."""
    while (node := value.producer()) and node.op_type in ("Concat", "Expand", "Reshape"):
        value = operand(node)
    return value.dtype == ir.DataType.UINT8


def _quantised(op: Writer, value: ir.Value, activation: Activation) -> _Integers:
    low, high = min(activation.low, 0), max(activation.high, 0)
    scale = np.float32(max(high - low, 1e-6) / 255)
    zero = np.uint8(round(-low / float(scale)))
    return _Integers(op.QuantizeLinear(value, scale, zero), scale, zero)


def _convolve_integers(op: Writer, conv: ir.Node, source: _Integers, activation: Activation, limit: int) -> None:
    weights = round_weights(conv, activation, source.scale, limit)
    bias_scales = weights.scales * source.scale
    bias = (weights.bias / bias_scales).round().astype(np.int32)
    conv.resize_inputs(3)
    conv.replace_input_with(0, source.dequantised(op))
    zeros = np.zeros(len(bias), np.int8)
    conv.replace_input_with(
        1, op.DequantizeLinear(weights.steps, weights.scales, zeros, axis=int(conv.op_type == "ConvTranspose"))
    )
    conv.replace_input_with(2, op.DequantizeLinear(bias, bias_scales, axis=0))
