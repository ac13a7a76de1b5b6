"""TensorRT 10.3's interface, as far as ct-deploy uses it. A plan holds its ONNX graph, which runs on the CPU."""

import enum as _enum
import json as _json
import os as _os
import threading as _threading
import weakref as _weakref

import numpy as _np
from cuda.bindings import machine as _machine

__version__ = _os.environ.get("STANDIN_VERSION", "10.3.0")

_settings = {"capturable": True, "scores": 1.0}  # for tests to spoil
_configs = []


class NetworkDefinitionCreationFlag(_enum.IntEnum):
    STRONGLY_TYPED = 1


class BuilderFlag(_enum.IntEnum):
    TF32 = 6


class MemoryPoolType(_enum.IntEnum):
    WORKSPACE = 0


class ILogger:
    class Severity(_enum.IntEnum):
        ERROR = 1
        WARNING = 2

    def __init__(self):
        self._started = True

    def _error(self, message):
        assert self._started
        self.log(ILogger.Severity.ERROR, message)


class IProgressMonitor:
    def __init__(self):
        self._started = True


class ITensor:
    __slots__ = ("shape",)


class INetworkDefinition:
    __slots__ = ("_input", "_onnx", "_parser", "name")

    def get_input(self, index):
        return [self._input][index]


class OnnxParser:
    __slots__ = ("__weakref__", "_network", "num_errors")

    def __init__(self, network, logger):
        self._network, self.num_errors = network, 0

    def parse(self, model):
        import onnx

        proto = onnx.load_from_string(bytes(model))
        onnx.checker.check_model(proto, full_check=True)
        network = self._network
        network._onnx, network._parser, network._input, network.name = bytes(model), _weakref.ref(self), ITensor(), ""
        network._input.shape = tuple(side.dim_value or -1 for side in proto.graph.input[0].type.tensor_type.shape.dim)
        return True

    def get_error(self, index):
        raise IndexError(index)


class IOptimizationProfile:
    __slots__ = ("_shapes",)

    def set_shape(self, name, least, usual, most):
        assert name == "images"
        assert all(0 < a <= b <= c for a, b, c in zip(least, usual, most, strict=True))
        self._shapes = least, most


class ITimingCache:
    __slots__ = ("_data",)

    def serialize(self):
        return memoryview(self._data)


class IBuilderConfig:
    __slots__ = ("_cache", "_cleared", "_profile", "_workspace", "progress_monitor")

    def __init__(self):
        self._cache = self._profile = self._workspace = self.progress_monitor = None
        self._cleared = set()

    def clear_flag(self, flag):
        self._cleared.add(BuilderFlag(flag))

    def set_memory_pool_limit(self, pool, size):
        self._workspace = size

    def add_optimization_profile(self, profile):
        self._profile = profile
        return 0

    def create_timing_cache(self, data):
        cache = ITimingCache()
        cache._data = bytes(data) or b"timings"
        return cache if cache._data.startswith(b"timings") else None

    def set_timing_cache(self, cache, ignore_mismatch):
        assert ignore_mismatch is False
        self._cache = cache
        return True


class Builder:
    __slots__ = ("_logger",)

    def __init__(self, logger):
        _machine.current_gpu()
        self._logger = logger

    def create_network(self, flags):
        assert flags == 1 << NetworkDefinitionCreationFlag.STRONGLY_TYPED
        return INetworkDefinition()

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        assert network._parser() is not None, "the parser owns the weights, and is gone"
        _configs.append(config)
        shape = network._input.shape
        if -1 in shape and config._profile is None:
            return self._logger._error("Network has dynamic inputs, but no optimization profile")
        bounds = config._profile._shapes if config._profile else (shape, shape)
        assert all(side in (-1, low) and side in (-1, high) for side, low, high in zip(shape, *bounds, strict=True))
        if monitor := config.progress_monitor:
            monitor.phase_start("Building", None, 2)
            going = all(monitor.step_complete("Building", step) for step in range(2))
            monitor.phase_finish("Building")
            if not going:
                return None
        if config._cache:
            config._cache._data += b"+"
        if log := _os.environ.get("STANDIN_BUILD_LOG"):
            with open(log, "a") as file:  # noqa: PTH123
                file.write("built\n")
        name = network.name if len(network.name) < 4096 else ""
        header = [__version__, _machine.current_gpu(), len(network._onnx), name, bounds]
        # Reversed, since a real plan keeps nothing of the ONNX file's metadata.
        return memoryview(_json.dumps(header).encode() + b"\n" + network._onnx[::-1])


