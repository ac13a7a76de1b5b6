"""The FP16 and INT8 graphs, on the CPU and through TensorRT-RTX's real builder."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import onnx_ir as ir
import pytest

from ct_deploy.build import graph
from ct_deploy.build.builder import build
from ct_deploy.build.compiling import parsed
from ct_deploy.build.options import BuildOptions
from ct_deploy.build.passes.emulated_half import emulate_half
from ct_deploy.build.passes.half import to_half
from ct_deploy.export.exporter import export
from ct_deploy.measure.evaluation import detect_all, evaluate
from ct_deploy.runtime.artifacts import read_spec
from ct_deploy.runtime.engines.ort import new_session
from tests.support.helpers import EVERY_BUILD, lit, python


def test_the_emulation_really_rounds_and_overflows():
    images = ir.val("images", ir.DataType.FLOAT, [1, 1, 1, 3])
    body = ir.Graph([images], [], nodes=[], opset_imports={"": 20}, name="test")
    op = graph.Writer(body)
    body.outputs.append(op.Neg(op.Conv(images, np.full((1, 1, 1, 1), 10, np.float32), name="conv")))
    model = ir.Model(body, ir_version=10, metadata_props={graph.MAPS_KEY: "[]"})
    graph.apply(model, [lambda model: to_half(model, ["conv"]), emulate_half])
    [result] = new_session(graph.serialised(model), 1).run(None, {"images": np.float32([[[[1e4, 205, 409.75]]]])})
    assert (-result).ravel().tolist() == [np.inf, 2050, 4096]


@pytest.mark.parametrize(("precision", "least"), [("fp16", 99.5), ("int8", 95)])
def test_the_graphs_agree_with_fp32_but_not_exactly(made, prepared, tmp_path, precision, least):
    fp32 = build(made / "toy.onnx", tmp_path / "fp32.onnx", BuildOptions(size=(224, 192)))
    assert least < evaluate([prepared[precision]], made / "val", against=fp32, engine="ort")[0].agreement < 99.999


def test_a_lone_peak_in_the_last_place_decodes_exactly_in_fp16(made, tmp_path):
    options = BuildOptions("trt", size=(512, 512), prepare_only=True, min_agreement=0)
    cv2.imwrite(str(tmp_path / "a.png"), lit((512, 512), (127, 127)))
    [found] = detect_all(build(made / "lamp80.onnx", tmp_path / "m.onnx", options), [tmp_path / "a.png"], "ort")
    assert (found.boxes[0].tolist(), found.labels[0]) == ([502, 506, 512, 512], 79)


def test_layers_with_large_activations_stay_in_fp32_and_so_does_a_normalisation(made, tmp_path):
    model = graph.load(made / "toy.onnx")
    conv, op = next(node for node in model.graph if node.name == "neck.2.conv"), graph.Writer(model.graph)
    for index in 1, 2:
        conv.replace_input_with(index, op.constant(graph.constant(conv, index) * 1e5))
    relu = graph.sole_reader(conv.outputs[0], "Relu")
    ones = np.ones(32, np.float32)
    relu.replace_input_with(0, op.InstanceNormalization(conv.outputs[0], ones, 0 * ones))
    (tmp_path / "norm.onnx").write_bytes(graph.serialised(graph.tidy(model)))
    built = build(tmp_path / "norm.onnx", tmp_path / "m.onnx", BuildOptions("trt", size=(160, 160), prepare_only=True))
    weights = {node.name: graph.constant(node, 1).dtype for node in graph.load(built).graph if node.op_type == "Conv"}
    assert (weights["neck.2.conv"], weights["neck.4.conv"]) == (np.float32, np.float16)
    assert read_spec(built).verdict.value > 95
    assert read_spec(built).verdict.lowered_share < 0.99


def test_shapes_are_read_as_the_oldest_parser_can(prepared):
    body = graph.load(prepared["range"]).graph
    assert [node.op_type for node in body.inputs[0].consumers()] == ["Cast"]
    assert {len(node.attributes) for node in body if node.op_type == "Shape"} == {0}


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_the_layers_that_tensorrt_sees(rtx, prepared, precision):
    with parsed(prepared[precision].read_bytes()) as (_, network):
        layers = [network.get_layer(index) for index in range(network.num_layers)]
        kinds = Counter((layer.type.name, layer.get_output(0).dtype.name) for layer in layers)
        outputs = [network.get_output(index).dtype.name for index in range(network.num_outputs)]
        assert (network.get_input(0).dtype.name, outputs) == ("UINT8", ["FLOAT", "FLOAT", "INT32"])
    assert (kinds["CONVOLUTION", "HALF"], kinds["DECONVOLUTION", "HALF"], kinds["CONVOLUTION", "FLOAT"]) == (24, 3, 1)
    assert (kinds["TOPK", "FLOAT"], kinds["TOPK", "HALF"]) == (2, 0)
    quantised = 23 * 2 + 8 if precision == "int8" else 0  # inputs, weights, and the residual sums' other operands
    assert (kinds["QUANTIZE", "INT8"], kinds["DEQUANTIZE", "HALF"]) == (quantised, quantised)


@pytest.mark.parametrize("name", ["fp16", "int8", "range"])
def test_a_real_plan_is_plain_and_carries_its_spec(rtx, prepared, command, name):
    command("build", prepared[name], "-o", "m.plan", "--workspace", 512)
    Path("alone").mkdir()
    shutil.copy("m.plan", "alone/x")
    assert replace(read_spec("alone/x"), plan=None) == read_spec(prepared[name])
    assert "TensorRT-RTX" in command("inspect", "alone/x").out
    data = Path("m.plan").read_bytes()
    assert int.from_bytes(data[16:24], "little") == len(data)  # the header's own count: nothing before or after
    assert "TensorRT plan" in command("detect", "m.plan", "alone/x", "--engine", "ort", status=1).error


def test_one_step_from_the_export_prints_the_canvas(rtx, made, command):
    assert "one canvas: 96x96, the training size" in command("build", made / "toy.onnx", "--engine", "trt").err
    assert read_spec("models/toy.fp16.plan").framing.canvas == (96, 96)


def test_a_spec_too_long_for_the_plan_goes_beside_it(rtx, made, command):
    names = tuple(np.random.default_rng(label).bytes(60).hex() for label in range(80))
    spec = replace(read_spec(made / "lamp80.onnx"), class_names=names)
    Path("long.onnx").write_bytes(graph.serialised(graph.load(made / "lamp80.onnx"), spec))
    options = "--engine", "trt", "--size", "64x64", "--min-agreement", 0
    assert "Keep m.plan.json beside it" in command("build", "long.onnx", *options, "-o", "m.plan").err
    assert read_spec("m.plan").class_names == names
    Path("m.plan").write_bytes(b"another plan")
    assert "m.plan.json" in command("inspect", "m.plan", status=1).error


def test_a_prepared_file_is_finished_without_onnx_or_onnx_runtime(rtx, prepared, tmp_path):
    code = """
    import sys
    sys.modules.update(onnx=None, onnx_ir=None, onnxruntime=None, torch=None)
    from ct_deploy.cli import run
    assert run(["build", sys.argv[1]]) == 0
    """
    python(code, prepared["int8"], cwd=tmp_path)
    assert read_spec(tmp_path / "models/toy.int8.plan").precision == "int8"


def test_a_prepared_file_cannot_be_changed(prepared, command):
    assert "--precision cannot change it" in command("build", prepared["fp16"], "--precision", "int8", status=1).error


@pytest.mark.skipif(not EVERY_BUILD, reason="takes minutes; set CT_DEPLOY_TEST_EVERY_BUILD")
def test_a_trained_checkpoint_keeps_its_ap(outside_data, rtx, command):
    data = outside_data / "data/people"
    model = export(outside_data / "checkpoints/centernet_r18_people.pth", "m.onnx", size=(384, 384))
    graphs = [
        build(model, None, BuildOptions("trt", calib=calib, prepare_only=True)) for calib in (None, data / "train")
    ]
    fp32, fp16, int8 = (
        r.accuracy.ap for r in evaluate([model, *graphs], data / "val", data / "val.json", engine="ort")
    )
    assert fp16 >= fp32 - 0.1
    assert int8 >= fp32 - 0.5
    for path, precision in zip(graphs, ["fp16", "int8"], strict=True):
        assert json.loads(command("inspect", build(path), "--json", "-").out)[0]["precision"] == precision
