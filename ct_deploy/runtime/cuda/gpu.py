"""A GPU, and its primary context, which torch and CuPy share."""

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ct_deploy.runtime.errors import DeployError, needs_extra

_AFTER_A_FORK = "If this process was forked from one that used CUDA, start it with spawn instead."
_CURES = {
    "cudaErrorMemoryAllocation": "The GPU is out of memory. Free some, or use a smaller canvas, batch or `contexts`.",
    "cudaErrorNoDevice": "No NVIDIA GPU is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use the engine ort.",
    "cudaErrorInitializationError": _AFTER_A_FORK,
    "CUDA_ERROR_NOT_INITIALIZED": _AFTER_A_FORK,
}


def cudart() -> Any:
    with needs_extra("tensorrt"):
        from cuda.bindings import runtime
    return runtime


def checked(result: tuple[Any, ...]) -> Any:
    """What a CUDA call gave, after its status."""
    if result[0] != 0:
        cure = _CURES.get(result[0].name, "Check the GPU with nvidia-smi, and start this process again.")
        raise DeployError(f"CUDA failed with {result[0].name}. {cure}")
    return result[1] if len(result) > 1 else None


def gpu_index(device: str | None) -> int | None:
    """N for "cuda:N", 0 for "cuda", and None for "cpu" or no device."""
    if device is None or device == "cpu":
        return None
    if match := re.fullmatch(r"cuda(?::(\d{1,4}))?", str(device)):
        return int(match[1] or 0)
    raise DeployError(f"There is no device named {device!r}. Give cpu, cuda or cuda:N.")


class Gpu:
    def __init__(self, index: int) -> None:
        count = _count()
        if index >= count:
            raise DeployError(
                f"There is no cuda:{index}: {count} GPUs are visible. Choose from cuda:0 to cuda:{count - 1}."
            )
        from cuda.bindings import driver

        self._driver = driver
        checked(driver.cuInit(0))
        device = checked(driver.cuDeviceGet(index))
        name = checked(driver.cuDeviceGetName(256, device)).split(b"\0")[0].decode()
        known = driver.CUdevice_attribute
        major, minor, cores = (
            checked(driver.cuDeviceGetAttribute(attribute, device))
            for attribute in (
                known.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                known.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                known.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
            )
        )
        self.name = f"{name} (compute {major}.{minor}, {cores} SMs)"  # every Orin module has the same name
        self._device = device
        self._context: Any = None

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make it this thread's GPU, and afterwards restore the caller's, which may be a context of pycuda's."""
        if self._context is None:
            # Never released: the last release would destroy memory that others in this process still use.
            self._context = checked(self._driver.cuDevicePrimaryCtxRetain(self._device))
        checked(self._driver.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent()


def gpu_holding(address: int) -> Gpu:
    cudart()  # names the missing package
    from cuda.bindings import driver

    ordinal = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return _shared_gpu(int(checked(driver.cuPointerGetAttribute(ordinal, address))))


_shared_gpu = functools.cache(Gpu)


def _count() -> int:
    runtime = cudart()
    status, count = runtime.cudaGetDeviceCount()
    if status == runtime.cudaError_t.cudaErrorInsufficientDriver:
        if version := runtime.cudaDriverGetVersion()[1]:
            raise DeployError(
                f"The NVIDIA driver is for CUDA {version // 1000}, which is older than cuda-bindings. "
                f"Update the driver, or run: pip install 'cuda-bindings=={version // 1000}.*', "
                f"with the TensorRT package that ends in -cu{version // 1000}."
            )
        raise DeployError(
            "No NVIDIA driver was found, so there is no GPU to run on. "
            "Install one (in Docker, add --gpus all), or use the engine ort."
        )
    return checked((status, count))
