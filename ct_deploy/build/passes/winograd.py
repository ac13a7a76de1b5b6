"""Wide 3x3 convolutions with a quarter of the multiplications: Winograd's F(4x4, 3x3), in gathers and products.

The CPU engines already run a convolution at the arithmetic's limit, so only less arithmetic is faster.
"""

import functools
import math

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ct_deploy.build.graph import TO_NCHW, TO_NHWC, Writer, constant, ints, is_plain, operand, replace, weights_of

_TILE, _WINDOW = 4, 6
# The polynomials are evaluated at these points and at infinity.
_POINTS = (0, 1, -1, 0.5, -2)
# Below these the transforms, or reading kernels four times the size, cost what is saved.
_LEAST_CHANNELS, _LEAST_TILES = 128, 32
_USUAL_CANVAS = 512 * 512


def winograd(model: ir.Model) -> None:
    op = Writer(model.graph)
    from_kernel, from_window, to_tile = _transforms()

    @functools.cache
    def kernels(weight: ir.Value, inputs: int) -> ir.Value:
        """(36, inputs, outputs). The engine folds this as it loads, so the file does not grow."""
        taps = op.Reshape(op.Transpose(weight, perm=(2, 3, 1, 0)), [9, -1])
        return op.Reshape(op.MatMul(from_kernel, taps), [_WINDOW**2, inputs, -1])

    for conv in _worthwhile(model):
        weights = weights_of(conv)
        assert weights is not None
        outputs, inputs = weights[0].shape[:2]
        pixels = op.Transpose(operand(conv), perm=TO_NHWC)
        extent = op.Shape(pixels, start=1, end=3)
        in_windows, in_tiles = _places(op, extent)
        cells = op.Pad(op.Reshape(pixels, [0, -1, inputs]), [0, 0, 0, 0, 1, 0])  # the last cell is the padding's
        windows = op.MatMul(from_window, op.Reshape(op.Gather(cells, in_windows, axis=1), [0, _WINDOW**2, -1]))
        products = op.MatMul(op.Reshape(windows, [0, 0, -1, inputs]), kernels(operand(conv, 1), inputs), name=conv.name)
        tiles = op.Reshape(op.MatMul(to_tile, op.Reshape(products, [0, 0, -1])), [0, -1, outputs])
        result = op.Add(op.Gather(tiles, in_tiles, axis=1), weights[1])
        replace(conv.outputs[0], op.Transpose(result, perm=TO_NCHW))


def _transforms() -> list[NDArray[np.float32]]:
    """For a flattened kernel (36, 9), window (36, 36) and product (16, 36)."""

    def evaluation(terms: int) -> NDArray[np.float64]:
        return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])

    along_a_side = evaluation(3), np.linalg.inv(evaluation(_WINDOW)).T, evaluation(_TILE).T
    return [np.kron(matrix, matrix).astype(np.float32) for matrix in along_a_side]


def _places(op: Writer, extent: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Each window's cells in the flat map (6, 6, rows, columns), and each cell's place in the flat tiles (H, W)."""
    zero, one, tile = np.int64(0), np.int64(1), np.int64(_TILE)
    height, width = (op.Gather(extent, np.int64(axis)) for axis in (0, 1))
    rows, columns = (op.Div(op.Add(side, tile - 1), tile) for side in (height, width))
    cells, tiles = op.Mul(height, width), op.Mul(rows, columns)

    def reach(side: ir.Value, step: ir.Value | np.int64, shape: list[int]) -> ir.Value:
        """Along one side. A place outside the map gives at least `cells`."""
        places = op.Add(op.Range(zero, side, tile), np.arange(-1, _WINDOW - 1, dtype=np.int64)[:, None])
        inside = op.And(op.GreaterOrEqual(places, zero), op.Less(places, side))
        return op.Reshape(op.Where(inside, op.Mul(places, step), cells), shape)

    def landing(side: ir.Value, within: ir.Value, between: ir.Value | np.int64) -> ir.Value:
        places = op.Range(zero, side, one)
        return op.Add(op.Mul(op.Mod(places, tile), within), op.Mul(op.Div(places, tile), between))

    in_windows = op.Add(reach(height, width, [_WINDOW, 1, -1, 1]), reach(width, one, [1, _WINDOW, 1, -1]))
    down, across = landing(height, op.Mul(tiles, tile), columns), landing(width, tiles, one)
    return op.Min(in_windows, cells), op.Add(op.Unsqueeze(down, [1]), across)


def _worthwhile(model: ir.Model) -> list[ir.Node]:
    """Each map's cells are counted by following strides down from the canvas."""
    images = model.graph.inputs[0]
    sides = [side for side in (images.shape or ())[1:3] if isinstance(side, int)]
    cells: dict[ir.Value | None, float] = {images: math.prod(sides) if sides else _USUAL_CANVAS}
    chosen = []
    for node in model.graph:
        if (count := next((cells[value] for value in node.inputs if value in cells), None)) is None:
            continue
        shrinking = math.prod(ints(node, "strides"))
        scales = constant(node, 2) if node.op_type == "Resize" else None
        count *= shrinking if node.op_type == "ConvTranspose" else 1 / shrinking
        cells[node.outputs[0]] = count * (1 if scales is None else float(scales.prod()))
        if node.op_type == "Conv" and is_plain(node) and shrinking == 1 and (weights := weights_of(node)):
            keeps_its_size = weights[0].shape[2:] == (3, 3) and ints(node, "pads") == (1,) * 4
            if (
                keeps_its_size
                and math.prod(weights[0].shape[:2]) >= _LEAST_CHANNELS**2
                and count >= _LEAST_TILES * _TILE**2
            ):
                chosen.append(node)
    return chosen
