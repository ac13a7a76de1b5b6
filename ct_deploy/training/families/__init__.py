"""The families that can be trained. Each is a module with its targets and its loss, and a line in the table."""

from typing import Any

from ct_deploy.runtime.errors import DeployError
from ct_deploy.training.families.centernet import CenterNetObjective
from ct_deploy.training.families.centernet_iou import CenterNetIouObjective
from ct_deploy.training.families.csp import CspObjective
from ct_deploy.training.families.densebox import DenseBoxObjective
from ct_deploy.training.families.fcos import FcosObjective
from ct_deploy.training.families.objective import Objective
from ct_deploy.training.families.yolov1 import YoloObjective

Family = type[Objective[Any]]

FAMILIES: dict[str, Family] = {
    "centernet": CenterNetObjective,
    "centernet-iou": CenterNetIouObjective,
    "csp": CspObjective,
    "densebox": DenseBoxObjective,
    "fcos": FcosObjective,
    "yolov1": YoloObjective,
}


def family_named(name: str) -> Family:
    if name not in FAMILIES:
        raise DeployError(f"There is no family named {name!r} to train. Choose from: {', '.join(FAMILIES)}.")
    return FAMILIES[name]
