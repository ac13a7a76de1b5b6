"""`eval`: a model's AP against labels, or its agreement with another source of detections."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ct_deploy.measure.agreement import CONFIDENCE_FLOOR, agreement
from ct_deploy.measure.coco import Accuracy, plain_id, read_annotations
from ct_deploy.measure.matching import partners
from ct_deploy.measure.results_file import read_results
from ct_deploy.runtime.artifacts import read_spec
from ct_deploy.runtime.detections import Detections
from ct_deploy.runtime.detector import Detector
from ct_deploy.runtime.errors import DeployError, needs_extra
from ct_deploy.runtime.files import StrPath
from ct_deploy.runtime.reporter import SILENT, Reporter
from ct_deploy.runtime.sources import image_paths


@dataclass(frozen=True)
class Evaluation:
    model: str
    images: int
    accuracy: Accuracy | None = None
    agreement: float | None = None
    same_boxes: float | None = None
    """The percentage of the reference's confident boxes that the model gives within 0.1 px and 0.001 in score."""


def evaluate(
    models: Sequence[StrPath],
    images: StrPath,
    annotations: StrPath | None = None,
    against: StrPath | None = None,
    engine: str = "auto",
    threads: int | None = None,
    reporter: Reporter = SILENT,
    device: str | None = None,
) -> list[Evaluation]:
    """Measure each model on a folder. `against` is another model, or a COCO results file (.json)."""
    if annotations is None and against is None:
        raise DeployError("There is nothing to measure against. Give --annotations or --against.")
    specs = [read_spec(model) for model in models]
    with reporter.step("Finding the images"):
        labels = read_annotations(Path(annotations)) if annotations else None
        ids = (
            labels.image_ids(Path(images))
            if labels
            else {path: plain_id(path.stem) for path in image_paths(Path(images))}
        )
    if labels:
        for names in dict.fromkeys(spec.class_names for spec in specs):
            labels.check_classes(names, reporter)

    reference = None
    if against is not None:
        is_results = Path(against).suffix.lower() == ".json"
        if len({spec.class_names for spec in (specs if is_results else [*specs, read_spec(against)])}) > 1:
            raise DeployError("The models have different classes, so their boxes cannot be compared. Check the files.")
        if is_results:
            reference = read_results(Path(against), ids, specs[0], labels)
        else:
            reference = detect_all(against, list(ids), "auto", threads, reporter)
        if not any((found.scores > CONFIDENCE_FLOOR).any() for found in reference):
            raise DeployError(f"{against} finds nothing above {CONFIDENCE_FLOOR} here. Give images that hold objects.")

    evaluations = []
    for model in models:
        found = detect_all(model, list(ids), engine, threads, reporter, device=device)
        accuracy = labels.score(dict(zip(ids.values(), found, strict=True))) if labels else None
        likeness = (agreement(found, reference), _same_boxes(found, reference)) if reference else (None, None)
        evaluations.append(Evaluation(str(model), len(ids), accuracy, *likeness))
    return evaluations


def detect_all(
    model: StrPath,
    images: Sequence[Path],
    engine: str = "auto",
    threads: int | None = None,
    reporter: Reporter = SILENT,
    title: str | None = None,
    device: str | None = None,
) -> list[Detections]:
    """Every candidate in every image: measures need the whole ranking, not what a threshold leaves."""
    title = title or f"Running {Path(model).name}"
    with _as_meant(Path(model), engine, device) as path, Detector(path, engine, threads, device=device) as detector:
        results = detector.stream(images, threshold=0, on_error=_stop)
        return [found for _, found in reporter.track(results, title, len(images))]


def _stop(error: DeployError) -> None:
    raise error


@contextmanager
def _as_meant(model: Path, engine: str, device: str | None) -> Iterator[Path]:
    """The model, or for one that was prepared for TensorRT and is to run on the CPU, a copy that rounds to FP16."""
    spec = read_spec(model)
    if engine != "ort" or device not in (None, "cpu") or spec.engine != "trt" or spec.plan or spec.precision == "fp32":
        yield model
        return
    with needs_extra("build"):
        from ct_deploy.build.graph import load
        from ct_deploy.build.passes.emulated_half import write_emulated

    with tempfile.TemporaryDirectory(prefix="ct-deploy-") as scratch:
        yield write_emulated(load(model), spec, Path(scratch, "emulated.onnx"))


def _same_boxes(found: Sequence[Detections], reference: Sequence[Detections]) -> float:
    matches = [
        partners(theirs[theirs.scores > CONFIDENCE_FLOOR], ours).found
        for ours, theirs in zip(found, reference, strict=True)
    ]
    return 100 * sum(int(match.sum()) for match in matches) / sum(map(len, matches))
