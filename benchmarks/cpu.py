"""ct-deploy beside its peers on the CPU, from a frame to its boxes, in one interleaved run.

    python -m benchmarks.cpu CKPT --size WxH --calib DIR --images DIR [--annotations COCO.json]

Our models are made by `export` and `build` with their defaults. AP is measured on the very models that are timed.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks import peers
from benchmarks.peers import Contender
from ct_deploy import Detector
from ct_deploy.build.builder import build
from ct_deploy.build.options import BuildOptions
from ct_deploy.build.samples import CALIBRATION_IMAGES
from ct_deploy.checkpoints.loader import load_checkpoint
from ct_deploy.cli.options import parse_size
from ct_deploy.cli.terminal import TerminalReporter, table
from ct_deploy.export.exporter import export
from ct_deploy.measure.coco import read_annotations
from ct_deploy.measure.timing import split_call
from ct_deploy.runtime.artifacts import read_spec
from ct_deploy.runtime.framing import Pixels
from ct_deploy.runtime.images import load_image
from ct_deploy.runtime.sources import image_paths, spread

EAGER, PLAIN, STOCK = "PyTorch eager", "plain export", "stock INT8"
EXPORT, FP32, INT8 = "ct-deploy export", "ct-deploy fp32", "ct-deploy int8"
RATIOS = [(EXPORT, PLAIN), (FP32, PLAIN), (FP32, EAGER), (INT8, STOCK), (INT8, PLAIN), (INT8, EAGER)]


def race(contenders: dict[str, Contender], frames: Sequence[Pixels], rounds: int, calls: int = 3) -> dict[str, float]:
    """Median milliseconds. They take turns, so a busy moment falls on all alike; each turn starts with a warm-up."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds):
        for name, detect in contenders.items():
            time.sleep(0.05)  # PyTorch's threads spin for a while after it
            detect(frames[0])
            for index in range(calls * turn, calls * (turn + 1)):
                start = time.perf_counter()
                detect(frames[index % len(frames)])
                times[name].append(1000 * (time.perf_counter() - start))
    return {name: statistics.median(values) for name, values in times.items()}


def main(arguments: argparse.Namespace, scratch: Path) -> None:
    reporter = TerminalReporter()
    ours = {EXPORT: export(arguments.checkpoint, scratch / "ours.onnx", size=arguments.size, reporter=reporter)}
    ours[FP32] = build(ours[EXPORT], scratch / "fp32.onnx", BuildOptions(), reporter)
    ours[INT8] = build(ours[EXPORT], scratch / "int8.onnx", BuildOptions(calib=arguments.calib), reporter)
    spec, verdict = read_spec(ours[EXPORT]), read_spec(ours[INT8]).verdict
    assert verdict is not None

    plain = peers.Plain(load_checkpoint(arguments.checkpoint)[0], spec.top_k)
    canvases = [spec.framing.frame(load_image(p))[0] for p in spread(image_paths(arguments.calib), CALIBRATION_IMAGES)]
    theirs = {PLAIN: scratch / "plain.onnx", STOCK: scratch / "stock.onnx"}
    with reporter.step("Making the peers"):
        peers.export_plain(plain, canvases[0], theirs[PLAIN])
        peers.quantise_stock(theirs[PLAIN], canvases, theirs[STOCK])

    frames = [load_image(path) for path in spread(image_paths(arguments.images), 30)]
    columns: dict[str, dict[str, str]] = {}
    for threads in arguments.threads:
        detectors = {name: Detector(path, threads=threads) for name, path in ours.items()}
        contenders: dict[str, Contender] = {
            EAGER: peers.framed(peers.eager(plain, threads), spec),
            **{name: peers.framed(peers.onnx_runtime(path, threads), spec) for name, path in theirs.items()},
            **{name: partial(detector.detect, threshold=0) for name, detector in detectors.items()},
        }
        with reporter.step(f"Timing at {threads} threads"):
            times = race(contenders, frames, arguments.rounds)
        calls = [split_call(detectors[INT8], [frame]) for frame in frames]
        outside = statistics.median(1 - call[1] / sum(call) for call in calls)
        columns[f"{threads} thread{'s' * (threads > 1)}"] = {
            **{name: f"{milliseconds:.1f} ms" for name, milliseconds in times.items()},
            **{f"{fast} / {slow}": f"{times[slow] / times[fast]:.2f}x" for fast, slow in RATIOS},
            "int8, outside the engine": f"{outside:.1%}",
        }
    rows = list(next(iter(columns.values())))
    if arguments.annotations:
        labels = read_annotations(arguments.annotations)
        ids = labels.image_ids(arguments.images)
        columns["AP"] = {
            name: f"{labels.score({image: detect(load_image(path)) for path, image in ids.items()}).ap:.2f}"
            for name, detect in reporter.track(contenders.items(), "Measuring AP", len(contenders))
        }
    print(f"{len(spec.class_names)} classes, {spec.framing.describe()}")
    print(f"int8: {verdict.lowered_share:.0%} quantised, {verdict.describe()}")
    table([["", *columns], *([row, *(column.get(row, "") for column in columns.values())] for row in rows)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--size", type=parse_size, default=(512, 512))
    parser.add_argument("--calib", type=Path, required=True)
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--annotations", type=Path)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=15)
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), Path(folder))
