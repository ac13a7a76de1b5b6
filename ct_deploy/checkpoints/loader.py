"""Recognise a checkpoint, and give its network and spec."""

from dataclasses import replace
from pathlib import Path

from ct_deploy.checkpoints import bubbliiiing, extremenet, mmdetection, native, torchvision_fcos, xingyizhou
from ct_deploy.checkpoints.classes import category_ids, numbered_names, read_class_names
from ct_deploy.checkpoints.hints import Hints
from ct_deploy.checkpoints.reading import Reading
from ct_deploy.checkpoints.unpickling import read_container
from ct_deploy.checkpoints.weights import Weights, find_weights
from ct_deploy.networks.assembly import Assembly
from ct_deploy.networks.base import Network, Normalisation
from ct_deploy.runtime.errors import DeployError, flag, given, listing
from ct_deploy.runtime.files import sha256_of
from ct_deploy.runtime.reporter import SILENT, Reporter
from ct_deploy.runtime.spec import Spec

FRAMEWORKS = [native, mmdetection, xingyizhou, bubbliiiing, torchvision_fcos, extremenet]

_COMMON_HINTS = ("classes", "size", "mean", "std", "rgb")
_FLAGS = {"classes": "--classes FILE", "size": "--size WxH", "mean": "--mean and --std", "rgb": "--rgb"}
_OTHER_DETECTORS = {
    "roi_head": "a two-stage detector, such as Faster R-CNN",
    "tl_heats": "a CornerNet or a keypoint-triplet CenterNet from its authors' repository",
    "classification_head": "one of torchvision's detectors with anchors",
    "bbox_head": "another of MMDetection's detectors",
}


def load_checkpoint(path: Path, hints: Hints | None = None, reporter: Reporter = SILENT) -> tuple[Assembly, Spec]:
    hints = hints or Hints()
    container = read_container(path)
    try:
        weights = find_weights(container, reporter)
        framework = next((framework for framework in FRAMEWORKS if framework.recognises(container, weights)), None)
        if framework is None:
            raise _unknown(weights)
        if stray := [name for name in given(hints) if name not in (*_COMMON_HINTS, *framework.HINTS)]:
            raise DeployError(f"{flag(stray[0])} does not apply to this kind of checkpoint. Leave it out.")
        reading: Reading = framework.read(container, weights, hints)
    except DeployError as error:
        raise DeployError(f"Cannot use {path}: {error}") from error
    classes = reading.network.head.classes
    for note in f"Read {path}: {reading.description}, {classes} class{'es' * (classes != 1)}", *reading.notes:
        reporter.note(note)
    for name, assumption in reading.assumed.items():
        if name not in given(hints):
            reporter.note(f"Assumed {assumption} (change it with {_FLAGS.get(name, flag(name))})")
    framing = reading.framing
    pads_with_the_mean = not framing.centred and framing.pad_colour == reading.network.normalisation.mean_colour
    _renormalise(reading.network, hints)
    if pads_with_the_mean:  # upstream pads after normalising
        framing = replace(framing, pad_colour=reading.network.normalisation.mean_colour)
    names = read_class_names(hints.classes, classes) if hints.classes else _recorded_names(reading, reporter)
    return reading.network, Spec(
        family=reading.family,
        class_names=names,
        category_ids=reading.category_ids or category_ids(names),
        framing=framing.on_canvas(hints.size) if hints.size else framing,
        top_k=reading.top_k,
        suppression=reading.suppression,
        training_size=reading.training_size,
        source_sha256=sha256_of(path),
    )


def _unknown(weights: Weights) -> DeployError:
    kind = next((kind for part, kind in _OTHER_DETECTORS.items() if any(part in key for key in weights)), None)
    parts = listing(list(dict.fromkeys(".".join(key.split(".")[:2]) for key in weights))[::-1])
    return DeployError(
        f"by its weights ({parts}) it is {kind or 'no detector that ct-deploy knows'}. "
        "docs/checkpoints.md lists what is read, and how to export a CenterNet module of your own."
    )


def _renormalise(network: Network, hints: Hints) -> None:
    normalisation = network.normalisation
    if hints.mean is not None or hints.std is not None:
        if hints.mean is None or hints.std is None:
            raise DeployError("--mean and --std go together. Give both.")
        normalisation = Normalisation.as_typed(hints.mean, hints.std, normalisation.rgb)
    network.set_normalisation(normalisation if hints.rgb is None else replace(normalisation, rgb=hints.rgb))


def _recorded_names(reading: Reading, reporter: Reporter) -> tuple[str, ...]:
    names, classes = reading.class_names, reading.network.head.classes
    if isinstance(names, str):  # `classes=('person')` lacks its comma, and is common
        names = (names,)
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        fault = "no class names"
    elif len(names) != classes:  # as when a config changes the class count and keeps COCO's names
        fault = f"{len(names)} class names for {classes} classes"
    elif len(set(names)) < len(names):
        fault = "one name for several classes"
    else:
        return tuple(names)
    reporter.note(f"It records {fault}, so they are class_0, class_1 and so on. Name them with --classes FILE.")
    return numbered_names(classes)
