"""How long each command keeps its user waiting: until its first output, and until it ends.

python -m benchmarks.waits CKPT --calib DIR --images DIR --annotations COCO.json --video FILE
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2

from ct_deploy.cli.terminal import table
from ct_deploy.runtime.images import load_image
from ct_deploy.runtime.sources import image_paths


def wait_for(arguments: list[object], folder: str, to_the_end: bool) -> list[str]:
    start, command = time.perf_counter(), [sys.executable, "-m", "ct_deploy", *map(str, arguments)]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as child:
        assert child.stdout is not None
        printed, first = child.stdout.read(1), time.perf_counter() - start
        if not to_the_end:
            child.kill()
        printed += child.stdout.read()
    if printed.startswith(b"error") or (to_the_end and child.returncode):
        sys.exit(printed.decode())
    return [f"{first:.2f}", f"{time.perf_counter() - start:.2f}" if to_the_end else ""]


def main(arguments: argparse.Namespace, folder: str) -> None:
    image, calib = image_paths(Path(arguments.images))[0], ["--calib", arguments.calib]
    cv2.imwrite(f"{folder}/large.jpg", cv2.resize(load_image(image), (8660, 5774)))
    labels = ["--images", arguments.images, "--annotations", arguments.annotations]
    commands: dict[str, list[object]] = {
        "export": ["export", arguments.checkpoint, "-o", "m.onnx"],
        "build, fp32": ["build", "m.onnx"],
        "build, int8": ["build", "m.onnx", *calib, "-o", "int8.onnx"],
        "eval": ["eval", "int8.onnx", *labels],
        "detect, one image": ["detect", "m.onnx", image],
        "detect, 50 megapixels": ["detect", "m.onnx", "large.jpg"],
        "detect, a folder": ["detect", "int8.onnx", arguments.images],
        "detect, a video": ["detect", "int8.onnx", arguments.video],
        "inspect": ["inspect"],
        "triton": ["triton", "m.onnx", "-o", "repository"],
        "bench": ["bench", "m.onnx"],
        "train": ["train", *labels, "-o", "new.pth"],
        "compress": ["compress", arguments.checkpoint, *calib, "-o", "small.pth"],
    }
    open_ended = ("bench", "train", "compress")
    rows = [[name, *wait_for(command, folder, name not in open_ended)] for name, command in commands.items()]
    table([["", "first output, s", "done, s"], *rows])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=os.path.abspath)
    for option in "--calib", "--images", "--annotations", "--video":
        parser.add_argument(option, type=os.path.abspath, required=True)
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), scratch)
