"""ONNX Runtime."""

import functools
import os
import sys
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

from ct_deploy.runtime.artifacts import read_spec
from ct_deploy.runtime.cuda.gpu import gpu_index
from ct_deploy.runtime.engines import EngineOptions
from ct_deploy.runtime.engines.sessions import Session, SessionEngine
from ct_deploy.runtime.errors import DeployError, first_line
from ct_deploy.runtime.forking import CUDA_AFTER_FORK
from ct_deploy.runtime.framing import Size
from ct_deploy.runtime.spec import INPUT, METADATA_KEY, OUTPUTS, Spec

# Beyond this many pixels a batch outgrows the CPU's caches, and is slower than its images one by one.
_CPU_BATCH_AREA = 256 * 256
_GPU_BATCH_AREA = 8 * 512 * 512
_CUDA = "CUDAExecutionProvider"


@functools.cache
def import_onnxruntime() -> ModuleType:
    """Import it with its telemetry off. It reads the switch while it is imported; its API call comes too late."""
    switched = "onnxruntime" not in sys.modules and "ORT_DISABLE_TELEMETRY" not in os.environ
    if switched:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        import onnxruntime
    except ImportError as error:
        raise DeployError(f"ONNX Runtime cannot be imported ({error}). Run: pip install onnxruntime") from error
    finally:
        if switched:
            os.environ.pop("ORT_DISABLE_TELEMETRY", None)
    return onnxruntime


def session_options(threads: int) -> Any:
    options = import_onnxruntime().SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # errors reach the caller as exceptions, and need no second copy on stderr
    # Spin between the operators of a run, which is quicker than waking, but never between runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # The memory plan is cached for every input shape ever seen, without a bound.
    options.enable_mem_pattern = False
    return options


def new_session(model: Path | bytes, threads: int, gpu: int | None = None) -> Any:
    runtime = import_onnxruntime()
    # TF32, the default on a GPU, would move boxes by more than the proof allows.
    provider = "CPUExecutionProvider" if gpu is None else (_CUDA, {"device_id": gpu, "use_tf32": 0})
    return runtime.InferenceSession(model, session_options(threads), providers=[provider], enable_fallback=0)


def has_deform_conv() -> bool:
    import_onnxruntime()
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

    return any(kernel.op_name == "DeformConv" for kernel in get_all_opkernel_def())


class OrtEngine(SessionEngine):
    def __init__(self, path: Path, options: EngineOptions) -> None:
        self._path, self._gpu = path, gpu_index(options.device)
        self._check_fit(read_spec(path))
        super().__init__(path, options.threads if self._gpu is None else 1)

    def batch_limit(self, canvas: Size) -> int:
        if self.spec.profile:
            return 1
        return max(1, (_CPU_BATCH_AREA if self._gpu is None else _GPU_BATCH_AREA) // (canvas[0] * canvas[1]))

    def _check_fit(self, spec: Spec) -> None:
        if spec.plan:
            raise DeployError(
                f"{self._path} is a TensorRT plan. Use the engine trt, or give ONNX Runtime an ONNX file."
            )
        if self._gpu is None:
            return
        if spec.precision == "int8":
            raise DeployError(
                "ONNX Runtime has no fast INT8 on a GPU. Give it the export, or build for the engine trt."
            )
        runtime = import_onnxruntime()
        if _CUDA not in runtime.get_available_providers():
            raise DeployError(
                "This ONNX Runtime has no CUDA provider. Run: pip uninstall onnxruntime && pip install onnxruntime-gpu"
            )
        runtime.preload_dlls()  # CUDA and cuDNN from pip's packages

    def _load(self, threads: int) -> tuple[Session, Spec]:
        version = import_onnxruntime().__version__
        gpu_cure = "Check the device with nvidia-smi, and that the CUDA and cuDNN versions are those it needs."
        try:
            session = new_session(self._path, threads, self._gpu)
        except Exception as error:  # its exceptions share no narrower base
            cure = "Export or copy it again." if self._gpu is None else gpu_cure
            if "DeformConv" in str(error):
                cure = f"It lacks deformable convolution. Upgrade it, or run here: ct-deploy build {self._path}"
            raise DeployError(
                f"ONNX Runtime {version} cannot load {self._path} ({first_line(error)}). {cure}"
            ) from error
        if self._gpu is not None and _CUDA not in session.get_providers():  # it would carry on, on the CPU
            raise DeployError(f"ONNX Runtime {version} could not start its CUDA provider. {gpu_cure}")
        spec = Spec.from_json(session.get_modelmeta().custom_metadata_map.get(METADATA_KEY, ""), self._path)
        return lambda canvases: tuple(session.run(OUTPUTS, {INPUT: canvases})), spec

    def _load_again(self, threads: int) -> Session:
        if self._gpu is not None and not self._closed:
            raise DeployError(CUDA_AFTER_FORK)
        return super()._load_again(threads)


open_engine = OrtEngine


def availability() -> str:
    """What is installed, or a DeployError that says why this engine cannot run."""
    found = f"ONNX Runtime {import_onnxruntime().__version__}"
    builds = sorted(set(metadata.packages_distributions().get("onnxruntime", [])))
    if len(builds) > 1:
        found += f"; {' and '.join(builds)} overwrite each other: uninstall both, then install the one you want"
    return found
