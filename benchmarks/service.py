"""What a service sees: threads, memory over time, video, and large files. Linux only.

python -m benchmarks.service MODEL VIDEO [--checks memory sharing ...]
"""

import argparse
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from ct_deploy import Detector
from ct_deploy.runtime.batch import batches
from ct_deploy.runtime.framing import Pixels, size_of
from ct_deploy.runtime.video import frames, sample_frames, video_writer


def samples(video: Path, count: int = 20) -> list[Pixels]:
    return [pixels for _, pixels in sample_frames(video, count)]


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def same_results(model: Path, video: Path) -> str:
    images = samples(video)
    with Detector(model) as detector, ThreadPoolExecutor(8) as pool:
        expected = [found.to_records() for found in detector.detect(images, 0.02)]

        def differing(thread: int) -> int:
            order = np.random.default_rng(thread).integers(len(images), size=2000)
            return sum(detector.detect(images[index], 0.02).to_records() != expected[index] for index in order)

        boxes = sum(map(len, expected)) / len(images)
        return f"{sum(pool.map(differing, range(8)))} of 8 x 2,000 results differ ({boxes:.0f} boxes each)"


def memory(model: Path, video: Path) -> str:
    [image], random = samples(video, 1), np.random.default_rng(0)

    def churn(count: int, cycles: int) -> float:
        for size in [(1500, 1500), *random.integers(1, 1500, (count, 2)).tolist()]:
            detector.detect(np.asarray(cv2.resize(image, size, interpolation=cv2.INTER_NEAREST)))
        for _ in range(cycles):
            with Detector(model) as other:
                other.detect(image)
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6

    with Detector(model) as detector:
        before, after = churn(500, 5), churn(10_000, 50)
    return (
        f"{before:.1f} MB after warm-up, {after:.1f} MB after 10,000 frames and 50 cycles ({after / before - 1:+.1%})"
    )


def video_rate(model: Path, video: Path) -> str:
    def ratio(threads: int) -> float:
        with Detector(model, threads=threads) as detector:
            drawn = next(batches(samples(video, 1), detector.spec.framing, lambda _: 1)).drawn()
            count = int(0.7 / min(seconds(lambda: detector.engine.run(drawn)) for _ in range(5)))

            def streamed() -> float:
                results = detector.stream(video)
                next(results)  # opening the file is not part of the rate
                return seconds(lambda: sum(1 for _ in islice(results, count)))

            def bare() -> float:
                return seconds(lambda: [detector.engine.run(drawn) for _ in range(count)])

            return statistics.median(bare() / streamed() for _ in range(15))

    return ", ".join(f"{ratio(threads):.0%} of the engine's rate at {threads} threads" for threads in (1, 2))


def video_memory(model: Path, video: Path) -> str:
    report = "import sys; from ct_deploy.cli import run; run(sys.argv[1:]); print(open('/proc/self/status').read())"
    peaks = {}
    with tempfile.TemporaryDirectory() as folder:
        for count in 130, 1300:
            with video_writer(Path(folder, "in/clip.mp4"), size_of(samples(video, 1)[0]), 25) as write:
                for pixels, _, _ in islice(frames(video), count):
                    write(pixels)
            arguments = ["detect", str(model.resolve()), "in/clip.mp4", "--json", "out.jsonl", "--draw", "out"]
            status = subprocess.check_output([sys.executable, "-c", report, *arguments], cwd=folder, text=True)
            peaks[count] = int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e6
    return ", ".join(f"a peak of {peak:.0f} MB for {count} frames" for count, peak in peaks.items())


def calls_in_a_second(detector: Detector, image: Pixels, start: float) -> float:
    detector.detect(image)
    time.sleep(max(0, start - time.time()))
    count, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < 1:
        detector.detect(image)
        count += 1
    return count / elapsed


def sharing(model: Path, video: Path) -> str:
    [image], single, default = samples(video, 1), Detector(model, threads=1), Detector(model)
    spawn = multiprocessing.get_context("spawn")
    with ThreadPoolExecutor(2) as threads, ProcessPoolExecutor(2, spawn) as processes:
        arrangements = [(processes, single), (threads, single), (threads, default)]
        rates = [
            [
                sum(pool.map(calls_in_a_second, [one] * 2, [image] * 2, [time.time() + 0.5] * 2))
                for pool, one in arrangements
            ]
            for _ in range(8)
        ][1:]
    shared = [statistics.median(row[index] / row[0] for row in rates) for index in (1, 2)]
    return f"two threads reach {shared[0]:.0%} of two processes with threads=1, and {shared[1]:.0%} with the default"


def large_jpeg(model: Path, video: Path) -> str:
    ratios = []
    with tempfile.TemporaryDirectory() as folder, Detector(model) as detector:
        for size in (1920, 1080), (4000, 3000), (8660, 5774):
            path, grain = f"{folder}/large.jpg", np.random.default_rng(0).integers(0, 12, (*size[::-1], 3), np.uint8)
            cv2.imwrite(path, cv2.add(cv2.resize(samples(video, 1)[0], size), grain), [cv2.IMWRITE_JPEG_QUALITY, 92])
            ours = partial(detector.detect, path)
            theirs = partial(lambda path: detector.detect(np.asarray(cv2.imread(path))), path)
            speed = statistics.median(seconds(theirs) / seconds(ours) for _ in range(15))
            ratios.append(f"{speed:.2f}x at {size[0] * size[1] / 1e6:.0f} MP")
    return f"by path, over cv2.imread and detect: {', '.join(ratios)}"


CHECKS = {check.__name__: check for check in (memory, same_results, video_rate, video_memory, sharing, large_jpeg)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("video", type=Path)
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=list(CHECKS))
    arguments = parser.parse_args()
    for name in arguments.checks:
        print(f"{name}: {CHECKS[name](arguments.model, arguments.video)}", flush=True)
