"""All that needs a real GPU. It prints a line per check, and exits 1 if one failed.

    python -m benchmarks.gpu_check [CKPT --size WxH --calib DIR --images DIR --annotations COCO.json]

Without a checkpoint it checks CUDA alone, which needs neither TensorRT nor torch.
"""

import argparse
import importlib.util
import sys
import tempfile
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from ct_deploy import DeployError, Detector
from ct_deploy.build.builder import build
from ct_deploy.build.options import BuildOptions
from ct_deploy.cli.options import parse_size
from ct_deploy.measure.agreement import agreement
from ct_deploy.measure.evaluation import evaluate
from ct_deploy.measure.probes import probe_image
from ct_deploy.runtime.batch import batches
from ct_deploy.runtime.cuda.gpu import Gpu, checked, cudart
from ct_deploy.runtime.cuda.lane import Lane
from ct_deploy.runtime.engines.ort import import_onnxruntime
from ct_deploy.runtime.engines.trt.library import tensorrt_version
from ct_deploy.runtime.framing import Framing, Pixels
from ct_deploy.runtime.images import load_image
from ct_deploy.runtime.sources import image_paths, spread

Outcome = tuple[bool | None, str]  # passed, or None if it cannot run here; and what was measured


def echo(gpu: Gpu, seed: int, hand_over: Callable[[Pixels], Any] = lambda image: image) -> bool:
    """Canvases go through a lane whose network is a copy, and must come back as they were, through a graph."""
    framing, cuda, size = Framing(pad_colour=(1, 2, 3)).on_canvas((256, 128)), cudart(), 256 * 128 * 3
    with gpu.current():
        lane = Lane(size, size)

        def copy(stream: int) -> None:
            kind = cuda.cudaMemcpyKind.cudaMemcpyDeviceToDevice
            checked(cuda.cudaMemcpyAsync(lane.output_address, lane.input_address, size, kind, stream))

        images = [probe_image(shape, seed) for shape in [(256, 128), (201, 99), (640, 480)] * 5]
        same = [
            np.array_equal(lane.run(batch, copy), framing.frame(image)[0].ravel())
            for image, batch in zip(images, batches(map(hand_over, images), framing, lambda _: 1), strict=True)
        ]
        captured = lane.captured
        lane.close()
    return all(same) and captured


def cuda_in_threads(gpu: Gpu) -> Outcome:
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(partial(echo, gpu), range(16)))
    return all(results), f"{sum(results)} of 16 lanes on 8 threads gave their canvases back through a CUDA graph"


def frames_from_torch(gpu: Gpu) -> Outcome:
    if not torch_has_cuda():
        return None, "torch has no CUDA here"
    import torch

    return echo(gpu, 0, lambda image: torch.from_numpy(image).cuda()), "pasted on the GPU, and resized on the host"


def frames_from_cupy(gpu: Gpu) -> Outcome:
    if importlib.util.find_spec("cupy") is None:
        return None, "CuPy is not installed"
    cupy = importlib.import_module("cupy")

    def pitched_and_late(image: Pixels) -> Any:
        frame = cupy.zeros((image.shape[0], image.shape[1] + 7, 3), cupy.uint8)[:, : image.shape[1]]
        pixels = cupy.asarray(image)
        cupy.ones((4096, 4096)) @ cupy.ones((4096, 4096))  # so that the copy is still waiting when we return
        frame[...] = pixels
        return frame

    with cupy.cuda.Stream(non_blocking=True):
        return echo(gpu, 0, pitched_and_late), "rows with a pitch, written on a busy stream of the caller's"


def torch_has_cuda() -> bool:
    return importlib.util.find_spec("torch") is not None and importlib.import_module("torch").cuda.is_available()


