"""Running plans, against the strict stand-in."""

import contextlib
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

from ct_deploy import DeployError, Detector
from ct_deploy.build import graph
from ct_deploy.build.builder import build
from ct_deploy.build.compiling import compile_plan
from ct_deploy.build.options import BuildOptions
from ct_deploy.measure.evaluation import detect_all
from ct_deploy.runtime.artifacts import plan_name, read_spec
from ct_deploy.runtime.cuda.gpu import Gpu
from ct_deploy.runtime.engines import ort
from ct_deploy.runtime.reporter import Reporter
from tests.support.helpers import ROOT, assert_same, lit, python


@pytest.fixture(scope="module")
def pictures(made):
    return [cv2.imread(str(path)) for path in sorted((made / "val").iterdir())[:6]]


@pytest.fixture
def plan(standin, prepared, tmp_path):
    return build(prepared["fp16"], tmp_path / "fp16.plan")


@pytest.fixture
def ranged(standin, prepared, tmp_path):
    return build(prepared["range"], tmp_path / "range.plan")


def test_frames_replay_one_graph_in_buffers_made_once(made, standin, plan, prepared, pictures):
    with Detector(plan) as detector:
        standin.machine.calls.clear()
        found = detector.detect(pictures, threshold=0)
    for one, expected in zip(
        found, detect_all(prepared["fp16"], sorted((made / "val").iterdir())[:6], "ort"), strict=True
    ):
        assert_same(one, expected)
    calls = standin.machine.calls
    assert (calls["cudaGraphInstantiate"], calls["cudaGraphLaunch"], calls["cudaMalloc"]) == (1, 5, 0)


@pytest.mark.parametrize("count", [1, 3, 4, 5])
def test_batches_and_changing_shapes_equal_single_runs(made, ranged, pictures, count):
    images = [cv2.resize(image, (150, 120)) for image in pictures[:count]] + pictures[:3]
    with Detector(ranged) as detector, Detector(made / "toy.onnx") as reference:
        for _ in range(3):
            for image, found in zip(images, detector.detect(images, 0.1), strict=True):
                assert_same(found, reference.detect(image, 0.1))


@pytest.mark.parametrize("size", [(300, 100), (20, 20)])
def test_a_shape_outside_the_profile(ranged, size):
    with Detector(ranged) as detector, pytest.raises(DeployError, match=r"64x64 to 256x224.*--max-size"):
        detector.detect(np.zeros((size[1], size[0], 3), np.uint8))


def test_load_on_one_thread_and_call_from_eight(standin, plan, pictures):
    with Detector(plan, contexts=3) as detector, ThreadPoolExecutor(8) as pool:
        standin.machine.calls.clear()
        expected = detector.detect(pictures)
        for index, found in enumerate(pool.map(detector.detect, pictures * 8)):
            assert_same(found, expected[index % 6])
        assert standin.machine.calls["create_execution_context"] == 2


def test_warming_up_leaves_nothing_for_traffic_to_do(standin, plan, pictures):
    with Detector(plan) as detector, ThreadPoolExecutor(4) as pool:
        detector.warm_up()
        standin.machine.calls.clear()
        list(pool.map(detector.detect, pictures))
        calls = standin.machine.calls
        assert (calls["cudaGraphLaunch"], calls["cudaMalloc"], calls["cudaStreamBeginCapture"]) == (6, 0, 0)


def test_the_callers_own_context_is_left_current(standin, plan, pictures):
    standin.machine.contexts().append("pycuda's")
    assert len(Detector(plan).detect(pictures[0]))  # never closed: dropping it must free the memory too
    assert standin.machine.contexts() == ["pycuda's"]


@pytest.mark.parametrize(("size", "downloads"), [((224, 192), 0), ((151, 180), 0), ((400, 300), 3)])
def test_a_frame_on_the_gpu_gives_the_same_boxes(standin, plan, pictures, size, downloads):
    image = cv2.resize(pictures[0], size)
    with Detector(plan) as detector:
        expected, _ = detector.detect([image, pictures[1]], 0.1)
        for gpu in 0, 0, 1:
            assert_same(detector.detect(standin.machine.GpuArray(image, gpu), 0.1), expected)
        assert standin.machine.calls["cudaMemcpy2D"] == downloads
        with pytest.raises(DeployError, match="uint8"):
            detector.detect(standin.machine.GpuArray(image.astype(np.float32)))


def test_an_engine_that_cannot_be_captured_still_runs(standin, plan, pictures, caplog):
    standin.trt._settings["capturable"] = False
    with Detector(plan) as detector:
        first, *_, last = detector.detect([pictures[0]] * 6)
    assert_same(last, first)
    assert caplog.text.count("without a CUDA graph") == 1


