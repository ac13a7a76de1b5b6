"""The engines that run artifacts. Each is a module with `open_engine` and `availability`, and a line in the table."""

import importlib
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ct_deploy.runtime.batch import Batch
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.framing import Size
from ct_deploy.runtime.spec import Spec

ENGINES = {
    "ort": "ct_deploy.runtime.engines.ort",
    "openvino": "ct_deploy.runtime.engines.openvino",
    "trt": "ct_deploy.runtime.engines.trt",
}
CPU_ENGINES = ("ort", "openvino")
CLOSED = "This detector is closed. Make a new Detector."

Outputs: TypeAlias = tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.int32]]


@dataclass(frozen=True)
class EngineOptions:
    threads: int
    device: str | None = None
    build: bool = False
    contexts: int = 1


class Runner(Protocol):
    """What turns canvases into candidates."""

    spec: Spec

    def batch_limit(self, canvas: Size) -> int:
        """How many such canvases to run in one call."""

    def run(self, batch: Batch) -> Outputs:
        """Boxes, scores and labels in canvas pixels, in new arrays. Any thread may call it."""


class Engine(Runner, Protocol):
    def warm_up(self, batch: Batch) -> None:
        """Do now all that first calls would."""

    def close(self) -> None: ...


def without_overflow(outputs: Outputs) -> Outputs:
    if not (outputs[1] >= 0).all() or not np.isfinite(outputs[0]).all():  # an FP16 graph flags it by scores of -1
        raise DeployError("This picture overflows FP16. Build the plan again with such pictures in --calib.")
    return outputs


def engine_module(name: str) -> ModuleType:
    if name not in ENGINES:
        raise DeployError(f"There is no engine named {name!r}. Choose from: {', '.join(ENGINES)}.")
    return importlib.import_module(ENGINES[name])


def open_engine(name: str, path: Path, options: EngineOptions) -> Engine:
    return engine_module(name).open_engine(path, options)


def engine_state(name: str) -> str:
    """What it would run on here, or why it cannot."""
    try:
        return f"ready: {engine_module(name).availability()}"
    except DeployError as error:
        return f"not ready: {error}"
