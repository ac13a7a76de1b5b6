"""What a framework's module makes of a checkpoint."""

from dataclasses import dataclass, field

from ct_deploy.networks.centernet import CenterNet
from ct_deploy.runtime.framing import Framing, Size
from ct_deploy.runtime.spec import Suppression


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
