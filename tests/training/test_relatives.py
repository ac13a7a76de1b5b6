"""The other families' targets and losses, against values that are worked out here in plain loops."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from ct_deploy.training.examples import Objects
from ct_deploy.training.families import FAMILIES
from ct_deploy.training.families.densebox import mined
from tests.support.loops import iou, round_centre, sigmoid

SIDE = 160
# Two of one class that overlap, one for a coarser level, one in a corner, one smaller than a cell, and a crowd.
BOXES = [[10, 14, 70, 61], [20, 20, 83, 70], [3, 30, 150, 157], [130, 140, 160, 160], [5, 81, 7, 84], [96, 0, 160, 32]]
LABELS = [0, 0, 1, 1, 1, 0]
OBJECTS = Objects(np.array(BOXES, np.float32), np.array(LABELS), np.array([False] * 5 + [True]))


def objective(family):
    return FAMILIES[family](replace(FAMILIES[family].new_head, classes=2))


def run(family, objects=OBJECTS):
    one, random = objective(family), np.random.default_rng(0)
    usual, maps = one.usual_outputs(40), {}
    for (level, stride), (name, count) in itertools.product(enumerate(one.head.strides), one.head.outputs().items()):
        noise = random.normal(0, 0.1 if family == "yolov1" else 0.5, (count, *[math.ceil(SIDE / stride)] * 2))
        maps[f"{name}_{level}" if family == "fcos" else name] = noise + np.reshape(usual[name], (-1, 1, 1))
    targets = one.targets(objects, SIDE)
    batched = ({name: torch.tensor(array[None]).float() for name, array in each.items()} for each in (maps, targets))
    return maps, targets, {name: float(loss) for name, loss in one.losses(*batched).items()}


def in_cells(stride):
    for box, label in zip(BOXES[:-1], LABELS, strict=False):
        x1, y1, x2, y2 = (edge / stride for edge in box)
        yield label, (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1


def in_the_crowd(label, row, column, stride):
    return label == 0 and row < round(32 / stride) and round(96 / stride) <= column < round(160 / stride)


def smooth_l1(errors):
    return sum(error**2 / 2 if abs(error) < 1 else abs(error) - 0.5 for error in errors)


def test_csp():
    def bell(cell, centre, side):
        first, count = math.ceil(centre - side / 2), math.floor(centre + side / 2) - math.ceil(centre - side / 2)
        spread = 0.15 * (count - 1) + 0.5
        return math.exp(-((cell - first - count // 2) ** 2) / (2 * spread**2)) if 0 <= cell - first < count else 0

    maps, _, losses = run("csp")
    heat = offsets = 0
    scales = {}
    for label, row, column in np.ndindex(maps["heatmap"].shape):
        p, own = sigmoid(maps["heatmap"][label, row, column]), [one[1:] for one in in_cells(4) if one[0] == label]
        if any((int(y), int(x)) == (row, column) for x, y, _, _ in own):
            heat -= (1 - p) ** 2 * math.log(p)
        elif not in_the_crowd(label, row, column, 4):
            heat -= (1 - max(bell(column, x, w) * bell(row, y, h) for x, y, w, h in own)) ** 4 * p**2 * math.log(1 - p)
    for _, x, y, width, height in in_cells(4):
        offsets += smooth_l1(maps["offset"][:, int(y), int(x)] - (x % 1 - 0.5, y % 1 - 0.5))
        for row, column in itertools.product(range(int(y) - 2, int(y) + 3), range(int(x) - 2, int(x) + 3)):
            if 0 <= min(row, column) <= max(row, column) < 40:
                scales[row, column] = smooth_l1(maps["scale"][:, row, column] - np.log([width, height]))
    expected = {"heatmap": 0.01 * heat / 5, "scale": np.mean(list(scales.values())), "offset": 0.1 * offsets / 5}
    assert losses == pytest.approx(expected, rel=1e-4)


def test_densebox(monkeypatch):
    monkeypatch.setattr("ct_deploy.training.families.densebox.mined", lambda errors, count: errors)
    maps, _, losses = run("densebox")
    positives, corners = set(), 0
    for row, column in np.ndindex(40, 40):
        claims = [
            (distance, label, round_centre(x, y, w, h), w * h)
            for label, x, y, w, h in in_cells(4)
            if (distance := math.dist((x, y), (column + 0.5, row + 0.5))) <= 0.3 * min(w, h)
            or (int(y), int(x)) == (row, column)
        ]
        positives |= {(label, row, column) for _, label, _, _ in claims}
        if claims:
            *_, box, area = min(claims)
            errors = maps["corners"][:, row, column] * 12.5 - np.subtract([column + 0.5, row + 0.5] * 2, box)
            corners += (errors**2).sum() / max(area, 1)
    errors = []
    for label, row, column in np.ndindex(maps["heatmap"].shape):
        near = any((label, row + down, column + right) in positives for down in range(-2, 3) for right in range(-2, 3))
        if (positive := (label, row, column) in positives) or not (near or in_the_crowd(label, row, column, 4)):
            errors.append((sigmoid(maps["heatmap"][label, row, column]) - positive) ** 2)
    assert losses == pytest.approx({"heatmap": np.mean(errors), "corners": 3 * corners / len(errors)}, rel=1e-4)


def test_half_of_denseboxs_negatives_are_from_the_worst_hundredth():
    torch.manual_seed(0)
    chosen = mined(torch.arange(100_000.0), 200)
    assert len(chosen.unique()) == 200
    assert 100 <= (chosen >= 99_000).sum() < 108
    assert chosen.min() < 10_000
    assert len(mined(torch.arange(7.0), 200)) == 7


def test_yolov1():
    maps, _, losses = run("yolov1")
    owners = {(int(y), int(x)): (label, x, y, w, h) for label, x, y, w, h in in_cells(32)}
    assert len(owners) == 5 - objective("yolov1").clashes(OBJECTS[:5]) == 4
    expected = dict.fromkeys(losses, 0)
    for row, column in np.ndindex(5, 5):
        boxes, confidence, responsible = (
            maps["boxes"][:, row, column].reshape(2, 4),
            maps["confidence"][:, row, column],
            None,
        )
        if (row, column) in owners:
            label, x, y, w, h = owners[row, column]
            errors = ((boxes - (x % 1, y % 1, math.sqrt(w / 14), math.sqrt(h / 14))) ** 2).sum(axis=1)
            ious = [iou(round_centre(*box[:2], *14 * box[2:] ** 2), round_centre(x % 1, y % 1, w, h)) for box in boxes]
            responsible = np.argmax(ious) if max(ious) else np.argmin(errors)
            expected["boxes"] += 5 * errors[responsible]
            expected["objects"] += (confidence[responsible] - ious[responsible]) ** 2
            expected["classes"] += ((maps["heatmap"][:, row, column] - np.eye(2)[label]) ** 2).sum()
        if not in_the_crowd(0, row, column, 32):
            expected["background"] += sum(0.5 * confidence[box] ** 2 for box in (0, 1) if box != responsible)
    assert losses == pytest.approx(expected, rel=1e-4)


def test_fcos():
    maps, _, losses = run("fcos")
    ranges = {8: (0, 64), 16: (64, 128), 32: (128, 256), 64: (256, 512), 128: (512, math.inf)}
    focal, misses, weights, centredness, learned = 0, 0, [], 0, set()
    for level, (stride, (least, most)) in enumerate(ranges.items()):
        for row, column in np.ndindex(maps[f"heatmap_{level}"].shape[1:]):
            x, y, claims = (column + 0.5) * stride, (row + 0.5) * stride, []
            for (x1, y1, x2, y2), label in zip(BOXES[:-1], LABELS, strict=False):
                reach, off_centre = (
                    (x - x1, y - y1, x2 - x, y2 - y),
                    max(abs(2 * x - x1 - x2), abs(2 * y - y1 - y2)) / 2,
                )
                if min(reach) > 0 and least <= max(reach) <= most and off_centre < 1.5 * stride:
                    claims.append(((x2 - x1) * (y2 - y1), label, reach))
            for label, p in enumerate(sigmoid(maps[f"heatmap_{level}"][:, row, column])):
                if claims and min(claims)[1] == label:
                    focal -= 0.25 * (1 - p) ** 2 * math.log(p)
                elif not in_the_crowd(label, row, column, stride):
                    focal -= 0.75 * p**2 * math.log(1 - p)
            if claims:
                area, _, (left, top, right, bottom) = min(claims)
                learned.add((area, level))
                weight = math.sqrt(min(left, right) / max(left, right) * min(top, bottom) / max(top, bottom))
                found = stride * np.exp(maps[f"distances_{level}"][:, row, column]) * (-1, -1, 1, 1)
                misses += weight * (1 - iou(found, (-left, -top, right, bottom), generalised=True))
                p = sigmoid(maps[f"centerness_{level}"][0, row, column])
                centredness -= weight * math.log(p) + (1 - weight) * math.log(1 - p)
                weights.append(weight)
    assert sorted(level for _, level in learned) == [0, 0, 0, 1]
    assert objective("fcos").clashes(OBJECTS[:5]) == 1
    expected = {
        "heatmap": focal / len(weights),
        "boxes": misses / sum(weights),
        "centerness": centredness / len(weights),
    }
    assert losses == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_crop_with_no_object_teaches_only_background(family):
    losses = run(family, OBJECTS[:0])[2]
    assert 0 < losses.pop("background" if family == "yolov1" else "heatmap") < math.inf
    assert set(losses.values()) == {0}


@pytest.mark.parametrize("family", FAMILIES)
def test_any_boxes_in_a_crop_give_finite_losses(family):
    random = np.random.default_rng(0)
    for _ in range(20):
        corners = np.sort(random.uniform(-30, SIDE + 30, (8, 2, 2)).clip(0, SIDE), axis=1)
        corners[::3, 0] = np.maximum(corners[::3, 1] - random.uniform(0.01, 3, (3, 2)), 0)
        objects = Objects(corners.reshape(-1, 4).astype(np.float32), random.integers(0, 2, 8), random.random(8) < 0.2)
        losses = run(family, objects[(corners[:, 1] > corners[:, 0]).all(axis=1)])[2]
        assert all(0 <= loss < math.inf for loss in losses.values())


@pytest.mark.parametrize("family", FAMILIES)
def test_objects_that_share_a_cell_are_counted(family):
    assert [objective(family).clashes(OBJECTS[rows]) for rows in ([0, 3], [0, 0, 0, 3, 3], slice(0))] == [0, 3, 0]
