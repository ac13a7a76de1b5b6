"""Arrays as uint8 BGR (H, W, 3), and the limit on any picture's size."""

import cv2
import numpy as np

from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.framing import Pixels

MAX_MEGAPIXELS = 175  # just below where Pillow refuses


def from_array(array: Pixels) -> Pixels:
    if array.dtype != np.uint8:
        raise DeployError(
            f"The image is {array.dtype}, not uint8. Give pixels from 0 to 255; the model normalises them itself."
        )
    channels = array.shape[2] if array.ndim == 3 else 1
    if array.ndim not in (2, 3) or channels not in (1, 3, 4):
        if array.ndim == 3 and array.shape[0] in (1, 3, 4):
            cure = "Its channels come first: give image.transpose(1, 2, 0), in BGR order."
        else:
            cure = "For a batch, give list(images)." if array.ndim == 4 else "Give encoded data as bytes."
        raise DeployError(f"An image has the shape (height, width, 3), not {array.shape}. {cure}")
    check_size(array.shape[1], array.shape[0], "The array")
    if channels == 3:
        return np.asarray(array)
    return np.asarray(cv2.cvtColor(array, cv2.COLOR_GRAY2BGR if channels == 1 else cv2.COLOR_BGRA2BGR))


def check_size(width: int, height: int, name: str) -> None:
    if width < 1 or height < 1:
        raise DeployError(f"{name} has no pixels ({width}x{height}). Check the crop or the capture that made it.")
    if width * height > MAX_MEGAPIXELS * 1e6:
        raise too_large(name)


def too_large(name: str) -> DeployError:
    return DeployError(f"{name} is over the limit of {MAX_MEGAPIXELS} megapixels. Shrink it or cut it up.")