class Runtime:
    __slots__ = ("__weakref__", "_logger")

    def __init__(self, logger):
        self._logger = logger

    def deserialize_cuda_engine(self, data):
        header, _, body = bytes(data).partition(b"\n")
        version, gpu, size, _, bounds = _json.loads(header)
        if size != len(body):
            return self._logger._error("Serialization assertion plan->header.size == blobSize failed")
        if (version, gpu) != (__version__, _machine.current_gpu()):
            return self._logger._error("The engine plan file is not compatible with this version or device")
        return ICudaEngine(self, body[::-1], bounds, gpu)


class ICudaEngine:
    __slots__ = ("_bounds", "_gpu", "_runtime", "_session")

    def __init__(self, runtime, model, bounds, gpu):
        import onnx
        import onnx_ir

        from ct_deploy.build.graph import apply, serialised
        from ct_deploy.build.passes.emulated_half import emulate_half
        from ct_deploy.runtime.engines.ort import new_session

        emulated = apply(onnx_ir.from_proto(onnx.load_from_string(model)), [emulate_half])
        self._session = new_session(serialised(emulated), threads=1)
        self._runtime, self._bounds, self._gpu = _weakref.ref(runtime), bounds, gpu

    def create_execution_context(self):
        assert self._runtime() is not None, "the runtime must outlive its engines"
        assert _machine.current_gpu() == self._gpu
        _machine.calls["create_execution_context"] += 1
        return IExecutionContext(self)


class IExecutionContext:
    __slots__ = ("_addresses", "_busy", "_engine", "_last_enqueued", "_shape")

    def __init__(self, engine):
        self._engine, self._addresses, self._busy = engine, {}, _threading.Lock()
        self._shape = self._last_enqueued = None

    def set_tensor_address(self, name, address):
        assert type(address) is int
        assert address % 256 == 0
        self._addresses[name] = address
        return name in ("images", "boxes", "scores", "labels")

    def set_input_shape(self, name, shape):
        fits = all(low <= side <= high for side, low, high in zip(shape, *self._engine._bounds, strict=True))
        self._shape = tuple(shape) if fits else self._shape
        return fits

    def execute_async_v3(self, stream_handle):
        assert type(stream_handle) is int
        assert _machine.current_gpu() == self._engine._gpu
        shape, addresses, stream = self._shape, dict(self._addresses), _machine.streams[stream_handle]
        if shape is None or len(addresses) < 4:
            return False
        if stream.recording is not None:
            assert self._last_enqueued == shape, "enqueue once after a change of shape, before capturing"
            if not _settings["capturable"]:
                stream.recording.append(None)
                return False
        self._last_enqueued = shape

        def work():
            assert self._shape == shape, "the context changed under a graph that captured it"
            assert self._busy.acquire(blocking=False), "two threads share a context"
            images = _machine.view(_machine.device_memory, addresses["images"], int(_np.prod(shape))).reshape(shape)
            outputs = [output.name for output in self._engine._session.get_outputs()]
            for name, result in zip(outputs, self._engine._session.run(None, {"images": images}), strict=True):
                data = (
                    (result * _np.float32(_settings["scores"]) if name == "scores" else result).ravel().view(_np.uint8)
                )
                _machine.view(_machine.device_memory, addresses[name], len(data))[:] = data
            self._busy.release()

        stream.submit(work)
        return True
