from dataclasses import replace

import numpy as np
import pytest

from ct_deploy import DeployError, draw
from ct_deploy.runtime.suppression import overlaps
from tests.support.helpers import detections

FOUND = detections([[10, 20, 40, 60], [0, 0, 8, 8]], [0.75, 0.5], [1, 0])


def test_selecting():
    assert FOUND[FOUND.scores > 0.6].names == FOUND.only("b").names == FOUND[0].names == ["b"]
    assert (FOUND.only("a", "b").names, FOUND.only().names) == (["b", "a"], [])
    with pytest.raises(DeployError, match="no class 'c'"):
        FOUND.only("c")


def test_nms_leaves_one_of_two_boxes_with_iou_0_9():
    found = detections([[0, 0, 100, 100], [0, 0, 100, 90], [0, 0, 100, 90]], [0.9, 0.8, 0.7], [0, 0, 1])
    assert found.nms(0.5).scores.tolist() == pytest.approx([0.9, 0.7])
    assert len(found.nms(0.95)) == 3


def test_after_nms_no_rivals_remain_and_each_dropped_box_has_a_better_one():
    random = np.random.default_rng(0)
    corners = random.uniform(0, 200, (700, 2))
    found = detections(np.hstack([corners, corners + 30]), random.random(700), random.integers(0, 2, 700))
    kept = found.nms(0.4)
    rivals = (overlaps(found.boxes, kept.boxes) > 0.4) & (found.labels[:, None] == kept.labels)
    outranked = (rivals & (found.scores[:, None] < kept.scores)).any(axis=1)
    assert found.scores[~outranked].tolist() == kept.scores.tolist()


def test_coco_results():
    assert FOUND.to_coco(7)[0] == {"image_id": 7, "category_id": 2, "bbox": [10, 20, 30, 40], "score": 0.75}
    known = replace(FOUND, category_ids=(1, 90)).nms().clipped((99, 99))
    assert [entry["category_id"] for entry in known.to_coco(7)] == [90, 1]
    assert [entry["category_id"] for entry in known.to_coco(7, [0, None])] == [0]


def test_supervision():
    supervision = pytest.importorskip("supervision")
    theirs = FOUND.to_supervision()
    assert (theirs.xyxy.tolist(), theirs.confidence.tolist()) == (FOUND.boxes.tolist(), [0.75, 0.5])
    assert (theirs.class_id.tolist(), theirs["class_name"].tolist()) == ([1, 0], ["b", "a"])
    assert supervision.BoxAnnotator().annotate(np.zeros((80, 80, 3), np.uint8), theirs).any()
    assert FOUND[:0].to_supervision().is_empty()


def test_drawing_takes_any_image_and_leaves_it_alone():
    grey = np.zeros((80, 80), np.uint8)
    picture = draw(grey, replace(FOUND, class_names=("é\0", "\udc80")))
    assert (picture[60, 25].any(), picture[45, 25].any(), grey.any()) == (True, False, False)
