"""What a framework's module makes of a checkpoint."""

from dataclasses import dataclass

from ct_deploy.networks.base import Network
from ct_deploy.runtime.framing import Framing, Size


@dataclass(frozen=True)
class Reading:
    network: Network
    family: str
    description: str
    classes: int
    class_names: object
    """As the file records them, which may be not at all, or wrongly."""
    framing: Framing
    top_k: int
    training_size: Size | None
