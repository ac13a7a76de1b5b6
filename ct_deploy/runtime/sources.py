"""A SOURCE, as the command line calls it: an image, a folder of images, or a video."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import cv2
import numpy as np

from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.files import opened
from ct_deploy.runtime.framing import Pixels
from ct_deploy.runtime.images import load_image

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
VIDEO_SUFFIXES = frozenset({".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ts", ".webm", ".wmv"})

T = TypeVar("T")


@dataclass(frozen=True)
class Picture:
    path: Path
    frame: int | None
    """Its place in a video, from 0."""
    pixels: Pixels

    def __str__(self) -> str:
        return str(self.path) if self.frame is None else f"{self.path}, frame {self.frame}"

    def to_record(self) -> dict[str, object]:
        height, width = self.pixels.shape[:2]
        frame = {} if self.frame is None else {"frame": self.frame}
        return {"source": str(self.path), **frame, "width": width, "height": height}


def is_video(source: Path) -> bool:
    return source.suffix.lower() in VIDEO_SUFFIXES and not source.is_dir()


def image_paths(source: Path, suffixes: Collection[str] = IMAGE_SUFFIXES) -> list[Path]:
    """The file itself, or every image in and below a folder, by name. Hidden files and folders are passed over."""
    if not source.exists():
        raise DeployError(f"{source} does not exist. Give an image, a folder of images or a video.")
    if not source.is_dir():
        return [source]
    paths, seen = list[Path](), set[str]()
    for folder, folders, files in os.walk(source, followlinks=True):
        if os.path.realpath(folder) in seen:  # a link back to where we have been
            folders.clear()
            continue
        seen.add(os.path.realpath(folder))
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths += [Path(folder, name) for name in files if name[0] != "." and Path(name).suffix.lower() in suffixes]
    if not paths:
        raise DeployError(f"The folder {source} holds no images. Give one with JPEG, PNG, WebP, BMP or TIFF files.")
    return sorted(paths)


def media_paths(source: Path) -> list[Path]:
    """The same, with videos."""
    return image_paths(source, IMAGE_SUFFIXES | VIDEO_SUFFIXES)


def pictures(path: Path) -> Iterator[Picture]:
    """The one picture of an image file, or a video's frames one at a time."""
    if not is_video(path):
        yield Picture(path, None, load_image(path))
        return
    with _capture(path) as capture:
        count = 0
        while (frame := capture.read())[0]:
            yield Picture(path, count, np.asarray(frame[1]))
            count += 1
        recorded = int(capture.get(cv2.CAP_PROP_FRAME_COUNT))
    if not count:
        raise _undecodable(path)
    # Other containers only estimate their length, from a frame rate that may vary.
    if path.suffix.lower() in (".avi", ".mp4", ".mov", ".m4v") and count < 0.9 * recorded - 2:
        raise DeployError(f"{path} ends after {count} of its {recorded} frames, so it is cut short. Copy it again.")


def sample_images(source: Path, count: int, scratch: Path) -> list[Path]:
    """At most `count` image files, spread evenly over the source. A video's frames are saved in `scratch`."""
    if not is_video(source):
        return spread(image_paths(source), count)
    paths = []
    with _capture(source) as capture:
        length = int(capture.get(cv2.CAP_PROP_FRAME_COUNT))
        # A stream that does not record its length gives its first frames.
        for index in spread(list(range(length if 0 < length < 1e8 else count)), count):
            gap = index - int(capture.get(cv2.CAP_PROP_POS_FRAMES))
            if gap > 100:  # a seek decodes from the last key frame, so it pays only over a long way
                capture.set(cv2.CAP_PROP_POS_FRAMES, index)
            else:
                for _ in range(gap):
                    capture.grab()
            found, frame = capture.read()
            if found:
                paths.append(scratch / f"{source.stem[:100]}-{index:07}.bmp")
                paths[-1].write_bytes(cv2.imencode(".bmp", frame)[1].tobytes())
    if not paths:
        raise _undecodable(source)
    return paths


def spread(items: list[T], count: int) -> list[T]:
    """At most `count` of the items, evenly spaced."""
    return items if len(items) <= count else [items[index * len(items) // count] for index in range(count)]


@contextmanager
def _capture(video: Path) -> Iterator[cv2.VideoCapture]:
    with opened(video, "video"):
        # An absolute path cannot be taken for a URL or a device.
        capture = cv2.VideoCapture(str(video.resolve()))
    try:
        if not capture.isOpened():
            raise _undecodable(video)
        yield capture
    finally:
        capture.release()


def _undecodable(video: Path) -> DeployError:
    return DeployError(f"{video} is damaged, or a video that OpenCV cannot decode. Convert it to H.264 in MP4.")
