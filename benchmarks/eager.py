"""FP32 builds beside PyTorch eager, the only peer that takes every network, deformable convolution included.

python -m benchmarks.eager CKPT...
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks import peers
from benchmarks.peers import median_times
from ct_deploy import Detector
from ct_deploy.build.builder import build
from ct_deploy.build.options import BuildOptions
from ct_deploy.checkpoints.loader import load_checkpoint
from ct_deploy.export.exporter import export
from ct_deploy.measure.probes import probe_image
from ct_deploy.runtime.engines import CPU_ENGINES


def main(checkpoint: Path, scratch: Path) -> None:
    exported = export(checkpoint, scratch / "exported.onnx")
    models = {name: build(exported, scratch / f"{name}.onnx", BuildOptions(name)) for name in CPU_ENGINES}
    network, spec = load_checkpoint(checkpoint)
    for threads in 1, 2:
        contenders = {"eager": peers.framed(peers.eager(peers.Plain(network, spec.top_k), threads), spec)}
        contenders |= {
            name: partial(Detector(path, threads=threads).detect, threshold=0) for name, path in models.items()
        }
        times = median_times(contenders, [probe_image((640, 480))], rounds=3, calls=1)
        listed = (f"{name} {ms:.0f} ms ({times['eager'] / ms:.2f}x)" for name, ms in times.items())
        print(f"{checkpoint.stem}, threads {threads}: {', '.join(listed)}", flush=True)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder:
            main(Path(argument), Path(folder))
