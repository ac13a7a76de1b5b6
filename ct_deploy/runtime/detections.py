"""The result of detection on one image."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ct_deploy.runtime.errors import DeployError, listing
from ct_deploy.runtime.framing import Placement, Size
from ct_deploy.runtime.spec import Spec
from ct_deploy.runtime.suppression import Suppression

if TYPE_CHECKING:
    import supervision


@dataclass(frozen=True, eq=False)
class Detections:
    """Parallel arrays, best score first. They are the caller's to keep: no later call touches them."""

    boxes: NDArray[np.float32]
    """(n, 4): x1, y1, x2, y2 in the pixels of the upright image, clipped to it."""
    scores: NDArray[np.float32]
    labels: NDArray[np.int32]
    """Indices into `class_names`."""
    class_names: tuple[str, ...] = field(repr=False)
    category_ids: tuple[int, ...] | None = field(default=None, repr=False)
    """Each class's COCO category id, where the model knows it."""

    @property
    def names(self) -> list[str]:
        """The class name of each detection."""
        return [self.class_names[label] for label in self.labels]

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, which: NDArray[Any] | slice | list[int] | int) -> "Detections":
        """The detections that a mask, a slice or indices pick: `found[found.scores > 0.5]`."""
        rows = np.atleast_1d(np.arange(len(self))[which])
        return self._with(self.boxes[rows], self.scores[rows], self.labels[rows])

    def only(self, *names: str) -> "Detections":
        """Those of these classes: `found.only("person", "car")`."""
        return self[np.isin(self.labels, labels_of(names, self.class_names))]

    def clipped(self, image: Size) -> "Detections":
        """These detections cut to the image, without those that have nothing left."""
        boxes = np.minimum(np.maximum(self.boxes, 0), np.array(image * 2, np.float32))
        kept = ((boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])).nonzero()[0]
        return self._with(boxes.take(kept, 0), self.scores.take(kept), self.labels.take(kept))

    def nms(self, iou: float = 0.5) -> "Detections":
        """Drop each box that overlaps a better one of its class by more than `iou`."""
        if not 0 <= iou <= 1:
            raise DeployError(f"The IoU is {iou}. Give a share from 0 to 1.")
        return self[np.sort(Suppression(iou).apply(self.boxes, self.scores, self.labels)[0])]

    def to_records(self) -> list[dict[str, Any]]:
        """Plain values for JSON: `box`, `score`, `label` and `name` of each detection."""
        return [
            {"box": [round(edge, 2) for edge in box], "score": round(score, 5), "label": label, "name": name}
            for box, score, label, name in zip(
                self.boxes.tolist(), self.scores.tolist(), self.labels.tolist(), self.names, strict=True
            )
        ]

    def to_coco(self, image_id: int | str, category_ids: Sequence[int | None] | None = None) -> list[dict[str, Any]]:
        """Entries of a COCO results file.

        `category_ids` has one for each class, or None to leave it out. By default they are the model's, or else
        count from 1.
        """
        ids = (self.category_ids or range(1, len(self.class_names) + 1)) if category_ids is None else category_ids
        if len(ids) != len(self.class_names):
            raise DeployError(f"There are {len(ids)} category ids for {len(self.class_names)} classes. Give one each.")
        boxes = np.hstack([self.boxes[:, :2], self.boxes[:, 2:] - self.boxes[:, :2]]).astype(float).round(3)
        return [
            {"image_id": image_id, "category_id": ids[label], "bbox": box, "score": round(score, 6)}
            for box, score, label in zip(boxes.tolist(), self.scores.tolist(), self.labels.tolist(), strict=True)
            if ids[label] is not None
        ]

    def to_supervision(self) -> "supervision.Detections":
        try:
            import supervision
        except ModuleNotFoundError as error:
            raise DeployError("This needs supervision, which is not installed. Run: pip install supervision") from error
        names = {"class_name": np.array(self.names, str)}
        return supervision.Detections(
            xyxy=self.boxes.copy(), confidence=self.scores.copy(), class_id=self.labels.astype(int), data=names
        )

    def _with(self, boxes: NDArray[np.float32], scores: NDArray[np.float32], labels: NDArray[np.int32]) -> "Detections":
        return Detections(boxes, scores, labels, self.class_names, self.category_ids)


def from_outputs(
    outputs: Sequence[NDArray[Any]], placements: Sequence[Placement], spec: Spec, threshold: float = 0
) -> list[Detections]:
    """Turn the graph's boxes, scores and labels, K rows for each canvas, into each image's detections."""
    rule, results = spec.suppression, []
    floor = rule.floor(threshold) if rule else threshold
    for boxes, scores, labels, placement in zip(*outputs, placements, strict=True):
        # Scores fall, and a row that scores 0 is padding.
        rows = slice(np.count_nonzero(scores >= floor if floor > 1e-30 else scores > 0))
        boxes, scores, labels = placement.to_image(boxes[rows]), scores[rows], labels[rows]
        if rule:
            boxes = boxes if rule.clip_inset is None else placement.clip(boxes, rule.clip_inset)
            kept, scores = rule.apply(boxes, scores, labels, threshold)
            boxes, labels = boxes[kept], labels[kept]
        results.append(Detections(boxes, scores, labels, spec.class_names, spec.category_ids).clipped(placement.image))
    return results


def labels_of(names: Sequence[str], class_names: Sequence[str]) -> list[int]:
    if unknown := [repr(name) for name in names if name not in class_names]:
        raise DeployError(f"The model has no class {listing(unknown)}. Choose from: {listing(class_names, most=20)}.")
    return [class_names.index(name) for name in names]
