"""Fold batch normalisation into the convolution before it."""

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ct_deploy.build.graph import Writer, constant, operand, replace, sole_reader

_BIAS_INPUT = {"Conv": 2, "ConvTranspose": 2, "DeformConv": 3}


def fold_batch_norm(model: ir.Model) -> None:
    """Scaled weights are computed as they are written out, so a large network is not held twice.

    onnxsim would hold it several times, and knows no DeformConv. A grouped ConvTranspose stays as it is.
    """
    op = Writer(model.graph)
    for conv in list(model.graph):
        norm = sole_reader(conv.outputs[0], "BatchNormalization") if conv.op_type in _BIAS_INPUT else None
        if norm is None or (weight := constant(conv, 1)) is None:
            continue
        index, transposed = _BIAS_INPUT[conv.op_type], conv.op_type == "ConvTranspose"
        has_bias = len(conv.inputs) > index and conv.inputs[index] is not None
        found = [constant(conv, index) if has_bias else np.zeros(1), *(constant(norm, part) for part in range(1, 5))]
        numbers = [array.astype(np.float64) for array in found if array is not None]
        if len(numbers) < len(found) or (transposed and conv.attributes.get_int("group", 1) > 1):
            continue
        bias, gain, shift, mean, variance = numbers
        gain = gain / np.sqrt(variance + norm.attributes.get_float("epsilon", 1e-5))
        along_outputs = gain.astype(np.float32).reshape(-1, *[1] * (weight.ndim - 1 - transposed))
        conv.resize_inputs(max(len(conv.inputs), index + 1))
        conv.replace_input_with(1, op.constant(_product(weight, along_outputs)))
        conv.replace_input_with(index, op.constant(((bias - mean) * gain + shift).astype(np.float32)))
        replace(norm.outputs[0], operand(norm))


def _product(weight: NDArray[np.float32], gain: NDArray[np.float32]) -> ir.LazyTensor:
    return ir.LazyTensor(lambda: ir.tensor(weight * gain), ir.DataType.FLOAT, ir.Shape(weight.shape))
