"""How far two models' detections agree, for when there are no labels. It is not AP, and falls much faster."""

from collections.abc import Sequence

import numpy as np

from ct_deploy.runtime.detections import Detections
from ct_deploy.runtime.suppression import overlaps

CONFIDENCE_FLOOR = 0.1
DEFAULT_MIN_AGREEMENT = 92.0  # from benchmarks/agreement_limit.py


def agreement(first: Sequence[Detections], second: Sequence[Detections], floor: float = CONFIDENCE_FLOOR) -> float:
    """The percentage of the two sides' confidence that they share, over the same images.

    A detection weighs the square of its score above `floor`, so that no box counts much for just crossing a
    threshold. Boxes of one class are paired one to one, and a pair shares the lesser weight times its IoU.
    """
    shared = total = 0.0
    for one, other in zip(first, second, strict=True):
        one, other = one[one.scores > floor], other[other.scores > floor]
        weights = [np.square(side.scores.astype(np.float64) - floor) for side in (one, other)]
        iou = overlaps(one.boxes, other.boxes) * (one.labels[:, None] == other.labels)
        gains = np.minimum.outer(*weights) * iou
        rows, columns = np.nonzero(iou > 0.5)
        free_rows, free_columns = np.ones(len(one), bool), np.ones(len(other), bool)
        for pair in np.argsort(-(gains * iou)[rows, columns], kind="stable"):
            row, column = rows[pair], columns[pair]
            if free_rows[row] and free_columns[column]:
                free_rows[row] = free_columns[column] = False
                shared += gains[row, column]
        total += (weights[0].sum() + weights[1].sum()) / 2
    return float(100 * shared / total) if total else 0.0  # nothing to compare is no agreement
