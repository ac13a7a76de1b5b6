import json
import shutil
from dataclasses import astuple

import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from ct_deploy import DeployError, detect
from ct_deploy.measure.agreement import agreement
from ct_deploy.measure.evaluation import evaluate
from tests.support.helpers import detections

BOX, FAR = [0, 0, 10, 10], [50, 50, 60, 60]


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (detections([BOX], [0.9]), 100),
        (detections([BOX, FAR], [0.9, 0.1]), 100),
        (detections([[0, 0, 10, 8]], [0.9]), 80),
        (detections([BOX], [0.5]), 40),  # 2 x 0.16 / (0.64 + 0.16)
        (detections([BOX, BOX], [0.9, 0.9]), 200 / 3),
        (detections([BOX], [0.9], [1]), 0),
        (detections([FAR], [0.9]), 0),
        (detections([], []), 0),
    ],
)
def test_agreement(other, expected):
    one = detections([BOX], [0.9])
    assert agreement([one], [other]) == agreement([other], [one]) == pytest.approx(expected, abs=1e-3)


def test_nothing_agrees_with_nothing_not_at_all():
    assert agreement([detections([], [])], [detections([], [])]) == 0


@pytest.fixture
def labels(made):
    return json.loads((made / "val.json").read_text())


@pytest.fixture
def results(made, labels):
    """The toy's detections as a COCO results list."""
    rows = []
    for image in labels["images"]:
        found = detect(made / "val" / image["file_name"], made / "toy.onnx", threshold=0)
        for (x1, y1, x2, y2), score, label in zip(
            found.boxes.tolist(), found.scores.tolist(), found.labels.tolist(), strict=True
        ):
            rows.append(
                {"image_id": image["id"], "category_id": label + 1, "bbox": [x1, y1, x2 - x1, y2 - y1], "score": score}
            )
    return rows


def accuracy(made, tmp_path, labels, encoding="utf-8"):
    (tmp_path / "labels.json").write_text(json.dumps(labels, indent=1), encoding, newline="\r\n")
    return evaluate([made / "toy.onnx"], made / "val", tmp_path / "labels.json")[0].accuracy


def test_ap_is_that_of_pycocotools(made, tmp_path, labels, results):
    labels["annotations"][0]["iscrowd"] = 1
    ours = accuracy(made, tmp_path, labels)
    truth = COCO(tmp_path / "labels.json")
    theirs = COCOeval(truth, truth.loadRes(results), "bbox")
    theirs.evaluate(), theirs.accumulate(), theirs.summarize()
    assert [ours.ap, ours.ap50, ours.ap75] == pytest.approx(100 * theirs.stats[:3])


def test_annotations_as_tools_write_them(made, tmp_path, labels):
    clean = accuracy(made, tmp_path, labels)
    for category in labels["categories"]:
        category.update(id=100 - 7 * category["id"], name=category["name"].upper())
    labels["categories"].append({"id": 0, "name": "DISC"})
    for image in labels["images"]:
        image.update(id=str(image["id"]), file_name="export\\" + image["file_name"])
    for label in labels["annotations"]:
        label.update(category_id=100 - 7 * label["category_id"], iscrowd=0.0, id=0)
        del label["area"]
    assert astuple(accuracy(made, tmp_path, labels, "utf-8-sig")) == pytest.approx(astuple(clean))  # another order


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda labels: labels["images"][3].update(file_name="gone.png"), "gone.png"),
        (lambda labels: labels["images"][3].update(id=1), "several images"),
        (lambda labels: labels["annotations"][2].update(bbox=[1, 2]), r"annotations\[2\].bbox"),
        (lambda labels: labels.update(categories=[{"id": n, "name": f"cat {n}"} for n in (1, 2, 3)]), "--classes"),
        (lambda labels: labels.update(annotations=[]), "no box"),
        (lambda labels: labels["annotations"][2].update(category_id=0), "category ids 0"),
        (lambda labels: labels["images"][0].update(width=300, height=360), "labelled at 300x360"),
        (lambda labels: labels.pop("images"), "images"),
    ],
)
def test_bad_annotations(made, tmp_path, labels, spoil, message):
    spoil(labels)
    with pytest.raises(DeployError, match=message):
        accuracy(made, tmp_path, labels)


@pytest.mark.parametrize("first_id", [0, 1])
def test_against_a_results_file_without_labels(made, tmp_path, results, first_id):
    (tmp_path / "r.json").write_text(
        json.dumps([{**row, "category_id": row["category_id"] - 1 + first_id} for row in results])
    )
    result = evaluate([made / "toy.onnx"], made / "val", against=tmp_path / "r.json")[0]
    assert (result.agreement, result.same_boxes, result.accuracy) == (pytest.approx(100), 100, None)


def test_ambiguous_ids_in_results_ask_for_the_annotations(made, tmp_path, results):
    (tmp_path / "r.json").write_text(json.dumps([row for row in results if row["category_id"] < 3]))
    with pytest.raises(DeployError, match=r"category ids.*--annotations"):
        evaluate([made / "toy.onnx"], made / "val", against=tmp_path / "r.json")
    assert 40 < evaluate([made / "toy.onnx"], made / "val", made / "val.json", tmp_path / "r.json")[0].agreement < 95
    (tmp_path / "named").mkdir()
    shutil.copy(made / "val/001.png", tmp_path / "named/street.png")
    with pytest.raises(DeployError, match=r"image ids.*--annotations"):
        evaluate([made / "toy.onnx"], tmp_path / "named", against=tmp_path / "r.json")
