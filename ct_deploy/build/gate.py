"""The check that a built model must pass before it is written."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from ct_deploy.build.options import GateOptions
from ct_deploy.measure.agreement import CONFIDENCE_FLOOR, agreement
from ct_deploy.measure.coco import Annotations, read_annotations
from ct_deploy.runtime.detections import Detections
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.reporter import Reporter
from ct_deploy.runtime.spec import Spec, Verdict


class Gate(Protocol):
    def __call__(self, found: Sequence[Detections]) -> Verdict:
        """Judge a model by its detections, at threshold 0, on the gate's images."""


def gate_labels(options: GateOptions, spec: Spec, reporter: Reporter) -> Annotations | None:
    annotations = read_annotations(options.annotations) if options.annotations else None
    if annotations:
        annotations.check_classes(spec.class_names, reporter)
    return annotations


def gate_for(
    options: GateOptions, annotations: Annotations | None, images: Sequence[Path], reference: Sequence[Detections]
) -> Gate:
    """By AP if the images have labels, else by agreement with `reference`."""
    if annotations is None:
        return agreement_gate(reference, options.agreement_limit)
    folder = options.images or options.calib
    assert folder is not None
    ids = annotations.image_ids(folder)
    return ap_gate(reference, annotations, [ids[path] for path in images], options.ap_limit)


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
