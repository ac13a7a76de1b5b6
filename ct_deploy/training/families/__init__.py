"""What a family brings to training: its targets and its loss. Each is a module, and a line in the table."""

from collections.abc import Callable
from typing import Any, ClassVar, Protocol

from numpy.typing import NDArray
from torch import Tensor

from ct_deploy.networks.centernet import CenterNetHead
from ct_deploy.runtime.errors import DeployError
from ct_deploy.runtime.spec import Suppression
from ct_deploy.training.examples import Objects
from ct_deploy.training.families.centernet import CenterNetObjective
from ct_deploy.training.families.centernet_iou import CenterNetIouObjective


class Objective(Protocol):
    suppression: ClassVar[Suppression | None]

    def targets(self, objects: Objects, side: int) -> dict[str, NDArray[Any]]:
        """For one square crop. Their shapes depend on `side` alone."""

    def losses(self, maps: dict[str, Tensor], targets: dict[str, Tensor]) -> dict[str, Tensor]:
        """The terms that are summed, for a batch."""

    def clashes(self, objects: Objects) -> int:
        """How many of the objects lose their place on the maps to another."""


FAMILIES: dict[str, Callable[[CenterNetHead], Objective]] = {
    "centernet": CenterNetObjective,
    "centernet-iou": CenterNetIouObjective,
}


def family_named(name: str) -> Callable[[CenterNetHead], Objective]:
    if name not in FAMILIES:
        raise DeployError(f"There is no family named {name!r} to train. Choose from: {', '.join(FAMILIES)}.")
    return FAMILIES[name]
