"""A plan on a GPU, with a bounded pool of contexts for threads."""

import re
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ct_deploy.runtime.artifacts import read_spec
from ct_deploy.runtime.batch import Batch
from ct_deploy.runtime.cuda.gpu import Gpu
from ct_deploy.runtime.engines import CLOSED, Outputs, without_overflow
from ct_deploy.runtime.engines.trt.context import Context
from ct_deploy.runtime.engines.trt.library import import_tensorrt, logger_for, take_error, tensorrt_version
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.files import opened
from ct_deploy.runtime.forking import CUDA_AFTER_FORK, leak, watch_forks
from ct_deploy.runtime.framing import Size
from ct_deploy.runtime.spec import Profile, Spec


class StalePlanError(DeployError):
    """The plan is damaged, or for another TensorRT or GPU, so building it again is the cure."""


class TrtEngine:
    def __init__(self, path: Path, gpu: Gpu, contexts: int) -> None:
        self.spec = read_spec(path)
        assert self.spec.profile is not None
        self._profile: Profile = self.spec.profile
        self._pool: _Pool | None = _Pool(path, self.spec, gpu, contexts)
        self._close = weakref.finalize(self, self._pool.close)  # also when dropped, and at exit
        watch_forks(self)

    def batch_limit(self, canvas: Size) -> int:
        return self._profile.max_batch

    def run(self, batch: Batch) -> Outputs:
        with self._pool_for(batch).borrowed() as context:
            return without_overflow(context.run(batch))

    def warm_up(self, batch: Batch) -> None:
        self._pool_for(batch).warm_up(batch)

    def close(self) -> None:
        self._close()

    def after_fork(self) -> None:
        self._close.detach()
        leak(self._pool)
        self._pool = None

    def _pool_for(self, batch: Batch) -> "_Pool":
        if self._pool is None:
            raise DeployError(CUDA_AFTER_FORK)
        self._profile.check(batch.placements[0])
        return self._pool


class _Pool:
    """All that lives on the GPU. Contexts are made as threads need them, up to `limit`; further threads wait."""

    def __init__(self, path: Path, spec: Spec, gpu: Gpu, limit: int) -> None:
        trt = import_tensorrt()
        self._spec, self._gpu, self._limit = spec, gpu, limit
        self._idle: list[Context] = []
        self._turns, self._warming = threading.Semaphore(limit), threading.Lock()
        self._borrowers, self._closed = 0, False
        self._counting = threading.RLock()  # a signal handler may call `close` on a thread that holds it
        take_error()
        with opened(path, "plan") as file, gpu.current():
            self._runtime = trt.Runtime(logger_for(trt))  # it must outlive the engine
            self._engine = self._runtime.deserialize_cuda_engine(file.read())
        if self._engine is None:
            if re.search("out ?of ?memory", reason := take_error(), re.IGNORECASE):
                raise DeployError(f"The GPU has no room for {path} ({reason}). Free some of its memory.")
            raise StalePlanError(
                f"{path} cannot be loaded ({reason}). It was built by {spec.plan}, and this is "
                f"{tensorrt_version()} on {gpu.name}; if those agree, the file is damaged. "
                f"Rebuild it here: ct-deploy build MODEL.onnx --engine trt --precision {spec.precision}"
            )
        with self.borrowed():  # so that a lack of memory shows at load
            pass

    @contextmanager
    def borrowed(self) -> Iterator[Context]:
        assert self._spec.profile is not None
        with self._in_use(), self._turns, self._gpu.current():
            try:
                context = self._idle.pop()  # the last one used, whose graph is the likeliest to fit
            except IndexError:
                context = Context(self._engine, self._spec.profile, self._spec.top_k)
            try:
                yield context
            finally:
                self._idle.append(context)

    def warm_up(self, batch: Batch) -> None:
        with self._warming, ExitStack() as stack:
            for context in [stack.enter_context(self.borrowed()) for _ in range(self._limit)]:
                for _ in range(2):  # the second run captures the graph
                    context.run(batch)

    def close(self) -> None:
        """Calls in flight finish, and the last of them frees the memory."""
        with self._counting:
            self._closed = True
            if not self._borrowers and self._engine is not None:
                with self._gpu.current():
                    while self._idle:
                        self._idle.pop().close()
                    self._engine = None
                    self._runtime = None

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        with self._counting:
            self._borrowers += 1
        try:
            if self._closed:
                raise DeployError(CLOSED)
            yield
        finally:
            with self._counting:
                self._borrowers -= 1
                if self._closed:
                    self.close()
