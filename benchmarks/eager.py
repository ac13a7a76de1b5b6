"""Builds for the CPU beside PyTorch eager, the only peer that takes every family and deformable convolution.

    python -m benchmarks.eager CKPT... --calib DIR --work DIR [--size WxH] [--threads N...]

The builds' accuracy is not judged, so seeded weights will do. Empty the work folder after changing ct-deploy.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import onnx_ir as ir
from torch import Tensor

from benchmarks import peers
from benchmarks.field import Field
from ct_deploy import Detector
from ct_deploy.build import graph
from ct_deploy.checkpoints.hints import Hints
from ct_deploy.checkpoints.loader import load_checkpoint
from ct_deploy.cli.options import parse_size
from ct_deploy.export.tracing import Whole
from ct_deploy.measure.racing import race
from ct_deploy.runtime.artifacts import read_spec
from ct_deploy.runtime.detections import from_outputs
from ct_deploy.runtime.engines import CPU_ENGINES
from ct_deploy.runtime.engines.ort import new_session
from ct_deploy.runtime.framing import Pixels
from ct_deploy.runtime.images import load_image
from ct_deploy.runtime.query import DEFAULT_THRESHOLD
from ct_deploy.runtime.reporter import SILENT
from ct_deploy.runtime.sources import image_paths
from ct_deploy.runtime.spec import INPUT, Precision

_PRECISIONS: tuple[Precision, ...] = ("fp32", "int8")


class Eager(Whole):
    """Dense heads, and our own decode, which does less work than the frameworks'."""

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return super().forward(images)[:3]


def decode_alone(path: Path, frame: Pixels, threads: int) -> Callable[[Pixels], object]:
    """All that follows the dense maps, on ONNX Runtime: the heads at the peaks, the decode, and suppression."""
    front, back, spec = graph.load(path), graph.load(path), read_spec(path)
    decode = graph.decode_nodes(back)
    made = {value for node in back.graph if node not in decode for value in node.outputs}
    border = list({value for node in decode for value in node.inputs if value is not None and value in made})
    by_name = ir.convenience.create_value_mapping(front.graph)
    front.graph.outputs.clear()
    front.graph.outputs.extend(by_name[str(value.name)] for value in border)
    canvas, placement = spec.framing.frame(frame)
    arrays = new_session(graph.serialised(graph.tidy(front)), threads).run(None, {INPUT: canvas})
    back.graph.inputs.clear()
    for value, array in zip(border, arrays, strict=True):
        back.graph.inputs.append(ir.val(f"given_{value.name}", ir.DataType.from_numpy(array.dtype), array.shape))
        value.replace_all_uses_with(back.graph.inputs[-1])
    session = new_session(graph.serialised(graph.tidy(back)), threads)
    feed = {value.name: array for value, array in zip(back.graph.inputs, arrays, strict=True)}
    return lambda _: from_outputs(session.run(None, feed), [placement], spec, DEFAULT_THRESHOLD)


def main(checkpoint: Path, arguments: argparse.Namespace) -> None:
    field = Field(checkpoint, arguments.size, arguments.calib, arguments.work, SILENT)
    network, spec = load_checkpoint(checkpoint, Hints(size=arguments.size))
    frame = load_image(image_paths(arguments.calib)[0])
    models = {
        f"{engine} {precision}": field.built(engine, precision, min_agreement=0)
        for precision in _PRECISIONS
        for engine in CPU_ENGINES
    }
    for threads in arguments.threads:
        eager = peers.framed(peers.eager(Eager(network, spec.top_k), threads), spec, DEFAULT_THRESHOLD)
        ours = [partial(Detector(path, threads=threads).detect) for path in models.values()]
        raced = race([eager, decode_alone(models["ort int8"], frame, threads), *ours], [frame], arguments.rounds, 1)
        slow, decode, *fast = map(statistics.median, raced)
        listed = [f"{name} {ms:.1f} ms ({slow / ms:.2f}x)" for name, ms in zip(models, fast, strict=True)]
        share = decode / fast[list(models).index("ort int8")]
        print(
            f"{checkpoint.stem}, threads {threads}: eager {slow:.1f} ms, {', '.join(listed)}; "
            f"decode {decode:.1f} ms, {share:.1%} of ort int8",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoints", type=Path, nargs="+")
    parser.add_argument("--size", type=parse_size, default=(512, 512))
    for option in "--calib", "--work":
        parser.add_argument(option, type=Path, required=True)
    parser.add_argument("--threads", type=int, nargs="*", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    for one in given.checkpoints:
        main(one, given)
