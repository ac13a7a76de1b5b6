"""The decode in the exported graph, on models whose answers are known."""

import cv2
import numpy as np
import pytest

from ct_deploy import Detector
from tests.support.helpers import lit, run_raw


@pytest.fixture(scope="module")
def lamp(made):
    with Detector(made / "lamp80.onnx") as detector:
        yield detector


def raw(detector, image):
    boxes, scores, labels = (output[0] for output in run_raw(detector, [image]))
    assert (boxes.dtype, scores.dtype, labels.dtype) == (np.float32, np.float32, np.int32)
    assert boxes.shape == (100, 4)
    assert (np.diff(scores) <= 0).all()
    return boxes, scores, labels


def box_of(row, column):
    return [4 * column - 6, 4 * row - 2, 4 * column + 10, 4 * row + 6]


@pytest.mark.parametrize("side", [512, 2048], ids=["past float16's whole numbers", "past float32's"])
def test_a_lone_peak_in_the_last_place_decodes_exactly(lamp, side):
    last = side // 4 - 1
    boxes, scores, labels = raw(lamp, lit((side, side), (last, last)))
    assert (boxes[0].tolist(), labels[0]) == (box_of(last, last), 79)
    assert scores[1] < 0.001


def test_peaks_in_the_first_and_last_column_of_a_map_that_is_not_square(lamp):
    cells = [(0, 0), (40, 159), (41, 0), (95, 159)]  # the middle two are neighbours in memory, and equal
    boxes, scores, _ = raw(lamp, lit((640, 384), *cells))
    assert sorted(boxes[scores > 0.5].tolist()) == sorted(box_of(*cell) for cell in cells)


def test_a_plateau_gives_one_box(lamp):
    found = lamp.detect(lit((64, 64), (5, 5), (5, 6), (6, 5), (6, 6)))
    assert found.boxes.tolist() == [box_of(5, 5)]


def test_a_cell_beside_a_brighter_one_is_no_peak_but_another_class_is(lamp):
    image = lit((64, 64), (5, 5)) + lit((64, 64), (5, 6), colour=(254, 0, 200))
    found = lamp.detect(image)
    assert (found.boxes.tolist(), found.labels.tolist()) == ([box_of(5, 5), box_of(5, 6)], [79, 0])


@pytest.mark.parametrize("level", [0, 255])
def test_a_blank_image_gives_no_flood(made, level):
    with Detector(made / "lamp1.onnx") as detector:
        assert len(detector.detect(np.full((256, 256, 3), level, np.uint8), threshold=0)) == 1


def test_a_map_with_fewer_cells_than_k_is_padded_with_zero_scores(made):
    with Detector(made / "lamp1.onnx") as detector:
        boxes, scores, labels = raw(detector, lit((32, 32), (0, 0), (7, 7)))
    assert sorted(boxes[:2].tolist()) == [box_of(0, 0), box_of(7, 7)]
    assert not scores[2:].any()
    assert not labels.any()


@pytest.mark.parametrize("size", [(1920, 1080), (1080, 1920), (333, 517), (2000, 50)])
def test_from_a_file_to_its_boxes_at_any_shape(made, tmp_path, size):
    with Detector(made / "lamp1.onnx") as detector:
        left, top = ((-(-side // 32) * 32) // 2 - side // 2 for side in size)
        x, y = (size[0] - 40) // 4 * 4 - left % 4, 24 - top % 4
        image = lit(size)
        image[y : y + 4, x : x + 4, 0] = 255
        cv2.imwrite(str(tmp_path / "a.png"), image)
        assert detector.detect(tmp_path / "a.png").boxes.tolist() == [[x - 6, y - 2, x + 10, y + 6]]


def test_boxes_are_clipped_to_the_image(lamp):
    assert lamp.detect(lit((64, 32), (0, 0), (7, 15))).boxes.tolist() in (
        [[0, 0, 10, 6], [54, 26, 64, 32]],
        [[54, 26, 64, 32], [0, 0, 10, 6]],
    )
