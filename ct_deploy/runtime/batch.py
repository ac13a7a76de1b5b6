"""Images that share a canvas, on their way to an engine."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import cv2
import numpy as np

from ct_deploy.runtime.cuda.frames import GpuFrame, gpu_frame, is_on_gpu
from ct_deploy.runtime.framing import Framing, Pixels, Placement, Size
from ct_deploy.runtime.images import ImageInput, load_image


@dataclass
class Batch:
    """The engine has it drawn straight into its own input buffer."""

    frames: list[Pixels | GpuFrame] = field(default_factory=list)
    placements: list[Placement] = field(default_factory=list)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        width, height = self.placements[0].canvas
        return len(self.frames), height, width, 3

    def draw(self, canvases: Pixels, leave_on_gpu: bool = False) -> list[tuple[int, GpuFrame, Placement]]:
        """Fill `canvases`. With `leave_on_gpu`, GPU frames that need no resize get only padding, and are returned."""
        left = []
        for index, (frame, placement) in enumerate(zip(self.frames, self.placements, strict=True)):
            if not isinstance(frame, GpuFrame):
                placement.draw(frame, canvases[index])
            elif not leave_on_gpu or not placement.is_copy:
                placement.draw(frame.download(), canvases[index])  # the same resize, so the same boxes
            else:
                if placement.scaled != placement.canvas:
                    cv2.rectangle(canvases[index], (0, 0), placement.canvas, placement.pad_colour, cv2.FILLED)
                left.append((index, frame, placement))
        return left

    def canvases(self) -> Pixels:
        """In a new array."""
        self.draw(canvases := np.empty(self.shape, np.uint8))
        return canvases

    def drawn(self) -> "Batch":
        """The same canvases, with nothing left to do but copy them."""
        if all(placement.is_copy for placement in self.placements):
            return self
        canvases, size = self.canvases(), self.placements[0].canvas
        return Batch(list(canvases), [Placement(size, size, size, (0, 0), (0, 0, 0))] * len(canvases))


def batches(images: Iterable[ImageInput], framing: Framing, limit: Callable[[Size], int]) -> Iterator[Batch]:
    """Runs of images with one canvas. Padding to a common size would make boxes depend on the batch."""
    batch = Batch()
    for image in images:
        frame = gpu_frame(image) if is_on_gpu(image) else load_image(image)
        placement = framing.place((frame.shape[1], frame.shape[0]))
        if batch.frames and placement.canvas != batch.placements[0].canvas:
            yield batch
            batch = Batch()
        batch.frames.append(frame)
        batch.placements.append(placement)
        if len(batch.frames) == limit(placement.canvas):
            yield batch
            batch = Batch()
    if batch.frames:
        yield batch
