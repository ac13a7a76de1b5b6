"""The engines that run artifacts. Each is a module with `open_engine` and `availability`, and a line in the table."""

import importlib
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.framing import Pixels, Size
from ct_deploy.runtime.spec import Spec

ENGINES = {
    "ort": "ct_deploy.runtime.engines.ort",
}

Outputs: TypeAlias = tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.int32]]


@dataclass(frozen=True)
class EngineOptions:
    threads: int


class Engine(Protocol):
    spec: Spec

    def batch_limit(self, canvas: Size) -> int:
        """How many such canvases to run in one call."""

    def run(self, canvases: Pixels) -> Outputs:
        """Boxes, scores and labels for canvases (N, H, W, 3), in new arrays. Any thread may call it."""

    def close(self) -> None: ...


def engine_module(name: str) -> ModuleType:
    if name not in ENGINES:
        raise DeployError(f"There is no engine named {name!r}. Choose from: {', '.join(ENGINES)}.")
    return importlib.import_module(ENGINES[name])


def open_engine(name: str, path: Path, options: EngineOptions) -> Engine:
    return engine_module(name).open_engine(path, options)


def engine_report() -> dict[str, str]:
    """For each engine, what it would run on here, or why it cannot."""
    report = {}
    for name in ENGINES:
        try:
            report[name] = f"ready: {engine_module(name).availability()}"
        except DeployError as error:
            report[name] = f"not ready: {error}"
    return report
