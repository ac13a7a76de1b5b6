"""OpenVINO, on the CPU."""

import functools
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from ct_deploy.runtime.artifacts import read_spec
from ct_deploy.runtime.cpus import usable_cpus
from ct_deploy.runtime.engines import EngineOptions, Outputs
from ct_deploy.runtime.engines.sessions import Session, SessionEngine
from ct_deploy.runtime.errors import DeployError, needs_extra
from ct_deploy.runtime.framing import Pixels, Size
from ct_deploy.runtime.spec import METADATA_KEY, Spec

_TELEMETRY = "openvino_telemetry"
_CACHED_KERNELS = 200  # of each kind. By default it keeps 5,000, which grow with every new canvas


@functools.cache
def import_openvino() -> ModuleType:
    """Import it with its telemetry off. It has no switch, but takes a silent stand-in where that package is missing."""
    hidden = _TELEMETRY not in sys.modules
    if hidden:
        sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
    try:
        with needs_extra("openvino"):
            import openvino
    finally:
        if hidden:
            del sys.modules[_TELEMETRY]
    return openvino


class OpenVinoEngine(SessionEngine):
    def __init__(self, path: Path, options: EngineOptions) -> None:
        if options.device not in (None, "cpu"):
            raise DeployError("The engine openvino runs on the CPU. Leave out the device, or use the engine trt.")
        spec = read_spec(path)
        if spec.engine == "trt" or (spec.engine == "ort" and spec.precision != "fp32"):
            raise DeployError(
                f"{path} was built and judged for {spec.engine}. Build the export with --engine openvino."
            )
        super().__init__(path, options.threads)

    def batch_limit(self, canvas: Size) -> int:
        return 1  # a static batch is faster than any larger one

    def _load(self, threads: int) -> tuple[Session, Spec]:
        openvino, streams = import_openvino(), usable_cpus() if threads == 1 else 1
        settings = {
            # A stream is a call that can run at the same time as others.
            "NUM_STREAMS": streams,
            "INFERENCE_NUM_THREADS": streams * threads,
            "INFERENCE_PRECISION_HINT": "f32",  # or it would take bfloat16 where it can, which no gate has judged
            "ENABLE_CPU_PINNING": False,
            "CPU_RUNTIME_CACHE_CAPACITY": _CACHED_KERNELS,
        }
        try:
            core = openvino.Core()
            model = core.read_model(self._path.read_bytes())
            spec = Spec.from_json(model.get_rt_info(["framework", METADATA_KEY]).astype(str), self._path)
            width, height = spec.framing.canvas or (-1, -1)
            model.reshape([1, height, width, 3])
            compiled = core.compile_model(model, "CPU", settings)
        except (RuntimeError, OSError) as error:
            reason = (str(error).strip().splitlines() or [""])[-1][:300]  # the first lines say only where in its source
            raise DeployError(f"OpenVINO cannot load {self._path} ({reason}). Export or copy it again.") from error
        idle: list[Any] = []

        def run(canvases: Pixels) -> Outputs:
            try:
                request = idle.pop()
            except IndexError:
                request = compiled.create_infer_request()
            boxes, scores, labels = request.infer([canvases], share_inputs=True).to_tuple()
            idle.append(request)
            return boxes, scores, labels

        return run, spec


open_engine = OpenVinoEngine


def availability() -> str:
    return f"OpenVINO {import_openvino().get_version().split('-')[0]}"
