"""ONNX Runtime."""

import ctypes
import functools
import os
import sys
import threading
import weakref
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

from ct_deploy.runtime.engines import EngineOptions, Outputs
from ct_deploy.runtime.errors import DeployError, first_line
from ct_deploy.runtime.framing import Pixels, Size
from ct_deploy.runtime.spec import INPUT, METADATA_KEY, OUTPUTS, Spec

# Beyond this many pixels a batch outgrows the CPU's caches, and is slower than its images one by one.
_BATCH_AREA = 256 * 256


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


def new_session(model: Path | bytes, threads: int) -> Any:
    return import_onnxruntime().InferenceSession(model, session_options(threads), providers=["CPUExecutionProvider"])


class OrtEngine:
    def __init__(self, path: Path, options: EngineOptions) -> None:
        self._path, self._options = path, options
        self._lock = threading.Lock()
        self._session, self.spec = self._load()
        _LIVE.add(self)

    def batch_limit(self, canvas: Size) -> int:
        return max(1, _BATCH_AREA // (canvas[0] * canvas[1]))

    def run(self, canvases: Pixels) -> Outputs:
        boxes, scores, labels = (self._session or self._reload()).run(OUTPUTS, {INPUT: canvases})
        return boxes, scores, labels

    def close(self) -> None:
        self._session = None

    def _load(self) -> tuple[Any, Spec]:
        version = import_onnxruntime().__version__
        try:
            session = new_session(self._path, self._options.threads)
        except Exception as error:  # its exceptions share no narrower base
            raise DeployError(
                f"ONNX Runtime {version} cannot load {self._path} ({first_line(error)}). Export or copy it again."
            ) from error
        # The session's own copy of the spec, since the file may be replaced at any moment.
        return session, Spec.from_json(session.get_modelmeta().custom_metadata_map.get(METADATA_KEY, ""), self._path)

    def _reload(self) -> Any:
        with self._lock:
            if self._session is None:
                session, spec = self._load()
                if spec != self.spec:
                    raise DeployError(f"{self._path} changed after it was loaded. Make a new Detector in this process.")
                self._session = session
            return self._session

    def _abandon_session(self) -> None:
        """A forked child lacks the session's threads, and freeing it would wait for them for ever."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._session))
        self._session, self._lock = None, threading.Lock()


_LIVE: weakref.WeakSet[OrtEngine] = weakref.WeakSet()


def _after_fork() -> None:
    for engine in _LIVE:
        engine._abandon_session()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)

open_engine = OrtEngine


def availability() -> str:
    """What is installed, or a DeployError that says why this engine cannot run."""
    found = f"ONNX Runtime {import_onnxruntime().__version__}"
    builds = sorted(set(metadata.packages_distributions().get("onnxruntime", [])))
    if len(builds) > 1:
        found += f"; {' and '.join(builds)} overwrite each other: uninstall both, then install the one you want"
    return found
