"""A private stream with its buffers: upload, work, download."""

import ctypes
import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from ct_deploy.runtime.batch import Batch
from ct_deploy.runtime.cuda.gpu import checked, cudart
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.framing import Pixels

_CAPTURE_TRIES = 3  # a device-wide wait on another thread spoils a capture

_log = logging.getLogger(__name__)


class Lane:
    """One thread at a time uses it, with its GPU current. All memory is allocated here, once."""

    def __init__(self, input_bytes: int, output_bytes: int, capture: bool = True) -> None:
        self._cuda = cuda = cudart()
        self._graph: Any = None
        self._warm, self._tries_left = False, _CAPTURE_TRIES * capture
        with ExitStack() as owned:
            # Non-blocking, or it would wait for the default stream of whatever else runs in this process.
            self._stream = checked(cuda.cudaStreamCreateWithFlags(cuda.cudaStreamNonBlocking))
            owned.callback(cuda.cudaStreamDestroy, self._stream)
            self._input, self.input_address = self._allocate(input_bytes, owned)
            self._output, self.output_address = self._allocate(output_bytes, owned)
            self._owned = owned.pop_all()

    @property
    def captured(self) -> bool:
        return self._graph is not None

    def run(self, batch: Batch, enqueue: Callable[[int], None]) -> Pixels:
        """A copy of the output's bytes. `enqueue` puts the work on a stream; after one run, a graph replays it."""
        cuda = self._cuda
        if self._warm and self._tries_left and self._graph is None:
            self._capture(enqueue)
        try:
            self._upload(batch)
            if self._graph is None:
                self._work(enqueue)
            else:
                checked(cuda.cudaGraphLaunch(self._graph, self._stream))
        finally:  # even after an error, since the buffers are about to be handed on
            status = cuda.cudaStreamSynchronize(self._stream)
        checked(status)
        self._warm = True
        return self._output.copy()

    def forget_graph(self) -> None:
        """Call it before the work changes: a graph freezes shapes and addresses."""
        graph, self._graph, self._warm = self._graph, None, False
        if graph is not None:
            self._cuda.cudaGraphExecDestroy(graph)

    def close(self) -> None:
        self.forget_graph()
        self._owned.close()

    def _allocate(self, size: int, owned: ExitStack) -> tuple[Pixels, int]:
        cuda = self._cuda
        pinned = checked(cuda.cudaHostAlloc(size, cuda.cudaHostAllocDefault))
        owned.callback(cuda.cudaFreeHost, pinned)
        address = checked(cuda.cudaMalloc(size))
        owned.callback(cuda.cudaFree, address)
        return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(int(pinned))), int(address)

    def _upload(self, batch: Batch) -> None:
        cuda, kinds = self._cuda, self._cuda.cudaMemcpyKind
        count, height, width, _ = batch.shape
        canvases = self._input[: count * height * width * 3].reshape(batch.shape)
        pastes = batch.draw(canvases, leave_on_gpu=True)
        if len(pastes) < count or any(placement.scaled != placement.canvas for _, _, placement in pastes):
            copy = self.input_address, canvases.ctypes.data, canvases.nbytes
            checked(cuda.cudaMemcpyAsync(*copy, kinds.cudaMemcpyHostToDevice, self._stream))
        for index, frame, placement in pastes:
            left, top = placement.corner
            corner = self.input_address + 3 * ((index * height + top) * width + left)
            rows = corner, 3 * width, frame.address, frame.pitch, 3 * frame.shape[1], frame.shape[0]
            checked(cuda.cudaMemcpy2DAsync(*rows, kinds.cudaMemcpyDefault, self._stream))

    def _work(self, enqueue: Callable[[int], None]) -> None:
        cuda = self._cuda
        enqueue(int(self._stream))
        copy = self._output.ctypes.data, self.output_address, self._output.nbytes
        checked(cuda.cudaMemcpyAsync(*copy, cuda.cudaMemcpyKind.cudaMemcpyDeviceToHost, self._stream))

    def _capture(self, enqueue: Callable[[int], None]) -> None:
        cuda, graph = self._cuda, None
        # Thread-local, or another thread's cudaMalloc would fail while we capture.
        mode = cuda.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        try:
            checked(cuda.cudaStreamBeginCapture(self._stream, mode))
            try:
                self._work(enqueue)
            finally:
                graph = checked(cuda.cudaStreamEndCapture(self._stream))
            self._graph = checked(cuda.cudaGraphInstantiate(graph, 0))
        except DeployError as error:
            self._tries_left -= 1
            if not self._tries_left:
                _log.warning("This engine runs without a CUDA graph, and so a little slower: %s", error)
        finally:
            if graph is not None:
                cuda.cudaGraphDestroy(graph)
