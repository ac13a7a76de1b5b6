"""An FP16 graph for a CPU to measure. ONNX Runtime's CPU provider would silently compute it in FP32."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from ct_deploy.build.graph import Writer, apply, constant, serialised, sole_reader
from ct_deploy.runtime.spec import Spec

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT
_EXACT = ("Concat", "DequantizeLinear", "MaxPool", "Relu", "Reshape", "Slice", "Transpose")


def write_emulated(model: ir.Model, spec: Spec, path: Path) -> Path:
    path.write_bytes(serialised(apply(model.clone(), [emulate_half]), replace(spec, precision="fp32")))
    return path


def emulate_half(model: ir.Model) -> None:
    """Compute in FP32, and round each result that was FP16 by a cast there and back, so that it can overflow.

    A GPU's FP16 kernels may also accumulate in FP16, and fused ones round less often; neither is modelled.
    """
    common.ShapeInferencePass(check_type=True, strict_mode=True, data_prop=False)(model)
    op = Writer(model.graph)
    nodes = list(model.graph)
    rounded = [node for node in nodes if node.outputs[0].dtype == _HALF and node.op_type not in _EXACT]
    for value in model.graph.initializers.values():
        if value.dtype == _HALF and value.const_value is not None:
            value.const_value = ir.tensor(value.const_value.numpy().astype(np.float32))
            value.type = ir.TensorType(_FLOAT)  # a new object, since a cloned model shares the old one
    for node in nodes:
        if node.outputs[0].dtype == _HALF:
            node.outputs[0].type = ir.TensorType(_FLOAT)
        if node.op_type == "Cast" and node.attributes.get_int("to") == _HALF:
            node.attributes["to"] = ir.AttrInt64("to", _FLOAT)
        if node.op_type == "QuantizeLinear":
            _fold_weights(op, node)
    for node in rounded:
        readers = list(node.outputs[0].uses())
        result = op.Cast(op.Cast(node.outputs[0], to=_HALF), to=_FLOAT)
        for reader, index in readers:
            reader.replace_input_with(index, result)


def _fold_weights(op: Writer, quantise: ir.Node) -> None:
    """Symmetric Q/DQ on a constant, done once and not in every run. Any other stays."""
    weight, scales = constant(quantise, 0), constant(quantise, 1)
    dequantise = sole_reader(quantise.outputs[0], "DequantizeLinear")
    if weight is None or scales is None or dequantise is None:
        return
    scales = scales.reshape(-1, 1, 1, 1)
    dequantise.outputs[0].replace_all_uses_with(op.constant((weight / scales).round().clip(-128, 127) * scales))
