"""What engines that load an ONNX file into a session share: threads, forks and closing."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

from ct_deploy.runtime.batch import Batch
from ct_deploy.runtime.engines import CLOSED, Outputs
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.forking import leak, watch_forks
from ct_deploy.runtime.framing import Pixels
from ct_deploy.runtime.spec import Spec

Session: TypeAlias = Callable[[Pixels], Outputs]
"""Any thread may call it."""


class SessionEngine:
    """Has a session that spreads one call over `threads`, and, once calls compete, one that gives each a thread."""

    def __init__(self, path: Path, threads: int) -> None:
        self._path, self._threads, self._lock = path, threads, threading.Lock()
        session, self.spec = self._load(threads)
        self._sessions = {threads: session}
        self._calls: set[object] = set()
        self._closed, self._file_is_unchanged = False, True
        watch_forks(self)

    def _load(self, threads: int) -> tuple[Session, Spec]:
        """With the session's own copy of the spec, since the file may be replaced at any moment."""
        raise NotImplementedError

    def run(self, batch: Batch) -> Outputs:
        canvases, call = batch.canvases(), object()
        self._calls.add(call)
        try:
            return self._session_for(len(self._calls))(canvases)
        finally:
            self._calls.discard(call)

    def warm_up(self, batch: Batch) -> None:
        for calls in 1, self._threads:
            self._session_for(calls)(batch.canvases())

    def close(self) -> None:
        with self._lock:
            self._closed, self._sessions = True, {}

    def after_fork(self) -> None:
        leak(self._sessions)
        self._sessions, self._calls, self._lock = {}, set(), threading.Lock()

    def _session_for(self, calls: int) -> Session:
        """Once the calls in flight can fill the cores, each does better on one thread than on a shared pool."""
        if 1 < self._threads < 2 * calls and self._file_is_unchanged:
            try:
                return self._sessions.get(1) or self._load_again(1)
            except DeployError:
                self._file_is_unchanged = False
        return self._sessions.get(self._threads) or self._load_again(self._threads)

    def _load_again(self, threads: int) -> Session:
        with self._lock:
            if self._closed:
                raise DeployError(CLOSED)
            if threads not in self._sessions:
                session, spec = self._load(threads)
                if spec != self.spec:
                    raise DeployError(f"{self._path} changed after it was loaded. Make a new Detector in this process.")
                self._sessions[threads] = session
            return self._sessions[threads]
