"""What a framework's module is told about a checkpoint, and what it makes of it."""

from dataclasses import dataclass, field
from pathlib import Path

from ct_deploy.networks.centernet import CenterNet
from ct_deploy.runtime.framing import Framing, Size
from ct_deploy.runtime.spec import Suppression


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


@dataclass(frozen=True)
class Reading:
    network: CenterNet
    family: str
    description: str
    classes: int
    class_names: object
    """As the file records them, which may be not at all, or wrongly."""
    framing: Framing
    top_k: int
    training_size: Size | None
    suppression: Suppression | None = None
    assumed: dict[str, str] = field(default_factory=dict)
    """What the file does not record, by the name of the hint that would say it."""
    category_ids: tuple[int, ...] | None = None
