"""How an image is put on the network's canvas, and how boxes come back. Sizes are (width, height)."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Literal, TypeAlias

import cv2
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from ct_deploy.runtime.errors import DeployError

Pixels: TypeAlias = NDArray[np.uint8]
Side: TypeAlias = Annotated[int, Meta(ge=1, le=1 << 16)]
Size: TypeAlias = tuple[Side, Side]
Level: TypeAlias = Annotated[int, Meta(ge=0, le=255)]
Resampler: TypeAlias = Literal["linear", "pillow-bicubic"]

_WARP_LIMIT = 32_000  # OpenCV 4 keeps a warp's coordinates in 16 bits
DEFAULT_MAX_AREA = 2048 * 1152
AREA_LIMIT = 8192 * 8192


@dataclass(frozen=True)
class Placement:
    """Where one image sits on its canvas."""

    image: Size
    scaled: Size
    canvas: Size
    corner: tuple[int, int]
    pad_colour: tuple[int, int, int]
    resampler: Resampler = "linear"
    warp: tuple[float, float, float] | None = None
    """A scale and a shift in x and y, where the image is warped to a place between pixels."""

    @property
    def is_copy(self) -> bool:
        """Whether the image's pixels go onto the canvas unchanged."""
        return self.scaled == self.image and self.warp in (None, (1, *self.corner))

    def draw(self, image: Pixels, canvas: Pixels) -> None:
        """Fill `canvas` (H, W, 3) with `image` and the padding round it."""
        if self.warp is not None:
            matrix = np.array([[self.warp[0], 0, self.warp[1]], [0, self.warp[0], self.warp[2]]])
            cv2.warpAffine(image, matrix, self.canvas, canvas, cv2.INTER_LINEAR, borderValue=self.pad_colour)
            return
        if self.scaled != self.image and self.resampler == "pillow-bicubic":
            from PIL import Image  # OpenCV's cubic has another kernel, and does not widen it when shrinking

            image = np.asarray(Image.fromarray(image).resize(self.scaled, Image.Resampling.BICUBIC))
        left, top = self.corner
        right, bottom = left + self.scaled[0], top + self.scaled[1]
        if size_of(image) == self.scaled:
            canvas[top:bottom, left:right] = image
        else:
            cv2.resize(image, self.scaled, canvas[top:bottom, left:right], interpolation=cv2.INTER_LINEAR)
        for strip in canvas[:top], canvas[bottom:], canvas[top:bottom, :left], canvas[top:bottom, right:]:
            if strip.size:
                cv2.rectangle(strip, (0, 0), size_of(strip), self.pad_colour, cv2.FILLED)

    def to_image(self, boxes: NDArray[np.float32]) -> NDArray[np.float32]:
        """Boxes (n, 4) in canvas pixels as boxes in the image's pixels, not yet clipped."""
        if self.warp is not None:
            return (boxes - np.array(self.warp[1:] * 2, np.float32)) / np.float32(self.warp[0])
        factor = (self.image[0] / self.scaled[0], self.image[1] / self.scaled[1])
        return (boxes - np.array(self.corner * 2, np.float32)) * np.array(factor * 2, np.float32)

    def clip(self, boxes: NDArray[np.float32], inset: int) -> NDArray[np.float32]:
        """Boxes in the image's pixels, cut to it, less `inset` canvas pixels on the right and at the bottom."""
        limits = [side * (1 - inset / scaled) for side, scaled in zip(self.image, self.scaled, strict=True)]
        return np.minimum(np.maximum(boxes, 0), np.array(limits * 2, np.float32))


