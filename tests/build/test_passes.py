"""Each pass keeps the function where its rule applies, and changes nothing where it does not."""

import json

import numpy as np
import onnx_ir as ir
import pytest

from ct_deploy.build.graph import MAPS_KEY, TO_NCHW, Writer, apply, serialised, tidy
from ct_deploy.build.passes.channels_last_heads import finish_heads_channels_last
from ct_deploy.build.passes.input_scaling import fold_input_scaling
from ct_deploy.build.passes.integer_stem import stem_on_bytes
from ct_deploy.build.passes.sparse_heads import read_heads_at_peaks
from ct_deploy.build.passes.subpixel import transposed_to_subpixel
from ct_deploy.build.passes.weight_rounding import _round_kernels
from ct_deploy.build.passes.winograd import winograd
from ct_deploy.runtime.engines.ort import new_session

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.integers(0, 256, (2, 12, 20, 3), np.uint8)


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def model_of(body):
    images = ir.val("images", ir.DataType.UINT8, ["batch", 12, 20, 3])
    graph = ir.Graph([images], [], nodes=[], opset_imports={"": 20}, name="test")
    op = Writer(graph)
    graph.outputs.append(body(op, op.Transpose(op.Cast(images, to=ir.DataType.FLOAT), perm=TO_NCHW)))
    model = tidy(ir.Model(graph, ir_version=10, metadata_props={MAPS_KEY: json.dumps([graph.outputs[0].name])}))
    ir.passes.common.ShapeInferencePass()(model)
    return model


def check(rewrite, body, applies):
    model = model_of(body)
    before, operators = (
        new_session(serialised(model), 1).run(None, {"images": IMAGES})[0],
        [n.op_type for n in model.graph],
    )
    after = new_session(serialised(apply(model, [rewrite])), 1).run(None, {"images": IMAGES})[0]
    np.testing.assert_allclose(after, before, atol=1e-5 * np.abs(before).max())
    assert ([node.op_type for node in model.graph] != operators) == applies


def stem(side, stride=2, pad=None, relu=True):
    def body(op, planes):
        mean, std = (np.array(values, np.float32).reshape(1, 3, 1, 1) for values in ([124, 116, 104], [58, 20, 7]))
        normalised = op.Div(op.Sub(op.Gather(planes, [1, 2, 0], axis=1), mean), std)
        pads = (side // 2 if pad is None else pad,) * 4
        result = op.Conv(normalised, normal(5, 3, side, side), normal(5), strides=(stride, stride), pads=pads)
        return op.Relu(result) if relu else result

    return body


def test_input_scaling_folds_into_the_stem():
    check(fold_input_scaling, stem(3), applies=True)


def test_input_scaling_stays_where_two_layers_read_it():
    def body(op, planes):
        scaled = op.Div(planes, np.float32(2))
        return op.Add(op.Conv(scaled, normal(3, 3, 1, 1)), scaled)

    check(fold_input_scaling, body, applies=False)


@pytest.mark.parametrize(
    ("body", "applies"),
    [
        (stem(3), True),
        (stem(5, relu=False), True),
        (stem(7), True),
        (stem(7, stride=1), False),
        (stem(3, pad=0), False),
    ],
)
def test_stem_on_bytes(body, applies):
    check(stem_on_bytes, body, applies)


@pytest.mark.parametrize(
    ("side", "pad", "group", "relu", "applies"),
    [
        (4, 1, 1, True, True),
        (4, 1, 1, False, True),
        (4, 0, 1, True, False),
        (2, 0, 1, True, False),
        (4, 1, 3, True, False),
    ],
)
def test_subpixel(side, pad, group, relu, applies):
    def body(op, planes):
        weight, bias = normal(3, 6 // group, side, side), normal(6)
        result = op.ConvTranspose(planes, weight, bias, strides=(2, 2), pads=(pad,) * 4, group=group)
        return op.Relu(result) if relu else result

    check(transposed_to_subpixel, body, applies)


@pytest.mark.parametrize(("side", "applies"), [(1, True), (3, False)])
def test_heads_channels_last(side, applies):
    check(finish_heads_channels_last, lambda op, planes: op.Conv(planes, normal(5, 3, side, side), normal(5)), applies)


@pytest.mark.parametrize(("side", "shared"), [(1, False), (3, False), (5, False), (3, True)])
def test_sparse_heads_at_corners_and_edges(side, shared):
    def body(op, planes):
        hidden = op.Relu(op.Conv(planes, normal(4, 3, side, side), normal(4), pads=(side // 2,) * 4))
        dense = op.Conv(hidden, normal(2, 4, 1, 1), normal(2))
        cells = np.array([[[0, 19, 20, 130, 239]], [[220, 39, 1, 238, 130]]])
        read = op.GatherElements(op.Reshape(dense, [2, 2, 240]), op.Expand(cells, [2, 2, 5]), axis=2)
        return op.Add(read, op.ReduceMean(dense, keepdims=0)) if shared else read

    check(read_heads_at_peaks, body, applies=not shared)


def test_a_kernels_rounding_errors_cancel_and_stay_in_range():
    exact = RANDOM.uniform(-64, 64, (20, 30, 3, 3)).astype(np.float32)
    exact[:, :, 0, 0], exact[:, :, 0, 1] = 0, 64
    steps = _round_kernels(exact, 64)
    assert np.abs((steps - exact).sum(axis=(2, 3))).max() <= 0.5001
    assert np.abs(steps - exact).max() < 1
    assert np.abs(steps).max() == 64
    assert not steps[:, :, 0, 0].any()


def wide(channels=128, **geometry):
    def body(op, planes):
        features = op.Conv(planes, normal(channels, 3, 1, 1))
        return op.Conv(features, normal(130, channels, 3, 3), normal(130), **({"pads": (1,) * 4} | geometry))

    return body


@pytest.mark.parametrize("size", [(1, 1), (4, 8), (5, 23), (30, 7)])
def test_winograd_at_any_size(size):
    model, images = model_of(wide()), RANDOM.integers(0, 256, (2, *size, 3), np.uint8)
    model.graph.inputs[0].shape = ir.Shape(["batch", "height", "width", 3])
    for node in model.graph:
        node.outputs[0].shape = None
    before, after = (
        new_session(serialised(apply(model, passes)), 1).run(None, {"images": images})[0] for passes in ([], [winograd])
    )
    assert [node.op_type for node in model.graph].count("Conv") == 1
    np.testing.assert_allclose(after, before, atol=2e-5 * np.abs(before).max())


def test_winograd_leaves_what_it_would_slow_or_cannot_do(monkeypatch):
    check(winograd, wide(), applies=False)  # the map is small
    monkeypatch.setattr("ct_deploy.build.passes.winograd._LEAST_TILES", 1)
    for body in wide(channels=16), wide(strides=(2, 2)), wide(dilations=(2, 2)), wide(pads=(0, 1, 0, 1)):
        check(winograd, body, applies=False)
