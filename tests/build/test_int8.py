import shutil
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest

from ct_deploy import Detector
from ct_deploy.build import graph
from ct_deploy.build.calibration import calibrate
from ct_deploy.build.lowering import lowerable_layers
from ct_deploy.build.passes.int8_cpu import quantise_for_cpu
from ct_deploy.build.recipes import recipe_for
from ct_deploy.measure.agreement import agreement
from ct_deploy.measure.evaluation import detect_all
from ct_deploy.runtime.artifacts import read_spec
from ct_deploy.runtime.engines.ort import import_onnxruntime, session_options
from ct_deploy.runtime.images import load_image
from tests.support.helpers import lit, python

REWRITES = [*recipe_for("ort", "int8").optional]


def quantised(source, target, images, **options):
    spec, model = read_spec(source), graph.apply(graph.load(source), REWRITES)
    calibration = calibrate(model, [spec.framing.frame(image)[0] for image in images], threads=1)
    graph.apply(model, [partial(quantise_for_cpu, calibration=calibration, layers=lowerable_layers(model), **options)])
    target.write_bytes(graph.serialised(model, spec))
    return target


def test_the_decode_and_the_heads_last_layers_are_in_float(made):
    model = graph.load(made / "toy-int8.onnx")
    decode = graph.decode_nodes(model)
    assert {"TopK", "MaxPool"} <= {node.op_type for node in decode}
    assert "QuantizeLinear" not in {node.op_type for node in decode}
    # The patches for the size and offset heads are gathered from the features' integers.
    assert {graph.operand(node).producer().op_type for node in decode if node.op_type == "DequantizeLinear"} == {
        "GatherND"
    }
    last = next(node for node in model.graph if node.name == "heads.heatmap.2")
    assert graph.constant(last, 1).dtype == np.float32


def test_onnx_runtime_runs_it_all_on_integers_with_no_conversions_between(made, tmp_path):
    options = session_options(1)
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    import_onnxruntime().InferenceSession(made / "toy-int8.onnx", options)
    counts = Counter(node.op_type for node in onnx.load(tmp_path / "optimised.onnx").graph.node)
    assert (counts["QLinearConv"], counts["QLinearAdd"], counts["DequantizeLinear"]) == (27, 8, 2)
    assert not counts["QuantizeLinear"] + counts["Conv"] + counts["ConvTranspose"]


def test_a_lone_peak_in_the_last_place_decodes_exactly(made, tmp_path):
    image = lit((512, 512), (127, 127))
    with Detector(quantised(made / "lamp80.onnx", tmp_path / "m.onnx", [image])) as detector:
        found = detector.detect(image)
    assert (found.boxes.tolist(), found.labels.tolist()) == ([[502, 506, 512, 512]], [79])


@pytest.mark.skipif(
    not shutil.which("valgrind") or "vnni" not in Path("/proc/cpuinfo").read_text(),
    reason="needs valgrind, and a CPU with VNNI to compare with",
)
def test_a_cpu_without_vnni_gives_the_same_scores_where_full_range_weights_would_not(made, tmp_path):
    images = [load_image(path) for path in sorted((made / "calib").iterdir())[:8]]
    models = [made / "toy-int8.onnx", quantised(made / "toy.onnx", tmp_path / "full.onnx", images, weight_limit=127)]
    np.save(tmp_path / "canvas.npy", np.pad(images[0][:96, :96], ((0, 0), (0, 32), (0, 0)), constant_values=255)[None])
    code = """
    import os, sys
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import numpy, onnxruntime
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    feed = {"images": numpy.load("canvas.npy")}
    numpy.save(sys.argv[1], [onnxruntime.InferenceSession(m, options).run(["scores"], feed)[0] for m in sys.argv[2:]])
    """
    python(code, "avx2.npy", *models, launcher=["valgrind", "--tool=none", "-q"], cwd=tmp_path)  # it hides AVX-512
    python(code, "vnni.npy", *models, cwd=tmp_path)
    ours, full_range = np.abs(np.load(tmp_path / "avx2.npy") - np.load(tmp_path / "vnni.npy")).max(axis=(1, 2))
    assert ours < 1e-4 < full_range / 10


@pytest.mark.parametrize(
    "floats", [["backbone.conv1"], ["backbone.layer2.0.conv2", "neck.3.conv"], ["heads.heatmap.0"]]
)
def test_any_layers_can_stay_in_float(made, tmp_path, floats):
    spec, model = read_spec(made / "toy.onnx"), graph.load(made / "toy.onnx")
    graph.apply(model, REWRITES)
    images = sorted((made / "val").iterdir())[:8]
    calibration = calibrate(model, [spec.framing.frame(load_image(image))[0] for image in images], threads=1)
    layers = set(lowerable_layers(model)) - set(floats)
    assert len(layers) == 27 - len(floats)
    graph.apply(model, [partial(quantise_for_cpu, calibration=calibration, layers=layers)])
    (tmp_path / "m.onnx").write_bytes(graph.serialised(model, spec))
    assert agreement(detect_all(tmp_path / "m.onnx", images), detect_all(made / "toy.onnx", images)) > 96
