import ctypes
import os

import numpy as np

from . import machine
from .machine import OK, call

cudaError_t = machine.Status
cudaStreamNonBlocking = 1
cudaHostAllocDefault = 0


class cudaMemcpyKind(machine.Enumeration):
    cudaMemcpyHostToDevice = 1
    cudaMemcpyDeviceToHost = 2
    cudaMemcpyDeviceToDevice = 3
    cudaMemcpyDefault = 4


class cudaStreamCaptureMode(machine.Enumeration):
    cudaStreamCaptureModeThreadLocal = 1


def _outside_capture():
    assert machine.capturing() is None, "this call is not allowed during a capture"
    return machine.current_gpu()


@call
def cudaGetDeviceCount():
    if machine.started_in not in (None, os.getpid()):
        return cudaError_t.cudaErrorInitializationError, None
    return (OK, machine.GPUS) if machine.GPUS else (cudaError_t.cudaErrorNoDevice, None)


@call
def cudaDriverGetVersion():
    return OK, 12060


@call
def cudaMemGetInfo():
    machine.current_gpu()
    return OK, (1 << 33) - sum(len(data) for _, data in machine.device_memory.values()), 1 << 33


@call
def cudaMalloc(size):
    address = machine.new_handle()
    machine.device_memory[address] = (_outside_capture(), np.full(size, 0xFF, np.uint8))
    return OK, address


@call
def cudaHostAlloc(size, flags):
    data = np.full(size, 0xFF, np.uint8)
    machine.pinned_memory[data.ctypes.data] = (_outside_capture(), data)
    return OK, data.ctypes.data


@call
def cudaFree(address):
    assert machine.device_memory.pop(address)[0] == _outside_capture()
    return (OK,)


@call
def cudaFreeHost(address):
    _outside_capture()
    machine.pinned_memory.pop(address)[1].fill(0xFF)
    return (OK,)


@call
def cudaStreamCreateWithFlags(flags):
    assert flags == cudaStreamNonBlocking
    handle = machine.new_handle()
    machine.streams[handle] = machine.Stream(_outside_capture())
    return OK, handle


@call
def cudaStreamDestroy(stream):
    assert not machine.streams.pop(stream).pending
    return (OK,)


@call
def cudaStreamSynchronize(stream):
    assert stream != 0, "0 is not a stream that the array interface allows"
    gpu = machine.current_gpu()
    if stream not in (1, 2):  # the default streams, on which nothing here runs
        assert machine.streams[stream].gpu == gpu
        assert machine.streams[stream].recording is None, "a capturing stream cannot be waited for"
        while machine.streams[stream].pending:
            machine.streams[stream].pending.pop(0)()
    return (OK,)


@call
def cudaMemcpyAsync(destination, source, count, kind, stream):
    device, pinned = machine.device_memory, machine.pinned_memory
    target, origin = {1: (device, pinned), 2: (pinned, device), 3: (device, device)}[kind]
    machine.streams[stream].submit(
        lambda: np.copyto(machine.view(target, destination, count), machine.view(origin, source, count))
    )
    return (OK,)


@call
def cudaMemcpy2DAsync(destination, destination_pitch, source, source_pitch, width, height, kind, stream):
    ends = (destination, destination_pitch), (source, source_pitch)
    machine.streams[stream].submit(lambda: np.copyto(*(machine.rows(*end, width, height) for end in ends)))
    return (OK,)


@call
def cudaMemcpy2D(destination, destination_pitch, source, source_pitch, width, height, kind):
    assert (destination_pitch, machine.current_gpu()) == (width, machine.frames[source])
    ctypes.memmove(destination, machine.rows(source, source_pitch, width, height).tobytes(), width * height)
    return (OK,)


@call
def cudaStreamBeginCapture(stream, mode):
    _outside_capture()
    machine.streams[stream].recording = []
    machine.set_capturing(stream)
    return (OK,)


@call
def cudaStreamEndCapture(stream):
    assert machine.capturing() == stream, "a capture ends on the thread that began it"
    machine.set_capturing(None)
    recorded, machine.streams[stream].recording = machine.streams[stream].recording, None
    if None in recorded:
        return cudaError_t.cudaErrorStreamCaptureInvalidated, None
    handle = machine.new_handle()
    machine.graphs[handle] = recorded
    return OK, handle


@call
def cudaGraphInstantiate(graph, flags):
    handle = machine.new_handle() + 1  # odd, to tell it from a graph
    machine.graphs[handle] = list(machine.graphs[graph])
    return OK, handle


@call
def cudaGraphLaunch(executable, stream):
    assert executable % 2
    for work in machine.graphs[executable]:
        machine.streams[stream].submit(work)
    return (OK,)


@call
def cudaGraphDestroy(graph):
    assert not graph % 2
    del machine.graphs[graph]
    return (OK,)


@call
def cudaGraphExecDestroy(executable):
    assert executable % 2
    del machine.graphs[executable]
    return (OK,)
