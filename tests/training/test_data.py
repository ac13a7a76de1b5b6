import json
from pathlib import Path

import numpy as np
import pytest

from ct_deploy import DeployError
from ct_deploy.runtime.framing import Framing
from ct_deploy.runtime.reporter import Reporter
from ct_deploy.training.augment import augment
from ct_deploy.training.examples import Objects, read_data_set
from ct_deploy.training.options import TrainOptions


@pytest.mark.parametrize("seed", range(40))
def test_boxes_follow_their_pixels(seed):
    random = np.random.default_rng(seed)
    width, height = random.integers(60, 200, 2)
    x1, y1, x2, y2 = width // 4, height // 3, width * 2 // 3, height * 3 // 4
    image = np.zeros((height, width, 3), np.uint8)
    image[y1:y2, x1:x2] = 255
    objects = Objects(np.array([[x1, y1, x2, y2]], np.float32), np.array([0]), np.array([False]))
    crop, moved = augment(image, objects, Framing(resize="fit", target=(160, 160)), 192, random)
    rows, columns = np.nonzero(crop[..., 1] > (int(crop[..., 1].max()) + 30) // 2)
    np.testing.assert_allclose(moved.boxes[0], [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], atol=1)


def read(made, folder, change):
    labels, notes = json.loads((made / "val.json").read_text()), []
    change(labels)
    (path := Path(folder, "labels.json")).write_text(json.dumps(labels, indent=1), "utf-8-sig", newline="\r\n")
    reporter = Reporter()
    reporter.note = notes.append
    return read_data_set(TrainOptions(path, made / "val"), reporter), "\n".join(notes)


def test_annotations_as_tools_write_them(made, tmp_path):
    def change(labels):
        labels["categories"] = [
            {"id": 0, "name": "shapes"},
            *({**c, "id": 10 * c["id"]} for c in labels["categories"][::-1]),
        ]
        kept = [
            {**one, "category_id": 10 * one["category_id"]} for one in labels["annotations"] if one["image_id"] > 10
        ]
        extra = [{"bbox": [5, 5, 0, 9]}, {"bbox": [500, 5, 9, 9]}, {"bbox": [-5, 140, 20, 99], "iscrowd": True}]
        labels["annotations"] = kept + [
            {"image_id": str(n), "category_id": 20, **one} for n in (3, 6, 9) for one in extra
        ]

    data, notes = read(made, tmp_path, change)
    assert (data.class_names, data.category_ids) == (("disc", "square", "triangle"), (10, 20, 30))
    assert (len(data.training), len(data.validation)) == (36, 4)
    assert not {example.path for example in data.training} & set(data.validation)
    examples = {int(example.path.stem): example.objects for example in data.training}
    crowded = [examples[number] for number in (3, 6, 9) if number in examples]
    assert [(one.boxes.tolist(), one.labels.tolist(), one.ignored.tolist()) for one in crowded[:2]] == [
        ([[0, 140, 15, 150]], [1], [True])
    ] * 2
    assert sum(not len(objects.boxes) for objects in examples.values()) == 9 - len(crowded)
    assert f"Left out {2 * len(crowded)} boxes with no area" in notes
    assert "no class: shapes" in notes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda labels: [labels["images"][n].update(file_name=f"gone{n}.jpg") for n in (3, 7)], "gone3.jpg, gone7.jpg"),
        (lambda labels: labels["annotations"].clear(), "no boxes"),
        (lambda labels: [one.update(image_id=1) for one in labels["annotations"]], "two images"),
        (lambda labels: [one.update(bbox=[0.5, 0.5, 0.2, 0.2]) for one in labels["annotations"]], "in pixels"),
    ],
)
def test_unusable_annotations_are_refused_before_training(made, tmp_path, change, message):
    with pytest.raises(DeployError, match=message):
        read(made, tmp_path, change)
