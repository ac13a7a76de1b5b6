"""Boxes drawn on their image."""

import colorsys
import os
from collections.abc import Sequence
from pathlib import Path

import cv2

from ct_deploy.runtime.detections import Detections
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.files import staged
from ct_deploy.runtime.framing import Pixels
from ct_deploy.runtime.sources import Picture

_FONT = cv2.FONT_HERSHEY_SIMPLEX


def draw(image: Pixels, found: Detections) -> Pixels:
    """A copy of the BGR image with a labelled box for each detection."""
    picture = image.copy()
    thickness = max(1, round(max(image.shape[:2]) / 500))
    scale = 0.4 * max(1, max(image.shape[:2]) / 640)
    for record in reversed(found.to_records()):  # the best is drawn last, on top
        x1, y1, x2, y2 = (round(edge) for edge in record["box"])
        colour = _colour(record["label"])
        text = f"{record['name']} {record['score']:.2f}"
        (width, height), descent = cv2.getTextSize(text, _FONT, scale, 1)
        top = max(0, y1 - height - descent)
        cv2.rectangle(picture, (x1, y1), (x2, y2), colour, thickness)
        cv2.rectangle(picture, (x1, top), (x1 + width, top + height + descent), colour, cv2.FILLED)
        cv2.putText(picture, text, (x1, top + height), _FONT, scale, (0, 0, 0), 1, cv2.LINE_AA)
    return picture


class Album:
    """A folder of drawn pictures, laid out as their sources are."""

    def __init__(self, folder: Path, sources: Sequence[Path]) -> None:
        self._folder = folder
        places = [source.absolute().parent.resolve() for source in sources]
        self._root = Path(os.path.commonpath(places))
        if any(folder.resolve() in (place, *place.parents) for place in set(places)):
            raise DeployError(
                f"{folder} holds some of the sources, so drawings would mix with them. Choose another folder."
            )

    def add(self, picture: Picture, pixels: Pixels, ending: str) -> None:
        """`ending`, such as "boxes.jpg", also keeps the file from replacing an original of the same name."""
        path = self._folder / picture.path.absolute().parent.resolve().relative_to(self._root) / picture.path.name
        path = (
            path.with_name(f"{path.name}.{ending}") if picture.frame is None else path / f"{picture.frame:06}.{ending}"
        )
        with staged(path) as draft:
            draft.write_bytes(cv2.imencode(path.suffix, pixels)[1].tobytes())


def _colour(label: int) -> tuple[float, ...]:
    # Steps of the golden ratio keep neighbouring labels far apart in hue.
    return tuple(255 * part for part in colorsys.hsv_to_rgb((0.33 + label * 0.618) % 1, 0.65, 1))
