"""Reading and writing video files."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np

from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.files import opened, staged
from ct_deploy.runtime.framing import Pixels, Size, size_text

_USUAL_RATE = 25.0


def frames(video: Path) -> Iterator[tuple[Pixels, float, float]]:
    """Each frame, upright, with its time in seconds and the video's frames per second."""
    with _capture(video) as capture:
        count, rate = 0, capture.get(cv2.CAP_PROP_FPS)
        while (frame := capture.read())[0]:
            yield (
                np.asarray(frame[1]),
                capture.get(cv2.CAP_PROP_POS_MSEC) / 1000,
                rate if 0 < rate <= 1000 else _USUAL_RATE,
            )
            count += 1
        recorded = int(capture.get(cv2.CAP_PROP_FRAME_COUNT))
    if not count:
        raise _undecodable(video)
    if count < 0.9 * recorded - 2 and _ends_early(video):
        raise DeployError(f"{video} ends after {count} of its {recorded} frames, so it is cut short. Copy it again.")


def _ends_early(video: Path) -> bool:
    """Missing frames alone prove nothing: an MP4 counts those that a trim hides, and most others only estimate."""
    if video.suffix.lower() not in (".mp4", ".mov", ".m4v"):
        return video.suffix.lower() == ".avi"
    place, end = 0, video.stat().st_size
    with opened(video, "video") as file:
        while place + 8 <= end:  # from box to box; a length of 1 says that a longer one follows
            file.seek(place)
            header = file.read(16)
            length = int.from_bytes(header[:4], "big")
            place += max(8, int.from_bytes(header[8:], "big") if length == 1 else length or end - place)
    return place > end


def frame_count(video: Path) -> int | None:
    """What the file says of its length, if anything."""
    with _capture(video) as capture:
        length = int(capture.get(cv2.CAP_PROP_FRAME_COUNT))
    return length if 0 < length < 1e8 else None


def sample_frames(video: Path, count: int) -> Iterator[tuple[int, Pixels]]:
    """At most `count` frames, evenly spaced, with their numbers. A video of unknown length gives its first."""
    length, any_found = frame_count(video) or count, False
    with _capture(video) as capture:
        for index in sorted({step * length // count for step in range(count)}):
            gap = index - int(capture.get(cv2.CAP_PROP_POS_FRAMES))
            if gap > 100:  # a seek decodes from the last key frame, so it pays only over a long way
                capture.set(cv2.CAP_PROP_POS_FRAMES, index)
            else:
                for _ in range(gap):
                    capture.grab()
            found, frame = capture.read()
            if found:
                any_found = True
                yield index, np.asarray(frame)
    if not any_found:
        raise _undecodable(video)


@contextmanager
def video_writer(path: Path, size: Size, rate: float) -> Iterator[Callable[[Pixels], None]]:
    """Yield a function that adds a frame to an MP4 file. The codec is MPEG-4: OpenCV's wheels cannot write H.264."""
    count = 0

    def write(pixels: Pixels) -> None:
        nonlocal count
        writer.write(pixels)
        count += 1

    with staged(path) as draft:
        writer = cv2.VideoWriter(str(draft.resolve()), cv2.VideoWriter.fourcc(*"mp4v"), rate, size)
        try:
            if not writer.isOpened():
                raise DeployError(f"OpenCV cannot write a {size_text(size)} video to {path}. Use --json in its place.")
            yield write
        finally:
            writer.release()
        written = cv2.VideoCapture(str(draft.resolve())).get(cv2.CAP_PROP_FRAME_COUNT)  # the writer reports no failure
        if written != count:
            raise DeployError(f"Cannot write all of {path}. Check the disk's space.")


@contextmanager
def _capture(video: Path) -> Iterator[cv2.VideoCapture]:
    with opened(video, "video"):
        # An absolute path cannot be taken for a URL or a device.
        capture = cv2.VideoCapture(str(video.resolve()))
    try:
        if not capture.isOpened():
            raise _undecodable(video)
        capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)  # off by default in some versions
        yield capture
    finally:
        capture.release()


def _undecodable(video: Path) -> DeployError:
    return DeployError(f"{video} is damaged, or a video that OpenCV cannot decode. Convert it to H.264 in MP4.")