@dataclass(frozen=True)
class Framing:
    """The rule that gives every image its placement: scale it, then put it on a padded canvas."""

    multiple: Side = 32
    """The canvas's sides are multiples of this."""
    resize: Literal["none", "fit", "stretch", "warp"] = "none"
    """`fit` keeps the shape and meets `target`, whichever way up the image is; `stretch` gives `target` exactly.

    `warp` fits a fixed canvas by one affine map, with no rounding and no half-pixel correction.
    """
    target: Size | None = None
    always_pad: bool = False
    """A side that is already a multiple grows to the next one."""
    pad_colour: tuple[Level, Level, Level] = (0, 0, 0)
    """Blue, green, red."""
    canvas: Size | None = None
    """The one canvas of a fixed-size model."""
    max_area: Annotated[int, Meta(ge=1, le=AREA_LIMIT)] = DEFAULT_MAX_AREA
    """Without a fixed canvas, an image is scaled down until its canvas has at most this many pixels."""
    resampler: Resampler = "linear"
    centred: bool = True
    """Otherwise the image goes in the top-left corner."""
    round_down: bool = False
    """The sides that `fit` gives, which otherwise go to the nearest pixel."""

    def __post_init__(self) -> None:
        if (self.resize == "none") != (self.target is None):
            raise ValueError("a resize needs a target, and a target needs a resize")
        if self.resize == "warp" and self.canvas is None:
            raise ValueError("a warp needs a fixed canvas")
        if self.max_area < (2 * self.multiple) ** 2:
            raise ValueError("max_area leaves no room for an image")

    def on_canvas(self, size: Size) -> "Framing":
        """This rule with its canvas fixed."""
        if min(size) < 1 or size[0] * size[1] > AREA_LIMIT or max(size) > 1 << 16:
            raise DeployError(f"A canvas of {size_text(size)} is out of range. Keep it within the area of 8192x8192.")
        if size[0] % self.multiple or size[1] % self.multiple:
            nearest = (_round_up(size[0], self.multiple), _round_up(size[1], self.multiple))
            raise DeployError(
                f"This network needs sides that are multiples of {self.multiple}, and {size_text(size)} is not. "
                f"Use --size {size_text(nearest)}."
            )
        return replace(self, canvas=size)

    def place(self, image: Size) -> Placement:
        if self.canvas is not None:
            scaled, canvas = self._fitted(image, self.canvas), self.canvas
        else:
            scaled = self._capped(self._resized(image))
            canvas = self.padded(scaled)
        corner = (canvas[0] // 2 - scaled[0] // 2, canvas[1] // 2 - scaled[1] // 2) if self.centred else (0, 0)
        warp = None
        if self.resize == "warp" and max(image) < _WARP_LIMIT:
            factor = min(canvas[0] / image[0], canvas[1] / image[1])
            warp = (factor, (canvas[0] - factor * image[0]) / 2, (canvas[1] - factor * image[1]) / 2)
        return Placement(image, scaled, canvas, corner, self.pad_colour, self.resampler, warp)

    def frame(self, image: Pixels) -> tuple[Pixels, Placement]:
        """A new batch (1, H, W, 3) that holds `image`, and where it sits."""
        placement = self.place(size_of(image))
        batch = np.empty((1, placement.canvas[1], placement.canvas[0], 3), np.uint8)
        placement.draw(image, batch[0])
        return batch, placement

    def describe(self) -> str:
        if self.canvas is not None:
            how = {"none": "shrunk if larger and centred on", "stretch": "stretched onto"}
            return f"{how.get(self.resize, 'letterboxed onto')} a fixed canvas of {size_text(self.canvas)}"
        verb = "fitted into" if self.resize == "fit" else "stretched to"
        scaling = "not resized" if self.target is None else f"{verb} {size_text(self.target)}"
        which = "the next" if self.always_pad else "a"
        return f"{scaling}, {'centred and ' * self.centred}padded to {which} multiple of {self.multiple}"

    def _resized(self, image: Size) -> Size:
        if self.target is None:
            return image
        if self.resize == "stretch":
            return self.target
        return _scaled(image, min(max(self.target) / max(image), min(self.target) / min(image)), self.round_down)

    def _fitted(self, image: Size, canvas: Size) -> Size:
        if self.resize == "stretch":
            return canvas
        factor = min(canvas[0] / image[0], canvas[1] / image[1])
        # A network that is tested at native scale knows its objects at that scale: do not enlarge them.
        return _scaled(image, min(factor, 1) if self.resize == "none" else factor)

    def _capped(self, size: Size) -> Size:
        if math.prod(self.padded(size)) <= self.max_area:
            return size
        # Padding adds at most `multiple` to a side, so solve (w f + m)(h f + m) = max_area for f.
        a, b = size[0] * size[1], self.multiple * (size[0] + size[1])
        factor = (math.sqrt(b * b + 4 * a * (self.max_area - self.multiple**2)) - b) / (2 * a)
        return max(1, int(size[0] * factor)), max(1, int(size[1] * factor))

    def padded(self, size: Size) -> Size:
        return _round_up(size[0] + self.always_pad, self.multiple), _round_up(size[1] + self.always_pad, self.multiple)


def size_of(image: Pixels) -> Size:
    return image.shape[1], image.shape[0]


def size_text(size: Size) -> str:
    return f"{size[0]}x{size[1]}"


def _scaled(size: Size, factor: float, round_down: bool = False) -> Size:
    half = 0 if round_down else 0.5
    return max(1, int(size[0] * factor + half)), max(1, int(size[1] * factor + half))


def _round_up(side: int, multiple: int) -> int:
    return -(-side // multiple) * multiple
