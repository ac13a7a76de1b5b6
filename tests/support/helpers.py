import os
import subprocess
import sys
import textwrap
from pathlib import Path

import cv2
import numpy as np

from ct_deploy import Detections
from ct_deploy.runtime.batch import batches

ROOT = Path(__file__).parents[2]
EVERY_BUILD = bool(os.environ.get("CT_DEPLOY_TEST_EVERY_BUILD"))


def detections(boxes, scores, labels=None, names=("a", "b")):
    labels = [0] * len(scores) if labels is None else labels
    boxes = np.array(boxes, np.float32).reshape(-1, 4)
    return Detections(boxes, np.array(scores, np.float32), np.array(labels, np.int32), names)


def assert_same(found, expected, pixels=1e-3):
    assert len(expected), "a comparison of nothing"
    assert found.labels.tolist() == expected.labels.tolist()
    np.testing.assert_allclose(found.boxes, expected.boxes, atol=pixels)
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-5)


def assert_matches_upstream(found, expected, size, floor=0):
    """The same set after clipping, within 0.1 px and 0.001, but for ties with the last of a full list."""
    theirs = detections(expected["boxes"], expected["scores"], expected["labels"], found.class_names)
    cut = max(theirs.scores[-1] + 0.001 if len(theirs) == 100 else 0, floor)
    theirs = theirs.clipped(size)
    assert (theirs.scores > cut).any(), "a comparison of nothing"
    for one, other in (found, theirs), (theirs, found):
        for box, score, label in zip(one.boxes, one.scores, one.labels, strict=True):
            close = (np.abs(other.boxes - box).max(axis=1) <= 0.1) & (np.abs(other.scores - score) <= 0.001)
            assert score <= cut or (close & (other.labels == label)).any(), (box, score, label)


def lit(size, *cells, colour=(255, 0, 0)):
    """A black picture with these 4x4 cells (row, column) lit, for the lamp models."""
    image = np.zeros((size[1], size[0], 3), np.uint8)
    for row, column in cells:
        image[4 * row : 4 * row + 4, 4 * column : 4 * column + 4] = colour
    return image


def write_video(path, images, rate=10):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"FFV1"), rate, images[0].shape[1::-1])  # lossless
    for image in images:
        writer.write(image)
    writer.release()
    return path


def run_raw(detector, images):
    """The graph's own outputs."""
    return detector.engine.run(next(batches(images, detector.spec.framing, lambda _: len(images))))


def python(code, *arguments, launcher=(), **options):
    """Run code in a new process, which must succeed. Returns what it printed."""
    command = [*launcher, sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr
