"""Labelled images, from COCO annotations as tools write them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ct_deploy.measure.coco import Annotations, ImageId, read_annotations
from ct_deploy.runtime.errors import DeployError, listing
from ct_deploy.runtime.framing import Size
from ct_deploy.runtime.images import image_size
from ct_deploy.runtime.reporter import Reporter
from ct_deploy.training.options import TrainOptions

_HELD_BACK_SHARE = 0.1
_MOST_HELD_BACK = 1000


@dataclass(frozen=True)
class Objects:
    boxes: NDArray[np.float32]
    """(n, 4): x1, y1, x2, y2."""
    labels: NDArray[np.int64]
    ignored: NDArray[np.bool_]
    """Crowds, and objects that a crop has mostly cut off. They count neither as objects nor as background."""

    @staticmethod
    def none() -> "Objects":
        return Objects(np.zeros((0, 4), np.float32), np.zeros(0, np.int64), np.zeros(0, bool))

    def __getitem__(self, which: Any) -> "Objects":
        return Objects(self.boxes[which], self.labels[which], self.ignored[which])


@dataclass(frozen=True)
class Example:
    path: Path
    size: Size
    objects: Objects


@dataclass(frozen=True)
class DataSet:
    class_names: tuple[str, ...]
    category_ids: tuple[int, ...]
    training: list[Example]
    validation: dict[Path, ImageId]
    validation_labels: Annotations


def read_data_set(options: TrainOptions, reporter: Reporter) -> DataSet:
    """Every image's header is read here, so that a missing or foreign file is named before training starts."""
    labels = read_annotations(options.annotations)
    files = labels.image_ids(options.images)
    used = {label.category_id for label in labels.annotations if not label.iscrowd}
    categories = sorted({one.id: one.name for one in labels.categories if one.id in used}.items())
    if not categories:
        raise DeployError(f"{options.annotations} has no boxes to learn from. Export the data set with its boxes.")
    if empty := [one.name for one in labels.categories if one.id not in used]:
        reporter.note(f"Categories without a box get no class: {listing(empty)}")
    ids, names = zip(*categories, strict=True)

    if options.val_annotations:
        validation_labels = read_annotations(options.val_annotations)
        validation = validation_labels.image_ids(options.val_images or options.images)
        if shared := {path.resolve() for path in validation} & {path.resolve() for path in files}:
            reporter.note(f"{len(shared)} validation images are trained on too, so the AP will be too high.")
    else:
        validation_labels, validation = labels, _held_back(files, labels)
        files = {path: image for path, image in files.items() if path not in validation}
        reporter.note(f"Holding back {len(validation)} images to validate on. --val-annotations names others.")
    validation_labels.check_classes(names, reporter)
    validation_labels.check_boxes(set(validation.values()), names)
    return DataSet(names, ids, _examples(files, labels, ids, reporter), validation, validation_labels)


def _held_back(files: dict[Path, ImageId], labels: Annotations) -> dict[Path, ImageId]:
    """The same for every seed, so that runs can be compared. At least one of them has an object."""
    labelled = {label.image_id for label in labels.annotations if not label.iscrowd}
    paths = sorted(files)
    paths = [paths[index] for index in np.random.RandomState(0).permutation(len(paths))]
    with_objects = [path for path in paths if files[path] in labelled]
    if len(with_objects) < 2:
        raise DeployError("Training needs two images with boxes, to learn from one and validate on one. Label more.")
    blank = [path for path in paths if files[path] not in labelled]
    share = min(_HELD_BACK_SHARE, _MOST_HELD_BACK / len(paths))
    chosen = with_objects[: max(1, round(share * len(with_objects)))] + blank[: round(share * len(blank))]
    return {path: files[path] for path in sorted(chosen)}


def _examples(files: dict[Path, ImageId], labels: Annotations, ids: Sequence[int], reporter: Reporter) -> list[Example]:
    classes = {category: index for index, category in enumerate(ids)}
    rows: dict[ImageId, list[tuple[float, ...]]] = defaultdict(list)
    for label in labels.annotations:
        if label.category_id in classes:
            rows[label.image_id].append((*label.bbox, classes[label.category_id], bool(label.iscrowd)))
    if strays := set(rows) - {image.id for image in labels.images}:
        reporter.note(f"Left out the boxes of image ids that are not listed: {listing(sorted(map(str, strays)))}")
    examples, dropped = [], 0
    for path, image in files.items():
        size, table = image_size(path), np.array(rows[image], np.float32).reshape(-1, 6)
        boxes = np.hstack([table[:, :2], table[:, :2] + table[:, 2:4]]).clip(0, size * 2).astype(np.float32)
        solid = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
        dropped += int((~solid).sum())
        examples.append(Example(path, size, Objects(boxes, table[:, 4].astype(np.int64), table[:, 5] > 0)[solid]))
    if dropped:
        reporter.note(f"Left out {dropped} box{'es' * (dropped > 1)} with no area inside the image.")
    if not any((one.objects.boxes[~one.objects.ignored, 2:] > 1.5).any() for one in examples):
        raise DeployError(
            "No box reaches beyond its image's first pixel. COCO's bbox is x, y, width, height in pixels."
        )
    return examples
