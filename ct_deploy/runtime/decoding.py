"""Image files as uint8 BGR (H, W, 3), upright.

OpenCV is not used: its codecs write to standard error, even for ordinary files such as a PNG with a colour profile.
"""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import cv2
import numpy as np
import simplejpeg
from PIL import Image, UnidentifiedImageError

from ct_deploy.runtime.errors import DeployError, first_line
from ct_deploy.runtime.framing import Pixels, Size
from ct_deploy.runtime.pixels import check_size, from_array, too_large

# Not all that Pillow knows: for some, it would start another program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "JPEG2000", "AVIF")
_ORIENTATION = 0x0112
# From 5 on, the picture is transposed first. These are OpenCV's codes for the flip that follows.
_FLIPS = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}
_TRANSPOSED = (5, 6, 7, 8)


def decode(data: bytes, name: str) -> Pixels:
    with _explained(name), _header(io.BytesIO(data), name) as image:
        if image.format in ("JPEG", "MPO") and image.mode != "CMYK":
            # Pillow's pixels, without its two copies. It refuses every flaw, and Pillow knows which are harmless.
            with suppress(ValueError):
                return _upright(simplejpeg.decode_jpeg(data, "BGR"), image)
        return from_pil(image, name)


def declared_size(file: BinaryIO, name: str) -> Size:
    """Upright, from the header alone."""
    with _explained(name), _header(file, name) as image:
        # A TIFF's size is upright already.
        turned = _orientation(image) in _TRANSPOSED and image.format != "TIFF"
        return (image.height, image.width) if turned else image.size


def from_pil(image: Image.Image, name: str) -> Pixels:
    check_size(image.width, image.height, name)
    with _explained(name):
        image.load()
        if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):  # convert would clip at 255
            return _upright(from_array((np.asarray(image) >> 8).astype(np.uint8)), image)
        if image.mode in ("F", "I"):
            raise DeployError(f"{name} has 32-bit pixels, which have no fixed range. Scale it to 8 bits first.")
        # A palette with transparency warns when it goes straight to RGB.
        colour = image if image.mode in ("RGB", "RGBA") else image.convert("RGBA" if image.mode == "P" else "RGB")
        return _upright(np.asarray(cv2.cvtColor(np.asarray(colour), cv2.COLOR_RGB2BGR)), image)


def _header(file: BinaryIO, name: str) -> Image.Image:
    image = Image.open(file, formats=_FORMATS)
    check_size(image.width, image.height, name)
    return image


def _orientation(image: Image.Image) -> Any:
    with suppress(SyntaxError, ValueError, struct.error):  # viewers show a picture whose EXIF is malformed
        return Image.Image.getexif(image).get(_ORIENTATION)  # a PNG's own method would decode all of it
    return None


def _upright(pixels: Pixels, image: Image.Image) -> Pixels:
    orientation = _orientation(image)
    if orientation in _TRANSPOSED:
        pixels = np.asarray(cv2.transpose(pixels))
    return np.asarray(cv2.flip(pixels, _FLIPS[orientation], pixels)) if orientation in _FLIPS else pixels


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except (DeployError, MemoryError):
        raise
    except UnidentifiedImageError as error:
        raise DeployError(f"{name} is not an image that can be read. Use JPEG, PNG, WebP, BMP or TIFF.") from error
    except Image.DecompressionBombError as error:
        raise too_large(name) from error
    except Exception as error:  # each format's reader fails in its own way
        raise DeployError(f"{name} is damaged, cut short or closed ({first_line(error)}). Copy it again.") from error
