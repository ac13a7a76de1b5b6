"""Run a head only at the cells where the decode reads it."""

import functools

import numpy as np
import onnx_ir as ir

from ct_deploy.build.graph import TO_NHWC, Writer, ints, is_plain, made_by, operand, replace, sole_reader, weights_of


def read_heads_at_peaks(model: ir.Model) -> None:
    """Move a gather of K cells above the convolutions that only it reads, which become matrix products.

    It passes 1x1 convolutions and ReLUs, and at most one wider convolution, whose input is gathered in patches.
    A map that anything else reads stays dense.
    """
    op = Writer(model.graph)
    patches = functools.cache(functools.partial(_patches, op))  # heads on the same features share theirs
    for gather in list(model.graph):
        if (read := _cell_read(gather)) is None or not (head := _head(read[0])):
            continue
        first = weights_of(head[0])
        assert first is not None
        rows = patches(operand(head[0]), read[1], first[0].shape[2], first[0].shape[1])
        for layer in head:
            if weights := weights_of(layer):
                matrix = weights[0].transpose(2, 3, 1, 0).reshape(-1, len(weights[0]))
                rows = op.Add(op.MatMul(rows, matrix, name=layer.name), weights[1])
            else:
                rows = op.Relu(rows)
        replace(gather.outputs[0], op.Transpose(rows, perm=(0, 2, 1)))


def _cell_read(node: ir.Node) -> tuple[ir.Value, ir.Value] | None:
    """The map (N, C, H, W) and the cells (N, 1, K), if `node` reads every channel of a map at those cells."""
    if node.op_type != "GatherElements" or node.attributes.get_int("axis", 0) != 2:
        return None
    flatten, expand = made_by(operand(node, 0), "Reshape"), made_by(operand(node, 1), "Expand")
    if flatten is None or expand is None or sole_reader(flatten.outputs[0], "GatherElements") is None:
        return None
    dense, cells = operand(flatten), operand(expand)
    shapes = dense.shape, flatten.outputs[0].shape, node.outputs[0].shape
    if not all(shapes) or len({shape[1] for shape in shapes if shape}) != 1 or sole_reader(dense, "Reshape") is None:
        return None
    return (dense, cells) if cells.shape is not None and len(cells.shape) == 3 and cells.shape[1] == 1 else None


def _head(dense: ir.Value) -> list[ir.Node]:
    """The layers that lead to `dense` and can run on single cells, starting with a convolution."""
    layers: list[ir.Node] = []
    while (node := made_by(dense, "Conv", "Relu")) and len(dense.consumers()) == 1 and not dense.is_graph_output():
        side = 1 if node.op_type == "Relu" else _window(node)
        if side:
            layers.insert(0, node)
        if side != 1:
            break
        dense = operand(node)
    while layers and layers[0].op_type != "Conv":
        del layers[0]
    return layers


def _window(conv: ir.Node) -> int:
    """The side of the kernel if the convolution keeps the map's size, else 0."""
    weights = weights_of(conv)
    if weights is None or not is_plain(conv) or ints(conv, "strides", (1, 1)) != (1, 1):
        return 0
    height, width = weights[0].shape[2:]
    return width if height == width and width % 2 and ints(conv, "pads", (0,) * 4) == (width // 2,) * 4 else 0


def _patches(op: Writer, features: ir.Value, cells: ir.Value, side: int, channels: int) -> ir.Value:
    """The side x side neighbourhood of each cell as a row (N, K, side * side * C), with zeros beyond the map."""
    channels_last = op.Transpose(features, perm=TO_NHWC)
    extent = op.Shape(channels_last, start=1, end=3)
    width = op.Gather(extent, [1])
    places = op.Reshape(cells, [0, -1, 1, 1])
    rows = op.Div(places, width)
    centres = op.Concat(rows, op.Sub(places, op.Mul(rows, width)), axis=3)
    taps = op.Add(centres, np.indices((side, side), np.int64).reshape(2, -1).T - side // 2)  # (N, K, taps, 2)
    nearest = op.Min(op.Max(taps, [0]), op.Sub(extent, [1]))
    inside = op.ReduceMin(op.Cast(op.Equal(taps, nearest), to=ir.DataType.FLOAT), [3])
    gathered = op.GatherND(channels_last, nearest, batch_dims=1)
    return op.Reshape(op.Mul(gathered, inside), [0, 0, side * side * channels])
