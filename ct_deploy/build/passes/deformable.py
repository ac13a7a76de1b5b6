"""DeformConv for engines that lack it: sample each tap, then apply the weights as a 1x1 convolution."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from ct_deploy.build.graph import TO_NCHW, TO_NHWC, Writer, constant, ints, is_plain, operand, replace
from ct_deploy.runtime.engines.ort import has_deform_conv
from ct_deploy.runtime.errors import DeployError

_Sampler: TypeAlias = Callable[[Writer, ir.Value, ir.Value, ir.Value, int], ir.Value]
"""Features (N, C, H, W), places (N, 9, H, W, 2) as (y, x), a mask (N, 9, H, W) and C give taps (N, 9 C, H, W)."""

_FLOAT = ir.DataType.FLOAT


def deformable_to_grid_sample(model: ir.Model) -> None:
    """For TensorRT, which would need a plugin. The sampling stays in FP32, where a place is exact."""
    _lower(model, _by_grid_sample, taps_first=False)


def deformable_to_gathers(model: ir.Model) -> None:
    """For a CPU, where GridSample takes four times as long."""
    _lower(model, _by_gathers, taps_first=True)


def runnable_here(model: ir.Model) -> None:
    """Lower DeformConv only if the installed ONNX Runtime lacks the kernel, which is the fastest form."""
    if not has_deform_conv():
        deformable_to_gathers(model)


def _lower(model: ir.Model, sample: _Sampler, taps_first: bool) -> None:
    op = Writer(model.graph)
    for node in [node for node in model.graph if node.op_type == "DeformConv"]:
        weight = constant(node, 1)
        geometry = ints(node, "strides", (1, 1)), ints(node, "pads"), node.attributes.get_int("offset_group", 1)
        if weight is None or weight.shape[2:] != (3, 3) or geometry != ((1, 1), (1,) * 4, 1) or not is_plain(node):
            raise DeployError(f"{node.name} is not a 3x3 DeformConv of stride 1 and one group, so it cannot be built.")
        features, _, offsets, bias, mask = (*node.inputs, None, None)[:5]
        assert features is not None
        extent = op.Shape(features, start=2)
        per_tap = op.Reshape(offsets, op.Concat([0, 9, 2], extent, axis=0))
        taps = (np.indices((3, 3), np.float32).reshape(2, 9).T - 1).reshape(9, 1, 1, 2)
        places = op.Add(op.Add(op.Transpose(per_tap, perm=(0, 1, 3, 4, 2)), taps), _cells(op, extent))
        mask = mask or op.Expand(np.float32(1), op.Shape(places, end=4))
        matrix = (weight.transpose(0, 2, 3, 1) if taps_first else weight).reshape(len(weight), -1, 1, 1)
        sampled = sample(op, operand(node), places, mask, weight.shape[1])
        replace(node.outputs[0], op.Conv(sampled, matrix, *filter(None, [bias]), name=node.name))


def _cells(op: Writer, extent: ir.Value) -> ir.Value:
    """Each cell's own (y, x), as (H, W, 2)."""
    rows, columns = (
        op.Cast(op.Range(np.int64(0), op.Gather(extent, np.int64(axis)), np.int64(1)), to=_FLOAT) for axis in (0, 1)
    )
    down = op.Mul(op.Reshape(rows, [-1, 1, 1]), np.array([1, 0], np.float32))
    return op.Add(down, op.Mul(op.Reshape(columns, [1, -1, 1]), np.array([0, 1], np.float32)))


def _by_grid_sample(op: Writer, features: ir.Value, places: ir.Value, mask: ir.Value, channels: int) -> ir.Value:
    extent = op.Shape(features, start=2)
    width = op.Gather(extent, [1])
    # Without align_corners, which could not express a map one cell wide.
    unit = op.Div(op.Add(places, np.float32(0.5)), op.Mul(op.Cast(extent, to=_FLOAT), np.float32(0.5)))
    grid = op.Reshape(op.Gather(op.Sub(unit, np.float32(1)), [1, 0], axis=4), op.Concat([0, -1], width, [2], axis=0))
    taps = op.GridSample(features, grid, align_corners=0, padding_mode="zeros")  # (N, C, 9 H, W)
    masked = op.Mul(taps, op.Reshape(mask, op.Concat([0, 1, -1], width, axis=0)))
    return op.Reshape(masked, op.Concat([0, 9 * channels], extent, axis=0))


def _by_gathers(op: Writer, features: ir.Value, places: ir.Value, mask: ir.Value, channels: int) -> ir.Value:
    extent = op.Shape(features, start=2)
    # With a border of zeros, one cell before and two after, every place clamped to [-1, side] has four neighbours.
    bordered = op.Pad(op.Transpose(features, perm=TO_NHWC), [0, 1, 1, 0, 0, 2, 2, 0])
    places = op.Transpose(places, perm=(0, 2, 3, 1, 4))  # (N, H, W, 9, 2)
    places = op.Add(op.Min(op.Max(places, np.float32(-1)), op.Cast(extent, to=_FLOAT)), np.float32(1))
    corner = op.Floor(places)
    beyond, index = op.Sub(places, corner), op.Cast(corner, to=ir.DataType.INT64)
    strength = op.Unsqueeze(op.Transpose(mask, perm=TO_NHWC), [4])
    parts = []
    for step in np.indices((2, 2)).reshape(2, 4).T:
        nearness = op.ReduceProd(op.Abs(op.Sub(beyond, (1 - step).astype(np.float32))), [4])
        values = op.GatherND(bordered, op.Add(index, step.tolist()), batch_dims=1)
        parts.append(op.Mul(values, op.Mul(nearness, strength)))
    return op.Transpose(op.Reshape(op.Sum(*parts), [0, 0, 0, 9 * channels]), perm=TO_NCHW)
