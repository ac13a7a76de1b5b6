import os
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import onnx_ir as ir
import pytest

from ct_deploy import DeployError, Detector
from ct_deploy.build import graph
from ct_deploy.build.lowering import layers_with_integer_kernels
from ct_deploy.measure.agreement import agreement
from ct_deploy.measure.evaluation import detect_all
from ct_deploy.runtime.artifacts import read_spec
from tests.support.helpers import assert_same, lit, python

# Not importorskip, which would import it with its telemetry on.
pytestmark = pytest.mark.skipif(find_spec("openvino") is None, reason="OpenVINO is not installed")


@pytest.mark.parametrize("model", ["toy.onnx", "toy-fixed.onnx"])
def test_it_gives_onnx_runtimes_boxes_to_every_thread(made, model):
    images = sorted((made / "val").iterdir())[:12]
    with (
        Detector(made / model) as usual,
        Detector(made / model, "openvino", 2) as detector,
        ThreadPoolExecutor(8) as pool,
    ):
        expected = usual.detect(images, 0.1)
        streamed = [found for _, found in detector.stream(images, 0.1)]
        threaded = pool.map(lambda image: detector.detect(image, 0.1), images * 4)
        for index, found in enumerate([*detector.detect(images, 0.1), *streamed, *threaded]):
            assert_same(found, expected[index % 12], pixels=0.01)


def test_the_last_cell_of_the_last_class_decodes_exactly_and_a_plateau_once(made):
    with Detector(made / "lamp80.onnx", "openvino") as detector:
        found = detector.detect(lit((512, 512), (127, 127)))
        assert (found.names, found.boxes.tolist()) == (["lamp 79"], [[502, 506, 512, 512]])
        assert len(detector.detect(lit((64, 64), (3, 3), (3, 4), (4, 3), (4, 4)))) == 1


def test_int8(made, command, tmp_path):
    command("build", made / "toy.onnx", "--engine", "openvino", "--calib", made / "calib")
    built, images = tmp_path / "models/toy.openvino-int8.onnx", sorted((made / "val").iterdir())
    assert read_spec(built).verdict.lowered_share > 0.95
    assert any(node.op_type == "ConvTranspose" for node in graph.load(built).graph)
    assert Detector(built).engine_name == "openvino"
    assert agreement(detect_all(built, images), detect_all(made / "toy.onnx", images)) > 96


def test_mistakes_name_their_cure(made, tmp_path):
    with pytest.raises(DeployError, match="runs on the CPU"):
        Detector(made / "toy.onnx", "openvino", device="cuda:0")
    with pytest.raises(DeployError, match="--engine openvino"):
        Detector(made / "toy-int8.onnx", "openvino")
    (tmp_path / "m.onnx").write_bytes((made / "toy.onnx").read_bytes()[100_000:])
    with pytest.raises(DeployError, match="copy it again"):
        Detector(tmp_path / "m.onnx", "openvino")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, and forks")
def test_in_someone_elses_process(made, tmp_path):
    code = """
    import os, signal, sys, time, numpy as np
    from ct_deploy import Detector
    sys.addaudithook(lambda event, _: event.startswith("socket.") and print(event))
    def megabytes():
        return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
    image, cpus = np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8), os.sched_getaffinity(0)
    detector = Detector(sys.argv[1], "openvino", threads=2)
    expected = detector.detect(image, 0).boxes
    assert "openvino_telemetry" not in sys.modules and "onnxruntime" not in sys.modules
    assert os.sched_getaffinity(0) == cpus

    time.sleep(0.1)
    start = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - start < 0.02

    sizes = [(32 * rows - 1, 32 * columns - 1) for rows in range(1, 60) for columns in range(1, 60 // rows + 1)]
    def churn(sizes):
        for size in sizes:
            detector.detect(np.zeros((*size, 3), np.uint8))
        return megabytes()
    before, after = churn(sizes[::-3]), churn(sizes)
    assert after < 1.15 * before, (before, after)

    if (child := os.fork()) == 0:
        signal.alarm(30)
        assert (detector.detect(image, 0).boxes == expected).all()
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0
    """
    assert python(code, made / "toy.onnx", env={"HOME": str(tmp_path), "PATH": os.environ["PATH"]}, cwd=tmp_path) == ""
    assert not list(tmp_path.iterdir())


def test_grouped_transposed_convolutions_stay_in_float(made):
    model = graph.load(made / "toy.onnx")
    node = next(node for node in model.graph if node.op_type == "ConvTranspose")
    assert node.name in layers_with_integer_kernels(model, {})
    node.attributes["group"] = ir.AttrInt64("group", 2)
    assert node.name not in layers_with_integer_kernels(model, {})
