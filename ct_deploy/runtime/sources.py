"""A SOURCE, as the command line calls it: an image, a folder of images, or a video."""

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import cv2

from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.files import StrPath
from ct_deploy.runtime.framing import Pixels
from ct_deploy.runtime.video import sample_frames

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
VIDEO_SUFFIXES = frozenset({".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ts", ".webm", ".wmv"})
_MOST_EXACT_FRAMES = 256  # more would take gigabytes

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Picture:
    """An image file's picture, or one frame of a video."""

    path: Path
    pixels: Pixels = field(repr=False)
    frame: int | None = None
    """Its place in a video, from 0."""
    seconds: float | None = None
    frame_rate: float | None = None

    def __str__(self) -> str:
        return str(self.path) if self.frame is None else f"{self.path}, frame {self.frame}"

    def to_record(self) -> dict[str, object]:
        height, width = self.pixels.shape[:2]
        place = {} if self.seconds is None else {"frame": self.frame, "seconds": round(self.seconds, 3)}
        return {"source": str(self.path), **place, "width": width, "height": height}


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


def media_paths(sources: Iterable[StrPath]) -> list[Path]:
    """The same with videos, for several sources."""
    paths = []
    for source in sources:
        if not isinstance(source, str | os.PathLike):
            raise DeployError(f"A source is a path, not a {type(source).__name__}. Give frames in memory to detect().")
        paths += image_paths(Path(source), IMAGE_SUFFIXES | VIDEO_SUFFIXES)
    return paths


def sample_images(source: Path, count: int, scratch: Path) -> list[Path]:
    """At most `count` image files, spread evenly over the source. A video's frames are saved in `scratch`."""
    if not is_video(source):
        return spread(image_paths(source), count)
    paths, suffix = [], ".bmp" if count <= _MOST_EXACT_FRAMES else ".jpg"
    for index, pixels in sample_frames(source, count):
        paths.append(scratch / f"{source.stem[:100]}-{index:07}{suffix}")
        paths[-1].write_bytes(cv2.imencode(suffix, pixels)[1].tobytes())
    return paths


def spread(items: list[T], count: int) -> list[T]:
    """At most `count` of the items, evenly spaced."""
    return items if len(items) <= count else [items[index * len(items) // count] for index in range(count)]
