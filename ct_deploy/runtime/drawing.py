"""Boxes drawn on their image."""

import colorsys

import cv2

from ct_deploy.runtime.detections import Detections
from ct_deploy.runtime.framing import Pixels
from ct_deploy.runtime.images import ImageInput, load_image

_FONT = cv2.FONT_HERSHEY_SIMPLEX


def draw(image: ImageInput, found: Detections) -> Pixels:
    """The image, in any form that `detect` takes, as a new BGR array with a labelled box for each detection."""
    picture = load_image(image).copy()
    thickness = max(1, round(max(picture.shape[:2]) / 320))
    scale = 0.4 * max(1, max(picture.shape[:2]) / 640)
    for record in reversed(found.to_records()):  # the best is drawn last, on top
        x1, y1, x2, y2 = (round(edge) for edge in record["box"])
        colour = _colour(record["label"])
        text = f"{record['name']} {record['score']:.2f}".encode(errors="replace").decode()  # OpenCV needs UTF-8
        (width, height), descent = cv2.getTextSize(text, _FONT, scale, 1)
        top = max(0, y1 - height - descent)
        cv2.rectangle(picture, (x1, y1), (x2, y2), colour, thickness)
        cv2.rectangle(picture, (x1, top), (x1 + width, top + height + descent), colour, cv2.FILLED)
        cv2.putText(picture, text, (x1, top + height), _FONT, scale, (0, 0, 0), 1, cv2.LINE_AA)
    return picture


def _colour(label: int) -> tuple[float, ...]:
    # Steps of the golden ratio keep neighbouring labels far apart in hue.
    return tuple(255 * part for part in colorsys.hsv_to_rgb((0.33 + label * 0.618) % 1, 0.65, 1))
