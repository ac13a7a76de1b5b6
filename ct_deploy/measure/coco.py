"""COCO annotation files, and AP against them."""

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any, TypeAlias, TypeVar

import msgspec

from ct_deploy.runtime.detections import Detections
from ct_deploy.runtime.errors import DeployError, first_line, listing
from ct_deploy.runtime.files import read_text
from ct_deploy.runtime.images import image_size
from ct_deploy.runtime.reporter import Reporter

MAX_MEGABYTES = 2000

ImageId: TypeAlias = int | str
T = TypeVar("T")


class _Image(msgspec.Struct):
    id: ImageId
    file_name: str
    width: float | None = None
    height: float | None = None


class _Category(msgspec.Struct):
    id: int
    name: str


class _Label(msgspec.Struct):
    image_id: ImageId
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: bool | float | None = False


@dataclass(frozen=True)
class Accuracy:
    """In points, from 0 to 100."""

    ap: float
    ap50: float
    ap75: float


class Annotations(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Label]

    def image_ids(self, folder: Path) -> dict[Path, ImageId]:
        """Every image's file in `folder`, which may also hold them without the folders in their names."""
        if not folder.is_dir():
            raise DeployError(f"{folder} is not a folder. Give the folder of the images that the annotations name.")
        found, missing = {}, []
        for image in self.images:
            name = PureWindowsPath(image.file_name)  # takes both kinds of slash
            path = next((path for path in (folder / name.as_posix(), folder / name.name) if path.is_file()), None)
            if path is None:
                missing.append(image.file_name)
            elif path in found:
                raise DeployError(f"The annotations list {path} twice. Give each image one entry.")
            else:
                _check_size(path, image)
                found[path] = image.id
        if missing:
            raise DeployError(
                f"The annotations name images that are not in {folder}: {listing(missing)}. Check both paths."
            )
        return found

    def category_ids(self, class_names: Sequence[str]) -> list[int | None]:
        """Each class's category, by name. None for a class that the annotations lack."""
        exact = {category.name: category.id for category in self.categories}
        loose = {_plain(category.name): category.id for category in self.categories}
        ids = [exact.get(name, loose.get(_plain(name))) for name in class_names]
        if all(category is None for category in ids):
            raise DeployError(
                f"None of the model's classes ({listing(class_names)}) is among the annotations' "
                f"({listing(list(exact))}). Export it with --classes FILE to give it their names."
            )
        return ids

    def check_classes(self, class_names: Sequence[str], reporter: Reporter) -> None:
        ids = self.category_ids(class_names)
        used = {label.category_id for label in self.annotations}
        if unknown := [category.name for category in self.categories if category.id in used - set(ids)]:
            reporter.note(f"AP leaves out categories that the model has no class for: {listing(unknown)}")

    def check_boxes(self, images: Container[ImageId], class_names: Sequence[str]) -> None:
        ids = set(self.category_ids(class_names))
        if not any(one.image_id in images and one.category_id in ids and not one.iscrowd for one in self.annotations):
            raise DeployError("The annotations have no box of the model's classes on these images. Check the file.")

    def score(self, found: Mapping[ImageId, Detections]) -> Accuracy:
        """COCO's box AP over these images and the model's classes."""
        from faster_coco_eval import COCO, COCOeval_faster

        class_names = next(iter(found.values())).class_names
        self.check_boxes(found, class_names)
        categories = self.category_ids(class_names)
        numbers = {image: number for number, image in enumerate(found, 1)}
        labels = [
            _entry(numbers[label.image_id], label.category_id, label.bbox, iscrowd=int(bool(label.iscrowd)))
            for label in self.annotations
            if label.image_id in numbers and label.category_id in categories
        ]
        results = [
            _entry(numbers[image], category, (x1, y1, x2 - x1, y2 - y1), score=score, iscrowd=0)
            for image, one in found.items()
            for (x1, y1, x2, y2), score, label in zip(one.boxes.tolist(), one.scores.tolist(), one.labels, strict=True)
            if (category := categories[label]) is not None
        ]
        common = {
            "images": [{"id": number} for number in numbers.values()],
            "categories": [{"id": category} for category in set(categories) if category is not None],
        }
        truth, guesses = (
            COCO({**common, "annotations": [{**entry, "id": index} for index, entry in enumerate(entries, 1)]})
            for entries in (labels, results)
        )
        evaluation = COCOeval_faster(truth, guesses, "bbox", print_function=lambda *_: None)
        evaluation.run()
        return Accuracy(*(100 * float(value) for value in evaluation.stats[:3]))


def read_json(path: Path, what: str, kind: type[T], cure: str) -> T:
    try:
        # Not strict, since tools write ids as "7" or 7.0, and iscrowd as 0 or false.
        return msgspec.json.decode(read_text(path, what, MAX_MEGABYTES), type=kind, strict=False)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise DeployError(f"{path} is not a COCO {what} ({first_line(error)}). {cure}") from error


def read_annotations(path: Path) -> Annotations:
    found = read_json(path, "annotation file", Annotations, "Give JSON with images, categories and annotations.")
    for image in found.images:
        image.id = plain_id(image.id)
    for label in found.annotations:
        label.image_id = plain_id(label.image_id)
    ids = Counter(image.id for image in found.images)
    if not ids:
        raise DeployError(f"{path} lists no images. Export the data set again.")
    if repeated := [str(image) for image, times in ids.items() if times > 1]:
        raise DeployError(f"{path} gives the ids {listing(repeated)} to several images. Give each its own.")
    used = {label.category_id for label in found.annotations}
    if unknown := used - {category.id for category in found.categories}:
        raise DeployError(
            f"{path} has boxes with the category ids {listing(sorted(map(str, unknown)))}, which it does not list. "
            "Check whether they count from 0 or from 1."
        )
    # Where two categories have one name, as with the empty parent that some tools add, the one with boxes wins.
    found.categories.sort(key=lambda category: category.id in used)
    names = Counter(category.name for category in found.categories if category.id in used)
    if repeated := [name for name, times in names.items() if times > 1]:
        raise DeployError(f"{path} has several categories named {listing(repeated)}. Merge or rename them.")
    return found


def plain_id(image: ImageId) -> ImageId:
    """7 for "7" and "0007", which tools mix."""
    return int(image) if isinstance(image, str) and image.isdecimal() and len(image) < 100 else image


def _check_size(path: Path, image: _Image) -> None:
    size = image_size(path)
    if image.width and image.height and size != (image.width, image.height):
        raise DeployError(
            f"{path} is {size[0]}x{size[1]} when upright, but was labelled at {image.width:g}x{image.height:g}. "
            "Give the images as they were labelled, neither resized nor turned by EXIF."
        )


def _plain(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").split())


def _entry(image: int, category: int, box: Sequence[float], **more: float) -> dict[str, Any]:
    return {"image_id": image, "category_id": category, "bbox": list(box), "area": box[2] * box[3], **more}
