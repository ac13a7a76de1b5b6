"""Finding TensorRT, and hearing what it says."""

import functools
import importlib
import logging
import threading
from typing import Any

from ct_deploy.runtime.cuda.gpu import Gpu, gpu_index
from ct_deploy.runtime.errors import DeployError, first_line

_PACKAGES = {"tensorrt": "TensorRT", "tensorrt_rtx": "TensorRT-RTX"}
_OLDEST = (10, 3)

_log = logging.getLogger(__name__)
_heard = threading.local()


def import_tensorrt() -> Any:
    """Standard TensorRT if it is installed, else TensorRT-RTX."""
    for package in _PACKAGES:
        try:
            trt = importlib.import_module(package)
        except ImportError as error:
            if isinstance(error, ModuleNotFoundError) and error.name == package:
                continue
            raise DeployError(
                f"{package} is installed but cannot load ({first_line(error)}). Install the one for this CUDA."
            ) from error
        if package == "tensorrt" and tuple(map(int, trt.__version__.split(".")[:2])) < _OLDEST:
            raise DeployError(
                f"TensorRT {trt.__version__} is too old. Install 10.3 or newer; on a Jetson, JetPack 6.1."
            )
        return trt
    raise DeployError(
        "TensorRT is not installed. In a checkout of ct-deploy, run: pip install '.[tensorrt]' "
        "(on a Jetson, see docs/jetson.md)"
    )


def is_rtx() -> bool:
    return import_tensorrt().__name__ == "tensorrt_rtx"


def tensorrt_version() -> str:
    trt = import_tensorrt()
    return f"{_PACKAGES[trt.__name__]} {trt.__version__}"


def gpu_for(device: str | None) -> Gpu:
    if device == "cpu":
        raise DeployError("TensorRT runs on a GPU only. Give the device cuda:N, or use the engine ort.")
    return Gpu(gpu_index(device) or 0)


@functools.cache  # TensorRT keeps the first logger that it is given, for the life of the process
def logger_for(trt: Any) -> Any:
    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                vars(_heard).setdefault("error", message)  # the first, since later ones only follow from it
            _log.log(
                logging.INFO if int(severity) <= int(trt.ILogger.Severity.WARNING) else logging.DEBUG, "%s", message
            )

    return Logger()


def take_error() -> str:
    """The first error that TensorRT logged on this thread since the last call. Its own calls just return None."""
    return " ".join(vars(_heard).pop("error", "it gave no reason").split())[:300].rstrip(".")