def test_an_overflow_is_an_error_and_not_an_empty_result(standin, made, tmp_path):
    plan = tmp_path / "m.plan"
    prepared = build(made / "lamp1.onnx", tmp_path / "m.onnx", BuildOptions("trt", size=(64, 64), prepare_only=True))
    model = graph.load(prepared)
    stem, op = next(node for node in model.graph if node.op_type == "Conv"), graph.Writer(model.graph)
    weight = graph.constant(stem, 1).copy()
    weight[3, 1] = 17  # an unused channel, which passes FP16's range only on a wholly green cell
    stem.replace_input_with(1, op.constant(weight))
    prepared.write_bytes(graph.serialised(graph.tidy(model)))
    with Gpu(0).current():
        spec = replace(read_spec(prepared), plan="test")
        plan.write_bytes(compile_plan(prepared.read_bytes(), spec, plan_name(spec), BuildOptions(), Reporter()))
    with Detector(plan) as detector:
        assert len(detector.detect(lit((64, 64), (3, 3)))) == 1
        with pytest.raises(DeployError, match="overflows FP16"):
            detector.detect(lit((64, 64), (3, 3)) + lit((64, 64), (9, 9), colour=(0, 255, 0)))


def test_closing_during_a_call_lets_it_finish(standin, plan, pictures, monkeypatch):
    """As a signal handler would, on the calling thread."""
    detector, runtime = Detector(plan), sys.modules["cuda.bindings.runtime"]
    wait = runtime.cudaStreamSynchronize
    monkeypatch.setattr(runtime, "cudaStreamSynchronize", lambda stream: detector.close() or wait(stream))
    assert len(detector.detect(pictures[0]))
    assert not standin.machine.device_memory


@pytest.mark.parametrize("fault", ["truncated", "version", "gpu"])
def test_a_foreign_or_truncated_plan_says_how_to_rebuild(standin, plan, monkeypatch, fault):
    if fault == "truncated":
        plan.write_bytes(plan.read_bytes()[:-1000])
    if fault == "version":
        monkeypatch.setattr(standin.trt, "__version__", "11.0.0")
    with pytest.raises(DeployError, match=r"built by TensorRT 10.3.0 for Stand-in 0.*ct-deploy build .* --engine trt"):
        Detector(plan, device="cuda:1" if fault == "gpu" else None)


@pytest.mark.parametrize(
    ("call", "status", "message"),
    [
        ("cudaGetDeviceCount", "cudaErrorNoDevice", "CUDA_VISIBLE_DEVICES"),
        ("cudaGetDeviceCount", "cudaErrorInsufficientDriver", r"cuda-bindings==12\.\*"),
        ("cudaMalloc", "cudaErrorMemoryAllocation", "out of memory"),
    ],
)
def test_cuda_faults_name_their_cure(standin, plan, call, status, message):
    standin.machine.faults[call] = getattr(standin.machine.Status, status)
    with pytest.raises(DeployError, match=message):
        Detector(plan)


@pytest.mark.parametrize(
    ("device", "message"), [("cuda:2", "cuda:0 to cuda:1"), ("cpu", "GPU only"), ("gpu", "cuda:N")]
)
def test_a_wrong_device(plan, device, message):
    with pytest.raises(DeployError, match=message):
        Detector(plan, device=device)


def test_a_missing_or_old_tensorrt(standin, plan, monkeypatch):
    monkeypatch.setattr(standin.trt, "__version__", "8.6.2")
    with pytest.raises(DeployError, match="too old"):
        Detector(plan)
    for name in "tensorrt", "tensorrt_rtx":
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(DeployError, match=r"pip install '\.\[tensorrt\]'"):
        Detector(plan)


def test_a_forked_child_is_told_to_load_in_the_worker(plan):
    code = """
    import os, sys, numpy as np
    from ct_deploy import DeployError, Detector
    detector, image = Detector(sys.argv[1]), np.zeros((9, 9, 3), np.uint8)
    if (child := os.fork()) == 0:
        try:
            detector.detect(image)
        except DeployError as error:
            print(error)
        detector.close()
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0
    detector.detect(image)
    """
    assert python(code, plan).strip().endswith("Load the detector in the worker, after it has forked, and not before.")


@pytest.mark.parametrize("with_pictures", [True, False])
def test_a_wrong_engine_is_not_written(standin, made, command, with_pictures):
    options = "--engine", "trt", "--size", "224x192", *(["--calib", made / "calib"] if with_pictures else [])
    assert "On the GPU, the engine has agreement" in command("build", made / "toy.onnx", *options, "-o", "a.plan").err
    standin.trt._settings["scores"] = 0.5
    assert "on the GPU" in command("build", made / "toy.onnx", *options, "-o", "b.plan", status=1).error
    assert sorted(path.name for path in Path().glob("*.plan*")) == ["a.plan"]


def test_the_builders_settings(standin, prepared, command, cache):
    command("build", prepared["range"], "--workspace", 64)
    command("build", prepared["fp16"])
    fp32, fp16 = standin.trt._configs
    assert (fp32._workspace, fp32._cleared, fp16._cleared) == (64 << 20, *[{standin.trt.BuilderFlag.TF32}] * 2)
    assert [path.read_bytes() for path in cache.glob("*.timings")] == [b"timings++"]
    Path("notes").write_text("mine")
    assert "no timing cache" in command("build", prepared["fp16"], "--timing-cache", "notes", status=1).error
    assert Path("notes").read_text() == "mine"


