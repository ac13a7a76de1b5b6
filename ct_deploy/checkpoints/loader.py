"""Recognise a checkpoint, and give its network and spec."""

from pathlib import Path

from ct_deploy.checkpoints import mmdetection
from ct_deploy.checkpoints.classes import category_ids, numbered_names, read_class_names
from ct_deploy.checkpoints.reading import Reading
from ct_deploy.checkpoints.unpickling import read_container
from ct_deploy.checkpoints.weights import find_weights
from ct_deploy.networks.base import Network
from ct_deploy.runtime.errors import DeployError, listing
from ct_deploy.runtime.files import sha256_of
from ct_deploy.runtime.reporter import SILENT, Reporter
from ct_deploy.runtime.spec import Spec

FRAMEWORKS = [mmdetection]


def load_checkpoint(path: Path, classes: Path | None = None, reporter: Reporter = SILENT) -> tuple[Network, Spec]:
    """`classes` is a file of names that replace the checkpoint's own."""
    container = read_container(path)
    try:
        weights = find_weights(container)
        framework = next((framework for framework in FRAMEWORKS if framework.recognises(weights)), None)
        if framework is None:
            parts = listing(list(dict.fromkeys(".".join(key.split(".")[:2]) for key in weights))[::-1])
            raise DeployError(f"its weights ({parts}) are not those of an MMDetection CenterNet. See docs/export.md.")
        reading: Reading = framework.read(container, weights)
    except DeployError as error:
        raise DeployError(f"Cannot use {path}: {error}") from error
    reporter.note(f"Read {path}: {reading.description}, {reading.classes} class{'es' * (reading.classes != 1)}")
    names = read_class_names(classes, reading.classes) if classes else _recorded_names(reading, reporter)
    return reading.network, Spec(
        family=reading.family,
        class_names=names,
        category_ids=category_ids(names),
        framing=reading.framing,
        top_k=reading.top_k,
        training_size=reading.training_size,
        source_sha256=sha256_of(path),
    )


def _recorded_names(reading: Reading, reporter: Reporter) -> tuple[str, ...]:
    names = reading.class_names
    if isinstance(names, str):  # `classes=('person')` lacks its comma, and is common
        names = (names,)
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        fault = "no class names"
    elif len(names) != reading.classes:  # as when a config changes the class count and keeps COCO's names
        fault = f"{len(names)} class names for {reading.classes} classes"
    elif len(set(names)) < len(names):
        fault = "one name for several classes"
    else:
        return tuple(names)
    reporter.note(f"It records {fault}, so they are class_0, class_1 and so on. Name them with --classes FILE.")
    return numbered_names(reading.classes)
