"""CenterNet's targets and losses, against values that are worked out here in plain loops."""

import itertools
import math

import numpy as np
import pytest
import torch

from ct_deploy.networks.families.centernet import CenterNetHead
from ct_deploy.training.examples import Objects
from ct_deploy.training.families import FAMILIES
from ct_deploy.training.families.centernet import corner_radius
from tests.support.loops import iou

HEAD, SIDE, CELLS = CenterNetHead(classes=2), 96, 24
# Two of one class whose peaks overlap, one in a corner, one smaller than a cell, and a crowd.
BOXES = [[10, 14, 70, 61], [20, 20, 73, 70], [70, 80, 96, 96], [5, 81, 7, 84], [64, 0, 96, 16]]
LABELS = [0, 0, 1, 1, 0]
OBJECTS = Objects(np.array(BOXES, np.float32), np.array(LABELS), np.array([False] * 4 + [True]))
GRID = list(itertools.product(range(CELLS), repeat=2))


def radius_by_search(width, height):
    """The largest move of the corners, in any of the three ways, that keeps an IoU of 0.3."""
    low, high = 0, min(width, height)
    for _ in range(60):
        r = (low + high) / 2
        moved = [[r, r, width + r, height + r], [r, r, width - r, height - r], [-r, -r, width + r, height + r]]
        low, high = (r, high) if all(iou([0, 0, width, height], box) >= 0.3 for box in moved) else (low, r)
    return low


def in_cells():
    for box, label in zip(BOXES[:4], LABELS, strict=False):
        x1, y1, x2, y2 = (edge / 4 for edge in box)
        yield label, (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1


def bump(row, column, x, y, across, down):
    dx, dy = column - int(x), row - int(y)
    if abs(dx) > across or abs(dy) > down:
        return 0
    return math.exp(-(dx**2) / (2 * ((2 * across + 1) / 6) ** 2) - dy**2 / (2 * ((2 * down + 1) / 6) ** 2))


def crowded_heatmap(radii):
    heat = np.zeros((2, CELLS, CELLS))
    heat[0, :4, 16:] = -1
    for (label, x, y, width, height), (row, column) in itertools.product(in_cells(), GRID):
        if value := bump(row, column, x, y, *radii(width, height)):
            heat[label, row, column] = max(heat[label, row, column], value)
    return heat


def run(family):
    objective, random = FAMILIES[family](HEAD), np.random.default_rng(0)
    maps = {
        name: random.normal(mean, 2, (2, CELLS, CELLS)) for name, mean in [("heatmap", -2), ("size", 12), ("offset", 0)]
    }
    targets = objective.targets(OBJECTS, SIDE)
    batched = ({name: torch.tensor(array[None]).float() for name, array in one.items()} for one in (maps, targets))
    return maps, targets, {name: float(loss) for name, loss in objective.losses(*batched).items()}


def test_the_radius():
    for width, height in np.random.default_rng(0).uniform(0.2, 120, (200, 2)):
        assert corner_radius(width, height) == pytest.approx(radius_by_search(width, height))


def test_centernet():
    maps, targets, losses = run("centernet")
    heat = crowded_heatmap(lambda width, height: [int(radius_by_search(width, height))] * 2)
    np.testing.assert_allclose(targets["heatmap"], heat, atol=1e-6)

    expected = dict.fromkeys(losses, 0)
    for target, logit in zip(heat.flat, maps["heatmap"].flat, strict=True):
        p = 1 / (1 + math.exp(-logit))
        if target == 1:
            expected["heatmap"] -= (1 - p) ** 2 * math.log(p) / 4
        elif target >= 0:
            expected["heatmap"] -= (1 - target) ** 4 * p**2 * math.log(1 - p) / 4
    for _, x, y, width, height in in_cells():
        for name, weight, wanted in ("size", 0.1, [width, height]), ("offset", 1, [x % 1, y % 1]):
            assert targets[name][:, int(y), int(x)].tolist() == wanted
            expected[name] += weight * np.abs(maps[name][:, int(y), int(x)] - wanted).sum() / (2 * 4)
    assert losses == pytest.approx(expected, rel=1e-5)


def test_centernet_iou():
    def radii(width, height):
        return round(0.27 * width), round(0.27 * height)

    maps, targets, losses = run("centernet-iou")
    heat = crowded_heatmap(radii)
    np.testing.assert_allclose(targets["heatmap"], heat, atol=1e-6)

    box_loss = weights = heat_loss = 0
    for row, column in GRID:
        _, x, y, w, h = max(in_cells(), key=lambda o: (bump(row, column, *o[1:3], *radii(*o[3:])), -o[3] * o[4]))
        quality = 0
        if share := bump(row, column, x, y, *radii(w, h)):
            centre, reach = maps["offset"][:, row, column] + (column, row), maps["size"][:, row, column] / 2
            overlap = iou(
                [*centre - reach, *centre + reach], [x - w / 2, y - h / 2, x + w / 2, y + h / 2], generalised=True
            )
            weight = share / sum(bump(*cell, x, y, *radii(w, h)) for cell in GRID) * math.log(16 * w * h)
            box_loss, weights, quality = box_loss + weight * (1 - overlap), weights + weight, max(overlap, 0)
        for target, logit in zip(heat[:, row, column], maps["heatmap"][:, row, column], strict=True):
            p, t = 1 / (1 + math.exp(-logit)), target * quality
            heat_loss -= (target >= 0) * (p - t) ** 2 * (t * math.log(p) + (1 - t) * math.log(1 - p))
    expected = {"heatmap": 4 * heat_loss / heat[heat > 0].sum(), "boxes": 2 * box_loss / weights}
    assert losses == pytest.approx(expected, rel=1e-4)
