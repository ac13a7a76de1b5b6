"""The make-believe GPUs. A call that would be undefined on real ones raises AssertionError."""

import enum
import itertools
import os
import threading
from collections import Counter

import numpy as np

GPUS = int(os.environ.get("STANDIN_GPUS", "2"))


class _ByAttributeOnly(enum.EnumMeta):
    def __getitem__(cls, name):
        raise TypeError("the real bindings' enumerations are not subscriptable")


class Enumeration(enum.IntEnum, metaclass=_ByAttributeOnly):
    pass


class Status(Enumeration):
    cudaSuccess = 0
    cudaErrorMemoryAllocation = 2
    cudaErrorInitializationError = 3
    cudaErrorInsufficientDriver = 35
    cudaErrorNoDevice = 100
    cudaErrorStreamCaptureInvalidated = 901


OK = Status.cudaSuccess
calls = Counter()
faults = {}  # a call's name, to the status that it gives
device_memory, pinned_memory, streams, graphs = {}, {}, {}, {}
frames = {}  # the GPU of each GpuArray, by its address
started_in = None

_handles = itertools.count(1)
_thread = threading.local()


def new_handle():
    return next(_handles) << 36


def contexts():
    return vars(_thread).setdefault("contexts", [])


def current_gpu():
    assert started_in == os.getpid(), "CUDA was used before cuInit, or after a fork"
    assert contexts(), "no context is current on this thread"
    assert contexts()[-1].startswith("primary"), "someone else's context is current"
    return int(contexts()[-1][-1])


def capturing():
    """The stream that this thread is capturing."""
    return vars(_thread).get("capturing")


def set_capturing(stream):
    _thread.capturing = stream


def view(memory, address, size):
    for base, (_, data) in list(memory.items()):
        if base <= address and address + size <= base + len(data):
            return data[address - base : address - base + size]
    raise AssertionError("an address outside any allocation of that kind")


def rows(address, pitch, width, height):
    assert width <= pitch
    data = view(device_memory, address, pitch * (height - 1) + width)
    return np.lib.stride_tricks.as_strided(data, (height, width), (pitch, 1))


class Stream:
    def __init__(self, gpu):
        self.gpu, self.pending, self.recording = gpu, [], None

    def submit(self, work):
        assert self.gpu == current_gpu(), "the stream belongs to another GPU"
        (self.pending if self.recording is None else self.recording).append(work)


def call(function):
    """Count it, and let a test make it fail."""

    def counted(*arguments):
        calls[function.__name__] += 1
        return (faults[function.__name__], None) if function.__name__ in faults else function(*arguments)

    counted.__wrapped__ = function
    return counted


class GpuArray:
    """What CuPy would hand over. Its rows have gaps, and its pixels arrive when its stream is waited for."""

    def __init__(self, image, gpu=0):
        height, width, _ = image.shape
        address, stream, pitch = new_handle(), new_handle(), 3 * width + 5
        device_memory[address] = (None, np.full(height * pitch, 99, np.uint8))
        streams[stream], frames[address] = Stream(gpu), gpu
        streams[stream].pending.append(
            lambda: np.copyto(rows(address, pitch, 3 * width, height), image.reshape(height, -1))
        )
        self.__cuda_array_interface__ = {
            "shape": image.shape,
            "typestr": image.dtype.str,
            "data": (address, False),
            "strides": (pitch, 3, 1),
            "stream": stream,
            "version": 3,
        }
