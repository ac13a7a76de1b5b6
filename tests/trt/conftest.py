import gc
import importlib
import sys
from types import SimpleNamespace

import pytest

from ct_deploy.build.builder import build
from ct_deploy.build.options import BuildOptions
from ct_deploy.runtime.cuda.gpu import _shared_gpu
from tests.support.helpers import ROOT

STANDIN = ROOT / "tests/standin"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CT_DEPLOY_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def standin(monkeypatch):
    """New stand-ins for TensorRT and CUDA, in this process and its children. No GPU memory may outlive the test."""

    def theirs():
        return [name for name in sys.modules if name.split(".")[0] in ("cuda", "tensorrt")]

    for name in theirs():
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.syspath_prepend(STANDIN)
    monkeypatch.setenv("PYTHONPATH", str(STANDIN))
    machine = importlib.import_module("cuda.bindings.machine")
    yield SimpleNamespace(machine=machine, trt=importlib.import_module("tensorrt"))
    gc.collect()
    _shared_gpu.cache_clear()
    for name in theirs():
        del sys.modules[name]
    assert not [gpu for gpu, _ in machine.device_memory.values() if gpu is not None]
    assert not machine.pinned_memory
    assert not machine.graphs


@pytest.fixture
def rtx(monkeypatch):
    """The real TensorRT-RTX, which builds without a GPU."""
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    return pytest.importorskip("tensorrt_rtx")


@pytest.fixture(scope="session")
def prepared(made, tmp_path_factory):
    """ONNX files that are ready for TensorRT's builder."""
    folder = tmp_path_factory.mktemp("prepared")
    variants = {
        "fp16": {"size": (224, 192)},
        "int8": {"size": (224, 192), "calib": made / "calib"},
        "range": {"min_size": (64, 64), "max_size": (256, 224), "max_batch": 4, "precision": "fp32"},
    }
    return {
        name: build(
            made / "toy.onnx", folder / f"toy.trt-{name}.onnx", BuildOptions("trt", prepare_only=True, **options)
        )
        for name, options in variants.items()
    }
