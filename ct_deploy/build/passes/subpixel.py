"""Transposed convolutions as ordinary ones."""

import numpy as np
import onnx_ir as ir

from ct_deploy.build.graph import TO_NCHW, TO_NHWC, Writer, ints, is_plain, operand, replace, sole_reader, weights_of


def transposed_to_subpixel(model: ir.Model) -> None:
    """Rewrite each 4x4, stride 2, pad 1 ConvTranspose as a 2x2 Conv with four times the channels, and a shuffle.

    ONNX Runtime has no fast transposed convolution. The shuffle is written channels-last, where its INT8 kernels
    work, and after the ReLU, so that the ReLU still fuses. Other transposed convolutions stay as they are.
    """
    op = Writer(model.graph)
    for node in list(model.graph):
        weights = weights_of(node) if node.op_type == "ConvTranspose" else None
        if weights is None or not _doubles(node) or weights[0].shape[2:] != (4, 4):
            continue
        inputs, outputs = weights[0].shape[:2]
        # Output pixel 2i + a - 1 reads input i - 1 + t through tap a + 2 (1 - t), for a and t in 0, 1.
        by_phase = weights[0].reshape(inputs, outputs, 2, 2, 2, 2)[:, :, ::-1, :, ::-1, :]  # in, out, ty, ay, tx, ax
        weight = by_phase.transpose(3, 5, 1, 0, 2, 4).reshape(4 * outputs, inputs, 2, 2)
        phases = op.Conv(operand(node), weight, np.tile(weights[1], 4), pads=(1, 1, 1, 1), name=node.name)
        relu = sole_reader(node.outputs[0], "Relu")
        phases = op.Transpose(op.Relu(phases) if relu else phases, perm=TO_NHWC)  # (N, H + 1, W + 1, 4 C)
        rows = op.Transpose(op.Reshape(phases, [0, 0, 0, 2, 2 * outputs]), perm=(0, 1, 3, 2, 4))
        sides = op.Mul(op.Gather(op.Shape(rows), [1, 3]), [2, 2])
        pixels = op.Reshape(rows, op.Concat([0], sides, [outputs], axis=0))
        cropped = op.Slice(pixels, [1, 1], [-1, -1], [1, 2])
        replace((relu or node).outputs[0], op.Transpose(cropped, perm=TO_NCHW))


def _doubles(node: ir.Node) -> bool:
    geometry = ints(node, "strides"), ints(node, "pads"), ints(node, "output_padding", (0, 0))
    return is_plain(node) and geometry == ((2, 2), (1, 1, 1, 1), (0, 0)) and "output_shape" not in node.attributes
