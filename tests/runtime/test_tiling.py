from dataclasses import replace

import cv2
import numpy as np
import pytest

from ct_deploy import Detector
from ct_deploy.runtime.suppression import overlaps
from ct_deploy.runtime.tiling import merge, tiles
from tests.support.helpers import assert_same, detections


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("whole_sees", [True, False])
def test_a_perfect_detector_gives_each_object_once_and_whole(seed, whole_sees):
    random = np.random.default_rng(seed)
    image, side = tuple(random.integers(300, 1500, 2).tolist()), int(random.integers(100, 300))
    views = tiles(image, side)
    covered = np.zeros(image[::-1], bool)
    for left, top, right, bottom in views[:-1]:
        covered[top:bottom, left:right] = True
    assert covered.all()

    corners = np.sort(random.uniform(0, image, (12, 2, 2)), axis=1)
    corners[::2, 1] = np.minimum(corners[::2, 0] + 15, image)
    truth = detections(corners, np.linspace(0.9, 0.4, 12), range(12), names=tuple("abcdefghijkl"))
    results = []
    for view in views:
        seen = replace(truth, boxes=truth.boxes - np.tile(view[:2], 2).astype(np.float32))
        seen = seen.clipped(tuple(view[2:] - view[:2]))
        results.append(replace(seen, boxes=seen.boxes + np.tile(view[:2], 2).astype(np.float32)))
    results[-1] = results[-1][: None if whole_sees else 0]
    assert_same(merge(results, views), truth)


def test_pieces_that_stop_short_of_their_edge_do_not_replace_the_whole():
    boxes = [[100, 100, 504, 400], [416, 100, 850, 400], [100, 100, 850, 400]]
    results = [detections(box, [score]) for box, score in zip(boxes, [0.35, 0.4, 0.95], strict=True)]
    assert_same(merge(results, tiles((920, 512), 512)), results[-1])


def test_tiles_find_what_a_shrunken_image_hides(made):
    pieces = [cv2.imread(str(made / f"val/{number:03}.png")) for number in range(2, 38, 3)]
    image = np.vstack([np.hstack(pieces[start : start + 4]) for start in (0, 4, 8)])
    with Detector(made / "toy.onnx") as native, Detector(made / "toy-fixed.onnx") as small:
        expected = native.detect(image, 0.4)
        whole, tiled = small.detect(image), small.detect(image, tile=128)
        assert_same(small.detect(pieces[0], 0.05, tile=160), small.detect(pieces[0], 0.05))
    recalls = [(overlaps(expected.boxes, found.boxes) > 0.5).any(axis=1).mean() for found in (whole, tiled)]
    assert recalls[0] < 0.2 < 0.9 < recalls[1]
    assert len(tiled.nms(0.5)) > 0.9 * len(tiled)
