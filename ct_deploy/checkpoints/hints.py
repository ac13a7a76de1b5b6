"""What the user can say about a checkpoint. This needs no torch."""

from dataclasses import dataclass
from pathlib import Path

from ct_deploy.runtime.framing import Size


@dataclass(frozen=True)
class Hints:
    """What the user knows and the file may not record."""

    classes: Path | None = None
    config: Path | None = None
    size: Size | None = None
    keep_res: bool = False
    mean: tuple[float, ...] | None = None
    """With `std`, in the order that the network sees, for pixels from 0 to 255 or from 0 to 1."""
    std: tuple[float, ...] | None = None
    rgb: bool | None = None
    min_score: float | None = None
