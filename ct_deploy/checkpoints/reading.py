"""What a framework's module makes of a checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ct_deploy.networks.assembly import Assembly
from ct_deploy.runtime.framing import Framing, Size
from ct_deploy.runtime.suppression import Suppression

NO_MIRROR = "Its framework also looks at the mirrored image. ct-deploy looks once, so its boxes are that look's."


@dataclass(frozen=True)
class Reading:
    network: Assembly
    family: str
    description: str
    framing: Framing
    top_k: int
    training_size: Size | None
    class_names: object = None
    """As the file records them, which may be not at all, or wrongly."""
    category_ids: tuple[int, ...] | None = None
    suppression: Suppression | None = None
    assumed: dict[str, str] = field(default_factory=dict)
    """What the file does not record, by the name of the hint that would say it."""
    notes: Sequence[str] = ()
