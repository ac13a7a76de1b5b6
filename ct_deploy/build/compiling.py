"""TensorRT's builder: one path for 10.3 to 11 and RTX, since the precision is all in the ONNX graph."""

import hashlib
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from ct_deploy.build.options import BuildOptions
from ct_deploy.runtime.engines.trt.library import import_tensorrt, is_rtx, logger_for, take_error, tensorrt_version
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.files import cache_folder, staged
from ct_deploy.runtime.reporter import Reporter
from ct_deploy.runtime.spec import INPUT, Spec


@contextmanager
def parsed(onnx: bytes) -> Iterator[tuple[Any, Any]]:
    """A builder and its strongly typed network. The parser owns the weights, so use them inside the block."""
    trt = import_tensorrt()
    logger = logger_for(trt)
    take_error()
    try:
        builder = trt.Builder(logger)
    except TypeError as error:  # how the bindings say that it gave nothing
        raise DeployError(
            f"{tensorrt_version()} cannot start ({take_error()}). Install the one for this driver's CUDA version."
        ) from error
    # The flag's bit differs between versions.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(onnx):
        reason = " ".join(str(parser.get_error(0)).split())[:300] if parser.num_errors else take_error()
        raise DeployError(
            f"{tensorrt_version()} cannot read the graph ({reason}). Prepare it again, or upgrade TensorRT."
        )
    yield builder, network


def compile_plan(onnx: bytes, spec: Spec, name: str | None, options: BuildOptions, reporter: Reporter) -> bytes:
    """With the GPU current, if there is one. `name` becomes the network's."""
    trt, profile = import_tensorrt(), spec.profile
    assert profile is not None
    with parsed(onnx) as (builder, network), reporter.step("Building the plan") as status:
        if name:
            network.name = name
        config = builder.create_builder_config()
        config.clear_flag(trt.BuilderFlag.TF32)  # on by default, it would make our FP32 layers only as exact as FP16
        if is_rtx():
            config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # which it needs to be captured in a graph
        if options.workspace is not None:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options.workspace << 20)
        if -1 in tuple(network.get_input(0).shape):
            shapes = builder.create_optimization_profile()
            bounds = (1, profile.smallest), (profile.max_batch, profile.usual), (profile.max_batch, profile.largest)
            shapes.set_shape(INPUT, *((batch, height, width, 3) for batch, (width, height) in bounds))
            config.add_optimization_profile(shapes)
        with _timing_cache(config, spec, options.timing_cache, reporter), _deferred_ctrl_c() as stop:
            monitor = _monitor(trt, status, stop)  # it must outlive the build
            config.progress_monitor = monitor
            plan = builder.build_serialized_network(network, config)
        if plan is None:
            raise DeployError(
                f"{tensorrt_version()} could not build the plan ({take_error()}). "
                "If it lacked memory, use a smaller canvas or batch, or change --workspace."
            )
        return bytes(plan)


@contextmanager
def _deferred_ctrl_c() -> Iterator[threading.Event]:
    """Ctrl-C sets the event, and raises when the block ends. Raised inside a callback, TensorRT would swallow it."""
    stop = threading.Event()
    with ExitStack() as restore:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            restore.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, lambda *_: stop.set()))
        yield stop
    if stop.is_set():
        raise KeyboardInterrupt


def _monitor(trt: Any, status: Callable[[str], None], stop: threading.Event) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.steps: dict[str, int] = {}

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            self.steps[phase_name] = num_steps

        def step_complete(self, phase_name: str, step: int) -> bool:
            status(f"{phase_name} {step + 1}/{self.steps.get(phase_name, '?')}")
            return not stop.is_set()

        def phase_finish(self, phase_name: str) -> None:
            self.steps.pop(phase_name, None)

    return Monitor()


@contextmanager
def _timing_cache(config: Any, spec: Spec, chosen: Path | None, reporter: Reporter) -> Iterator[None]:
    """Kernel timings from earlier builds. TensorRT-RTX times nothing while it builds, so it has none."""
    if is_rtx():
        yield
        return
    path = chosen or cache_folder() / f"{hashlib.sha256(str(spec.plan).encode()).hexdigest()[:32]}.timings"
    cache = config.create_timing_cache(path.read_bytes() if path.is_file() else b"")
    if cache is None or not config.set_timing_cache(cache, False):
        if chosen:  # it is the user's file, and not ours to replace
            raise DeployError(f"{path} is no timing cache of this GPU and TensorRT ({take_error()}). Name a new file.")
        reporter.note(f"Starting {path} afresh ({take_error()}).")
        cache = config.create_timing_cache(b"")
        config.set_timing_cache(cache, False)
    yield
    with suppress(*(() if chosen else (DeployError, OSError))), staged(path) as draft:  # the default may be read-only
        draft.write_bytes(bytes(cache.serialize()))
