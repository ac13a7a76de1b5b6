"""The check that a built model must pass before it is written."""

from collections.abc import Sequence
from typing import Protocol

from ct_deploy.measure.agreement import CONFIDENCE_FLOOR, agreement
from ct_deploy.measure.coco import Annotations
from ct_deploy.runtime.detections import Detections
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.spec import Verdict


class Gate(Protocol):
    def __call__(self, found: Sequence[Detections]) -> Verdict:
        """Judge a model by its detections, at threshold 0, on the gate's images."""


def agreement_gate(reference: Sequence[Detections], least: float, floor: float = CONFIDENCE_FLOOR) -> Gate:
    if not any((found.scores > floor).any() for found in reference):
        raise DeployError(
            f"The FP32 model finds nothing that scores above {floor} in these images, so they cannot show whether "
            "a build is right. Give images that hold the objects it was trained on."
        )
    return lambda found: Verdict("agreement", len(found), 100.0, agreement(found, reference, floor), least)


def ap_gate(
    reference: Sequence[Detections], annotations: Annotations, ids: Sequence[int | str], max_drop: float
) -> Gate:
    def ap(found: Sequence[Detections]) -> float:
        return annotations.score(dict(zip(ids, found, strict=True))).ap

    before = ap(reference)
    if before <= max_drop:
        raise DeployError(
            f"The FP32 model has an AP of {before:.2f} on these labels, so a drop of {max_drop} would let anything "
            "pass. Check that the annotations belong to these images and this model."
        )
    return lambda found: Verdict("ap", len(found), before, ap(found), before - max_drop)
