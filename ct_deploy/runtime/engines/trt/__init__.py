"""TensorRT 10.3 to 11, and TensorRT-RTX."""

from pathlib import Path

from ct_deploy.runtime.artifacts import read_spec
from ct_deploy.runtime.cuda.gpu import Gpu
from ct_deploy.runtime.engines import EngineOptions
from ct_deploy.runtime.engines.trt.cache import open_cached
from ct_deploy.runtime.engines.trt.engine import TrtEngine
from ct_deploy.runtime.engines.trt.library import gpu_for, tensorrt_version
from ct_deploy.runtime.errors import DeployError


def open_engine(path: Path, options: EngineOptions) -> TrtEngine:
    spec = read_spec(path)
    if spec.engine not in (None, "trt"):
        raise DeployError(f"{path} is tuned for {spec.engine}. Give TensorRT the model that `export` wrote.")
    gpu = gpu_for(options.device)
    return TrtEngine(path, gpu, options.contexts) if spec.plan else open_cached(path, gpu, options)


def availability() -> str:
    return f"{tensorrt_version()} on {Gpu(0).name}"
