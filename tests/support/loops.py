"""Each family's decode as plain loops over one image's maps, sharing no code with the product.

A candidate is (score, label, box). `corner` is where the image's first pixel lies on the canvas.
"""

import itertools
import math

import numpy as np

from tests.support.relatives import SCALES


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


def iou(one, other, pixel=0, generalised=False):
    def area(box):
        return max(box[2] - box[0] + pixel, 0) * max(box[3] - box[1] + pixel, 0)

    shared = area([*map(max, one[:2], other[:2]), *map(min, one[2:], other[2:])])
    union = max(area(one) + area(other) - shared, 1e-12)
    hull = area([*map(min, one[:2], other[:2]), *map(max, one[2:], other[2:])])
    return shared / union - ((hull - union) / hull if generalised else 0)


def best(candidates, count):
    return sorted(candidates, key=lambda candidate: -candidate[0])[:count]


def cells(heat, count, peaks_only=False):
    """The best (score, label, row, column)."""
    return best(
        [
            (heat[label, row, column], label, row, column)
            for label, row, column in np.ndindex(heat.shape)
            if not peaks_only
            or heat[label, row, column] == heat[label, max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2].max()
        ],
        count,
    )


def round_centre(x, y, width, height):
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def nms(candidates, most_iou):
    kept = []
    for score, label, box in best(candidates, None):
        if all(label != theirs or iou(box, other) <= most_iou for _, theirs, other in kept):
            kept.append((score, label, box))
    return kept


def soft_nms(candidates, pixel=0):
    kept, left = [], best(candidates, None)
    while left and len(kept) < 100:
        kept.append(left[0])
        _, its_label, its_box = left[0]
        left = [
            (score * math.exp(-(iou(box, its_box, pixel) ** 2) / 0.5 * (label == its_label)), label, box)
            for score, label, box in left[1:]
        ]
        left = best([candidate for candidate in left if candidate[0] >= 0.001], None)
    return kept


def clipped(candidates, corner, size, inset=0):
    limits = [(corner[axis], corner[axis] + size[axis] - inset) for axis in (0, 1)] * 2
    return [
        (score, label, [min(max(edge, low), high) for edge, (low, high) in zip(box, limits, strict=True)])
        for score, label, box in candidates
    ]


def centernet(maps, *_):
    for score, label, row, column in cells(sigmoid(maps["heatmap"]), 60, peaks_only=True):
        (x, y), (width, height) = maps["offset"][:, row, column], maps["size"][:, row, column]
        yield score, label, round_centre(4 * (column + x), 4 * (row + y), 4 * width, 4 * height)


def csp(maps, *_):
    found = []
    for score, label, row, column in cells(sigmoid(maps["heatmap"]), 60):
        (x, y), (width, height) = maps["offset"][:, row, column], 4 * np.exp(maps["scale"][:, row, column])
        found.append((score, label, round_centre(4 * (column + 0.5 + x), 4 * (row + 0.5 + y), width, height)))
    return nms(found, 0.5)


def densebox(maps, *_):
    found = []
    for score, label, row, column in cells(sigmoid(maps["heatmap"]), 60, peaks_only=True):
        middle = [4 * column + 2, 4 * row + 2] * 2
        found.append((score, label, list(middle - 50 * maps["corners"][:, row, column])))
    return nms(found, 0.5)


def yolov1(maps, *_):
    found = []
    for (label, row, column), box in itertools.product(np.ndindex(maps["heatmap"].shape), (0, 1)):
        score = np.clip(maps["heatmap"][label, row, column], 0, 1) * np.clip(maps["confidence"][box, row, column], 0, 1)
        x, y, width, height = maps["boxes"][4 * box : 4 * box + 4, row, column]
        if score > 0:
            found.append(
                (score, label, round_centre(32 * (column + x), 32 * (row + y), 448 * width**2, 448 * height**2))
            )
    return nms(best(found, 60), 0.5)


def pyramid(pixels, point, inset=0):
    def decode(maps, corner, size):
        found = []
        for level, stride in enumerate((8, 16, 32, 64, 128)):
            for score, label, row, column in cells(sigmoid(maps[f"heatmap_{level}"]), 40):
                left, top, right, bottom = pixels(maps[f"distances_{level}"][:, row, column], level, stride)
                x, y = (column + point) * stride, (row + point) * stride
                centred = sigmoid(maps[f"centerness_{level}"][0, row, column]) if "centerness_0" in maps else 1
                if score > 0.05:
                    found.append((score * centred, label, [x - left, y - top, x + right, y + bottom]))
        return nms(clipped(found, corner, size, inset), 0.5)[:100]

    return decode


