"""Every form in which a picture is handed to us, turned into one: uint8 BGR (H, W, 3), upright."""

import io
import os
import sys
from typing import TYPE_CHECKING, TypeAlias, Union

import cv2
import numpy as np

from ct_deploy.runtime.cuda.frames import CudaArray
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.files import StrPath, opened
from ct_deploy.runtime.framing import Pixels

if TYPE_CHECKING:
    import PIL.Image

ImageInput: TypeAlias = Union[Pixels, StrPath, bytes, bytearray, memoryview, "PIL.Image.Image", CudaArray]

MAX_MEGAPIXELS = 250
MAX_FILE_MEGABYTES = 2000


def load_image(image: ImageInput) -> Pixels:
    """The result may be the caller's own array, so never write to it."""
    if isinstance(image, np.ndarray):
        return _from_array(image)
    if isinstance(image, str | os.PathLike):
        with opened(image, "image", MAX_FILE_MEGABYTES) as file:
            return _decode(file.read(), str(image))
    if isinstance(image, bytes | bytearray | memoryview):
        return _decode(bytes(image), "The data")
    # Whoever holds a PIL image has imported PIL, so others need not wait for that.
    if "PIL.Image" in sys.modules and isinstance(image, sys.modules["PIL.Image"].Image):
        return _from_pil(image)
    raise DeployError(
        f"A {type(image).__name__} is not an image. Give a path, encoded bytes, a PIL image or a uint8 BGR array."
    )


def _from_array(array: Pixels) -> Pixels:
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
    _check_size(array.shape[1], array.shape[0], "The array")
    if channels == 3:
        return array
    return np.asarray(cv2.cvtColor(array, cv2.COLOR_GRAY2BGR if channels == 1 else cv2.COLOR_BGRA2BGR))


def _decode(data: bytes, name: str) -> Pixels:
    import imagesize  # slow to import, and services that hand us arrays never need it

    width, height = imagesize.get(io.BytesIO(data), exif_rotation=False)
    if width < 0:
        raise DeployError(f"{name} is not an image that can be read. Use JPEG, PNG, WebP, BMP or TIFF.")
    _check_size(width, height, name)
    try:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)
    except cv2.error:
        pixels = None
    if pixels is None:
        raise DeployError(f"{name} is damaged, or a kind of image that OpenCV cannot decode. Save it as JPEG or PNG.")
    return np.asarray(pixels)


def _from_pil(image: "PIL.Image.Image") -> Pixels:
    from PIL import ImageOps

    _check_size(image.width, image.height, "The PIL image")
    if image.mode in ("F", "I"):
        raise DeployError(f"A PIL image of mode {image.mode} has no fixed range. Scale it to 8 bits first.")
    try:
        upright = ImageOps.exif_transpose(image)
    except (OSError, ValueError) as error:
        raise DeployError(f"The PIL image cannot be loaded ({error}). Its file is damaged or closed.") from error
    if upright.mode.startswith("I;16"):  # Pillow would clip at 255, where a file by path keeps the high byte
        return _from_array((np.asarray(upright) >> 8).astype(np.uint8))
    with_alpha = upright.mode == "P"  # a palette with transparency warns when it goes straight to RGB
    pixels = np.asarray(upright.convert("RGBA" if with_alpha else "RGB"))
    return np.asarray(cv2.cvtColor(pixels, cv2.COLOR_RGBA2BGR if with_alpha else cv2.COLOR_RGB2BGR))


def _check_size(width: int, height: int, name: str) -> None:
    if width < 1 or height < 1:
        raise DeployError(f"{name} has no pixels ({width}x{height}). Check the crop or the capture that made it.")
    if width * height > MAX_MEGAPIXELS * 1e6:
        raise DeployError(
            f"{name} is {width}x{height}, over the limit of {MAX_MEGAPIXELS} megapixels. Shrink it or cut it up."
        )
