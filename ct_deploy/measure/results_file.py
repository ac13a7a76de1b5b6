"""COCO results files: another framework's detections, and the ids for ours."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

import msgspec
import numpy as np

from ct_deploy.measure.coco import Annotations, ImageId, plain_id, read_annotations, read_json
from ct_deploy.runtime.detections import Detections
from ct_deploy.runtime.errors import DeployError, listing
from ct_deploy.runtime.images import image_size
from ct_deploy.runtime.sources import Picture
from ct_deploy.runtime.spec import Spec


class _Result(msgspec.Struct):
    image_id: ImageId
    category_id: int
    bbox: tuple[float, float, float, float]
    score: float


class ResultIds:
    """The ids that our results get: those of `annotations`, by file and class name, or else the files' stems."""

    def __init__(self, paths: Sequence[Path], class_names: Sequence[str], annotations: Path | None) -> None:
        labels = read_annotations(annotations) if annotations else None
        self.categories = labels.category_ids(class_names) if labels else None
        self._ids = _listed_ids(paths, labels) if labels else {path: plain_id(path.stem) for path in paths}
        if repeated := [str(image) for image, times in Counter(self._ids[path] for path in paths).items() if times > 1]:
            raise DeployError(
                f"Several files would get the image id {listing(repeated)}. Rename them, or list them in --annotations."
            )

    def of(self, picture: Picture) -> ImageId:
        return self._ids[picture.path] if picture.frame is None else f"{picture.path.stem}_{picture.frame:06}"


def _listed_ids(paths: Sequence[Path], labels: Annotations) -> dict[Path, ImageId]:
    """By the longest listed name that a path ends with. A file name that is listed once needs no folders."""
    named = {PureWindowsPath(image.file_name).parts: image.id for image in labels.images}
    times = Counter(parts[-1:] for parts in named)
    named |= {parts[-1:]: image for parts, image in named.items() if times[parts[-1:]] == 1}
    ids = {}
    for path in paths:
        parts = path.absolute().parts
        ending = next((parts[start:] for start in range(len(parts)) if parts[start:] in named), None)
        if ending is None:
            raise DeployError(f"The annotations do not list {path}. Give only the images that they list.")
        ids[path] = named[ending]
    return ids


def read_results(
    path: Path, images: dict[Path, ImageId], spec: Spec, annotations: Annotations | None
) -> list[Detections]:
    """The file's detections for each image, clipped as ours are."""
    results = read_json(path, "results file", list[_Result], "Give an array of image_id, category_id, bbox and score.")
    known = set(images.values())
    by_name: dict[ImageId, ImageId] = {image.name: image_id for image, image_id in images.items()}
    by_image: dict[ImageId, list[_Result]] = defaultdict(list)
    for result in results:
        by_image[by_name.get(result.image_id, plain_id(result.image_id))].append(result)
    if len(known) < len(images) or not known & set(by_image):
        raise DeployError(
            f"The image ids in {path} ({listing(list(map(str, by_image)))}) do not pick out the images by name. "
            "Add --annotations with the COCO file that gives the ids."
        )
    if annotations:
        strays = {result.category_id for result in results} - {category.id for category in annotations.categories}
        if strays:
            raise DeployError(
                f"{path} has the category ids {listing(sorted(map(str, strays)))}, which the annotations lack. "
                "Write it with their ids, not with class indices."
            )
    ids = annotations.category_ids(spec.class_names) if annotations else _category_ids(path, results, spec)
    labels = {category: label for label, category in enumerate(ids)}
    found = []
    for image, image_id in images.items():
        rows = sorted((row for row in by_image[image_id] if row.category_id in labels), key=lambda row: -row.score)
        boxes = np.array([row.bbox for row in rows], np.float32).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        scores = np.array([row.score for row in rows], np.float32)
        classes = np.array([labels[row.category_id] for row in rows], np.int32)
        found.append(Detections(boxes, scores, classes, spec.class_names).clipped(image_size(image)))
    return found


def _category_ids(path: Path, results: list[_Result], spec: Spec) -> Sequence[int | None]:
    """The one usual numbering that fits the file: COCO's own ids, or counting from 0 or from 1."""
    used, count = {result.category_id for result in results}, len(spec.class_names)
    numberings = [spec.category_ids] if spec.category_ids else [range(count), range(1, count + 1)]
    fitting = [numbering for numbering in numberings if used <= set(numbering)]
    if len(fitting) != 1:
        raise DeployError(
            f"The category ids in {path} ({listing(list(map(str, sorted(used))))}) do not say which classes they are. "
            "Add --annotations with the COCO file that names them."
        )
    return fitting[0]
