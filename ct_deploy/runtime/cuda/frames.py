"""Frames that are already on a GPU."""

from dataclasses import dataclass
from typing import Any, Protocol, TypeGuard

import numpy as np

from ct_deploy.runtime.cuda.gpu import Gpu, checked, cudart, gpu_holding
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.framing import Pixels

_LEGACY_STREAM = 1


class CudaArray(Protocol):
    @property
    def __cuda_array_interface__(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class GpuFrame:
    """uint8 BGR (H, W, 3), with all work on it finished."""

    owner: CudaArray
    gpu: Gpu
    address: int
    shape: tuple[int, int, int]
    pitch: int
    """The bytes from one row to the next."""

    def download(self) -> Pixels:
        runtime, pixels = cudart(), np.empty(self.shape, np.uint8)
        height, row = self.shape[0], 3 * self.shape[1]
        kind = runtime.cudaMemcpyKind.cudaMemcpyDefault
        with self.gpu.current():
            checked(runtime.cudaMemcpy2D(pixels.ctypes.data, row, self.address, self.pitch, row, height, kind))
        return pixels


def is_on_gpu(image: object) -> TypeGuard[CudaArray]:
    return hasattr(image, "__cuda_array_interface__")


def gpu_frame(array: CudaArray) -> GpuFrame:
    interface = array.__cuda_array_interface__
    shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
    if dtype != np.uint8 or len(shape) != 3 or shape[2] != 3 or not all(shape):
        raise DeployError(f"A frame on the GPU must be uint8 BGR (height, width, 3), not {dtype} {shape}. Convert it.")
    pitch, *inner = interface.get("strides") or (3 * shape[1], 3, 1)
    if inner != [3, 1] or pitch < 3 * shape[1]:
        raise DeployError("The pixels of a row on the GPU must be adjacent. Give a contiguous copy of the frame.")
    gpu = gpu_holding(interface["data"][0])
    # Before version 3, as in torch, the interface names no stream, and the default one is the best guess.
    if (stream := interface.get("stream", _LEGACY_STREAM)) is not None:
        with gpu.current():  # each GPU has its own default stream
            checked(cudart().cudaStreamSynchronize(stream))
    return GpuFrame(array, gpu, interface["data"][0], shape, pitch)
