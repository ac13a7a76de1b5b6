"""The result of detection on one image."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ct_deploy.runtime.framing import Placement, Size
from ct_deploy.runtime.spec import Suppression


@dataclass(frozen=True, eq=False)
class Detections:
    """Parallel arrays, best score first. They are the caller's to keep: no later call touches them."""

    boxes: NDArray[np.float32]
    """(n, 4): x1, y1, x2, y2 in the pixels of the upright image, clipped to it."""
    scores: NDArray[np.float32]
    labels: NDArray[np.int32]
    """Indices into `class_names`."""
    class_names: tuple[str, ...] = field(repr=False)

    @property
    def names(self) -> list[str]:
        """The class name of each detection."""
        return [self.class_names[label] for label in self.labels]

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, which: NDArray[Any] | slice | list[int] | int) -> "Detections":
        """The detections that a mask, a slice or indices pick: `found[found.scores > 0.5]`."""
        rows = np.atleast_1d(np.arange(len(self))[which])
        return Detections(self.boxes[rows], self.scores[rows], self.labels[rows], self.class_names)

    def clipped(self, image: Size) -> "Detections":
        """These detections cut to the image, without those that have nothing left."""
        boxes = np.minimum(np.maximum(self.boxes, 0), np.array(image * 2, np.float32))
        kept = ((boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])).nonzero()[0]
        return Detections(boxes.take(kept, 0), self.scores.take(kept), self.labels.take(kept), self.class_names)

    def nms(self, iou: float = 0.5) -> "Detections":
        """Drop each box that overlaps a better one of its class by more than `iou`."""
        rivals = (overlaps(self.boxes, self.boxes) > iou) & (self.labels[:, None] == self.labels)
        kept = np.zeros(len(self), bool)
        for row in np.argsort(-self.scores, kind="stable"):
            kept[row] = not (rivals[row] & kept).any()
        return self[kept]

    def to_records(self) -> list[dict[str, Any]]:
        """Plain values for JSON: `box`, `score`, `label` and `name` of each detection."""
        return [
            {"box": [round(edge, 2) for edge in box], "score": round(score, 5), "label": label, "name": name}
            for box, score, label, name in zip(
                self.boxes.tolist(), self.scores.tolist(), self.labels.tolist(), self.names, strict=True
            )
        ]


def from_candidates(
    candidates: Detections, placement: Placement, threshold: float, suppression: Suppression | None
) -> Detections:
    """Turn the graph's K rows for one canvas into the image's detections."""
    threshold = max(threshold, suppression.min_score) if suppression else threshold
    # Scores fall, and a row that scores 0 is padding.
    rows = slice(np.count_nonzero(candidates.scores >= threshold if threshold > 1e-30 else candidates.scores > 0))
    boxes = placement.to_image(candidates.boxes[rows])
    found = Detections(boxes, candidates.scores[rows], candidates.labels[rows], candidates.class_names)
    return (found.nms(suppression.iou) if suppression else found).clipped(placement.image)


def overlaps(first: NDArray[np.float32], second: NDArray[np.float32]) -> NDArray[np.float32]:
    """The intersection over union (n, m) of boxes (n, 4) and (m, 4)."""
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    shared = sides.clip(0).prod(axis=2)
    first_area, second_area = ((boxes[:, 2:] - boxes[:, :2]).prod(axis=1) for boxes in (first, second))
    return shared / np.maximum(first_area[:, None] + second_area - shared, np.float32(1e-12))
