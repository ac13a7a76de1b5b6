"""Overlaps, and the one greedy loop behind NMS and soft-NMS."""

from dataclasses import dataclass
from typing import Annotated, Literal, TypeAlias

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]
Share: TypeAlias = Annotated[float, Meta(ge=0, le=1)]

FAINT = 1e-9
"""Candidates that a family rules out leave the graph with a score under this, for `min_score` to drop. Were they
padding, pictures with no object would give the proof and the gate nothing to compare."""
_GHOST_SCORE, _GHOST_RATIO = 0.2, 3


@dataclass(frozen=True)
class Suppression:
    """What the family does to its candidates on the host, class by class."""

    iou: Share = 1.0
    """A box that overlaps a better one by more is dropped."""
    min_score: Share = 0.0
    sigma: Annotated[float, Meta(gt=0)] | None = None
    """Soft-NMS in place of `iou`: each better box multiplies a score by exp(-IoU² / sigma)."""
    most: Annotated[int, Meta(ge=1)] | None = None
    clip_inset: Literal[0, 1] | None = None
    """Boxes are first clipped to the image, less this many canvas pixels on the right and at the bottom."""
    inclusive: bool = False
    """A box is a pixel wider and taller than its edges say."""
    halve_ghosts: bool = False
    """ExtremeNet's rule for a box that is made of the points of several objects inside it."""

    def describe(self) -> str:
        kind = f"soft-NMS with a sigma of {self.sigma:g}" if self.sigma else f"NMS at an IoU of {self.iou:g}"
        return f"{kind}, on scores from {self.min_score:g}" + (f", keeping {self.most}" if self.most else "")

    def floor(self, threshold: float) -> float:
        """The lowest score that matters. A weaker box changes no stronger one's, except by making it a ghost."""
        return max(self.min_score, 0 if self.halve_ghosts else threshold)

    def apply(
        self, boxes: Floats, scores: Floats, labels: NDArray[np.int32], threshold: float = 0
    ) -> tuple[NDArray[np.intp], Floats]:
        """The rows that end with at least `threshold`, best first, and their scores. Boxes with no area go."""
        extents = _extents(boxes, self.inclusive)
        solid = (extents[:2] + extents[2:4]).min(axis=0) > 0
        rows, final = self._greedy(extents, np.where(solid, scores, np.float32(-1)), labels, self.floor(threshold))
        if not self.halve_ghosts:
            return rows, final
        _halve_ghosts(boxes[rows], final, labels[rows])
        order = np.argsort(-final, kind="stable")[: np.count_nonzero(final >= np.float32(threshold))]
        return rows[order], final[order]

    def _greedy(
        self, extents: Floats, scores: Floats, labels: NDArray[np.int32], floor: float
    ) -> tuple[NDArray[np.intp], Floats]:
        """It overwrites `scores`, with -1 for a box that is done with."""
        kept, final = list[int](), list[float]()
        for _ in range(min(len(scores), self.most or len(scores))):
            best = int(scores.argmax())
            if scores[best] < np.float32(floor):
                break
            kept.append(best)
            final.append(scores[best])
            iou = _iou(extents[:, best, None], extents) * (labels == labels[best])
            if self.sigma:
                scores *= np.exp(iou * iou / -self.sigma)
            else:
                scores[iou > self.iou] = -1
            scores[best] = -1
        return np.array(kept, np.intp), np.array(final, np.float32)


def overlaps(first: Floats, second: Floats) -> Floats:
    """The intersection over union (n, m) of boxes (n, 4) and (m, 4)."""
    return _iou(_extents(first)[:, :, None], _extents(second)[:, None])


def _extents(boxes: Floats, inclusive: bool = False) -> Floats:
    """(5, n): -x1, -y1, x2, y2 and the area. So one minimum gives an intersection."""
    starts, ends = -boxes.T[:2], boxes.T[2:] + inclusive
    return np.vstack([starts, ends, np.maximum((starts[0] + ends[0]) * (starts[1] + ends[1]), 1e-12)])


def _iou(first: Floats, second: Floats) -> Floats:
    inner = np.minimum(first[:4], second[:4])
    sides = np.maximum(inner[:2] + inner[2:], 0)
    shared = sides[0] * sides[1]
    return shared / (first[4] + second[4] - shared)


def _halve_ghosts(boxes: Floats, scores: Floats, labels: NDArray[np.int32]) -> None:
    edges = _extents(boxes)[:4]
    holds = (edges[:, :, None] >= edges[:, None]).all(axis=0) & (labels[:, None] == labels)
    for row in np.flatnonzero(scores > _GHOST_SCORE):
        if scores[holds[row]].sum() > _GHOST_RATIO * scores[row]:
            scores[row] /= 2
