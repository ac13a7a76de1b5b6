"""FP16 in the graph's own types, which is how a strongly typed TensorRT network gets it."""

import functools
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from ct_deploy.build.calibration import Calibration
from ct_deploy.build.graph import CONVOLUTIONS, Writer, activated, decode_nodes, operand, weights_of

# A quarter of FP16's largest number, which leaves room for a residual sum and for brighter pictures.
SAFE_MAGNITUDE = 16_000

# These follow their inputs into FP16. Any other operator, such as a normalisation that squares its input, stays FP32.
_FOLLOWERS = ("Add", "Concat", "MaxPool", "Relu", "Reshape", "Resize", "Slice", "Transpose")


def layers_that_fit_half(model: ir.Model, calibration: Calibration) -> set[str]:
    """The convolutions whose weights, inputs and results are all safely within FP16's range."""
    fitting = set()
    for node in model.graph:
        tensors = (operand(node), activated(node)) if node.op_type in CONVOLUTIONS else ()
        if tensors and all(value.name in calibration for value in tensors) and (weights := weights_of(node)):
            magnitudes = [calibration[value.name].magnitude for value in tensors]
            if max(*magnitudes, *(np.abs(array).max() for array in weights)) < SAFE_MAGNITUDE:
                fitting.add(str(node.name))
    return fitting


def to_half(model: ir.Model, layers: Collection[str]) -> None:
    """Run the named convolutions in FP16, with the simple operators between them. The decode is never touched."""
    op, decode = Writer(model.graph), decode_nodes(model)
    halves: set[ir.Value | None] = set()

    @functools.cache
    def narrowed(value: ir.Value) -> ir.Value:
        if value.const_value is not None:
            return op.constant(value.const_value.numpy().astype(np.float16))
        return op.Cast(value, to=ir.DataType.FLOAT16)

    @functools.cache
    def widened(value: ir.Value) -> ir.Value:
        return op.Cast(value, to=ir.DataType.FLOAT)

    for node in list(model.graph):
        if node.op_type == "Shape":
            continue
        inputs = list(node.inputs)
        data = inputs if node.op_type in ("Add", "Concat") else inputs[:1]
        follows = node.op_type in _FOLLOWERS and node not in decode and all(value in halves for value in data)
        for index, value in enumerate(inputs):
            if node.name in layers and value is not None and value not in halves:
                node.replace_input_with(index, narrowed(value))
            elif node.name not in layers and not follows and value in halves:
                node.replace_input_with(index, widened(value))
        if node.name in layers or follows:
            halves.add(node.outputs[0])