def test_ctrl_c_stops_the_builder(standin, prepared, tmp_path, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))

    class Impatient(Reporter):
        def step(self, title):
            return contextlib.nullcontext(lambda _: signal.raise_signal(signal.SIGINT))

    with pytest.raises(KeyboardInterrupt):
        build(prepared["fp16"], tmp_path / "m.plan", BuildOptions(), Impatient())
    assert not list(tmp_path.glob("*.plan"))
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_export_then_bench(standin, made, command):
    Path("models").mkdir()
    for name in "toy.onnx", "toy-int8.onnx":
        shutil.copy(made / name, "models")
    printed = command("bench", "--engine", "trt", "--seconds", 0, "--json", "-")
    assert [(row["engine"], row["precision"]) for row in json.loads(printed.out)] == [("trt", "fp16")]
    assert "Building a TensorRT plan" in printed.err


def test_with_no_gpu_bench_fails_with_one_helpful_line(made, command):
    if shutil.which("nvidia-smi"):
        pytest.skip("this machine has a driver")
    Path("models").mkdir()
    shutil.copy(made / "toy.onnx", "models")
    assert "No NVIDIA driver" in command("bench", "--engine", "trt", status=1).error
    assert "not ready: No NVIDIA driver" in command("inspect").out


def test_the_cache(standin, prepared, cache, pictures, caplog, monkeypatch):
    def load(**options):
        caplog.clear()
        with caplog.at_level(logging.INFO), Detector(prepared["fp16"], **options) as detector:
            assert len(detector.detect(pictures[0]))
        return "Building" in caplog.text

    for forbidden in {"engine": "auto"}, {"engine": "trt", "build": False}:
        with pytest.raises(DeployError, match="may not build"):
            load(**forbidden)
    assert load(engine="trt")
    [plan] = cache.glob("*.plan")
    files = {path: path.stat().st_mtime_ns for path in (cache, *cache.iterdir())}
    assert not load(engine="trt")
    assert not load(engine="trt", build=False)
    assert {path: path.stat().st_mtime_ns for path in (cache, *cache.iterdir())} == files  # so it may be read-only
    standin.machine.faults["cudaMalloc"] = standin.machine.Status.cudaErrorMemoryAllocation
    with pytest.raises(DeployError, match="out of memory"):
        load(engine="trt")
    assert "Building" not in caplog.text
    standin.machine.faults.clear()
    plan.write_bytes(plan.read_bytes()[:5000])
    assert load(engine="trt")
    assert load(engine="trt", device="cuda:1")
    monkeypatch.setattr(standin.trt, "__version__", "11.0.0")
    monkeypatch.setenv("STANDIN_VERSION", "11.0.0")
    assert load(engine="trt")
    monkeypatch.setattr("ct_deploy.__version__", "99")
    assert load(engine="trt")
    assert len(list(cache.glob("*.plan"))) == 4


def test_a_cache_that_cannot_be_written(standin, prepared, cache):
    cache.write_text("a file in the folder's way")
    with pytest.raises(DeployError, match="CT_DEPLOY_CACHE"):
        Detector(prepared["fp16"], "trt")


def test_of_several_processes_that_start_at_once_one_builds(standin, prepared, tmp_path):
    code = f"from ct_deploy import Detector; Detector({str(prepared['fp16'])!r}, 'trt').warm_up()"
    environment = {**os.environ, "STANDIN_BUILD_LOG": str(tmp_path / "log")}
    workers = [subprocess.Popen([sys.executable, "-c", code], env=environment) for _ in range(3)]
    assert [worker.wait(120) for worker in workers] == [0, 0, 0]
    assert (tmp_path / "log").read_text() == "built\n"


def test_cuda_on_onnx_runtime_runs_or_raises(made, monkeypatch):
    runtime = ort.import_onnxruntime()
    monkeypatch.setattr(runtime, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(DeployError, match="onnxruntime-gpu"):
        Detector(made / "toy.onnx", device="cuda:0")
    # Installed, but a library is missing: it then makes a session on the CPU.
    on_cpu = ort.new_session(made / "toy.onnx", 1)
    monkeypatch.setattr(runtime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(runtime, "preload_dlls", lambda: None)
    monkeypatch.setattr(runtime, "InferenceSession", lambda *_, **__: on_cpu)
    with pytest.raises(DeployError, match="could not start its CUDA provider"):
        Detector(made / "toy.onnx", device="cuda:0")


def test_the_gpu_check_itself(standin, made):
    data = "--calib", made / "calib", "--images", made / "val", "--annotations", made / "val.json"
    command = [sys.executable, "-m", "benchmarks.gpu_check", made / "toy.pth", *data, "--size", "224x192", "--quick"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=False)
    failed = [line.split(":")[0] for line in done.stdout.splitlines() if line.startswith("FAIL")]
    assert done.stdout.count("\nok ") >= 7, done.stdout + done.stderr
    assert set(failed) <= {"FAIL  latency"}  # the stand-in has no speed to speak of
