"""Random square crops of images, at a random scale, flip and colour."""

import cv2
import numpy as np
from numpy.typing import NDArray

from ct_deploy.runtime.framing import Framing, Pixels, size_of
from ct_deploy.training.examples import Objects

SCALES = (0.6, 1.6)  # of the scale at which the image will be tested
_MOST_STRETCH = 1.15
_LEAST_VISIBLE = 0.3
_GREY = np.array([0.114, 0.587, 0.299])


def augment(
    image: Pixels,
    objects: Objects,
    framing: Framing,
    side: int,
    random: np.random.Generator,
    scales: tuple[float, float] = SCALES,
) -> tuple[Pixels, Objects]:
    size = np.array(size_of(image))
    tested = np.array(framing.place(size_of(image)).scaled) / size
    scale = tested * np.exp(random.uniform(*np.log(scales))) * _MOST_STRETCH ** (random.uniform(-0.5, 0.5, 2))
    shift = (side - size * scale) * random.uniform(-0.1, 1.1, 2).clip(0, 1)  # so that edges are seen often enough
    if random.random() < 0.5:
        scale[0], shift[0] = -scale[0], side - shift[0]
    # OpenCV maps the middles of pixels, and boxes are measured from their corners.
    matrix = np.column_stack([np.diag(scale), shift + scale / 2 - 0.5])
    colours = _colour_change(random)
    # The padding comes last, to keep its colour as it does at test time.
    crop = cv2.transform(cv2.warpAffine(image, matrix, (side, side), borderMode=cv2.BORDER_REPLICATE), colours)
    (left, top), (right, bottom) = np.sort([shift, shift + size * scale], axis=0).round().clip(0, side).astype(int)
    crop[:top] = crop[bottom:] = crop[:, :left] = crop[:, right:] = framing.pad_colour
    return np.asarray(crop), _moved(objects, scale, shift, side)


def _moved(objects: Objects, scale: NDArray[np.float64], shift: NDArray[np.float64], side: int) -> Objects:
    whole = np.sort(objects.boxes.reshape(-1, 2, 2) * scale + shift, axis=1)
    cut = whole.clip(0, side)
    whole_area, cut_area = ((corners[:, 1] - corners[:, 0]).prod(axis=1) for corners in (whole, cut))
    # What fills much of the crop is an object, however much of it lies outside.
    slivers = cut_area < _LEAST_VISIBLE * np.minimum(whole_area, side * side)
    return Objects(cut.reshape(-1, 4).astype(np.float32), objects.labels, objects.ignored | slivers)[cut_area > 0]


def _colour_change(random: np.random.Generator) -> NDArray[np.float64]:
    """Saturation, white balance, contrast and brightness as one affine map (3, 4) of BGR."""
    saturation, contrast = random.uniform(0.6, 1.4), random.uniform(0.7, 1.3)
    mixing = saturation * np.eye(3) + (1 - saturation) * _GREY
    gains = contrast * random.uniform(0.92, 1.08, (3, 1))
    return np.column_stack([gains * mixing, np.full(3, 128 * (1 - contrast) + random.uniform(-30, 30))])
