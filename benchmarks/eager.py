"""An FP32 build beside PyTorch eager, for networks with deformable convolution, which a plain export cannot take.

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
from ct_deploy.checkpoints.loader import load_checkpoint
from ct_deploy.export.exporter import export
from ct_deploy.measure.probes import probe_image


def main(checkpoint: Path, scratch: Path) -> None:
    exported = export(checkpoint, scratch / "exported.onnx")
    models = {"export": exported, "fp32": build(exported, scratch / "fp32.onnx")}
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
