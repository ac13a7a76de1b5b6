"""Whether two results are the same boxes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ct_deploy.runtime.detections import Detections
from ct_deploy.runtime.suppression import FAINT

BOX_TOLERANCE = 0.1  # pixels
SCORE_TOLERANCE = 0.001


@dataclass(frozen=True)
class Partners:
    """For each detection of one result, how far it is from its nearest of the same class in another."""

    box_differences: NDArray[np.float32]
    score_differences: NDArray[np.float32]

    @property
    def found(self) -> NDArray[np.bool_]:
        return (self.box_differences <= BOX_TOLERANCE) & (self.score_differences <= SCORE_TOLERANCE)


def partners(of: Detections, among: Detections) -> Partners:
    if not len(among) or not len(of):
        return Partners(*np.full((2, len(of)), np.inf, np.float32))
    boxes = np.abs(of.boxes[:, None] - among.boxes).max(axis=2)
    boxes[of.labels[:, None] != among.labels] = np.inf
    scores = np.abs(of.scores[:, None] - among.scores)
    scores[of.scores < FAINT] /= FAINT  # or any two faint scores would match
    nearest = np.arange(len(of)), np.maximum(boxes / BOX_TOLERANCE, scores / SCORE_TOLERANCE).argmin(axis=1)
    return Partners(boxes[nearest], scores[nearest])