def on_the_odd_canvas(x, y, dense):
    height, width = dense.shape[1:]
    return np.array([x * (4 * width - 1) / width + 1, y * (4 * height - 1) / height + 1])


def corners(belong_together):
    def decode(maps, corner, _):
        def points(kind, direction):
            for score, label, row, column in cells(sigmoid(maps[f"{kind}_heatmap"]), 60, peaks_only=True):
                at = {name[3:]: dense[:, row, column] for name, dense in maps.items() if name.startswith(kind)}
                place = at["offset"] + (column, row)
                centre = place + direction * np.exp(at.get("shift", 0))
                place, centre = (
                    np.maximum(on_the_odd_canvas(*xy, maps["tl_offset"]), corner) for xy in (place, centre)
                )
                yield at | {"score": score, "label": label, "place": place, "centre": centre}

        found = [
            ((one["score"] + other["score"]) / 2, one["label"], [*one["place"], *other["place"]])
            for one, other in itertools.product(points("tl", 1), points("br", -1))
            if one["label"] == other["label"] and all(other["place"] > one["place"]) and belong_together(one, other)
        ]
        return soft_nms(found)

    return decode


def point_at_the_middle(one, other):
    sides, centre = other["place"] - one["place"], (other["place"] + one["place"]) / 2
    middle = sides / (2.1 if sides.prod() > 3500 else 2.4)
    inside = all(all(abs(point["centre"] - centre) < middle / 2) for point in (one, other))
    return inside and abs((other["centre"] - one["centre"]).prod()) <= 0.5 * middle.prod()


def aggregated(heat):
    result = heat.copy()
    for (label, row, column), step in itertools.product(np.ndindex(heat.shape), (-1, 1)):
        line, at = heat[label, row], column
        while 0 <= at + step < len(line) and line[at + step] <= line[at]:
            at += step
            result[label, row, column] += 0.1 * line[at]
    return result


def extremenet(maps, corner, size):
    def points(side):
        heat = sigmoid(maps[f"{side}_heatmap"])
        heat = aggregated(heat) if side in ("top", "bottom") else aggregated(heat.swapaxes(1, 2)).swapaxes(1, 2)
        for score, label, row, column in cells(heat, 40, peaks_only=True):
            place = on_the_odd_canvas(*maps[f"{side}_offset"][:, row, column] + (column, row), heat)
            if score >= 0.1:
                yield min(score, 1), label, row, column, place

    found, centres = [], sigmoid(maps["heatmap"])
    sides = [list(points(side)) for side in ("top", "left", "bottom", "right")]
    for label in range(len(centres)):
        for four in itertools.product(*([point for point in side if point[1] == label] for side in sides)):
            scores, _, rows, columns, (top, left, bottom, right) = zip(*four, strict=True)
            centre = centres[label, (rows[0] + rows[2]) // 2, (columns[1] + columns[3]) // 2]
            outermost = (rows[0], columns[1], rows[2], columns[3]) == (min(rows), min(columns), max(rows), max(columns))
            if outermost and centre >= 0.1:
                found.append(((sum(scores) + 2 * centre) / 6, label, [left[0], top[1], right[0], bottom[1]]))
    kept = soft_nms(clipped(best(found, 1000), corner, size), pixel=1)
    for index, (score, label, box) in enumerate(kept):
        inside = [
            its_score
            for its_score, its_label, other in kept
            if its_label == label
            and other[0] >= box[0]
            and other[1] >= box[1]
            and other[2] <= box[2]
            and other[3] <= box[3]
        ]
        if score > 0.2 and sum(inside) > 3 * score:
            kept[index] = score / 2, label, box
    return kept


DECODES = {
    "centernet": centernet,
    "csp": csp,
    "densebox": densebox,
    "yolov1": yolov1,
    "fcos": pyramid(lambda raw, level, _: np.exp(SCALES[level] * raw), point=0.5),
    "foveabox": pyramid(lambda raw, level, _: np.exp(raw) * (16 << level), point=0.5, inset=1),
    "fsaf": pyramid(lambda raw, _, stride: np.maximum(raw, 0) * 4 * stride, point=0),
    "cornernet": corners(lambda one, other: abs(one["embedding"] - other["embedding"]) <= 0.5),
    "centripetalnet": corners(point_at_the_middle),
    "extremenet": extremenet,
}