class TensorRtChecks:
    def __init__(self, arguments: argparse.Namespace, gpu: Gpu, scratch: Path) -> None:
        from ct_deploy.export.exporter import export

        self.arguments, self.gpu, self.scratch = arguments, gpu, scratch
        self.model = export(arguments.checkpoint, scratch / "model.onnx", size=arguments.size)
        self.frames = [load_image(path) for path in spread(image_paths(arguments.images), 30)]
        self.repeats = 1 if arguments.quick else 100

    @cached_property
    def plans(self) -> dict[str, Path]:
        kinds = [BuildOptions("trt", "fp32"), BuildOptions("trt", "fp16")]
        kinds.append(BuildOptions("trt", "int8", calib=self.arguments.calib))
        return {str(kind.precision): build(self.model, self.scratch / f"{kind.precision}.plan", kind) for kind in kinds}

    def parity(self) -> Outcome:
        [result] = evaluate([self.plans["fp32"]], self.arguments.images, against=self.model)
        return (result.same_boxes or 0) >= 99, f"the FP32 plan gives {result.same_boxes:.2f}% of the CPU's boxes"

    def accuracy(self) -> Outcome:
        models = [self.model, self.plans["fp16"], self.plans["int8"]]
        results = evaluate(models, self.arguments.images, self.arguments.annotations)
        fp32, fp16, int8 = (result.accuracy.ap if result.accuracy else 0 for result in results)
        slack = 3 if self.arguments.quick else 0
        passed = fp16 >= fp32 - 0.1 - slack and int8 >= fp32 - 0.5 - slack
        return passed, f"AP {fp32:.2f} in FP32, {fp16:.2f} in FP16, {int8:.2f} in INT8"

    def batches_in_a_range(self) -> Outcome:
        plan = build(self.model, self.scratch / "batch.plan", BuildOptions("trt", max_batch=4))
        with Detector(plan) as batched, Detector(self.plans["fp16"]) as single:
            value = agreement(batched.detect(self.frames[:11], 0), single.detect(self.frames[:11], 0))
        return value > 98, f"batches of 4, 4 and 3 agree {value:.2f}% with single frames"

    def threads(self) -> Outcome:
        """Both precisions at once, in one process."""
        with Detector(self.plans["fp16"]) as fp16, Detector(self.plans["int8"]) as int8, ThreadPoolExecutor(8) as pool:
            jobs = [(one, frame, one.detect(frame).boxes) for frame in self.frames for one in (fp16, int8)]
            same = list(pool.map(lambda job: np.array_equal(job[0].detect(job[1]).boxes, job[2]), jobs * self.repeats))
        return all(same), f"{sum(same)} of {len(same)} calls on 8 threads gave what one thread gives"

    def soak(self) -> Outcome:
        random = np.random.default_rng(0)

        def churn(frames: int, cycles: int) -> tuple[float, float]:
            for _ in range(cycles):
                with Detector(self.plans["fp16"]) as other:
                    other.warm_up()
            for _ in range(frames):
                detector.detect(np.zeros((*random.integers(1, 1200, 2), 3), np.uint8))
            with self.gpu.current():
                _, free, total = cudart().cudaMemGetInfo()
            return int(Path("/proc/self/statm").read_text().split()[1]), total - free

        with Detector(self.plans["fp16"]) as detector:
            before, after = churn(10 * self.repeats, 3), churn(100 * self.repeats, 1 + self.repeats // 2)
        host, device = (100 * (late / early - 1) for early, late in zip(before, after, strict=True))
        return max(host, device) < 5, f"memory grew {host:.1f}% on the host and {device:.1f}% on the whole GPU"

    def first_use(self) -> Outcome:
        with Detector(self.model, "trt") as built, Detector(self.plans["fp16"]) as planned:
            value = agreement(built.detect(self.frames, 0), planned.detect(self.frames, 0))
        return value > 98, f"the cache's plan agrees {value:.2f}% with the FP16 plan"

    def cuda_provider(self) -> Outcome:
        if "CUDAExecutionProvider" not in import_onnxruntime().get_available_providers():
            return None, "onnxruntime-gpu is not installed"
        [result] = evaluate([self.model], self.arguments.images, against=self.model, device="cuda:0")
        return (result.same_boxes or 0) >= 99, f"ONNX Runtime on CUDA gives {result.same_boxes:.2f}% of the CPU's boxes"

    def latency(self) -> Outcome:
        from benchmarks import gpu_peers, peers
        from benchmarks.peers import median_times
        from ct_deploy.checkpoints.loader import load_checkpoint

        network, _ = load_checkpoint(self.arguments.checkpoint)
        with Detector(self.plans["fp16"]) as fp16, Detector(self.plans["int8"]) as int8, self.gpu.current():
            spec = fp16.spec
            canvas = spec.framing.frame(self.frames[0])[0]
            with gpu_peers.plain_tensorrt(network, spec.top_k, canvas, self.scratch) as loop:
                contenders = {"plain TensorRT": peers.framed(loop, spec)}
                contenders |= {"fp16": partial(fp16.detect, threshold=0), "int8": partial(int8.detect, threshold=0)}
                if torch_has_cuda():
                    contenders["PyTorch FP16"] = peers.framed(gpu_peers.pytorch_half(network, spec.top_k), spec)
                found = {name: list(map(detect, self.frames)) for name, detect in contenders.items()}
                times = median_times(contenders, self.frames, rounds=1 + self.repeats // 5, calls=self.repeats)
        fair = all(agreement(one, found["fp16"]) > 85 for one in found.values())
        ratio = times["plain TensorRT"] / times["fp16"]
        listed = ", ".join(f"{name} {milliseconds:.3f} ms" for name, milliseconds in times.items())
        return fair and ratio >= 2, f"{listed}; fp16 is {ratio:.2f}x the plain loop (target 2x); same boxes: {fair}"


def report(name: str, check: Callable[[], Outcome]) -> bool:
    try:
        passed, measured = check()
    except Exception as error:  # one failure must not cost the other checks their turn on the GPU
        traceback.print_exc()
        passed, measured = False, str(error)
    print(f"{'skip' if passed is None else 'ok' if passed else 'FAIL':4}  {name}: {measured}", flush=True)
    return passed is not False


def main(arguments: argparse.Namespace, scratch: Path) -> bool:
    gpu = Gpu(0)
    print(gpu.name)
    cuda_checks = cuda_in_threads, frames_from_torch, frames_from_cupy
    results = [report(check.__name__, partial(check, gpu)) for check in cuda_checks]
    if arguments.checkpoint:
        print(tensorrt_version())
        checks = TensorRtChecks(arguments, gpu, scratch)
        names = "parity", "accuracy", "batches_in_a_range", "threads", "soak", "first_use", "cuda_provider", "latency"
        results += [report(name, getattr(checks, name)) for name in names]
    return all(results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, nargs="?")
    parser.add_argument("--size", type=parse_size, default=(512, 512))
    for option in "--calib", "--images", "--annotations":
        parser.add_argument(option, type=Path)
    parser.add_argument("--quick", action="store_true", help="few repeats and a loose AP limit, to try the script")
    with tempfile.TemporaryDirectory() as folder:
        try:
            sys.exit(0 if main(parser.parse_args(), Path(folder)) else 1)
        except DeployError as error:
            sys.exit(str(error))
