"""`bench`: how long a model takes from a frame to its boxes, and what it costs to hold."""

import re
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from ct_deploy.measure.probes import probe_image
from ct_deploy.runtime.artifacts import read_spec
from ct_deploy.runtime.batch import Batch
from ct_deploy.runtime.cuda.frames import GpuFrame
from ct_deploy.runtime.detector import Detector
from ct_deploy.runtime.engines import Outputs, engine_module
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.files import MODELS_FOLDER, StrPath
from ct_deploy.runtime.framing import Pixels, Placement, Size, size_of
from ct_deploy.runtime.images import load_image
from ct_deploy.runtime.reporter import Reporter

DEFAULT_FRAME = (640, 480)
_WARM_UP_RUNS = 3
_FEWEST_RUNS = 10


@dataclass(frozen=True)
class BenchOptions:
    engine: str = "auto"
    threads: int | None = None
    image: str | None = None
    """A picture to time on. Without one, a made-up 640x480 frame."""
    batch: int = 1
    seconds: float = 3.0
    device: str | None = None


@dataclass(frozen=True)
class Timing:
    """Times are for one call, which takes `batch` frames. The three parts are medians."""

    model: str
    engine: str
    precision: str
    threads: int
    frame: Size
    canvas: Size
    batch: int
    runs: int
    median_ms: float
    p99_ms: float
    framing_ms: float
    engine_ms: float
    results_ms: float
    frames_per_second: float
    load_ms: float
    memory_mb: float | None
    """The process's peak, Python and libraries included. Known on Linux only."""
    file_mb: float


def bench(model: StrPath, options: BenchOptions | None = None) -> Timing:
    """Time a model in a new process, so that its load time and memory are those of a service that has just started."""
    options = options or BenchOptions()
    if options.engine == "trt":  # so that a plan is built here, in sight, and not within the load time
        Detector(model, "trt", options.threads, device=options.device).close()
    request = msgspec.json.encode([str(model), options])
    child = subprocess.run([sys.executable, "-m", __name__], input=request, capture_output=True, check=False)
    if child.returncode:
        last_words = child.stderr.decode(errors="replace").strip().splitlines()[-1:]
        raise DeployError(
            last_words[0] if last_words else f"Timing {model} was killed. Try a smaller --batch or image."
        )
    return msgspec.json.decode(child.stdout.splitlines()[-1], type=Timing)


def models_at_hand(engine: str, reporter: Reporter) -> list[Path]:
    """The models in ./models/ that suit the engine."""
    found = []
    for path in sorted([*MODELS_FOLDER.glob("[!.]*.onnx"), *MODELS_FOLDER.glob("[!.]*.plan")]):
        try:
            spec = read_spec(path)
            if engine == "auto" and spec.plan:
                engine_module("trt").availability()
        except DeployError as error:
            reporter.note(f"Skipped {path}: {error}")
            continue
        needs_build = spec.engine == "trt" and not spec.plan
        if spec.engine in (None, engine) or (engine == "auto" and not needs_build):
            found.append(path)
    if not found:
        raise DeployError(f"There is no model for it in ./{MODELS_FOLDER}/. Name one, or run `ct-deploy export` first.")
    return found


def split_call(detector: Detector, frames: list[Pixels]) -> tuple[float, float, float]:
    """The seconds that one `detect` spends before the engine, in it, and after it."""
    engine, run = detector.engine, detector.engine.run
    inside, left = 0.0, 0.0

    def timed_run(batch: Batch) -> Outputs:
        nonlocal inside, left
        timed = _TimedBatch(batch.frames, batch.placements)
        entered = time.perf_counter()
        outputs = run(timed)
        left = time.perf_counter()
        inside += left - entered - timed.drawing
        return outputs

    engine.run = timed_run  # type: ignore[method-assign]
    try:
        start = time.perf_counter()
        detector.detect(frames)
        end = time.perf_counter()
    finally:
        del engine.run
    return left - start - inside, inside, end - left


class _TimedBatch(Batch):
    """The engine has the canvases drawn, but that is framing's time."""

    drawing = 0.0

    def draw(self, canvases: Pixels, leave_on_gpu: bool = False) -> list[tuple[int, GpuFrame, Placement]]:
        start = time.perf_counter()
        left = super().draw(canvases, leave_on_gpu)
        self.drawing = time.perf_counter() - start
        return left


def _measure(model: str, options: BenchOptions) -> Timing:
    frame = load_image(options.image) if options.image else probe_image(DEFAULT_FRAME)
    start = time.perf_counter()
    with Detector(model, options.engine, options.threads, device=options.device) as detector:
        load = time.perf_counter() - start
        frames = [frame] * options.batch
        for _ in range(_WARM_UP_RUNS):
            detector.detect(frames)
        calls: list[tuple[float, float, float]] = []
        deadline = time.perf_counter() + options.seconds
        while len(calls) < _FEWEST_RUNS or time.perf_counter() < deadline:
            calls.append(split_call(detector, frames))
    parts = 1000 * np.array(calls)
    totals = parts.sum(axis=1)
    framing, engine, results = np.median(parts, axis=0).tolist()
    return Timing(
        model=model,
        engine=detector.engine_name,
        precision=detector.spec.precision,
        threads=detector.threads,
        frame=size_of(frame),
        canvas=detector.spec.framing.place(size_of(frame)).canvas,
        batch=options.batch,
        runs=len(calls),
        median_ms=float(np.median(totals)),
        p99_ms=float(np.percentile(totals, 99)),
        framing_ms=framing,
        engine_ms=engine,
        results_ms=results,
        frames_per_second=float(1000 * options.batch / totals.mean()),
        load_ms=1000 * load,
        memory_mb=_peak_megabytes(),
        file_mb=Path(model).stat().st_size / 1e6,
    )


def _peak_megabytes() -> float | None:
    # Not getrusage, whose peak a child inherits from its parent.
    with suppress(OSError):
        if peak := re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text()):
            return int(peak[1]) * 1024 / 1e6
    return None


if __name__ == "__main__":
    try:
        timing = _measure(*msgspec.json.decode(sys.stdin.buffer.read(), type=tuple[str, BenchOptions]))
    except DeployError as error:
        sys.exit(str(error))
    print(msgspec.json.encode(timing).decode())
