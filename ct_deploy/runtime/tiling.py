"""Small objects in a large image: look at overlapping tiles and at the whole, then give each object one box."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ct_deploy.runtime.detections import Detections
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.framing import Size, size_text
from ct_deploy.runtime.suppression import overlaps

SMALLEST_TILE = 64
MOST_TILES = 5000
_LEAST_OVERLAP = 0.2  # of a tile's side
_EDGE = 0.01  # of a tile's side: a box this near an inner edge may be cut by it
_OUTWARD = np.array([-1, -1, 1, 1])
_SAME_OBJECT = 0.5  # IoU


def tiles(image: Size, side: int) -> NDArray[np.int64]:
    """Views (n, 4) as x1, y1, x2, y2: tiles of one size, then the whole image. A small image is its only view."""
    if max(image) <= side:
        return np.array([[0, 0, *image]])
    counts = [1 + math.ceil(max(length - side, 0) / (side * (1 - _LEAST_OVERLAP))) for length in image]
    if math.prod(counts) > MOST_TILES:
        raise DeployError(f"A {size_text(image)} image needs over {MOST_TILES} tiles of {side}. Use a larger tile.")
    width, height = min(side, image[0]), min(side, image[1])
    lefts = np.linspace(0, image[0] - width, counts[0]).round().astype(int)
    tops = np.linspace(0, image[1] - height, counts[1]).round().astype(int)
    return np.array([*([left, top, left + width, top + height] for top in tops for left in lefts), [0, 0, *image]])


def merge(results: Sequence[Detections], views: NDArray[np.int64]) -> Detections:
    """One box for each object, from each view's detections in the image's pixels.

    The box is that of a tile that holds all of the object, else that of the whole image, else its pieces joined.
    """
    boxes, scores, labels = (
        np.concatenate(parts) for parts in zip(*((r.boxes, r.scores, r.labels) for r in results), strict=True)
    )
    view_of = np.repeat(np.arange(len(views)), [len(found) for found in results])
    own, whole = views[view_of], views[-1]
    margin = max(2, _EDGE * (views[0, 2:] - views[0, :2]).max())
    twins, taken, kept = _twins(results, views), np.zeros(len(scores), bool), []
    # A piece's own box may stop well short of the edge. Then another view shows that the object goes on.
    reach = boxes * _OUTWARD
    for row, others in twins.items():
        reach[row] = (boxes[[row, *(twin for _, twin in others)]] * _OUTWARD).max(axis=0)
    is_cut = ((reach >= own * _OUTWARD - margin) & (own != whole)).any(axis=1)
    for row in np.lexsort((-scores, view_of == len(views) - 1, is_cut)):
        if taken[row]:
            continue
        taken[row], group, seen_in = True, [row], {view_of[row]}
        for member in group:  # it grows, for an object that spans several tiles
            for _, twin in sorted(twins[member], reverse=True):
                if not taken[twin] and view_of[twin] not in seen_in:
                    taken[twin] = True
                    seen_in.add(view_of[twin])
                    group.append(twin)
        if is_cut[row]:
            boxes[row] = [*boxes[group, :2].min(axis=0), *boxes[group, 2:].max(axis=0)]
        scores[row] = scores[group].max()
        kept.append(row)
    return replace(results[0], boxes=boxes, scores=scores, labels=labels)[sorted(kept, key=lambda row: -scores[row])]


def _twins(results: Sequence[Detections], views: NDArray[np.int64]) -> dict[int, list[tuple[float, int]]]:
    """For each row, the IoU and row of other views' boxes that match it where both views see."""
    starts = np.cumsum([0, *map(len, results)])
    twins: dict[int, list[tuple[float, int]]] = defaultdict(list)
    for first in np.flatnonzero(np.diff(starts)).tolist():
        lows, highs = np.maximum(views[first, :2], views[:, :2]), np.minimum(views[first, 2:], views[:, 2:])
        for second in np.flatnonzero((highs > lows).all(axis=1) & (np.arange(len(views)) > first)).tolist():
            one, other = results[first], results[second]
            low, high = (np.tile(corners[second], 2).astype(np.float32) for corners in (lows, highs))
            iou = overlaps(one.boxes.clip(low, high), other.boxes.clip(low, high)) * (
                one.labels[:, None] == other.labels
            )
            for row, column in np.argwhere(iou > _SAME_OBJECT):
                twins[starts[first] + row].append((iou[row, column], starts[second] + column))
                twins[starts[second] + column].append((iou[row, column], starts[first] + row))
    return twins
