"""Every form in which a picture is handed to us, turned into one: uint8 BGR (H, W, 3), upright."""

import os
import sys
from typing import TYPE_CHECKING, TypeAlias, Union

import numpy as np

from ct_deploy.runtime.cuda.frames import CudaArray, gpu_frame, is_on_gpu
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.files import StrPath, opened
from ct_deploy.runtime.framing import Pixels, Size
from ct_deploy.runtime.pixels import from_array

if TYPE_CHECKING:
    import PIL.Image

ImageInput: TypeAlias = Union[Pixels, StrPath, bytes, bytearray, memoryview, "PIL.Image.Image", CudaArray]

MAX_FILE_MEGABYTES = 2000


def load_image(image: ImageInput) -> Pixels:
    """The result may be the caller's own array, so never write to it."""
    if isinstance(image, np.ndarray):
        return from_array(image)
    if is_on_gpu(image):
        return gpu_frame(image).download()
    from ct_deploy.runtime import decoding  # a service that hands us arrays never waits for Pillow

    if isinstance(image, str | os.PathLike):
        with opened(image, "image", MAX_FILE_MEGABYTES) as file:
            return decoding.decode(file.read(), str(image))
    if isinstance(image, bytes | bytearray | memoryview):
        return decoding.decode(bytes(image), "The data")
    if isinstance(image, sys.modules["PIL.Image"].Image):
        return decoding.from_pil(image, "The PIL image")
    raise DeployError(
        f"A {type(image).__name__} is not an image. Give a path, encoded bytes, a PIL image or a uint8 BGR array."
    )


def image_size(path: StrPath) -> Size:
    """Upright, from the file's header alone."""
    from ct_deploy.runtime import decoding

    with opened(path, "image", MAX_FILE_MEGABYTES) as file:
        return decoding.declared_size(file, str(path))
